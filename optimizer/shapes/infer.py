"""Inferring what a node's outputs are from what its inputs are."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import cast

from optimizer.graph import Refusal
from optimizer.graph.dims import Dim, Shape, depends_on_data
from optimizer.graph.ir import Demands, Graph, Model, Node, Value
from optimizer.ops.elements import INTEGER_RANGES, MAX_ELEMENTS
from optimizer.ops.equalities import narrowed
from optimizer.ops.features import is_reviewed
from optimizer.ops.registry import OPS, PLUGIN_FAULTS, ShapeRule
from optimizer.shapes.calls import infer_call
from optimizer.shapes.control import forget, infer_if, infer_loop, infer_other, infer_scan, restoring_facts
from optimizer.shapes.declared import ask_onnx, declared_outputs, input_facts
from optimizer.shapes.dtypes import output_dtype
from optimizer.shapes.facts import Facts, facts_of, learn
from optimizer.shapes.values import DATA_OPS, output_data

_CONTROL_FLOW = {"If": infer_if, "Loop": infer_loop, "Scan": infer_scan}
_MAX_ROUNDS = 4
"""What a later node demands can settle the shapes of earlier ones, but each round infers the whole model again."""


def infer_model(model: Model) -> None:
    """Infer everything afresh from the declarations of the inputs."""
    model.graph.floors, model.graph.demands = {}, Demands({}, {}, set())
    _infer_with_demands(model.graph)


def all_facts(model: Model) -> list[object]:
    """What has been inferred, to be compared with what a later inference finds."""
    facts: list[object] = [model.graph.demands.copy()]
    for graph in model.graph.graphs():
        values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
        facts += dict(graph.floors), list(map(facts_of, values))
    return facts


def _infer_with_demands(graph: Graph) -> None:
    """What nodes have demanded of the inputs so far still holds, even if those nodes are gone."""
    declared, demands = input_facts(graph), graph.demands
    for _ in range(_MAX_ROUNDS):
        floors, equal, fitting = _floors_of_inputs(graph), len(demands.equal), len(demands.fitting)
        forget(graph)
        graph.floors = dict(floors)
        for value, facts in _unified(declared, demands.equal).items():
            learn(value, facts)
        _infer_graph(graph)
        if len(demands.fitting) > fitting:
            fitting = len(demands.fitting)
            _narrow_broadcasts(graph)
        is_settled = (len(demands.equal), len(demands.fitting)) == (equal, fitting)
        if is_settled and (_floors_of_inputs(graph) == floors or not _settles_a_reshape(graph)):
            break


def _narrow_broadcasts(graph: Graph) -> None:
    """Only a few nodes are concerned, usually those between a mask and the product that it has to fit."""
    changed: set[Value] = set()
    for node in graph.nodes:
        is_wide = any(value.shape and narrowed(graph.demands, value.shape) != value.shape for value in node.outputs)
        if is_wide or not changed.isdisjoint(node.reads()):
            changed.update(infer_node(node))


def _floors_of_inputs(graph: Graph) -> dict[Dim, int]:
    return {dim: floor for dim, floor in graph.floors.items() if not depends_on_data(dim)}


def _settles_a_reshape(graph: Graph) -> bool:
    """Whether the floors now give a Reshape a size that was unknown, as it is while its target may hold a 0."""

    def count_unknown(shape: Shape | None) -> int:
        return sum(map(depends_on_data, shape or ()))

    return any(
        count_unknown(propose(node)[0].shape) < unknown
        for node in graph.nodes
        if node.op == "Reshape" and node.outputs and (unknown := count_unknown(node.output.shape))
    )


def assume_filled(model: Model, sizes: Iterable[Dim]) -> None:
    """Take these sizes of the inputs never to be 0."""
    model.graph.floors.update((size, max(model.graph.floors.get(size, 1), 1)) for size in sizes)
    _infer_with_demands(model.graph)


@contextmanager
def supposing_filled(model: Model, sizes: Iterable[Dim]) -> Iterator[None]:
    """Like `assume_filled`, for a while."""
    with restoring_facts(model.graph):
        assume_filled(model, sizes)
        yield


def _infer_graph(graph: Graph) -> None:
    for node in graph.nodes:
        infer_node(node)


def infer_node(node: Node) -> list[Value]:
    """Refine the node's outputs, which never loses a fact, and return those that changed."""
    if node.op == "Constant" and node.outputs and node.output.const is not None:
        return []
    try:
        return [value for value, facts in zip(node.outputs, propose(node), strict=False) if learn(value, facts)]
    except MemoryError:
        raise
    except Exception as error:  # an invalid node can trip a rule in any way, and then nothing is known of it
        if (rule := OPS[node.op].shape) and not getattr(rule, "__module__", "").startswith("optimizer."):
            PLUGIN_FAULTS[f"the entry of the op '{node.op}' failed: {type(error).__name__}: {error}"] = None
        return []


def propose(node: Node) -> list[Facts]:
    """What follows for each output from the inputs as they are known now."""
    if (rule := OPS[node.op].shape) and (not node.unfamiliar or is_reviewed(node)):
        if node.op == "Identity" and node.input().container is not None:
            return [facts_of(node.input())]
        return _apply_rule(node, rule)
    if node.op in _CONTROL_FLOW and not node.unfamiliar:
        return _CONTROL_FLOW[node.op](node, _infer_graph)
    if node.subgraphs:
        infer_other(node, _infer_graph)
        return declared_outputs(node)
    return infer_call(node, _infer_graph) or ask_onnx(node) or declared_outputs(node)


def _apply_rule(node: Node, rule: ShapeRule) -> list[Facts]:
    try:
        result = rule(node)
    except Refusal:
        result = None
    shapes = result if isinstance(result, list) else [result]
    proposed = []
    for index in range(len(node.outputs)):
        shape = shapes[index] if index < len(shapes) else None
        shape = shape and narrowed(node.model.graph.demands, shape)
        dtype, data = output_dtype(node, index), None
        if dtype in INTEGER_RANGES and node.op in DATA_OPS and shape is not None and _is_small(shape):
            with suppress(Refusal):
                data = output_data(node, index, dtype, cast("tuple[int, ...]", shape))
        elif not dtype and (by_onnx := ask_onnx(node)):
            dtype = by_onnx[index].dtype
        proposed.append(Facts(dtype, shape, data))
    return proposed


def _is_small(shape: Shape) -> bool:
    return all(isinstance(dim, int) for dim in shape) and 0 <= cast("int", math.prod(shape)) <= MAX_ELEMENTS


def _unified(inputs: Mapping[Value, Facts], pairs: Iterable[tuple[Dim, Dim]]) -> dict[Value, Facts]:
    """The inputs, with the earliest of each group of equal sizes in place of the others."""
    sizes = dict.fromkeys(dim for facts in inputs.values() for dim in facts.shape or ())
    place = {dim: index for index, dim in enumerate(sizes)}
    earlier: dict[Dim, Dim] = {}

    def earliest(dim: Dim) -> Dim:
        while dim in earlier:
            earlier[dim] = earlier.get(earlier[dim], earlier[dim])  # keeps long chains short
            dim = earlier[dim]
        return dim

    for pair in pairs:
        kept, merged = sorted(map(earliest, pair), key=place.__getitem__)
        if kept != merged:
            earlier[merged] = kept
    return {
        value: facts._replace(shape=facts.shape and tuple(map(earliest, facts.shape)))
        for value, facts in inputs.items()
    }
