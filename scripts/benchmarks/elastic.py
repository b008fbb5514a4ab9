"""Elastic nets on the same H. The peers are given H in memory, and its making is not timed."""

import warnings
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import ElasticNetCV, LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks import data
from benchmarks.harness import heading, isolated, row, spread, timed
from daskelm import ELMClassifier, ELMRegressor, HiddenLayer


def run(folder: Path | None) -> None:
    warnings.simplefilter("ignore")  # the table shows who has converged
    _path()
    _log_loss()
    if folder:
        _class_paths(folder)
    if data.FASHION.exists():
        heading(
            "Fashion-MNIST, 1000 neurons, log loss",
            "alpha",
            "seconds",
            "passes",
            "accuracy",
            "peak MB",
        )
        for alpha in (1e-4, "auto"):
            figures, peak = isolated(_fashion, alpha)
            row([*figures, peak])


def _penalty(coef: np.ndarray, alpha: float, ratio: float) -> float:
    return alpha * (ratio * np.abs(coef).sum() + (1 - ratio) / 2 * np.sum(coef**2))


def _path() -> None:
    X, y = data.generated(100_000, 16, seed=1)
    grid = np.logspace(-6, -0.5, 50), [0.1, 0.5, 1.0]
    ours, seconds = timed(
        ELMRegressor(500, alpha=grid[0], l1_ratio=grid[1], random_state=0).fit, X, y
    )
    H = ours.hidden_.transform(X)
    title = "5-fold path of 50 alphas and 3 ratios: 100,000 x 16, 500 neurons"
    heading(title, "", "seconds", "alpha", "l1_ratio", "objective above daskelm's, same penalty")
    row(["daskelm, from X", seconds, ours.alpha_, ours.l1_ratio_, ""])
    peer = ElasticNetCV(alphas=grid[0], l1_ratio=grid[1], cv=5, precompute=True, n_jobs=-1)
    peer, seconds = timed(peer.fit, H, y)
    penalty = float(peer.alpha_), float(peer.l1_ratio_)
    same = ELMRegressor(FrozenEstimator(ours.hidden_), alpha=penalty[0], l1_ratio=penalty[1]).fit(
        X, y
    )
    theirs, least = (
        np.mean((H @ m.coef_ + m.intercept_ - y) ** 2) / 2 + _penalty(m.coef_, *penalty)
        for m in (peer, same)
    )
    row(["ElasticNetCV", seconds, *penalty, f"{theirs / least - 1:.1e}"])


def _class_paths(folder: Path) -> None:
    heading("5-fold paths, 1000 neurons, five turns", "", "rows", "l1_ratio", "seconds", "range")
    for name in ("segment", "satimage"):
        X, y = data.real(folder, name)
        for ratio in (1.0, 0.2):
            models = (ELMClassifier(1000, l1_ratio=ratio, random_state=seed) for seed in range(5))
            times = [timed(model.fit, X, y)[1] for model in models]
            row([name, len(y), ratio, np.median(times), spread(times)])


def _log_loss() -> None:
    from dask_ml.linear_model import LogisticRegression as DaskLogistic

    # A pure L1 term, because dask-ml's elastic-net proximal step returns its input unchanged.
    (X, y), alpha, ratio = data.generated(50_000, 16, seed=1), 1e-4, 1.0
    y = y > np.median(y)
    layer = FrozenEstimator(HiddenLayer(300, random_state=0).fit(X))
    H, C = np.ascontiguousarray(layer.transform(X)), 1 / (alpha * len(y))
    chunked = da.from_array(H, (25_000, -1)), da.from_array(y.astype(float), 25_000)
    fits: dict[str, tuple[Any, Any]] = {
        f"daskelm, {s}": (
            ELMClassifier(layer, loss="log_loss", alpha=alpha, l1_ratio=ratio, solver=s),
            (X, y),
        )
        for s in ("newton", "apg")
    }
    fits["scikit-learn, saga"] = (
        LogisticRegression(C=C, l1_ratio=ratio, solver="saga", max_iter=200),
        (H, y),
    )
    # It standardises H and so penalises other weights, but ends far higher with that turned off.
    for solver, iterations in {"admm": 10, "proximal_grad": 1000}.items():
        fits[f"dask-ml, {solver}"] = (
            DaskLogistic("l1", C=C, solver=solver, max_iter=iterations),
            chunked,
        )
    title = "Log loss, alpha 1e-4, l1_ratio 1: 50,000 x 16, 300 neurons"
    heading(title, "", "seconds", "passes", "objective above the first")
    least = None
    for name, (model, arguments) in fits.items():
        with threadpool_limits(1 if "dask-ml" in name else None):  # its tasks fill the cores
            _, seconds = timed(model.fit, *arguments)
        margins = (2 * y - 1) * (H @ np.ravel(model.coef_) + model.intercept_)
        objective = np.logaddexp(0, -margins).mean() + _penalty(model.coef_, alpha, ratio)
        least = least or objective
        row([name, seconds, getattr(model, "n_passes_", ""), f"{objective / least - 1:.1e}"])


def _fashion(alpha: float | str) -> list[Any]:
    model, seconds = timed(
        ELMClassifier(1000, loss="log_loss", alpha=alpha, random_state=0).fit,
        *data.fashion("train"),
    )
    return [
        f"{alpha}: {model.alpha_:.2g}",
        seconds,
        model.n_passes_,
        model.score(*data.fashion("t10k")),
    ]
