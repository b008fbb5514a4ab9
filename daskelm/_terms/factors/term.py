"""Fitted factor neurons."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskelm._data.codes.axes import Axis, encode
from daskelm._data.columns.columns import Columns
from daskelm._math.arrays import Floats, Ints, Matrix, spans

Link = tuple[int, int]  # two axes whose vectors are multiplied
BATCH_ROWS = 8192  # whose vectors stay in the cache


def parts(tables: Sequence[Floats], links: Sequence[Link], codes: Ints) -> tuple[Floats, Floats]:
    """Some rows' summed effects and their summed products, each with a column per output."""
    effects, products = np.zeros((2, codes.shape[1], tables[0].shape[1]))
    for rows in spans(codes.shape[1], BATCH_ROWS):
        effects[rows], products[rows] = parts_of(vectors_of(tables, codes[:, rows]), links)
    return effects, products


def vectors_of(tables: Sequence[Floats], codes: Ints) -> list[Floats]:
    return [table.take(own, axis=0) for table, own in zip(tables, codes, strict=True)]


def parts_of(vectors: Sequence[Floats], links: Sequence[Link]) -> tuple[Floats, Floats]:
    """As `parts`, from each axis's vectors of the rows."""
    effects, products = np.zeros((2, *vectors[0].shape[:2]))
    for own in vectors:
        effects += own[..., 0]
    for a, b in links:
        products += np.einsum("ijk,ijk->ij", vectors[a][..., 1:], vectors[b][..., 1:], dtype=float)
    return effects, products


@dataclass(frozen=True)
class Factors:
    """``unit * (the effects of a row's levels + the products of its linked levels' vectors)``.

    Each axis has a table, by code and output, of an effect and then a vector if it is linked.
    """

    axes: tuple[Axis, ...]
    tables: tuple[Floats, ...]
    links: tuple[Link, ...]
    unit: Floats

    def __call__(self, X: Matrix, values: Floats | None = None) -> Floats:
        effects, products = parts(self.tables, self.links, encode(self.axes, X, values))
        return self.unit * (effects + products)

    @property
    def pairs(self) -> tuple[tuple[int, int], ...]:
        """The pairs of columns that have factors."""
        return tuple((self.axes[a].column, self.axes[b].column) for a, b in self.links)

    @property
    def rank(self) -> int:
        return max(table.shape[2] for table in self.tables) - 1

    @property
    def reads(self) -> dict[int, float]:
        columns = [axis.column for axis in self.axes]
        return {column: columns.count(column) / len(columns) for column in columns}

    def facts(self, columns: Columns) -> dict[str, Any]:
        pairs = [[columns.name(column) for column in pair] for pair in self.pairs]
        linked = {column for pair in self.pairs for column in pair}
        alone = [columns.name(column) for column in self.reads if column not in linked]
        texts = [f"rank {self.rank} for {', '.join(map(' x '.join, pairs))}"] * bool(pairs)
        texts += [f"an effect per level of {', '.join(alone)}"] * bool(alone)
        return {
            "name": "Factor neurons",
            "text": "; ".join(texts),
            "weights": sum(table.size for table in self.tables),
            "nonzero_weights": sum(int(np.count_nonzero(table)) for table in self.tables),
            "pairs": pairs,
            "rank": self.rank,
        }
