"""Attention, in the forms that differ in how they pack their heads and keep their cache."""

import math

from optimizer.graph import Dim, Node, Refusal, Shape
from optimizer.graph.dims import unknown
from optimizer.graph.operands import fixed_size, known_shape
from optimizer.ops.elements import named_elements
from optimizer.ops.floors import larger
from optimizer.ops.microsoft.entries import add, type_of
from optimizer.ops.registry import Op
from optimizer.ops.standard.elementwise import like_first_input

_OTHER_CACHES = ("kv_cache_bit_width", "sliding_window_cache")
"""With these attributes, the shapes of GroupQueryAttention's cache are not known."""


def _fixed(*sizes: Dim) -> int:
    product = math.prod(sizes)
    if not isinstance(product, int):
        raise Refusal("its sizes are dynamic")
    return product


def _projected(node: Node) -> tuple[Dim, Dim, Dim]:
    """The widths of the queries and the values that an Attention projects, and how many keys each query meets."""
    width, _, value_width = node.attr("qkv_hidden_sizes") or (known_shape(node.input(1))[1] // 3,) * 3
    past, length = node.optional_input(8 if node.op.endswith("QAttention") else 4), known_shape(node.input())[1]
    if past is None:
        return width, value_width, length
    return width, value_width, known_shape(past)[3] + (0 if node.attr("past_present_share_buffer") else length)


def _attention(node: Node) -> list[Shape | None]:
    (batch, length, _), (width, value_width, keys) = known_shape(node.input()), _projected(node)
    return [(batch, length, value_width), (2, batch, node.attr("num_heads"), keys, width // node.attr("num_heads"))]


def _attention_macs(node: Node) -> int:
    width, value_width, keys = _projected(node)
    return _fixed(*known_shape(node.input())[:2], fixed_size(node.input(1)) + keys * (width + value_width))


def _heads(node: Node) -> tuple[Dim, Dim, Dim]:
    """For MultiHeadAttention: the size of a head of keys and of values, and how many keys each query meets."""
    query, key, value, past = known_shape(node.input()), *map(node.optional_input, (1, 2, 6))

    def per_head(shape: Shape) -> Dim:
        return shape[2] // node.attr("num_heads") if len(shape) == 3 else shape[-1]

    keys = query if key is None else known_shape(key)
    count, size = keys[2 if len(keys) == 4 else 1], per_head(query)
    if past is not None and len(keys) != 4:  # keys with their heads apart are a whole cache already
        count = known_shape(past)[2] + (0 if node.optional_input(8) else count)
    return size, size if value is None else per_head(known_shape(value)), count


def _multi_head(node: Node) -> list[Shape | None]:
    (batch, length, *_), heads, (size, value_size, keys) = (
        known_shape(node.input()),
        node.attr("num_heads"),
        _heads(node),
    )
    scores = batch, heads, length, unknown() if node.optional_input(8) else keys
    return [(batch, length, heads * value_size), (batch, heads, keys, size), (batch, heads, keys, value_size), scores]


def _multi_head_macs(node: Node) -> int:
    size, value_size, keys = _heads(node)
    return _fixed(*known_shape(node.input())[:2], node.attr("num_heads"), keys, size + value_size)


def _total_length(node: Node) -> Dim:
    [total] = named_elements(node.input(6)) or [unknown()]
    return larger(node.graph, total, 0)


def _grouped(node: Node) -> list[Shape | None]:
    (batch, length, width), heads, shared = known_shape(node.input()), node.attr("num_heads"), node.attr("kv_num_heads")
    size = width // (heads if node.optional_input(1) else heads + 2 * shared)
    total, past = _total_length(node), node.optional_input(3)
    room = larger(node.graph, total, past.shape[2] if past.shape else unknown()) if past else total
    cache = None if any(map(node.attr, _OTHER_CACHES)) else (batch, shared, room, size)
    return [(batch, length, heads * size), cache, cache, (batch, heads, length, total)]


def _grouped_types(node: Node) -> list[int]:
    cache = (node.optional_input(3) or node.input()).dtype
    return [node.input().dtype, cache, cache, node.input().dtype]


add("Attention", Op(_attention, macs=_attention_macs, mask=3))
add("QAttention", Op(_attention, type_of(2), _attention_macs, mask=5))
add("MultiHeadAttention", Op(_multi_head, macs=_multi_head_macs, mask=4))
add("GroupQueryAttention", Op(_grouped, _grouped_types, lambda n: _fixed(2, fixed_size(n.output), _total_length(n))))
add("RotaryEmbedding", Op(like_first_input, tables={1: 2}))
