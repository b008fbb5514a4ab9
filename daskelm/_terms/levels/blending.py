"""How far to trust each simple forecast, at each distance ahead, by their record from many origins.

The weights are least squares that cannot be negative, and those of levels and lines add up to about
one at most. So a forecast that has not paid gets none, and slopes come out damped.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from daskelm._math.arrays import Bools, Floats, sums_by_group
from daskelm._terms.levels.smoothing import (
    Priors,
    Remainders,
    Window,
    running_sums,
    simple_forecasts,
    windows_for,
)
from daskelm._terms.levels.term import Curves, Levels, Profiles
from daskelm._terms.levels.timeline import Timeline

_DISTANCES = np.array([1 / 16, 1 / 4, 1])  # as shares of the horizon; each has its own weights
_NEIGHBOURS = 0.02  # the weight that all distances have for one, which may lack rows of its own
_RIDGE = 0.01  # of the errors' variance; it shares the weight among forecasts that tie
_MOST_WEIGHT = 1.02  # of all levels and lines together, which their priors have shrunk a little
_FIRM = 1e3  # the weight of that limit as an equation, beside the root of all squared errors
RECENCY = 2  # an origin counts as this power of its share of the rows, being more like the present
FIRST_ORIGIN = 0.35  # as a share of the rows
_ORIGINS, _ORIGIN_ROWS = (16, 64), 500_000  # the more origins, the smaller the panel
_MOST_JUDGES = 4000  # rows per origin, times outputs
_PRIOR_ROWS = 0.01, 1, 8, 64  # from series that wander far beyond their noise, to sparse ones
_OVERLAPPING = 0.1  # the say of origins that saw a backtest's rows; a long horizon leaves no others
_N_FOLDS = 4  # runs of origins, each of which judges the weights from the others
# Than the series' means. The other terms have seen the origins' futures, which flatters the means.
_CLEARLY_WORSE = 1.05
_CLEARLY_BETTER = 0.9  # of the squared error at all origins, for one choice to overrule another
_DAMPED = 1.5  # horizons; a line gets so far by twice the horizon, and then stays flat
_MOST_SUMS, _FEWEST_SUMS = 2**22, 24  # of all series, and of each: what a task may return


@dataclass(frozen=True)
class WindowBlend:
    """``weights`` has a row for each distance, and a column for each simple forecast."""

    timeline: Timeline
    windows: list[Window]
    priors: Priors
    distances: Floats
    weights: Floats

    def levels(
        self, sums: Sequence[Floats], origin: float, history: Levels, linear: bool
    ) -> Levels:
        """The history up to ``origin``, and the forecast from there on.

        Unless the loss is ``linear`` in the remainders, they are Newton steps, which overshoot when
        they are long, and are shortened.
        """
        line, shorten = self.timeline, np.asarray if linear else np.arcsinh
        mean, forecasts = simple_forecasts(self.windows, sums, self.priors, line)
        ahead = np.unique(np.r_[line.step, self.distances, line.horizon / 2].clip(line.step))
        reach, ahead = np.r_[ahead, _DAMPED * line.horizon], np.r_[ahead, 2 * line.horizon]
        weights = _hats(self.distances, reach) @ self.weights
        series, now = np.arange(len(mean)), np.full(len(mean), origin)
        common = history.common(0, now[:1])
        present, past = history.own(series, now), history.own.knots < origin
        heights = [*history.own.heights.swapaxes(0, 1)[past], present]
        for distance, own in zip(reach, weights, strict=True):
            pairs = [pair for pair in zip(own, forecasts, strict=True) if not pair[1].season]
            level = mean + sum(w * simple(series, now + distance, line) for w, simple in pairs if w)
            heights.append(present + shorten(level - common - present))
        knots = np.r_[history.own.knots[past], origin, origin + ahead]
        seasons = tuple(
            Profiles(
                simple.season,
                shorten(simple.level).astype(np.float32),
                Curves(np.r_[origin, origin + ahead], np.r_[0, fade][None, :, None]),
            )
            for fade, simple in zip(weights.T, forecasts, strict=True)
            if simple.season and fade.any()
        )
        known = np.r_[
            history.common.knots[history.common.knots < origin], origin, origin + line.step
        ]
        return replace(
            history,
            usual=origin + line.horizon / 2,
            common=Curves(known, history.common(0, known.clip(max=origin))[None]),
            own=Curves(knots, np.stack(heights, axis=1).astype(np.float32)),
            seasons=seasons,
        )


@dataclass(frozen=True)
class TrackRecord:
    """The simple forecasts' cross-products with each other and, last, with what came.

    ``products`` has axes of origins and distances before those two. ``costs`` are what all
    its rows count for, by output.
    """

    blend: WindowBlend
    origins: Floats
    products: Floats
    owners: np.ndarray  # each forecast's window
    costs: Floats

    def fitted(self, shares: Bools | Floats | None = None) -> WindowBlend:
        """With the weights from all origins, or each counting by its share."""
        shares = np.ones(len(self.origins)) if shares is None else shares
        products = np.tensordot(shares.astype(float), self.products, 1)
        is_level = np.array([not self.blend.windows[own].season for own in self.owners])
        return replace(self.blend, weights=np.array([_weights(own, is_level) for own in products]))

    def without(self, start: float, stop: float) -> WindowBlend:
        """With the weights that the origins outside a stretch of time give, as far as they can."""
        apart = (self.origins + self.blend.timeline.horizon < start) | (self.origins >= stop)
        return self.fitted(np.where(apart, 1, _OVERLAPPING))

    def errors(self) -> tuple[float, float]:
        """The squared error with weights from other origins, and that of the series' means."""
        error, folds = 0.0, np.arange(len(self.origins)) * _N_FOLDS // len(self.origins)
        for fold in np.unique(folds):
            error += self.error(folds != fold, folds == fold)
        return error, self.products[..., -1, -1].sum()

    def error(self, teachers: Bools, judges: Bools) -> float:
        """The squared error at some origins, with the weights from some."""
        signed = np.c_[self.fitted(teachers).weights, -np.ones(self.products.shape[1])]
        return float(np.einsum("di,odij,dj->", signed, self.products[judges], signed))

    def keeping(self, kept: Sequence[int]) -> "TrackRecord":
        """With some of the windows."""
        columns = np.flatnonzero(np.r_[np.isin(self.owners, kept), True])
        blend = replace(self.blend, windows=[self.blend.windows[number] for number in kept])
        owners = np.searchsorted(kept, self.owners[columns[:-1]])
        products = self.products[..., columns[:, None], columns]
        return replace(self, blend=blend, products=products, owners=owners)


def best_record(rows: Remainders, importance: Floats, line: Timeline, n_all: int) -> TrackRecord:
    """From the ``rows`` of some series, in random order, for a pass over ``n_all`` series.

    ``importance`` is what a squared error of each remainder costs.
    """
    records = _records(rows, importance, line)
    errors = np.array([record.errors() for record in records])
    best = _best_prior(records, errors[:, 0].astype(np.float32))
    record = records[best]
    if errors[best, 0] >= _CLEARLY_WORSE * errors[best, 1]:
        return replace(record, products=0 * record.products, costs=0 * record.costs).keeping([0])
    # Windows that count for least go, until a task can hold the sums of the rest.
    room = max(_MOST_SUMS // (n_all * rows.values.shape[1]), _FEWEST_SUMS)
    windows, weights = record.blend.windows, record.fitted().weights
    gains = np.sum(weights * record.products.sum(axis=0)[:, :-1, -1], axis=0)
    gains = np.bincount(record.owners, gains, len(windows)).astype(np.float32)
    kept = [0]
    for number in np.argsort(-gains, kind="stable").tolist():
        if number and sum(windows[own].width for own in [*kept, number]) <= room:
            kept.append(number)
    return record.keeping(sorted(kept))


def _best_prior(records: list[TrackRecord], held_out: Floats) -> int:
    """By the errors at held-out origins, unless those cannot tell and all origins together can.

    A late shift of the level lies in one fold. The calm folds teach no prior to follow it, so all
    tie, and the strongest would win by a hair and then hold the forecast to the old level.
    """
    best, every = int(held_out.argmin()), np.ones(len(records[0].origins), bool)
    fitted = np.array([record.error(every, every) for record in records], np.float32)
    fitted[held_out > _CLEARLY_WORSE * held_out[best]] = np.inf
    return int(fitted.argmin()) if fitted.min() < _CLEARLY_BETTER * fitted[best] else best


def _records(rows: Remainders, importance: Floats, line: Timeline) -> list[TrackRecord]:
    """One for each strength of the prior."""
    n_series, n_outputs = rows.series.max() + 1, rows.values.shape[1]
    windows = [own for own in windows_for(line) if own.width * n_series * n_outputs <= _MOST_SUMS]
    windows = windows or [Window(np.inf)]
    count = int(np.clip(_ORIGIN_ROWS / rows.values.size, *_ORIGINS))
    earlier = rows.times[rows.times <= line.last - min(line.horizon, line.span) / 3]
    earlier = earlier if len(earlier) else rows.times
    origins = np.unique(np.quantile(earlier, np.linspace(FIRST_ORIGIN, 1, count), method="lower"))
    distances = np.unique(
        (line.horizon * _DISTANCES[-1 if line.column is None else 0 :]).clip(line.step)
    )
    row, firmness = rows.weights.mean(axis=0) + 1e-300, _firmness(rows, n_series)
    blends = [
        WindowBlend(line, windows, Priors(firmness, n_rows * row), distances, np.zeros(0))
        for n_rows in _PRIOR_ROWS
    ]
    # Outputs count alike, whatever their units.
    importance = importance / (np.sum(importance * rows.values**2, axis=0) + 1e-300)
    products: list[list[Floats]] = [[] for _ in blends]
    costs = np.zeros(n_outputs)
    for origin, sums in zip(
        origins, running_sums(rows, n_series, windows, origins, line), strict=True
    ):
        ahead = (rows.times > origin) & (rows.times <= origin + line.horizon + line.step / 4)
        chosen = np.flatnonzero(ahead)[: max(_MOST_JUDGES // n_outputs, 500)]
        judges = rows[chosen]
        say = np.mean(rows.times <= origin) ** RECENCY
        shares = say * distance_shares(distances, judges.times - origin)
        costs += say * importance[chosen].sum(axis=0)
        shares = (shares[..., None] * importance[chosen]).reshape(len(distances), -1)
        for blend, own in zip(blends, products, strict=True):
            mean, forecasts = simple_forecasts(windows, sums, blend.priors, line)
            columns = [simple(judges.series, judges.times, line) for simple in forecasts]
            Z = np.reshape([*columns, judges.values - mean[judges.series]], (len(columns) + 1, -1))
            own.append(np.array([(Z * share) @ Z.T for share in shares]))
    owners = np.array([simple.window for simple in forecasts], int)
    pairs = zip(blends, products, strict=True)
    return [TrackRecord(blend, origins, np.array(own), owners, costs) for blend, own in pairs]


def distance_shares(knots: Floats, distances: Floats) -> Floats:
    """For each of the distances that have weights, the say of rows that lie so far ahead."""
    return _hats(knots, distances).T + _NEIGHBOURS


def _firmness(rows: Remainders, n_series: int) -> Floats:
    """The variance within series over that between their means: the weight of the prior."""
    weight, total = (
        sums_by_group(rows.series, n_series, own)
        for own in (rows.weights, rows.weights * rows.values)
    )
    whole, means = weight.sum(axis=0) + 1e-300, total / (weight + 1e-300)
    within = np.sum(rows.weights * (rows.values - means[rows.series]) ** 2, axis=0)
    within = within / max(len(rows.series) - n_series, 1)
    between = np.sum(weight * (means - total.sum(axis=0) / whole) ** 2, axis=0)
    between = (between - (n_series - 1) * within) / whole
    return np.minimum(within / between.clip(1e-200), whole) + 1e-9 * whole / len(rows.series)


def _hats(knots: Floats, values: Floats) -> Floats:
    """For each value, the shares in which it belongs to the knots."""
    return np.column_stack([np.interp(values, knots, own) for own in np.eye(len(knots))])


def _weights(products: Floats, is_level: Bools) -> Floats:
    squares, right, total = np.diag(products)[:-1], products[:-1, -1], products[-1, -1]
    weights = np.zeros(len(squares))
    if not total or not (used := squares > 1e-12 * total).any():
        return weights
    # Where series wander far, forecasts vary much more than they err, and are told apart finely.
    least_error = total - np.max(right[used].clip(0) ** 2 / squares[used])
    ridge = _RIDGE * np.minimum(squares[used], least_error) + 1e-9 * squares[used]
    sizes = np.sqrt(squares[used])
    normal = (products[:-1, :-1][np.ix_(used, used)] + np.diag(ridge)) / np.outer(sizes, sizes)
    lower = np.linalg.cholesky(normal)
    target = np.linalg.solve(lower, right[used] / sizes)
    weights[used] = nnls(lower.T, target, maxiter=100 * len(target))[0] / sizes
    if (excess := weights[is_level].sum() / _MOST_WEIGHT) > 1:
        firmness, solved = _FIRM * np.sqrt(total), weights.copy()
        rows = np.vstack([lower.T, firmness * is_level[used] / sizes])
        target = np.r_[target, firmness * _MOST_WEIGHT]
        solved[used] = nnls(rows, target, maxiter=100 * len(target))[0] / sizes
        # Scaling down is steadier than solving at the limit. But slow levels may have stood in for
        # a jump, with huge weights, and scaled down they would answer a rise with a fall.
        scaled = np.where(is_level, weights / excess, weights)
        errors = [np.r_[own, -1] @ products @ np.r_[own, -1] for own in (solved, scaled)]
        weights = solved if errors[0] < _CLEARLY_BETTER * errors[1] else scaled
    return np.where(is_level, weights, weights.clip(max=1))
