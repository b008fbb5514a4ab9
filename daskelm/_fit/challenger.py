"""Whether a fresh layer finds in new rows what an updated model cannot learn from them."""

import numpy as np

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.inputs import MARGIN, Inputs
from daskelm._data.columns.moments import Moments
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import uniform
from daskelm._math.arrays import Bools, Floats, Ints, dense
from daskelm._math.losses.base import Loss

FEWEST_ROWS = 300  # with fewer, a third of them cannot judge
_JUDGING = 1 / 3
_NEURONS, _MOST_JOINED = 256, 3  # and the inputs of each
_PENALTIES = 1e-3, 1e-2, 0.1  # per row
_SURE = 3.0  # standard errors, since every update asks anew
_FEW_UNITS = 12  # groups or stretches of time; fewer tell their errors' spread too roughly


def missed_share(rows: Block, scores: Floats, loss: Loss, columns: Columns) -> float:
    """The share of the squared residuals that it surely explains, on rows that it has not seen."""
    judges, inputs = (
        _judges(rows),
        Inputs.fit(
            columns,
            Moments.of(rows.X, rows.weights),
            sparse=not isinstance(rows.X, np.ndarray),
            margin=MARGIN,
        ),
    )
    # What follows the calendar for a while is the levels' business, and no fit would keep it.
    usable = np.flatnonzero(inputs.for_neurons & ~np.isin(inputs.layout.sources, [*columns.trends]))
    if judges.all() or not judges.any() or not len(usable):
        return 0.0
    H = _neurons(inputs, usable, rows)
    slopes = -loss(scores, rows.y)[1]
    curvature = np.broadcast_to(loss.curvature(scores, rows.y), scores.shape)
    usual = rows.weights @ curvature / rows.weights.sum() + 1e-300
    train, weights = H[~judges], rows.weights[~judges, None] / rows.weights[~judges].sum()
    # No constant: a shift of all rows is for levels to follow, and no matter of the model's shape.
    H -= weights.T @ train
    train = H[~judges]
    gram, right = train.T @ (weights * train), train.T @ (weights * slopes[~judges]) / usual
    # Outputs count alike, whatever their units.
    scale = rows.weights[judges, None] / (
        rows.weights[judges] @ slopes[judges] ** 2 / usual + 1e-300
    )
    best = 0.0
    for penalty in _PENALTIES:
        steps = H[judges] @ np.linalg.solve(gram + penalty * np.eye(len(gram)), right)
        falls = (scale * steps * (2 * slopes[judges] - curvature[judges] * steps)).mean(axis=1)
        falls = np.bincount(_units(rows[judges]), falls, _FEW_UNITS)
        if falls.sum() > _SURE * np.sqrt(len(falls)) * falls.std():
            best = max(best, float(falls.sum()))
    return min(best, 1.0)


def _judges(rows: Block) -> Bools:
    if (times := rows.time) is not None:
        return times > np.quantile(times, 1 - _JUDGING, method="lower")
    return uniform(np.arange(len(rows)) if rows.groups is None else rows.groups, 0) < _JUDGING


def _units(rows: Block) -> Ints:
    """Numbers that are equal for rows which tell about each other."""
    if (times := rows.time) is not None:
        return np.searchsorted(np.sort(times), times) * _FEW_UNITS // len(times)
    return np.unique(
        np.arange(len(rows)) if rows.groups is None else rows.groups, return_inverse=True
    )[1]


def _neurons(inputs: Inputs, usable: Ints, rows: Block) -> Floats:
    """ReLUs of a few inputs each, which turn at random rows."""
    rng = np.random.default_rng(0)
    # Each column gets the same chance, however many inputs come of it.
    sources = inputs.layout.sources[usable]
    chances = 1 / np.bincount(sources)[sources]
    read = rng.choice(usable, (_MOST_JOINED, _NEURONS), p=chances / chances.sum())
    joined = np.arange(_MOST_JOINED)[:, None] <= np.arange(_NEURONS) % _MOST_JOINED
    used, places = np.unique(read, return_inverse=True)
    weights = np.zeros((len(used), _NEURONS))
    np.add.at(weights, (places, np.arange(_NEURONS)), joined * rng.choice([-1, 1], read.shape))
    H = np.arcsinh(dense(inputs(rows.X)[:, used])) @ weights
    H -= H[rng.integers(len(H), size=_NEURONS), np.arange(_NEURONS)]
    return np.maximum(H, 0, out=H)
