"""Descending to the optimum of one penalty, a pass at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Floats
from daskelm._columns.scan import require_rows
from daskelm._errors import UserError
from daskelm._layer.layer import Layer
from daskelm._optimise.proximal import Penalty, Point, apg
from daskelm._optimise.quasi_newton import lbfgs
from daskelm._readout.descent import CurvatureMetric, LossSums, Request, as_curvature, loss_sums
from daskelm._readout.options import ReadoutOptions
from daskelm._rows.rows import Rows
from daskelm._validation.splitters import Split

# A confidently classified row has no curvature until a step upsets it. Where such rows alone hold
# an input (a rarely lit pixel), the metric misses that, and APG's steps must be tiny. A floor
# under each row's curvature cures this but slows easy problems, so it waits for a long round.
_FLOOR = 0.15
_LONGEST_ROUND = 36  # iterations on one curvature; longer rounds crawl on a stale one
_FIRST_ROUND = 4  # the curvature changes most at first, and measuring it costs the momentum


@dataclass(frozen=True)
class Judged(Point):
    """A point of several models, with each one's summed held-out loss and weight."""

    test_loss: Floats
    test_weight: Floats


@dataclass
class Descent:
    """Models that are trained in the same passes, each on its own split of the rows.

    ``form`` and ``rank`` say how the curvature is measured, as in a `Request`.
    """

    rows: Rows
    layer: Layer
    options: ReadoutOptions
    splits: Sequence[Split]
    form: str
    rank: int
    n_iter: int = 0
    _metric: CurvatureMetric | None = None

    def evaluate(
        self, coefs: Sequence[Floats], measure: bool = False, floor: float = 0.0
    ) -> list[Judged]:
        """One pass: the loss and gradient at each point, and the curvature if ``measure``."""
        loss, split = self.options.objective, Split.stack([*self.splits] * len(coefs))
        form, rank = (self.form, self.rank) if measure else (None, 0)
        request = Request(loss, np.concatenate(coefs), split, form, rank, floor)
        if measure:
            self._metric = None  # frees its matrices
        label = "curvature" if measure else "gradient"
        sums: LossSums = self.rows.reduce(label, loss_sums, self.layer, request)
        require_rows(sums is not None, bool(sums and (sums.train_weight + sums.test_weight).any()))
        self.n_iter += 1
        if not sums.train_weight.all():
            raise UserError(
                "Cross-validation needs more than 1 sample with weight.", "Fix `alpha`."
            )
        if sums.curvatures:
            curvatures = [
                [as_curvature(part, weight, request) for part in model.items]
                for model, weight in zip(sums.curvatures.items, sums.train_weight, strict=True)
            ]
            self._metric = CurvatureMetric(curvatures, loss.is_softmax(coefs[0].shape[1]))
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
        gradient = self.evaluate([coef.copy()])[0].gradient
        coef[..., -1] = self.options.objective.null_intercept(gradient[..., -1])
        return self.evaluate([coef], measure=True)[0]

    def solve(self, point: Judged, penalty: Penalty, tolerance: float) -> Judged:
        loss, last = self.options.objective, self.n_iter + self.options.max_iter
        exact = self.form == "full" or (
            self.form == "rows" and not loss.is_softmax(point.coef.shape[1])
        )
        method = apg if self.form == "sketch" or penalty.l1.any() else lbfgs
        period = last if loss.quadratic else _FIRST_ROUND
        while point.violation(penalty) > tolerance and self.n_iter < last:
            assert self._metric is not None
            if exact and not loss.quadratic:
                point = self._newton_step(point, penalty, last)
                continue
            steps = min(period, last - self.n_iter)
            point = method(
                self.evaluate, self._metric, penalty, point, tolerance=tolerance, max_iter=steps
            )
            if loss.quadratic or self.n_iter >= last:
                continue
            if period == _FIRST_ROUND or point.violation(penalty) > tolerance:
                floor = _FLOOR if method is apg and period >= _LONGEST_ROUND else 0.0
                self.evaluate([point.coef], measure=True, floor=floor)
            period = min(3 * period, _LONGEST_ROUND)
        return point

    def _newton_step(self, point: Judged, penalty: Penalty, last: int) -> Judged:
        """The pass that judges a step also measures the curvature for the next one."""
        assert self._metric is not None
        coef, _ = self._metric.step(point, penalty, lipschitz=1)
        slack = 1 + 100 * np.finfo(self.layer.dtype).eps
        while self.n_iter < last:
            (new,) = self.evaluate([coef], measure=True)
            if new.objective(penalty) <= slack * point.objective(penalty):
                return new
            coef = point.coef + (coef - point.coef) / 3
        return point
