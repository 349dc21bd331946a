"""Real processes: several ranks on gloo, signals, and runs side by side."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import xrayfuse
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.io.shards import list_shards

TRAIN = Path(__file__).parents[2] / "train.py"
NETWORK_OPTIONS = ["--config", "demo", "--size", 32, "--trainer.accelerator", "cpu"]
TWO_DEVICES = ["--trainer.devices", 2, "--trainer.accelerator", "cpu"]
BACKBONE_FOLDS = [
    *NETWORK_OPTIONS,
    *("--features", "hog", "--head", "ridge", "--folds", 2, "--trainer.max_epochs", 2),
    *("--network", "test_resnet", "--network.weights", "random", "--training.batch_size", 8),
]
TIMEOUT_SECONDS = 600
COPY_COUNT = 8
FROZEN = {
    "features": ["lbp", {"name": "test_resnet", "weights": "random"}],
    "size": 48,
    "augment": {"scanner_copies": COPY_COUNT},
}


class ForkedProcess:
    """Runs a script or `torchrun` in a child of the fork server."""

    def __init__(self, server, log, arguments, environment):
        self.server, self.log, self.exit_code = server, log, None
        log.touch()
        request = {"arguments": list(map(str, arguments)), "environment": environment}
        self.id = self._send_request(request | {"log": str(log)})

    @property
    def output(self):
        return self.log.read_text("utf-8")

    def has_exited(self):
        if self.exit_code is None:
            self.exit_code = self._send_request(self.id)
        return self.exit_code is not None

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.output
            time.sleep(0.02)

    def wait_for_exit(self, expected_code=0):
        self.wait_until(self.has_exited)
        assert self.exit_code == expected_code, self.output
        return self.output

    def _send_request(self, request):
        print(json.dumps(request), file=self.server.stdin, flush=True)
        return json.loads(self.server.stdout.readline())


@pytest.fixture(scope="module")
def start_process(tmp_path_factory):
    command, processes = [sys.executable, Path(__file__).with_name("fork_server.py")], []
    log_directory, one_thread = tmp_path_factory.mktemp("logs"), {"OMP_NUM_THREADS": "1"}

    def start(*arguments, **environment):
        log, environment = log_directory / str(len(processes)), os.environ | environment
        processes.append(ForkedProcess(server, log, arguments, environment | one_thread))
        return processes[-1]

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | one_thread, text=True, **pipes) as server:
        yield start
        for process in processes:
            if not process.has_exited():
                os.killpg(process.id, signal.SIGTERM)


def find_free_port():
    """Return a port below the ephemeral range, where no connection takes it before it is bound."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@pytest.fixture
def run_two_nodes(start_process, tmp_path):
    """Runs `train` under two torchrun agents on loopback, and returns each node's output."""

    def run(*arguments, shares_cache=False, kills_second_rank=False):
        port, nodes = find_free_port(), []
        for node in range(2):
            cache = tmp_path / ("shared-cache" if shares_cache else f"cache-{node}")
            environment = {"GLOO_SOCKET_IFNAME": "lo", "XRAYFUSE_CACHE": str(cache)}
            if node and kills_second_rank:
                environment["KILL_IN_SECOND_EPOCH"] = "1"
            command = [
                *("torchrun", "--nnodes", 2, "--nproc-per-node", 1, "--node-rank", node),
                *("--master-addr", "127.0.0.1", "--master-port", port, "--local-addr", "127.0.0.1"),
                *("--start-method", "fork", "--run-path", TRAIN, *arguments),
                *("--trainer.num_nodes", 2, "--trainer.callbacks", "fork_server.KillInSecondEpoch"),
            ]
            nodes.append(start_process(*command, **environment))
        return [node.wait_for_exit(int(kills_second_rank)) for node in nodes]

    return run


def assert_same_training(actual, expected):
    """Compare two runs' epochs, predictions and saved weights."""
    runs = [xrayfuse.Run(directory) for directory in (actual, expected)]
    histories = (
        pd.concat(pd.DataFrame(fit["network"]["history"]) for fit in run.metrics["fits"])
        for run in runs
    )
    pd.testing.assert_frame_equal(*histories, atol=1e-4)
    predictions = (run.predictions.drop(columns="model", errors="ignore") for run in runs)
    pd.testing.assert_frame_equal(*predictions, atol=1e-3)
    weights = (run.model.blocks[-1].module.state_dict() for run in runs)
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)


def test_two_nodes_train_folds_and_resume_after_a_rank_is_killed(phantoms, tmp_path, run_two_nodes):
    arguments = [phantoms, *BACKBONE_FOLDS, "--training.freeze_epochs", 1]
    expected, actual = tmp_path / "uninterrupted", tmp_path / "interrupted"
    outputs = run_two_nodes(*arguments, "--out", expected, shares_cache=True)
    assert [output.count("Majority-class baseline") for output in outputs] == [1, 0]
    paths = xrayfuse.Run(expected).predictions["path"]
    assert list(paths) == sorted(map(str, phantoms.rglob("*.png")))
    # A network's store is named by its weights, so both ranks ended with the same ones.
    stores = (tmp_path / "shared-cache").glob("features-*")
    assert {len(list(store.glob("*.rows"))) for store in stores} == {2}

    outputs = run_two_nodes(*arguments, "--out", actual, kills_second_rank=True)
    assert "SIGKILL" in outputs[1]
    assert [path.name for path in actual.iterdir()] == [".unfinished"]
    output, _ = run_two_nodes(*arguments, "--out", actual, "--resume")
    assert (output.count("Epoch 1:"), output.count("Epoch 2:")) == (2, 3)
    assert_same_training(actual, expected)


def test_parallel_folds_resume_and_equal_one_device(phantoms, tmp_path, run_two_nodes, cli):
    arguments = [phantoms, *BACKBONE_FOLDS, "--training.start", "fitted"]
    expected, actual = tmp_path / "one-device", tmp_path / "parallel"
    cli("train", *arguments, "--out", expected)
    arguments += ["--training.parallel_folds", "true", "--out", actual]
    for options, reason in [
        ([], "on one device"),
        ([*TWO_DEVICES, "--folds", "null"], "without --folds or --repeats"),
        ([*TWO_DEVICES, "--trainer.sync_batchnorm", "true"], "with training.parallel_folds"),
    ]:
        assert f"no effect {reason}" in cli("train", *arguments, *options, check=False).error

    output, _ = run_two_nodes(*arguments, kills_second_rank=True)
    assert "Dividing 3 of 3 networks among 2 ranks" in output
    assert output.count("Epoch 2:") == 2
    output, _ = run_two_nodes(*arguments, "--resume")
    assert "Dividing 1 of 3 networks" in output
    assert (output.count("Epoch 1:"), output.count("Epoch 2:")) == (0, 1)
    assert_same_training(actual, expected)
    assert len({log.parents[1] for log in actual.glob("logs/*/*/metrics.csv")}) == 3


def test_two_ranks_at_half_the_batch_size_match_one_rank(phantoms, tmp_path, start_process):
    pytest.importorskip("peft")
    script = Path(__file__).parents[1] / "networks/gradient_script.py"
    files = [tmp_path / name for name in ("rank-0.pt", "rank-1.pt", "one-device.pt")]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    ranks = [
        start_process(script, phantoms, tmp_path, 2, files[rank], LOCAL_RANK=str(rank), **group)
        for rank in range(2)
    ]
    for process in [*ranks, start_process(script, phantoms, tmp_path / "one", 1, files[2])]:
        process.wait_for_exit()
    first, second, expected = map(torch.load, files)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    for name, (gradients, _) in expected.items():
        assert any(gradient.any() for gradient in gradients.values())
        torch.testing.assert_close(first[name][0], gradients, atol=1e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def jobs(phantoms, tmp_path_factory, start_process):
    """What `multi_rank_script.py` returned on each rank, printed and wrote."""
    out = tmp_path_factory.mktemp("jobs")
    test_set = write_phantoms(out / "test", per_class=11, size=96, seed=1)
    paths = sorted(phantoms.rglob("*.png"))[1:]
    labels = np.resize(["A|B", "No Finding", "A?|B", "A"], len(paths))
    table = pd.DataFrame({"path": paths, "label": labels, "age": range(len(paths))})
    table.to_csv(out / "labels.csv", index=False)
    script, cache = Path(__file__).parents[1] / "stages/multi_rank_script.py", str(out / "cache")
    output = start_process(
        script, phantoms, test_set, out, json.dumps(FROZEN), XRAYFUSE_CACHE=cache
    ).wait_for_exit()
    first, second = (pd.read_pickle(out / f"rank-{rank}.pickle") for rank in range(2))
    return SimpleNamespace(first=first, second=second, output=output, out=out, test_set=test_set)


def test_every_rank_returns_the_result_of_every_job(jobs):
    assert list(jobs.first) == list(jobs.second)
    for name in jobs.first.keys() - {"error"}:
        assert repr(jobs.first[name]) == repr(jobs.second[name]), name
    assert jobs.output.count("[2/2] lbp-knn") == 1


def test_two_ranks_give_the_features_and_scores_of_one(jobs, phantoms, tmp_path):
    def assert_close(actual, expected):
        actual, expected = (
            table.drop(columns="model", errors="ignore") for table in (actual, expected)
        )
        pd.testing.assert_frame_equal(actual, expected, atol=1e-4)

    run = xrayfuse.train(phantoms, tmp_path / "run", **FROZEN)
    assert_close(xrayfuse.Run(jobs.out / "run").predictions, run.predictions)
    assert_close(jobs.first["extract"], xrayfuse.extract(phantoms, run=run))
    assert_close(jobs.first["predict"], run.predict(jobs.test_set))
    assert_close(jobs.first["predict_one"], run.predict(min(jobs.test_set.rglob("*.png"))))
    for name, command in [("scores", xrayfuse.evaluate), ("local", xrayfuse.calibrate)]:
        command(run, jobs.test_set, tmp_path / name)
        assert_close(*(xrayfuse.Run(root / name).predictions for root in (jobs.out, tmp_path)))


def test_ranks_share_scanner_copies_and_frozen_prefixes(jobs):
    stores = [list_shards(store) for store in (jobs.out / "cache").glob("features-*")]
    row_counts = [[len(shard.keys) for shard in shards] for shards in stores]
    assert row_counts.count([COPY_COUNT // 2] * 2) == len(FROZEN["features"])
    prefix_shards = [shard for shards in stores for shard in shards if shard.dtype == np.float16]
    assert [len(shard.keys) for shard in prefix_shards] == [30, 30]


def test_failure_on_one_rank_reaches_the_other_and_later_jobs_run(jobs):
    assert "--overwrite" in jobs.first["error"]
    assert jobs.second["error"] == f"rank 0: {jobs.first['error']}"
    assert list(jobs.first["compare"]["error"]) == ["", "rank 1: RuntimeError: injected failure"]


@pytest.mark.parametrize(("job", "metric"), [("findings", "val_auroc"), ("numbers", "val_mae")])
def test_two_devices_learn_findings_and_numbers(jobs, job, metric):
    [epoch] = jobs.first[job]["fits"][0]["network"]["history"]
    assert min(epoch["val_loss"], epoch[metric]) > 0


def test_two_devices_train_from_the_fitted_start(jobs):
    record = jobs.first["fitted"]["fits"][0]["network"]
    assert record["start"]["val_loss"] != record["history"][0]["val_loss"]
    assert jobs.second["fitted"]["fits"][0]["network"] == record


def test_failure_on_one_rank_ends_all_ranks(phantoms, tmp_path, start_process):
    (tmp_path / "faulty.py").write_text(
        "import os\nfrom xrayfuse.features import LBP\n"
        "class Faulty(LBP):\n"
        "    def extract(self, images):\n"
        "        assert len(images) == 1 or os.environ.get('LOCAL_RANK') != '1'\n"
        "        return super().extract(images)\n"
    )
    arguments = ["--out", tmp_path / "run", "--features", "faulty.Faulty", *TWO_DEVICES]
    arguments += ["--size", 48]  # So that a chunk holds several images.
    search_path = os.pathsep.join([str(tmp_path), str(TRAIN.parent)])
    process = start_process(TRAIN, phantoms, *arguments, PYTHONPATH=search_path)
    process.wait_until(process.has_exited)
    assert process.exit_code != 0
    assert "AssertionError" in process.output
    assert not (tmp_path / "run/metrics.json").exists()


def has_trained_seven_epochs(process):
    assert not process.has_exited(), process.output
    return process.output.count("Epoch") >= 7


def test_resume_after_any_signal_gives_the_same_result(phantoms, tmp_path, cli, start_process):
    epochs = ["--trainer.max_epochs", 12, "--training.patience", 12, "--network.dropout", 0.2]
    arguments = [phantoms, *NETWORK_OPTIONS, *epochs, "--network.dense", "[8]", "--folds", 2]
    start_process(TRAIN, *arguments, "--out", tmp_path / "uninterrupted").wait_for_exit()
    out = tmp_path / "interrupted"
    for signal_number, code in [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)]:
        process = start_process(TRAIN, *arguments, "--out", out, "--resume")
        process.wait_until(partial(has_trained_seven_epochs, process))
        os.kill(process.id, signal_number)
        assert "Traceback" not in process.wait_for_exit(code)
        assert [path.name for path in out.iterdir()] == [".unfinished"]
    assert "--resume" in cli("train", *arguments, "--out", out, check=False).error
    output = start_process(TRAIN, *arguments, "--out", out, "--resume").wait_for_exit()
    assert output.count("Epoch") < 20
    assert (out / "predictions.csv").read_text() == (
        tmp_path / "uninterrupted/predictions.csv"
    ).read_text()


@pytest.mark.usefixtures("empty_cache")
def test_two_runs_share_a_cold_cache(phantoms, tmp_path, start_process):
    runs = [
        start_process(TRAIN, phantoms, "--config", "fast", "--out", tmp_path / name)
        for name in "ab"
    ]
    for process in runs:
        process.wait_for_exit()
    assert len({(tmp_path / name / "predictions.csv").read_text() for name in "ab"}) == 1


@pytest.mark.parametrize(
    "writer", ["xrayfuse.io.shards.ShardWriter.add", "xrayfuse.model.storage.save_file"]
)
@pytest.mark.usefixtures("empty_cache")
def test_full_disk_leaves_a_resumable_run(cli, phantoms, tmp_path, writer):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    command = ("train", phantoms, "--config", "fast", "--size", 48, "--out", tmp_path / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, raise_disk_full)
        assert "No space left" in cli(*command, check=False).error
    assert not (tmp_path / "run/model").exists()
    cli(*command, "--resume")
    assert len(xrayfuse.load(tmp_path / "run").predict(phantoms)) == 60
