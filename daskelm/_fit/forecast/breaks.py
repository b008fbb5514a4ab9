"""Finding a structural break: a time from which the inputs have another effect on the target.

States follow a series' level, but the static terms have one set of weights for the whole history.
After a break they would go on predicting what the many earlier rows did. So those rows then get
little weight. A small ELM looks for the break. It is fitted to the *changes* from each row to the
next of its series, in which the levels cancel.
"""

from dataclasses import replace

import numpy as np

from daskelm._data.columns.calendar import YEAR
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._fit.forecast.normalise import Normalisation
from daskelm._fit.forecast.panel import Panel
from daskelm._math.arrays import Bools, Floats
from daskelm._terms.dense.hidden_layer import Layer
from daskelm._terms.dense.working_targets import TRIAL_ROWS
from daskelm._terms.series.forecaster import ridge
from daskelm._terms.stage import SURE_GAIN_AMONG_MANY, is_sure_gain

_MIN_ROWS = 100  # on each side of a break; fewer could not both train and test a model
_MIN_TIMES = 8  # after a break; a shorter change may pass, and leaves no room for backtests
_N_CANDIDATES = 12
_PENALTIES = 1e-4, 1e-2, 1.0
# The earlier rows together keep this share of the later ones' weight, for what only they have seen.
_EARLIER_SHARE = 0.03
# Real tables without a break gain up to 8% in this trial, and lose by forgetting in the real fit.
_LARGE_GAIN = 0.15


def with_break(
    normalisation: Normalisation, panel: Panel, layer: Layer, sample: Block
) -> Normalisation:
    """Return the normalisation with little weight before the latest break, if there is one.

    ``sample`` is a random sample of the whole table.
    """
    changes = _changes(normalisation, panel, layer)
    while len(changes) > 2 * _MIN_ROWS:
        time = _likeliest_break(changes)
        later = sample[sample.time >= time]
        is_lasting = len(later) >= _MIN_ROWS and len(np.unique(later.time)) >= _MIN_TIMES
        if not (is_lasting and _forgetting_pays(changes, time, panel.axis.is_dated)):
            break
        changes = changes[changes.time >= time]
        earlier_weight = _EARLIER_SHARE * later.weights.sum() / sample.weights.sum()
        normalisation = replace(normalisation, break_time=time, earlier_weight=earlier_weight)
    return normalisation


def _changes(normalisation: Normalisation, panel: Panel, layer: Layer) -> Block:
    """Return a sample of the changes, sorted by time, with those of the hidden features as X."""
    order = np.lexsort([panel.rows.time, panel.series])
    pairs = np.c_[order[:-1], order[1:]][np.diff(panel.series[order]) == 0]
    pairs = pairs[np.argsort(pairs[:, 1])[:TRIAL_ROWS]]  # The panel's rows are in random order.
    pairs = pairs[np.argsort(panel.rows.time[pairs[:, 1]], kind="stable")]
    earlier, later = (normalisation(panel.rows[rows]) for rows in pairs.T)

    def targets(rows: Block) -> Floats:
        offsets = with_offsets(np.zeros(1), rows)
        if normalisation.coupling.kind == "log":
            return rows.y / np.exp(offsets)
        return rows.y - offsets if normalisation.coupling.has_identity_link else rows.y

    return Block(
        layer(later.X).toarray() - layer(earlier.X).toarray(),
        targets(later) - targets(earlier),
        np.minimum(later.weights, earlier.weights),
        time=later.time,
    ).weighted()


def _likeliest_break(changes: Block) -> float:
    """Return the time at which two ridge regressions, one on each side, leave the least error."""
    n_rows, width = changes.X.shape
    rows = np.sqrt(changes.weights / changes.weights.mean())[:, None] * np.c_[changes.X, changes.y]
    starts = n_rows - np.geomspace(n_rows - _MIN_ROWS, _MIN_ROWS, _N_CANDIDATES).astype(int)
    grams = np.cumsum([part.T @ part for part in np.split(rows, starts)], axis=0)
    sides = np.array([grams[:-1], grams[-1] - grams[:-1]])
    products = sides[..., :width, width:]
    readouts = np.linalg.solve(sides[..., :width, :width] + np.eye(width), products)
    best = np.einsum("scij,scij->c", readouts, products).argmax()
    # The best candidate's two models then place the break at the very row.
    before, after = (_squared_errors(changes, readout) for readout in readouts[:, best])
    start = _MIN_ROWS + np.cumsum(before - after)[_MIN_ROWS:-_MIN_ROWS].argmin()
    return float(changes.time[start + 1])


def _forgetting_pays(changes: Block, time: float, is_dated: bool) -> bool:
    """Return whether the first half of the rows from that time on best forecasts the second.

    It must clearly beat all the rows before that half, and the same part of earlier years.
    """
    middle = (np.searchsorted(changes.time, time) + len(changes)) // 2
    training, test = changes[:middle], changes[middle:]

    def test_errors(is_trusted: Bools) -> Floats:
        factors = np.where(is_trusted, 1, _EARLIER_SHARE * is_trusted.mean())
        readouts = ridge(training.X, training.y, factors * training.weights, *_PENALTIES)
        return min((_squared_errors(test, readout) for readout in readouts), key=np.sum)

    is_later = training.time >= time
    in_season = ~is_later & ((training.time - time) % YEAR <= test.time[-1] - time)
    rivals = [np.ones(middle, bool), in_season] if is_dated else [np.ones(middle, bool)]
    errors = test_errors(is_later)
    return all(
        errors.sum() < (1 - _LARGE_GAIN) * others.sum()
        and is_sure_gain(others - errors, SURE_GAIN_AMONG_MANY)
        for others in map(test_errors, filter(np.any, rivals))
    )


def _squared_errors(rows: Block, readout: Floats) -> Floats:
    return rows.weights * np.sum((rows.X @ readout - rows.y) ** 2, axis=1)
