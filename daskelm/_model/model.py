"""A fitted model: its terms, its loss, and what it knows of its own rows and errors.

A model is a sum of *terms*. The first is the *dense* term, a hidden layer with its linear
*read-out*. A plain ELM has no other. The default, called the *best model*, may add sparse terms
such as grids of weights (*tilings*), and a term that follows each series of a forecast in time.

A row's *score* is the sum of the terms' scores, before any *offset* of the user's is added and
before the loss's inverse link makes a prediction of it. The model's *support* says where its
training rows lay. A row outside it gets the weighted mean score of some *substitutes*, which are
copies of the row that are moved inside. Scores are also clipped to stay near the training targets.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.drift import Drift, DriftCheck
from daskelm._data.columns.few_rows import FewRowsReader
from daskelm._data.columns.inputs import Inputs
from daskelm._data.columns.targets import Classes, matched_targets
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._errors import Remedy, UserError
from daskelm._math.arrays import FLOAT_BYTES, Floats, Matrix, dense, spans
from daskelm._math.losses.base import Loss
from daskelm._model.provenance import Provenance
from daskelm._model.results.calibration import Calibration
from daskelm._model.results.explanation import Explanation
from daskelm._model.results.intervals import Residuals
from daskelm._model.results.metric_sums import Metrics
from daskelm._model.support import Support
from daskelm._terms.base import Description, SolverReport, Term, total_scores
from daskelm._terms.dense.hidden_layer import BATCH_BYTES, Features
from daskelm._terms.dense.readout.solver import Readout
from daskelm._terms.dense.ridge.spectrum import Spectrum, leading_columns
from daskelm._terms.dense.term import Dense, dense_of
from daskelm._terms.series.outlook import Outlook
from daskelm._terms.series.term import SeriesTerm, series_term_of

NAME_A_LAYER = Remedy(
    "Name a layer, as in ELMRegressor(1000), and leave out tilings, horizon and series.",
    "Name a layer, as with --neurons 1000, and leave out --best, --horizon and --series-column.",
)


@dataclass(frozen=True)
class Predictor:
    """The part of a model that computes scores, which is small enough to send to every task."""

    terms: tuple[Term, ...]
    support: Support | None = None

    @property
    def inputs(self) -> Inputs:
        """The map from columns to the standardised inputs of the hidden layer."""
        return dense_of(self.terms).features.layer.inputs

    def __call__(self, X: Matrix) -> Floats:
        """Return the scores, of shape (n_rows, n_outputs)."""
        if self.support is None:
            return self._scores(X)
        n_rows, n_columns = X.shape
        unsupported = self.support.unsupported_rows(X)
        if len(unsupported) < n_rows:
            scores = self._scores(X)
        else:  # Every score would be overwritten below.
            scores = np.empty((n_rows, len(dense_of(self.terms).readout.intercept)))
        for batch in spans(len(unsupported), BATCH_BYTES // (FLOAT_BYTES * n_columns)):
            rows = unsupported[batch]
            scores[rows] = self.support.mean_over_substitutes(self._scores, dense(X[rows]))
        return self.clipped(scores)

    def with_offsets(self, rows: Block) -> Floats:
        """Return the rows' scores plus any offsets that they have."""
        return with_offsets(self(rows.X), rows)

    def clipped(self, scores: Floats) -> Floats:
        """Clip the scores to the support's limits, in place, and return them."""
        if self.support and self.support.score_limits is not None:
            scores.clip(*self.support.score_limits, out=scores)
        return scores

    def _scores(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        """Return the sum of the terms' scores, or raise an error if it is not finite.

        ``X_in_range`` has a substitute for each row of X, if the rows lie outside the support.
        """
        scores = total_scores(self.terms, X, X_in_range)
        if not np.isfinite(scores).all():
            raise UserError(
                "A row lies so far outside the training range that its score overflows."
            )
        return scores


@dataclass(frozen=True)
class UpdateStatus:
    """What a best model knows of its updates.

    The model's structure and its validation metrics come from its first fit, on ``n_fitted`` rows.
    ``latest`` has its metrics on the rows of the last update, from before it learned those rows.
    """

    n_fitted: int
    latest: Metrics


@dataclass(frozen=True)
class Model:
    """A row's prediction is ``loss.inverse_link(offset + the sum of the terms' scores)``.

    Attributes
    ----------
    terms
        The dense term, and then any others.
    classes
        A classifier's labels and class weights.
    target_shape, target_names
        The shape of one row's regression target, and the names of its columns.
    n_rows, n_passes
        How many rows the model has learned, and how often its last fit or update read them.
    calibration
        A classifier's map from scores to probabilities.
    validation, residuals, explanation
        From the validation rows: the metrics, the errors from which prediction intervals are made,
        and the columns' importance and effects.
    exposure
        The column by which predicted rates are multiplied to give counts.
    has_offset, offset_column
        Whether rows come with offsets, and the name of their column if it had one.
    reading
        For a model that was trained on files, the options without which it would misread
        more of them: the "weight" column, the "decimal" mark and the "date_format".
    provenance
        The files that the model has read, and how often it was updated or merged.
    support
        The ranges of the training rows, near which predictions are kept.
    outlook
        For a fit with a time, what a forecast needs beside the terms: the time steps, the series,
        and the sizes of their errors.
    dependence_given, repeated_share
        Whether groups, a time or an ``eval_set`` drove the validation, and the share of the rows
        whose inputs repeat an earlier row's. They tell whether validation may be optimistic.
        A row that repeats a long free text counts too.
    skipped
        By name, the terms that the fit has not tried or not kept, each with the reason.
    target_scales : array of shape (n_outputs,)
        The sizes by which several targets are divided while the terms' weights are fitted.
    is_updatable
        Whether the terms keep their weights' precisions, so that an update can take the weights as
        its prior. The best model's do. A plain ELM is updated from ``readout.summary`` instead,
        which holds the sufficient statistics of its rows.
    """

    terms: tuple[Term, ...]
    loss: Loss
    classes: Classes | None
    target_shape: tuple[int, ...]
    target_names: tuple[str, ...]
    n_rows: int
    n_passes: int = 0
    calibration: Calibration = field(default_factory=Calibration.linear)
    validation: Metrics = field(default_factory=dict)
    residuals: Residuals | None = None
    explanation: Explanation | None = None
    exposure: str | None = None
    has_offset: bool = False
    offset_column: str | None = None
    reading: dict[str, str] = field(default_factory=dict)
    provenance: Provenance = field(default_factory=Provenance)
    support: Support | None = None
    outlook: Outlook | None = None
    dependence_given: bool = False
    repeated_share: float = 0.0
    skipped: dict[str, str] = field(default_factory=dict)
    target_scales: Floats | None = None
    is_updatable: bool = False
    update_status: UpdateStatus | None = None

    @property
    def dense(self) -> Dense:
        return dense_of(self.terms)

    @property
    def features(self) -> Features:
        """The fitted hidden layer, with the way in which it reads the columns."""
        return self.dense.features

    @property
    def readout(self) -> Readout:
        return self.dense.readout

    @property
    def columns(self) -> Columns:
        return self.features.columns

    @property
    def n_outputs(self) -> int:
        return len(self.readout.coef)

    @property
    def labels(self) -> np.ndarray | None:
        """A classifier's labels, or ``None`` for a regressor."""
        return self.classes.labels if self.classes else None

    @property
    def result_labels(self) -> list | np.ndarray:
        """The labels for a result with a column for each class, or for each target."""
        if self.classes:
            return self.classes.labels
        return list(self.target_names or range(self.n_outputs))

    @property
    def n_neurons(self) -> int:
        """The number of nonlinear neurons, without the inputs that pass straight through."""
        return self.readout.width - self.features.layer.n_linear

    @property
    def series_state(self) -> SeriesTerm | None:
        """The term that holds each series' smoothed level, trend and season, if there is one."""
        return series_term_of(self.terms)

    @property
    def static_terms(self) -> tuple[Term, ...]:
        """All terms but `series_state`, which comes last. Their weights do not move with time."""
        return self.terms[:-1] if self.series_state else self.terms

    @property
    def coded_axes(self) -> tuple[Axis, ...]:
        """The ways in which the terms read columns as small integers, such as ranks or weekdays."""
        return tuple(axis for term in self.terms for axis in term.coded_axes)

    def with_readout(self, readout: Readout) -> "Model":
        return replace(self, terms=(replace(self.dense, readout=readout), *self.terms[1:]))

    def remembering(self, reading: dict[str, str]) -> "Model":
        """Return the model with this `reading`, by which its columns then parse text too."""
        columns = self.columns.with_notation(reading.get("decimal"), reading.get("date_format"))
        return replace(self.with_columns(columns), reading=reading)

    def with_columns(self, columns: Columns) -> "Model":
        dense = replace(self.dense, features=self.features.with_columns(columns))
        return replace(self, terms=(dense, *self.terms[1:]))

    def for_prediction(self) -> "Model":
        """Return the model without what only updates need, which is most of its size."""
        terms = tuple(term.for_prediction() for term in self.terms)
        return replace(self, terms=terms, is_updatable=False)

    def drift(self, X: Matrix) -> Drift:
        """Count the rows that are unlike the training rows.

        The result also has a message if the rows' times do not fall on a forecast's time steps.
        """
        message = self.outlook.misplaced_times(X) if self.outlook else None
        return replace(Drift.of(X, self.columns), misplaced_times=(message,) if message else ())

    def drift_check(self) -> DriftCheck:
        """Return a function of X that warns if its rows are unlike the training rows."""
        misplaced_times = self.outlook.misplaced_times if self.outlook else None
        return DriftCheck(self.columns, self.n_rows, misplaced_times)

    def read(self, rows: Rows) -> Rows:
        """Return the rows with X as numbers, in slices short enough for their scores to fit."""
        if self.n_outputs > 1 and not self.classes:  # One target may be scored under any name.
            rows = matched_targets(rows, self.target_names)
        return self.features.read(rows).with_outputs(self.n_outputs)

    def require_monotone(self) -> None:
        """Raise a ValueError unless the scores obey all monotone constraints."""
        directions = self.columns.monotone
        if not directions:
            return
        # Substitutes move a row in these columns, which could break a constraint on one of them.
        moved_columns = self.support.unsupported[0].tolist() if self.support else []
        if not (
            self.n_outputs == 1
            and directions.keys().isdisjoint(moved_columns)
            and all(term.is_monotone(directions) for term in self.terms)
        ):
            raise ValueError("A term breaks a monotone constraint.")

    @property
    def relevance(self) -> Floats:
        """Each column's share of ``|output weight * input weight|``, summed over the neurons."""
        return self.columns.by_given(np.array(list(self.dense.column_shares.values())))

    @property
    def importance(self) -> Floats:
        """Each column's share of the permutation importance; without validation, `relevance`."""
        if self.explanation is None:
            return self.relevance
        shares = np.zeros(self.columns.n_given)
        shares[list(self.explanation.importance)] = list(self.explanation.importance.values())
        return shares

    @cached_property
    def descriptions(self) -> list[Description]:
        return [term.describe(self.columns) for term in self.terms]

    def count(self, name: str) -> int:
        """Return how many of something, such as "tilings", all the terms have together."""
        return sum(description.counts.get(name, 0) for description in self.descriptions)

    @property
    def solver(self) -> SolverReport:
        """The solver and the number of iterations of the last term that reports them."""
        return [term.solver for term in self.descriptions if term.solver][-1]

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.for_prediction().terms, self.support)

    @property
    def static_predictor(self) -> Predictor:
        """The predictor of `static_terms` for training rows, without substitutes or clipping."""
        return Predictor(self.for_prediction().static_terms)

    @cached_property
    def few_rows(self) -> FewRowsReader:
        """A quick way to read a few rows as numbers, which gives ``None`` for any other X."""
        return FewRowsReader(self.columns)

    @cached_property
    def spectrum(self) -> Spectrum:
        """The decomposition of a ridge read-out, from which leverages follow."""
        if len(self.terms) > 1 or (self.is_updatable and self.readout.summary is None):
            raise UserError(
                "The best model has no leverages or exact leave-one-out predictions: tiles, "
                "factors and levels leave no decomposition to take a row out of.",
                NAME_A_LAYER,
            )
        if self.readout.summary is None or self.readout.choice.l1_ratio:
            raise UserError(
                "Leverages are exact only for squared loss with l1_ratio=0, fitted by a solver "
                "that keeps a summary of the rows ('auto', 'gram' or 'qr'), and without tiles. "
                "The model must have been saved with that summary."
            )
        return leading_columns(self.readout.summary, self.readout.width)
