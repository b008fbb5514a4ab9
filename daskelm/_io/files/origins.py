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
from fsspec.utils import infer_compression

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
    identities = _identities(source, rows)
    if source.format != "zarr":
        _warn_of_copies(source.files, identities)
    name = without_secrets(source.name)
    if source.snapshot:
        name += f" at version {source.snapshot.version}"
    if source.where:
        name += f" where {' and '.join(map(str, source.where))}"
    return Origin(name, 0, _marks(identities, _row_conditions(source)))


def _identities(source: DataSource, rows: Rows) -> list[str]:
    if source.format == "zarr":
        return [rows.identity()]
    return [_file_identity(file) for file in source.files]


def _row_conditions(source: DataSource) -> str:
    """Return the text of the ``--where`` conditions that take some of a file's rows.

    A condition on a partition folder, such as ``year=2024``, takes whole files, and is left out.
    """
    partitioned = next(iter(source.partitions.values())).keys() - set(source.stored_columns)
    return "".join(str(each) for each in source.where if each.column not in partitioned)


def _marks(identities: list[str], conditions: str) -> Ints:
    """Return each file's mark. Two conditions can take different rows of it, so they count too."""
    digests = (hashlib.sha256((identity + conditions).encode()).digest() for identity in identities)
    return np.frombuffer(b"".join(digest[: _MARK_TYPE.itemsize] for digest in digests), _MARK_TYPE)


def _warn_of_copies(files: Sequence[File], identities: list[str]) -> None:
    """Warn of the first file that repeats another's identity, or is its compressed copy.

    Small files are ignored, since two files without rows are equal too. A file's ``stamp`` is its
    size and its version, with a space between.
    """
    first_files: dict[str, File] = {}
    by_path = {file.path: file for file in files}
    for file, identity in zip(files, identities, strict=True):
        first = first_files.setdefault(identity, file)
        is_copy = first is not file and int(file.stamp.split()[0]) > DIGESTED_BYTES
        if infer_compression(file.path) and (stem := file.path.rpartition(".")[0]) in by_path:
            first, is_copy = by_path[stem], True
        if is_copy:
            warnings.warn(
                f"{file.path} is a copy of {first.path}, so its rows count twice.", stacklevel=2
            )
            return


def refuse_if_seen(provenance: Provenance, source: DataSource, rows: Rows) -> None:
    """Raise an error if a model has already read any of the source's files.

    That is so if it read the whole file, or the rows that meet the same ``--where`` conditions.
    """
    identities = _identities(source, rows)
    is_seen = provenance.has_seen(_marks(identities, _row_conditions(source)))
    seen = np.flatnonzero(is_seen | provenance.has_seen(_marks(identities, "")))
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
