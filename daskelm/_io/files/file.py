"""Reading the bytes of one input file, on a local disk or in remote storage.

Training reads a file many times, and a read can fail in three ways that need different advice:
the file has changed since it was listed, the storage has failed (a token has expired, say), or the
content is damaged. *Decoders*, such as a Parquet reader or a decompressor, report all three alike,
so this module detects the first two itself.
"""

import io
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import infer_compression

from daskelm._data.rows.hashing import digest
from daskelm._data.storage.locations import (
    Location,
    StorageError,
    changed_error,
    naming_errors,
    not_visible_error,
    version_stamp,
    without_query,
)
from daskelm._errors import UserError

# Reading this far ahead hides a request's latency, and wastes little if only a header is wanted.
_READ_AHEAD_BYTES = 2**23
# Hashing whole files would take as long as reading all the data, so only ranges of this size are
# hashed. At the ends of a file, they hold a CSV header or a Parquet footer with its statistics.
DIGESTED_BYTES = 2**16


@contextmanager
def as_user_error(problem: str, *errors: type[Exception]) -> Iterator[None]:
    """Turn these errors, which a decoder raises for bad input, into "<problem>: <error>"."""
    try:
        yield
    except (StorageError, FileNotFoundError, MemoryError, UserError):
        raise  # These do not mean bad content, although they may be subclasses of ``errors``.
    except errors as error:
        raise UserError(f"{problem}: {error}") from error


@dataclass(frozen=True)
class File:
    """An input file as it was when it was listed. It can be sent to Dask workers.

    Attributes
    ----------
    file_system
        The fsspec file system that holds the file.
    path
        The absolute path within that file system.
    stamp
        The file's size and its version (an ETag or a time of change), with a space between.
    partitions
        The columns and values that the file's folders name, as ``year=2024`` does. They are
        texts, or in a Delta Lake table Arrow scalars.
    fetched
        Byte ranges that have been downloaded, by their offsets. If this is set, reads are served
        from these ranges alone.
    """

    file_system: AbstractFileSystem
    path: str
    stamp: str
    partitions: Mapping[str, Any] = field(default_factory=dict, hash=False)
    fetched: Mapping[int, bytes] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def at(cls, file_system: AbstractFileSystem, path: str) -> "File":
        """Return the file at this path, with its present size and version."""
        with naming_errors(path):
            return cls(file_system, path, version_stamp(file_system.info(path)))

    @classmethod
    def of(cls, location: Location) -> "File":
        """Return the file that a local `Path` or a remote `UPath` names."""
        if isinstance(location, Path):
            return cls.at(LocalFileSystem(), location.absolute().as_posix())
        return cls.at(location.fs, location.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.file_system, LocalFileSystem)

    @contextmanager
    def checking_unchanged(self) -> Iterator[None]:
        """Raise on leaving if the file has changed, even in place of another error."""
        try:
            yield
        except Exception:
            self._check_unchanged()
            raise
        self._check_unchanged()

    def fetch(self, ranges: Sequence[range]) -> "File":
        """Download these byte ranges concurrently, and return a file that holds only them."""
        starts = [span.start for span in ranges]
        stops = [span.stop for span in ranges]
        with self.checking_unchanged(), naming_errors(self.path):
            parts = self.file_system.cat_ranges([self.path] * len(ranges), starts, stops)
            for part, span in zip(parts, ranges, strict=True):
                if isinstance(part, Exception):
                    raise part
                if len(part) > len(span):
                    raise OSError("its server cannot send a part of a file. Download it.")
        return replace(self, fetched=dict(zip(starts, parts, strict=True)))

    @contextmanager
    def open(self, read_ahead: bool = False) -> Iterator["RecordingReader"]:
        """Yield a binary stream of the file as it is stored.

        If the storage fails, its error is raised, even if a decoder has raised another instead.
        ``read_ahead`` suits a remote file that will be read from start to end.
        """
        if self.fetched is not None:
            with _FetchedRanges(self.fetched) as ranges:
                yield RecordingReader(ranges)
            return
        caching = {"block_size": _READ_AHEAD_BYTES} if read_ahead else {"cache_type": "none"}
        with self.checking_unchanged():
            with naming_errors(self.path):
                raw = self.file_system.open(self.path, "rb", **({} if self.is_local else caching))
            with raw:
                reader = RecordingReader(raw)
                try:
                    yield reader
                finally:
                    if reader.failure:
                        with naming_errors(self.path):
                            raise reader.failure

    @contextmanager
    def open_decompressed(self) -> Iterator[IO[bytes]]:
        """Yield a binary stream of the content, decompressed as the file's suffix says."""
        name = without_query(self.path)
        compression = infer_compression(name)
        with self.open(read_ahead=True) as reader:
            if compression == "zip":  # fsspec would take the first member, whatever the rest are.
                yield _open_only_csv_member(reader, name)
            else:
                yield compr[compression](reader, mode="rb")

    def _check_unchanged(self) -> None:
        self.file_system.invalidate_cache(self.path)
        try:
            current = File.at(self.file_system, self.path)
        except FileNotFoundError as error:
            raise not_visible_error(self.path) from error
        if current.stamp != self.stamp:
            raise changed_error(self.path)


class RecordingReader(io.BufferedIOBase):
    """A binary stream that keeps the error of a failed read, which a decoder may disguise."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.failure: Exception | None = None

    def read(self, size: int | None = -1) -> bytes:
        try:
            return self._raw.read(-1 if size is None else size)
        except Exception as error:
            self.failure = error
            raise

    def read1(self, size: int = -1) -> bytes:
        return self.read(size)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._raw.seek(offset, whence)

    def tell(self) -> int:
        return self._raw.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class _FetchedRanges(AbstractBufferedFile):
    """A stream over downloaded byte ranges. A read stops at a range's end as at a file's end."""

    def __init__(self, parts_by_offset: Mapping[int, bytes]) -> None:
        self._parts = parts_by_offset
        self._offsets = sorted(parts_by_offset)
        last = self._offsets[-1]
        super().__init__(None, "", cache_type="none", size=last + len(parts_by_offset[last]))

    def _fetch_range(self, start: int, end: int) -> bytes:
        """Return these bytes of the file. fsspec builds ``read`` and ``seek`` on this method."""
        offset = self._offsets[bisect_right(self._offsets, start) - 1]
        return self._parts[offset][start - offset : end - offset] if offset <= start else b""


def _open_only_csv_member(reader: RecordingReader, path: str) -> IO[bytes]:
    """Open the one table in a zip archive, ignoring hidden files and those that macOS adds."""
    # A `RuntimeError` means that the archive has a password.
    with as_user_error(f"{path} cannot be read as a zip archive", BadZipFile, RuntimeError):
        archive = ZipFile(reader)
        names = [name for name in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX/)", name)]
        # A .txt file counts as a table only if there is no CSV file, beside which it is a readme.
        for suffixes in (".csv", ".tsv", ".tab"), ".txt":
            if tables := [name for name in names if name.lower().endswith(suffixes)]:
                break
        if len(tables) == 1:
            return archive.open(tables[0])
    advice = f" To read several, pass 'zip://**/*.csv::{path}'." if tables else ""
    raise UserError(f"{path} holds {len(tables)} CSV files, where one is expected.{advice}")


def fingerprint_files(files: Sequence[File]) -> str:
    """Return a hash that changes when the files do, by which a resumed fit recognises its data."""
    return digest(
        [
            (_stable_path(file), file.stamp, dict(file.partitions), _digest_of_ends(file))
            for file in files
        ]
    )


def _stable_path(file: File) -> str:
    """Return the path without a URL's query, since a signature in it is made anew for each run.

    Where the server gives no version, so that the stamp ends in "None", the query stays: it may be
    all that names the file.
    """
    return file.path if file.stamp.endswith(" None") else without_query(file.path)


def _digest_of_ends(file: File) -> str:
    """Return a digest of a local file's first and last bytes, or "" for a remote file.

    Archives and copies set a local file's time at will, so the time alone proves too little.
    """
    if not file.is_local:
        return ""
    with file.open() as reader:
        head = reader.read(DIGESTED_BYTES)
        reader.seek(max(reader.seek(0, os.SEEK_END) - DIGESTED_BYTES, 0))
        return digest(head, reader.read())
