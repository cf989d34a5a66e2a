"""The revisions of how axes, indices and sizes are given."""

import numpy as np
from onnx import AttributeProto, TensorProto

from optimizer.edits.opset.draft import Draft, adapts, known_dtype
from optimizer.graph import Refusal, Value, require
from optimizer.graph.operands import MOVED_ATTRIBUTES, known_shape
from optimizer.graph.schemas import attribute_types
from optimizer.graph.tensor import numpy_dtype
from optimizer.ops.traits import LAYOUT_OPS, REDUCTIONS

_OTHER_REDUCTIONS = " ".join(REDUCTIONS - {"ReduceSum"})


@adapts(v13="ReduceSum Squeeze", v18=_OTHER_REDUCTIONS)
def empty_axes(draft: Draft) -> None:
    """An empty list of axes is as good as none, unless the node says that it then does nothing."""
    if draft.rises:
        if not draft.attr("axes"):
            draft.set("axes", None)
    elif draft.input(1) and draft.array(1).size:
        draft.set("noop_with_empty_axes", None)
    else:
        del draft.inputs[1:]


@adapts(v10="Slice")
def unit_steps(draft: Draft) -> None:
    if not draft.rises and draft.input(4):
        require((draft.array(4) == 1).all(), "before opset 10 it has no steps")
        del draft.inputs[4:]


@adapts(
    v5="Reshape",
    v9="Upsample",
    v10="Slice TopK",
    v11="Pad",
    v13="ReduceSum Split Squeeze Unsqueeze",
    v18=_OTHER_REDUCTIONS,
)
def move_attributes(draft: Draft) -> None:
    """Attributes became inputs."""
    revision = max(draft.opset, draft.next_opset)
    for name, moved in MOVED_ATTRIBUTES[draft.op].items():
        name = moved.old_name or name
        if moved.since != revision:
            continue
        if draft.rises and name in draft.attributes:
            content = draft.attr(name) if moved.scalar else np.ravel(draft.attr(name))
            dtype = numpy_dtype(moved.dtype) if moved.dtype else draft.dtype()
            draft.set_input(moved.position, draft.constant(content, dtype))
            draft.set(name, None)
        elif not draft.rises and draft.input(moved.position):
            array = draft.array(moved.position)
            kind = attribute_types(draft.op, draft.next_opset)[name]
            if kind in (AttributeProto.INT, AttributeProto.FLOAT):
                require(array.size == 1, f"its {name} is not a single number")
                with np.errstate(over="ignore"):
                    rounds = kind == AttributeProto.FLOAT and abs(array.astype(np.float32).item() - array.item()) > 0
                if rounds:
                    raise Refusal(f"before opset {revision} its {name} is a float32, which cannot hold {array.item()}")
                draft.set(name, array.item())
            else:
                draft.set(name, array.ravel().tolist())
            draft.inputs[moved.position] = ""


@adapts(v23="Squeeze Unsqueeze")
def axes_in_a_list(draft: Draft) -> None:
    if draft.rises and (axes := draft.known_array(1)) is not None and axes.ndim != 1:
        draft.inputs[1] = draft.constant(axes.ravel())


@adapts(
    v11="ArgMax ArgMin Compress Concat Flatten Hardmax LogSoftmax OneHot Softmax Split Squeeze TopK Unsqueeze "
    + " ".join(REDUCTIONS),
    v13="MeanVarianceNormalization",
)
def negative_axes(draft: Draft) -> None:
    """Axes are counted from the end only from opset 11 on."""
    if draft.target >= 11 or draft.rises:
        return
    counted = draft.node.output if draft.op in ("OneHot", "Unsqueeze") else draft.node.input()
    if draft.op in ("OneHot", "TopK") and draft.attr("axis") == -1:  # their default
        draft.set("axis", None)
    elif "axis" in draft.attributes:
        draft.set("axis", _from_the_front(draft.attr("axis"), counted))
    elif "axes" in draft.attributes:
        draft.set("axes", sorted(_from_the_front(axis, counted) for axis in draft.attr("axes")))


@adapts(v11="Slice")
def negative_slice_axes(draft: Draft) -> None:
    if not draft.rises and draft.input(3) and ((axes := draft.array(3)) < 0).any():
        draft.inputs[3] = draft.constant([_from_the_front(axis, draft.node.input()) for axis in axes], axes.dtype)


@adapts(v11="Scan")
def negative_scan_axes(draft: Draft) -> None:
    node = draft.node
    states = len(node.inputs) - draft.attr("num_scan_inputs")
    inputs = [node.input(index) for index in range(states, len(node.inputs))]
    for name, values in (("scan_input_axes", inputs), ("scan_output_axes", node.outputs[states:])):
        if not draft.rises and name in draft.attributes:
            draft.set(name, [_from_the_front(*each) for each in zip(draft.attr(name), values, strict=False)])


def _from_the_front(axis: int, value: Value) -> int:
    return axis if axis >= 0 else axis + len(known_shape(value))


@adapts(v11="Gather")
def negative_gather_indices(draft: Draft) -> None:
    """Indices are counted from the end only from opset 11 on. Before, the size of the axis has to be added."""
    if draft.rises or _is_never_negative(draft.node.input(1)):
        return
    data, indices, dtype = draft.node.input(), draft.known_array(1), draft.dtype(1)
    axis = _from_the_front(draft.attr("axis"), data)
    draft.set("axis", axis)
    size = data.shape[axis] if data.shape else None
    if isinstance(size, int) and indices is not None:
        draft.inputs[1] = draft.constant(np.where(indices < 0, indices + size, indices), dtype)
        return
    to = known_dtype(draft.node.input(1))
    if isinstance(size, int):
        length = draft.constant(size, dtype)
    else:
        sizes = draft.before("Shape", data.name)
        length = draft.before("Cast", draft.before("Gather", sizes, draft.constant(axis)), to=to)
    as_floats = draft.before("Cast", draft.inputs[1], to=TensorProto.FLOAT)  # Less takes integers from opset 9 on
    is_negative = draft.before("Cast", draft.before("Less", as_floats, draft.constant(0, np.float32)), to=to)
    draft.inputs[1] = draft.before("Add", draft.inputs[1], draft.before("Mul", is_negative, length))


@adapts(v11="OneHot Scatter")
def negative_indices(draft: Draft) -> None:
    if not draft.rises and not _is_never_negative(draft.node.input(1 if draft.op == "Scatter" else 0)):
        raise Refusal("its indices may be negative, which needs opset 11")


def _is_never_negative(value: Value) -> bool:
    while source := value.made_by(*LAYOUT_OPS, "Gather", "Identity", "Slice"):
        value = source.input()
    if value.const is not None:
        return bool((value.const.array() >= 0).all())
    if source := value.made_by("TopK"):
        return value is not source.output
    return value.made_by("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape") is not None


@adapts(v14="Reshape")
def literal_zeros(draft: Draft) -> None:
    if not draft.rises and (sizes := draft.known_array(1)) is not None and sizes.all():
        draft.set("allowzero", None)


@adapts(v18="Split")
def number_of_parts(draft: Draft) -> None:
    """From opset 18 on, a Split without sizes says how many parts it has, and the last may be smaller."""
    parts = len(draft.outputs)
    draft.set("num_outputs", parts if draft.rises and not draft.input(1) else None)
    if not draft.rises and not draft.input(1):
        size = draft.shape()[draft.attr("axis")]
        if not isinstance(size, int):
            raise Refusal("its parts are not known to be equal")
        if size % parts:
            part = size // parts + 1
            draft.set_input(1, draft.constant(np.diff(np.minimum(np.arange(parts + 1) * part, size))))


@adapts(v18="Pad")
def padded_axes(draft: Draft) -> None:
    if not draft.rises and draft.input(3):
        pads = np.zeros((2, len(draft.shape())), np.int64)
        pads[:, draft.array(3)] = draft.array(1).reshape(2, -1)
        draft.inputs[1], draft.inputs[3] = draft.constant(pads.ravel()), ""


@adapts(v20="DFT")
def dft_axis(draft: Draft) -> None:
    """The axis became an input, with another default."""
    if draft.rises:
        draft.set_input(2, draft.constant(draft.attr("axis")))
        draft.set("axis", None)
    else:
        draft.set("axis", draft.array(2).item() if draft.input(2) else -2)
        del draft.inputs[2:]
