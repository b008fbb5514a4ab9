"""Starting to read a Parquet column in the middle of a row group.

A Parquet file is divided into row groups. Within one, each column is stored as a *column chunk*:
an optional dictionary page followed by data pages, each of which starts with a header.

Arrow always decodes a row group from its first row, so reading a huge one in many parts would take
quadratic time. But a data page needs only the dictionary to be decoded. So this module finds the
pages by their headers, and shows Arrow a file from which the earlier data pages have been cut out.
"""

import io
import os
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from daskelm._io.files.file import File, RecordingReader
from daskelm._math.arrays import Ints

# These are field numbers of PageHeader in parquet.thrift.
_COMPRESSED_SIZE_FIELD = 3
_DATA_PAGE_FIELD = 5
_DATA_PAGE_V2_FIELD = 8
_N_VALUES_FIELD = 1  # This lies within the header of either kind of data page.

# These are type codes of Thrift's compact protocol, in which page headers are written.
_THRIFT_BOOLEANS = 1, 2
_THRIFT_INTEGERS = 4, 5, 6
_THRIFT_BINARY = 8
_THRIFT_STRUCT = 12

_HEADER_BUFFER_BYTES = 1024  # This holds nearly any page header, so that each costs one request.


@dataclass(frozen=True)
class SkippedPages:
    """The first data pages of a column chunk, which hold ``n_rows`` rows.

    They take the bytes from ``start`` to ``stop`` of the file. The chunk ends at ``chunk_end``.
    """

    start: int
    stop: int
    chunk_end: int
    n_rows: int


class PageSkippingReader(RecordingReader):
    """A file as it would be without the ``skipped`` pages, which are set anew for each column."""

    skipped: SkippedPages | None = None

    def read(self, size: int | None = -1) -> bytes:
        """Return the next bytes, where all that follow the skipped pages have moved forward."""
        if self.skipped is None or size is None or size < 0:
            return super().read(size)
        n_skipped_bytes = self.skipped.stop - self.skipped.start
        start = self.tell()
        # Arrow expects the skipped rows as well, and must not look for them in the next column.
        stop = max(min(start + size, self.skipped.chunk_end - n_skipped_bytes), start)
        cut = min(max(self.skipped.start, start), stop)
        before_cut = super().read(cut - start)
        self.seek(cut + n_skipped_bytes)
        after_cut = super().read(stop - cut)
        self.seek(stop)
        return before_cut + after_cut


def byte_range(chunk: pq.ColumnChunkMetaData) -> range:
    """Return the bytes of the file that a column chunk takes."""
    # Some writers give an absent dictionary the offset 0.
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
    return range(start, start + chunk.total_compressed_size)


def pages_before(file: File, chunk: pq.ColumnChunkMetaData, row: int) -> SkippedPages:
    """Return the data pages before the one that holds this row of the row group.

    The column must have one value in each row, and so cannot be a list.
    """
    # The cache would keep downloaded bytes alive, and has no requests to save on them.
    locate_pages = _locate_data_pages if file.fetched is None else _locate_data_pages.__wrapped__
    offsets, first_rows = locate_pages(file, byte_range(chunk).start, chunk.num_values)
    page = np.searchsorted(first_rows, row, side="right") - 1
    return SkippedPages(
        start=int(offsets[0]),
        stop=int(offsets[page]),
        chunk_end=int(offsets[-1]),
        n_rows=int(first_rows[page]),
    )


@lru_cache(maxsize=4096)  # This covers the column chunks that a process is working through.
def _locate_data_pages(file: File, offset: int, n_rows: int) -> tuple[Ints, Ints]:
    """Return the byte offset and the first row of each data page of the chunk at ``offset``.

    Both arrays have one more entry, for the end of the chunk.
    """
    pages = []
    row = 0
    with file.open() as reader:
        stream = io.BufferedReader(reader, _HEADER_BUFFER_BYTES)
        while row < n_rows:
            stream.seek(offset)
            header = _read_struct(stream)
            if header.get(_COMPRESSED_SIZE_FIELD, -1) < 0:
                raise pa.ArrowInvalid("A page header has no size.")
            if data_header := header.get(_DATA_PAGE_FIELD) or header.get(_DATA_PAGE_V2_FIELD):
                pages.append((offset, row))
                row += data_header.get(_N_VALUES_FIELD, 0)
            offset = stream.tell() + header[_COMPRESSED_SIZE_FIELD]
    if row != n_rows:
        raise pa.ArrowInvalid("The pages hold more rows than the footer says.")
    offsets, first_rows = np.array([*pages, (offset, row)]).T
    return offsets, first_rows


def _read_struct(stream: IO[bytes]) -> dict[int, Any]:
    """Read a Thrift struct, and return its integers and inner structs by their field numbers."""
    fields: dict[int, Any] = {}
    field_number = 0
    while tag := _read_byte(stream):  # A zero byte ends the struct.
        # The upper four bits are the step from the last field number, or 0 if the number follows.
        step, type_code = divmod(tag, 16)
        field_number = field_number + step if step else _read_signed(stream)
        if type_code in _THRIFT_INTEGERS:
            fields[field_number] = _read_signed(stream)
        elif type_code == _THRIFT_STRUCT:
            fields[field_number] = _read_struct(stream)
        elif type_code == _THRIFT_BINARY:
            stream.seek(_read_unsigned(stream), os.SEEK_CUR)
        elif type_code not in _THRIFT_BOOLEANS:  # A boolean's value is its type code.
            raise pa.ArrowInvalid("A page header is malformed.")
    return fields


def _read_signed(stream: IO[bytes]) -> int:
    """Read an integer in zigzag coding, in which 0, 1, 2, 3 stand for 0, -1, 1, -2."""
    zigzag = _read_unsigned(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _read_unsigned(stream: IO[bytes]) -> int:
    """Read an integer of seven bits a byte, lowest first. The eighth bit says that more follow."""
    has_more, low_bits = divmod(_read_byte(stream), 128)
    return low_bits + 128 * _read_unsigned(stream) if has_more else low_bits


def _read_byte(stream: IO[bytes]) -> int:
    if not (byte := stream.read(1)):
        raise pa.ArrowInvalid("The file ends within a page header.")
    return byte[0]
