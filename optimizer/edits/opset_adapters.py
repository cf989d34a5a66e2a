"""The changes between opsets that onnx's version converter gets wrong, or that its schemas do not show."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from optimizer.errors import Refusal
from optimizer.graph import Array, Node, Value
from optimizer.graph.operands import constant_array, operand
from optimizer.graph.tensor import numpy_dtype


class Draft:
    """An editable copy of a node, and the nodes that go before and after it."""

    def __init__(self, node: Node, version: int, infer: Callable[[], None]) -> None:
        self.node = node
        self.version = version
        self._infer = infer
        self._before: list[NodeProto] = []
        self.after: list[NodeProto] = []

    @cached_property
    def proto(self) -> NodeProto:
        copy = NodeProto()
        copy.CopyFrom(self.node.proto)
        return copy

    @property
    def is_edited(self) -> bool:
        return self.proto != self.node.proto

    def nodes(self) -> list[NodeProto]:
        return [*self._before, self.proto, *self.after]

    def rises_to(self, opset: int) -> bool:
        return self.node.opset < opset <= self.version

    def falls_below(self, opset: int) -> bool:
        return self.version < opset <= self.node.opset

    def inferred_input(self, index: int = 0) -> Value:
        self._infer()
        return self.node.input(index)

    def fresh_name(self) -> str:
        return self.node.model.value_names.fresh(f"{self.node.label}@opset")

    def set(self, name: str, setting: Any) -> None:
        """Set an attribute, or drop it for None."""
        for index, attribute in enumerate(self.proto.attribute):
            if attribute.name == name:
                del self.proto.attribute[index]
                break
        if setting is not None:
            self.proto.attribute.append(helper.make_attribute(name, setting))

    def before(self, op: str, *inputs: str, **attributes: Any) -> str:
        self._before.append(helper.make_node(op, inputs, [self.fresh_name()], **attributes))
        return str(self._before[-1].output[0])

    def constant(self, array: Array) -> str:
        return self.before("Constant", value=numpy_helper.from_array(array))


def _softmax(draft: Draft) -> bool:
    """Before opset 13 these ops work on all axes from `axis` on, taken together."""
    if not (draft.rises_to(13) or draft.falls_below(13)):
        return False
    axis = draft.node.attr("axis")
    shape = None if axis == -1 and draft.version >= 11 else draft.inferred_input().shape
    if axis == -1 or (shape is not None and all(dim == 1 for dim in shape[axis:][1:])):
        draft.set("axis", axis % len(shape) if shape else axis)
        return True
    if draft.falls_below(13):
        raise Refusal("before opset 13 it cannot work on a single axis other than the last")
    source, result = draft.proto.input[0], draft.proto.output[0]
    sizes = draft.before("Shape", source)
    draft.proto.input[0] = draft.before("Flatten", source, axis=axis)
    draft.proto.output[0] = draft.fresh_name()
    draft.set("axis", -1)
    allowzero = 1 if draft.version >= 14 else None
    draft.after.append(helper.make_node("Reshape", [draft.proto.output[0], sizes], [result], allowzero=allowzero))
    return True


def _resize(draft: Draft) -> bool:
    """Upsample and the first Resize place their samples in another way than the later default."""
    node, proto = draft.node, draft.proto
    if draft.falls_below(11):
        raise Refusal("before opset 11 it places its samples in another way")
    if draft.rises_to(11):
        scales = proto.input[1] if node.opset >= 9 else draft.constant(np.array(operand(node, "scales"), np.float32))
        proto.op_type = "Resize"
        proto.input[1:] = ["" if draft.version >= 13 else draft.constant(np.zeros(0, np.float32)), scales]
        draft.set("scales", None)
        draft.set("coordinate_transformation_mode", "asymmetric")
        if node.attr("mode") == "nearest":
            draft.set("nearest_mode", "floor" if node.op == "Upsample" else _first_nearest_mode(node))
        return True
    if draft.rises_to(13):
        if node.attr("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
            raise Refusal("its mode tf_half_pixel_for_nn is gone from opset 13 on")
        for index, value in enumerate(node.inputs):
            if index and value and value.const is not None and not value.const.size:
                proto.input[index] = ""
        return True
    if draft.falls_below(19) and node.attr("coordinate_transformation_mode") == "half_pixel_symmetric":
        raise Refusal("its mode half_pixel_symmetric needs opset 19")
    if draft.falls_below(13):
        for index in (1, 2):
            if not node.optional_input(index):
                proto.input[index] = draft.constant(np.zeros(0, np.float32))
    return False


def _first_nearest_mode(node: Node) -> str:
    """onnxruntime's Resize of opset 10 rounds down where it enlarges, and up where it shrinks."""
    scales = constant_array(node.input(1))
    if (scales >= 1).all():
        return "floor"
    if (scales <= 1).all():
        return "ceil"
    raise Refusal("it both enlarges and shrinks, which no later rounding mode reproduces")


def _split(draft: Draft) -> bool:
    """From opset 18 on, a Split into equal parts has to say how many."""
    node = draft.node
    if node.optional_input(1) or "split" in node.attrs:
        return False
    if draft.falls_below(18):
        shape = draft.inferred_input().shape
        size = shape[node.attr("axis")] if shape else None
        if not isinstance(size, int) or size % len(node.outputs):
            raise Refusal("its parts are not known to be equal")
    del draft.proto.input[1:]
    draft.set("num_outputs", len(node.outputs) if draft.version >= 18 else None)
    return True


def _group_normalization(draft: Draft) -> bool:
    """Before opset 21, scale and bias hold a number for each group; from then on, one for each channel."""
    if not draft.rises_to(21):
        raise Refusal("before opset 21 it has no scale for each channel")
    groups, shape = draft.node.attr("num_groups"), draft.inferred_input().shape
    if not shape or not isinstance(shape[1], int):
        raise Refusal("its number of channels is not known")
    group_of_channel = draft.constant(np.arange(groups, dtype=np.int64).repeat(shape[1] // groups))
    for index in (1, 2):
        draft.proto.input[index] = draft.before("Gather", draft.proto.input[index], group_of_channel)
    return True


def _roi_align(draft: Draft) -> bool:
    """Opset 16 added a choice of sample positions whose default is not the old behaviour."""
    name = "coordinate_transformation_mode"
    if draft.rises_to(16):
        draft.set(name, "output_half_pixel")
    elif draft.falls_below(16):
        if draft.node.attr(name) != "output_half_pixel":
            raise Refusal("before opset 16 it places its samples in another way")
        draft.set(name, None)
    return True


def _grid_sample(draft: Draft) -> bool:
    """Opset 20 renamed the modes."""
    mode = draft.node.attr("mode").removeprefix("bi")
    draft.set("mode", mode if draft.version >= 20 or mode == "nearest" else f"bi{mode}")
    return True


def _pad(draft: Draft) -> bool:
    """The padding value became an input, which has the type of the data."""
    node = draft.node
    if draft.falls_below(19) and node.attr("mode") == "wrap":
        raise Refusal("its mode wrap needs opset 19")
    if node.opset < 2 or not draft.rises_to(11):
        return False
    draft.proto.input.append(draft.constant(np.array(node.attr("pads"), np.int64)))
    if node.attr("value"):
        if not (dtype := draft.inferred_input().dtype):
            raise Refusal("the type of its input is not known")
        draft.proto.input.append(draft.constant(np.array(node.attr("value"), numpy_dtype(dtype))))
    draft.set("pads", None)
    draft.set("value", None)
    return True


def _clip(draft: Draft) -> bool:
    """The bounds became inputs, which have the type of the data."""
    node = draft.node
    if not draft.rises_to(11):
        return False
    if not (dtype := draft.inferred_input().dtype):
        raise Refusal("the type of its input is not known")
    largest = float(np.finfo(numpy_dtype(dtype)).max)
    for name, default in (("min", -largest), ("max", largest)):
        bound = np.clip(node.attr(name, default), -largest, largest)
        draft.proto.input.append(draft.constant(np.array(bound, numpy_dtype(dtype))))
    del draft.proto.attribute[:]
    return True


def _mod(draft: Draft) -> bool:
    if draft.falls_below(28) and not draft.node.attr("fmod"):
        dtype = draft.inferred_input().dtype
        if not dtype or numpy_dtype(dtype).kind not in "iu":
            raise Refusal("before opset 28 only integers can take the sign of the divisor")
    return False


ADAPTERS: dict[str, Callable[[Draft], bool]] = {
    "Clip": _clip,
    "GridSample": _grid_sample,
    "GroupNormalization": _group_normalization,
    "Hardmax": _softmax,
    "LogSoftmax": _softmax,
    "Mod": _mod,
    "Pad": _pad,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Softmax": _softmax,
    "Split": _split,
    "Upsample": _resize,
}
"""Each edits the draft, and tells whether that completes the conversion."""
