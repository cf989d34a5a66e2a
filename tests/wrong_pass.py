"""A pass that is wrong on purpose."""

from optimizer.rewrite import Pass, Patch, rule


@rule("Relu")
def relu_to_abs(node):
    """relu(x) = |x|, which is false below zero."""
    patch = Patch(node)
    return patch.replace(node.output, patch.op("Abs", node.input()))


WRONG = Pass("wrong", "Changes what the model computes.", [relu_to_abs])
