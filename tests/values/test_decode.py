import ml_dtypes
import numpy as np
import pytest
from builders import raw_safetensors

import ckptscope
from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import UndecodableError
from ckptscope.values.lazy import InMemory
from ckptscope.values.numbers import to_shuffled_numbers
from ckptscope.values.sparse import SparseValues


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


def in_memory(numbers):
    array = np.array(numbers)
    return InMemory(DTYPES[array.dtype.name], array.shape, array.ravel())


@pytest.mark.parametrize(
    ("layout", "indexes"),
    [
        ("coo", [[[0], [4]]]),
        ("coo", [[[1], [-1]]]),
        ("rows", [[[0, 4]]]),
        ("csr", [[0, 1, 1, 1], [4]]),
        ("csr", [[0, 0, 1, 1], [-1]]),
        ("csc", [[0, 0, 0, 0, 0, 1], [0]]),
    ],
)
def test_a_sparse_index_beyond_its_axis_does_not_land_in_another_row(layout, indexes):
    with pytest.raises(UndecodableError, match="don't fit its shape"):
        SparseValues(layout, (3, 4), [*map(in_memory, indexes), in_memory([1.0])])


def test_shuffled_numbers_have_one_order_whatever_their_strides():
    strided = np.arange(16, dtype=np.uint16)[::2]
    expected = to_shuffled_numbers(strided.copy(), DTYPES["bfloat16"])
    assert np.array_equal(to_shuffled_numbers(strided, DTYPES["bfloat16"]), expected)
