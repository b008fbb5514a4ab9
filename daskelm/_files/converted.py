"""The zarr store that ``daskelm convert`` writes: one matrix, with its names and levels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import zarr

from daskelm._arrays import dense
from daskelm._columns.columns import Columns
from daskelm._columns.encoders import Category
from daskelm._columns.kinds import fit_encoder
from daskelm._columns.kinds import levels as find_levels
from daskelm._columns.scan import survey
from daskelm._columns.targets import check_weights
from daskelm._errors import UserError
from daskelm._files.datasets import Arrays, Dataset, Selection, Table
from daskelm._files.outputs import STORE_FORMAT, ZarrWriter
from daskelm._files.task import Style, restyle
from daskelm._rows import stores
from daskelm._rows.block import Block, Parts
from daskelm._rows.blocking import block_edges, block_rows
from daskelm._rows.rows import Rows


def open_store(path: str) -> Dataset:
    """Any zarr group; one of ours that has column names is a table."""
    group = stores.open_group(path)
    arrays = dict(group.arrays())
    about: Any = group.attrs.get(stores.MARK)
    if about is None:
        if any(stores.MARK in array.attrs for array in arrays.values()):
            raise UserError(f"{path} was not written to the end. Convert it again.")
        return Arrays(path, arrays)
    if about["format"] > STORE_FORMAT:
        raise UserError(f"{path} is in store format {about['format']}. Upgrade daskelm to read it.")
    if lost := set(about["arrays"]) - arrays.keys():
        raise UserError(f"{path} has lost its array {lost.pop()!r}. Copy or convert it again.")
    if about.get("columns") is None:
        return Arrays(path, arrays)
    arrays = {name: stores.checked(arrays[name]) for name in about["arrays"]}
    X = arrays["X"]
    n_rows, layout = X.shape[0], _Layout(arrays, about["columns"], about["levels"])
    edges = block_edges(np.r_[0 : n_rows : X.chunks[0], n_rows], block_rows(n_rows, 8 * X.shape[1]))
    blocks = [[_Span(layout, int(a), int(b - a))] for a, b in pairwise(edges)]
    names = about["columns"]
    defaults = Selection(tuple(names.get("y", ())), next(iter(names.get("weight", ())), None))
    columns = tuple(name for own in names.values() for name in own)
    return Table(
        path, columns, blocks, lambda: str([stores.identity(a) for a in arrays.values()]), defaults
    )


@dataclass(frozen=True)
class _Layout:
    arrays: dict[str, zarr.Array]
    columns: dict[str, list[str]]  # the names of each array's columns
    levels: dict[str, list[Any]]  # for columns that hold positions in this list


@dataclass(frozen=True)
class _Span:
    layout: _Layout
    start: int
    n_rows: int

    def read(self, columns: Sequence[str]) -> pa.Table:
        content: dict[str, Any] = {}
        for key, names in self.layout.columns.items():
            if not set(names).isdisjoint(columns):
                values = stores.read_rows(
                    self.layout.arrays[key], self.start, self.start + self.n_rows
                )
                content |= dict(zip(names, values.reshape(self.n_rows, -1).T, strict=True))
        for name in self.layout.levels.keys() & set(columns):
            codes = np.nan_to_num(content[name], nan=-1).astype(np.int32)
            content[name] = pd.Categorical.from_codes(codes, self.layout.levels[name])
        return pa.table({name: content[name] for name in columns})


def convert(rows: Rows, chosen: Selection, style: Style | None, path: Path) -> int:
    """Write the rows as a store, and return their number."""
    columns, levels = Columns.of(rows, allow_missing=True), {}
    if rows.names is not None:
        for index, tally in enumerate(rows.reduce("scan", _tally, columns).items):
            encoder = fit_encoder(tally, 0.0, 0.0, 1.0)
            if isinstance(encoder, Category):
                levels[tally.name] = [level.text for level in find_levels(tally) if level.text]
                encoder = replace(encoder, levels=(*levels[tally.name], ""))
            columns.encoders[index] = encoder
    labels: dict[Any, int] = {}
    with ZarrWriter(path, "data") as writer:
        for block in rows.apply(check_weights).stream("convert", _encode, columns, style):
            y = block.y
            if isinstance(y, pd.Series):  # labels, numbered as they turn up
                labels |= {
                    x: len(labels) + i
                    for i, x in enumerate(sorted(set(y.dropna()) - labels.keys()))
                }
                y = y.map(labels).to_numpy(float, na_value=np.nan)
            writer.append({"X": block.X, "y": y, "weight": block.sample_weight})
        if rows.names is not None:
            names = {
                "X": rows.names,
                "y": chosen.targets,
                "weight": [chosen.weight] * bool(chosen.weight),
            }
            levels |= {chosen.targets[0]: list(labels)} if labels else {}
            writer.about |= {"columns": {k: v for k, v in names.items() if v}, "levels": levels}
        return writer.n_rows


def _tally(block: Block, columns: Columns) -> Parts | None:
    return survey(replace(block, sample_weight=None), columns)[1]


def _encode(block: Block, columns: Columns, style: Style | None) -> Block:
    X = dense(columns.read(block).X)
    for index, category in columns.categories.items():
        X[X[:, index] == len(category.levels) - 1, index] = np.nan
    y = block.y
    if style is not None and isinstance(y, pd.DataFrame):
        labelled = style in ("text", "boolean")
        y = restyle(block, style if labelled else "quantity")
        y = y.iloc[:, 0] if labelled else y.to_numpy()[:, 0 if y.shape[1] == 1 else slice(None)]
    return replace(block, X=X, y=y)
