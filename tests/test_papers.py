"""Short versions of the papers' results. ``scripts/reproduce.py`` has the full ones."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import train_test_split

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer
from tests.helpers import CountingStore, objective, write_group


def rmse(X, y, n_train, seed, weights="ternary"):
    X, X_test, y, y_test = train_test_split(X, y / y.std(), train_size=n_train, random_state=seed)
    model = ELMRegressor(HiddenLayer(weights=weights, scale="bip"), random_state=seed).fit(X, y)
    return np.sqrt(np.mean((model.predict(X_test) - y_test) ** 2))


@pytest.mark.parametrize(
    ("name", "n_train", "published"),
    [
        ("abalone", 2000, 0.646),
        ("delta_elevators", 4000, 0.602),
        ("computer_activity", 4000, 0.165),
        ("census_house_8l", 10000, 0.583),
        ("california_housing", 8000, 0.503),
    ],
)
def test_ternary_error(name, n_train, published, paper_set):
    X, y = paper_set(name)
    seeds = range(20_000 // n_train)  # large tables vary little between splits
    assert np.mean([rmse(X, y, n_train, seed) for seed in seeds]) <= 1.015 * published


def test_ternary_weights_withstand_noise_inputs(paper_set):
    X, y = paper_set("computer_activity")
    noisy = np.hstack([X, np.random.default_rng(0).normal(size=(len(X), 30))])
    loss = {w: rmse(noisy, y, 4000, 0, w) - rmse(X, y, 4000, 0, w) for w in ("ternary", "gaussian")}
    assert loss["ternary"] < loss["gaussian"] / 3


@pytest.mark.parametrize("name", ["magic", "spambase", "satimage"])
def test_log_loss_needs_few_reads(name, paper_set):
    X, y = paper_set(name)
    X, y, store = X.to_numpy(float), pd.factorize(y)[0] + 1, CountingStore()
    group = write_group(store, 2500, X=X, y=y)
    model = ELMClassifier(300, loss="log_loss", alpha=1e-4, l1_ratio=0.5, random_state=0)
    model.fit(group["X"], group["y"])
    assert set(store.reads.values()) == {model.n_passes_}
    assert model.n_passes_ <= 26
    # Weak duality bounds the optimum from below, with no other solver to trust.
    H, residuals = (
        model.hidden_.transform(X),
        model.predict_proba(X) - (y[:, None] == model.classes_),
    )
    pull = np.abs(residuals[:, -len(model.coef_) :].T @ H) / len(y)
    chances = model.predict_proba(X).clip(1e-300)
    bound = -np.sum(chances * np.log(chances)) / len(y) - np.sum((pull - 5e-5).clip(0) ** 2) / 1e-4
    assert objective(model, H, y, 1e-4, 0.5) == pytest.approx(bound, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "metric", "least"), [("abalone", "r2", 0.55), ("mushroom", "accuracy", 1)]
)
def test_straight_from_the_files(name, metric, least, data_folder, cli):
    table = pd.read_csv(data_folder / f"{name}.csv.gz", dtype=str)
    for part, path in zip(
        train_test_split(table, test_size=0.5, random_state=0), ("a.csv", "b.csv"), strict=True
    ):
        part.to_csv(path, index=False)
    cli("train", "a.csv", "--neurons", 1000, "-o", "model.elm")
    assert json.loads(cli("evaluate", "model.elm", "b.csv", "--json").stdout)[metric] >= least
