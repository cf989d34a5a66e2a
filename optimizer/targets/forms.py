"""Uses of an op that some runtime refuses or runs slowly, although it has the op. Profiles list them beside ops."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from onnx import TensorProto

from optimizer.graph import Node, Refusal
from optimizer.graph.operands import fixed_shape, known_shape
from optimizer.graph.tensor import is_float
from optimizer.graph.windows import windows_of
from optimizer.ops.arguments import axis_of, pad_amounts
from optimizer.ops.elements import dims_operand
from optimizer.ops.floors import ordered
from optimizer.ops.traits import POOLS, RECURRENT


class Form(NamedTuple):
    ops: Collection[str]
    description: str
    holds: Callable[[Node], object]


FORMS: dict[str, Form] = {}


def _form(*ops: str) -> Callable[[Callable[[Node], object]], None]:
    """The form's name is the function's, with hyphens, and its description is the docstring."""
    return lambda holds: FORMS.update({holds.__name__.replace("_", "-"): Form(ops, holds.__doc__ or "", holds)})


def forms_of(node: Node, names: Collection[str]) -> Iterator[str]:
    """Those of the named forms that the node has."""
    for name, form in _forms_by_op(node.op):
        with suppress(Refusal):  # its arguments are not known
            if name in names and form.holds(node):
                yield name


@cache
def _forms_by_op(op: str) -> list[tuple[str, Form]]:
    return [(name, form) for name, form in FORMS.items() if op in form.ops]


@_form("Pad")
def negative_pads(pad: Node) -> bool:
    """Pad with negative pads"""
    return any(isinstance(amount, int) and amount < 0 for pair in pad_amounts(pad) for amount in pair)


@_form("Pad")
def computed_fill(pad: Node) -> bool:
    """Pad with a computed fill value"""
    fill = pad.optional_input(2)
    return fill is not None and fill.const is None


@_form("Pad")
def reflecting_pad(pad: Node) -> bool:
    """Pad in reflect mode"""
    return bool(pad.attr("mode") == "reflect")


@_form(*POOLS)
def short_pool_input(pool: Node) -> bool:
    """padded pool whose input may be shorter than its kernel"""
    axes = zip(windows_of(pool), known_shape(pool.input())[2:], strict=False)
    return any((each.begin or each.end) and not ordered(pool.graph, each.span, size) for each, size in axes)


@_form("MaxPool")
def one_sided_max_pool(pool: Node) -> bool:
    """MaxPool that is padded on one side only"""
    return any(bool(window.begin) != bool(window.end) for window in windows_of(pool))


@_form("Conv", "ConvTranspose")
def conv_1d(conv: Node) -> bool:
    """Conv or ConvTranspose with one spatial axis"""
    return conv.input().rank == 3


@_form("Conv")
def blockable_conv_1d(conv: Node) -> bool:
    """Conv with one spatial axis, whose channels fill blocks of 16 and whose windows outweigh a change of layout"""
    if conv.input().rank != 3 or conv.input(1).const is None or conv.output.dtype != TensorProto.FLOAT:
        return False
    filters, channels, kernel = fixed_shape(conv.input(1))
    if conv.attr("group") > 1:
        return channels == 1 and filters == conv.attr("group") and filters % 16 == 0 and kernel > 1
    fills_blocks = all(count == 1 or count % 16 == 0 or count > 128 for count in (filters, channels))
    return fills_blocks and kernel > 1 and channels * kernel >= max(0.75 * (channels + filters), 48)


@_form(*RECURRENT)
def omitted_recurrent_output(layer: Node) -> bool:
    """GRU, LSTM or RNN that leaves out an output"""
    return sum(bool(value.name) for value in layer.outputs) < (3 if layer.op == "LSTM" else 2)


@_form("Attention")
def long_attention(attention: Node) -> bool:
    """Attention with fixed lengths and a million scores or more for each head"""
    scores = math.prod(known_shape(attention.input(index))[-2] for index in (0, 1))
    return isinstance(scores, int) and scores >= 1 << 20


@_form("MatMul")
def stacked_product(product: Node) -> bool:
    """MatMul of a constant matrix with a dynamic tensor of three axes or more"""
    x, weights = product.input(0), product.input(1)
    return weights.const is not None and weights.rank == 2 and (x.rank or 0) > 2 and x.static_shape is None


@_form("Gemm")
def transposing_gemm(gemm: Node) -> bool:
    """Gemm that transposes its first operand"""
    return bool(gemm.attr("transA"))


@_form("Reshape")
def scalar_reshape(reshape: Node) -> bool:
    """Reshape to a scalar"""
    return reshape.output.shape == ()


@_form("Unsqueeze")
def multi_axis_unsqueeze(unsqueeze: Node) -> bool:
    """Unsqueeze of floats on several axes"""
    return is_float(unsqueeze.output.dtype) and len(dims_operand(unsqueeze, "axes") or ()) > 1


@_form("Softmax")
def inner_softmax(softmax: Node) -> bool:
    """Softmax along another axis than the last"""
    return softmax.opset >= 13 and axis_of(softmax) != len(known_shape(softmax.input())) - 1


@_form("Softmax")
def wide_inner_softmax(softmax: Node) -> bool:
    """Softmax over the channels of an image, or over at most 16 classes, with 256 positions or more for each"""
    classes, *after = known_shape(softmax.input())[axis_of(softmax) :]
    is_wide = not isinstance(positions := math.prod(after), int) or positions >= 256
    is_image = sum(size != 1 for size in after) > 1
    return softmax.opset >= 13 and is_wide and (is_image or (isinstance(classes, int) and classes <= 16))


@_form("HardSigmoid")
def gated_hard_sigmoid(gate: Node) -> bool:
    """HardSigmoid that gates its own input, as in x * HardSigmoid(x)"""
    return gate.input().only_reader is None and any(reader.op in ("Div", "Mul") for reader in gate.input().readers)
