"""How the series' levels, and what a forecast needs beside them, are stored."""

from daskelm._data.records import Record, record
from daskelm._terms.levels.blending import TrackRecord, WindowBlend
from daskelm._terms.levels.outlook import Outlook
from daskelm._terms.levels.series import Catalogue, SeriesIndex, SeriesSums
from daskelm._terms.levels.smoothing import Priors, Window
from daskelm._terms.levels.standing import Standing
from daskelm._terms.levels.term import Curves, Levels, Profiles
from daskelm._terms.levels.timeline import Season, Timeline
from daskelm._terms.levels.update import LevelMemory

# fmt: off
_CATALOGUE = record("catalogue", Catalogue, "keys", "values", "first", "last", "counts", "varies")
RECORDS: tuple[Record, ...] = (
    record("levels", Levels, "column", "usual", "index", "common", "own", "seasons",
           posterior="memory"),
    record("level memory", LevelMemory, "standing", "sums", "anchors", "catalogue", "kept"),
    record("standing", Standing, "record", "watched", "origins", "sums"),
    record("record", TrackRecord, "blend", "origins", "products", "owners", "costs"),
    record("blend", WindowBlend, "timeline", "windows", "priors", "distances", "weights"),
    record("window", Window, "half_life", "line", "season"),
    record("priors", Priors, "mean", "window"),
    record("series index", SeriesIndex, "columns", "values", "codes"),
    record("curves", Curves, "knots", "heights"),
    record("profiles", Profiles, "season", "heights", "fade"),
    record("season", Season, "name", "start", "width", "n_slots"),
    record("timeline", Timeline, "column", "dated", "first", "last", "step", "rule", "closed",
           "horizon"),
    record("outlook", Outlook, "timeline", "series", "varying", "live", "half_life", "growth",
           "power", "small", "curves"),
    _CATALOGUE,
)
PASS_RECORDS: tuple[Record, ...] = (record("series sums", SeriesSums, "series", "sums"), _CATALOGUE)
# fmt: on
