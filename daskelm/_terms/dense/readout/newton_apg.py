"""Newton's method and distributed APG: the solvers that read all rows once per iteration.

They fit the linear read-out of H, the hidden layer's output, under any loss with an elastic-net
penalty (Guo, "Extreme Learning Machine with Elastic Net Regularization", section 3, equation 6).
The accelerated proximal gradient method (APG) is that paper's solver. In each *pass*, Dask's tasks
add up the loss and its gradient over their blocks of rows. The client then takes a step.

Some passes also measure the *curvature*, which is the loss's Hessian or an approximation of it. The
two solvers differ only in the *form* that they give it: "full" (exact), "blocks" (a diagonal block
for each class), "rows" (a factor of each block, for few rows), "sketch" (a low-rank approximation)
or "sample" (some rows of H). With "blocks" and an L1 term, the exact Hessian is measured for a
*working set*: the non-zero coefficients and those nearest to joining them. This file chooses the
form, estimates the cost and cross-validates the penalty. `Descent` takes the steps.

A *model* here is one set of coefficients. Cross-validation trains one for each split of the rows
and each l1_ratio, all in the same passes. ``alpha_max`` is the largest entry of the gradient at
zero weights. A point's *violation* is the largest entry of the objective's smallest subgradient,
which is zero at the optimum.
"""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import setting
from daskelm._data.split.splitters import Split, Splitter
from daskelm._errors import UserError
from daskelm._math.arrays import FLOAT32_NOISE, FLOAT_BYTES, Floats
from daskelm._math.optimise.apg_lbfgs import Penalty, Point
from daskelm._terms.cost import Cost, streaming_bytes
from daskelm._terms.dense.hidden_layer import Layer
from daskelm._terms.dense.readout.descent import Descent
from daskelm._terms.dense.readout.sampled_hessian import sample_size
from daskelm._terms.dense.readout.solver import (
    FoldReadouts,
    PenaltyChoice,
    Readout,
    Solver,
    choose_on_path,
    stopping_tolerance,
    warn_unless_converged,
)

_ALPHAS_PER_DECADE = 2  # Each candidate costs passes.
# A candidate is solved until this share of its first violation is left, which is enough to rank it.
_CANDIDATE_VIOLATION_SHARE = 0.03
# The user's candidates may lie close together, so they are solved until the violation is this share
# of alpha * alpha_max.
_GIVEN_CANDIDATE_TOLERANCE = 1e-2
# A weak L1 term is reached from a strong one, by dividing by this. Each step costs a few passes.
_L1_STEP_FACTOR = 10
_MIN_HOLDOUT_ROWS = 5000  # With so many rows, one split validates well enough.

# With more coefficients, the exact Hessian of several classes costs more than the passes it saves.
_MAX_HESSIAN_COEFFICIENTS = 2600
_MAX_CURVATURE_BYTES = 2**28  # This is for all splits together.
# The Hessians of working sets may always take this much, about as much as the largest "full" one.
_WORKING_SET_BYTES = 2**26
_MIN_SKETCH_RANK = 8
_MAX_SKETCH_RANK = 256  # A higher rank would cost more per pass than it saves in passes.

# These figures serve the estimate of the cost. Copies are arrays of one size that are held at once.
_CURVATURE_COPIES = 4  # A sketch needs its random vectors, itself, and two more to decompose it.
_COEF_COPIES = 80  # These are L-BFGS's history, and the points of one pass.
_PRODUCTS_PER_COEFFICIENT = 4  # A pass finds a row's scores and gradient, at about two points.
_WORKING_SET_PASS_FACTOR = 4  # With working sets, a fit takes this many times the usual passes.

_ALL_ROWS_TRAIN = Split(np.ones(1, bool), np.zeros(1, bool))


class _IterativeSolver(Solver):
    """The base of the two solvers. A subclass says how the curvature is measured."""

    # These are typical. The true number of passes depends on the data.
    passes_for_one_penalty: ClassVar[int]
    passes_for_path: ClassVar[int]

    @property
    @abstractmethod
    def _form(self) -> str:
        """The form of the curvature."""

    @abstractmethod
    def _rank(self, n_splits: int) -> int:
        """Return `Descent.max_rank`, which limits the curvature's size, for so many splits."""

    @abstractmethod
    def _curvature_bytes(self, n_splits: int) -> int:
        """Return the memory for one split's curvatures, if there are so many splits."""

    @property
    def _n_blocks(self) -> int:
        """The number of diagonal blocks in a model's Hessian. Squared loss needs only one."""
        return 1 if self.options.objective.quadratic else self.size.n_outputs

    @property
    def _block_size(self) -> int:
        """The number of coefficients of one output, with its intercept."""
        return self.size.width + 1

    @property
    def _has_working_sets(self) -> bool:
        """Whether the exact Hessian will be measured for the coefficients that are in use."""
        return self._form == "blocks" and bool(self.options.l1_ratios.any())

    @cached_property
    def _affordable_splitter(self) -> Splitter | None:
        """The splitter, cut down to one split if that is enough or if all would be too large."""
        if self.splitter is None:
            return None
        n_splits = len(self.splitter.splits)
        has_many_rows = (self.size.n_rows or 0) - self.size.n_shaping_rows >= _MIN_HOLDOUT_ROWS
        is_too_large = n_splits * self._curvature_bytes(n_splits) > _MAX_CURVATURE_BYTES
        return self.splitter.first_split_only() if has_many_rows or is_too_large else self.splitter

    @property
    def _n_splits(self) -> int:
        return len(self._affordable_splitter.splits) if self._affordable_splitter else 1

    @property
    def cost(self) -> Cost:
        """The estimated passes, work and memory of `fit`."""
        size = self.size
        n_splits = self._n_splits
        n_scores = n_splits * len(self.options.l1_ratios) * size.n_outputs  # for each row
        passes = (
            self.passes_for_one_penalty if self.options.has_fixed_penalty else self.passes_for_path
        )
        if self._has_working_sets:
            passes *= _WORKING_SET_PASS_FACTOR
        products_per_column = _PRODUCTS_PER_COEFFICIENT * n_scores
        if self._form in ("full", "blocks"):
            products_per_column += size.dense_width

        curvature_bytes = n_splits * self._curvature_bytes(n_splits)
        coef_bytes = FLOAT_BYTES * self._block_size * n_scores
        # A task holds a batch, its curvature and the sum so far. A task that adds up other tasks'
        # results holds "fan-in" of them.
        task_copies = 1 if self._form == "rows" else _CURVATURE_COPIES + setting("fan-in")
        return Cost(
            passes=passes,
            products=passes * size.dense_width * products_per_column,
            task_bytes=streaming_bytes() + task_copies * curvature_bytes,
            client_bytes=(
                size.weight_bytes + _COEF_COPIES * coef_bytes + _CURVATURE_COPIES * curvature_bytes
            ),
        )

    def fit(self, rows: Rows, layer: Layer) -> Readout:
        """Return the read-out, with its penalty cross-validated unless the user has fixed it."""
        options = self.options
        is_float32 = layer.dtype == "float32"
        if is_float32:  # Its gradients are too rough for a tighter tolerance.
            options = replace(options, tol=max(options.tol, FLOAT32_NOISE))
        splitter = self._affordable_splitter
        descent = Descent(
            rows=rows.apply(splitter.assign) if splitter else rows,
            layer=layer,
            options=options,
            splits=[splitter.final_split if splitter else _ALL_ROWS_TRAIN],
            form=self._form,
            max_rank=self._rank(self._n_splits),
        )

        folds = None
        if splitter:  # The final model starts from the first split's coefficients.
            choice, coefs, alpha_max = self._cross_validate(descent, splitter)
            folds = FoldReadouts(splitter, splitter.splits, coefs[..., :-1], coefs[..., -1])
            (point,) = descent.evaluate([coefs[:1]], measure_curvature=True)
        else:
            choice = PenaltyChoice.given(options)
            point = descent.null_model(self.size.n_outputs)
            alpha_max = _alpha_max(point)

        penalty = _penalty(point, choice.alpha, np.array([choice.l1_ratio]))
        l1 = choice.alpha * choice.l1_ratio
        tolerance = stopping_tolerance(alpha_max, options, l1=0.0 if is_float32 else l1)
        if self._has_working_sets and l1 and not splitter:
            # Straight from zero, nearly every coefficient would enter: too many for a working set.
            stronger_l1 = alpha_max / _L1_STEP_FACTOR**2
            while stronger_l1 > max(l1, tolerance):
                stronger = replace(penalty, l1=np.where(penalty.l1, stronger_l1, 0))
                point = descent.solve(point, stronger, tolerance=stronger_l1)
                stronger_l1 /= _L1_STEP_FACTOR
        point = descent.solve(point, penalty, tolerance)
        warn_unless_converged(point.violation(penalty), tolerance, alpha_max, options)
        return Readout(
            coef=point.coef[0, :, :-1].copy(),
            intercept=point.coef[0, :, -1].copy(),
            choice=choice,
            solver=self.name,
            width=layer.width,
            n_iter=descent.n_passes,
            folds=folds,
        )

    def _cross_validate(
        self, template: Descent, splitter: Splitter
    ) -> tuple[PenaltyChoice, Floats, float]:
        """Return the best penalty, each split's coefficients at that penalty, and alpha_max.

        The models descend as ``template`` would. They are ordered by l1_ratio, and then by split.
        """
        options = template.options
        l1_ratios = options.l1_ratios
        n_splits = len(splitter.splits)
        descent = replace(template, splits=splitter.splits * len(l1_ratios))
        point = descent.null_model(self.size.n_outputs)
        alpha_max = _alpha_max(point)
        if not point.validation_weight.any():
            raise UserError("Cross-validation found no row to hold out.", "Fix `alpha`.")

        def validate(alpha: float) -> tuple[Floats, Floats]:
            """Descend to this alpha, and return each l1_ratio's loss and all coefficients."""
            nonlocal point
            penalty = _penalty(point, alpha, np.repeat(l1_ratios, n_splits))
            if options.alphas is None:
                tolerance = _CANDIDATE_VIOLATION_SHARE * point.violation(penalty)
            else:
                tolerance = _GIVEN_CANDIDATE_TOLERANCE * alpha * alpha_max
            tolerance = max(tolerance, stopping_tolerance(alpha_max, options))
            point = descent.solve(point, penalty, tolerance)
            losses = point.validation_loss.reshape(-1, n_splits).sum(axis=1)
            losses /= point.validation_weight.reshape(-1, n_splits).sum(axis=1)
            return options.objective.validation_loss(losses, self.size.n_outputs), point.coef

        choice, coefs = choose_on_path(
            validate, options, alpha_max, _ALPHAS_PER_DECADE, splitter.criterion
        )
        first = n_splits * l1_ratios.tolist().index(choice.l1_ratio)
        return choice, coefs[first : first + n_splits], alpha_max


class Newton(_IterativeSolver):
    """Newton's method, which approximates the Hessian only if classes make it too large."""

    name = "newton"
    passes_for_one_penalty = 10
    passes_for_path = 45

    @property
    def _is_softmax(self) -> bool:
        """Whether there are several classes, so that the Hessian has blocks off its diagonal."""
        return self.options.objective.is_softmax(self.size.n_outputs)

    @property
    def _form(self) -> str:
        if self.size.few_rows:
            return "rows"
        if not self._is_softmax or self._n_blocks * self._block_size <= _MAX_HESSIAN_COEFFICIENTS:
            return "full"
        # With more classes than columns, a sample's probabilities would be larger than its rows.
        if self.options.l1_ratios.any() or self._n_blocks > self.size.width:
            return "blocks"
        return "sample"

    def _rank(self, n_splits: int) -> int:
        if self._has_working_sets:
            return math.isqrt(n_splits * self._curvature_bytes(n_splits) // FLOAT_BYTES)
        return sample_size(self._n_blocks * self._block_size) if self._form == "sample" else 0

    def _curvature_bytes(self, n_splits: int) -> int:
        """Return the memory for one split's curvatures, if there are so many splits."""
        n_matrices = self._n_blocks * len(self.options.l1_ratios)
        if self._form == "rows":
            return n_matrices * self.size.row_bytes
        block_bytes = n_matrices * FLOAT_BYTES * self._block_size**2
        hessian_bytes = self._n_blocks * block_bytes if self._is_softmax else block_bytes
        if self._form == "full":
            return hessian_bytes
        if self._form == "sample":  # The splits share the sampled rows, but each has its blocks.
            n_rows = self._rank(n_splits)
            n_rows = min(n_rows, self.size.n_rows or n_rows)
            row_bytes = np.dtype(np.float32).itemsize * self._block_size
            return max(n_rows // n_splits * row_bytes, block_bytes)
        if self._has_working_sets:
            return max(block_bytes, min(hessian_bytes, _WORKING_SET_BYTES // n_splits))
        return block_bytes


class DistributedAPG(_IterativeSolver):
    """Guo's APG, with a low-rank sketch of the Hessian as its preconditioner.

    It holds no square matrix, so its memory grows only in proportion to the width of H. The
    iteration itself (the paper's equations 7 and 8) is `daskelm._math.optimise.apg_lbfgs.apg`.
    """

    name = "apg"
    passes_for_one_penalty = 40
    passes_for_path = 180
    memory_advice = "Use fewer neurons or threads."
    _form = "sketch"

    def _rank(self, n_splits: int) -> int:
        affordable = _MAX_CURVATURE_BYTES // (_CURVATURE_COPIES * n_splits * self._bytes_per_rank)
        return min(max(affordable, _MIN_SKETCH_RANK), _MAX_SKETCH_RANK, self._block_size)

    def _curvature_bytes(self, n_splits: int) -> int:
        return self._rank(n_splits) * self._bytes_per_rank

    @property
    def _bytes_per_rank(self) -> int:
        return FLOAT_BYTES * self._block_size * self._n_blocks * len(self.options.l1_ratios)


def _alpha_max(null_model: Point) -> float:
    """Return the largest gradient in any weight, at the models that have only intercepts."""
    return float(np.abs(null_model.gradient[..., :-1]).max())


def _penalty(point: Point, alpha: float, l1_ratios: Floats) -> Penalty:
    """Return the penalty for the point's models, which have one l1_ratio each."""
    strength = np.full(point.coef.shape, alpha)
    strength[..., -1] = 0  # Intercepts are not penalised.
    l1_shares = l1_ratios[:, None, None]
    return Penalty(l1=strength * l1_shares, l2=strength * (1 - l1_shares))
