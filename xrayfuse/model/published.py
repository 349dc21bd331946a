"""A published torchxrayvision classifier as a `Model`, named as `xrv:WEIGHTS` in place of a run."""

import os
import sys
from contextlib import redirect_stdout

import numpy as np
import torch
from torch import nn

from xrayfuse import registry
from xrayfuse.data.view_classifier import View
from xrayfuse.errors import XrayfuseError, format_one_line, make_unknown_name_error
from xrayfuse.evaluation.outliers import OutlierDetector
from xrayfuse.features.blocks import build_blocks
from xrayfuse.fusion.predictor import Predictor
from xrayfuse.heads.layers import Linear
from xrayfuse.model.model import Model
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.preprocessor import Preprocessor
from xrayfuse.tasks.calibration import FindingCalibration
from xrayfuse.tasks.findings import NO_SELECTED_FINDING
from xrayfuse.tasks.multilabel import Multilabel

PREFIX = "xrv:"


def is_published(run: object) -> bool:
    return isinstance(run, str | os.PathLike) and os.fspath(run).startswith(PREFIX)


def build_published_model(name: str) -> Model:
    """The outputs are the network's sigmoids, and the thresholds its published operating points."""
    layer, findings, thresholds = _load_classifier(name.removeprefix(PREFIX))
    is_trained = (findings != "") & ~np.isnan(thresholds)
    head = Linear(layer.weight.detach()[is_trained].T.contiguous(), layer.bias.detach()[is_trained])
    identity = FindingCalibration(torch.eye(len(head.bias)), torch.zeros_like(head.bias))
    return Model(
        task=Multilabel(findings[is_trained].tolist(), negative_label=NO_SELECTED_FINDING),
        preprocessor=Preprocessor(PreprocessOptions(contrast="minmax", center_crop=True)),
        blocks=build_blocks([registry.resolve_defaults("feature", name)]),
        predictor=Predictor(None, head, identity, layer.in_features, {}),
        outlier_detector=OutlierDetector([View.FRONTAL.value], False, None, []),
        thresholds=thresholds[is_trained],
        id=name,
    )


def _load_classifier(weights: str) -> tuple[nn.Linear, np.ndarray, np.ndarray]:
    """Return the output layer, and each output's finding and operating point."""
    from xrayfuse.networks.encoders.from_torchxrayvision import models

    if weights not in (names := [name for name in models.model_urls if "-res" in name]):
        raise make_unknown_name_error("torchxrayvision model", weights, names)
    entry = models.model_urls[weights]
    try:
        with redirect_stdout(sys.stderr), torch.random.fork_rng(devices=[]):
            network = models.get_model(weights)
    except Exception as error:  # Download and unpickling errors share no base class.
        raise XrayfuseError(
            f"cannot load {PREFIX}{weights} ({format_one_line(error)[:200]}). Download "
            f"{entry['weights_url']} into {models.utils.get_cache_dir()}"
        ) from error
    layer = network.classifier if weights.startswith("densenet") else network.model.fc
    return layer, np.array(entry["labels"]), np.array(entry["op_threshs"])
