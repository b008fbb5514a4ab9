"""The dense part of a model with tiles: ridge, whose out-of-sample scores the tiles build on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy.optimize import minimize

from daskelm._arrays import Bools, Floats
from daskelm._codes.coded import Coded, Offset
from daskelm._errors import UserError
from daskelm._layer.layer import Layer
from daskelm._losses.base import Loss
from daskelm._readout.press import alpha_grid
from daskelm._readout.readout import Choice
from daskelm._readout.spectrum import AMPLE_ROWS, Spectrum, decompose
from daskelm._readout.summaries import Summary
from daskelm._rows.block import Block, total
from daskelm._validation.splitters import Split, Splitter, segments

_LEAST_SLACK = 1e-3  # of 1 - leverage, lest one interpolated row get a huge score
_LEAST_SPREAD = 0.05  # of the targets'; nearly constant scores are not blown up to fit noise
_PRIOR = 0.5  # a unit normal prior on the calibration, which few held-out rows would make too bold


@dataclass(frozen=True)
class Ridges:
    """Read-outs that score each segment's rows, and a way to leave out a row that trained them.

    That way is the ``spectrum``, or with ample rows their mean ``leverage``.
    """

    coef: Floats  # (n_segments, n_outputs, n_columns)
    intercept: Floats
    trained: Bools
    alpha: float = 0.0
    spectrum: Spectrum | None = None
    leverage: float = 0.0

    @classmethod
    def of(
        cls, parts: list[Summary | None], train: Bools, ridge: float, by_segment: bool
    ) -> "Ridges":
        """Fit the segments in ``train``, with a penalty on the summed loss.

        With ``by_segment``, each of those is scored by a read-out without it. The last segment's
        read-out is always that of them all.
        """
        whole = decompose(total(*compress(parts, train)))
        alpha = ridge / whole.total_weight
        fits = [whole.readout(alpha)] * (len(parts) + 1)
        if by_segment:
            for index in np.flatnonzero(train):
                rest = total(*compress(parts, train & (np.arange(len(parts)) != index)))
                if rest and parts[index]:
                    fits[index] = decompose(rest).readout(ridge / rest.total_weight)
        coef, intercept = map(np.array, zip(*fits, strict=True))
        if by_segment:
            return cls(coef, intercept, np.zeros_like(train))
        if whole.n_rows < AMPLE_ROWS * len(whole.values):
            return cls(coef, intercept, train, alpha, whole)
        freedom = 1 + whole.values @ whole.filters(np.array([alpha]))[:, 0]
        return cls(coef, intercept, train, leverage=freedom / whole.n_rows)


def left_out_scores(
    block: Block, layer: Layer, stages: tuple[Ridges, ...], summarised: Bools
) -> Floats:
    """Each stage's scores, without the pull of a row's own target if it was ``summarised``."""
    scores = np.empty((len(stages), block.y.shape[1], len(block)))
    most_rows, segment = layer.batch_rows(block.X, block.batch_bytes), segments(block)
    for rows, H, _ in layer.batches(block.X, most_rows, sparse=True):
        batch, own = block[rows], segment[rows]
        for ridges, out in zip(stages, scores[:, :, rows], strict=True):
            fitted = H @ ridges.coef[-1].T + ridges.intercept[-1]
            for index in np.unique(own) if not ridges.trained.any() else ():
                mine = own == index
                fitted[mine] = H.rows(mine) @ ridges.coef[index].T + ridges.intercept[index]
            leverage: Floats | float = ridges.leverage
            if ridges.spectrum is not None:
                leverage = ridges.spectrum.leverage(H, batch.weights, ridges.alpha)
            slack = (1 - leverage * (ridges.trained[own] & summarised[rows])).clip(_LEAST_SLACK)
            out[:] = (batch.y - (batch.y - fitted) / slack[:, None]).T
    return scores


def fit_stages(
    parts: list[Summary | None], splitter: Splitter, alphas: Floats | None
) -> tuple[Choice, tuple[Ridges, Ridges]]:
    """Choose the penalty on the held-out segments, and fit without and with them."""
    split: Split = splitter.splits[0]
    train, test = (total(*compress(parts, part)) for part in split)
    if not (train and test):
        n_rows = total(train, test).n_rows
        raise UserError(f"Tiles need rows to hold out, and there are only {n_rows} sample(s).")
    spectrum = decompose(train)
    alphas = alpha_grid(spectrum) if alphas is None else alphas
    errors = spectrum.squared_errors(test, alphas) / test.total_weight
    choice = Choice.best(alphas, np.zeros(1), errors, splitter.criterion)
    ridge = choice.alpha * train.total_weight
    tuning, final = (
        Ridges.of(parts, own.train, ridge, splitter.dependent) for own in (split, splitter.whole)
    )
    return choice, (tuning, final)


@dataclass(frozen=True)
class Rescaling:
    """From ridge scores to those of the loss: the best constant, plus a share of the rest."""

    constant: Floats
    factor: float
    shift: Floats
    final: bool

    @classmethod
    def fit(cls, rows: Coded, loss: Loss, factor: float, final: bool) -> "Rescaling":
        """Find the constant and the shift on the rows that train this stage."""
        shares = rows.weights / rows.weights.sum()
        constant = loss.null_intercept(shares @ loss(np.zeros(rows.Y.T.shape), rows.Y.T)[1])
        if loss.quadratic:
            return cls(constant, 1.0, -constant, final)
        dense = rows.dense[int(final)]
        mean = dense @ shares
        shift = _calibrated(rows, loss, constant, factor * (dense.T - mean), bounds=(1, 1))[1:]
        return cls(constant, factor, shift - factor * mean, final)

    def offset(self, blend: float) -> Offset:
        return Offset(blend * self.factor, self.constant + blend * self.shift, self.final)


def score_factor(held: Coded, loss: Loss, transform: Callable[[Floats], Floats]) -> float:
    """The factor that suits held-out rows: the scores of rows that shaped a layer are too good."""
    if loss.quadratic:
        return 1.0
    centred = held.dense[0].T - held.dense[0].mean(axis=1)
    spread = max(centred.std(), _LEAST_SPREAD * transform(held.Y.T).std()) or 1.0
    constant = Rescaling.fit(held, loss, 0.0, final=False).constant
    return _calibrated(held, loss, constant, centred / spread, bounds=(0, None))[0] / spread


def _calibrated(
    rows: Coded, loss: Loss, constant: Floats, scores: Floats, bounds: tuple[float, float | None]
) -> Floats:
    """The factor, within ``bounds``, and then the shifts that make the best of some scores."""
    weights = rows.weights / rows.weights.mean()

    def objective(point: Floats) -> tuple[float, Floats]:
        losses, slopes = loss(constant + point[0] * scores + point[1:], rows.Y.T)
        gradient = np.r_[weights @ np.vecdot(slopes, scores), weights @ slopes]
        return weights @ losses + _PRIOR * point @ point, gradient + 2 * _PRIOR * point

    start, free = np.r_[bounds[0], np.zeros(len(constant))], [(None, None)] * len(constant)
    precise = {"ftol": 0, "gtol": 1e-9 * len(rows)}
    return minimize(objective, start, jac=True, bounds=[bounds, *free], options=precise).x


def ridge_targets(block: Block, transform: Callable[[Floats], Floats]) -> Block:
    return replace(block, y=transform(block.y))
