"""The CF conventions by which xarray packs numbers and marks gaps, and which zarr leaves alone."""

import base64
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr

from daskelm._errors import UserError


@dataclass(frozen=True)
class Packing:
    """A value is ``stored * scale + offset``, unless what is stored is one of the ``gaps``."""

    gaps: np.ndarray
    scale: float
    offset: float
    dtype: np.dtype  # that the stored values really have

    @classmethod
    def of(cls, array: zarr.Array, name: str) -> "Packing | None":
        attributes: dict[str, Any] = dict(array.attrs)
        if array.dtype.kind not in "iuf":
            return None
        if " since " in str(attributes.get("units")):
            raise UserError(
                f"{name} holds times as {attributes['units']!r}, which only xarray decodes. Open "
                "it with xarray, and pass the variable's .data."
            )
        marks = [attributes.get("_FillValue"), attributes.get("missing_value")]
        if "_ARRAY_DIMENSIONS" in attributes and array.metadata.zarr_format == 2:
            marks.append(array.metadata.fill_value)  # where xarray keeps _FillValue in this format
        try:
            numbers = [_number(x) for mark in marks if mark is not None for x in np.ravel(mark)]
            gaps = np.array([x for x in numbers if not np.isnan(x)]).astype(array.dtype)
            scale = float(attributes.get("scale_factor", 1))
            offset = float(attributes.get("add_offset", 0))
        except (TypeError, ValueError, struct.error) as error:
            raise UserError(f"{name} has a fill value or a scale that is no number.") from error
        dtype = array.dtype
        if attributes.get("dtype") == "bool":
            dtype = np.dtype(bool)
        elif dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true":
            dtype = np.dtype(f"u{dtype.itemsize}")
        plain = not len(gaps) and (scale, offset, dtype) == (1, 0, array.dtype)
        return None if plain else cls(gaps, scale, offset, dtype)

    @property
    def unpacked_dtype(self) -> np.dtype:
        return self.dtype if (self.scale, self.offset) == (1, 0) else np.dtype(float)

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        """Gaps become NaN; in one column of whole numbers, which may be labels, ``None``."""
        absent, values = np.isin(stored, self.gaps), stored.astype(self.dtype)
        if (self.scale, self.offset) != (1, 0):
            values = values.astype(float) * self.scale + self.offset
        if not absent.any():
            return values
        is_exact = values.dtype.kind != "f" and values.size == len(values)
        return np.where(absent, np.array(None) if is_exact else np.nan, values)


def _number(mark: Any) -> Any:
    """JSON has no NaN, so xarray writes a float's bytes in base 64."""
    if not isinstance(mark, str):
        return mark
    return struct.unpack("<d", base64.b64decode(mark))[0] if mark.endswith("=") else float(mark)
