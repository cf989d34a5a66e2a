"""Counting the multiply-accumulates of convolutions and matrix products."""

import math

from optimizer.graph.ir import Graph, Node, Value

_WEIGHT_POSITION = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "QLinearConv": 3}
_MATRIX_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul")
_RECURRENT = ("GRU", "LSTM", "RNN")


class _DynamicError(Exception):
    pass


def graph_macs(graph: Graph) -> int | None:
    """None if a size that matters is dynamic."""
    counts = [node_macs(node) for node in graph.nodes]
    return None if None in counts else sum(count or 0 for count in counts)


def node_macs(node: Node) -> int | None:
    if node.subgraphs:
        counts = [graph_macs(subgraph) for subgraph in node.subgraphs]
        if None in counts or (node.op != "If" and any(counts)):  # a loop's trip count is not known here
            return None
        return max(count or 0 for count in counts)
    try:
        return _macs(node)
    except (_DynamicError, IndexError):
        return None


def _macs(node: Node) -> int:
    if node.op in _WEIGHT_POSITION:
        return _size(node.output) * math.prod(_shape(node.input(_WEIGHT_POSITION[node.op]))[1:])
    if node.op == "ConvTranspose":
        return _size(node.input(0)) * math.prod(_shape(node.input(1))[1:])
    if node.op in _MATRIX_PRODUCTS:
        return _size(node.output) * _shape(node.input(0))[0 if node.attr("transA") else -1]
    if node.op in _RECURRENT:
        return math.prod(_shape(node.input(0))[:2]) * (_size(node.input(1)) + _size(node.input(2)))
    if node.op == "Attention":
        past = node.optional_input(4)
        keys = _shape(node.input(1))[-2] + (_shape(past)[-2] if past else 0)
        return (_size(node.input(0)) + _size(node.output)) * keys
    if node.op == "Einsum" and len(node.inputs) == 2 and "." not in (equation := node.attr("equation")):
        terms = equation.replace(" ", "").partition("->")[0].split(",")
        sizes = {
            letter: size
            for i, term in enumerate(terms)
            for letter, size in zip(term, _shape(node.input(i)), strict=False)
        }
        return math.prod(sizes.values())
    return 0


def _shape(value: Value) -> tuple[int, ...]:
    if (shape := value.static_shape) is None:
        raise _DynamicError
    return shape


def _size(value: Value) -> int:
    return math.prod(_shape(value))
