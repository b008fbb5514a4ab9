"""The report: a model on one HTML page, with what a colleague would ask first at the top."""

from importlib.resources import files

import jinja2

from daskelm._io.report import charts, error_charts, time_charts, wording
from daskelm._io.report.drawing import Chart, label
from daskelm._io.report.facts import Facts
from daskelm._io.report.findings import Findings
from daskelm._version import __version__


def page(title: str, findings: Findings) -> str:
    facts, test = findings.facts, findings.comparison
    scores = {f"On {test.source}": test.metrics} if test else {}
    scores |= {"Held out in training": facts["validation"]} if facts["validation"] else {}
    rows = "the test rows" if test else "held-out training rows"
    sections = {
        "Forecasts": _forecasts(findings),
        f"Predictions against outcomes, on {rows}": _outcomes(findings),
        "What the predictions depend on": _columns(findings, rows),
        "Reasons for single test rows": [charts.reasons(own) for own in test.reasons]
        if test
        else [],
        "The fit": [charts.validation(findings.curve, facts), charts.sparsity(findings.coef)],
    }
    template = files("daskelm._io.report").joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True).render(
        title=title,
        scores={
            name: (own["rows"], wording.rivals(own), wording.metric_rows(own))
            for name, own in scores.items()
        },
        drift=test.drift if test else [],
        sections={heading: figures for heading, figures in sections.items() if figures},
        model=wording.lines(facts),
        version=__version__,
    )


def _forecasts(findings: Findings) -> list[Chart]:
    if (outlook := findings.outlook) is None or "distance" not in outlook.curves:
        return []
    facts, line = findings.facts, outlook.timeline
    figures = [time_charts.series(own, line.dated, _target(facts)) for own in findings.sketches]
    points = outlook.curves["distance"] / [[line.step], [1], [1]]
    metric = "Accuracy" if facts["classes"] else "RMSE"
    return [*figures, time_charts.by_distance(points, facts["forecast"]["step"], metric)]


def _target(facts: Facts) -> str:
    return label(facts["target"][0] if facts["target"] else "prediction")


def _outcomes(findings: Findings) -> list[Chart]:
    curves, test, classes = findings.curves, findings.comparison, findings.facts["classes"]
    figures = [error_charts.double_lift(test.lift)] if test and test.lift is not None else []
    if "roc" in curves:
        event = f"the class {classes[1]}" if len(classes) == 2 else "a right prediction"
        figures += [
            error_charts.roc(curves["roc"], event),
            error_charts.precision(curves["precision"], event),
            error_charts.reliability(curves["reliability"], event),
        ]
    if test and classes:
        figures.append(error_charts.confusion(test.table, classes))
    elif test:
        figures.append(error_charts.scatter(test.table))
    if test and test.coverage:
        figures.append(error_charts.coverage(test.coverage))
    if findings.time_column and "time" in curves and curves["time"].size:
        figures.append(error_charts.over_time(curves["time"], findings.time_column))
    if "lift" in curves:
        figures.append(error_charts.lift(curves["lift"]))
    return figures


def _columns(findings: Findings, rows: str) -> list[Chart]:
    facts = findings.facts
    if not findings.importance:
        return [charts.relevance(facts["relevance"])]
    if facts["classes"]:
        quantity = f"probability of {label(facts['classes'][-1])}"
    else:
        quantity = _target(facts) + " per unit of exposure" * bool(facts["exposure"])
    effects = (charts.effect(found, quantity) for found in findings.effects)
    return [charts.importance(findings.importance, rows), *effects]
