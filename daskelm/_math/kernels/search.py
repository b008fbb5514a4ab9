"""Finding numbers among sorted edges, and hashing and finding texts."""

import numpy as np
from numba import types

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import given, inlined, on_demand

_RUN = 256


@on_demand((given(types.float64), given(types.float64), types.int64, types.uint32[::1]))
def rank(values: Floats, edges: Floats, gap: int, codes: Ints) -> None:
    """Count the edges below each value.

    The search has no branch to mispredict, and a run of values takes each step together, so that
    none waits for its own last one.
    """
    for start in range(0, len(values), _RUN):
        own, low = values[start : start + _RUN], codes[start : start + _RUN]
        low[:], size = 0, len(edges)
        while size > 1:
            half = size >> 1
            middles = edges[half - 1 :]
            for i in range(len(own)):
                low[i] += np.uint32(half) * np.uint32(middles[low[i]] < own[i])
            size -= half
        for i, value in enumerate(own):
            low[i] = gap if np.isnan(value) else low[i] + (size > 0 and edges[low[i]] < value)


u64 = np.uint64
_TEXTS = given(types.uint8), given(types.int32)
_START = 0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573
EMPTY = -1


@inlined
def _rotated(value: np.uint64, bits: int) -> np.uint64:
    return value << u64(bits) | value >> u64(64 - bits)


@inlined
def _rounds(a: u64, b: u64, c: u64, d: u64, count: int) -> tuple[u64, u64, u64, u64]:
    for _ in range(count):
        a, c = a + b, c + d
        b, d = _rotated(b, 13) ^ a, _rotated(d, 16) ^ c
        a, c = _rotated(a, 32) + d, c + b
        b, d = _rotated(b, 17) ^ c, _rotated(d, 21) ^ a
        c = _rotated(c, 32)
    return a, b, c, d


@on_demand((*_TEXTS, types.uint64, types.uint64))
def siphash(data: Ints, offsets: Ints, low: u64, high: u64) -> Ints:
    """SipHash-2-4 of each text, under a key of two halves."""
    hashes = np.empty(len(offsets) - 1, u64)
    for i in range(len(hashes)):
        a, b = low ^ u64(_START[0]), high ^ u64(_START[1])
        c, d = low ^ u64(_START[2]), high ^ u64(_START[3])
        first, stop = offsets[i], offsets[i + 1]
        for start in range(first, stop + 1, 8):
            word = u64(stop - first) << u64(56) if start + 8 > stop else u64(0)
            for j in range(min(8, stop - start)):
                word |= u64(data[start + j]) << u64(8 * j)
            a, b, c, d = _rounds(a, b, c, d ^ word, 2)
            a ^= word
        a, b, c, d = _rounds(a, b, c ^ u64(255), d, 4)
        hashes[i] = a ^ b ^ c ^ d
    return hashes


@inlined
def _is(known: Ints, starts: Ints, place: int, text: Ints) -> bool:
    start, same = starts[place], 0
    if starts[place + 1] - start != len(text):
        return False
    while same < len(text) and known[start + same] == text[same]:
        same += 1
    return same == len(text)


@on_demand((types.int32[::1], *_TEXTS, *_TEXTS, given(types.uint64), types.boolean))
def probe(
    slots: Ints, known: Ints, starts: Ints, data: Ints, offsets: Ints, hashes: Ints, insert: bool
) -> Ints:
    """Each text's position among the ``known`` ones, or `EMPTY`, by a table of ``slots``.

    To fill the table, ``insert`` the known texts themselves. It must be longer than they are many.
    """
    found = np.empty(len(hashes), np.int32)
    for i in range(len(hashes)):
        slot, text = np.int64(hashes[i] % u64(len(slots))), data[offsets[i] : offsets[i + 1]]
        while slots[slot] != EMPTY and not _is(known, starts, slots[slot], text):
            slot = (slot + 1) % len(slots)
        found[i] = slots[slot]
        if insert and found[i] == EMPTY:
            slots[slot] = i
    return found
