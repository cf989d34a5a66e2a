"""A dilated Conv as a dense one over interleaved sub-images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optimizer.graph import Dim, Node, Value
from optimizer.graph.operands import fixed_dims, fixed_shape, known_shape
from optimizer.graph.windows import Window, window_attributes, windows_of
from optimizer.rewrite import Context, Pass, Patch, Refusal, require, rule
from optimizer.rewrite.patch import replace_with_copy
from optimizer.targets.hardware import hardware_obstacles


class _Axis(NamedTuple):
    """Output `q * step + r` is output q of sub-image r, whose element j is input `r * stride + j * step`."""

    window: Window
    size: int

    @property
    def step(self) -> int:
        return self.window.dilation

    @property
    def outputs(self) -> int:
        """Of each sub-image."""
        return -(-self.output_size // self.step)

    @property
    def output_size(self) -> int:
        return (self.size + self.window.begin + self.window.end - self.window.span) // self.window.stride + 1

    @property
    def length(self) -> int:
        """Of each sub-image."""
        return self.size if self.step == 1 else (self.outputs - 1) * self.window.stride + self.window.kernel

    @property
    def pads(self) -> tuple[int, int]:
        """What is added to the input before it is taken apart. The Conv itself pads an axis without dilation."""
        needed = (self.step - 1) * self.window.stride + (self.length - 1) * self.step + 1
        return (0, 0) if self.step == 1 else (self.window.begin, max(needed - self.size - self.window.begin, 0))

    @property
    def dense(self) -> Window:
        return self.window if self.step == 1 else Window(self.window.kernel, self.window.stride)


@rule("Conv")
def dilated_conv_to_dense(conv: Node, context: Context[None]) -> Patch | None:
    """conv(x, W, dilation=d) = interleave(conv(every d-th element of x, W) for each offset)."""
    if set(conv.attr("dilations", ())) <= {1}:
        return None
    windows = [window._replace(dilation=1) if window.kernel == 1 else window for window in windows_of(conv)]
    if all(window.dilation == 1 for window in windows):
        return replace_with_copy(conv, dilations=None)
    batch, _, *sizes = known_shape(conv.input(0))
    patch, sides = Patch(conv), fixed_dims(sizes, "the height and width of its input are dynamic")
    axes = [_Axis(window, side) for window, side in zip(windows, sides, strict=True)]
    require(all(axis.output_size > 0 for axis in axes), "its input is smaller than its kernel")
    filters, inputs_per_group = fixed_shape(conv.input(1))[:2]
    images = _sub_images(patch, conv.input(0), batch, inputs_per_group * conv.attr("group"), axes)
    dense = patch.copy(conv, [images, *conv.inputs[1:]], **window_attributes([axis.dense for axis in axes]))
    if obstacles := hardware_obstacles(dense, context.target):
        raise Refusal(f"the target would not run the dense Conv in hardware either: {obstacles[0]}")
    return patch.replace(conv.output, _interleaved(patch, dense.output, batch, filters, axes))


def _sub_images(patch: Patch, x: Value, batch: Dim, channels: int, axes: Sequence[_Axis]) -> Value:
    """The sub-images of each sample, one after another on the batch axis."""
    begins, ends = zip(*(axis.pads for axis in axes), strict=True)
    if any(begins + ends):
        x = patch.op("Pad", x, pads=[0, 0, *begins, 0, 0, *ends])
    for index, axis in enumerate(axes, start=2):
        if axis.step > 1 and axis.window.stride > 1:  # the sub-images overlap, so no Reshape yields them
            positions = np.add.outer(np.arange(axis.length) * axis.step, np.arange(axis.step) * axis.window.stride)
            x = patch.op("Gather", x, positions.ravel().astype(np.int64), axis=index)
    x = patch.reshape(x, [batch, channels, *(size for axis in axes for size in (axis.length, axis.step))])
    x = patch.op("Transpose", x, perm=_offsets_first(len(axes)))
    return patch.op("Reshape", x, shape=[-1, channels, *(axis.length for axis in axes)])


def _interleaved(patch: Patch, y: Value, batch: Dim, channels: int, axes: Sequence[_Axis]) -> Value:
    y = patch.reshape(y, [batch, *(axis.step for axis in axes), channels, *(axis.outputs for axis in axes)])
    y = patch.op("Transpose", y, perm=np.argsort(_offsets_first(len(axes))).tolist())
    sizes, wanted = [axis.outputs * axis.step for axis in axes], [axis.output_size for axis in axes]
    y = patch.reshape(y, [batch, channels, *sizes])
    if sizes == wanted:
        return y
    return patch.op("Slice", y, starts=[0] * len(axes), ends=wanted, axes=list(range(2, 2 + len(axes))))


def _offsets_first(rank: int) -> list[int]:
    """From [N, C, length, offset, length, offset, ...] to [N, offsets, C, lengths]."""
    return [0, *range(3, 2 + 2 * rank, 2), 1, *range(2, 2 + 2 * rank, 2)]


DILATED_CONV_TO_DENSE = Pass(
    name="dilated-conv-to-dense",
    summary="Turn a dilated Conv into a dense one over interleaved sub-images.",
    rules=[dilated_conv_to_dense],
    origin="OpenVINO VPU, reshapeDilationConv",
    helps="On hardware whose Conv has no dilation.",
    differences=(
        "Stacks the sub-images on the batch axis, so that one Conv serves them all. "
        "Takes any stride, padding and group, and a dilation that differs by axis."
    ),
    example=("y = Conv<dilations=[2,2]>(x, W)", "y = interleave(Conv(4 sub-images of Pad(x), W))"),
    lowering=True,
)
