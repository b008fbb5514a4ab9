"""Finding structural breaks: times from which the inputs have another effect on the target.

Exponential smoothers follow a series' level, but the rest of the model has one set of weights for
the whole history. After a break it would go on predicting what the many earlier rows did. So it
gets an indicator of the rows after the break as a further input, and learns how that interacts with
the other inputs.

A small ELM looks for breaks, in the *panel*: the rows of some whole series, held in memory as a
`Block`. It is fitted to the *changes* from each row to the next of its series, in which the levels
cancel. A `Normalisation` first takes each series' level and size out of the targets. Its
``coupling`` names the link between targets and scores, such as "log".
"""

from dataclasses import replace

import numpy as np

from daskelm._data.columns.calendar import YEAR
from daskelm._data.columns.encoders import Numeric
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.table import TrainingTable
from daskelm._fit.forecast.normalise import Normalisation
from daskelm._fit.forecast.panel import Panel
from daskelm._math.arrays import Bools, Floats
from daskelm._terms.dense.hidden_layer import Layer
from daskelm._terms.dense.trials import TRIAL_ROWS
from daskelm._terms.series.forecaster import ridge
from daskelm._terms.stage import SURE_GAIN_AMONG_MANY, is_sure_gain

_MIN_ROWS = 100  # on each side of a break; fewer could not both train and test a model
_MIN_TIMES = 8  # after a break; a shorter change may pass, and leaves no room for backtests
_N_CANDIDATES = 12
_CLIPPING_QUANTILE = 0.98  # of the changes' sizes, so that a few outliers hide no break
TRIAL_PENALTIES = 1e-4, 1e-2  # on the mean squared error of any small ELM that guides a forecast
# A break must lower the squared error by this share. Real tables without one gain up to half of
# this by leaving out their earlier rows.
_LARGE_GAIN = 0.15


def find_breaks(
    normalisation: Normalisation, panel: Panel, layer: Layer, sample_times: Floats
) -> tuple[float, ...]:
    """Return the first time after each break.

    ``layer`` is the small ELM's hidden layer. ``sample_times`` are the times of a random sample of
    the whole table.
    """
    changes, breaks = _changes(normalisation, panel, layer), []
    while len(changes) > 2 * _MIN_ROWS:
        time = _likeliest_break(changes)
        later_times = sample_times[sample_times >= time]
        is_lasting = len(later_times) >= _MIN_ROWS and len(np.unique(later_times)) >= _MIN_TIMES
        if not (is_lasting and _forgetting_pays(changes, time, panel.axis.is_dated)):
            break
        breaks.append(time)
        changes = changes[changes.time >= time]
    return tuple(breaks)


def with_breaks(table: TrainingTable, column: int, breaks: tuple[float, ...]) -> TrainingTable:
    """Return the table whose time, which is in this column, gives an indicator for each break."""
    columns, time = table.columns, table.columns[column]
    assert isinstance(time, Numeric)
    encoders = columns.encoders | {column: replace(time, breaks=breaks)}
    return replace(table, columns=replace(columns, encoders=encoders))


def _changes(normalisation: Normalisation, panel: Panel, layer: Layer) -> Block:
    """Return a sample of the changes, sorted by time.

    X has the changes of the layer's outputs, and y those of the targets, scaled and clipped to ±1.
    """
    order = np.lexsort([panel.rows.time, panel.series])
    pairs = np.c_[order[:-1], order[1:]][np.diff(panel.series[order]) == 0]
    # While a shop is closed, the other inputs have no effect, but that is no break.
    pairs = pairs[panel.rows.y.any(axis=1)[pairs].any(axis=1)]
    pairs = pairs[np.argsort(pairs[:, 1])[:TRIAL_ROWS]]  # The panel's rows are in random order.
    pairs = pairs[np.argsort(panel.rows.time[pairs[:, 1]], kind="stable")]
    earlier, later = (normalisation(panel.rows[rows]) for rows in pairs.T)

    def targets(rows: Block) -> Floats:
        offsets = with_offsets(np.zeros(1), rows)
        if normalisation.coupling.kind == "log":
            return rows.y / np.exp(offsets)
        return rows.y - offsets if normalisation.coupling.has_identity_link else rows.y

    y = targets(later) - targets(earlier)
    limits = [np.quantile(d[d > 0], _CLIPPING_QUANTILE) if d.any() else 1 for d in np.abs(y.T)]
    return Block(
        layer(later.X).toarray() - layer(earlier.X).toarray(),
        np.clip(y / limits, -1, 1),
        np.minimum(later.weights, earlier.weights),
        time=later.time,
    ).weighted()


def _likeliest_break(changes: Block) -> float:
    """Return the time at which two ridge regressions, one on each side, leave the least error."""
    n_rows, width = changes.X.shape
    rows = np.sqrt(changes.weights / changes.weights.mean())[:, None] * np.c_[changes.X, changes.y]
    starts = n_rows - np.geomspace(n_rows - _MIN_ROWS, _MIN_ROWS, _N_CANDIDATES).astype(int)
    # These are the cross-products of the rows before each candidate start, and last of all rows.
    grams = np.cumsum([part.T @ part for part in np.split(rows, starts)], axis=0)
    sides = np.array([grams[:-1], grams[-1] - grams[:-1]])
    # The sides have shape (2, n_candidates, width + n_outputs, width + n_outputs).
    products = sides[..., :width, width:]
    readouts = np.linalg.solve(sides[..., :width, :width] + np.eye(width), products)
    explained_squares = np.einsum("scij,scij->c", readouts, products)
    best = explained_squares.argmax()
    # The best candidate's two models then place the break at the very row.
    before, after = (_squared_errors(changes, readout) for readout in readouts[:, best])
    start = _MIN_ROWS + np.cumsum(before - after)[_MIN_ROWS:-_MIN_ROWS].argmin()
    return float(changes.time[start + 1])


def _forgetting_pays(changes: Block, time: float, is_dated: bool) -> bool:
    """Return whether forecasts clearly gain by leaving out the rows before this time.

    The rows from then on are cut in two, and the second half is the test. A model of the first half
    alone must beat one that also has all earlier rows. To rule out a mere season, it must also beat
    a model of the same part of earlier years.
    """
    middle = (np.searchsorted(changes.time, time) + len(changes)) // 2
    training, test = changes[:middle], changes[middle:]

    def test_errors(is_used: Bools) -> Floats:
        rows = training[is_used]
        # Few rows need a stronger penalty than the usual ones.
        readouts = ridge(rows.X, rows.y, rows.weights, *TRIAL_PENALTIES, 1.0)
        return min((_squared_errors(test, readout) for readout in readouts), key=np.sum)

    is_later = training.time >= time
    in_season = ~is_later & ((training.time - time) % YEAR <= test.time[-1] - time)
    rivals = [np.ones(middle, bool), in_season] if is_dated else [np.ones(middle, bool)]
    errors = test_errors(is_later)
    return all(
        errors.sum() < (1 - _LARGE_GAIN) * others.sum()
        and is_sure_gain(others - errors, SURE_GAIN_AMONG_MANY)  # This is a one-sided z-test.
        for others in map(test_errors, filter(np.any, rivals))
    )


def _squared_errors(rows: Block, readout: Floats) -> Floats:
    return rows.weights * np.sum((rows.X @ readout - rows.y) ** 2, axis=1)
