"""The revisions of ops that slide a window over an image or take samples from it."""

import numpy as np

from optimizer.edits.opset.draft import Draft, adapts
from optimizer.graph import Refusal, require
from optimizer.graph.windows import window_attributes, windows_of


@adapts(v10="MaxPool", v18="LpPool", v19="AveragePool")
def unit_dilations(draft: Draft) -> None:
    if not draft.rises and set(draft.attr("dilations") or ()) <= {1}:
        draft.set("dilations", None)


@adapts(v22="AveragePool LpPool MaxPool")
def windows_in_the_padding(draft: Draft) -> None:
    """Only from opset 22 on does `ceil_mode` leave out a window that would start in the end padding."""
    if draft.rises or not draft.attr("ceil_mode") or draft.attr("auto_pad") != "NOTSET":
        return
    windows = windows_of(draft.node)
    shape = draft.node.input().shape
    sizes = shape[2:] if shape else [None] * len(windows)
    rounded_up = [each._replace(ceil_mode=False, end=each.end + each.stride - 1) for each in windows]
    if all(
        old.end < old.span or (isinstance(size, int) and old.output_size(size) == new.output_size(size))
        for old, new, size in zip(rounded_up, windows, sizes, strict=True)
    ):
        return
    ends = [
        each.end
        if isinstance(size, int) and each.output_size(size) == each._replace(ceil_mode=False).output_size(size)
        else min(each.end + each.stride, each.span) - 1
        for each, size in zip(windows, sizes, strict=True)
    ]
    if draft.attr("count_include_pad") and ends != [each.end for each in windows]:
        raise Refusal("before opset 22 its ceil_mode may add a window that starts in the padding")
    draft.set("pads", [each.begin for each in windows] + ends)
    draft.set("ceil_mode", None)


@adapts(v11="ConvTranspose")
def implied_padding(draft: Draft) -> None:
    """Opset 11 changed how the padding follows from `auto_pad` and `output_shape`, so below it is spelt out."""
    if not draft.rises and (draft.attr("auto_pad").startswith("SAME") or draft.attr("output_shape")):
        for name, setting in window_attributes(windows_of(draft.node)).items():
            draft.set(name, setting)


@adapts(v11="Resize")
def sample_positions(draft: Draft) -> None:
    """The first Resize places its samples in another way than the later default."""
    require(draft.rises, "before opset 11 it places its samples in another way")
    if draft.attr("mode") == "nearest":
        draft.set("nearest_mode", "floor" if draft.node.op == "Upsample" else _first_nearest_mode(draft))
    draft.set("coordinate_transformation_mode", "asymmetric")
    draft.inputs.insert(1, draft.constant([], np.float32))


def _first_nearest_mode(draft: Draft) -> str:
    """onnxruntime's Resize of opset 10 rounds down where it enlarges, and up where it shrinks."""
    scales = draft.array(1)
    if (scales >= 1).all():
        return "floor"
    require((scales <= 1).all(), "it both enlarges and shrinks, which no later rounding mode reproduces")
    return "ceil"


@adapts(v13="Resize")
def unused_resize_inputs(draft: Draft) -> None:
    """An input that is not used was an empty tensor, and is now left out."""
    if not draft.rises:
        for index in (1, 2):
            draft.set_input(index, draft.input(index) or draft.constant([], np.float32))
        return
    if draft.attr("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise Refusal("its mode tf_half_pixel_for_nn is gone from opset 13 on")
    for index in range(1, len(draft.inputs)):
        value, array = draft.values.get(draft.inputs[index]), draft.constants.get(draft.inputs[index])
        if (value and value.shape == (0,)) or (array is not None and not array.size):
            draft.inputs[index] = ""
    if draft.input(2) and (sizes := draft.values.get(draft.input(3))) and sizes.static_shape:
        draft.inputs[2] = ""


@adapts(v16="RoiAlign")
def roi_positions(draft: Draft) -> None:
    """Opset 16 added a choice of sample positions whose default is not the old behaviour."""
    name = "coordinate_transformation_mode"
    if not draft.rises and draft.attr(name) != "output_half_pixel":
        raise Refusal("before opset 16 it places its samples in another way")
    draft.set(name, "output_half_pixel" if draft.rises else None)


@adapts(v20="GridSample")
def grid_modes(draft: Draft) -> None:
    """Opset 20 renamed the modes, and allows any number of spatial axes."""
    if not draft.rises and 4 not in (draft.node.input().rank, draft.node.input(1).rank):
        raise Refusal("before opset 20 it takes only images with two spatial axes")
    mode = draft.attr("mode").removeprefix("bi")
    draft.set("mode", mode if draft.rises or mode == "nearest" else f"bi{mode}")
