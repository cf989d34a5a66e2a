"""Activation functions that exporters spell out in arithmetic."""

import math
from functools import partial
from typing import Any

from optimizer.graph import Node, Value
from optimizer.rewrite import Context, Patch, require, rule
from optimizer.rewrite.patch import replace_with_op

from ..ranges import range_of
from .formulas import Formulas
from .matching import (
    ARITHMETIC,
    FIRST_OPSET,
    first_patch,
    first_shared,
    possible_results,
    producer_of,
    require_op,
    safe_exponent,
    variable_input,
)
from .polynomial import Polynomial


@rule("Erf")
def gelu_from_erf(erf: Node) -> Patch | None:
    """x * (1 + Erf(x / sqrt(2))) / 2 = Gelu(x)"""
    f = Formulas(first_shared(erf.input()))
    return _replace_gated(erf, f, f.x * (1 + f.apply("Erf", f.x * math.sqrt(0.5))) * 0.5, "Gelu")


@rule("Tanh")
def gelu_from_tanh(tanh: Node) -> Patch | None:
    """x * (1 + Tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2 = Gelu(x, approximate="tanh")"""
    if not tanh.input().made_by(*ARITHMETIC):
        return None
    f = Formulas(first_shared(tanh.input()))
    gate = f.apply("Tanh", (f.x + 0.044715 * f.x * f.x * f.x) * math.sqrt(2 / math.pi))
    return _replace_gated(tanh, f, f.x * (1 + gate) * 0.5, "Gelu", approximate="tanh")


@rule("Tanh")
def mish_from_softplus(tanh: Node) -> Patch | None:
    """x * Tanh(Softplus(x)) = Mish(x)"""
    if not (softplus := tanh.input().made_by("Softplus")):
        return None
    f = Formulas(softplus.input())
    return _replace_gated(tanh, f, f.x * f.apply("Tanh", f.apply("Softplus", f.x)), "Mish")


@rule("Sigmoid")
def swish_from_sigmoid(sigmoid: Node) -> Patch | None:
    """x * Sigmoid(alpha * x) = Swish(x, alpha)"""
    f = Formulas(first_shared(sigmoid.input()))
    if not (alpha := f.of(sigmoid.input()).coefficient(f.x)):
        return None
    swish = f.x * f.apply("Sigmoid", f.x * alpha)
    return _replace_gated(sigmoid, f, swish, "Swish", alpha=None if alpha == 1 else alpha)


@rule("Clip", "HardSigmoid")
def hard_swish_from_clip(clamp: Node) -> Patch | None:
    """x * Clip(x + 3, 0, 6) / 6 = HardSwish(x), which before opset 14 is x * HardSigmoid(x)"""
    source = first_shared(clamp.input())
    if source.only_reader:
        return None
    f = Formulas(source)
    hard_swish = f.x * f.apply("unit", f.x * (1 / 6) + 0.5)
    if clamp.op == "Clip" and clamp.opset < FIRST_OPSET["HardSwish"]:
        return _replace_gated(clamp, f, hard_swish, "HardSigmoid", alpha=1 / 6)
    return _replace_gated(clamp, f, hard_swish, "HardSwish")


@rule("Clip")
def hard_sigmoid_from_clip(clip: Node) -> Patch | None:
    """Clip(a * x + b, 0, c) / c = HardSigmoid(x, alpha=a / c, beta=b / c)"""
    sources = [clip.input()]
    while len(sources) < 4 and sources[-1].only_reader and (node := sources[-1].made_by(*ARITHMETIC)):
        sources.append(variable_input(node))
    results = possible_results(clip)[:2]
    return first_patch(partial(_replace_clamp, clip, x, y) for x in reversed(sources) for y in results)


def _replace_clamp(clip: Node, source: Value, result: Value) -> Patch | None:
    if source is clip.input() and result is clip.output:
        return None
    f = Formulas(source)
    formula = f.of(result)
    line = next((atom.argument for atom in f.atoms if atom.kind == "unit"), None)
    if line is None or not (alpha := line.coefficient(f.x)):
        return None
    if not f.equal(formula, f.apply("unit", f.x * alpha + line.constant)):
        return None
    require(abs(line.constant) <= 8, "its slope is so far from zero that HardSigmoid would lose digits")
    f.nodes(result)
    require_op("HardSigmoid", source)
    return replace_with_op(producer_of(result), "HardSigmoid", source, alpha=alpha, beta=line.constant)


@rule("Log")
def softplus_from_exp(log: Node, context: Context[None]) -> Patch | None:
    """Log(1 + Exp(x)) = Softplus(x)"""
    add = log.input().made_by("Add")
    if not (add and (exp := variable_input(add).made_by("Exp"))):
        return None
    f = Formulas(exp.input())
    if not f.equal(f.of(log.output), f.apply("Log", 1 + f.apply("Exp", f.x))):
        return None
    f.nodes(log.output)
    is_saturated = all(reader.op == "Tanh" for reader in log.output.readers)  # as in Mish
    is_safe = is_saturated or range_of(f.source, context).high <= safe_exponent(f.source.dtype)
    require(is_safe, "its Exp may overflow to infinity, which Softplus does not")
    require_op("Softplus", f.source)
    return replace_with_op(log, "Softplus", f.source)


def _replace_gated(gate: Node, f: Formulas, pattern: Polynomial, op: str, **attributes: Any) -> Patch | None:
    """Replace the value after `gate` that is the pattern or, where other factors were merged in, a multiple of it."""

    def attempt(result: Value, factor: float) -> Patch | None:
        if not f.equal(f.of(result), pattern * factor):
            return None
        replaced = f.nodes(result)
        patch = Patch(producer_of(result))
        if len(replaced) <= 1 + (op == "HardSigmoid") + (factor != 1):
            return None
        require_op(op, f.source)
        value = patch.op(op, f.source, **attributes)
        if op == "HardSigmoid":
            value = patch.op("Mul", f.source, value)
        if factor != 1:
            value = patch.op("Mul", value, patch.constant(factor, f.source.dtype))
        return patch.replace(result, value)

    results = possible_results(gate)[1:]
    factors = [(result, factor) for result in results if (factor := f.of(result).coefficient(pattern))]
    exact = [partial(attempt, result, 1.0) for result, _ in factors]
    # Far from 1, the factor or the unscaled result could leave the range of float16.
    scaled = [partial(attempt, result, factor) for result, factor in reversed(factors) if 1e-3 < abs(factor) < 1e3]
    return first_patch([*exact, *scaled])
