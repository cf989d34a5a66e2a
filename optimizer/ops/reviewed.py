"""What each standard op had when the rules were last checked against it.

An entry names ops, their most inputs and outputs, and their attributes. `*` is any number, `mode=a|b` lists the known
values, and `!` marks an attribute, input or output that shape inference knows, but that rules were not written for.

Before adding anything here, read every rule that names the op, or a class in `traits` that holds it.
"""

REVIEWED_OPSET = 29

_AUTO_PAD = "auto_pad=NOTSET|SAME_LOWER|SAME_UPPER|VALID"
_WINDOW = f"{_AUTO_PAD} dilations kernel_shape pads strides"
_RECURRENT = (
    "activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional hidden_size layout "
    "output_sequence"
)
_COORDINATES = (
    "align_corners|asymmetric|half_pixel|half_pixel_symmetric|pytorch_half_pixel|tf_crop_and_resize|"
    "tf_half_pixel_for_nn"
)

REVIEWED_OPS = f"""
Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Det Erf Exp Expm1 Floor GlobalAveragePool GlobalMaxPool
    HardSwish Identity IsNaN Log Log1p Mish Neg NonZero Not OptionalGetElement OptionalHasElement Reciprocal Relu Round
    SequenceLength Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Tan Tanh: 1 1;
Add And Div Equal Greater Less Mul Or Pow Sub Xor: 2 1 !axis !broadcast;
AffineGrid: 2 1 align_corners;
ArgMax ArgMin: 1 1 axis keepdims select_last_index;
Attention: 6 3 is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision
    !left_window_size !right_window_size !nonpad_kv_seqlen !qk_matmul_output;
AveragePool: 1 1 {_WINDOW} ceil_mode count_include_pad;
BatchNormalization: 5 5 epsilon is_test momentum !spatial !training_mode;
Bernoulli: 1 1 dtype seed;
BitCast: 1 1 to;
BitShift: 2 1 direction;
BitwiseAnd BitwiseOr BitwiseXor Expand GreaterOrEqual LessOrEqual MatMul PRelu SequenceAt SequenceErase
    StringConcat: 2 1;
BlackmanWindow HannWindow: 1 1 output_datatype periodic;
Cast: 1 1 round_mode saturate to;
CastLike: 2 1 round_mode saturate;
CausalConvWithState: 4 2 activation dilation;
Celu Elu LeakyRelu Swish ThresholdedRelu: 1 1 alpha;
CenterCropPad Squeeze Unsqueeze: 2 1 axes;
Clip: 3 1 max min;
Col2Im: 3 1 dilations pads strides;
Compress Gather GatherElements: 2 1 axis;
Concat: * 1 axis;
ConcatFromSequence: 1 1 axis new_axis;
Constant: 0 1 sparse_value value value_float value_floats value_int value_ints value_string value_strings;
ConstantOfShape: 1 1 value;
Conv: 3 1 {_WINDOW} group;
ConvInteger: 4 1 {_WINDOW} group;
ConvTranspose: 3 1 {_WINDOW} group output_padding output_shape;
CumProd CumSum: 2 1 exclusive reverse;
DFT: 3 1 axis inverse onesided;
DeformConv: 5 1 dilations group kernel_shape offset_group pads strides;
DepthToSpace SpaceToDepth: 1 1 blocksize mode=CRD|DCR;
DequantizeLinear: 3 1 axis block_size output_dtype;
DequantizePacked: 1 1 format output_dtype shape;
Dropout: 3 2 is_test ratio seed;
DynamicQuantizeLinear: 1 3;
Einsum: * 1 equation;
EyeLike: 1 1 dtype k;
Flatten Hardmax LogCumSumExp LogSoftmax Softmax: 1 1 axis;
GRU: 6 2 {_RECURRENT} linear_before_reset;
GatherND: 2 1 batch_dims;
GeGLU: 2 1 approximate;
Gelu: 1 1 approximate=none|tanh;
Gemm: 3 1 alpha beta transA transB !broadcast;
GlobalLpPool: 1 1 p;
GridSample: 2 1 align_corners mode padding_mode;
GroupNormalization: 3 1 epsilon num_groups stash_type;
GroupedMatMul: 4 1 transB;
HammingWindow: 1 1 alpha beta output_datatype periodic;
HardSigmoid: 1 1 alpha beta;
If: 1 * else_branch then_branch;
ImageDecoder: 1 1 pixel_format;
InstanceNormalization: 3 1 epsilon;
IsInf: 1 1 detect_negative detect_positive;
LRN: 1 1 alpha beta bias size;
LSTM: 8 3 {_RECURRENT} input_forget;
LayerNormalization: 3 3 axis epsilon stash_type;
LinearAttention: 6 3 chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads;
Loop SequenceMap: * * body;
LpNormalization: 1 1 axis p;
LpPool: 1 1 {_WINDOW} ceil_mode p;
MatMulInteger: 4 1;
Max Mean Min SequenceConstruct Sum: * 1;
MaxPool: 1 2 {_WINDOW} ceil_mode storage_order;
MaxRoiPool: 2 1 pooled_shape spatial_scale;
MaxUnpool: 3 1 kernel_shape pads strides;
MeanVarianceNormalization: 1 1 axes epsilon;
MelWeightMatrix: 5 1 output_datatype;
Mod: 2 1 fmod;
Multinomial: 1 1 dtype sample_size seed;
NegativeLogLikelihoodLoss: 3 1 ignore_index reduction;
NonMaxSuppression: 5 1 center_point_box;
OneHot Scatter: 3 1 axis;
Optional: 1 1 type;
Pack: 1 1 axis bits group_size output_type radix;
Pad: 4 1 mode=constant|edge|reflect|wrap pads value !paddings;
QLinearConv: 9 1 {_WINDOW} group;
QLinearMatMul: 8 1;
QuantizeLinear: 3 1 axis block_size output_dtype precision saturate;
RMSNormalization: 2 1 axis epsilon stash_type;
RNN: 6 2 {_RECURRENT};
RandomNormal: 0 1 dtype mean scale seed shape;
RandomNormalLike: 1 1 dtype mean scale seed;
RandomUniform: 0 1 dtype high low seed shape;
RandomUniformLike: 1 1 dtype high low seed;
Range: 3 1 stash_type;
ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare: 2 1 axes keepdims noop_with_empty_axes;
RegexFullMatch: 1 1 pattern;
Reshape: 2 1 allowzero shape;
Resize: 4 1 antialias axes coordinate_transformation_mode={_COORDINATES} cubic_coeff_a exclude_outside
    extrapolation_value keep_aspect_ratio_policy=not_larger|not_smaller|stretch mode=cubic|linear|nearest
    nearest_mode=ceil|floor|round_prefer_ceil|round_prefer_floor;
ReverseSequence: 2 1 batch_axis time_axis;
RoiAlign: 3 1 coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale;
RotaryEmbedding: 4 1 interleaved num_heads rotary_embedding_dim;
STFT: 4 1 onesided;
Scan: * * body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions;
ScatterElements: 3 1 axis reduction;
ScatterND: 3 1 reduction;
Selu: 1 1 alpha gamma;
SequenceEmpty: 0 1 dtype;
SequenceInsert Where: 3 1;
Shape: 1 1 end start;
Shrink: 1 1 bias lambd;
Slice: 5 1 axes ends starts;
SoftmaxCrossEntropyLoss: 3 2 ignore_index reduction;
Split: 2 * axis num_outputs split;
SplitToSequence: 2 1 axis keepdims;
StringNormalizer: 1 1 case_change_action is_case_sensitive locale stopwords;
StringSplit: 1 2 delimiter maxsplit;
SwiGLU: 2 1 alpha;
TensorScatter: 3 1 axis mode;
TfIdfVectorizer: 1 1 max_gram_length max_skip_count min_gram_length mode ngram_counts ngram_indexes pool_int64s
    pool_strings weights;
Tile: 2 1 !axis;
TopK: 2 2 axis k largest sorted;
Transpose: 1 1 perm;
Trilu: 2 1 upper;
Unique: 1 4 axis sorted;
Unpack: 2 1 axis bits group_size radix;
Upsample: 2 1 mode=bilinear|linear|nearest scales !height_scale !width_scale
"""
