"""Compiled look-ups: the bin of a number among sorted edges, and the position of a text in a list.

Texts are held as Arrow holds them: ``data`` has the UTF-8 bytes of all of them, one after the
other, and text ``i`` is ``data[offsets[i] : offsets[i + 1]]``.
"""

import numpy as np
from numba import boolean, float64, int32, int64, uint8, uint32, uint64

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import (
    PREFETCH_DISTANCE,
    RUN_ROWS,
    inlined,
    kernel,
    prefetch,
    readonly,
)

EMPTY = -1  # an unused slot of a hash table, and so the position of a text that is not in it
_TEXTS = readonly(uint8), readonly(int32)  # the types of ``data`` and ``offsets``
_WORD_BYTES = np.dtype(np.uint64).itemsize
# SipHash's specification gives its initial state as these bytes.
_SIPHASH_START = np.frombuffer(b"somepseudorandomlygeneratedbytes", ">u8").astype(np.uint64)
u64 = np.uint64  # Numba would turn a mix of signed and unsigned integers into floats.


@kernel((readonly(float64), readonly(float64), int64, uint32[::1]))
def find_bins(values: Floats, edges: Floats, missing_bin: int, out: Ints) -> None:
    """Write ``np.searchsorted(edges, values)`` to ``out``, but ``missing_bin`` for NaN.

    This binary search has no branch to mispredict. A run of `RUN_ROWS` consecutive values takes
    each of its steps together, so that the processor need not wait for one value's previous step.
    """
    for start in range(0, len(values), RUN_ROWS):
        run = values[start : start + RUN_ROWS]
        bins = out[start : start + RUN_ROWS]
        bins[:] = 0
        n_candidates = len(edges)
        while n_candidates > 1:
            half = n_candidates // 2
            middles = edges[half - 1 :]
            for i in range(len(run)):
                # Multiplying by the comparison takes the place of a branch.
                bins[i] += np.uint32(half) * np.uint32(middles[bins[i]] < run[i])
            n_candidates -= half
        for i, value in enumerate(run):
            is_above = n_candidates > 0 and edges[bins[i]] < value
            bins[i] = missing_bin if np.isnan(value) else bins[i] + int(is_above)


@inlined
def _text(data: Ints, offsets: Ints, position: int) -> Ints:
    """Return the bytes of the text at this position."""
    return data[offsets[position] : offsets[position + 1]]


@inlined
def _rotate_left(value: u64, bits: int) -> u64:
    return (value << u64(bits)) | (value >> u64(64 - bits))


@inlined
def _sip_rounds(v0: u64, v1: u64, v2: u64, v3: u64, n_rounds: int) -> tuple[u64, u64, u64, u64]:
    """Return SipHash's four words of state after some rounds of mixing."""
    for _ in range(n_rounds):
        v0 += v1
        v2 += v3
        v1 = _rotate_left(v1, 13) ^ v0
        v3 = _rotate_left(v3, 16) ^ v2
        v0 = _rotate_left(v0, 32) + v3
        v2 += v1
        v1 = _rotate_left(v1, 17) ^ v2
        v3 = _rotate_left(v3, 21) ^ v0
        v2 = _rotate_left(v2, 32)
    return v0, v1, v2, v3


@kernel((*_TEXTS, uint64, uint64))
def siphash(data: Ints, offsets: Ints, key_low: u64, key_high: u64) -> Ints:
    """Return the SipHash-2-4 of each text (Aumasson and Bernstein), under a key of two halves.

    Saved models depend on these hashes, so the algorithm cannot be exchanged for another.
    """
    hashes = np.empty(len(offsets) - 1, u64)
    for i in range(len(hashes)):
        v0, v1 = key_low ^ _SIPHASH_START[0], key_high ^ _SIPHASH_START[1]
        v2, v3 = key_low ^ _SIPHASH_START[2], key_high ^ _SIPHASH_START[3]
        text = _text(data, offsets, i)
        for start in range(0, len(text) + 1, _WORD_BYTES):
            piece = text[start : start + _WORD_BYTES]
            # The last word has under eight bytes of text, and the text's length as its top byte.
            word = u64(len(text)) << u64(56) if len(piece) < _WORD_BYTES else u64(0)
            for j, byte in enumerate(piece):
                word |= u64(byte) << u64(8 * j)
            v0, v1, v2, v3 = _sip_rounds(v0, v1, v2, v3 ^ word, 2)
            v0 ^= word
        v0, v1, v2, v3 = _sip_rounds(v0, v1, v2 ^ u64(0xFF), v3, 4)
        hashes[i] = v0 ^ v1 ^ v2 ^ v3
    return hashes


@kernel((int32[::1], *_TEXTS, *_TEXTS, readonly(uint64), boolean))
def find_texts(
    slots: Ints,
    known_data: Ints,
    known_offsets: Ints,
    data: Ints,
    offsets: Ints,
    hashes: Ints,
    insert: bool,
) -> Ints:
    """Return the first position of each text among the known texts, or `EMPTY` if it is not there.

    ``hashes`` are those of the texts to find. ``slots`` is a hash table with linear probing that
    holds positions of known texts, and it must have more slots than there are known texts. To build
    it, fill it with `EMPTY` and then look up the known texts themselves with ``insert``.
    """
    positions = np.empty(len(hashes), np.int32)
    first_slots = (hashes % u64(len(slots))).astype(np.int64)
    for i, slot in enumerate(first_slots):
        # A look-up reads a slot, then an offset, and then a text. In a large table each would wait
        # for the memory, so they are fetched in that order for the look-ups that are to come.
        if i + 2 * PREFETCH_DISTANCE < len(first_slots):
            prefetch(slots, first_slots[i + 2 * PREFETCH_DISTANCE])
            prefetch(known_offsets, slots[first_slots[i + PREFETCH_DISTANCE]])
            soon = slots[first_slots[i + PREFETCH_DISTANCE // 2]]
            prefetch(known_data, known_offsets[soon])
        start, length = offsets[i], offsets[i + 1] - offsets[i]
        while slots[slot] != EMPTY:
            known_start = known_offsets[slots[slot]]
            if known_offsets[slots[slot] + 1] - known_start == length:
                differences = 0
                for j in range(length):
                    differences |= data[start + j] ^ known_data[known_start + j]
                if not differences:
                    break
            slot = (slot + 1) % len(slots)
        positions[i] = slots[slot]
        if insert and positions[i] == EMPTY:
            slots[slot] = i
    return positions
