"""Generated files, read by us and by each format's own library."""

from operator import attrgetter

import gguf
import numpy as np
import onnx
import pytest
import torch
from builders import gguf_file, onnx_file, safetensors_file, torch_file
from hypothesis import given
from hypothesis import strategies as st
from invariants import assert_holds, read, rows
from onnx import helper, numpy_helper
from safetensors.torch import load_file

import ckptscope
from ckptscope.formats.onnx import schema

SHARED = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
SHARED += " complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=12)
shapes = st.lists(st.integers(0, 4), max_size=4)


@st.composite
def tensors(draw, dtypes=SHARED):
    dtype, shape = getattr(torch, draw(st.sampled_from(dtypes.split()))), draw(shapes)
    random = np.random.default_rng(draw(st.integers(0, 99)))
    bits = random.integers(0, 2 if dtype is torch.bool else 256, 256 * 16, np.uint8)
    return torch.from_numpy(bits).view(dtype)[: int(np.prod(shape))].reshape(shape).clone()


@st.composite
def views(draw):
    tensor = draw(tensors(SHARED + " complex128"))
    tensor = tensor.permute(draw(st.permutations(range(tensor.ndim))))
    steps = [slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in tensor.shape]
    return tensor[tuple(steps)].expand(*draw(st.sampled_from([[1], [3]])), *[-1] * tensor.ndim)


@given(st.dictionaries(names, views(), min_size=1, max_size=4), st.integers(1, 5), st.booleans())
def test_pytorch(tmp_path, state, protocol, legacy):
    assert_holds(
        torch_file(tmp_path / "a.pt", state, pickle_protocol=protocol, legacy=legacy), state
    )


@given(st.dictionaries(names, tensors(), min_size=1, max_size=4))
def test_safetensors(tmp_path, state):
    path = safetensors_file(tmp_path / "a.safetensors", state)
    assert_holds(path, load_file(path))


@given(st.sampled_from(sorted(set(range(1, 29)) - {8})), shapes, st.booleans())
def test_onnx(tmp_path, type_id, shape, raw):
    dtype = helper.tensor_dtype_to_np_dtype(type_id)
    values = np.random.default_rng(0).uniform(-200, 200, shape)
    values = np.asarray(values.astype(np.int64) if "int" in dtype.name else values).astype(dtype)
    proto = (
        numpy_helper.from_array(values, "w")
        if raw
        else helper.make_tensor("w", type_id, shape, values)
    )
    path = onnx_file(tmp_path / "a.onnx", [proto])
    expected = numpy_helper.to_array(onnx.load(path).graph.initializer[0])
    assert rows(read(path)) == [("w", dtype.name, tuple(shape))]
    with ckptscope.open(path) as checkpoint:
        actual = checkpoint.read("w")
    assert actual.dtype == expected.dtype
    assert actual.tobytes() == expected.tobytes()


@given(
    st.dictionaries(
        names, tensors("int8 int16 int32 int64 float16 float32 float64"), min_size=1, max_size=4
    ),
    st.booleans(),
)
def test_gguf(tmp_path, state, big_endian):
    state = {name: torch.atleast_1d(value) for name, value in state.items() if value.numel()}
    path = gguf_file(tmp_path / "a.gguf", state, big_endian=big_endian)
    listed = [(t.name, tuple(t.shape[::-1])) for t in gguf.GGUFReader(path).tensors]
    assert [(name, shape) for name, _, shape in rows(assert_holds(path, state))] == listed


@pytest.mark.parametrize(
    "kind", [k for k in gguf.GGMLQuantizationType if gguf.GGML_QUANT_SIZES[k][0] > 1]
)
def test_every_ggml_block_type(tmp_path, kind):
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    if kind.name == "Q8_1":  # the package says 40 bytes, and ggml itself 36
        pytest.skip("the gguf package has the wrong size for Q8_1")
    blocks = np.random.default_rng(1).integers(0, 256, (40, 8 * size), np.uint8)
    path = gguf_file(tmp_path / "a.gguf", {"w": (blocks, kind)})
    (tensor,) = read(path).tensors
    assert tensor.dtype == kind.name
    assert tensor.shape == (40, 8 * elements)
    assert tensor.bytes == blocks.size

    (checked,) = ckptscope.check(path).checkpoints
    try:
        with np.errstate(all="ignore"):
            expected = gguf.dequantize(blocks, kind)
    except NotImplementedError:
        assert any("can't dequantize" in text for text in checked.not_checked)
        return
    with ckptscope.open(path) as checkpoint:
        np.testing.assert_array_equal(checkpoint.read("w"), expected)
    np.testing.assert_array_equal(
        ckptscope.show(path, "w", slice="3,5:40").values, expected[3, 5:40]
    )
    counts = f"{np.isnan(expected).sum():,} NaN and {np.isinf(expected).sum():,} Inf"
    found = [item.message for item in checked.manifest.findings if item.code == "non-finite"]
    assert [counts in text for text in found] == ([] if np.isfinite(expected).all() else [True])


def test_onnx_field_numbers():
    messages = [value for value in vars(schema).values() if isinstance(value, type)]
    messages += [schema.TypeProto.Tensor, schema.TensorShapeProto.Dimension]
    for message in messages:
        fields = attrgetter(message.__qualname__)(onnx).DESCRIPTOR.fields
        ours = {name: number for name, number in vars(message).items() if name.isupper()}
        assert ours.items() <= {field.name.upper(): field.number for field in fields}.items()
