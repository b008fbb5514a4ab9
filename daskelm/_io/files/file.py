"""One input file, read so that a change to it, a failing store and damage are told apart."""

import io
import os
import re
import zipfile
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from daskelm._data.rows.hashing import digest
from daskelm._data.storage.locations import (
    Location,
    StorageError,
    changed,
    out_of_sight,
    reaching,
    stamp,
    without_query,
)
from daskelm._errors import UserError

_READ_AHEAD = 2**23  # hides a request's latency, and is no great loss if only a header is wanted
_SAMPLE_BYTES = 2**16  # at either end: holds a header, or a Parquet footer with its statistics


# Decoders raise `OSError` for damage too, so these must be let through first.
NOT_DAMAGE = StorageError, FileNotFoundError, MemoryError


@dataclass(frozen=True)
class File:
    """``partitions`` are the columns that its folders name, as in ``year=2024``.

    ``fetched`` holds parts of the content by their offsets. If there are any, only they are read.
    """

    system: AbstractFileSystem
    path: str
    stamp: str
    partitions: Mapping[str, str | None] = field(default_factory=dict, hash=False)
    fetched: Mapping[int, bytes] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def at(cls, system: AbstractFileSystem, path: str) -> "File":
        with reaching(path):
            return cls(system, path, stamp(system.info(path)))

    @classmethod
    def of(cls, place: Location) -> "File":
        if isinstance(place, Path):
            return cls.at(LocalFileSystem(), place.absolute().as_posix())
        return cls.at(place.fs, place.path)

    def __sizeof__(self) -> int:
        """Dask asks this, to weigh what a worker holds and to spill it."""
        return object.__sizeof__(self) + sum(map(len, (self.fetched or {}).values()))

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, LocalFileSystem)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Fail afterwards if the file is not as it was, whatever else went wrong meanwhile."""
        try:
            yield
        except Exception:
            self._verify()
            raise
        self._verify()

    def fetch(self, ranges: Sequence[range]) -> "File":
        """Download these bytes and no others, all at once."""
        starts, stops = [own.start for own in ranges], [own.stop for own in ranges]
        with self.unchanged(), reaching(self.path):
            parts = self.system.cat_ranges([self.path] * len(ranges), starts, stops)
            for failure in (part for part in parts if isinstance(part, Exception)):
                raise failure
            if any(len(part) > len(own) for part, own in zip(parts, ranges, strict=True)):
                raise OSError("its server cannot send a part of a file. Download it.")
        return replace(self, fetched=dict(zip(starts, parts, strict=True)))

    @contextmanager
    def open(self, in_order: bool = False) -> Iterator["Reader"]:
        """A failure of the store leaves as an `OSError`, whatever a decoder made of it.

        A remote file is read ahead only if it is to be read ``in_order``.
        """
        if self.fetched is not None:
            yield Reader(_Fetched(self.fetched))
            return
        options = {"block_size": _READ_AHEAD} if in_order else {"cache_type": "none"}
        with self.unchanged():
            with reaching(self.path):
                raw = self.system.open(self.path, "rb", **({} if self.is_local else options))
            with raw:
                reader = Reader(raw)
                try:
                    yield reader
                finally:
                    if reader.failure:
                        with reaching(self.path):
                            raise reader.failure

    @contextmanager
    def open_decompressed(self) -> Iterator[IO[bytes]]:
        compression = infer_compression(without_query(self.path))
        with self.open(in_order=True) as reader:
            if compression == "zip":  # fsspec would take the first member, whatever the rest are
                yield _only_member(reader, without_query(self.path))
            else:
                yield compr[compression](reader, mode="rb")

    def _verify(self) -> None:
        self.system.invalidate_cache(self.path)
        try:
            now = File.at(self.system, self.path)
        except FileNotFoundError as error:
            raise out_of_sight(self.path) from error
        if now.stamp != self.stamp:
            raise changed(self.path)


class Reader(io.BufferedIOBase):
    """A binary file that remembers a failed read."""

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


class _Fetched:
    """Parts of a file, each of which ends as the file would."""

    def __init__(self, parts: Mapping[int, bytes]) -> None:
        self._parts, self._starts, self._position = parts, sorted(parts), 0

    def read(self, size: int) -> bytes:
        start = self._starts[max(bisect_right(self._starts, self._position) - 1, 0)]
        offset = self._position - start
        content = self._parts[start][offset : offset + size] if offset >= 0 else b""
        self._position += len(content)
        return content

    def seek(self, offset: int, whence: int) -> int:
        end = self._starts[-1] + len(self._parts[self._starts[-1]])
        self._position = offset + (0, self._position, end)[whence]
        return self._position

    def tell(self) -> int:
        return self._position


def _only_member(reader: Reader, path: str) -> IO[bytes]:
    """The one table in a zip archive, beside any notes and what macOS adds."""
    try:
        archive = zipfile.ZipFile(reader)
        names = [name for name in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX/)", name)]
        for suffix in r"\.(csv|tsv|tab)$", r"\.txt$":
            if tables := [name for name in names if re.search(suffix, name.lower())]:
                break
        if len(tables) == 1:
            return archive.open(tables[0])
    except (zipfile.BadZipFile, RuntimeError) as error:  # the second is for a password
        raise UserError(f"{path} cannot be read as a zip archive: {error}") from error
    advice = f" To read several, pass 'zip://**/*.csv::{path}'." * bool(tables)
    raise UserError(f"{path} holds {len(tables)} CSV files, where one is expected.{advice}")


def identity(files: Sequence[File]) -> str:
    """A text that changes when the files do."""
    return digest([(_lasting_path(f), f.stamp, dict(f.partitions), _sample(f)) for f in files])


def _lasting_path(file: File) -> str:
    """A signature is made anew for each run. Without a version, though, a query may be the name."""
    return file.path if file.stamp.endswith(" None") else without_query(file.path)


def _sample(file: File) -> str:
    """Archives and copies set a local file's time at will, so some of its content counts too."""
    if not file.is_local:
        return ""
    with file.open() as reader:
        head = reader.read(_SAMPLE_BYTES)
        reader.seek(max(reader.seek(0, os.SEEK_END) - _SAMPLE_BYTES, 0))
        return digest(head, reader.read())
