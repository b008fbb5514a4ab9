"""The jobs that write a saved model's forecast, or its backtests, as a table."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import pandas as pd
import pyarrow as pa

from daskelm._cli.jobs.data import scoring_rows
from daskelm._data.rows.block import Block
from daskelm._data.storage.locations import Location, suffix_of
from daskelm._errors import UserError
from daskelm._fit.forecast.future import Future
from daskelm._fit.forecast.refits import backtest, time_column_of
from daskelm._fit.forecast.totals import forecast_tables
from daskelm._io.files.data_spec import DataSpec, KnownColumns, known_columns, split_names
from daskelm._io.files.output.safety import check_output
from daskelm._io.files.output.tables import write_tables
from daskelm._io.format.model import read_model
from daskelm._model.model import Model


@dataclass(frozen=True)
class ForecastJob:
    """Writes what the estimators' ``forecast`` returns for the arguments of the same names."""

    model: Location
    output: Location
    horizon: str | None = None
    future: DataSpec | None = None
    total_by: tuple[str, ...] = ()
    interval: float | None = None
    quantiles: list[float] | None = None
    contributions: bool = False

    def __post_init__(self) -> None:
        _check_output(self.output, self.model, self.future)

    def run(self) -> int:
        """Write the forecast in pieces, and return the number of its rows."""
        model, _ = read_model(self.model, summary=False)
        future = Future.of(model, self.horizon, self.future and _read_future(self.future, model))
        total_by = split_names(self.total_by, model.columns.names or ()) or None
        frames = forecast_tables(
            future, total_by, self.interval, self.quantiles, self.contributions
        )
        return _write(self.output, frames)


def _read_future(data: DataSpec, model: Model) -> pd.DataFrame:
    """Return the planned rows, which may lack the columns that are fixed within a series."""
    time_column_of(model)  # This refuses a model that cannot forecast.
    data = data.in_notation(model.reading)
    known = known_columns(model.columns, model.target_names)
    assert model.outlook
    attributes = model.outlook.catalogue.attributes if model.outlook.catalogue else ()
    with replace(data, features=()).open(target=False) as (dataset, _):
        absent = set(map(model.columns.name, attributes)) - set(dataset.columns)
    names = [name for name in known.names if name not in absent]
    names += filter(None, [model.exposure, model.offset_column])
    categories, times = (
        tuple(filter(names.__contains__, kind)) for kind in (known.categories, known.times)
    )
    known = KnownColumns(len(names), tuple(dict.fromkeys(names)), categories, times, ())
    with data.open(known, target=False) as (dataset, selection):
        frames = dataset.rows(selection).reduce("future", _frame_of)
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def _frame_of(block: Block) -> tuple[pd.DataFrame]:
    return (block.X,)


@dataclass(frozen=True)
class BacktestJob:
    """Writes what the estimators' ``backtest`` returns. ``origins`` is as the user typed it."""

    model: Location
    data: DataSpec
    output: Location
    origins: str | None = None

    def __post_init__(self) -> None:
        _check_output(self.output, self.model, self.data)

    def run(self) -> int:
        """Make the fits, write their forecasts, and return the number of those."""
        model, settings = read_model(self.model, summary=False)
        origins: int | list[str] | None = None
        if self.origins and self.origins.strip().isdecimal():
            origins = int(self.origins)
        elif self.origins:
            origins = list(split_names([self.origins], ()))
        data = replace(self.data, time=model.columns.name(time_column_of(model)))
        with scoring_rows(data, model) as rows:
            return _write(self.output, backtest(model, rows, settings, origins))


def _check_output(output: Location, model: Location, data: DataSpec | None) -> None:
    if suffix_of(output) not in (".parquet", ".csv"):
        raise UserError(f"-o must end in .parquet or .csv, which {output} does not.")
    check_output(output, [model, *(data.source.protected_paths if data else ())])


def _write(output: Location, frames: Iterable[pd.DataFrame]) -> int:
    """Write the frames as one table, and return the number of its rows."""
    sizes = []

    def tables() -> Iterator[tuple[pa.Table, None]]:
        for frame in frames:
            sizes.append(len(frame))
            table = pa.Table.from_pandas(frame, preserve_index=False)
            # Arrow would write each time to the microsecond, whereas pandas picks the shortest
            # format that suits all.
            for index, name in enumerate(frame):
                if suffix_of(output) == ".csv" and frame[name].dtype.kind == "M":
                    codes, times = pd.factorize(frame[name])
                    table = table.set_column(index, name, pa.array(times.astype(str)).take(codes))
            yield table, None

    write_tables(output, tables())
    return sum(sizes)
