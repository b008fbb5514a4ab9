"""The optional packages, and the extras that install them."""

from importlib.util import find_spec

from daskelm._errors import MissingExtraError

_EXTRAS = {"matplotlib": "report", "onnx": "onnx", "s3fs": "s3", "xarray": "xarray"}


def require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise MissingExtraError(
            f"{purpose} needs {package}, which comes with the extra daskelm[{_EXTRAS[package]}].",
            f'In a clone: pip install ".[{_EXTRAS[package]}]"',
        )
