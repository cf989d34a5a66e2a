"""Scaled dot-product attention."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto

from optimizer.graph import Dim, Node, Shape, Value
from optimizer.graph.dims import exact_quotient
from optimizer.graph.operands import known_shape
from optimizer.graph.tensor import numpy_dtype
from optimizer.ops.floors import ordered
from optimizer.ops.traits import LAYOUT_OPS
from optimizer.rewrite import Context, Patch, Refusal, require, rule
from optimizer.shapes import supposing_filled

from ...ranges import range_of
from ..layouts import View, make_layout
from ..matching import FIRST_OPSET, expanded, require_op, require_private, scaling
from .masks import combined, keeping_masked_rows, require_replaceable, require_usable
from .plan import Plan, best_plan, require_filled
from .scores import LONGEST_CHAIN, Scores, read_scores, read_weights
from .sizes import Widening, find_widening, is_costly, regroups, vital_sizes


@rule("Softmax")
def attention_from_softmax(softmax: Node, context: Context[None]) -> Patch | None:
    """Softmax(Q @ K' * scale + mask) @ V = Attention(Q, K, V, mask)"""
    rank = softmax.input().rank
    if rank not in (3, 4) or softmax.attr("axis") not in (-1, rank - 1):
        return None
    scores = read_scores(softmax.input(), LONGEST_CHAIN)
    if scores is None or (weighing := read_weights(softmax)) is None:
        return None
    mix, weights, is_guarded = weighing
    query, keys, values = scores.product.input(0), scores.product.input(1), mix.input(1)
    if not all(each.rank in (3, 4) for each in (query, keys, values)) or query.dtype != values.dtype:
        return None
    require_private(*scores.values)
    for value in weights:
        readers = [reader for reader in value.readers if not (is_guarded and reader.op == "IsNaN")]
        require(len(readers) == 1 and len(value.readers) <= 2, "its attention weights have another reader")
    require_usable(scores.masks, query.dtype)
    fuse = partial(_fuse, softmax, scores, mix, is_guarded)
    return _on_filled_inputs(fuse, scores.product, context) or fuse(context)


def _on_filled_inputs(fuse: Callable[[Context[None]], Patch], product: Node, context: Context[None]) -> Patch | None:
    """The op refuses empty operands. Once it is there, more is known of the sizes that lead to it."""
    graph, query = product.graph, product.input()
    if not context.is_asked_for or graph.owner is not None or graph.model.opset < FIRST_OPSET["Attention"]:
        return None
    sizes = tuple(size for size in vital_sizes(query, product.input(1)) if not ordered(graph, 1, size))
    failed = context.cache.setdefault(_on_filled_inputs, set())
    if not sizes or sizes in failed:
        return None
    try:
        with supposing_filled(graph.model, sizes):
            patch = fuse(replace(context, cache={}))
    except Refusal:
        failed.add(sizes)
        return None
    require_filled(sizes, graph, context)
    return patch.refuse_empty(sizes)


def _fuse(softmax: Node, scores: Scores, mix: Node, is_guarded: bool, context: Context[None]) -> Patch:
    query, values = scores.product.input(0), mix.input(1)
    if not (found := _best_plan(scores, mix, context)):
        raise Refusal("queries, keys, values and masks are not known to agree in size", flag="--input-shape")
    require_op("Attention", query)
    if any(mask.fill is not None for mask in scores.masks):
        require_replaceable(scores.masks, _peak(scores, context))
    # Without a guard, a score that is not finite spoils its row in the op just as it did before.
    zeroes_nan = is_guarded and not _only_masks_give_nan(scores, context)
    plan, heads = found
    if query.dtype == TensorProto.FLOAT16 and not _fits_float16(scores, context):
        plan, heads = _best_plan(scores, mix, context, may_cache=False) or found
        plan = plan._replace(in_float32=True)
    require_filled(plan.sizes, softmax.graph, context)
    patch, mask = Patch(mix), None
    if scores.masks:
        mask = keeping_masked_rows(patch, combined(patch, scores.masks, heads, query.dtype), is_guarded, context)
        mask = _for_each_pair(patch, mask, query, values, plan)
    precision = TensorProto.FLOAT if softmax.input().dtype != query.dtype else None
    plan.emit(patch, scores.scale, [mask], 1, zeroes_nan, softcap=scores.softcap, softmax_precision=precision)
    return patch


def _peak(scores: Scores, context: Context[None]) -> float:
    """The largest magnitude of a score before the masks. Infinite unless all are proven to be finite."""
    return range_of(scores.product.output, context).peak * max(scores.scale, 1)


def _fits_float16(scores: Scores, context: Context[None]) -> bool:
    """onnxruntime's op stores its scores in float16, where a MatMul and a Softmax hand them on in float32."""
    query, keys = (range_of(value, context).magnitude for value in scores.product.reads())
    size = known_shape(scores.product.input())[-1]
    return isinstance(size, int) and query * keys * size * scores.scale < float(np.finfo(np.float16).max)


def _only_masks_give_nan(scores: Scores, context: Context[None]) -> bool:
    added = [range_of(mask.value, context) for mask in scores.masks if mask.fill is None]
    highest = sum(math.inf if each.has_nan else max(each.high, 0) for each in added)
    largest = float(np.finfo(numpy_dtype(scores.product.output.dtype)).max)
    return highest < largest and highest + _peak(scores, context) < largest


def _for_each_pair(patch: Patch, mask: Value, query: Value, values: Value, plan: Plan) -> Value:
    """The mask with a row for each query and a column for each key."""
    if not plan.appends or known_shape(mask)[-1] == known_shape(values)[-2]:
        return expanded(patch, mask, [(query, -2), (mask, -1) if plan.appends else (values, -2)])
    # The op itself will compute `values`, so its mask cannot measure them.
    past, new, rows = (patch.op("Shape", each, start=-2, end=-1) for each in (*plan.appends[1].inputs, query))
    return patch.op("Expand", mask, patch.op("Concat", rows, patch.op("Add", past, new), axis=0))


def _head_splits(scores: Scores, mix: Node) -> list[tuple[Dim, int]]:
    """The ways to read the leading axes of the result as a batch and a number of heads."""
    shapes = [known_shape(value) for value in (mix.output, *scores.values[::-1])]
    if apart := [shape[:2] for shape in shapes if len(shape) == 4]:
        batch, heads = apart[0] if mix.output.rank == 4 else apart[-1]
        return [(batch, heads)] if isinstance(heads, int) and all(each[1] == heads for each in apart) else []
    counts, value = [1], scores.product.input()
    while len(counts) < 4 * LONGEST_CHAIN and (node := value.made_by("Div", "Mul", *LAYOUT_OPS)):
        value = (scaling(node) or (node.input(),))[0]
        counts += [dim for dim in value.shape or () if isinstance(dim, int)] or [1]
    # Heads that were never an axis of their own still show in the width of a projection.
    size = known_shape(scores.product.input())[-1]
    counts += [count // size for count in counts if isinstance(size, int) and size and count % size == 0]
    splits = [(exact_quotient(shapes[0][0], heads), heads) for heads in dict.fromkeys(counts)]
    return [(batch, heads) for batch, heads in splits if batch is not None]


def _best_plan(scores: Scores, mix: Node, context: Context[None], may_cache: bool = True) -> tuple[Plan, int] | None:
    """The plan that saves the most nodes, and its number of heads."""
    widening = find_widening(scores, mix, context)
    if widening and (not context.is_asked_for or regroups(scores, mix) or is_costly(scores, mix, widening)):
        return None
    splits = [(widening.batch, 1)] if widening and widening.rank == 3 else _head_splits(scores, mix)
    plans = [(_plan(scores, mix, batch, heads, widening, may_cache), heads) for batch, heads in splits]
    return max(((plan, heads) for plan, heads in plans if plan), key=lambda each: each[0].saving, default=None)


def _plan(scores: Scores, mix: Node, batch: Dim, heads: int, widening: Widening | None, may_cache: bool) -> Plan | None:
    def view(value: Value, last_axes: str, may_share: bool = False) -> View | None:
        shape: Shape = known_shape(value)
        sizes = dict(zip(last_axes.split(), shape[-2:], strict=True))
        own_batch = shape[0] if widening else batch
        if shape[:-2] == (own_batch * heads,):
            return View(value, make_layout(f"bh {last_axes}", b=own_batch, h=heads, **sizes))
        if shape[:-2] == (own_batch, heads) or (may_share and shape[:-2] == (own_batch, 1)):
            return View(value, make_layout(f"b h {last_axes}", b=own_batch, h=shape[1], **sizes))
        return None

    query, result = view(scores.product.input(0), "s d"), view(mix.output, "s d")
    key, value = view(scores.product.input(1), "d s", may_share=True), view(mix.input(1), "s d", may_share=True)
    if not (query and key and value and result) or any(0 in known_shape(each.value) for each in (query, key, value)):
        return None
    plan = best_plan(query, key, value, result, has_cache=False, may_cache=may_cache and not widening)
    return plan and plan._replace(widening=widening)
