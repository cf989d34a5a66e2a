"""A third-party pass, for a device that multiplies but has no Pow."""

from dataclasses import dataclass

from optimizer.graph import Node
from optimizer.graph.operands import constant_array
from optimizer.rewrite import Context, Pass, Patch, option, require, rule


@dataclass(frozen=True)
class Options:
    max_exponent: int = option(4, "The largest exponent that is written out.", minimum=2)


@rule("Pow")
def pow_to_products(node: Node, context: Context[Options]) -> Patch | None:
    """x ** n = x * x * ... * x, for a small whole n."""
    x, exponent = node.input(0), constant_array(node.input(1))
    require(exponent.ndim == 0, "its exponent is not a scalar")
    if exponent < 2 or exponent % 1 != 0:
        return None
    require(exponent <= context.options.max_exponent, f"its exponent is above {context.options.max_exponent}")
    patch = Patch(node)
    product = x
    for _ in range(int(exponent) - 1):
        product = patch.op("Mul", product, x)
    return patch.replace(node.output, product)


EXPAND_POW = Pass(
    name="expand-pow",
    summary="Write a small whole power as products.",
    rules=[pow_to_products],
    options=Options,
    helps="On devices that have no Pow.",
    example=("y = Pow(x, 3)", "y = Mul(Mul(x, x), x)"),
    lowering=True,
)
