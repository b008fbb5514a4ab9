"""The first passes of an update, which find out what the new rows hold.

An *update* adds new rows to a fitted model. One pass looks for levels of categories that the model
has not seen. The next is the *survey*, which draws a sample of the rows and measures their ranges.
A pass runs a function on each *block*, or chunk of rows, and adds up the results.

The model is a sum of *terms*. Some look their weights up by *codes*, small whole numbers that an
*axis* makes of a column: one for each level, each bin of a number, or each numeric identifier.
These passes tell the terms for which new values they need codes and weights. A forecast's model has
an ``outlook``, whose own ``axis`` is that of the time.
"""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from daskelm._data.codes.axes import Identifiers, column_of
from daskelm._data.codes.growth import Growth
from daskelm._data.codes.identifiers import Counts
from daskelm._data.columns import targets
from daskelm._data.columns.columns import Columns, refusing_non_scalars
from daskelm._data.columns.drift import Drift
from daskelm._data.columns.encoders import Category
from daskelm._data.columns.inputs import round_outwards
from daskelm._data.columns.levels import UNSEEN
from daskelm._data.columns.moments import Moments
from daskelm._data.offsets import with_base, without_base
from daskelm._data.rows.block import Block, Parts, Sums
from daskelm._data.rows.hashing import hash_rows, mix
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.kinds import MAX_TUPLE_LEVELS, rank_levels
from daskelm._data.scan.sample import Sample, example_keys
from daskelm._data.scan.scan import require_rows, sample_bytes
from daskelm._data.scan.tally import MAX_LEVELS, Tally
from daskelm._data.table import VALIDATION_ROWS, TrainingTable
from daskelm._data.text.cells import Cells
from daskelm._data.text.packed import Texts, as_arrow
from daskelm._data.text.words import are_phrases
from daskelm._errors import DriftWarning, UserError
from daskelm._fit.extremes import check_targets
from daskelm._math.arrays import FLOAT_BYTES, Floats, Ints
from daskelm._math.losses.base import Loss
from daskelm._model.model import Model
from daskelm._model.support import Support, column_ranges
from daskelm._terms.series.index import Catalogue


@dataclass(frozen=True)
class ValueRanges:
    """The lows and highs of each column and then of the time, with shape (2, n_columns + 1)."""

    values: Floats

    def __add__(self, other: "ValueRanges") -> "ValueRanges":
        return ValueRanges(column_ranges(self.values, other.values))


@dataclass(frozen=True)
class Survey(Sums):
    """What the survey finds in the rows that have weight. The surveys of two blocks add up.

    Attributes
    ----------
    sample
        The distinct rows with the smallest hashes (``keys``), and how often each occurs.
    counts
        For each column of numeric identifiers, how often each value occurs.
    support
        What the rows add to the model's support, the region within which it trusts its terms.
    catalogue
        For a forecast, the series that have rows.
    """

    n_rows: int
    sample: Sample
    ranges: ValueRanges
    targets: Moments
    counts: Parts
    support: Support | None
    catalogue: Catalogue | None


@dataclass(frozen=True)
class NewRows:
    """The rows of an update, and what is known of them.

    Attributes
    ----------
    rows
        The rows as solvers read them: numbers, with classes coded as -1 and 1. Any offset is their
        ``base``, the score to which the terms add theirs.
    growth
        Gives the terms' axes further codes for the new levels, and for values beyond their range.
    """

    rows: Rows
    survey: Survey
    growth: Growth

    @classmethod
    def of(cls, model: Model, rows: Rows, columns: Columns) -> "NewRows":
        """Survey a table's rows, in one pass. ``columns`` come from `with_new_levels`."""
        rows = rows.apply(columns.read).with_outputs(model.n_outputs).apply(with_base)
        if model.classes:
            rows = rows.apply(_code_known_classes, model.classes)
        series = None
        if model.outlook:
            rows, catalogue = rows.apply(model.outlook.axis.mark), model.outlook.catalogue
            series = model.outlook.series, catalogue.attributes if catalogue else ()

        identifiers = sorted(
            {axis.column for axis in model.coded_axes if isinstance(axis, Identifiers)}
        )
        n_bytes = sample_bytes(VALIDATION_ROWS, None, columns.count)  # Wide rows must be fewer.
        sample_size = n_bytes // (FLOAT_BYTES * columns.count)
        survey = rows.reduce(
            "survey", _survey, sample_size, identifiers, model.support, model.loss, series
        )
        if survey is None:
            require_rows(any_rows=bool(rows.n_rows), any_weight=False)
        if not model.classes:
            check_targets(rows, survey.targets, survey.sample.y, survey.n_rows, model.loss)
        # Each sampled row stands for some new rows, whose number is divided by that of the old.
        repeats = survey.sample.repeats
        shares = repeats / repeats.sum() * survey.n_rows / model.n_rows
        counts = dict(zip(identifiers, survey.counts.items, strict=True))
        _, highs = survey.ranges.values
        return cls(rows, survey, Growth(columns, survey.sample.X, shares, highs, counts))

    @property
    def sample(self) -> Block:
        """The sampled rows, in random order. Equal rows appear once, with their total weight."""
        return self.survey.sample.block

    def rows_without_first(self, n_held_out: int) -> Rows:
        """Return all rows except the sample's first ``n_held_out`` and any copies of those."""
        if not n_held_out:
            return self.rows
        return self.rows.apply(_with_keys_above, self.survey.sample.keys[n_held_out - 1])

    def columns_with_ranges(self, model: Model) -> Columns:
        """Return the columns with the new levels, and with wider ranges if many rows lie above."""
        columns = self.growth.columns
        ranges = columns.ranges.copy()
        binned_columns = {axis.column for axis in model.coded_axes if axis.edges is not None}
        for column in filter(self.growth.exceeds_range, binned_columns):
            ranges[1, column] = self.growth.maxima[column]
            # As in a fit, only a time's upper end is exact. Others are rounded, so that a saved
            # model does not reveal a row's value.
            if columns[column].kind != "timestamp":
                ranges[1, column] = round_outwards(ranges[:, [column]])[1, 0]
        return replace(columns, ranges=ranges)


def warn_of_drifted_rows(drift: Drift, columns: Columns, n_old_rows: int) -> None:
    """Warn of new rows that lie where an update cannot follow them."""
    if lines := drift.lines(columns, n_old_rows):
        warnings.warn(
            "An update keeps the layer and any tilings, which cannot learn what lies beyond their "
            f"range. {'. '.join(lines)}. If that matters, fit on all rows.",
            DriftWarning,
            stacklevel=2,
        )


def with_new_levels(table: TrainingTable) -> Columns:
    """Return the columns with the levels that the rows add, or the same object if they add none.

    This takes a pass if there are categories. New levels come last, and get no one-hot input.
    """
    columns = table.columns
    if not columns.categories:
        return columns
    tallies = table.rows.reduce("new levels", _tally_unseen_levels, columns)
    if tallies is None:
        return columns
    grown = {
        column: _with_levels(category, tally)
        for (column, category), tally in zip(columns.categories.items(), tallies.items, strict=True)
        if tally
    }
    return replace(columns, encoders=columns.encoders | grown) if grown else columns


def _tally_unseen_levels(block: Block, columns: Columns) -> Parts | None:
    """Return for each category a count of the texts that are none of its levels, or ``None``."""
    block = block.weighted()
    if not (isinstance(block.X, pd.DataFrame) and len(block)):
        return None
    tallies, frame = [], columns.split(block.X)
    for index, category in columns.categories.items():
        column = frame.iloc[:, index]
        with refusing_non_scalars(column):
            is_new = category.read(column) == UNSEEN
        tally = None
        if is_new.any():
            tally = Tally.of_cells(
                name=columns.name(index),
                declared=True,
                cells=Cells.of(column[is_new]),
                weights=block.weights[is_new],
            )
        tallies.append(tally)
    return Parts(tuple(tallies))


def _with_levels(category: Category, tally: Tally) -> Category:
    """Return the category with the new levels appended, the commonest first.

    The ``tally`` has the distinct new texts, each with its number of ``rows`` and their
    ``weights``.
    """
    tally = replace(tally, declared_as_text=category.matching == "text")
    new, weights, _ = rank_levels(tally, category.case_sensitive)
    if category.dropped_share and category.matching != "text" and are_phrases(new):
        # The fit has dropped rare levels, and these texts have several words, as names do. As in
        # the fit, such a name gets no level if it is from a single row.
        new = new.filter(weights > (tally.weights / tally.rows).min())
    texts = pa.concat_arrays([as_arrow(category.levels), as_arrow(new)])[:MAX_LEVELS]
    if len(texts) > MAX_TUPLE_LEVELS:  # Many levels are packed, which saves and loads them at once.
        return replace(category, levels=Texts.of(texts))
    return replace(category, levels=tuple(texts.to_pylist()))


def _code_known_classes(block: Block, classes: targets.Classes) -> Block:
    try:
        return targets.class_codes(block, classes)
    except UserError as error:
        raise UserError(error.problem, "An update adds no class. Fit on all rows.") from None


def _row_keys(block: Block) -> Ints:
    """Return a hash of all that is known of each row. Rows with equal keys are sampled as one."""
    keys = example_keys(hash_rows(block.X, 0), block.y, 0)
    for values in block.groups, block.time, block.offset:
        if values is not None:
            keys = mix(keys ^ np.ascontiguousarray(values).view(np.uint64), 0)
    return keys


def _with_keys_above(block: Block, key: int) -> Block:
    return block[_row_keys(block) > key]


def _survey(
    block: Block,
    sample_size: int,
    identifiers: list[int],
    support: Support | None,
    loss: Loss,
    series: tuple[tuple[int, ...], tuple[int, ...]] | None,
) -> Survey | None:
    """Return the survey of one block.

    For a forecast, ``series`` has the columns that name a series, and its fixed attributes.
    """
    block = block.weighted()
    if not len(block):
        return None
    X = block.X
    inputs = Moments.of(X, block.weights)
    time_range = [np.nan, np.nan] if block.time is None else [block.time.min(), block.time.max()]
    return Survey(
        n_rows=len(block),
        sample=Sample.of(sample_size, _row_keys(block), replace(block, position=None)),
        ranges=ValueRanges(np.column_stack([[inputs.low, inputs.high], time_range])),
        targets=Moments.of(block.y, block.weights),
        counts=Parts(tuple(Counts.of(column_of(X, column)) for column in identifiers)),
        support=support.of_new_rows(X, without_base(block, loss).y) if support else None,
        catalogue=Catalogue.of(block, *series) if series else None,
    )
