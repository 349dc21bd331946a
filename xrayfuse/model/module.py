"""A fitted model as one batched torch module."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor, nn

from xrayfuse.data.frames import to_text_table
from xrayfuse.errors import XrayfuseError
from xrayfuse.evaluation.outliers import BaseOutlierDetector
from xrayfuse.features.base import Extractor
from xrayfuse.fusion.predictor import Predictor
from xrayfuse.io.preprocessing import Masks, Preprocessed
from xrayfuse.preprocess.preprocessor import Preprocessor
from xrayfuse.runtime.precision import use_full_precision


class Details(NamedTuple):
    """What `XrayModule` returns with `details=True`. Every tensor has a row for each image.

    Attributes:
        outputs: The probabilities (B, K), or the prediction and its interval's bounds (B, 3).
        scores: The head's scores before calibration, (B, K).
        outlier_codes: Codes (B,) for `module.outlier_detector.describe_codes`. 0 means usual.
        warning_codes: Codes (B,) for `module.preprocessor.describe_warnings`. 0 means none.
        features: Each block's features, (B, D), followed by any encoded covariates.
        preprocessed: The resized images, the thumbnails and the crop boxes.
    """

    outputs: Tensor
    scores: Tensor
    outlier_codes: Tensor
    warning_codes: Tensor
    features: list[Tensor]
    preprocessed: Preprocessed

    @property
    def predictions(self) -> Tensor:
        """The probabilities (B, K) or the numbers (B, 1), as float32."""
        return self.outputs[:, : self.scores.shape[1]].float()

    @property
    def intervals(self) -> Tensor:
        """The bounds of a number's 90% interval, (B, 2). For other tasks, (B, 0)."""
        return self.outputs[:, self.scores.shape[1] :].float()

    @property
    def unusual(self) -> Tensor:
        """Whether the pixels show an image that the model was not made for, (B,)."""
        return self.outlier_codes != 0


class XrayModule(nn.Module):
    """Preprocessing, feature extraction, fusion, head, calibration and outlier detection.

    Attributes:
        extractors: One for each feature block. Those of backbones hold the trainable weights.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        extractors: Iterable[Extractor],
        predictor: Predictor,
        outlier_detector: BaseOutlierDetector,
    ) -> None:
        super().__init__()
        self.preprocessor, self.predictor = preprocessor, predictor
        self.extractors: Any = nn.ModuleList(extractors)
        self.outlier_detector = outlier_detector
        self.eval()

    def forward(
        self,
        images: Tensor | Sequence[Tensor],
        covariates: Tensor | pd.DataFrame | None = None,
        masks: Masks | None = None,
        *,
        details: bool = False,
    ) -> Any:
        """Return probabilities (B, K) or numbers (B, 1), on the module's device.

        Args:
            images: Decoded grey values of any dtype and scale, with bone bright: a batch
                (B, 1, H, W), or a list of images (H, W) of any sizes.
            covariates: For a model that has any, a table with a row for each image, or the tensor
                that `encode_covariates` returns.
            masks: For a model with a `lungs` step, a lung mask or None for each image.
            details: Return `Details` instead.
        """
        device = self.preprocessor.device
        covariate_blocks = self._validate_covariates(covariates, images)
        if masks is not None and not self.preprocessor.options.lungs:
            raise XrayfuseError("masks are given, but the preprocessing has no `lungs` step")
        with use_full_precision(device):
            sizes = sorted({extractor.size for extractor in self.extractors})
            preprocessed = self.preprocessor(images, sizes, masks)
            features = [
                _extract_features(extractor, preprocessed.resized[extractor.size])
                for extractor in self.extractors
            ]
            features += [
                block.to(device, torch.float32, non_blocking=device.type == "cuda")
                for block in covariate_blocks
            ]
            scores = self.predictor.compute_scores(*features)
            outputs = self.predictor.calibration(scores)
            if not details:
                return outputs[:, : scores.shape[1]].float()
            outlier_codes = self.outlier_detector(preprocessed.thumbnails.detach())
        warning_codes = preprocessed.warnings
        return Details(outputs, scores, outlier_codes, warning_codes, features, preprocessed)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the extractors. The other parts are fixed."""
        super().train(False)
        self.training = self.extractors.train(mode).training
        return self

    def encode_covariates(self, table: pd.DataFrame) -> Tensor:
        """Return the covariates in `table` as a tensor (B, C). Missing values are imputed."""
        if not (encoder := self.predictor.covariates):
            raise XrayfuseError("covariates are given, but the model has none")
        if missing_columns := [name for name in encoder.encodings if name not in table]:
            raise XrayfuseError(f"covariates has no column {', '.join(missing_columns)}")
        return torch.from_numpy(encoder.transform(to_text_table(table[list(encoder.encodings)])))

    def replace_extractors(self, extractors: Iterable[Extractor]) -> "XrayModule":
        """Return a module that has these extractors, and shares all other parts with this one."""
        return XrayModule(self.preprocessor, extractors, self.predictor, self.outlier_detector)

    def _validate_covariates(self, covariates: Any, images: Any) -> list[Tensor]:
        """Return a list of the covariate block, or an empty list for a model without one."""
        if not (encoder := self.predictor.covariates):
            if covariates is not None:
                raise XrayfuseError("covariates are given, but the model has none")
            return []
        if covariates is None:
            raise XrayfuseError(f"the model needs the covariates {', '.join(encoder.encodings)}")
        block = covariates if isinstance(covariates, Tensor) else self.encode_covariates(covariates)
        if len(block) != len(images):
            raise XrayfuseError(f"covariates has {len(block)} rows for {len(images)} images")
        return [block]


def _extract_features(extractor: Extractor, images: Tensor) -> Tensor:
    if extractor.needs_float64 and images.is_mps:  # Apple's GPUs have no float64.
        return extractor.cpu()(images.cpu()).float().to(images.device)
    return extractor(images).float()
