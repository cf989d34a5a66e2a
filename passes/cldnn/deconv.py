"""A ConvTranspose as Convs with one set of filters for each phase of the stride."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from optimizer.graph import Array, Node, Value
from optimizer.graph.operands import constant_array
from optimizer.graph.windows import window_attributes, windows_of
from optimizer.ops.analyses.rounding import require_no_tie_after
from optimizer.ops.arguments import OPEN_ENDS
from optimizer.rewrite import Context, Pass, Patch, option, require, rule
from optimizer.units import format_size

from .phases import NO_TAP, Phases, plan_axis
from .shuffle import has_depth_to_space, interleave_phases

_MAX_NEW_BYTES = 2**30


@dataclass(frozen=True)
class Options:
    zero_taps: bool = option(
        False, "Always make one Conv, with weights of 0 where a phase has no tap. Inf and NaN then reach more outputs."
    )


@rule("ConvTranspose")
def deconv_to_conv(deconv: Node) -> Patch | None:
    """conv_transpose(x, W) = conv(x, W with its channel axes swapped and its taps reversed), at stride 1."""
    return None if _is_strided(deconv) else _lowered(deconv, False)


@rule("ConvTranspose")
def deconv_to_subpixel(deconv: Node, context: Context[Options]) -> Patch | None:
    """conv_transpose(x, W, stride) = depth_to_space(conv(x, the taps of W sorted by their phase of the stride))."""
    return _lowered(deconv, context.options.zero_taps) if _is_strided(deconv) else None


def _is_strided(deconv: Node) -> bool:
    return any(stride != 1 for stride in deconv.attr("strides", ()))


def _lowered(deconv: Node, allows_zeros: bool) -> Patch:
    windows, group = windows_of(deconv), deconv.attr("group")
    weights = constant_array(deconv.input(1))
    require(weights.size, "its weights are empty")
    require(np.isfinite(weights).all(), "its weights are not all finite, so a Conv would make NaN of its padding")
    require_no_tie_after(deconv.output)
    strides = [window.stride for window in windows]
    channels, phases = weights.shape[1] * group, math.prod(strides)
    _require_room(channels * phases * 8, weights)
    axes = [plan_axis(window, allows_zeros) for window in windows]
    convs = [*product(*(axis.parts for axis in axes))]
    taps = math.prod(sum(part.taps.size for part in axis.parts) for axis in axes)
    _require_room(math.prod(weights.shape[:2]) * taps * weights.itemsize, weights)
    # DepthToSpace's first mode wants the phase outermost, where it would tear a group's filters apart.
    phase_first = group == 1 and has_depth_to_space(strides)
    places = [_channel_places(parts, channels, strides, phase_first) for parts in convs]
    is_whole = sum(map(len, places)) == channels * phases
    patch, results = Patch(deconv), []
    for index, parts in enumerate(convs):
        bias: Value | Array | None = deconv.optional_input(2) if is_whole else None
        if isinstance(bias, Value) and (count := len(places[index]) // channels) > 1:
            bias = (np.tile if phase_first else np.repeat)(constant_array(bias), count)
        key = "phases", deconv.input(1), windows, group, allows_zeros, index
        filters = patch.derived(key, partial(_filters, weights, group, parts, phase_first))
        geometry = window_attributes([part.window for part in parts])
        results.append(patch.op("Conv", deconv.input(0), filters, bias, name=deconv.name, group=group, **geometry))
    result = _in_order(patch, results, np.concatenate(places), channels * phases, len(axes))
    if phases > 1:
        result = interleave_phases(patch, result, channels, strides, phase_first)
    if cropped := {index: axis.crop for index, axis in enumerate(axes, start=2) if any(axis.crop)}:
        starts, ends = zip(*((begin, -end or OPEN_ENDS[-1]) for begin, end in cropped.values()), strict=True)
        result = patch.op("Slice", result, starts=starts, ends=ends, axes=list(cropped))
    if not is_whole and (offsets := deconv.optional_input(2)):
        result = patch.op("Add", result, constant_array(offsets).reshape(-1, *[1] * len(axes)))
    return patch.replace(deconv.output, result)


def _require_room(size: int, weights: Array) -> None:
    require(size <= max(_MAX_NEW_BYTES, weights.nbytes), f"its weights would grow to {format_size(size)}")


def _channel_places(parts: Sequence[Phases], channels: int, strides: list[int], phase_first: bool) -> Array:
    """Where each channel of one Conv's result stands among those of all phases."""
    phases = np.ravel_multi_index(np.ix_(*(part.phases for part in parts)), strides).ravel()
    if phase_first:
        return np.add.outer(phases * channels, np.arange(channels)).ravel()
    return np.add.outer(np.arange(channels) * math.prod(strides), phases).ravel()


def _in_order(patch: Patch, results: list[Value], places: Array, count: int, rank: int) -> Value:
    """The Convs' channels, each at its place. The places that are left over hold zeros."""
    joined = patch.op("Concat", *results, axis=1) if len(results) > 1 else results[0]
    if np.array_equal(places, np.arange(count)):
        return joined
    if len(places) < count:
        joined = patch.op("Pad", joined, pads=[0] * (rank + 2) + [0, 1] + [0] * rank)
    sources = np.full(count, len(places), np.int64)
    sources[places] = np.arange(len(places))
    return patch.op("Gather", joined, sources, axis=1)


def _filters(weights: Array, group: int, parts: Sequence[Phases], phase_first: bool) -> Array:
    filters = weights.reshape(group, -1, *weights.shape[1:])
    for index, part in enumerate(parts):  # each spatial axis becomes two: the phase, and the place in the kernel
        filters = filters.take(part.taps, axis=(axis := 3 + 2 * index))
        filters[(*[slice(None)] * axis, part.taps == NO_TAP)] = 0
    phases, places = range(3, filters.ndim, 2), range(4, filters.ndim, 2)
    order = (0, *phases, 2, 1, *places) if phase_first else (0, 2, *phases, 1, *places)
    return filters.transpose(order).reshape(-1, filters.shape[1], *(part.window.kernel for part in parts))


DECONV_TO_CONV = Pass(
    name="deconv-to-conv",
    summary="Turn a ConvTranspose of stride 1 into a Conv.",
    rules=[deconv_to_conv],
    origin="OpenVINO clDNN, pre_replace_deconv",
    helps="On devices whose Conv is faster than their ConvTranspose, or that have none. On a CPU it is often slower.",
    differences="Takes any group, dilation and padding, in 1-D to 3-D. Where a pad would be negative, a Slice crops.",
    example=("y = ConvTranspose<pads=[0,0,0,0]>(x, W)", "y = Conv<pads=[2,2,2,2]>(x, W flipped)"),
    lowering=True,
)

DECONV_TO_SUBPIXEL = Pass(
    name="deconv-to-subpixel",
    summary="Turn a strided ConvTranspose into a Conv with more channels, which are then interleaved.",
    rules=[deconv_to_subpixel],
    options=Options,
    origin="OpenVINO clDNN, pre_replace_deconv",
    helps="On devices whose Conv is faster than their ConvTranspose, or that have none. On a CPU it is slower.",
    differences=(
        "Takes any kernel, stride, padding, group and dilation, in 1-D to 3-D, where upstream takes one 9x9 case. "
        "The result has the size that ONNX defines, which may be less than the stride times the input's. "
        "Where the stride does not divide the kernel, phases with different numbers of taps get a Conv each. "
        "Upstream fills them up with zeros, which `zero-taps` asks for."
    ),
    example=("y = ConvTranspose<strides=[2,2]>(x, W)", "y = DepthToSpace<blocksize=2>(Conv(x, W by phase))"),
    lowering=True,
)
