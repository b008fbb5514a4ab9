"""A table to train on: from rows as the user gave them to blocks of numbers that solvers read.

`Rows` is a lazy data set. A *pass* reads all of it, one `Block` of rows at a time. The *scan* is
the first pass, which finds out what the columns hold and draws a random sample, the *examples*.

The model is a hidden layer with a linear read-out, to which *sparse terms* may be added. Those are
look-up tables, chiefly *tiles*, which have a weight for each cell of a grid over a few columns.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from daskelm._data.columns import targets
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Text
from daskelm._data.columns.moments import Moments
from daskelm._data.columns.targets import Classes, Labelling
from daskelm._data.columns.word_neurons import WordNeurons
from daskelm._data.offsets import checked_offsets, with_base
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.kinds import MAX_INDICATORS
from daskelm._data.scan.sample import Sample
from daskelm._data.scan.scan import Scan, ScanRequest, scan
from daskelm._data.split.duplicates import MAX_SHARE_OF_ONE_ROW, Repeats
from daskelm._data.split.roles import Roles, ShapingRows
from daskelm._data.split.splitters import N_FOLDS, EvalSetSplit, read_groups_and_time
from daskelm._data.text.cells import Cells
from daskelm._data.text.words import MIN_PROSE_BYTES
from daskelm._errors import UserError
from daskelm._math.losses.base import Loss

VALIDATION_ROWS = 10_000  # This many rows measure an error to a per cent or two.
ROUGH_VALIDATION_ROWS = 1000  # This many must do if the model has very many outputs.
# An *event* is a row whose target is not the commonest one. If events are this few and this rare,
# the fifth of them that is held out for validation is too small to tune or judge sparse terms.
_FEW_EVENTS = 100
_RARE_SHARE = 0.1


@dataclass(frozen=True)
class TrainingTable:
    """Rows with checked targets and weights, and what is known of them so far.

    Attributes
    ----------
    columns
        How cells are read as numbers. Unless ``columns_are_fitted``, only their names are known.
    labelling
        For classification, the class weights and the labels that are known beforehand.
    classes
        For classification, all labels with their class weights, once the scan has been made.
    scan
        What the scan has found, with its ``examples``.
    eval_set
        Further rows that the user gave to validate on.
    restatement
        In a forecast, a function that rewrites a block's targets, weights or times, for instance
        to take the slowly changing level of each time series out of its targets.
    """

    rows: Rows
    columns: Columns
    columns_are_fitted: bool
    labelling: Labelling | None
    classes: Classes | None = None
    scan: Scan | None = None
    eval_set: "TrainingTable | None" = None
    restatement: Callable[[Block], Block] | None = None

    @classmethod
    def of(
        cls,
        rows: Rows,
        labelling: Labelling | None,
        loss: Loss | None,
        fitted_columns: Columns | None = None,
        allow_missing: bool = True,
    ) -> "TrainingTable":
        """Return the table without reading a row. A hidden layer fitted alone has no ``loss``."""
        rows = _checked(rows, bool(labelling), loss)
        if fitted_columns:
            return cls(fitted_columns.matched(rows), fitted_columns, True, labelling)
        return cls(rows, Columns.of(rows, allow_missing), False, labelling)

    def scanned(
        self,
        n_examples: int,
        seed: int,
        sparse_terms: bool = False,
        max_blocks: int | None = None,
        reads_words: bool = False,
    ) -> "TrainingTable":
        """Return the table after its scan, with fitted columns.

        The scan is skipped if the columns are fitted, and neither classes nor examples are needed.
        It is repeated if it finds a column of text to leave out, or a column to *split*: one with
        recurring words among its numbers, which move to a categorical column of their own.

        Parameters
        ----------
        n_examples
            The size of the sample. Zero means `VALIDATION_ROWS`, or none if there is no target.
        seed
            The seed by which rows are sampled.
        sparse_terms
            Whether sparse terms will be tried. They need even the rare levels of categories.
        max_blocks
            If given, only this many blocks are read, which is enough to say what a fit will cost.
        reads_words
            Whether the fit can use the words of free text. If not, such columns are left out.
        """
        if self.columns_are_fitted and not (self.labelling or n_examples):
            return self
        if not n_examples and self.rows.target_shape is not None:
            n_examples = VALIDATION_ROWS
        request = ScanRequest(
            self.columns,
            seed,
            layer=not self.columns_are_fitted,
            classes=bool(self.labelling),
            n_examples=n_examples,
            distinct=not sparse_terms,
        )
        rows = self.rows
        if max_blocks and len(rows.parts) > max_blocks:
            result = scan(rows.some_blocks(max_blocks), request)
            result = replace(result, n_rows=rows.n_rows or result.n_rows)
        else:
            result = scan(rows, request)
            rows = rows.with_sizes(result.sizes)
        columns = self.columns
        if not self.columns_are_fitted:
            # With a time, a category may name the time series, so its rare levels are needed too.
            all_levels = sparse_terms or "time" in rows.metadata
            columns = result.with_odd_columns(columns, all_levels)
            if not reads_words:
                columns = columns.without_words()
            if columns.splits != self.columns.splits or _unread(columns) != _unread(self.columns):
                table = replace(self, rows=rows, columns=columns)
                return table.scanned(n_examples, seed, sparse_terms, max_blocks, reads_words)
            result = result.with_read_moments(columns)
            n_indicators = result.indicators_beside_tiles if sparse_terms else MAX_INDICATORS
            columns = result.fit_columns(columns, all_levels, n_indicators)
        classes = None
        if self.labelling and result.classes:
            classes = self.labelling.classes(result.classes)
        return TrainingTable(rows, columns, True, self.labelling, classes, result)

    def with_words(self, words: tuple[WordNeurons, ...]) -> "TrainingTable":
        """Return the table with the scores of these bag-of-words models as further columns."""
        assert self.scan and self.scan.moments
        if not words:
            return self
        columns = self.columns.appending(sum(each.n_outputs for each in words), words=words)
        sample = columns.read(self.examples.block)
        moments = self.scan.moments.beside(
            Moments.of(sample.X[:, self.columns.count :], sample.weights)
        )
        return replace(self, columns=columns, scan=replace(self.scan, moments=moments))

    def with_eval_set(self, loss: Loss) -> "TrainingTable":
        """Return the table after a pass over the rows that were given to validate on, if any."""
        if self.rows.eval_set is None:
            return self
        try:
            return replace(self, eval_set=self._scanned_eval_set(self.rows.eval_set, loss))
        except UserError as error:
            raise UserError(f"In the rows to validate on: {error.problem}", error.remedy) from error

    def _scanned_eval_set(self, rows: Rows, loss: Loss) -> "TrainingTable":
        """Check that the rows are like the training rows, and draw their sample."""
        if self.n_outputs > 1:
            rows = targets.matched_targets(rows, self.rows.target_names)
        if not self.classes and np.prod(rows.target_shape or ()) != self.n_outputs:
            raise UserError("There is another number of targets.")
        rows = self.columns.matched(self.columns.check(rows)).numbered().apply(EvalSetSplit.mark)
        rows = _checked(rows, bool(self.labelling), loss)
        request = ScanRequest(
            self.columns,
            seed=0,
            layer=False,
            classes=bool(self.classes),
            n_examples=VALIDATION_ROWS,
            distinct=False,
        )
        result = scan(rows, request)
        if self.classes and result.classes:
            if (self.classes.index(result.classes.labels) < 0).all():
                label = result.classes.labels.tolist()[0]
                raise UserError(
                    f"The class {label!r} is not among the training rows, nor any other."
                )
            rows = rows.apply(_without_unknown_classes, self.classes)
        return replace(self, rows=rows.with_sizes(result.sizes), scan=result)

    @property
    def has_examples(self) -> bool:
        return self.scan is not None and self.scan.examples is not None

    @property
    def examples(self) -> Sample:
        """The scan's random sample, whose X is not yet encoded as numbers."""
        assert self.scan and self.scan.examples is not None
        return self.scan.examples

    def with_examples(self, **fields: np.ndarray | None) -> "TrainingTable":
        """Return the table with some of the `Block` fields of its sample replaced."""
        assert self.scan
        return replace(self, scan=replace(self.scan, examples=self.examples.with_fields(**fields)))

    @cached_property
    def numeric_examples(self) -> Block:
        """The scan's random sample as numbers, with class codes of -1 and 1 for any labels."""
        block = with_base(self.columns.read(self.examples.block))
        return targets.class_codes(block, self.classes) if self.classes else block

    def restated(
        self, restatement: Callable[[Block], Block], has_new_targets: bool = False
    ) -> "TrainingTable":
        """Return the table with a `restatement` applied to its examples and in its later passes.

        ``has_new_targets`` says that it changes the targets, whose moments are then recomputed.
        """
        assert self.scan
        block = restatement(self.columns.read(self.examples.block))
        examples = self.examples.with_fields(
            y=block.y, sample_weight=block.weights, time=block.time
        )
        scan = replace(self.scan, examples=examples[block.weights > 0])
        if has_new_targets:
            weighted = block.weighted()
            scan = replace(scan, targets=Moments.of(weighted.y, weighted.weights))
        return replace(self, scan=scan, restatement=restatement)

    def numeric_rows(
        self, roles: Roles, shaping_rows: ShapingRows | None = None, dtype: str = "float64"
    ) -> Rows:
        """Return all rows as solvers read them, followed by those of any ``eval_set``.

        ``roles`` says how rows are divided for validation. ``shaping_rows`` are the rows to whose
        targets the hidden layer was adapted, which must not validate it. ``dtype`` is the precision
        in which that layer computes.
        """
        rows = self.columns.matched(roles.mark_shaping_rows(self.rows, shaping_rows))
        if self.eval_set:
            rows = rows.followed_by(self.eval_set.rows)
        rows = rows.apply(self.columns.read).with_outputs(self.n_outputs)
        if self.classes:
            rows = rows.apply(targets.class_codes, self.classes)
        if self.restatement:
            rows = rows.apply(self.restatement)
        if dtype == "float32":
            rows = rows.apply(targets.check_single_precision)
        if "offset" in rows.metadata:
            rows = rows.apply(with_base)
        return rows.apply(roles.with_fold_keys)

    @property
    def n_rows(self) -> int | None:
        return self.scan.n_rows if self.scan else self.rows.n_rows

    @property
    def n_outputs(self) -> int:
        if self.classes:
            return self.classes.n_outputs
        return 1 if self.labelling else int(np.prod(self.rows.target_shape or ()))

    @property
    def dependence_given(self) -> bool:
        """Whether the user said how to validate: by groups, by time or on an ``eval_set``."""
        return bool({"groups", "time"} & {*self.rows.metadata} or self.rows.eval_set)

    @property
    def repeated_share(self) -> float:
        """The share of the rows that repeat an earlier row's inputs, or a long free text of it.

        It counts as 0 for a table of frequencies, in which equal rows have been summed into one.
        """
        inputs = self.scan.inputs if self.scan and not self.repeats.are_tallied else None
        shares = [0.0 if inputs is None else float(1 - 1 / inputs.repeats.mean())]
        for words in self.columns.words:
            cells = Cells.of(self.examples.X.iloc[:, words.column])
            is_long = np.asarray(pc.binary_length(cells.spellings)) >= MIN_PROSE_BYTES
            counts = np.bincount(cells.rows, minlength=len(is_long))[is_long]
            # A very common text, such as a placeholder, will recur in new rows too.
            counts = counts[counts < MAX_SHARE_OF_ONE_ROW * len(cells.rows)]
            shares.append(np.sum(counts - 1) / len(cells.rows))
        return float(max(shares))

    @cached_property
    def repeats(self) -> Repeats:
        """How many rows are equal, and whether they are copies or are equal by chance."""
        return Repeats.of(self.scan, self.columns)

    @property
    def has_few_events(self) -> bool:
        """Whether all but a few rows have one class, or one value of the target."""
        return self.n_rare_events < _FEW_EVENTS

    @property
    def has_uninformative_eval_set(self) -> bool:
        """Whether the rows to validate on have too few events to tune a model by."""
        return self.eval_set is not None and self.eval_set.n_rare_events < _FEW_EVENTS / N_FOLDS

    @cached_property
    def n_rare_events(self) -> float:
        """The number of rows without the commonest target, or infinity unless they are rare."""
        if not self.has_examples or (self.n_outputs > 1 and not self.classes):
            return np.inf
        codes, _ = pd.factorize(self.examples.y.ravel())
        counts = np.bincount(codes, self.examples.repeats)
        event_share = 1 - counts.max() / counts.sum()
        return float(event_share * (self.n_rows or 0)) if event_share < _RARE_SHARE else np.inf


def _unread(columns: Columns) -> set[int]:
    """Return the columns of text that are left out of the model."""
    return {
        column for column, encoder in columns.encoders.items() if encoder == Text(has_words=False)
    }


def _checked(rows: Rows, has_labels: bool, loss: Loss | None) -> Rows:
    """Return rows that check their weights, groups, times, targets and offsets as they are read."""
    rows = rows.apply(targets.check_weights).apply(read_groups_and_time)
    if rows.target_shape is not None:
        rows = rows.apply(targets.check_labels if has_labels else targets.check_real_targets)
    if loss is None:
        return rows
    return checked_offsets(rows if has_labels else suited_targets(rows, loss), loss)


def _without_unknown_classes(block: Block, classes: Classes) -> Block:
    """Return the block with zero weight on the rows whose label is not among the classes."""
    is_known = classes.index(block.y) >= 0
    return replace(block, sample_weight=np.where(is_known, block.weights, 0))


def suited_targets(rows: Rows, loss: Loss) -> Rows:
    """Return lazy rows that refuse any regression target outside the loss's domain."""
    return rows.apply(_check_targets, loss, rows.target_names)


def _check_targets(block: Block, loss: Loss, names: tuple[str, ...]) -> Block:
    refused, wanted = loss.invalid_targets(block.y)
    if refused.any():
        row, column = np.argwhere(refused)[0]
        name = repr(names[column]) if names else "y"
        raise UserError(
            f"The target {name} has {block.y[row, column]:g} in {block.place(row)}, but "
            f"{loss.display_name} needs targets {wanted}."
        )
    return block


def n_validation_rows(max_scores: int, n_outputs: int) -> int:
    """Return how many rows to validate on, aiming at ``n_rows * n_outputs <= max_scores``."""
    return int(np.clip(max_scores // n_outputs, ROUGH_VALIDATION_ROWS, VALIDATION_ROWS))
