"""Scores for rows that a ridge read-out was trained on, as if it had not been."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from daskelm._data.rows.block import Block, total
from daskelm._data.split.splitters import segments
from daskelm._math.arrays import Bools, Floats
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.ridge.spectrum import AMPLE_ROWS, Spectrum, decompose
from daskelm._terms.dense.ridge.summaries import Summary

# Closer to 1 than this, a leverage says only that the fit passes through the row.
INTERPOLATES = 1e-10
_MOST_LEVERAGE = 0.999  # in a start, lest one nearly interpolated row get a huge score


def left_out(Y: Floats, scores: Floats, leverage: Floats) -> Floats:
    """The PRESS identity: each row's scores from the fit without it."""
    return Y - (Y - scores) / (1 - leverage[:, None])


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


@dataclass(frozen=True)
class Start:
    """What sparse terms build on: ridge on transformed targets, without and with the judges."""

    tuning: Ridges
    final: Ridges
    transform: Callable[[Floats], Floats]

    def scores(self, block: Block, layer: Layer, summarised: Bools) -> Floats:
        """Both read-outs' scores, without the pull of a row's own target if it was summarised."""
        block = transformed(block, self.transform)
        scores = np.empty((2, block.y.shape[1], len(block)))
        most_rows, segment = layer.batch_rows(block.X, block.batch_bytes), segments(block)
        for rows, H, _ in layer.batches(block.X, most_rows, sparse=True):
            batch, own = block[rows], segment[rows]
            for ridges, out in zip((self.tuning, self.final), scores[:, :, rows], strict=True):
                fitted = H @ ridges.coef[-1].T + ridges.intercept[-1]
                for index in np.unique(own) if not ridges.trained.any() else ():
                    mine = own == index
                    fitted[mine] = H.rows(mine) @ ridges.coef[index].T + ridges.intercept[index]
                leverage: Floats | float = ridges.leverage
                if ridges.spectrum is not None:
                    leverage = ridges.spectrum.leverage(H, batch.weights, ridges.alpha)
                pull = leverage * (ridges.trained[own] & summarised[rows])
                out[:] = left_out(batch.y, fitted, pull.clip(max=_MOST_LEVERAGE)).T
        return scores


def transformed(block: Block, transform: Callable[[Floats], Floats]) -> Block:
    return replace(
        block, y=block.working_target if block.working_target is not None else transform(block.y)
    )
