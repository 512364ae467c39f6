"""Maps safetensors' codes to dtypes, and works out the bytes that a tensor takes."""

from math import prod

from ckptscope.core.dtypes import DTYPES, DType
from ckptscope.core.formatting import clip
from ckptscope.core.shapes import Shape
from ckptscope.formats.contents import checked_shape

DTYPE_BY_CODE = {
    code: DTYPES[name]
    for code, name in {
        "BOOL": "bool",
        "F4": "float4_e2m1fn",
        "F6_E2M3": "float6_e2m3fn",
        "F6_E3M2": "float6_e3m2fn",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "BF16": "bfloat16",
        "C64": "complex64",
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    }.items()
}

NO_WHOLE_BYTES = -1  # the size of elements that end within a byte; it equals no real size

# A tensor's dtype, its shape, and its size in bytes, which is None for an unknown dtype.
Layout = tuple[DType, Shape, int | None]


def layout_of(code: object, dimensions: object, where: object) -> Layout:
    """Return the layout that a header entry's `dtype` and `shape` describe.

    Raises:
        TypeError: The code is not a string.
        DamageError: The dimensions are not a valid shape.
    """
    if not isinstance(code, str):
        raise TypeError
    shape = checked_shape(dimensions, where)
    dtype = DTYPE_BY_CODE.get(code)
    if dtype is None:
        return DType(clip(code, 40)), shape, None
    size, spare = divmod(prod(shape) * dtype.block_bytes, dtype.block_elements)
    if spare:
        return dtype, shape, NO_WHOLE_BYTES
    return dtype, shape, size
