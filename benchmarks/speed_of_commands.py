"""Time whole processes with a cold cache, beside scripts that do the same job."""

import json
import re
import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path

import pandas as pd
from peers.backbones import has_fast_autocast
from timing import print_row, run_python, run_xrayfuse

from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.options import DataOptions

PIPELINE_PEER = "OpenCV, skimage, sklearn"


def time_train(options: Namespace) -> None:
    for image_count in options.train_images:
        _time_pipeline("train", ["--features", "lbp"], image_count, options)


def time_fast(options: Namespace) -> None:
    flags = ["--config", "fast", "--features", "lbp"]
    _time_pipeline("train", flags, min(options.train_images), options)


def time_compare(options: Namespace) -> None:
    grid = ["--features", "lbp,hog,gabor", "--heads", "svm,knn,naive-bayes"]
    for image_count in options.compare_images:
        _time_pipeline("compare", grid, image_count, options)


def time_start(options: Namespace) -> None:
    def time_best_of_five(*arguments: object) -> float:
        return min(run_python(*arguments)[0] for _ in range(5))

    import_seconds = time_best_of_five("-c", "import torch")
    print_row(
        "--help", "import torch", 0, import_seconds, time_best_of_five("-m", "xrayfuse", "--help")
    )
    directory, run = _copy_sample(150, options), options.work_directory / "run"
    for recipe in ("fast", "default"):
        run_xrayfuse("train", directory, "--config", recipe, *_build_output_flags(options))
        our_seconds = time_best_of_five(
            "-m", "xrayfuse", "predict", run, next(directory.glob("*/*"))
        )
        print_row(f"predict, {recipe}", "import torch", 1, import_seconds, our_seconds)


def time_default(options: Namespace) -> None:
    for image_count in options.default_images:
        directory = _copy_sample(image_count, options)
        our_seconds = run_xrayfuse("train", directory, "--folds", 5, *_build_output_flags(options))
        _time_timm_script("train", "default, five folds", directory, our_seconds, options)
        files = (options.work_directory / "run" / "model").iterdir()
        print(f"The model takes {sum(file.stat().st_size for file in files) / 1e6:.1f} MB.")


def time_predict(options: Namespace) -> None:
    run_xrayfuse("train", _copy_sample(150, options), *_build_output_flags(options))
    directory, run = _copy_sample(options.predict_images, options), options.work_directory / "run"
    our_seconds = run_xrayfuse("predict", run, directory, *_build_output_flags(options, "p.csv"))
    _time_timm_script("predict", "predict, default", directory, our_seconds, options)


def time_findings(options: Namespace) -> None:
    """Time five folds of LightGBM beside the `svm` head, on `default`'s features."""
    if not options.findings:
        raise SystemExit("the job `findings` needs --findings, such as NIH's Data_Entry_2017.csv")
    table = pd.read_csv(options.findings).sample(frac=1, random_state=0)[: options.findings_images]
    table.to_csv(sample := options.work_directory / "findings.csv", index=False)
    command = ["train", sample, "--data.root", options.findings.resolve().parent, "--folds", 5]
    command += _build_output_flags(options)
    cache = options.work_directory / "cache" if options.cached_features else None
    if cache:
        run_xrayfuse(*command, cache=cache)
    seconds = [run_xrayfuse(*command, "--head", head, cache=cache) for head in ("svm", "lightgbm")]
    print_row("findings, lightgbm", "svm, cached" if cache else "svm", len(table), *seconds)


def time_boosters(options: Namespace) -> None:
    """Time boosted trees beside the `svm` head, with the features already cached."""
    jobs = [("default", [], image_count) for image_count in options.default_images]
    for name, flags, image_count in [*jobs, ("lbp,hog", ["--features", "lbp,hog"], 300)]:
        command = [
            "train",
            _copy_sample(image_count, options),
            *flags,
            "--folds",
            5,
            *_build_output_flags(options),
        ]
        run = partial(run_xrayfuse, *command, cache=options.work_directory / "cache")
        run()
        seconds = {}
        for head in ("svm", "lightgbm", "xgboost"):
            seconds[head] = run("--head", head)
            metrics = json.loads((options.work_directory / "run" / "metrics.json").read_text())
            job = f"{head}, {metrics['accuracy']['value']:.1%} correct"
            print_row(job, f"svm on {name}", image_count, seconds["svm"], seconds[head])


def time_epoch(options: Namespace) -> None:
    """Time a ResNet-18 at 224 pixels, in batches of 32. Both sides' first epoch is excluded."""
    run, epochs = options.work_directory / "run", options.epochs
    command = [
        "train",
        _copy_sample(max(options.default_images), options),
        *_build_output_flags(options),
    ]
    command += ["--features", "none", "--network", "resnet18.a1_in1k", "--head", "softmax"]
    command += ["--trainer.callbacks", "[{class_path: peers.finetune.EpochTimer}]"]
    _, our_log = run_python("-m", "xrayfuse", *command, "--trainer.max_epochs", epochs + 1)
    _, peer_log = run_python("-m", "peers.finetune", run / "splits.csv", epochs + 1, options.device)
    seconds = [min(map(float, re.findall(r"epoch: (.*)", log)[1:])) for log in (peer_log, our_log)]
    image_count = json.loads((run / "metrics.json").read_text())["data"]["split"]["train"]
    print_row("an epoch, same network", "Lightning, timm, albument.", image_count, *seconds)


def _time_timm_script(
    command: str, job: str, directory: Path, our_seconds: float, options: Namespace
) -> None:
    image_count = len(list(directory.glob("*/*")))
    for precision in ["float32", "autocast"] if has_fast_autocast(options.device) else ["float32"]:
        seconds, _ = run_python("-m", "peers.frozen", command, directory, options.device, precision)
        print_row(job, f"timm {precision}", image_count, seconds, our_seconds)


def _time_pipeline(command: str, flags: list[str], image_count: int, options: Namespace) -> None:
    directory = _copy_sample(image_count, options)
    our_seconds = run_xrayfuse(
        command, directory, *flags, "--folds", 5, *_build_output_flags(options, command)
    )
    peer_seconds, _ = run_python(
        "-m", "peers.pipeline", command, directory, options.work_directory / "peer.joblib"
    )
    job = "train, fast with LBP" if "--config" in flags else command
    print_row(job, PIPELINE_PEER, len(list(directory.glob("*/*"))), peer_seconds, our_seconds)


def _build_output_flags(options: Namespace, name: str = "run") -> list[object]:
    return ["--out", options.work_directory / name, "--overwrite"]


def _copy_sample(image_count: int, options: Namespace) -> Path:
    """Copy a sample into class directories. `extra_sources` are read only if more are needed."""
    table = pd.DataFrame()
    for source in (options.directory, *options.extra_sources):
        if len(table) < image_count:
            table = pd.concat([table, read_manifest(source, DataOptions()).table])
    directory = options.work_directory / f"images-{image_count}"
    for row in table.sample(min(image_count, len(table)), random_state=0).itertuples():
        # Keep the label's first word, so that `Viral Pneumonia` and `viral` are one class.
        (class_directory := directory / row.label.split()[0].lower()).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(row.path, class_directory)
    return directory
