"""Which rows shape a layer, tune it, train the model and judge it."""

from dataclasses import dataclass

import numpy as np

from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.sample import Sample
from daskelm._data.split.fold_keys import Lots, ShapingRows, may_judge
from daskelm._data.split.splitters import Split, Splitter, segments
from daskelm._math.arrays import Bools

_MOST_TUNING_ROWS = 4000  # enough to rank a few trial layers


@dataclass(frozen=True)
class Roles:
    """The one place that gives rows their roles.

    The ``splitter`` says which rows train and which judge; without one, each is left out in turn.
    No row judges a layer that it has shaped.
    """

    splitter: Splitter | None = None
    seed: int = 0
    frozen: bool = False  # whether another fit shaped the layer
    fold_keys: Lots | None = None  # Without them, a row's role follows from its position.

    @property
    def split(self) -> Split:
        """The most telling one."""
        assert self.splitter
        return self.splitter.splits[0]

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
        return self.fold_keys.mark(block) if self.fold_keys else block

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


def n_tuning(n_rows: int) -> int:
    """How many rows at the end of a sample judge what the others teach."""
    return min(n_rows // 6, _MOST_TUNING_ROWS)
