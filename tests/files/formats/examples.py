"""The data and the fits behind the example files ``VERSION-*`` in this folder.

To record a format, run ``python -m tests.files.formats.examples VERSION`` with the release that
introduces it. That adds the examples that have no file yet: a released format's files never change.
"""

import json
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.frozen import FrozenEstimator

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer

FOLDER = Path(__file__).parent
LAST_STORE_VERSION = 3
ROW = np.arange(300)
# Stored, since a layer knows its shaping rows by eleven digits, and CPUs round powers differently.
X = np.load(FOLDER / "inputs.npy")
Y = X[:, 0] * X[:, 1] + np.abs(X[:, 2]) + 0.1 * np.cos(ROW**2)
CLASS = np.digitize(Y, [0.4, 0.9])
STEP = 1.0 * (X[:, 0] > 0.5) * (X[:, 1] < 0)
WIDE = sp.csr_array(
    (1.0 + np.arange(200) % 3, np.arange(200) ** 2 % 1100, 5 * np.arange(41)), shape=(40, 1100)
)
FRAME = pd.DataFrame(
    {
        "size": np.where(ROW % 11, np.exp(3 * X[:, 0]), np.nan),
        "town": np.where(
            ROW % 50, np.array(["Bern", "BERN", "Zürich", None, "NA", "7.0"])[ROW % 6], ROW
        ),
        "shop": pd.Categorical(np.array([10, 20, 30])[ROW % 3]),
        "open": X[:, 1] > 0,
        "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.where(ROW % 13, ROW, np.nan), "D"),
    }
).astype({"town": object})
PRICE = Y + ROW % 6 + FRAME["open"].to_numpy()
LABEL = np.array(["low", "mid", "high"])[np.digitize(PRICE, [2.5, 5])]
HOURS = pd.date_range("2024-03-20", periods=300, freq="5h")  # across a change to summer time
RISING = pd.DataFrame({"x": X[:, 0], "when": HOURS})
ZONED = RISING.assign(when=HOURS.tz_localize("UTC").tz_convert("Europe/Zurich"))
DAILY = Y + np.cos(HOURS.hour.to_numpy() * np.pi / 12)
SHOPS = pd.DataFrame(
    {"shop": np.array(list("abc"))[ROW % 3], "when": np.datetime64("2024-01-01") + ROW // 3}
)
SOLD = (1 + ROW % 3) * (3 + ROW / 100 + (ROW // 3 % 7 > 4)) + 0.1 * np.cos(ROW**2)
USER, ITEM = np.divmod(np.arange(2400) * 7 % 3001, 50)
PAIRS = pd.DataFrame({"user": np.char.add("u", USER.astype(str)), "item": ITEM.astype(str)})
PAIRS["item"] = "i" + PAIRS["item"]
RATING = np.cos(USER**2) * np.sin(ITEM**2) + 0.1 * np.cos(np.arange(2400) ** 2)
FIT_OPTIONS = {name: {"time": HOURS} for name in ("trend", "tile-trend")}
FIT_OPTIONS |= {"levels": {"time": "when"}, "log-levels": {"time": "when"}}
FIT_OPTIONS |= {"offset": {"offset": "x"}, "break": {"time": "when"}}
FIT_OPTIONS |= {name: {"offset": "x"} for name in ("odds", "rates", "plain-rates")}
FIT_OPTIONS |= {name: {"time": "when"} for name in ("count-levels", "class-levels", "new-series")}
FIT_OPTIONS |= {"planned-levels": {"time": "when"}, "groups": {"groups": ROW % 20}}
PLANNED = SHOPS.assign(price=X[:, 0])
ACCOUNTS = pd.DataFrame({"account": np.arange(13_000) * 7 % 4500 * 1013})
BALANCE = np.cos(ACCOUNTS.account.to_numpy() % 1000) + 0.1 * np.cos(np.arange(13_000) ** 2)
WORDS = np.array(["good", "poor", "fresh", "stale", "cheap", "dear", "and", "the", "very"])
PICKS = np.arange(300 * 7).reshape(300, 7) ** 3 % 1009 % len(WORDS)
REVIEWS = pd.DataFrame({"x": X[:, 0], "review": [" ".join(words) for words in WORDS[PICKS]]})
STARS = X[:, 0] + np.sum(PICKS == 0, axis=1) - np.sum(PICKS == 1, axis=1)
PRODUCTS = PAIRS[["item"]].assign(mass=np.cos(ITEM))
FIT_OPTIONS |= {"holidays": {"time": "when"}}


def examples(version):
    """Each example's estimator, inputs and targets."""
    seeded = {"random_state": 0}
    first = {
        "log-loss": (ELMClassifier(8, loss="log_loss", alpha=1e-3, **seeded), X, CLASS),
        "binary": (ELMClassifier(8, class_weight={True: 2}, **seeded), X, CLASS > 0),
        "elastic-net": (ELMRegressor(12, l1_ratio=[0.5, 1], **seeded), X, Y),
        "rbf": (ELMRegressor(HiddenLayer(8, activation="rbf", dtype="float32"), **seeded), X, Y),
        "outputs": (ELMRegressor(8, alpha=np.array([0.1, 1e-3]), **seeded), X, np.c_[Y, X[:, 0]]),
        "steps": (ELMRegressor(12, alpha=0, neuron_step=4, **seeded), X, Y),
        "frozen": (ELMRegressor(FrozenEstimator(HiddenLayer(8, **seeded).fit(X)), alpha=1), X, Y),
        "sparse": (ELMRegressor(6, **seeded), WIDE, Y[:40]),
        "frame": (ELMRegressor(10, **seeded), FRAME, PRICE),
        "labels": (ELMClassifier(HiddenLayer(12, weights="adaptive"), **seeded), FRAME, LABEL),
    }
    if version == 1:
        return first
    counts = np.floor(PRICE + 1)
    second = first | {
        "tiles": (ELMRegressor(8, tilings=6, **seeded), FRAME, PRICE),
        "tile-labels": (ELMClassifier(8, tilings=6, loss="log_loss", **seeded), FRAME, LABEL),
        "boxes": (ELMRegressor(HiddenLayer(40, weights="adaptive"), **seeded), X, STEP),
        "poisson": (ELMRegressor(8, loss="poisson", **seeded), FRAME, counts),
        "tweedie": (ELMRegressor(8, loss="tweedie", power=1.3, **seeded), X, Y**2),
        "tile-binary": (ELMClassifier(8, tilings=6, **seeded), FRAME, PRICE > 4),
        "tile-poisson": (ELMRegressor(8, tilings=6, loss="poisson", **seeded), FRAME, counts),
        "tile-gamma": (ELMRegressor(8, tilings=6, loss="gamma", **seeded), X, 1 + Y**2),
        "tile-tweedie": (ELMRegressor(8, tilings=6, loss="tweedie", power=1.3, **seeded), X, Y**2),
        "trend": (ELMRegressor(8, **seeded), RISING, DAILY + ROW / 20),
        "tile-trend": (ELMRegressor(8, tilings=6, **seeded), RISING, DAILY + ROW / 20),
        "zoned": (ELMRegressor(8, **seeded), ZONED, DAILY),
        "tile-zoned": (ELMRegressor(8, tilings=6, **seeded), ZONED, DAILY),
    }
    if version == 2:
        return second
    small = {"hidden": 8, "tilings": 6, **seeded}
    kept = (
        "frame",
        "labels",
        "sparse",
        "elastic-net",
        "tile-labels",
        "tile-tweedie",
        "tiles",
        "zoned",
        "trend",
        "log-loss",
        "frozen",
    )
    third = {name: second[name] for name in kept} | {
        "levels": (ELMRegressor(**small), SHOPS, SOLD - 10),
        "log-levels": (ELMRegressor(**small), SHOPS, SOLD),
        "factors": (ELMRegressor(8, tilings="auto", **seeded), PAIRS, RATING),
        "monotone": (ELMRegressor(monotonic_cst=[1, 0, 0], **small), X[:, :3], Y),
        "offset": (ELMRegressor(**small), RISING, DAILY + X[:, 0]),
        "huber": (ELMRegressor(loss="huber", **small), FRAME, PRICE),
        "updated": (ELMRegressor(**small), FRAME, PRICE),
        "default": (ELMRegressor(tilings=12, **seeded), FRAME, PRICE),
        "default-labels": (ELMClassifier(tilings=12, **seeded), FRAME, LABEL),
        "default-few-rows": (ELMRegressor(8, tilings="auto", **seeded), X[:100], Y[:100]),
        "default-few-counts": (
            ELMRegressor(8, tilings="auto", loss="poisson", **seeded),
            FRAME[:100],
            counts[:100],
        ),
        "rare-class": (ELMClassifier(8, **seeded), X, np.where(ROW % 75, CLASS, 3)),
        "tile-outputs": (ELMRegressor(**small), X, np.c_[Y, 100 * STEP]),
        "identifiers": (ELMRegressor(**small), ACCOUNTS, BALANCE),
        "groups": (ELMRegressor(**small), FRAME, PRICE),
        "odds": (ELMClassifier(loss="log_loss", **small), RISING, DAILY + X[:, 0] > 1),
        "rates": (ELMRegressor(loss="poisson", **small), RISING, counts),
        "plain-rates": (ELMRegressor(8, loss="poisson", **seeded), RISING, counts),
        "count-levels": (ELMRegressor(loss="poisson", **small), SHOPS, SOLD.round()),
        "class-levels": (ELMClassifier(**small), SHOPS, SOLD > 8),
        "planned-levels": (ELMRegressor(series="shop", **small), PLANNED, SOLD - 3 * X[:, 0]),
        "new-series": (ELMRegressor(**small), SHOPS, SOLD),
    }
    if version == 3:
        return third
    return third | {
        "break": (ELMRegressor(**small), RISING, np.where(ROW < 150, 5, -5) * X[:, 0]),
        "words": (ELMRegressor(tilings=6, **seeded), REVIEWS, STARS),
        "lookup": (ELMRegressor(**small), PRODUCTS, np.sin(ITEM**2)),
        "qr": (ELMRegressor(8, solver="qr", **seeded), X, Y),
        "holidays": (ELMRegressor(holidays="US", season=7, **small), SHOPS, SOLD),
        "noisy-level": (ELMRegressor(**small), FRAME, PRICE),
    }


def outputs(model, inputs):
    """What a model says of the first rows."""
    methods = ("decision_function", "predict_proba") if hasattr(model, "classes_") else ("predict",)
    return {name: getattr(model, name)(inputs[:13]).tolist() for name in methods}


def assessment(model, inputs):
    found = {name: value for name, value in model.validation_.items() if isinstance(value, float)}
    if not (hasattr(model, "classes_") or isinstance(model.hidden, FrozenEstimator)):
        found["intervals"] = model.predict_interval(inputs[:13]).tolist()
    return found | {"importances": model.relevance_.tolist()}


def explanations(model, inputs):
    """Its contributions and quantiles, and the bounds of its forecast."""
    found = {"contributions": model.predict_contributions(inputs[:3]).tolist()}
    if not (hasattr(model, "classes_") or isinstance(model.hidden, FrozenEstimator)):
        found["quantiles"] = model.predict_quantiles(inputs[:3], [0.2, 0.5]).tolist()
        if inputs is SHOPS:
            found["bounds"] = model.forecast(3, interval=0.8)[["lower", "upper"]].values.tolist()
    return found


def behaviour(model, inputs, targets, version):
    """Its outputs as it is, and once merged, updated, or fitted again on its layer."""
    found = {"as saved": outputs(model, inputs)}
    if version > 1:
        found["assessed"] = assessment(model, inputs)
    if version > 2:
        found["explained"] = explanations(model, inputs)
    if any(inputs is dated for dated in (RISING, ZONED, SHOPS, PLANNED)):
        found["later"] = outputs(model, inputs.assign(when=inputs.when + pd.Timedelta(days=70)))
    if model.solver_ in ("gram", "qr", "rows") and not (model.neuron_step or model.tilings):
        layer = FrozenEstimator(model.hidden_)
        again = type(model)(layer, alpha=[1e-3, 0.1], random_state=0).fit(inputs, targets)
        found["refitted"] = {"loss_path_": again.loss_path_.tolist()}
        model.set_params(alpha=0.01, l1_ratio=0)
        method = "decision_function" if hasattr(model, "classes_") else "predict"
        found["merged"] = {method: outputs(model.merge(model), inputs)[method]}
        model.partial_fit(inputs[:20], targets[:20])
        found["updated"] = {method: outputs(model, inputs)[method]}
    if inputs is SHOPS:
        found["forecast"] = {"prediction": model.forecast(3)["prediction"].astype(float).tolist()}
    return found


def fit_checkpointed(folder, n_neurons=4):
    with dask.config.set({"daskelm.checkpoint": folder}):
        data = np.arange(120.0).reshape(40, 3) % 7, np.arange(40) % 3
        return ELMClassifier(n_neurons, random_state=0).fit(*data)


def fit_checkpointed_tiles(folder):
    with dask.config.set({"daskelm.checkpoint": folder}):
        return ELMRegressor(4, tilings=4, random_state=0).fit(X, Y)


def record(version):
    for name, (model, inputs, targets) in examples(version).items():
        if not (saved := FOLDER / f"{version}-{name}.elm").exists():
            model.fit(inputs, targets, **FIT_OPTIONS.get(name, {}))
            if name == "updated":
                model.partial_fit(inputs[:50].assign(town="Chur"), targets[:50])
            if name == "noisy-level":
                noise = 4 * np.cos(ROW**3)
                model.partial_fit(inputs.assign(town="Chur"), targets + noise)
            if name == "new-series":
                week = inputs[-21:].replace({"shop": {"c": "d"}})
                model.partial_fit(week.assign(when=week.when + pd.Timedelta(days=7)), targets[-21:])
            model.save(saved)
            found = json.dumps(behaviour(model, inputs, targets, version))
            saved.with_suffix(".json").write_text(found + "\n")
    if not (folder := FOLDER / f"{version}-checkpoint").exists():
        fit_checkpointed(folder)
    if not (folder := FOLDER / f"{version}-tile-checkpoint").exists():
        found = json.dumps(outputs(fit_checkpointed_tiles(folder), X))
        folder.with_suffix(".json").write_text(found + "\n")
    if not (FOLDER / (store := f"{min(version, LAST_STORE_VERSION)}-rows.zarr")).exists():
        convert = "convert", "rows.csv", "--target", "price", "-o", store
        subprocess.run([sys.executable, "-m", "daskelm", *convert], cwd=FOLDER, check=True)


def recorded(version, name):
    """An example's behaviour in its own release: in a file of its own, or in the version's."""
    if (path := FOLDER / f"{version}-{name}.json").exists():
        return json.loads(path.read_text())
    return json.loads((FOLDER / f"{version}-expected.json").read_text())[name]


if __name__ == "__main__":
    record(int(sys.argv[1]))
