"""Collapsing the subgraphs with which exporters compute shapes."""

from optimizer.rewrite import Pass

from . import arguments, disputes, grids, namesakes, sharing

FOLD_SHAPES = Pass(
    name="fold-shapes",
    summary="Replace arithmetic on shapes with constants, or with one shared computation for each dynamic size.",
    helps="On exported models with dynamic sizes, where such arithmetic can be most of the nodes. They stay dynamic.",
    example=(
        "Reshape(x, Concat(Unsqueeze(Gather(Shape(x), 0)), Unsqueeze(Gather(Shape(x), 1)), [12], [64]))",
        "Reshape(x, [0, 0, 12, 64])",
    ),
    rules=[
        disputes.state_disputed_size,
        arguments.fold_known_sizes,
        arguments.constant_reshape_target,
        arguments.constant_expand_target,
        arguments.constant_slice_bounds,
        arguments.constant_resize_scales,
        sharing.share_equal_sizes,
        grids.slice_instead_of_index_grid,
        sharing.recompute_sizes,
        sharing.measure_earliest_tensor,
        namesakes.part_namesakes,
    ],
)
