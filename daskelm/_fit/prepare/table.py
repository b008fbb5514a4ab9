"""From rows as they come to rows that a solver can read: the scan, and the layer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import pandas as pd
import scipy.sparse as sp

from daskelm._data.columns import targets
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Time
from daskelm._data.columns.inputs import WIDE
from daskelm._data.columns.targets import Classes, Labelling
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.sample import Sample
from daskelm._data.scan.scan import Scan, ScanRequest, scan
from daskelm._data.split.dependence import Given, read_dependence
from daskelm._data.split.repeats import Repeats
from daskelm._data.split.roles import Roles
from daskelm._errors import UserError
from daskelm._fit.prepare import offsets
from daskelm._math.arrays import dense
from daskelm._math.losses.base import Loss
from daskelm._model import target_bounds as ends
from daskelm._model.support import Support, find_holes
from daskelm._terms.dense.layer import Features
from daskelm._terms.dense.options import LayerOptions
from daskelm._terms.dense.readout.solver import Size
from daskelm._terms.levels.history import Restatement

HELD_OUT_ROWS = 10_000  # which measure an error to a per cent or two
# A fifth of so few events, which are so rare, cannot tune tiles or tell whether they help.
_FEW_EVENTS, _RARE = 100, 0.1
_MOST_SEARCHED = 250  # columns, for holes; among more, no one of them sways a neuron much


@dataclass(frozen=True)
class TrainingTable:
    """Rows with checked targets and weights, and what is known of them so far."""

    rows: Rows
    columns: Columns
    fitted_columns: bool
    labelling: Labelling | None
    classes: Classes | None = None
    scan: Scan | None = None
    eval_set: "TrainingTable | None" = None  # rows that were given to validate on
    restatement: Restatement | None = None  # with a time
    odds: Loss | None = None  # with offsets and classes, the loss that reads those from the codes
    # Steps that tell rows their aim, where that is not their target.
    advice: tuple[Callable[[Block], Block], ...] = ()

    @classmethod
    def of(
        cls,
        rows: Rows,
        options: LayerOptions,
        labelling: Labelling | None,
        frozen: Features | None,
        loss: Loss | None = None,
    ) -> "TrainingTable":
        rows = rows.apply(targets.check_weights)
        rows = rows.apply(read_dependence) if rows.metadata else rows
        if rows.target_shape is not None:
            rows = rows.apply(targets.labels if labelling else targets.real_targets)
        if loss and not labelling:
            rows = suited_targets(rows, loss)
        rows = offsets.restated(rows, loss, bool(labelling)) if loss else rows
        if frozen:
            return cls(frozen.columns.matched(rows), frozen.columns, True, labelling)
        return cls(rows, Columns.of(rows, options.missing == "impute"), False, labelling)

    def scanned(
        self, n_examples: int, seed: int, tiles: bool = False, most_blocks: int | None = None
    ) -> "TrainingTable":
        """After one pass, unless the columns are fitted and nothing else is wanted.

        With ``most_blocks``, so many stand for all, which is enough to say what a fit will cost.
        """
        labelling, fitted = self.labelling, self.fitted_columns
        if fitted and not (labelling or n_examples):
            return self
        n_examples = n_examples or (0 if self.rows.target_shape is None else HELD_OUT_ROWS)
        request = ScanRequest(
            self.columns, seed, not fitted, bool(labelling), n_examples, not tiles
        )
        if most_blocks and len(self.rows.parts) > most_blocks:
            found = scan(self.rows.some_blocks(most_blocks), request)
            rows, found = self.rows, replace(found, n_rows=self.rows.n_rows or found.n_rows)
        else:
            found = scan(self.rows, request)
            rows = self.rows.with_sizes(found.sizes)
        all_levels = tiles or "time" in rows.metadata  # so that every series keeps its name
        columns = self.columns if fitted else found.fit_columns(self.columns, all_levels, tiles)
        classes = labelling.classes(found.classes) if labelling and found.classes else None
        return TrainingTable(rows, columns, True, labelling, classes, found)

    def with_eval_set(self, loss: Loss) -> "TrainingTable":
        """After a pass over the rows that were given to validate on, if there are any."""
        if (given := self.rows.eval_set) is None:
            return self
        try:
            return replace(self, eval_set=self._given(given, loss))
        except UserError as error:
            raise UserError(f"In the rows to validate on: {error.problem}", error.remedy) from error

    def _given(self, given: Rows, loss: Loss) -> "TrainingTable":
        if self.n_outputs > 1:
            given = targets.matched_targets(given, self.rows.target_names)
        if not self.classes and np.prod(given.target_shape or ()) != self.n_outputs:
            raise UserError("There is another number of targets.")
        rows = self.columns.matched(self.columns.check(given)).numbered().apply(Given.mark)
        rows = rows.apply(targets.check_weights)
        if self.labelling:
            rows = rows.apply(targets.labels)
        else:
            rows = suited_targets(rows.apply(targets.real_targets), loss)
        rows = offsets.restated(rows, loss, bool(self.labelling))
        request = ScanRequest(
            self.columns, 0, False, bool(self.classes), HELD_OUT_ROWS, distinct=False
        )
        found = scan(rows, request)
        if self.classes and found.classes:
            if (self.classes.index(found.classes.labels) < 0).all():
                label = found.classes.labels.tolist()[0]
                raise UserError(
                    f"The class {label!r} is not among the training rows, nor any other."
                )
            rows = rows.apply(_only_known, self.classes)
        return replace(self, rows=rows.with_sizes(found.sizes), scan=found)

    @property
    def examples(self) -> Sample:
        assert self.scan and self.scan.examples is not None
        return self.scan.examples

    @property
    def coded_examples(self) -> Block:
        """The examples as a solver reads rows."""
        block = self.columns.read(self.examples.block)
        block = targets.class_codes(block, self.classes) if self.classes else block
        return offsets.restate(block, self.odds) if self.odds else block

    def advised(self, mark: Callable[[Block], Block]) -> "TrainingTable":
        assert self.scan
        examples = self.examples.with_fields(
            working_target=mark(self.coded_examples).working_target
        )
        return replace(
            self, scan=replace(self.scan, examples=examples), advice=(*self.advice, mark)
        )

    def aimed(self, rows: Rows) -> Rows:
        """Encoded rows, for the start of a fit with tiles."""
        return reduce(Rows.apply, self.advice, rows)

    def restated(self, restatement: Restatement) -> "TrainingTable":
        assert self.scan
        block = restatement(self.columns.read(self.examples.block))
        examples = self.examples.with_fields(
            y=block.y, sample_weight=block.weights, time=block.time
        )
        scan = replace(self.scan, examples=examples)
        return replace(self, scan=scan, restatement=restatement)

    def shaping(self, roles: Roles) -> Scan | None:
        """The scan with only those examples that may shape a layer."""
        if self.scan is None or self.scan.examples is None:
            return self.scan
        return replace(self.scan, examples=roles.shaping(self.examples))

    def encoded(self, features: Features, roles: Roles) -> Rows:
        """The rows as matrices of numbers and of targets, for the read-out's passes."""
        rows = self._encoded(roles.marked(self.rows, features.shaping_rows), features)
        rows = rows.apply(roles.mark) if roles.marks else rows
        if self.eval_set is None:
            return rows
        return rows.followed_by(self._encoded(self.eval_set.rows, features))

    def _encoded(self, rows: Rows, features: Features) -> Rows:
        rows = features.read(rows).with_outputs(self.n_outputs)
        rows = rows.apply(targets.class_codes, self.classes) if self.classes else rows
        rows = rows.apply(self.restatement) if self.restatement else rows
        rows = rows.apply(offsets.restate, self.odds) if self.odds else rows
        single = features.layer.dtype == "float32"
        return rows.apply(targets.check_single_precision) if single else rows

    @property
    def n_rows(self) -> int | None:
        return self.scan.n_rows if self.scan else self.rows.n_rows

    @property
    def dependence_given(self) -> bool:
        """Whether the user said how to validate: by groups, a time or given rows."""
        return bool(self.rows.metadata or self.rows.eval_set)

    @property
    def repeated_share(self) -> float:
        inputs = self.scan.inputs if self.scan else None
        return 0.0 if inputs is None else float(1 - 1 / inputs.repeats.mean())

    @cached_property
    def repeats(self) -> Repeats:
        return Repeats.of(self.scan, self.columns)

    @cached_property
    def few_events(self) -> bool:
        """Whether all but a few rows have one class, or one target."""
        if (
            self.scan is None
            or self.scan.examples is None
            or (self.n_outputs > 1 and not self.classes)
        ):
            return False
        index = pd.factorize(self.examples.y.ravel())[0]
        share = 1 - np.bincount(index).max() / len(index)
        return bool(share < _RARE and share * self.scan.n_rows < _FEW_EVENTS)

    @property
    def n_outputs(self) -> int:
        if self.classes:
            return self.classes.n_outputs
        return 1 if self.labelling else int(np.prod(self.rows.target_shape or ()))

    def support(self, features: Features, loss: Loss, levels: bool = False) -> Support | None:
        """What to hold predictions to. The papers' explicit settings have none."""
        found, columns = self.scan, self.columns
        if not (found and found.moments) or features.layer.inputs.limits is None:
            return None
        times = [i for i, encoder in columns.encoders.items() if isinstance(encoder, Time)]
        times = [i for i in times if i not in columns.trends]
        support = Support(tuple(times), columns.ranges[:, times], None, self._holes(features))
        if not loss.has_limits or found.targets is None:
            return support
        ranges, sample = np.array([found.targets.low, found.targets.high]), self.examples
        piled = ends.piles(ranges, sample.y, sample.weights)
        ranges = ends.rounded(ranges, piled)
        if levels or any(columns.trends.values()):
            ranges = ends.with_room(ranges, piled)
        return replace(support, target_ranges=ranges, piled=piled, log_link=loss.positive)

    def _holes(self, features: Features) -> tuple[tuple[int, float, float], ...]:
        assert self.scan and self.scan.inputs
        if self.columns.count > _MOST_SEARCHED:
            return ()
        X = dense(self.columns.read(Block(self.scan.inputs.X)).X).astype(float)
        numbers = set(features.layer.inputs.layout.numbers.tolist()) - self.columns.trends.keys()
        numbers -= self.columns.monotone.keys()
        return tuple((i, *ends) for i in sorted(numbers) for ends in find_holes(X[:, i]))

    def size(self, features: Features) -> Size:
        layer, shaping = features.layer, features.shaping_rows
        widths = layer.inputs.width, layer.width, layer.dense_width
        return Size(self.n_rows, *widths, self.n_outputs, len(shaping.keys) if shaping else 0)

    def least_size(self, options: LayerOptions) -> Size:
        """The least that the problem can measure, before its layer is built."""
        n_inputs = self.columns.width
        width = options.n_neurons + n_inputs * options.include_linear
        inputs = self.scan and self.scan.inputs
        may_be_sparse = n_inputs > WIDE and (not inputs or sp.issparse(inputs.X))
        dense_width = options.n_neurons if may_be_sparse else width
        # Rows of unknown number may yet be few, and then wide inputs are no obstacle.
        width = dense_width if self.n_rows is None else width
        return Size(self.n_rows, n_inputs, width, dense_width, self.n_outputs)


def _only_known(block: Block, classes: Classes) -> Block:
    """A row of a class that no model can predict has no say in choosing one."""
    return replace(block, sample_weight=block.weights * (classes.index(block.y) >= 0))


def suited_targets(rows: Rows, loss: Loss) -> Rows:
    """Have the rows refuse real targets that the loss cannot take."""
    return rows.apply(_check_targets, loss, rows.target_names)


def _check_targets(block: Block, loss: Loss, names: tuple[str, ...]) -> Block:
    refused, wanted = loss.refuses(block.y)
    if refused.any():
        row, column = np.argwhere(refused)[0]
        name = repr(names[column]) if names else "y"
        raise UserError(
            f"The target {name} has {block.y[row, column]:g} in {block.place(row)}, but "
            f"{loss.words} needs targets {wanted}."
        )
    return block
