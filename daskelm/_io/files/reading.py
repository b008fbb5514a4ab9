"""From what the user said about a data set to the rows that a job works on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError
from daskelm._io.files.columns.datasets import Dataset
from daskelm._io.files.columns.selection import Selection
from daskelm._io.files.columns.tables import Table
from daskelm._io.files.csv.delimited import Dialect
from daskelm._io.files.sources import Hints, Source
from daskelm._io.files.task import Style, read_targets

_USUAL_TARGETS = ("target", "y")


@dataclass(frozen=True)
class KnownColumns:
    """What a saved model expects of a data set. ``names`` is empty if it goes by position."""

    count: int
    names: tuple[str, ...]
    categories: tuple[str, ...]
    times: tuple[str, ...]
    targets: tuple[str, ...]


@dataclass(frozen=True)
class DataSpec:
    """Where the data is and which columns play which part, as typed: a name may be a list."""

    locations: tuple[str, ...]
    target: tuple[str, ...] = ()
    weight: str | None = None
    exposure: str | None = None  # read as the weight
    features: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    group: str | None = None
    time: str | None = None
    against: str | None = None
    offset: str | None = None
    dialect: Dialect = field(default_factory=Dialect)

    def __post_init__(self) -> None:
        if self.weight and self.exposure:
            raise UserError(
                f"The exposure {self.exposure!r} weighs the rows, so they take no --weight-column."
            )

    @cached_property
    def source(self) -> Source:
        return Source.of(self.locations)

    @contextmanager
    def open(
        self,
        known: KnownColumns | None = None,
        *,
        target: bool | None = True,
        width: int | None = None,
    ) -> Iterator[tuple[Dataset, Selection]]:
        """Open the data and choose its columns: the ``known`` ones, if there is a model.

        A ``target`` is required if true, and taken only where it is named or evident if ``None``.
        ``width`` is the number of inputs, for formats that do not say.
        """
        choose = partial(self._select, known=known, target=target)
        with self.source.open(self.dialect, choose, self._hints(known, width)) as opened:
            yield opened

    def require_target(self) -> None:
        """Raise the error that `open` would if no target is named and none is evident."""
        if not self.target:
            _default_target(self.source.outline(self.dialect, self._hints()), required=True)

    def _hints(self, known: KnownColumns | None = None, width: int | None = None) -> Hints:
        matrix: str | None = ",".join(self.features) or "X"
        matrix = None if known and matrix in known.names else matrix
        return Hints(known.count if known else width, matrix, ",".join(self.target) or "y")

    def _select(
        self, dataset: Dataset, known: KnownColumns | None, target: bool | None
    ) -> Selection:
        targets = self.target or (known.targets if known else ())
        targets, features, drop, categorical, keep = (
            split_names(names, dataset.columns)
            for names in (targets, self.features, self.drop, self.categorical, self.keep)
        )
        is_table = isinstance(dataset, Table)
        # A model from Python remembers the name of a Series, which a file need not share.
        lacking = len(targets) == 1 and targets[0] not in dataset.columns
        if target and not self.target and is_table and lacking:
            usual = _default_target(dataset, required=False)
            targets = targets if not usual or (known and usual[0] in known.names) else usual
        if not self.target and not (is_table and targets):
            targets = _default_target(dataset, required=bool(target))
        categories: tuple[str, ...] = ()
        if is_table and known and known.names:
            features, categories = known.names, known.categories
        elif is_table and known and not target:  # by position, so these must not count
            drop += tuple(set(targets + keep) & set(dataset.columns))
        targets = () if target is False else targets
        roles = targets, self.weight or self.exposure, features, drop, categorical, keep, categories
        times = known.times if is_table and known else ()
        return dataset.resolve(
            Selection(*roles, self.group, self.time, times, self.against, self.offset)
        )


def labelled_rows(dataset: Dataset, selection: Selection, style: Style) -> Rows:
    """The rows that have a target."""
    rows = dataset.rows(selection).apply(read_targets, style)
    identity = rows.identity
    return replace(rows, identity=lambda: identity() + style + (selection.offset or ""))


def split_names(values: Sequence[str], columns: Sequence[str]) -> tuple[str, ...]:
    """Split lists at commas, unless the comma is part of a column's name."""
    lists = ([value] if value in columns else map(str.strip, value.split(",")) for value in values)
    return tuple(dict.fromkeys(name for names in lists for name in names if name))


def _default_target(dataset: Dataset, required: bool) -> tuple[str, ...]:
    if dataset.defaults.targets and (required or dataset.defaults.targets[0] in dataset.columns):
        return dataset.defaults.targets
    usual = tuple(name for name in dataset.columns if name.casefold() in _USUAL_TARGETS)
    if len(usual) == 1 or not required:
        return usual if len(usual) == 1 else ()
    shown = ", ".join(map(repr, dataset.columns[:12])) + ", ..." * (len(dataset.columns) > 12)
    raise UserError(f"Name the column to predict with --target. {dataset.name} has {shown}.")
