"""Writing ONNX nodes as array expressions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from daskelm._version import __version__

_OPSETS = {"": 18, "ai.onnx.ml": 3}
_IR_VERSION = 8  # that of those operator sets; runtimes refuse one that is newer than they are
_OWN = "daskelm/"  # starts the names of inner values, which share a namespace with the columns


def _binary(kind: str, reflected: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        return self.graph.node(kind, *((other, self) if reflected else (self, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. ONNX converts no types, so a number beside it must be of its own: 1.0 or 1."""

    graph: "Graph"
    name: str

    __array_ufunc__ = None  # so that an array leaves ``array + value`` to us
    __add__ = __radd__ = _binary("Add")
    __mul__ = __rmul__ = _binary("Mul")
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __truediv__, __matmul__ = _binary("Div"), _binary("MatMul")
    __lt__, __gt__ = _binary("Less"), _binary("Greater")
    __and__, __or__ = _binary("And"), _binary("Or")

    def apply(self, kind: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.node(kind, self, *others, **attributes)

    def choose(self, if_true: Any, if_false: Any) -> "Value":
        return self.apply("Where", if_true, if_false)

    def take(self, index: Any, axis: int = 1) -> "Value":
        return self.apply("Gather", index, axis=axis)

    def pick(self, table: Any) -> "Value":
        """``table[self]``."""
        return self.graph.node("Gather", table, self)

    def astype(self, dtype: type) -> "Value":
        return self.apply("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *shape: int) -> "Value":
        """A zero keeps the length of its axis."""
        return self.apply("Reshape", shape)

    def expand(self, axis: int) -> "Value":
        return self.apply("Unsqueeze", [axis])

    def sum(self, axis: int, keep: bool = False) -> "Value":
        return self.apply("ReduceSum", [axis], keepdims=int(keep))

    def any(self) -> "Value":
        """Along the rows of a matrix, as a column."""
        return self.astype(float).sum(1, keep=True) > 0.0

    def clip(self, low: Any, high: Any) -> "Value":
        return self.apply("Max", low).apply("Min", high)

    def modulo(self, period: Any) -> "Value":
        """Of floats, and never negative."""
        rest = self.apply("Mod", period, fmod=1)
        return (rest < 0.0).choose(rest + period, rest)


class Graph:
    def __init__(self) -> None:
        self._proto = onnx.GraphProto(name="daskelm")
        self._count = 0

    def input(self, name: str, dtype: type, width: int) -> Value:
        self._proto.input.append(_described(name, dtype, [width]))
        return Value(self, name)

    def output(self, name: str, value: Value, dtype: Any, shape: tuple[int, ...]) -> None:
        """``shape`` is that of one row's result."""
        self._proto.node.append(helper.make_node("Identity", [value.name], [name]))
        self._proto.output.append(_described(name, dtype, shape))

    def constant(self, content: Any) -> Value:
        value = self._new()
        self._proto.initializer.append(numpy_helper.from_array(np.asarray(content), value.name))
        return value

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        names = [(x if isinstance(x, Value) else self.constant(x)).name for x in inputs]
        value = self._new()
        self._proto.node.append(helper.make_node(kind, names, [value.name], **attributes))
        return value

    def model(self, notes: dict[str, str]) -> onnx.ModelProto:
        used = {node.domain for node in self._proto.node}
        model = helper.make_model(
            self._proto,
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid(*own) for own in _OPSETS.items() if own[0] in used],
            producer_name="daskelm",
            producer_version=__version__,
        )
        helper.set_model_props(model, notes)
        return model

    def _new(self) -> Value:
        self._count += 1
        return Value(self, f"{_OWN}{self._count}")


def concatenate(values: list[Value], axis: int = 1) -> Value:
    return values[0] if len(values) == 1 else values[0].apply("Concat", *values[1:], axis=axis)


def is_free(name: str) -> bool:
    """Whether an input may have this name."""
    return bool(name) and not name.startswith(_OWN)


def _described(name: str, dtype: Any, shape: Any) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, [None, *shape])


def count_up_to(values: Value, edges: np.ndarray) -> Value:
    """How many of the sorted edges lie at or below each value, by bisection."""
    n_steps = max(len(edges).bit_length(), 1)
    padded = np.r_[np.nan, edges, np.full(2**n_steps, np.nan)]  # NaN lies below nothing
    table, count = values.graph.constant(padded), values.graph.constant(0)
    for step in 2 ** np.arange(n_steps)[::-1]:
        further = count + step
        count = further.pick(table).apply("LessOrEqual", values).choose(further, count)
    return count
