"""Checks a model against the GNA's rules. It reads plain protobufs, and shares no code with the passes."""

from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.harness import run

ACTIVATIONS = {"Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "Tanh", "identity"}
POOLS = {"MaxPool", "AveragePool"}
WIDE = {"Gemm", "MatMul", "Conv", "Add", "Sub", "Mul", *POOLS}
VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity"}
ALIGNED = 32


def kind(node):
    if node.op_type == "Identity" and "opt-mark/1 identity" in node.doc_string:
        return "identity"
    return "copy" if node.op_type == "Identity" and "opt-mark/1 copy" in node.doc_string else node.op_type


def violations(model, feeds, state=()):
    """Each as (class, tensor). The classes are "width", "alignment" and "address"."""
    arrays = _all_arrays(model, feeds)
    producers = {name: node for node in model.graph.node for name in node.output}
    constants = {tensor.name for tensor in model.graph.initializer}

    def root(name):
        while name in producers and kind(producers[name]) in VIEWS:
            name = producers[name].input[0]
        return name

    def maker(name):
        return kind(producers[root(name)]) if root(name) in producers else None

    def is_unaligned(name):
        return maker(name) in ("Slice", "Split") and _offset(producers[root(name)], root(name), arrays) % ALIGNED != 0

    def bits(name):
        return 32 if maker(name) in WIDE or (maker(name) == "Slice" and is_unaligned(name)) else 16

    found, homes = [], Counter()
    for node in model.graph.node:
        widths = [bits(name) for name in node.input if name and root(name) not in constants]
        if kind(node) in ACTIVATIONS:
            fits = widths == [32]
        elif kind(node) in ("Add", "Sub"):
            fits = len(widths) < 2 or sorted(widths) == [16, 32]
        else:
            fits = kind(node) in VIEWS | POOLS or 32 not in widths
        found += [] if fits else [("width", node.output[0])]
        if kind(node) in ("Slice", "Split"):
            found += [("alignment", name) for name in node.output if is_unaligned(name)]
        if kind(node) == "Concat":
            homes.update(root(name) for name in node.input)
            found += [("address", name) for name in node.input if maker(name) in ("Slice", "Split")]
    order = {name: position for position, node in enumerate(model.graph.node) for name in node.output}
    for new, old in state:
        homes[root(new)] += 1
        found += [("width", new)] if bits(new) == 32 else []
        reads = [order[node.output[0]] for node in model.graph.node if old in map(root, node.input)]
        if maker(new) in ("Slice", "Split", "Concat", None) or max(reads, default=0) > order[root(new)]:
            found.append(("address", new))
    return found + [("address", name) for name, count in homes.items() if count > 1]


def _all_arrays(model, feeds):
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return feeds | weights | dict(zip(names, run(exposed, feeds), strict=True))


def _offset(node, output, arrays):
    """The position in the input of the first element of a Slice's or Split's output."""
    shape = arrays[node.input[0]].shape
    settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    first = [0] * len(shape)
    if node.op_type == "Split":
        axis = settings.get("axis", 0)
        first[axis] = sum(arrays[name].shape[axis] for name in node.output[: list(node.output).index(output)])
    else:
        settings.update(zip(("starts", "ends", "axes"), (arrays.get(name) for name in node.input[1:]), strict=False))
        axes = range(len(shape)) if settings.get("axes") is None else settings["axes"]
        for axis, start in zip(axes, settings["starts"], strict=False):
            first[axis] = int(start)
    return int(np.ravel_multi_index(first, shape, mode="wrap"))
