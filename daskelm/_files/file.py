"""One input file, read so that a change to it, a failing store and damage are told apart."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from dask.base import tokenize
from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from daskelm._locations import Location, StorageError, reaching
from daskelm._rows.stamps import changed, out_of_sight, stamp

_SAMPLE_BYTES = 2**16  # at either end: holds a header, or a Parquet footer with its statistics


# Decoders raise `OSError` for damage too, so these must be let through first.
NOT_DAMAGE = StorageError, FileNotFoundError, MemoryError


@dataclass(frozen=True)
class File:
    """``partitions`` are the columns that its folders name, as in ``year=2024``."""

    system: AbstractFileSystem
    path: str
    stamp: str
    partitions: Mapping[str, str | None] = field(default_factory=dict, hash=False)

    @classmethod
    def at(cls, system: AbstractFileSystem, path: str) -> "File":
        with reaching(path):
            return cls(system, path, stamp(system.info(path)))

    @classmethod
    def of(cls, place: Location) -> "File":
        if isinstance(place, Path):
            return cls.at(LocalFileSystem(), place.absolute().as_posix())
        return cls.at(place.fs, place.path)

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

    @contextmanager
    def open(self) -> Iterator["Reader"]:
        """A failure of the store leaves as an `OSError`, whatever a decoder made of it."""
        with self.unchanged():
            with reaching(self.path):
                raw = self.system.open(self.path, "rb")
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
        with self.open() as reader:
            yield compr[infer_compression(self.path)](reader, mode="rb")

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


def identity(files: Sequence[File]) -> str:
    """A text that changes when the files do."""
    return tokenize([(f.path, f.stamp, dict(f.partitions), _sample(f)) for f in files])


def _sample(file: File) -> str:
    """Archives and copies set a local file's time at will, so some of its content counts too."""
    if not file.is_local:
        return ""
    with file.open() as reader:
        head = reader.read(_SAMPLE_BYTES)
        reader.seek(max(reader.seek(0, os.SEEK_END) - _SAMPLE_BYTES, 0))
        return tokenize(head, reader.read())
