"""Van Heeswijk and Miche, "Binary/ternary extreme learning machines", Neurocomputing, 2015."""

from pathlib import Path

import numpy as np
from benchmarks import data
from benchmarks.harness import heading, row
from matplotlib.figure import Figure
from sklearn.model_selection import train_test_split

from daskelm import ELMRegressor, HiddenLayer

TRAINING_ROWS = {
    "abalone": 2000,
    "delta_elevators": 4000,
    "computer_activity": 4000,
    "census_house_8l": 10_000,
    "california_housing": 8000,
}
TABLE_2 = {
    "ELM": (1.694, 0.708, 0.232, 0.638, 0.520),
    "LOO(CV)-ELM": (0.668, 0.605, 0.229, 0.630, 0.515),
    "gaussian": (0.651, 0.602, 0.178, 0.584, 0.506),
    "binary": (0.653, 0.602, 0.205, 0.592, 0.510),
    "ternary": (0.646, 0.602, 0.165, 0.583, 0.503),
}
TABLE_3 = {  # without and with 30 noise inputs
    "abalone": {
        "gaussian": (0.6509, 0.6949),
        "binary": (0.6537, 0.6926),
        "ternary": (0.6475, 0.6763),
    },
    "computer_activity": {
        "gaussian": (0.1773, 0.3650),
        "binary": (0.1987, 0.2335),
        "ternary": (0.1653, 0.1967),
    },
}
SCHEMES = ("gaussian", "binary", "ternary")


def _model(kind: str, n_neurons: int, seed: int, dtype: str = "float64") -> ELMRegressor:
    if kind in SCHEMES:
        return ELMRegressor(
            HiddenLayer(n_neurons, weights=kind, scale="bip", dtype=dtype), random_state=seed
        )
    # The paper does not say how it scales the plain ELM. This is about U(-5, 5) on eight inputs.
    layer = HiddenLayer(n_neurons, weights="uniform", scale=8.0)
    return ELMRegressor(
        layer, alpha=0, neuron_step=None if kind == "ELM" else 10, random_state=seed
    )


def _error(
    folder: Path,
    name: str,
    kind: str,
    n_splits: int,
    n_neurons: int = 1000,
    n_noise: int = 0,
    dtype: str = "float64",
) -> float:
    inputs, target = data.real(folder, name)
    errors = []
    for seed in range(n_splits):
        X = np.hstack([inputs, np.random.default_rng(seed).normal(size=(len(target), n_noise))])
        split = train_test_split(
            X, target / target.std(), train_size=TRAINING_ROWS[name], random_state=seed
        )
        predicted = _model(kind, n_neurons, seed, dtype).fit(*split[::2]).predict(split[1])
        errors.append(np.sqrt(np.mean((predicted - split[3]) ** 2)))
    return float(np.mean(errors))


def table_2(folder: Path, n_splits: int) -> None:
    heading("Paper 1, Table 2: test RMSE with 1000 neurons (the paper's)", "", *TRAINING_ROWS)
    for kind, published in TABLE_2.items():
        errors = (_error(folder, name, kind, n_splits) for name in TRAINING_ROWS)
        row(
            [
                kind,
                *(
                    f"{ours:.4f} ({theirs:.3f})"
                    for ours, theirs in zip(errors, published, strict=True)
                ),
            ]
        )
    single = (_error(folder, name, "ternary", n_splits, dtype="float32") for name in TRAINING_ROWS)
    row(["ternary, float32", *(f"{error:.4f}" for error in single)])


def table_3(folder: Path, n_splits: int) -> None:
    heading(
        "Paper 1, Table 3: 30 noise inputs (the paper's)", "", "weights", "without", "with", "loss"
    )
    for name, schemes in TABLE_3.items():
        for kind, theirs in schemes.items():
            ours = [_error(folder, name, kind, n_splits, n_noise=count) for count in (0, 30)]
            pairs = zip([*ours, ours[1] - ours[0]], [*theirs, theirs[1] - theirs[0]], strict=True)
            row([name, kind, *(f"{a:.3f} ({b:.3f})" for a, b in pairs)])


def figure_2(folder: Path, n_splits: int) -> Figure:
    figure, sizes = (
        Figure(figsize=(10, 7), layout="constrained"),
        (20, 50, 100, 200, 400, 700, 1000),
    )
    names = [name for name in TRAINING_ROWS if name != "delta_elevators"]
    for axes, name in zip(figure.subplots(2, 2).flat, names, strict=True):
        curves = {
            kind: [_error(folder, name, kind, n_splits, size) for size in sizes] for kind in TABLE_2
        }
        for kind, errors in curves.items():
            axes.plot(sizes, errors, "--" if kind == "ELM" else "-", label=kind)
        least = min(map(min, curves.values()))
        axes.set(title=name, xlabel="neurons", ylabel="test RMSE", ylim=(0.97 * least, least + 0.2))
    axes.legend()
    return figure


def figure_4(folder: Path, n_splits: int) -> Figure:
    figure, counts = Figure(figsize=(10, 3.6), layout="constrained"), (0, 5, 10, 20, 30)
    for axes, name in zip(figure.subplots(1, 2), TABLE_3, strict=True):
        for kind in SCHEMES:
            axes.plot(
                counts,
                [_error(folder, name, kind, n_splits, n_noise=n) for n in counts],
                label=kind,
            )
        axes.set(title=name, xlabel="noise inputs", ylabel="test RMSE")
    axes.legend()
    return figure


def figure_5(folder: Path, n_splits: int) -> Figure:
    """Relevance with five noise inputs (R) and five from another table (D)."""
    figure, foreign = (
        Figure(figsize=(11, 7), layout="constrained"),
        data.real(folder, "delta_elevators")[0],
    )
    for column, name in zip(figure.subplots(3, 2).T, TABLE_3, strict=True):
        inputs, y = data.real(folder, name)
        labels = [f"{k}{i}" for k in "RD" for i in range(1, 6)] + [
            str(i + 1) for i in range(inputs.shape[1])
        ]
        for axes, kind in zip(column, SCHEMES, strict=True):
            shares = []
            for seed in range(n_splits):
                rng = np.random.default_rng(seed)
                rows = rng.permutation(len(y))[: TRAINING_ROWS[name]]
                X = np.hstack([rng.normal(size=(len(rows), 5)), foreign[rows, :5], inputs[rows]])
                shares.append(_model(kind, 1000, seed).fit(X, y[rows]).relevance_)
            axes.bar(labels, np.mean(shares, axis=0), color=["0.7"] * 10 + ["C0"] * inputs.shape[1])
            axes.set(title=f"{name}, {kind}", ylabel="relevance")
    return figure
