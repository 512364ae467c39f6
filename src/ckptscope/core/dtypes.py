"""Element types, under one spelling for every format."""

from collections import Counter
from collections.abc import Iterable
from enum import Enum
from typing import Self


class Kind(Enum):
    """What sort of values a dtype holds."""

    FLOAT = "float"
    INT = "int"
    UINT = "uint"
    BOOL = "bool"
    COMPLEX = "complex"
    BLOCK = "block"  # ggml: numbers that share scales
    AFFINE = "affine"  # torch: integers with a scale and a zero point
    STRING = "string"
    OPAQUE = "opaque"  # bits with no meaning that we know


class DType(str):
    """A type's name, and its size as a block: that covers float32, int4 and Q4_K alike.

    `block_bytes` is 0 where the size varies or is unknown.
    """

    kind: Kind
    block_elements: int
    block_bytes: int

    def __new__(
        cls, name: str, kind: Kind = Kind.OPAQUE, block_bytes: int = 0, block_elements: int = 1
    ) -> Self:
        """Make a dtype that stores `block_elements` elements in `block_bytes` bytes."""
        self = super().__new__(cls, name)
        self.kind = kind
        self.block_bytes = block_bytes
        self.block_elements = block_elements
        return self

    @property
    def name(self) -> str:
        """Its name, as a plain string."""
        return str(self)

    @property
    def bits(self) -> float:
        """The bits that one element takes, on average."""
        return 8 * self.block_bytes / self.block_elements

    @property
    def holds_reals(self) -> bool:
        """Whether its values are real or complex numbers, however they are stored."""
        return self.kind in (Kind.FLOAT, Kind.COMPLEX, Kind.BLOCK, Kind.AFFINE)

    def bytes_for(self, elements: int) -> int:
        """Return the bytes that this many elements take, rounded up."""
        return -(-elements * self.block_bytes // self.block_elements)


_NAMES_BY_BITS = {
    Kind.FLOAT: {
        4: "float4_e2m1fn",
        6: "float6_e2m3fn float6_e3m2fn",
        8: "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
        " float4_e2m1fn_x2",
        16: "float16 bfloat16",
        32: "float32",
        64: "float64",
    },
    Kind.INT: {bits: f"int{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    Kind.UINT: {bits: f"uint{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    Kind.BOOL: {8: "bool"},
    Kind.COMPLEX: {bits: f"complex{bits}" for bits in (32, 64, 128)},
    Kind.AFFINE: {2: "quint2x4", 4: "quint4x2", 8: "qint8 quint8", 32: "qint32"},
    Kind.OPAQUE: {8: "bits8 bits1x8 bits2x4 bits4x2", 16: "bits16"},
    Kind.STRING: {0: "string"},
}
_SUB_BYTE_BLOCKS = {2: (1, 4), 4: (1, 2), 6: (3, 4)}  # by bits: a block's bytes and elements


def _all_dtypes() -> dict[str, DType]:
    dtypes = {}
    for kind, names_by_bits in _NAMES_BY_BITS.items():
        for bits, names in names_by_bits.items():
            block_bytes, block_elements = _SUB_BYTE_BLOCKS.get(bits, (bits // 8, 1))
            for name in names.split():
                dtypes[name] = DType(name, kind, block_bytes, block_elements)
    return dtypes


DTYPES = _all_dtypes()
UNREAD = DType("unread")  # the dtype of data that isn't one number for each element
FLOAT32 = DTYPES["float32"]

_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_LONGEST_NUMPY_BYTES = 256

STRUCT_CODES = {
    "bool": "?", "float16": "e", "float32": "f", "float64": "d", "int8": "b", "int16": "h",
    "int32": "i", "int64": "q", "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q",
}  # fmt: skip


def numpy_dtype(code: str) -> DType | None:
    """Return the dtype for NumPy's code, such as `f4`; None for text and other non-numbers."""
    if code == "b1":
        return DTYPES["bool"]
    kind, size = code[:1], code[1:]
    if kind not in _NUMPY_KINDS or size not in ("1", "2", "4", "8", "16"):
        return None
    return DTYPES.get(f"{_NUMPY_KINDS[kind]}{8 * int(size)}")


def is_numpy_text(code: str) -> bool:
    """Return whether NumPy's code is that of text or dates. Long byte strings may be any data."""
    kind, size = code[:1], code[1:]
    if kind == "S":
        return size.isdecimal() and len(size) < 10 and int(size) <= _LONGEST_NUMPY_BYTES
    return kind in ("U", "M", "m") and size.isdecimal()


def main_float_dtype(tensors: Iterable[tuple[DType, int]]) -> str | None:
    """Return the main float dtype, as a config should state it.

    That is the type of 16 bits or more with the most elements, given each tensor's dtype and
    its number of elements.
    """
    elements: Counter[str] = Counter()
    for dtype, count in tensors:
        if dtype.kind is Kind.FLOAT and dtype.bits >= 16:
            elements[dtype] += count
    if not elements:
        return None
    return str(max(elements, key=elements.__getitem__))
