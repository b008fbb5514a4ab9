"""Array types, and the matrix that lets sparse inputs stay sparse inside H."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[Any]
Bools: TypeAlias = NDArray[np.bool_]
Matrix: TypeAlias = Any  # a NumPy array or a SciPy sparse array
_LINE = 64  # bytes


def dense(matrix: Matrix) -> Floats:
    return matrix.toarray() if sp.issparse(matrix) else matrix


def take_rows(rows: Any, index: Bools | Ints | slice) -> Any:
    """Rows by position, of an array, a frame or ``None``."""
    if (
        type(rows) is np.ndarray
        and rows.flags.c_contiguous
        and getattr(index, "dtype", 0) == np.intp
    ):
        return rows.take(np.asarray(index), axis=0)  # several times as fast for short rows
    return None if rows is None else getattr(rows, "iloc", rows)[index]


def stack_rows(matrices: Sequence[Matrix]) -> Matrix:
    if any(map(sp.issparse, matrices)):
        return sp.vstack([sp.csr_array(matrix) for matrix in matrices], format="csr")
    return np.concatenate(matrices)


def squared_norms(matrix: Matrix) -> Floats:
    """The squared length of each row."""
    if sp.issparse(matrix):
        return matrix.power(2).sum(axis=1)
    return np.einsum("ij,ij->i", matrix, matrix)


def same_values(first: Any, second: Any) -> bool:
    """Bit for bit, whatever their shapes. For short arrays, far quicker than ``array_equal``."""
    return np.asarray(first, float).tobytes() == np.asarray(second, float).tobytes()


def spans(n_rows: int, most: int) -> Iterator[slice]:
    """Cut ``n_rows`` into nearly equal runs of at most ``most`` rows."""
    count = -(-n_rows // max(most, 1))
    for index in range(count):
        yield slice(index * n_rows // count, (index + 1) * n_rows // count)


def aligned(size: int, dtype: Any) -> np.ndarray:
    """An empty array that starts on a cache line, so that no vector load straddles two."""
    raw = np.empty(size * np.dtype(dtype).itemsize + _LINE, np.uint8)
    start = -raw.__array_interface__["data"][0] % _LINE
    return raw[start : start + len(raw) - _LINE].view(dtype)


@dataclass(frozen=True)
class Stacked:
    """The matrix ``[left right] - outer(scale, shift)``, never formed.

    ``left`` is sparse (it has no columns for dense input) and ``right`` is dense. The rank-one
    term is what centring and weighting the rows would add to ``left``, filling it.
    """

    left: Matrix
    right: Floats
    scale: Floats
    shift: Floats

    @classmethod
    def of(cls, right: Floats, left: Matrix | None = None) -> "Stacked":
        n_rows = len(right)
        left = np.empty((n_rows, 0)) if left is None else left
        return cls(left, right, np.ones(n_rows), np.zeros(left.shape[1]))

    @classmethod
    def concatenate(cls, parts: Sequence["Stacked"]) -> "Stacked":
        """Stack matrices that have not been centred."""
        return cls.of(stack_rows([p.right for p in parts]), stack_rows([p.left for p in parts]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.right), self._split + self.right.shape[1]

    @property
    def _split(self) -> int:
        return self.left.shape[1]

    def __matmul__(self, coef: Floats) -> Floats:
        head, tail = coef[: self._split], coef[self._split :]
        product = self.right @ tail.astype(self.right.dtype, copy=False)
        if not self._split:
            return product
        return product + self.left @ head - np.multiply.outer(self.scale, self.shift @ head)

    def transposed_dot(self, values: Floats) -> Floats:
        """``self.T @ values``."""
        tail = (values.T.astype(self.right.dtype, copy=False) @ self.right).T
        if not self._split:
            return tail.astype(float, copy=False)
        head = self.left.T @ values - np.multiply.outer(self.shift, self.scale @ values)
        return np.concatenate([head, tail])

    def inner(self, other: "Stacked") -> Floats:
        """``self @ other.T``, for matrices with the same shift."""
        product = self.right @ other.right.T
        if self._split:
            product += dense(self.left @ other.left.T)
            product -= np.outer(self.left @ self.shift, other.scale)
            rest = other.left @ self.shift - other.scale * (self.shift @ self.shift)
            product -= np.outer(self.scale, rest)
        return product

    def squared_norms(self) -> Floats:
        cross = self.scale * (self.shift @ self.shift) - 2 * (self.left @ self.shift)
        return squared_norms(self.left) + squared_norms(self.right) + self.scale * cross

    def centred(self, mean: Floats) -> "Stacked":
        """Subtract ``mean`` from each row of a matrix that has not been weighted."""
        return replace(self, right=self.right - mean[self._split :], shift=mean[: self._split])

    def scale_rows(self, factors: Floats) -> "Stacked":
        left = sp.diags_array(factors) @ self.left if self._split else self.left
        return Stacked(left, self.right * factors[:, None], self.scale * factors, self.shift)

    def scale_columns(self, factors: Floats) -> "Stacked":
        head, tail = factors[: self._split], factors[self._split :]
        left = self.left @ sp.diags_array(head) if self._split else self.left
        return Stacked(left, self.right * tail, self.scale, self.shift * head)

    def rows(self, index: Bools | slice) -> "Stacked":
        return Stacked(self.left[index], self.right[index], self.scale[index], self.shift)

    def columns(self, index: Ints) -> "Stacked":
        """Keep the columns in ``index``, which is sorted."""
        head, tail = index[index < self._split], index[index >= self._split] - self._split
        return Stacked(self.left[:, head], self.right[:, tail], self.scale, self.shift[head])

    def with_ones(self) -> "Stacked":
        """Append the intercept's column."""
        return replace(self, right=np.column_stack([self.right, self.scale]))

    def toarray(self) -> Floats:
        if not self._split:
            return self.right
        return np.hstack([self.left.toarray() - np.outer(self.scale, self.shift), self.right])


def arrays_in(content: Any) -> Iterator[np.ndarray]:
    """Every array inside nested records."""
    if isinstance(content, np.ndarray):
        yield content
    elif sp.issparse(content):
        yield from (content.data, content.indices)
    elif is_dataclass(content):
        yield from arrays_in([getattr(content, field.name) for field in fields(content)])
    elif isinstance(content, dict):
        yield from arrays_in(list(content.values()))
    elif isinstance(content, tuple | list):
        for item in content:
            yield from arrays_in(item)
