"""The revisions up to opset 7. No model is converted to an opset before that, so they are only crossed upwards."""

import numpy as np

from optimizer.edits.opset.draft import Draft, adapts
from optimizer.graph import Refusal, require
from optimizer.ops.traits import is_training


@adapts(
    v5="Reshape",
    v6="Abs Add BatchNormalization Ceil Clip Div Dropout Elu Exp Floor HardSigmoid InstanceNormalization LeakyRelu Log "
    "Max Mean Min Mul Neg PRelu Reciprocal Relu Selu Sigmoid Sqrt Sub Sum Tanh",
    v7="GRU Gemm LSTM RNN",
)
def drop_hints(draft: Draft) -> None:
    """These attributes never changed a result."""
    for name in ("consumed_inputs", "output_sequence", "broadcast"):
        if name != "broadcast" or draft.op == "Gemm":
            draft.set(name, None)


@adapts(v7="Add And Div Equal Greater Less Mul Or Pow Sub Xor")
def broadcast_from_axis(draft: Draft) -> None:
    """The second operand was aligned with the first at `axis`, and is now aligned at the end."""
    axis = draft.attr("axis") if draft.attr("broadcast") else None
    draft.set("axis", None)
    draft.set("broadcast", None)
    if axis is not None:
        _align_second_input(draft, axis)


@adapts(v7="PRelu")
def slope_of_channels(draft: Draft) -> None:
    if len(draft.shape(1)) == 1 and draft.shape(1) != (1,) and len(draft.shape()) > 1:
        _align_second_input(draft, 1)


def _align_second_input(draft: Draft, axis: int) -> None:
    rank, own = len(draft.shape()), len(draft.shape(1))
    if own and (axes := list(range(own, rank - axis % rank))):
        if draft.target >= 13:
            draft.inputs[1] = draft.before("Unsqueeze", draft.inputs[1], draft.constant(axes))
        else:
            draft.inputs[1] = draft.before("Unsqueeze", draft.inputs[1], axes=axes)


@adapts(v7="BatchNormalization Dropout")
def inference_only(draft: Draft) -> None:
    require(draft.attr("is_test") or not is_training(draft.node), "it is in training mode, which opset 7 cannot say")
    draft.set("is_test", None)


@adapts(v4="Concat")
def concat_axis(draft: Draft) -> None:
    draft.set("axis", draft.node.attr("axis", 1))


@adapts(v2="GlobalLpPool LpPool")
def whole_exponent(draft: Draft) -> None:
    require(draft.attr("p") % 1 == 0, "its p is not a whole number")
    draft.set("p", draft.attr("p"))


@adapts(v2="Split")
def split_sizes(draft: Draft) -> None:
    if draft.input(1):
        draft.set("split", draft.array(1).astype(np.int64).tolist())
    del draft.inputs[1:]


@adapts(v7="Upsample")
def upsample_scales(draft: Draft) -> None:
    draft.set("scales", [1, 1, draft.attr("height_scale"), draft.attr("width_scale")])
    draft.set("mode", draft.attr("mode").removeprefix("bi"))
    draft.set("height_scale", None)
    draft.set("width_scale", None)


@adapts(v2="Pad", v6="Cast Tile", v9="Scan")
def another_op(draft: Draft) -> None:
    """What the first forms of these ops meant is in doubt, or has no counterpart."""
    raise Refusal(f"its form changed in opset {max(draft.opset, draft.next_opset)}")
