"""Store, hash and look up millions of strings without making a Python object for each.

Arrow's own ``index_in`` builds a new hash table at every call. `Texts` builds one once, so that
the time for a look-up does not grow with the number of strings that it holds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._math.arrays import Ints
from daskelm._math.kernels.search import EMPTY, find_texts, siphash

# Saved models recognise some of their training rows by these hashes, so the key must never change.
_SIPHASH_KEY = tuple(np.frombuffer(b"0123456789123456", "<u8"))


@dataclass(frozen=True, eq=False)
class Texts(Sequence[str]):
    """An immutable sequence of strings, held in the two buffers of an Arrow string array.

    String ``i`` is the UTF-8 bytes ``data[offsets[i] : offsets[i + 1]]``.
    """

    data: Ints
    offsets: Ints

    @classmethod
    def of(cls, texts: Sequence[str] | np.ndarray | pa.Array) -> "Texts":
        """Pack the strings. The buffers of an Arrow string array are shared, and not copied."""
        if isinstance(texts, Texts):
            return texts
        array = as_arrow(texts)
        _, offset_buffer, data_buffer = array.buffers()
        # A slice of an Arrow array shares its parent's buffers, and starts at ``array.offset``.
        offsets = np.frombuffer(offset_buffer, np.int32, array.offset + len(array) + 1)
        data = np.frombuffer(data_buffer or b"", np.uint8)
        return cls(data[: offsets[-1]], offsets[array.offset :])

    @classmethod
    def checked(cls, data: Ints, offsets: Ints) -> "Texts":
        """Return the strings in two buffers from a file, or raise a ValueError if they are invalid.

        The compiled look-up checks no bounds, so it must never be given damaged buffers.
        """
        if not (data.dtype == np.uint8 and offsets.dtype == np.int32 and len(offsets)):
            raise ValueError("These are no texts.")
        texts = cls(data.ravel(), offsets.ravel())
        texts.array.validate(full=True)
        return texts

    @property
    def array(self) -> pa.Array:
        """The strings as an Arrow array, which shares the buffers."""
        return pa.StringArray.from_buffers(
            len(self), pa.py_buffer(self.offsets), pa.py_buffer(self.data)
        )

    def hashes(self) -> Ints:
        """Return the 64-bit SipHash of each string."""
        return siphash(self.data, self.offsets, *_SIPHASH_KEY)

    def find(self, wanted: "Texts") -> Ints:
        """Return the first position of each wanted string, or -1 for one that is absent."""
        return self._probe(self._hash_table, wanted, insert=False)

    def position(self, text: str) -> int:
        """Return the first position of one string, or -1 if it is absent."""
        return int(self.find(Texts.of([text]))[0])

    def factorized(self) -> tuple[Ints, pa.Array]:
        """Return each string's position among the distinct strings, and those in their order.

        For millions of strings this takes half the time of Arrow's ``dictionary_encode``.
        """
        earlier = self._probe(np.full(2 * len(self) + 1, EMPTY, np.int32), self, insert=True)
        is_first = earlier == EMPTY
        numbers = np.cumsum(is_first) - 1
        return np.where(is_first, numbers, numbers[earlier]), self.array.filter(is_first)

    @cached_property
    def _hash_table(self) -> Ints:
        """An open-addressing table of the strings' positions, which is at most half full."""
        table = np.full(2 * len(self) + 1, EMPTY, np.int32)
        self._probe(table, self, insert=True)
        return table

    def _probe(self, table: Ints, wanted: "Texts", insert: bool) -> Ints:
        """Look the strings up in the hash table. With ``insert``, add those that it lacks."""
        return find_texts(
            table, self.data, self.offsets, wanted.data, wanted.offsets, wanted.hashes(), insert
        )

    def __reduce__(self) -> tuple:
        """Pickle without the hash table, which could arrive read-only and is quick to rebuild."""
        return Texts, (self.data, self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        selected = self.array[index]
        return tuple(selected.to_pylist()) if isinstance(index, slice) else selected.as_py()

    def __iter__(self) -> Iterator[str]:
        return iter(self.array.to_pylist())

    def __contains__(self, text: object) -> bool:
        return isinstance(text, str) and pc.index(self.array, text).as_py() >= 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Texts | tuple) and self.array.equals(as_arrow(other))


def as_arrow(texts: Sequence[str] | np.ndarray | pa.Array) -> pa.Array:
    """Return any sequence of strings as an Arrow array with 32-bit offsets."""
    return pa.array(texts.array if isinstance(texts, Texts) else texts, pa.string())
