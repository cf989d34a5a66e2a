"""Nodes whose result has another size than onnx's own inference says.

Runtimes trust that inference when they load a model. They refuse it, or fold a Shape node wrongly, once other rewrites
have put the two sizes side by side.
"""

from optimizer.graph import Node, Shape
from optimizer.ops.arguments import positive_axes
from optimizer.ops.traits import POOLS
from optimizer.rewrite import Patch, rule
from optimizer.rewrite.patch import replace_with_copy
from optimizer.runtime.onnxruntime.traps import STATES_SIZE
from optimizer.shapes.declared import ask_onnx


@rule(*POOLS, "ConvTranspose", "Resize", "Squeeze", "Upsample")
def state_disputed_size(node: Node) -> Patch | None:
    """Pool<ceil_mode>(x) = Pool(x) if rounding up adds no window, and else y = Reshape(y, its size), for onnx's sake.

    Before opset 22, onnx counts a last window that starts past the input. It also scales 10 by 0.7 to 6, not 7,
    and adds a ConvTranspose's `output_padding` to the size that `auto_pad` asks for.
    """
    if node.op == "Squeeze":
        return _with_positive_axes(node)
    if node.op in POOLS and not node.attrs.get("ceil_mode"):
        return None
    if node.op == "ConvTranspose" and not node.attr("auto_pad").startswith("SAME"):
        return None
    patch = Patch(node)
    shape = _true_shape(patch, node)
    sizes = _disputed_sizes(node, shape)
    outputs = [value for value in node.outputs if any(reader.mark != STATES_SIZE for reader, _ in value.uses)]
    if not any(sizes) or not outputs:
        return None
    if node.op in POOLS and (rounded_down := patch.copy(node, ceil_mode=None)).output.shape == shape:
        return patch.replace_node(node, rounded_down)
    for value in outputs:
        patch.replace(value, patch.mark(patch.op("Reshape", value, shape=sizes), STATES_SIZE))
    return patch


def _with_positive_axes(squeeze: Node) -> Patch | None:
    """Before opset 11, onnx passes over a negative axis, and onnxruntime counts it from the end."""
    if squeeze.opset >= 11 or min(axes := squeeze.attrs.get("axes") or (0,)) >= 0:
        return None
    return replace_with_copy(squeeze, axes=sorted(positive_axes(axes, squeeze.input().rank)))


def _true_shape(patch: Patch, node: Node) -> Shape | None:
    """Inference leaves `auto_pad` with `ceil_mode` open, but onnxruntime reads it like one of these plainer nodes."""
    padding = node.attrs.get("auto_pad") or "NOTSET"
    if padding == "NOTSET" or node.op not in POOLS:
        return node.output.shape
    return (patch.copy(node, auto_pad=None) if padding == "VALID" else patch.copy(node, ceil_mode=None)).output.shape


def _disputed_sizes(node: Node, shape: Shape | None) -> list[int]:
    """The true size of each axis that onnx gets wrong, and 0 for the others."""
    told = ask_onnx(node)
    if shape is None or not told or told[0].shape is None:
        return []
    return [
        size if isinstance(size, int) and isinstance(other, int) and size != other else 0
        for size, other in zip(shape, told[0].shape, strict=True)
    ]
