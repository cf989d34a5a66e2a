"""The VPU policy: strided views in execution order, as far as the stride demands of hardware ops allow."""

from optimizer.graph import Value
from optimizer.memory.edges import Edge
from optimizer.memory.liveness import Block, LiveBytes
from optimizer.memory.views import Views
from optimizer.targets.hardware import is_hardware_op

OPTIONAL = "optional copy: "


def choose_views(views: Views) -> None:
    cmx = _Cmx(views, _note_demands(views))
    for edges in views.edges.values():
        optional: dict[Value, Edge] = {}
        for edge in edges:
            if edge.kind == "reshape":
                views.share_reshape(edge)
            elif edge.kind == "join" and edge.source in views.fast and not _is_required(views, edge, optional):
                optional[edge.source] = edge
            elif edge not in views.copies:
                views.share(edge)
        if optional:
            _eliminate_copies(views, list(optional.values()), cmx)
    # A parent that was found to fit is placed before the rest, or else it might fit no longer.
    views.fast = dict.fromkeys(cmx.parents) | views.fast


def _note_demands(views: Views) -> list[Value]:
    """Note what each op demands of strides, and return the results of hardware ops."""
    planned = views.lifetimes.first
    for node in views.lifetimes.steps:
        if is_hardware_op(node, views.target):
            for value in (node.input(), node.output):
                if value in planned:
                    views.demand_aligned_rows(value)
            if node.output in planned:
                views.fast[node.output] = None
    for edge in views.all_edges():
        if edge.kind == "reshape" and not edge.obstacle:
            views.demand_compact(edge.source)
            views.demand_compact(edge.result)
    return [value for value in views.fast if value not in views.external]


def _is_required(views: Views, edge: Edge, optional: dict[Value, Edge]) -> bool:
    reason = views.obstacle(edge) or views.why_not_linked(edge.source, edge.result, edge.starts)
    if not reason and edge.source in optional:
        reason = f"'{edge.source.name}' occurs twice, and can lie in one place only"
    if reason:
        views.copies[edge] = reason
    return bool(reason)


def _eliminate_copies(views: Views, edges: list[Edge], cmx: "_Cmx") -> None:
    whole = edges[0].result
    if whole in views.external:
        reason = f"'{whole.name}' is a graph output, which is never in CMX"
    elif not cmx.try_to_hold(whole, edges):
        reason = f"'{whole.name}' does not fit in CMX"
    else:
        for edge in edges:
            views.link(edge.source, whole, edge.starts)
        return
    views.copies.update(dict.fromkeys(edges, OPTIONAL + reason))
    views.optional.update(edges)


class _Cmx:
    """A tentative allocation of the fast memory."""

    def __init__(self, views: Views, results: list[Value]) -> None:
        self._views = views
        self._load = LiveBytes(len(views.lifetimes.steps))
        self._held: dict[Value, Block] = {}
        self.parents: list[Value] = []
        for value in results:
            block = views.lifetimes.first[value], views.lifetimes.last[value], views.root_size(value)
            if self._load.change_within([block], views.memory.cmx_bytes):
                self._held[value] = block

    def try_to_hold(self, whole: Value, optional: list[Edge]) -> bool:
        """Hold the parent in place of its parts, from the first that is written to the last that is read."""
        views, times = self._views, self._views.lifetimes
        parts = [edge.source for edge in views.edges[optional[0].node] if edge not in views.copies]
        first, last = min(times.first[part] for part in parts), max(times.last[each] for each in (whole, *parts))
        freed = [(block[0], block[1], -block[2]) for part in parts if (block := self._held.get(part))]
        block = first, last, views.root_size(whole)
        if not self._load.change_within([*freed, block], views.memory.cmx_bytes):
            return False
        self._held[whole] = block
        self.parents.append(whole)
        return True
