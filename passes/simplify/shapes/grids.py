"""Gathers and scatters whose indices only enumerate a box of the tensor, so that the indices need not be computed."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from optimizer.graph import Dim, Graph, Node, Shape, Value
from optimizer.ops.analyses.effect import Effect, Redirection
from optimizer.ops.arguments import OPEN_ENDS
from optimizer.ops.floors import are_positive, ordered
from optimizer.ops.traits import RESHAPES
from optimizer.rewrite import Context, Patch, Refusal, graph_rule, require
from optimizer.rewrite.reshapes import reshape_to

from .ramps import NoRamp, Ramp, RampReader

_MAX_RESHAPES = 4


class Box(NamedTuple):
    """source[start : start + length] along each axis."""

    source: Value
    starts: tuple[int, ...]
    lengths: Shape
    counters: dict[Dim, Value]

    @property
    def cut_axes(self) -> list[int]:
        sizes = self.source.shape or ()
        return [axis for axis, size in enumerate(sizes) if (self.starts[axis], self.lengths[axis]) != (0, size)]


@graph_rule
def slice_instead_of_index_grid(graph: Graph, context: Context[Any]) -> Iterator[Patch | Refusal]:
    """GatherND(x, the indices of x[:, a:b]) = x[:, a:b], and ScatterND there is Concat(x[:, :a], updates, x[:, b:])."""
    if graph.model.opset < 11:
        return
    waiting: list[Node] = []
    has_changed = False
    for node in [node for node in graph.nodes if node.op in _REWRITES and node.mark is None]:
        if not node.alive:
            continue
        try:
            patch = _patch_for(Patch(node), [node])
        except NoRamp:
            continue
        except Refusal as refusal:
            yield refusal.at(node)
            continue
        if _saving(patch) >= 0:
            has_changed = True
            yield patch
        else:
            waiting.append(node)
    # Nodes that share their indices free them only together.
    if len(waiting) > 1 and not has_changed and _saving(patch := _patch_for(Patch(graph), waiting)) >= 0:
        yield patch
    else:
        yield from (Refusal("slicing would take more nodes than its indices do", node) for node in waiting)


def _patch_for(patch: Patch, nodes: Sequence[Node]) -> Patch:
    for node in nodes:
        patch.replace(node.output, _REWRITES[node.op](patch, node))
    return patch


def _saving(patch: Patch) -> int:
    """How many more nodes the patch frees than it adds."""
    replaced = {old.producer for old in patch.replacements}
    redirections = [
        Redirection(old, new, [use for use in old.uses if use[0] not in replaced])
        for old, new in patch.replacements.items()
    ]
    freed = Effect(patch.graph.model, redirections, patch.nodes, []).dead
    identities = sum(old.is_output and new.producer not in patch.nodes for old, new in patch.replacements.items())
    return sum(node.op != "Constant" for node in freed) - len(patch.nodes) - identities


def _current(patch: Patch, value: Value) -> Value:
    return patch.replacements.get(value, value)


def _gather_nd(patch: Patch, node: Node) -> Value:
    if node.attr("batch_dims"):
        raise NoRamp
    return reshape_to(patch, _sliced(patch, _indexed_box(node)), node.output.shape)


def _gather_flattened(patch: Patch, node: Node) -> Value:
    """Gather(Flatten(x), i * columns + j), which is how x[i, j] is exported without GatherND."""
    flat, indices = node.input(0), node.input(1)
    if node.attr("axis") != 0 or indices.const is not None or not flat.shape or set(flat.shape[1:]) - {1}:
        raise NoRamp
    source = flat
    for _ in range(_MAX_RESHAPES):
        source = reshape.input() if (reshape := source.made_by(*RESHAPES)) else source
    reader, shape = RampReader(), source.shape
    offset, steps = reader.read(indices)
    if not shape or offset != 0:
        raise NoRamp
    strides = [0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)]
    if any(step != 0 and strides.count(step) != 1 for step in steps):
        raise NoRamp
    columns = [Ramp(0, tuple(int(step == stride != 0) for step in steps)) for stride in strides]
    box = _box(node, source, columns, indices.shape or (), reader)
    # Too long a row would run on into the next. That fails only if there is no next row.
    if not all(ordered(node.graph, box.lengths[axis], shape[axis]) for axis in box.cut_axes[1:]):
        raise NoRamp
    return reshape_to(patch, _sliced(patch, box), node.output.shape)


def _scatter_nd(patch: Patch, node: Node) -> Value:
    if node.attr("reduction", "none") != "none":
        raise NoRamp
    box = _indexed_box(node)
    require(len(box.cut_axes) <= 1, "it writes to a part of more than one axis")
    source, updates = _current(patch, box.source), reshape_to(patch, _current(patch, node.input(2)), box.lengths)
    if not box.cut_axes:
        return updates
    [axis] = box.cut_axes
    start, end, parts = box.starts[axis], box.starts[axis] + box.lengths[axis], [updates]
    if not isinstance(end, int):
        raise Refusal("the part that it writes to has a dynamic size")
    if start:
        parts.insert(0, patch.op("Slice", source, starts=[0], ends=[start], axes=[axis]))
    if end != (box.source.shape or ())[axis]:
        parts.append(patch.op("Slice", source, starts=[end], ends=[OPEN_ENDS[-1]], axes=[axis]))
    return patch.op("Concat", *parts, axis=axis)


def _indexed_box(node: Node) -> Box:
    reader, indices = RampReader(), node.input(1)
    return _box(node, node.input(0), reader.columns(indices), (indices.shape or ())[:-1], reader)


def _box(node: Node, source: Value, columns: Sequence[Ramp], grid: Shape, reader: RampReader) -> Box:
    """The part of `source` whose elements the columns list, each once and in order, over the axes of `grid`."""
    sizes = source.shape
    if sizes is None or len(columns) > len(sizes):
        raise NoRamp
    unvisited = [axis for axis, size in enumerate(grid) if size != 1]
    starts, lengths = [0] * len(sizes), list(sizes)
    for index, (offset, steps) in enumerate(columns):
        moving = [axis for axis, step in enumerate(steps) if step != 0]
        if moving and (moving != unvisited[:1] or steps[moving[0]] != 1):
            raise NoRamp
        if isinstance(offset, int) and offset < 0 and not moving:
            offset += sizes[index]
        if not isinstance(offset, int) or offset < 0:
            raise NoRamp
        starts[index], lengths[index] = offset, grid[unvisited.pop(0)] if moving else 1
    if unvisited:
        raise NoRamp
    box = Box(source, tuple(starts), tuple(lengths), reader.counters)
    for axis in box.cut_axes:  # an index out of range fails, unless the grid is empty
        others = [length for each, length in enumerate(lengths[: len(columns)]) if each != axis or starts[axis]]
        fits = ordered(node.graph, starts[axis] + lengths[axis], sizes[axis])
        require(fits or are_positive(node.graph, others), "its indices may be out of range")
    return box


def _sliced(patch: Patch, box: Box) -> Value:
    source, axes = _current(patch, box.source), box.cut_axes
    if not axes:
        return source
    ends = [box.starts[axis] + box.lengths[axis] for axis in axes]
    starts = [box.starts[axis] for axis in axes]
    if all(isinstance(end, int) for end in ends):
        result = patch.op("Slice", source, starts=starts, ends=ends, axes=axes)
    else:
        require(len(ends) == 1 and ends[0] in box.counters, "the part that it reads has a dynamic size")
        result = patch.op("Slice", source, starts=starts, ends=patch.op("Shape", box.counters[ends[0]]), axes=axes)
    patch.claim_shape(result, box.lengths)  # a Slice may end past its input, but there the old node would fail
    return result


_REWRITES: dict[str, Callable[[Patch, Node], Value]] = {
    "Gather": _gather_flattened,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
}
