"""Listing, making and emptying folders by their literal names, on any file system.

fsspec's ``glob``, ``rm`` and ``copy`` take every path for a pattern, so that ``run[1]`` means
``run1``, and so do the ``glob`` and ``unlink`` of a `UPath`. None of them is used here.
"""

import posixpath
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from daskelm._data.storage.locations import Location, reaching

if TYPE_CHECKING:
    from upath import UPath

_AT_ONCE = 16  # requests in flight: hides most of a store's latency, with few threads
Item = TypeVar("Item")
Answer = TypeVar("Answer")


def concurrently(ask: Callable[[Item], Answer], items: Iterable[Item]) -> list[Answer]:
    """The answers in order, for a function that mostly waits for a store."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(ask, items))


def names_in(folder: Location) -> list[str]:
    """None, if there is no such folder. This needs no right to anything outside it."""
    with suppress(FileNotFoundError):
        if isinstance(folder, Path):
            return [path.name for path in folder.iterdir()]
        folder.fs.invalidate_cache()
        # Some stores list a folder's own marker among its entries.
        paths = {path.strip("/") for path in folder.fs.ls(folder.path, detail=False)}
        return [posixpath.basename(path) for path in paths - {folder.path.strip("/")}]
    return []


def files_below(folder: "UPath") -> list[str]:
    """By their paths from the folder."""
    folder.fs.invalidate_cache()
    paths = (path for path in folder.fs.find(folder.path) if not path.endswith("/"))
    return [posixpath.relpath(path, folder.path) for path in paths]


def make_folder(folder: Location) -> None:
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
    elif not folder.fs.async_impl:  # object stores have none, and would make a mistyped bucket
        with reaching(folder, "write"):
            folder.fs.makedirs(folder.path, exist_ok=True)


def delete(folder: Location, names: Iterable[str]) -> None:
    """Delete these files of the folder, or fail: some stores do not report a refusal."""

    def one(name: str) -> None:
        with reaching(folder / name, "delete"), suppress(FileNotFoundError):
            if isinstance(folder, Path):
                (folder / name).unlink()
            else:
                folder.fs.rm_file(f"{folder.path.rstrip('/')}/{name}")

    concurrently(one, doomed := set(names))
    if doomed and not isinstance(folder, Path) and (left := doomed & set(files_below(folder))):
        with reaching(folder / min(left), "delete"):
            raise PermissionError("the store refuses.")


def prune(folder: "UPath") -> None:
    """Remove the folder and those in it where they are empty, if the file system has folders."""
    if folder.fs.async_impl:
        return
    with suppress(OSError):  # it is gone already, or someone else is writing to it
        for name in names_in(folder):
            if (folder / name).is_dir():
                prune(folder / name)
        if not names_in(folder):  # Arrow's rmdir would take the content too
            folder.fs.rmdir(folder.path)
