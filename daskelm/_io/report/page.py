"""The report: one HTML page about a model, with its metrics first, then charts, then its summary.

This module chooses the charts and fills in ``page.html``. Most charts come from an `Explanation`,
which holds the columns' importance and effects and the curves of errors. It is that of the test
rows if there are any, and otherwise the one that the fit made from its validation rows.
"""

from importlib.resources import files

import jinja2

from daskelm._fit.explain import time_column
from daskelm._io.report import model_charts, prediction_charts, wording
from daskelm._io.report.drawing import Chart, label
from daskelm._io.report.facts import Facts, by_name, describe
from daskelm._io.report.findings import Comparison, Findings
from daskelm._model.model import Model
from daskelm._model.results.explanation import Explanation
from daskelm._version import __version__


def page(title: str, findings: Findings) -> str:
    """Return the report's HTML, which embeds its images."""
    model = findings.model
    test = findings.comparison
    facts = describe(model)
    rows_name = "the test rows" if test else "held-out training rows"
    explanation = (test or model).explanation or Explanation({}, (), {})
    explained_rows = test.explained_rows if test else ()
    sections = {
        "Forecasts": _forecast_charts(model, facts, test),
        f"Predictions against outcomes, on {rows_name}": _outcome_charts(model, explanation, test),
        "What the predictions depend on": _column_charts(model, facts, explanation, rows_name),
        "Reasons for single test rows": [
            model_charts.contributions(model, row) for row in explained_rows
        ],
        "The fit": [
            model_charts.validation_curve(model, findings.options),
            model_charts.sparsity(model.readout.coef),
        ],
    }
    metrics_by_heading = {f"On {test.source}": test.metrics} if test else {}
    if model.validation:
        metrics_by_heading["Held out in training"] = model.validation
    template = files("daskelm._io.report").joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True).render(
        title=title,
        tables={
            heading: (metrics["rows"], wording.references(metrics), wording.metric_rows(metrics))
            for heading, metrics in metrics_by_heading.items()
        },
        drift=test.drift if test else [],
        sections={heading: charts for heading, charts in sections.items() if charts},
        summary=wording.lines(facts),
        version=__version__,
    )


def _forecast_charts(model: Model, facts: Facts, test: Comparison | None) -> list[Chart]:
    """Return the charts of a few series in the test rows, and that of the backtests."""
    outlook = model.outlook
    if outlook is None:
        return []
    charts = [
        prediction_charts.series_forecast(series, outlook.axis.is_dated, _target_label(model))
        for series in (test.series if test else ())
    ]
    if outlook.by_distance is not None:
        points = outlook.by_distance.copy()
        points[0] /= outlook.axis.step_length  # Distances are stored as lengths of time.
        metric = "Accuracy" if model.classes else "RMSE"
        charts.append(
            prediction_charts.metric_by_distance(points, facts["forecast"]["step"], metric)
        )
    return charts


def _outcome_charts(model: Model, explanation: Explanation, test: Comparison | None) -> list[Chart]:
    """Return the charts that compare predictions with targets."""
    curves = explanation.curves
    classes = model.classes.labels.tolist() if model.classes else []
    charts = []
    if test and test.lift is not None:
        charts.append(prediction_charts.double_lift(test.lift))
    if "mean roc" in curves:
        event = "each class against the rest, averaged over the classes"
        charts.append(prediction_charts.roc(curves["mean roc"], event))
        charts.append(
            prediction_charts.precision_recall(curves["mean precision"], event, has_guide=False)
        )
    if "roc" in curves and len(classes) == 2:
        charts.append(prediction_charts.roc(curves["roc"], f"the class {classes[1]}"))
        charts.append(
            prediction_charts.precision_recall(curves["precision"], f"the class {classes[1]}")
        )
    if "reliability" in curves:
        event = f"the class {classes[1]}" if len(classes) == 2 else "a right prediction"
        charts.append(prediction_charts.reliability(curves["reliability"], event))
    if test and test.confusion is not None:
        charts.append(prediction_charts.confusion(test.confusion, classes))
    if test and test.scatter is not None:
        charts.append(prediction_charts.scatter(test.scatter))
    if test and test.coverage:
        charts.append(prediction_charts.coverage(test.coverage))
    time = time_column(model)
    if time is not None and "time" in curves and curves["time"].size:
        time_name = model.columns.name(time)
        charts.append(prediction_charts.residuals_over_time(curves["time"], time_name))
    if "lift" in curves:
        charts.append(prediction_charts.means_by_prediction(curves["lift"]))
    return charts


def _column_charts(
    model: Model, facts: Facts, explanation: Explanation, rows_name: str
) -> list[Chart]:
    """Return the chart of the columns' importance, and those of the leading columns' effects."""
    if not explanation.importance and explanation.curves:
        return [Chart("Permutation importance", f"None: on {rows_name}, {wording.NO_IMPORTANCE}.")]
    if not explanation.importance:
        return [model_charts.relevance(facts["relevance"])]
    quantity = _target_label(model)
    labels = [label(facts["classes"][index]) for index in explanation.classes]
    if labels:
        quantity = "probability"
    elif model.classes:
        quantity = f"probability of {label(facts['classes'][-1])}"
    elif model.exposure:
        quantity += " per unit of exposure"
    charts = [model_charts.importance(by_name(model, explanation.importance), rows_name)]
    for effect in explanation.effects:
        charts.append(model_charts.partial_dependence(model, effect, quantity, labels))
    return charts


def _target_label(model: Model) -> str:
    return label(model.target_names[0] if model.target_names else "prediction")
