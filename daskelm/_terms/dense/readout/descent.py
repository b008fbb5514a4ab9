"""Minimising a loss plus an elastic-net penalty, by repeated passes over the rows.

The unknowns are the coefficients of the linear read-out of H, the hidden layer's output. Several
*models* descend together, each on its own training rows, so coefficients have the shape
(n_models, n_outputs, width + 1), with the intercepts last. A descent ends when the *violation* is
small: the largest entry of the objective's smallest subgradient.

Every pass finds the loss and its gradient. Some also measure the *curvature*, the loss's Hessian or
an approximation of it. Its *form* is "full" (exact), "blocks" (a diagonal block for each class),
"rows" (a factor of each block, for few rows), "sketch" (a low-rank approximation) or "sample" (some
rows of H). The kind of step depends on the curvature:

- If the curvature is exact, every pass measures it and takes a proximal Newton step.
- If it is approximate, it preconditions the accelerated proximal gradient method (APG), or without
  L-BFGS if there is no L1 term. Either runs for a *round* of passes between two measurements.
- With many classes and an L1 term, few coefficients stay non-zero. They and the ones nearest to
  joining them form a *working set*, whose exact Hessian is small enough for Newton steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

import numpy as np

from daskelm._data.rows.rows import Rows
from daskelm._data.scan.scan import require_rows
from daskelm._data.split.splitters import Split
from daskelm._errors import UserError
from daskelm._math.arrays import TINY, Floats, Ints
from daskelm._math.optimise.apg_lbfgs import BACKTRACKING_DIVISOR, Penalty, Point, apg, lbfgs
from daskelm._math.optimise.quadratic import Curvature, QuadraticSolver
from daskelm._terms.dense.hidden_layer import Layer
from daskelm._terms.dense.options import ReadoutOptions
from daskelm._terms.dense.readout.loss_pass import (
    LossSums,
    PassRequest,
    loss_sums,
    mean_curvature,
    null_gradient_sums,
)
from daskelm._terms.dense.readout.sampled_hessian import MAX_INNER_ITERATIONS, SampledHessian

# Measuring the curvature costs APG its momentum. But the curvature changes most at first, and a
# stale one makes for slow progress. So rounds start short, and grow twice.
_FIRST_ROUND_PASSES = 4
_ROUND_GROWTH = 3
_MAX_ROUND_PASSES = _FIRST_ROUND_PASSES * _ROUND_GROWTH**2

# A sample of rows serves this many passes. The first serves half as many, since it was drawn before
# the errors showed which rows matter.
_PASSES_PER_SAMPLE = 6
_MIN_CLASS_CURVATURE = 1e-9  # A class with a smaller mean second derivative is all but absent.

# A working set is this many times as large as the non-zero coefficients, so that others can enter.
_MIN_WORKING_SET_FACTOR = 1.1
_MAX_WORKING_SET_FACTOR = 1.5

# A step's quadratic problem is solved only to this share of the violation at the step's start.
_STEP_VIOLATION_SHARE = 1e-3
_MAX_ROUNDING_RISE = 100  # The objective may seem to rise by so many machine epsilons of itself.


@dataclass(frozen=True)
class ValidatedPoint(Point):
    """A `Point` that also has each model's summed loss and weight on its validation rows."""

    validation_loss: Floats
    validation_weight: Floats


@dataclass
class Descent:
    """The state of models that are trained in the same passes.

    Attributes
    ----------
    splits
        Each model's training rows and validation rows.
    form
        The form in which the curvature is measured.
    max_rank
        The rank of a sketch, or the most rows in a sample. For the form "blocks", the Hessians of
        all working sets together may take as much memory as one Hessian of ``max_rank``
        coefficients.
    n_passes
        How many passes have evaluated the loss so far.
    """

    rows: Rows
    layer: Layer
    options: ReadoutOptions
    splits: Sequence[Split]
    form: str
    max_rank: int
    n_passes: int = 0
    # The latest curvature is one of these two, and was measured by the pass of this number.
    _metric: "CurvatureMetric | None" = None
    _sampled_hessian: SampledHessian | None = None
    _curvature_pass: int = 0

    def evaluate(
        self,
        coefs: Sequence[Floats],
        measure_curvature: bool = False,
        working_sets: Sequence[Ints] = (),
    ) -> list[ValidatedPoint]:
        """Return the loss and its gradient at each set of coefficients, from one pass.

        A point's loss is the sum of its models' mean training losses. If the pass measures the
        curvature, it must have only one set of coefficients, and later steps use that curvature.
        """
        loss = self.options.objective
        request = PassRequest(
            loss,
            coef=np.concatenate(coefs),
            split=Split.stack([*self.splits] * len(coefs)),
            working_sets=working_sets,
        )
        label = "gradient"
        if measure_curvature:
            label = "hessian" if working_sets else "curvature"
            request = replace(request, form=self.form, max_rank=self.max_rank)
            if self._sampled_hessian:  # A rare class must get its share of the sampled rows.
                curvatures = self._sampled_hessian.class_curvatures(request.coef)
                emphasis = 1 / curvatures.clip(_MIN_CLASS_CURVATURE)
                request = replace(request, class_emphasis=emphasis / emphasis.max())
            self._metric = self._sampled_hessian = None  # This frees their memory for the pass.
            self._curvature_pass = self.n_passes + 1

        sums: LossSums = self.rows.reduce(label, loss_sums, self.layer, request)
        self.n_passes += 1
        has_weight = sums is not None and np.any(sums.training_weight + sums.validation_weight)
        require_rows(any_rows=sums is not None, any_weight=bool(has_weight))
        if not sums.training_weight.all():
            raise UserError(
                "Cross-validation needs more than 1 sample with weight.", "Fix `alpha`."
            )
        if sums.sample:
            self._sampled_hessian = SampledHessian(sums.sample, sums.training_weight)
        if sums.curvatures:
            by_model = [
                [mean_curvature(block, weight, request) for block in blocks.items]
                for blocks, weight in zip(sums.curvatures.items, sums.training_weight, strict=True)
            ]
            is_softmax = loss.is_softmax(request.coef.shape[1])
            self._metric = CurvatureMetric(by_model, is_softmax, working_sets)

        losses = sums.training_loss / sums.training_weight
        gradients = sums.gradient / sums.training_weight[:, None, None]
        return [
            ValidatedPoint(
                coef=coef,
                loss=losses[models].sum(),
                gradient=gradients[models],
                validation_loss=sums.validation_loss[models],
                validation_weight=sums.validation_weight[models],
            )
            for coef, models in zip(
                coefs, np.split(np.arange(len(losses)), len(coefs)), strict=True
            )
        ]

    def null_model(self, n_outputs: int) -> ValidatedPoint:
        """Return the point at which the models have only intercepts, and measure its curvature."""
        coef = np.zeros((len(self.splits), n_outputs, self.layer.width + 1))
        loss = self.options.objective
        sums = self.rows.reduce("intercept", null_gradient_sums, loss, Split.stack(self.splits))
        # If a model has no rows with weight, the next pass raises the error that says so.
        if sums is not None and sums[:, 0].all():
            coef[..., -1] = loss.null_intercept(sums[:, 1:] / sums[:, :1])
        return self.evaluate([coef], measure_curvature=True)[0]

    def solve(self, point: ValidatedPoint, penalty: Penalty, tolerance: float) -> ValidatedPoint:
        """Descend from a point until its violation is within the tolerance, and return the end.

        This takes ``max_iter`` passes at most. The curvature must have been measured before.
        """
        loss = self.options.objective
        last_pass = self.n_passes + self.options.max_iter
        if self.form == "sample":
            return self._solve_by_samples(point, penalty, tolerance, last_pass)
        is_exact = self.form == "full" or (
            self.form == "rows" and not loss.is_softmax(point.coef.shape[1])
        )
        # The curvature of squared loss never changes, so one round will do.
        round_passes = last_pass if loss.quadratic else _FIRST_ROUND_PASSES

        while point.violation(penalty) > tolerance and self.n_passes < last_pass:
            assert self._metric is not None
            if self._metric.working_sets or (is_exact and not loss.quadratic):
                point = self._newton_step(point, penalty, last_pass)
                continue
            if self.form == "sketch" or penalty.l1.any():
                minimise = partial(apg, self.evaluate, self._metric.step)
            else:
                minimise = partial(lbfgs, self.evaluate, partial(self._metric.newton_move, penalty))
            max_iter = min(round_passes, last_pass - self.n_passes)
            point = minimise(penalty, point, tolerance=tolerance, max_iter=max_iter)
            del minimise  # It would keep the old curvature in memory beside the new one.
            if loss.quadratic or self.n_passes >= last_pass:
                continue

            if round_passes == _FIRST_ROUND_PASSES:
                # Working sets cost more per pass, so easy problems get a chance to end without.
                self.evaluate([point.coef], measure_curvature=True)
            elif point.violation(penalty) > tolerance:
                working_sets = self._working_sets(point.coef, point.gradient)
                self.evaluate([point.coef], measure_curvature=True, working_sets=working_sets)
            round_passes = min(_ROUND_GROWTH * round_passes, _MAX_ROUND_PASSES)
        return point

    def _newton_step(
        self, point: ValidatedPoint, penalty: Penalty, last_pass: int
    ) -> ValidatedPoint:
        """Return the point after a Newton step, which is shortened until the objective falls.

        The pass that checks a step also measures the curvature for the next one.
        """
        assert self._metric is not None
        coef, _ = self._metric.step(point, penalty, lipschitz=1)
        rounding = _MAX_ROUNDING_RISE * np.finfo(self.layer.dtype).eps
        while self.n_passes < last_pass:
            working_sets = self._working_sets(coef, point.gradient)
            (trial,) = self.evaluate([coef], measure_curvature=True, working_sets=working_sets)
            if trial.objective(penalty) <= (1 + rounding) * point.objective(penalty):
                return trial
            coef = point.coef + (coef - point.coef) / BACKTRACKING_DIVISOR
        return point

    def _working_sets(self, coef: Floats, gradient: Floats) -> list[Ints]:
        """Return each model's working set, as sorted flat positions, or none if one is too large.

        They serve the form "blocks", which has a matrix per class. Such matrices misjudge every
        direction in which similar classes move together, and under a weak L1 term progress along
        such directions is slow.
        """
        is_used = coef != 0
        is_used[..., -1] = True
        n_used = is_used.sum(axis=(1, 2))
        max_size = int(self.max_rank / np.sqrt(len(coef)))
        needed_size = min(_MIN_WORKING_SET_FACTOR * n_used.max(), coef[0].size)
        if self.form != "blocks" or needed_size > max_size:
            return []
        # The coefficients in use come first, and then the others by the size of their gradient. The
        # sort is stable so that ties fall alike on every processor.
        keys = np.where(is_used, -np.inf, -abs(gradient)).reshape(len(coef), -1)
        orders = keys.argsort(kind="stable")
        sizes = np.minimum(_MAX_WORKING_SET_FACTOR * n_used, max_size).astype(int)
        return [np.sort(order[:size]) for order, size in zip(orders, sizes, strict=True)]

    def _solve_by_samples(
        self, point: ValidatedPoint, penalty: Penalty, tolerance: float, last_pass: int
    ) -> ValidatedPoint:
        """Do as `solve` does, by L-BFGS with a `SampledHessian` as its preconditioner.

        A sample of rows serves at any point and for any penalty. It is drawn anew every few passes,
        since other rows come to matter.
        """
        while point.violation(penalty) > tolerance and self.n_passes < last_pass:
            assert self._sampled_hessian is not None
            has_all_rows = self._sampled_hessian.has_all_rows
            lifetime = _PASSES_PER_SAMPLE // 2
            if self._curvature_pass > lifetime:
                lifetime = _PASSES_PER_SAMPLE
            n_steps = min(self._curvature_pass + lifetime, last_pass) - self.n_passes
            if n_steps > 0:
                point = lbfgs(
                    self.evaluate,
                    partial(self._sampled_hessian.newton_move, penalty.l2),
                    penalty,
                    point,
                    tolerance=tolerance,
                    max_iter=n_steps,
                    # L-BFGS's history corrects a sample's errors, and misleads if the sample is all
                    # rows.
                    memory=0 if has_all_rows else n_steps,
                )
            elif has_all_rows:
                self._sampled_hessian.reset_preconditioner()
                self._curvature_pass = self.n_passes
            else:
                self.evaluate([point.coef], measure_curvature=True)
        return point


class CurvatureMetric:
    """The curvature by which APG and Newton's method step to the minimum of a penalised quadratic.

    ``curvatures`` has a list of diagonal blocks for each model, and each block is solved by itself.
    With ``working_sets``, a model has a single block, and its other coefficients stay as they are.
    """

    def __init__(
        self, curvatures: list[list[Curvature]], is_softmax: bool, working_sets: Sequence[Ints]
    ) -> None:
        self._solvers = [list(map(QuadraticSolver, blocks)) for blocks in curvatures]
        self._is_softmax = is_softmax
        self.working_sets = working_sets

    def step(self, point: Point, penalty: Penalty, lipschitz: float) -> tuple[Floats, float]:
        """Return the coefficients after a proximal step, and their squared distance from ``point``.

        The step takes the curvature to be ``lipschitz`` times the measured one.
        """
        coef = point.coef.copy()
        squared_distance = 0.0
        tolerance = _STEP_VIOLATION_SHARE * point.violation(penalty) / lipschitz
        gradients = point.smooth_gradient(penalty) / lipschitz
        arrays = point.coef, gradients, penalty.l1 / lipschitz, penalty.l2
        for model, solvers in enumerate(self._solvers):
            block_size = len(solvers[0].curvature)
            free = self.working_sets[model] if self.working_sets else np.arange(coef[model].size)
            # With squared loss there is one solver, which all outputs share.
            for positions, solver in zip(free.reshape(-1, block_size), cycle(solvers)):
                old, gradient, l1, l2 = (array[model].take(positions) for array in arrays)
                linear = solver.curvature @ old + l2 * old - gradient
                new, _ = solver.solve(linear, Penalty(l1, l2), old, tolerance, MAX_INNER_ITERATIONS)
                coef[model].put(positions, new)
                squared_distance += (new - old) @ (solver.curvature @ (new - old))
        squared_distance += float(np.sum(penalty.l2 * (coef - point.coef) ** 2))
        if self._is_softmax:
            coef = shift_to_least_penalty(coef, penalty)
        return coef, squared_distance

    def newton_move(self, penalty: Penalty, coef: Floats, gradient: Floats) -> Floats:
        """Return the change that would cancel a gradient. L-BFGS passes ``coef``, unused here."""
        return self.step(Point(np.zeros_like(gradient), 0.0, gradient), penalty, lipschitz=1.0)[0]


def shift_to_least_penalty(coef: Floats, penalty: Penalty) -> Floats:
    """Return the coefficients with all classes shifted together to where the penalty is least.

    Softmax ignores such a shift, so a curvature per class misjudges it, and steps along it would be
    tiny. For each column, the best shift is the median of the classes' weights and of the points at
    which the penalty's slope would be zero if they lay between two of those weights.
    """
    n_classes = coef.shape[1]
    mean_signs = np.linspace(-1, 1, n_classes + 1)[:, None]
    offsets = mean_signs * penalty.l1[:, :1] / np.maximum(penalty.l2[:, :1], TINY)
    zero_slopes = coef.mean(axis=1, keepdims=True) + offsets
    return coef - np.median(np.concatenate([coef, zero_slopes], axis=1), axis=1, keepdims=True)
