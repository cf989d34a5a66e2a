"""Which Convs and pools a device runs in hardware."""

import math
from collections.abc import Iterator, Sequence

from optimizer.graph import Dim, Node, Refusal, Value
from optimizer.graph.operands import fixed_dims, fixed_shape, known_shape
from optimizer.graph.windows import Window, windows_of
from optimizer.targets.target import Target, WindowLimits


def is_hardware_op(node: Node | None, target: Target) -> bool:
    """Whether the profile describes hardware for the node's op, and the node is proven to be within its limits."""
    return node is not None and node.op in target.limits.windows and not hardware_obstacles(node, target)


def hardware_obstacles(node: Node, target: Target) -> list[str]:
    """Why a node is outside the limits that the profile sets for its op. Empty if the profile sets none."""
    limits = target.limits.windows.get(node.op)
    reasons: list[str] = []
    try:
        for reason in _obstacles(node, limits) if limits else ():
            reasons.append(reason)
    except Refusal as refusal:
        reasons.append(refusal.reason)
    return reasons


def excess(what: str, size: Dim, limit: int | None) -> Iterator[str]:
    """The reason, if there is one, why a size is not known to be within its limit."""
    if limit is not None and not isinstance(size, int):
        yield f"{what} is dynamic, and the limit is {limit:,}; pass --input-shape"
    elif limit is not None and isinstance(size, int) and size > limit:
        yield f"{what} is {size:,}, above the limit of {limit:,}"


def _obstacles(node: Node, limits: WindowLimits) -> Iterator[str]:
    windows = windows_of(node)
    if limits.dimensions and not _has_dimensions(node, windows, limits.dimensions):
        yield f"it is {len(windows)}-D, not {limits.dimensions}-D"
    yield from excess("its kernel side", max(window.kernel for window in windows), limits.max_kernel)
    yield from excess("its stride", max(window.stride for window in windows), limits.max_stride)
    yield from excess("its dilation", max(window.dilation for window in windows), limits.max_dilation)
    if limits.equal_strides and len({window.stride for window in windows}) > 1:
        yield "its strides differ"
    if limits.max_batch:
        yield from excess("its batch", known_shape(node.input(0))[0], limits.max_batch)
    if limits.filter_multiple or limits.max_filter_elements:
        filters, *filter_shape = fixed_shape(node.input(1))
        if filters % (limits.filter_multiple or 1):
            yield f"its number of filters, {filters}, is no multiple of {limits.filter_multiple}"
        yield from excess("the size of a filter", math.prod(filter_shape), limits.max_filter_elements)
    if limits.myriad_exceptions and len(windows) == 2:
        yield from _myriad_pool_obstacles(node, windows)


def _has_dimensions(node: Node, windows: Sequence[Window], wanted: int) -> bool:
    """Exporters often write a 1-D op as a 2-D one of height 1, so axes along which nothing slides may be spare."""
    axes = zip((node.input(0).shape or ())[2:], windows, strict=False)
    spare = sum(size == 1 and window.output_size(1) == window.kernel == 1 for size, window in axes)
    return len(windows) - spare <= wanted <= len(windows)


def _myriad_pool_obstacles(pool: Node, windows: Sequence[Window]) -> Iterator[str]:
    if any(value.uses for value in pool.outputs[1:]):
        yield "its Indices are used"
    geometry = {(window.kernel, window.stride) for window in windows}
    if pool.op == "AveragePool":
        kernel, stride = min(geometry)
        if geometry in ({(3, 2)}, {(5, 3)}) or all(window.kernel == 1 for window in windows):
            yield f"the device has no {kernel}x{kernel}/{stride} average"
        is_padded = any(window.begin or window.end for window in windows)
        if is_padded and not pool.attr("count_include_pad") and max(_sides(pool.output)) <= 5:
            yield "it is an average that excludes padding, with an output of at most 5x5"
    if any(window.kernel % 2 == 0 for window in windows):
        height, width = sides = _sides(pool.input(0))
        for window, side in zip(windows, sides, strict=True):
            if window.kernel % 2 == 0 and side % 2 and not (window.begin or window.end):
                yield f"its even kernel meets an odd, unpadded side of {side}"
                break
        if width > 1000 or height > 700:
            yield "its kernel is even, and its input is wider than 1000 or higher than 700"
    keeps_size = geometry == {(2, 1)} and pool.attr("auto_pad") == "SAME_UPPER"
    if keeps_size and not any(side % 2 for side in _sides(pool.output)):
        yield "it is 2x2/1 with SAME_UPPER and an even output"


def _sides(value: Value) -> tuple[int, ...]:
    return fixed_dims(known_shape(value)[2:], "whether the device runs it depends on a dynamic height or width")
