"""The geometry of sliding windows: Conv, ConvTranspose and pools, with `auto_pad` and `output_shape` resolved."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from optimizer.graph.dims import Dim
from optimizer.graph.ir import Node
from optimizer.graph.refusal import Refusal, require


class Window(NamedTuple):
    """A window along one spatial axis. For ConvTranspose, `begin` and `end` crop the result."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    begin: int = 0
    end: int = 0
    ceil_mode: bool = False
    transposed: bool = False
    output_padding: int = 0

    @property
    def span(self) -> int:
        """The distance from the first tap to the last, inclusive."""
        return self.dilation * (self.kernel - 1) + 1

    def output_size(self, size: Dim) -> Dim:
        if self.transposed:
            return (size - 1) * self.stride + (self.span + self.output_padding - self.begin - self.end)
        reach = self.begin + self.end - self.span
        if self.ceil_mode:  # the last window may overhang, but has to start before the end padding
            reach = min(reach + self.stride - 1, self.begin - 1)
        return (size + reach) // self.stride + 1


def windows_of(node: Node) -> tuple[Window, ...]:
    """One window per spatial axis, with explicit pads. Refuses where they depend on a dynamic size."""
    kernel = _kernel_shape(node)
    rank = len(kernel)
    pads = node.attrs.get("pads") or (0,) * 2 * rank
    auto_pad = node.attrs.get("auto_pad") or "NOTSET"
    strides, dilations = (node.attrs.get(name) or (1,) * rank for name in ("strides", "dilations"))
    output_padding = node.attrs.get("output_padding") or (0,) * rank
    if {len(strides), len(dilations), len(output_padding), len(pads) / 2} != {rank} or min(*strides, *dilations) < 1:
        raise Refusal("its strides, dilations or pads do not fit its kernel")
    ceil_mode, transposed = bool(node.attrs.get("ceil_mode")), node.op == "ConvTranspose"
    require(auto_pad == "NOTSET" or not any(pads), "it has both auto_pad and pads")
    require(auto_pad == "NOTSET" or not ceil_mode, "runtimes disagree on auto_pad with ceil_mode")
    windows = tuple(
        Window(kernel[i], strides[i], dilations[i], pads[i], pads[rank + i], ceil_mode, transposed, output_padding[i])
        for i in range(rank)
    )
    wanted = node.attrs.get("output_shape", ())[-rank:]
    if not wanted and not auto_pad.startswith("SAME"):
        return windows
    shape = node.input(0).shape
    sizes = [dim if isinstance(dim, int) else None for dim in shape[2:]] if shape else [None] * rank
    resolved = []
    for window, size, output in zip(windows, sizes, wanted or [None] * rank, strict=True):
        total = _total_padding(window, size, output)
        if output is not None and -window.stride < total < 0:  # a little more than the taps reach: added at the end
            window, total = window._replace(output_padding=window.output_padding - total), 0
        require(total >= 0, "its implied padding is negative, on which runtimes disagree")
        begin = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        resolved.append(window._replace(begin=begin, end=total - begin))
    return tuple(resolved)


def window_attributes(windows: Sequence[Window]) -> dict[str, Any]:
    """The attributes that give a node these windows. Those that are None are to be left out."""

    def unless_all(default: int, items: list[int]) -> list[int] | None:
        return items if any(item != default for item in items) else None

    return {
        "auto_pad": None,
        "output_shape": None,
        "kernel_shape": [window.kernel for window in windows],
        "strides": [window.stride for window in windows],
        "pads": [window.begin for window in windows] + [window.end for window in windows],
        "dilations": unless_all(1, [window.dilation for window in windows]),
        "output_padding": unless_all(0, [window.output_padding for window in windows]),
        "ceil_mode": 1 if any(window.ceil_mode for window in windows) else None,
    }


def _kernel_shape(node: Node) -> tuple[int, ...]:
    if kernel := node.attrs.get("kernel_shape"):
        return tuple(kernel)
    weights = node.optional_input(3 if node.op == "QLinearConv" else 1)
    shape = weights.static_shape if weights else None
    if shape is None or len(shape) < 3:
        raise Refusal("its kernel size is unknown")
    return shape[2:]


def _total_padding(window: Window, size: int | None, output: int | None) -> int:
    if window.transposed and output is None:
        return window.span + window.output_padding - window.stride
    require(window.transposed or window.dilation == 1, "runtimes disagree on auto_pad with dilation")
    if not window.transposed and window.stride == 1:
        return window.span - 1
    if size is None:
        raise Refusal("its padding depends on a dynamic size", flag="--input-shape")
    if output is not None:
        return (size - 1) * window.stride + window.span + window.output_padding - output
    total = (-(-size // window.stride) - 1) * window.stride + window.span - size
    return 0 if total == -1 else total  # a runtime that accepts this starts at the first element
