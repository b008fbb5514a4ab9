"""Recording which files a model has read, and knowing them again."""

import hashlib
import os
import posixpath
import re
import warnings

import numpy as np

from daskelm._data.rows.rows import Rows
from daskelm._io.files.file import File
from daskelm._io.files.sources import DataSource
from daskelm._math.arrays import Ints
from daskelm._model.provenance import Origin, Provenance

_SAMPLE_BYTES = 2**16  # at the start, the middle and the end of a local file
# A user and a password, even one with an unescaped slash, or a token alone.
_CREDENTIALS = re.compile(r"(?<=://)([^/@:]*:(?!\d+/)[^@]*@([^/?#]*@)?|[^/?#]*@)")


def origin_of(source: DataSource, rows: Rows) -> Origin:
    """With no rows counted yet."""
    if source.listing.format == "zarr":
        contents = [rows.identity().encode()]
    else:
        contents = [_content(file) for file in source.listing.files()]
    digests = b"".join(hashlib.sha256(content).digest()[:8] for content in contents)
    return Origin(without_secrets(source.name), 0, np.frombuffer(digests, "<i8"))


def warn_if_seen(provenance: Provenance, source: DataSource, marks: Ints) -> None:
    if len(seen := np.flatnonzero(provenance.has_seen(marks))):
        name = posixpath.basename(without_secrets(source.listing.paths[seen[0]]))
        more = f" and {len(seen) - 1:,} more of these files" * (len(seen) > 1)
        warnings.warn(
            f"The model has already seen {name}{more}. Those rows will count twice.", stacklevel=2
        )


def without_secrets(location: str) -> str:
    """A URL, or a chain of them, without user, password, query or fragment."""
    if "://" not in location:
        return location
    links = re.split(r"::(?=\w+://)", location)
    return "::".join(re.split(r"[?#]", _CREDENTIALS.sub("", link))[0] for link in links)


def _content(file: File) -> bytes:
    """A local file is known by its size and parts of its content, and so under any name."""
    folders = repr(sorted(file.partitions.items()))
    if not file.is_local:
        return f"{without_secrets(file.path)} {file.stamp}".encode()
    with file.open() as reader:
        size, digest = reader.seek(0, os.SEEK_END), hashlib.sha256(folders.encode())
        for start in (0, size // 2, max(size - _SAMPLE_BYTES, 0)):
            reader.seek(start)
            digest.update(reader.read(_SAMPLE_BYTES))
    return f"{size} {digest.hexdigest()}".encode()
