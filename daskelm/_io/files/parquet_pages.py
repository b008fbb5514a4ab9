"""Starting to read a Parquet column in the middle of a row group.

Arrow decodes a row group from its first row, so that reading a huge one in parts would take
quadratic time. But a column is a run of pages, which need only its dictionary to be decoded. So
Arrow is shown a file from which the earlier pages have been cut out.
"""

import io
import os
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from daskelm._io.files.file import File, Reader
from daskelm._math.arrays import Ints

# Fields of PageHeader in parquet.thrift. Both kinds of data page header start with their count.
_STORED_SIZE, _DATA_PAGE, _DATA_PAGE_V2, _N_VALUES = 3, 5, 8, 1
# Types in Thrift's compact protocol.
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12
_HEADER_BYTES = 1024  # holds nearly any page header, so that each costs one request


@dataclass(frozen=True)
class Cut:
    """Hides bytes ``start`` to ``stop`` of a column that ends at ``end``, and with them rows."""

    start: int
    stop: int
    end: int
    n_rows: int


def byte_range(chunk: pq.ColumnChunkMetaData) -> range:
    # Some writers give an absent dictionary the offset 0.
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
    return range(start, start + chunk.total_compressed_size)


def cut_before(file: File, chunk: pq.ColumnChunkMetaData, row: int) -> Cut:
    """The pages before the one that holds ``row``. The column must have one value a row."""
    # The cache would keep fetched bytes alive, and has nothing to save on them.
    find = _data_pages if file.fetched is None else _data_pages.__wrapped__
    offsets, first_rows = find(file, byte_range(chunk).start, chunk.num_values)
    page = np.searchsorted(first_rows, row, "right") - 1
    return Cut(int(offsets[0]), int(offsets[page]), int(offsets[-1]), int(first_rows[page]))


@lru_cache(maxsize=4096)  # columns of the row groups that a process is working through
def _data_pages(file: File, offset: int, n_rows: int) -> tuple[Ints, Ints]:
    """Each data page's offset and first row, and those of the column's end."""
    pages, row = [], 0
    with file.open() as reader:
        stream = io.BufferedReader(reader, _HEADER_BYTES)
        while row < n_rows:
            stream.seek(offset)
            header = _struct(stream)
            if header.get(_STORED_SIZE, -1) < 0:
                raise pa.ArrowInvalid("A page header has no size.")
            if data := header.get(_DATA_PAGE) or header.get(_DATA_PAGE_V2):
                pages.append((offset, row))
                row += data.get(_N_VALUES, 0)
            offset = stream.tell() + header[_STORED_SIZE]
    if row != n_rows:
        raise pa.ArrowInvalid("The pages hold more rows than the footer says.")
    offsets, first_rows = np.array([*pages, (offset, row)]).T
    return offsets, first_rows


def _struct(stream: IO[bytes]) -> dict[int, Any]:
    """The integers and inner structs of a Thrift struct, by field number."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := _byte(stream):
        step, kind = divmod(tag, 16)
        number = number + step if step else _signed(stream)
        if kind in _INTEGERS:
            fields[number] = _signed(stream)
        elif kind == _STRUCT:
            fields[number] = _struct(stream)
        elif kind == _BINARY:
            stream.seek(_unsigned(stream), os.SEEK_CUR)
        elif kind not in _BOOLEANS:
            raise pa.ArrowInvalid("A page header is malformed.")
    return fields


def _signed(stream: IO[bytes]) -> int:
    zigzag = _unsigned(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _unsigned(stream: IO[bytes]) -> int:
    byte = _byte(stream)
    return byte if byte < 128 else byte - 128 + (_unsigned(stream) << 7)


def _byte(stream: IO[bytes]) -> int:
    if not (byte := stream.read(1)):
        raise pa.ArrowInvalid("The file ends within a page header.")
    return byte[0]


class Spliced(Reader):
    """A file as it would be without its ``cut``, which may change between columns."""

    cut: Cut | None = None

    def read(self, size: int | None = -1) -> bytes:
        if self.cut is None or size is None or size < 0:
            return super().read(size)
        start, hidden = self.tell(), self.cut.stop - self.cut.start
        # Arrow expects the hidden rows as well, and must not look for them in the next column.
        stop = max(min(start + size, self.cut.end - hidden), start)
        middle = min(max(self.cut.start, start), stop)
        before = super().read(middle - start)
        self.seek(middle + hidden)
        after = super().read(stop - middle)
        self.seek(stop)
        return before + after
