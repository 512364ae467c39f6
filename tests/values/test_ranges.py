"""Any range of any kind of lazy values is that range of what NumPy or gguf computes."""

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptscope.core import recipes
from ckptscope.core.dtypes import DTYPES
from ckptscope.core.tensors import Address
from ckptscope.formats.gguf.types import DTYPE_BY_ID
from ckptscope.sources.base import Memory
from ckptscope.values import ggml
from ckptscope.values.arrays import read_index
from ckptscope.values.computed import apply_recipe
from ckptscope.values.lazy import InMemory

A = np.arange(1, 31, dtype=np.float32).reshape(5, 6)
BYTES = np.random.default_rng(0).integers(0, 256, (5, 6), np.uint8)
SCALES = A[:3, :2]
COLUMNS = np.array([1, 0, 0, 1])


def lazy(array):
    return InMemory(DTYPES[array.dtype.name], array.shape, array.ravel())


def codes(bits, count):
    """The first codes of each row of BYTES, lowest bits first."""
    rows = [int.from_bytes(row.tobytes(), "little") for row in BYTES]
    unpacked = [[(row >> bits * n) % (1 << bits) for n in range(count)] for row in rows]
    return np.array(unpacked, np.uint8)


RECIPES = {
    "rows joined": (recipes.Concatenated(0), [A, -A[:2]], np.vstack([A, -A[:2]])),
    "columns joined": (recipes.Concatenated(1), [A, -A[:, :2]], np.hstack([A, -A[:, :2]])),
    "as bytes": (recipes.Reinterpreted(), [A], A.view(np.uint8)),
    "from bytes": (recipes.Reinterpreted(), [BYTES], BYTES.view(np.int16)),
    "four bits": (recipes.Unpacked(4), [BYTES], codes(4, 12)),
    "three bits": (recipes.Unpacked(3), [BYTES], codes(3, 16)),
    "padded rows": (recipes.Unpacked(4), [BYTES], codes(4, 11)),
    "partial blocks": (
        recipes.Blockwise(recipes.Operation.DIVIDE, (2, 4)),
        [A, SCALES],
        A / SCALES.repeat(2, 0).repeat(4, 1)[:5, :6],
    ),
    "columns taken": (recipes.TakenColumns(), [SCALES, COLUMNS], SCALES[:, COLUMNS]),
    "product": (recipes.MatrixProduct(), [A, A.T], A @ A.T),
    "norms": (recipes.Norms(1), [A], np.linalg.norm(A, axis=0)),
}


def ranges_within(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2).map(sorted)


@pytest.mark.parametrize("name", RECIPES)
@given(data=st.data())
def test_a_range_of_what_a_recipe_makes(name, data):
    recipe, parts, expected = RECIPES[name]
    dtype = DTYPES[expected.dtype.name]
    values = apply_recipe(recipe, list(map(lazy, parts)), dtype, expected.shape)
    start, stop = data.draw(ranges_within(expected.size))
    np.testing.assert_allclose(values.read(start, stop), expected.ravel()[start:stop], rtol=1e-6)


@given(ranges_within(320))
def test_a_range_of_blocks_that_spans_several_chunks(bounds):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.linspace(-1, 1, 320, dtype=np.float32), kind)
    source = Memory(Address("blocks"), blocks.tobytes())
    values = ggml.Dequantized(source, DTYPE_BY_ID[kind], (320,), big_endian=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ggml, "CHUNK_ELEMENTS", 64)
        found = values.read(*bounds)
    np.testing.assert_array_equal(found, gguf.dequantize(blocks, kind)[slice(*bounds)])


@pytest.mark.parametrize(
    "index", [1, np.s_[..., 2], np.s_[-1, ..., 1:], np.s_[::-1, 1, ::-2], np.s_[0, 0, 0, ...]]
)
def test_an_index_chooses_what_numpy_chooses(index):
    array = A.reshape(2, 3, 5)
    np.testing.assert_array_equal(read_index(lazy(array), index, "w"), array[index], strict=True)
