"""The report: a model on one HTML page."""

from importlib.resources import files

import jinja2

from daskelm._cli import charts, summary
from daskelm._jobs import Findings
from daskelm._version import __version__


def page(title: str, findings: Findings) -> str:
    facts = findings.facts
    tables = {"Model": summary.lines(facts)}
    figures = [
        charts.validation(findings.curve, facts),
        charts.relevance(facts["relevance"]),
        charts.sparsity(findings.coef),
    ]
    if test := findings.comparison:
        tables[f"On {test.source}"] = summary.lines(test.metrics)
        classes = facts["classes"]
        figures.insert(
            1, charts.confusion(test.table, classes) if classes else charts.scatter(test.table)
        )
    template = files("daskelm._cli").joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True).render(
        title=title, tables=tables, figures=figures, version=__version__
    )
