"""Doing an op's work at a lower rank, with the neighbouring axes that it treats alike merged into one.

The Reshapes that this leaves at the high rank then meet each other, and merge.
"""

import math
from collections.abc import Hashable, Sequence
from itertools import groupby

from optimizer.graph import Dim, Node, Value
from optimizer.graph.operands import known_shape
from optimizer.ops.arguments import axis_of, permutation, ranges_of, reduced_axes
from optimizer.ops.traits import BROADCASTING, REDUCTIONS, UNARY
from optimizer.rewrite import Context, Patch, require, rule
from optimizer.targets.objections import RANK, lacks

from .speller import Options

_ALONG_ONE_AXIS = ("Concat", "Gather", "LogSoftmax", "Softmax", "Split")


@rule(*sorted(UNARY | BROADCASTING | REDUCTIONS), *_ALONG_ONE_AXIS, "MatMul", "Slice", "Transpose")
def merge_axes(node: Node, context: Context[Options]) -> Patch | None:
    """f(x) = Reshape(f(x with the axes merged that f treats alike)), where x is above the target's rank."""
    if f"{RANK} of {node.op}" not in lacks(node, context.target) or node.opset < 7:
        return None
    patch, limit = Patch(node), context.target.limits.max_rank or 0
    results = [_transposed(patch, node, limit)] if node.op == "Transpose" else _on_merged_axes(patch, node)
    worked_on = [value for each in patch.nodes if each.op != "Reshape" for value in (*each.reads(), *each.outputs)]
    require(all((value.rank or 0) <= limit for value in worked_on), f"it treats more than {limit} of its axes apart")
    return patch.replace_each(
        node.outputs, [patch.reshape(new, known_shape(old)) for old, new in zip(node.outputs, results, strict=True)]
    )


def _runs(kinds: Sequence[Hashable]) -> list[list[int]]:
    """The axes, grouped into neighbours of one kind. One of kind None has size 1, and joins any."""
    axes = [axis for axis, kind in enumerate(kinds) if kind is not None]
    return [list(run) for _, run in groupby(axes, kinds.__getitem__)] or [[0]]


def _merged(shape: Sequence[Dim], runs: list[list[int]]) -> list[Dim]:
    return [math.prod(shape[axis] for axis in run) for run in runs]


def _on_merged_axes(patch: Patch, node: Node) -> list[Value]:
    is_joint = node.op in BROADCASTING or node.op in ("Concat", "MatMul")
    data = node.reads() if is_joint else [node.input()]
    rank = max(len(known_shape(value)) for value in data)
    require(node.op != "MatMul" or all(value.rank != 1 for value in data), "it multiplies by a vector")
    shapes = [(1,) * (rank - len(known_shape(value))) + known_shape(value) for value in data]
    special = _special_axes(node, rank)
    kinds: list[Hashable] = []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        is_alike = len(set(sizes) - {1}) <= 1  # of two unrelated dynamic sizes, either may be the one that broadcasts
        ones = tuple(size == 1 for size in sizes)
        kinds.append(special.get(axis, None if all(ones) else ones if is_alike else axis))
    runs = _runs(kinds)
    place = {axis: index for index, run in enumerate(runs) for axis in run}
    inputs: list[Value | None] = [
        value if value.shape == () else patch.reshape(value, _merged(shape, runs))
        for value, shape in zip(data, shapes, strict=True)
    ]
    inputs += node.inputs[len(data) :]
    if node.op == "Slice":
        ranges = ranges_of(node)
        starts, ends, steps = zip(*ranges.values(), strict=True) if ranges else ((), (), ())
        return patch.copy(
            node, inputs[:1], starts=starts, ends=ends, axes=[place[x] for x in ranges], steps=steps
        ).outputs
    if node.op in REDUCTIONS:
        return patch.copy(node, inputs, axes=sorted({place[axis] for axis in special})).outputs
    if node.op == "Gather":
        inputs[1] = patch.reshape(node.input(1), [math.prod(known_shape(node.input(1)))])
    return patch.copy(node, inputs, axis=place[min(special)] if node.op in _ALONG_ONE_AXIS else None).outputs


def _special_axes(node: Node, rank: int) -> dict[int, Hashable]:
    """The axes along which the node does not work element by element, each with its kind."""
    if node.op in REDUCTIONS:
        require(axes := reduced_axes(node), "it reduces no axis")
        return dict.fromkeys(axes, "reduced")
    if node.op.endswith("Softmax") and node.opset < 13:
        return dict.fromkeys(range(axis_of(node), rank), "reduced")
    if node.op in _ALONG_ONE_AXIS:
        return {axis_of(node): "axis"}
    apart = ranges_of(node) if node.op == "Slice" else (rank - 2, rank - 1) if node.op == "MatMul" else ()
    return {axis: axis for axis in apart}


def _transposed(patch: Patch, node: Node, limit: int) -> Value:
    """If merging axes is not enough, it brings one block of axes to its place at a time, which takes rank 4."""
    x, shape = node.input(), known_shape(node.input())
    wanted = [axis for axis in permutation(node) if shape[axis] != 1]
    current = sorted(wanted)
    while current != wanted:
        blocks = _blocks(current, wanted)
        order = sorted(range(len(blocks)), key=lambda index: wanted.index(blocks[index][0]))
        if len(blocks) > limit:
            done = next(index for index, source in enumerate(order) if source != index)
            cuts = blocks[:done], blocks[done : order[done]], [blocks[order[done]]], blocks[order[done] + 1 :]
            blocks = [[axis for block in cut for axis in block] for cut in cuts if cut]
            first = int(done > 0)
            order = [*range(first), first + 1, first, *range(first + 2, len(blocks))]
        x = patch.op("Transpose", patch.reshape(x, _merged(shape, blocks)), perm=order)
        current = [axis for index in order for axis in blocks[index]]
    return x if wanted != sorted(wanted) else patch.reshape(x, [math.prod(shape)])


def _blocks(current: list[int], wanted: list[int]) -> list[list[int]]:
    """The runs of axes that are neighbours in both orders."""
    runs = groupby(enumerate(current), lambda pair: wanted.index(pair[1]) - pair[0])
    return [[axis for _, axis in run] for _, run in runs]
