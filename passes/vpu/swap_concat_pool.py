"""Moving activations and MaxPool from after a Concat of channels to before it."""

from optimizer.graph import Node
from optimizer.graph.operands import fixed_dims, known_shape
from optimizer.ops.traits import ACTIVATIONS
from optimizer.rewrite import Pass, Patch, Refusal, rule

from .channels import copy_for_channels, nodes_up_to_pool, read_elsewhere
from .split_conv_pool import SPLIT_CONV_POOL


@rule("Concat")
def move_above_concat(concat: Node) -> Patch | None:
    """f(concat(a, b)) = concat(f(a), f(b)), for activations and MaxPool after a Concat of channels."""
    rank = concat.output.rank or 0
    if concat.attr("axis") not in (1, 1 - rank) or rank < 2 or concat.mark == SPLIT_CONV_POOL.name:
        return None
    followers = _movable_nodes(concat, rank)
    if not followers:
        if len(concat.output.uses) > 1 and any(reader.op in ACTIVATIONS for reader in concat.output.readers):
            raise read_elsewhere(concat.output)
        return None
    patch = Patch(followers[-1])
    start, results = 0, []
    for index, part in enumerate(concat.reads(), start=1):
        [size] = fixed_dims([known_shape(part)[1]], f"the number of channels of '{part.name}' is dynamic")
        if size:
            suffix = f"@input={index}/{len(concat.inputs)}"
            results.append(copy_for_channels(patch, followers, concat.output, part, range(start, start + size), suffix))
        start += size
    if start < 2:  # a single channel may have been broadcast to several
        return None
    return patch.replace(followers[-1].output, patch.op("Concat", *results, name=concat.name, axis=1))


def _movable_nodes(concat: Node, rank: int) -> list[Node] | None:
    """One activation, or all that is channelwise on the way to a MaxPool, which takes in SiLU and its kind."""
    reader = concat.output.only_reader
    activation = [reader] if reader and reader.op in ACTIVATIONS and reader.inputs[0] is concat.output else None
    try:
        return nodes_up_to_pool(concat.output, rank, ("MaxPool",)) or activation
    except Refusal:
        if activation is None:
            raise
        return activation


SWAP_CONCAT_POOL = Pass(
    name="swap-concat-pool",
    summary="Move the activations and MaxPool that follow a Concat of channels onto each of its inputs.",
    rules=[move_above_concat],
    origin="OpenVINO VPU, swapConcatAndHwOps",
    helps="The Concat handles less data, and each Conv before it gets a pool of its own for split-conv-pool.",
    differences="On the way to a MaxPool it moves any op that keeps channels apart, and slices its parameters.",
    example=("y = MaxPool(Relu(Concat(a, b)))", "y = Concat(MaxPool(Relu(a)), MaxPool(Relu(b)))"),
    lowering=True,
)
