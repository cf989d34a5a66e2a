"""Folding scales and shifts into the weights of the op before or after them."""

import numpy as np

from optimizer.graph import Array, Node, Value
from optimizer.graph.operands import constant_array
from optimizer.graph.tensor import WIDE_FLOATS
from optimizer.graph.windows import windows_of
from optimizer.ops.traits import LAYOUT_OPS
from optimizer.rewrite import Patch, require, require_no_step_after, rule
from optimizer.rewrite.patch import replace_with_copy

from .affine import AFFINE_OPS, MAX_RUN, Affine, channels_after, composed, run_after, run_before
from .layers import LINEAR_OPS, NORMALIZATIONS, Layer, layer_of, narrowed, require_no_growth

_MAX_INPUT_SHIFT = 256  # enough to centre pixels; the digits that a larger shift cancels would be lost in the sums
_MAX_MOVES = 4


@rule(*LINEAR_OPS, *NORMALIZATIONS)
def fuse_scale_after(node: Node) -> Patch | None:
    """Conv(x, W, B) * s + t = Conv(x, W * s, B * s + t), for BatchNormalization, Mul, Div, Add, Sub and Neg.

    The same holds for ConvTranspose, Gemm, MatMul and the scale and bias of a normalization.
    """
    layer = layer_of(node)
    run = run_after(node.output, layer.channels()) if layer else None
    if layer is None or run is None:
        return None
    return _followed_by(Patch(node, "with " + ", ".join(each.op for each in run.nodes)), layer, run, [])


def _followed_by(patch: Patch, layer: Layer, run: Affine, moves: list[Node]) -> Patch | None:
    """The layer takes over the run. The moves that came in between then follow it."""
    node = layer.node
    needs_add = run.shifts and not layer.takes_bias
    if needs_add and len(run.nodes) == 1 and run.nodes[0].op != "BatchNormalization":
        return None
    require_no_step_after(run.nodes[-1].output)  # Floor(Conv(pixels, ones) / 9) is exact until the 9 joins the weights
    has_bias = layer.takes_bias and (run.shifts or node.optional_input(2) is not None)
    bias = run.applied_to(layer.bias()) if has_bias else None
    result = layer.rebuild(patch, node.input(0), layer.scaled_weights(run.scale) if run.scales else None, bias)
    if needs_add:
        result = patch.op("Add", result, narrowed(run.shift, node.input(1)))
    for move in moves:
        result = patch.copy(move, [result, *move.inputs[1:]]).output
    require_no_growth(patch, [node, *moves, *run.nodes])
    return patch.replace(run.nodes[-1].output, result)


@rule(*LINEAR_OPS)
def fuse_scale_across_layout(node: Node) -> Patch | None:
    """Transpose(Conv(x, W, B)) * s + t = Transpose(Conv(x, W * s, B * s + t)), and so across reshapes."""
    if not _leads_to_a_move(node.output) or (layer := layer_of(node)) is None:
        return None
    near = run_after(node.output, layer.channels())
    value, channels = (near.nodes[-1] if near else node).output, layer.channels()
    moves: list[Node] = []
    while (move := value.only_reader) and move.op in LAYOUT_OPS and len(moves) < _MAX_MOVES:
        moves.append(move)
        value, channels = move.output, channels_after(move, channels)
    far = run_after(value, channels) if moves else None
    # onnxruntime finds attention by the Div that follows a projection.
    if far is None or (node.op == "MatMul" and far.nodes[0].op == "Div"):
        return None
    run = composed([near, far]) if near else far
    return _followed_by(Patch(far.nodes[-1], "into " + node.label), layer, run, moves)


def _leads_to_a_move(value: Value) -> bool:
    """A quick look, which spares most layers the reading of their constants."""
    for _ in range(MAX_RUN + 1):
        if (reader := value.only_reader) is None or reader.op not in AFFINE_OPS:
            break
        value = reader.output
    return reader is not None and reader.op in LAYOUT_OPS


@rule(*LINEAR_OPS)
def fuse_scale_before(node: Node) -> Patch | None:
    """Conv(x * s + t, W, B) = Conv(x, W * s, B + sum(W * t)), and so for Gemm.

    Where t cannot move, because of padding or for want of a bias, Conv(x * s + t, W) = Conv(x + t / s, W * s).
    """
    layer = layer_of(node)
    run = run_before(node, layer.channels(of_input=True)) if layer and not node.attr("transA") else None
    if layer is None or run is None:
        return None
    require(node.input(1).dtype in WIDE_FLOATS, "sums of unscaled inputs may overflow float16")
    require_no_step_after(node.output)
    patch, source, bias = Patch(node, "with " + ", ".join(each.op for each in run.nodes)), run.source, None
    if run.shifts and _absorbs_shift(layer, run.shift):
        bias = layer.bias() + layer.response(run.shift)
    elif run.shifts:
        require(len(run.nodes) > 1, "its padding, or the size of the offset, keeps the offset out of its bias")
        require(run.scale.all(), "a channel is scaled by zero")
        with np.errstate(all="ignore"):
            shift = (run.shift / run.scale).reshape(-1, *[1] * layer.trailing)
        source = patch.op("Add", source, narrowed(shift, node.input(1)))
    weights = layer.scaled_weights(run.scale, of_input=True) if run.scales else None
    result = layer.rebuild(patch, source, weights, bias)
    require_no_growth(patch, [*run.nodes, node])
    return patch.replace(node.output, result)


def _absorbs_shift(layer: Layer, shift: Array) -> bool:
    node = layer.node
    if node.op not in ("Conv", "Gemm") or np.abs(shift).max() > _MAX_INPUT_SHIFT:
        return False
    return node.op == "Gemm" or not any(window.begin or window.end for window in windows_of(node))


@rule("BatchNormalization")
def fuse_scale_before_batch_norm(node: Node) -> Patch | None:
    """BatchNormalization(x * s + t, gain, mean) = BatchNormalization(x, gain * s, (mean - t) / s)."""
    layer = layer_of(node)
    run = run_before(node, layer.channels()) if layer else None
    if layer is None or run is None:
        return None
    require(node.input(1).dtype in WIDE_FLOATS, "its mean would round too coarsely in float16")
    require(run.scale.all(), "a channel is scaled by zero")
    require_no_step_after(node.output)
    with np.errstate(all="ignore"):
        mean = narrowed((constant_array(node.input(3)) - run.shift) / run.scale, node.input(3))
    gain = layer.scaled_weights(run.scale) if run.scales else node.input(1)
    patch = replace_with_copy(node, [run.source, gain, node.input(2), mean, node.input(4)])
    require_no_growth(patch, [*run.nodes, node])
    return patch
