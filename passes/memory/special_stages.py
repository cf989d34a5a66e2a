"""`special-stages`: turning the VPU's data movement into views, with a marked copy wherever one cannot be."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from optimizer.graph import Graph, Node, Value
from optimizer.memory.edges import Edge, is_marked_copy
from optimizer.memory.layout import is_contiguous, shape_of
from optimizer.memory.policies.vpu import OPTIONAL
from optimizer.memory.views import Views
from optimizer.ops.analyses.sameness import node_key
from optimizer.ops.traits import RESHAPES
from optimizer.rewrite import Context, Pass, Patch, Refusal, graph_rule, option
from optimizer.targets.hardware import is_hardware_op

from .recording import record_views, views_under

_STAGES = RESHAPES | {"Concat", "Pad", "Slice", "Split"}


@dataclass(frozen=True)
class Options:
    eliminate: bool = option(True, "Leave out an optional copy if its whole parent fits in CMX.")


@graph_rule
def merge_equal_pads(graph: Graph, context: Context[Options]) -> Iterator[Patch]:
    """Equal Pads of one tensor are one Pad, and so are equal Expands."""
    seen: dict[Hashable, Node] = {}
    for node in graph.nodes:
        if node.op in ("Pad", "Expand") and node.alive:
            first = seen.setdefault(node_key(node, {}), node)
            if first is not node and not node.output.is_output:
                yield Patch(node).replace_node(node, first)


@graph_rule
def insert_stage_copies(graph: Graph, context: Context[Options]) -> Iterator[Patch]:
    """x = Identity(x). Where a tensor cannot be a view, a marked copy of it is one."""
    if graph.owner is not None:
        return  # the main graph's analysis covers its subgraphs
    views = views_under("vpu", context)
    stages = [(node, _wanted_copies(views, edges, context.options)) for node, edges in views.edges.items()]
    for node, copies in stages:
        if copies and node.alive:
            insert = _copy_results if _copies_result(views, next(iter(copies))) else _copy_sources
            if patch := insert(node, copies):
                yield patch


@graph_rule
def record_stage_views(graph: Graph, context: Context[Options]) -> Iterator[Patch | Refusal]:
    """Record the views in the model's metadata."""
    return record_views("vpu", graph, context)


def _wanted_copies(views: Views, edges: list[Edge], options: Options) -> dict[Edge, str]:
    copies = {}
    for edge in edges:
        # No copy would help a node that no policy can make a view of, and shape arithmetic is not run on the device.
        is_hopeless = views.obstacle(edge) and (edge.kind != "join" or edge.starts is None)
        if edge.node.op not in _STAGES or is_hopeless or edge.result.data is not None:
            continue
        if reason := views.copies.get(edge):
            copies[edge] = reason if edge in views.optional else f"required copy: {reason}"
        elif not options.eliminate and edge.kind == "join" and is_hardware_op(edge.source.producer, views.target):
            copies[edge] = f"{OPTIONAL}'{edge.source.name}' comes from a hardware op"
    return copies


def _copies_result(views: Views, edge: Edge) -> bool:
    """A Reshape's copy goes after it if the result's rows are padded, and else before it."""
    if edge.kind == "reshape":
        return not is_contiguous(shape_of(edge.result), views.root_strides(edge.result), views.element(edge.result))
    return edge.kind == "crop"


def _copy_sources(node: Node, copies: dict[Edge, str]) -> Patch | None:
    patch, inputs = Patch(node, "; ".join(copies.values())), list(node.inputs)
    for edge, reason in copies.items():
        source = node.input(edge.slot)
        if not (is_marked_copy(source.producer) and len(source.uses) == 1):
            inputs[edge.slot] = _marked_copy(patch, source, edge, reason)
    return patch.replace_node(node, patch.copy(node, inputs)) if patch.nodes else None


def _copy_results(node: Node, copies: dict[Edge, str]) -> Patch | None:
    copies = {edge: reason for edge, reason in copies.items() if not is_marked_copy(edge.result.only_reader)}
    if not copies:
        return None
    patch = Patch(node, "; ".join(copies.values()))
    stage = patch.copy(node)
    patch.replace_node(node, stage)
    for edge, reason in copies.items():
        patch.replace(edge.result, _marked_copy(patch, stage.outputs[edge.slot], edge, reason))
    return patch


def _marked_copy(patch: Patch, value: Value, edge: Edge, reason: str) -> Value:
    return patch.mark(patch.op("Identity", value, name=f"{edge.node.label}@copy={edge.slot}"), reason)


SPECIAL_STAGES = Pass(
    name="special-stages",
    summary="Make Concat, Pad, Split, Slice and Reshape views, with a marked copy wherever a tensor cannot be one.",
    rules=[merge_equal_pads, insert_stage_copies, record_stage_views],
    options=Options,
    origin="OpenVINO VPU, processSpecialStages and eliminateCopyStages",
    helps="When the runtime follows the memory plan, and its kernels take strided tensors.",
    differences=(
        "Pads are merged only if their offsets are equal too. ONNX cannot express a view, so the views go into the "
        "model's metadata and the memory plan, and a copy is a marked Identity."
    ),
    example=(
        "y = Concat(Conv(x), b, b, x)",
        "y = Concat(Identity(Conv(x)), b, Identity(b), Identity(x))",
    ),
)
