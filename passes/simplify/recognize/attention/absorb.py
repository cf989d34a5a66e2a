"""Letting an Attention node take over the work of the nodes around it."""

import math
from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.rewrite import Context, Patch, require, rule

from ..layouts import HEADS, View, make_layout
from .packed import find_packed
from .plan import HEADS_APART, HEADS_JOINED, Plan, best_plan, require_filled

_KERNEL_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)


@rule("Attention")
def absorb_into_attention(node: Node, context: Context[None]) -> Patch | None:
    """Attention(split_heads(Q), repeat(Concat(past, split_heads(K))), ...) = split_heads(Attention(Q, K, ..., past))"""
    if not (views := _views(node)):
        return None
    has_cache = _has_cache(node)
    plan = best_plan(*views, has_cache=has_cache, may_cache=not has_cache and not node.attr("is_causal"))
    if not plan or plan.saving <= 0:
        return None
    return _replace(Patch(node), node, views, plan, 1.0, context)


@rule("Attention")
def split_packed_projection(node: Node, context: Context[None]) -> Patch | None:
    """Attention(split_heads(x)[0], split_heads(x)[1], split_heads(x)[2]) = split_heads(Attention(Split(x)))"""
    if _has_cache(node) or not (views := _views(node)) or not (packed := find_packed(*views[:3])):
        return None
    patch, query = Patch(node), views[0]
    layout = make_layout(HEADS_JOINED, b=query.size("b"), s=query.size("s"), h=query.size(HEADS), d=query.size("d"))
    thirds = patch.node("Split", packed.source, outputs=3, axis=2, num_outputs=3).outputs
    query, key, value = (View(thirds[place], layout) for place in packed.places)
    plan = best_plan(query, key, value, views[3], has_cache=False, may_cache=False)
    return plan and _replace(patch, node, views, plan, packed.scale, context)


def _has_cache(node: Node) -> bool:
    return any(node.inputs[4:]) or len(node.outputs) > 1


def _views(node: Node) -> tuple[View, View, View, View] | None:
    """The queries, keys, values and result, if onnxruntime has a kernel for them."""
    if node.input().dtype not in _KERNEL_TYPES:
        return None
    query, result = (_view(each, node.attr("q_num_heads")) for each in (node.input(0), node.output))
    key, value = (_view(node.input(index), node.attr("kv_num_heads")) for index in (1, 2))
    return (query, key, value, result) if query and key and value and result else None


def _view(value: Value, heads: int | None) -> View | None:
    match value.shape:
        case (batch, int(count), length, int(size)) if count and size and 0 not in (batch, length):
            return View(value, make_layout(HEADS_APART, b=batch, h=count, s=length, d=size))
        case (batch, length, int(width)) if heads and width and width % heads == 0 and 0 not in (batch, length):
            return View(value, make_layout(HEADS_JOINED, b=batch, h=heads, s=length, d=width // heads))
    return None


def _replace(
    patch: Patch, node: Node, views: Sequence[View], plan: Plan, factor: float, context: Context[None]
) -> Patch:
    # From opset 25 on onnxruntime runs the op's parts, which take empty sizes unless the heads are joined.
    refused_already = {view.size(index) for view in views for index in "bs"} if node.opset < 25 else set()
    require_filled(plan.sizes - refused_already, node.graph, context)
    require(node.attr("scale", 1) > 0, "runtimes disagree on a scale that is not positive")
    attributes: dict[str, Any] = dict(node.attrs)
    head_size = plan.operands[0].view.size("d")
    assert isinstance(head_size, int)
    scale = attributes.pop("scale", 1 / math.sqrt(head_size)) * factor
    made = plan.emit(patch, scale, node.inputs[3:] or [None], len(node.outputs), **attributes)
    return patch.replace_each(node.outputs[1:], made.outputs[1 : len(node.outputs)])
