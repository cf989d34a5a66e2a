"""Rules that give an op constant arguments in place of those that are computed from shapes."""

import numpy as np

from optimizer.graph import Dim, Graph, Node, Value
from optimizer.graph.dims import exact_quotient
from optimizer.ops.arguments import axis_slices, reshape_target
from optimizer.ops.elements import INTEGER_RANGES, elements, numbers
from optimizer.ops.floors import ordered
from optimizer.rewrite import Patch, Refusal, require, rule
from optimizer.rewrite.patch import replace_with_copy
from optimizer.shapes.values import DATA_OPS

_FEW_ELEMENTS = 8  # they take about the room of the node that computes them


@rule(*DATA_OPS)
def fold_known_sizes(node: Node) -> Patch | None:
    """Shape(x)[i] = n, where axis i of x is known to have size n; and likewise for arithmetic on sizes."""
    known = {value: items for value in node.outputs if value.uses and (items := numbers(value)) is not None}
    if not known:
        return None
    may_grow = node.op != "Identity" and sum(map(len, known.values())) > _FEW_ELEMENTS
    if may_grow and all(numbers(value) is not None for value in node.reads()):
        return None  # left to fold-constants, which watches the size of the file
    patch = Patch(node)
    for value, items in known.items():
        patch.replace(value, patch.constant(np.array(items, object).reshape(value.static_shape or ()), value.dtype))
    return patch


def _computed(node: Node, index: int) -> Value | None:
    value = node.optional_input(index)
    return value if value is not None and value.const is None and value.producer is not None else None


@rule("Reshape")
def constant_reshape_target(node: Node) -> Patch | None:
    """Reshape(x, computed) = Reshape(x, constant), with 0 for each size that stays and -1 for one other."""
    result = node.output.shape
    if _computed(node, 1) is None or result is None:
        return None
    target = reshape_target(node.input().shape, result, node.graph)
    return replace_with_copy(node, shape=target, allowzero=None)


@rule("Expand")
def constant_expand_target(node: Node) -> Patch | None:
    """Expand(x, [n, 4]) = Expand(x, [1, 4]), where x already has size n."""
    wanted, source = elements(_computed(node, 1)), node.input().shape
    if wanted is None or source is None:
        return None
    aligned = (1,) * (len(wanted) - len(source)) + source[max(len(source) - len(wanted), 0) :]
    pairs = zip(wanted, aligned, strict=True)
    target = [1 if dim == own or (isinstance(own, int) and own != 1) else dim for dim, own in pairs]
    if not all(isinstance(dim, int) for dim in target):
        return None
    return replace_with_copy(node, [node.input(), np.array(target, np.int64)])


@rule("Slice")
def constant_slice_bounds(node: Node) -> Patch | None:
    """x[n - 2 : n] = x[-2:], where n is the size of the axis."""
    if not (_computed(node, 1) or _computed(node, 2)) or (shape := node.input().shape) is None:
        return None
    dtype = node.input(1).dtype
    try:
        parts = axis_slices(node)
    except Refusal:
        return None
    if not all(isinstance(part.step, int) and part.step > 0 for part in parts):
        return None
    patch, inputs = Patch(node), list(node.inputs)
    for index, bounds in ((1, [part.start for part in parts]), (2, [part.end for part in parts])):
        open_end, sizes = INTEGER_RANGES[dtype][1], [shape[part.axis] for part in parts]
        fixed = [_fixed_bound(node.graph, bound, size, open_end) for bound, size in zip(bounds, sizes, strict=True)]
        if _computed(node, index) and None not in fixed:
            inputs[index] = patch.constant(fixed, dtype)
    return patch.replace_node(node, patch.copy(node, inputs)) if inputs != node.inputs else None


def _fixed_bound(graph: Graph, bound: Dim, size: Dim, open_end: int) -> int | None:
    if isinstance(bound, int):
        return bound
    if ordered(graph, size, bound):
        return open_end
    from_end = bound - size
    return from_end if isinstance(from_end, int) and ordered(graph, 0, bound) else None


@rule("Resize")
def constant_resize_scales(node: Node) -> Patch | None:
    """Resize(x, sizes=[n, c, 2h, 2w]) = Resize(x, scales=[1, 1, 2, 2]), for whole multiples of the input's sizes."""
    sizes, shape = elements(_computed(node, 3)), node.input().shape
    if sizes is None or shape is None or node.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    axes = node.attrs.get("axes") or range(len(shape))
    scales = [exact_quotient(size, shape[axis]) for size, axis in zip(sizes, axes, strict=True)]
    if not all(isinstance(scale, int) and scale > 0 for scale in scales):
        return None
    require(node.attr("coordinate_transformation_mode") != "tf_crop_and_resize", "it crops as well as resizes")
    return replace_with_copy(node, [*node.inputs[:2], np.array(scales, np.float32)])
