"""``daskelm report``: a model on one HTML page."""

from importlib.resources import files
from importlib.util import find_spec
from typing import Any

import click
import jinja2
import numpy as np

from daskelm._arrays import Floats
from daskelm._cli import summary
from daskelm._cli.cluster import running
from daskelm._cli.failures import printable
from daskelm._cli.reading import data_spec, known_columns, scoring_rows
from daskelm._columns.targets import Classes, labels, real_targets
from daskelm._errors import UserError
from daskelm._estimators.base import ELM
from daskelm._estimators.loading import load
from daskelm._files.outputs import check_output
from daskelm._layer.layer import Predictor
from daskelm._losses.logistic import best_class
from daskelm._rows.block import Block
from daskelm._rows.rows import Rows
from daskelm._staging import staged
from daskelm._version import __version__

_POINTS = 3000


def run(options: dict[str, Any]) -> None:
    if find_spec("matplotlib") is None:
        raise UserError("The report needs matplotlib. Install it: pip install matplotlib")
    from daskelm._cli import charts

    estimator, path = load(options["model"]), options["output"]
    source = data_spec(options) if options["data"] else None
    check_output(path, [options["model"], *(source.source.local_paths if source else ())])
    facts = summary.describe(estimator)
    figures = [
        charts.validation(estimator),
        charts.relevance(facts["relevance"]),
        charts.sparsity(estimator),
    ]
    tables = {"Model": summary.lines(facts)}
    if source:
        with running(options), source.open(known_columns(estimator._model)) as (dataset, selection):
            rows = scoring_rows(dataset, selection, estimator._model)
            tables[f"On {source.source.name}"] = summary.lines(estimator._evaluate(rows))
            figures.insert(1, _comparison(estimator, estimator._read(rows), charts))
    template = files("daskelm._cli").joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        title=options["model"].name,
        tables=tables,
        figures=filter(None, figures),
        version=__version__,
    )
    with staged(path) as draft:
        draft.write_text(page, encoding="utf-8")
    click.echo(printable(f"Wrote {path}"))


def _comparison(estimator: ELM, rows: Rows, charts: Any) -> Any:
    model = estimator._model
    if model.classes is not None:
        counts = rows.apply(labels).reduce("compare", _confusion, model.predictor, model.classes)
        return charts.confusion(counts, model.classes.labels)
    step = max((rows.n_rows or 0) // _POINTS, 1)
    pairs = rows.apply(real_targets).reduce("compare", _pairs, model.predictor, step)
    return charts.scatter(np.concatenate(pairs))


def _confusion(block: Block, predictor: Predictor, classes: Classes) -> Floats:
    """Rows by true class and predicted class. The last row is for classes unknown to the model."""
    counts = np.zeros((len(classes.labels) + 1, len(classes.labels)), int)
    np.add.at(counts, (classes.index(block.y), best_class(predictor(block.X))), 1)
    return counts


def _pairs(block: Block, predictor: Predictor, step: int) -> tuple[Floats]:
    block = block[::step]
    return (np.column_stack([block.y.ravel(), predictor(block.X).ravel()]),)
