"""Which rows shape a layer, tune it, train the model and judge it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import uniform
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.sample import Sample
from daskelm._data.split.fold_keys import Lots, ShapingRows, may_judge
from daskelm._data.split.outliers import Strays
from daskelm._data.split.splitters import Split, Splitter, segments
from daskelm._math.arrays import Bools

_MOST_TUNING_ROWS = 4000  # enough to rank a few trial layers


@dataclass(frozen=True)
class Shares:
    """The chance of a row to be drawn for each purpose in `Draws`."""

    summarised: float = 1.0
    kept: float = 1.0
    sampled: float = 1.0
    judging: float = 1.0


class Draws(NamedTuple):
    """Which rows fit the dense part, stay in the client's memory, tune sparse terms, and judge."""

    summarised: Bools
    kept: Bools
    sampled: Bools
    judges: Bools


@dataclass(frozen=True)
class Roles:
    """The one place that gives rows their roles.

    The ``splitter`` says which rows train and which judge; without one, each is left out in turn.
    No row judges a layer that it has shaped. Stages that need only some rows `draw` their shares.
    """

    splitter: Splitter | None = None
    seed: int = 0
    frozen: bool = False  # whether another fit shaped the layer
    shares: Shares = Shares()
    marks: tuple[Lots | Strays, ...] = ()  # without lots, a row's role follows from its position

    @property
    def split(self) -> Split:
        """The most telling one."""
        assert self.splitter
        return self.splitter.splits[0]

    @property
    def final(self) -> Split:
        """That of the model which is kept."""
        assert self.splitter
        return self.splitter.whole

    @property
    def dependent(self) -> bool:
        """Whether the rows of a segment tell about each other."""
        return bool(self.splitter and self.splitter.dependent)

    @property
    def judges_are_unseen(self) -> bool:
        """Whether one set of rows judges, and this fit keeps it from the layer."""
        return not self.frozen and bool(self.splitter and len(self.splitter.splits) == 1)

    def mark(self, block: Block) -> Block:
        """Tell rows, as a solver reads them, what their content means for their roles."""
        for own in self.marks:
            block = own.mark(block)
        return block

    def assign(self, block: Block) -> Block:
        """Tell each row its segment."""
        assert self.splitter
        return self.splitter.assign(block)

    def judges(self, block: Block) -> Bools:
        return self.split.test[segments(self.assign(block))]

    def shaping(self, examples: Sample) -> Sample:
        """The examples that may shape a layer, with those to tune it on last."""
        if self.splitter is None or len(self.splitter.splits) > 1:
            return examples.without_a_fifth()
        examples = examples[self.split.train[segments(self.assign(examples.block))]]
        order = np.argsort(self.splitter.order(examples.block), kind="stable")
        n_train = len(order) - n_tuning(len(order))
        return examples[np.r_[np.sort(order[:n_train]), order[n_train:]]]

    def marked(self, rows: Rows, shaping: ShapingRows | None) -> Rows:
        """Have the rows that shaped the layer say so, if they could otherwise judge."""
        return rows if shaping is None or self.judges_are_unseen else rows.apply(shaping.mark)

    def unshaped(self, examples: Sample, shaping: ShapingRows | None) -> Sample:
        """`marked` for a sample: without the rows that may not judge."""
        if shaping is None or self.judges_are_unseen:
            return examples
        return examples[may_judge(shaping.mark(examples.block))]

    def draw(self, block: Block) -> Draws:
        """For a block whose rows have been assigned."""
        split, shares = self.split, self.shares
        keys, segment = block.fold_key, segments(block)
        lot = uniform(block.positions if keys is None else keys, self.seed + 1)
        judges = split.test[segment] & (lot <= shares.judging)
        sampled = split.train[segment] & (lot <= shares.sampled)
        return Draws(judges | (lot <= shares.summarised), lot <= shares.kept, sampled, judges)

    def summarised_rows(self, block: Block) -> Block:
        if self.shares.summarised == 1:
            return block
        return block[self.draw(self.assign(block)).summarised]


def n_tuning(n_rows: int) -> int:
    """How many rows at the end of a sample judge what the others teach."""
    return min(n_rows // 6, _MOST_TUNING_ROWS)
