"""What `special-stages` and `buffer-fusing` both do last: report their copies, and record their views."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from onnx import ModelProto

from optimizer.graph import Graph, Node
from optimizer.graph.proto.write import rename_shadowing_values
from optimizer.memory.dynamic import dynamic_inputs
from optimizer.memory.edges import is_marked_copy
from optimizer.memory.policies import find_views
from optimizer.memory.record import device_for, encode_views, read_record, write_record
from optimizer.memory.views import Views
from optimizer.rewrite import Context, Patch, Refusal, require
from optimizer.units import format_size


def views_under(policy: str, context: Context[Any]) -> Views:
    own = context.target.memory.policy
    require(own in ("cpu", policy), f"target {context.target.name} has the {own} memory policy; pass --target {policy}")
    return find_views(context.model, device_for(context.target, policy))


def record_views(policy: str, graph: Graph, context: Context[Any]) -> Iterator[Patch | Refusal]:
    if graph.owner is not None:
        return  # the main graph's record covers its subgraphs
    views = views_under(policy, context)
    if problem := dynamic_inputs(context.model):
        yield Refusal(f"views need fixed shapes, but {problem}")
    context.figures.update(views=len(views.links), **views.figures())
    reasons: dict[Node, list[str]] = {}
    for node, size, reason in views.remaining_copies():
        text = f"{format_size(size)}, {reason}" if is_marked_copy(node) else f"{format_size(size)} because {reason}"
        reasons.setdefault(node, []).append(text)
    for node, texts in reasons.items():
        yield Refusal(f"copies {'; '.join(texts)}", node)
    if encode_views(views) != read_record(context.model.header):
        note = f"{len(views.links)} views save copying {format_size(context.figures['bytes_saved'])}"
        yield Patch(graph, note).edit_header(partial(_write, graph, views))


def _write(graph: Graph, views: Views, header: ModelProto) -> None:
    rename_shadowing_values(graph)  # saving would, and the record has to use the names that are in the file
    write_record(header, encode_views(views))
