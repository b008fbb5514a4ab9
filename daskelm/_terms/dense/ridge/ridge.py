"""The ridge solver, and the pass over the rows that it starts with.

This is the Tikhonov-regularised Extreme Learning Machine (TR-ELM) of paper 1, van Heeswijk and
Miche (2015). The read-out is the linear map from H, the hidden layer's output, to the targets. With
squared loss it can be solved from a summary of the rows, which one pass makes. A summary has one of
three forms: "gram" (HᵀH), "qr" (the factor of a tall-skinny QR, TSQR) or "rows" (H itself, for few
rows). `SummarySolver` chooses the form and runs that pass, for the elastic net as well as for
`Ridge`.

`Ridge` then finds the eigendecomposition of H's covariance, its *spectrum*, and chooses the penalty
alpha by leave-one-out error (PRESS), which takes one more pass, by generalised cross-validation
(GCV), or on validation rows. For the last, a splitter divides the rows into segments, such as
folds. Each of its splits trains on some segments and validates on others.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import setting
from daskelm._data.scan.scan import require_rows
from daskelm._data.split.splitters import Split, Splitter, segments
from daskelm._errors import TooLargeError, UserError
from daskelm._math.arrays import FLOAT64_NOISE, FLOAT_BYTES, Floats, arrays_in
from daskelm._terms.cost import Cost, streaming_bytes
from daskelm._terms.dense.hidden_layer import Layer
from daskelm._terms.dense.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import (
    FoldReadouts,
    PenaltyChoice,
    Readout,
    Solver,
    overflow_error,
)
from daskelm._terms.dense.ridge.hth_tsqr import (
    MAX_SQUARE_WIDTH,
    Gram,
    RowSummary,
    Summary,
    TSQRFactor,
)
from daskelm._terms.dense.ridge.press import RidgeCandidates, alpha_grid, press
from daskelm._terms.dense.ridge.spectrum import (
    RowSpectrum,
    Spectrum,
    decompose,
    leading_columns,
    solve_by_cholesky,
    suits_cholesky,
)

_FORMS: dict[str, type[Summary]] = {"gram": Gram, "qr": TSQRFactor, "rows": RowSummary}

# Memory is estimated in multiples of a summary's size. A task needs this many for a summary in the
# making and its batch of rows.
_TASK_COPIES = {"gram": 5, "qr": 19}
# The client needs `_SOLVE_COPIES` to scale and decompose a summary, with LAPACK's workspace and the
# candidates, and a few more for each further segment.
_SOLVE_COPIES = 7
_COPIES_PER_SEGMENT = 3
# Work is estimated in multiples of the work of forming HᵀH. The leverages of PRESS take twice the
# operations, but in float32, and its residuals are counted apart.
_SUMMARY_WORK = {"gram": 1, "qr": 4, "rows": 0}
_PRESS_WORK = 1.2
_USUAL_N_ALPHAS = 60  # in the automatic grid

# A solution from HᵀH has four good digits if alpha is this many times the rounding error of the
# eigenvalues (`Spectrum.noise`). Such an alpha is *safe*.
_MIN_SAFE_ALPHA_OVER_NOISE = 1e4
# Starting again with TSQR takes two more passes. They are worthwhile if the best safe alpha's
# validation error is this many times that of the best of all.
_MIN_LOSS_RATIO_FOR_QR = 1.01
# Where weak penalties are avoided, alpha is at least this times the share of the targets' variance
# that is noise. Forecasts are about 1% worse with a tenth of this factor.
_MIN_ALPHA_PER_NOISE_SHARE = 0.03


def form_of(summary: Summary) -> str:
    """Return the name of the summary's form."""
    return next(name for name, form in _FORMS.items() if isinstance(summary, form))


def summarise(rows: Rows, layer: Layer, form: str) -> Summary:
    """Return the summary of all rows, from one pass. Raise unless some row has weight."""
    summary = rows.reduce("summarise", summarise_block, layer, form)
    require_rows(summary is not None or bool(rows.n_rows), summary is not None)
    return summary


def summarise_block(block: Block, layer: Layer, form: str) -> Summary | None:
    """Return the summary of one block of rows, or ``None`` if none of them has any weight."""
    block = block.weighted()
    if not len(block):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        summary = _FORMS[form].of(block, layer)
    if not all(np.isfinite(array.sum()) for array in arrays_in(summary)):
        raise overflow_error()
    return summary


def summarise_by_segment(block: Block, layer: Layer, form: str, n_segments: int) -> Parts:
    """Return `summarise_block` of each segment's rows in the block."""
    parts = (block[segments(block) == segment] for segment in range(n_segments))
    return Parts(tuple(summarise_block(part, layer, form) for part in parts))


class SummarySolver(Solver):
    """The base of the solvers for squared loss, which work on a summary of the rows."""

    @property
    def name(self) -> str:
        """The form of summary that this solver uses."""
        options, size = self.options, self.size
        if options.solver != "auto":
            return options.solver
        is_unpenalised = options.has_fixed_penalty and options.alpha == 0 and not options.l1_ratio
        if is_unpenalised and size.width < MAX_SQUARE_WIDTH:
            return "qr"
        return "rows" if size.few_rows and not options.neuron_step else "gram"

    @property
    def cost(self) -> Cost:
        """The estimated memory and work of summarising the rows and solving."""
        size, form = self.size, self.name
        n_segments = self.splitter.n_segments if self.splitter else 1
        if form == "rows":
            summary_bytes = task_bytes = size.row_bytes
        else:
            summary_bytes = FLOAT_BYTES * (size.width + 1 + size.n_outputs) ** 2
            # A task that adds summaries holds the results of "fan-in" tasks, and their sum.
            n_held = (setting("fan-in") + 1) * n_segments
            task_bytes = summary_bytes * (_TASK_COPIES[form] + n_held - 1)
        client_copies = _SOLVE_COPIES + _COPIES_PER_SEGMENT * (n_segments - 1)
        return Cost(
            passes=1,
            products=_SUMMARY_WORK[form] * (size.dense_width + size.n_outputs) ** 2,
            task_bytes=streaming_bytes() + task_bytes,
            client_bytes=size.weight_bytes + client_copies * summary_bytes,
        )

    def summarise_splits(
        self, rows: Rows, layer: Layer, splitter: Splitter
    ) -> tuple[Summary, list[tuple[Split, Summary, Summary]]]:
        """Return, from one pass, the summary for the final model and a list of folds.

        A fold is a split with the summaries of its training rows and of its validation rows.
        Splits that lack either are left out.
        """
        by_segment = rows.apply(splitter.assign).reduce(
            "summarise", summarise_by_segment, layer, self.name, splitter.n_segments
        )
        parts = by_segment.items if by_segment else ()
        require_rows(any_rows=bool(parts), any_weight=any(parts))
        whole = total(*compress(parts, splitter.final_split.train))
        folds = []
        for split in splitter.splits:
            training = total(*compress(parts, split.train))
            validation = total(*compress(parts, split.test))
            if training and validation:
                folds.append((split, training, validation))
        if not folds:
            n_rows = whole.n_rows if whole else 0
            raise UserError(f"Cross-validation needs more than {n_rows} sample(s).", "Fix `alpha`.")
        return whole, folds

    @abstractmethod
    def solve(self, summary: Summary) -> Readout:
        """Return the read-out from a summary alone, with a penalty chosen by GCV or by PRESS."""


class Ridge(SummarySolver):
    """The solver for squared loss with an L2 penalty. One decomposition serves every alpha."""

    @property
    def cost(self) -> Cost:
        """The estimated cost, with that of the PRESS pass if there is one."""
        cost = super().cost
        if self.options.validation != "loo" or self.name == "rows":
            return cost
        width = self.size.dense_width
        n_residuals = _USUAL_N_ALPHAS * min(self.size.n_outputs, width)
        press_products = width * (_PRESS_WORK * width + 2 * n_residuals)
        return replace(cost, passes=2, products=cost.products + press_products)

    def fit(self, rows: Rows, layer: Layer) -> Readout:
        """Return the read-out, with its penalty or its number of neurons chosen as was asked."""
        if self.splitter:
            return self._cross_validate(rows, layer, self.splitter)
        options = self.options
        summary = summarise(rows, layer, self.name)
        if (
            options.validation is None
            and suits_cholesky(summary, options.alpha, layer.dtype)
            and (solution := solve_by_cholesky(summary, options.alpha))
        ):
            choice = PenaltyChoice.given(options)
            return Readout(*solution, choice, self.name, layer.width, summary=summary)

        spectrum = decompose(summary)
        if options.neuron_step is not None:
            return self._choose_width(rows, layer, summary, spectrum, options.neuron_step)
        if options.validation == "loo":
            choice = self._choose_by_press(summary, spectrum, rows, layer)
        else:
            choice = self._choose_by_gcv(spectrum)
        if _needs_qr(spectrum, choice, layer) and (qr_solver := self._with_qr()):
            return qr_solver.fit(rows, layer)
        return _readout(summary, spectrum, choice)

    def solve(self, summary: Summary) -> Readout:
        spectrum = decompose(summary)
        if self.options.validation == "loo" and isinstance(summary, RowSummary):
            return _readout(summary, spectrum, self._choose_by_press(summary, spectrum))
        return _readout(summary, spectrum, self._choose_by_gcv(spectrum))

    def _cross_validate(self, rows: Rows, layer: Layer, splitter: Splitter) -> Readout:
        """Return the read-out whose alpha does best on the splits, with each split's read-out."""
        summary, folds = self.summarise_splits(rows, layer, splitter)
        splits, trainings, validations = zip(*folds, strict=True)
        spectrum = decompose(summary)
        spectra = list(map(decompose, trainings))
        alphas = candidate_alphas(spectrum, self.options)
        choice = choose_by_splits(
            spectra, validations, alphas, splitter.criterion, self.options.l1_ratios
        )
        coefs, intercepts = zip(*(fold.readout(choice.alpha) for fold in spectra), strict=True)
        return replace(
            _readout(summary, spectrum, choice),
            folds=FoldReadouts(splitter, splits, np.array(coefs), np.array(intercepts)),
        )

    def _choose_by_press(
        self,
        summary: Summary,
        spectrum: Spectrum,
        rows: Rows | None = None,
        layer: Layer | None = None,
    ) -> PenaltyChoice:
        """Return the alpha of least PRESS. This reads the rows, unless the summary holds them."""
        alphas = candidate_alphas(spectrum, self.options)
        losses = _leave_one_out_losses(rows, layer, summary, spectrum, alphas)
        return PenaltyChoice.best(alphas, self.options.l1_ratios, losses, "loo")

    def _choose_by_gcv(self, spectrum: Spectrum) -> PenaltyChoice:
        """Return the alpha with the least error by GCV, unless the user has fixed it."""
        if self.options.validation is None:
            return PenaltyChoice.given(self.options)
        alphas = candidate_alphas(spectrum, self.options)
        return PenaltyChoice.best(alphas, self.options.l1_ratios, spectrum.gcv(alphas), "gcv")

    def _choose_width(
        self, rows: Rows, layer: Layer, summary: Summary, spectrum: Spectrum, step: int
    ) -> Readout:
        """Return the read-out of the first neurons, in the multiple of ``step`` with least PRESS.

        This is algorithm 2 of paper 1. The columns of H that are the inputs themselves always stay.
        """
        widths = np.r_[layer.n_linear + step : layer.width : step, layer.width]
        candidates = RidgeCandidates.of_prefixes(spectrum, self.options.alpha, widths)
        losses = _mean_losses(rows.reduce("press", press, layer, candidates))
        width = int(widths[losses.argmin()])
        choice = replace(PenaltyChoice.given(self.options), losses=losses[None], criterion="loo")
        return replace(_readout(summary, leading_columns(summary, width), choice), width=width)

    def _with_qr(self) -> "Ridge | None":
        """Return this solver with TSQR, or ``None`` if it may not change or cannot afford to."""
        is_too_wide = self.size.few_rows and self.size.width >= MAX_SQUARE_WIDTH
        if self.options.solver != "auto" or self.name == "qr" or is_too_wide:
            return None
        qr_solver = replace(self, options=replace(self.options, solver="qr"))
        try:
            qr_solver.require_memory()
        except TooLargeError:
            return None
        return qr_solver


def candidate_alphas(spectrum: Spectrum, options: ReadoutOptions) -> Floats:
    """Return the alphas to choose among: the user's, or else a grid that suits the spectrum.

    If rows share their time or their group, a few dozen times or groups may decide many weights.
    Validation on a few more of them cannot rule out huge weights that cancel on all of these, and
    fail at the next time or group. So with ``avoids_weak_penalties`` the grid has a floor, which is
    lower for targets with less noise.
    """
    if options.alphas is not None:
        return options.alphas
    alphas = alpha_grid(spectrum)
    if not (options.avoids_weak_penalties and spectrum.target_variance):
        return alphas
    noise_share = min(spectrum.gcv(alphas).min() / spectrum.target_variance, 1)
    return np.unique(alphas.clip(_MIN_ALPHA_PER_NOISE_SHARE * noise_share))


def choose_by_splits(
    spectra: Sequence[Spectrum],
    validations: Sequence[Summary],
    alphas: Floats,
    criterion: str,
    ratios: Floats,
) -> PenaltyChoice:
    """Return the alpha with the least squared error on the validation rows of all splits.

    Each split gives the spectrum of its training rows and the summary of its validation rows.
    ``criterion`` and the L1 ``ratios`` are only recorded in the result.
    """
    errors = np.zeros(len(alphas))
    for spectrum, validation in zip(spectra, validations, strict=True):
        errors += [validation.squared_error(*spectrum.readout(alpha)) for alpha in alphas]
    total_weight = sum(validation.total_weight for validation in validations)
    return PenaltyChoice.best(alphas, ratios, errors / total_weight, criterion)


def _readout(summary: Summary, spectrum: Spectrum, choice: PenaltyChoice) -> Readout:
    """Return the read-out for the chosen alpha, which keeps the summary for later updates."""
    coef, intercept = spectrum.readout(choice.alpha)
    return Readout(coef, intercept, choice, form_of(summary), summary.width, summary=summary)


def _leave_one_out_losses(
    rows: Rows | None, layer: Layer | None, summary: Summary, spectrum: Spectrum, alphas: Floats
) -> Floats:
    """Return each alpha's mean PRESS. This takes a pass, unless the summary holds the rows."""
    if spectrum.n_rows < 2:
        raise UserError("Leaving a row out needs two rows, and there is 1 sample. Fix alpha.")
    if isinstance(summary, RowSummary) and isinstance(spectrum, RowSpectrum):
        weights = summary.validation_weights
        return _mean_losses(np.r_[spectrum.leave_one_out_errors(alphas) @ weights, weights.sum()])
    assert rows is not None and layer
    candidates = RidgeCandidates.of_alphas(spectrum, alphas)
    return _mean_losses(rows.reduce("press", press, layer, candidates))


def _mean_losses(sums: Floats) -> Floats:
    """Return the weighted sums of errors divided by the last entry, which is the total weight."""
    if not sums[-1]:
        raise UserError(
            "No row is left to validate on. Fix alpha, or use a layer that is not adaptive."
        )
    return sums[:-1] / sums[-1]


def _needs_qr(spectrum: Spectrum, choice: PenaltyChoice, layer: Layer) -> bool:
    """Return whether alpha is so small that HᵀH, by squaring the condition number, has done harm.

    A layer in float32 has too few digits for TSQR to help.
    """
    if layer.dtype == "float32" or not len(spectrum.values):
        return False
    min_safe_alpha = _MIN_SAFE_ALPHA_OVER_NOISE * spectrum.noise
    if choice.alpha + spectrum.values.min() > min_safe_alpha:
        return False
    # With many rows the losses are flat at such small alphas, and the choice makes no difference.
    safe_losses = choice.losses[0, choice.alphas > min_safe_alpha]
    if not len(safe_losses):  # That is always so if the user fixed this alpha.
        return True
    rounding = FLOAT64_NOISE * spectrum.target_variance
    return safe_losses.min() > _MIN_LOSS_RATIO_FOR_QR * choice.losses.min() + rounding
