"""The numbers of the fields, types and operators of TFLite's schema, as far as they are read."""


class Model:
    """The root table."""

    OPERATOR_CODES, SUBGRAPHS, DESCRIPTION, BUFFERS, METADATA = 1, 2, 3, 4, 6


class SubGraph:
    """The main graph, or a branch or a loop's body."""

    TENSORS, OPERATORS = 0, 3


class Tensor:
    """Any value of a graph. It is a constant if its buffer has data."""

    SHAPE, TYPE, BUFFER, NAME, QUANTIZATION, SPARSITY, EXTERNAL_BUFFER = 0, 1, 2, 3, 4, 6, 10


class Buffer:
    """Bytes inside the FlatBuffer; or, in a large model, a range of the file after it."""

    DATA, OFFSET, SIZE = 0, 1, 2


class Quantization:
    """How a tensor's integers stand for numbers. Any scheme but the affine one has details."""

    SCALE, ZERO_POINT, DETAILS_TYPE, DIMENSION = 2, 3, 4, 6


class Operator:
    """A node of a graph."""

    CODE_INDEX, INPUTS, OUTPUTS = 0, 1, 2


class OperatorCode:
    """A kind of operator. Its number lies in one of two fields, whichever is larger."""

    OLD_BUILTIN, CUSTOM, BUILTIN = 0, 1, 3


class Metadata:
    """A named buffer."""

    NAME, BUFFER = 0, 1


STRING_TYPE = 5
DTYPES = {
    0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 7: "int16",
    8: "complex64", 9: "int8", 10: "float64", 11: "complex128", 12: "uint64", 15: "uint32",
    16: "uint16", 17: "int4", 18: "bfloat16", 19: "int2", 20: "uint4", 21: "float8_e4m3fn",
    22: "float8_e5m2",
}  # fmt: skip
OPERATORS = {
    0: "ADD", 3: "CONV_2D", 4: "DEPTHWISE_CONV_2D", 6: "DEQUANTIZE", 7: "EMBEDDING_LOOKUP",
    9: "FULLY_CONNECTED", 18: "MUL", 36: "GATHER", 54: "PRELU", 67: "TRANSPOSE_CONV",
    124: "DENSIFY", 132: "CONV_3D",
}  # fmt: skip
