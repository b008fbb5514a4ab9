"""Validation rows with the scores that they got from a model that was not trained on them."""

from dataclasses import dataclass, replace

from daskelm._data.rows.block import Block
from daskelm._math.arrays import Floats, Ints, take_rows


@dataclass(frozen=True)
class BacktestRows:
    """What is known of each row of a forecast's backtests, beside its score."""

    origin: Floats  # the time from which the row was forecast
    distance: Floats  # from that origin
    naive: Floats  # the seasonal naive forecast, of shape (n_rows, n_outputs)
    scales: Floats  # the usual error of the row's series, of the same shape
    widening: Floats  # by which the row's interval is multiplied
    bias: Floats  # a shift of the score, for the error that the rows of one origin share

    def __getitem__(self, kept: Ints | slice) -> "BacktestRows":
        return BacktestRows(**{name: values[kept] for name, values in vars(self).items()})


@dataclass(frozen=True)
class Validation:
    """Rows from which a model's errors are measured.

    Attributes
    ----------
    rows
        The rows as numbers, with the weights that the user gave and no class weights.
    scores : array of shape (n_rows, n_outputs)
        The sum of the terms' scores, without any offsets.
    out_of_sample
        False if nothing could be left out, so that the scores are those of training rows.
    clusters : array of shape (n_rows,)
        Keys that are equal for rows whose errors may be alike, such as those of one group.
    backtest
        For a forecast, where each row was forecast from.
    """

    rows: Block
    scores: Floats
    out_of_sample: bool = True
    clusters: Ints | None = None
    backtest: BacktestRows | None = None

    def __getitem__(self, kept: Ints | slice) -> "Validation":
        return replace(
            self,
            rows=self.rows[kept],
            scores=self.scores[kept],
            clusters=take_rows(self.clusters, kept),
            backtest=take_rows(self.backtest, kept),
        )
