"""The rows on which terms are solved, whether they are in memory or are read by passes.

A model's score is a sum of *terms*, such as a hidden layer's read-out or the *tiles*, which have a
weight for each cell of some grids. To *solve* a term is to fit its weights. Rows come in `Block`
objects, and `Rows` is a lazy Dask collection of those. A row's ``base`` is its score without that
term. Its *segment* is its fold or period, and a *split* has one mask over the segments for training
and one for validation.

One pass draws a random sample of the training rows and the validation rows into the client's
memory. A small table is kept there whole, and is not read again. Each row has a fixed random
number, its *draw*, and every sample consists of the rows with the smallest draws. So smaller
samples lie within larger ones, and no sample depends on how the table is cut into blocks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.coded import Coded
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.levels import UNSEEN
from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.rows.hashing import uniform
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import local_threads, on_threads
from daskelm._data.rows.spool import Spool, spooled
from daskelm._data.scan.scan import MAX_SAMPLE_BYTES, MIN_SAMPLE_ROWS
from daskelm._data.split.splitters import Splitter, segments
from daskelm._errors import UserError
from daskelm._math.arrays import FLOAT_BYTES, Bools, Floats, spans
from daskelm._math.losses.base import Loss
from daskelm._terms.base import Term, total_scores

# Beyond this many rows, time is better spent on trying more grids of tiles than on a larger sample.
MAX_SAMPLE_ROWS = 250_000
MAX_VALIDATION_ROWS = 50_000
_MAX_VALIDATION_BYTES = 2**25
_FIELD_BYTES = 40  # This is the size of a row's weight, position, hashes and segment.
# Rows in memory go to threads in about so many parts, with a length between these limits.
_N_PARTS = 8
_MIN_PART_ROWS, _MAX_PART_ROWS = 2**11, 2**13
_NEARLY_ALL = 0.8  # A larger share becomes 1, since a few rows too many are better than a pass.


def share_of(n_wanted: float, n_rows: float) -> float:
    """Return the share of ``n_rows`` to draw, which is 1 if nearly all are wanted."""
    share = n_wanted / max(n_rows, 1)
    return 1.0 if share > _NEARLY_ALL else float(share)


def draws(block: Block, seed: int) -> Floats:
    """Return each row's uniform random number, of shape (n_rows,).

    A ``fold_key`` is a hash of a row's content, so with one, duplicate rows get the same number.
    """
    keys = block.positions if block.fold_key is None else block.fold_key
    return uniform(keys, seed + 1)


def drawn(block: Block, share: float, seed: int) -> Block:
    """Return the rows of the block that belong to the sample of this share."""
    return block if share == 1 else block[draws(block, seed) <= share]


@dataclass(frozen=True)
class SampleShares:
    """The shares of the training rows and of the validation rows that the client draws.

    ``n_training`` is the estimated number of all training rows, and ``n_bytes`` is the size of the
    rows that the client keeps. If the table is ``in_memory``, the client keeps all its rows.
    """

    training: float
    validation: float
    n_training: float
    in_memory: bool
    n_bytes: float

    @classmethod
    def of(
        cls, n_training: float, n_validation: float, n_values: float, n_outputs: int
    ) -> "SampleShares":
        """Return the shares for rows that hold ``n_values`` input values on average."""
        # Each output has a target and a base score.
        row_bytes = FLOAT_BYTES * (n_values + 2 * n_outputs) + _FIELD_BYTES
        n_sampled = np.clip(MAX_SAMPLE_BYTES // row_bytes, MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS)
        n_validated = np.clip(
            _MAX_VALIDATION_BYTES // row_bytes, MIN_SAMPLE_ROWS, MAX_VALIDATION_ROWS
        )
        n_rows = n_training + n_validation
        in_memory = n_rows * row_bytes <= MAX_SAMPLE_BYTES
        return cls(
            training=share_of(n_sampled, n_training),
            validation=share_of(n_validated, n_validation),
            n_training=n_training,
            in_memory=in_memory,
            n_bytes=row_bytes * (n_rows if in_memory else min(n_sampled + n_validated, n_rows)),
        )


def values_per_row(sample: Block) -> float:
    """Return the memory that a row of X takes, in floats."""
    if sp.issparse(sample.X):
        return 2 * sample.X.nnz / len(sample)  # Each value has an index.
    return sample.X.shape[1]


class RowsInMemory:
    """Blocks in the client's memory, with the `apply` and `reduce` of `Rows`.

    ``step(block, *shared)`` returns a new block, and ``kernel(block, *shared)`` returns any result
    for one block. A step runs when its result is first needed, and that result is kept.
    """

    def __init__(self, make_blocks: Callable[[], list[Block]]) -> None:
        self._make_blocks = make_blocks

    @classmethod
    def of(cls, block: Block) -> "RowsInMemory":
        n_rows = np.clip(ceil(len(block) / _N_PARTS), _MIN_PART_ROWS, _MAX_PART_ROWS)
        return cls(lambda: [block[rows] for rows in spans(len(block), int(n_rows))])

    @cached_property
    def blocks(self) -> list[Block]:
        return [block for block in self._make_blocks() if len(block)]

    def map(self, kernel: Callable[..., Any], *shared: Any) -> list[Any]:
        return on_threads(lambda block: kernel(block, *shared), self.blocks)

    def apply(self, step: Callable[..., Block], *shared: Any) -> "RowsInMemory":
        return RowsInMemory(lambda: self.map(step, *shared))

    def reduce(self, label: str, kernel: Callable[..., Any], *shared: Any) -> Any:
        """Add up the kernel's results in order. Few are held at once, since each may be large.

        ``label`` is ignored. In `Rows` it names the pass in progress reports.
        """
        result = None
        for batch in spans(len(self.blocks), local_threads()):
            results = on_threads(lambda block: kernel(block, *shared), self.blocks[batch])
            result = total(result, *results)
        return result


class CodedRows(NamedTuple):
    """Rows with each value as a small whole number, its bin or level, to be read many times over.

    Those numbers are called *codes*. The ``spool``, a cache in memory or on disk, has all rows,
    divided among `Coded` objects. ``kept`` is a random sample in the client's memory, whose rows
    have these ``draws``. If the spool is in memory too, that sample is all rows.
    """

    spool: Spool
    kept: Coded
    draws: Floats

    @classmethod
    def of(cls, spool: Spool | None, kept_parts: Sequence[tuple[Coded, Floats]]) -> "CodedRows":
        """Join the kept rows and their draws, which come as one pair for each block.

        Without a ``spool``, the kept rows become one, with a slice of them for each thread.
        """
        coded, numbers = zip(*kept_parts, strict=True)
        kept = Coded.concatenate(coded, on_threads)
        per_thread = max(ceil(len(kept) / local_threads()), _MAX_PART_ROWS)
        spool = spool or Spool([kept.run(rows) for rows in spans(len(kept), per_thread)])
        return cls(spool, kept, np.concatenate(numbers))


@dataclass(frozen=True)
class TrainingRows:
    """The rows that `Term.solve` fits, with the loss and the solvers' limits.

    Blocks hold numbers and have no row of weight zero. Their ``base`` is the score that a row has
    so far, or ``None`` for zero.

    Attributes
    ----------
    blocks
        All the rows, of which there are about ``n_rows``.
    sample_blocks
        The random ``sample_share`` of them that is in memory.
    columns
        What each column of X holds, with any categories' levels.
    series
        In a fit with a time, the columns that say to which time series a row belongs.
    """

    blocks: Rows | RowsInMemory
    n_rows: float
    sample_blocks: RowsInMemory
    sample_share: float
    columns: Columns
    loss: Loss
    seed: int
    max_iter: int
    tol: float
    series: tuple[int, ...] = ()

    def with_rows(self, block: Block, sample_share: float = 1.0) -> "TrainingRows":
        """Return a copy with the same loss and limits, whose only rows are those of the block."""
        blocks = RowsInMemory.of(block)
        return replace(
            self,
            blocks=blocks,
            n_rows=len(block),
            sample_blocks=blocks.apply(drawn, sample_share, self.seed),
            sample_share=sample_share,
        )

    @cached_property
    def sample(self) -> Block:
        return Block.concatenate(self.sample_blocks.blocks)

    def subset(self, share: float) -> Rows | RowsInMemory:
        """Return a random share of the rows, from memory if the sample holds that many."""
        source = self.sample_blocks if share <= self.sample_share else self.blocks
        return source.apply(drawn, share, self.seed)

    def apply(self, step: Callable[..., Block], *shared: Any) -> "TrainingRows":
        """Return the rows with each block passed through ``step(block, *shared)``."""
        blocks = self.blocks.apply(step, *shared)
        if isinstance(blocks, RowsInMemory):
            sample_blocks = blocks.apply(drawn, self.sample_share, self.seed)
        else:
            sample_blocks = self.sample_blocks.apply(step, *shared)
        return replace(self, blocks=blocks, sample_blocks=sample_blocks)

    def plus(self, term: Term) -> "TrainingRows":
        """Return the rows with the scores of a term that was solved on them added to ``base``."""
        return self.apply(_add_training_scores, term)

    @contextmanager
    def coded(self, axes: Sequence[Axis], kept_share: float = 0.0) -> Iterator[CodedRows]:
        """Turn the rows into codes, by one pass unless they are in memory.

        Each of the ``axes`` turns one column into codes. The client keeps a random ``kept_share``
        of the coded rows, or all if they are in its memory anyway.
        """
        if isinstance(self.blocks, RowsInMemory):
            yield CodedRows.of(None, total(*self.blocks.map(_all_codes, axes, self.seed)))
        elif kept_share == 1:
            rows = replace(self.blocks, saving="never")
            yield CodedRows.of(None, rows.reduce("encode", _all_codes, axes, self.seed))
        else:
            with spooled(self.blocks, "encode", _codes, axes, kept_share, self.seed) as made:
                yield CodedRows.of(*made)


def plus_scores(block: Block, scores: Floats) -> Block:
    """Return the block with ``scores`` added to its ``base``."""
    return replace(block, base=scores if block.base is None else block.base + scores)


def plus_terms(block: Block, terms: Sequence[Term]) -> Block:
    """Return the block with the scores that the terms predict added to its ``base``."""
    return plus_scores(block, total_scores(terms, block.X)) if terms else block


def plus_term_on_threads(block: Block, term: Term) -> Block:
    """Return a long block with a term's scores added to its ``base``."""
    parts = RowsInMemory.of(block).map(lambda part: term.scores(part.X))
    return plus_scores(block, np.concatenate(parts))


def _add_training_scores(block: Block, term: Term) -> Block:
    return plus_scores(block, term.training_scores(block))


def _all_codes(block: Block, axes: Sequence[Axis], seed: int) -> tuple[tuple[Coded, Floats]]:
    """Return the block's codes and draws in a tuple of one, which adds to other blocks' tuples."""
    return ((Coded.of(block, axes), draws(block, seed)),)


def _codes(block: Block, axes: Sequence[Axis], kept_share: float, seed: int) -> tuple[Coded, tuple]:
    """Return all of the block's coded rows for the spool, and those that the client keeps.

    The kept rows come with their draws, in the form that `_all_codes` returns.
    """
    coded = Coded.of(block, axes)
    numbers = draws(block, seed) if kept_share else np.ones(len(block))
    kept = numbers <= kept_share
    return coded, ((coded[kept], numbers[kept]),)


@dataclass(frozen=True)
class SplitRows:
    """A table's rows by their role.

    ``validation`` holds the validation rows, or a sample of them. ``final`` are the rows of the
    model that is kept: the training rows and all validation rows, except those that the user gave
    as an ``eval_set``.
    """

    training: TrainingRows
    validation: Block
    final: TrainingRows


def split_rows(rows: TrainingRows, splitter: Splitter, shares: SampleShares) -> SplitRows:
    """Divide lazy rows by the splitter's first split, and draw the samples, in one pass."""
    assert isinstance(rows.blocks, Rows)
    blocks = rows.blocks.apply(splitter.assign).apply(Block.weighted)
    split, final_segments = splitter.splits[0], splitter.final_split.train
    kept_share = 1.0 if shares.in_memory else shares.training
    pools = (final_segments, kept_share), (split.test, shares.validation)
    # Samples are too large for a checkpoint.
    parts = replace(blocks, saving="never").reduce("sample", _draw, pools, rows.seed)
    kept, validation = (Block.concatenate(blocks) for blocks in parts.items)
    if not (len(validation) and split.train[kept.segment].any()):
        raise UserError(
            f"Tiles need rows to train on and rows to hold out, and there are only {len(kept)} "
            "sample(s)."
        )

    def rows_in(chosen: Bools, n_rows: float) -> TrainingRows:
        in_memory = _in_segments(kept, chosen)
        if shares.in_memory:
            return rows.with_rows(in_memory, shares.training)
        return replace(
            rows,
            blocks=blocks.apply(_in_segments, chosen),
            n_rows=n_rows,
            sample_blocks=RowsInMemory.of(in_memory),
            sample_share=shares.training,
        )

    training = rows_in(split.train, shares.n_training)
    if shares.in_memory and rows.columns.categories:
        validation = _as_new_rows(validation, kept, split.train[kept.segment], rows.columns)
    return SplitRows(training, validation, final=rows_in(final_segments, rows.n_rows))


def _as_new_rows(validation: Block, table: Block, is_training: Bools, columns: Columns) -> Block:
    """Return the validation rows, with `UNSEEN` for each level that no training row has."""
    X = validation.X.copy()
    for column in columns.categories:
        X[~np.isin(X[:, column], table.X[is_training, column]), column] = UNSEEN
    return replace(validation, X=X)


def _draw(block: Block, pools: Sequence[tuple[Bools, float]], seed: int) -> Parts:
    """Return a sample of the block for each pool, which is a mask over the segments and a share.

    Each sample is wrapped in a tuple. Adding the `Parts` of all blocks then joins the tuples of
    each pool.
    """
    numbers = draws(block, seed)
    block = replace(block, position=block.positions, in_eval_set=None)
    samples = [block[pool[segments(block)] & (numbers <= share)] for pool, share in pools]
    return Parts(tuple((sample,) for sample in samples))


def _in_segments(block: Block, chosen: Bools) -> Block:
    is_chosen = chosen[segments(block)]
    return block if is_chosen.all() else block[is_chosen]
