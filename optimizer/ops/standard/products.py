"""Matrix products, and the layers that are made of them: recurrence and attention."""

import math

from optimizer.graph import Dim, Node, Shape, require
from optimizer.graph.dims import unknown
from optimizer.graph.operands import fixed_shape, fixed_size, known_shape
from optimizer.graph.refusal import Contradiction
from optimizer.ops.cuts import Cut, Reach, aligned
from optimizer.ops.equalities import agreed, broadcast_shapes, note_equal
from optimizer.ops.registry import Op, like, register
from optimizer.ops.traits import RECURRENT

ATTENTION_WINDOWS = ("left_window_size", "right_window_size")


def _matmul(node: Node) -> Shape:
    left, right = known_shape(node.input(0)), known_shape(node.input(1))
    agreed(node, "the inner sizes", left[-1], right[-2:][0])
    return broadcast_shapes(left[:-2], right[:-2]) + left[-2:-1] + (right[-1:] if len(right) > 1 else ())


def _gemm(node: Node) -> Shape:
    left, right = (node.input(index).shape or (unknown(), unknown()) for index in (0, 1))
    if node.opset >= 29:  # from then on, the first input may have any rank
        left = known_shape(node.input(0))
    if len(right) != 2 or (len(left) != 2 and node.opset < 29):
        raise Contradiction(f"{list(left)} and {list(right)} are not both matrices")
    *rows, inner = (*left[:-2], *left[:-3:-1]) if node.attrs.get("transA") else left
    depth, columns = right[::-1] if node.attrs.get("transB") else right
    agreed(node, "the inner sizes", inner, depth)
    return *rows, columns


def product_macs(node: Node) -> int:
    return fixed_size(node.output) * fixed_shape(node.input())[0 if node.attr("transA") else -1]


def _cut_matmul(node: Node, axis: int) -> Cut:
    require(min(len(fixed_shape(node.input(side))) for side in (0, 1)) >= 2, "it multiplies by a vector")
    from_end = len(fixed_shape(node.output)) - axis
    if from_end == 2:
        return aligned(node, axis, [0], "rows")
    return aligned(node, axis, [1] if from_end == 1 else [0, 1], "channels")


def _cut_gemm(node: Node, axis: int) -> Cut:
    require(node.input().rank == 2, "its first input is not a matrix")
    cut = aligned(node, axis, [2], "channels" if axis else "rows")
    transposed = node.attr("transB" if axis else "transA")
    return cut._replace(inputs={axis: Reach(1 - axis if transposed else axis), **cut.inputs})


def _partial_products(node: Node) -> list[Cut]:
    left, right = fixed_shape(node.input(0)), fixed_shape(node.input(1))
    return [Cut(None, left[-1], {0: Reach(len(left) - 1), 1: Reach(max(len(right) - 2, 0))}, direction="channels")]


def _linear_regressor(node: Node) -> Shape | None:
    shape = known_shape(node.input())
    return (shape[0], node.attrs.get("targets", 1)) if len(shape) == 2 else None


def _einsum(node: Node) -> Shape:
    given, arrow, result = node.attr("equation").replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Dim] = {}
    batch: Shape = ()
    for term, value in zip(given.split(","), node.reads(), strict=True):
        shape = known_shape(value)
        if "." in term:
            start = term.index(".")
            stop = len(shape) - (len(term) - start - 1)
            batch, shape = broadcast_shapes(batch, shape[start:stop]), shape[:start] + shape[stop:]
        for letter, dim in zip(term.replace(".", ""), shape, strict=True):
            [sizes[letter]] = broadcast_shapes((sizes.get(letter, 1),), (dim,))
    if not arrow:
        result = "." + "".join(sorted(letter for letter in sizes if given.count(letter) == 1))
    return tuple(dim for letter in result for dim in (batch if letter == "." else (sizes[letter],)))


def _einsum_macs(node: Node) -> int:
    if len(node.inputs) != 2 or "." in (equation := node.attr("equation")):
        return 0
    letters = equation.replace(" ", "").replace(",", "").partition("->")[0]
    return math.prod(dict(zip(letters, fixed_shape(node.input(0)) + fixed_shape(node.input(1)), strict=True)).values())


def _recurrence(node: Node) -> list[Shape | None]:
    if node.input().rank not in (None, 3):
        raise Contradiction(f"its input has rank {node.input().rank}, not 3")
    length, batch, _ = node.input().shape or (unknown(), unknown(), 0)
    directions = 2 if node.attr("direction") == "bidirectional" else 1
    hidden = node.attrs.get("hidden_size") or known_shape(node.input(2))[-1]
    is_batch_first = bool(node.attrs.get("layout"))
    if is_batch_first:
        batch, length = length, batch
    for state in node.inputs[5:7]:
        if state and state.shape and state.rank == 3:
            batch = agreed(node, "the batches of its input and its state", batch, state.shape[not is_batch_first])
    if is_batch_first:
        return [(batch, length, directions, hidden), (batch, directions, hidden), (batch, directions, hidden)]
    return [(length, directions, batch, hidden), (directions, batch, hidden), (directions, batch, hidden)]


def _recurrence_macs(node: Node) -> int:
    return math.prod(fixed_shape(node.input(0))[:2]) * (fixed_size(node.input(1)) + fixed_size(node.input(2)))


def _attention(node: Node) -> list[Shape | None]:
    query, key, value = (known_shape(node.input(index)) for index in range(3))
    is_packed = len(query) == 3

    def by_heads(shape: Shape, attribute: str) -> Shape:
        heads = node.attrs.get(attribute, 1)
        return shape if len(shape) == 4 else (shape[0], heads, shape[1], shape[2] // heads)

    batch, heads, length, _ = by_heads(query, "q_num_heads")
    key, value = by_heads(key, "kv_num_heads"), by_heads(value, "kv_num_heads")
    note_equal(node, key[2], value[2])
    past = node.optional_input(4)
    total = key[2] + (0 if past is None else past.shape[2] if past.shape else unknown())
    return [
        (batch, length, heads * value[3]) if is_packed else (batch, heads, length, value[3]),
        (batch, key[1], total, key[3]),
        (batch, value[1], total, value[3]),
        (batch, heads, length, total),
    ]


def _attention_macs(node: Node) -> int:
    keys = sum(fixed_shape(value)[-2] for value in (node.input(1), node.optional_input(4)) if value)
    return (fixed_size(node.input(0)) + fixed_size(node.output)) * keys


def _cut_attention(node: Node, axis: int) -> Cut:
    require(not any(node.inputs[4:]), "it has a cache")
    query, key = fixed_shape(node.input(0)), fixed_shape(node.input(1))
    if axis == len(query) - 2:
        windowed = any(node.attr(name, -1) >= 0 for name in ATTENTION_WINDOWS)
        require(not node.attr("is_causal") and not windowed, "its mask depends on the position of each query")
        inputs, mask_axis = {0: Reach(axis)}, -2
    else:
        require(axis < len(query) - 2 and query[axis] == key[axis], "its heads are merged or share their keys")
        require(axis == 0 or "q_num_heads" not in node.attrs, "it states its number of heads")
        inputs, mask_axis = dict.fromkeys(range(3), Reach(axis)), axis - 4
    mask = fixed_shape(node.input(3)) if node.optional_input(3) else ()
    if len(mask) + mask_axis >= 0 and mask[mask_axis] > 1:
        inputs[3] = Reach(len(mask) + mask_axis)
    return Cut(axis, query[axis], inputs, direction="rows" if mask_axis == -2 else "channels")


register("MatMul", Op(_matmul, macs=product_macs, cut=_cut_matmul, partial_cuts=_partial_products))
register("MatMulInteger", Op(_matmul, macs=product_macs))
register("QLinearMatMul", like("MatMulInteger", (0, 3)))
register("Gemm", Op(_gemm, macs=product_macs, cut=_cut_gemm))
register("Einsum", Op(_einsum, macs=_einsum_macs))
register(RECURRENT, Op(_recurrence, macs=_recurrence_macs))
register("Attention", Op(_attention, macs=_attention_macs, cut=_cut_attention, mask=3))
register("ai.onnx.ml::LinearRegressor", Op(_linear_regressor))
