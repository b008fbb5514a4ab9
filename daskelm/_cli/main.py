"""The commands and their options.

Only declarations belong here. The module that does a command's work is imported when that command
runs, because ``--help`` must be quick and every ``dask`` command loads this one as a plug-in. A
command's docstring is its help text. A command need not pass on its ``cluster_options``, since the
code that starts a cluster reads them from click's context.

A *plain ELM* is one hidden layer with a linear output layer. The *best model* is the default: it
fits its layer to the target, and adds *tiles*, the cells of grids over a few inputs. A *score* is
the model's output before any link function. The *kernels* are the loops that Numba compiles.
"""

from typing import Any

import click

from daskelm._cli.failures import ErrorReportingGroup
from daskelm._cli.options import (
    LOCAL_PATH,
    PATH_OR_URL,
    against_option,
    categorical_option,
    choice,
    cluster_options,
    count_or_text,
    counts,
    data_argument,
    directions,
    horizon_option,
    input_options,
    interval_option,
    json_option,
    model_argument,
    model_column_options,
    numbers,
    output_option,
    quantiles_option,
    read_job_file,
    reading_options,
    target_options,
    task_option,
)
from daskelm._math.losses import LOSSES
from daskelm._version import __version__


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
@cluster_options
def demo(**_cluster_options: Any) -> None:
    """Train, save, reload and score three models, offline."""
    from daskelm._cli.demo import run

    run()


@main.command("compile")
def compile_kernels() -> None:
    """Compile all kernels now, as for a container image, and not each at its first use."""
    from daskelm._fit import fit, update  # noqa: F401  (Between them they import every kernel.)
    from daskelm._math.kernels.compiling import compile_imported

    compile_imported()


@main.command()
# DATA and -o are required, but `train` checks that, so as to name all that is missing.
@click.argument("locations", nargs=-1, metavar="DATA...")
@click.option("-o", "--output", type=PATH_OR_URL, help="Where to write the model.  [required]")
@click.option(
    "--config",
    type=LOCAL_PATH,
    is_eager=True,
    callback=read_job_file,
    help="A YAML job file. Flags override it.",
)
@target_options
@model_column_options
@task_option
@input_options
@categorical_option
@click.option("--text", metavar="COL,...", multiple=True, help="Columns to read as free text.")
@click.option(
    "--group-column", "group", metavar="NAME", help="Hold out whole groups. Not a feature."
)
@click.option("--time-column", "time", metavar="NAME", help="Validate forward in this time.")
@click.option(
    "--series-column",
    "series",
    metavar="COL,...",
    multiple=True,
    help="The inputs that name a series.  [default: detected]",
)
@horizon_option
@click.option(
    "--season", type=counts, metavar="N,...", help="The steps in a cycle.  [default: detected]"
)
@click.option("--holidays", metavar="US|DE-BY", help="The place whose public holidays matter.")
@click.option(
    "--validate", "eval_set", multiple=True, metavar="DATA", help="Validate on these rows."
)
@click.option("--best", is_flag=True, default=None, help="Adapt the layer, and add tiles.")
@click.option(
    "--tilings",
    type=lambda text: count_or_text(text.lower()),
    metavar="N|auto",
    help="How many grids over the inputs, whose cells are neurons.",
)
@click.option("--neurons", "n_neurons", type=int, metavar="N", help="Fit a plain ELM of this size.")
@click.option(
    "--weights",
    type=choice("auto", "ternary", "binary", "gaussian", "uniform", "adaptive"),
    help="How to draw the hidden layer. An adaptive one is shaped to the target.",
)
@click.option("--activation", type=choice("sigmoid", "tanh", "relu", "fourier", "rbf"))
@click.option("--missing", type=choice("impute", "error"), help="What to do with gaps in inputs.")
@click.option("--dtype", type=choice("float64", "float32"), help="float32 is nearly twice as fast.")
@click.option(
    "--alpha", type=numbers, metavar="A,...", help="The penalty, or candidates.  [default: auto]"
)
@click.option(
    "--l1-ratio", type=numbers, metavar="R,...", help="Its L1 share, or candidates.  [default: 0]"
)
@click.option("--loss", type=choice(*LOSSES))
@click.option("--power", type=float, metavar="P", help="Of tweedie, from 1 to 2.  [default: 1.5]")
@click.option(
    "--monotonic",
    "monotonic_cst",
    callback=directions,
    metavar="COL=+,COL=-",
    multiple=True,
    help="Columns in which predictions may only rise, or only fall.",
)
@click.option("--class-weight", type=choice("balanced"))
@click.option(
    "--solver",
    type=choice("auto", "gram", "qr", "apg", "newton"),
    help="apg is accelerated proximal gradient.",
)
@click.option(
    "--criterion", type=choice("auto", "loo", "gcv", "kfold"), help="How to validate each alpha."
)
@click.option("--max-iter", type=int, metavar="N", help="[default: 1000]")
@click.option("--tol", type=float, help="[default: 1e-6]")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), metavar="S", help="[default: 0]")
@click.option(
    "--layer-from", type=PATH_OR_URL, metavar="MODEL", help="Use this model's hidden layer."
)
@click.option(
    "--update", type=PATH_OR_URL, metavar="MODEL", help="Add DATA to what this model has seen."
)
@click.option("--force", is_flag=True, help="Update even with files that the model has seen.")
@click.option("--checkpoint", metavar="DIR", help="Save progress here, and resume from it.")
@click.option("--dry-run", is_flag=True, help="Estimate passes, memory and time, and stop.")
@reading_options
@cluster_options
@json_option
def train(**options: Any) -> None:
    """Fit a model to DATA.

    With no layer named, this is the best model. Naming one (--neurons, --weights, --activation or
    --layer-from) gives a plain ELM, and so does an L1 term, a solver or a criterion. A plain ELM
    can be merged.
    """
    from daskelm._cli.train import train

    train(**options)


@main.command()
@model_argument
@data_argument
@output_option("the predictions: .zarr, .parquet, .csv, or FOLDER/ of Parquet files")
@click.option("--probabilities", "--proba", is_flag=True, help="Add each class's probability.")
@click.option(
    "--threshold",
    type=float,
    metavar="P",
    help="Predict the second of two classes from this probability up.",
)
@interval_option
@quantiles_option
@click.option("--contributions", is_flag=True, help="Add each column's part of the score.")
@model_column_options
@click.option("--keep", metavar="COL,...", multiple=True, help="Columns to copy to the output.")
@input_options
@reading_options
@cluster_options
def predict(**options: Any) -> None:
    """Predict each row of DATA, in order."""
    from daskelm._cli.predict import predict

    predict(**options)


@main.command()
@model_argument
@output_option("the forecast: .parquet or .csv")
@horizon_option
@click.option(
    "--future",
    "locations",
    multiple=True,
    metavar="DATA",
    help="Later rows, with inputs that are known ahead, such as prices.",
)
@click.option(
    "--total-by",
    metavar="COL,...",
    multiple=True,
    help="Keep these columns, and sum over the rest.",
)
@interval_option
@quantiles_option
@click.option(
    "--contributions", is_flag=True, help="Add the level, trend, season and inputs' parts."
)
@reading_options
def forecast(**options: Any) -> None:
    """Predict the next steps of every series, or planned rows."""
    from daskelm._cli.predict import forecast

    forecast(**options)


@main.command()
@model_argument
@data_argument
@output_option("the forecasts and their targets: .parquet or .csv")
@click.option(
    "--origins",
    type=count_or_text,
    metavar="N|TIME,...",
    help="How many times to forecast from, or which.  [default: 3]",
)
@target_options
@model_column_options
@reading_options
@cluster_options
def backtest(**options: Any) -> None:
    """Fit MODEL anew up to earlier times of DATA, and forecast from each."""
    from daskelm._cli.predict import backtest

    backtest(**options)


@main.command()
@model_argument
@data_argument
@target_options
@against_option
@quantiles_option
@click.option(
    "--threshold",
    type=float,
    metavar="P",
    help="Add precision, recall and F1 from this probability up.",
)
@model_column_options
@input_options
@reading_options
@cluster_options
@json_option
def evaluate(**options: Any) -> None:
    """Score MODEL on DATA."""
    from daskelm._cli.models import evaluate

    evaluate(**options)


@main.command()
@data_argument
@output_option("the zarr store")
@target_options
@task_option
@input_options
@categorical_option
@reading_options
@cluster_options
def convert(**options: Any) -> None:
    """Copy DATA to a zarr store, with checksums."""
    from daskelm._cli.data import convert

    convert(**options)


@main.command()
@click.argument("model_files", metavar="MODELS...", nargs=-1, required=True, type=PATH_OR_URL)
@output_option("the merged model")
@json_option
def merge(**options: Any) -> None:
    """Join models of different rows that share a hidden layer."""
    from daskelm._cli.models import merge

    merge(**options)


@main.command()
@model_argument
@json_option
def info(**options: Any) -> None:
    """Describe MODEL."""
    from daskelm._cli.models import info

    info(**options)


@main.command()
@model_argument
@output_option("the ONNX file")
def export(**options: Any) -> None:
    """Write MODEL as ONNX, to predict without daskelm."""
    from daskelm._cli.models import export

    export(**options)


@main.command()
@model_argument
@output_option("the HTML page")
@click.option(
    "--data",
    "locations",
    multiple=True,
    metavar="DATA",
    help="Test rows to compare predictions with.",
)
@click.option(
    "--series", metavar="NAME,...", multiple=True, help="The series of the test rows to draw."
)
@target_options
@against_option
@model_column_options
@input_options
@reading_options
@cluster_options
def report(**options: Any) -> None:
    """Draw MODEL on one self-contained HTML page."""
    from daskelm._cli.models import report

    report(**options)
