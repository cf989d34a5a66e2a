"""Replacing branches and loops whose course is known before the model runs with the nodes that would run."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from optimizer.graph import Graph, Node
from optimizer.graph.operands import known_integer
from optimizer.graph.tensor import numpy_dtype
from optimizer.ops.analyses.sameness import Content, graph_key
from optimizer.ops.traits import MEASURES, RECURRENT, has_common_type
from optimizer.rewrite import Context, Pass, Patch, Refusal, graph_rule, require, rule
from optimizer.rewrite.loops import unrolled
from optimizer.shapes.contradictions import contradiction_in

from . import containers

_LOOKAHEAD = 200  # nodes after an If that are searched for a contradiction
_CONDITION_STEPS = 8


def _branch(node: Node, condition: int) -> Graph:
    branch: Graph = node.attr("then_branch" if condition else "else_branch")
    return branch


def _take_branch(node: Node, condition: int) -> Patch:
    patch = Patch(node, f"takes the {'then' if condition else 'else'} branch")
    return patch.replace_each(node.outputs, patch.inline(_branch(node, condition)))


@rule("If")
def take_known_branch(node: Node) -> Patch | None:
    """If(true, a, b) = a, and If(false, a, b) = b."""
    condition = known_integer(node.input())
    return None if condition is None else _take_branch(node, condition)


@rule("If")
def merge_equal_branches(node: Node) -> Patch | None:
    """If(c, a, a) = a, for whole branches and for single outputs that they only pass on."""
    then, otherwise = _branch(node, True), _branch(node, False)
    if len(then.members) == len(otherwise.members) and graph_key(then, {}) == graph_key(otherwise, {}):
        return _take_branch(node, True)
    patch = Patch(node)
    for output, *results in zip(node.outputs, then.outputs, otherwise.outputs, strict=True):
        first, second = (copy.input() if (copy := value.made_by("Identity")) else value for value in results)
        if first is second:
            patch.replace(output, first)
        elif first.const and second.const and first.graph is then and Content(first.const) == Content(second.const):
            patch.replace(output, first.const)
    return patch


@rule("If")
def drop_impossible_branch(node: Node) -> Patch | None:
    """If(c, a, b) = a, where a node of b cannot run on the shapes that it gets.

    Fixing an input's size can do that to a branch, and runtimes refuse to load it once its shapes are plain to see.
    Inputs that chose b still fail, at a Gather named `unsupported_branch`.
    """
    possible = [condition for condition in (True, False) if contradiction_in(_branch(node, condition)) is None]
    return _take_only_branch(node, possible[0]) if len(possible) == 1 else None


def _take_only_branch(node: Node, condition: bool) -> Patch:
    patch = Patch(node, f"takes the {'then' if condition else 'else'} branch, and fails on the other")
    results = patch.inline(_branch(node, condition))
    can_guard = all(value.dtype and has_common_type(value) for value in results)
    require(can_guard, "one branch cannot run, but inputs that choose it would no longer fail")
    # The index is 0 for the branch that stays, and out of range for the other.
    is_other = patch.op("Not", node.input()) if condition else node.input()
    index = patch.op("Cast", is_other, to=TensorProto.INT64)
    index = index if index.shape == () else patch.op("Squeeze", index)
    stacked = [patch.op("Unsqueeze", value, axes=[0]) for value in results]
    return patch.replace_each(node.outputs, [patch.op("Gather", x, index, name="unsupported_branch") for x in stacked])


@graph_rule
def drop_failing_branch(graph: Graph, context: Context[None]) -> Iterator[Patch | Refusal]:
    """If(c, a, b) = a, where b gives a later node a rank that makes it fail.

    PyTorch exports `squeeze` on a dynamic axis as such an If, and every rank after it is then unknown.
    """
    nodes = graph.nodes
    for position, node in enumerate(nodes):
        if node.op != "If" or not node.alive:
            continue
        pairs = zip(_branch(node, True).outputs, _branch(node, False).outputs, strict=True)
        if any(None not in (a.rank, b.rank) and a.rank != b.rank for a, b in pairs):
            later = nodes[position + 1 : position + 1 + _LOOKAHEAD]
            working = [condition for condition in (True, False) if not _leads_to_failure(node, condition, later)]
            if len(working) == 1:
                try:
                    yield (_take_branch if _tests_a_size(node) else _take_only_branch)(node, working[0])
                except Refusal as refusal:
                    yield refusal.at(node)


def _tests_a_size(node: Node) -> bool:
    """Whether an If only adapts to a shape, so that its other branch is no mode that a caller can ask for."""
    value = node.input()
    for _ in range(_CONDITION_STEPS):
        if value.made_by(*MEASURES):
            return True
        computed = [each for each in value.producer.reads() if each.const is None] if value.producer else []
        if len(computed) != 1:
            break
        [value] = computed
    return False


def _leads_to_failure(node: Node, condition: bool, later: Sequence[Node]) -> bool:
    """Follow one branch's results through a patch that is never applied, since a patch infers its nodes' shapes."""
    scratch = Patch(node)
    supposed = dict(zip(node.outputs, scratch.inline(_branch(node, condition)), strict=True))
    for reader in (each for each in later if each.alive):
        inputs = [value and supposed.get(value, value) for value in reader.inputs]
        if reader.op == "If" and inputs[0] and (taken := known_integer(inputs[0])) is not None:
            results = scratch.inline(_branch(reader, taken), captures=supposed)
            supposed.update(zip(reader.outputs, results, strict=True))
        elif inputs != reader.inputs and not reader.subgraphs:
            supposed.update(zip(reader.outputs, scratch.copy(reader, inputs).outputs, strict=True))
    return any(map(_has_wrong_rank, scratch.nodes))


def _has_wrong_rank(node: Node) -> bool:
    required = 3 if node.op in RECURRENT else 2 if node.op == "Gemm" and node.opset < 29 else None
    return required is not None and node.input().rank not in (None, required)


@rule("Loop")
def skip_empty_loop(node: Node) -> Patch | None:
    """A Loop that never runs gives its initial values, and empty scan outputs."""
    trips, condition = (None if value is None else known_integer(value) for value in node.inputs[:2])
    if condition != 0 and (trips is None or trips > 0):
        return None
    patch = Patch(node)
    initial = [node.input(index) for index in range(2, len(node.inputs))]
    [body] = node.subgraphs
    for index, output in enumerate(node.outputs):
        if index < len(initial):
            patch.replace(output, initial[index])
        elif output.uses:
            declared = body.output_infos[index + 1].type.tensor_type
            is_static = declared.HasField("shape") and all(dim.dim_value > 0 for dim in declared.shape.dim)
            require(is_static and declared.elem_type, "the shape of an empty scan output is up to the runtime")
            shape = [0, *(dim.dim_value for dim in declared.shape.dim)]
            patch.replace(output, np.empty(shape, numpy_dtype(declared.elem_type)))
    return patch


@rule("Loop")
def inline_single_iteration(node: Node) -> Patch | None:
    """A Loop that runs exactly once is its body."""
    limit, start = node.inputs[:2]
    [body] = node.subgraphs
    trips = None if limit is None else known_integer(limit)
    starts = (start is None or known_integer(start)) and (limit is None or (trips or 0) > 0)
    stops = trips == 1 or (start is not None and known_integer(body.outputs[0]) == 0)
    if not (starts and stops):
        return None
    patch = Patch(node)
    return patch.replace_each(node.outputs, unrolled(patch, node, 1))


FOLD_CONTROL_FLOW = Pass(
    name="fold-control-flow",
    summary="Resolve If, Loop, Sequence and Optional ops whose course is known before the model runs.",
    rules=[
        take_known_branch,
        merge_equal_branches,
        drop_impossible_branch,
        skip_empty_loop,
        inline_single_iteration,
        containers.pick_sequence_item,
        containers.count_sequence_items,
        containers.concat_sequence_items,
        containers.split_to_known_sequence,
        containers.decide_optional,
        containers.unwrap_optional,
        drop_failing_branch,
    ],
    helps="On scripted PyTorch models, which test ranks and sizes at run time and pass lists of tensors around.",
    example=("y = If(Equal(Size(Shape(x)), 2), then: Relu(x), else: Neg(x))", "y = Relu(x)"),
)
