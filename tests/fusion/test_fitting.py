import numpy as np
import pandas as pd

from xrayfuse.fusion.fitting import Fitter
from xrayfuse.fusion.fusion import Block
from xrayfuse.tasks.multiclass import Multiclass


def test_screening_keeps_uncorrelated_covariate():
    rng, rows = np.random.default_rng(0), np.arange(600)
    ages = rng.uniform(20, 80, len(rows))
    y = (abs(ages - 50) > 15).astype(int)
    features = (rng.normal(size=(len(rows), 200)) + 0.2 * y[:, None]).astype(np.float32)
    covariates = pd.DataFrame({"age": ages.round()})
    task = Multiclass.from_classes(["no", "yes"], None)
    fitter = Fitter([Block("a", features)], task, np.eye(2)[y], covariates=covariates)
    head = {"name": "lightgbm", "columns": 5, "trees": 40}
    fitted = fitter.fit(head, rows, np.array_split(rows, 2))
    assert (fitted.held_out_outputs.argmax(axis=1) == y[fitted.held_out_rows]).mean() > 0.85
