"""Loops and recurrent layers with a fixed number of steps, written out step by step."""

import numpy as np

from optimizer.graph import Node, Value
from optimizer.graph.operands import constant_array, fixed_dims, known_integer, known_shape
from optimizer.rewrite import Refusal, require
from optimizer.rewrite.loops import unrolled

from .speller import Speller, spelling

_ACTIVATIONS = {"GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh"), "RNN": ("Tanh",)}


@spelling("Loop")
def unroll_loop(s: Speller, node: Node) -> list[Value]:
    """A Loop with a constant count is so many copies of its body."""
    limit, start = node.inputs[:2]
    if limit is None or not (count := known_integer(limit)) or count < 0 or (start and not known_integer(start)):
        raise Refusal("its count is no positive constant, or it may not start")
    _require_few(s, count)
    return unrolled(s.patch, node, count)


@spelling(*_ACTIVATIONS)
def unroll_recurrence(s: Speller, node: Node) -> list[Value]:
    """GRU, LSTM and RNN over a fixed length are a product with the input, and the gates of each step."""
    known = {"activations", "direction", "hidden_size", "linear_before_reset"}
    require(not any(node.attr(name) for name in node.attrs.keys() - known), "it clips, or has another layout or gate")
    x, direction = node.input(), node.attr("direction")
    [length] = fixed_dims(known_shape(x)[:1], "its length is dynamic")
    _require_few(s, length)
    lengths = node.optional_input(4)
    require(length and (lengths is None or (constant_array(lengths) == length).all()), "its sequences may be shorter")
    require(node.optional_input(7) is None, "it has peepholes")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    runs = [_one_direction(s, node, index, is_backward) for index, is_backward in enumerate(backwards)]
    steps = [s("Unsqueeze", _stacked(s, outputs, 0), axes=[1]) for outputs, _ in runs]
    finals = [_stacked(s, list(states), 0) for states in zip(*(final for _, final in runs), strict=True)]
    return [_stacked(s, steps, 1), *finals]


def _one_direction(s: Speller, node: Node, index: int, is_backward: bool) -> tuple[list[Value], list[Value]]:
    """The hidden state after each step, and the last states. Each has the shape [1, batch, hidden]."""
    defaults = _ACTIVATIONS[node.op]
    named = (node.attr("activations") or defaults * 2)[index * len(defaults) :][: len(defaults)]
    require(set(named) <= {"Relu", "Sigmoid", "Tanh"} and len(named) == len(defaults), "it has unusual activations")
    x, (weights, recurrent) = node.input(), (constant_array(node.input(each))[index].T for each in (1, 2))
    size, width = recurrent.shape
    bias = constant_array(given)[index] if (given := node.optional_input(3)) else np.zeros(2 * width, weights.dtype)
    fed = s("Add", s("MatMul", x, weights), bias[:width])
    # A state that is not given is zeros, in a shape that broadcasts over the batch.
    states = [
        s.slice(start, 0, index, index + 1) if start else s.patch.constant(np.zeros((1, 1, size)), x.dtype)
        for start in map(node.optional_input, (5, 6) if node.op == "LSTM" else (5,))
    ]
    groups = [slice(0, 2 * size), slice(2 * size, width)] if node.op == "GRU" else [slice(0, width)]
    layers = [(s.patch.constant(recurrent[:, each]), s.patch.constant(bias[width:][each])) for each in groups]

    def carried(hidden: Value, group: int = 0) -> Value:
        return s("Add", s("MatMul", hidden, layers[group][0]), layers[group][1])

    def gate(value: Value, first: int, count: int = 1) -> Value:
        return s.slice(value, 2, first * size, (first + count) * size)

    outputs = {}
    [length] = fixed_dims(known_shape(x)[:1], "")
    for step in reversed(range(length)) if is_backward else range(length):
        now, hidden = s.slice(fed, 0, step, step + 1), states[0]
        if node.op == "RNN":
            states = [s(named[0], s("Add", now, carried(hidden)))]
        elif node.op == "GRU":
            gates = s(named[0], s("Add", gate(now, 0, 2), carried(hidden)))
            update, reset = gate(gates, 0), gate(gates, 1)
            is_late = node.attr("linear_before_reset")
            memory = s("Mul", reset, carried(hidden, 1)) if is_late else carried(s("Mul", reset, hidden), 1)
            candidate = s(named[1], s("Add", gate(now, 2), memory))
            states = [s("Add", s("Mul", s("Sub", 1, update), candidate), s("Mul", update, hidden))]
        else:
            total = s("Add", now, carried(hidden))
            gates, candidate = s(named[0], gate(total, 0, 3)), s(named[1], gate(total, 3))
            cell = s("Add", s("Mul", gate(gates, 2), states[1]), s("Mul", gate(gates, 0), candidate))
            states = [s("Mul", gate(gates, 1), s(named[2], cell)), cell]
        outputs[step] = states[0]
    return [outputs[step] for step in range(length)], states


def _stacked(s: Speller, values: list[Value], axis: int) -> Value:
    return s("Concat", *values, axis=axis) if len(values) > 1 else values[0]


def _require_few(s: Speller, steps: int) -> None:
    require(steps <= s.options.max_steps, f"it has {steps} steps, and the option max-steps is {s.options.max_steps}")
