"""The sets of inputs on which models are compared."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, TypeProto

from optimizer.graph import Array, Model, Node, Shape, Tensor, Value
from optimizer.graph.dims import evaluate
from optimizer.graph.schemas import is_standard
from optimizer.graph.tensor import holds_floats, is_float
from optimizer.inputs.argument_guesses import MAX_ARGUMENT_ELEMENTS, guessed_arguments
from optimizer.inputs.axes import Sizes, declared_sizes
from optimizer.inputs.datasets import Datasets, Feeds
from optimizer.inputs.random_values import RandomValues, Style, can_be_drawn, steering_values
from optimizer.inputs.roles import Role, find_roles, find_thresholds
from optimizer.inputs.shape_guesses import guess_shape
from optimizer.inputs.size_search import CHEAP_WORK, SizeSearch
from optimizer.ops.traits import RECURRENT
from optimizer.runtime.errors import RunError

_MAX_OVERRIDDEN_BYTES = 64 << 20
_STYLES: tuple[Style, ...] = ("plain", "wide", "fine", "plain")
_REFILL_STYLES: tuple[Style, ...] = ("wide", "plain", "wide", "fine")
_ENOUGH_ELEMENTS = 256
_ENOUGH_FOR_SIGNS = 12
_MAX_REFILLS = 96
_MAX_UNEQUAL = 24
_MAX_EMPTY = 6
_EDGE_SHARE = 4
"""Unequal sizes, and sizes of 0, each get about one part in this many of `CHEAP_WORK`."""
_WORK_OF_A_PROOF = 100_000
"""For each node. Where a run takes less, a second one is quicker than proving it needless."""
_REPEATING = RECURRENT | {"Loop", "Scan", "SequenceMap"}
_SHAPES_FOR_UNKNOWN_RANK = ((2, 5), (1, 3, 8, 8), (3, 4, 6), (7,))


class Probe(NamedTuple):
    feeds: Feeds
    sizes: Sizes
    style: Style
    turn: int
    is_unequal: bool = False
    """Whether axes of one name differ."""
    is_edge: bool = False
    """Whether the sizes are ones that most models do not take: unequal ones, or 0."""

    def excuses(self, error: RunError) -> bool:
        """Attention is the one op that may be brought in although it refuses empty tensors."""
        return self.is_edge and error.op == "Attention" and 0 in self.sizes.values()


class InputSettings(NamedTuple):
    data: Sequence[str | os.PathLike[str] | Mapping[str, Array]] = ()
    """Each is a .npz file, NAME=file.npy, a test_data_set_N folder, or arrays by input name."""
    shapes: Mapping[str, tuple[int, ...]] = MappingProxyType({})
    seed: int = 0


class _Input(NamedTuple):
    """A copy of the facts: shape inference clears those of the graph for a moment whenever it starts afresh."""

    name: str
    dtype: int
    shape: Shape | None
    type: TypeProto
    role: Role
    guesses: list[tuple[int, ...]]
    """Shapes to try if not even the rank is declared."""


class Prober:
    """Reads the graph when it is made, so that it can draw inputs while the graph is rewritten."""

    def __init__(self, model: Model, nodes: list[Node], settings: InputSettings, rival: Model | None = None) -> None:
        """The inputs also reach the thresholds, bounds and branches of `rival`, and override only what it lets them."""
        graph = model.graph
        all_nodes = nodes + rival.graph.walk() if rival else nodes
        roles = find_roles([model, rival] if rival else [model], all_nodes)
        self.has_while_loop = any(map(_is_while_loop, nodes))
        self._arguments: Feeds = {}
        self._output_infos = graph.output_infos[:MAX_ARGUMENT_ELEMENTS]
        self._has_rival = rival is not None
        self._seed = settings.seed
        self._shapes = settings.shapes
        self._thresholds = find_thresholds(all_nodes)
        self._search = SizeSearch(graph, nodes)
        self.axes = self._search.axes
        self._inputs = [
            _Input(name, value.dtype, shape, graph.inputs[value].type, roles[name], _guesses(value, shape))
            for value, (name, shape) in zip(graph.required_inputs, self.axes.shapes.items(), strict=True)
        ]
        self._defaults = _smallest_defaults(model, rival or model)
        self._longest_slice = _longest_slice(all_nodes)
        # The estimate of work knows nothing of what these cost.
        is_opaque = any(node.op in _REPEATING or not is_standard(node.op) for node in all_nodes)
        self._most_refills = 8 if is_opaque else _MAX_REFILLS
        declared = {value.name: info for value, info in graph.inputs.items() if value.const is None}
        datasets = Datasets(settings.data, declared, [each.name for each in self._inputs])
        self.given, self.ignored = datasets.feeds, list(datasets.ignored)
        self._pinned = self.axes.sizes_of(self._shapes)
        self._typical = next(self._search.candidates(0, self._pinned))
        self.is_cheap = (work := self._search.work(self._typical)) < CHEAP_WORK
        is_costly = work > max(CHEAP_WORK, _WORK_OF_A_PROOF * len(nodes))
        self.costly_batch = self._batch_axes() if is_costly and not (rival or self.given or self._pinned) else {}
        """The dynamic axis of each input, if another batch size is all that a second, costly run would add."""

    @property
    def has_thresholds(self) -> bool:
        """Whether values of unit size fall short of some."""
        return any(abs(number) > 1 for number in self._thresholds)

    def beyond(self, added: list[Node], probe: Probe) -> list[Probe]:
        """Variants of inputs that ran, which reach the thresholds and bounds that only the `added` nodes have."""
        probes: list[Probe] = []
        if (longest := _longest_slice(added)) > self._longest_slice:
            probes += self._longer_than(longest, probe)
        thresholds = find_thresholds(added)
        if thresholds and abs(thresholds[-1]) > max([1.0, *map(abs, self._thresholds)]):
            self._thresholds = [*self._thresholds, thresholds[-1]]
            probes += [*self._drawn(probe.sizes, "wide", probe.turn), *self.refills(probe)]
        return probes

    def completed(self, given: Feeds) -> Iterator[Probe]:
        """The user's inputs, with any that they leave out made up to match."""
        shapes = {name: fed.shape for name, fed in given.items() if isinstance(fed, np.ndarray)}
        for sizes in self._search.candidates(0, self._pinned | self.axes.sizes_of(shapes)):
            yield from self._drawn(sizes, "plain", 0, given)

    def turns(self) -> list[tuple[int, Style]]:
        """The runs that are worth their cost. The first is the one that the others depend on."""
        steered = [len(steering_values(each.role.choices)) for each in self._inputs if _is_switch(each)]
        flags = [2 for each in self._inputs if each.dtype == TensorProto.BOOL]
        if self.is_cheap:
            count = 4 if self._search.has_lengths else 3
        else:
            count = 2 if self._search.is_dynamic or self.has_thresholds else 1
        styles = itertools.cycle(_STYLES if self.is_cheap or self.has_thresholds else _STYLES[:1])
        return list(zip(range(max([count, *steered, *flags]) if self._inputs else 1), styles, strict=False))

    def attempts(self, turn: int, style: Style, known: list[Sizes]) -> Iterator[Probe]:
        """Inputs to try until one set runs. Sizes that are `known` to work come after a few new ones."""
        fresh = (sizes for sizes in self._search.candidates(turn, self._pinned) if turn > 1 or sizes not in known)
        has_integers = any(not is_float(each.dtype) for each in self._inputs)
        nearby = [self._search.nearby(sizes, self._pinned) for sizes in known[:1]]
        for index, sizes in enumerate(itertools.chain(itertools.islice(fresh, 3), *nearby, known[:1], fresh)):
            yield from self._drawn(sizes, style, turn)
            if has_integers and style != "positive" and (index < 2 or sizes in known):
                yield from self._drawn(sizes, "positive", turn)
        if not known:
            for guess in range(1, len(_SHAPES_FOR_UNKNOWN_RANK) if any(each.guesses for each in self._inputs) else 0):
                yield from self._drawn(self._typical, style, guess)

    def with_other_arguments(self) -> Iterator[Probe]:
        """Inputs in which the small ones, which may be shapes, axes or scales, take likely values.

        The last of those values are kept for all later probes.
        """
        for probe in itertools.islice(self.attempts(0, "plain", []), 1):
            arguments = {
                each.name: fed
                for each in self._inputs
                if isinstance(fed := probe.feeds[each.name], np.ndarray) and 0 < fed.size <= MAX_ARGUMENT_ELEMENTS
                if fed.dtype.kind in "iu" or each.role.sets_sizes
            }
            outputs = [declared_sizes(info, self.axes.resolved(probe.sizes)) or [] for info in self._output_infos]
            shapes = [tuple(-1 if size is None else size for size in shape) for shape in outputs]
            rng = np.random.default_rng(self._seed)
            for guess in guessed_arguments(arguments, shapes, rng) if arguments else ():
                self._arguments = guess
                yield probe._replace(feeds=probe.feeds | guess)

    def extras(self, probe: Probe) -> Iterator[Probe]:
        """Variants of inputs that ran, which are worth one try each."""
        yield from self._longer_than(self._longest_slice, probe)
        rng = np.random.default_rng(self._seed)
        for floats in (True, False):
            chosen = {name: tensor for name, tensor in self._defaults.items() if is_float(tensor.dtype) == floats}
            if chosen:
                yield probe._replace(feeds=probe.feeds | {name: _varied(t.array(), rng) for name, t in chosen.items()})

    def unequal(self, probe: Probe) -> tuple[Iterator[Probe], int]:
        """Variants of inputs that ran, at unequal sizes under one name, and how many runs they are worth."""
        affordable = self._affordable(probe) // _EDGE_SHARE
        variants = self._search.unequal(probe.sizes, self._pinned, doubtful=affordable > _MAX_EMPTY)
        return self._edges(probe, variants), min(1 + affordable, _MAX_UNEQUAL)

    def empty(self, probe: Probe) -> Iterator[Probe]:
        """For a quick model: variants of inputs that ran, with one size at 0."""
        count = min(self._affordable(probe) // _EDGE_SHARE, _MAX_EMPTY)
        return self._edges(probe, itertools.islice(self._search.emptied(probe.sizes, self._pinned), count))

    def refills(self, probe: Probe, outputs: Sequence[Any] = ()) -> Iterator[Probe]:
        """Other values at the same sizes, for a quick model with few elements in an input or in one of `outputs`."""
        outputs = outputs if self._has_rival else ()  # with a log, local checks see more than a small output does
        floats = [fed for fed in probe.feeds.values() if holds_floats(fed)]
        seen = min([sum(map(_size, probe.feeds.values())), *map(_size, [*floats, *outputs])])
        enough = _ENOUGH_ELEMENTS if outputs or self.has_thresholds else _ENOUGH_FOR_SIGNS
        count = min(enough // max(seen, 1), self._affordable(probe), self._most_refills) if self._inputs else 0
        for index, style in zip(range(count), itertools.cycle(_REFILL_STYLES)):
            turn = probe.turn + len(_SHAPES_FOR_UNKNOWN_RANK) * (index + 2)  # keeps the shapes that were guessed
            yield from self._drawn(probe.sizes, "positive" if probe.style == "positive" else style, turn)

    def tamed(self, probe: Probe) -> Probe:
        """The same sizes with values of unit size."""
        return next(self._drawn(probe.sizes, "plain", probe.turn))._replace(is_edge=probe.is_edge)

    def source(self, sizes: Sizes, style: Style, turn: int) -> RandomValues:
        resolved = self.axes.resolved(sizes)
        return RandomValues(np.random.default_rng([self._seed, turn]), style, turn, resolved, self._thresholds)

    def _batch_axes(self) -> dict[str, int]:
        steers = any(_is_switch(each) or each.dtype == TensorProto.BOOL for each in self._inputs)
        if steers or self.has_thresholds or self._search.has_lengths or len(self.axes.members) > 1:
            return {}
        shapes = {each.name: each.shape or () for each in self._inputs}
        return {name: at for name, shape in shapes.items() for at, dim in enumerate(shape) if not isinstance(dim, int)}

    def _affordable(self, probe: Probe) -> int:
        return CHEAP_WORK // (self._search.work(probe.sizes) + 1)

    def _edges(self, probe: Probe, variants: Iterator[Sizes]) -> Iterator[Probe]:
        for sizes in variants:
            yield from (each._replace(is_edge=True) for each in self._drawn(sizes, probe.style, probe.turn))

    def _longer_than(self, bound: int, probe: Probe) -> Iterator[Probe]:
        if bound and self._search.has_lengths:
            sizes = self._search.stretched(probe.sizes, bound + 3, self._pinned)
            if sizes != probe.sizes and self._search.work(sizes) < CHEAP_WORK:
                yield from self._drawn(sizes, "plain", 0)

    def _drawn(self, sizes: Sizes, style: Style, turn: int, given: Feeds | None = None) -> Iterator[Probe]:
        """One probe, or none if it would be too large."""
        feeds = self._arguments | (given or {})
        shapes = {each.name: self._shape(each, sizes, turn) for each in self._inputs if each.name not in feeds}
        if can_be_drawn(shapes.values()):
            source = self.source(sizes, style, turn)
            for each in self._inputs:
                if each.name in shapes:
                    feeds[each.name] = _draw(each.type, shapes[each.name], each.role, source)
            yield Probe(feeds, sizes, style, turn, self.axes.are_unequal(sizes))

    def _shape(self, each: _Input, sizes: Sizes, turn: int) -> tuple[int, ...]:
        if each.name in self._shapes:
            return self._shapes[each.name]
        if each.shape is None:
            return each.guesses[turn % len(each.guesses)]
        resolved = self.axes.resolved(sizes)
        return tuple(evaluate(dim, resolved) or 0 for dim in each.shape)


def _is_while_loop(node: Node) -> bool:
    """Exporters leave out the trip count of one, or give the largest integer."""
    if node.op != "Loop":
        return False
    trips = node.optional_input(0)
    return trips is None or (trips.const is not None and bool((trips.const.array() >= 2**31 - 1).any()))


def _size(content: Any) -> int:
    return sum(map(_size, content)) if isinstance(content, list) else getattr(content, "size", 1)


def _is_switch(each: _Input) -> bool:
    return bool(each.role.choices) and each.shape is not None and all(dim == 1 for dim in each.shape)


def _guesses(value: Value, shape: Shape | None) -> list[tuple[int, ...]]:
    starts = _SHAPES_FOR_UNKNOWN_RANK if shape is None else ()
    return [guess_shape(value, lambda each: each.uses, start) for start in starts]


def _draw(kind: TypeProto, shape: tuple[int, ...], role: Role, source: RandomValues) -> Any:
    def inner(element: TypeProto) -> Any:
        declared = tuple(dim.dim_value if dim.dim_value > 0 else 3 for dim in element.tensor_type.shape.dim)
        is_usable = element.tensor_type.HasField("shape") and can_be_drawn([(4, *declared)])
        return _draw(element, declared if is_usable else shape, role, source)

    if kind.HasField("sequence_type"):
        return [inner(kind.sequence_type.elem_type) for _ in range(3 + source.turn % 2)]
    if kind.HasField("optional_type"):
        return None if source.turn == 2 else inner(kind.optional_type.elem_type)
    if kind.HasField("map_type"):
        keys = source.draw(kind.map_type.key_type, (4,), role).tolist()
        values = source.draw(kind.map_type.value_type.tensor_type.elem_type or TensorProto.FLOAT, (4,), role).tolist()
        return dict(zip(keys, values, strict=True))
    return source.draw(kind.tensor_type.elem_type or TensorProto.FLOAT, shape, role)


def _smallest_defaults(model: Model, rival: Model) -> dict[str, Tensor]:
    """The initializers that a caller may override in both, as many as are quick to send."""
    graph = model.graph
    shared = {value.name for value in rival.graph.inputs if value.const is None}
    defaults = [
        (value.name, tensor)
        for value in graph.inputs
        if value.const is None and isinstance(tensor := graph.initializers.get(value), Tensor)
        if value.name in shared and tensor.dtype != TensorProto.STRING
    ]
    defaults.sort(key=lambda default: default[1].nbytes)
    totals = itertools.accumulate(tensor.nbytes for _, tensor in defaults)
    return dict(default for default, total in zip(defaults, totals, strict=True) if total <= _MAX_OVERRIDDEN_BYTES)


def _varied(default: Array, rng: np.random.Generator) -> Array:
    """Other values of the same sign, so that variances and scales stay valid."""
    if holds_floats(default):
        changed = default * rng.uniform(0.6, 0.9, default.shape) + (default == 0) * 0.05
    else:
        changed = ~default if default.dtype == bool else np.flip(default) if default.size > 1 else default + 1
    return np.asarray(changed).astype(default.dtype)


def _longest_slice(nodes: list[Node]) -> int:
    """The largest constant bound on a dynamic axis: inputs shorter than that cannot tell whether it is there."""
    bounds = [
        bound
        for node in nodes
        if node.op == "Slice" and node.input(0).static_shape is None
        for value in node.inputs[1:3]
        if value is not None and value.const is not None and value.const.size <= 8
        for bound in value.const.array().ravel().tolist()
    ]
    return max((abs(bound) for bound in bounds if 8 < abs(bound) <= 1 << 16), default=0)
