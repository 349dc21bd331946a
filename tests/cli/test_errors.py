import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

FAST_OPTIONS = ("--config", "fast", "--size", 32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fold", 5], "Did you mean '--folds'"),
        (["--seed", "x"], "seed"),
        (["--config", "fsat"], "Did you mean 'fast'"),
        (["--config", "handefu"], "holds 27 recipes"),
        (["--features", "lpb"], "Did you mean 'lbp'"),
        (["--features", "none"], "nothing to learn from"),
        (["--features", "[{name: hog, cell: 64}]"], "hog"),
        (["--head.C", -1], "C must be positive"),
        (["--head.tune", "{D: [1]}"], "unknown option to tune 'D'"),
        (["--network", "cnn", "--trainer.max_epoch", 1], "Did you mean 'max_epochs'"),
        (["--trainer.accelerator", "abacus"], "abacus"),
        (["--network", "cnn", "--network.filters", "[4,4,4,4,4,4]"], "too small for 6 stages"),
        (["--folds", 21], "too small for 21 folds"),
        (["--by", "sex"], "--by"),
        (["--threshold", "sensitivity=0.9"], "--data.positive"),
        (["--data.classes", "clear"], "two classes"),
        (["--test", "nowhere"], "nowhere"),
    ],
    ids=str,
)
def test_invalid_option_prints_error_and_creates_no_output(
    cli, phantoms, tmp_path, arguments, message
):
    options = () if "--config" in arguments else FAST_OPTIONS
    outcome = cli("train", phantoms, "--out", tmp_path / "run", *options, *arguments, check=False)
    assert message in outcome.error
    assert not (tmp_path / "run").exists()


def test_errors_name_missing_command_option_or_run(cli, phantoms, tmp_path):
    assert "Did you mean 'train'" in cli("trian", check=False).error
    assert "--out is required" in cli("train", phantoms, check=False).error
    assert "not a finished run" in cli("predict", tmp_path, phantoms, check=False).error
    assert ".parquet" in cli("extract", phantoms, "--out", tmp_path / "f.txt", check=False).error


@pytest.mark.parametrize(
    ("function", "message"),
    [("psutil.virtual_memory", "GB of memory"), ("shutil.disk_usage", "XRAYFUSE_CACHE")],
)
@pytest.mark.usefixtures("empty_cache")
def test_job_exceeding_memory_or_disk_is_rejected(
    cli, phantoms, tmp_path, monkeypatch, function, message
):
    monkeypatch.setattr(function, lambda *_: SimpleNamespace(total=1000, free=1000))
    arguments = ("train", phantoms, "--out", tmp_path / "run", *FAST_OPTIONS, "--head", "knn")
    assert message in cli(*arguments, check=False).error
    assert not list((tmp_path / "cache").glob("images-*/*.rows"))


def test_help_and_list_avoid_heavy_imports():
    script = (
        "import sys; from xrayfuse.cli import main; main(['--help']); main(['list'])\n"
        "try: main(['train', '--help'])\n"
        "finally: assert not {'torch', 'sklearn', 'pandas'} & set(sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert all(word in process.stdout for word in ("compare", "gabor-map", "--data.positive"))


def test_sigusr1_requeues_slurm_job(cli, tmp_path, monkeypatch):
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/arguments\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"JOB_ID": "9", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "2"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(
        "xrayfuse.cli.tables.print_output", lambda _: signal.raise_signal(signal.SIGUSR1)
    )
    try:
        cli("cache")
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert (tmp_path / "arguments").read_text() == "requeue 7_2\n"
