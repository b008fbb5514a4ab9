"""Telling chunks that were lost from those that zarr left out for holding only the fill value."""

import math
import warnings
from typing import Any

import numpy as np
import zarr

from daskelm._data.rows.zarr.conventions import gap_marks
from daskelm._errors import UserError
from daskelm._math.arrays import Bools, Ints

# What the client reads to see which values a column takes: a few seconds' worth at most.
_SAMPLE_CHUNKS, _SAMPLE_BYTES, _SAMPLE_STRIPS = 32, 2**26, 8


def check_absent(array: zarr.Array, written: Bools, name: str, *, is_matrix: bool) -> None:
    """Refuse chunks whose fill value the data does not take. ``written`` has a flag per chunk.

    Each column of a matrix is judged by itself, and any other array as one column.
    """
    fill: Any = array.fill_value or np.zeros((), array.dtype)[()]
    lack = f"{name} lacks {np.sum(~written)} of its {written.size} chunks, which read as {fill}"
    if _are_lost(array, written, fill, is_matrix):
        raise UserError(
            f"{lack}, unlike the values beside them. Copy or write it again. If they truly held "
            "nothing else, write it with zarr's write_empty_chunks=True."
        )
    warnings.warn(f"{lack}. zarr leaves out chunks that hold nothing else.", stacklevel=1)


def _are_lost(array: zarr.Array, written: Bools, fill: np.generic, is_matrix: bool) -> bool:
    # A chunk of one value is never written with the fill value, so the others tell nothing.
    if array.dtype.kind not in "biuf" or math.prod(array.chunks) == 1:
        return False
    if not is_matrix:
        # A mask empties whole chunks of a grid or a target, and a gap is no false value.
        is_gap = np.isnan(fill) or fill in gap_marks(array)
        sample = [] if is_gap else _sample(array, written, ~written)
        return _never_takes([own.reshape(-1, 1) for own in sample], fill)
    for strip in np.flatnonzero(~written.all(axis=0))[:_SAMPLE_STRIPS]:
        inside = np.arange(written.shape[1]) == strip
        if _never_takes(_sample(array, written & inside, ~written & inside), fill):
            return True
    return False


def _sample(array: zarr.Array, written: Bools, absent: Bools) -> list[np.ndarray]:
    """Chunks from all over, and neighbours of the absent, where a true run of fills would end."""
    from scipy.ndimage import binary_dilation  # slow to import, and few stores lack chunks

    chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
    count = max(min(_SAMPLE_CHUNKS, _SAMPLE_BYTES // chunk_bytes) // 2, 1)

    def some(chosen: Bools) -> Ints:
        places = np.argwhere(chosen)
        return places[:: max(-(-len(places) // count), 1)]

    places = np.vstack([some(written), some(written & binary_dilation(absent))])
    starts = np.unique(places, axis=0) * array.chunks
    return [np.asarray(array[tuple(map(slice, own, own + array.chunks))]) for own in starts]


def _never_takes(chunks: list[np.ndarray], fill: np.generic) -> bool:
    """Whether some column of these chunks rules the fill value out."""
    if not chunks:
        return False
    values = np.vstack(chunks)
    # One occurrence is no habit: counts and times often start at 0.
    never = np.sum(np.isnan(values) if np.isnan(fill) else values == fill, axis=0) < 2
    if values.dtype.kind != "f":
        # Sorted labels: the chunks of class 0 may end just where class 1 starts.
        steps = np.diff(values.astype(float), axis=0)
        is_sorted = np.all(steps >= 0, axis=0) | np.all(steps <= 0, axis=0)
        in_runs = np.count_nonzero(steps, axis=0) < len(values) / 2
        never &= ~(is_sorted & in_runs & (values.min(axis=0) == int(fill) + 1))
    return bool(never.any())
