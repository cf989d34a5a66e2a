"""Chains of type conversions."""

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import constant_array
from optimizer.graph.tensor import COMPUTE_FLOATS, FLOATS, WIDE_FLOATS, dtype_name, numpy_dtype
from optimizer.ops.elements import INTEGERS
from optimizer.rewrite import Patch, require, rule
from optimizer.rewrite.patch import replace_with_op

_QUANTIZED = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)
_PLAIN = (TensorProto.BOOL, *COMPUTE_FLOATS, *INTEGERS)


def holds_every_value(wide: int, narrow: int) -> bool:
    """Whether a cast from `narrow` to `wide` loses nothing."""
    if wide not in _PLAIN or narrow not in _PLAIN:
        return False
    if narrow in (wide, TensorProto.BOOL):
        return True
    if TensorProto.BFLOAT16 in (wide, narrow):
        return wide in WIDE_FLOATS
    if narrow in INTEGERS and wide in FLOATS:  # numpy calls int64 to float64 safe
        return numpy_dtype(narrow).itemsize < numpy_dtype(wide).itemsize
    return bool(np.can_cast(numpy_dtype(narrow), numpy_dtype(wide)))


@rule("Cast")
def merge_casts(node: Node) -> Patch | None:
    """Cast(Cast(x, wide), type) = Cast(x, type) if `wide` holds every value of x."""
    inner = node.input(0).made_by("Cast")
    if inner is None or node.attr("to") not in _PLAIN:
        return None
    source, middle, wanted = inner.input(0), inner.attr("to"), node.attr("to")
    require(holds_every_value(middle, source.dtype), f"the cast to {dtype_name(middle)} may change values")
    if source.dtype in INTEGERS and middle not in INTEGERS and wanted in INTEGERS:
        require(holds_every_value(wanted, source.dtype), "integers and floats overflow differently")
    patch = Patch(node)
    return patch.replace(node.output, source if source.dtype == wanted else patch.copy(node, [source]).output)


@rule("CastLike")
def cast_like_to_cast(node: Node) -> Patch | None:
    """CastLike(x, y) = Cast(x, type of y), which no longer needs y."""
    dtype = node.input(1).dtype
    return replace_with_op(node, "Cast", node.input(0), to=dtype, **node.attrs) if dtype else None


@rule("QuantizeLinear")
def cancel_requantization(node: Node) -> Patch | None:
    """QuantizeLinear(DequantizeLinear(q, s, z), s, z) = q."""
    inner = node.input(0).made_by("DequantizeLinear")
    if inner is None:
        return None
    source, scale = inner.input(0), constant_array(node.input(1))
    same = (
        source.dtype == node.output.dtype
        and np.array_equal(scale, constant_array(inner.input(1)))
        and np.all(_zero_point(node.optional_input(2)) == _zero_point(inner.optional_input(2)))
        and (scale.size == 1 or all(node.attr(name) == inner.attr(name) for name in ("axis", "block_size")))
    )
    require(same, "the two differ in type, scale, zero point or axis")
    in_float32 = inner.output.dtype == node.input(1).dtype == TensorProto.FLOAT and not node.attr("precision")
    is_exact = source.dtype in _QUANTIZED and in_float32 and np.all((scale > 1e-30) & (scale < 1e30))
    require(is_exact, "the round trip may not be exact at this type or scale")
    require(inner.output.only_reader, "it gives its reader a pair of its own")
    return Patch(node).replace(node.output, source)


def _zero_point(value: Value | None) -> object:
    return 0 if value is None else constant_array(value)
