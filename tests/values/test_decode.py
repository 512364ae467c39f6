import ml_dtypes
from builders import raw_safetensors

import ckptscope


def test_sub_byte_safetensors(tmp_path):
    header = {
        "four": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]},
        "six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [1, 4]},
    }
    six = sum(code << 6 * place for place, code in enumerate([1, 8, 31, 40])).to_bytes(3, "little")
    with ckptscope.open(
        raw_safetensors(tmp_path / "a.safetensors", header, b"\xf1" + six)
    ) as checkpoint:
        assert checkpoint.read("four").dtype == ml_dtypes.float4_e2m1fn
        assert checkpoint.read("four").astype(float).tolist() == [0.5, -6]
        assert checkpoint.read("six").astype(float).tolist() == [0.125, 1, 7.5, -1]
