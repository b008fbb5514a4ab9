"""The usual metrics of regression and classification, from sums that add up over blocks of rows.

Memory does not grow with the rows. Metrics that would need all rows at once, such as the area under
the ROC curve, come from a `Histogram` of bounded size. Each metric is also given for the
*baseline*, the constant prediction that is the mean target or the class shares of the same rows.

Subclasses of `Sums` are added field by field, and a `Parts` is a tuple that is added element by
element. The targets' `Moments` have, for each output, the total weight (``count``), the mean, and
the weighted sum of squared deviations from it (``squares``).
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy.special import entr

from daskelm._data.columns.moments import Moments
from daskelm._data.rows.block import Parts, Sums
from daskelm._math.arrays import Floats, Ints
from daskelm._math.losses.base import Loss
from daskelm._math.losses.logistic import best_class, log_probabilities

Metrics: TypeAlias = dict[str, Any]  # by name, as in ``validation_``
MIN_PROBABILITY = np.finfo(float).eps  # Log loss clips probabilities to this, as scikit-learn does.

# With these limits the histograms of all outputs take a few megabytes, and give the area under a
# curve to four or five digits.
_MAX_TOTAL_BINS = 2**17
_MIN_BINS = 2**8
_MAX_BINS = 2**14


@dataclass(frozen=True)
class Histogram:
    """Sums of some quantities, such as weights, over the rows that share each value.

    Up to ``max_bins`` distinct values each get a bin. If there are more, the last bits of all
    values are set to zero, as few as will make them fit. So neither outliers nor a large mean make
    the bins coarse, and the way in which rows are chunked changes nothing.

    Attributes
    ----------
    values : array of shape (n_bins,)
        The distinct values in rising order, without their last ``lost_bits`` bits.
    sums : array of shape (n_quantities, n_bins)
    """

    max_bins: int
    values: Floats
    sums: Floats
    lost_bits: int = 0

    @classmethod
    def of(cls, max_bins: int, values: Floats, sums: Floats, lost_bits: int = 0) -> "Histogram":
        """Return the histogram of unsorted values, each with its column of ``sums``."""
        order = np.argsort(values)
        bits = (values[order].astype(float) + 0.0).view(np.uint64)  # Adding zero removes -0.0.
        # Two neighbours share a bin once all bits in which they differ are lost.
        differences = bits[1:] ^ bits[:-1]
        if len(differences) >= max_bins:
            largest_to_lose = int(np.partition(differences, -max_bins)[-max_bins])
            lost_bits = max(lost_bits, largest_to_lose.bit_length())
        shift = np.uint64(lost_bits)
        starts = np.r_[0, 1 + np.flatnonzero(differences >> shift)]
        truncated = (bits[starts] >> shift << shift).view(float)
        return cls(max_bins, truncated, np.add.reduceat(sums[:, order], starts, axis=1), lost_bits)

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram.of(
            max_bins=self.max_bins,
            values=np.r_[self.values, other.values],
            sums=np.hstack([self.sums, other.sums]),
            lost_bits=max(self.lost_bits, other.lost_bits),
        )


def bins_per_histogram(n_histograms: int) -> int:
    return int(np.clip(_MAX_TOTAL_BINS // n_histograms, _MIN_BINS, _MAX_BINS))


@dataclass(frozen=True)
class Ratios:
    """Metrics that are each a ratio of two weighted sums. ``sums`` has those pairs, by name."""

    sums: dict[str, Floats]

    @classmethod
    def of(cls, weights: Floats, fractions: dict[str, tuple[Floats, Floats]]) -> "Ratios":
        """Return the sums of each metric's numerators and denominators, over rows and outputs.

        ``fractions`` has that pair of arrays by name, each with the rows on its first axis.
        """
        return cls(
            {
                name: np.array([np.sum(weights @ values) for values in fraction])
                for name, fraction in fractions.items()
            }
        )

    def __add__(self, other: "Ratios") -> "Ratios":
        return Ratios({name: sums + other.sums[name] for name, sums in self.sums.items()})

    def metrics(self) -> Metrics:
        """Return the ratios, or ``None`` for one whose denominator is zero."""
        return {
            name: float(numerator / denominator) if denominator else None
            for name, (numerator, denominator) in self.sums.items()
        }


def r2(squared_errors: Floats, targets: Moments) -> float:
    """Return the outputs' mean R², given the weighted sum of each one's squared errors."""
    # As in scikit-learn, a constant target scores 1 if it is met exactly, and 0 otherwise.
    unexplained = np.sign(squared_errors)
    np.divide(squared_errors, targets.squares, out=unexplained, where=targets.deviation > 0)
    return float(np.mean(1 - unexplained))


@dataclass(frozen=True)
class ErrorSums(Sums):
    """The sums behind the metrics of a regressor.

    Attributes
    ----------
    squared, absolute, deviance : arrays of shape (n_outputs,)
        The weighted sums of those errors.
    histograms
        For each output, the sums of the weight and of the weighted target, by the target's value.
        The baseline's errors come from these, since the mean target is known only at the end.
    """

    n_rows: int
    targets: Moments
    squared: Floats
    absolute: Floats
    deviance: Floats
    histograms: Parts

    @classmethod
    def of(cls, loss: Loss, means: Floats, Y: Floats, weights: Floats) -> "ErrorSums":
        """Return the sums for predicted ``means`` and targets, of shape (n_rows, n_outputs)."""
        errors = means - Y
        max_bins = bins_per_histogram(Y.shape[1])
        histograms = [Histogram.of(max_bins, y, np.array([weights, weights * y])) for y in Y.T]
        return cls(
            n_rows=len(Y),
            targets=Moments.of(Y, weights),
            squared=weights @ errors**2,
            absolute=weights @ np.abs(errors),
            deviance=weights @ loss.deviance(means, Y),
            histograms=Parts(tuple(histograms)),
        )

    def metrics(self, loss: Loss) -> Metrics:
        """Return the model's metrics, and under "baseline" those of the mean target."""
        absolute = []
        deviance = []
        for mean, histogram in zip(self.targets.mean, self.histograms.items, strict=True):
            weights, weighted_targets = histogram.sums
            y = weighted_targets / weights
            absolute.append(weights @ np.abs(y - mean))
            deviance.append(weights @ loss.deviance(mean, y))
        return {
            "rows": self.n_rows,
            **self._means(loss, self.squared, self.absolute, self.deviance),
            "baseline": self._means(loss, self.targets.squares, absolute, deviance),
        }

    def _means(self, loss: Loss, squared: Floats, absolute: Any, deviance: Any) -> Metrics:
        """Return the metrics for these sums of errors. The deviance is given for a log link."""
        weight = self.targets.count[0]
        metrics = {"deviance": np.mean(deviance) / weight} if loss.has_log_link else {}
        metrics["rmse"] = np.sqrt(np.mean(squared) / weight)
        metrics["mae"] = np.mean(absolute) / weight
        metrics["r2"] = r2(squared, self.targets)
        return _as_floats(metrics)


@dataclass(frozen=True)
class ClassSums(Sums):
    """The sums behind the metrics of a classifier.

    Attributes
    ----------
    weights, correct : arrays of shape (n_classes + 1,)
        The weight of each true class's rows, and of those that were predicted correctly. The last
        entry is for labels that the model lacks, which are never predicted correctly.
    log_loss, brier
        The weighted sums of those losses.
    histograms
        For each output, a histogram by the predicted log odds of its class. The two quantities are
        the weight of the other classes' rows, and the weight of its own class's rows.
    """

    n_rows: int
    weights: Floats
    correct: Floats
    log_loss: float
    brier: float
    histograms: Parts

    @classmethod
    def of(cls, logits: Floats, true_class: Ints, weights: Floats) -> "ClassSums":
        """Return the sums for logits of shape (n_rows, n_outputs). Two classes have one output.

        ``true_class`` has the index of each row's class, or -1 for a label that the model lacks.
        """
        n_rows, n_outputs = logits.shape
        logs = log_probabilities(logits)
        probabilities = np.exp(logs)
        n_classes = logs.shape[1]
        one_hot = true_class[:, None] == np.arange(n_classes)
        log_losses = np.where(true_class < 0, np.inf, -logs[np.arange(n_rows), true_class])
        log_odds = logits
        if n_outputs > 1:
            log_odds = logs - np.log1p(-probabilities.clip(max=1 - MIN_PROBABILITY))
        # Single precision keeps equal rows tied, however their scores were rounded.
        log_odds = log_odds.astype(np.float32)
        max_bins = bins_per_histogram(n_outputs)
        histograms = [
            Histogram.of(max_bins, values, weights * np.array([~is_member, is_member]))
            for values, is_member in zip(log_odds.T, one_hot.T[-n_outputs:], strict=True)
        ]
        entry = true_class % (n_classes + 1)  # This takes -1 to the last entry.
        return cls(
            n_rows=n_rows,
            weights=np.bincount(entry, weights, n_classes + 1),
            correct=np.bincount(entry, weights * (best_class(logits) == true_class), n_classes + 1),
            log_loss=weights @ log_losses.clip(max=-np.log(MIN_PROBABILITY)),
            brier=weights @ np.sum((probabilities - one_hot) ** 2, axis=1),
            histograms=Parts(tuple(histograms)),
        )

    def metrics(self, loss: Loss) -> Metrics:
        """Return the model's metrics, and under "baseline" those of the class shares."""
        weight = self.weights.sum()
        shares = self.weights / weight
        is_present = self.weights > 0
        # As in scikit-learn, the Brier score of two classes counts only one of their equal errors.
        brier_divisor = 2 if len(self.histograms.items) == 1 else 1
        # A class can be ranked against the rest only if both have rows.
        rankings = [
            Ranking.of(histogram)
            for histogram in self.histograms.items
            if histogram.sums.any(axis=1).all()
        ]
        metrics = {
            "accuracy": self.correct.sum() / weight,
            "balanced_accuracy": np.mean(self.correct[is_present] / self.weights[is_present]),
            "log_loss": self.log_loss / weight,
            "brier": self.brier / weight / brier_divisor,
            "auc": _mean([ranking.auc for ranking in rankings]),
            "average_precision": _mean([ranking.average_precision for ranking in rankings]),
        }
        baseline = {
            "accuracy": shares.max(),
            "balanced_accuracy": 1 / is_present.sum(),
            "log_loss": entr(shares).sum(),
            "brier": (1 - shares @ shares) / brier_divisor,
            "auc": 0.5 if rankings else None,
            "average_precision": _mean([ranking.precision[-1] for ranking in rankings]),
        }
        return {"rows": self.n_rows, **_as_floats(metrics), "baseline": _as_floats(baseline)}


@dataclass(frozen=True)
class Ranking:
    """How well one class is told from the rest, at each threshold from the highest down."""

    false_positive_rate: Floats
    recall: Floats
    precision: Floats

    @classmethod
    def of(cls, histogram: Histogram) -> "Ranking":
        """Return the ranking for a histogram of the weights of negative and of positive rows."""
        negatives, positives = histogram.sums[:, ::-1].cumsum(axis=1)
        return cls(
            false_positive_rate=negatives / negatives[-1],
            recall=positives / positives[-1],
            precision=positives / (positives + negatives),
        )

    @property
    def auc(self) -> float:
        return float(np.trapezoid(np.r_[0, self.recall], np.r_[0, self.false_positive_rate]))

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _as_floats(metrics: Metrics) -> Metrics:
    """Return the metrics as Python's floats, which print and serialise plainly."""
    return {name: None if value is None else float(value) for name, value in metrics.items()}
