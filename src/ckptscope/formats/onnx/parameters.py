"""Which of a torch layer's parameters an operator takes, and at which input."""

_WEIGHT_THEN_BIAS = {1: "weight", 2: "bias"}
MATMULS = {
    "MatMul": 1, "FusedMatMul": 1, "MatMulInteger": 1, "MatMulIntegerToFloat": 1,
    "DynamicQuantizeMatMul": 1, "QLinearMatMul": 3, "MatMulNBits": 1, "MatMulBnb4": 1,
}  # fmt: skip
PACKED_MATMULS = ("MatMulNBits", "MatMulBnb4")  # their weights are already [out, in]

# For an operator, the parameter at each input, and a pattern for the module classes that emit it.
PARAMETERS: dict[str, tuple[dict[int, str], str]] = {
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
