"""The GNA's pass for a rule that the default pipeline has too."""

from optimizer.rewrite import Pass, find_rule

FUSE_PRELU = Pass(
    name="fuse-prelu",
    summary="Turn relu(x) - a * relu(-x) into one LeakyRelu or PRelu.",
    rules=[find_rule("prelu-from-relus")],
    origin="OpenVINO GNA, substitutePRelu",
    helps="In models from frameworks that have no PReLU op. The default pipeline applies the same rule.",
    differences="Takes any spelling with Neg, Mul, Sub and Add, and a slope that is a tensor.",
    example=("y = Sub(Relu(x), Mul(Relu(Neg(x)), 0.1))", "y = LeakyRelu<alpha=0.1>(x)"),
)
