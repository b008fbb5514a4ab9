"""Running a measurement in a process of its own, and printing tables."""

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any


def isolated(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The function's result, and the peak resident memory of its process in MB."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    return function(*arguments), peak_memory()


def peak_memory() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(columns)
    row(["---"] * len(columns))


def row(cells: Sequence[Any]) -> None:
    """A line of a Markdown table."""
    print("|", " | ".join(map(_cell, cells)), "|", flush=True)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return "" if value != value else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
    return str(value)
