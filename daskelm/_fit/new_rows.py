"""The first passes of an update: the new levels, and then a sample and the ranges of the rows."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from daskelm._data.codes.axes import Axis, column_of
from daskelm._data.codes.growth import Growth
from daskelm._data.codes.identifiers import Counts, Identifiers
from daskelm._data.columns import targets
from daskelm._data.columns.columns import Columns, flat_cells
from daskelm._data.columns.encoders import Category
from daskelm._data.columns.fingerprints import example_keys
from daskelm._data.columns.levels import UNSEEN
from daskelm._data.rows.block import Block, Parts, Sums
from daskelm._data.rows.hashing import hash_rows, mix
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.kinds import levels
from daskelm._data.scan.sample import Sample
from daskelm._data.scan.scan import require_rows
from daskelm._data.scan.tally import MOST_LEVELS, Tally
from daskelm._data.text.cells import Cells
from daskelm._data.text.packed import Texts, as_arrow
from daskelm._errors import UserError
from daskelm._fit.prepare import offsets
from daskelm._fit.prepare.table import TrainingTable
from daskelm._fit.settings import Settings
from daskelm._math.arrays import Floats, dense
from daskelm._math.losses.base import Loss
from daskelm._math.losses.logistic import OffsetLogLoss
from daskelm._model.model import Model
from daskelm._model.support import Support
from daskelm._terms.dense.layer import Features
from daskelm._terms.factors.term import Factors
from daskelm._terms.levels.series import Catalogue
from daskelm._terms.tiles.term import Tiles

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
    """``rows`` are as a solver reads them, for ``loss``. ``features`` know their levels."""

    rows: Rows
    loss: Loss
    features: Features
    survey: Survey
    growth: Growth

    @classmethod
    def of(cls, model: Model, rows: Rows, settings: Settings, columns: Columns) -> "NewRows":
        """After a pass. ``columns`` are those that `with_new_levels` gives."""
        features, loss = with_columns(model.features, columns), model.loss
        if model.classes and model.offset is not None:
            loss = OffsetLogLoss(loss.name)
        table = TrainingTable.of(rows, settings.layer, settings.labelling, features, loss)
        rows = features.read(table.rows).with_outputs(model.n_outputs)
        if model.classes:
            rows = rows.apply(_known_classes, model.classes)
            rows = rows if model.offset is None else rows.apply(offsets.restate, loss)
        rows = rows.apply(model.outlook.timeline.mark) if model.outlook else rows

        named = tuple(sorted({a.column for a in axes_of(model) if isinstance(a, Identifiers)}))
        size = int(np.clip(_SAMPLE_BYTES // (8 * columns.count), _FEWEST_SAMPLED, _SAMPLE_ROWS))
        series = None
        if model.outlook and model.memory and model.memory.levels:
            series = model.outlook.series, model.memory.levels.kept
        found = rows.reduce("survey", _survey, size, named, model.support, series)
        require_rows(found is not None or bool(rows.n_rows), found is not None)
        repeats = found.sample.repeats
        shares = repeats / repeats.sum() * found.n_rows / model.n_rows
        counts = dict(zip(named, found.counts.items, strict=True))
        growth = Growth(columns, found.sample.X, shares, found.ends.values[1], counts)
        return cls(rows, loss, features, found, growth)

    @property
    def sample(self) -> Block:
        """In random order. Equal rows are one, with their weight."""
        return self.survey.sample.block


def axes_of(model: Model) -> list[Axis]:
    return [axis for term in model.terms if isinstance(term, Tiles | Factors) for axis in term.axes]


def with_columns(features: Features, columns: Columns) -> Features:
    layer = features.layer
    return replace(features, layer=replace(layer, inputs=replace(layer.inputs, columns=columns)))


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
        with flat_cells(column := block.X.iloc[:, index]):
            new = category.read(column) == UNSEEN
        tally = None
        if new.any():
            tally = Tally.of_cells(
                columns.name(index), True, Cells.of(column[new]), block.weights[new]
            )
        tallies.append(tally)
    return Parts(tuple(tallies))


def _with_levels(category: Category, tally: Tally) -> Category:
    new = levels(replace(tally, verbatim=category.matching == "text"), category.cased).texts
    texts = pa.concat_arrays([as_arrow(category.levels), as_arrow(new)])[:MOST_LEVELS]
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
        support and support.of(X, block.y),
        series and Catalogue.of(block, *series),
    )
