"""A node on its way to another opset."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, helper, numpy_helper

from optimizer.graph import Array, Node, Shape, Value, require
from optimizer.graph.attributes import decode_attribute, encode_attribute
from optimizer.graph.names import Names
from optimizer.graph.operands import constant_array, known_shape
from optimizer.graph.schemas import attribute_defaults, attribute_types
from optimizer.graph.tensor import numpy_dtype
from optimizer.ops.elements import numbers


class Draft:
    """An editable copy of a node, and the nodes that go before and after it. Those are made for the final opset."""

    def __init__(self, node: Node, target: int, rehearses: bool = False) -> None:
        """A rehearsal makes up its own names, so it takes a node that is only proposed, and leaves no trace."""
        names = {value: str(id(value)) if rehearses else value.name for value in (*node.reads(), *node.outputs)}
        self._names = Names() if rehearses else node.model.value_names
        self.node = node
        self.target = target
        self.rises = node.opset < target
        self.opset = node.opset
        """The opset that the draft has reached."""
        self.next_opset = node.opset
        self.op = node.op
        self.inputs = [names[value] if value else "" for value in node.inputs]
        self.outputs = [value.name and names[value] for value in node.outputs]
        self.attributes: dict[str, AttributeProto] = {each.name: each for each in node.proto.attribute}
        self.values = {name: value for value, name in names.items() if name}
        self.constants: dict[str, Array] = {}
        self._before: list[NodeProto] = []
        self._after: list[NodeProto] = []
        self._start = self._parts()

    @property
    def is_changed(self) -> bool:
        return self._parts() != self._start

    @property
    def reads_differently(self) -> bool:
        """Whether more has changed than that attributes were dropped, which an older reader would ignore."""
        *ports, attributes = self._start
        return [*self._parts()[:3]] != ports or any(each not in attributes for each in self.attributes.values())

    def _parts(self) -> tuple[str, list[str], list[str], list[AttributeProto]]:
        return self.op, list(self.inputs), list(self.outputs), list(self.attributes.values())

    def nodes(self) -> list[NodeProto]:
        """What stands for the node now."""
        new = deepcopy(self.node.proto)
        new.op_type, new.input[:], new.output[:] = self.op, self.inputs, self.outputs
        del new.attribute[:]
        new.attribute.extend(self.attributes.values())
        nodes = [*self._before, new, *self._after]
        constants = [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
            for name, array in self.constants.items()
            if any(name in node.input for node in nodes)
        ]
        return [*constants, *nodes]

    def attr(self, name: str) -> Any:
        """An attribute, or else its default at the opset reached."""
        if name in self.attributes:
            return decode_attribute(self.attributes[name], self.node.model.blobs)
        return attribute_defaults(self.op, self.opset).get(name)

    def set(self, name: str, setting: Any) -> None:
        """Set an attribute for the next opset, or drop it for None."""
        if setting is None:
            self.attributes.pop(name, None)
        else:
            self.attributes[name] = encode_attribute(name, setting, attribute_types(self.op, self.next_opset).get(name))

    def input(self, index: int) -> str:
        """The name of an input, empty if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def set_input(self, index: int, name: str) -> None:
        self.inputs += [""] * (index + 1 - len(self.inputs))
        self.inputs[index] = name

    def known_array(self, index: int) -> Array | None:
        """An input's elements, if they are constant or follow from fixed sizes."""
        name = self.input(index)
        if (value := self.values.get(name)) is None:
            return self.constants.get(name)
        if value.const is not None:
            return value.const.array()
        items = numbers(value)
        return None if items is None else np.array(items, numpy_dtype(value.dtype)).reshape(value.static_shape or ())

    def array(self, index: int) -> Array:
        array = self.known_array(index)
        return constant_array(self.node.input(index)) if array is None else array

    def shape(self, index: int = 0) -> Shape:
        return known_shape(self.node.input(index))

    def dtype(self, index: int = 0) -> np.dtype[Any]:
        return numpy_dtype(known_dtype(self.node.input(index)))

    def constant(self, content: Any, dtype: Any = np.int64) -> str:
        name = self._fresh_name()
        with np.errstate(over="ignore"):  # a float32 attribute beyond the range of float16 is infinite there
            self.constants[name] = np.array(content).astype(dtype)
        return name

    def before(self, op: str, *inputs: str, **attributes: Any) -> str:
        self._before.append(helper.make_node(op, inputs, [self._fresh_name()], **attributes))
        return str(self._before[-1].output[0])

    def after(self, op: str, *other_inputs: str, **attributes: Any) -> None:
        """Pass the first output through another node."""
        result, self.outputs[0] = self.outputs[0], self._fresh_name()
        self._after.insert(0, helper.make_node(op, [self.outputs[0], *other_inputs], [result], **attributes))

    def _fresh_name(self) -> str:
        return self._names.fresh(f"{self.node.label}@opset")


def known_dtype(value: Value) -> int:
    require(value.dtype, f"the type of '{value.name}' is not known; declare it in the model's value_info")
    return value.dtype


Adapter = Callable[[Draft], None]

ADAPTERS: dict[tuple[str, int], list[Adapter]] = {}
"""By op and the opset that revised it. Each takes a draft across that revision, in the draft's direction."""


def adapts(**ops_by_opset: str) -> Callable[[Adapter], Adapter]:
    """Register an adapter, as in `@adapts(v13="Squeeze Unsqueeze")`."""

    def register(adapter: Adapter) -> Adapter:
        for version, ops in ops_by_opset.items():
            for op in ops.split():
                ADAPTERS.setdefault((op, int(version[1:])), []).append(adapter)
        return adapter

    return register
