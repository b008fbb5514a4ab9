"""Whether a table's equal rows are copies of one observation, or coincidences.

A copy must not judge its original. But where inputs and targets take few values, rows are equal by
chance, as new rows will be; holding out all that are equal would hold out a cell's every "yes".
"""

from dataclasses import dataclass

import numpy as np

from daskelm._data.columns.columns import Columns
from daskelm._data.rows.block import Block
from daskelm._data.scan.scan import TARGET_BITS, Scan
from daskelm._math.arrays import Floats, Ints, dense

# Shares of the rows that repeat an earlier one. Below the first it matters little what they are,
# and below the second they hardly sway a penalty.
_NEGLIGIBLE, _MANY = 0.02, 0.05
_MIXED = 0.2  # of the repeats; copies have a few, where inputs happen to meet
_BY_CHANCE = 0.5  # of the pairs of equal inputs; columns are seldom quite independent
HEAVIEST = 0.1  # of the rows, which is half a fold; so common a row is sure to recur
_MOST_COLUMNS = 64  # that are asked; more could only make a coincidence less likely


@dataclass(frozen=True)
class Repeats:
    share: float = 0.0
    coincide: bool = False
    several_targets: bool = False  # whether equal inputs often come with different targets

    @classmethod
    def of(cls, scan: Scan | None, columns: Columns) -> "Repeats":
        if scan is None or scan.pairs is None:
            return cls()
        keys, counts = scan.pairs.keys, scan.pairs.repeats
        inputs, targets = np.divmod(keys, np.uint64(1 << TARGET_BITS))
        mixed, discrete = _counts(inputs) > 1, _counts(targets) > 1
        if (share := float(1 - 1 / counts.mean())) < _NEGLIGIBLE:
            coincide = False
        elif counts.max() > HEAVIEST * scan.n_rows:
            coincide = True
        elif np.average(mixed, weights=counts - 1) > _MIXED:
            coincide = bool(np.average(discrete, weights=counts - 1) > 0.5)
        else:
            coincide = _inputs_meet_by_chance(scan, columns)
        return cls(share, coincide, bool(mixed.mean() > _MANY))

    @property
    def many_copies(self) -> bool:
        return not self.coincide and self.share >= _MANY


def _inputs_meet_by_chance(scan: Scan, columns: Columns) -> bool:
    """Whether independent columns with these values would repeat about as often."""
    assert scan.inputs is not None
    X, counts = columns.read(Block(scan.inputs.X)).X, scan.inputs.repeats
    expected = np.full(len(counts), float(scan.n_rows))
    for values in np.nan_to_num(dense(X[:, :_MOST_COLUMNS])).T:
        # A measurement that no other row has would not recur. A level or a whole number would.
        known = (_counts(values) > 1) | (values % 1 == 0)
        expected *= known * _counts(values, counts) / counts.sum()
    return bool(counts @ expected > _BY_CHANCE * counts @ (counts - 1))


def _counts(values: Floats | Ints, weights: Floats | None = None) -> Floats:
    """How often each one's value occurs."""
    index = np.unique(values, return_inverse=True)[1]
    return np.bincount(index, weights)[index]
