import gguf
import numpy as np
import pytest

from ckptscope.values.ggml import DECODERS


@pytest.mark.parametrize("name", DECODERS)
def test_any_bytes_decode_as_the_gguf_package_decodes_them(name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = np.random.default_rng(0).integers(
        0, 256, (501, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8
    )
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(DECODERS[name](blocks), gguf.dequantize(blocks, kind).ravel())
