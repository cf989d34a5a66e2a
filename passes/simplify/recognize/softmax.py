"""Softmax and LogSoftmax: a tensor set against a sum along one of its axes."""

import math
from functools import partial

from optimizer.graph import Node, Value
from optimizer.graph.operands import known_shape
from optimizer.rewrite import Context, Patch, require, rule
from optimizer.rewrite.patch import replace_with_op

from ..ranges import range_of
from .formulas import READABLE, Formulas
from .matching import first_patch, possible_results, producer_of, require_op, safe_exponent


@rule("Exp", "ReduceLogSumExp")
def softmax_from_exp(anchor: Node, context: Context[None]) -> Patch | None:
    """Exp(x - max(x)) / sum(Exp(x - max(x))) = Softmax(x), and x - Log(sum(Exp(x))) = LogSoftmax(x)"""
    shift = anchor.input().made_by("Sub")
    sources = [shift.input(), anchor.input()] if shift else [anchor.input()]
    results = possible_results(anchor, READABLE)[1:]
    return first_patch(partial(_replace, anchor, f, y, context) for f in map(Formulas, sources) for y in results)


def _replace(anchor: Node, f: Formulas, result: Value, context: Context[None]) -> Patch | None:
    if not (found := _read(f, result)):
        return None
    op, is_shifted = found
    f.nodes(result)
    if not is_shifted:
        limit = safe_exponent(f.source.dtype) if anchor.op == "Exp" else math.inf
        is_safe = range_of(f.source, context).magnitude < limit
        require(is_safe, f"it subtracts no maximum, so it may give NaN or infinity where {op} does not")
    require_op(op, f.source)
    [axis], opset = f.axes, result.graph.model.opset
    require(axis == -1 or opset >= 13, f"it is {op} along an inner axis, which opset {opset} lacks", opset=13)
    axis += len(known_shape(f.source)) if opset < 11 else 0
    return replace_with_op(producer_of(result), op, f.source, axis=axis)


def _read(f: Formulas, result: Value) -> tuple[str, bool] | None:
    """The op, and whether the maximum is subtracted first."""
    formula = f.of(result)
    if len(f.axes) != 1:
        return None
    for logits, is_shifted in ((f.x - f.apply("max", f.x, f.axes), True), (f.x, False)):
        powers = f.apply("Exp", logits)
        total = f.sum(powers, f.axes)
        if f.equal(formula, powers * total.inverse()):
            return "Softmax", is_shifted
        if f.equal(formula, logits - f.apply("Log", total)):
            return "LogSoftmax", is_shifted
    return None
