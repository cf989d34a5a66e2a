"""Choosing the inputs and the form of an Attention node, so that it does as much of the work around it as it can."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from optimizer.graph import Dim, Graph, Node, Value
from optimizer.ops.floors import are_positive
from optimizer.rewrite import Context, Patch, Refusal

from ...chains.transposes import Layout
from ..layouts import HEADS, Move, View, destinations, find_move, make_layout, origins
from .sizes import Widening

HEADS_APART, HEADS_JOINED = "b h s d", "b s hd"
"""The two layouts that the op takes."""


class _Choice(NamedTuple):
    view: View
    move: Move

    @property
    def saving(self) -> int:
        return self.view.freed - self.move.cost


class _Memory(NamedTuple):
    """The ways to supply keys and values, and the Concats that append them to a cache."""

    keys: list[View]
    values: list[View]
    appends: tuple[Node, ...] = ()


class Plan(NamedTuple):
    form: str
    operands: tuple[_Choice, _Choice, _Choice]
    result: _Choice
    appends: tuple[Node, ...]
    widening: Widening | None = None
    in_float32: bool = False
    """Whether operands of float16 are cast up, and the result back."""

    @property
    def saving(self) -> int:
        """In nodes."""
        return sum(choice.saving for choice in (*self.operands, self.result))

    @property
    def sizes(self) -> set[Dim]:
        """The batches, lengths and widths, none of which onnxruntime lets be 0."""
        return {choice.view.size(index) for choice in (*self.operands, self.result) for index in "bsd"}

    def emit(
        self,
        patch: Patch,
        scale: float,
        extras: list[Value | None],
        outputs: int = 1,
        zeroes_nan: bool = False,
        **attributes: Any,
    ) -> Node:
        """Add the node and make it replace the result. `extras` are its mask and its cache."""
        query, key, _ = (choice.view for choice in self.operands)
        inputs = [choice.move.emit(patch, choice.view.value) for choice in self.operands]
        if self.widening:
            inputs = self.widening.emit(patch, inputs)
        if self.in_float32:
            inputs = [patch.op("Cast", value, to=TensorProto.FLOAT) for value in inputs]
            extras = [value and patch.op("Cast", value, to=TensorProto.FLOAT) for value in extras]
        if self.appends:
            extras, outputs = [extras[0], *(append.input() for append in self.appends)], 3
        is_joined = self.form == HEADS_JOINED
        attributes |= {
            "scale": scale * query.scale * key.scale,
            "q_num_heads": query.size(HEADS) if is_joined else None,
            "kv_num_heads": key.size(HEADS) if is_joined else None,
        }
        node = patch.node("Attention", *inputs, *extras, outputs=outputs, **attributes)
        result = self._with_nan_weights_zeroed(patch, node) if zeroes_nan else node.output
        result = patch.op("Cast", result, to=TensorProto.FLOAT16) if self.in_float32 else result
        patch.replace(self.result.view.value, self.result.move.emit(patch, result))
        for append, present in zip(self.appends, node.outputs[1:], strict=False):
            patch.replace(append.output, present)
        return node

    def _with_nan_weights_zeroed(self, patch: Patch, node: Node) -> Value:
        """A row of weights that is NaN becomes zeros. Those mix finite values to 0, and any others to NaN."""
        query, _, value = (choice.view for choice in self.operands)
        heads, shared, size = query.size(HEADS), value.size(HEADS), value.size("d")
        assert isinstance(heads, int) and isinstance(shared, int)
        values = node.outputs[2] if self.appends else node.input(2)
        if values.rank == 3 and heads != shared:
            values = patch.op("Transpose", patch.op("Reshape", values, shape=[0, 0, shared, -1]), perm=[0, 2, 1, 3])
        mean = patch.op("ReduceMean", values, axes=[-2])
        zeros = patch.op("Sub", mean, mean)
        if heads != shared:
            zeros = patch.op("Gather", zeros, np.arange(heads, dtype=np.int64) // (heads // shared), axis=1)
        if zeros.rank != node.output.rank:
            zeros = patch.op("Reshape", zeros, shape=[0, 1, heads * size if isinstance(size, int) else -1])
        return patch.op("Where", patch.op("IsNaN", node.output), zeros, node.output)


def require_filled(sizes: Iterable[Dim], graph: Graph, context: Context[None]) -> None:
    """Refuse if one of these sizes of an Attention may be 0, unless the user asked for the op. Call it last."""
    if are_positive(graph, sizes):
        return
    reason = "onnxruntime's Attention refuses an empty batch or sequence"
    if not context.is_asked_for:
        raise Refusal(reason, opset=graph.model.opset).about("Attention")
    context.notes.append(
        "the result has Attention, which refuses an empty batch or sequence in onnxruntime; "
        "pass --skip recognize-attention if the model is given those"
    )


def best_plan(query: View, key: View, value: View, result: View, *, has_cache: bool, may_cache: bool) -> Plan | None:
    """With `has_cache`, the op also returns keys and values, so it must get them at their present scale and count."""
    queries, results = origins(query, scales=True), destinations(result)
    keys = origins(key, scales=not has_cache, repeats=not has_cache)
    memories = [_Memory(keys, origins(value, repeats=not has_cache))]
    if may_cache and (cached := _cached(memories[0], result.value.graph)):
        memories.append(cached)
    plans = []
    # With the heads joined, onnx infers a width of 0 for the result of values whose width it does not know.
    forms = (HEADS_APART, HEADS_JOINED) if isinstance(value.size("d"), int) else (HEADS_APART,)
    for memory, form in product(memories, forms):
        asked = _best(_inputs(queries, form, query.size(HEADS)))
        made = _layout(result, form, result.size(HEADS))
        given = _best(_Choice(view, move) for view in results if (move := find_move(made, view.layout)))
        for heads in dict.fromkeys(view.size(HEADS) for view in memory.keys):
            chosen_keys, values = _best(_inputs(memory.keys, form, heads)), _best(_inputs(memory.values, form, heads))
            if asked and chosen_keys and values and given:
                plans.append(Plan(form, (asked, chosen_keys, values), given, memory.appends))
    return max(plans, key=lambda plan: plan.saving, default=None)


def _layout(view: View, form: str, heads: Dim) -> Layout:
    return make_layout(form, b=view.size("b"), h=heads, s=view.size("s"), d=view.size("d"))


def _inputs(views: list[View], form: str, heads: Dim) -> Iterator[_Choice]:
    for view in views:
        if view.size(HEADS) == heads and (move := find_move(view.layout, _layout(view, form, heads))):
            yield _Choice(view, move)


def _best(choices: Iterator[_Choice]) -> _Choice | None:
    return max(choices, key=lambda choice: (choice.saving, -choice.move.cost), default=None)


def _cached(memory: _Memory, graph: Graph) -> _Memory | None:
    keys, values = _appended(memory.keys, graph), _appended(memory.values, graph)
    if not keys or not values or keys[1][0].size("s") != values[1][0].size("s"):
        return None
    return _Memory(keys[1], values[1], (keys[0], values[0]))


def _appended(views: list[View], graph: Graph) -> tuple[Node, list[View]] | None:
    """The Concat of past and new positions at which the views end, and the views of the new ones."""
    view = views[-1]
    append, shape = view.value.made_by("Concat"), view.value.shape
    if not append or len(append.inputs) != 2 or append.attr("axis") not in (2, -2):
        return None
    # The op will make this value, so none of its inputs may depend on it.
    readers = [reader for reader, _ in view.value.uses if reader is not append.graph.sink]
    if view.freed != len(views) - 1 or len(readers) != 1 or any(each.value.graph is not graph for each in views):
        return None
    new = append.input(1)
    if view.layout != _layout(view, HEADS_APART, view.size(HEADS)) or shape is None or new.shape is None:
        return None
    layout = make_layout(HEADS_APART, b=shape[0], h=shape[1], s=new.shape[2], d=shape[3])
    return append, origins(View(new, layout, view.freed + 1, view.scale))
