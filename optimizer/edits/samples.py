"""Following the samples of a batch through a graph, to tell the nodes that keep them apart from those that may not."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress

from optimizer.graph import Model, Node, Refusal, Value
from optimizer.graph.dims import Dim, Shape, exact_quotient
from optimizer.ops.arguments import pads_of, pads_operand, reduced_axes
from optimizer.ops.elements import INTEGER_RANGES, numbers, numbers_operand
from optimizer.ops.traits import (
    ELEMENTWISE,
    GLOBAL_POOLS,
    MEASURES,
    POOLS,
    RECURRENT,
    REDUCTIONS,
    RESHAPES,
    is_training,
)

MARKED_SIZE = 100_003
"""A prime. Where a batch has this many groups of samples, an axis that holds them has a multiple of it."""

_COPIES = frozenset(("ConstantOfShape", "Expand", "Tile"))
_KEEP_PLACES = ELEMENTWISE | _COPIES | {
    *("Bernoulli", "CastLike", "Concat", "DequantizeLinear", "Dropout", "QuantizeLinear", "RandomNormalLike"),
    *("RandomUniformLike", "Resize", "Split", "Transpose", "Upsample"),
}  # fmt: skip
"""They cannot mix along an axis without changing its length."""
_PER_IMAGE = POOLS | GLOBAL_POOLS | {
    *("Conv", "ConvInteger", "ConvTranspose", "DepthToSpace", "GroupNormalization", "InstanceNormalization", "LRN"),
    *("QLinearConv", "SpaceToDepth"),
}  # fmt: skip
_ALONG_AXIS = frozenset(("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK"))
_PRODUCTS = frozenset(("Gemm", "MatMul", "MatMulInteger"))
_FIRST_SIZE_OPERAND = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 2, "Tile": 1}


class SampleFlow:
    """A node that is not known to keep the samples apart is a suspect. It may still do so."""

    def __init__(self, model: Model, batch_axes: Mapping[str, int], group: int) -> None:
        """The model's batch must have `MARKED_SIZE` groups of `group` samples, on these axes of its inputs."""
        graph = model.graph
        self._graph, self._group = graph, group
        self._axis: dict[Value, int | None] = {v: batch_axes[v.name] for v in graph.inputs if v.name in batch_axes}
        """Of each value that is computed from the samples: the axis along which they follow each other, if known."""
        self._sampled = set(self._axis)
        """Those among them that are more than a copy for each sample."""
        self._from_floats = {value for value in self._axis if value.dtype not in INTEGER_RANGES}
        """Those that are floats, or are computed from such."""
        self._counts: set[Value] = set()
        """The values that are computed from the number of samples alone."""
        self._suspects: dict[Node, None] = {}
        for node in graph.nodes:
            self._follow(node)
        self._outputs = {value.name: value for value in graph.outputs if value in self._sampled}
        self.outputs = list(self._outputs)
        """Those that depend on the samples."""

    def upstream(self, output: str) -> list[Node]:
        """The nodes that an output's elements come from, in the order of execution."""
        needed, nodes = {self._outputs[output]}, []
        for node in reversed(self._graph.nodes):
            if node.op not in MEASURES and not needed.isdisjoint(node.outputs):
                needed.update(node.reads())
                nodes.append(node)
        return nodes[::-1]

    def suspects(self, output: str) -> list[Node]:
        return [node for node in self.upstream(output) if node in self._suspects]

    def stacking_axes(self) -> list[int | None]:
        """For each output, the axis that holds its samples, if no node at all is a suspect."""
        return [None if self._suspects else self._axis.get(value) for value in self._graph.outputs]

    def axis_of(self, value: Value) -> int | None:
        return self._axis.get(value)

    def depends_on_batch(self, value: Value) -> bool:
        return value in self._axis or value in self._counts

    def frontier(self, output: str) -> list[Value]:
        """The results of the last suspects. If the samples are apart in these, they are in the output."""
        values = {self._outputs[output]: None}
        for node in reversed(self.upstream(output)):
            if node not in self._suspects and any(value in values for value in node.outputs):
                values |= {value: None for value in node.reads() if value in self._axis}
        return [value for value in values if value.producer in self._suspects]

    def mixing(self, output: str, folded_only: bool = False) -> str | None:
        """How the samples mix on the way to an output, if shapes show it. `folded_only` asks for a built-in batch."""
        result, folding = self._outputs[output], None
        for node in self.upstream(output):
            if not folding and self._folds(node):
                folding = f"the Reshape node '{node.label}' has the batch size built in and folds the samples together"
            is_pick = node.op in ("Gather", "Slice") and _marked_axis(node.input()) is not None
            if is_pick and not folded_only and _lacks_batch(node.output.shape) and _lacks_batch(result.shape):
                return f"the {node.op} node '{node.label}' keeps only some of the samples"
            for value in self._combined(node):
                is_length = value.dtype in INTEGER_RANGES and value not in self._from_floats
                if is_length and result not in node.outputs:
                    continue  # such as the longest of the lengths, which may only decide on padding
                if folding and self._is_folded(value):
                    return f"{folding}, and the {node.op} node '{node.label}' then works across them"
                if not folded_only:
                    return f"the {node.op} node '{node.label}' works across the samples"
            if not folded_only and self._loses_batch(node):
                return f"the {node.op} node '{node.label}' gives one result for all the samples"
        return folding if self._is_folded(result) else None

    def _loses_batch(self, node: Node) -> bool:
        has_batch = any(value in self._from_floats and _marked_axis(value) is not None for value in node.reads())
        return has_batch and all(value in self._sampled and _lacks_batch(value.shape) for value in node.outputs)

    def _follow(self, node: Node) -> None:
        reads = node.reads()
        sizes = node.inputs[_FIRST_SIZE_OPERAND.get(node.op, len(node.inputs)) :]
        is_counted = any(value in self._counts and value not in sizes for value in reads)
        is_sized = not self._counts.isdisjoint(sizes)
        outputs = [value for value in node.outputs if value.name]
        carries = node.op not in MEASURES and any(value in self._axis for value in reads)
        if carries or (node.op in _COPIES and is_sized and not is_counted):
            axes = [_marked_axis(value) for value in outputs]
            if is_counted or not all(self._keeps_apart(node, *each) for each in zip(outputs, axes, strict=True)):
                self._suspects[node] = None
                # In a longer axis they might be interleaved.
                axes = [axis if self._is_bare(value, axis) else None for value, axis in zip(outputs, axes, strict=True)]
            self._sampled.update(() if self._sampled.isdisjoint(reads) else outputs)
            self._from_floats.update(() if self._from_floats.isdisjoint(reads) else outputs)
            self._axis.update(zip(outputs, axes, strict=True))
        elif is_counted or is_sized or any(value in self._axis for value in reads):
            picks = node.op in ("Gather", "Shape", "Slice")
            self._counts.update(value for value in outputs if not (picks and _lacks_batch(value.data)))

    def _keeps_apart(self, node: Node, result: Value, axis: int | None) -> bool:
        is_position = node.op == "MaxPool" and result is not node.output  # counted over the whole batch
        if axis is None or result.shape is None or node.subgraphs or is_position:
            return False
        for index, value in enumerate(node.inputs):
            if value in self._axis:
                own = self._axis[value]
                if own is None or value.shape is None:
                    return False
                if node.op in RESHAPES:
                    if index or math.prod(value.shape[:own]) != math.prod(result.shape[:axis]):
                        return False
                elif value.shape[own] != result.shape[axis] or own in _touched_axes(node, index, len(value.shape)):
                    return False
        return True

    def _combined(self, node: Node) -> list[Value]:
        """The inputs of which the node combines elements along the axis that holds the samples."""
        return [
            value
            for index, value in enumerate(node.inputs)
            if value in self._axis
            and value.shape
            and _marked_axis(value) in (_combined_axes(node, index, len(value.shape)) or ())
        ]

    def _is_bare(self, value: Value, axis: int | None) -> bool:
        return axis is not None and value.shape is not None and value.shape[axis] == MARKED_SIZE * self._group

    def _is_folded(self, value: Value) -> bool:
        """Whether an axis still has the old batch size, and a later one has swallowed the samples."""
        axis = _marked_axis(value)
        return axis is not None and not self._is_bare(value, axis) and self._group in (value.shape or ())[:axis]

    def _folds(self, node: Node) -> bool:
        if node.op != "Reshape" or not self._is_folded(node.output) or self._is_folded(node.input()):
            return False
        # Another axis may happen to be as long as a group, so a larger one counts only where the batch was.
        axis = _marked_axis(node.input())
        return self._group == 1 or (axis is not None and (node.output.shape or ())[axis : axis + 1] == (self._group,))


def _marked_axis(value: Value) -> int | None:
    axes = [axis for axis, dim in enumerate(value.shape or ()) if exact_quotient(dim, MARKED_SIZE) not in (None, 0)]
    return axes[0] if len(axes) == 1 else None


def _lacks_batch(sizes: Shape | None) -> bool:
    """Sizes that follow from the batch's are large, even if they are no multiple of it."""
    return sizes is not None and all(map(_is_other_size, sizes))


def _is_other_size(size: Dim) -> bool:
    if isinstance(size, int):
        return abs(size) < MARKED_SIZE // 2
    return size.atom is not None and size.atom.kind == "input"


def _combined_axes(node: Node, index: int, rank: int) -> Collection[int] | None:
    """The axes of an input along which every element counts towards others. None for an op that has none."""
    everything = range(rank)
    if node.op in _PRODUCTS and index < 2:
        is_transposed = bool(node.attr("transB" if index else "transA"))
        return [max(rank - (2 if bool(index) != is_transposed else 1), 0)]
    if index:
        return None
    if node.op in _ALONG_AXIS:
        flattens = node.op.endswith("max") and node.opset < 13
        return everything[node.attr("axis") :] if flattens else [node.attr("axis") % rank]
    if node.op in ("LayerNormalization", "RMSNormalization"):
        return everything[node.attr("axis", -1) :]
    if node.op in RECURRENT:
        return [1 if node.attr("layout") else 0, 2]
    if node.op in GLOBAL_POOLS or node.op == "InstanceNormalization":
        return everything[2:]
    if node.op == "BatchNormalization":
        return [0, *everything[2:]] if is_training(node) else []
    if node.op == "DynamicQuantizeLinear":
        return everything
    axes: Collection[int] | None = None
    if node.op == "CumSum":
        axes = numbers(node.input(1))
    elif node.op == "MeanVarianceNormalization":
        axes = node.attr("axes") or everything
    elif node.op in REDUCTIONS:
        with suppress(Refusal):
            axes = reduced_axes(node)
    return None if axes is None else [axis % rank for axis in axes]


def _touched_axes(node: Node, index: int, rank: int) -> Collection[int]:
    """The axes of an input along which the node may combine or move elements."""
    if node.op in _KEEP_PLACES or (node.op == "Gather" and index == 1) or (node.op == "Gemm" and index == 2):
        return ()
    if node.op in RECURRENT and index > 3:  # the lengths and states, which have the batch of the first input
        return ()
    if node.op in _PER_IMAGE and index == 0:
        return range(1, rank)
    if node.op == "Gather":
        return [node.attr("axis") % rank]
    with suppress(Refusal):
        if node.op == "Slice" and index == 0 and min(numbers_operand(node, "steps") or [1]) > 0:
            return ()
        if node.op == "Pad" and index == 0 and min(pads_operand(pads_of(node)), default=0) >= 0:
            return ()
    combined = _combined_axes(node, index, rank)
    return range(rank) if combined is None else combined
