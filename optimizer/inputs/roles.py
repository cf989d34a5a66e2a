"""What a graph tells about the values that its inputs may take."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from onnx import TensorProto

from optimizer.graph import Dim, Model, Node, Value
from optimizer.graph.order import reachable
from optimizer.graph.tensor import is_float
from optimizer.ops.registry import OPS
from optimizer.ops.traits import COMPARISONS, ELEMENTWISE, MEASURES, RECURRENT, SELECTIONS

_CLIPS = ("Clip", "Max", "Min")
_MOVERS = SELECTIONS | {"Cast", "Pad"}
_MIXERS = frozenset(("Abs", "Add", "Clip", "Concat", "Max", "Min", "Mul", "Sub", "Where"))
_INDEXERS = frozenset(("Gather", "GatherElements", "Scatter", "ScatterElements"))
_SMALLEST_BIAS = 1e3
_SIZE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
    "Tile": (1,),
    "TopK": (1,),
    "Upsample": (1,),
}
_WORD_LISTS = ("cats_strings", "keys_strings", "pool_strings", "string_vocabulary")
_NUMBER_LISTS = ("cats_int64s", "keys_int64s", "pool_int64s", "int64_vocabulary")
_FEATURE_MOVERS = frozenset(("ArrayFeatureExtractor", "StringNormalizer", "StringSplit", "Tokenizer"))
_BUILT_IN_THRESHOLDS = {"HardSigmoid": 3.0, "HardSwish": 3.0}
_LARGEST_THRESHOLD = 1e6
_MAX_CHOICES = 1024
_MAX_SCALINGS = 6


@dataclass
class Role:
    limits: list[Dim | None] = field(default_factory=list)
    """The sizes of the tables that the input indexes; None where that is not known."""
    lengths: list[Dim | None] = field(default_factory=list)
    """The sizes of the sequences whose lengths it gives."""
    choices: list[float] = field(default_factory=list)
    """The constants that it is compared with."""
    bounds: list[float] = field(default_factory=list)
    """The constants that it is clipped to."""
    words: list[str] = field(default_factory=list)
    """The strings that the encoders which read it know."""
    categories: list[int] = field(default_factory=list)
    """The integers that they know."""
    may_be_mask: bool = False
    """Whether it is an integer that is cast to float or bool."""
    is_mask: bool = False
    """Whether it may hold nothing but ones and zeros."""
    is_divisor: bool = False
    sets_sizes: bool = False


def find_roles(models: list[Model], nodes: list[Node]) -> dict[str, Role]:
    """By the name of the input: what any of the models does with it.

    A rewrite has to hold for any values. Two models need agree only on valid ones, so only then are masks just that.
    """
    size_setters = _size_setters(nodes)
    roles: dict[str, Role] = {}
    for model in models:
        for value in model.graph.required_inputs:
            role = roles.setdefault(value.name, Role())
            role.sets_sizes |= value in size_setters
            _follow(value, role)
            role.is_mask |= len(models) > 1 and _is_mask(value)
    for name, role in roles.items():
        # Token ids are compared with the padding id too.
        role.is_mask &= "mask" in name.lower() or not role.limits
    return roles


def _uses_through(source: Value, hands_on: Callable[[Node, int], bool]) -> list[tuple[Node, int]]:
    """The uses of a value, and those beyond each use that hands its elements on. Nearest first."""

    def results(value: Value) -> list[Value]:
        return [output for node, index in value.uses if hands_on(node, index) for output in node.outputs]

    return [use for value in reachable([source], results) for use in value.uses]


def _follow(source: Value, role: Role) -> None:
    """Note what reads the input, through the ops that hand its values on."""
    is_integer = not is_float(source.dtype)

    def hands_on(node: Node, index: int) -> bool:
        moves = node.op in _MOVERS or node.proto.op_type in _FEATURE_MOVERS
        return (moves and index == 0) or (node.op in _MIXERS and is_integer)

    for node, index in _uses_through(source, hands_on):
        _note_use(node, index, role)
        if node.op == "Cast" and is_integer and (is_float(node.attr("to")) or node.attr("to") == TensorProto.BOOL):
            role.may_be_mask = True


def _is_mask(source: Value) -> bool:
    """Whether it is called one, or it reaches attention as a mask, a condition or a large bias."""
    if not source.rank or source.dtype == TensorProto.STRING:
        return False
    for node, index in _uses_through(source, _keeps_mask):
        if node.op.startswith("Bit"):
            return False
        if OPS[node.op].mask == index and not is_float(node.input(index).dtype):
            return True
        is_cast = node.op == "Cast" and node.attr("to") == TensorProto.BOOL and source.dtype != TensorProto.BOOL
        is_bias = node.op == "Mul" and max(map(abs, _scalars(node)), default=0) >= _SMALLEST_BIAS
        if (is_bias or is_cast or (node.op == "Equal" and _scalars(node) in ([0], [1]))) and _feeds_softmax(node):
            return True
    return "mask" in source.name.lower()


def _keeps_mask(node: Node, index: int) -> bool:
    return (node.op in _MOVERS and index == 0) or node.op == "Concat" or (node.op == "Sub" and _scalars(node) == [1])


def _scalars(node: Node) -> list[float]:
    return [number for value in node.inputs for number in _numbers(value, 1)]


def _feeds_softmax(start: Node) -> bool:
    """Whether the node's result reaches attention with no layer in between."""

    def readers(node: Node) -> list[Node]:
        passes_on = node.op in _MOVERS or node.op in ELEMENTWISE or node.op == "Concat"
        return [reader for value in node.outputs for reader in value.readers] if passes_on else []

    return any(node.op == "Softmax" or OPS[node.op].mask is not None for node in reachable([start], readers))


def _note_use(node: Node, index: int, role: Role) -> None:
    role.words += [word for name in _WORD_LISTS for word in node.attrs.get(name, ())[:_MAX_CHOICES]]
    role.categories += [number for name in _NUMBER_LISTS for number in node.attrs.get(name, ())[:_MAX_CHOICES]]
    if node.op in _INDEXERS and index == 1:
        role.limits.append(_dim(node.input(0), node.attr("axis", 0)))
    elif index in (tables := OPS[node.op].tables) and (table := node.optional_input(tables[index])):
        role.limits.append(_dim(table, 0))
    elif node.op in ("GatherND", "ScatterND") and index == 1:
        role.limits.append(None)
    elif node.op == "OneHot" and index == 0:
        role.limits.append(next((int(depth) for depth in _numbers(node.input(1)) if depth > 0), None))
    elif node.op in RECURRENT and index == 4:
        role.lengths.append(_dim(node.input(0), node.attr("layout", 0)))
    elif node.op == "ReverseSequence" and index == 1:
        role.lengths.append(_dim(node.input(0), node.attr("time_axis")))
    elif node.op in ("Div", "Mod") and index == 1:
        role.is_divisor = True
    elif node.op in _CLIPS:
        role.bounds += [number for number in _scalars(node) if abs(number) <= _LARGEST_THRESHOLD]
    elif node.op in COMPARISONS:
        other = node.input(1 - index)
        while other.const is None and other.producer is not None and other.producer.op in _MOVERS:
            other = other.producer.input(0)
        if other.made_by("Range"):
            role.lengths.append(_dim(other, 0))
        role.choices = list(dict.fromkeys(role.choices + _numbers(other)))


def _dim(value: Value, axis: int) -> Dim | None:
    return value.shape[axis] if value.shape and -len(value.shape) <= axis < len(value.shape) else None


def _numbers(value: Value | None, most: int = _MAX_CHOICES) -> list[float]:
    if value is None or value.const is None or value.const.size > most or value.dtype == TensorProto.STRING:
        return []
    return [number for number in value.const.array().ravel().tolist() if math.isfinite(number)]


def _size_setters(nodes: list[Node]) -> set[Value]:
    """The values whose elements decide how large a tensor gets or how long a loop runs."""
    sizes = (node.optional_input(index) for node in nodes for index in _SIZE_OPERANDS.get(node.op, ()))

    def sources(value: Value) -> Iterable[Value]:
        return filter(None, value.producer.inputs if value.producer and value.producer.op not in MEASURES else ())

    return set(reachable(filter(None, sizes), sources))


def _at_the_input(node: Node, thresholds: list[float]) -> list[float]:
    """The magnitudes that an input needs to reach them, if it is only scaled and shifted on its way to the node."""
    reach = max((abs(number) for number in thresholds if abs(number) <= _LARGEST_THRESHOLD), default=0.0)
    for _ in range(_MAX_SCALINGS):
        value = next((each for each in node.inputs if each and each.const is None), None)
        if value is None or value.producer is None:
            return [reach] if value and reach > 1 else []
        node = value.producer
        operands = [abs(number) for each in node.inputs for number in _numbers(each, 4) if number]
        if not operands or node.op not in ("Add", "Div", "Mul", "Sub"):
            break
        reach = {"Mul": reach / min(operands), "Div": reach * max(operands)}.get(node.op, reach + max(operands))
    return []


def find_thresholds(nodes: list[Node]) -> list[float]:
    """The numbers at which Clip and its kin change their behaviour, by increasing magnitude."""
    found: list[float] = []
    for node in nodes:
        own: list[float] = []
        if node.op in COMPARISONS or node.op in _CLIPS:
            own += [n for value in node.inputs if value and is_float(value.dtype) for n in _numbers(value, 1)]
        if node.op in ("Clip", "Shrink", "ThresholdedRelu"):
            own += [node.attrs[name] for name in ("alpha", "lambd", "max", "min") if name in node.attrs]
        if node.op in _BUILT_IN_THRESHOLDS:
            own.append(_BUILT_IN_THRESHOLDS[node.op])
        found += own
        if own or node.op == "Relu":
            found += _at_the_input(node, own or [0.0])
    return sorted(dict.fromkeys(number for number in found if abs(number) <= _LARGEST_THRESHOLD), key=abs)
