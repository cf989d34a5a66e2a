"""Moving Transposes across the ops between them, so that they cancel."""

import math
from collections.abc import Iterator, Sequence

from optimizer.graph import Graph, Node, Value
from optimizer.graph.dims import terms_of
from optimizer.ops.analyses.quantization import is_in_unit
from optimizer.ops.arguments import permutation, reduced_axes
from optimizer.ops.traits import REDUCTIONS, has_common_type
from optimizer.rewrite import Context, Pass, Patch, Refusal, graph_rule, require, rule

from ..facts import has_constant_operands, private_producer
from .relabel import copy_with_axes, data_inputs
from .transposes import inverse, transpose

_ASSUMED_SIZE = 64  # for a dynamic axis, when comparing how much data two sets of Transposes move
_MAX_LAYOUTS = 3  # tried for each region, which keeps the search linear


@graph_rule
def cancel_transposes(graph: Graph, context: Context[None]) -> Iterator[Patch | Refusal]:
    """f(Transpose(x), Transpose(y)) = Transpose(f(x, y)) for a connected region f, if fewer Transposes remain.

    f may hold elementwise ops, Pad, Slice, Concat, Split, reductions and Softmax.
    """
    # Whole regions come first. Where one does not pay, a stretch of it that has a single input still may.
    for joins_branches in (True, False):
        order = {node: index for index, node in enumerate(graph.nodes)}
        transposes = [node for node in order if node.op == "Transpose"]
        if len(transposes) < 2:
            return
        untried = set(order)
        for start in transposes:
            for seed in start.output.readers:
                if _take(seed, untried, joins_branches):
                    region = sorted(_take_region(seed, untried, joins_branches), key=order.__getitem__)
                    try:
                        if patch := _in_better_layout(region):
                            yield patch
                    except Refusal as refusal:
                        yield refusal.at(seed)


def _is_computed(value: Value) -> bool:
    return value.const is None and value.shape != ()


def _can_move(node: Node, joins_branches: bool) -> bool:
    data, rank = data_inputs(node), node.outputs[0].rank if node.outputs else None
    if not data or not rank or node.mark is not None or not all(map(has_common_type, (*data, node.output))):
        return False
    if node.unfamiliar or (node.model.is_quantized and is_in_unit(node)):
        return False
    computed = {value for value in data if _is_computed(value)}
    fits = all(value.rank == rank for value in computed)
    return fits and (joins_branches or len(computed) == 1)


def _take(node: Node, untried: set[Node], joins_branches: bool) -> bool:
    """Whether the node can join a region. Each is asked once, and only if a Transpose leads to it."""
    if node not in untried:
        return False
    untried.remove(node)
    return node.alive and _can_move(node, joins_branches)


def _take_region(seed: Node, untried: set[Node], joins_branches: bool) -> list[Node]:
    """The movable nodes that are connected to `seed` through one another."""
    region, seen = [seed], set()
    for node in region:
        for value in (*filter(_is_computed, data_inputs(node)), *node.outputs):
            if value in seen:
                continue
            seen.add(value)
            for other in (value.producer, *(reader for reader, _ in value.uses)):
                if other is None or other not in untried or not other.outputs:
                    continue
                fits = other is value.producer or value.rank == other.output.rank
                if fits and _take(other, untried, joins_branches):
                    region.append(other)
    return region


def _volume(value: Value) -> int:
    polynomials = (terms_of(dim).items() for dim in value.shape or ())
    return math.prod(abs(sum(factor * _ASSUMED_SIZE ** len(atoms) for atoms, factor in terms)) for terms in polynomials)


def _in_better_layout(region: list[Node]) -> Patch | None:
    inside = set(region)
    data = {value: None for node in region for value in data_inputs(node)}
    entries = [value for value in data if _is_computed(value) and value.producer not in inside]
    transposes = [node for value in entries if (node := value.made_by("Transpose"))]
    if any(node.input(0).producer in inside or node.input(0).made_by("Transpose") for node in transposes):
        return None  # it may read its own results in another layout
    perms = {permutation(node): None for node in transposes}
    for perm in list(perms)[:_MAX_LAYOUTS]:
        if _pays(region, inside, entries, perm):
            for value in data:
                if value.const is not None and value.const.size > 1:
                    require(all(reader in inside for reader, _ in value.uses), f"'{value.name}' is also read elsewhere")
            return _rebuild(region, inside, entries, perm)
    return None


def _leaving(value: Value, inside: set[Node]) -> tuple[list[Node], bool]:
    """The Transposes that read a value of the region, and whether anything else outside it does."""
    outside = [reader for reader in value.readers if reader not in inside]
    transposes = [reader for reader in outside if reader.op == "Transpose" and reader.graph is value.graph]
    return transposes, len(transposes) < len(outside)


def _pays(region: list[Node], inside: set[Node], entries: list[Value], perm: Sequence[int]) -> bool:
    """Whether fewer Transposes remain, and move no more data, when the region runs before `perm` instead of after."""
    removed, added = [], []
    for value in entries:
        producer = value.made_by("Transpose")
        if producer and all(reader in inside for reader, _ in value.uses):
            removed.append(value)
        if producer is None or permutation(producer) != perm:
            added.append(value)
    back = tuple(inverse(perm))
    for value in (value for node in region for value in node.outputs):
        transposes, has_others = _leaving(value, inside)
        removed += [value for node in transposes if permutation(node) == back]
        added += [value] * has_others
    return len(added) < len(removed) and sum(map(_volume, added)) <= sum(map(_volume, removed))


def _rebuild(region: list[Node], inside: set[Node], entries: list[Value], perm: Sequence[int]) -> Patch:
    patch, back = Patch(region[-1], f"across {len(region)} nodes"), inverse(perm)
    moved: dict[Value, Value] = {}
    for value in entries:
        producer = value.made_by("Transpose")
        source, first = (producer.input(0), permutation(producer)) if producer else (value, tuple(range(len(perm))))
        moved[value] = transpose(patch, source, [first[axis] for axis in back])
    for node in region:
        for value in data_inputs(node):
            if value not in moved:
                moved[value] = _transposed_constant(patch, value, back)
        data = [moved[value] for value in data_inputs(node)]
        results = copy_with_axes(patch, node, data, dict(enumerate(perm)), len(perm))
        moved.update(zip(node.outputs, results, strict=True))
        for value in node.outputs:
            transposes, has_others = _leaving(value, inside)
            patch.remove_unused(*transposes)
            for reader in transposes:
                merged = [perm[axis] for axis in permutation(reader)]
                patch.replace(reader.output, transpose(patch, moved[value], merged))
            if has_others:
                patch.replace(value, transpose(patch, moved[value], perm))
    return patch.remove_unused(*region)


def _transposed_constant(patch: Patch, value: Value, perm: Sequence[int]) -> Value:
    if value.const is None or value.const.size == 1:
        return value
    array = value.const.array()
    return patch.constant(array.reshape((1,) * (len(perm) - array.ndim) + array.shape).transpose(perm))


@rule(*REDUCTIONS)
def reduce_before_transpose(node: Node) -> Patch | None:
    """Reduce(Transpose(x)) = Reduce(x) over the matching axes, if the axes that remain keep their order."""
    inner = private_producer(node, 0, "Transpose")
    if inner is None or not has_constant_operands(node):
        return None
    perm, reduced = permutation(inner), reduced_axes(node)
    places = [axis for axis in range(len(perm)) if axis not in reduced]
    kept = [perm[axis] for axis in places]
    if kept != (places if node.attr("keepdims") else sorted(kept)):
        return None
    patch = Patch(node)
    [result] = copy_with_axes(patch, node, [inner.input(0)], dict(enumerate(perm)), len(perm))
    return patch.replace(node.output, result)


SINK_TRANSPOSES = Pass(
    name="sink-transposes",
    summary="Move Transposes across the ops between them, where fewer then remain.",
    rules=[reduce_before_transpose, cancel_transposes],
    helps="On models converted from a channels-last framework, which wrap each Conv in two Transposes.",
    example=("y = Transpose(Relu(Transpose(x, [0,2,3,1])), [0,3,1,2])", "y = Relu(x)"),
)
