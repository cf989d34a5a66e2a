"""What the recognition rules share: finding the ends of a pattern, and the conditions on the op that replaces it."""

import math
from collections.abc import Callable, Collection, Iterable
from functools import wraps
from itertools import islice

from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import known_shape
from optimizer.ops.analyses.rounding import require_no_step_after, require_no_tie_after, rounding_step_after
from optimizer.rewrite import Context, Patch, Refusal, Rule, require
from optimizer.runtime.onnxruntime.kernels import require_kernel

from ..facts import scalar

ARITHMETIC = frozenset(("Add", "Div", "Mul", "Neg", "Pow", "Reciprocal", "Sub"))

FIRST_OPSET = {
    "Attention": 23,
    "Gelu": 20,
    "HardSwish": 14,
    "LayerNormalization": 17,
    "Mish": 18,
    "RMSNormalization": 23,
    "RotaryEmbedding": 23,
    "Swish": 24,
}

_MOST_RESULTS = 10
_STEP_NOTE = "recognized ops round differently, so a quantized or rounded value after them may move by one step"


def safe_exponent(dtype: int) -> float:
    """Up to this magnitude of x, Exp(x) is a normal number, and so is any sum of them."""
    return 0 if dtype == TensorProto.FLOAT16 else 60


def require_op(op: str, source: Value) -> None:
    """Refuse unless `op` can run on `source`. Call it last, so that its advice is known to help."""
    opset, needed = source.graph.model.opset, FIRST_OPSET.get(op, 1)
    require_kernel(op, source.dtype, opset)
    if opset < needed:
        raise Refusal(f"it is {op}, which opset {opset} lacks", opset=needed).about(op)


def minding_steps(inner: Rule) -> Rule:
    """The rule, unless a step follows. On request it only keeps clear of values that can land exactly on an edge."""

    @wraps(inner.function)
    def propose(node: Node, context: Context[None]) -> Patch | None:
        patch: Patch | None = inner.function(node, context) if inner.takes_context else inner.function(node)
        for result in patch.replacements if patch else ():
            (require_no_tie_after if context.is_asked_for else require_no_step_after)(result)
            if rounding_step_after(result):
                context.notes.append(_STEP_NOTE)
        return patch

    return Rule(propose, inner.ops)


def require_private(*values: Value) -> None:
    for value in values:
        require(value.only_reader, f"its inner value '{value.name}' has another reader")


def scaling(node: Node | None) -> tuple[Value, float] | None:
    """The tensor and the factor, if the node multiplies or divides by a constant number."""
    if node is None or node.op not in ("Mul", "Div"):
        return None
    for index in (0, 1) if node.op == "Mul" else (0,):
        if (number := scalar(node.input(1 - index), node.input(index).rank)) and math.isfinite(number):
            return node.input(index), number if node.op == "Mul" else 1 / number
    return None


def variable_input(node: Node) -> Value:
    return next((value for value in node.inputs if value and value.const is None), node.input())


def first_shared(value: Value) -> Value:
    """Where the arithmetic that leads only to `value` begins. A pattern that reads its input twice starts there."""
    for _ in range(_MOST_RESULTS):
        if not (value.only_reader and (node := value.made_by(*ARITHMETIC))):
            break
        value = variable_input(node)
    return value


def possible_results(anchor: Node, through: Collection[str] = ARITHMETIC) -> list[Value]:
    """The values at which a pattern that holds `anchor` may end, nearest first."""
    values = [anchor.output]
    for value in values:
        readers = [reader for reader, _ in islice(value.uses, _MOST_RESULTS)]
        if len(values) < _MOST_RESULTS and all(each.op in through and each.graph is anchor.graph for each in readers):
            values += [reader.output for reader in dict.fromkeys(readers) if reader.output not in values]
    return values


def first_patch(attempts: Iterable[Callable[[], Patch | None]]) -> Patch | None:
    """The first patch that an attempt gives. Failing that, the first refusal that another opset lifts, or the last."""
    refusal = None
    for attempt in attempts:
        try:
            if patch := attempt():
                return patch
        except Refusal as latest:
            if refusal is None or refusal.flag != "--opset":
                refusal = latest
    if refusal:
        raise refusal
    return None


def producer_of(result: Value) -> Node:
    assert result.producer is not None
    return result.producer


def expanded(patch: Patch, value: Value, last_axes: list[tuple[Value, int]]) -> Value:
    """`value`, broadcast so that its last axes are as long as these axes of these tensors."""
    wanted = tuple(known_shape(tensor)[axis] for tensor, axis in last_axes)
    given = ((None,) * len(wanted) + (value.shape or ()))[-len(wanted) :]
    if given == wanted:
        return value
    sizes = [
        patch.constant([dim if isinstance(dim, int) else 1], TensorProto.INT64)
        if isinstance(dim, int) or dim == own
        else patch.op("Shape", tensor, start=axis, end=axis + 1 or None)
        for (tensor, axis), dim, own in zip(last_axes, wanted, given, strict=True)
    ]
    return patch.op("Expand", value, patch.op("Concat", *sizes, axis=0))
