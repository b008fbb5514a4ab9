"""The Extreme Learning Machine with an elastic-net penalty and squared loss.

This is ELM-EN of Guo, "Extreme Learning Machine with Elastic Net Regularization" (section 3,
equation 6). Its *read-out* is a penalised linear regression of the targets Y on H, the hidden
layer's output. Squared loss depends on the rows only through HᵀH and HᵀY. So one pass makes a
*summary* that holds those products, or one for each fold, and all candidate penalties are then
solved in memory. With fewer rows than columns of H, the summary is the rows themselves.

The penalty has the strength alpha, of which the share l1_ratio is the L1 term. The paper's own
solver, the accelerated proximal gradient method, is used for the other losses and on request; see
`newton_apg`.
"""

from dataclasses import replace
from operator import methodcaller

import numpy as np

from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import executor, local_threads, one_core
from daskelm._math.arrays import Floats
from daskelm._math.optimise.apg_lbfgs import Penalty
from daskelm._math.optimise.quadratic import Curvature, FactoredCurvature, QuadraticSolver
from daskelm._terms.dense.hidden_layer import Layer
from daskelm._terms.dense.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import (
    FoldReadouts,
    PenaltyChoice,
    Readout,
    choose_on_path,
    descending_alphas,
    stopping_tolerance,
    warn_unless_converged,
)
from daskelm._terms.dense.ridge.hth_tsqr import RowSummary, Summary
from daskelm._terms.dense.ridge.ridge import SummarySolver, form_of, summarise
from daskelm._terms.dense.ridge.spectrum import decompose, gcv_error

_ALPHAS_PER_DECADE = 5  # A candidate costs no pass, so there can be many.
# Up to this many columns, HᵀH is formed even from few rows, since an L1 term is solved much more
# quickly on it than on the rows.
_MAX_GRAM_WIDTH = 1500


class _SummaryProblem:
    """The elastic net on one summary, which is solved for one penalty after another.

    A summary's ``mean`` and its centred ``products`` are those of H's ``width`` columns followed by
    the targets.

    Attributes
    ----------
    alpha_max
        The largest entry of the loss's gradient at zero weights.
    warm_starts
        The latest coefficients for each l1_ratio, from which its next solution starts.
    """

    def __init__(self, summary: Summary, options: ReadoutOptions) -> None:
        """Set up each output's loss, ``coef @ curvature @ coef / 2 - covariances @ coef``."""
        self._summary = summary
        self._options = options
        width = summary.width
        curvature: Curvature
        if isinstance(summary, RowSummary):
            H, Y = summary.centred()
            self._covariances = H.transposed_dot(Y).T
            prefers_gram = width <= _MAX_GRAM_WIDTH and options.l1_ratios.any()
            curvature = H.gram() if prefers_gram else FactoredCurvature(H)
        else:
            covariance = summary.gram().products[:, :width] / summary.total_weight
            curvature, self._covariances = np.split(covariance, [width])
        self._solver = QuadraticSolver(curvature)
        self.alpha_max = float(np.abs(self._covariances).max())
        self.warm_starts: dict[float, Floats] = {}

    def solve(self, alpha: float, l1_ratio: float) -> tuple[Floats, Floats]:
        """Return the coefficients, of shape (n_outputs, width), and the intercepts."""
        width = self._summary.width
        penalty = Penalty(np.full(width, alpha * l1_ratio), np.full(width, alpha * (1 - l1_ratio)))
        starts = self.warm_starts.get(l1_ratio, np.zeros_like(self._covariances))
        self._tolerance = stopping_tolerance(self.alpha_max, self._options, l1=alpha * l1_ratio)
        by_output = [
            self._solver.solve(covariances, penalty, start, self._tolerance, self._options.max_iter)
            for covariances, start in zip(self._covariances, starts, strict=True)
        ]
        coef, violations = map(np.array, zip(*by_output, strict=True))
        self.warm_starts[l1_ratio] = coef
        self._violation = violations.max()
        return coef, self._summary.mean[width:] - coef @ self._summary.mean[:width]

    def gcv_error(self, alpha: float, l1_ratio: float) -> float:
        """Solve for this penalty, and return its error by generalised cross-validation (GCV).

        An output's degrees of freedom are those of a ridge regression on the columns that it uses.
        """
        coef, intercept = self.solve(alpha, l1_ratio)
        degrees_of_freedom = np.ones(len(coef))  # Each output has its intercept.
        for output, weights in enumerate(coef):
            if weights.any():
                # The spectrum's values are eigenvalues, and a filter is 1 / (value + L2 penalty).
                spectrum = decompose(self._summary.columns(np.flatnonzero(weights)))
                filters = spectrum.filters(alpha * (1 - l1_ratio))
                degrees_of_freedom[output] += spectrum.values @ filters[:, 0]
        error = self._summary.squared_error(coef, intercept) / self._summary.total_weight
        return float(gcv_error(np.array(error), degrees_of_freedom.mean(), self._summary.n_rows))

    def readout(self, choice: PenaltyChoice) -> Readout:
        """Solve for the chosen penalty, and return the read-out, which keeps the summary."""
        self._solver.n_iter = 0
        coef, intercept = self.solve(choice.alpha, choice.l1_ratio)
        warn_unless_converged(self._violation, self._tolerance, self.alpha_max, self._options)
        n_iter = max(self._solver.n_iter, 1)
        summary = self._summary
        return Readout(coef, intercept, choice, form_of(summary), summary.width, n_iter, summary)


class ElasticNet(SummarySolver):
    """The solver for squared loss with an L1 term, and for ridge that is validated on folds."""

    def fit(self, rows: Rows, layer: Layer) -> Readout:
        """Return the read-out from one pass. Its penalty is cross-validated, unless fixed."""
        splitter = self.splitter
        if splitter is None:
            return self.solve(summarise(rows, layer, self.name))
        l1_ratios = self.options.l1_ratios
        summary, folds = self.summarise_splits(rows, layer, splitter)
        splits, trainings, validations = zip(*folds, strict=True)
        final_problem = _SummaryProblem(summary, self.options)
        fold_problems = [_SummaryProblem(training, self.options) for training in trainings]
        validation_weight = sum(validation.total_weight for validation in validations)

        def validate(alpha: float) -> tuple[Floats, dict[float, list[tuple[Floats, Floats]]]]:
            """Return each l1_ratio's validation loss, and its coef and intercept in each fold."""
            errors = []
            fits = {}
            for l1_ratio in l1_ratios:
                solve = methodcaller("solve", alpha, l1_ratio)
                fits[l1_ratio] = list(threads.map(solve, fold_problems))
                pairs = zip(validations, fits[l1_ratio], strict=True)
                errors.append(sum(validation.squared_error(*fit) for validation, fit in pairs))
            return np.array(errors) / validation_weight, fits

        with one_core(), executor(local_threads()) as threads:
            choice, fits = choose_on_path(
                validate,
                self.options,
                final_problem.alpha_max,
                _ALPHAS_PER_DECADE,
                splitter.criterion,
            )
        coefs, intercepts = map(np.array, zip(*fits[choice.l1_ratio], strict=True))
        final_problem.warm_starts[choice.l1_ratio] = coefs[0]
        readout = final_problem.readout(choice)
        return replace(readout, folds=FoldReadouts(splitter, splits, coefs, intercepts))

    def solve(self, summary: Summary) -> Readout:
        """Return the read-out from a summary alone. Any choice among penalties is made by GCV."""
        options = self.options
        problem = _SummaryProblem(summary, options)

        def estimate(alpha: float) -> tuple[Floats, dict[float, Floats]]:
            errors = [problem.gcv_error(alpha, l1_ratio) for l1_ratio in options.l1_ratios]
            return np.array(errors), dict(problem.warm_starts)

        if options.has_fixed_penalty:
            choice = PenaltyChoice.given(options)
            # Stronger penalties lead up to it, since weights then enter a few at a time.
            alphas = descending_alphas(problem.alpha_max, options.l1_ratios, per_decade=2)
            for alpha in alphas[alphas > choice.alpha]:
                problem.solve(alpha, choice.l1_ratio)
        else:
            choice, problem.warm_starts = choose_on_path(
                estimate, options, problem.alpha_max, _ALPHAS_PER_DECADE, "gcv"
            )
        return problem.readout(choice)
