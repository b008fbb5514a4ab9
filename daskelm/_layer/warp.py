"""Pulling in the tails of inputs, so that neurons are spent where the rows are."""

from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Bools, Floats, Ints, Matrix, dense
from daskelm._kernels.columns import warp


def heavy_tailed(Z: Floats) -> Bools:
    """Which columns of a sample have over twice the kurtosis of a normal distribution."""
    squares = (Z - Z.mean(axis=0)) ** 2
    return np.mean(squares**2, axis=0) > 6.1 * np.mean(squares, axis=0) ** 2


@dataclass(frozen=True)
class Warp:
    """``asinh`` of some inputs about their medians, standardised again.

    It is nearly linear between the quartiles, and logarithmic far outside them.
    """

    inputs: Ints
    median: Floats
    gain: Floats
    mean: Floats
    deviation: Floats

    @classmethod
    def fit(cls, Z: Matrix, inputs: Ints, bent: Bools | bool = True) -> "Warp":
        """Learn from a sample of standardised rows. Inputs that are not ``bent`` stay linear."""
        values = dense(Z[:, inputs])
        low, median, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
        # The floor serves inputs that have one value in most rows.
        gain = 0.9 / np.maximum(high - low, 0.135 * values.std(axis=0) + 1e-3)
        gain = np.where(bent, gain, 1e-6)
        warped = np.arcsinh((values - median) * gain)
        deviation = warped.std(axis=0)
        return cls(
            inputs,
            median,
            gain,
            warped.mean(axis=0),
            np.where(np.ptp(values, axis=0) > 0, deviation, np.inf),
        )

    def __call__(self, Z: Matrix) -> Floats:
        inputs, U = self.inputs.astype(np.int64), np.empty((len(self.inputs), Z.shape[0]))
        if not isinstance(Z, np.ndarray):
            Z, inputs = dense(Z[:, inputs]), np.arange(len(inputs))
        table = np.array([self.median, self.gain, self.mean, self.deviation], float).T.copy()
        warp(np.ascontiguousarray(Z.T, float), inputs, table, U)
        return U.T

    def __getitem__(self, kept: Ints) -> "Warp":
        return Warp(*(part[kept] for part in vars(self).values()))
