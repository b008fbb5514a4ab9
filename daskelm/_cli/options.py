"""The options that several commands share, the parsing of values, and the YAML job file.

An option's value goes by the name of the field that it sets, in `DataSpec`, `Settings` or their
parts. So ``--weight-column`` gives ``weight``, and DATA gives ``locations``. A *job file*, which
``--config`` names, holds values for the options of ``train``. ``--help`` imports this module, so it
must import nothing slow.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from daskelm._errors import UserError

Options = dict[str, Any]  # These are a command's values by name, as click has parsed them.

LOCAL_PATH = click.Path(path_type=Path)
PATH_OR_URL = click.Path()  # This stays text, since a `Path` would spoil a URL's double slash.

# These are the sections of a job file and their keys. A key is the name of a flag, except that
# "path" stands for DATA or for --output.
_JOB_FILE_KEYS = {
    "data": "path target weight-column task features drop categorical encoding delimiter decimal "
    "skip-rows date-format exposure-column group-column time-column series-column validate "
    "offset-column text where",
    "model": "best tilings neurons weights activation missing dtype alpha l1-ratio loss "
    "class-weight solver criterion max-iter tol seed layer-from update power horizon monotonic "
    "season holidays force",
    "cluster": "workers scheduler scheduler-file wait",
    "output": "path checkpoint json",
}


def read_job_file(context: click.Context, _: click.Parameter, path: Path | None) -> Path | None:
    """Make a job file's values the command's defaults, which flags override. Return its path."""
    if path is None:
        return None
    import yaml

    try:
        # These are YAML's nodes, which have each value as it was typed. Loading would turn the
        # column 1.10 into 1.1 and the country NO into false, and lose the first of two equal keys.
        job = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    by_key = {flag.lstrip("-"): option for option in context.command.params for flag in option.opts}
    paths = {"data": by_key["locations"], "output": by_key["output"]}
    context.default_map = {}
    for section, entries in _checked_mapping(job, list(_JOB_FILE_KEYS), str(path)).items():
        if section in paths and entries.id != "mapping":
            nodes = {"path": entries}
        else:
            where = f"The section {section!r} of {path}"
            nodes = _checked_mapping(entries, _JOB_FILE_KEYS[section].split(), where)
        for key, node in nodes.items():
            option = paths[section] if key == "path" else by_key[key]
            items = node.value if node.id == "sequence" else [node]
            if any(item.id != "scalar" for item in items):
                raise UserError(f"The key {key!r} of {path} takes a value, or a list of values.")
            texts = [item.value for item in items]
            # Other options take a list as one text with commas.
            takes_several = option.multiple or option.nargs != 1
            context.default_map[str(option.name)] = texts if takes_several else ",".join(texts)
    return path


def _checked_mapping(node: Any, allowed_keys: list[str], where: str) -> dict[str, Any]:
    """Return the nodes of a part of a job file by their keys, without empty ones.

    A key may have underscores in place of hyphens. ``where`` names the part in error messages.
    """
    expected = ", ".join(allowed_keys)
    if node is None or node.id != "mapping":
        raise UserError(f"{where} must hold keys: {expected}.")
    entries = {}
    for key_node, entry in node.value:
        key = str(key_node.value).replace("_", "-")
        if key not in allowed_keys:
            raise UserError(f"{where} has the unknown key {key!r}. It takes {expected}.")
        if key in entries:
            raise UserError(f"{where} has the key {key!r} twice. Give several values as [a, b].")
        entries[key] = entry
    return {key: entry for key, entry in entries.items() if not entry.tag.endswith(":null")}


def numbers(text: str) -> str | float | list[float]:
    """Return the text as "auto", as one number, or as a list of several."""
    if text.lower() == "auto":
        return "auto"
    if decimals := re.fullmatch(r"\s*0\s*,\s*(\d+)\s*", text):  # It may be a decimal comma.
        raise click.BadParameter(
            f"{text} is ambiguous. Write 0.{decimals[1]}, or 0.0,{decimals[1]}."
        )
    try:
        return _one_or_list(list(map(float, text.split(","))))
    except ValueError:
        raise click.BadParameter(f"it takes numbers separated by commas, not {text!r}.") from None


def count_or_text(text: str) -> int | str:
    """Return a whole number as an int, and any other text as it is, for later code to check."""
    return int(text) if text.strip().isdecimal() else text


def counts(text: str) -> Any:
    """Return the text as one whole number, or as a list of several."""
    return _one_or_list(list(map(count_or_text, text.split(","))))


def _one_or_list(values: list) -> Any:
    return values[0] if len(values) == 1 else values


def _names(text: str) -> tuple[str, ...]:
    """Return the text as a tuple of one entry, or of none if it is empty.

    A column's name may hold a comma, so the text is split only once the data's columns are known.
    """
    return (text,) if text else ()


def directions(
    _context: click.Context, _option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, int] | None:
    """Return the monotonic constraints in texts such as "age=+,income=-", or ``None`` for none.

    Each column gets 1 if predictions may only rise with it, and -1 if they may only fall.
    """
    by_column: dict[str, int] = {}
    for text in texts:
        # A column's name may hold a comma, so only a comma after a sign ends an entry.
        for entry in re.split(r"(?<==[+-])\s*,", text):
            name, _, sign = map(str.strip, entry.rpartition("="))
            if not name or sign not in ("+", "-"):
                raise click.BadParameter(f"it takes entries such as age=+,income=-, not {entry!r}.")
            if name in by_column:
                raise click.BadParameter(f"it names {name!r} twice.")
            by_column[name] = 1 if sign == "+" else -1
    return by_column or None


def _option_group(*options: Callable[..., Any]) -> Callable[..., Any]:
    """Return one decorator that adds all these options to a command, in this order."""

    def add_options(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


def choice(*values: str) -> click.Choice:
    return click.Choice(values, case_sensitive=False)


def output_option(what: str) -> Callable[..., Any]:
    return click.option(
        "-o", "--output", type=PATH_OR_URL, required=True, help=f"Where to write {what}."
    )


# Several commands share each of these arguments and options.
model_argument = click.argument("model_file", metavar="MODEL", type=PATH_OR_URL)
data_argument = click.argument("locations", metavar="DATA...", nargs=-1, required=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
target_options = _option_group(
    click.option("--target", type=_names, metavar="NAME", help="The column or array to predict."),
    click.option(
        "--weight-column", "weight", metavar="NAME", help="The column or array of row weights."
    ),
)
model_column_options = _option_group(
    click.option(
        "--exposure-column",
        "exposure",
        metavar="NAME",
        help="The time or size that each count arose over. A model remembers it.",
    ),
    click.option(
        "--offset-column",
        "offset",
        metavar="NAME",
        help="What to add to each score, on the link's scale. A model remembers it.",
    ),
)
task_option = click.option(
    "--task", type=choice("regression", "classification"), help="[default: by the target]"
)
horizon_option = click.option(
    "--horizon",
    type=count_or_text,
    metavar="N|28D",
    help="How far ahead to predict: time steps, or a duration.",
)
interval_option = click.option(
    "--interval",
    type=float,
    metavar="SHARE",
    help="Add bounds that hold this share of targets, as in 0.9.",
)
quantiles_option = click.option(
    "--quantiles",
    type=numbers,
    metavar="Q,...",
    help="Add the quantiles of these levels, as in 0.1,0.5,0.9.",
)
against_option = click.option(
    "--against", metavar="COLUMN", help="Compare with the predictions that this column holds."
)
input_options = _option_group(
    click.option(
        "--features",
        type=_names,
        metavar="NAME,...",
        help="The input columns, or the zarr array of inputs.",
    ),
    click.option("--drop", metavar="COL,...", multiple=True, help="Columns that are not inputs."),
)
categorical_option = click.option(
    "--categorical",
    metavar="COL,...",
    multiple=True,
    help="Columns that are categories, whatever they hold.",
)
reading_options = _option_group(
    click.option(
        "--where",
        metavar='"COL OP VALUE"',
        multiple=True,
        help="Read only such rows. OP is = != < <= > >= or in.",
    ),
    click.option("--encoding", help="CSV: the text encoding.  [default: utf-8]"),
    click.option(
        "--delimiter",
        type=lambda text: text.replace(r"\t", "\t"),  # A real tab is hard to type in a shell.
        metavar="CHARACTER",
        help="CSV: the separator, if not , ; | or a tab.",
    ),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="CSV: the decimal mark, if in doubt."
    ),
    click.option(
        "--skip-rows", type=click.IntRange(0), metavar="N", help="CSV: lines above the header."
    ),
    click.option(
        "--date-format", metavar="FORMAT", help="CSV: how dates are written, as in %d/%m/%Y."
    ),
)
cluster_options = _option_group(
    click.option(
        "--workers",
        type=click.IntRange(1),
        metavar="N",
        help="Run on N local processes, not on threads.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."),
    click.option(
        "--scheduler-file", type=LOCAL_PATH, help="Run on the cluster that wrote this file."
    ),
    click.option(
        "--wait",
        type=click.FloatRange(0),
        default=600,
        metavar="SECONDS",
        show_default=True,
        help="How long to wait for the scheduler and a first worker.",
    ),
)
