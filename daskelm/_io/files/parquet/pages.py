"""Starting to read a Parquet column in the middle of a row group.

A Parquet file is divided into row groups. Within one, each column is stored as a *column chunk*:
an optional dictionary page followed by data pages, each of which starts with a header.

Arrow always decodes a row group from its first row, so reading a huge one in many parts would take
quadratic time. But a data page needs only the dictionary to be decoded. So this module finds the
pages by their headers, and shows Arrow a file from which the earlier data pages have been cut out.
"""

import io
import os
from bisect import bisect_right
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
_THRIFT_INTEGERS = 5, 6  # These have 32 and 64 bits. No header has shorter ones.
_THRIFT_BINARY = 8
_THRIFT_STRUCT = 12
_VARINT_BASE = 128  # Each byte of an integer holds seven of its bits.

_HEADER_BUFFER_BYTES = 1024  # This holds nearly any page header, so that each costs one request.


class PageSkippingReader(RecordingReader):
    """A file as it would be without the first data pages of the column chunk that is being read."""

    skipped = range(0)  # These are the byte offsets of the pages that are cut out.

    def skip_to(self, row: int, file: File, chunk: pq.ColumnChunkMetaData) -> int:
        """Skip the pages before the one that holds this row of the chunk, and count their rows.

        The column must have one value in each row, and so cannot be a list.
        """
        # A file with ``fetched`` bytes is in memory. The cache would keep those bytes alive, and
        # would save no requests, so it is bypassed.
        locate = _locate_data_pages if file.fetched is None else _locate_data_pages.__wrapped__
        offsets, first_rows = locate(file, byte_range(chunk).start, chunk.num_values)
        page = bisect_right(first_rows, row) - 1
        self.skipped = range(offsets[0], offsets[page])
        # Arrow still expects the chunk's full number of rows. So reads stop at the shortened
        # chunk's end, or Arrow would take the next column's pages for the missing ones.
        self._end = int(offsets[-1]) - len(self.skipped)
        return int(first_rows[page])

    def read(self, size: int | None = -1) -> bytes:
        """Return the next bytes, as if the skipped pages had been deleted from the file."""
        if not (self.skipped and size):
            return super().read(size)
        start = self.tell()
        stop = max(min(start + size, self._end), start)
        cut = min(max(self.skipped.start, start), stop)
        before_cut = super().read(cut - start)
        self.seek(cut + len(self.skipped))
        after_cut = super().read(stop - cut)
        self.seek(stop)
        return before_cut + after_cut


def byte_range(chunk: pq.ColumnChunkMetaData) -> range:
    """Return the bytes of the file that a column chunk takes."""
    # Some writers give an absent dictionary the offset 0.
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
    return range(start, start + chunk.total_compressed_size)


@lru_cache(maxsize=4096)  # This covers the column chunks that a process is working through.
def _locate_data_pages(file: File, offset: int, n_rows: int) -> Ints:
    """Return the byte offset and the first row of each data page of the chunk at ``offset``.

    The result has the shape (2, n_pages + 1). Its last entries are those of the chunk's end.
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
    return np.array([*pages, (offset, row)]).T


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
    """Read an integer of one digit a byte, lowest first. A byte's top bit says that more follow."""
    has_more, digit = divmod(_read_byte(stream), _VARINT_BASE)
    return digit + _VARINT_BASE * _read_unsigned(stream) if has_more else digit


def _read_byte(stream: IO[bytes]) -> int:
    if not (byte := stream.read(1)):
        raise pa.ArrowInvalid("The file ends within a page header.")
    return byte[0]
