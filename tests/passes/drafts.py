"""Drawing small models for the property-based tests of the targets' passes."""

from contextlib import suppress

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from optimizer.testing import check
from tests.harness import NEWEST_OPSET, run

_MOVED_TO_INPUTS = {"Slice": 10, "Clip": 11, "Split": 13}


class Draft:
    """A model under construction, at a drawn opset, whose nodes may end up inside a branch of an If."""

    def __init__(self, data, dtypes=("float32",), nested=None):
        self.draw = data.draw
        self.opset = self.integer(9, NEWEST_OPSET)
        self.dtype = np.dtype(self.pick(*dtypes))
        self.nested = self.pick(False, False, True) if nested is None else nested
        self.rng = np.random.default_rng(0)
        self.nodes, self.inputs, self.weights, self.feeds = [], [], [], {}

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def flag(self):
        return self.draw(st.booleans())

    def integer(self, low, high):
        return self.draw(st.integers(low, high))

    def integers(self, low, high, count):
        return [self.integer(low, high) for _ in range(count)]

    def input(self, shape, dynamic=()):
        """Each axis in `dynamic` is declared by name if a coin says so."""
        name = f"x{len(self.inputs)}"
        declared = [f"d{axis}" if axis in dynamic and self.flag() else size for axis, size in enumerate(shape)]
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.dtype), declared))
        self.feeds[name] = np.asarray(self.rng.standard_normal(shape) * 2, self.dtype)
        return name

    def constant(self, values, dtype=None):
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype or self.dtype), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.constant(self.rng.standard_normal(shape))

    def op(self, op, *inputs, outputs=None, **attributes):
        """Operands that became inputs are given as attributes, in the order of the inputs."""
        if self.opset >= _MOVED_TO_INPUTS.get(op, np.inf):
            moved = [attributes.pop(name) for name in list(attributes) if name != "axis"]
            inputs = [*inputs, *(self.constant(item, None if op == "Clip" else np.int64) for item in moved)]
        names = [f"t{len(self.nodes)}_{index}" for index in range(outputs or 1)]
        self.nodes.append(helper.make_node(op, [name for name in inputs if name], names, **attributes))
        return names if outputs else names[0]

    def reshape(self, value, shape):
        return self.op("Reshape", value, self.constant(shape, np.int64))

    def activation(self, value, channel_shape):
        """One that never decreases."""
        op = self.pick("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "PRelu")
        slope = self.constant(self.rng.random(channel_shape)) if op == "PRelu" else None
        return self.op(op, value, slope, **({"min": -0.5, "max": 2.0} if op == "Clip" else {}))

    def model(self, *outputs):
        dtype = helper.np_dtype_to_tensor_dtype(self.dtype)
        infos = [helper.make_tensor_value_info(name, dtype, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "g", self.inputs, infos, self.weights)
        if self.nested:
            graph = self._in_branch(infos, dtype)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])
        for info, result in zip(model.graph.output, run(model, self.feeds), strict=True):
            info.CopyFrom(helper.make_tensor_value_info(info.name, dtype, [None] * result.ndim))
        return model

    def _in_branch(self, infos, dtype):
        self.feeds["taken"] = np.array(True)
        body = helper.make_graph(self.nodes, "body", [], infos)
        names = [f"y{index}" for index in range(len(infos))]
        return helper.make_graph(
            [helper.make_node("If", ["taken"], names, then_branch=body, else_branch=body)],
            "g",
            [*self.inputs, helper.make_tensor_value_info("taken", TensorProto.BOOL, [])],
            [helper.make_tensor_value_info(name, dtype, None) for name in names],
            self.weights,
        )

    def check(self, passes, *outputs, **settings):
        """Assert that the passes fire and that onnxruntime agrees, also on an empty batch if the model takes one."""
        model, feeds = self.model(*outputs), [self.feeds]
        if all(dims and dims[0].dim_param for dims in (info.type.tensor_type.shape.dim for info in self.inputs)):
            empty = self.feeds | {info.name: self.feeds[info.name][:0] for info in self.inputs}
            with suppress(Exception):  # onnxruntime's errors have no common base
                run(model, empty)
                feeds.append(empty)
        return check(model, passes, feeds=feeds, **settings)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from all_nodes(attribute.g)


def attributes(model, op):
    """The attributes of each node of an op, in subgraphs too."""
    nodes = (node for node in all_nodes(model.graph) if node.op_type == op)
    return [{each.name: helper.get_attribute_value(each) for each in node.attribute} for node in nodes]
