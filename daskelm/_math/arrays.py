"""Type aliases and helpers for arrays that may be dense or sparse.

The file also holds `Stacked`, the form in which the solvers see H, the matrix of the hidden
layer's outputs. H begins with the inputs themselves, which may be wide and sparse, and goes on
with the neurons' outputs, which are dense. `Stacked` lets the first part stay sparse.
"""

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
FLOAT_BYTES = np.dtype(float).itemsize
# These are about the relative rounding errors of a long sum of products.
FLOAT64_NOISE = 1e-14
FLOAT32_NOISE = 1e-5
DAMPING = 1e-10  # This share of a matrix's size, added to its diagonal, keeps it invertible.
TINY = 1e-100  # This stands for zero in a divisor or a logarithm, and causes no overflow there.


def dense(matrix: Matrix) -> Floats:
    """Return the matrix as a NumPy array, without a copy if it is one already."""
    return matrix.toarray() if sp.issparse(matrix) else matrix


def take_rows(table: Any, index: Bools | Ints | slice) -> Any:
    """Return rows of an array or a data frame by position, or ``None`` if the table is ``None``."""
    if isinstance(table, np.ndarray) and isinstance(index, np.ndarray) and index.dtype != bool:
        # This is several times quicker than indexing, if it follows the order of the memory.
        return table.T.take(index, axis=-1).T if table.flags.fnc else table.take(index, axis=0)
    return None if table is None else getattr(table, "iloc", table)[index]


def stack_rows(matrices: Sequence[Matrix]) -> Matrix:
    """Return the matrices one below the other. The result is sparse if any of them is."""
    if any(map(sp.issparse, matrices)):
        return sp.vstack([sp.csr_array(matrix) for matrix in matrices], format="csr")
    return np.concatenate(matrices)


def squared_norms(matrix: Matrix) -> Floats:
    """Return the squared Euclidean length of each row."""
    if sp.issparse(matrix):
        return matrix.power(2).sum(axis=1)
    return np.einsum("ij,ij->i", matrix, matrix)


def sums_by_group(groups: Ints, min_groups: int, values: Floats) -> Floats:
    """Return the sum of each group's rows of ``values``, of shape (n_groups, n_columns).

    ``groups`` has each row's group number. The result has at least ``min_groups`` rows.
    """
    return np.column_stack([np.bincount(groups, column, min_groups) for column in values.T])


def same_values(first: Any, second: Any) -> bool:
    """Return whether two arrays hold the same floats bit for bit, whatever their shapes.

    For short arrays this is far quicker than ``np.array_equal``.
    """
    return np.asarray(first, float).tobytes() == np.asarray(second, float).tobytes()


def spans(n_rows: int, max_rows: int) -> Iterator[slice]:
    """Yield slices that cut ``n_rows`` into nearly equal parts of at most ``max_rows`` rows."""
    n_spans = -(-n_rows // max(max_rows, 1))  # rounded up
    for index in range(n_spans):
        yield slice(index * n_rows // n_spans, (index + 1) * n_rows // n_spans)


def arrays_in(content: Any) -> Iterator[np.ndarray]:
    """Yield every NumPy array inside nested dataclasses, containers and sparse matrices."""
    if isinstance(content, np.ndarray):
        yield content
    elif sp.issparse(content):
        yield from (content.data, content.indices)
    elif is_dataclass(content):
        yield from arrays_in([getattr(content, field.name) for field in fields(content)])
    elif isinstance(content, dict):
        yield from arrays_in(list(content.values()))
    elif isinstance(content, tuple | list):
        for member in content:
            yield from arrays_in(member)


@dataclass(frozen=True)
class Stacked:
    """The matrix ``hstack([left - outer(scale, shift), right])``, which is never formed.

    ``left`` is sparse, and has no columns if the input is dense. Centring it would fill it in, so
    the means to subtract are kept apart in ``shift``, and the factors by which the rows have been
    multiplied in ``scale``. ``right`` is dense, and is centred and scaled directly.
    """

    left: Matrix  # (n_rows, n_sparse)
    right: Floats  # (n_rows, n_dense)
    scale: Floats  # (n_rows,)
    shift: Floats  # (n_sparse,)

    @classmethod
    def of(cls, right: Floats, left: Matrix | None = None) -> "Stacked":
        """Return ``hstack([left, right])``, neither centred nor scaled."""
        n_rows = len(right)
        left = np.empty((n_rows, 0)) if left is None else left
        return cls(left, right, scale=np.ones(n_rows), shift=np.zeros(left.shape[1]))

    @classmethod
    def concatenate(cls, parts: Sequence["Stacked"]) -> "Stacked":
        """Return the parts one below the other. They must not have been centred."""
        return cls.of(
            right=stack_rows([part.right for part in parts]),
            left=stack_rows([part.left for part in parts]),
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.right), self._n_sparse + self.right.shape[1]

    @property
    def _n_sparse(self) -> int:
        return self.left.shape[1]

    def _split(self, values: Floats) -> tuple[Floats, Floats]:
        """Split one entry per column into the entries for ``left`` and those for ``right``."""
        return values[: self._n_sparse], values[self._n_sparse :]

    def __matmul__(self, coef: Floats) -> Floats:
        left_coef, right_coef = self._split(coef)
        product = self.right @ right_coef.astype(self.right.dtype, copy=False)
        if not self._n_sparse:
            return product
        centring = np.multiply.outer(self.scale, self.shift @ left_coef)
        return product + self.left @ left_coef - centring

    def transposed_dot(self, values: Floats) -> Floats:
        """Return ``self.T @ values``, in float64."""
        from_right = (values.T.astype(self.right.dtype, copy=False) @ self.right).T
        from_left = self.left.T @ values - np.multiply.outer(self.shift, self.scale @ values)
        return np.concatenate([from_left, from_right])

    def inner(self, other: "Stacked") -> Floats:
        """Return ``self @ other.T``. Both must have been centred by the same means."""
        product = self.right @ other.right.T
        if self._n_sparse:
            product += dense(self.left @ other.left.T)
            product -= np.outer(self.left @ self.shift, other.scale)
            other_dot_shift = other.left @ self.shift - other.scale * (self.shift @ self.shift)
            product -= np.outer(self.scale, other_dot_shift)
        return product

    def gram(self) -> Floats:
        """Return ``self.T @ self``."""
        columns = self.toarray()
        return columns.T @ columns

    def squared_norms(self) -> Floats:
        """Return the squared Euclidean length of each row."""
        centring = self.scale * (self.shift @ self.shift) - 2 * (self.left @ self.shift)
        return squared_norms(self.left) + squared_norms(self.right) + self.scale * centring

    def centred(self, mean: Floats) -> "Stacked":
        """Return the matrix with ``mean`` subtracted from each row. It must not be scaled yet."""
        left_mean, right_mean = self._split(mean)
        return replace(self, right=self.right - right_mean, shift=left_mean)

    def scale_rows(self, factors: Floats) -> "Stacked":
        """Return the matrix with each row multiplied by its factor."""
        left = sp.diags_array(factors) @ self.left if self._n_sparse else self.left
        return Stacked(left, self.right * factors[:, None], self.scale * factors, self.shift)

    def scale_columns(self, factors: Floats) -> "Stacked":
        """Return the matrix with each column multiplied by its factor."""
        left_factors, right_factors = self._split(factors)
        left = self.left @ sp.diags_array(left_factors) if self._n_sparse else self.left
        return Stacked(left, self.right * right_factors, self.scale, self.shift * left_factors)

    def rows(self, index: Bools | slice) -> "Stacked":
        """Return the rows that a mask or a slice selects."""
        return Stacked(self.left[index], self.right[index], self.scale[index], self.shift)

    def columns(self, index: Ints) -> "Stacked":
        """Return the columns at the positions in ``index``, which must be sorted."""
        in_left = index[index < self._n_sparse]
        in_right = index[index >= self._n_sparse] - self._n_sparse
        return Stacked(
            self.left[:, in_left], self.right[:, in_right], self.scale, self.shift[in_left]
        )

    def with_ones(self) -> "Stacked":
        """Return the matrix with a last column for the intercept: ones, scaled like their rows."""
        return replace(self, right=np.column_stack([self.right, self.scale]))

    def toarray(self) -> Floats:
        """Return the matrix as a NumPy array, which may share its memory with ``right``."""
        if not self._n_sparse:
            return self.right
        return np.hstack([self.left.toarray() - np.outer(self.scale, self.shift), self.right])
