"""Recording which files a model was trained on, so that an update can tell if it gets them again.

An `Origin` is the data that one command read: its name, and for each file a *mark*, which is a
64-bit hash. A model keeps its origins in its `Provenance`. Saved models hold marks, so the way in
which they are computed must not change.
"""

import hashlib
import os
import posixpath
import re
import warnings
from collections.abc import Sequence

import numpy as np

from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError
from daskelm._io.files.file import DIGESTED_BYTES, File
from daskelm._io.files.listing import DataSource
from daskelm._math.arrays import Ints
from daskelm._model.provenance import Origin, Provenance

_MARK_TYPE = np.dtype("<i8")
# This matches a user and a password, even one with an unescaped slash, or a token alone.
_CREDENTIALS = re.compile(r"(?<=://)([^/@:]*:(?!\d+/)[^@]*@([^/?#]*@)?|[^/?#]*@)")


def origin_of(source: DataSource, rows: Rows) -> Origin:
    """Return the origin of the rows that were read from the files of ``source``.

    Its number of rows is zero, for the fit to fill in.
    """
    if source.format == "zarr":
        identities = [rows.identity()]
    else:
        identities = [_file_identity(file) for file in source.files]
        _warn_of_copies(source.files, identities)
    # Two ``--where`` conditions can take different rows from one file, so they go into its mark.
    # A condition on a partition folder, such as ``year=2024``, takes whole files, and is left out.
    partitioned = next(iter(source.partitions.values())).keys() - set(source.stored_columns)
    suffix = "".join(str(each) for each in source.where if each.column not in partitioned)
    digests = (hashlib.sha256((identity + suffix).encode()).digest() for identity in identities)
    marks = np.frombuffer(b"".join(digest[: _MARK_TYPE.itemsize] for digest in digests), _MARK_TYPE)
    name = without_secrets(source.name)
    if source.snapshot:
        name += f" at version {source.snapshot.version}"
    if source.where:
        name += f" where {' and '.join(map(str, source.where))}"
    return Origin(name, 0, marks)


def _warn_of_copies(files: Sequence[File], identities: list[str]) -> None:
    """Warn of the first file whose identity repeats another's.

    Small files are ignored, since two files without rows are equal too. A file's ``stamp`` is its
    size and its version, with a space between.
    """
    first_files: dict[str, File] = {}
    for file, identity in zip(files, identities, strict=True):
        first = first_files.setdefault(identity, file)
        if first is not file and int(file.stamp.split()[0]) > DIGESTED_BYTES:
            warnings.warn(
                f"{file.path} is a copy of {first.path}, so its rows count twice.", stacklevel=2
            )
            return


def refuse_if_seen(provenance: Provenance, source: DataSource, marks: Ints) -> None:
    """Raise an error if a model has already been trained on any of the source's files.

    ``marks`` has shape (n_files,), in the order of the paths that key ``source.partitions``.
    """
    seen = np.flatnonzero(provenance.has_seen(marks))
    if len(seen):
        name = posixpath.basename(without_secrets(list(source.partitions)[seen[0]]))
        more = f" and {len(seen) - 1:,} more of these files" if len(seen) > 1 else ""
        raise UserError(
            f"The model has already seen {name}{more}, under this name or another, and the rows "
            "would count twice. Leave out what it has seen, or pass --force."
        )


def without_secrets(location: str) -> str:
    """Return a URL without its user, password, query or fragment, and a local path as it is."""
    if "://" not in location:
        return location
    urls = re.split(r"::(?=\w+://)", location)  # fsspec chains URLs, as in "zip://a::s3://b".
    return "::".join(re.split(r"[?#]", _CREDENTIALS.sub("", url))[0] for url in urls)


def _file_identity(file: File) -> str:
    """Return a text by which a file is recognised.

    A local file is known under any name, by its size and by samples of its start, middle and end.
    The values in its partition folders, such as ``year=2024``, are data and count too. A remote
    file is known by its URL and its stamp, which changes when the file does.
    """
    if not file.is_local:
        return f"{without_secrets(file.path)} {file.stamp}"
    partitions = sorted(
        (name, None if value is None else str(value)) for name, value in file.partitions.items()
    )
    digest = hashlib.sha256(repr(partitions).encode())
    with file.open() as reader:
        size = reader.seek(0, os.SEEK_END)
        for start in (0, size // 2, max(size - DIGESTED_BYTES, 0)):
            reader.seek(start)
            digest.update(reader.read(DIGESTED_BYTES))
    return f"{size} {digest.hexdigest()}"
