"""Guo, "Extreme Learning Machine with Elastic Net Regularization"."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks import data
from benchmarks.harness import heading, isolated, row, timed
from matplotlib.figure import Figure
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from daskelm import ELMClassifier, HiddenLayer

TABLE_3 = {  # test accuracy of ELM, sparse ELM, ELM-EN, SVM and MLP
    "breast": (98.24, 98.21, 98.25, 97.36, 89.01),
    "diabetes": (74.48, 74.67, 78.53, 73.96, 64.06),
    "mushroom": (100, 100, 100, 100, 78.15),
    "magic": (86.88, 86.2, 86.2, 85.73, 85.87),
    "arcene": (67, 61.5, 74.9, 82.94, None),
    "spambase": (93.7, 93, 93.5, 92.83, None),
    "iris": (97.33, 97.27, 97.35, 93.33, 61.33),
    "wine": (98.89, 97.92, 97.8, 97.75, 38.33),
    "segment": (96.1, 95.77, 96.12, 91.43, 78.17),
    "satimage": (90.95, 90.08, 90.35, 90.55, 63.84),
}
RATIOS = {"ELM": 0.0, "sparse ELM": 1.0, "ELM-EN": 0.2}


def _score(model: Any, X: Any, y: np.ndarray, n_train: int, n_splits: int) -> tuple[float, float]:
    """Mean test accuracy in per cent, and mean seconds to fit."""
    return tuple(_runs(model, X, y, n_train, n_splits).mean(axis=0))


def _runs(model: Any, X: Any, y: np.ndarray, n_train: int, n_splits: int) -> np.ndarray:
    """The accuracy and the seconds of each split, of shape (n_splits, 2)."""
    results = []
    for seed in range(n_splits):
        split = train_test_split(X, y, train_size=n_train, stratify=y, random_state=seed)
        if isinstance(model, ELMClassifier):
            model.set_params(random_state=seed)
        seconds = timed(model.fit, *split[::2])[1]
        results.append((100 * model.score(*split[1::2]), seconds))
    return np.array(results)


def spread(folder: Path, n_splits: int) -> None:
    """The paper's figures are of single splits, so set them among ours where its are higher."""
    warnings.simplefilter("ignore")
    columns = "mean", "deviation", "least", "greatest", "the paper's", "splits that reach it"
    heading(f"Paper 2, ELM-EN: accuracy over {n_splits} splits", "", *columns)
    for name in "breast", "diabetes", "iris":
        X, y = data.real(folder, name)
        model, published = ELMClassifier(1000, l1_ratio=RATIOS["ELM-EN"]), TABLE_3[name][2]
        accuracy = _runs(model, X, y, len(y) // 2, n_splits)[:, 0]
        figures = accuracy.mean(), accuracy.std(ddof=1), accuracy.min(), accuracy.max()
        n_reaching = int(np.sum(accuracy.round(2) >= published))
        row([name, *(f"{figure:.1f}" for figure in figures), str(published), n_reaching])


def table_3(folder: Path, n_splits: int) -> None:
    models = {name: ELMClassifier(1000, l1_ratio=ratio) for name, ratio in RATIOS.items()}
    peers = {"SVM": SVC(C=10), "MLP": MLPClassifier(random_state=0)}
    models |= {name: make_pipeline(StandardScaler(), peer) for name, peer in peers.items()}
    _table("the default layer", models, folder, n_splits)


def table_3_gaussian(folder: Path, n_splits: int) -> None:
    layer = HiddenLayer(activation="rbf", include_linear=False)
    models = {name: ELMClassifier(layer, l1_ratio=ratio) for name, ratio in RATIOS.items()}
    _table("1000 Gaussian neurons", models, folder, n_splits)


def _table(title: str, models: dict[str, Any], folder: Path, n_splits: int) -> None:
    warnings.simplefilter("ignore")
    heading(f"Paper 2, Table 3, with {title}: accuracy (the paper's), seconds", "", *models)
    for name, published in TABLE_3.items():
        X, y = data.real(folder, name)
        n_train = 4435 if name == "satimage" else len(y) // 2
        scores = (_score(model, X, y, n_train, n_splits) for model in models.values())
        cells = zip(scores, published, strict=False)
        row(
            [name, *(f"{ours:.1f} ({theirs or '-'}), {time:.1f}" for (ours, time), theirs in cells)]
        )


def dorothea(folder: Path, _: int) -> None:
    heading(
        "Dorothea, 800 training and 350 validation rows",
        "",
        "balanced accuracy",
        "seconds",
        "peak MB",
    )
    for options in (
        {},
        {"class_weight": "balanced"},
        {"class_weight": "balanced", "l1_ratio": 0.5},
    ):
        figures, peak = isolated(_dorothea, folder, options)
        row([", ".join(f"{k}={v!r}" for k, v in options.items()) or "defaults", *figures, peak])


def _dorothea(folder: Path, options: dict[str, Any]) -> tuple[float, float]:
    X, y = data.real(folder, "dorothea")
    model, seconds = timed(ELMClassifier(1000, random_state=0, **options).fit, X[:800], y[:800])
    return balanced_accuracy_score(y[800:], model.predict(X[800:])), seconds


def figure_wide(folder: Path, n_splits: int) -> Figure:
    """Accuracy against the number of neurons, which are alone in H as in the paper."""
    figure, sizes = Figure(figsize=(10, 7), layout="constrained"), (20, 50, 100, 200, 400, 1000)
    kinds = {
        "ELM, no penalty": {"alpha": 0},
        "sparse ELM": {"l1_ratio": 1},
        "ELM-EN": {"l1_ratio": 0.2},
    }
    for axes, name in zip(
        figure.subplots(2, 2).flat, ("arcene", "gisette", "dexter", "dorothea"), strict=True
    ):
        X, y = data.real(folder, name)
        problem = X, y, len(y) // 2, n_splits
        for kind, options in kinds.items():
            layers = (HiddenLayer(size, activation="rbf", include_linear=False) for size in sizes)
            axes.plot(
                sizes,
                [_score(ELMClassifier(x, **options), *problem)[0] for x in layers],
                label=kind,
            )
        axes.plot(
            sizes,
            [_score(ELMClassifier(size), *problem)[0] for size in sizes],
            "k--",
            label="daskelm's defaults",
        )
        axes.set(title=name, xlabel="neurons", ylabel="test accuracy, %", xscale="log")
    axes.legend()
    return figure
