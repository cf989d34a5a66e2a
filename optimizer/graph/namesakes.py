"""Sizes of the inputs that share a name without being proven equal, such as the lengths of a query and a document.

onnxruntime shares buffers and fuses ops where sizes have the same name, and goes wrong when they then differ. Any
rewrite can bring that about. It prefers a declared name to an inferred one, so inner tensors get names that are true.
"""

from functools import cache

from onnx import GraphProto, ValueInfoProto, helper

from optimizer.graph.dim_order import arguments
from optimizer.graph.dims import Dim, Expr, depends_on_data, from_atom, leaves
from optimizer.graph.from_proto import subgraph_protos
from optimizer.graph.ir import Graph, Node, Value
from optimizer.graph.names import Names


def declared_names(value: Value) -> list[str]:
    """What a graph's input or output calls each of its axes. Empty for any other value."""
    graph = value.graph
    info = graph.output_infos[graph.outputs.index(value)] if value.is_output else graph.inputs.get(value)
    return _size_names(info) if info is not None else []


def declare_namesakes_apart(graph: Graph, proto: GraphProto) -> None:
    """In `proto`, the written main graph."""
    groups: dict[str, set[Dim]] = {}
    for value, info in graph.inputs.items():
        for name, size in zip(_size_names(info), value.shape or (), strict=False):
            if name and isinstance(size, Expr):
                groups.setdefault(name, set()).add(size)
    if claims := {size: name for name, sizes in groups.items() if len(sizes) > 1 for size in sizes}:
        _Renaming(graph, claims).declare(graph, proto)


def _size_names(info: ValueInfoProto) -> list[str]:
    return [dim.dim_param for dim in info.type.tensor_type.shape.dim]


class _Renaming:
    def __init__(self, graph: Graph, claims: dict[Dim, str]) -> None:
        self._claims = claims
        """The namesakes, each with the name that it shares."""
        self._shared = set(claims.values())
        self._names = Names()
        for each in graph.graphs():
            for info in (*each.inputs.values(), *each.output_infos, *each.value_infos.values()):
                self._names.taken.update(_size_names(info))
        self._own_name = cache(self._new_name)

    def declare(self, graph: Graph, proto: GraphProto) -> None:
        declared = {info.name: info for info in proto.value_info}
        bodies = (body for node in proto.node for body in subgraph_protos(node))
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                self.declare(subgraph, next(bodies))
            for value in node.outputs:
                if value.name in declared:
                    self._rename(declared[value.name], value)
                elif value.name and value.dtype and self._takes_shared_name(node, value):
                    proto.value_info.append(helper.make_tensor_value_info(value.name, value.dtype, self._sizes(value)))

    def _rename(self, info: ValueInfoProto, value: Value) -> None:
        dims = info.type.tensor_type.shape.dim
        for dim, size in zip(dims, value.shape or (0,) * len(dims), strict=False):
            is_shared = dim.dim_param in self._shared
            if dim.dim_param and (is_shared or not depends_on_data(size)) and (name := self._own_name(size)):
                dim.dim_param = name
            elif is_shared:
                dim.ClearField("dim_param")

    def _takes_shared_name(self, node: Node, value: Value) -> bool:
        """Only there is a name added. More would let onnxruntime fuse further ops, which is slower on a CPU."""
        if value.shape is None or value.is_output:
            return False
        is_entry = bool(node.subgraphs) or any(self._shared.intersection(declared_names(each)) for each in node.reads())
        return is_entry and any(self._sizes(value))

    def _sizes(self, value: Value) -> list[str | None]:
        return list(map(self._own_name, value.shape or ()))

    def _new_name(self, size: Dim) -> str | None:
        if not depends_on_data(size) and self._claims.keys().isdisjoint(map(from_atom, leaves(size))):
            return None
        claim = self._claims.get(arguments("broadcast", size)[0])
        return self._names.fresh(claim if isinstance(claim, str) and claim.isidentifier() else "size")
