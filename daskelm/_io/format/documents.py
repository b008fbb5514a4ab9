"""Between objects and documents, by a schema that names everything that is stored."""

import io
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from daskelm._data.records import Record
from daskelm._errors import UserError
from daskelm._io.format.archive import Document


class Schema:
    """The only classes that a kind of file may hold, and so the only ones that reading builds."""

    def __init__(self, *records: Record) -> None:
        self._by_tag = {record.tag: record for record in records}
        self._by_class = {record.kind: record for record in records}

    def to_document(self, value: Any) -> Document:
        convert = self.to_document
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if record := next(filter(None, map(self._by_class.get, type(value).__mro__)), None):
            content = {key: convert(getattr(value, name)) for key, name in record.keys.items()}
            return {"type": record.tag, **content}
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "OT":
                return {"type": "objects", "items": [convert(item) for item in value.tolist()]}
            return value
        if isinstance(value, pd.DataFrame):
            value.to_feather(buffer := io.BytesIO())
            return {"type": "frame", "feather": np.frombuffer(buffer.getvalue(), np.uint8)}
        if sp.issparse(value):
            rows = value.tocsr()
            parts = {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}
            return {"type": "csr", "shape": convert(rows.shape), **parts}
        if isinstance(value, dict):
            return {"type": "mapping", "items": convert(tuple(value.items()))}
        if isinstance(value, list | range):
            return {"type": "list", "items": convert(tuple(value))}
        if isinstance(value, tuple):
            return [convert(item) for item in value]
        raise UserError(f"Cannot save {value!r}: only text, numbers and booleans can be stored.")

    def from_document(self, node: Document) -> Any:
        convert = self.from_document
        match node:
            case list():
                return tuple(map(convert, node))
            case {"type": "list", "items": items}:
                return list(convert(items))
            case {"type": "mapping", "items": items}:
                return dict(convert(items))
            case {"type": "objects", "items": items}:
                return np.array(convert(items), dtype=object)
            case {"type": "frame", "feather": content}:
                return pd.read_feather(io.BytesIO(content.tobytes()))
            case {"type": "csr"}:
                parts = node["data"], node["indices"], node["indptr"]
                matrix = sp.csr_array(parts, shape=tuple(node["shape"]))
                matrix.check_format(full_check=True)
                return matrix
            case {"type": tag}:
                record = self._by_tag[tag]
                build = record.build or record.kind
                try:
                    return build(**{name: convert(node[k]) for k, name in record.keys.items()})
                except (AttributeError, ArithmeticError) as error:
                    raise ValueError(f"The parts of {tag!r} do not fit together.") from error
        return node
