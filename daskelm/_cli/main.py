"""The commands and their options, including the YAML job file that can supply those of ``train``.

Only declarations belong here, and `actions` does each command's work. That module is imported when
a command runs, because ``--help`` must be quick and every ``dask`` command loads this one as a
plug-in. A command's docstring is its help text.
"""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from daskelm._cli.failures import ErrorReportingGroup
from daskelm._errors import UserError
from daskelm._math.losses import LOSSES
from daskelm._version import __version__

_LOCAL_PATH = click.Path(path_type=Path)
_PATH_OR_URL = click.Path()  # This stays text, since a `Path` would spoil a URL's double slash.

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


def _read_job_file(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    """Make a job file's values the command's defaults, so that flags override them."""
    if path is None:
        return
    import yaml

    try:
        job = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    # Other options take a list as one text with commas.
    repeatable = {option.name for option in context.command.params if option.multiple} | {"data"}
    context.default_map = {}
    for section, entries in _checked_mapping(job, list(_JOB_FILE_KEYS), str(path)).items():
        if section in ("data", "output") and isinstance(entries, str | list):
            entries = {"path": entries}
        where = f"The section {section!r} of {path}"
        for key, value in _checked_mapping(entries, _JOB_FILE_KEYS[section].split(), where).items():
            name = section if key == "path" else key.replace("-", "_")
            texts = list(map(str, value if isinstance(value, list) else [value]))
            context.default_map[name] = texts if name in repeatable else ",".join(texts)


def _checked_mapping(content: Any, allowed_keys: list[str], where: str) -> dict[str, Any]:
    """Return a part of a job file without its empty entries, and refuse unknown keys.

    A key may have underscores in place of hyphens. ``where`` names the part in error messages.
    """
    expected = ", ".join(allowed_keys)
    if not isinstance(content, dict):
        raise UserError(f"{where} must hold keys: {expected}.")
    content = {str(key).replace("_", "-"): value for key, value in content.items()}
    for key in content:
        if key not in allowed_keys:
            raise UserError(f"{where} has the unknown key {key!r}. It takes {expected}.")
    return {key: value for key, value in content.items() if value is not None}


def _actions() -> ModuleType:
    """Import and return `actions`, which loads NumPy, pandas and Dask."""
    from daskelm._cli import actions

    return actions


def _option_group(*options: Callable[..., Any]) -> Callable[..., Any]:
    """Return one decorator that adds all these options to a command, in this order."""

    def add_options(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


def _choice(*values: str) -> click.Choice:
    return click.Choice(values, case_sensitive=False)


def _output(what: str) -> Callable[..., Any]:
    return click.option(
        "-o", "--output", type=_PATH_OR_URL, required=True, help=f"Where to write {what}."
    )


# Several commands share each of these arguments and options.
_model = click.argument("model", type=_PATH_OR_URL)
_data = click.argument("data", nargs=-1, required=True)
_json = click.option("--json", "json", is_flag=True, help="Print the result as JSON.")
_target_options = _option_group(
    click.option("--target", metavar="NAME", help="The column or array to predict."),
    click.option("--weight-column", metavar="NAME", help="The column or array of row weights."),
)
_exposure = click.option(
    "--exposure-column",
    metavar="NAME",
    help="The time or size that each count arose over. A model remembers it.",
)
_offset = click.option(
    "--offset-column",
    metavar="NAME",
    help="What to add to each score, on the link's scale. A model remembers it.",
)
_task = click.option(
    "--task", type=_choice("regression", "classification"), help="[default: by the target]"
)
_horizon = click.option(
    "--horizon", metavar="N|28D", help="How far ahead to predict: time steps, or a duration."
)
_interval = click.option(
    "--interval",
    type=float,
    metavar="SHARE",
    help="Add bounds that hold this share of targets, as in 0.9.",
)
_quantiles = click.option(
    "--quantiles", metavar="Q,...", help="Add the quantiles of these levels, as in 0.1,0.5,0.9."
)
_against = click.option(
    "--against", metavar="COLUMN", help="Compare with the predictions that this column holds."
)
_input_options = _option_group(
    click.option(
        "--features", metavar="NAME,...", help="The input columns, or the zarr array of inputs."
    ),
    click.option("--drop", metavar="COL,...", multiple=True, help="Columns that are not inputs."),
)
_categorical = click.option(
    "--categorical",
    metavar="COL,...",
    multiple=True,
    help="Columns that are categories, whatever they hold.",
)
_reading_options = _option_group(
    click.option(
        "--where",
        metavar='"COL OP VALUE"',
        multiple=True,
        help="Read only such rows. OP is = != < <= > >= or in.",
    ),
    click.option("--encoding", help="CSV: the text encoding.  [default: utf-8]"),
    click.option("--delimiter", help="CSV: the separator, if not , ; | or a tab."),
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
_cluster_options = _option_group(
    click.option(
        "--workers",
        type=click.IntRange(1),
        metavar="N",
        help="Run on N local processes, not on threads.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."),
    click.option(
        "--scheduler-file", type=_LOCAL_PATH, help="Run on the cluster that wrote this file."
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


@click.group(
    "elm", cls=ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="daskelm")
def main() -> None:
    """Train and use Extreme Learning Machines on tables larger than memory.

    DATA is a zarr group, a Delta Lake table, or Parquet or CSV: files, a folder or a quoted glob.
    It may be a URL, as may models, outputs and checkpoints.
    """


@main.command()
@_cluster_options
def demo(**options: Any) -> None:
    """Train, save, reload and score three models, offline."""
    from daskelm._cli.demo import run

    run(options)


@main.command("compile")
def compile_kernels() -> None:
    """Compile all kernels now, as for an image, and not each at its first use."""
    from daskelm._fit import fit, update  # noqa: F401  (Between them they import every kernel.)
    from daskelm._math.kernels.compiling import compile_imported

    compile_imported()


@main.command()
# DATA and -o are required, but `actions.train` checks that, so as to name all that is missing.
@click.argument("data", nargs=-1, metavar="DATA...")
@click.option("-o", "--output", type=_PATH_OR_URL, help="Where to write the model.  [required]")
@click.option(
    "--config",
    type=_LOCAL_PATH,
    is_eager=True,
    expose_value=False,
    callback=_read_job_file,
    help="A YAML job file. Flags override it.",
)
@_target_options
@_exposure
@_offset
@_task
@_input_options
@_categorical
@click.option("--text", metavar="COL,...", multiple=True, help="Columns to read as free text.")
@click.option("--group-column", metavar="NAME", help="Validate on whole groups; it is no input.")
@click.option("--time-column", metavar="NAME", help="Validate forward in this time.")
@click.option(
    "--series-column",
    metavar="COL,...",
    multiple=True,
    help="The inputs that name a series.  [default: found]",
)
@_horizon
@click.option("--season", metavar="N,...", help="The steps in a cycle.  [default: found]")
@click.option("--holidays", metavar="US|DE-BY", help="The place whose public holidays matter.")
@click.option("--validate", multiple=True, metavar="DATA", help="Validate on these rows.")
@click.option("--best", is_flag=True, default=None, help="Add the best model's parts to a layer.")
@click.option("--tilings", metavar="N|auto", help="How many tilings of tile neurons.")
@click.option("--neurons", type=int, metavar="N", help="Fit a plain ELM of this size.")
@click.option(
    "--weights",
    type=_choice("auto", "ternary", "binary", "gaussian", "uniform", "adaptive"),
    help="How to draw the hidden layer.",
)
@click.option("--activation", type=_choice("sigmoid", "tanh", "relu", "fourier", "rbf"))
@click.option("--missing", type=_choice("impute", "error"), help="What to do with gaps in inputs.")
@click.option(
    "--dtype", type=_choice("float64", "float32"), help="float32 is nearly twice as fast."
)
@click.option("--alpha", metavar="A,...", help="The penalty, or candidates.  [default: auto]")
@click.option("--l1-ratio", metavar="R,...", help="Its L1 share, or candidates.  [default: 0]")
@click.option("--loss", type=_choice(*LOSSES))
@click.option("--power", type=float, metavar="P", help="Of tweedie, from 1 to 2.  [default: 1.5]")
@click.option(
    "--monotonic",
    metavar="COL=+,COL=-",
    multiple=True,
    help="Columns in which predictions may only rise, or only fall.",
)
@click.option("--class-weight", type=_choice("balanced"))
@click.option("--solver", type=_choice("auto", "gram", "qr", "apg", "newton"))
@click.option("--criterion", type=_choice("auto", "loo", "gcv", "kfold"))
@click.option("--max-iter", type=int, metavar="N", help="[default: 1000]")
@click.option("--tol", type=float, help="[default: 1e-6]")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), metavar="S", help="[default: 0]")
@click.option(
    "--layer-from", type=_PATH_OR_URL, metavar="MODEL", help="Use this model's hidden layer."
)
@click.option(
    "--update", type=_PATH_OR_URL, metavar="MODEL", help="Add DATA to what this model has seen."
)
@click.option("--force", is_flag=True, help="Update even with files that the model has seen.")
@click.option("--checkpoint", metavar="DIR", help="Save progress here, and resume from it.")
@click.option("--dry-run", is_flag=True, help="Estimate passes, memory and time, and stop.")
@_reading_options
@_cluster_options
@_json
def train(**options: Any) -> None:
    """Fit a model to DATA.

    With no layer named, this is the best model. Naming one (--neurons, --weights, --activation or
    --layer-from) gives a plain ELM, and so does an L1 term, a solver or a criterion. A plain ELM
    can be merged.
    """
    _actions().train(options)


@main.command()
@_model
@_data
@_output("the predictions: .zarr, .parquet, .csv, or FOLDER/ of Parquet files")
@click.option("--probabilities", "--proba", is_flag=True, help="Add each class's probability.")
@click.option(
    "--threshold",
    type=float,
    metavar="P",
    help="Predict the second of two classes from this probability up.",
)
@_interval
@_quantiles
@click.option("--contributions", is_flag=True, help="Add each column's part of the score.")
@_exposure
@_offset
@click.option("--keep", metavar="COL,...", multiple=True, help="Columns to copy to the output.")
@_input_options
@_reading_options
@_cluster_options
def predict(**options: Any) -> None:
    """Predict each row of DATA, in order."""
    _actions().predict(options)


@main.command()
@_model
@_output("the forecast: .parquet or .csv")
@_horizon
@click.option(
    "--future", multiple=True, metavar="DATA", help="Rows of series, time and planned inputs."
)
@click.option(
    "--total-by",
    metavar="COL,...",
    multiple=True,
    help="Keep these columns, and sum over the rest.",
)
@_interval
@_quantiles
@click.option(
    "--contributions", is_flag=True, help="Add the level, trend, season and inputs' parts."
)
@_reading_options
def forecast(**options: Any) -> None:
    """Predict the next steps of every series, or planned rows."""
    _actions().forecast(options)


@main.command()
@_model
@_data
@_output("the forecasts and their targets: .parquet or .csv")
@click.option("--origins", metavar="N|TIME,...", help="How many, or which.  [default: 3]")
@_target_options
@_exposure
@_offset
@_reading_options
@_cluster_options
def backtest(**options: Any) -> None:
    """Fit MODEL anew up to earlier times of DATA, and forecast from each."""
    _actions().backtest(options)


@main.command()
@_model
@_data
@_target_options
@_against
@_quantiles
@click.option(
    "--threshold",
    type=float,
    metavar="P",
    help="Add precision, recall and F1 from this probability up.",
)
@_exposure
@_offset
@_input_options
@_reading_options
@_cluster_options
@_json
def evaluate(**options: Any) -> None:
    """Score MODEL on DATA."""
    _actions().evaluate(options)


@main.command()
@_data
@_output("the zarr store")
@_target_options
@_task
@_input_options
@_categorical
@_reading_options
@_cluster_options
def convert(**options: Any) -> None:
    """Copy DATA to a zarr store, with checksums."""
    _actions().convert(options)


@main.command()
@click.argument("models", nargs=-1, required=True, type=_PATH_OR_URL)
@_output("the merged model")
@_json
def merge(**options: Any) -> None:
    """Join models of different rows that share a hidden layer."""
    _actions().merge(options)


@main.command()
@_model
@_json
def info(**options: Any) -> None:
    """Describe MODEL."""
    _actions().info(options)


@main.command()
@_model
@_output("the ONNX file")
def export(**options: Any) -> None:
    """Write MODEL as ONNX, to predict without daskelm."""
    _actions().export(options)


@main.command()
@_model
@_output("the HTML page")
@click.option(
    "--data", multiple=True, metavar="DATA", help="Test rows to compare predictions with."
)
@click.option(
    "--series", metavar="NAME,...", multiple=True, help="The series of the test rows to draw."
)
@_target_options
@_against
@_exposure
@_offset
@_input_options
@_reading_options
@_cluster_options
def report(**options: Any) -> None:
    """Draw MODEL on one self-contained HTML page."""
    _actions().report(options)
