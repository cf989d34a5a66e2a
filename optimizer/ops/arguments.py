"""What a node's arguments mean, whichever opset spells them: axes, bounds, pads, orders and Reshape targets.

An argument counts as known if it is constant or follows from shapes. Each function raises `Refusal` where it is not.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

from optimizer.graph import Array, Dim, Graph, Node, Refusal, Shape, require
from optimizer.graph.operands import known_shape
from optimizer.graph.refusal import Contradiction
from optimizer.ops.elements import dims_operand, numbers_operand
from optimizer.ops.floors import are_positive, larger

OPEN_ENDS = (2**31 - 1, 2**63 - 1)
"""What exporters write for "to the end", and runtimes read as that."""
TO_THE_END = OPEN_ENDS[0]


def checked_axis(axis: int, rank: int | None) -> int:
    """The axis counted from the front."""
    if rank is None:
        require(axis >= 0, "it counts axes from the end of a tensor of unknown rank")
        return axis
    if not -rank <= axis < rank:
        raise Contradiction(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def positive_axes(axes: Iterable[int], rank: int | None) -> list[int]:
    return [checked_axis(axis, rank) for axis in axes]


def axis_of(node: Node) -> int:
    """The `axis` attribute, counted from the front of the first input."""
    return checked_axis(node.attr("axis", 1 if node.op == "Concat" else 0), node.input(0).rank)


def listed_axes(reduction: Node) -> Sequence[int] | None:
    """The axes of a reduction or global pool as it states them. None stands for all."""
    if reduction.op.startswith("Global"):
        return range(2, len(known_shape(reduction.input())))
    return numbers_operand(reduction, "axes") or (() if reduction.attrs.get("noop_with_empty_axes") else None)


def reduced_axes(reduction: Node) -> list[int]:
    axes, rank = listed_axes(reduction), len(known_shape(reduction.input()))
    return list(range(rank)) if axes is None else sorted(set(positive_axes(axes, rank)))


def permutation(transpose: Node) -> tuple[int, ...]:
    return tuple(transpose.attrs.get("perm") or reversed(range(len(known_shape(transpose.input())))))


def pad_amounts(pad: Node) -> list[tuple[Dim, Dim]]:
    """What a Pad adds before and after each axis of its input."""
    pads, axes = dims_operand(pad, "pads"), numbers_operand(pad, "axes")
    if pads is None or len(pads) % 2:
        raise Refusal("its pads are malformed")
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    if axes is None:
        return pairs
    rank = len(known_shape(pad.input()))
    by_axis = dict(zip(positive_axes(axes, rank), pairs, strict=False))
    require(len(by_axis) == len(pairs) == len(axes), "its pads are malformed")
    return [by_axis.get(axis, (0, 0)) for axis in range(rank)]


def pads_of(pad: Node) -> list[tuple[int, int]]:
    """The same, if they are numbers."""
    numbers_operand(pad, "pads")
    return cast("list[tuple[int, int]]", pad_amounts(pad))


def pads_operand(pairs: list[tuple[int, int]]) -> list[int]:
    return [begin for begin, _ in pairs] + [end for _, end in pairs]


class AxisSlice(NamedTuple):
    axis: int
    start: Dim
    end: Dim
    step: Dim

    @property
    def is_disputed(self) -> bool:
        """Going backwards to an open end means "to the start" in some runtimes, and nothing in the standard."""
        return isinstance(self.step, int) and self.step < 0 and self.end in OPEN_ENDS

    def indices(self, size: int) -> range | None:
        """The indices that are taken, if the bounds are numbers on which runtimes agree."""
        _, start, end, step = self
        if isinstance(start, int) and isinstance(end, int) and isinstance(step, int) and not self.is_disputed:
            return IndexRange(start, end, step).indices(size)
        return None


class IndexRange(NamedTuple):
    start: int
    end: int
    step: int = 1

    def indices(self, size: int) -> range:
        return range(size)[max(self.start, -size) : self.end : self.step]

    def keeps_all(self, size: Dim | None) -> bool:
        if self.step > 0 and isinstance(size, int):
            return len(self.indices(size)) == size
        return self.start == 0 and self.end >= TO_THE_END and self.step == 1


def axis_slices(node: Node) -> list[AxisSlice]:
    """What a Slice takes of each axis that it lists."""
    starts, ends = dims_operand(node, "starts") or (), dims_operand(node, "ends") or ()
    axes = positive_axes(numbers_operand(node, "axes") or range(len(starts)), node.input().rank)
    steps = dims_operand(node, "steps") or (1,) * len(starts)
    require(len(set(axes)) == len(axes) == len(starts) == len(ends) == len(steps), "its bounds are malformed")
    require(0 not in steps, "its step is 0")
    return list(map(AxisSlice, axes, starts, ends, steps))


def ranges_of(node: Node, but_whole: bool = True) -> dict[int, IndexRange]:
    """The same by axis, if the bounds are numbers. With `but_whole`, the axes that keep everything are left out."""
    for name in ("starts", "ends", "steps"):
        numbers_operand(node, name)
    ranges = {axis: IndexRange(*cast("list[int]", bounds)) for axis, *bounds in axis_slices(node)}
    sizes = dict(enumerate(node.input().shape or ()))
    return {axis: each for axis, each in ranges.items() if not (but_whole and each.keeps_all(sizes.get(axis)))}


def sliced(node: Node, array: Array) -> Array:
    """What a Slice takes of these elements of its input."""
    index = [slice(None)] * array.ndim
    for part in axis_slices(node):
        require(not part.is_disputed, "runtimes disagree on a backward Slice to the end")
        if (taken := part.indices(array.shape[part.axis])) is None:
            raise Refusal("its bounds are unknown")
        index[part.axis] = slice(taken.start, None if taken.stop < 0 else taken.stop, taken.step)
    return array[tuple(index)]


def split_sizes(node: Node, size: Dim) -> Shape:
    if sizes := dims_operand(node, "split"):
        return tuple(larger(node.graph, each, 0) for each in sizes)
    count = len(node.outputs)
    if "num_outputs" not in node.attrs:
        return (size // count,) * count
    chunk = (size + count - 1) // count
    return (chunk,) * (count - 1) + (size - chunk * (count - 1),)


def reshape_target(source: Shape | None, shape: Sequence[Dim], graph: Graph | None) -> list[int]:
    """The constant that makes a Reshape give `shape` at every size: 0 copies the size of an axis, and -1 infers one.

    Without a graph to prove it in, the sizes are taken not to be 0.
    """
    old = dict(enumerate(source or ()))
    target = [
        dim if isinstance(dim, int) and dim > 0 else 0 if old.get(i) == dim else -1 for i, dim in enumerate(shape)
    ]
    require(target.count(-1) <= 1, "more than one of its sizes is dynamic and differs from the input's")
    if graph and -1 in target:
        others = (dim for dim, item in zip(shape, target, strict=True) if item != -1)
        require(are_positive(graph, others), "-1 cannot stand beside a size that may be 0")
    return target
