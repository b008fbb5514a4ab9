"""The solvers that read the rows once per iteration: Newton's method and distributed APG."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskelm._arrays import Floats, Ints
from daskelm._columns.scan import require_rows
from daskelm._errors import UserError
from daskelm._layer.layer import Layer
from daskelm._optimise.proximal import Penalty, Point, apg
from daskelm._optimise.quasi_newton import lbfgs
from daskelm._readout.descent import NO_FOLD, CurvatureMetric, Request, as_curvature, loss_sums
from daskelm._readout.options import ReadoutOptions
from daskelm._readout.path import check_convergence, tolerance, walk
from daskelm._readout.plan import Plan
from daskelm._readout.readout import Choice, Readout
from daskelm._rows.rows import Rows

_PER_DECADE = 2
# A candidate is solved until this share of its starting violation is left, which is enough to
# rank it. Only the winner is solved to the tolerance.
_ROUGH = 0.03
# A confidently classified row has no curvature until a step upsets it. Where such rows alone hold
# an input (a rarely lit pixel), the metric misses that, and APG's steps must be tiny. A floor
# under each row's curvature cures this but slows easy problems, so it waits for a long round.
_FLOOR = 0.15
_LONGEST_ROUND = 36  # iterations on one curvature; longer rounds crawl on a stale one


@dataclass(frozen=True)
class _Judged(Point):
    """A point of several models, with each one's summed held-out loss and weight."""

    held_out: Floats


class _Descent:
    """Models that are trained in the same passes, each without the rows of its fold."""

    def __init__(
        self, rows: Rows, layer: Layer, options: ReadoutOptions, plan: Plan, folds: Ints
    ) -> None:
        self._rows, self._layer, self._options, self._plan = rows, layer, options, plan
        self._folds = folds
        self._metric: CurvatureMetric | None = None
        self.n_iter = 0

    def evaluate(
        self, coefs: Sequence[Floats], measure: bool = False, floor: float = 0.0
    ) -> list[_Judged]:
        """One pass: the loss and gradient at each point, and the curvature if ``measure``."""
        n_models, plan, loss = len(self._folds), self._plan, self._options.loss
        form, rank = (plan.form, plan.rank) if measure else (None, 0)
        folds = np.tile(self._folds, len(coefs))
        request = Request(loss, np.concatenate(coefs), folds, form, rank, floor)
        if measure:
            self._metric = None  # frees its matrices
        sums = self._rows.reduce(
            "curvature" if measure else "gradient", loss_sums, self._layer, request
        )
        require_rows(sums is not None, sums is not None and sums.items[0][[1, 3]].any())
        self.n_iter += 1
        totals, gradients, *parts = sums.items
        if not totals[1].all():
            raise UserError("Cross-validation needs more than 1 sample with weight. Fix alpha.")
        if measure:
            curvatures = [
                [as_curvature(part, weight, request) for part in model.items]
                for model, weight in zip(parts, totals[1], strict=True)
            ]
            self._metric = CurvatureMetric(curvatures, loss == "log_loss" and coefs[0].shape[1] > 1)
        gradients = (gradients / totals[1, :, None, None]).reshape(len(coefs), *coefs[0].shape)
        totals = totals.reshape(4, len(coefs), n_models).swapaxes(0, 1)
        return [
            _Judged(coef, float(np.sum(own[0] / own[1])), gradient, own[2:])
            for coef, gradient, own in zip(coefs, gradients, totals, strict=True)
        ]

    def null_model(self, n_outputs: int) -> _Judged:
        """The models with an intercept only, which the gradient at zero reveals."""
        coef = np.zeros((len(self._folds), n_outputs, self._layer.width + 1))
        intercept = -self.evaluate([coef])[0].gradient[..., -1]
        if self._options.loss == "log_loss":
            shares = (intercept + 1 / max(n_outputs, 2)).clip(1e-6, 1 - 1e-6)
            intercept = np.log(shares / (1 - shares) if n_outputs == 1 else shares)
        coef = np.concatenate([coef[..., :-1], intercept[..., None]], axis=-1)
        return self.evaluate([coef], measure=True)[0]

    def solve(self, point: _Judged, penalty: Penalty, tolerance: float) -> _Judged:
        last = self.n_iter + self._options.max_iter
        curved = self._options.loss == "log_loss"
        exact = self._plan.form == "full" or (
            self._plan.form == "rows" and point.coef.shape[1] == 1
        )
        method = apg if self._plan.solver == "apg" or penalty.l1.any() else lbfgs
        period = 4 if curved else last
        while point.violation(penalty) > tolerance and self.n_iter < last:
            assert self._metric is not None
            if curved and exact:
                point = self._newton_step(point, penalty, last)
                continue
            steps = min(period, last - self.n_iter)
            point = method(
                self.evaluate, self._metric, penalty, point, tolerance=tolerance, max_iter=steps
            )
            if (
                curved
                and self.n_iter < last
                and (period == 4 or point.violation(penalty) > tolerance)
            ):
                # The curvature changes most at first, and measuring it costs the momentum.
                floor = _FLOOR if method is apg and period >= _LONGEST_ROUND else 0.0
                self.evaluate([point.coef], measure=True, floor=floor)
            period = min(3 * period, _LONGEST_ROUND) if curved else period
        return point

    def _newton_step(self, point: _Judged, penalty: Penalty, last: int) -> _Judged:
        """The pass that judges a step also measures the curvature for the next one."""
        assert self._metric is not None
        coef, _ = self._metric.step(point, penalty, lipschitz=1)
        slack = 1 + 100 * np.finfo(self._layer.dtype).eps
        while self.n_iter < last:
            (new,) = self.evaluate([coef], measure=True)
            if new.objective(penalty) <= slack * point.objective(penalty):
                return new
            coef = point.coef + (coef - point.coef) / 3
        return point


def fit_iterative(
    rows: Rows, layer: Layer, options: ReadoutOptions, plan: Plan, n_outputs: int
) -> Readout:
    if layer.dtype == "float32":  # whose gradients are no finer than this
        options = replace(options, tol=max(options.tol, 1e-5))
    final = _Descent(rows, layer, options, plan, np.array([NO_FOLD]))
    if options.validation is None:
        choice = Choice.given(options.alpha, options.l1_ratio)
        point = final.null_model(n_outputs)
        alpha_max = _alpha_max(point)
    else:
        choice, start, alpha_max = _cross_validate(rows, layer, options, plan, n_outputs)
        (point,) = final.evaluate([start], measure=True)
    penalty = _penalty(point, choice.alpha, np.array([choice.l1_ratio]))
    l1 = choice.alpha * choice.l1_ratio if layer.dtype == "float64" else 0.0
    limit = tolerance(alpha_max, options, l1)
    point = final.solve(point, penalty, limit)
    check_convergence(point.violation(penalty), limit, alpha_max, options)
    coef, intercept = point.coef[0, :, :-1], point.coef[0, :, -1]
    return Readout(coef.copy(), intercept.copy(), choice, plan.solver, layer.width, final.n_iter)


def _cross_validate(
    rows: Rows, layer: Layer, options: ReadoutOptions, plan: Plan, n_outputs: int
) -> tuple[Choice, Floats, float]:
    """Walk down the alphas with all ratios and folds at once. Also returns a warm start."""
    n_ratios, n_folds = len(options.ratios), plan.n_folds
    descent = _Descent(rows, layer, options, plan, np.tile(np.arange(n_folds), n_ratios))
    point = descent.null_model(n_outputs)
    alpha_max = _alpha_max(point)
    if not point.held_out[1].any():
        raise UserError("Cross-validation found no row to hold out. Fix alpha.")

    def validate(alpha: float) -> tuple[Floats, Floats]:
        nonlocal point
        penalty = _penalty(point, alpha, np.repeat(options.ratios, n_folds))
        rough = (
            _ROUGH * point.violation(penalty)
            if options.alphas is None
            else 1e-2 * alpha * alpha_max
        )
        point = descent.solve(point, penalty, max(rough, tolerance(alpha_max, options)))
        loss, weight = point.held_out.reshape(2, n_ratios, n_folds).sum(axis=2)
        # Squared loss is reported as the mean squared error.
        return loss / weight * (1 if options.loss == "log_loss" else 2 / n_outputs), point.coef

    choice, coef = walk(
        validate, options, alpha_max, _PER_DECADE, "kfold" if n_folds > 1 else "holdout"
    )
    first = n_folds * options.ratios.tolist().index(choice.l1_ratio)
    return choice, coef[first : first + 1], alpha_max


def _alpha_max(null_model: Point) -> float:
    return float(np.abs(null_model.gradient[..., :-1]).max())


def _penalty(point: Point, alpha: float, ratios: Floats) -> Penalty:
    strength = np.full(point.coef.shape, alpha)
    strength[..., -1] = 0
    return Penalty(strength * ratios[:, None, None], strength * (1 - ratios)[:, None, None])
