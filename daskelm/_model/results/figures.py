"""The usual metrics, and those of the best constant, from sums that add across blocks."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy.special import entr

from daskelm._data.rows.block import Parts, Sums
from daskelm._math.arrays import Floats, Ints
from daskelm._math.losses.base import Loss
from daskelm._math.losses.logistic import best_class, log_probabilities


@dataclass(frozen=True)
class Histogram:
    """Sums by value, exact for up to ``size`` distinct values.

    Beyond that, values lose as few of their last bits as will fit them in. Neither outliers nor
    an offset make the bins coarse, and the way in which rows are chunked does not change them.
    """

    size: int
    values: Floats  # rising
    sums: Floats  # a row for each quantity, and a column for each value
    lost_bits: int = 0

    @classmethod
    def of(cls, size: int, values: Floats, sums: Floats, lost_bits: int = 0) -> "Histogram":
        order = np.argsort(values)
        bits = (values[order].astype(float) + 0.0).view(np.uint64)  # the sum makes -0.0 into 0.0
        changes = bits[1:] ^ bits[:-1]
        if len(changes) >= size:
            lost_bits = max(lost_bits, int(np.partition(changes, -size)[-size]).bit_length())
        shift = np.uint64(lost_bits)
        starts = np.r_[0, 1 + np.flatnonzero(changes >> shift)]
        edges = (bits[starts] >> shift << shift).view(float)
        return cls(size, edges, np.add.reduceat(sums[:, order], starts, axis=1), lost_bits)

    def __add__(self, other: "Histogram") -> "Histogram":
        values, sums = np.r_[self.values, other.values], np.hstack([self.sums, other.sums])
        return Histogram.of(self.size, values, sums, max(self.lost_bits, other.lost_bits))


def histogram_size(n_histograms: int) -> int:
    """A few megabytes for all, and enough for four or five digits of an area under a curve."""
    return int(np.clip(2**17 // n_histograms, 2**8, 2**14))


Figures: TypeAlias = dict[str, Any]
_EPSILON = np.finfo(float).eps  # the least probability that log loss knows, as in scikit-learn


@dataclass(frozen=True)
class Spread:
    """The weighted mean of each output, and the sum of squares about it."""

    weight: float
    mean: Floats
    squares: Floats

    @classmethod
    def of(cls, Y: Floats, weights: Floats) -> "Spread":
        mean = Y[0] + weights @ (Y - Y[0]) / weights.sum()  # exact for a constant
        return cls(weights.sum(), mean, weights @ (Y - mean) ** 2)

    def __add__(self, other: "Spread") -> "Spread":
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / weight
        squares = self.squares + other.squares + self.weight * share * gap**2
        return Spread(weight, self.mean + share * gap, squares)

    def r2(self, squared: Floats) -> float:
        # As in scikit-learn, a constant target scores 1 if it is met exactly, and 0 otherwise.
        unexplained = np.divide(squared, self.squares, out=np.sign(squared), where=self.squares > 0)
        return float(np.mean(1 - unexplained))


@dataclass(frozen=True)
class ErrorSums(Sums):
    """For real targets. Each sum has an entry per output."""

    n_rows: int
    spread: Spread
    squared: Floats
    absolute: Floats
    deviance: Floats
    targets: Parts  # histograms of weight and weighted target, since the mean comes only at the end

    @classmethod
    def of(cls, loss: Loss, means: Floats, Y: Floats, weights: Floats) -> "ErrorSums":
        errors, size = means - Y, histogram_size(Y.shape[1])
        sums = weights @ errors**2, weights @ np.abs(errors), weights @ loss.deviance(means, Y)
        targets = (Histogram.of(size, y, np.array([weights, weights * y])) for y in Y.T)
        return cls(len(Y), Spread.of(Y, weights), *sums, Parts(tuple(targets)))

    def figures(self, loss: Loss) -> Figures:
        absolute, deviance = [], []
        for mean, histogram in zip(self.spread.mean, self.targets.items, strict=True):
            weights, y = histogram.sums[0], histogram.sums[1] / histogram.sums[0]
            absolute.append(weights @ np.abs(y - mean))
            deviance.append(weights @ loss.deviance(mean, y))
        own = self._figures(loss, self.squared, self.absolute, self.deviance)
        constant = self._figures(loss, self.spread.squares, np.array(absolute), np.array(deviance))
        return {"rows": self.n_rows, **own, "baseline": constant}

    def _figures(self, loss: Loss, squared: Floats, absolute: Floats, deviance: Floats) -> Figures:
        weight = self.spread.weight
        return ({"deviance": float(np.mean(deviance / weight))} if loss.positive else {}) | {
            "rmse": float(np.sqrt(np.mean(squared / weight))),
            "mae": float(np.mean(absolute / weight)),
            "r2": self.spread.r2(squared),
        }


@dataclass(frozen=True)
class ClassSums(Sums):
    """For classes. A label that the model lacks has the index -1, and is always a miss."""

    n_rows: int
    weights: Floats  # by true class, with the unknown ones last
    hits: Floats  # likewise
    log_loss: float
    brier: float
    rankings: Parts  # for each output, the weight of the other classes and its own, by log odds

    @classmethod
    def of(cls, logits: Floats, truth: Ints, weights: Floats) -> "ClassSums":
        n_outputs, logs = logits.shape[1], log_probabilities(logits)
        n_classes, chances = logs.shape[1], np.exp(logs)
        own = truth[:, None] == np.arange(n_classes)
        surprise = -np.where(truth < 0, -np.inf, logs[np.arange(len(truth)), truth])
        brier = weights @ np.sum((chances - own) ** 2, axis=1) / (2 if n_outputs == 1 else 1)
        odds = logits if n_outputs == 1 else logs - np.log1p(-chances.clip(max=1 - _EPSILON))
        size = histogram_size(n_outputs)
        # Single precision keeps equal rows tied, however their scores were rounded.
        rankings = (
            Histogram.of(size, values, weights * np.array([~mine, mine]))
            for values, mine in zip(odds.T.astype(np.float32), own.T[-n_outputs:], strict=True)
        )
        group = truth % (n_classes + 1)
        return cls(
            len(truth),
            np.bincount(group, weights, n_classes + 1),
            np.bincount(group, weights * (best_class(logits) == truth), n_classes + 1),
            weights @ surprise.clip(max=-np.log(_EPSILON)),
            brier,
            Parts(tuple(rankings)),
        )

    def figures(self, loss: Loss) -> Figures:
        weight, present = self.weights.sum(), self.weights > 0
        shares, n_outputs = self.weights / weight, len(self.rankings.items)
        curves = [Ranking.of(h) for h in self.rankings.items if h.sums.any(axis=1).all()]
        own = {
            "accuracy": self.hits.sum() / weight,
            "balanced_accuracy": np.mean(self.hits[present] / self.weights[present]),
            "log_loss": self.log_loss / weight,
            "brier": self.brier / weight,
            "auc": _mean([curve.auc for curve in curves]),
            "average_precision": _mean([curve.average_precision for curve in curves]),
        }
        constant = {
            "accuracy": shares.max(),
            "balanced_accuracy": 1 / present.sum(),
            "log_loss": entr(shares).sum(),
            "brier": (1 - shares @ shares) / (2 if n_outputs == 1 else 1),
            "auc": _mean([0.5 for _ in curves]),
            "average_precision": _mean([curve.precision[-1] for curve in curves]),
        }
        return {"rows": self.n_rows, **_plain(own), "baseline": _plain(constant)}


@dataclass(frozen=True)
class Ranking:
    """One class against the rest, at each threshold from the highest down."""

    false_alarms: Floats
    recall: Floats
    precision: Floats

    @classmethod
    def of(cls, histogram: Histogram) -> "Ranking":
        others, own = histogram.sums[:, ::-1].cumsum(axis=1)
        return cls(others / others[-1], own / own[-1], own / (own + others))

    @property
    def auc(self) -> float:
        return float(np.trapezoid(np.r_[0, self.recall], np.r_[0, self.false_alarms]))

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _plain(figures: Figures) -> Figures:
    return {name: None if value is None else float(value) for name, value in figures.items()}
