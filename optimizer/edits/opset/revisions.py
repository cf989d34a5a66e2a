"""The revisions of ops that keep the meaning of a node, each read against the specification before and after.

Such a revision adds or drops types, adds optional inputs or outputs, or adds attributes whose defaults give the old
behaviour. Whether a node fits the other opset can then be told from the schemas alone.
"""

_PLAIN = {
    3: "GRU",
    6: "Gemm",
    7: "AveragePool",
    8: "MaxPool",
    9: "Cast Constant Flatten Gemm Greater Less MatMul PRelu",
    10: "AveragePool",
    11: "AveragePool Constant Conv DepthToSpace Equal Loop LpPool MaxPool MaxUnpool NonMaxSuppression",
    12: "ArgMax ArgMin GatherND Max MaxPool Min Pow ReduceMax ReduceMin",
    13: "Abs Add ArgMax ArgMin Cast Ceil Clip Concat Constant DepthToSpace Div Dropout Equal Erf Exp Expand Flatten "
    "Floor Gather GatherElements GatherND Gemm Greater Identity If IsNaN LRN Less Log Loop MatMul Max Mean Min "
    "Mod Mul Neg NegativeLogLikelihoodLoss NonZero Pad Pow Reciprocal ReduceL1 ReduceL2 ReduceLogSum "
    "ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare Relu Reshape ScatterElements "
    "ScatterND Shape Sigmoid Sign Size Slice SoftmaxCrossEntropyLoss SpaceToDepth Sqrt Sub Sum Tanh Tile "
    "Transpose",
    14: "Add CumSum Div GRU Identity LSTM Mul RNN Relu Sub",
    15: "BatchNormalization Pow Shape",
    16: "GreaterOrEqual Identity If LeakyRelu LessOrEqual Loop PRelu Scan ScatterElements ScatterND Where",
    18: "OptionalGetElement OptionalHasElement Resize",
    19: "Constant DequantizeLinear Equal Identity If Loop Reshape Scan Shape Size",
    20: "ConstantOfShape IsInf IsNaN ReduceMax ReduceMin",
    21: "Cast CastLike Constant ConstantOfShape DequantizeLinear Flatten Identity If Loop Pad QLinearMatMul Reshape "
    "Scan Shape Size Squeeze Transpose Unsqueeze",
    22: "Acos Acosh Asin Asinh Atan Atanh Bernoulli Conv ConvTranspose Cos Cosh DeformConv Det Dropout Elu EyeLike "
    "GRU GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization LSTM "
    "LpNormalization MaxRoiPool MaxUnpool Mish Multinomial NegativeLogLikelihoodLoss RNN RandomNormal "
    "RandomNormalLike RandomUniform RandomUniformLike RoiAlign Round Selu Sin Sinh Softplus Softsign Tan "
    "ThresholdedRelu",
    23: "Cast CastLike Constant ConstantOfShape Flatten Identity If Loop Pad Reshape Scan Shape Size Transpose",
    24: "Constant ConstantOfShape DequantizeLinear Flatten Identity If Loop Pad QuantizeLinear Reshape Scan Shape "
    "Size SplitToSequence Squeeze TopK Transpose Unsqueeze",
    25: "Attention Cast CastLike Constant ConstantOfShape DequantizeLinear Flatten Identity If Loop Pad "
    "QuantizeLinear Reshape Scan Shape Size Squeeze Transpose Unsqueeze",
    27: "Range",
    28: "BitShift Cast Celu Compress DepthToSpace DequantizeLinear Einsum OneHot Optional OptionalGetElement "
    "OptionalHasElement QuantizeLinear ReduceLogSum ReduceLogSumExp ReverseSequence SpaceToDepth Unique",
    29: "CausalConvWithState GatherND LinearAttention",
}


def is_plain(op: str, opset: int) -> bool:
    return op in _PLAIN.get(opset, "").split()
