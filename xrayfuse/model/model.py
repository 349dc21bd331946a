"""A fitted model and its metadata."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from xrayfuse.errors import XrayfuseError
from xrayfuse.evaluation.outliers import BaseOutlierDetector
from xrayfuse.features.blocks import FeatureBlock
from xrayfuse.fusion.predictor import Predictor
from xrayfuse.model import inference
from xrayfuse.model.covariates import require_covariates
from xrayfuse.model.module import XrayModule
from xrayfuse.model.privacy import describe_stored_features
from xrayfuse.preprocess.preprocessor import Preprocessor
from xrayfuse.tasks.base import Task


@dataclass
class Model:
    """The fitted parts of a model, and the metadata that is saved with them.

    Attributes:
        thresholds: The decision threshold of each class or finding, or NaN if it has none.
        label_rules: The `--data.*` options that made the labels and selected the views.
        id: A hash of the saved files, included in each prediction. Empty before saving.
        directory: The model directory. None before saving.
    """

    task: Task
    preprocessor: Preprocessor
    blocks: list[FeatureBlock]
    predictor: Predictor
    outlier_detector: BaseOutlierDetector
    thresholds: np.ndarray
    label_rules: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    directory: Path | None = None

    def __fspath__(self) -> str:
        if not self.directory:
            raise XrayfuseError("this model has no run directory. Use `train` to create one")
        return str(self.directory)

    def __repr__(self) -> str:
        inputs = " + ".join(block.name for block in self.blocks)
        return f"Model({inputs} to {self.classes}, id={self.id!r})"

    @cached_property
    def module(self) -> XrayModule:
        """The whole model as one `nn.Module`. It starts on the CPU, and `predict` moves it."""
        extractors = (block.extractor for block in self.blocks)
        return XrayModule(
            self.preprocessor, extractors, self.predictor, self.outlier_detector
        ).cpu()

    @property
    def classes(self) -> list[str]:
        return self.task.names

    @property
    def sizes(self) -> set[int]:
        return {block.size for block in self.blocks}

    @property
    def covariates(self) -> list[str]:
        return list(self.predictor.covariates.encodings) if self.predictor.covariates else []

    @property
    def named_thresholds(self) -> dict[str, float]:
        return name_thresholds(self.task, self.thresholds)

    @property
    def holds_training_features(self) -> bool:
        """Whether a fitted step stores the features of training images, or may do so."""
        return bool(self.privacy_notice)

    @property
    def privacy_notice(self) -> str:
        """A warning for a model that `holds_training_features`, or else ""."""
        return describe_stored_features(self.predictor)

    def predict(
        self, inputs: Any, device: str | None = None, masks: str | None = None
    ) -> pd.DataFrame:
        """Return a row for each image, as in `predictions.csv`.

        Args:
            inputs: Files, directories and tables, or a DataFrame, arrays, tensors and PIL images.
            device: Such as `cpu` or `cuda:1`. By default a GPU, if there is one.
            masks: A directory of your own lung masks, for a model that uses masks.
        """
        return inference.predict_inputs(self, inputs, device, masks)

    def require_covariates(self, rows: pd.DataFrame) -> None:
        require_covariates(self.covariates, rows)

    def recalibrate(self, scores: np.ndarray, targets: np.ndarray) -> Self:
        """Return a copy whose calibration and thresholds are refitted on these head scores."""
        calibration = self.predictor.calibration.refit(scores, self.task.to_y(targets))
        thresholds = self.task.decisions.fit_thresholds(calibration.transform(scores), targets)
        is_refitted = self.task.decisions.can_refit_thresholds(targets)
        return replace(
            self,
            predictor=replace(self.predictor, calibration=calibration),
            thresholds=np.where(is_refitted, thresholds, self.thresholds),
            id="",
            directory=None,
        )


def name_thresholds(task: Task, thresholds: np.ndarray) -> dict[str, float]:
    pairs = zip(task.names, thresholds.tolist(), strict=True)
    return {name: threshold for name, threshold in pairs if not np.isnan(threshold)}
