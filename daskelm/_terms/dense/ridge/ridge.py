"""Ridge read-outs: one decomposition, and one more pass to choose by leave-one-out error."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskelm._data.rows.rows import Rows
from daskelm._data.split.splitters import KFold, Splitter
from daskelm._errors import TooLargeError, UserError
from daskelm._math.arrays import Floats
from daskelm._terms.cost import Cost
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import Choice, Folds, Readout
from daskelm._terms.dense.ridge.press import Candidates, alpha_grid, press
from daskelm._terms.dense.ridge.spectrum import (
    RowSpectrum,
    Spectrum,
    by_factor,
    decompose,
    factor_once,
    leading_columns,
)
from daskelm._terms.dense.ridge.summaries import Gram, RowSummary, Summary
from daskelm._terms.dense.ridge.summarise import LARGEST_SVD, SummarySolver, form_of, summarise

_PRESS_WORK = 1.2  # in units of H.T @ H: twice its operations, in float32, and the residuals
_USUAL_ALPHAS = 60  # in the automatic grid
_SAFE_ALPHA = 1e4  # times a Gram matrix's rounding; from here up, it has four good digits
_WORTH_QR = 1.01  # the ratio of held-out losses for which two more passes are a fair price


class Ridge(SummarySolver):
    @staticmethod
    def supports(options: ReadoutOptions, splitter: Splitter | None) -> bool:
        return not (options.iterative or options.ratios.any() or type(splitter) is KFold)

    @property
    def cost(self) -> Cost:
        cost, width = super().cost, self.size.dense_width
        if self.options.validation != "loo" or self.name == "rows":
            return cost
        press = width * (_PRESS_WORK * width + 2 * _USUAL_ALPHAS * min(self.size.n_outputs, width))
        return replace(cost, passes=2, products=cost.products + press)

    def fit(self, rows: Rows, layer: Layer) -> Readout:
        if self.splitter:
            return self._cross_validate(rows, layer, self.splitter)
        options, summary = self.options, summarise(rows, layer, self.name)
        if options.validation is None and isinstance(summary, Gram):
            lower = factor_once(summary, options.alpha, layer.dtype)
            if lower is not None:
                solved = *by_factor(summary, lower), Choice.given(options.alpha, options.l1_ratio)
                return Readout(*solved, self.name, layer.width, summary=summary, factor=lower)
        spectrum = decompose(summary)
        if options.neuron_step is not None:
            return self._choose_size(rows, layer, summary, spectrum, options.neuron_step)
        if options.validation == "loo":
            alphas = self._candidates(spectrum)
            losses = _leave_one_out(rows, layer, summary, spectrum, alphas)
            choice = Choice.best(alphas, options.ratios, losses, "loo")
        else:
            choice = self._choose_by_gcv(spectrum)
        if _needs_qr(spectrum, choice, layer) and (exact := self._with_qr()):
            return exact.fit(rows, layer)
        return _readout(summary, spectrum, choice)

    def solve(self, summary: Summary) -> Readout:
        spectrum = decompose(summary)
        return _readout(summary, spectrum, self._choose_by_gcv(spectrum))

    def _cross_validate(self, rows: Rows, layer: Layer, splitter: Splitter) -> Readout:
        """One decomposition per split serves all alphas."""
        summary, folds = self.summarise_splits(rows, layer, splitter)
        splits, trains, tests = zip(*folds, strict=True)
        spectrum = decompose(summary)
        alphas, fits = self._candidates(spectrum), list(map(decompose, trains))
        choice = choose_by_splits(fits, tests, alphas, splitter.criterion, self.options.ratios)
        coef, intercept = map(
            np.array, zip(*(fit.readout(choice.alpha) for fit in fits), strict=True)
        )
        return replace(
            _readout(summary, spectrum, choice), folds=Folds(splitter, splits, coef, intercept)
        )

    def _candidates(self, spectrum: Spectrum) -> Floats:
        alphas = self.options.alphas
        return alpha_grid(spectrum) if alphas is None else alphas

    def _choose_by_gcv(self, spectrum: Spectrum) -> Choice:
        if self.options.validation is None:
            return Choice.given(self.options.alpha, self.options.l1_ratio)
        alphas = self._candidates(spectrum)
        return Choice.best(alphas, self.options.ratios, spectrum.gcv(alphas), "gcv")

    def _choose_size(
        self, rows: Rows, layer: Layer, summary: Summary, spectrum: Spectrum, step: int
    ) -> Readout:
        """Keep the number of neurons, in steps, that has the least leave-one-out error."""
        alpha = self.options.alpha
        widths = np.r_[layer.n_linear + step : layer.width : step, layer.width]
        prefixes = Candidates.of_prefixes(spectrum, alpha, widths)
        losses = _mean(rows.reduce("press", press, layer, prefixes))
        width = int(widths[losses.argmin()])
        choice = replace(Choice.given(alpha, 0), losses=losses[None], criterion="loo")
        return replace(_readout(summary, leading_columns(summary, width), choice), width=width)

    def _with_qr(self) -> "Ridge | None":
        """The same on a QR factor, if the solver is free to change and can afford to."""
        too_wide = self.size.few_rows and self.size.width >= LARGEST_SVD
        if self.options.solver != "auto" or self.name == "qr" or too_wide:
            return None
        exact = replace(self, options=replace(self.options, solver="qr"))
        try:
            exact.require_memory()
        except TooLargeError:
            return None
        return exact


def choose_by_splits(
    fits: Sequence[Spectrum],
    tests: Sequence[Summary],
    alphas: Floats,
    criterion: str,
    ratios: Floats,
) -> Choice:
    """The penalty with the least squared error over all the splits' held-out rows."""
    errors = [fit.squared_errors(test, alphas) for fit, test in zip(fits, tests, strict=True)]
    losses = np.sum(errors, axis=0) / sum(test.total_weight for test in tests)
    return Choice.best(alphas, ratios, losses, criterion)


def _readout(summary: Summary, spectrum: Spectrum, choice: Choice) -> Readout:
    coef, intercept = spectrum.readout(choice.alpha)
    return Readout(coef, intercept, choice, form_of(summary), summary.width, summary=summary)


def _leave_one_out(
    rows: Rows, layer: Layer, summary: Summary, spectrum: Spectrum, alphas: Floats
) -> Floats:
    if spectrum.n_rows < 2:
        raise UserError("Leaving a row out needs two rows, and there is 1 sample. Fix alpha.")
    if isinstance(summary, RowSummary) and isinstance(spectrum, RowSpectrum):
        weights = summary.validation_weights
        errors = (spectrum.errors(run) for run in spectrum.in_groups(alphas))
        return _mean(np.hstack([*(weights @ np.mean(e**2, axis=2) for e in errors), weights.sum()]))
    return _mean(rows.reduce("press", press, layer, Candidates.of_alphas(spectrum, alphas)))


def _mean(sums: Floats) -> Floats:
    if not sums[-1]:
        raise UserError(
            "No row is left to validate on. Fix alpha, or use a layer that is not adaptive."
        )
    return sums[:-1] / sums[-1]


def _needs_qr(spectrum: Spectrum, choice: Choice, layer: Layer) -> bool:
    """Whether the penalty is so small that squaring the condition number has done harm."""
    if layer.dtype == "float32" or not len(spectrum.values):
        return False
    if choice.alpha + spectrum.values.min() > _SAFE_ALPHA * spectrum.noise:
        return False
    if choice.criterion is None:
        return True
    # With many rows the curve is flat down there, and the choice makes no difference.
    safe = choice.losses[0, choice.alphas > _SAFE_ALPHA * spectrum.noise]
    variance = spectrum.unexplained + np.mean(np.sum(spectrum.targets**2, axis=0))
    return not len(safe) or safe.min() > _WORTH_QR * choice.losses.min() + 1e-14 * variance
