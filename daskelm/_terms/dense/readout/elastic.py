"""Squared-loss elastic nets: one pass makes the summaries, and the whole path is solved on them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from operator import methodcaller

import numpy as np

from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import local_threads, one_core
from daskelm._data.split.splitters import Splitter
from daskelm._math.arrays import Floats
from daskelm._math.optimise.apg_lbfgs import Penalty
from daskelm._math.optimise.quadratic import (
    Curvature,
    DenseCurvature,
    FactoredCurvature,
    QuadraticSolver,
)
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.readout.path import check_convergence, descending_alphas, tolerance, walk
from daskelm._terms.dense.readout.solver import Choice, Folds, Readout
from daskelm._terms.dense.ridge.hth_tsqr import Gram, RowSummary, Summary, TSQRFactor
from daskelm._terms.dense.ridge.ridge import SummarySolver, form_of, summarise
from daskelm._terms.dense.ridge.spectrum import decompose, gcv_error

_PER_DECADE = 5  # candidates cost no pass, so the path can be fine
_WORTH_A_SQUARE = 1500  # columns; even for few rows, its quicker solver then pays for its memory


class _Problem:
    """The elastic net on one summary, solved from the last solution for the same ratio."""

    def __init__(self, summary: Summary, options: ReadoutOptions) -> None:
        self.summary, self._options = _products(summary), options
        curvature: Curvature
        if isinstance(self.summary, RowSummary):
            H, Y = self.summary.centred()
            curvature, self._linear = FactoredCurvature(H), H.transposed_dot(Y).T
            if summary.width <= _WORTH_A_SQUARE and options.ratios.any():
                curvature = DenseCurvature((columns := H.toarray()).T @ columns)
        else:
            products, width = self.summary.products / summary.total_weight, summary.width
            curvature, self._linear = (
                DenseCurvature(products[:width, :width].copy()),
                products[width:, :width].copy(),
            )
        self.solver = QuadraticSolver(curvature)
        self.alpha_max = float(np.abs(self._linear).max())
        self.last: dict[float, Floats] = {}
        self.violation = 0.0

    def solve(self, alpha: float, ratio: float) -> tuple[Floats, Floats]:
        width = self.summary.width
        penalty = Penalty(np.full(width, alpha * ratio), np.full(width, alpha * (1 - ratio)))
        starts = self.last.get(ratio, np.zeros_like(self._linear))
        limits = tolerance(self.alpha_max, self._options, alpha * ratio), self._options.max_iter
        solved = [
            self.solver.solve(linear, penalty, start, *limits)
            for linear, start in zip(self._linear, starts, strict=True)
        ]
        coef = self.last[ratio] = np.array([coef for coef, _ in solved])
        self.violation = max(violation for _, violation in solved)
        return coef, self.summary.mean[width:] - coef @ self.summary.mean[:width]


class ElasticNet(SummarySolver):
    @staticmethod
    def supports(options: ReadoutOptions, splitter: Splitter | None) -> bool:
        return not options.iterative

    def fit(self, rows: Rows, layer: Layer) -> Readout:
        options, splitter = self.options, self.splitter
        if splitter is None:
            return self.solve(summarise(rows, layer, self.name))
        summary, folds = self.summarise_splits(rows, layer, splitter)
        splits, trains, tests = zip(*folds, strict=True)
        whole, problems = _Problem(summary, options), [_Problem(train, options) for train in trains]
        tests = tuple(map(_products, tests))
        del folds, trains

        def validate(alpha: float) -> tuple[Floats, list[list[tuple[Floats, Floats]]]]:
            fits = [
                list(pool.map(methodcaller("solve", alpha, r), problems)) for r in options.ratios
            ]
            errors = [
                sum(t.squared_error(*fit) for t, fit in zip(tests, own, strict=True))
                for own in fits
            ]
            return np.array(errors) / sum(test.total_weight for test in tests), fits

        with one_core(), ThreadPoolExecutor(local_threads()) as pool:
            choice, fits = walk(validate, options, whole.alpha_max, _PER_DECADE, splitter.criterion)
        chosen = fits[options.ratios.tolist().index(choice.l1_ratio)]
        coef, intercept = map(np.array, zip(*chosen, strict=True))
        whole.last[choice.l1_ratio] = coef[0]
        readout = self._finish(whole, summary, choice)
        return replace(readout, folds=Folds(splitter, splits, coef, intercept))

    def solve(self, summary: Summary) -> Readout:
        options, problem = self.options, _Problem(summary, self.options)
        if options.fixed:
            choice = Choice.given(options.alpha, options.l1_ratio)
            alphas = descending_alphas(problem.alpha_max, options.ratios, per_decade=2)
            for alpha in alphas[alphas > choice.alpha]:
                problem.solve(alpha, choice.l1_ratio)
            return self._finish(problem, summary, choice)

        def estimate(alpha: float) -> tuple[Floats, dict[float, Floats]]:
            return np.array([_gcv(problem, alpha, r) for r in options.ratios]), dict(problem.last)

        choice, problem.last = walk(estimate, options, problem.alpha_max, _PER_DECADE, "gcv")
        return self._finish(problem, summary, choice)

    def _finish(self, problem: _Problem, summary: Summary, choice: Choice) -> Readout:
        problem.solver.n_iter = 0
        coef, intercept = problem.solve(choice.alpha, choice.l1_ratio)
        limit = tolerance(problem.alpha_max, self.options, choice.alpha * choice.l1_ratio)
        check_convergence(problem.violation, limit, problem.alpha_max, self.options)
        n_iter = max(problem.solver.n_iter, 1)
        return Readout(
            coef, intercept, choice, form_of(summary), summary.width, n_iter, summary=summary
        )


def _gcv(problem: _Problem, alpha: float, ratio: float) -> float:
    """GCV with the degrees of freedom of ridge regression on each output's non-zero weights."""
    coef, intercept = problem.solve(alpha, ratio)
    summary, freedom = problem.summary, np.ones(len(coef))
    for output, weights in enumerate(coef):
        if weights.any():
            spectrum = decompose(summary.columns(np.flatnonzero(weights)))
            freedom[output] += (
                spectrum.values @ spectrum.filters(np.array([alpha * (1 - ratio)]))[:, 0]
            )
    error = summary.squared_error(coef, intercept) / summary.total_weight
    return float(gcv_error(np.array(error), freedom.mean(), summary.n_rows))


def _products(summary: Summary) -> Gram | RowSummary:
    return summary.gram() if isinstance(summary, TSQRFactor) else summary
