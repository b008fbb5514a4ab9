"""A new kind of term needs only a `Term`, a `Stage`, and a line in the registry."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor, load
from daskelm._data.records import record, require_floats
from daskelm._data.rows.block import Parts
from daskelm._io.format.archive import Schema
from daskelm._io.format.model import MODEL_RECORDS
from daskelm._terms.base import ZERO_PRIOR, Description, Term
from daskelm._terms.cost import Cost
from daskelm._terms.stage import Addition, Stage
from tests.helpers import assert_onnx_agrees
from tests.properties.problems import assert_contributions_add_up

FREQUENCY = 40.0  # No dense layer of a few neurons can follow so quick a wave.


@dataclass(frozen=True)
class Wave(Term):
    """A sine of the first column, for squared loss."""

    height: np.ndarray
    precision: float

    def scores(self, X, X_in_range=None):
        return np.sin(FREQUENCY * X[:, :1]) * self.height

    def solve(self, rows, prior):
        products, squares = rows.blocks.reduce("wave", wave_sums).items
        precision = self.precision if prior.keeps_weights else 0.0
        return Wave(
            (products + precision * self.height) / (squares + precision), squares + precision
        )

    def scaled(self, factors):
        return Wave(self.height * factors, self.precision)

    def to_onnx(self, X, X_in_range):
        return (X.take([0]) * FREQUENCY).apply("Sin") * self.height

    @property
    def column_shares(self):
        return {0: 1.0}

    def check(self, n_columns, n_outputs):
        require_floats(self.height, n_outputs)

    def describe(self, columns):
        return Description("Wave", f"of height {self.height[0]:.1f}", 1, 1)


def wave_sums(block):
    wave = np.sin(FREQUENCY * block.X[:, 0])
    return Parts(((block.weights * wave) @ (block.y - block.base), block.weights @ wave**2))


class WaveStage(Stage):
    name = "Wave"
    records = (record("wave", Wave, "height", "precision"),)

    def cost(self, table):
        return Cost(passes=2)

    def choose(self, data):
        return Addition(Wave(np.zeros(1), 0.0).solve(data.training, ZERO_PRIOR))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    """Do what the line in the registry would."""
    monkeypatch.setattr("daskelm._fit.plan.STAGES", (WaveStage(),))
    schema = Schema(*MODEL_RECORDS, *WaveStage.records)
    monkeypatch.setattr("daskelm._io.format.model.MODEL_SCHEMA", schema)


def rows(days, height):
    rng = np.random.default_rng(days[0])
    X = pd.DataFrame({"x": rng.uniform(-3, 3, 10 * len(days)), "day": np.repeat(days, 10)})
    return X, height * np.sin(FREQUENCY * X.x) + rng.normal(0, 0.1, len(X))


def test_it_fits_backtests_saves_exports_explains_and_updates(tmp_path):
    X, y = rows(np.arange(100), height=2)
    model = ELMRegressor(5, tilings=1, horizon=5, random_state=0).fit(X, y, time="day")
    assert "of height 2.0" in model.summary()
    assert model.validation_["rmse"] < 0.4 and len(model.validation_["origins"]) == 3

    model.save(tmp_path / "wave.elm")
    model = load(tmp_path / "wave.elm")
    assert_onnx_agrees(model, X[:50])
    assert_contributions_add_up(model, X[:50], None)

    model.partial_fit(*rows(np.arange(100, 200), height=4))
    assert "of height 3.0" in model.summary()
