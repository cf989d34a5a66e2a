"""Dropping the Transpose between a Conv and a fully connected layer, whose weights take the permutation."""

import math

import numpy as np

from optimizer.graph import Array, Node, Value
from optimizer.graph.operands import constant_array, fixed_dims, known_shape
from optimizer.ops.arguments import permutation
from optimizer.ops.traits import ACTIVATIONS, RESHAPES
from optimizer.rewrite import Pass, Patch, Refusal, require, rule

from .layers import ALL_POOLS

_AFTER_CONV = ACTIVATIONS | ALL_POOLS | RESHAPES
_MAX_DISTANCE = 32  # keeps the search linear on long chains


@rule("Transpose")
def permute_weights_instead(transpose: Node) -> Patch | None:
    """flatten(transpose(x)) @ W = flatten(x) @ (W with its rows permuted), for x that comes from a Conv."""
    x = transpose.input(0)
    layers = _layers_after(transpose.output) if _follows_conv(x) else None
    if not layers:
        return None
    order = _element_order(transpose)
    patch = Patch(transpose)
    for layer in layers:
        require(not layer.attr("transA"), f"'{layer.label}' transposes its input")
        weights = constant_array(layer.input(1))
        axis = -1 if layer.attr("transB") or weights.ndim == 1 else -2
        length = weights.shape[axis]
        require(order.size and length % order.size == 0, f"it moves elements between the rows of '{layer.label}'")
        rows = np.add.outer(np.arange(0, length, order.size), np.argsort(order)).ravel()
        flat = patch.reshape(x, [*known_shape(layer.input(0))[:-1], length])
        patch.replace_node(layer, patch.copy(layer, [flat, np.take(weights, rows, axis), *layer.inputs[2:]]))
    return patch


def _follows_conv(value: Value) -> bool:
    for _ in range(_MAX_DISTANCE):
        if (node := value.made_by(*_AFTER_CONV)) is None:
            break
        value = node.input(0)
    return value.made_by("Conv") is not None


def _layers_after(transposed: Value) -> list[Node]:
    """The Gemms and MatMuls that read the value through Reshapes. Refuses if anything else does too."""
    layers, escapes, pending = [], [], [transposed]
    while pending:
        value = pending.pop()
        for reader, index in value.uses:
            is_data = index == 0 and reader.graph is transposed.graph
            if is_data and reader.op in RESHAPES:
                pending.append(reader.output)
            elif is_data and reader.op in ("Gemm", "MatMul"):
                layers.append(reader)
            else:
                escapes.append(value)
    if layers and escapes:
        raise Refusal(f"'{escapes[0].name}' is also read elsewhere")
    return layers


def _element_order(transpose: Node) -> Array:
    """Where each element of the result comes from, within the trailing axes that the Transpose reorders."""
    shape, perm = known_shape(transpose.input(0)), permutation(transpose)
    kept = next((axis for axis, source in enumerate(perm) if axis != source), len(perm))
    require(kept, "it moves the batch axis")
    sizes = fixed_dims(shape[kept:], "the axes that it moves have dynamic sizes")
    return np.arange(math.prod(sizes)).reshape(sizes).transpose([axis - kept for axis in perm[kept:]]).ravel()


REVERSE_PERMUTATIONS = Pass(
    name="reverse-permutations",
    summary="Remove a Transpose between a Conv and a Gemm or MatMul by permuting the weights.",
    rules=[permute_weights_instead],
    origin="OpenVINO GNA, reversePermutations",
    helps="In models from channels-last frameworks, which transpose a Conv's result before they flatten it.",
    differences=(
        "Takes any order that leaves the batch axis alone. Upstream takes only (0,3,2,1), and leaves the weights as "
        "they are."
    ),
    example=("y = Gemm(Flatten(Transpose(Conv(x, K))), W)", "y = Gemm(Reshape(Conv(x, K)), W with permuted rows)"),
    lowering=True,
)
