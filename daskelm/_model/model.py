"""What training produces."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from daskelm._data.columns.few_rows import FewRows
from daskelm._data.columns.targets import Classes, matched_targets
from daskelm._data.rows.rows import Rows
from daskelm._errors import Remedy, UserError
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss
from daskelm._model.memory import Memory, Upkeep
from daskelm._model.predictor import Predictor
from daskelm._model.provenance import Provenance
from daskelm._model.results.calibration import Calibration
from daskelm._model.results.explanation import Explanation
from daskelm._model.results.figures import Figures
from daskelm._model.results.intervals import Residuals
from daskelm._model.support import Support
from daskelm._terms.base import Dense, Term
from daskelm._terms.dense.layer import Features
from daskelm._terms.dense.readout.solver import Readout
from daskelm._terms.dense.ridge.spectrum import Spectrum, leading_columns
from daskelm._terms.levels.outlook import Outlook

NAME_A_LAYER = Remedy(
    "Name a layer, as in ELMRegressor(1000), and leave out tilings, horizon and series.",
    "Name a layer, as with --neurons 1000, and leave out --best, --horizon and --series-column.",
)
_Term = TypeVar("_Term")


@dataclass(frozen=True)
class Model:
    features: Features
    readout: Readout
    loss: Loss
    classes: Classes | None
    target_shape: tuple[int, ...]
    target_names: tuple[str, ...]
    n_rows: int
    n_passes: int
    calibration: Calibration = field(default_factory=Calibration.linear)  # of a classifier
    validation: Figures = field(default_factory=dict)  # held-out metrics
    residuals: Residuals | None = None  # of a regressor, for intervals
    explanation: Explanation | None = None
    exposure: str | None = None  # the column that turns its rates into counts
    offset: str | None = None  # the column that is added to its scores; "" if that had no name
    provenance: Provenance = field(default_factory=Provenance)
    terms: tuple[Term, ...] = ()  # that add to the dense one
    support: Support | None = None
    outlook: Outlook | None = None  # if it was fitted with a time
    dependence_given: bool = False  # whether groups, a time or given rows drove the validation
    repeated_share: float = 0.0  # of the rows, whose inputs are those of an earlier one
    memory: Memory | None = None  # of a best model, for updates
    upkeep: Upkeep | None = None  # once it has had one

    def for_prediction(self) -> "Model":
        """Without its summary, which is too large to send to workers for nothing."""
        return replace(self, readout=replace(self.readout, summary=None), memory=None)

    def term(self, kind: type[_Term]) -> _Term | None:
        return next((term for term in self.terms if isinstance(term, kind)), None)

    def with_term(self, new: Term) -> "Model":
        """In place of the one of its kind, or else before all others."""
        terms = tuple(new if type(term) is type(new) else term for term in self.terms)
        return replace(self, terms=terms if self.term(type(new)) else (new, *terms))

    def remembering(self, **parts: Any) -> "Model":
        return replace(self, memory=replace(self.memory or Memory(), **parts))

    def read(self, rows: Rows) -> Rows:
        """Have ``rows`` yield matrices to predict from, short enough for their scores to fit."""
        if self.n_outputs > 1 and not self.classes:  # one target may be scored under any name
            rows = matched_targets(rows, self.target_names)
        return self.features.read(rows).with_outputs(self.n_outputs)

    @property
    def n_outputs(self) -> int:
        return len(self.readout.coef)

    @property
    def n_neurons(self) -> int:
        return self.readout.width - self.features.layer.n_linear

    @property
    def relevance(self) -> Floats:
        """Each column's share of the first paper's measure."""
        adaptive = self.features.shaping_rows is not None
        relevance = self.features.layer.relevance(self.readout.coef, unit_length=adaptive)
        return relevance / (relevance.sum() or 1)

    @property
    def importance(self) -> Floats:
        """Each column's permutation importance, as a share; without held-out rows, `relevance`."""
        if self.explanation is None:
            return self.relevance
        shares = np.zeros(self.features.columns.count)
        shares[list(self.explanation.importance)] = list(self.explanation.importance.values())
        return shares

    def term_facts(self) -> list[dict[str, Any]]:
        return [term.facts(self.features.columns) for term in self.terms]

    @property
    def n_tilings(self) -> int:
        return sum(facts.get("tilings", 0) for facts in self.term_facts())

    @cached_property
    def predictor(self) -> Predictor:
        dense = Dense.of(self.features.layer, self.readout.coef, self.readout.intercept)
        return Predictor(dense, self.terms, self.support)

    @cached_property
    def few_rows(self) -> FewRows:
        return FewRows(self.features.columns)

    @cached_property
    def spectrum(self) -> Spectrum:
        if self.terms or (self.memory and self.readout.summary is None):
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
