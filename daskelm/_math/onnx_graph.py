"""A way to build an ONNX graph by writing NumPy-like expressions.

A `Value` stands for a tensor in a `Graph`. Arithmetic on values computes nothing: it adds a node
to the graph, and returns the value that stands for the node's output. Numbers and arrays that take
part become constants of the graph. The first axis of every input and output runs over the rows.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from daskelm._version import __version__

_OPSET_VERSIONS = {"": 20, "ai.onnx.ml": 3}  # by domain, where "" has the standard operators
# This version of the file format came with those operator sets. Runtimes refuse newer versions than
# they know.
_IR_VERSION = 9
# Intermediate values share one namespace with the inputs, which are named after the user's columns.
_INTERNAL_PREFIX = "daskelm/"


def _operator_method(operator: str, reflected: bool = False) -> Any:
    """Return a method such as ``__sub__``, or with ``reflected`` such as ``__rsub__``."""

    def method(self: "Value", other: Any) -> "Value":
        operands = (other, self) if reflected else (self, other)
        return self.graph.node(operator, *operands)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph.

    ONNX converts no types, so a number that is combined with a tensor must match it: write ``1.0``
    beside floats and ``1`` beside integers.
    """

    graph: "Graph"
    name: str

    __array_ufunc__ = None  # This makes NumPy leave ``array + value`` to ``__radd__``.
    __add__ = __radd__ = _operator_method("Add")
    __mul__ = __rmul__ = _operator_method("Mul")
    __sub__ = _operator_method("Sub")
    __rsub__ = _operator_method("Sub", reflected=True)
    __truediv__ = _operator_method("Div")
    __matmul__ = _operator_method("MatMul")
    __lt__ = _operator_method("Less")
    __gt__ = _operator_method("Greater")
    __and__ = _operator_method("And")
    __or__ = _operator_method("Or")

    def apply(self, operator: str, *others: Any, **attributes: Any) -> "Value":
        """Return the output of an ONNX operator whose first input is this tensor."""
        return self.graph.node(operator, self, *others, **attributes)

    def choose(self, if_true: Any, if_false: Any) -> "Value":
        """Return ``np.where(self, if_true, if_false)``."""
        return self.apply("Where", if_true, if_false)

    def take(self, index: Any, axis: int = 1) -> "Value":
        """Return ``np.take(self, index, axis)``, which by default selects columns."""
        return self.apply("Gather", index, axis=axis)

    def pick(self, table: Any) -> "Value":
        """Return ``table[self]``, for a tensor of indices."""
        return self.graph.node("Gather", table, self)

    def astype(self, dtype: type) -> "Value":
        return self.apply("Cast", to=_element_type(dtype))

    def reshape(self, *shape: int) -> "Value":
        """Return the tensor in another shape, in which a zero keeps the length of that axis."""
        return self.apply("Reshape", shape)

    def expand(self, axis: int) -> "Value":
        """Return ``np.expand_dims(self, axis)``."""
        return self.apply("Unsqueeze", [axis])

    def sum(self, axis: int, keep: bool = False) -> "Value":
        """Return ``np.sum(self, axis, keepdims=keep)``."""
        return self.apply("ReduceSum", [axis], keepdims=int(keep))

    def any(self) -> "Value":
        """Return whether each row of a boolean matrix has a true entry, with shape (n_rows, 1)."""
        return self.astype(float).sum(1, keep=True) > 0.0

    def clip(self, low: Any, high: Any) -> "Value":
        return self.apply("Max", low).apply("Min", high)

    def modulo(self, period: Any) -> "Value":
        """Return ``self % period`` for floats. As in Python, it is never negative."""
        remainder = self.apply("Mod", period, fmod=1)
        return (remainder < 0.0).choose(remainder + period, remainder)


class Graph:
    """An ONNX graph under construction. Declare its inputs and outputs, and then call `model`."""

    def __init__(self) -> None:
        self._proto = onnx.GraphProto(name="daskelm")
        self._n_values = 0

    def input(self, name: str, dtype: type, width: int) -> Value:
        """Declare an input of shape (n_rows, width), and return it."""
        self._proto.input.append(_declaration(name, dtype, (width,)))
        return Value(self, name)

    def output(self, name: str, value: Value, dtype: Any, shape: tuple[int, ...]) -> None:
        """Declare a value to be an output of shape (n_rows, *shape)."""
        self._proto.node.append(helper.make_node("Identity", [value.name], [name]))
        self._proto.output.append(_declaration(name, dtype, shape))

    def constant(self, content: Any) -> Value:
        """Store a number or an array in the graph, and return it as a value."""
        value = self._new_value()
        self._proto.initializer.append(numpy_helper.from_array(np.asarray(content), value.name))
        return value

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """Add an ONNX operator, and return its output. Numbers and arrays become constants."""
        names = [
            (operand if isinstance(operand, Value) else self.constant(operand)).name
            for operand in inputs
        ]
        output = self._new_value()
        # StringSplit has a second output, the number of substrings, which no graph of ours uses.
        unused = [self._new_value().name] if operator == "StringSplit" else []
        self._proto.node.append(
            helper.make_node(operator, names, [output.name, *unused], **attributes)
        )
        return output

    def model(self, metadata: dict[str, str]) -> onnx.ModelProto:
        """Return the finished model, which asks a runtime only for the operator sets it uses."""
        used_domains = {node.domain for node in self._proto.node}
        model = helper.make_model(
            self._proto,
            ir_version=_IR_VERSION,
            opset_imports=[
                helper.make_opsetid(domain, version)
                for domain, version in _OPSET_VERSIONS.items()
                if domain in used_domains
            ],
            producer_name="daskelm",
            producer_version=__version__,
        )
        helper.set_model_props(model, metadata)
        return model

    def _new_value(self) -> Value:
        self._n_values += 1
        return Value(self, f"{_INTERNAL_PREFIX}{self._n_values}")


def concatenate(values: list[Value], axis: int = 1) -> Value:
    """Return ``np.concatenate(values, axis)``, which by default joins columns."""
    return values[0] if len(values) == 1 else values[0].apply("Concat", *values[1:], axis=axis)


def count_up_to(values: Value, edges: np.ndarray) -> Value:
    """Return how many of the sorted edges lie at or below each value; for NaN, none do.

    ONNX has no ``searchsorted``, so this writes out a binary search, one step after the other.
    """
    n_steps = max(len(edges).bit_length(), 1)
    # Entry k is the k-th edge. A step beyond the last edge meets NaN, and so is not taken.
    table = values.graph.constant(np.r_[np.nan, edges, np.full(2**n_steps, np.nan)])
    count = values.graph.constant(0)
    for step in 2 ** np.arange(n_steps)[::-1]:
        larger_count = count + step
        count = larger_count.pick(table).apply("LessOrEqual", values).choose(larger_count, count)
    return count


def trimmed(texts: Value) -> Value:
    """Return a column of texts, of shape (n_rows, 1), without their outer spaces."""
    # Splitting at whitespace first strips it from both ends, and here makes no cut after that.
    return _with_one_more(texts).apply("StringSplit", maxsplit=0).apply("Slice", [0], [-1])


def lower_case(texts: Value, only_ascii: bool) -> Value:
    """Return a column of texts in lower case. Beyond ASCII, the runtime needs a Unicode locale."""
    locale = "C" if only_ascii else "C.UTF-8"
    lower = _with_one_more(texts).apply(
        "StringNormalizer", case_change_action="LOWER", locale=locale
    )
    return lower.apply("Slice", [0], [-1]).expand(1)


def _with_one_more(texts: Value) -> Value:
    """Return the texts flat and with one more, since splitting and lower-casing need a row."""
    return texts.reshape(-1).apply("Concat", np.array(["word"], object), axis=0)


def numbers_in(texts: Value, pattern: str) -> Value:
    """Return the numbers that the texts spell, and NaN for those that do not match the pattern."""
    is_number = texts.apply("RegexFullMatch", pattern=pattern)
    return is_number.choose(texts, np.array("NaN", object)).astype(float)


def looked_up(texts: Value, keys: list[str], values: list[float], default: float) -> Value:
    """Return the value whose key equals each text, or ``default`` if there is no such key.

    The operator holds the values in float32, so they must be whole numbers below 2**24, or NaN.
    """
    return texts.apply(
        "LabelEncoder",
        domain="ai.onnx.ml",
        keys_strings=keys,
        values_floats=values,
        default_float=default,
    ).astype(float)


def is_valid_input_name(name: str) -> bool:
    """Return whether the name is neither empty nor reserved for intermediate values."""
    return bool(name) and not name.startswith(_INTERNAL_PREFIX)


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declaration(name: str, dtype: Any, row_shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    """Return the description of an input or output that has any number of rows."""
    return helper.make_tensor_value_info(name, _element_type(dtype), [None, *row_shape])
