"""Storing equal weights once, and computing equal results once."""

from collections import ChainMap, Counter
from collections.abc import Hashable, Iterator

from optimizer.graph import Graph, Node, Value
from optimizer.ops.analyses.quantization import is_inside_unit
from optimizer.ops.analyses.sameness import Content, node_key
from optimizer.ops.traits import is_deterministic
from optimizer.rewrite import ANY_FEATURE, Context, Pass, Patch, graph_rule

_SMALL_BYTES = 1024
_Scope = dict[Hashable, Node]


@graph_rule
def merge_equal_weights(graph: Graph, context: Context[None]) -> Iterator[Patch]:
    """Two constants of the same type, shape and bits are one."""
    if graph.owner is None:
        kinds = Counter((value.dtype, value.shape) for each in graph.graphs() for value in _constants(each))
        yield from _merge_weights(graph, ChainMap(), {kind for kind, count in kinds.items() if count > 1})


def _constants(graph: Graph) -> list[Value]:
    made = [node.output for node in graph.nodes if node.op == "Constant" and not node.mark]
    return [value for value in (*graph.initializers, *made) if value.const is not None and value.uses]


def _merge_weights(graph: Graph, visible: ChainMap[Content, Value], repeated: set[Hashable]) -> Iterator[Patch]:
    patch = Patch(graph)
    for value in _constants(graph):
        assert value.const is not None
        is_small = value.const.nbytes < _SMALL_BYTES
        if (value.dtype, value.shape) in repeated and not (is_small and value.is_output) and not is_inside_unit(value):
            # Shape inference reads axes and sizes only from a graph's own constants, so small ones stay in theirs.
            first = (visible.maps[0] if is_small else visible).setdefault(Content(value.const), value)
            if first is not value:
                patch.replace(value, first)
    patch.note = f"{len(patch.replacements)} constants"
    yield patch
    for subgraph in [subgraph for node in graph.nodes for subgraph in node.subgraphs]:
        yield from _merge_weights(subgraph, visible.new_child(), repeated)


@graph_rule
def merge_equal_nodes(graph: Graph, context: Context[None]) -> Iterator[Patch]:
    """f(x) = f(x), for an op f that is known not to be random."""
    if graph.owner is None:
        yield from _merge_nodes(graph, [], {})


def _merge_nodes(
    graph: Graph, outer_scopes: list[_Scope], unkeyed: dict[Hashable, list[tuple[Node, _Scope]]]
) -> Iterator[Patch]:
    """Most nodes are the only ones with their op and variable inputs, so a key is made only when a second appears."""
    seen: _Scope = {}
    scopes = [*outer_scopes, seen]
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            yield from _merge_nodes(subgraph, scopes, unkeyed)
        sketch = node.op, frozenset([value for value in node.inputs if value is not None and value.const is None])
        if sketch not in unkeyed:
            unkeyed[sketch] = [(node, seen)]
            continue
        if unkeyed[sketch]:
            earlier, its_scope = unkeyed[sketch].pop()
            if _is_mergeable(earlier):
                its_scope[node_key(earlier, {})] = earlier
        if not _is_mergeable(node):
            continue
        key = node_key(node, {})
        for scope in scopes:
            if (first := scope.get(key)) is not None and first.alive:
                yield Patch(node, f"same as '{first.label}'").replace_node(node, first).allow(ANY_FEATURE)
                break
        else:
            seen[key] = node


def _is_mergeable(node: Node) -> bool:
    if not node.alive or node.op == "Constant" or (node.op == "Identity" and node.output.is_output):
        return False
    return not (node.model.has_marks and node.mark) and is_deterministic(node)


MERGE_DUPLICATES = Pass(
    name="merge-duplicates",
    summary="Store equal weights once and compute equal results once.",
    rules=[merge_equal_weights, merge_equal_nodes],
    helps="On exported models, which repeat shape arithmetic, masks and constants in every layer.",
    example=("y = Mul(Add(a, b), Add(b, a))", "s = Add(a, b); y = Mul(s, s)"),
)
