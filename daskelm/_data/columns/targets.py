"""Check the targets and sample weights of a block of rows, and convert them to floats.

Solvers take the targets as a matrix of shape (n_rows, n_outputs). For classification it holds the
*class codes*: +1 in the column of the row's class, and -1 in the others. Two classes share a single
column, in which the second class is +1.

A `Block` holds the rows that one Dask task works on, and `Rows` is a lazy sequence of blocks.
"""

import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.columns import MAX_MAGNITUDE, find_columns
from daskelm._data.columns.moments import Moments
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._data.text.cells import fold_case
from daskelm._data.text.packed import as_arrow
from daskelm._errors import Remedy, UserError, first_few
from daskelm._math.arrays import Floats, Ints

_YES_NO_SPELLINGS = {"yes", "no", "y", "n", "true", "false", "1", "0"}
_MAX_CLASSES = 1000  # A target with more values is almost surely a quantity.
# Between these magnitudes, float32 can hold the sum of squares over a batch of rows.
MIN_FLOAT32_MAGNITUDE = 1e-18
_MAX_FLOAT32_MAGNITUDE = 1e17
# By chance, one target may be the sum of a few others, or of a geometric series. So a total must
# sum this many distinct values, each below this share of it.
_MIN_SUMMED_VALUES = 10
_MAX_SHARE_OF_A_SUM = 0.25


def check_weights(block: Block) -> Block:
    """Return the block with any sample weights as floats, which must be finite and not negative."""
    if block.sample_weight is None:
        return block
    weights = _as_floats(block.sample_weight, "sample_weight")
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise UserError(
            f"sample_weight is {weights[row]} in {block.place(row)}. Weights must be finite, "
            "and not negative."
        )
    return replace(block, sample_weight=weights)


def check_real_targets(block: Block) -> Block:
    """Return the block with its regression targets as a matrix of finite floats."""
    Y = _as_floats(block.y, "y").reshape(len(block), -1)
    is_valid = np.abs(Y) < MAX_MAGNITUDE
    if not is_valid.all():
        row, column = np.argwhere(~is_valid)[0]
        problem = "NaN" if np.isnan(Y[row, column]) else "infinity, or a value beyond 1e150,"
        where = f"column {column}, " if Y.shape[1] > 1 else ""
        raise UserError(f"The target y has {problem} in {where}{block.place(row)}.")
    return replace(block, y=Y)


def check_single_precision(block: Block) -> Block:
    """Return the block, unless float32 would overflow or underflow on its targets or weights."""
    root_weights = np.sqrt(block.weights)
    for name, values in (
        ("targets", block.y),
        ("weights", root_weights),
        ("weights", root_weights[:, None] * block.y),
    ):
        largest = np.abs(values).max(axis=0)
        too_small = (largest > 0) & (largest < MIN_FLOAT32_MAGNITUDE)
        if (too_small | (largest > _MAX_FLOAT32_MAGNITUDE)).any():
            raise UserError(
                f"The {name} in block {block.index} are too large or too small for float32.",
                "Rescale them, or use `dtype='float64'`.",
            )
    return block


def matched_targets(rows: Rows, names: tuple[str, ...]) -> Rows:
    """Return the rows with their targets in the order of a model's ``names``, if they have any."""
    if not names or not rows.target_names or rows.target_names == names:
        return rows
    positions = find_columns(names, rows.target_names, "The target")
    return replace(rows.apply(_select_targets, positions), target_names=names)


def _select_targets(block: Block, positions: list[int]) -> Block:
    return block if np.ndim(block.y) == 1 else replace(block, y=np.asarray(block.y)[:, positions])


def check_labels(block: Block) -> Block:
    """Return the block with its class labels in a flat array, of either text or whole numbers."""
    y = np.asarray(block.y).ravel()
    is_missing = pd.isna(y)
    if is_missing.any():
        raise UserError(
            f"The target y has NaN, or no label, in {block.place(is_missing.argmax())}."
        )
    if y.dtype.kind in "OT":  # These are Python objects, or NumPy's variable-width strings.
        y = y.astype(object, copy=False)
        content = pd.api.types.infer_dtype(y)
        if content.startswith("mixed") and content != "mixed-integer-float":
            raise UserError("Unknown label type: y mixes text with other values. Use one type.")
        if content != "string":
            y = np.array(y.tolist())
    if y.dtype.kind == "f":
        is_whole = np.isfinite(y) & (y == np.floor(y))
        if not is_whole.all():
            row = is_whole.argmin()
            raise UserError(
                f"Unknown label type: continuous. y has {y[row]} in {block.place(row)}; classes "
                "are whole numbers or text, without infinity. Other targets need regression."
            )
    return replace(block, y=y)


@dataclass(frozen=True)
class Classes:
    """The sorted class labels, each with a weight. The classes of two blocks of rows add up.

    While rows are being counted, a class's weight is the total weight of its rows. In the result of
    `Labelling.classes`, it is the factor by which each of those rows' weights is multiplied.
    """

    labels: np.ndarray
    weights: Floats

    @classmethod
    def of(cls, y: np.ndarray, weights: Floats) -> "Classes":
        """Return the distinct labels, each with the total weight of its rows."""
        row_classes, labels = pd.factorize(y, sort=True)
        if y.dtype.kind in "OUT":
            # Texts that differ only in Unicode form are one class, which keeps the first of them.
            merged, _ = pd.factorize(np.array(list(map(_to_nfc, labels)), object))
            row_classes = merged[row_classes]
            labels = labels[np.unique(merged, return_index=True)[1]]
        if len(labels) > _MAX_CLASSES:
            raise UserError(
                f"The target has more than {_MAX_CLASSES} classes, which is the limit.",
                Remedy(
                    python="For a quantity, use ELMRegressor.",
                    command="For a quantity, pass --task regression.",
                ),
            )
        return cls(np.asarray(labels, y.dtype), np.bincount(row_classes, weights))

    def __add__(self, other: "Classes") -> "Classes":
        if (self.labels.dtype.kind in "OUS") != (other.labels.dtype.kind in "OUS"):
            raise UserError("Some class labels are text and others are not. Use one type.")
        return Classes.of(
            join_labels(self.labels, other.labels), np.r_[self.weights, other.weights]
        )

    @property
    def n_outputs(self) -> int:
        """The number of columns of class codes."""
        return len(self.labels) if len(self.labels) > 2 else 1

    def index(self, y: np.ndarray) -> Ints:
        """Return each label's position among the classes, or -1 for a label that is not a class."""
        classes = list(enumerate(self.labels.tolist()))
        exact = {label: position for position, label in classes}
        normalised = {_to_nfc(label): position for position, label in classes} | exact
        rows, labels = pd.factorize(y)
        positions = [
            exact.get(label, normalised.get(_to_nfc(label), -1)) for label in labels.tolist()
        ]
        return np.array(positions, int)[rows]

    def warn_of_spellings(self) -> None:
        """Warn if some classes look like one class in several spellings, such as "Yes" and "1"."""
        texts = list(map(str, self.labels.tolist()))
        are_answers = len(texts) > 2 and {text.lower() for text in texts} <= _YES_NO_SPELLINGS
        if are_answers or len(fold_case(as_arrow(texts)).unique()) < len(texts):
            warnings.warn(
                f"The labels {first_few(list(map(repr, texts)))} are {len(texts)} classes. If some "
                "mean the same, spell them alike.",
                stacklevel=2,
            )

    def codes(self, index: Ints) -> Floats:
        """Return the class codes, of shape (n_rows, n_outputs), for positions among the classes."""
        coded_classes = np.arange(len(self.labels)) if len(self.labels) > 2 else 1
        return np.where(index[:, None] == coded_classes, 1.0, -1.0)

    def recoding(self, superset: "Classes") -> tuple[Floats, Floats]:
        """Return a matrix and an offset that turn these class codes into those of ``superset``.

        The new codes are ``codes @ matrix + offset``. The matrix has shape (n_outputs,
        superset.n_outputs), and the offset has shape (superset.n_outputs,).
        """
        new_codes = superset.codes(superset.index(self.labels))
        if len(self.labels) == 2:
            return (new_codes[1:] - new_codes[:1]) / 2, new_codes.mean(axis=0)
        one_hot = (new_codes + 1) / 2
        return one_hot, one_hot.sum(axis=0) - 1


def join_labels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Concatenate labels. NumPy alone would round a mix of int64 and uint64 labels to floats."""
    if {first.dtype.kind, second.dtype.kind} == {"i", "u"}:
        return pd.Index(first.tolist() + second.tolist()).to_numpy()
    return np.concatenate([first, second])


def _to_nfc(label: Any) -> Any:
    """Return a text label in Unicode's normal form NFC, and any other label unchanged."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


@dataclass(frozen=True)
class Labelling:
    """The settings that only a classification has.

    Attributes
    ----------
    class_weight : dict, "balanced" or None
        The weight of each class, as in scikit-learn.
    known
        Labels that are classes even if no row has them, such as those given to ``partial_fit``.
    """

    class_weight: Any = None
    known: np.ndarray | None = None

    def classes(self, counted: Classes) -> Classes:
        """Return the counted and the known classes, each with the factor on its rows' weights.

        ``counted`` has the classes that occur in the rows, each with its total sample weight.
        """
        if self.known is not None:
            counted += Classes.of(self.known, np.zeros(len(self.known)))
        labels = counted.labels.tolist()
        if len(labels) < 2:
            raise UserError(f"y has only one class, {labels[0]!r}; classification needs two.")
        counted.warn_of_spellings()
        if isinstance(self.class_weight, str):
            return Classes(counted.labels, counted.weights.mean() / counted.weights)
        factors = self.class_weight or {}
        # A weight for an unknown class is harmless, unless a real class is left without one.
        unknown = factors.keys() - labels
        if unknown and set(labels) - factors.keys():
            raise UserError(f"class_weight names {unknown.pop()!r}, but the classes are {labels}.")
        return Classes(counted.labels, np.array([factors.get(label, 1) for label in labels], float))


def class_codes(block: Block, classes: Classes) -> Block:
    """Return the block with class codes for labels, and class weights in its sample weights."""
    row_classes = classes.index(block.y)
    is_unknown = (row_classes < 0) & (block.weights > 0)
    if is_unknown.any():
        row = int(is_unknown.argmax())
        raise UserError(
            f"y has {block.y.item(row)!r}, which is not a known class, in {block.place(row)}."
        )
    weights = block.sample_weight
    if (classes.weights != 1).any():
        weights = block.weights * classes.weights[row_classes]
    return replace(block, y=classes.codes(row_classes), sample_weight=weights)


def _as_floats(values: Any, name: str) -> Floats:
    """Return an array of floats, with NaN for missing values, or raise a `UserError`."""
    try:
        values = np.asarray(values)
        if values.dtype.kind in "cMm":
            raise UserError(f"Complex data not supported, nor times: {values.dtype}")
        if values.dtype.kind == "O":
            values = np.where(pd.isna(values), np.nan, values)
        return values.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must hold real numbers ({error}).") from error


def describe_row_of_totals(moments: Moments, samples: Sequence[Floats] | Floats) -> str | None:
    """Return a sentence that names a target which is the sum of all the others, if there is one.

    ``moments`` are those of all rows' targets, and ``samples`` has some values of each output.
    """
    totals = moments.mean * moments.count
    farthest = np.where(totals < 0, moments.low, moments.high)
    for output in np.flatnonzero(np.isclose(2 * farthest, totals, atol=0) & (totals != 0)).tolist():
        target = farthest[output]
        shares = np.unique(samples[output]) / target
        others = shares[~np.isclose(shares, 1)]
        if len(others) >= _MIN_SUMMED_VALUES and others.max() < _MAX_SHARE_OF_A_SUM:
            return f"The target {target:.12g} is the sum of all the others, as in a row of totals"
    return None
