"""The table of ops. One entry tells the whole tool an op's types, shapes, cost and tiles."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib.metadata import entry_points
from types import MappingProxyType
from typing import NamedTuple, TypeAlias, TypeVar

from optimizer.graph import Node, Shape, require
from optimizer.graph.operands import fixed_size
from optimizer.graph.schemas import is_standard
from optimizer.ops.cuts import Cut

T = TypeVar("T")
ShapeRule: TypeAlias = Callable[[Node], Shape | list[Shape | None] | None]

GROUP = "onnx_opt.ops"
"""Each entry point in this group names a module that registers ops when it is imported."""


class Op(NamedTuple):
    """What is known of an op. Each function may raise `Refusal` where it cannot tell."""

    shape: ShapeRule | None = None
    """The shape of the first output, or a list with that of each."""
    dtype: Callable[[Node], int | list[int]] | None = None
    """The same for types. By default they are the standard's, or else that of the first input."""
    macs: Callable[[Node], int] | None = None
    """The multiply-accumulates of one run."""
    cut: Callable[[Node, int], Cut] | None = None
    """How to compute a range of this axis of the result."""
    partial_cuts: Callable[[Node], list[Cut]] | None = None
    """How to compute it from ranges of an axis that it sums over."""
    in_place: bool = False
    """Whether the result may be written over an input of the same shape."""
    is_deterministic: bool = False
    """Whether equal inputs give equal results. Only an op outside the standard has to say so."""
    rounds: Callable[[Node], bool] | None = None
    """For such an op, whether it quantizes its inputs."""
    tables: Mapping[int, int] = MappingProxyType({})
    """For each input that holds indices, the input whose rows they pick."""
    mask: int | None = None
    """The input that is an attention mask."""


class _Table(dict[str, Op]):
    def __missing__(self, name: str) -> Op:
        if not is_standard(name):
            _load_families()
        return self.setdefault(name, Op())


OPS = _Table()
"""By `Node.op`. An op without an entry gets one that knows nothing."""
PLUGIN_FAULTS: dict[str, None] = {}


def register(names: str | Iterable[str], entry: Op) -> None:
    """`names` are op types, as `domain::Type` outside the standard domain. A text may hold several, with spaces."""
    OPS.update(dict.fromkeys(names.split() if isinstance(names, str) else names, entry))


def like(op: str, inputs: Sequence[int] | slice = slice(None), dtype: Callable[[Node], int] | None = None) -> Op:
    """The entry of an op that has the shapes, cost and tiles of a standard one, whose inputs it holds at these places.

    Every tile gets the other inputs whole: single numbers, or a layer's vectors with a number for each channel.
    """
    known = OPS[op]
    if known.shape is None:
        raise ValueError(f"there is no entry for the op '{op}'")

    def places(node: Node) -> Sequence[int]:
        return range(len(node.inputs))[inputs] if isinstance(inputs, slice) else inputs

    def standard(node: Node) -> Node:
        twin = Node(op, node.proto, node.graph, [node.optional_input(place) for place in places(node)])
        twin.outputs, twin.alive = node.outputs, node.alive
        return twin

    def as_standard(function: Callable[[Node], T] | None) -> Callable[[Node], T] | None:
        return function and (lambda node: function(standard(node)))

    def cut(node: Node, axis: int) -> Cut:
        assert known.cut is not None
        found = known.cut(standard(node), axis)
        require(found.keeps_op, "its tiles would have to be other ops")
        is_per_channel = known.macs is not None and found.direction != "channels"
        for place, value in enumerate(node.inputs):
            if value and place not in places(node) and fixed_size(value) > 1:
                reason = f"it is not known which part of '{value.name}' a tile needs"
                require(is_per_channel and value.rank == 1, reason)
        return found._replace(inputs={places(node)[index]: reach for index, reach in found.inputs.items()})

    shape, macs = as_standard(known.shape), as_standard(known.macs)
    return Op(shape, dtype, macs, known.cut and cut, in_place=known.in_place, is_deterministic=True)


@cache
def _load_families() -> None:
    """Most models hold standard ops alone, and do not pay for this."""
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: not entry.module.startswith("optimizer.")):
        try:
            entry.load()
        except Exception as error:  # one broken plugin must not take the others with it
            PLUGIN_FAULTS[f"the ops of '{entry.value}' could not be loaded: {error}"] = None
