"""TensorFlow's checkpoints and TFLite's models."""

import numpy as np
import pytest
from invariants import message, read
from ports import PORTS, arrays_in, copy_of, expected, fault_codes

import ckptscope


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("v1", {"embed/table", "wide", "dense/kernel"}),
        ("run/ckpt-2", {"model/w", "model/half", *(f"model/blocks/{n}" for n in range(40))}),
        ("keras", {"net/inner/fc/kernel", "net/inner/fc/bias"}),  # keyed through the optimizer
    ],
)
def test_slots_and_counters_are_not_the_model(name, weights):
    manifest = read(PORTS / "tensorflow" / name)
    assert {own.name for own in manifest.tensors if manifest.parameters_of(own)} == weights


@pytest.mark.parametrize("name", ["v1", "saved_model/variables"])
def test_a_flipped_bit_fails_wherever_it_is_read(name, tmp_path):
    folder = copy_of(f"tensorflow/{name}", tmp_path)
    (index,), (data,) = folder.glob("*.index"), folder.glob("*.data-*")
    for file, padding in ((index, 70), (data, 0)):  # after an index's last block
        whole = file.read_bytes()
        for position in range(2, len(whole) - padding, len(whole) // 12):
            file.write_bytes(
                whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]
            )
            assert fault_codes(folder) == {"checksum-mismatch"}, (file, position)
        file.write_bytes(whole)


def test_a_saved_models_graph_is_said_to_be_unchecked():
    assert "graph" in message(read(PORTS / "tensorflow/saved_model"), "not-checked")


def test_convert_refuses_a_tensor_with_a_wrong_crc(tmp_path):
    (data,) = copy_of("tensorflow/v1", tmp_path).glob("*.data-*")
    kernel = expected("tensorflow/v1")["dense/kernel"].tobytes()
    data.write_bytes(data.read_bytes().replace(kernel, kernel[::-1]))
    with pytest.raises(ckptscope.DamageError, match="dense/kernel"):
        ckptscope.convert(data.parent, tmp_path / "out.safetensors")


@pytest.mark.parametrize("name", ["convnet", "offsets", "float16", "int8", "transformer"])
def test_a_tflites_constants_are_the_interpreters(name):
    arrays = arrays_in(PORTS / f"tflite/{name}.tflite", dequantize=True)
    wanted = expected(f"tflite/{name}")
    assert arrays.keys() == wanted.keys()
    for key, values in wanted.items():
        np.testing.assert_array_equal(arrays[key], values, strict=True)


@pytest.mark.parametrize("name", ["convnet", "float16", "int8"])
def test_a_tflites_layers_get_their_names(name):
    manifest = read(PORTS / f"tflite/{name}.tflite")
    layers = {"conv": "filter", "depthwise": "filter", "fc": "weights", "head": "weights"}
    names = {f"net/{layer}/{own}" for layer, word in layers.items() for own in (word, "bias")}
    assert {own.label for own in manifest.tensors if manifest.parameters_of(own)} == names


def test_a_quantized_tflite_converts_with_its_scales_or_decoded(tmp_path):
    source = PORTS / "tflite/int8.tflite"
    ckptscope.convert(source, tmp_path / "codes.safetensors")
    ckptscope.convert(source, tmp_path / "floats.safetensors", dequantize=True)
    codes, floats = (arrays_in(tmp_path / f"{name}.safetensors") for name in ("codes", "floats"))
    name = "net.depthwise.filter"
    np.testing.assert_array_equal(codes[name] * codes[f"{name}.scale"], floats[name])


def test_a_tflite_that_is_cut_anywhere_fails(tmp_path):
    data = (PORTS / "tflite/int8.tflite").read_bytes()
    for size in range(8, len(data) - 4, 97):
        (tmp_path / "cut.tflite").write_bytes(data[:size])
        assert fault_codes(tmp_path, quick=True) == {"truncated"}
