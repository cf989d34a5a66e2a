"""Ops that change the size of an image."""

import numpy as np

from optimizer.graph import Dim, Node, Shape, Value, require
from optimizer.graph.dims import unknown, unknown_shape
from optimizer.graph.operands import constant_array, fixed_shape, known_shape
from optimizer.graph.refusal import Contradiction
from optimizer.ops.arguments import positive_axes
from optimizer.ops.cuts import Cut, Grid, Reach, Tile
from optimizer.ops.elements import floats, named_elements
from optimizer.ops.floors import larger
from optimizer.ops.registry import Op, register

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_INTERPOLATION_MARGINS = {"nearest": 1, "linear": 1, "bilinear": 1, "cubic": 2}


def _resize(node: Node) -> Shape | None:
    shape, wanted = node.input().shape, node.optional_input(3)
    if shape is None:
        rank = None if wanted is None or "axes" in node.attrs else len(named_elements(wanted) or ())
        return unknown_shape(rank or None)
    axes = positive_axes(node.attrs.get("axes") or range(len(shape)), len(shape))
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


def _move_blocks(node: Node) -> Shape | None:
    if node.input().shape is None:
        return unknown_shape(4)
    (batch, channels, height, width), block = known_shape(node.input()), node.attr("blocksize")
    if node.op == "DepthToSpace":
        return batch, channels // (block * block), height * block, width * block
    if any(isinstance(dim, int) and dim % block for dim in (height, width)):
        raise Contradiction(f"{height} by {width} cannot be cut into blocks of {block}")
    return batch, channels * block * block, height // block, width // block


def _cut_resize(node: Node, axis: int) -> Cut:
    """Scaling up by a whole factor looks the same at every row, so a tile with a margin gives the same values."""
    before, after = fixed_shape(node.input())[axis], fixed_shape(node.output)[axis]
    factor, rank = after // before, len(fixed_shape(node.output))
    axes = [each % rank for each in node.attr("axes") or range(rank)]
    coordinates = node.attr("coordinate_transformation_mode", "asymmetric")
    require(after == factor * before, "it does not scale up by a whole factor")
    require(node.attr("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps the aspect ratio")
    require(not node.attr("antialias"), "it antialiases")
    allowed = ("asymmetric", *_CENTRED, *(["align_corners"] if factor == 1 else []))
    require(coordinates in allowed, f"its coordinate mode {coordinates} depends on the whole size")
    sizes = node.optional_input(3)
    if sizes is None and axis in axes:
        scales = node.attr("scales") or constant_array(node.input(len(node.inputs[:3]) - 1)).tolist()
        require(scales[axes.index(axis)] == factor, "it does not scale up by a whole factor")
    rounding = node.attr("nearest_mode", "floor")
    repeats_rows = node.attr("mode") == "nearest" and (
        rounding.startswith("round") if coordinates in _CENTRED else rounding == "floor"
    )
    margin = 0 if repeats_rows or factor == 1 else _INTERPOLATION_MARGINS[node.attr("mode")]

    def build(tile: Tile) -> list[Value]:
        if sizes is not None:
            shape = list(fixed_shape(node.output))
            shape[axis] = tile.given.length * factor
            tile.inputs[3] = tile.builder.integers([shape[each] for each in axes])
        return tile.cropped(tile.copy()[0], axis, tile.given.start * factor)

    return Cut(axis, after, {0: _upsampling(axis, factor, margin)}, build, grid=Grid(factor), keeps_op=sizes is None)


def _cut_depth_to_space(node: Node, axis: int) -> Cut:
    require(axis != 1, "it mixes channels")
    size, block = fixed_shape(node.output)[axis], node.attr("blocksize") if axis else 1
    if node.op == "SpaceToDepth":
        return Cut(axis, size, {0: Reach(axis, block)})

    def build(tile: Tile) -> list[Value]:
        return tile.cropped(tile.copy()[0], axis, tile.given.start * block)

    return Cut(axis, size, {0: _upsampling(axis, block, 0)}, build, grid=Grid(block))


def _upsampling(axis: int, factor: int, margin: int) -> Reach:
    return Reach(axis, 1, -margin * factor, margin * factor + factor - 1, factor)


register("Resize Upsample", Op(_resize, cut=_cut_resize))
register("DepthToSpace SpaceToDepth", Op(_move_blocks, cut=_cut_depth_to_space))
register("GridSample", Op(lambda node: known_shape(node.input(0))[:2] + known_shape(node.input(1))[1:-1]))
