"""From a command's options to the rows that it works on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from daskelm._cli.failures import say
from daskelm._errors import UserError
from daskelm._files.datasets import Dataset, Selection, Table
from daskelm._files.delimited import Dialect, Verbatim
from daskelm._files.sources import Source
from daskelm._files.task import Style, read_targets, style_of
from daskelm._model.model import Model
from daskelm._rows.rows import Rows

_USUAL_TARGETS = ("target", "y")


@contextmanager
def opened(
    source: Source,
    options: dict[str, Any],
    model: Model | None = None,
    *,
    target: bool | None = True,
) -> Iterator[tuple[Dataset, Selection]]:
    """Open the data and choose its columns: those of ``model``, if there is one.

    A ``target`` is required if true, and taken only where it is named or evident if ``None``.
    """
    given = {f.name: options[f.name] for f in fields(Dialect) if options.get(f.name) is not None}
    if delimiter := given.get("delimiter"):
        given["delimiter"] = "\t" if delimiter == r"\t" else delimiter
        if len(given["delimiter"]) != 1:
            raise UserError("--delimiter must be one character.")
    typed = {
        name: [options[name]]
        if isinstance(options.get(name), str)
        else list(options.get(name) or ())
        for name in ("target", "features", "drop", "categorical", "keep")
    }
    typed["target"] = typed["target"] or list(model.target_names if model else ())
    as_text = [name for key in ("target", "drop", "categorical", "keep") for name in typed[key]]
    as_text += [*_split(as_text, ()), *(() if typed["target"] else _USUAL_TARGETS)]
    columns = model.features.columns if model else None
    used = [*typed["features"], *_split(typed["features"], ())]
    if columns and columns.names:
        used = list(columns.names)
        as_text += [columns.names[index] for index in columns.levels]
    if source.format == "csv":
        say(f"Parsing {source.name}")
    with source.open(
        Dialect(**given), Verbatim(as_text, used), columns.count if columns else None
    ) as dataset:
        names = {key: _split(values, dataset.columns) for key, values in typed.items()}
        is_table = isinstance(dataset, Table)
        if not options.get("target") and not (is_table and names["target"]):
            names["target"] = _default_target(dataset, required=bool(target))
        if is_table and columns and columns.names:
            names["features"] = columns.names
        elif is_table and model and not target:  # by position, so these must not count
            names["drop"] += tuple(set(names["target"] + names["keep"]) & set(dataset.columns))
        selection = Selection(
            () if target is False else names["target"],
            options.get("weight_column"),
            *(names[key] for key in ("features", "drop", "categorical", "keep")),
        )
        yield dataset, dataset.resolve(selection)


def labelled_rows(dataset: Dataset, selection: Selection, style: Style) -> Rows:
    """The rows that have a target."""
    rows = dataset.rows(selection).apply(read_targets, style)
    identity = rows.identity
    return replace(rows, identity=lambda: identity() + style)


def scoring_rows(dataset: Dataset, selection: Selection, model: Model) -> Rows:
    return labelled_rows(
        dataset, selection, style_of(model.classes.labels if model.classes else None)
    )


def _split(values: Sequence[str], columns: Sequence[str]) -> tuple[str, ...]:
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
