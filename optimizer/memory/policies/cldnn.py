"""The clDNN policy: three sweeps, for Concat, crop and Reshape. None touches a graph output."""

from optimizer.graph import Value
from optimizer.memory.edges import Edge
from optimizer.memory.layout import shape_of
from optimizer.memory.views import Views
from optimizer.ops.arguments import axis_of
from optimizer.ops.traits import ELEMENTWISE, GLOBAL_POOLS, POOLS

_STRIDED_WRITERS = (
    ELEMENTWISE
    | POOLS
    | GLOBAL_POOLS
    | {"BatchNormalization", "Concat", "Conv", "ConvTranspose", "Resize", "Slice", "Split", "Upsample"}
    | {"DepthToSpace", "DequantizeLinear", "QuantizeLinear"}
)


def choose_views(views: Views) -> None:
    for node, edges in views.edges.items():
        if node.op == "Concat":
            _concat_in_place(views, edges)
        elif node.op == "Pad":
            views.copies[edges[0]] = "clDNN does not pad in place"
    for edge in views.all_edges():
        if edge.kind == "crop":
            _crop_in_place(views, edge)
    for edge in views.all_edges():
        if edge.kind == "reshape":
            views.share(edge)


def _concat_in_place(views: Views, edges: list[Edge]) -> None:
    reasons = (_why_not_in_concat(views, edge) for edge in edges)
    if reason := next(filter(None, reasons), None):
        views.copies.update(dict.fromkeys(edges, reason))
    else:
        for edge in edges:
            views.link(edge.source, edge.result, edge.starts)


def _why_not_in_concat(views: Views, edge: Edge) -> str | None:
    concat, source = edge.node, edge.source
    if edge.result in views.external:
        return f"'{edge.result.name}' is a graph output"
    if reason := views.obstacle(edge) or views.why_not_child(source):
        return reason
    producer = source.producer
    if producer is None or producer.op not in _STRIDED_WRITERS:
        return f"'{source.name}' comes from {producer.op if producer else 'outside'}, which cannot write strided output"
    others = [reader for reader, slot in source.uses if reader is not concat or slot != edge.slot]
    if concat in others:
        return f"'{source.name}' occurs twice, and can lie in one place only"
    if any(reader.op == "Concat" for reader in others):
        return f"'{source.name}' also goes into another Concat"
    if len(set(others)) > 1:
        return f"'{source.name}' has more than one other reader"
    is_nested = producer.op == "Concat" and views.edges[producer][0] not in views.copies
    if is_nested and axis_of(producer) != axis_of(concat):
        return f"'{source.name}' is a Concat in place on another axis"
    return None


def _crop_in_place(views: Views, edge: Edge) -> None:
    sizes = zip(shape_of(edge.source), shape_of(edge.result), strict=True)
    if any(before != after for axis, (before, after) in enumerate(sizes) if axis != 1):
        views.copies[edge] = "it does not cut on channels alone"
    elif _only_feeds_internal_concat(views, edge.result):
        views.copies[edge] = f"'{edge.result.name}' only feeds a Concat, so it is written there"
    else:
        views.share(edge)


def _only_feeds_internal_concat(views: Views, value: Value) -> bool:
    reader = value.only_reader
    return reader is not None and reader.op == "Concat" and reader.output not in views.external
