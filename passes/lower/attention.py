"""Attention and RotaryEmbedding in products and slices."""

import math

import numpy as np
from onnx import TensorProto

from optimizer.graph import Array, Node, Value
from optimizer.graph.operands import fixed_dims, known_shape
from optimizer.graph.tensor import is_float, numpy_dtype
from optimizer.rewrite import require

from .speller import Speller, spelling

_SWAP_HEADS = [0, 2, 1, 3]


@spelling("Attention")
def spell_attention(s: Speller, node: Node) -> list[Value]:
    """Attention(Q, K, V, mask) = Softmax(Q @ K' * scale + mask) @ V, and 0 for a query whose every key is masked."""
    query = _heads_apart(s, node.input(0), node.attr("q_num_heads"))
    keys, values = (_heads_apart(s, node.input(index), node.attr("kv_num_heads")) for index in (1, 2))
    if past := node.optional_input(4):
        keys, values = s("Concat", past, keys, axis=2), s("Concat", node.input(5), values, axis=2)
    heads, shared = fixed_dims([known_shape(each)[1] for each in (query, keys)], "its number of heads is dynamic")

    def for_each_head(value: Value) -> Value:
        repeats = np.arange(heads) // (heads // shared)
        return s.widened(value if shared in (1, heads) else s("Gather", value, s.integers(repeats), axis=1))

    scale = node.attr("scale") or fixed_dims(known_shape(query)[3:], "the size of its heads is dynamic")[0] ** -0.5
    transposed = s("Transpose", for_each_head(keys), perm=[0, 1, 3, 2])
    stages = [s("MatMul", s("Mul", s.widened(query), scale), transposed)]
    cap = node.attr("softcap")
    stages.append(s("Mul", s("Tanh", s("Div", stages[0], cap)), cap) if cap > 0 else stages[0])
    bias, may_hide_all = _bias(s, node, query, keys, stages[0].dtype)
    stages.append(s("Add", stages[1], bias) if bias else stages[1])
    scores, is_open = stages[2], None
    if bias and may_hide_all:
        # The lowest number counts as a mask too, as it does in onnxruntime.
        lowest = float(np.finfo(numpy_dtype(query.dtype if query.dtype != TensorProto.BFLOAT16 else bias.dtype)).min)
        is_open = s("Not", s("Less", s("ReduceMax", bias, axes=[-1]), _above(lowest, bias.dtype)))
        scores = s("Add", stages[1], s("Where", is_open, bias, 0))
    if node.attr("softmax_precision") == TensorProto.DOUBLE:
        scores = s.cast(scores, TensorProto.DOUBLE)
    weights = s.cast(s("Softmax", scores, axis=-1), stages[0].dtype)
    y = s("MatMul", weights, s.cast(for_each_head(values), weights.dtype))
    if is_open:
        y, weights = (s("Mul", each, s.cast(is_open, each.dtype)) for each in (y, weights))
    y = s.cast(y, query.dtype)
    shown = s.cast([*stages, weights][node.attr("qk_matmul_output_mode")], query.dtype)
    return [_heads_joined(s, y) if node.input().rank == 3 else y, keys, values, shown]


def _above(number: float, dtype: int) -> float:
    kind = numpy_dtype(dtype).type
    return float(np.nextafter(kind(number), kind(0)))


def _bias(s: Speller, node: Node, query: Value, keys: Value, dtype: int) -> tuple[Value | None, bool]:
    """What is added to the scores, and whether it may hide all keys from a query."""
    bias, may_hide_all = None, False
    if mask := node.optional_input(3):
        require(mask.dtype == TensorProto.BOOL or is_float(mask.dtype), "its mask holds integers")
        may_hide_all = not _leaves_each_row_open(mask)
        bias = s.cast(mask, dtype) if is_float(mask.dtype) else s("Where", mask, s.patch.constant(0, dtype), -math.inf)
        if node.opset >= 24 and known_shape(mask)[-1:] != known_shape(keys)[2:3]:  # a short one hides the rest
            missing = s("Sub", s.size(keys, 2), s.size(mask, -1))
            pads = s("Concat", s.integers([0] * (2 * len(known_shape(mask)) - 1)), missing, axis=0)
            bias = s("Pad", bias, pads=pads, constant_value=-math.inf, mode="constant")
    hidden = _hidden_keys(s, node, query, keys)
    for condition in hidden:
        bias = s("Where", condition, -math.inf, bias or s.patch.constant(0, dtype))
    is_only_causal = len(hidden) == node.attr("is_causal") and not mask  # each query then sees the first key
    return bias, may_hide_all or (bool(hidden) and not is_only_causal)


def _hidden_keys(s: Speller, node: Node, query: Value, keys: Value) -> list[Value]:
    """Conditions on the positions of a query and a key, each of which hides the key."""
    s.patch.allow("qk_matmul_output", "nonpad_kv_seqlen", "left_window_size", "right_window_size")
    if not (node.attr("is_causal") or node.unfamiliar):
        return []
    columns, rows, hidden = s.positions(keys, 2), s("Unsqueeze", s.positions(query, 2), axes=[1]), []
    if past := node.optional_input(4):
        rows = s("Add", rows, s.size(past, 2))
    if lengths := node.optional_input(6):
        lengths = s("Reshape", lengths, shape=[-1, 1, 1, 1])
        rows = s("Add", rows, s("Sub", lengths, s.size(query, 2)))
        hidden.append(s("Not", s("Less", columns, lengths)))
    if node.attr("is_causal"):
        hidden.append(s("Greater", columns, rows))
    for name, farther, nearer in (("left_window_size", rows, columns), ("right_window_size", columns, rows)):
        if (size := node.attr(name, -1)) >= 0:
            hidden.append(s("Greater", s("Sub", farther, nearer), size))
    return hidden


def _leaves_each_row_open(mask: Value) -> bool:
    """Whether that shows at a glance."""
    if mask.const is not None:
        array = mask.const.array()
        return bool((array if array.dtype == bool else array > _hiding(array)).any(axis=-1).all())
    if node := mask.made_by("Expand"):
        return _leaves_each_row_open(node.input())
    if not (node := mask.made_by("Max", "Where")) or mask.dtype == TensorProto.BOOL:
        return False
    arrays = [value.const.array() if value.const else None for value in node.reads()[node.op == "Where" :]]
    are_open = [array is not None and bool((array > _hiding(array)).all()) for array in arrays]
    return any(are_open) if node.op == "Max" else all(are_open)


def _hiding(array: Array) -> float:
    return float(np.finfo(array.dtype if array.dtype.kind == "f" else np.float32).min)


@spelling("RotaryEmbedding")
def spell_rotary_embedding(s: Speller, node: Node) -> Value:
    """RotaryEmbedding(x, cos, sin) = Concat(x1 * cos - x2 * sin, x2 * cos + x1 * sin), where x = Concat(x1, x2)."""
    x, is_joined = node.input(), node.input().rank == 3
    x = _split_features(s, x, node.attr("num_heads")) if is_joined else x
    [size] = fixed_dims(known_shape(x)[3:], "the size of its heads is dynamic")
    rotated, tables = node.attr("rotary_embedding_dim") or size, [node.input(1), node.input(2)]
    if positions := node.optional_input(3):
        tables = [s("Gather", table, positions) for table in tables]
    cos, sin = (s("Unsqueeze", s.widened(table), axes=[2 if is_joined else 1]) for table in tables)
    x, half = s.widened(x), rotated // 2
    if is_interleaved := node.attr("interleaved"):
        first, second = (s.slice(x, 3, start, rotated, 2) for start in (0, 1))
    else:
        first, second = s.slice(x, 3, 0, half), s.slice(x, 3, half, rotated)
    parts = [
        s("Sub", s("Mul", first, cos), s("Mul", second, sin)),
        s("Add", s("Mul", second, cos), s("Mul", first, sin)),
    ]
    if is_interleaved:
        pairs = s("Concat", *(s("Unsqueeze", part, axes=[4]) for part in parts), axis=4)
        parts = [s("Reshape", pairs, shape=[0, 0, 0, rotated])]
    y = s("Concat", *parts, *([s.slice(x, 3, rotated)] if rotated < size else []), axis=3)
    return s.cast(_join_features(s, y) if is_joined else y, node.output.dtype)


def _split_features(s: Speller, x: Value, heads: int) -> Value:
    width = known_shape(x)[2]
    return s("Reshape", x, shape=[0, 0, heads, width // heads if isinstance(width, int) else -1])


def _join_features(s: Speller, x: Value) -> Value:
    width = math.prod(known_shape(x)[2:])
    return s("Reshape", x, shape=[0, 0, width if isinstance(width, int) else -1])


def _heads_apart(s: Speller, x: Value, heads: int) -> Value:
    return x if len(known_shape(x)) == 4 else s("Transpose", _split_features(s, x, heads), perm=_SWAP_HEADS)


def _heads_joined(s: Speller, x: Value) -> Value:
    return _join_features(s, s("Transpose", x, perm=_SWAP_HEADS))
