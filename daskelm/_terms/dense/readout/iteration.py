"""Descending to the optimum of one penalty, a pass at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from daskelm._data.rows.rows import Rows
from daskelm._data.scan.scan import require_rows
from daskelm._data.split.splitters import Split
from daskelm._errors import UserError
from daskelm._math.arrays import Floats, Ints
from daskelm._math.optimise.apg_lbfgs import Penalty, Point, apg, lbfgs
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.readout.descent import (
    CurvatureMetric,
    LossSums,
    Request,
    as_curvature,
    loss_sums,
    null_gradient_sums,
)
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.readout.sampled_hessian import SampledHessian

# A confidently classified row has no curvature until a step upsets it. Where such rows alone hold
# an input (a rarely lit pixel), the metric misses that, and APG's steps must be tiny. A floor
# under each row's curvature cures this but slows easy problems, so it waits for a long round.
_FLOOR = 0.15
_LONGEST_ROUND = 36  # iterations on one curvature; longer rounds crawl on a stale one
_FIRST_ROUND = 4  # the curvature changes most at first, and measuring it costs the momentum
_FIRST_SAMPLE_LIFE, _SAMPLE_LIFE = 3, 6  # iterations; the first is drawn when all rows look alike
# A working set has this many times the coefficients that are not zero, so that others can enter.
_LEAST_ROOM, _MOST_ROOM = 1.1, 1.5
_FLAT = 1e-9  # a class's curvature, below which it is all but absent


@dataclass(frozen=True)
class Judged(Point):
    """A point of several models, with each one's summed held-out loss and weight."""

    test_loss: Floats
    test_weight: Floats


@dataclass
class Descent:
    """Models that are trained in the same passes, each on its own split of the rows.

    ``form`` and ``rank`` say how the curvature is measured, as in a `Request`. For blocks,
    the models' working sets may together take the room of one with ``rank`` coefficients.
    """

    rows: Rows
    layer: Layer
    options: ReadoutOptions
    splits: Sequence[Split]
    form: str
    rank: int
    n_iter: int = 0
    _metric: CurvatureMetric | None = None
    _hessian: SampledHessian | None = None  # in the metric's place, for the form "sample"
    _measured_at: int = 0  # the value of n_iter

    def evaluate(
        self,
        coefs: Sequence[Floats],
        measure: bool = False,
        floor: float = 0.0,
        working: Sequence[Ints] = (),
    ) -> list[Judged]:
        """One pass: the loss and gradient at each point, and the curvature if ``measure``."""
        loss, split = self.options.objective, Split.stack([*self.splits] * len(coefs))
        form, rank = (self.form, self.rank) if measure else (None, 0)
        request = Request(loss, np.concatenate(coefs), split, form, rank, floor, working=working)
        if measure:
            if self._hessian:  # so that a rare class gets its share of the rows
                emphasis = 1 / self._hessian.class_curvatures(request.coef).clip(_FLAT)
                request = replace(request, emphasis=emphasis / emphasis.max())
            self._metric = self._hessian = None  # frees their matrices
            self._measured_at = self.n_iter + 1
        label = "hessian" if working else "curvature" if measure else "gradient"
        sums: LossSums = self.rows.reduce(label, loss_sums, self.layer, request)
        require_rows(sums is not None, bool(sums and (sums.train_weight + sums.test_weight).any()))
        self.n_iter += 1
        if not sums.train_weight.all():
            raise UserError(
                "Cross-validation needs more than 1 sample with weight.", "Fix `alpha`."
            )
        if sums.sample:
            self._hessian = SampledHessian(sums.sample, sums.train_weight)
        if sums.curvatures:
            curvatures = [
                [as_curvature(part, weight, request) for part in model.items]
                for model, weight in zip(sums.curvatures.items, sums.train_weight, strict=True)
            ]
            self._metric = CurvatureMetric(curvatures, loss.is_softmax(coefs[0].shape[1]), working)
        losses = sums.train_loss / sums.train_weight
        gradients = sums.gradient / sums.train_weight[:, None, None]
        return [
            Judged(
                coef, losses[own].sum(), gradients[own], sums.test_loss[own], sums.test_weight[own]
            )
            for coef, own in zip(coefs, np.split(np.arange(len(losses)), len(coefs)), strict=True)
        ]

    def null_model(self, n_outputs: int) -> Judged:
        """The models with an intercept only, which the gradient at zero reveals."""
        coef = np.zeros((len(self.splits), n_outputs, self.layer.width + 1))
        loss = self.options.objective
        sums = self.rows.reduce("intercept", null_gradient_sums, loss, Split.stack(self.splits))
        if sums is not None and sums[:, 0].all():  # Otherwise the next pass says what is wrong.
            coef[..., -1] = loss.null_intercept(sums[:, 1:] / sums[:, :1])
        return self.evaluate([coef], measure=True)[0]

    def solve(self, point: Judged, penalty: Penalty, tolerance: float) -> Judged:
        loss, last = self.options.objective, self.n_iter + self.options.max_iter
        if self.form == "sample":
            return self._solve_by_samples(point, penalty, tolerance, last)
        exact = self.form == "full" or (
            self.form == "rows" and not loss.is_softmax(point.coef.shape[1])
        )
        proximal = self.form == "sketch" or penalty.l1.any()
        period = last if loss.quadratic else _FIRST_ROUND
        while point.violation(penalty) > tolerance and self.n_iter < last:
            assert self._metric is not None
            if self._metric.working or (exact and not loss.quadratic):
                point = self._newton_step(point, penalty, last)
                continue
            limits: Any = {"tolerance": tolerance, "max_iter": min(period, last - self.n_iter)}
            if proximal:
                point = apg(self.evaluate, self._metric, penalty, point, **limits)
            else:
                step = partial(self._metric_step, penalty)
                point = lbfgs(self.evaluate, step, penalty, point, **limits)
            if loss.quadratic or self.n_iter >= last:
                continue
            if period == _FIRST_ROUND or point.violation(penalty) > tolerance:
                floor = _FLOOR if proximal and period >= _LONGEST_ROUND else 0.0
                # The exact curvature costs more per pass, so easy problems get the chance to end.
                working = self._working(point.coef, point.gradient) if period > _FIRST_ROUND else []
                self.evaluate([point.coef], measure=True, floor=floor, working=working)
            period = min(3 * period, _LONGEST_ROUND)
        return point

    def _working(self, coef: Floats, gradient: Floats) -> list[Ints]:
        """Each model's coefficients in use and those nearest to entering, if all have room.

        Blocks misjudge every direction in which similar classes move together, and under a weak
        L1 term steps crawl along those. But that term also leaves few coefficients to couple.
        """
        used, limit = coef != 0, int(self.rank / np.sqrt(len(coef)))
        used[..., -1] = True
        counts = used.sum(axis=(1, 2))
        if self.form != "blocks" or min(_LEAST_ROOM * counts.max(), used[0].size) > limit:
            return []
        ranks = np.where(used, -np.inf, -abs(gradient)).reshape(len(coef), -1)
        sizes = np.minimum(_MOST_ROOM * counts, limit).astype(int)
        orders = ranks.argsort(kind="stable")  # ties must fall alike on every processor
        return [np.sort(order[:size]) for order, size in zip(orders, sizes, strict=True)]

    def _solve_by_samples(
        self, point: Judged, penalty: Penalty, tolerance: float, last: int
    ) -> Judged:
        """A sample serves any point and penalty, until other rows have come to matter."""
        while point.violation(penalty) > tolerance and self.n_iter < last:
            life = _SAMPLE_LIFE if self._measured_at > _FIRST_SAMPLE_LIFE else _FIRST_SAMPLE_LIFE
            if (steps := min(self._measured_at + life, last) - self.n_iter) > 0:
                point = self._steps_on_sample(point, penalty, tolerance, steps)
            elif self._hessian and self._hessian.has_all_rows:
                self._hessian.forget_blocks()
                self._measured_at = self.n_iter
            else:
                self.evaluate([point.coef], measure=True)
        return point

    def _steps_on_sample(
        self, point: Judged, penalty: Penalty, tolerance: float, steps: int
    ) -> Judged:
        assert self._hessian is not None
        # L-BFGS learns where a sample errs. One of all rows does not, and the past would mislead.
        memory = 0 if self._hessian.has_all_rows else steps
        step = partial(self._hessian.step, penalty.l2)
        return lbfgs(
            self.evaluate, step, penalty, point, tolerance=tolerance, max_iter=steps, memory=memory
        )

    def _metric_step(self, penalty: Penalty, _: Floats, gradient: Floats) -> Floats:
        assert self._metric is not None
        return self._metric.step(Point(np.zeros_like(gradient), 0.0, gradient), penalty, 1.0)[0]

    def _newton_step(self, point: Judged, penalty: Penalty, last: int) -> Judged:
        """The pass that judges a step also measures the curvature for the next one."""
        assert self._metric is not None
        coef, _ = self._metric.step(point, penalty, lipschitz=1)
        slack = 1 + 100 * np.finfo(self.layer.dtype).eps
        while self.n_iter < last:
            (new,) = self.evaluate(
                [coef], measure=True, working=self._working(coef, point.gradient)
            )
            if new.objective(penalty) <= slack * point.objective(penalty):
                return new
            coef = point.coef + (coef - point.coef) / 3
        return point
