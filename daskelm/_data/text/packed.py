"""Texts by the million: stored, hashed and found without a Python object for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._math.arrays import Ints
from daskelm._math.kernels.search import EMPTY, probe, siphash

# With `mix`, this gives the hashes by which format 1 knew a layer's shaping rows.
_KEY = tuple(np.frombuffer(b"0123456789123456", "<u8"))


@dataclass(frozen=True, eq=False)
class Texts(Sequence[str]):
    """Arrow's two buffers of a column of text."""

    data: Ints
    offsets: Ints

    @classmethod
    def of(cls, texts: Sequence[str] | np.ndarray | pa.Array) -> "Texts":
        if isinstance(texts, Texts):
            return texts
        array = as_arrow(texts)
        _, offsets, data = array.buffers()
        ends = np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset)
        return cls(np.frombuffer(data or b"", np.uint8)[: ends[-1]], ends)

    @classmethod
    def checked(cls, data: Ints, offsets: Ints) -> "Texts":
        """From a file. Raises a ValueError if the kernels could not trust the buffers."""
        if not (data.dtype == np.uint8 and offsets.dtype == np.int32 and len(offsets)):
            raise ValueError("These are no texts.")
        (texts := cls(data.ravel(), offsets.ravel())).array.validate(full=True)
        return texts

    @property
    def array(self) -> pa.Array:
        return pa.StringArray.from_buffers(len(self), *map(pa.py_buffer, (self.offsets, self.data)))

    def hashes(self) -> Ints:
        return siphash(self.data, self.offsets, *_KEY)

    def find(self, texts: "Texts") -> Ints:
        """The first position of each of some other texts, or -1."""
        return self._probe(self._slots, texts, insert=False)

    def position(self, text: str) -> int:
        """`find` for one text, in microseconds."""
        data = np.frombuffer(text.encode(), np.uint8)
        return int(self.find(Texts(data, np.array([0, len(data)], np.int32)))[0])

    @cached_property
    def _slots(self) -> Ints:
        self._probe(slots := np.full(2 * len(self) + 1, EMPTY, np.int32), self, insert=True)
        return slots

    def _probe(self, slots: Ints, texts: "Texts", insert: bool) -> Ints:
        buffers = self.data, self.offsets, texts.data, texts.offsets
        return probe(slots, *buffers, texts.hashes(), insert)

    def __reduce__(self) -> tuple:
        """Without the table, which may arrive read-only and is as quickly made as sent."""
        return Texts, (self.data, self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        found = self.array[index]
        return tuple(found.to_pylist()) if isinstance(index, slice) else found.as_py()

    def __iter__(self) -> Iterator[str]:
        return iter(self.array.to_pylist())

    def __contains__(self, text: object) -> bool:
        return isinstance(text, str) and pc.index(self.array, text).as_py() >= 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Texts | tuple) and self.array.equals(as_arrow(other))

    def __hash__(self) -> int:
        return len(self)


def as_arrow(texts: Sequence[str] | np.ndarray | pa.Array) -> pa.Array:
    if isinstance(texts, Texts):
        return texts.array
    return texts.cast(pa.string()) if isinstance(texts, pa.Array) else pa.array(texts, pa.string())
