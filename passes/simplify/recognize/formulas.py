"""What a few nodes compute, as a formula in one tensor.

Formulas are multiplied out, so that operand order, bracketing and spelling (`x * x` or Pow, Div or Reciprocal) leave
no trace, and a rule can write its pattern as mathematics.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from onnx import TensorProto

from optimizer.graph import Node, Refusal, Value, require
from optimizer.graph.operands import operand
from optimizer.graph.order import reachable
from optimizer.ops.arguments import listed_axes, positive_axes
from optimizer.ops.traits import REDUCTIONS, RESHAPES

from ..facts import scalar
from .matching import ARITHMETIC, producer_of
from .polynomial import Polynomial

Axes: TypeAlias = tuple[int, ...]
"""Sorted and counted from the end, which needs no rank."""

STATISTICS = (REDUCTIONS | {"GlobalAveragePool"}) - {"ReduceL1", "ReduceLogSum", "ReduceMin", "ReduceProd"}
_FUNCTIONS = frozenset(("Erf", "Exp", "Log", "Relu", "Sigmoid", "Softplus", "Sqrt", "Tanh"))
_VIEWS = RESHAPES | {"Expand"}
READABLE = ARITHMETIC | STATISTICS | _FUNCTIONS | _VIEWS | {"Clip", "HardSigmoid", "Max"}

_EPSILON: dict[int, float] = {TensorProto.FLOAT16: 2**-10, TensorProto.BFLOAT16: 2**-7, TensorProto.DOUBLE: 2**-52}
_MOST_VALUES = 80
_MOST_TERMS = 8


class Atom(NamedTuple):
    """A factor that is not multiplied out: a function of a formula, or a tensor that is not computed from x."""

    kind: str
    detail: Hashable
    argument: Polynomial


class _Reading(NamedTuple):
    formula: Polynomial
    dropped: Axes = ()
    """The axes of x that a reduction left out of the shape. Until they are back, it does not line up with x."""


class Formulas:
    def __init__(self, source: Value) -> None:
        self.source = source
        self.tolerance = 2 * _EPSILON.get(source.dtype, 2**-23)
        """How far a product of a few rounded constants may be from the true number, as a share of it."""
        self.atoms: list[Atom] = []
        self.x = self.apply("x")
        self.axes: Axes = ()
        """The axes of the latest reduction that was read."""
        self._readings: dict[Value, _Reading | None] = {source: _Reading(self.x)}

    def of(self, value: Value) -> Polynomial:
        reading = self._read(value)
        return self.apply("tensor", detail=value) if reading is None or reading.dropped else reading.formula

    def equal(self, left: Polynomial, right: Polynomial) -> bool:
        """Whether the two agree to the precision of the data type."""
        return left.terms.keys() == right.terms.keys() and all(
            math.isclose(factor, right.terms[term], rel_tol=self.tolerance) for term, factor in left.terms.items()
        )

    def apply(self, kind: str, argument: Polynomial | float = 0.0, detail: Hashable = None) -> Polynomial:
        atom = Atom(kind, detail, Polynomial.of(argument))
        for index, known in enumerate(self.atoms):
            if known.kind == kind and known.detail == detail and self.equal(known.argument, atom.argument):
                return Polynomial({((index, 1),): 1.0})
        self.atoms.append(atom)
        return Polynomial({((len(self.atoms) - 1, 1),): 1.0})

    def mean(self, argument: Polynomial, axes: Axes) -> Polynomial:
        return self.apply("mean", argument, axes)

    def sum(self, argument: Polynomial, axes: Axes) -> Polynomial:
        count = math.prod(self.source.shape[axis] for axis in axes) if self.source.shape else None
        size = float(count) if isinstance(count, int) and count else self.apply("size", detail=axes)
        return self.mean(argument, axes) * size

    def reciprocal(self, formula: Polynomial) -> Polynomial:
        is_single = len(formula.terms) == 1 and all(formula.terms.values())
        return (formula if is_single else self.apply("bracket", formula)).inverse()

    def nodes(self, root: Value) -> list[Node]:
        """The nodes that compute `root` from x. Refuses if they would have to stay for the sake of another reader."""

        def inner_inputs(value: Value) -> list[Value]:
            node = producer_of(value)
            inputs = node.inputs[: 1 if node.op in _VIEWS else None]
            return [each for each in inputs if each and each is not self.source and self._readings.get(each)]

        values = reachable([root], inner_inputs)
        nodes = list(map(producer_of, values))
        for value in values[1:]:
            require(set(value.readers) <= set(nodes), f"its inner value '{value.name}' has another reader")
        return nodes

    def _read(self, value: Value) -> _Reading | None:
        if value not in self._readings:
            self._readings[value] = None
            node = value.producer
            if node and node.op in READABLE and node.graph is self.source.graph and len(self._readings) < _MOST_VALUES:
                try:
                    reading = self._read_node(node)
                except Refusal:  # an operand that is not constant
                    return None
                if reading and 0 < len(reading.formula.terms) <= _MOST_TERMS:
                    self._readings[value] = reading
        return self._readings[value]

    def _read_node(self, node: Node) -> _Reading | None:
        if node.op in ARITHMETIC or node.op == "Max":
            return self._read_arithmetic(node)
        if (reading := self._read(node.input())) is None:
            return None
        if node.op in STATISTICS:
            return None if reading.dropped else self._read_statistic(node, reading.formula)
        if node.op in _VIEWS:
            return self._read_view(node, reading)
        formula = self._read_function(node, reading.formula)
        return _Reading(formula, reading.dropped) if formula else None

    def _read_function(self, node: Node, argument: Polynomial) -> Polynomial | None:
        """Every clamp from zero up is written in terms of `unit`, which clamps to [0, 1]."""
        if node.op == "HardSigmoid":
            return self.apply("unit", argument * node.attr("alpha") + node.attr("beta"))
        if node.op != "Clip":
            return self.apply(node.op, argument)
        low, high = operand(node, "min", -math.inf), operand(node, "max", math.inf)
        if high > 1e38:
            return self.apply("Relu", argument) if low == 0 else None
        return self.apply("unit", argument * (1 / high)) * float(high) if low == 0 < high else None

    def _read_arithmetic(self, node: Node) -> _Reading | None:
        inputs = [value for value in node.inputs if value]
        readings = [self._read(value) for value in inputs]
        layouts = {reading.dropped for reading in readings if reading}
        if len(layouts) != 1 or len(inputs) > 2 or node.opset < 7:
            return None
        dropped = layouts.pop()
        rank = max((self.source.rank or 0) - len(dropped), 0)
        formulas = []
        for value, reading in zip(inputs, readings, strict=True):
            if reading:
                formulas.append(reading.formula)
            elif (number := scalar(value, rank)) is not None and math.isfinite(number):
                formulas.append(Polynomial.of(number))
            elif dropped:
                return None
            else:
                formulas.append(self.apply("tensor", detail=value))
        formula = self._combine(node.op, formulas[0], formulas[-1]) if len(inputs) == 2 or node.op != "Max" else None
        return _Reading(formula, dropped) if formula else None

    def _combine(self, op: str, left: Polynomial, right: Polynomial) -> Polynomial | None:
        match op:
            case "Add":
                return left + right
            case "Sub":
                return left - right
            case "Mul":
                return left * right
            case "Div":
                return left * self.reciprocal(right)
            case "Neg":
                return left * -1.0
            case "Reciprocal":
                return self.reciprocal(left)
            case "Max":
                bound, other = (right, left) if left.terms else (left, right)
                return None if bound.terms else self.apply("Relu", other)
            case "Pow" if right.terms.keys() == {()} and abs(right.constant) in (0.5, 1, 2, 3):
                size = abs(right.constant)
                power = self.apply("Sqrt", left) if size == 0.5 else math.prod([left] * int(size - 1), start=left)
                return power if right.constant > 0 else self.reciprocal(power)
        return None

    def _read_statistic(self, node: Node, argument: Polynomial) -> _Reading | None:
        rank = self.source.rank
        given = range(rank or 0) if (listed := listed_axes(node)) is None else listed
        if not given or node.input().rank != rank or (rank is None and max(given) >= 0):
            return None
        from_end = given if rank is None else [axis - rank for axis in positive_axes(given, rank)]
        self.axes = axes = tuple(sorted(set(from_end)))
        match node.op:
            case "ReduceMax":
                formula = self.apply("max", argument, axes)
            case "ReduceSum":
                formula = self.sum(argument, axes)
            case "ReduceSumSquare":
                formula = self.sum(argument * argument, axes)
            case "ReduceL2":
                formula = self.apply("Sqrt", self.sum(argument * argument, axes))
            case "ReduceLogSumExp":
                formula = self.apply("Log", self.sum(self.apply("Exp", argument), axes))
            case _:
                formula = self.mean(argument, axes)
        return _Reading(formula, () if node.attr("keepdims", 1) else axes)

    def _read_view(self, node: Node, reading: _Reading) -> _Reading | None:
        """Passes a view that puts dropped axes back, or that does ahead of time what broadcasting against x does."""
        full, shape = self.source.shape, node.output.shape
        if full is None or shape is None or len(shape) != len(full):
            return None
        if node.op == "Expand":
            fits = not reading.dropped and all(dim in (1, whole) for dim, whole in zip(shape, full, strict=True))
        else:
            kept = tuple(1 if axis in reading.dropped else full[axis] for axis in range(-len(full), 0))
            fits = bool(reading.dropped) and shape == kept
        return _Reading(reading.formula) if fits else None
