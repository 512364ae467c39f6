"""Lists what ONNX's and ONNX Runtime's operators take at each input, by the input's position."""

# Matrix products, and the input that takes a Linear layer's weight.
MATMULS = {
    "MatMul": 1,
    "FusedMatMul": 1,
    "MatMulInteger": 1,
    "MatMulIntegerToFloat": 1,
    "DynamicQuantizeMatMul": 1,
    "QLinearMatMul": 3,
    "MatMulNBits": 1,
    "MatMulBnb4": 1,
}
PACKED_MATMULS = ("MatMulNBits", "MatMulBnb4")  # their weights are already [out, in]

RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")
RECURRENT_WEIGHT_INPUTS = (1, 2, 3, 7)
RECURRENT_BIAS_INPUTS = (3, 7)  # the biases and the peepholes
RECURRENT_STATE_INPUTS = (5, 6)

FIRST_STATISTIC_INPUT = 3  # of a batch norm: its running mean, and then its running variance

# Operators whose output is their first input, still the same weight.
REARRANGING = frozenset({"Transpose", "Reshape", "Unsqueeze", "Squeeze"})
PASS_THROUGH = REARRANGING | {"Identity", "Cast", "CastLike", "DequantizeLinear", "QuantizeLinear"}

# The inputs at which a stored tensor is a weight.
WEIGHT_INPUTS = {
    "MatMul": (0, 1),
    "FusedMatMul": (0, 1),
    "MatMulInteger": (0, 1),
    "Einsum": (0, 1),
    "Gemm": (0, 1, 2),
    "FusedGemm": (0, 1, 2),
    "QGemm": (3, 6),
    "QLinearMatMul": (3,),
    "MatMulIntegerToFloat": (1, 6),
    "DynamicQuantizeMatMul": (1, 4),
    "MatMulNBits": (1, 5),
    "MatMulBnb4": (1,),
    "Attention": (1, 2),
    "QAttention": (1, 2),
    "Conv": (1, 2),
    "FusedConv": (1, 2),
    "ConvTranspose": (1, 2),
    "ConvInteger": (1,),
    "QLinearConv": (3, 8),
    "DeformConv": (1, 3),
    "PRelu": (1,),
    "LayerNormalization": (1, 2),
    "GroupNormalization": (1, 2),
    "InstanceNormalization": (1, 2),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (2, 3, 4),
    "BatchNormalization": (1, 2, 3, 4),
    **dict.fromkeys(RECURRENT, RECURRENT_WEIGHT_INPUTS),
}

# The inputs that take scales, zero points and the like.
QUANTIZATION_INPUTS = {
    "DequantizeLinear": (1, 2),
    "QuantizeLinear": (1, 2),
    "MatMulInteger": (2, 3),
    "ConvInteger": (2, 3),
    "QLinearMatMul": (1, 2, 4, 5, 6, 7),
    "QLinearConv": (1, 2, 4, 5, 6, 7),
    "QGemm": (1, 2, 4, 5, 7, 8),
    "MatMulIntegerToFloat": (2, 3, 4, 5),
    "DynamicQuantizeMatMul": (2, 3),
    "MatMulNBits": (2, 3, 4),
    "MatMulBnb4": (2,),
    "GatherBlockQuantized": (2, 3),
    "DynamicQuantizeLSTM": (8, 9, 10, 11),
}

# For an operator and the input that takes quantized integers, those of the scale and zero point.
SCALE_AND_ZERO_POINT_INPUTS = {
    ("DequantizeLinear", 0): (1, 2),
    ("MatMulInteger", 1): (None, 3),
    ("ConvInteger", 1): (None, 3),
    ("QLinearMatMul", 3): (4, 5),
    ("QLinearConv", 3): (4, 5),
    ("QGemm", 3): (4, 5),
    ("MatMulIntegerToFloat", 1): (3, 5),
    ("DynamicQuantizeMatMul", 1): (2, 3),
    ("MatMulNBits", 1): (2, 3),
    ("MatMulBnb4", 1): (2, None),
    ("GatherBlockQuantized", 0): (2, 3),
}
GROUP_INDEX_INPUTS = {"MatMulNBits": 4}

# For an operator, torch's name for the parameter at each input, and a pattern for the classes of
# the modules that are exported as that operator.
_WEIGHT_THEN_BIAS = {1: "weight", 2: "bias"}
TORCH_PARAMETERS: dict[str, tuple[dict[int, str], str]] = {
    **{op: ({position: "weight"}, "Linear") for op, position in MATMULS.items()},
    "Gemm": (_WEIGHT_THEN_BIAS, "Linear"),
    "Add": ({0: "bias", 1: "bias"}, "Linear"),
    "Gather": ({0: "weight"}, r"\w*(Word|Scaled)Embedding|Embedding"),
    "Conv": (_WEIGHT_THEN_BIAS, r"Conv\dd"),
    "ConvTranspose": (_WEIGHT_THEN_BIAS, r"ConvTranspose\dd"),
    "ConvInteger": ({1: "weight"}, r"Conv\dd"),
    "QLinearConv": ({3: "weight", 8: "bias"}, r"Conv\dd"),
    "PRelu": ({1: "weight"}, "PReLU"),
    "LayerNormalization": (_WEIGHT_THEN_BIAS, "LayerNorm"),
    "BatchNormalization": (
        _WEIGHT_THEN_BIAS | {3: "running_mean", 4: "running_var"},
        r"BatchNorm\dd",
    ),
}
