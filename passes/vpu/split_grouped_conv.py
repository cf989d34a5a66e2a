"""A grouped Conv as one plain Conv for each group."""

from optimizer.graph import Node
from optimizer.rewrite import Pass, Patch, require, rule

from .channels import conv_for_channels, parameter_shape


@rule("Conv")
def split_conv_by_group(conv: Node) -> Patch | None:
    """conv(x, W, group=g) = concat(conv(x[group], W[group]) for each group)."""
    count, shape = conv.attr("group"), conv.input(1).shape
    if count == 1 or (shape and shape[1] == 1):
        return None
    filters, inputs_per_group = parameter_shape(conv.input(1))[:2]
    require(filters and filters % count == 0, "its filters do not divide into its groups")
    size = filters // count
    patch = Patch(conv, f"{count} groups of {size} filters")
    parts = patch.node("Split", conv.input(0), outputs=count, axis=1, split=[inputs_per_group] * count).outputs
    results = [
        conv_for_channels(patch, conv, part, range(index * size, (index + 1) * size), 1, f"@group={index + 1}/{count}")
        for index, part in enumerate(parts)
    ]
    return patch.replace(conv.output, patch.op("Concat", *results, axis=1))


SPLIT_GROUPED_CONV = Pass(
    name="split-grouped-conv",
    summary="Turn a grouped Conv that is not depthwise into one Conv for each group.",
    rules=[split_conv_by_group],
    origin="OpenVINO VPU, splitGroupedConv",
    helps="On hardware that runs plain and depthwise Convs only.",
    differences="A Conv with one input channel per group counts as depthwise, whatever its number of filters.",
    example=("y = Conv<group=2>(x, W)", "a, b = Split(x)\ny = Concat(Conv(a, W[:8]), Conv(b, W[8:]))"),
    lowering=True,
)
