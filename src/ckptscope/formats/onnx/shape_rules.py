"""The operators' rules for shapes and attributes that ONNX Runtime enforces when it loads a graph.

ONNX Runtime runs its own copy of onnx's shape inference, which is older and patched, so it lets
some broken rules pass. The tests prove each entry here with a graph that ONNX Runtime refuses.
"""

_OPERATORS = """
    Add AffineGrid And ArgMax ArgMin Attention AveragePool BatchNormalization Bernoulli BitCast
    BitShift BitwiseAnd BitwiseOr BitwiseXor Cast CausalConvWithState CenterCropPad Col2Im Compress
    Concat ConstantOfShape Conv ConvInteger ConvTranspose DFT DeformConv Det Div Dropout Einsum
    Equal Expand EyeLike Flatten GRU Gather Gemm Greater GreaterOrEqual GridSample Hardmax LSTM
    LabelEncoder LayerNormalization Less LessOrEqual LinearAttention LogSoftmax LpPool MatMul
    MatMulInteger Max MaxPool MaxUnpool Mean Min Mod Mul NegativeLogLikelihoodLoss OneHot Or Pad Pow
    QLinearConv QLinearMatMul RMSNormalization RNN ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Reshape
    Resize ReverseSequence RoiAlign RotaryEmbedding Slice Softmax Split SplitToSequence Squeeze
    StringConcat StringNormalizer Sub Sum SwiGLU TensorScatter TfIdfVectorizer Tile Transpose
    TreeEnsemble Trilu Unique Unsqueeze Upsample Where Xor
"""
ENFORCED = frozenset(_OPERATORS.split())

# Operators with only some rules enforced. onnx tells its rules apart by nothing but their words.
ENFORCED_IN_PART = {
    "DepthToSpace": ("must be 4-dimensional", "Blocksize must be positive"),
    "SpaceToDepth": ("must be 4-dimensional", "Blocksize must be positive"),
    "GatherND": ("Last dimension of `indices`", "need to have rank larger than 0"),
    "TopK": ("attribute axis", "less than the requested k", "one-dimensional tensor of size 1"),
}
_NEEDS_EXTERNAL_DATA = "Cannot parse data from external tensors"


def is_enforced(operator: str, objection: str) -> bool:
    """Return whether ONNX Runtime is known to share an objection of onnx's to a node."""
    if operator in ENFORCED or _NEEDS_EXTERNAL_DATA in objection:
        return True
    return any(words in objection for words in ENFORCED_IN_PART.get(operator, ()))
