"""A small way to write an ONNX graph as ordinary expressions, for what torch's exporter cannot express: strings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from steadytrain.errors import import_extra

OPSET = 20  # the first that can split and match strings


class Graph:
    """An ONNX graph under construction. A plain number among a node's inputs becomes a float64 constant."""

    def __init__(self) -> None:
        self.onnx = import_extra("onnx", "export", "An .onnx file")
        self._inputs, self._nodes, self._constants = list[Any](), list[Any](), list[Any]()
        self._names = (f"text_{number}" for number in count())

    def input(self, name: str, kind: type, shape: Sequence[Any]) -> "Value":
        """Declares an input of the graph, whose elements are of a NumPy type or `str`."""
        self._inputs.append(self.onnx.helper.make_tensor_value_info(name, self.type_of(kind), shape))
        return Value(self, name)

    def type_of(self, kind: type) -> int:
        """Returns ONNX's code for a NumPy type or `str`."""
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(object if kind is str else kind))

    def constant(self, value: Any) -> "Value":
        """Adds a constant. An array keeps its type, a string stays a string, and anything else becomes float64."""
        if not isinstance(value, np.ndarray):
            value = np.array(value, object if isinstance(value, str) else np.float64)
        self._constants.append(self.onnx.numpy_helper.from_array(value, name := next(self._names)))
        return Value(self, name)

    def op(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> "Value":
        """Adds a node, and returns its first output."""
        names = [
            (operand if isinstance(operand, Value) else self.constant(operand)).name for operand in inputs
        ]
        results = [next(self._names) for _ in range(outputs)]
        attributes["name"] = f"{attributes.get('name', kind)} ({results[0]})"
        self._nodes.append(self.onnx.helper.make_node(kind, names, results, **attributes))
        return Value(self, results[0])

    def model(self, result: "Value", name: str, shape: Sequence[Any]) -> Any:
        """Returns the finished ONNX model, whose only output is the float64 `result`, called `name`."""
        helper = self.onnx.helper
        nodes = [*self._nodes, helper.make_node("Identity", [result.name], [name])]
        output = helper.make_tensor_value_info(name, self.type_of(np.float64), shape)
        graph = helper.make_graph(nodes, "text", self._inputs, [output], self._constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", 2)]
        )


def _operator(kind: str, is_reversed: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.graph.op(kind, *((other, self) if is_reversed else (self, other)))


@dataclass
class Value:
    """A tensor in a `Graph`. Its operators and methods add nodes to that graph."""

    graph: Graph
    name: str

    __add__ = __radd__ = _operator("Add")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", is_reversed=True)
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __lt__ = _operator("Less")
    __or__ = _operator("Or")
    equals = _operator("Equal")
    joined = _operator("StringConcat")

    def __invert__(self) -> "Value":
        return self.graph.op("Not", self)

    def where(self, then: Any, otherwise: Any) -> "Value":
        """Returns `then` where this value is true, and `otherwise` elsewhere."""
        return self.graph.op("Where", self, then, otherwise)

    def floor(self) -> "Value":
        """Returns the values rounded down."""
        return self.graph.op("Floor", self)

    def cast(self, kind: type) -> "Value":
        """Returns the values converted to a NumPy type or `str`."""
        return self.graph.op("Cast", self, to=self.graph.type_of(kind))

    def number(self) -> "Value":
        """Returns the values as float64, which parses strings."""
        return self.cast(np.float64)

    def take(self, indices: Any, axis: int) -> "Value":
        """Returns the entries at fixed indices along an axis, as `np.take` does."""
        return self.graph.op("Gather", self, np.array(indices, np.int64), axis=axis)

    def looked_up(self, table: Mapping[str, int], otherwise: int) -> "Value":
        """Returns each string's number in the table, as float64, or `otherwise` for a string that it lacks."""
        entries: dict[str, Any] = {
            "keys_strings": list(table),
            "values_int64s": list(table.values()),
            "default_int64": otherwise,
        }
        return self.graph.op("LabelEncoder", self, domain="ai.onnx.ml", **entries).number()

    def is_among(self, texts: Sequence[str]) -> "Value":
        """Returns whether each string is one of the texts."""
        return self.looked_up(dict.fromkeys(texts, 1), 0).equals(1)

    def pieces(self, separator: str, count: int) -> list["Value"]:
        """Splits a matrix of strings into `count` matrices. The last has the rest, and missing pieces are empty."""
        graph = self.graph
        split = graph.op("StringSplit", self, outputs=2, delimiter=separator, maxsplit=count - 1)
        # The split is only as wide as this batch needs.
        shape = graph.op("Concat", graph.op("Shape", self), np.array([count], np.int64), axis=0)
        padded = graph.op("Concat", split, graph.op("Expand", "", shape), axis=2)
        return [padded.take(at, 2) for at in range(count)]
