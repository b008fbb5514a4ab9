"""Turning what the user said about the data into an open data set and a choice of its columns.

This is where every command starts to read. A *data set* is either a `Table` of named columns, or
a group of arrays of which one is the matrix of inputs. A `Selection` names the columns or arrays
that a command uses, and their roles.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from daskelm._data.columns.columns import Columns, quote_some
from daskelm._data.columns.encoders import Numeric
from daskelm._data.rows.hashing import digest
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError
from daskelm._io.files.csv_cells import CsvFile, Dialect
from daskelm._io.files.csv_table import CsvTable
from daskelm._io.files.datasets import Arrays, Dataset, open_npy, open_svmlight
from daskelm._io.files.file import File
from daskelm._io.files.listing import DataSource
from daskelm._io.files.parquet.table import open_parquet
from daskelm._io.files.tables import Selection, Table
from daskelm._io.files.task import TargetType, read_targets
from daskelm._io.files.where import spelled_as
from daskelm._io.files.zarr_stores import GridTable, open_zarr_store

_USUAL_TARGET_NAMES = ("target", "y")


@dataclass(frozen=True)
class KnownColumns:
    """The columns that a saved model was trained on.

    ``count`` is the number of inputs and ``names`` their names, which are empty if the model takes
    its inputs by position. ``categories`` names the inputs that are categorical or free text, and
    ``times`` those that are timestamps. ``with_decimal_comma`` names those whose numbers had one.
    """

    count: int
    names: tuple[str, ...]
    categories: tuple[str, ...]
    times: tuple[str, ...]
    targets: tuple[str, ...]
    with_decimal_comma: tuple[str, ...] = ()


@dataclass(frozen=True)
class DataSpec:
    """Where the data is and which columns have which role, as the user typed it.

    ``locations`` are paths, folders, globs or URLs, and ``dialect`` holds the options for CSV. The
    other fields, but for ``where``, name columns. In a tuple of names, one entry may list several
    with commas between them.
    """

    locations: tuple[str, ...]
    target: tuple[str, ...] = ()
    weight: str | None = None
    exposure: str | None = None  # The time or size that a count arose over, read as the weight.
    features: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # Columns that are copied beside the predictions.
    group: str | None = None  # Rows of one group are validated together.
    time: str | None = None  # Validation trains on earlier rows, and tests on later ones.
    against: str | None = None  # Another model's predictions, to compare with.
    offset: str | None = None  # A number to add to the model's output, before any inverse link.
    where: tuple[str, ...] = ()  # Conditions that rows must meet, such as "year < 2024".
    dialect: Dialect = field(default_factory=Dialect)

    def __post_init__(self) -> None:
        if self.weight and self.exposure:
            raise UserError(
                f"The exposure {self.exposure!r} weighs the rows, so they take no --weight-column."
            )

    @cached_property
    def source(self) -> DataSource:
        """The files that the locations hold, which are listed only once.

        A folder such as ``year=2024`` can rule out its files for ``where``, unless the files store
        a column of that name themselves. A ``snapshot`` is a version of a Delta Lake table.
        """
        source = DataSource.of(self.locations, self.where)
        if source.snapshot or all(map(source.may_match, source.paths)):
            return source
        # One file shows which columns are stored. One that no folder rules out is preferred.
        path = next(filter(source.may_match, source.paths), source.paths[0])
        file = File.at(source.file_system, path)
        if source.format == "csv":
            return replace(source, stored_columns=CsvFile.of(file, self.dialect).columns)
        return replace(source, stored_columns=open_parquet(source.name, [file]).columns)

    @contextmanager
    def open(
        self,
        known: KnownColumns | None = None,
        *,
        target: bool | None = True,
        width: int | None = None,
    ) -> Iterator[tuple[Dataset, Selection]]:
        """Yield the data set and the selection of its columns.

        Parameters
        ----------
        known
            The columns of a saved model, which then decide what the inputs are.
        target
            ``True`` requires a target, and ``False`` reads none. With ``None``, a target is read
            if the user has named one or a column has a usual name for it.
        width
            The number of inputs, for svmlight files, which do not state it.
        """
        dataset = self._dataset(known, width)
        try:
            selection = self._select(dataset, known, target)
        except UserError:
            if isinstance(dataset, CsvTable):
                # The line taken for the header may be a title above the table. In that case,
                # parsing some rows raises a more helpful error.
                next(dataset.files[0].batches(), None)
            raise
        if isinstance(dataset, CsvTable):  # Only now is it known which columns to parse.
            with dataset.parsed(selection) as table:
                yield table, selection
        else:
            yield dataset, selection

    def in_notation(self, reading: Mapping[str, str]) -> "DataSpec":
        """Return a copy with a model's decimal mark and date format, where the user gave none.

        ``reading`` holds the options, by name, with which the model's training files were read.
        """
        if self.source.format != "csv":
            return self
        dialect = replace(
            self.dialect,
            decimal=self.dialect.decimal or reading.get("decimal"),
            date_format=self.dialect.date_format or reading.get("date_format"),
        )
        return replace(self, dialect=dialect)

    def column_names(self) -> tuple[str, ...]:
        """Return the names of all columns or arrays, without reading any rows."""
        return self._dataset().columns

    def require_target(self) -> None:
        """Raise the error that `open` would if there is no target, without reading any rows."""
        if not self.target:
            _default_targets(self._dataset(), required=True)

    def _dataset(self, known: KnownColumns | None = None, width: int | None = None) -> Dataset:
        """Return the data set, by the reader for its format. Of CSV, only the headers are read."""
        source = self.source
        name, where = source.name, source.where
        dataset: Dataset
        if source.format == "csv":
            return CsvTable.of(name, source.files, self.dialect, where)
        if self.dialect != Dialect():
            raise UserError(f"{name} is not CSV, so the options for reading text do not apply.")
        if source.format == "parquet":
            delta_schema = source.snapshot.schema if source.snapshot else None
            dataset = open_parquet(name, source.files, where, delta_schema)
        elif source.format == "zarr":
            inputs_array: str | None = ",".join(self.features) or "X"
            if known and inputs_array in known.names:
                inputs_array = None  # The model has a column of this name, so it is no matrix.
            path = source.paths[0] if source.is_local else name
            dataset = open_zarr_store(path, inputs_array, ",".join(self.target) or "y")
        elif len(source.paths) > 1 or not source.is_local:
            raise UserError(f"{source.format} data must be a single local file.")
        elif source.format == "npy":
            dataset = open_npy(name, source.files[0])
        else:
            dataset = open_svmlight(name, source.files[0], known.count if known else width)
        if not where:
            return dataset
        if isinstance(dataset, Arrays | GridTable):
            raise UserError(f"--where needs a table, and {name} holds arrays.")
        where = spelled_as(where, dataset.columns, name)
        return replace(
            dataset, where=where, identity=lambda: digest(dataset.identity(), repr(where))
        )

    def _select(
        self, dataset: Dataset, known: KnownColumns | None, target: bool | None
    ) -> Selection:
        """Return the selection for this data set. The arguments are those of `open`."""
        split = partial(split_names, columns=dataset.columns)
        if self.target:
            targets = split(self.target)
        else:
            targets = _infer_targets(dataset, known, required=bool(target))
        selection = Selection(
            targets=() if target is False else targets,
            weight=self.weight or self.exposure,
            features=split(self.features),
            drop=split(self.drop),
            categorical=split(self.categorical),
            keep=split(self.keep),
            group=self.group,
            time=self.time,
            against=self.against,
            offset=self.offset,
        )
        if known and isinstance(dataset, Table):
            selection = replace(selection, known_times=known.times)
            if known.names:
                as_text = known.categories
                if isinstance(dataset, CsvTable) and not self.dialect.decimal:
                    as_text += known.with_decimal_comma  # As a float, 1.230 would not be 1230.
                selection = replace(selection, features=known.names, known_categories=as_text)
            elif not target:
                # The model takes its inputs by position, so these columns must not be among them.
                not_inputs = {*targets, *selection.keep} & set(dataset.columns)
                selection = replace(selection, drop=(*selection.drop, *sorted(not_inputs)))
        return dataset.resolve(selection)


def known_columns(columns: Columns, targets: tuple[str, ...]) -> KnownColumns:
    """Return what a file's reader must know of the columns that a model was trained on.

    Columns that the model never reads, such as identifiers, are counted but not named.
    """
    names = columns.needed_labels if columns.names else ()

    encoders = {
        name: columns[column] for column, name in enumerate(columns.names or ()) if name in names
    }

    def names_of(kind: str) -> tuple[str, ...]:
        return tuple(name for name, encoder in encoders.items() if encoder.kind == kind)

    return KnownColumns(
        columns.n_given,
        names,
        categories=names_of("category") + names_of("text"),
        times=names_of("timestamp"),
        targets=targets,
        with_decimal_comma=tuple(
            name
            for name, encoder in encoders.items()
            if isinstance(encoder, Numeric) and encoder.notation and encoder.notation.decimal == ","
        ),
    )


def labelled_rows(dataset: Dataset, selection: Selection, target_type: TargetType) -> Rows:
    """Return the rows that have a target, with their targets converted to this type."""
    rows = dataset.rows(selection).apply(read_targets, target_type)
    # An interrupted fit resumes only on rows with the same ``identity``. That hashes the
    # selection's repr, which has neither the target's type nor the offset, so both are appended.
    suffix = target_type + (selection.offset or "")
    return replace(rows, identity=lambda: rows.identity() + suffix)


def split_names(entries: Sequence[str], columns: Sequence[str]) -> tuple[str, ...]:
    """Return the distinct names, splitting an entry at commas unless it is a column's name."""
    lists = ([entry] if entry in columns else map(str.strip, entry.split(",")) for entry in entries)
    return tuple(dict.fromkeys(name for names in lists for name in names if name))


def _infer_targets(dataset: Dataset, known: KnownColumns | None, required: bool) -> tuple[str, ...]:
    """Return the targets when the user has named none: the saved model's, or else the default."""
    if not (known and isinstance(dataset, Table)):
        return _default_targets(dataset, required)
    targets = split_names(known.targets, dataset.columns)
    # A model from Python remembers the name of a Series, which a file need not share.
    if required and len(targets) == 1 and targets[0] not in dataset.columns:
        default = _default_targets(dataset, required=False)
        if default and default[0] not in known.names:
            return default
    return targets or _default_targets(dataset, required)


def _default_targets(dataset: Dataset, required: bool) -> tuple[str, ...]:
    """Return the targets that the data set itself names, or the one column with a usual name."""
    if dataset.defaults.targets and (required or dataset.defaults.targets[0] in dataset.columns):
        return dataset.defaults.targets
    candidates = tuple(name for name in dataset.columns if name.casefold() in _USUAL_TARGET_NAMES)
    if len(candidates) == 1:
        return candidates
    if not required:
        return ()
    shown = quote_some(dataset.columns)
    raise UserError(f"Name the column to predict with --target. {dataset.name} has {shown}.")
