"""Shapes of elementwise ops, reductions and products."""

from optimizer.graph import Refusal
from optimizer.graph.dims import Dim, Shape, unknown
from optimizer.graph.dims.order import broadcast
from optimizer.graph.ir import Node
from optimizer.graph.operands import known_shape
from optimizer.ops.elements import numbers_operand
from optimizer.ops.equalities import agreed
from optimizer.ops.traits import BROADCASTING, REDUCTIONS, UNARY
from optimizer.shapes.facts import Contradiction, checked_axis, shape_rule, unknown_shape

_LIKE_FIRST_INPUT = (
    "Bernoulli CastLike CumProd CumSum DequantizeLinear EyeLike GroupNormalization Hardmax InstanceNormalization LRN "
    "LogSoftmax LpNormalization MeanVarianceNormalization QuantizeLinear RMSNormalization RandomNormalLike "
    "RandomUniformLike ReverseSequence RotaryEmbedding Softmax TensorScatter Trilu"
)


@shape_rule(*UNARY, *_LIKE_FIRST_INPUT.split(), "ai.onnx.ml::Imputer", "ai.onnx.ml::Normalizer", "ai.onnx.ml::Scaler")
def _like_first_input(node: Node) -> Shape | None:
    return node.input().shape


@shape_rule("Dropout")
def _dropout(node: Node) -> list[Shape | None]:
    return [node.input().shape] * 2


@shape_rule("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node) -> list[Shape | None]:
    return [node.input().shape, (), ()]


def broadcast_shapes(left: Shape, right: Shape) -> Shape:
    if left == right or not right:
        return left
    result = list(left if len(left) >= len(right) else right)
    for axis in range(-min(len(left), len(right)), 0):
        a, b = left[axis], right[axis]
        if isinstance(a, int) and isinstance(b, int) and a != b and a != 1 and b != 1:
            raise Contradiction(f"{list(left)} and {list(right)} do not broadcast")
        result[axis] = broadcast(a, b)
    return tuple(result)


@shape_rule(*BROADCASTING)
def _elementwise(node: Node) -> Shape | None:
    shape = node.input().shape
    if node.opset < 7:
        return shape
    for value in node.inputs[1:]:
        if shape is None or value is None or value.shape is None:
            return None
        shape = broadcast_shapes(shape, value.shape)
    return shape


def _reduced(node: Node, shape: Shape, axes: tuple[int, ...]) -> Shape:
    reduced = {checked_axis(axis, len(shape)) for axis in axes}
    if node.attr("keepdims"):
        return tuple(1 if axis in reduced else dim for axis, dim in enumerate(shape))
    return tuple(dim for axis, dim in enumerate(shape) if axis not in reduced)


@shape_rule(*REDUCTIONS)
def _reduce(node: Node) -> Shape | None:
    shape = node.input().shape
    try:
        axes = numbers_operand(node, "axes")
    except Refusal:
        return unknown_shape(node.input().rank) if node.attr("keepdims") else None
    if not axes and node.attrs.get("noop_with_empty_axes"):
        return shape
    if shape is None:
        return None if axes or node.attr("keepdims") else ()
    return _reduced(node, shape, axes or tuple(range(len(shape))))


@shape_rule("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Shape:
    return _reduced(node, known_shape(node.input()), (node.attr("axis"),))


@shape_rule("MatMul", "MatMulInteger", "QLinearMatMul")
def _matmul(node: Node) -> Shape:
    left, right = known_shape(node.input(0)), known_shape(node.input(3 if node.op == "QLinearMatMul" else 1))
    agreed(node, "the inner sizes", left[-1], right[-2:][0])
    return broadcast_shapes(left[:-2], right[:-2]) + left[-2:-1] + (right[-1:] if len(right) > 1 else ())


@shape_rule("Gemm")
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


@shape_rule("ai.onnx.ml::LinearRegressor")
def _linear_regressor(node: Node) -> Shape | None:
    shape = known_shape(node.input())
    return (shape[0], node.attrs.get("targets", 1)) if len(shape) == 2 else None


@shape_rule("Einsum")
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
