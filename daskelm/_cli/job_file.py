"""Job files: the options of ``daskelm train``, in YAML."""

from pathlib import Path
from typing import Any

import click

from daskelm._errors import UserError

_SECTIONS = {
    "data": "path target weight-column task features drop categorical encoding delimiter decimal "
    "skip-rows date-format exposure-column group-column time-column series-column validate "
    "offset-column",
    "model": "best tilings neurons weights activation missing dtype alpha l1-ratio loss "
    "class-weight solver criterion max-iter tol seed layer-from update power horizon monotonic",
    "cluster": "workers scheduler scheduler-file wait",
    "output": "path checkpoint json",
}


def read_job(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    """Make the file's values the command's defaults, so that flags override them."""
    if path is None:
        return
    import yaml

    try:
        job = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    context.default_map = {}
    for section, entries in _mapping(job, list(_SECTIONS), str(path)).items():
        if section in ("data", "output") and isinstance(entries, str | list):
            entries = {"path": entries}
        where = f"The section {section!r} of {path}"
        for key, value in _mapping(entries, _SECTIONS[section].split(), where).items():
            name = section if key == "path" else key.replace("-", "_")
            items = [str(item) for item in (value if isinstance(value, list) else [value])]
            many = name in ("data", "drop", "categorical", "series_column", "validate", "monotonic")
            context.default_map[name] = items if many else ",".join(items)


def _mapping(content: Any, allowed: list[str], where: str) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise UserError(f"{where} must hold keys: {', '.join(allowed)}.")
    content = {str(key).replace("_", "-"): value for key, value in content.items()}
    if unknown := [key for key in content if key not in allowed]:
        raise UserError(
            f"{where} has the unknown key {unknown[0]!r}. It takes {', '.join(allowed)}."
        )
    return {key: value for key, value in content.items() if value is not None}
