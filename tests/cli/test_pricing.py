"""The commands' options for pricing: monotone constraints, offsets and contributions."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

from daskelm import ELMRegressor, load
from tests.helpers import contrary

SMALL = "--neurons", 10, "--tilings", 8, "--max-iter", 10


@pytest.fixture
def table(cli):
    """Write and return positive targets, with a column "old" to serve as a logarithmic offset."""
    X, y = contrary(400)
    frame = X.assign(old=np.linspace(-2, 2, len(X)))
    frame.assign(y=np.exp(y / 3 + frame["old"])).to_csv("rows.csv", index=False)
    return pd.read_csv("rows.csv")


@pytest.mark.slow
def test_a_model_remembers_its_offset_and_gives_contributions(cli, table):
    options = "--loss", "gamma", "--offset-column", "old", "--monotonic", "up=+, down=-"
    summary = cli("train", "rows.csv", *SMALL, *options, "-o", "m.elm").stdout
    assert "falls with down" in summary and "unused" not in summary
    model = load("m.elm")
    assert model.monotonic_cst == {"up": 1, "down": -1} and "old" not in model.feature_names_in_

    cli("predict", "m.elm", "rows.csv", "--contributions", "--quantiles", 0.5, "-o", "out.csv")
    out = pd.read_csv("out.csv")
    contributions = out[[*(f"contribution_{name}" for name in model.feature_names_in_), "base"]]
    np.testing.assert_allclose(out["prediction"], model.predict(table))
    np.testing.assert_allclose(out[["q0.5"]], model.predict_quantiles(table, [0.5]))
    np.testing.assert_allclose(contributions, model.predict_contributions(table), atol=1e-9)
    r2 = json.loads(cli("evaluate", "m.elm", "rows.csv", "--json").stdout)["r2"]
    assert r2 == pytest.approx(model.score(table, table["y"]))

    cli("report", "m.elm", "--data", "rows.csv", "-o", "page.html")
    assert f"to {np.log(out['prediction'].max()):.4g}." in Path("page.html").read_text()


def test_contributions_of_several_classes(cli, table):
    cli("train", "rows.csv", "--target", "kind", "--neurons", 5, "-o", "m.elm")
    cli("predict", "m.elm", "rows.csv", "--contributions", "-o", "out.zarr")
    cli("predict", "m.elm", "rows.csv", "--contributions", "-o", "out.csv")
    expected = load("m.elm").predict_contributions(table)[..., 0]
    np.testing.assert_allclose(zarr.open("out.zarr")["contribution_up"][:], expected, atol=1e-9)
    np.testing.assert_allclose(
        pd.read_csv("out.csv")["contribution_up_b"], expected[:, 1], atol=1e-9
    )


def test_mistakes(cli, table):
    train = "train", "rows.csv", "--neurons", 5, "-o", "m.elm"
    cli(*train, "--monotonic", "up", fails="entries such as")
    cli(*train, "--monotonic", "up=+,up=-", fails="'up' twice")
    cli(*train, "--monotonic", "kind=+", fails="'kind' is a category")
    cli(*train, "--offset-column", "down", fails="The offset is nan")
    cli(*train, "--offset-column", "old", "--checkpoint", "saved")
    cli(*train, "--offset-column", "up", "--checkpoint", "saved", fails="other data")
    cli("train", "rows.csv", "--update", "m.elm", "-o", "n.elm", fails="offset cannot update")
    ELMRegressor(5).fit(table[["up"]], table["y"], offset=table["old"]).save("m.elm")
    cli("predict", "m.elm", "rows.csv", "-o", "out.csv", fails="with --offset-column")
