"""Chains of elementwise ops."""

import math

import numpy as np

from optimizer.graph import Array, Node, Shape, Value
from optimizer.graph.operands import operand
from optimizer.graph.tensor import WIDE_FLOATS, numpy_dtype
from optimizer.ops.analyses.signed_zeros import require_zero_sign_unread
from optimizer.ops.traits import BROADCASTING
from optimizer.rewrite import Patch, require, require_no_step_after, rule
from optimizer.rewrite.patch import Operand, replace_with_copy, replace_with_op
from optimizer.runtime.onnxruntime.traps import require_plain_normalization

from ..facts import broadcasts_into, ends_fused_idiom, has_constant_operands, private_producer, uniform_value

_MAX_MERGED = 4096  # elements; larger constants stay on disk
_NEGLIGIBLE = 4  # elements; they take less room than the node that goes
_MAX_CANCELLATION = 256
_MAX_OPERANDS = 8


def constant_operand(node: Node) -> tuple[Value, Value] | None:
    """The computed and the constant operand of x + c, c + x, x - c, c - x, x * c, c * x or x / c."""
    if node.op not in ("Add", "Div", "Mul", "Sub") or node.opset < 7:
        return None
    left, right = node.input(0), node.input(1)
    if left.const is None:
        return (left, right) if right.const is not None else None
    return (right, left) if right.const is None and node.op != "Div" else None


def _small_operand(node: Node) -> tuple[Value, Array] | None:
    source, constant = constant_operand(node) or (None, None)
    if source is None or constant is None or constant.const is None or not 0 < constant.const.size <= _MAX_MERGED:
        return None
    return source, constant.const.array()


def _two_steps(node: Node, *ops: str) -> tuple[Node, Value, Array, Array] | None:
    """For node(inner(x, a), b): inner, x, a and b."""
    outer = _small_operand(node)
    inner = outer[0].made_by(*ops) if outer and outer[0].only_reader is node else None
    first = _small_operand(inner) if inner else None
    if outer is None or inner is None or first is None or outer[0].data is not None:
        return None
    a, b = first[1], outer[1]
    require(a.dtype.kind in "iu" or node.output.dtype in WIDE_FLOATS, "merged constants would round too coarsely")
    private = [
        value.const.size for value in (*inner.inputs, *node.inputs) if value and value.const and value.only_reader
    ]
    require(np.broadcast(a, b).size <= max([_NEGLIGIBLE, *private]), "the merged constant would grow the file")
    require(not ends_fused_idiom(inner), "it ends a pattern that runtimes fuse")
    if a.dtype.kind not in "iu":
        require_no_step_after(node.output)
    return inner, first[0], a, b


def _is_normal(array: Array) -> bool:
    return bool(np.isfinite(array).all() and (np.abs(array) >= np.finfo(array.dtype).tiny).all())


@rule("Mul", "Div")
def merge_factors(node: Node) -> Patch | None:
    """(x * a) * b = x * (a * b), and so with Div of floats."""
    if (found := _two_steps(node, "Mul", "Div")) is None:
        return None
    inner, source, a, b = found
    with np.errstate(all="ignore"):
        if inner.op == node.op:
            op, merged = node.op, np.asarray(a * b)
        else:
            op, merged = "Mul", np.asarray(a / b if node.op == "Div" else b / a)
    if a.dtype.kind in "iu":
        require(inner.op == node.op == "Mul", "integer division rounds")
    else:
        require(all(map(_is_normal, (a, b, merged))), "the merged constant would overflow or vanish")
    return replace_with_op(node, op, source, merged)


@rule("Add", "Sub")
def merge_offsets(node: Node) -> Patch | None:
    """(x + a) + b = x + (a + b), and so with Sub."""
    if (found := _two_steps(node, "Add", "Sub")) is None:
        return None
    inner, source, a, b = found
    inner_negates, outer_negates = (each.op == "Sub" and each.input(0).const is not None for each in (inner, node))
    with np.errstate(all="ignore"):
        first = -a if inner.op == "Sub" and not inner_negates else a
        merged = np.asarray(b - first if outer_negates else first - b if node.op == "Sub" else first + b)
        # (x + 1) + 1e-9 guards against zero, and (x + 2**23) - 2**23 rounds: both rely on being two steps.
        keeps_digits = np.minimum(np.abs(b), np.abs(merged)) >= np.abs(a) / _MAX_CANCELLATION
    require(a.dtype.kind in "iu" or (keeps_digits & np.isfinite(merged)).all(), "one constant would swallow the other")
    if inner_negates != outer_negates:
        return replace_with_op(node, "Sub", merged, source)
    return replace_with_op(node, "Add", source, merged)


@rule("Add", "Sub")
def absorb_negation(node: Node) -> Patch | None:
    """x + (-y) = x - y, and x - (-y) = x + y."""
    for index in (1, 0) if node.op == "Add" else (1,):
        negation = private_producer(node, index, "Neg")
        if negation and node.opset >= 7 and node.input(0) is not node.input(1):
            return replace_with_op(node, "Sub" if node.op == "Add" else "Add", node.input(1 - index), negation.input(0))
    return None


@rule("Mul")
def absorb_reciprocal(node: Node) -> Patch | None:
    """x * (1 / y) = x / y."""
    if node.opset < 7 or node.output.dtype not in WIDE_FLOATS or node.input(0) is node.input(1):
        return None
    for index in (1, 0):
        inner = private_producer(node, index, "Reciprocal", "Div")
        if inner is None:
            continue
        one, divisor = inner.input(0), inner.input(-1)
        if inner.op == "Reciprocal" or (uniform_value(one) == 1 and broadcasts_into(one.shape, divisor.shape)):
            require_no_step_after(node.output)
            if divisor.made_by("Sqrt"):
                require_plain_normalization(node.input(1 - index), divisor)
            return replace_with_op(node, "Div", node.input(1 - index), divisor)
    return None


@rule("MatMul")
def merge_matmul_scales(node: Node) -> Patch | None:
    """MatMul(x * a, y * b) = MatMul(x * (a * b), y) for scalars a and b."""
    scalings = [private_producer(node, index, "Mul") for index in (0, 1)]
    left, right = (_small_operand(scaling) if scaling else None for scaling in scalings)
    if left is None or right is None or scalings[0] is scalings[1] or node.output.dtype not in WIDE_FLOATS:
        return None
    if left[1].size != 1 or right[1].size != 1 or right[1].ndim > (right[0].rank or 0):
        return None
    with np.errstate(all="ignore"):
        merged = np.asarray(left[1] * right[1].reshape(()))
    require(_is_normal(merged), "the merged constant would overflow or vanish")
    require_no_step_after(node.output)
    patch = Patch(node)
    return patch.replace_node(node, patch.copy(node, [patch.op("Mul", left[0], merged), right[0]]))


@rule("Where")
def absorb_not(node: Node) -> Patch | None:
    """Where(Not(c), x, y) = Where(c, y, x)."""
    negation = node.input(0).made_by("Not")
    if negation is None:
        return None
    require_zero_sign_unread(node.output)  # onnxruntime keeps -0 from one branch only
    return replace_with_copy(node, [negation.input(0), node.input(2), node.input(1)])


def _clip_range(node: Node) -> tuple[float, float]:
    if node.op == "Relu":
        return 0, math.inf
    dtype = numpy_dtype(node.input(0).dtype)
    limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    low, high = operand(node, "min", limits.min), operand(node, "max", limits.max)
    require(low <= high, "the bounds of a Clip are not in order")
    return low, high


@rule("Clip", "Relu")
def merge_clips(node: Node) -> Patch | None:
    """Clip(Clip(x, a, b), c, d) = Clip(x, Clip(a, c, d), Clip(b, c, d)), where Relu is Clip(x, 0, inf)."""
    inner = private_producer(node, 0, "Clip", "Relu")
    if inner is None or "Clip" not in (node.op, inner.op) or not all(map(has_constant_operands, (node, inner))):
        return None
    if not node.input(0).dtype or numpy_dtype(node.input(0).dtype).kind not in "iuf":
        return None
    low, high = _clip_range(node)
    new_low, new_high = (min(max(bound, low), high) for bound in _clip_range(inner))
    require_zero_sign_unread(node.output)
    return replace_with_op(node, "Clip", inner.input(0), min=new_low, max=new_high)


def _restores(others: list[Shape], small: Shape, large: Shape) -> bool:
    """Whether broadcasting against `others` gives `small` every axis that `large` has."""
    shapes = [small, *others]
    return all(
        any(len(shape) >= back and large[-back] in (1, shape[-back]) for shape in shapes)
        for back in range(1, len(large) + 1)
    )


@rule(*BROADCASTING - {"PRelu"})
def skip_needless_expand(node: Node) -> Patch | None:
    """f(Expand(x), y) = f(x, y) if broadcasting against y widens x anyway; and so for ConstantOfShape."""
    if node.opset < 8 or len(node.inputs) > _MAX_OPERANDS:
        return None
    for index, value in enumerate(node.inputs):
        widening = value.made_by("Expand", "ConstantOfShape") if value else None
        if value is None or widening is None or value.shape is None:
            continue
        small = widening.input(0).shape if widening.op == "Expand" else ()
        others = [other.shape for other in node.inputs if other and other is not value and other.shape is not None]
        if small is not None and _restores(others, small, value.shape):
            # Which of two zeros wins depends on how they broadcast, and onnxruntime drops the addition of a lone 0.
            if node.op in ("Max", "Min") or (node.op in ("Add", "Sub") and uniform_value(value) == 0):
                require_zero_sign_unread(node.output)
            inputs: list[Operand] = list(node.inputs)
            if widening.op == "Expand":
                inputs[index] = widening.input(0)
            else:
                fill = widening.attrs.get("value")
                inputs[index] = fill.reshaped(()) if fill else np.array(0, np.float32)
            return replace_with_copy(node, inputs)
    return None


@rule("Expand")
def merge_expands(node: Node) -> Patch | None:
    """Expand(Expand(x, s), t) = Expand(x, t) if t covers s."""
    inner, target = node.input(0).made_by("Expand"), node.input(1)
    if inner is None:
        return None
    small, large = inner.input(0).shape, inner.output.shape
    sizes = tuple(target.const.array().tolist()) if target.const is not None else target.data
    if small is None or large is None or sizes is None or not _restores([sizes], small, large):
        return None
    return replace_with_copy(node, [inner.input(0), target])
