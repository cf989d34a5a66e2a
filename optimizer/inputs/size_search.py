"""Choosing sizes for dynamic dimensions: small, different from each other, and ones that the graph allows."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from optimizer.graph import Dim, Graph, Node, Shape
from optimizer.graph.dims import Expr, depends_on_data, evaluate
from optimizer.inputs.axes import Axes, Sizes
from optimizer.inputs.equations import WINDOWED, Equations

_BATCHES = (2, 1, 1, 3)
_LENGTHS = ((7, 5, 9, 11, 6), (12, 4, 3, 8, 10), (1, 1, 1, 1, 1), (17, 19, 13, 2, 23))
_SHORT_LENGTHS = ((4, 3, 5), (3, 5, 2), (1, 1, 1), (6, 2, 3))
CHEAP_WORK = 40_000_000
_HEAVY_WORK = 250_000_000
_LADDER = (32, 64, 48, 256, 512, 128, 224, 16, 8, 4, 1024, 4096, 16000, 3, 2, 1)
_MAX_PARTED = 8
"""How many names, and how many axes of one name, take turns at an unusual size."""
_COST_OF_A_DRAW = 4
_SMALL_GUESSES = 64
_FAR = 1 << 14
_ASSUMED_SIZE = 200
"""Of a dimension that depends on data, in the estimate of work."""


class SizeSearch:
    """Reads the graph once, when it is made."""

    def __init__(self, graph: Graph, nodes: list[Node]) -> None:
        self.axes = axes = Axes(graph)
        shapes = [shape for shape in axes.shapes.values() if shape]
        self._names = list(axes.members)
        self._batches = {name for shape in shapes if len(shape) > 1 for name in axes.names(shape[0])}
        self._strides = _strides(nodes, axes)
        self._last = {name for shape in shapes for name in axes.names(shape[-1])}
        self._equations = Equations(graph, graph.nodes, axes)
        # What a branch or a loop's body demands need not hold, so it only helps to find the first sizes that run.
        self._with_bodies = Equations(graph, nodes, axes) if len(nodes) > len(graph.nodes) else None
        self._costs: Counter[Shape] = Counter(shapes * _COST_OF_A_DRAW)
        self._fixed_cost = 5000 * len(nodes)
        for node in nodes:
            self._note_cost(node)
        self._totals = {name: dim for name, dim in _totals(nodes, axes).items() if name not in self._strides}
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
        resolved = self.axes.resolved(sizes)
        return self._fixed_cost + sum(
            weight * math.prod(abs(evaluate(dim, resolved) or _ASSUMED_SIZE) for dim in shape)
            for shape, weight in self._costs.items()
        )

    def candidates(self, turn: int, pinned: Mapping[str, int]) -> Iterator[Sizes]:
        """Sizes to try, the most promising first. Each `turn` starts from other ones."""
        seen: list[Sizes] = []
        guessed: list[Sizes] = []
        doubtful = []
        for index, guess in enumerate(self._guesses(turn)):
            if guess in guessed:
                continue
            guessed.append(guess)
            sizes = self._equations.repaired({**guess, **pinned}, pinned) if index < 5 else {**guess, **pinned}
            if self._with_bodies and turn == 0 and len(guessed) in (2, 3):
                sizes = self._with_bodies.repaired(sizes, pinned)
            if sizes not in seen and (not seen or self.work(sizes) < 4 * self.work(seen[0]) + 8 * _HEAVY_WORK):
                seen.append(sizes)
                if self._equations.hold(sizes):
                    yield sizes
                else:
                    doubtful.append(sizes)
        yield from doubtful

    def nearby(self, sizes: Sizes, pinned: Mapping[str, int]) -> Iterator[Sizes]:
        """Small steps away from sizes that work: another batch, then half and twice the length."""
        free = [name for name in self._names if name not in pinned]
        batches = {sizes[name] for name in free if name in self._batches}
        steps = [{name: 1 if sizes[name] > 1 else 2 for name in free if sizes[name] in batches}]
        steps += [
            {name: max(int(sizes[name] * by), 1) for name in free if sizes[name] not in batches} for by in (0.5, 2)
        ]
        return (sizes | step for step in steps if step and self._equations.hold(sizes | step))

    def stretched(self, sizes: Sizes, length: int, pinned: Mapping[str, int]) -> Sizes:
        """With every dimension but the batch at least `length` long."""
        free = [name for name in self._names if name not in pinned]
        longer = {name: 1 if name in self._batches else max(length, sizes[name]) for name in free}
        return self._equations.repaired({**sizes, **longer}, pinned)

    def unequal(self, sizes: Sizes, pinned: Mapping[str, int], doubtful: bool) -> Iterator[Sizes]:
        """Sizes at which some axes of a name are longer than the rest, or 1. `doubtful` ones may break equations."""
        allowed = self._partings(sizes, pinned, by_equations=True)
        # A costly model gets one run, so that one has a change for each name, as far as they go together.
        changes = list(itertools.islice(allowed, min(2 * len(self.axes.shared), _MAX_PARTED)))
        combined, names = dict(sizes), set[str]()
        for name, change in changes:
            if name not in names and self._equations.hold(combined | change):
                combined |= change
                names.add(name)
        others = itertools.chain(
            changes, allowed, self._partings(sizes, pinned, by_equations=False) if doubtful else ()
        )
        seen = [sizes]
        for each in itertools.chain([combined], (sizes | change for _, change in others)):
            if each not in seen:
                seen.append(each)
                yield each

    def emptied(self, sizes: Sizes, pinned: Mapping[str, int]) -> Iterator[Sizes]:
        """With each size in turn at 0, where the standard allows that. onnxruntime's checks skip empty tensors."""
        names = [name for name in self._names if name not in pinned][:_MAX_PARTED]
        emptied = (self._equations.repaired(sizes | {name: 0}, {name, *pinned}) for name in names)
        return filter(self._equations.hold, emptied)

    def _partings(self, sizes: Sizes, pinned: Mapping[str, int], by_equations: bool) -> Iterator[tuple[str, Sizes]]:
        """The names take turns, so that the first few changes cover them all."""

        def changes(name: str, size: int) -> Iterator[tuple[str, Sizes]]:
            members = self.axes.shared[name]
            free = dict.fromkeys(own for own in members if own not in pinned)
            starts = list(itertools.islice(free, _MAX_PARTED))
            groups: Iterable[list[str] | None]
            if by_equations:
                groups = (self._equations.tied(sizes, own, size, free) for own in starts)
            else:
                groups = [[own] for own in starts] + [starts[:end] for end in range(2, len(starts) - 1)]
            return ((name, dict.fromkeys(group, size)) for group in groups if group and len(group) < len(members))

        names = list(self.axes.shared)[::-1][:_MAX_PARTED]
        longer = [changes(name, sizes[name] + self._step(name)) for name in names]
        single = [changes(name, 1) for name in names if sizes[name] > 1]
        return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*longer, *single)))

    def _step(self, name: str) -> int:
        return 1 if name in self._batches else max(self._strides.get(name, 1), 2)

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
            if self._equations.hold(uneven):
                yield uneven
        usual = lengths | multiples
        resolved = self.axes.resolved(guess(batch, usual))
        totals = {name: max(evaluate(dim, resolved) or 1, 1) for name, dim in self._totals.items()}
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
        for number in range(_SMALL_GUESSES if turn == 0 else 0):  # for demands that no equation shows
            rng = random.Random(number)
            yield {name: rng.randint(1, 3 + number // 12) for name in self._names}

    def _note_cost(self, node: Node) -> None:
        if node.op == "Constant" or not node.outputs or node.output.shape is None:
            return
        weights = node.inputs[1].static_shape if node.op in ("Conv", "Gemm", "MatMul") and node.inputs[1] else None
        products = math.prod(weights[1:] if node.op == "Conv" else weights[-2:-1]) if weights else 0
        self._costs[node.output.shape] += 1 + products // 64
        self._fixed_cost += math.prod(weights) if weights else 0


def _totals(nodes: list[Node], axes: Axes) -> dict[str, Dim]:
    """A mask often spans what the graph joins, such as past and present tokens, with no shape to say so."""
    joined = (node.output.shape for node in nodes if node.op == "Concat")
    sums = (dim for shape in joined for dim in shape or () if isinstance(dim, Expr) and len(dim.terms) > 1)
    total = next((dim for dim in sums if not depends_on_data(dim)), None)
    lasts = (name for shape in axes.shapes.values() if shape and len(shape) > 1 for name in axes.names(shape[-1]))
    return {} if total is None else {name: total for name in lasts if name not in axes.names(total)}


def _strides(nodes: list[Node], axes: Axes) -> Sizes:
    """For each size that windows slide along, the power of two by which they shrink it at most."""
    dims = dict.fromkeys(dim for node in nodes if node.op in WINDOWED for dim in (node.output.shape or ())[2:])
    far = axes.resolved(dict.fromkeys(axes.members, _FAR))
    strides: Sizes = {}
    for dim in dims:
        if (size := evaluate(dim, far)) and size > 0:
            for name in axes.names(dim):
                strides[name] = max(strides.get(name, 1), 2 ** round(math.log2(max(_FAR / size, 1))))
    return {name: strides[name] for name in axes.members if name in strides}
