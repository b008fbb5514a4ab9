"""The CF conventions by which xarray packs numbers and marks gaps, and which zarr leaves alone."""

import base64
from typing import Any

import numpy as np
import pandas as pd
import zarr

from daskelm._errors import UserError, require

_SCALING = {"scale_factor", "add_offset"}
_DURATIONS = "days", "hours", "minutes", "seconds"  # how the units of one end


def coding(array: zarr.Array, name: str) -> dict[str, Any]:
    """The attributes that change what the stored numbers mean. Most arrays have none."""
    if array.dtype.kind not in "iuf":
        return {}
    if " since " in str(units := array.attrs.get("units")):
        raise UserError(
            f"{name} holds times as {units!r}, which only xarray decodes. Open it with xarray, "
            "and pass the variable's .data."
        )
    given: dict[str, Any] = dict(array.attrs)
    found = {key: given[key] for key in sorted(given.keys() & {*_SCALING, "_Unsigned"})}
    if given.get("dtype") == "bool":
        found["dtype"] = "bool"
    if str(given.get("dtype")).startswith("timedelta64"):  # xarray picks a unit store by store
        found |= {"dtype": given["dtype"], "units": units}
    if found:
        require("xarray", f"{name} is packed, and reading it")
    try:
        found |= {key: np.array(found[key], float).item() for key in found.keys() & _SCALING}
        marks = gap_marks(array)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} has a fill value or a scale that is no number.") from error
    return found | {"missing_value": marks} if marks else found


def gap_marks(array: zarr.Array) -> list[Any]:
    """The stored numbers that stand for gaps, beside NaN."""
    marks: list[Any] = [array.attrs.get("_FillValue"), array.attrs.get("missing_value")]
    if "_ARRAY_DIMENSIONS" in array.attrs and array.metadata.zarr_format == 2:
        marks.append(array.metadata.fill_value)  # where xarray keeps _FillValue in this format
    if str(marks[0]).endswith("="):  # a float's bytes, since JSON has no NaN
        marks[0] = np.frombuffer(base64.b64decode(marks[0]), "<f8")
    if array.dtype == np.int64 and str(array.attrs.get("units")).endswith(_DURATIONS):
        marks.append(np.iinfo(np.int64).min)  # NaT
    numbers = [pd.to_numeric(x) for own in marks if own is not None for x in np.ravel(own).tolist()]
    if array.dtype.kind == "f":  # JSON's -999.9 is not that of float32
        numbers = np.array(numbers, array.dtype).tolist()
    return sorted({number for number in numbers if not pd.isna(number)})


def decoded(stored: np.ndarray, attributes: dict[str, Any]) -> np.ndarray:
    """Gaps become NaN; in one column of whole numbers, which may be labels, ``None``."""
    # To find gaps xarray would make floats first, and so round long labels.
    values, packing = stored, dict(attributes)
    gaps = np.any([stored == mark for mark in packing.pop("missing_value", ())], axis=0)
    if packing:
        import xarray

        dataset = xarray.DataArray(stored, attrs=packing).to_dataset(name="stored")
        values = xarray.decode_cf(dataset)["stored"].to_numpy()
        if values.dtype.kind == "m":
            values = values / np.timedelta64(1, "s")  # as in a table
    if not gaps.any():
        return values
    is_exact = values.dtype.kind != "f" and values.size == len(values)
    return np.where(gaps, np.array(None) if is_exact else np.nan, values)
