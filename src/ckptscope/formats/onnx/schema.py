"""Lists the field numbers of onnx.proto that are read, under its own names.

These are plain classes, since an enum's members take several times as long to look up.
"""

FIRST_IR_WITH_OPSETS = 3
STANDARD_DOMAINS = ("", "ai.onnx")


class ModelProto:
    """A whole file: a graph, the opsets that it uses, and facts about its maker."""

    IR_VERSION = 1
    PRODUCER_NAME = 2
    PRODUCER_VERSION = 3
    DOMAIN = 4
    MODEL_VERSION = 5
    DOC_STRING = 6
    GRAPH = 7
    OPSET_IMPORT = 8
    METADATA_PROPS = 14
    TRAINING_INFO = 20
    FUNCTIONS = 25
    CONFIGURATION = 26


class OperatorSetIdProto:
    """A domain of operators, and the version of it that a model uses."""

    DOMAIN = 1
    VERSION = 2


class GraphProto:
    """Nodes, with the stored tensors that they take."""

    NODE = 1
    NAME = 2
    INITIALIZER = 5
    DOC_STRING = 10
    INPUT = 11
    OUTPUT = 12
    VALUE_INFO = 13
    QUANTIZATION_ANNOTATION = 14
    SPARSE_INITIALIZER = 15
    METADATA_PROPS = 16


class FunctionProto:
    """An operator that a model defines by nodes of its own."""

    NODE = 7
    ATTRIBUTE_PROTO = 11


class NodeProto:
    """One use of an operator."""

    INPUT = 1
    OUTPUT = 2
    NAME = 3
    OP_TYPE = 4
    ATTRIBUTE = 5
    DOMAIN = 7
    METADATA_PROPS = 9


class AttributeProto:
    """A node's setting. A letter is one float, integer, string, tensor or graph."""

    NAME = 1
    F = 2
    I = 3  # noqa: E741
    S = 4
    T = 5
    G = 6
    FLOATS = 7
    INTS = 8
    STRINGS = 9
    TENSORS = 10
    GRAPHS = 11
    SPARSE_TENSOR = 22
    SPARSE_TENSORS = 23


class TensorProto:
    """A stored tensor, with its data or the place of that."""

    DIMS = 1
    DATA_TYPE = 2
    FLOAT_DATA = 4
    INT32_DATA = 5
    STRING_DATA = 6
    INT64_DATA = 7
    NAME = 8
    RAW_DATA = 9
    DOUBLE_DATA = 10
    UINT64_DATA = 11
    EXTERNAL_DATA = 13
    DATA_LOCATION = 14


class SparseTensorProto:
    """A tensor that is stored as some values and their indexes."""

    VALUES = 1
    INDICES = 2
    DIMS = 3


class ValueInfoProto:
    """The declaration of an input, an output or an inner value."""

    NAME = 1
    TYPE = 2
    METADATA_PROPS = 4


class TypeProto:
    """The type of a value."""

    TENSOR_TYPE = 1

    class Tensor:
        """The type of a value that is a tensor."""

        ELEM_TYPE = 1
        SHAPE = 2


class TensorShapeProto:
    """A declared shape, whose sizes may be numbers, names or unknown."""

    DIM = 1

    class Dimension:
        """The size along one axis."""

        DIM_VALUE = 1
        DIM_PARAM = 2


def numbers_of(message: type) -> set[int]:
    """Return the field numbers that one of these classes lists."""
    return {number for name, number in vars(message).items() if name.isupper()}


# A model's fields that hold an integer, and those that hold a message or a text.
MODEL_NUMBERS = {ModelProto.IR_VERSION: "ir_version", ModelProto.MODEL_VERSION: "model_version"}
MODEL_MESSAGES = numbers_of(ModelProto) - MODEL_NUMBERS.keys()
