"""Finding standard ops that an exporter spelt out in simpler ones."""

from optimizer.rewrite import Pass
from passes.simplify.prelu import prelu_from_relus
from passes.simplify.recognize import activations, normalizations, softmax

RECOGNIZE_OPS = Pass(
    name="recognize-ops",
    summary="Replace spelt-out activations and normalizations with the standard op that the model's opset has.",
    rules=[
        activations.gelu_from_erf,
        activations.gelu_from_tanh,
        activations.hard_swish_from_clip,
        activations.hard_sigmoid_from_clip,
        activations.swish_from_sigmoid,
        activations.softplus_from_exp,
        activations.mish_from_softplus,
        prelu_from_relus,
        normalizations.layer_normalization_from_moments,
        normalizations.rms_normalization_from_moments,
        normalizations.group_normalization_from_instances,
        softmax.softmax_from_exp,
        softmax.lp_normalization_from_norm,
    ],
    helps=(
        "On models exported at an old opset or from TensorFlow, JAX or Paddle; `--opset` makes more ops available. "
        "Where the spelt-out form overflows or divides zero by zero, Softplus, Softmax and LpNormalization give "
        "a finite result instead."
    ),
    example=("y = x * (1 + Erf(x / 1.4142135)) * 0.5", "y = Gelu(x)"),
)
