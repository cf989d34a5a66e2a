"""Ops whose constant weights can take over a scale for each channel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optimizer.graph import Array, Node, Value
from optimizer.graph.operands import constant_array
from optimizer.graph.tensor import FLOATS, numpy_dtype
from optimizer.ops.traits import is_channelwise
from optimizer.rewrite import Patch, require
from optimizer.rewrite.patch import Operand

from ..facts import is_stored
from .affine import Channels

LINEAR_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
NORMALIZATIONS = (
    "BatchNormalization",
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNormalization",
)
_NODE_BYTES = 256  # about what a node and the header of its constant take in a file


class Layer(NamedTuple):
    """A node whose second input, seen as (group, outputs, inputs, taps), weighs each channel."""

    node: Node
    blocks: tuple[int, int, int, int]
    inputs_first: bool
    """Whether the two middle axes of `blocks` are (inputs, outputs) instead."""
    trailing: int
    rank: int

    @property
    def takes_bias(self) -> bool:
        return self.node.op not in ("MatMul", "RMSNormalization")

    def channels(self, of_input: bool = False) -> Channels:
        return Channels(self.blocks[0] * self.blocks[self._axis(of_input)], self.trailing, self.rank)

    def scaled_weights(self, scale: Array, of_input: bool = False) -> Array:
        """The weights times a factor for each channel, made in one copy."""
        value = self.node.input(1)
        # A normalization's scale is no larger than the constant that it absorbs.
        require(len(value.uses) == 1 or self.node.op in NORMALIZATIONS, f"'{value.name}' is shared with another node")
        weights = constant_array(value)
        blocks = weights.reshape(self.blocks)
        shape = [self.blocks[0], 1, 1, 1]
        shape[self._axis(of_input)] = -1
        factors: Array = np.broadcast_to(scale, self.channels(of_input).size).reshape(shape)
        with np.errstate(all="ignore"):
            factors = factors.astype(np.promote_types(weights.dtype, np.float32))
            scaled = np.multiply(blocks, factors, out=np.empty_like(blocks), casting="same_kind")
        _require_in_range(blocks, scaled, scale, self._axis(of_input))
        return scaled.reshape(weights.shape)

    def response(self, shift: Array) -> Array:
        """What each output channel gains when each input channel gains `shift`."""
        blocks = constant_array(self.node.input(1)).reshape(self.blocks)
        shifts = np.broadcast_to(shift, self.channels(of_input=True).size).reshape(self.blocks[0], -1)
        sums = np.einsum("giot,gi->go" if self.inputs_first else "goit,gi->go", blocks, shifts)
        return np.asarray(sums.ravel() * self.node.attr("alpha", 1))

    def bias(self) -> Array:
        value = self.node.optional_input(2)
        return np.zeros(1) if value is None else constant_array(value).astype(np.float64) * self.node.attr("beta", 1)

    def rebuild(self, patch: Patch, source: Value, weights: Array | None, bias: Array | None) -> Value:
        """Copy the node. None keeps the weights or the bias."""
        inputs: list[Operand] = [source, *self.node.inputs[1:]]
        if weights is not None:
            inputs[1] = weights
        if bias is None:
            return patch.copy(self.node, inputs).output
        full = np.broadcast_to(bias, np.broadcast_shapes(bias.shape, (self.channels().size,)))
        inputs[2:3] = [narrowed(full, self.node.input(1))]
        return patch.copy(self.node, inputs, beta=None).output

    def _axis(self, of_input: bool) -> int:
        return 1 if of_input == self.inputs_first else 2


def _require_in_range(before: Array, after: Array, scale: Array, axis: int) -> None:
    """A narrow type must keep each channel's digits; a wide one has room to spare unless all its weights vanish."""
    others = tuple({1, 2, 3} - {axis}) if before.dtype == np.float16 else None
    peak = np.maximum(after.max(others), -after.min(others))
    require(np.isfinite(peak).all(), f"the fused weights would overflow {before.dtype}")
    if (faint := peak < np.finfo(before.dtype).tiny).any():
        was = np.maximum(before.max(others), -before.min(others))
        vanishes = (faint & (was > peak)).any() and scale.any()
        require(not vanishes, f"the fused weights would vanish in {before.dtype}")


def narrowed(array: Array, like: Value) -> Array:
    """`array` in the type of `like`."""
    with np.errstate(all="ignore"):
        result = array.astype(numpy_dtype(like.dtype))
    require(np.isfinite(result).all(), f"the fused constants would overflow {result.dtype}")
    return result


def require_no_growth(patch: Patch, replaced: Sequence[Node]) -> None:
    """Refuse if the new constants outweigh the nodes and constants that go."""
    gone = set(replaced)
    kept = {value for node in patch.nodes for value in node.inputs}
    constants = {value: value.const.nbytes for node in replaced for value in node.inputs if value and value.const}
    freed = sum(
        size for value, size in constants.items() if value not in kept and all(n in gone for n, _ in value.uses)
    )
    allowance = _NODE_BYTES * (len(replaced) - len(patch.nodes)) + sum(constants.values()) // 100
    require(sum(tensor.nbytes for tensor in patch.constants.values()) <= freed + allowance, "the file would grow")


def layer_of(node: Node) -> Layer | None:
    """None unless the weights are stored, in float16, float32 or float64, and not empty."""
    weights = node.optional_input(1)
    if weights is None or not is_stored(weights) or node.opset < 7 or any(extra.uses for extra in node.outputs[1:]):
        return None
    shape = weights.static_shape
    if not shape or 0 in shape or weights.dtype not in FLOATS:
        return None
    if node.op in NORMALIZATIONS:
        return _normalization(node, shape)
    if node.op in ("Gemm", "MatMul"):
        rank = 2 if node.op == "Gemm" and node.opset < 29 else node.input(0).rank or 1
        return Layer(node, (1, shape[0], shape[1], 1), not node.attr("transB"), 0, rank) if len(shape) == 2 else None
    group = node.attr("group")
    blocks = (group, shape[0] // group, shape[1], math.prod(shape[2:]))
    return Layer(node, blocks, node.op == "ConvTranspose", len(shape) - 2, len(shape))


def _normalization(node: Node, shape: tuple[int, ...]) -> Layer | None:
    data = node.input(0)
    if len(shape) != 1 or data.shape is None or node.input(1).dtype != data.dtype:
        return None
    if node.op == "BatchNormalization" and not is_channelwise(node, len(data.shape)):
        return None
    rank = len(data.shape)
    axis = rank - 1 if node.op in ("LayerNormalization", "RMSNormalization") else 1
    # Before opset 21, GroupNormalization has one scale for each group; and the scale of others may broadcast.
    is_per_channel = node.op in ("BatchNormalization", "InstanceNormalization") or data.shape[axis : axis + 1] == shape
    if not is_per_channel or axis >= rank or node.attr("axis", axis) % rank != axis:
        return None
    return Layer(node, (shape[0], 1, 1, 1), False, rank - 1 - axis, rank)
