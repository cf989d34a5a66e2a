"""What a graph's ops demand of the sizes of its inputs, and sizes that meet those demands."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from optimizer.graph import Dim, Graph, Node
from optimizer.graph.dims import Expr, depends_on_data, evaluate
from optimizer.inputs.axes import Axes, Sizes
from optimizer.ops.traits import BROADCASTING, POOLS, RECURRENT, RESHAPES

WINDOWED = POOLS | {"Conv", "ConvInteger", "ConvTranspose", "QLinearConv", "SpaceToDepth", "STFT"}
_CHANNEL_AXES = {
    **dict.fromkeys(("BatchNormalization", "Conv", "ConvTranspose", "InstanceNormalization"), 1),
    **dict.fromkeys(RECURRENT, -1),
}
_SCANNED = (*range(2, 600), *range(640, 4097, 64), 16000)
_MAX_STEPS = 32
"""Each step of a repair reads every equation, so a model with very many gets a partial repair."""


class _Equation(NamedTuple):
    left: Dim
    right: Dim
    broadcasts: bool = False
    """Whether `left` may be 1 instead."""

    def holds(self, sizes: Mapping[str, int], may_be_empty: bool = False) -> bool:
        left = evaluate(self.left, sizes)
        if left is None or left < (0 if may_be_empty else 1):
            return False
        return left == evaluate(self.right, sizes) or (self.broadcasts and left == 1)


class Equations:
    def __init__(self, graph: Graph, nodes: Iterable[Node], axes: Axes) -> None:
        self._axes = axes
        inferred = (
            _Equation(*pair)
            for value in graph.required_inputs
            for pair in zip(axes.shapes[value.name] or (), value.shape or (), strict=False)
            if pair[0] != pair[1]
        )
        demanded = (equation for node in nodes for equation in _equations(node))
        self._all = [each for each in dict.fromkeys((*inferred, *demanded)) if _is_open(each.left, each.right)]

    def hold(self, sizes: Sizes) -> bool:
        return next(self._broken(sizes), None) is None

    def repaired(self, sizes: Sizes, pinned: Collection[str]) -> Sizes:
        """Mend broken equations one by one, for as long as that leaves fewer."""
        broken = list(self._broken(sizes))
        for _ in range(_MAX_STEPS):
            candidates = (each for equation in broken[:3] for each in self._mend(equation, sizes, pinned))
            mended = ((each, list(self._broken(each))) for each in candidates)
            better = next(((each, rest) for each, rest in mended if len(rest) < len(broken)), None)
            if better is None:
                break
            sizes, broken = better
        return sizes

    def tied(self, sizes: Sizes, axis: str, size: int, others: Collection[str]) -> list[str] | None:
        """The axis and those of `others` that must take a new size with it. None if that is not enough."""
        moved = [axis]
        for _ in range(_MAX_STEPS):
            equation = next(self._broken(sizes | dict.fromkeys(moved, size)), None)
            if equation is None:
                return moved
            more = [own for own in self._symbols(equation) if own in others and own not in moved]
            if not more:
                break
            moved += more
        return None

    def _symbols(self, equation: _Equation) -> list[str]:
        return list(dict.fromkeys([*self._axes.symbols(equation.left), *self._axes.symbols(equation.right)]))

    def _broken(self, sizes: Sizes) -> Iterator[_Equation]:
        resolved, may_be_empty = self._axes.resolved(sizes), 0 in sizes.values()
        return (equation for equation in self._all if not equation.holds(resolved, may_be_empty))

    def _mend(self, equation: _Equation, sizes: Sizes, pinned: Collection[str]) -> Iterator[Sizes]:
        """Change one of the equation's sizes, all of them alike, or one axis alone. 1 comes last: it hides faults."""
        axes, may_be_empty = self._axes, 0 in sizes.values()
        involved = {*axes.names(equation.left), *axes.names(equation.right)}
        names = [name for name in reversed(axes.members) if name in involved and name not in pinned]
        together = [[name] for name in names] + ([names] if len(names) > 1 else [])
        apart = [[own] for own in self._symbols(equation) if axes.has_namesakes(own) and own not in pinned]
        scanned = {*_SCANNED, *(side for side in equation[:2] if isinstance(side, int) and side > 1)}
        for groups, numbers in ((together, scanned), (apart, scanned), (together, (1,))):
            for group in groups:
                old = sizes.get(group[0]) or axes.resolved(sizes)[group[0]]
                nearest = sorted(numbers, key=lambda new: max(new / max(old, 1), old / new))
                candidates = (sizes | dict.fromkeys(group, number) for number in nearest)
                mended = (each for each in candidates if equation.holds(axes.resolved(each), may_be_empty))
                yield from itertools.islice(mended, 3)


def _is_open(*dims: Dim) -> bool:
    return any(isinstance(dim, Expr) for dim in dims) and not any(map(depends_on_data, dims))


def _equations(node: Node) -> Iterator[_Equation]:
    result = node.output.shape if node.outputs else None
    if result is None:
        return
    shapes = [value.shape for value in node.inputs if value is not None and value.shape is not None]
    yield from _demands_of_weights(node)
    if node.op in BROADCASTING:
        for shape in shapes:
            pairs = zip(shape[::-1], result[::-1], strict=False)
            yield from (_Equation(a, b, True) for a, b in pairs if a not in (b, 1))
    elif node.op == "Concat" and result:
        joined = node.attr("axis", 1) % len(result)
        for shape in shapes:
            by_axis = enumerate(zip(shape, result, strict=False))
            yield from (_Equation(a, b) for axis, (a, b) in by_axis if a != b and axis != joined)
    elif node.op in RESHAPES and (source := node.input(0).shape) is not None:
        if (before := math.prod(source)) != (after := math.prod(result)):
            yield _Equation(before, after)
    elif node.op in ("Gemm", "MatMul") and len(shapes) > 1 and shapes[0] and shapes[1]:
        yield _Equation(shapes[0][0 if node.attr("transA") else -1], shapes[1][-2:][-1 if node.attr("transB") else 0])
    elif node.op == "Split" and shapes and all(value.shape for value in node.outputs):
        axis = node.attr("axis", 0)
        if -len(result) <= axis < len(result) == len(shapes[0]):
            yield _Equation(shapes[0][axis], sum((value.shape or ())[axis] for value in node.outputs))
    elif node.op in WINDOWED:
        yield from (_Equation(dim, dim) for dim in result)


def _demands_of_weights(node: Node) -> Iterator[_Equation]:
    """Some exporters leave even the channels dynamic."""
    if node.op not in _CHANNEL_AXES or len(node.inputs) < 2 or not (weights := node.inputs[1]):
        return
    shape, axis = node.input(0).shape or (), _CHANNEL_AXES[node.op]
    if len(shape) > 1 and weights.shape:
        is_conv = node.op == "Conv" and len(weights.shape) > 1
        yield _Equation(shape[axis], weights.shape[1] * node.attr("group") if is_conv else weights.shape[min(axis, 0)])
