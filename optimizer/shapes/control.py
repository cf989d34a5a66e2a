"""Inference through If, Loop and Scan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from onnx import TensorProto

from optimizer.graph.dims import Dim, Shape, leaves, plainest, unknown
from optimizer.graph.ir import Graph, Node, Value
from optimizer.ops.arguments import checked_axis
from optimizer.ops.elements import MAX_ELEMENTS, elements, numbers
from optimizer.ops.floors import larger, ordered
from optimizer.shapes.contradictions import contradiction_in, taken_branch
from optimizer.shapes.declared import without_shapes, without_sizes
from optimizer.shapes.facts import Facts, assign, facts_of, learn

InferGraph: TypeAlias = Callable[[Graph], None]

_MAX_GUESSES = 4
_MAX_NESTING_FOR_GUESSES = 3
"""Each level of nested loops multiplies the cost of the guesses."""


def forget(graph: Graph) -> None:
    """Drop all that was inferred in a graph and its subgraphs."""
    for each in graph.graphs():
        each.floors.clear()
        for value in _inferred_values(each):
            assign(value, Facts())


@contextmanager
def restoring_facts(graph: Graph) -> Iterator[None]:
    """Afterwards, a graph and its subgraphs know what they knew before."""
    graphs = [(each, dict(each.floors), each.demands.copy()) for each in graph.graphs()]
    known = {value: facts_of(value) for each, _, _ in graphs for value in _inferred_values(each)}
    try:
        yield
    finally:
        for value, facts in known.items():
            assign(value, facts)
        for each, floors, demands in graphs:
            each.floors, each.demands = floors, demands


def _inferred_values(graph: Graph) -> list[Value]:
    outputs = (value for node in graph.members for value in node.outputs)
    return [value for value in (*graph.inputs, *outputs) if value.const is None]


def infer_if(node: Node, infer_graph: InferGraph) -> list[Facts]:
    for branch in node.subgraphs:
        infer_graph(branch)
    taken = taken_branch(node)
    possible = [taken] if taken else [branch for branch in node.subgraphs if contradiction_in(branch) is None]
    first, second = possible * 2 if len(possible) == 1 else node.subgraphs
    return [_common(_told(a), _told(b)) for a, b in zip(first.outputs, second.outputs, strict=True)]


def _told(value: Value) -> Facts:
    is_small_constant = value.const is not None and value.const.size <= MAX_ELEMENTS
    return facts_of(value)._replace(data=elements(value) if is_small_constant else value.data)


def _common(a: Facts, b: Facts) -> Facts:
    """What holds of a value that is one of the two."""
    shape = None
    if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
        shape = tuple(x if x == y else unknown() for x, y in zip(a.shape, b.shape, strict=True))
    container = a.container if a.container == b.container else without_shapes(a.container)
    if container != a.container and container != without_shapes(b.container):
        container = None
    data = a.data if (a.data, a.shape) == (b.data, b.shape) else None
    return Facts(a.dtype or b.dtype, shape, data, container)


def infer_loop(node: Node, infer_graph: InferGraph) -> list[Facts]:
    [body] = node.subgraphs
    counter, condition, *carried = body.inputs
    counter_shape, condition_shape = control_shapes(node)
    learn(counter, Facts(TensorProto.INT64, counter_shape))
    initial = [Facts(TensorProto.BOOL, condition_shape)]
    initial += [facts_of(node.input(2 + index)) for index in range(len(carried))]
    states = _settle(body, [condition, *carried], initial, infer_graph)
    trips = _trip_count(node, body, condition)
    stacked = [
        _stacked(node, body, index, unknown() if trips is None else trips, 0)
        for index in range(len(states), len(body.outputs))
    ]
    return states[1:] + stacked


def control_shapes(loop: Node) -> tuple[Shape | None, Shape | None]:
    """The shapes of the counter and the condition in a Loop's first iteration. Each is a scalar or has one element."""
    counter, condition = (without_sizes(info.type).shape for info in list(loop.subgraphs[0].inputs.values())[:2])
    if condition is None:  # a body that does not say takes it as the Loop does
        given = loop.optional_input(1)
        condition = () if given is None else given.shape
    counter, condition = (
        None if shape is None or len(shape) > 1 else (1,) * len(shape) for shape in (counter or (), condition)
    )
    return counter, condition


def _trip_count(node: Node, body: Graph, condition: Value) -> Dim | None:
    limit, start, again = elements(node.optional_input(0)), node.optional_input(1), body.outputs[0]
    while (identity := again.made_by("Identity")) is not None:
        again = identity.input()
    never_breaks = (start is None or numbers(start) == (1,)) and (again is condition or numbers(again) == (1,))
    return larger(node.graph, limit[0], 0) if limit and never_breaks else None


def infer_scan(node: Node, infer_graph: InferGraph) -> list[Facts]:
    [body], scanned = node.subgraphs, node.attr("num_scan_inputs")
    if node.opset < 9:
        return infer_other(node, infer_graph)
    inputs, count = list(body.inputs), len(body.inputs) - scanned
    lengths: list[Dim] = [unknown()]
    for index, axis in enumerate(node.attrs.get("scan_input_axes") or (0,) * scanned, start=count):
        source = node.input(index)
        if (shape := source.shape) is not None:
            axis = checked_axis(axis, len(shape))
            lengths.append(shape[axis])
            shape = shape[:axis] + shape[axis + 1 :]
        learn(inputs[index], Facts(source.dtype, shape))
    states = _settle(body, inputs[:count], [facts_of(node.input(index)) for index in range(count)], infer_graph)
    axes = node.attrs.get("scan_output_axes") or (0,) * (len(body.outputs) - count)
    return states + [_stacked(node, body, index, plainest(*lengths), axis) for index, axis in enumerate(axes, count)]


def infer_other(node: Node, infer_graph: InferGraph) -> list[Facts]:
    """For an op whose use of its subgraphs is not modelled, only the types of their inputs are known."""
    for body in node.subgraphs:
        for value, info in body.inputs.items():
            if value.const is None:
                learn(value, without_sizes(info.type)._replace(shape=None))
        infer_graph(body)
    return []


def _settle(body: Graph, carried: Sequence[Value], initial: Sequence[Facts], infer_graph: InferGraph) -> list[Facts]:
    """Infer a body with what holds of its carried values in every iteration, and return that of their final values."""
    states = _invariants(body, carried, [_first_guess(facts) for facts in initial], infer_graph)
    for value, facts in zip(carried, states, strict=True):
        learn(value, facts)
    infer_graph(body)
    return [_common(state, start) for state, start in zip(states, initial, strict=True)]


def _first_guess(initial: Facts) -> Facts:
    if initial.container is None:
        return initial._replace(data=None)
    # A value may start as an optional and go on as its content.
    return Facts(container=without_shapes(initial.container) if initial.container.HasField("sequence_type") else None)


def _invariants(body: Graph, carried: Sequence[Value], states: list[Facts], infer_graph: InferGraph) -> list[Facts]:
    """Suppose that the carried shapes stay, and give up each size that one iteration then does not reproduce."""
    inputs = {value: facts_of(value) for value in body.inputs if value.const is None}
    varying: set[Dim] = set()
    with restoring_facts(body):
        for _ in range(_MAX_GUESSES if _nesting(body) <= _MAX_NESTING_FOR_GUESSES else 0):
            forget(body)
            for value, facts in (inputs | dict(zip(carried, states, strict=True))).items():
                assign(value, facts)
            infer_graph(body)
            widened = [_widened(state, after, varying) for state, after in zip(states, body.outputs, strict=False)]
            if widened == states:
                return states
            states = widened
    return [state._replace(shape=None) for state in states]


def _widened(state: Facts, after: Value, varying: set[Dim]) -> Facts:
    if state.shape is None or after.shape is None or len(state.shape) != len(after.shape):
        return state._replace(shape=None)
    shape = tuple(a if a == b or a in varying else unknown() for a, b in zip(state.shape, after.shape, strict=True))
    varying.update(dim for dim, old in zip(shape, state.shape, strict=True) if dim is not old)
    return state._replace(shape=shape)


def _nesting(graph: Graph) -> int:
    owner = graph.owner
    return 0 if owner is None else _nesting(owner.graph) + (owner.op != "If")


def _stacked(node: Node, body: Graph, index: int, count: Dim, axis: int) -> Facts:
    """An output that stacks one value from each iteration."""
    value = body.outputs[index]
    if value.shape is None:
        return Facts(value.dtype)
    outside = {
        leaf for each in node.reads() for dim in (*(each.shape or ()), *(each.data or ())) for leaf in leaves(dim)
    }
    shape = [dim if outside.issuperset(leaves(dim)) else unknown() for dim in value.shape]
    if not ordered(node.graph, 1, count):  # with no iteration, a runtime has only the declaration to go by
        declared = body.output_infos[index].type.tensor_type
        if not declared.HasField("shape") or len(declared.shape.dim) != len(shape):
            return Facts(value.dtype)
        pairs = zip(shape, declared.shape.dim, strict=True)
        shape = [dim if dim == told.dim_value else unknown() for dim, told in pairs]
    shape.insert(checked_axis(axis, len(shape) + 1), count)
    return Facts(value.dtype, tuple(shape))
