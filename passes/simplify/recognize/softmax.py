"""Softmax, LogSoftmax and LpNormalization: a tensor set against a sum along one of its axes."""

from functools import partial
from typing import Any

from optimizer.graph import Node, Value
from optimizer.graph.operands import known_shape
from optimizer.rewrite import Patch, Refusal, require, rule
from passes.simplify.facts import require_no_nan_test
from passes.simplify.recognize.formulas import READABLE, Formulas
from passes.simplify.recognize.matching import first_patch, first_shared, patch_at, possible_results, require_op


@rule("Exp", "ReduceLogSumExp")
def softmax_from_exp(anchor: Node) -> Patch | None:
    """Exp(x - max(x)) / sum(Exp(x - max(x))) = Softmax(x), and x - Log(sum(Exp(x))) = LogSoftmax(x)"""
    shift = anchor.input().made_by("Sub")
    sources = [shift.input(), anchor.input()] if shift else [anchor.input()]
    results = possible_results(anchor, READABLE)[1:]
    return first_patch(partial(_replace_softmax, f, result) for f in map(Formulas, sources) for result in results)


def _replace_softmax(f: Formulas, result: Value) -> Patch | None:
    formula = f.of(result)
    if len(f.axes) != 1:
        return None
    for logits in (f.x - f.apply("max", f.x, f.axes), f.x):
        powers = f.apply("Exp", logits)
        total = f.sum(powers, f.axes)
        if f.equal(formula, powers * total.inverse()):
            return _replace(f, result, "Softmax")
        if f.equal(formula, logits - f.apply("Log", total)):
            return _replace(f, result, "LogSoftmax")
    return None


@rule("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
def lp_normalization_from_norm(reduction: Node) -> Patch | None:
    """x / Sqrt(sum(x^2)) = LpNormalization(x, p=2), and x / sum(Abs(x)) = LpNormalization(x, p=1)"""
    magnitude = reduction.input().made_by("Abs") if reduction.op == "ReduceSum" else None
    f = Formulas(first_shared((magnitude or reduction).input()))
    return first_patch(partial(_replace_norm, f, result) for result in possible_results(reduction, READABLE)[1:])


def _replace_norm(f: Formulas, result: Value) -> Patch | None:
    formula = f.of(result)
    if len(f.axes) != 1:
        return None
    for p, norm in ((1, f.sum(f.apply("Abs", f.x), f.axes)), (2, f.apply("Sqrt", f.sum(f.x * f.x, f.axes)))):
        if f.equal(formula, f.x * norm.inverse()):
            return _replace(f, result, "LpNormalization", p=p)
        for bound in [atom.detail for atom in f.atoms if atom.kind == "floor"]:
            if f.equal(formula, f.x * f.apply("floor", norm, bound).inverse()):
                raise Refusal("its norm has a lower bound, which LpNormalization has not, so tiny vectors would change")
    return None


def _replace(f: Formulas, result: Value, op: str, **attributes: Any) -> Patch:
    f.nodes(result)
    require_no_nan_test(result, op)
    require_op(op, f.source)
    [axis], opset = f.axes, result.graph.model.opset
    if op != "LpNormalization" and opset < 13:
        require(axis == -1, f"it is {op} along an inner axis, which opset {opset} lacks; pass --opset 13")
    patch = patch_at(result)
    axis += len(known_shape(f.source)) if opset < 11 else 0
    return patch.replace(result, patch.op(op, f.source, axis=axis, **attributes))
