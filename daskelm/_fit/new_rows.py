"""The first passes of an update: the new levels, and then a sample and the ranges of the rows."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa

from daskelm._data.codes.axes import Identifiers, column_of
from daskelm._data.codes.growth import Growth
from daskelm._data.codes.identifiers import Counts
from daskelm._data.columns import targets
from daskelm._data.columns.columns import Columns, refusing_non_scalars
from daskelm._data.columns.encoders import Category
from daskelm._data.columns.inputs import round_outwards
from daskelm._data.columns.levels import UNSEEN
from daskelm._data.offsets import with_base, without_base
from daskelm._data.rows.block import Block, Parts, Sums, total
from daskelm._data.rows.hashing import hash_rows, mix
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.kinds import rank_levels
from daskelm._data.scan.sample import Sample, example_keys
from daskelm._data.scan.scan import require_rows
from daskelm._data.scan.tally import MAX_LEVELS, Tally
from daskelm._data.table import TrainingTable
from daskelm._data.text.cells import Cells
from daskelm._data.text.packed import Texts, as_arrow
from daskelm._errors import UserError
from daskelm._fit.settings import Settings
from daskelm._math.arrays import Floats, dense
from daskelm._math.losses.base import Loss
from daskelm._model.model import Model
from daskelm._model.support import Support, column_ranges, widened
from daskelm._terms.levels.series import Catalogue
from daskelm._terms.levels.term import Levels

_SAMPLE_ROWS, _SAMPLE_BYTES, _FEWEST_SAMPLED = 10_000, 2**24, 500


@dataclass(frozen=True)
class Ends:
    """Lows above highs, of each column and then of the time."""

    values: Floats

    def __add__(self, other: "Ends") -> "Ends":
        lows, highs = np.stack([self.values, other.values], axis=1)
        return Ends(np.array([np.fmin(*lows), np.fmax(*highs)]))


@dataclass(frozen=True)
class Survey(Sums):
    """Of the rows that have weight. ``counts`` are for the columns of `identifiers`."""

    n_rows: int
    sample: Sample
    ends: Ends
    counts: Parts
    support: Support | None
    catalogue: Catalogue | None


@dataclass(frozen=True)
class NewRows:
    """The ``rows`` of an update as solvers read them, and what a pass has found in them."""

    rows: Rows
    survey: Survey
    growth: Growth

    @classmethod
    def of(cls, model: Model, rows: Rows, settings: Settings, columns: Columns) -> "NewRows":
        """Check and survey the rows, in one pass. ``columns`` come from `with_new_levels`."""
        rows = TrainingTable.of(rows, settings.labelling, model.loss, columns).rows
        rows = rows.apply(columns.read).with_outputs(model.n_outputs).apply(with_base)
        if model.classes:
            rows = rows.apply(_known_classes, model.classes)
        rows = rows.apply(model.outlook.timeline.mark) if model.outlook else rows

        named = tuple(sorted({a.column for a in model.coded_axes if isinstance(a, Identifiers)}))
        size = int(np.clip(_SAMPLE_BYTES // (8 * columns.count), _FEWEST_SAMPLED, _SAMPLE_ROWS))
        series = None
        if model.outlook and model.series_state:
            series = model.outlook.series, cast(Levels, model.series_state).memory.kept
        found = rows.reduce("survey", _survey, size, named, model.support, model.loss, series)
        require_rows(found is not None or bool(rows.n_rows), found is not None)
        repeats = found.sample.repeats
        shares = repeats / repeats.sum() * found.n_rows / model.n_rows
        counts = dict(zip(named, found.counts.items, strict=True))
        growth = Growth(columns, found.sample.X, shares, found.ends.values[1], counts)
        return cls(rows, found, growth)

    @property
    def sample(self) -> Block:
        """In random order. Equal rows are one, with their weight."""
        return self.survey.sample.block

    def columns_with_ranges(self, model: Model) -> Columns:
        """Return the columns with the new levels, and with the ranges that have moved on."""
        columns = self.growth.columns
        ranges, highs = columns.ranges.copy(), self.survey.ends.values[1]
        ranked = {axis.column for axis in model.coded_axes if axis.edges is not None}
        for column in filter(self.growth.has_moved_on, ranked):
            exact = np.array([[ranges[0, column]], [highs[column]]])
            is_time = columns[column].kind == "timestamp"  # A time's end is exact, as in a fit.
            ranges[1, column] = highs[column] if is_time else round_outwards(exact)[1, 0]
        return replace(columns, ranges=ranges)

    def support(self, model: Model) -> Support | None:
        """Return the support of the model's rows and these."""
        support = total(model.support, self.survey.support)
        if not (model.outlook and support and support.target_ranges is not None):
            return support
        # A forecast may go on rising. Its room is measured from the new targets alone.
        room = widened(column_ranges(self.sample.y), 1, support.hard_bounds)
        return replace(support, target_ranges=column_ranges(support.target_ranges, room))


def with_new_levels(columns: Columns, rows: Rows) -> Columns:
    """After a pass, if there are categories. New levels come last, and get no input."""
    if not columns.categories:
        return columns
    rows = columns.matched(rows).apply(targets.check_weights)
    found = rows.reduce("new levels", _unseen, columns)
    tallies = zip(columns.categories.items(), found.items, strict=True) if found else ()
    grown = {index: _with_levels(own, tally) for (index, own), tally in tallies if tally}
    return replace(columns, encoders=columns.encoders | grown) if grown else columns


def _unseen(block: Block, columns: Columns) -> Parts | None:
    if not (isinstance(block.X, pd.DataFrame) and len(block := block.weighted())):
        return None
    tallies = []
    for index, category in columns.categories.items():
        with refusing_non_scalars(column := block.X.iloc[:, index]):
            new = category.read(column) == UNSEEN
        tally = None
        if new.any():
            tally = Tally.of_cells(
                columns.name(index), True, Cells.of(column[new]), block.weights[new]
            )
        tallies.append(tally)
    return Parts(tuple(tallies))


def _with_levels(category: Category, tally: Tally) -> Category:
    new = rank_levels(
        replace(tally, declared_as_text=category.matching == "text"), category.case_sensitive
    ).texts
    texts = pa.concat_arrays([as_arrow(category.levels), as_arrow(new)])[:MAX_LEVELS]
    listed = isinstance(category.levels, tuple) and len(new) <= len(category.levels) < 1000
    return replace(category, levels=tuple(texts.to_pylist()) if listed else Texts.of(texts))


def _known_classes(block: Block, classes: targets.Classes) -> Block:
    try:
        return targets.class_codes(block, classes)
    except UserError as error:
        raise UserError(error.problem, "An update adds no class. Fit on all rows.") from None


def _survey(
    block: Block,
    size: int,
    identifiers: tuple[int, ...],
    support: Support | None,
    loss: Loss,
    series: tuple[tuple[int, ...], tuple[int, ...]] | None,
) -> Survey | None:
    if not len(block := block.weighted()):
        return None
    X, times = block.X, np.full(len(block), np.nan) if block.time is None else block.time
    keys = example_keys(hash_rows(X, 0), block.y, 0)
    for values in block.groups, block.time, block.offset:
        if values is not None:
            keys = mix(keys ^ np.ascontiguousarray(values).view(np.uint64), 0)
    if isinstance(X, np.ndarray):
        ends = np.array([np.fmin.reduce(X), np.fmax.reduce(X)], float)
    else:
        ends = np.vstack([dense(own(axis=0)).ravel() for own in (X.min, X.max)])
    return Survey(
        len(block),
        Sample.of(size, keys, replace(block, position=None)),
        Ends(np.column_stack([ends, [times.min(), times.max()]])),
        Parts(tuple(Counts.of(column_of(X, column)) for column in identifiers)),
        support and support.of_new_rows(X, without_base(block, loss).y),
        series and Catalogue.of(block, *series),
    )
