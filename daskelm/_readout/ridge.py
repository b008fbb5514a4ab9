"""Ridge read-outs: one decomposition, and one more pass to choose by leave-one-out error."""

from dataclasses import replace

import numpy as np

from daskelm._arrays import Floats
from daskelm._errors import TooLargeError, UserError
from daskelm._layer.layer import Layer
from daskelm._readout.options import ReadoutOptions
from daskelm._readout.plan import LARGEST_SVD, Plan, Size
from daskelm._readout.press import Candidates, alpha_grid, press
from daskelm._readout.readout import Choice, Readout
from daskelm._readout.spectrum import RowSpectrum, Spectrum, decompose, leading_columns, solve_once
from daskelm._readout.summaries import RowSummary, Summary
from daskelm._readout.summarise import summarise
from daskelm._rows.rows import Rows


def fit_ridge(rows: Rows, layer: Layer, options: ReadoutOptions, plan: Plan, size: Size) -> Readout:
    summary = summarise(rows, layer, plan.form)
    if options.validation is None and (solved := solve_once(summary, options.alpha, layer.dtype)):
        choice = Choice.given(options.alpha, options.l1_ratio)
        return Readout(*solved, choice, plan.solver, layer.width, summary=summary)
    spectrum = decompose(summary)
    if options.neuron_step is not None:
        return _choose_size(rows, layer, summary, spectrum, options, plan.solver)
    if options.validation == "loo":
        alphas = candidates(spectrum, options)
        losses = _leave_one_out(rows, layer, summary, spectrum, alphas)
        choice = Choice.best(alphas, options.ratios, losses, "loo")
    else:
        choice = choose_without_rows(spectrum, options)
    if options.solver == "auto" and plan.form != "qr" and _needs_qr(spectrum, choice, layer):
        options = replace(options, solver="qr")
        exact = Plan.of(options, size)
        if _affordable(exact, size):
            return fit_ridge(rows, layer, options, exact, size)
    coef, intercept = spectrum.readout(choice.alpha)
    return Readout(coef, intercept, choice, plan.solver, layer.width, summary=summary)


def candidates(spectrum: Spectrum, options: ReadoutOptions) -> Floats:
    alphas = options.alphas
    return alpha_grid(spectrum) if alphas is None else alphas


def choose_without_rows(spectrum: Spectrum, options: ReadoutOptions) -> Choice:
    if options.validation is None:
        return Choice.given(options.alpha, options.l1_ratio)
    alphas = candidates(spectrum, options)
    return Choice.best(alphas, options.ratios, spectrum.gcv(alphas), "gcv")


def _leave_one_out(
    rows: Rows, layer: Layer, summary: Summary, spectrum: Spectrum, alphas: Floats
) -> Floats:
    if spectrum.n_rows < 2:
        raise UserError("Leaving a row out needs two rows, and there is 1 sample. Fix alpha.")
    if isinstance(summary, RowSummary) and isinstance(spectrum, RowSpectrum):
        weights = summary.validation_weights
        sums = weights @ np.mean(spectrum.errors(alphas) ** 2, axis=2)
        return _mean(np.append(sums, weights.sum()))
    return _mean(rows.reduce("press", press, layer, Candidates.of_alphas(spectrum, alphas)))


def _mean(sums: Floats) -> Floats:
    if not sums[-1]:
        raise UserError(
            "No row is left to validate on. Fix alpha, or use a layer that is not adaptive."
        )
    return sums[:-1] / sums[-1]


def _choose_size(
    rows: Rows,
    layer: Layer,
    summary: Summary,
    spectrum: Spectrum,
    options: ReadoutOptions,
    solver: str,
) -> Readout:
    """Keep the number of neurons, in steps, that has the least leave-one-out error."""
    step = options.neuron_step
    widths = np.r_[layer.n_linear + step : layer.width : step, layer.width]  # type: ignore[operator]
    prefixes = Candidates.of_prefixes(spectrum, options.alpha, widths)
    losses = _mean(rows.reduce("press", press, layer, prefixes))
    width = int(widths[losses.argmin()])
    choice = replace(Choice.given(options.alpha, 0), losses=losses[None], criterion="loo")
    coef, intercept = leading_columns(summary, width).readout(options.alpha)
    return Readout(coef, intercept, choice, solver, width, summary=summary)


def _needs_qr(spectrum: Spectrum, choice: Choice, layer: Layer) -> bool:
    """Whether the penalty is so small that squaring the condition number has done harm."""
    if layer.dtype == "float32" or not len(spectrum.values):
        return False
    if choice.alpha + spectrum.values.min() > 1e4 * spectrum.noise:
        return False
    if choice.criterion is None:
        return True
    # With many rows the curve is flat down there, and the choice makes no difference.
    safe = choice.losses[0, choice.alphas > 1e4 * spectrum.noise]
    variance = spectrum.unexplained + np.mean(np.sum(spectrum.targets**2, axis=0))
    return not len(safe) or safe.min() > 1.01 * choice.losses.min() + 1e-14 * variance


def _affordable(plan: Plan, size: Size) -> bool:
    try:
        plan.require_memory(size)
    except TooLargeError:
        return False
    return not size.few_rows or size.width < LARGEST_SVD
