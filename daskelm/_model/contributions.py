"""Each column's part in the gap between a row's score and that of a reference row."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from daskelm._data.codes.axes import encode
from daskelm._data.columns.encoders import Boolean
from daskelm._math.arrays import Bools, Floats, Ints, Matrix, dense, spans
from daskelm._model.predictor import Predictor
from daskelm._model.shapley import shapley
from daskelm._terms.base import Term
from daskelm._terms.dense.contributions import dense_shares
from daskelm._terms.tiles.term import Tiles, Tilings

_MOST_ROWS, _MOST_CELLS = 256, 2**18  # at once, and of those rows' shares; both stay in the cache


@dataclass(frozen=True)
class Contributions:
    predictor: Predictor

    def __call__(self, X: Matrix, offsets: Floats | None = None) -> Floats:
        """With axes of rows, outputs and columns. A last column has the base, with any offset."""
        n_outputs, width = len(self._base), self.predictor.dense.layer.inputs.width
        result = np.empty((X.shape[0], n_outputs, X.shape[1] + 1))
        result[..., -1] = self._base if offsets is None else self._base + offsets[:, None]
        for run in spans(
            len(result), int(np.clip(_MOST_CELLS // (n_outputs * width), 1, _MOST_ROWS))
        ):
            rows = dense(X[run]).astype(float)
            result[run, :, :-1] = _adding_up(
                self._supported(rows), self.predictor(rows) - self._base
            )
        return result

    @cached_property
    def reference(self) -> Floats:
        """The mean of each number and time, and the commonest level of anything else."""
        inputs, support = self.predictor.dense.layer.inputs, self.predictor.support
        row, numbers = np.zeros(inputs.columns.count), inputs.layout.numbers
        means = inputs.centre + inputs.mean / np.where(inputs.gain > 0, inputs.gain, 1)
        row[numbers] = np.nan_to_num(means[: len(numbers)])
        for column, encoder in inputs.columns.encoders.items():
            row[column] = row[column].round() if isinstance(encoder, Boolean) else row[column]
        for column, low, high in zip(*support.unsupported, strict=True) if support else ():
            if low < row[column] < high:  # where no rows were, the terms mean nothing
                row[column] = low if row[column] - low < high - row[column] else high
        return row

    @cached_property
    def _base(self) -> Floats:
        return self.predictor(self.reference[None])[0]

    def _supported(self, X: Floats) -> Floats:
        """A row that is scored by stand-ins gets the same mean of their shares."""
        shares, support = self._shares(X, X), self.predictor.support
        if support and len(beyond := support.beyond(X)):
            moved, weights = support.stand_ins(X[beyond])
            parts = np.array([self._shares(X[beyond], values) for values in moved])
            shares[beyond] = np.einsum("ij,ijkl->jkl", weights, parts)
        return shares

    def _shares(self, X: Floats, values: Floats) -> Floats:
        shares = dense_shares(self.predictor.dense, X, values, self.reference)
        for term in self.predictor.terms:
            if isinstance(term, Tiles):
                codes, usual = encode(term.axes, X, values), encode(term.axes, self.reference[None])
                parts = [(own.columns, partial(own, codes, usual)) for own in self._groups]
            else:
                columns = sorted(term.reads)
                parts = [(columns, partial(_blended, term, columns, X, values, self.reference))]
            for columns, score in parts:
                if columns:
                    shares[:, :, columns] += np.moveaxis(shapley(score, len(columns)), 0, -1)
        return shares

    @cached_property
    def _groups(self) -> "list[_Group]":
        tiles = next(term for term in self.predictor.terms if isinstance(term, Tiles))
        tilings, by_columns = tiles.tilings, defaultdict(list)
        for index, cuts in enumerate(tilings.cuts.tolist()):
            by_columns[frozenset(tiles.axes[cut[0]].column for cut in cuts if cut[1])].append(index)
        return [_Group.of(tiles, sorted(columns), own) for columns, own in by_columns.items()]


@dataclass(frozen=True)
class _Group:
    """The tilings that read the same few columns, renumbered to take only those ``axes``."""

    tiles: Tiles
    tilings: Tilings
    columns: list[int]
    axes: Ints
    places: Ints  # of each axis's column among the columns

    @classmethod
    def of(cls, tiles: Tiles, columns: list[int], kept: list[int]) -> "_Group":
        whole = tiles.tilings
        cuts, used = whole.cuts[kept], whole.cuts[kept, :, 1] > 0
        axes = np.unique(cuts[used, 0])
        cuts[..., 0] = used * np.searchsorted(axes, cuts[..., 0])
        own = replace(whole, cuts=cuts, masks=whole.masks[kept], starts=whole.starts[[*kept, -1]])
        places = np.searchsorted(columns, [tiles.axes[index].column for index in axes])
        return cls(tiles, own, columns, axes, places)

    def __call__(self, codes: Ints, usual: Ints, blends: Bools) -> Floats:
        own = blends.T[self.places, :, None]
        mixed = np.where(own, codes[self.axes, None], usual[self.axes, None])
        mixed = np.ascontiguousarray(mixed.reshape(len(self.axes), -1))
        self.tilings.look_up(
            mixed, self.tiles.weights, scores := np.zeros((len(self.tiles.weights), mixed.shape[1]))
        )
        return self.tiles.unit * scores.T.reshape(len(blends), codes.shape[1], -1)


def _blended(
    term: Term, columns: list[int], X: Floats, values: Floats, reference: Floats, blends: Bools
) -> Floats:
    """Any term's scores, with some of the columns that it reads set to the reference."""
    own = np.ones((len(blends), len(reference)), bool)
    own[:, columns] = blends
    return np.array(
        [term(*(np.where(kept, part, reference) for part in (X, values))) for kept in own]
    )


def _adding_up(shares: Floats, gaps: Floats) -> Floats:
    """Take from the shares what the targets' limits have cut off the scores, and any rounding.

    The columns that push the score that way give it up, each in proportion to its push.
    """
    excess = shares.sum(axis=-1, keepdims=True) - gaps[..., None]
    pushes = np.abs(shares) * (np.sign(shares) == np.sign(excess))
    pushes = np.where(pushes.sum(axis=-1, keepdims=True) >= np.abs(excess), pushes, np.abs(shares))
    return shares - excess * pushes / pushes.sum(axis=-1, keepdims=True).clip(1e-300)
