"""Tables of ggml's tensor types, and of llama.cpp's names for the recipes that mix them."""

from ckptscope.core.dtypes import DTYPES, DType, Kind

ALIGNMENT = "general.alignment"  # the key that states it
DEFAULT_ALIGNMENT = 32

_PLAIN = {
    0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64",
    28: "float64", 30: "bfloat16", 43: "float8_e4m3fn",
}  # fmt: skip

# By elements in a block: the type's id, its name, and the block's bytes.
_BLOCKS = {
    16: ((4, "Q4_2", 10), (5, "Q4_3", 12)),
    32: (
        (2, "Q4_0", 18), (3, "Q4_1", 20), (6, "Q5_0", 22), (7, "Q5_1", 24), (8, "Q8_0", 34),
        (9, "Q8_1", 36), (20, "IQ4_NL", 18), (39, "MXFP4", 17),
        (31, "Q4_0_4_4", 18), (32, "Q4_0_4_8", 18), (33, "Q4_0_8_8", 18),
        (36, "IQ4_NL_4_4", 18), (37, "IQ4_NL_4_8", 18), (38, "IQ4_NL_8_8", 18),
    ),
    64: ((40, "NVFP4", 36), (42, "Q2_0", 18)),
    128: ((41, "Q1_0", 18),),
    256: (
        (10, "Q2_K", 84), (11, "Q3_K", 110), (12, "Q4_K", 144), (13, "Q5_K", 176),
        (14, "Q6_K", 210), (15, "Q8_K", 292), (16, "IQ2_XXS", 66), (17, "IQ2_XS", 74),
        (18, "IQ3_XXS", 98), (19, "IQ1_S", 50), (21, "IQ3_S", 110), (22, "IQ2_S", 82),
        (23, "IQ4_XS", 136), (29, "IQ1_M", 56), (34, "TQ1_0", 54), (35, "TQ2_0", 66),
    ),
}  # fmt: skip


def _dtypes_by_id() -> dict[int, DType]:
    dtypes = {type_id: DTYPES[name] for type_id, name in _PLAIN.items()}
    for elements, types in _BLOCKS.items():
        for type_id, name, block_bytes in types:
            dtypes[type_id] = DType(name, Kind.BLOCK, block_bytes, elements)
    return dtypes


DTYPE_BY_ID = _dtypes_by_id()

# By `general.file_type`.
RECIPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K",
    11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S",
    17: "Q5_K_M", 18: "Q6_K", 19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS",
    23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL", 26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S",
    29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0", 37: "TQ2_0",
    38: "MXFP4_MOE", 39: "NVFP4", 40: "Q1_0", 41: "Q2_0", 42: "F8_E4M3",
}  # fmt: skip
