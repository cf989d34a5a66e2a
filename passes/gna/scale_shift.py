"""A scale and shift that broadcast, as a diagonal layer with one weight and bias for each element."""

import math

import numpy as np

from optimizer.graph import Node, Value
from optimizer.graph.operands import constant_tensor, fixed_dims
from optimizer.rewrite import Context, Pass, Patch, require, rule

from .layers import DIAGONAL_MARK, SUMS, is_signal, origin

_WITH_BIAS = ("Conv", "Gemm", "MatMul")


@rule("Mul", *SUMS)
def tile_scale_and_shift(node: Node, context: Context[None]) -> Patch | None:
    """x * a + b = reshape(flatten(x) * tile(a) + tile(b)), for constants that broadcast over a rank above 2."""
    steps = _scale_and_shift(node)
    if not steps or len(shape := node.output.shape or ()) < 3 or not is_signal(node.output):
        return None
    x = _operands(steps[0])[0]
    constants = [constant_tensor(_operands(step)[1]) for step in steps]
    if all(tensor.shape[1 - len(shape) :] == shape[1:] for tensor in constants):
        return None
    if len(steps) == 1 and (constants[0].size == 1 or (node.op in SUMS and origin(x).made_by(*_WITH_BIAS))):
        return None  # one number needs no table, and a bias belongs to the layer before it
    require(x.shape == steps[-1].output.shape, "its constants make the tensor larger")
    sample = fixed_dims(shape[1:], "the size of a sample is dynamic")
    elements = math.prod(sample)
    limit = context.target.limits.max_elements or elements
    require(elements <= limit, f"its {elements:,} elements are more than the {limit:,} that the target takes")
    patch = Patch(steps[-1])
    result = patch.reshape(x, [shape[0], elements])
    for step, tensor in zip(steps, constants, strict=True):
        rows = tensor.shape[0] if len(tensor.shape) == len(shape) else 1
        table = np.broadcast_to(tensor.array(), (rows, *sample)).reshape(rows, elements)
        result = patch.copy(step, [table if value and value.const else result for value in step.inputs]).output
    return patch.replace(steps[-1].output, patch.reshape(result, shape))


def _scale_and_shift(node: Node) -> list[Node]:
    """A Mul by a constant and the sum with a constant that alone reads it, or either on its own."""
    if not _has_one_constant(node):
        return []
    if node.op == "Mul":
        shift = node.output.only_reader
        return [node, shift] if shift and shift.op in SUMS and _has_one_constant(shift) else [node]
    scale = _operands(node)[0].made_by("Mul")
    return [] if scale and node in _scale_and_shift(scale) else [node]


def _has_one_constant(node: Node) -> bool:
    return node.opset >= 7 and node.mark != DIAGONAL_MARK and sum(value.const is None for value in node.reads()) == 1


def _operands(node: Node) -> tuple[Value, Value]:
    """The computed input, then the constant."""
    first, second = node.reads()
    return (first, second) if first.const is None else (second, first)


TILE_SCALE_SHIFT = Pass(
    name="tile-scale-shift",
    summary="Flatten a Mul and Add by broadcast constants to [batch, elements], with the constants tiled.",
    rules=[tile_scale_and_shift],
    origin="OpenVINO GNA, substituteScaleShiftBroadCast",
    helps="On the GNA, whose diagonal layer has one weight and one bias for each element and cannot broadcast.",
    differences="The constants may broadcast along any axes. Also takes a Mul or an Add that stands alone.",
    example=("y = x[1,4,5] * a[4,1] + b[4,1]", "y = Reshape(Reshape(x, [1,20]) * a[1,20] + b[1,20], [1,4,5])"),
    lowering=True,
)
