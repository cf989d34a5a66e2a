"""Rules that fold a node into the weights or attributes of its neighbour."""

from optimizer.rewrite import Pass

from . import gemm, pads, scales

FUSE_WEIGHTS = Pass(
    name="fuse-weights",
    summary="Fold BatchNormalization, constant arithmetic, Pad and Transpose into Conv, Gemm and their kin.",
    rules=[
        scales.fuse_scale_after,
        scales.fuse_scale_across_layout,
        scales.fuse_scale_before,
        scales.fuse_scale_before_batch_norm,
        pads.fuse_pad,
        gemm.fuse_bias_into_gemm,
        gemm.fuse_transpose_into_gemm,
        gemm.unflatten_product,
    ],
    helps="On convolutional networks above all: each fused node saves a pass over a whole activation.",
    example=("y = BatchNormalization(Conv(Pad(x), W))", "y = Conv(x, W', B', pads)"),
)
