"""Validation rows with the scores that they got from a model that was not trained on them.

A *score* is the model's output before the inverse link function. A *backtest* forecasts known rows
of a time series by a model of the earlier rows.
"""

from dataclasses import dataclass, replace

from daskelm._data.rows.block import Block
from daskelm._math.arrays import Bools, Floats, Ints, take_rows


@dataclass(frozen=True)
class BacktestRows:
    """What is known of each row of a forecast's backtests, beside its score.

    Attributes
    ----------
    origin : array of shape (n_rows,)
        The last time of the rows on which the backtest's model was fitted.
    distance : array of shape (n_rows,)
        How far ahead the row was forecast, in the units of the time.
    naive : array of shape (n_rows, n_outputs)
        The seasonal naive forecast, as a baseline.
    scales : array of shape (n_rows, n_outputs)
        The usual size of an error in the row's time series.
    widening : array of shape (n_rows,)
        The factor by which errors grow at the row's distance, which widens its prediction interval.
    bias : array of shape (n_rows, n_outputs)
        A shift of the score, which stands for the error that forecasts made at one time share.
    is_launch : array of shape (n_rows,)
        Whether a series that was forecast as nearly zero has begun to sell. Such an error would
        ruin the intervals of other series.
    """

    origin: Floats
    distance: Floats
    naive: Floats
    scales: Floats
    widening: Floats
    bias: Floats
    is_launch: Bools

    def __getitem__(self, kept: Ints | slice) -> "BacktestRows":
        return BacktestRows(**{name: values[kept] for name, values in vars(self).items()})


@dataclass(frozen=True)
class Validation:
    """Rows from which a model's errors are measured.

    Attributes
    ----------
    rows
        Their X and y as numbers, with the sample weights that the user gave and no class weights.
    scores : array of shape (n_rows, n_outputs)
        The model's scores. They lack any offsets that the user wants added, until the step that
        assesses the model adds those.
    out_of_sample
        False if nothing could be left out, so that the scores are those of training rows.
    clusters : array of shape (n_rows,)
        Keys that are equal for rows whose errors may be alike, such as those of one group.
    backtest
        For a forecast, what the backtests tell of each row.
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
