"""A model of the memory that onnxruntime's CPU provider takes for a graph, which can be far more than a plan's.

onnxruntime hands a freed buffer to the next tensor of the same shape, and holds it until then. Bands of one layer all
have one shape, so a streamed section needs the sum of its layers' buffers where a plan needs the largest.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

from optimizer.graph import Graph, Node, Value
from optimizer.ops.traits import GLOBAL_POOLS, POOLS, RESHAPES

_BLOCKED = {"Conv", *POOLS, *GLOBAL_POOLS}
"""On images these work in a layout of channel blocks. Other ops read and write through a reordered copy."""
_FUSED = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid")
_Block = list[int]
"""First step, last step and bytes."""


def _take(buffers: defaultdict[object, list[_Block]], value: Value, first: int, last: int) -> _Block:
    same = buffers[value.shape, value.dtype]
    block = max((each for each in same if each[1] < first), key=lambda each: each[1], default=None)
    if block is None:
        same.append(block := [first, last, value.nbytes or 0])
    block[1] = last
    return block


def runtime_buffers(graph: Graph, last_readers: Mapping[Value, int]) -> list[tuple[int, int, int]]:
    """First step, last step and bytes of each. A node has three steps: reordering inputs, computing, and reordering."""
    last_use = {value: 3 * index + 1 for value, index in last_readers.items()}
    last_use.update(dict.fromkeys(graph.outputs, 3 * len(graph.nodes)))
    buffers, blocked = defaultdict[object, list[_Block]](list), set[Value]()
    homes: dict[Value, _Block] = {}
    for index, node in enumerate(graph.nodes):
        now, source = 3 * index + 1, node.inputs[0] if node.inputs else None
        computed = [value for value in node.inputs if value in homes]
        is_blocked = node.op in _BLOCKED and node.output.rank == 4
        if is_blocked and source is not None and source not in blocked:
            _take(buffers, source, now - 1, now)
        keeps_layout = node.op in (*_FUSED, "Add") or (node.op == "Concat" and node.attr("axis") == 1)
        if is_blocked or (keeps_layout and computed and blocked.issuperset(computed)):
            blocked.add(node.output)
        else:
            for value in filter(blocked.__contains__, computed):
                _take(buffers, value, now - 1, now)
        if node.op == "ConvTranspose":
            buffers["scratch"].append([now, now, _column_bytes(node)])
        for value in node.outputs:
            last = last_use.get(value, now)
            if (host := _host(node, blocked, last_use, now)) in homes:
                homes[value] = homes[host]
                homes[value][1] = max(homes[value][1], last)
            elif value.name and value.const is None:
                homes[value] = _take(buffers, value, now, last)
    return [(first, last, size) for same in buffers.values() for first, last, size in same]


def _host(node: Node, blocked: set[Value], last_use: dict[Value, int], now: int) -> Value | None:
    """The value whose buffer the node's result takes over."""
    if node.op in RESHAPES or (node.op in (*_FUSED, "Softmax") and last_use[node.input()] == now):
        return node.input()
    adder = node if node.op == "Add" else node.output.only_reader if node.op == "Conv" else None
    if adder is None or adder.op != "Add" or not blocked.issuperset(adder.reads()):
        return None
    # A Conv accumulates straight into the other operand of the Add that follows it.
    return next((each for each in adder.reads() if each is not node.output and last_use[each] <= now + 3), None)


def _column_bytes(node: Node) -> int:
    """The scratch matrix of a ConvTranspose."""
    weights = node.input(1).static_shape or (1,)
    return (node.input().nbytes or 0) // weights[0] * math.prod(weights[1:])
