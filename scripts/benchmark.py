"""Measure daskelm against its peers and against the hardware. Run it on an idle Linux machine.

pip install -e ".[benchmark]"
python scripts/benchmark.py                      # the tall shape
python scripts/benchmark.py speed --shape all --chart docs/speed.png
"""

from pathlib import Path
from tempfile import gettempdir

import click
from benchmarks import (
    accuracy,
    clicks,
    cores,
    elastic,
    flights,
    forecasts,
    identifiers,
    layers,
    panels,
    passes,
    quantiles,
    sales,
    scale,
    serving,
    speed,
    suite,
    tables,
    text,
    updates,
)

FOLDER = click.Path(file_okay=False, path_type=Path)
scratch = click.option(
    "--scratch", type=FOLDER, default=Path(gettempdir(), "daskelm-benchmark"), show_default=True,
    help="Where generated data is kept between runs.",
)  # fmt: skip


@click.group(invoke_without_command=True, help=__doc__.splitlines()[0])
@click.pass_context
def main(context: click.Context) -> None:
    if context.invoked_subcommand is None:
        context.invoke(run_speed, shape=("tall",), only=())


@main.command("speed", help="Fits and predictions, beside the peers and the floor.")
@click.option("--shape", type=click.Choice(["all", *speed.SHAPES]), multiple=True, default=["tall"])
@click.option("--only", multiple=True, help="Run only contenders whose name contains this.")
@click.option("--repeats", default=5, show_default=True)
@click.option("--chart", type=Path, help="Draw the tall shape to this file.")
@scratch
def run_speed(
    shape: tuple[str, ...], only: tuple[str, ...], repeats: int, chart: Path | None, scratch: Path
) -> None:
    speed.run(list(speed.SHAPES) if "all" in shape else shape, only, repeats, chart, scratch)


@main.command("elastic", help="Elastic nets, beside scikit-learn and dask-ml.")
@click.option("--data", type=FOLDER, help="The papers' data sets.")
def run_elastic(data: Path | None) -> None:
    elastic.run(data)


@main.command("memory", help="Peak memory from 3 to 30 million rows.")
@scratch
def run_memory(scratch: Path) -> None:
    scale.run_memory(scratch)


@main.command("scale", help="A billion rows on two small workers, and a graph for 10 billion.")
@click.option("--rows", default=10**9, show_default=True)
def run_scale(rows: int) -> None:
    scale.run(rows)


@main.command("tables", help="Time and memory of the commands on large Parquet and CSV files.")
@scratch
def run_tables(scratch: Path) -> None:
    tables.run(scratch)


@main.command("grid", help="The same on a 3 GB xarray store, and on its points as a table.")
@scratch
def run_grid(scratch: Path) -> None:
    tables.run_grid(scratch)


@main.command("serving", help="The time for one row, in Python and through onnxruntime.")
@click.option("--data", type=FOLDER, help="The data sets, with tables/ inside.")
def run_serving(data: Path | None) -> None:
    serving.run(data)


@main.command("layers", help="Test error of the dense layers, beside boosting and an MLP.")
@click.option("--data", type=FOLDER, required=True, help="The papers' data sets.")
@click.option(
    "--set", "names", multiple=True, type=click.Choice(layers.SETS), help="[default: all]"
)
@click.option("--splits", default=5, show_default=True)
@click.option("--only", multiple=True, help="Run only the models of these columns.")
def run_layers(data: Path, names: tuple[str, ...], splits: int, only: tuple[str, ...]) -> None:
    layers.run(data, names or layers.SETS, splits, only)


@main.command("accuracy", help="The suite's test errors and times, beside LightGBM's.")
@click.option("--data", type=FOLDER, required=True, help="The data sets, with suite/ inside.")
@click.option("--set", "names", multiple=True, help="[default: all]")
@click.option("--seeds", default=2, show_default=True)
def run_accuracy(data: Path, names: tuple[str, ...], seeds: int) -> None:
    accuracy.run(data, names, seeds)


@main.command("suite", help="Test error on every real table, beside a saved run.")
@click.option("--data", type=FOLDER, required=True, help="The data sets, with suite/ inside.")
@click.option("--set", "names", multiple=True, help="A table or a group of them. [default: all]")
@click.option("--reserved", is_flag=True, help="Include the tables that are kept from tuning.")
@click.option("--seeds", default=1, show_default=True)
@click.option("--jobs", default=2, show_default=True, help="Fits at once, with a core each.")
@click.option("--against", type=Path, default=suite.BASELINE, help="[default: that of 0.3.0]")
@click.option("--save", type=Path, help="Write this run's errors and times to a CSV file.")
def run_suite(
    data: Path,
    names: tuple[str, ...],
    reserved: bool,
    seeds: int,
    jobs: int,
    against: Path,
    save: Path | None,
) -> None:
    chosen = [
        table
        for table in suite.tables_in(data)
        if (reserved or not table.reserved) and (not names or {table.name, table.group} & {*names})
    ]
    results = suite.run(data, chosen, seeds, jobs, against)
    if save:
        results.to_csv(save, index=False, float_format="%.6g")


@main.command("forecasts", help="Error on later rows, beside LightGBM and seasonal naive.")
@click.option("--data", type=FOLDER, required=True, help="The data sets, with forecasts/ inside.")
@click.option(
    "--set", "names", multiple=True, type=click.Choice(forecasts.TABLES), help="[default: all]"
)
@click.option(
    "--only", multiple=True, type=click.Choice(forecasts.CONTENDERS), help="[default: all]"
)
def run_forecasts(data: Path, names: tuple[str, ...], only: tuple[str, ...]) -> None:
    forecasts.run(data, list(names or forecasts.TABLES), only)


@main.command("panels", help="Forecasts of public panels, beside published scores and AutoETS.")
@click.option("--data", type=FOLDER, required=True, help="The data sets, with panels/ inside.")
@click.option("--set", "names", multiple=True, help="[default: all]")
@click.option("--peer-python", type=Path, help="An interpreter that has statsforecast.")
def run_panels(data: Path, names: tuple[str, ...], peer_python: Path | None) -> None:
    panels.run(data, names, peer_python)


@main.command("text", help="Tables with free text, beside TF-IDF and CatBoost.")
@click.option("--data", type=FOLDER, required=True, help="The data sets, with suite/ inside.")
def run_text(data: Path) -> None:
    text.run(data)


@main.command("cores", help="The serial share of a fit, and its projected time on many cores.")
@click.option("--data", type=FOLDER, required=True, help="The data sets, with tables/ inside.")
@click.option("--set", "name", default="flights", show_default=True)
def run_cores(data: Path, name: str) -> None:
    cores.run(data, name)


@main.command("updates", help="Error and time of updating the best model, beside a refit.")
@click.option("--data", type=FOLDER, required=True, help="The data sets, with tables/ inside.")
@click.option(
    "--set", "names", multiple=True, type=click.Choice(updates.SETS), help="[default: all]"
)
@click.option("--seeds", default=5, show_default=True)
def run_updates(data: Path, names: tuple[str, ...], seeds: int) -> None:
    updates.run(data, names or list(updates.SETS), seeds)


@main.command("quantiles", help="Pinball loss, beside LightGBM's quantile models.")
@click.option("--data", type=FOLDER, required=True, help="The data sets, with tables/ inside.")
@click.option(
    "--set", "names", multiple=True, type=click.Choice(quantiles.SETS), help="[default: all]"
)
def run_quantiles(data: Path, names: tuple[str, ...]) -> None:
    quantiles.run(data, names or quantiles.SETS)


@main.command("flights", help="Error against time and rows, beside LightGBM.")
@click.option("--data", type=FOLDER, required=True, help="The data sets, with tables/ inside.")
@click.option(
    "--part", "parts", multiple=True, type=click.Choice(flights.PARTS), help="[default: all]"
)
@click.option("--chart", type=Path, help="Draw the first two parts to this file.")
@scratch
def run_flights(data: Path, parts: tuple[str, ...], chart: Path | None, scratch: Path) -> None:
    flights.run(data, parts or flights.PARTS, chart, scratch)


@main.command("passes", help="The best model on a generated table, on threads and on workers.")
@click.option(
    "--table", type=click.Choice(["sales", "clicks", "reviews"]), default="sales", show_default=True
)
@click.option("--rows", default=24_000_000, show_default=True)
@click.option("--workers", multiple=True, default=[0, 2, 8], help="0 for threads. [default: 0 2 8]")
@click.option("--memory", default="2GB", show_default=True, help="Of each worker.")
@scratch
def run_passes(table: str, rows: int, workers: tuple[int, ...], memory: str, scratch: Path) -> None:
    if table == "clicks":
        train, test = clicks.written(scratch, rows)
    elif table == "reviews":
        train, test = text.written(scratch, rows)
    else:
        train, test = sales.training(scratch, rows), sales.testing(scratch)
    passes.run(train, test, workers, memory)


@main.command("identifiers", help="Tables of users and items, beside LightGBM and myFM.")
@click.option("--data", type=FOLDER, required=True, help="The data sets, with tables/ inside.")
@click.option(
    "--set", "names", multiple=True, type=click.Choice(identifiers.SETS), help="[default: all]"
)
@click.option("--only", multiple=True, type=click.Choice(list(identifiers.MODELS)))
@click.option("--rows", default=20_000_000, show_default=True, help="Of the click log.")
def run_identifiers(data: Path, names: tuple[str, ...], only: tuple[str, ...], rows: int) -> None:
    identifiers.run(data, names or identifiers.SETS, only, rows)


if __name__ == "__main__":
    main()
