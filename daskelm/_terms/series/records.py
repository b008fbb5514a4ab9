"""How the classes of a forecast are stored in files. Each class documents its own fields.

A `record` gives a class's tag in the file, and then the fields that are saved under their own
names. A keyword argument ``key="field"`` saves a field under another key. `RECORDS` are for model
files. `PASS_RECORDS` are for the results of a pass over the rows, which a checkpoint saves so that
an interrupted fit can resume. The classes from ``format_3`` serve only to load older model files.
"""

from daskelm._data.records import Record, record
from daskelm._terms.series.forecaster import Forecaster
from daskelm._terms.series.format_3 import Levels, Profiles, Season
from daskelm._terms.series.index import Catalogue, SeriesIndex
from daskelm._terms.series.mixture import Coupling, Mixture
from daskelm._terms.series.outlook import ErrorGrowth, Outlook, SeriesErrors
from daskelm._terms.series.seasons import Holidays
from daskelm._terms.series.smoothers import Bank, States
from daskelm._terms.series.term import Curves, SeriesForecast, SeriesState
from daskelm._terms.series.time_axis import TimeAxis

# fmt: off
PASS_RECORDS: tuple[Record, ...] = (
    record("catalogue", Catalogue, "series", "attributes", "values", "first", "last", "n_rows",
           "weekdays", "recent_days", "varies"),
)
RECORDS: tuple[Record, ...] = (
    record("series", SeriesForecast, "axis", "index", "intercepts", "slopes", "lags", "periods",
           "holiday_region", "posterior"),
    record("series state", SeriesState, "mixture", "past", "deviations", "holidays"),
    record("mixture", Mixture, "coupling", "forecasters", "weights", "n_outputs"),
    record("coupling", Coupling, "kind", "shares", "is_robust", "shift", "least_score"),
    record("forecaster", Forecaster, "bank", "states", "horizon", "hidden", "readout", "unit"),
    record("bank", Bank, "periods", "slow_half_lives", "restart_errors"),
    record("states", States, "smoothers", "references", "seasons", "slow", "counters"),
    record("holidays", Holidays, "region", "names", "factors"),
    record("series index", SeriesIndex, "columns", "values", "codes"),
    record("curves", Curves, "knots", "heights"),
    record("time axis", TimeAxis, "column", "is_dated", "anchor", "cycle", "offsets", "days",
           "on_business_days", "is_regular", "first_step", "last_step", "horizon", "zone",
           "utc_offset"),
    record("outlook", Outlook, "axis", "series", "catalogue", "naive_period", "has_repeated_steps",
           "errors", "growth", "error_shares", "by_distance", "has_weights"),
    record("series errors", SeriesErrors, "index", "naive", "scales", "rates", "lags"),
    record("error growth", ErrorGrowth, "per_step", "rate_power", "size_power", "small"),
    record("levels", Levels, "column", "index", "common", "seasons", usual="usual_time",
           own="by_series"),
    record("profiles", Profiles, "season", "heights", "fade"),
    record("season", Season, "name", "start", "width", "n_slots"),
    *PASS_RECORDS,
)
# fmt: on
