"""What the log of rewrites says about every state that the graph has been in."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import FunctionProto

from optimizer.graph import Model, Node, Tensor, Value
from optimizer.graph.order import reachable
from optimizer.graph.proto.functions import (
    FunctionKey,
    callee_key,
    function_key,
    functions_with,
    is_custom,
    nested_protos,
)
from optimizer.graph.tensor import is_float
from optimizer.graph.wiring import Wiring, reads
from optimizer.ops.analyses.rounding import is_step
from optimizer.ops.traits import MEASURES, is_deterministic
from optimizer.rewrite.driver import Rewrite
from optimizer.verify.local.structure import is_body_of, same_computation

_BRANCHES = ("then_branch", "else_branch")


class Claim(NamedTuple):
    """That two values are equal."""

    old: Value
    new: Value
    rewrite: Rewrite | None = None


class Anchors:
    """Wires each reader of a new value to the old value that it stands for, so that errors cannot pile up."""

    def __init__(self) -> None:
        self._old: dict[Value, Value] = {}

    def add(self, new: Value, old: Value) -> None:
        self._old.setdefault(new, self.original(old))

    def original(self, value: Value) -> Value:
        return self._old.get(value, value)

    def __call__(self, node: Node) -> list[Value | None]:
        return [value and self._old.get(value, value) for value in node.first_inputs]


def _provable(functions: Sequence[FunctionProto]) -> dict[FunctionKey, FunctionProto]:
    """Those whose inlining is checked by structure. How attributes are bound is left to a run, if possible."""
    defined = set(map(function_key, functions))
    return functions_with(functions, lambda node: is_custom(node, defined)) | {
        function_key(function): function
        for function in functions
        if not any(each.ref_attr_name for node in nested_protos(function) for each in node.attribute)
    }


class History:
    def __init__(self, model: Model, log: Sequence[Rewrite], functions: Sequence[FunctionProto]) -> None:
        """`functions` are the original's."""
        self._provable = _provable(functions)
        self.model = model
        self.log = log
        self.anchors = Anchors()
        self._births = {node: rewrite.number for rewrite in log for node in rewrite.added}
        self._successors: dict[Value, list[tuple[int, Value]]] = {}
        for rewrite in log:
            for old, new in rewrite.replaced:
                self._successors.setdefault(old, []).append((rewrite.number, new))
                if new.const is None and new.graph is old.graph and self._is_made_by(new, rewrite):
                    self.anchors.add(new, old)

    def birth(self, node: Node) -> int:
        """The number of the rewrite that made a node, or 0."""
        owner = node.graph.owner
        return self._births.get(node) or (self.birth(owner) if owner else 0)

    def after(self, number: int) -> Wiring:
        """The graph as the rewrite of this number left it."""

        def follow(value: Value, node: Node, index: int) -> Value:
            def applies(step: int) -> bool:
                rewired = self.log[step - 1].rewired
                return since < step <= number and (not rewired or (node, index) in rewired)

            since = self.birth(node)
            while step := next((s for s in self._successors.get(value, ()) if applies(s[0])), None):
                since, value = step
            return value

        return lambda node: [value and follow(value, node, index) for index, value in enumerate(node.first_inputs)]

    def open_claims(self, rewrite: Rewrite) -> list[Claim]:
        """The replacements that the graph's structure does not prove. Removing and reordering need no proof."""
        before = self.after(rewrite.number - 1)

        def is_copy(node: Node) -> bool:
            return self.birth(node) == rewrite.number

        def is_proven(old: Value | None, new: Value) -> bool:
            function = self._provable.get(callee_key(old.producer.proto)) if old and old.producer else None
            if old and function and is_body_of(function, old, new, before, is_copy):
                return True
            return same_computation([(old, new)], before, before, may_match=is_copy)

        def claim(old: Value, new: Value) -> Claim:
            # An If with a custom op in it cannot run, but a copy of one branch is right if the condition picks that.
            if (node := old.made_by("If")) and not is_deterministic(node) and (condition := node.first_inputs[0]):
                index = node.outputs.index(old)
                then, otherwise = (is_proven(before(node.attrs[name].sink)[index], new) for name in _BRANCHES)
                expected = Value("", node.graph)
                expected.hold(Tensor.from_array(np.full((1,) * (condition.rank or 0), then)))
                if then or otherwise:
                    return Claim(condition, condition if then and otherwise else expected, rewrite)
            return Claim(old, new if self._is_made_by(new, rewrite) else self.anchors.original(new), rewrite)

        return [claim(old, new) for old, new in rewrite.replaced if not is_proven(old, new)]

    def visible_in(self, informative: list[Value], others: list[Value]) -> Callable[[Value], bool]:
        """Tells whether a fault in a value would show in the informative outputs, or could not matter to any output."""
        matters = self._upstream(informative, lambda node: reads(node, self.anchors))
        hides = self._upstream(others, lambda node: reads(node, self.anchors))
        shows = self._upstream(informative, self._transparent_inputs)
        return lambda value: not value.graph.owner and value not in hides and (value in shows or value not in matters)

    def _transparent_inputs(self, node: Node) -> list[Value]:
        """Branches may not be taken, and rounding or comparing hides small changes in a float."""
        is_discrete = node.output.dtype and not is_float(node.output.dtype)
        return [
            value
            for index, value in enumerate(() if node.subgraphs else self.anchors(node))
            if value and not (is_step(node, index) or (is_discrete and is_float(value.dtype)))
        ]

    def _upstream(self, roots: Iterable[Value], sources: Callable[[Node], list[Value]]) -> set[Value]:
        """The values, past and present, whose elements reach the roots."""

        def before(value: Value) -> list[Value]:
            node, successors = value.producer, [new for _, new in self._successors.get(value, ())]
            return successors + sources(node) if node and node.op not in MEASURES else successors

        return set(reachable(roots, before))

    def _is_made_by(self, value: Value, rewrite: Rewrite) -> bool:
        return value.producer is not None and self._births.get(value.producer) == rewrite.number
