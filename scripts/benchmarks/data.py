"""Real and generated data sets."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import zarr
from sklearn.datasets import load_svmlight_file

Data = tuple[np.ndarray, np.ndarray]
FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
_SPARSE_WIDTHS = {"dexter": 20_000, "dorothea": 100_000}


def real(folder: Path, name: str) -> Data:
    """One of the papers' sets, with text columns as indicators."""
    if name in _SPARSE_WIDTHS:
        path = folder / f"{name}.svmlight.gz"
        return load_svmlight_file(path, n_features=_SPARSE_WIDTHS[name], zero_based=False)
    frame = pd.read_csv(folder / f"{name}.csv.gz").drop(columns="split", errors="ignore")
    return pd.get_dummies(frame.drop(columns="target")).to_numpy(float), frame["target"].to_numpy()


def fashion(part: str) -> Data:
    """``part`` is "train" or "t10k"."""

    def read(kind: str, offset: int) -> np.ndarray:
        content = gzip.decompress((FASHION / f"{part}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=offset)

    return read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8)


FUNCTIONS = {
    "smooth": lambda x: np.sin(x[0]) + x[1] * x[2] + np.abs(x[3]),
    "products": lambda x: x[0] * x[1] + np.sin(2 * x[2]) * x[3] + np.abs(x[4]),
    "nested": lambda x: (
        np.sin(x[0] + x[1] * x[2])
        + 2 * np.exp(-(x[3] ** 2) - x[4] ** 2)
        + np.tanh(x[5] * x[6] * x[7])
    ),
    "steps": lambda x: 2.0 * (x[0] > 0.5) * (x[1] < 0) + np.where(x[2] > 0, x[3], -1) + (x[4] > 1),
}


def generated(n_rows: int, n_inputs: int, seed: int, function: str = "smooth") -> Data:
    """Normal inputs, of which a few matter, and noise of 0.3."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_inputs))
    return X, FUNCTIONS[function](X.T) + 0.3 * rng.standard_normal(n_rows)


def store(folder: Path, n_rows: int, n_inputs: int, chunks: tuple[int, int] | None = None) -> Path:
    """A zarr group of generated rows, with zarr's default compression; written once."""
    chunks = chunks or (min(n_rows, 800_000 // n_inputs), n_inputs)
    path = folder / f"{n_rows}x{n_inputs}-in-{chunks[0]}x{chunks[1]}.zarr"
    if not path.exists():
        group = zarr.open_group(draft := path.with_suffix(".tmp"), mode="w")
        X = group.create_array("X", shape=(n_rows, n_inputs), chunks=chunks, dtype=float)
        y = group.create_array("y", shape=(n_rows,), chunks=chunks[:1], dtype=float)
        for start in range(0, n_rows, 10**6):
            rows = slice(start, min(start + 10**6, n_rows))
            X[rows], y[rows] = generated(rows.stop - start, n_inputs, seed=start + 1)
        draft.rename(path)
    return path


def cached(path: Path) -> Path:
    """Read a store once, so that no contender waits for the disk."""
    for file in filter(Path.is_file, path.rglob("*")):
        file.read_bytes()
    return path
