"""Choosing sizes for dynamic dimensions: small, different from each other, and ones that the graph allows."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

from optimizer.graph import Dim, Node, Shape, Value
from optimizer.graph.dims import Expr, depends_on_data, evaluate, symbols
from optimizer.graph.traits import BROADCASTING, POOLS, RESHAPES

Sizes: TypeAlias = dict[str, int]

_WINDOWED = POOLS | {"Conv", "ConvInteger", "QLinearConv", "SpaceToDepth", "STFT"}
_BATCHES = (2, 1, 1, 3)
_LENGTHS = ((7, 5, 9, 11, 6), (12, 4, 3, 8, 10), (1, 1, 1, 1, 1), (17, 19, 13, 2, 23))
_SHORT_LENGTHS = ((4, 3, 5), (3, 5, 2), (1, 1, 1), (6, 2, 3))
CHEAP_WORK = 40_000_000
_HEAVY_WORK = 250_000_000
_LADDER = (32, 64, 48, 256, 512, 128, 224, 16, 8, 4, 1024, 4096, 16000, 3, 2, 1)
_SCANNED = (*range(2, 600), *range(640, 4097, 64), 16000)
_FAR = 1 << 14
_ASSUMED_SIZE = 200
"""Of a dimension that depends on data, in the estimate of work."""


class _Equation(NamedTuple):
    left: Dim
    right: Dim
    broadcasts: bool = False
    """Whether `left` may be 1 instead."""

    def holds(self, sizes: Sizes) -> bool:
        left = evaluate(self.left, sizes)
        return (
            left is not None and left > 0 and (left == evaluate(self.right, sizes) or (self.broadcasts and left == 1))
        )


class SizeSearch:
    """Reads the graph once, when it is made."""

    def __init__(self, inputs: list[Value], nodes: list[Node]) -> None:
        self._names = list(
            dict.fromkeys(name for value in inputs for dim in value.shape or () for name in symbols(dim))
        )
        self._batches = {
            name for value in inputs if (value.rank or 0) > 1 for name in symbols((value.shape or (0,))[0])
        }
        self._strides = _strides(nodes, self._names)
        self._last = {name for value in inputs if value.shape for name in symbols(value.shape[-1])}
        outermost = [node for node in nodes if node.graph.owner is None]
        equations = dict.fromkeys(equation for node in outermost for equation in _equations(node))
        self._equations = [each for each in equations if _is_open(each.left, each.right)]
        self._costs: Counter[Shape] = Counter()
        self._fixed_cost = 5000 * len(nodes)
        for node in nodes:
            self._note_cost(node)
        self._totals = {name: dim for name, dim in _totals(inputs, nodes).items() if name not in self._strides}
        self._lengths: tuple[tuple[int, ...], ...] = _LENGTHS
        self._batch_sizes = _BATCHES
        work = self.work(next(self._guesses(0)))
        if work > _HEAVY_WORK:
            self._lengths = _SHORT_LENGTHS
        if work > CHEAP_WORK and not self.has_lengths:  # the first run is the one that may be repeated or waited for
            self._batch_sizes = (1, 2, 1, 3)

    @property
    def is_dynamic(self) -> bool:
        return bool(self._names)

    @property
    def has_lengths(self) -> bool:
        """Whether any size but a batch's is dynamic."""
        return not self._batches.issuperset(self._names)

    def work(self, sizes: Sizes) -> int:
        """A rough count of the nanoseconds that one run takes. Unlike a clock, it is the same every time."""
        return self._fixed_cost + sum(
            weight * math.prod(abs(evaluate(dim, sizes) or _ASSUMED_SIZE) for dim in shape)
            for shape, weight in self._costs.items()
        )

    def candidates(self, turn: int, pinned: Mapping[str, int]) -> Iterator[Sizes]:
        """Sizes to try, the most promising first. Each `turn` starts from other ones."""
        free = [name for name in self._names if name not in pinned]
        seen: list[Sizes] = []
        guessed: list[Sizes] = []
        doubtful = []
        for index, guess in enumerate(self._guesses(turn)):
            if guess in guessed:
                continue
            guessed.append(guess)
            sizes = self._repaired({**guess, **pinned}, free) if index < 5 else {**guess, **pinned}
            if sizes not in seen and (not seen or self.work(sizes) < 4 * self.work(seen[0]) + 8 * _HEAVY_WORK):
                seen.append(sizes)
                if self._broken(sizes):
                    doubtful.append(sizes)
                else:
                    yield sizes
        yield from doubtful

    def nearby(self, sizes: Sizes, pinned: Mapping[str, int]) -> Iterator[Sizes]:
        """Small steps away from sizes that work: another batch, then half and twice the length."""
        free = [name for name in self._names if name not in pinned]
        batches = {sizes[name] for name in free if name in self._batches}
        steps = [{name: 1 if sizes[name] > 1 else 2 for name in free if sizes[name] in batches}]
        steps += [
            {name: max(int(sizes[name] * by), 1) for name in free if sizes[name] not in batches} for by in (0.5, 2)
        ]
        return (sizes | step for step in steps if step and not self._broken(sizes | step))

    def stretched(self, sizes: Sizes, length: int, pinned: Mapping[str, int]) -> Sizes:
        """With every dimension but the batch at least `length` long."""
        free = [name for name in self._names if name not in pinned]
        longer = {name: 1 if name in self._batches else max(length, sizes[name]) for name in free}
        return self._repaired({**sizes, **longer}, free)

    def _guesses(self, turn: int) -> Iterator[Sizes]:
        turn %= len(_BATCHES)
        batch = self._batch_sizes[turn]
        lengths = dict(zip((n for n in self._names if n not in self._batches), itertools.cycle(self._lengths[turn])))

        def guess(batch: int, others: Mapping[str, int]) -> Sizes:
            return {name: others.get(name, batch) for name in self._names}

        multiples = {
            name: stride * (2 + (index + turn) % 2) if turn != 2 else stride
            for index, (name, stride) in enumerate(self._strides.items())
            if stride > 1
        }
        if turn % 2 and multiples:  # sizes that strides do not divide show faults in rounding and padding
            uneven = guess(batch, lengths | {name: size + 3 for name, size in multiples.items()})
            if not self._broken(uneven):
                yield uneven
        usual = lengths | multiples
        totals = {name: evaluate(dim, guess(batch, usual)) or 1 for name, dim in self._totals.items()}
        for first in (batch, 1 if batch > 1 else 2):
            yield guess(first, usual | totals)
            yield guess(first, usual)
        for name in list(lengths)[:4]:
            yield guess(batch, usual | {name: sum(usual.values()) - usual[name] or usual[name]})
        long_ones = [name for name in lengths if name in self._strides or name in self._last]
        for size in _LADDER:
            for first in (batch, 1):
                yield guess(first, dict.fromkeys(long_ones, size))
            yield guess(batch, dict.fromkeys(lengths, size))
        for size in _LADDER if turn == 0 else ():
            yield dict.fromkeys(self._names, size if size <= 256 else 1)

    def _broken(self, sizes: Sizes) -> list[_Equation]:
        return [equation for equation in self._equations if not equation.holds(sizes)]

    def _repaired(self, sizes: Sizes, free: list[str]) -> Sizes:
        """Mend broken equations one by one, for as long as that leaves fewer."""
        broken = self._broken(sizes)
        while broken:
            mended = ((each, self._broken(each)) for equation in broken[:3] for each in _mend(equation, sizes, free))
            better = next(((each, rest) for each, rest in mended if len(rest) < len(broken)), None)
            if better is None:
                break
            sizes, broken = better
        return sizes

    def _note_cost(self, node: Node) -> None:
        if node.op == "Constant" or not node.outputs or node.output.shape is None:
            return
        weights = node.inputs[1].static_shape if node.op in ("Conv", "Gemm", "MatMul") and node.inputs[1] else None
        products = math.prod(weights[1:] if node.op == "Conv" else weights[-2:-1]) if weights else 0
        self._costs[node.output.shape] += 1 + products // 64
        self._fixed_cost += math.prod(weights) if weights else 0


def _mend(equation: _Equation, sizes: Sizes, free: list[str]) -> Iterator[Sizes]:
    """Change one of the equation's sizes, or all of them alike. A size of 1 comes last, since it hides faults."""
    involved = {*symbols(equation.left), *symbols(equation.right)}
    names = [name for name in reversed(free) if name in involved]
    groups = [[name] for name in names] + ([names] if len(names) > 1 else [])
    for numbers in (_SCANNED, (1,)):
        for group in groups:
            nearest = sorted(numbers, key=partial(_distance, sizes[group[0]]))
            trials = (sizes | dict.fromkeys(group, number) for number in nearest)
            yield from itertools.islice(filter(equation.holds, trials), 3)


def _distance(size: int, other: int) -> float:
    return max(other / max(size, 1), size / other)


def _is_open(*dims: Dim) -> bool:
    return any(isinstance(dim, Expr) for dim in dims) and not any(map(depends_on_data, dims))


def _equations(node: Node) -> Iterator[_Equation]:
    result = node.output.shape if node.outputs else None
    if result is None:
        return
    shapes = [value.shape for value in node.inputs if value is not None and value.shape is not None]
    if node.op in BROADCASTING:
        for shape in shapes:
            yield from (
                _Equation(a, b, True) for a, b in zip(shape[::-1], result[::-1], strict=False) if a not in (b, 1)
            )
    elif node.op == "Concat" and result:
        joined = node.attr("axis", 1) % len(result)
        for shape in shapes:
            pairs = enumerate(zip(shape, result, strict=False))
            yield from (_Equation(a, b) for axis, (a, b) in pairs if a != b and axis != joined)
    elif node.op in RESHAPES and (source := node.input(0).shape) is not None:
        if (before := math.prod(source)) != (after := math.prod(result)):
            yield _Equation(before, after)
    elif node.op in ("Gemm", "MatMul") and len(shapes) > 1 and shapes[0] and len(shapes[1]) > 1:
        yield _Equation(shapes[0][0 if node.attr("transA") else -1], shapes[1][-1 if node.attr("transB") else -2])
    elif node.op in _WINDOWED:
        yield from (_Equation(dim, dim) for dim in result)


def _totals(inputs: list[Value], nodes: list[Node]) -> dict[str, Dim]:
    """A mask often spans what the graph joins, such as past and present tokens, with no shape to say so."""
    joined = (node.output.shape for node in nodes if node.op == "Concat")
    sums = (dim for shape in joined for dim in shape or () if isinstance(dim, Expr) and len(dim.terms) > 1)
    total = next((dim for dim in sums if not depends_on_data(dim)), None)
    lasts = (name for value in inputs if value.shape and len(value.shape) > 1 for name in symbols(value.shape[-1]))
    return {} if total is None else {name: total for name in lasts if name not in symbols(total)}


def _strides(nodes: list[Node], names: list[str]) -> Sizes:
    """For each size that windows slide along, the power of two by which they shrink it at most."""
    dims = dict.fromkeys(dim for node in nodes if node.op in _WINDOWED for dim in (node.output.shape or ())[2:])
    far = dict.fromkeys(names, _FAR)
    strides: Sizes = {}
    for dim in dims:
        if (size := evaluate(dim, far)) and size > 0:
            for name in symbols(dim):
                strides[name] = max(strides.get(name, 1), 2 ** round(math.log2(max(_FAR / size, 1))))
    return {name: strides[name] for name in names if name in strides}
