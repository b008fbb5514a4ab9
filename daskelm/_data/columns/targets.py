"""Targets and weights as the kernels want them: a float matrix and a float vector."""

import unicodedata
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.columns import find
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._errors import Remedy, UserError
from daskelm._math.arrays import Floats, Ints

MOST_CLASSES = 1000
_SINGLE_RANGE = 1e-18, 1e17  # whose squares, summed over a batch, float32 holds


def check_weights(block: Block) -> Block:
    if block.sample_weight is None:
        return block
    weight = _floats(block.sample_weight, "sample_weight")
    if len(bad := np.flatnonzero(~(np.isfinite(weight) & (weight >= 0)))):
        raise UserError(
            f"sample_weight is {weight[bad[0]]} in {block.place(bad[0])}. Weights must be finite, "
            "and not negative."
        )
    return replace(block, sample_weight=weight)


def real_targets(block: Block) -> Block:
    Y = _floats(block.y, "y").reshape(len(block), -1)
    if not (np.abs(Y) < 1e150).all():
        row, column = np.argwhere(~(np.abs(Y) < 1e150))[0]
        problem = "NaN" if np.isnan(Y[row, column]) else "infinity, or a value beyond 1e150,"
        where = f"column {column}, " if Y.shape[1] > 1 else ""
        raise UserError(f"The target y has {problem} in {where}{block.place(row)}.")
    return replace(block, y=Y)


def check_single_precision(block: Block) -> Block:
    """Refuse targets and weights whose products float32 would turn into infinity or zero."""
    root = np.sqrt(block.weights)
    for name, values in (
        ("targets", block.y),
        ("weights", root),
        ("weights", root[:, None] * block.y),
    ):
        sizes = np.abs(values).max(axis=0)
        if ((sizes > _SINGLE_RANGE[1]) | ((sizes > 0) & (sizes < _SINGLE_RANGE[0]))).any():
            raise UserError(
                f"The {name} in block {block.index} are too large or too small for float32.",
                "Rescale them, or use `dtype='float64'`.",
            )
    return block


def matched_targets(rows: Rows, names: tuple[str, ...]) -> Rows:
    """Have the rows' targets come in a model's order, where both have names."""
    if not names or not rows.target_names or rows.target_names == names:
        return rows
    positions = find(names, rows.target_names, "The target")
    return replace(rows.apply(_select_targets, positions), target_names=names)


def _select_targets(block: Block, positions: list[int]) -> Block:
    return block if np.ndim(block.y) == 1 else replace(block, y=np.asarray(block.y)[:, positions])


def labels(block: Block) -> Block:
    """Check that the targets are class labels, and put them in a flat array."""
    y = np.asarray(block.y).ravel()
    if len(missing := np.flatnonzero(pd.isna(y))):
        raise UserError(f"The target y has NaN, or no label, in {block.place(missing[0])}.")
    if y.dtype.kind in "OT":
        kind = pd.api.types.infer_dtype(y.astype(object, copy=False))
        if kind.startswith("mixed") and kind != "mixed-integer-float":
            raise UserError("Unknown label type: y mixes text with other values. Use one type.")
        y = y.astype(object, copy=False) if kind == "string" else np.array(y.tolist())
    if y.dtype.kind == "f" and len(bad := np.flatnonzero(~np.isfinite(y) | (y != np.floor(y)))):
        raise UserError(
            f"Unknown label type: continuous. y has {y[bad[0]]} in {block.place(bad[0])}; classes "
            "are whole numbers or text, without infinity. Other targets need regression."
        )
    return replace(block, y=y)


@dataclass(frozen=True)
class Classes:
    """Sorted labels, with the weight that each carries in the data or is given."""

    labels: np.ndarray
    weights: Floats

    @classmethod
    def of(cls, y: np.ndarray, weights: Floats) -> "Classes":
        index, distinct = pd.factorize(y, sort=True)
        if y.dtype.kind in "OUT":  # spellings that differ in Unicode's form alone are one class
            joined, _ = pd.factorize(np.array(list(map(_composed, distinct)), object))
            index, distinct = joined[index], distinct[np.unique(joined, return_index=True)[1]]
        if len(distinct) > MOST_CLASSES:
            raise UserError(
                f"The target has more than {MOST_CLASSES} classes, which is the limit.",
                Remedy(
                    "For a quantity, use ELMRegressor.", "For a quantity, pass --task regression."
                ),
            )
        return cls(np.asarray(distinct, y.dtype), np.bincount(index, weights))

    def __add__(self, other: "Classes") -> "Classes":
        if (self.labels.dtype.kind in "OUS") != (other.labels.dtype.kind in "OUS"):
            raise UserError("Some class labels are text and others are not. Use one type.")
        return Classes.of(
            join_labels(self.labels, other.labels), np.r_[self.weights, other.weights]
        )

    @property
    def n_outputs(self) -> int:
        return len(self.labels) if len(self.labels) > 2 else 1

    def index(self, y: np.ndarray) -> Ints:
        """Each label's position, or -1 for a label that is not a class."""
        rows, distinct = pd.factorize(y)
        own = list(enumerate(self.labels.tolist()))
        position = {_composed(label): i for i, label in own} | {label: i for i, label in own}
        found = [position.get(x, position.get(_composed(x), -1)) for x in distinct.tolist()]
        return np.array(found, int)[rows]

    def codes(self, index: Ints) -> Floats:
        """-1 and +1, in a column per class; two classes share one column."""
        columns = np.arange(len(self.labels)) if len(self.labels) > 2 else np.ones(1)
        return np.where(index[:, None] == columns, 1.0, -1.0)

    def recoding(self, wider: "Classes") -> tuple[Floats, Floats]:
        """The matrix and offset that turn these codes into those of a superset of classes."""
        new = wider.codes(wider.index(self.labels))
        if len(self.labels) == 2:
            return (new[1:] - new[:1]) / 2, new.mean(axis=0)
        return (new + 1) / 2, (new + 1).sum(axis=0) / 2 - 1


def join_labels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    both = np.concatenate([first, second])
    if {first.dtype.kind, second.dtype.kind} == {"i", "u"} and both.dtype.kind == "f":
        whole = [*first.tolist(), *second.tolist()]  # NumPy would round them
        return np.array(whole, np.int64 if max(whole) < 2**63 else np.uint64)
    return both


def _composed(label: Any) -> Any:
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


@dataclass(frozen=True)
class Labelling:
    """What makes a fit a classification: class weights, and classes that are known to exist."""

    class_weight: Any = None
    known: np.ndarray | None = None

    def classes(self, found: Classes) -> Classes:
        """All classes, with the factor on the weight of their rows."""
        if self.known is not None:
            found = found + Classes.of(self.known, np.zeros(len(self.known)))
        labels = found.labels.tolist()
        if len(labels) < 2:
            raise UserError(f"y has only one class, {labels[0]!r}; classification needs two.")
        if isinstance(self.class_weight, str):
            return replace(found, weights=found.weights.mean() / found.weights)
        given = self.class_weight or {}
        if (strangers := given.keys() - set(labels)) and set(labels) - given.keys():
            raise UserError(
                f"class_weight names {strangers.pop()!r}, but the classes are {labels}."
            )
        return replace(found, weights=np.array([given.get(label, 1.0) for label in labels], float))


def class_codes(block: Block, classes: Classes) -> Block:
    """Code the labels, and multiply each row's weight by that of its class."""
    index = classes.index(block.y)
    if len(unknown := np.flatnonzero((index < 0) & (block.weights > 0))):
        label = block.y[unknown[:1]].tolist()[0]
        raise UserError(
            f"y has {label!r}, which is not a known class, in {block.place(unknown[0])}."
        )
    weight = (
        block.sample_weight
        if (classes.weights == 1).all()
        else block.weights * classes.weights[index]
    )
    return replace(block, y=classes.codes(index), sample_weight=weight)


def _floats(values: Any, name: str) -> Floats:
    try:
        values = np.asarray(values)
        if values.dtype.kind in "cMm":
            raise UserError(f"Complex data not supported, nor times: {values.dtype}")
        if values.dtype.kind == "O":
            values = np.where(pd.isna(values), np.nan, values)
        return values.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must hold real numbers ({error}).") from error
