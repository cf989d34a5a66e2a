"""Replacing nodes that read only constants with their results, where that does not grow the file."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from optimizer.graph import Graph, Node, Tensor, Value
from optimizer.graph.blobs import LARGE
from optimizer.graph.operands import constant_tensor
from optimizer.graph.schemas import find_schema
from optimizer.graph.tensor import byte_size
from optimizer.ops.analyses.quantization import QUANTIZATION
from optimizer.ops.cost import node_macs
from optimizer.ops.traits import MEASURES, is_deterministic
from optimizer.rewrite import ANY_FEATURE, Context, Pass, Patch, Refusal, Size, graph_rule, option, require, rule
from optimizer.units import format_size

from .folding.budget import Budget, budget_of
from .folding.evaluate import evaluate, with_numpy
from .folding.groups import Group, computable, connected_groups, result_bytes, without_expansions
from .folding.kernels import NATIVE_DTYPES, VIEWS, has_kernel

_FEW_ELEMENTS = 8  # up to here a narrow constant is a setting, not a quantized weight
_ATTEMPTS = 4  # how many layers of results are left to run time in search of a group that does not grow


@dataclass(frozen=True)
class Options:
    max_size: Size = option(Size(256 << 20), "The largest tensor that is computed, even as a step.", minimum=0)
    max_work: int = option(2_000_000_000, "The most elements and multiplications computed per model.", minimum=0)


@rule()
def fold_small_node(node: Node, context: Context[Options]) -> Patch | None:
    """op(constants) = its result, for a small and exact result that takes no more room than what it replaces."""
    for value in node.inputs:
        if value is not None and value.const is None and value not in value.graph.initializers:
            return None
    if not node.inputs or not _is_candidate(node):
        return None
    inputs = [constant_tensor(value) for value in node.reads()]
    if node.op == "Identity":
        return Patch(node).replace(node.output, node.input())
    reads_values = node.op not in VIEWS | MEASURES
    sizes = [*(tensor.nbytes for tensor in inputs), *(result_bytes(value) or 0 for value in node.outputs)]
    if not has_kernel(node) or (reads_values and max(sizes) >= LARGE) or (group := Group([node])).growth > 0:
        return None
    try:
        _check_foldable(node, context)
    except Refusal:
        return None  # fold-regions meets the node too, and says why
    outcome = with_numpy(group)
    return None if isinstance(outcome, Refusal) else _replacement(group, outcome, budget_of(context))


@graph_rule
def fold_regions(graph: Graph, context: Context[Options]) -> Iterator[Patch | Refusal]:
    """f(g(constants)) = its result, however large g's is, as long as the file does not grow."""
    foldable: dict[Node, None] = {}
    for node in graph.nodes:
        is_constant = all(value is None or value.const or value.producer in foldable for value in node.inputs)
        if is_constant and _is_candidate(node) and not (node.op == "Identity" and node.input().const):
            try:
                _check_foldable(node, context)
                foldable[node] = None
            except Refusal as refusal:
                yield refusal.at(node)
    if foldable:
        yield from _fold(list(foldable), context)


def _fold(nodes: list[Node], context: Context[Options]) -> Iterator[Patch | Refusal]:
    budget = budget_of(context)
    chosen: list[Group] = []
    for _ in range(_ATTEMPTS):
        nodes, expansions = without_expansions(nodes, budget.portion)
        yield from (_growth_refusal(Group([node])) for node in expansions if computable([node]))
        groups = connected_groups(nodes := computable(nodes))
        growing = [group for group in groups if group.growth > 0 and not group.copied_weight()]
        accepted = [group for group in groups if group.growth <= 0] + budget.affordable(growing)
        budget.growth += sum(max(group.growth, 0) for group in accepted)
        chosen += accepted
        settled = {node for group in accepted for node in group.nodes}
        for group in groups:
            if group.nodes[0] not in settled:
                yield _growth_refusal(group)
                settled.update(value.producer for value in group.results if value.producer)
        nodes = computable(node for node in nodes if node not in settled)
    yield from _compute(chosen, budget, context)


def _compute(groups: Sequence[Group], budget: Budget, context: Context[Options]) -> Iterator[Patch | Refusal]:
    within_limit = []
    for group in groups:
        budget.growth -= max(group.growth, 0)  # it was set aside, and is charged when the group is replaced
        work = sum(map(_work, group.nodes))
        if budget.work + work <= context.options.max_work:
            budget.work += work
            within_limit.append(group)
        else:
            reason = f"its {work:,} operations would pass the limit on folding; raise fold-constants:max-work"
            yield Refusal(reason, group.nodes[-1])
    for group, outcome in evaluate(within_limit, context.runtime):
        if isinstance(outcome, Refusal):
            assert outcome.node is not None
            budget.failures[outcome.node.output.name] = outcome.reason
            yield outcome
        else:
            yield _replacement(group, outcome, budget)


def _replacement(group: Group, results: dict[Value, Tensor], budget: Budget) -> Patch:
    budget.growth += group.growth
    patch = Patch(group.nodes[-1], f"{len(group.nodes)} nodes" if len(group.nodes) > 1 else "")
    for value, tensor in results.items():
        patch.replace(value, tensor)
    return patch.allow(ANY_FEATURE)  # onnxruntime computes whatever our own kernels were not written for


def _is_candidate(node: Node) -> bool:
    if node.op == "Constant" or node.subgraphs or node.mark or find_schema(node.op, node.opset) is None:
        return False
    return all(value.container is None for value in node.outputs) and any(value.uses for value in node.outputs)


def _check_foldable(node: Node, context: Context[Options]) -> None:
    options = context.options
    require(is_deterministic(node), "its result is random")
    require(not _dequantizes(node), "folding it would store a quantized weight in a wider type")
    require(node.op not in QUANTIZATION, "runtimes look for it to tell that a layer is quantized")
    if failure := budget_of(context).failures.get(node.output.name):
        raise Refusal(failure)
    for value in node.outputs:
        if not value.name:
            continue
        size = result_bytes(value)
        if size is None or value.dtype == TensorProto.STRING:
            raise Refusal("the size of its result is not known in advance")
        require(has_kernel(node) or value.dtype in NATIVE_DTYPES, "onnxruntime cannot hand over results of its type")
        if size > options.max_size and node.op not in VIEWS:
            limit = format_size(options.max_size)
            raise Refusal(f"its result of {format_size(size)} is past the limit of {limit} (fold-constants:max-size)")


def _dequantizes(node: Node) -> bool:
    if node.op not in ("Cast", "CastLike"):
        return node.op == "DequantizeLinear"
    source, result = node.input(), node.output
    if source.dtype == TensorProto.BOOL or not result.dtype or math.prod(source.static_shape or ()) <= _FEW_ELEMENTS:
        return False
    return byte_size(source.dtype, 8) < min(byte_size(result.dtype, 8), byte_size(TensorProto.FLOAT, 8))


def _work(node: Node) -> int:
    if node.op in VIEWS:
        return 0
    elements = sum(math.prod(value.static_shape or ()) for value in (*node.reads(), *node.outputs))
    if macs := node_macs(node):
        return elements + macs
    if node.op == "Einsum":  # at worst, every combination of the operands' elements
        return elements + math.prod(math.prod(value.static_shape or ()) for value in node.reads())
    return elements * math.prod(node.attr("kernel_shape", ()))


def _growth_refusal(group: Group) -> Refusal:
    if weight := group.copied_weight():
        return Refusal(f"folding it would store a second copy of the tied weight '{weight.name}'", group.nodes[-1])
    return Refusal(f"folding it would grow the file by {format_size(group.growth)}", group.nodes[-1])


FOLD_CONSTANTS = Pass(
    name="fold-constants",
    summary="Compute ahead of time what depends only on constants, without growing the file.",
    rules=[fold_small_node, fold_regions],
    options=Options,
    helps=(
        "Always. Quantized weights stay quantized, tied weights stay tied and random ops stay. "
        "All folds together add at most 3.4 KB or 0.75% of the weights, whichever is more."
    ),
    example=("y = MatMul(x, Transpose(W))", "y = MatMul(x, Wt)"),
)
