"""The cheapest way to compute a list of sizes, given the tensors at hand and what is computed anyway."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from optimizer.graph import Dim, Graph, Node, Shape, Value
from optimizer.graph.dims import Atom, Expr, bounds, from_atom, polynomial
from optimizer.graph.schemas import accepts_dtype
from optimizer.ops.analyses.quantization import is_inside_unit
from optimizer.ops.floors import ordered
from optimizer.ops.traits import MEASURES
from optimizer.runtime.onnxruntime.traps import has_disputed_size

_MAX_COST = 40
_MAX_SOURCES = 6
_MAX_DEPTH = 4
_MAX_WEIGHT = 10
_INNER_TENSOR_CHARGE = 1.5
"""A second reader keeps a tensor from being fused away, here or by a runtime."""


class Key(NamedTuple):
    """All that there is to a value that is computed from shapes."""

    dtype: int
    shape: Shape
    data: Shape


def key_of(value: Value) -> Key | None:
    return None if value.data is None or value.shape is None else Key(value.dtype, value.shape, value.data)


@dataclass(eq=False)
class Recipe:
    """One node, which is either new or like `original`."""

    op: str
    inputs: tuple[Ingredient, ...]
    attributes: dict[str, Any]
    key: Key
    original: Node | None = None

    @property
    def measured_inner_tensor(self) -> Value | None:
        source = self.inputs[0] if self.op in MEASURES else None
        return source if isinstance(source, Value) and source.producer is not None else None


Ingredient = Recipe | Value | np.ndarray[Any, Any] | None


def _vector(data: Shape) -> Key:
    return Key(TensorProto.INT64, (len(data),), data)


def _is_fixed(data: Shape) -> bool:
    return all(isinstance(item, int) for item in data)


class Cookbook:
    """Offered a graph's values in execution order, it builds on earlier ones only, so it cannot make a cycle."""

    def __init__(self, graph: Graph, slices_shapes: bool) -> None:
        self.graph = graph
        self.slices_shapes = slices_shapes
        """Whether to use the `start` and `end` of Shape."""
        self.chosen: list[Recipe] = []
        """In execution order."""
        self._ready: dict[Key, Recipe | Value] = {}
        self._sources: dict[Dim, list[Value]] = {}
        self._shapes: set[Shape] = set()
        self._drafts: dict[Key, Recipe | None] = {}

    def offer(self, value: Value) -> None:
        """Make a value that stays in the graph available, for its elements or for its sizes."""
        if (key := key_of(value)) is not None:
            self._ready.setdefault(key, value)
        elif value.shape and value.shape not in self._shapes and can_be_measured(value):
            self._shapes.add(value.shape)
            for dim in dict.fromkeys(value.shape):
                if isinstance(dim, Expr) and len(sources := self._sources.setdefault(dim, [])) < _MAX_SOURCES:
                    sources.append(value)

    def best(self, node: Node, inputs: tuple[Ingredient, ...]) -> Recipe | Value:
        """For the output of `node`: a new computation, or else the same op on `inputs`."""
        key = key_of(node.output)
        assert key is not None
        if key in self._ready:
            return self._ready[key]
        same = Recipe(node.op, inputs, {}, key, node)
        if (cost := self._cost(same)) <= 1:
            return same
        self._drafts.clear()
        fresh = self._make(key, _MAX_DEPTH)
        return fresh if isinstance(fresh, Recipe) and self._cost(fresh) <= cost else same

    def choose(self, recipe: Recipe | Value) -> Ingredient:
        """Commit to computing this, which makes it and its parts free for others. Returns what stands for it."""
        pending: list[Ingredient] = [recipe]
        while pending:
            step = pending[-1]
            if not isinstance(step, Recipe) or step.key in self._ready:
                pending.pop()
            elif missing := [each for each in step.inputs if isinstance(each, Recipe) and each.key not in self._ready]:
                pending += missing
            else:
                step.inputs = tuple(self._resolve(each) for each in step.inputs)
                self._ready[step.key] = step
                self.chosen.append(step)
        return self._resolve(recipe)

    def _resolve(self, part: Ingredient) -> Ingredient:
        return self._ready[part.key] if isinstance(part, Recipe) else part

    def _cost(self, recipe: Ingredient) -> float:
        """The nodes that it would add, and a charge for each inner tensor that it would measure."""
        seen: set[Key | Node] = set()
        charge = 0.0
        pending = [recipe]
        while pending and len(seen) < _MAX_COST:
            step = pending.pop()
            if isinstance(step, Recipe) and step.key not in self._ready and step.key not in seen:
                seen.add(step.key)
                pending += step.inputs
                if (inner := step.measured_inner_tensor) is not None:
                    seen.update(run_only_for_shape(inner))
                    charge += _INNER_TENSOR_CHARGE
        return len(seen) + charge

    def _make(self, key: Key, depth: int) -> Ingredient:
        if _is_fixed(key.data):
            fits = key.dtype == TensorProto.INT64 and all(abs(bounds(item)[0]) < 2**63 for item in key.data)
            return np.array(key.data if key.shape else key.data[0], np.int64) if fits else None
        if key in self._ready:
            return self._ready[key]
        if key not in self._drafts and depth:
            self._drafts[key] = None  # so that it is not made from itself
            complete = (each for each in self._candidates(key, depth - 1) if all(i is not None for i in each.inputs))
            self._drafts[key] = min(complete, key=self._cost, default=None)
        return self._drafts.get(key)

    def _candidates(self, key: Key, depth: int) -> Iterator[Recipe]:
        dtype, shape, data = key
        if dtype == TensorProto.INT32:
            yield Recipe("Cast", (self._make(key._replace(dtype=TensorProto.INT64), depth),), {"to": dtype}, key)
        if dtype != TensorProto.INT64 or len(shape) > 1:
            return
        yield from self._readings(key)
        if len(data) > 1:
            yield from self._concatenations(key, depth)
            return
        if isinstance(data[0], Expr) and data[0].weight <= _MAX_WEIGHT:
            for op, *operands in self._decompositions(data[0]):
                yield Recipe(op, tuple(self._make(Key(dtype, shape, (each,)), depth) for each in operands), {}, key)
        other = Key(dtype, () if shape else (1,), data)
        yield Recipe("Unsqueeze" if shape else "Squeeze", (self._make(other, depth),), {"axes": [0]}, key)

    def _readings(self, key: Key) -> Iterator[Recipe]:
        """Ways to take all the sizes from one tensor."""
        first = next(item for item in key.data if isinstance(item, Expr))
        for source in self._sources.get(first, ()):
            dims = source.shape or ()
            if not all(item in dims for item in key.data):
                continue
            whole = Recipe("Shape", (source,), {}, _vector(dims))
            if key == whole.key:
                yield whole
                continue
            starts = [start for start in range(len(dims)) if dims[start : start + len(key.data)] == key.data]
            if starts and key.shape and self.slices_shapes:
                end = starts[0] + len(key.data)
                yield Recipe("Shape", (source,), {"start": starts[0] or None, "end": end}, key)
            indices = np.array([dims.index(item) for item in key.data], np.int64)
            yield Recipe("Gather", (whole, indices if key.shape else indices.reshape(())), {}, key)

    def _concatenations(self, key: Key, depth: int) -> Iterator[Recipe]:
        """From the left, the longest runs that are free; and the longest that can be read at once."""
        for allowance in (0, 2 + _INNER_TENSOR_CHARGE):
            parts, start = [], 0
            while start < len(key.data):
                end = self._end_of_run(key.data, start, allowance)
                parts.append(self._make(_vector(key.data[start:end]), depth))
                start = end
            yield Recipe("Concat", tuple(parts), {"axis": 0}, key)

    def _end_of_run(self, data: Shape, start: int, allowance: float) -> int:
        for end in range(len(data) - (start == 0), start + 1, -1):
            run = _vector(data[start:end])
            if _is_fixed(run.data) or run in self._ready:
                return end
            if isinstance(data[start], Expr) and any(self._cost(each) <= allowance for each in self._readings(run)):
                return end
        return start + 1

    def _decompositions(self, dim: Expr) -> Iterable[tuple[Any, ...]]:
        """Each is an op and the operands from which it makes `dim`."""
        terms = sorted(dim.terms.items(), key=lambda term: (bool(term[0]), term[1] < 0, [*map(_rank, term[0])]))
        common = math.gcd(*dim.terms.values())
        if common > 1:
            yield "Mul", dim // common, common
        if len(terms) > 1:
            for monomial, factor in (terms[0], terms[-1]):
                term = polynomial({monomial: factor})
                yield ("Sub", dim - term, -term) if factor < 0 and monomial else ("Add", dim - term, term)
            return
        [(monomial, factor)] = terms
        if factor != 1:
            yield "Mul", polynomial({monomial: 1}), factor
        elif len(monomial) > 1:
            last = from_atom(max(monomial, key=_rank))
            yield "Mul", dim // last, last
        elif monomial[0].kind in ("min", "max") and self.graph.model.opset >= 12:
            yield monomial[0].kind.title(), *monomial[0].args
        elif monomial[0].kind == "floordiv":
            top, bottom = monomial[0].args
            if ordered(self.graph, 0, top) and ordered(self.graph, 1, bottom):
                yield "Div", top, bottom


def _rank(atom: Atom) -> tuple[int, str]:
    """An order that does not depend on what else the process has seen."""
    return atom.newest, "" if atom.newest else repr(atom)


def can_be_measured(value: Value) -> bool:
    """Whether Shape takes the value, would not be all that keeps it, and would not mislead a runtime."""
    is_tensor = value.name and value.dtype and accepts_dtype("Shape", value.graph.model.opset, 0, value.dtype)
    return bool(is_tensor) and not (run_only_for_shape(value) or is_inside_unit(value) or has_disputed_size(value))


def run_only_for_shape(value: Value) -> list[Node]:
    """The last few of the nodes that run for nothing but the shape of this value."""
    if not all(reader.op in MEASURES and reader.graph is value.graph for reader, _ in value.uses):
        return []
    nodes: list[Node] = []
    pending = [value]
    while pending and len(nodes) < _MAX_DEPTH:
        value = pending.pop()
        node = value.producer
        if node is not None and len(node.outputs) == 1 and value.const is None and value.data is None:
            nodes.append(node)
            pending += [each for each in dict.fromkeys(node.reads()) if each.only_reader is node]
    return nodes
