"""The units of a quantized graph, which runtimes run in integers only while they are whole.

A unit is an op with the DequantizeLinears before it and the QuantizeLinears after it. Runtimes find those across ops
that only move elements, and across a final Relu or Clip. The dynamic form is an integer product with the Cast and the
scales that take it back to floats.
"""

from itertools import islice

from optimizer.graph.ir import Node, Value
from optimizer.ops.traits import LAYOUT_OPS

QUANTIZE = frozenset(("DynamicQuantizeLinear", "QuantizeLinear", "com.microsoft::QuantizeLinear"))
DEQUANTIZE = frozenset(("DequantizeLinear", "com.microsoft::DequantizeLinear"))
INTEGER_PRODUCTS = frozenset(("ConvInteger", "MatMulInteger"))
QUANTIZATION = QUANTIZE | DEQUANTIZE | INTEGER_PRODUCTS

_BEFORE_OP = LAYOUT_OPS | {"Identity", "MaxPool", "Slice"}
_AFTER_OP = _BEFORE_OP | {"Clip", "Relu"}
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gather", "Gemm", "MatMul")
"""They have integer kernels whose results are floats."""
_MOST_VALUES = 32  # of each search, which keeps a pass linear


def is_in_unit(node: Node) -> bool:
    if node.op in QUANTIZATION or _rescales(node):
        return True
    for _ in range(_MOST_VALUES):
        if any(value and _is_dequantized(value) for value in node.inputs):
            weights = node.optional_input(1)
            is_product = node.op in _PRODUCTS and weights is not None and weights.const is None
            return is_product or any(map(_reaches_unit if node.op in _BEFORE_OP else _gets_quantized, node.outputs))
        if node.op not in _AFTER_OP or (source := node.input().producer) is None or not _gets_quantized(node.output):
            break
        node = source
    return False


def is_inside_unit(value: Value) -> bool:
    """Whether another reader of the value could cost a unit its kernel, or make two units share a node."""
    if not value.graph.model.is_quantized:
        return False
    if value.const is not None:
        return value.const.size > 1 and any(_packs(*use) for use in islice(value.uses, _MOST_VALUES))
    if (node := value.producer) is None:
        return False
    if node.op in DEQUANTIZE:
        return _reaches_unit(value)
    if node.op in QUANTIZATION or _rescales(node):
        return True
    return is_in_unit(node) and (_gets_quantized(value) or _is_dequantized(value))


def _packs(reader: Node, index: int) -> bool:
    """Whether the input is the weights or scales of a product. A runtime repacks those only if they are its own."""
    products = _readers_across(reader.output, LAYOUT_OPS) if reader.op in DEQUANTIZE and index < 2 else []
    return any(product.op in ("Gemm", "MatMul") for product in products)


def _is_dequantized(value: Value) -> bool:
    for _ in range(_MOST_VALUES):
        if (node := value.producer) is None or node.op not in _BEFORE_OP:
            break
        value = node.input()
    return node is not None and node.op in DEQUANTIZE


def _readers_across(value: Value, ops: frozenset[str]) -> list[Node]:
    """The first nodes that read the value, at once or across these ops."""
    readers, values = [], [value]
    for each in values:
        for reader, _ in islice(each.uses, _MOST_VALUES):
            if reader.op not in ops:
                readers.append(reader)
            elif len(values) < _MOST_VALUES:
                values.append(reader.output)
    return readers


def _gets_quantized(value: Value) -> bool:
    return any(reader.op in QUANTIZE for reader in _readers_across(value, _AFTER_OP))


def _reaches_unit(dequantized: Value) -> bool:
    return any(map(is_in_unit, _readers_across(dequantized, _BEFORE_OP)))


def _rescales(node: Node) -> bool:
    """Whether it is one of the nodes in Mul(Cast(integer product), Mul(dynamic scale, weights' scale))."""
    if node.op not in ("Cast", "Mul"):
        return False
    sources = [value.producer for value in node.inputs if value and value.producer]
    sources += [each for source in sources if source.op == "Cast" and (each := source.input().producer)]
    return any(source.op in INTEGER_PRODUCTS or source.op == "DynamicQuantizeLinear" for source in sources)
