"""Keeping duplicate rows from validating each other.

Equal rows may be *copies* of one observation. A copy must not validate a model that was trained on
its original, so `FoldKeys` puts equal rows into the same fold. But where inputs and targets take
few values, rows are equal by *coincidence*, as new rows will be too. Holding those out together
would remove, say, all positive examples of some inputs from training at once. `Repeats` tells the
two cases apart. A row's *inputs* are its values in X, and a `Block` holds some rows in memory.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from daskelm._data.columns.columns import Columns
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import hash_rows, mix
from daskelm._data.scan.sample import example_keys
from daskelm._data.scan.scan import TARGET_BITS, Scan
from daskelm._data.split.splitters import MAX_BALANCED, N_FOLDS
from daskelm._math.arrays import Floats, Ints, dense

# If a smaller share of the rows repeat an earlier one, it matters little whether they are copies.
_MIN_RELEVANT_SHARE = 0.02
MIN_LARGE_SHARE = 0.05  # A smaller share of the rows hardly sways what validation finds.
# Inputs are *ambiguous* if they occur with several targets. Even among true copies, this share may
# be ambiguous, as by mistakes in the labels.
_MAX_AMBIGUOUS_SHARE = 0.2
# Inputs count as equal by coincidence if independent columns would give this share of the equal
# pairs of rows. It is below 1, since columns are seldom independent.
_MIN_SHARE_BY_CHANCE = 0.5
MAX_SHARE_OF_ONE_ROW = 0.5 / N_FOLDS  # A row that fills half a fold will recur in new data too.
# So will a row that fills this share of the table, if it also has many times the copies of a
# typical row. Held out whole, that one row would decide what validation finds.
_MIN_RECURRING_SHARE = 0.002
_MIN_RECURRING_RATIO = 10
_MAX_CHECKED_COLUMNS = 64  # Further columns could only make a coincidence less likely.
_FOLD_SEED_OFFSET = 3  # This keeps the hash for folds apart from the other hashes of a row.


@dataclass(frozen=True)
class Repeats:
    """What is known of a table's equal rows.

    Attributes
    ----------
    share
        The share of the rows that equal an earlier one, in both inputs and target.
    coincide
        Whether they are equal by coincidence, and are not copies.
    several_targets
        Whether equal inputs often come with different targets. Such rows are not copies, and so
        may be in different folds.
    are_tallied
        Whether equal rows have been summed into one, as in a table of frequencies. Some inputs then
        have one row for the target "yes" and one for "no". A model that is trained on only one of
        them would be far off on the other, and so both must be held out together.
    """

    share: float = 0.0
    coincide: bool = False
    several_targets: bool = False
    are_tallied: bool = False

    @classmethod
    def of(cls, scan: Scan | None, columns: Columns) -> "Repeats":
        """Decide from the samples that the scan, which is the first pass over the rows, has drawn.

        ``scan.pairs`` is a sample of the distinct pairs of inputs and target, with the number of
        rows that have each in ``repeats``. A pair's key has a hash of the inputs in its leading
        bits, and a hash of the target in its last `TARGET_BITS`.
        """
        if scan is None or scan.pairs is None:
            return cls()
        n_rows = scan.pairs.repeats
        input_keys, target_keys = np.divmod(scan.pairs.keys, np.uint64(1 << TARGET_BITS))
        is_ambiguous = _occurrences(input_keys) > 1  # The inputs occur with another target too.
        share = float(1 - 1 / n_rows.mean())
        if share < _MIN_RELEVANT_SHARE:
            n_earlier_with_inputs = np.mean(_occurrences(input_keys) - 1) / 2
            chance_of_target = np.mean(_occurrences(target_keys) - 1) / len(target_keys)
            if n_earlier_with_inputs * chance_of_target > MIN_LARGE_SHARE:
                # Chance alone would have made far more rows equal, so those must have been summed.
                return cls(share, are_tallied=True)
            coincide = False
        elif n_rows.max() > MAX_SHARE_OF_ONE_ROW * scan.n_rows:
            coincide = True
        elif np.average(is_ambiguous, weights=n_rows - 1) > _MAX_AMBIGUOUS_SHARE:
            # Then inputs do recur by chance, and whole rows do if targets take few values too.
            has_common_target = _occurrences(target_keys) > 1
            coincide = bool(np.average(has_common_target, weights=n_rows - 1) > 0.5)
        else:
            coincide = _inputs_repeat_by_chance(scan, columns)
        return cls(share, coincide, several_targets=bool(is_ambiguous.mean() > MIN_LARGE_SHARE))

    @property
    def many_copies(self) -> bool:
        """Whether so many rows belong together that leave-one-out validation would mislead."""
        return self.are_tallied or (not self.coincide and self.share >= MIN_LARGE_SHARE)


def _inputs_repeat_by_chance(scan: Scan, columns: Columns) -> bool:
    """Return whether independent columns with these values would give about as many equal rows.

    ``scan.inputs`` is a sample of the distinct inputs, with the number of rows that have each.
    """
    assert scan.inputs is not None
    X = columns.read(Block(scan.inputs.X)).X
    n_rows = scan.inputs.repeats
    expected_matches = np.full(len(n_rows), float(scan.n_rows))
    for values in np.nan_to_num(dense(X[:, :_MAX_CHECKED_COLUMNS])).T:
        # A measurement that no other row has would not recur. A level or a whole number would.
        can_recur = (_occurrences(values) > 1) | (values % 1 == 0)
        expected_matches *= np.where(can_recur, _occurrences(values, n_rows) / n_rows.sum(), 0)
    return bool(n_rows @ expected_matches > _MIN_SHARE_BY_CHANCE * n_rows @ (n_rows - 1))


def _occurrences(values: Floats | Ints, weights: Floats | None = None) -> Floats:
    """Return for each entry the number, or the total weight, of the entries that equal it."""
    _, inverse = np.unique(values, return_inverse=True)
    return np.bincount(inverse, weights)[inverse]


@dataclass(frozen=True)
class FoldKeys:
    """Gives each row a key from its content. Its fold is that key modulo the number of folds.

    Most keys are just hashes. But the sampled rows of the rarest classes, which in a small table
    are all rows, get consecutive numbers in the order of their targets. They thus go to the folds
    in turn, which stratifies the folds.

    Attributes
    ----------
    with_targets
        Whether targets are hashed too. That is done only if `Repeats` has ``several_targets``, so
        that as a rule multiplying the targets by a constant moves no row to another fold.
    hashes, numbers
        The sorted hashes of the rows that have consecutive numbers, and those numbers.
    recurring
        The hashes of rows that are so common that new data will have them too, such as the zeros
        of an idle machine. They are no copies, so their keys follow from their positions.
    """

    seed: int
    with_targets: bool
    hashes: Ints
    numbers: Ints
    recurring: Ints

    @classmethod
    def of(
        cls, sample: Block, repeats: Floats, strata: np.ndarray, seed: int, with_targets: bool
    ) -> "FoldKeys | None":
        """Return the keys, or ``None`` if the copies of one row would swamp their fold.

        ``sample`` holds random rows, whose X is a numeric matrix. ``repeats`` says how many equal
        rows each of them stands for, and ``strata`` has its class or its target. Both have shape
        (n_rows,). Up to `MAX_BALANCED` rows of the rarest strata are dealt to the folds in turn.
        """
        hashes, first_rows, inverse = np.unique(
            _row_hashes(sample, seed, with_targets), return_index=True, return_inverse=True
        )
        counts = np.bincount(inverse, repeats)
        if counts.max() > max(MAX_SHARE_OF_ONE_ROW * counts.sum(), 1):
            return None
        typical_count = np.median(counts[inverse])
        min_count = max(_MIN_RECURRING_SHARE * counts.sum(), _MIN_RECURRING_RATIO * typical_count)
        # A sample of distinct rows cannot tell a row's share of the table.
        recurring = hashes[(counts >= min_count) & (repeats.max() == 1)]
        strata = strata[first_rows]
        rarest = np.sort(np.argsort(_occurrences(strata), kind="stable")[:MAX_BALANCED])
        ranks = np.argsort(np.argsort(strata[rarest], kind="stable"))
        return cls(seed, with_targets, hashes[rarest], ranks.astype(np.uint64), recurring)

    def mark(self, block: Block) -> Block:
        """Return the block, whose X must be numeric, with each row's ``fold_key`` set."""
        hashes = _row_hashes(block, self.seed, self.with_targets)
        places = pd.Index(self.hashes).get_indexer(hashes)
        keys = np.where(places < 0, hashes, self.numbers[places])
        if (recurs := np.isin(hashes, self.recurring)).any():
            keys[recurs] = mix(block.positions[recurs].astype(np.uint64), self.seed)
        return replace(block, fold_key=keys)


def _row_hashes(block: Block, seed: int, with_targets: bool) -> Ints:
    """Return a hash of each row's inputs, or of its inputs and its target together."""
    hashes = hash_rows(block.X, seed)
    if with_targets:
        hashes = example_keys(hashes, block.y, seed)
    # They are hashed again, since the scan has sampled the rows whose first hashes are smallest.
    return mix(hashes, seed + _FOLD_SEED_OFFSET)
