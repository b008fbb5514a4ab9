"""From rows as they come to rows that a solver can read: the scan, and the layer."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from daskelm._arrays import dense
from daskelm._builders.adaptive import n_tuning
from daskelm._columns import targets
from daskelm._columns.columns import Columns
from daskelm._columns.encoders import Time
from daskelm._columns.inputs import WIDE
from daskelm._columns.sample import Sample
from daskelm._columns.scan import Scan, ScanRequest, scan
from daskelm._columns.targets import Classes, Labelling
from daskelm._errors import UserError
from daskelm._layer.features import Features
from daskelm._layer.options import LayerOptions
from daskelm._layer.support import Support, find_holes
from daskelm._losses.base import Loss
from daskelm._model.held_out import HELD_OUT_ROWS
from daskelm._readout.solver import Size
from daskelm._rows.block import Block
from daskelm._rows.rows import Rows
from daskelm._validation.dependence import Given, read_dependence
from daskelm._validation.splitters import Splitter, segments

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
    unseen: bool = False  # whether the layer is sure not to have seen the rows that judge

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
        rows = rows.apply(read_dependence) if rows.extra else rows
        if rows.target_shape is not None:
            rows = rows.apply(targets.labels if labelling else targets.real_targets)
        if loss and not labelling:
            rows = suited_targets(rows, loss)
        if frozen:
            return cls(frozen.columns.matched(rows), frozen.columns, True, labelling)
        return cls(rows, Columns.of(rows, options.missing == "impute"), False, labelling)

    def scanned(self, n_examples: int, seed: int, tiles: bool = False) -> "TrainingTable":
        """After one pass, unless the columns are fitted and nothing else is wanted."""
        labelling, fitted = self.labelling, self.fitted_columns
        if fitted and not (labelling or n_examples):
            return self
        n_examples = n_examples or (0 if self.rows.target_shape is None else HELD_OUT_ROWS)
        request = ScanRequest(
            self.columns, seed, not fitted, bool(labelling), n_examples, not tiles
        )
        found = scan(self.rows, request)
        columns = self.columns if fitted else found.fit_columns(self.columns, all_levels=tiles)
        classes = labelling.classes(found.classes) if labelling and found.classes else None
        return TrainingTable(
            self.rows.with_sizes(found.sizes), columns, True, labelling, classes, found
        )

    def with_eval_set(self) -> "TrainingTable":
        """After a pass over the rows that were given to validate on, if there are any."""
        if (given := self.rows.eval_set) is None:
            return self
        try:
            return replace(self, eval_set=self._given(given))
        except UserError as error:
            raise UserError(f"In the rows to validate on: {error.problem}", error.remedy) from error

    def _given(self, given: Rows) -> "TrainingTable":
        if self.n_outputs > 1:
            given = targets.matched_targets(given, self.rows.target_names)
        if not self.classes and np.prod(given.target_shape or ()) != self.n_outputs:
            raise UserError("There is another number of targets.")
        rows = self.columns.matched(self.columns.check(given)).numbered().apply(Given.mark)
        rows = rows.apply(targets.check_weights)
        rows = rows.apply(targets.labels if self.labelling else targets.real_targets)
        request = ScanRequest(
            self.columns, 0, False, bool(self.classes), HELD_OUT_ROWS, distinct=False
        )
        found = scan(rows, request)
        if self.classes and found.classes:
            new = found.classes.labels[self.classes.index(found.classes.labels) < 0].tolist()
            if new:
                raise UserError(f"The class {new[0]!r} is not among the training rows.")
        return replace(self, rows=rows.with_sizes(found.sizes), scan=found, unseen=True)

    @property
    def examples(self) -> Sample:
        assert self.scan and self.scan.examples is not None
        return self.scan.examples

    def shaping(self, splitter: Splitter | None) -> Scan | None:
        """The scan with only those examples that may shape a layer, the ones to tune it on last.

        Unless the splitter holds out one set of rows, a fifth of the examples is left unseen.
        """
        if self.scan is None or (examples := self.scan.examples) is None:
            return self.scan
        if splitter is None or len(splitter.splits) > 1:
            return replace(self.scan, examples=examples.without_a_fifth())
        examples = examples[splitter.splits[0].train[segments(splitter.assign(examples.block))]]
        order = np.argsort(splitter.order(examples.block), kind="stable")
        n_train = len(order) - n_tuning(len(order))
        return replace(
            self.scan, examples=examples[np.r_[np.sort(order[:n_train]), order[n_train:]]]
        )

    def encoded(self, features: Features) -> Rows:
        """The rows as matrices of numbers and of targets, for the read-out's passes."""
        rows = self.rows
        if features.shaping_rows is not None and not self.unseen:
            rows = rows.apply(features.shaping_rows.mark)
        rows = features.read(rows).with_outputs(self.n_outputs)
        rows = rows.apply(targets.class_codes, self.classes) if self.classes else rows
        single = features.layer.dtype == "float32"
        rows = rows.apply(targets.check_single_precision) if single else rows
        return rows.followed_by(self.eval_set.encoded(features)) if self.eval_set else rows

    @property
    def n_rows(self) -> int | None:
        return self.scan.n_rows if self.scan else self.rows.n_rows

    @property
    def repeated_share(self) -> float:
        inputs = self.scan.inputs if self.scan else None
        return 0.0 if inputs is None else float(1 - 1 / inputs.repeats.mean())

    @property
    def n_outputs(self) -> int:
        if self.classes:
            return self.classes.n_outputs
        return 1 if self.labelling else int(np.prod(self.rows.target_shape or ()))

    def support(self, features: Features, loss: Loss) -> Support | None:
        """What to hold predictions to. The papers' explicit settings have none."""
        found, columns = self.scan, self.columns
        if not (found and found.moments) or features.layer.inputs.limits is None:
            return None
        times = [i for i, encoder in columns.encoders.items() if isinstance(encoder, Time)]
        times = [i for i in times if i not in columns.trends]
        targets = found.targets if loss.quadratic and not any(columns.trends.values()) else None
        ranges = None if targets is None else np.array([targets.low, targets.high])
        return Support(tuple(times), columns.ranges[:, times], ranges, self._holes(features))

    def _holes(self, features: Features) -> tuple[tuple[int, float, float], ...]:
        assert self.scan and self.scan.inputs
        if self.columns.count > _MOST_SEARCHED:
            return ()
        X = dense(self.columns.read(Block(self.scan.inputs.X)).X).astype(float)
        numbers = set(features.layer.inputs.layout.numbers.tolist()) - self.columns.trends.keys()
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
