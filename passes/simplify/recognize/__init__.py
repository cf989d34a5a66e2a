"""Finding standard ops that an exporter spelt out in simpler ones."""

from optimizer.rewrite import Pass

from ..prelu import prelu_from_choice, prelu_from_relus
from . import activations, normalizations, rotary, softmax
from .attention import absorb
from .attention.rules import attention_from_softmax
from .matching import FIRST_OPSET, minding_steps

RECOGNIZE_OPS = Pass(
    name="recognize-ops",
    summary="Replace spelt-out activations and normalizations with the standard op that the model's opset has.",
    rules=[
        minding_steps(activations.gelu_from_erf),
        minding_steps(activations.gelu_from_tanh),
        minding_steps(activations.hard_swish_from_clip),
        minding_steps(activations.hard_sigmoid_from_clip),
        minding_steps(activations.swish_from_sigmoid),
        minding_steps(activations.softplus_from_exp),
        minding_steps(activations.mish_from_softplus),
        prelu_from_relus,
        prelu_from_choice,
        minding_steps(normalizations.layer_normalization_from_moments),
        minding_steps(normalizations.rms_normalization_from_moments),
        minding_steps(softmax.softmax_from_exp),
    ],
    helps=(
        "On models exported at an old opset or from TensorFlow, JAX or Paddle; `--opset` makes more ops available. "
        "onnxruntime on a CPU computes Swish and Softplus more slowly than their parts, so skip those rules if such "
        "an op takes much of the model's time there."
    ),
    example=("y = x * (1 + Erf(x / 1.4142135)) * 0.5", "y = Gelu(x)"),
)

RECOGNIZE_ATTENTION = Pass(
    name="recognize-attention",
    summary="Replace spelt-out attention and rotary embeddings with the Attention and RotaryEmbedding ops of opset 23.",
    rules=[
        minding_steps(rotary.rotary_from_rotated_copy),
        minding_steps(rotary.rotary_from_rotated_pairs),
        minding_steps(rotary.rotary_on_leading_features),
        minding_steps(rotary.rotary_before_head_split),
        minding_steps(attention_from_softmax),
        minding_steps(absorb.absorb_into_attention),
        minding_steps(absorb.split_packed_projection),
    ],
    helps=(
        "On transformers, with `--opset 23`. Fully masked rows give what they gave before. "
        "onnxruntime's Attention refuses an empty batch or sequence, so where those may occur it is brought in only "
        "if you pass `--opset`, `-p` or a target, and the summary then says so."
    ),
    example=(
        "y = join_heads(Softmax(split_heads(q) @ split_heads(k)' / 8 + mask) @ split_heads(v))",
        "y = Attention(q, k, v, mask)",
    ),
    first_opset=FIRST_OPSET["Attention"],
)
