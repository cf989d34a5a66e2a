"""A product with the Transpose of a shared weight, as one that reads the weight as it is."""

import numpy as np

from optimizer.graph import Node
from optimizer.graph.tensor import FLOATS
from optimizer.ops.arguments import permutation
from optimizer.rewrite import Pass, Patch, require, require_no_step_after, rule


@rule("MatMul")
def multiply_by_untransposed_weights(product: Node) -> Patch | None:
    """x @ Transpose(W) = Reshape(Gemm(x as a matrix, W, transB=1))"""
    x, transpose = product.input(), product.input(1).made_by("Transpose")
    weights = transpose.input() if transpose and permutation(transpose) == (1, 0) else None
    if weights is None or weights.const is None or weights.dtype not in FLOATS or (x.rank or 0) < 3:
        return None
    require(product.opset >= 14, "its result may be empty, which needs allowzero", opset=14)
    require_no_step_after(product.output)
    patch = Patch(product)
    rows = patch.op("Gemm", patch.op("Flatten", x, axis=(x.rank or 0) - 1), weights, name=product.name, transB=1)
    leading = patch.op("Slice", patch.op("Shape", x), starts=[0], ends=[-1])
    shape = patch.op("Concat", leading, np.array(weights.const.shape[:1], np.int64), axis=0)
    return patch.replace(product.output, patch.op("Reshape", rows, shape, allowzero=1))


TIED_WEIGHTS_TO_GEMM = Pass(
    name="tied-weights-to-gemm",
    summary="Turn a MatMul by the Transpose of a shared weight into a Gemm that reads the weight as it is.",
    rules=[multiply_by_untransposed_weights],
    helps="On language models whose last layer shares the embedding, in a runtime that transposes it in every run.",
    example=("y = MatMul(x, Transpose(W))", "y = Reshape(Gemm<transB=1>(Flatten(x), W))"),
)
