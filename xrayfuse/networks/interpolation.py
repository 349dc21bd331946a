"""Chooses on validation among the trained weights, the initial ones and their weighted means."""

import math
from collections.abc import Callable, Mapping

from pytorch_lightning import Trainer
from torch import Tensor

from xrayfuse.errors import XrayfuseError
from xrayfuse.networks.early_stopping import BestWeightsCallback, copy_weights, keeps_last_weights
from xrayfuse.networks.learner import Learner
from xrayfuse.networks.monitors import choose_monitor


class WeightInterpolation:
    """Keeps the weights that `learner` has before a fit (Wortsman et al. 2022).

    A random output layer is never averaged. With a fitted one, the initial weights are validated as
    the fraction 0, but replace only weights that diverged. That layer underrates trained features,
    so it is for a refitted head to choose between the two.
    """

    def __init__(self, learner: Learner, trainer: Trainer, metric: str) -> None:
        self.learner, self.fractions = learner, list(learner.options.interpolation)
        if (monitor := choose_monitor(trainer, metric).name) not in learner.scores:
            if self.fractions:
                raise XrayfuseError(
                    f"training.interpolation cannot be chosen by {monitor}, which a callback logs"
                )
        elif learner.has_fitted_output and not keeps_last_weights(trainer):
            self.fractions.append(0.0)
        trunk = "network." if learner.adaptation.trunk is learner.network else "network.backbone."
        prefixes = ("network.", "output.") if learner.has_fitted_output else trunk
        self.initial_weights = {
            name.replace(".base_layer.", "."): weight  # The name once adapters are merged.
            for name, weight in (copy_weights(learner) if self.fractions else {}).items()
            if name.startswith(prefixes)
        }

    def choose_weights(
        self, best: BestWeightsCallback, validate: Callable[[], dict[str, float]]
    ) -> None:
        """Leave the trained learner with the best candidate, and record the choice in `best`."""
        if not self.fractions:
            return
        trained_weights = copy_weights(self.learner)

        def load_fraction(fraction: float) -> None:
            weights = interpolate_weights(self.initial_weights, trained_weights, fraction)
            self.learner.load_state_dict(weights)

        best.best_metrics = best.best_metrics or validate()
        for fraction in self.fractions:
            load_fraction(fraction)
            metrics, has_diverged = validate(), not math.isfinite(best.best_metrics["val_loss"])
            if (fraction > 0 or has_diverged) and best.is_improvement(metrics):
                best.best_metrics, best.interpolation = metrics, fraction
            if fraction == 0:
                best.start = metrics
        load_fraction(best.interpolation)
        if best.interpolation == 0:
            best.best_epoch = 0


def interpolate_weights(
    initial: Mapping[str, Tensor], trained: Mapping[str, Tensor], fraction: float
) -> dict[str, Tensor]:
    """Move `fraction` of the way from `initial` to `trained`. Keys not in `initial` are kept."""
    weights = dict(trained)
    for name in trained.keys() & initial.keys():
        start = initial[name].to(trained[name])
        weights[name] = start.lerp(trained[name], fraction) if start.is_floating_point() else start
    return weights
