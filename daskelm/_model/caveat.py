"""When a model's validation may be too kind."""

from daskelm._errors import Remedy
from daskelm._model.model import Model

_MANY_REPEATS = 0.2  # of the rows


def caveat(model: Model) -> Remedy | None:
    """Why, and what to do, if the rows look dependent and nothing said how."""
    columns = model.features.columns
    if not model.validation or model.dependence_given:
        return None
    if times := [i for i, encoder in columns.encoders.items() if encoder.kind == "timestamp"]:
        said, name = "It assumes independent rows. To forecast, pass", columns.name(times[0])
        return Remedy(f"{said} time={name!r}", f"{said} --time-column {name}")
    if model.repeated_share > _MANY_REPEATS:
        said = (
            f"It assumes independent rows, but {model.repeated_share:.0%} repeat another's inputs. "
            "For new subjects, pass"
        )
        return Remedy(f"{said} groups", f"{said} --group-column")
    return None
