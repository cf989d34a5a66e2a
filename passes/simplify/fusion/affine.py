"""Runs of nodes that together compute `x * scale + shift` for each channel."""

import math
from typing import NamedTuple

import numpy as np

from optimizer.graph import Array, Node, Refusal, Value, require
from optimizer.graph.operands import constant_array
from optimizer.ops.arguments import permutation
from optimizer.ops.traits import is_channelwise

from ..chains.elementwise import constant_operand
from ..facts import ends_fused_idiom, has_constant_operands

AFFINE_OPS = ("Add", "BatchNormalization", "Div", "Mul", "Neg", "Sub")
MAX_RUN = 32  # keeps the search linear
_FAINT_SHARE = 1e-6


class Channels(NamedTuple):
    """Where the channels of a tensor lie."""

    size: int
    trailing: int
    """The number of axes after theirs."""
    rank: int
    """The tensor's rank, or the least that it can be."""


class Affine(NamedTuple):
    """Scale and shift are float64 vectors, of one element or of one for each channel."""

    scale: Array
    shift: Array
    nodes: list[Node]
    source: Value

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    def applied_to(self, offset: Array) -> Array:
        """The one offset that stands for `offset` followed by this."""
        with np.errstate(all="ignore"):
            scaled = offset * self.scale
            # In (1 - x) + 1e-9, the tiny number keeps the result from zero only if it is added last.
            is_guard = self.shift.size == 1 and 0 < abs(self.shift[0]) < np.abs(scaled).max() * _FAINT_SHARE
            require(not is_guard, "a larger offset would swallow its tiny one")
            return np.asarray(scaled + self.shift)


def channels_after(move: Node, channels: Channels) -> Channels:
    """Where a Transpose or reshape puts the channels. If they get no axis of their own, they count as one."""
    before, after = move.input(0).shape, move.output.shape
    if before and after and channels.size > 1:
        axis = len(before) - 1 - channels.trailing
        if move.op == "Transpose":
            return Channels(channels.size, len(after) - 1 - permutation(move).index(axis), len(after))
        for place, dim in enumerate(after):
            if dim == channels.size and math.prod(after[place + 1 :]) == math.prod(before[axis + 1 :]):
                return Channels(channels.size, len(after) - 1 - place, len(after))
    return Channels(1, 0, len(after or ()))


def run_after(value: Value, channels: Channels) -> Affine | None:
    """The longest run that alone reads `value`. It is taken whole, so that weights are rewritten once."""
    steps: list[Affine] = []
    while len(steps) < MAX_RUN and (reader := value.only_reader):
        try:
            step = _step(reader, channels)
        except Refusal:
            if steps:
                break
            raise
        if step is None or step.source is not value:
            break
        steps.append(step)
        value = reader.output
    return composed(steps) if steps else None


def run_before(node: Node, channels: Channels) -> Affine | None:
    """The longest run that only the node's first input comes from."""
    steps: list[Affine] = []
    value = node.input(0)
    while len(steps) < MAX_RUN and len(value.uses) == 1 and (producer := value.producer):
        try:
            step = _step(producer, channels)
        except Refusal:
            break
        if step is None or producer.graph is not node.graph or ends_fused_idiom(producer):
            break
        shape, widest = step.source.shape, max(step.scale.size, step.shift.size)
        if shape is None or len(shape) != value.rank or (widest > 1 and shape[-1 - channels.trailing] != widest):
            break  # its constant may widen the input
        steps.insert(0, step)
        value = step.source
    return composed(steps) if steps else None


def composed(steps: list[Affine]) -> Affine:
    scale, shift = np.ones(1), np.zeros(1)
    for step in steps:
        with np.errstate(all="ignore"):
            scale, shift = scale * step.scale, step.applied_to(shift)
    require(np.isfinite(scale).all() and np.isfinite(shift).all(), "its constants are not finite")
    return Affine(scale, shift, [node for step in steps for node in step.nodes], steps[0].source)


def _step(node: Node, channels: Channels) -> Affine | None:
    if node.op not in AFFINE_OPS:
        return None
    one, zero = np.ones(1), np.zeros(1)
    if node.op == "Neg":
        return Affine(-one, zero, [node], node.input(0))
    if node.op == "BatchNormalization":
        return _batch_norm_step(node, channels)
    if (operands := constant_operand(node)) is None:
        return None
    source, constant = operands
    vector = _per_channel(constant, channels)
    if node.op in ("Mul", "Div"):
        require(node.op == "Mul" or vector.all(), "it divides by zero")
        return Affine(vector if node.op == "Mul" else 1 / vector, zero, [node], source)
    # Adding a huge number is a way to round, or to mask: it drops digits on purpose.
    limit = float(np.finfo(constant_array(constant).dtype).eps) ** -0.75
    require(np.abs(vector).max() < limit, "its offset is so large that it rounds the result")
    if node.op == "Sub" and node.input(0) is constant:
        return Affine(-one, vector, [node], source)
    return Affine(one, vector if node.op == "Add" else -vector, [node], source)


def _per_channel(constant: Value, channels: Channels) -> Array:
    shape = constant.static_shape or ()
    axis = len(shape) - 1 - channels.trailing
    fits = all(dim == 1 or (index == axis and dim == channels.size) for index, dim in enumerate(shape))
    require(fits and len(shape) <= channels.rank, f"'{constant.name}' is not one number for each channel")
    array = constant_array(constant)
    require(array.dtype.kind == "f", f"'{constant.name}' is not float16, float32 or float64")
    return array.astype(np.float64).ravel()


def _batch_norm_step(node: Node, channels: Channels) -> Affine | None:
    if not has_constant_operands(node) or (node.input(0).rank or channels.rank) != channels.trailing + 2:
        return None
    if node.input(0).rank is None and channels.trailing == 0:
        return None
    require(is_channelwise(node, channels.rank), "the BatchNormalization is in training mode or not spatial")
    gain, offset, mean, variance = (constant_array(node.input(index)).astype(np.float64) for index in (1, 2, 3, 4))
    if gain.shape != (channels.size,):
        return None
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attr("epsilon"))
        return Affine(scale, offset - mean * scale, [node], node.input(0))
