"""The pinball loss of one best model's quantiles, beside a LightGBM model for each level."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import mean_pinball_loss

from benchmarks import boosting
from benchmarks.harness import heading, row
from daskelm import ELMRegressor

SETS = "hotel_rates", "diamonds", "births", "flights"
_LEVELS = 0.1, 0.5, 0.9


def run(folder: Path, names: Sequence[str]) -> None:
    warnings.simplefilter("ignore")
    heading("Test pinball loss over LightGBM's (the share at or below)", "", *map(str, _LEVELS))
    ratios = []
    for name in names:
        X = pd.read_parquet(folder / "tables" / f"{name}.parquet")
        test, y, cells = X.pop("test").to_numpy(), X.pop("target").to_numpy(float), []
        model = ELMRegressor(random_state=0).fit(X[~test], y[~test])
        for level, ours in zip(_LEVELS, model.predict_quantiles(X[test], _LEVELS).T, strict=True):
            theirs = boosting.lightgbm(X[~test], y[~test], False, objective="quantile", alpha=level)
            losses = [mean_pinball_loss(y[test], q, alpha=level) for q in (ours, theirs(X[test]))]
            ratios.append(losses[0] / losses[1])
            cells.append(f"{ratios[-1]:.2f} ({np.mean(y[test] <= ours):.1%})")
        row([name, *cells])
    print(f"\nGeometric mean: {np.exp(np.log(ratios).mean()):.3f}")
