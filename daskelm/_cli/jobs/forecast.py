"""Forecasting from a model to a file."""

from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from daskelm._data.storage.locations import Location, suffix_of
from daskelm._errors import UserError
from daskelm._fit.forecast.future import Future
from daskelm._io.files.output.safety import check_output
from daskelm._io.files.output.tables import write_tables
from daskelm._io.format.model import read_model


@dataclass(frozen=True)
class ForecastJob:
    model: Location
    output: Location
    horizon: str | None = None
    interval: float | None = None
    quantiles: list[float] | None = None

    def __post_init__(self) -> None:
        if suffix_of(self.output) not in (".parquet", ".csv"):
            raise UserError(f"-o must end in .parquet or .csv, which {self.output} does not.")
        check_output(self.output, [self.model])

    def run(self) -> tuple[int, int]:
        """Returns the numbers of series and of steps."""
        model, _ = read_model(self.model, summary=False)
        future = Future.of(model, self.horizon, self.interval, self.quantiles)
        write_tables(self.output, ((self._table(frame), None) for frame in future.frames()))
        return len(future.live), len(future.times)

    def _table(self, frame: pd.DataFrame) -> pa.Table:
        table = pa.Table.from_pandas(frame, preserve_index=False)
        if suffix_of(self.output) != ".csv":
            return table
        # Arrow would spell each time to the microsecond. Every piece has all the times.
        for index, name in enumerate(frame):
            if frame[name].dtype.kind == "M":
                places, times = pd.factorize(frame[name])
                table = table.set_column(index, name, pa.array(times.astype(str)).take(places))
        return table
