"""A model file holds no rows, and is refused unless its parts fit together."""

import numpy as np
import pytest
import scipy.sparse as sp

from daskelm import ELMRegressor, load
from daskelm._data.columns.inputs import round_midpoints, round_outwards
from daskelm._terms.dense.ridge import anonymise
from tests.helpers import regression, weights


@pytest.mark.parametrize("options", [{"hidden": 400}, {"hidden": 5, "tilings": 4}])
def test_no_value_of_a_row_is_saved(options, tmp_path):
    X, y = regression(300, 3)
    ELMRegressor(**options, random_state=0).fit(X, y).save(tmp_path / "model")
    arrays = dict(np.load(tmp_path / "model"))
    saved = np.concatenate([own.ravel() for own in arrays.values() if own.dtype.kind == "f"])
    ordered = np.sort(X, axis=0)
    for telling in X, y, (X - X.mean(axis=0)) / X.std(axis=0), (ordered[1:] + ordered[:-1]) / 2:
        assert not np.isin(telling.round(12), saved.round(12)).any()


def test_residuals_do_not_add_up_to_targets():
    X = regression(300, 3)[0]
    residuals = ELMRegressor(5, random_state=0).fit(X, X[:, 0])._model.residuals
    assert np.isin((residuals.predictions + residuals.scaled).round(6), X.round(6)).mean() < 0.1


@pytest.mark.filterwarnings("ignore:An update keeps")
@pytest.mark.parametrize("sparse", [False, True])
def test_made_up_rows_serve_as_the_real_ones(sparse, tmp_path):
    (X, Y), w = regression(80, outputs=2), weights(80)
    X = sp.random_array((80, 1100), density=0.02, rng=0, format="csr") if sparse else X
    model = ELMRegressor(100, alpha=0.01, random_state=0).fit(X[:50], Y[:50], w[:50])
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    np.testing.assert_allclose(loaded.leverage(X), model.leverage(X), rtol=1e-5)
    first, second = (own.partial_fit(X[50:], Y[50:]).coef_ for own in (loaded, model))
    np.testing.assert_allclose(first, second, atol=1e-7)


def test_sparse_rows_that_are_too_wide_to_mix_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(anonymise, "_MAX_FILLED_ENTRIES", 100)
    X = sp.random_array((30, 1100), density=0.02, rng=0, format="csr")
    with pytest.warns(UserWarning, match="without its summary"):
        ELMRegressor(5).fit(X, np.arange(30)).save(tmp_path / "model")
    assert load(tmp_path / "model")._model.readout.summary is None


def test_round_numbers_part_and_enclose_the_same_values():
    values = np.unique(np.random.default_rng(0).lognormal(0, 9, 500))
    assert ((values[:-1] < round_midpoints(values)) & (round_midpoints(values) < values[1:])).all()
    low, high = round_outwards(np.array([values[:-1], values[1:]]))
    assert ((low > 0) | (values[:-1] < 1e-3 * values[1:])).all()
    assert ((low <= values[:-1]) & (high >= values[1:])).all()


def test_any_table_of_another_length_is_refused(tmp_path):
    X, y = regression(300, 3, outputs=2)
    ELMRegressor(5, tilings=4, random_state=0).fit(X**3, y).save(tmp_path / "model")
    arrays = dict(np.load(tmp_path / "model"))
    edits = [{name: own[:-1]} for name, own in arrays.items() if "choice" not in name]
    cuts, masks = (f"content.model.tiles.tilings.{name}" for name in ("cuts", "masks"))
    huge = np.where(np.arange(4) > 0, np.uint32(2**32 - 1), arrays[cuts])
    edits.append({cuts: huge, masks: np.full_like(arrays[masks], 2**32 - 1)})
    edits.append({(name := "content.model.dense.features.layer.warp.inputs"): arrays[name] + 1})
    for edit in edits:
        np.savez(tmp_path / "edited.npz", **arrays | edit)
        with pytest.raises(ValueError, match="is damaged"):
            load(tmp_path / "edited.npz")
