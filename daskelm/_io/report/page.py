"""The report: one HTML page about a model, with its metrics first, then charts, then its summary.

This module gathers the charts and fills in ``page.html``. Most charts come from an `Explanation`,
which holds the columns' permutation importance and partial dependence, and curves such as the ROC.
It is that of the test rows if there are any, and otherwise the one that the fit made from its
validation rows.

*Facts* are a dictionary that describes the model. *References* are other predictions for the same
rows, such as a constant, whose metrics are shown beside the model's.
"""

from importlib.resources import files

import jinja2
import matplotlib.style

from daskelm._data.storage.locations import Location
from daskelm._data.storage.staging import staged_file
from daskelm._fit.settings import Settings
from daskelm._io.report import wording
from daskelm._io.report.drawing import STYLE
from daskelm._io.report.facts import describe
from daskelm._io.report.findings import Comparison
from daskelm._io.report.model_charts import column_charts, row_charts, validation_curve
from daskelm._io.report.prediction_charts import (
    confusion,
    curve_charts,
    forecast_charts,
    sample_charts,
)
from daskelm._model.model import Model
from daskelm._model.results.explanation import Explanation
from daskelm._version import __version__


@matplotlib.style.context(STYLE, after_reset=True)
def write_page(
    output: Location, title: str, model: Model, settings: Settings, test: Comparison | None
) -> None:
    """Write the report on a model that was fitted with these settings, with its images embedded.

    ``test`` says how the model does on any test rows. Besides their metrics, it has a ``sample`` of
    them, a few time ``series`` to draw, and as ``drift`` messages on how they differ from training.
    """
    facts = describe(model)
    rows_name = "the test rows" if test else "held-out training rows"
    explanation = (test or model).explanation or Explanation({}, (), {})
    outcomes = list(curve_charts(model, explanation.curves))
    reasons = []
    if test and test.confusion is not None:
        outcomes.append(confusion(test.confusion, facts["classes"]))
    if test and test.sample is not None:
        outcomes += sample_charts(model, test.sample)
        reasons = list(row_charts(model, test.sample))
    sections = {
        "Forecasts": list(forecast_charts(model, test.series if test else ())),
        f"Predictions against outcomes, on {rows_name}": outcomes,
        "What the predictions depend on": list(column_charts(model, facts, explanation, rows_name)),
        "Reasons for single test rows": reasons,
        "The fit": [validation_curve(model, settings.readout)],
    }
    metrics_by_heading = {f"On {test.source}": test.metrics} if test else {}
    if model.validation:
        metrics_by_heading["Held out in training"] = model.validation
    template = files("daskelm._io.report").joinpath("page.html").read_text(encoding="utf-8")
    html = jinja2.Template(template, autoescape=True).render(
        title=title,
        tables={
            heading: (metrics["rows"], wording.references(metrics), wording.metric_rows(metrics))
            for heading, metrics in metrics_by_heading.items()
        },
        drift=test.drift if test else [],
        sections={heading: charts for heading, charts in sections.items() if charts},
        summary=wording.summary_lines(facts),
        version=__version__,
    )
    with staged_file(output) as file:
        file.write(html.encode())
