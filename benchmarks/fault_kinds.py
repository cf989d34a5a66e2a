"""Small ways to spoil a patch that a rule proposed. Each yields the faults that it could put into one patch."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random

import numpy as np
from onnx import AttributeProto

from optimizer.graph import Array, Node, Tensor, Value
from optimizer.graph.dims import evaluate, symbols
from optimizer.rewrite import Patch

Fault = Callable[[Random], None]

_ORDER_MATTERS = ("Concat", "Div", "Greater", "Less", "MatMul", "PRelu", "Pow", "Sub", "Where")


def attribute(patch: Patch) -> Iterator[Fault]:
    """An integer off by one, a float off by a tenth, or two entries of a list exchanged."""

    def spoil(node: Node, setting: AttributeProto, rng: Random) -> None:
        if setting.type == AttributeProto.FLOAT:
            setting.f *= rng.choice((0.9, 1.1))
        elif setting.type == AttributeProto.INT:
            setting.i += -1 if setting.i else 1
        else:
            setting.ints[-2:] = setting.ints[-1], setting.ints[-2]
        node._attrs = None

    for node in patch.nodes:
        for setting in node.proto.attribute:
            is_uneven_list = len(set(setting.ints[-2:])) == 2 and setting.name not in ("pads", "kernel_shape")
            if is_uneven_list or setting.f or (setting.type == AttributeProto.INT and setting.name != "group"):
                yield partial(spoil, node, setting)


def pad(patch: Patch) -> Iterator[Fault]:
    """One unit of padding moved to the other end of its axis, which keeps every shape."""

    def spoil(node: Node, setting: AttributeProto, rng: Random) -> None:
        index = rng.choice([index for index, size in enumerate(setting.ints) if size])
        setting.ints[index] -= 1
        setting.ints[index - len(setting.ints) // 2] += 1
        node._attrs = None

    for node in patch.nodes:
        yield from (
            partial(spoil, node, each) for each in node.proto.attribute if each.name == "pads" and any(each.ints)
        )


def slice_bound(patch: Patch) -> Iterator[Fault]:
    """A slice's start off by one, and its end too where that keeps the shape."""

    def spoil(node: Node, rng: Random) -> None:
        starts, ends = (_array(node.input(index)) for index in (1, 2))
        axis = rng.randrange(len(starts))
        step = -1 if starts[axis] > 0 else 1
        starts[axis] += step
        ends[axis] += step if abs(int(ends[axis])) < 1 << 30 else 0
        node.inputs[1:3] = patch.constant(starts), patch.constant(ends)

    for node in patch.nodes:
        if node.op == "Slice" and len(node.inputs) > 2 and node.input(1).const and node.input(2).const:
            yield partial(spoil, node)


def one_channel(patch: Patch) -> Iterator[Fault]:
    """One element of a new bias or scale off by 5% of the vector's mean magnitude."""

    def spoil(value: Value, rng: Random) -> None:
        array = _array(value)
        array.flat[rng.randrange(array.size)] += 0.05 * (np.abs(array).mean() or 1)
        patch.constants[value] = Tensor.from_array(array)
        value.hold(patch.constants[value])

    for value, tensor in patch.constants.items():
        is_used = value in patch.replacements.values() or any(value in node.inputs for node in patch.nodes)
        if is_used and tensor.size > 1 and tensor.size in tensor.shape and tensor.array().dtype.kind == "f":
            yield partial(spoil, value)


def swapped_operands(patch: Patch) -> Iterator[Fault]:
    """The last two inputs of an op exchanged."""

    def spoil(node: Node, rng: Random) -> None:
        node.inputs[-2:] = node.inputs[-1], node.inputs[-2]

    for node in patch.nodes:
        if node.op in (*_ORDER_MATTERS, "LayerNormalization") and len(set(node.inputs[-2:])) == 2:
            yield partial(spoil, node)


def frozen_dimension(patch: Patch) -> Iterator[Fault]:
    """A Reshape's dynamic size taken to be what it is when every input size is 1, or 2."""

    def spoil(node: Node, axes: list[int], rng: Random) -> None:
        target, axis = _array(node.input(1)), rng.choice(axes)
        dim = (node.output.shape or ())[axis]
        target[axis] = evaluate(dim, dict.fromkeys(symbols(dim), rng.choice((1, 2)))) or 1
        node.inputs[1] = patch.constant(target)

    for node in patch.nodes:
        if node.op == "Reshape" and node.input(1).const:
            axes = [axis for axis, dim in enumerate(node.output.shape or ()) if symbols(dim)]
            if axes:
                yield partial(spoil, node, axes)


def _array(value: Value) -> Array:
    assert value.const is not None
    return value.const.array().copy()


KINDS = {kind.__name__: kind for kind in (attribute, pad, slice_bound, one_channel, swapped_operands, frozen_dimension)}
