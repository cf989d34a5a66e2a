"""The one place where a graph changes: names, outputs, captures, use lists and dead nodes are all settled here."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from optimizer.graph import Graph, Node, Shape, Value, require
from optimizer.graph.ir import SINK, standard_opset
from optimizer.graph.proto.read import connect
from optimizer.ops.analyses.effect import Effect, Redirection
from optimizer.rewrite.guards import Wishes, check_effect
from optimizer.rewrite.patch import Patch
from optimizer.shapes import assume_filled


class FaultyPatchError(Exception):
    """A rule proposed a replacement that cannot equal the old value."""


class Change(NamedTuple):
    """What applying a patch did."""

    added: list[Node]
    removed: list[Node]
    replaced: list[tuple[Value, Value]]
    readers: list[Node]
    """The old nodes that now read another value."""


def apply(patch: Patch, mark: str | None = None, wishes: Wishes | None = None) -> Change | None:
    """Carry out a patch, or return None if it would change nothing. A refusal leaves the graph as it was.

    With `mark`, new nodes that have none get it. Without, a patch that would remove a marked node is refused.
    """
    graph, model = patch.graph, patch.graph.model
    redirections = [*_plan_redirections(patch)]
    added, constants = _needed(patch, [redirection.new for redirection in redirections])
    unused = [item for item in patch.unused if _is_removable(item)]
    reorders = patch.order is not None and list(patch.order) != graph.nodes
    if not (redirections or unused or reorders or patch.header_edits):
        return None
    check_effect(patch, Effect(model, redirections, added, unused), mark is not None, wishes)

    model.changed = True
    for value, shape in patch.claimed_shapes.items():
        value.shape = shape
    for node in added:
        if mark is not None and node.mark is None:
            patch.mark(node, mark)
        model.has_marks |= node.mark is not None
        node.position = patch.anchor.position if patch.anchor else len(graph.members)
        graph.members[node] = None
        _attach(node)
    graph.initializers.update((value, patch.constants[value]) for value in constants)
    readers = [node for redirection in redirections for node in _redirect(redirection)]
    removed = _remove_dead([*unused, *(redirection.old for redirection in redirections)])
    _name(patch, redirections, added, constants)
    for position, node in enumerate(patch.order or ()):
        node.position = position
    for edit in patch.header_edits:
        edit(model.header)
        model.opset = standard_opset(model.header)
    graph.forget_order()
    if patch.filled:
        assume_filled(model, patch.filled)
    return Change(added, removed, list({old: new for old, new, _ in redirections}.items()), readers)


def _plan_redirections(patch: Patch) -> Iterator[Redirection]:
    """An output keeps its name, so its replacement has to be free to take it, or else goes through an Identity."""
    for value, shape in patch.claimed_shapes.items():
        _check_same_shape(value, shape)
    for old, new, uses in patch.rewirings:
        _check_same_type(old, new)
        yield Redirection(old, new, uses)
    promised: set[Value] = set()
    for old, new in patch.replacements.items():
        if old is new:
            continue
        _check_same_type(old, new)
        sink = old.graph.sink
        inner = [use for use in old.uses if use[0] is not sink]
        as_output = [use for use in old.uses if use[0] is sink and not old.is_input]
        if as_output and (new.graph is not old.graph or new.is_input or new.is_output or new in promised):
            identity = old.made_by("Identity")
            if identity is None or identity.inputs[0] is not new:
                require(old.graph is patch.graph, f"'{old.name}' is an output of another graph")
                yield Redirection(old, patch.op("Identity", new), as_output)
        elif as_output:
            promised.add(new)
            inner += as_output
        if inner:
            yield Redirection(old, new, inner)


def _check_same_type(old: Value, new: Value) -> None:
    if old.dtype and new.dtype and old.dtype != new.dtype:
        raise FaultyPatchError(f"the patch would change the type of '{old.name}'")
    _check_same_shape(old, new.shape)


def _check_same_shape(old: Value, shape: Shape | None) -> None:
    if old.shape is None or shape is None or old.shape == shape:
        return
    pairs = zip(old.shape, shape, strict=False)
    if old.rank != len(shape) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise FaultyPatchError(f"the patch would change the shape of '{old.name}' from {old.shape} to {shape}")


def _needed(patch: Patch, roots: list[Value]) -> tuple[list[Node], list[Value]]:
    """The patch's nodes and constants that the replacements depend on."""
    wanted = set(roots)
    nodes = []
    for node in reversed(patch.nodes):
        if not wanted.isdisjoint(node.outputs):
            nodes.append(node)
            wanted.update(node.reads())
    return nodes[::-1], [value for value in patch.constants if value in wanted]


def _is_removable(item: Node | Value) -> bool:
    if isinstance(item, Node):
        return item.alive and not any(value.uses for value in item.outputs)
    # Before IR version 4, initializers were listed as inputs without being part of the interface.
    is_interface = item.is_input and (item.const is None or item.graph.owner is not None)
    is_stored = item in item.graph.initializers
    return not item.uses and is_stored and not is_interface and item.name not in item.graph.annotations


def _with_nested(node: Node) -> Iterator[Node]:
    yield node
    for subgraph in node.subgraphs:
        for inner in (*subgraph.members, subgraph.sink):
            yield from _with_nested(inner)


def _attach(node: Node) -> None:
    for each in _with_nested(node):
        connect(each, each.inputs)
        each.model.rewired += [(each, index) for index in range(len(each.inputs))]


def _redirect(redirection: Redirection) -> list[Node]:
    old, new, uses = redirection
    if new.const is None and new.producer is not None and not new.uses:
        _inherit_facts(old, new)
    informative = new.const is not None or (new.shape, new.data, new.dtype) != (old.shape, old.data, old.dtype)
    old.graph.model.rewired += uses
    for node, index in uses:
        del old.uses[node, index]
        new.uses[node, index] = None
        node.inputs[index] = new
        if informative:
            mark_stale(node)
    for graph in {node.graph: None for node, _ in uses}:
        _forget_order_between(graph, old.graph)
    return [node for node, _ in uses if node.op != SINK]


def mark_stale(reader: Node) -> None:
    """Have a node inferred again. For a subgraph's sink that is the node that owns the subgraph."""
    node = reader.graph.owner if reader.op == SINK else reader
    if node is not None:
        node.stale = True


def _forget_order_between(inner: Graph, outer: Graph) -> None:
    inner.forget_order()
    while inner is not outer and inner.owner is not None:
        inner = inner.owner.graph
        inner.forget_order()


def _inherit_facts(old: Value, new: Value) -> None:
    """The two are equal, and the old one's symbols are those that the rest of the graph knows."""
    new.dtype = new.dtype or old.dtype
    if new.data is None:
        new.data = old.data
    if new.shape is None or old.shape is None:
        new.shape = old.shape if new.shape is None else new.shape
    else:
        new.shape = tuple(b if isinstance(b, int) else a for a, b in zip(old.shape, new.shape, strict=True))


def _remove_dead(candidates: Iterable[Node | Value]) -> list[Node]:
    removed = []
    pending = list(candidates)
    while pending:
        candidate = pending.pop()
        item = candidate.producer or candidate if isinstance(candidate, Value) else candidate
        if not _is_removable(item):
            continue
        if isinstance(item, Value):
            del item.graph.initializers[item]
            item.graph.inputs.pop(item, None)
            continue
        removed.append(item)
        del item.graph.members[item]
        item.graph.forget_order()
        item.model.node_names.taken.discard(item.name)
        for node in _with_nested(item):
            node.alive = False
            for index, value in enumerate(node.inputs):
                if value is not None:
                    del value.uses[node, index]
                    if not value.uses:
                        pending.append(value)
    return removed


def _name(patch: Patch, redirections: list[Redirection], added: list[Node], constants: list[Value]) -> None:
    """A new value takes the name of the one that it replaces, so that users can still find their tensors."""
    model = patch.graph.model
    stem = patch.anchor.label.partition("@")[0] if patch.anchor else "opt"
    unnamed = dict.fromkeys([*constants, *(value for node in added for value in node.outputs if value.name)])
    outputs = {old: new for old, new, uses in redirections if uses[-1][0] is old.graph.sink}
    others = {old: new for old, new, _ in redirections if old not in outputs}
    for old, new in (outputs | others).items():
        lives_on = old.producer.alive if old.producer else old in old.graph.initializers or old.is_input
        if old in outputs or (new in unnamed and not lives_on):
            new.name = old.name
            unnamed.pop(new, None)
            if lives_on:
                old.name = model.value_names.fresh(old.name)
    for node in added:
        if node not in patch.inlined:
            node.name = model.node_names.fresh(node.name or f"{stem}@{node.op}")
        elif node.name:
            node.name = model.node_names.carry_out(node.name)
    for value in unnamed:
        if value in patch.inlined:
            value.name = model.value_names.carry_out(patch.inlined[value])
        else:
            value.name = model.value_names.fresh(f"{value.producer.name}_out" if value.producer else f"{stem}@const")
