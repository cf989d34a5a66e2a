"""A type and a shape for a value of which the model says little, from what reads it."""

import math
from collections.abc import Callable, Iterable, Iterator

from optimizer.graph import Node, Value
from optimizer.ops.traits import BROADCASTING, ELEMENTWISE, GLOBAL_POOLS, POOLS

Readers = Callable[[Value], Iterable[tuple[Node, int]]]

_KEEP_CHANNELS = ELEMENTWISE | POOLS | {"BatchNormalization", "Dropout", "InstanceNormalization", "Pad", "Softmax"}
_TYPED_BY_WEIGHTS = BROADCASTING - {"Pow", "Where"} | {"BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul"}
_LOOK_AHEAD = 30


def guess_dtype(value: Value, readers: Readers) -> int:
    """0 if nothing tells."""
    for node, _ in _uses_ahead(value, readers):
        if node.op == "Cast":
            break
        if node.op in _TYPED_BY_WEIGHTS and (known := [each.dtype for each in node.inputs if each and each.dtype]):
            return known[0]
    return 0


def guess_shape(value: Value, readers: Readers, start: tuple[int, ...]) -> tuple[int, ...]:
    """`start`, changed as far as the ops ahead demand."""
    shape = list(start)

    def set_rank(rank: int) -> None:
        if rank != len(shape):
            shape[:] = [2, 4, *[16] * rank][:rank]

    def set_size(axis: int, size: int) -> None:
        set_rank(max(len(shape), axis + 1, -axis))
        shape[axis] = size

    for node, index in reversed(list(_uses_ahead(value, readers))):
        other = node.optional_input(1 if index == 0 else 0)
        weights = other.static_shape if other else None
        if node.op in BROADCASTING and weights:
            for axis in range(-len(weights), 0):
                if weights[axis] != 1:
                    set_size(axis, weights[axis])
        elif index != 0:
            continue
        elif node.op in ("Conv", "ConvTranspose") and weights:
            set_rank(len(weights))
            set_size(1, weights[1] * node.attr("group") if node.op == "Conv" else weights[0])
            shape[2:] = map(max, shape[2:], weights[2:])
        elif node.op in ("BatchNormalization", "InstanceNormalization") and weights:
            set_size(1, weights[0])
        elif node.op in ("LayerNormalization", "MatMul") and weights:
            set_size(-1, weights[-2:][0])
        elif node.op == "Gemm" and weights:
            set_rank(2)
            set_size(0 if node.attr("transA") else 1, weights[-1 if node.attr("transB") else 0])
        elif node.op in POOLS | GLOBAL_POOLS:
            set_rank(2 + len(node.attr("kernel_shape", (1, 1))))
        elif node.op == "Transpose" and node.attr("perm"):
            set_rank(len(node.attr("perm")))
        elif node.op == "Reshape" and other is not None and other.const is not None:
            target = other.const.array().tolist()
            fixed = math.prod(size for size in target if size > 0)
            if math.prod(shape) % fixed or (min(target, default=1) > 0 and math.prod(shape) != fixed):
                shape[:] = [size if size > 0 else 2 for size in target]
    return tuple(shape)


def _uses_ahead(value: Value, readers: Readers) -> Iterator[tuple[Node, int]]:
    """The value's uses, nearest first, and those beyond ops that keep its rank and channels."""
    uses = list(readers(value))[:_LOOK_AHEAD]
    for node, index in uses:
        yield node, index
        if node.op in _KEEP_CHANNELS and len(uses) < _LOOK_AHEAD:
            uses += list(readers(node.output))[:_LOOK_AHEAD]
