"""Choosing between MatMul and Gemm, whichever takes fewer nodes. Runtimes add in another order for each form."""

from optimizer.graph import Node, Value
from optimizer.graph.tensor import FLOATS
from optimizer.ops.arguments import permutation
from optimizer.ops.traits import RESHAPES
from optimizer.rewrite import Patch, require, require_no_step_after, rule
from optimizer.rewrite.patch import replace_with_op

from ..facts import broadcasts_into, private_producer


def _is_matrix_product(node: Node) -> bool:
    return node.opset >= 7 and node.output.dtype in FLOATS and node.input(0).rank == node.input(1).rank == 2


@rule("Add")
def fuse_bias_into_gemm(node: Node) -> Patch | None:
    """MatMul(A, B) + C = Gemm(A, B, C) for matrices."""
    for index in (0, 1):
        product, bias = private_producer(node, index, "MatMul", "Gemm"), node.input(1 - index)
        if product is None or product.optional_input(2) or bias is product.output or not _is_matrix_product(product):
            continue
        require(broadcasts_into(bias.shape, product.output.shape), f"'{bias.name}' may widen the product")
        require_no_step_after(node.output)
        attributes = {**product.attrs, "beta": None}
        return replace_with_op(node, "Gemm", *product.inputs[:2], bias, name=product.name, **attributes)
    return None


def _untransposed(value: Value) -> Value | None:
    transpose = value.made_by("Transpose")
    return transpose.input(0) if transpose and permutation(transpose) == (1, 0) else None


@rule("Gemm", "MatMul")
def fuse_transpose_into_gemm(node: Node) -> Patch | None:
    """Gemm(Transpose(A), B) = Gemm(A, B, transA=1), and so for B, and for a MatMul of matrices."""
    if not _is_matrix_product(node) or (node.op == "MatMul" and node.opset < 11):  # until then, Gemm needs a bias
        return None
    left, right = _untransposed(node.input(0)), _untransposed(node.input(1))
    if left is None and right is None:
        return None
    require_no_step_after(node.output)
    attributes = dict(node.attrs)
    for name, source in (("transA", left), ("transB", right)):
        if source is not None:
            attributes[name] = None if node.attr(name) else 1
    inputs = [left or node.input(0), right or node.input(1), *node.inputs[2:]]
    return replace_with_op(node, "Gemm", *inputs, name=node.name, **attributes)


@rule(*RESHAPES)
def unflatten_product(node: Node) -> Patch | None:
    """Reshape(Gemm(Reshape(x, [-1, K]), W, B), [..., N]) = MatMul(x, W) + B."""
    product = private_producer(node, 0, "Gemm", "MatMul")
    flatten = product.input(0).made_by(*RESHAPES) if product else None
    if product is None or flatten is None or not _is_matrix_product(product):
        return None
    source, weights, bias = flatten.input(0), product.input(1), product.optional_input(2)
    before, matrix = source.shape, weights.shape
    if not before or not matrix or before[-1] != matrix[0] or node.output.shape != (*before[:-1], matrix[1]):
        return None
    if product.attr("transA") or product.attr("transB") or {product.attr("alpha", 1), product.attr("beta", 1)} != {1}:
        return None
    if bias and (flatten.output.only_reader is not product or not broadcasts_into(bias.shape, matrix[1:])):
        return None
    require_no_step_after(node.output)
    patch = Patch(node)
    result = patch.op("MatMul", source, weights, name=product.name)
    return patch.replace(node.output, patch.op("Add", result, bias) if bias else result)
