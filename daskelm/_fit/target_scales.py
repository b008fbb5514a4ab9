"""Bringing several targets to one scale, since they share a penalty and tilings.

Terms are solved for the divided targets, in a fit and in every update, and are then multiplied
back. So a model always predicts in the targets' own units.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.rows.block import Block
from daskelm._data.table import TrainingTable
from daskelm._math.arrays import Floats
from daskelm._terms.base import Term
from daskelm._terms.dense.options import ReadoutOptions
from daskelm._terms.dense.term import shifted

_ALIKE = 2  # Targets whose sizes lie within this ratio are left as they are.


@dataclass(frozen=True)
class TargetScales:
    """The ``sizes``, of shape (n_outputs,), by which targets are divided, or ``None``.

    With a ``log_link``, multiplying the predictions means adding to the scores.
    """

    sizes: Floats | None = None
    log_link: bool = False

    @classmethod
    def of(cls, table: TrainingTable, options: ReadoutOptions) -> "TargetScales":
        moments = table.scan.targets if table.scan else None
        if moments is None:
            return cls()
        sizes = moments.mean if options.objective.has_log_link else moments.deviation
        return cls.for_sizes(sizes, options)

    @classmethod
    def for_sizes(cls, sizes: Floats, options: ReadoutOptions) -> "TargetScales":
        """Return the scales for targets of these typical sizes, which are zero for constants."""
        # A penalty that the user gave keeps its meaning, which only for ridge is free of units.
        is_ridge = options.objective.quadratic and not options.l1_ratios.any()
        if options.alphas is not None and not is_ridge:
            return cls()
        nonzero = sizes[sizes > 0]
        if (nonzero <= _ALIKE * nonzero.min(initial=np.inf)).all():
            return cls()
        # The mean square stays as it was, and so does the size of the reported losses.
        sizes = np.where(sizes > 0, sizes / np.sqrt(np.mean(nonzero**2)), 1)
        return cls(sizes, options.objective.has_log_link)

    @property
    def inverse(self) -> "TargetScales":
        return self if self.sizes is None else replace(self, sizes=1 / self.sizes)

    def divided(self, block: Block) -> Block:
        """Return the block with its targets divided, and a ``base`` that suits those."""
        if self.sizes is None:
            return block
        if block.base is not None and not self.log_link:
            block = replace(block, base=block.base / self.sizes)
        return replace(block, y=block.y / self.sizes)

    def multiplied_scores(self, scores: Floats) -> Floats:
        if self.sizes is None:
            return scores
        return scores + np.log(self.sizes) if self.log_link else scores * self.sizes

    def multiplied(self, terms: Sequence[Term]) -> tuple[Term, ...]:
        """Return the terms whose predictions are those of these terms times the sizes."""
        if self.sizes is None:
            return tuple(terms)
        if self.log_link:
            return shifted(terms, np.log(self.sizes))
        return tuple(term.scaled(self.sizes) for term in terms)
