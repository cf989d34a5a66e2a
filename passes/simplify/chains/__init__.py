"""Rules that turn a chain of nodes into a shorter one."""

from optimizer.rewrite import Pass

from . import casts, elementwise, reductions, reshapes, transposes
from .sinking import SINK_TRANSPOSES
from .slices import MERGE_SLICES

__all__ = ["MERGE_CHAINS", "MERGE_SLICES", "SINK_TRANSPOSES"]

MERGE_CHAINS = Pass(
    name="merge-chains",
    summary="Merge chains of reshapes, Transposes, casts, reductions and elementwise ops.",
    rules=[
        reshapes.merge_reshapes,
        transposes.merge_transposes,
        transposes.merge_layout_chain,
        reshapes.sink_reshape,
        reshapes.sink_unit_axes,
        reductions.absorb_into_keepdims,
        reductions.merge_reductions,
        casts.merge_casts,
        casts.cast_like_to_cast,
        casts.cancel_requantization,
        elementwise.skip_needless_expand,
        elementwise.merge_expands,
        elementwise.merge_factors,
        elementwise.merge_offsets,
        elementwise.merge_matmul_scales,
        elementwise.absorb_negation,
        elementwise.absorb_reciprocal,
        elementwise.absorb_not,
        elementwise.merge_clips,
    ],
    helps="Where an exporter spells one change of layout, type or scale as several.",
    example=("y = Reshape(Transpose(Reshape(x, [-1,S,D]), [0,2,1]), [B,H,D,S])", "y = Transpose(x, [0,1,3,2])"),
)
