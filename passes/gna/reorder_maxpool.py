"""Pooling before the activation, as the GNA's convolution layer does."""

from optimizer.graph import Node
from optimizer.graph.operands import known_shape
from optimizer.graph.windows import windows_of
from optimizer.ops.traits import ACTIVATIONS, is_non_decreasing
from optimizer.rewrite import Pass, Patch, require, rule

_MAX_ACTIVATIONS = 8


@rule("MaxPool")
def pool_before_activation(pool: Node) -> Patch | None:
    """maxpool(f(conv(x))) = f(maxpool(conv(x))), for f that never decreases."""
    activations: list[Node] = []
    source = pool.input(0)
    while (node := source.made_by(*ACTIVATIONS)) and len(activations) < _MAX_ACTIVATIONS:
        activations.insert(0, node)
        source = node.input(0)
    if not activations or not source.made_by("Conv"):
        return None
    require(not any(value.uses for value in pool.outputs[1:]), "the pool's Indices are used")
    _require_data_in_every_window(pool)
    patch = Patch(pool)
    result = patch.copy(pool, [source]).output
    for node in activations:
        require(node.output.only_reader, f"'{node.output.name}' is also read elsewhere")
        require(is_non_decreasing(node), f"'{node.label}' may decrease, so it changes which element is the largest")
        if node.op == "PRelu":
            spatial = known_shape(node.input(1))[-len(pool.attr("kernel_shape")) :]
            require(set(spatial) <= {1}, f"the slope of '{node.label}' varies within a channel")
        result = patch.copy(node, [result, *node.inputs[1:]]).output
    return patch.replace(pool.output, result)


def _require_data_in_every_window(pool: Node) -> None:
    """The maximum of padding alone is the lowest number there is, which the activation would change."""
    if set(pool.attr("dilations", ())) <= {1}:
        return
    for window, size in zip(windows_of(pool), known_shape(pool.input(0))[2:], strict=True):
        is_safe = not window.begin or (isinstance(size, int) and size >= window.dilation)
        require(is_safe, "a dilated window may cover padding alone")


REORDER_MAXPOOL = Pass(
    name="reorder-maxpool",
    summary="Move a MaxPool in front of the activation that follows a Conv.",
    rules=[pool_before_activation],
    origin="OpenVINO GNA, reorderMaxPool",
    helps="The GNA pools a Conv's 32-bit result before it activates. Anywhere, the activation has less to do.",
    differences="Checks that the activation never decreases and has no other reader.",
    example=("y = MaxPool(Relu(Conv(x, W)))", "y = Relu(MaxPool(Conv(x, W)))"),
    lowering=True,
)
