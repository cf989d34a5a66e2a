"""Sizes of the inputs that share a name without being proven equal, such as the lengths of a query and a document.

onnxruntime shares buffers and fuses ops where sizes have the same name, and goes wrong when they then differ. Any
rewrite can bring that about. It prefers a declared name to an inferred one, so inner tensors get names that are true.
"""

from functools import cache

from onnx import GraphProto, ValueInfoProto, helper

from optimizer.graph.dims import Dim, Expr, depends_on_data, from_atom, leaves, unknown
from optimizer.graph.dims.order import arguments
from optimizer.graph.ir import Graph, Node, Value
from optimizer.graph.names import Names
from optimizer.graph.proto.declarations import innermost
from optimizer.graph.proto.read import subgraph_protos

_UNBINDING = "unk__"
"""tract takes a name with this start for any size. It refuses any other that differs from the name it infers."""


def declared_names(value: Value) -> list[str]:
    """What a graph's input or output calls each of its axes. Empty for any other value."""
    info = value.declaration if value.is_input or value.is_output else None
    return _size_names(info) if info is not None else []


def shared_names(graph: Graph) -> dict[str, list[Dim]]:
    """Each name that the main graph's inputs give to several sizes, with those sizes in order."""
    groups: dict[str, dict[Dim, None]] = {}
    for value, info in graph.inputs.items():
        for axis, name in enumerate(_size_names(info)):
            # The tensors in a sequence need not even agree with each other.
            sizes = (unknown(), unknown()) if value.container is not None else (value.shape or ())[axis : axis + 1]
            groups.setdefault(name, {}).update((size, None) for size in sizes if isinstance(size, Expr))
    return {name: list(sizes) for name, sizes in groups.items() if name and len(sizes) > 1}


def declare_namesakes_apart(graph: Graph, proto: GraphProto) -> None:
    """In `proto`, the written main graph."""
    if shared := shared_names(graph):
        _Renaming(graph, shared).declare(graph, proto)


def _size_names(info: ValueInfoProto) -> list[str]:
    return [dim.dim_param for dim in innermost(info.type).tensor_type.shape.dim]


class _Renaming:
    def __init__(self, graph: Graph, shared: dict[str, list[Dim]]) -> None:
        self._claims = {size: name for name, sizes in shared.items() for size in sizes}
        self._shared = set(shared)
        self._names = Names()
        for each in graph.graphs():
            for info in (*each.inputs.values(), *each.output_infos, *each.value_infos.values()):
                self._names.taken.update(_size_names(info))
        self._own_name = cache(self._new_name)
        self._has_shared_name = cache(lambda value: not self._shared.isdisjoint(declared_names(value)))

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
        is_entry = bool(node.subgraphs) or any(
            each.container is not None or self._has_shared_name(each) for each in node.reads()
        )
        return is_entry and any(self._sizes(value))

    def _sizes(self, value: Value) -> list[str | None]:
        return list(map(self._own_name, value.shape or ()))

    def _new_name(self, size: Dim) -> str | None:
        if not depends_on_data(size) and self._claims.keys().isdisjoint(map(from_atom, leaves(size))):
            return None
        claim = self._claims.get(arguments("broadcast", size)[0])
        return self._names.fresh(_UNBINDING + (claim if isinstance(claim, str) and claim.isidentifier() else "size"))
