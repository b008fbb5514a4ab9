"""The solvers that read the rows once per iteration: Newton's method and distributed APG."""

import math
import sys
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import setting
from daskelm._data.split.splitters import Split, Splitter
from daskelm._errors import UserError
from daskelm._math.arrays import Floats
from daskelm._math.optimise.apg_lbfgs import Penalty, Point
from daskelm._terms.cost import Cost, streaming_bytes
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.readout.iteration import Descent
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.readout.path import check_convergence, tolerance, walk
from daskelm._terms.dense.readout.sampled_hessian import sample_size
from daskelm._terms.dense.readout.solver import Choice, Folds, Readout, Solver

_PER_DECADE = 2  # each candidate costs passes
# A candidate is solved until this share of its starting violation is left, which is enough to
# rank it. Only the winner is solved to the tolerance.
_ROUGH = 0.03
_L1_STRIDE = 10  # between the L1 terms that lead to a weak one; each costs a few passes
_FLOAT32_TOL = 1e-5  # its gradients are no finer
# Beyond this many coefficients, the exact multiclass Hessian costs more than the passes it saves.
_LARGEST_HESSIAN = 2600
# A model is trained per split. With this many rows, one split judges well enough.
_ROWS_FOR_HOLDOUT = 5000
_CURVATURE_BYTES = 2**28
_BY_BLOCKS = 4  # times the usual passes, when an L1 term meets a Hessian that is too large
_WORKING_BYTES = 2**26  # for all working sets, if blocks take less: about the largest Hessian
_RANKS = 8, 256  # of a sketch; a higher one costs more per pass than it saves in passes
_SKETCH_COPIES = 4  # the probes, the sketch, and two to decompose it
_POINT_COPIES = 80  # of the coefficients: L-BFGS's history, and the points of one pass
_EVERY_ROW = Split(np.ones(1, bool), np.zeros(1, bool))


class _Iterative(Solver):
    # The usual number of passes, for a fixed penalty and for a path. The data decides.
    usual_passes: ClassVar[tuple[int, int]]

    @property
    @abstractmethod
    def _form(self) -> str:
        """The form in which tasks return the curvature."""

    @abstractmethod
    def _curvature_bytes(self, n_splits: int) -> int:
        """Of one split's curvature, when it is one of so many."""

    def _rank(self, n_splits: int) -> int:
        return 0

    @property
    def _n_blocks(self) -> int:
        """How many curvatures one model has."""
        return 1 if self.options.objective.quadratic else self.size.n_outputs

    @cached_property
    def _affordable_splitter(self) -> Splitter | None:
        if self.splitter is None:
            return None
        n_splits = len(self.splitter.splits)
        many_rows = (self.size.n_rows or 0) - self.size.n_shaping >= _ROWS_FOR_HOLDOUT
        too_large = n_splits * self._curvature_bytes(n_splits) > _CURVATURE_BYTES
        return self.splitter.once() if many_rows or too_large else self.splitter

    @property
    def _n_splits(self) -> int:
        return len(self._affordable_splitter.splits) if self._affordable_splitter else 1

    @property
    def cost(self) -> Cost:
        size, n_splits = self.size, self._n_splits
        curvature = n_splits * self._curvature_bytes(n_splits)
        n_scores = n_splits * len(self.options.ratios) * size.n_outputs
        points = _POINT_COPIES * 8 * (size.width + 1) * n_scores
        # A task holds a batch, its curvature and the sum so far; one that adds, its operands too.
        copies = 1 if self._form == "rows" else 4 + setting("fan-in")
        passes = self.usual_passes[not self.options.fixed]
        if self._form == "blocks" and self.options.ratios.any():
            passes *= _BY_BLOCKS
        products = size.dense_width * (
            4 * n_scores + size.dense_width * (self._form in ("full", "blocks"))
        )
        client = size.weight_bytes + points + _SKETCH_COPIES * curvature
        return Cost(passes, passes * products, streaming_bytes() + copies * curvature, client)

    def fit(self, rows: Rows, layer: Layer) -> Readout:
        options, single = self.options, layer.dtype == "float32"
        if single:
            options = replace(options, tol=max(options.tol, _FLOAT32_TOL))
        splitter = self._affordable_splitter
        rows, whole = (
            (rows.apply(splitter.assign), splitter.whole) if splitter else (rows, _EVERY_ROW)
        )
        final = Descent(rows, layer, options, [whole], self._form, self._rank(self._n_splits))
        folds = None
        if splitter:
            choice, fits, alpha_max = self._cross_validate(final, splitter)
            folds = Folds(splitter, splitter.splits, fits[..., :-1], fits[..., -1])
            (point,) = final.evaluate([fits[:1]], measure=True)
        else:
            choice = Choice.given(options.alpha, options.l1_ratio)
            point = final.null_model(self.size.n_outputs)
            alpha_max = _alpha_max(point)
        penalty = _penalty(point, choice.alpha, np.array([choice.l1_ratio]))
        limit = tolerance(alpha_max, options, 0.0 if single else choice.alpha * choice.l1_ratio)
        if self._form == "blocks" and penalty.l1.any() and not splitter:
            # Straight from zero nearly every coefficient would enter, too many for a working set.
            l1 = alpha_max / _L1_STRIDE
            while (l1 := l1 / _L1_STRIDE) > max(penalty.l1.max(), limit):
                point = final.solve(point, replace(penalty, l1=l1 * (penalty.l1 > 0)), l1)
        point = final.solve(point, penalty, limit)
        check_convergence(point.violation(penalty), limit, alpha_max, options)
        coef, intercept = point.coef[0, :, :-1], point.coef[0, :, -1]
        fitted = coef.copy(), intercept.copy(), choice, self.name, layer.width, final.n_iter
        return Readout(*fitted, folds=folds)

    def _cross_validate(self, like: Descent, splitter: Splitter) -> tuple[Choice, Floats, float]:
        """Walk down the alphas with all ratios and splits at once. Also returns the winners."""
        options, n_outputs = like.options, self.size.n_outputs
        n_ratios, n_splits = len(options.ratios), len(splitter.splits)
        descent = replace(like, splits=splitter.splits * n_ratios)
        point = descent.null_model(n_outputs)
        alpha_max = _alpha_max(point)
        if not point.test_weight.any():
            raise UserError("Cross-validation found no row to hold out.", "Fix `alpha`.")

        def validate(alpha: float) -> tuple[Floats, Floats]:
            nonlocal point
            penalty = _penalty(point, alpha, np.repeat(options.ratios, n_splits))
            # Given candidates may lie close together, and need finer solutions to rank them.
            given = options.alphas is not None
            rough = 1e-2 * alpha * alpha_max if given else _ROUGH * point.violation(penalty)
            point = descent.solve(point, penalty, max(rough, tolerance(alpha_max, options)))
            loss, weight = (
                sums.reshape(n_ratios, n_splits).sum(axis=1)
                for sums in (point.test_loss, point.test_weight)
            )
            return options.objective.validation_loss(loss / weight, n_outputs), point.coef

        choice, coef = walk(validate, options, alpha_max, _PER_DECADE, splitter.criterion)
        first = n_splits * options.ratios.tolist().index(choice.l1_ratio)
        return choice, coef[first : first + n_splits], alpha_max


class Newton(_Iterative):
    """Steps by the whole curvature; if that is too large, by sampled rows or a matrix per class."""

    name = "newton"
    usual_passes = 10, 45

    @staticmethod
    def supports(options: ReadoutOptions, splitter: Splitter | None) -> bool:
        return True

    @property
    def _form(self) -> str:
        if self.size.few_rows:
            return "rows"
        too_large = self._n_blocks * (self.size.width + 1) > _LARGEST_HESSIAN
        if not (self._coupled and too_large):
            return "full"
        # With more classes than columns, a sample's probabilities would outgrow its rows.
        by_blocks = self.options.ratios.any() or self._n_blocks > self.size.width
        return "blocks" if by_blocks else "sample"

    def _rank(self, n_splits: int) -> int:
        if self._form == "blocks" and self.options.ratios.any():
            return math.isqrt(n_splits * self._curvature_bytes(n_splits) // 8)
        n_coefficients = self._n_blocks * (self.size.width + 1)
        return sample_size(n_coefficients) if self._form == "sample" else 0

    @property
    def _coupled(self) -> bool:
        return self.options.objective.is_softmax(self.size.n_outputs)

    def _curvature_bytes(self, n_splits: int) -> int:
        n_matrices = self._n_blocks * len(self.options.ratios)
        if self._form == "rows":
            return self.size.row_bytes * n_matrices
        if self._form == "full" and self._coupled:
            n_matrices *= self._n_blocks
        if self._form == "sample":  # the splits share the rows, and each has its blocks
            n_rows = min(self._rank(n_splits), self.size.n_rows or sys.maxsize)
            width = self.size.width + 1
            return 4 * width * max(n_rows // n_splits, 2 * width * n_matrices)
        n_bytes = 8 * (self.size.width + 1) ** 2 * n_matrices
        if self._form == "blocks" and self.options.ratios.any():
            return max(n_bytes, min(n_bytes * self._n_blocks, _WORKING_BYTES // n_splits))
        return n_bytes


class Apg(_Iterative):
    """Steps by a sketch of the curvature, so that memory grows only with the width."""

    name = "apg"
    usual_passes = 40, 180
    leaner = "Use fewer neurons or threads."
    _form = "sketch"

    @staticmethod
    def supports(options: ReadoutOptions, splitter: Splitter | None) -> bool:
        return options.solver == "apg"

    def _rank(self, n_splits: int) -> int:
        affordable = _CURVATURE_BYTES // (_SKETCH_COPIES * n_splits * self._bytes_per_rank)
        return min(int(np.clip(affordable, *_RANKS)), self.size.width + 1)

    def _curvature_bytes(self, n_splits: int) -> int:
        return self._rank(n_splits) * self._bytes_per_rank

    @property
    def _bytes_per_rank(self) -> int:
        return 8 * (self.size.width + 1) * self._n_blocks * len(self.options.ratios)


def _alpha_max(null_model: Point) -> float:
    return float(np.abs(null_model.gradient[..., :-1]).max())


def _penalty(point: Point, alpha: float, ratios: Floats) -> Penalty:
    strength = np.full(point.coef.shape, alpha)
    strength[..., -1] = 0
    return Penalty(strength * ratios[:, None, None], strength * (1 - ratios)[:, None, None])
