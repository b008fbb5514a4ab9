"""Where to cut the rows into blocks, whatever chunks they are stored in."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from daskelm._arrays import Ints, spans
from daskelm._rows.runtime import n_threads, setting

_FEWEST_ROWS = 2000  # below this, a block's work is mostly the adding of its summary
_ROWS_TO_JUDGE = 20_000_000  # of one column, which the client reads in a few seconds


def block_rows(n_rows: int, row_bytes: float) -> int:
    """How many rows a block should have: few, large tasks, but enough to occupy every thread."""
    # Narrow rows make a task worth its overhead with less, which keeps the peak of memory flat.
    ample = np.clip(12 * 2**20 // row_bytes, 2**14, 2**18)
    most = int(np.clip(setting("block-bytes") // row_bytes, 1, ample))
    if n_rows < 2 * _FEWEST_ROWS:
        return min(n_rows, most)
    # A checkpoint counts blocks, so they must not depend on the workers of the day.
    threads = 16 if setting("checkpoint") else n_threads()
    count = max(min(4 * threads, n_rows // _FEWEST_ROWS), -(-n_rows // most))
    if count > threads:
        count += -count % threads
    return -(-n_rows // count)


def block_edges(chunk_edges: Ints, wanted: int) -> Ints:
    """Gather small chunks and split large ones, into blocks of about ``wanted`` rows."""
    chunk_edges = np.unique(chunk_edges)
    n_rows = chunk_edges[-1]
    # Blocks of two chunks beside blocks of one would leave a thread idle at the end of a pass.
    if (usual := int(np.median(np.diff(chunk_edges)))) < wanted:
        wanted = usual * round(wanted / usual)
    ideal = np.linspace(0, n_rows, -(-n_rows // wanted) + 1)
    nearest = np.interp(ideal, chunk_edges, np.arange(len(chunk_edges))).round().astype(int)
    edges = [0]
    for start, stop in pairwise(np.unique(chunk_edges[nearest]).tolist()):
        most = wanted if stop - start > 2 * wanted else stop - start
        edges += [start + span.stop for span in spans(stop - start, most)]
    return np.array(edges)


def spread(sizes: Sequence[int]) -> list[int]:
    """Which blocks to judge a column by: all, or if they are too long, some from first to last."""
    count = max(len(sizes) * _ROWS_TO_JUDGE // max(sum(sizes), 1), 2)
    return np.linspace(0, len(sizes) - 1, min(count, len(sizes))).round().astype(int).tolist()
