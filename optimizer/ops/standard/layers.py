"""Shapes of convolutions, pools, resizing, normalization, recurrence and attention."""

from functools import partial, reduce
from typing import cast

import numpy as np

from optimizer.graph import Refusal
from optimizer.graph.dims import Dim, Shape, unknown
from optimizer.graph.dims.order import arguments
from optimizer.graph.ir import Node
from optimizer.graph.operands import known_shape
from optimizer.graph.windows import Window, windows_of
from optimizer.ops.elements import elements, floats, named_elements
from optimizer.ops.equalities import agreed, note_equal
from optimizer.ops.floors import larger, note_floor, truncated_quotient
from optimizer.ops.traits import GLOBAL_POOLS, POOLS
from optimizer.shapes.facts import Contradiction, checked_axis, shape_rule, unknown_shape


@shape_rule("Conv", "ConvInteger", "ConvTranspose", "QLinearConv")
def _conv(node: Node) -> Shape | None:
    source, weights = node.input(0), node.input(3 if node.op == "QLinearConv" else 1)
    shape = source.shape or unknown_shape(weights.rank)
    kernel = weights.shape or unknown_shape(source.rank)
    if shape is None or kernel is None:
        return None
    agreed(node, "the ranks of its input and its weights", len(shape), len(kernel))
    groups = node.attrs.get("group", 1)
    reads, makes = kernel[1] * groups, kernel[0]
    if node.op == "ConvTranspose":
        reads, makes = makes, reads
    agreed(node, "the channels of its input and of its weights", shape[1], reads)
    sizes = _window_positions(node, shape[2:])
    for size in sizes:
        if isinstance(size, int) and size < 1:
            raise Contradiction(f"an input of {list(shape)} is too small for its kernel")
        note_floor(node, size, 1)
    return shape[0], makes, *sizes


@shape_rule(*POOLS)
def _pool(node: Node) -> list[Shape | None]:
    shape = node.input().shape or tuple(unknown() for _ in range(2 + len(node.attr("kernel_shape"))))
    sizes = _window_positions(node, shape[2:])
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise Contradiction(f"an input of {list(shape)} is too small for its kernel")
    return [shape[:2] + sizes] * 2


def _window_positions(node: Node, sizes: Shape) -> Shape:
    try:
        windows = windows_of(node)
    except Refusal:
        return _unpadded_positions(node, sizes)
    return tuple(_positions(node, window, size) for window, size in zip(windows, sizes, strict=True))


def _positions(node: Node, window: Window, size: Dim) -> Dim:
    shortfall = window.span - window.begin - window.end - 1
    if node.op not in POOLS or window.ceil_mode or window.stride == 1 or shortfall <= 0:
        return window.output_size(size)
    # Where the input is smaller than the window, onnxruntime's pools round the count towards zero.
    if shortfall < window.stride and size != 0:
        counts = [window.output_size(each) for each in arguments("max", size)]
        return reduce(partial(larger, node.graph), counts, cast("Dim", 1))
    steps = truncated_quotient(node.graph, size - shortfall - 1, window.stride)
    return unknown() if steps is None else steps + 1


def _unpadded_positions(node: Node, sizes: Shape) -> Shape:
    """The sizes that follow from the attributes even where the pads do not."""
    if wanted := node.attrs.get("output_shape"):
        return tuple(wanted[-len(sizes) :])
    is_dilated = any(step > 1 for step in node.attrs.get("dilations", ()))
    is_plain = node.op != "ConvTranspose" and not is_dilated and not node.attrs.get("ceil_mode")
    if is_plain and node.attrs.get("auto_pad", "").startswith("SAME"):
        strides = node.attrs.get("strides") or (1,) * len(sizes)
        return tuple((size + stride - 1) // stride for size, stride in zip(sizes, strides, strict=True))
    return tuple(unknown() for _ in sizes)


@shape_rule(*GLOBAL_POOLS)
def _global_pool(node: Node) -> Shape:
    shape = known_shape(node.input())
    return shape[:2] + (1,) * (len(shape) - 2)


@shape_rule("BatchNormalization")
def _batch_normalization(node: Node) -> list[Shape | None]:
    return [node.input(0).shape] + [node.input(3).shape] * 4


@shape_rule("LayerNormalization")
def _layer_normalization(node: Node) -> list[Shape | None]:
    shape = known_shape(node.input())
    axis = checked_axis(node.attr("axis"), len(shape))
    statistics = shape[:axis] + (1,) * (len(shape) - axis)
    return [shape, statistics, statistics]


@shape_rule("Resize", "Upsample")
def _resize(node: Node) -> Shape | None:
    shape, wanted = node.input().shape, node.optional_input(3)
    if shape is None:
        return (
            None if wanted is None or "axes" in node.attrs else unknown_shape(len(named_elements(wanted) or ()) or None)
        )
    axes = [checked_axis(axis, len(shape)) for axis in node.attrs.get("axes") or range(len(shape))]
    given = [shape[axis] for axis in axes]
    sizes = _scaled_sizes(node, given) if wanted is None or wanted.shape == (0,) else _wanted_sizes(node, given)
    resized = dict(zip(axes, sizes or [unknown() for _ in axes], strict=True))
    return tuple(resized.get(axis, dim) for axis, dim in enumerate(shape))


def _wanted_sizes(node: Node, given: list[Dim]) -> list[Dim] | None:
    wanted, policy = named_elements(node.input(3)), node.attrs.get("keep_aspect_ratio_policy", "stretch")
    if wanted is None or policy == "stretch":
        return None if wanted is None else [larger(node.graph, size, 0) for size in wanted]
    if not all(isinstance(size, int) and size for size in (*wanted, *given)):
        return None
    old = np.array(given, np.float32)
    ratios = np.array(wanted, np.float32) / old
    return [int(size + 0.5) for size in (old * (ratios.min() if policy == "not_larger" else ratios.max())).tolist()]


def _scaled_sizes(node: Node, given: list[Dim]) -> list[Dim] | None:
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None  # runtimes disagree on whether the region counts
    scales = node.attrs.get("scales") or floats(node.input(1 if node.op == "Upsample" or node.opset < 11 else 2))
    return None if scales is None else [_scaled(*pair) for pair in zip(given, map(float, scales), strict=True)]


def _scaled(size: Dim, scale: float) -> Dim:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    numerator, denominator = scale.as_integer_ratio()
    return size * numerator // denominator if 0 < numerator <= 256 else unknown()  # else float32 would round it


@shape_rule("GRU", "LSTM", "RNN")
def _recurrence(node: Node) -> list[Shape | None]:
    if node.input().rank not in (None, 3):
        raise Contradiction(f"its input has rank {node.input().rank}, not 3")
    length, batch, _ = node.input().shape or (unknown(), unknown(), 0)
    directions = 2 if node.attr("direction") == "bidirectional" else 1
    hidden = node.attrs.get("hidden_size") or known_shape(node.input(2))[-1]
    is_batch_first = bool(node.attrs.get("layout"))
    if is_batch_first:
        batch, length = length, batch
    for state in node.inputs[5:7]:
        if state and state.shape and state.rank == 3:
            batch = agreed(node, "the batches of its input and its state", batch, state.shape[not is_batch_first])
    if is_batch_first:
        return [(batch, length, directions, hidden), (batch, directions, hidden), (batch, directions, hidden)]
    return [(length, directions, batch, hidden), (directions, batch, hidden), (directions, batch, hidden)]


@shape_rule("Attention")
def _attention(node: Node) -> list[Shape | None]:
    query, key, value = (known_shape(node.input(index)) for index in range(3))
    is_packed = len(query) == 3

    def by_heads(shape: Shape, attribute: str) -> Shape:
        heads = node.attrs.get(attribute, 1)
        return shape if len(shape) == 4 else (shape[0], heads, shape[1], shape[2] // heads)

    batch, heads, length, _ = by_heads(query, "q_num_heads")
    key, value = by_heads(key, "kv_num_heads"), by_heads(value, "kv_num_heads")
    note_equal(node, key[2], value[2])
    past = node.optional_input(4)
    total = key[2] + (0 if past is None else past.shape[2] if past.shape else unknown())
    return [
        (batch, length, heads * value[3]) if is_packed else (batch, heads, length, value[3]),
        (batch, key[1], total, key[3]),
        (batch, value[1], total, value[3]),
        (batch, heads, length, total),
    ]


@shape_rule("STFT")
def _short_time_transform(node: Node) -> Shape:
    batch, length = (node.input().shape or (unknown(), unknown()))[:2]
    window, step = node.optional_input(2), elements(node.input(1))
    frame = elements(node.optional_input(3)) or (window and window.shape)
    if not frame:
        return batch, unknown(), unknown(), 2
    steps = truncated_quotient(node.graph, length - frame[0], step[0]) if step else None
    return batch, unknown() if steps is None else steps + 1, frame[0] // 2 + 1 if node.attr("onesided") else frame[0], 2


@shape_rule("GridSample")
def _grid_sample(node: Node) -> Shape:
    return known_shape(node.input(0))[:2] + known_shape(node.input(1))[1:-1]
