"""Spelling a node in other ops, and those again, until the target has them all."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce, wraps
from typing import Any

import numpy as np
from onnx import TensorProto

from optimizer.graph import Dim, Node, Value
from optimizer.graph.dims import exact_quotient
from optimizer.graph.operands import known_shape
from optimizer.ops.analyses.rounding import require_no_tie_after
from optimizer.ops.arguments import OPEN_ENDS, reshape_target
from optimizer.rewrite import QUANTIZED_UNITS, Context, Patch, Refusal, Rule, option, require
from optimizer.rewrite.guards import Wishes
from optimizer.rewrite.patch import Operand
from optimizer.targets.objections import RANK, lacks

from .fixed_masks import fixed_mask

Spelt = Value | Sequence[Value | None] | None
"""What stands for the node's first output, or for each. None if the spelling is not for such a node."""
Spelling = Callable[["Speller", Node], Spelt]

END = OPEN_ENDS[1]
RULES: list[Rule] = []
_SPELLINGS: dict[str, list[Spelling]] = {}


@dataclass(frozen=True)
class Options:
    max_steps: int = option(64, "The most steps of a Loop or a recurrent layer that are unrolled.", minimum=1)


def spelling(*ops: str) -> Callable[[Spelling], Spelling]:
    """Declare a rule for the nodes of these ops that the target objects to. Other spellings may then use such nodes."""

    def declare(spell: Spelling) -> Spelling:
        @wraps(spell)
        def propose(node: Node, context: Context[Options]) -> Patch | None:
            speller = Speller(node, context, spell)
            if not speller.objections(node) or (results := spell(speller, node)) is None:
                return None
            return speller.replacing(node, _listed(results))

        RULES.append(Rule(propose, ops))
        for op in ops:
            _SPELLINGS.setdefault(op, []).append(spell)
        return spell

    return declare


class Speller:
    """Adds nodes to a patch. A Python number among the inputs takes the type of the last tensor among them."""

    def __init__(self, anchor: Node, context: Context[Options], first: Spelling) -> None:
        self.patch = Patch(anchor)
        self.target = context.target
        self.options = context.options
        self._wishes = Wishes(context.target, context.target.lower)
        self._in_use = [first]

    def __call__(self, op: str, *inputs: Operand | float, **attributes: Any) -> Value:
        return self.node(op, *inputs, **attributes)[0]

    def node(self, op: str, *inputs: Operand | float, outputs: int = 1, **attributes: Any) -> list[Value]:
        dtype = next((each.dtype for each in reversed(inputs) if isinstance(each, Value)), 0)
        require(dtype or not any(isinstance(each, int | float) for each in inputs), "its type is not known")
        with np.errstate(over="ignore"):  # a float32 attribute beyond the range of float16 is infinite there
            operands = [self.patch.constant(each, dtype) if isinstance(each, int | float) else each for each in inputs]
        return self._accepted(self.patch.node(op, *operands, outputs=outputs, **attributes))

    def copy(self, node: Node, inputs: Sequence[Operand], **attributes: Any) -> list[Value]:
        return self._accepted(self.patch.copy(node, inputs, **attributes))

    def objections(self, node: Node) -> dict[str, str]:
        """Ranks are left to the rules that merge axes."""
        return {key: why for key, why in self._wishes.objections(node).items() if not key.startswith(RANK)}

    def replacing(self, node: Node, results: Sequence[Value | None]) -> Patch:
        is_needed = bool(lacks(node, self.target))  # or else it is only a matter of speed
        self.patch.allow(*[QUANTIZED_UNITS] * is_needed)
        for index, old in enumerate(node.outputs):
            if old.uses:
                if (new := results[index] if index < len(results) else None) is None:
                    raise Refusal(f"its output '{old.name}' is used")
                if not is_needed:
                    require_no_tie_after(old)
                self.patch.replace(old, new)
        return self.patch

    def cast(self, value: Value, dtype: int) -> Value:
        require(dtype, "its type is not known")
        return value if value.dtype == dtype else self("Cast", value, to=dtype)

    def widened(self, value: Value) -> Value:
        """In float32 if it is narrower, as a runtime's own kernel would compute it."""
        is_narrow = value.dtype in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
        return self.cast(value, TensorProto.FLOAT) if is_narrow else value

    def integers(self, content: Any) -> Value:
        return self.patch.constant(content, TensorProto.INT64)

    def size(self, value: Value, axis: int) -> Value:
        """As a vector of one element."""
        if value.shape is not None and isinstance(size := value.shape[axis], int):
            return self.integers([size])
        return self.slice(self("Shape", value), 0, axis, axis + 1 or END)

    def positions(self, value: Value, axis: int) -> Value:
        """0, 1, 2 and so on, for each index of the axis."""
        if value.shape is not None and isinstance(size := value.shape[axis], int):
            return self.integers(np.arange(size))
        return self("Range", 0, self("Squeeze", self.size(value, axis), axes=[0]), 1)

    def slice(self, value: Value, axis: int, start: int | Value, end: int | Value = END, step: int = 1) -> Value:
        starts, ends = ([bound] if isinstance(bound, int) else bound for bound in (start, end))
        return self("Slice", value, starts=starts, ends=ends, axes=[axis], steps=[step])

    def reshape(self, value: Value, shape: Sequence[Dim], *measured: Value) -> Value:
        """Each dynamic size must be a multiple of some neighbouring axes of `value`, or of one of `measured`."""
        if value.shape == tuple(shape):
            return value
        with suppress(Refusal):
            require(0 not in shape, "it is empty")
            return self("Reshape", value, shape=reshape_target(value.shape, shape, self.patch.graph))
        sizes = [self._measured(size, [value, *measured]) for size in shape]
        return self.reshape_exactly(value, self("Concat", *sizes, axis=0))

    def reshape_exactly(self, value: Value, sizes: Value) -> Value:
        """A size of 0 means 0, in any opset."""
        if min(self.target.newest_opset or 14, self.patch.graph.model.opset) >= 14:
            return self("Reshape", value, sizes, allowzero=1)
        # Here 0 copies the operand's size, so the operand first gets a 0 in the same places, and 1 in the others.
        zeros = self.cast(self.cast(sizes, TensorProto.BOOL), TensorProto.INT64)
        return self("Reshape", self("Expand", self("Reshape", value, shape=[-1]), zeros), sizes)

    def _measured(self, size: Dim, values: Sequence[Value]) -> Value:
        if isinstance(size, int):
            return self.integers([size])
        for value in values:
            dynamic = [(axis, dim) for axis, dim in enumerate(known_shape(value)) if not isinstance(dim, int)]
            for start, stop in itertools.combinations(range(len(dynamic) + 1), 2):
                if isinstance(factor := exact_quotient(size, math.prod(dim for _, dim in dynamic[start:stop])), int):
                    parts = [self.size(value, axis) for axis, _ in dynamic[start:stop]]
                    return reduce(partial(self, "Mul"), parts + [self.integers([factor])] * (factor != 1))
        raise Refusal("one of its sizes is dynamic", flag="--input-shape")

    def _accepted(self, node: Node) -> list[Value]:
        if not (objections := self.objections(node)):
            return node.outputs
        if (known := fixed_mask(node.output)) is not None:
            return [self.patch.constant(known)]
        for spell in (each for each in _SPELLINGS.get(node.op, ()) if each not in self._in_use):
            self._in_use.append(spell)
            try:
                results = _listed(spell(self, node) or ())
            except Refusal:
                continue
            finally:
                self._in_use.pop()
            if len(whole := list(filter(None, results))) >= len(node.outputs):
                return whole
        raise Refusal(f"that takes {node.op}, and {next(iter(objections.values()))}")


def _listed(results: Value | Sequence[Value | None]) -> Sequence[Value | None]:
    return [results] if isinstance(results, Value) else results
