"""Keras's files: the names of variables, quantization, code in a config, and HDF5's ways out."""

import json
import shutil
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
from builders import write
from invariants import codes, message, read
from ports import PORTS, arrays_in, assert_equal_arrays, expected, fault_codes

import ckptscope
from ckptscope.formats.keras import hdf5

KERAS = PORTS / "keras"
KERNEL = "layers/dense/vars/0"


@pytest.fixture
def weights_file(tmp_path):
    return shutil.copy(KERAS / "convnet.weights.h5", tmp_path)


def unzipped(name, folder):
    zipfile.ZipFile(KERAS / name).extractall(folder)
    return folder


def test_the_count_is_that_of_the_trainable_weights():
    trained = int((KERAS / "zoo-parameters.txt").read_text())
    assert read(KERAS / "zoo.keras").totals.parameters == trained


def test_without_a_config_a_norms_lone_variable_keeps_its_number(tmp_path):
    (unzipped("zoo.keras", tmp_path) / "config.json").unlink()
    names = arrays_in(tmp_path).keys()
    lone = {"layer_normalization_1/0", "batch_normalization/0", "batch_normalization_1/0"}
    assert names - expected("keras/zoo").keys() == lone


def test_a_layer_of_an_unknown_class_keeps_its_numbers_and_says_so():
    manifest = read(KERAS / "subclass.weights.h5")
    names = {tensor.name for tensor in manifest.tensors}
    assert names ^ expected("keras/subclass").keys() == {"net/gate/0", "net/gate/gain"}
    assert "net/gate" in message(manifest, "not-checked")


def test_before_layers_had_names_their_classes_stand_in(weights_file):
    with h5py.File(weights_file, "r+") as file:
        file.visititems(lambda name, item: item.attrs.clear())
    assert {"dense_1/kernel", "batch_normalization/moving_mean"} <= arrays_in(weights_file).keys()


@pytest.mark.parametrize("name", ["convnet", "zoo"])
def test_or_else_the_config_has_their_names(name, tmp_path):
    with h5py.File(unzipped(f"{name}.keras", tmp_path) / "model.weights.h5", "r+") as file:
        file.visititems(lambda name, item: item.attrs.clear())
    wanted = {key.removeprefix("net/") for key in expected(f"keras/{name}")}
    assert {key for key in wanted if key.count("/") == 1} <= arrays_in(tmp_path).keys()


@pytest.mark.parametrize("mode", ["int8", "int4", "int4-per-channel"])
def test_quantized_weights_decode_as_their_layers_compute(mode):
    wanted = expected(f"keras/{mode}")
    with ckptscope.open(KERAS / f"{mode}.keras") as checkpoint:
        if mode == "int4-per-channel":  # whose embedding has the shapes of an int8 one
            with pytest.raises(ckptscope.UndecodableError):
                checkpoint.read("net/embed/embeddings", dequantize=True)
            del wanted["net/embed/embeddings"]
        for name, values in wanted.items():
            np.testing.assert_allclose(checkpoint.read(name, dequantize=True), values, atol=1e-7)


def test_int8_is_copied_and_never_taken_for_another_scheme(tmp_path):
    ckptscope.convert(KERAS / "int8.keras", tmp_path / "a.safetensors")
    assert fault_codes(tmp_path) == set()
    with pytest.raises(ckptscope.CkptscopeError, match="Keras's int8"):
        arrays_in(tmp_path, dequantize=True)


@pytest.mark.parametrize("name", ["lambda.keras", "lambda.h5", "unzipped"])
def test_a_lambda_fails_as_an_unsafe_pickle_does_and_converts(name, tmp_path):
    target = unzipped("lambda.keras", tmp_path / "model") if name == "unzipped" else KERAS / name
    assert fault_codes(target, quick=True) == {"unsafe-pickle"}
    ckptscope.convert(target, tmp_path / "out.safetensors")
    assert len(arrays_in(tmp_path / "out.safetensors")) == 2


def test_a_flipped_bit_in_an_archive_fails(tmp_path):
    data = bytearray((KERAS / "convnet.keras").read_bytes())
    data[data.index(expected("keras/convnet")["net/fc/kernel"].tobytes())] ^= 1
    assert fault_codes(write(tmp_path / "a.keras", data)) == {"checksum-mismatch"}


def test_a_cut_file_lists_what_survives(tmp_path):
    data = (KERAS / "convnet.h5").read_bytes()
    manifest = read(write(tmp_path / "a.h5", data[:-3000]))
    assert codes(manifest) == {"truncated"}
    assert len(manifest.tensors) == 12
    assert fault_codes(tmp_path) == {"truncated"}


def external_link(file, other):
    file[KERNEL] = h5py.ExternalLink(other, "secret")


def soft_link(file, other):
    file[KERNEL] = h5py.SoftLink("/layers/dense_1/vars/0")


def external_storage(file, other):
    file.create_dataset(KERNEL, (8, 8), "f4", external=[(other, 0, 256)])


def virtual_dataset(file, other):
    layout = h5py.VirtualLayout((8, 8), "f4")
    layout[:] = h5py.VirtualSource(other, "secret", (8, 8))
    file.create_virtual_dataset(KERNEL, layout)


@pytest.mark.parametrize("lead", [external_link, soft_link, external_storage, virtual_dataset])
def test_no_way_to_another_file_is_followed(lead, weights_file, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["secret"] = np.ones((8, 8), "f4")
    with h5py.File(weights_file, "r+") as file:
        del file[KERNEL]
        lead(file, str(tmp_path / "other.h5"))
    assert fault_codes(weights_file) == {"unsafe-path"}
    with pytest.raises(ckptscope.DamageError):
        ckptscope.convert(weights_file, tmp_path / "out.safetensors")


@pytest.mark.parametrize(
    "options", [{"compression": "gzip", "shuffle": True, "chunks": (3, 5)}, {"dtype": ">f4"}]
)
def test_a_repacked_dataset_has_the_same_values(options, weights_file):
    with h5py.File(weights_file, "r+") as file:
        file.create_dataset(KERNEL, data=file.pop(KERNEL)[...], **options)
    assert_equal_arrays(arrays_in(weights_file), expected("keras/convnet"))


@pytest.mark.parametrize("chunks", [None, (4, 8)])
def test_a_dataset_that_was_not_written_fails(chunks, weights_file):
    with h5py.File(weights_file, "r+") as file:
        del file[KERNEL]
        dataset = file.create_dataset(KERNEL, (8, 8), "f4", chunks=chunks)
        if chunks:
            dataset[:4] = 1
    assert fault_codes(weights_file) == {"malformed"}


def test_a_group_inside_itself(weights_file):
    with h5py.File(weights_file, "r+") as file:
        file["layers/dense/loop"] = file["layers"]
    assert fault_codes(weights_file) == {"malformed"}


def test_damage_on_which_h5py_never_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5, "_MOST_SECONDS", 1)
    data = bytearray((KERAS / "convnet.weights.h5").read_bytes())
    first_object = data.index(b"GCOL") + 16  # in the heap of strings
    data[first_object : first_object + 16] = bytes(16)
    assert codes(read(write(tmp_path / "a.h5", data))) == {"malformed"}


def test_a_data_set_is_no_checkpoint(tmp_path, weights_file):
    with h5py.File(tmp_path / "train.h5", "w") as file:
        file["images"] = np.ones(4)
    assert codes(read(tmp_path / "train.h5")) == {"unknown-format"}
    assert fault_codes(tmp_path) == set()


def test_a_variable_that_a_legacy_file_names_and_lacks(tmp_path):
    path = shutil.copy(KERAS / "convnet.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        del file["model_weights/fc/net/fc/bias"]
    assert fault_codes(path) == {"malformed"}


def test_the_shards_of_transformers(tmp_path):
    """Its index has the model's name before each, and its first shard may be empty."""
    names = {1: [], 2: ["bert/layer_._0/kernel:0"], 3: ["bert/pooler/bias:0"]}
    weight_map = {}
    for number, own in names.items():
        shard = f"tf_model-0000{number}-of-00003.h5"
        weight_map |= {f"tf_bert_model/{name}": shard for name in own}
        with h5py.File(tmp_path / shard, "w") as file:
            file.attrs["layer_names"] = [name.encode() for name in own]
            file.update({name: np.ones(2) for name in own})
    (tmp_path / "tf_model.h5.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert list(arrays_in(tmp_path)) == ["bert/layer_._0/kernel", "bert/pooler/bias"]
    assert fault_codes(tmp_path) == set()


def test_older_formats_save_bfloat16_without_its_name(weights_file):
    with h5py.File(weights_file, "r+") as file:
        del file[KERNEL]
        file[KERNEL] = np.full((8, 8), 1.5, ml_dtypes.bfloat16).view("V2")
    kernel = arrays_in(weights_file)["net/fc/kernel"]
    assert (kernel.dtype.name, kernel.min(), kernel.max()) == ("bfloat16", 1.5, 1.5)


def test_the_metrics_of_keras_2_are_no_difference(weights_file):
    with h5py.File(weights_file, "r+") as file:
        file["metrics/mean/vars/0"] = np.float32(3)
    assert ckptscope.diff(weights_file, KERAS / "convnet.h5").verdict == "identical"


def test_a_layer_that_is_one_variable_has_its_name_once(tmp_path):
    with h5py.File(tmp_path / "tf_model.h5", "w") as file:
        file.attrs["layer_names"] = [b"final_logits_bias"]
        file["final_logits_bias/final_logits_bias:0"] = np.ones(2)
        file["final_logits_bias"].attrs["weight_names"] = [b"final_logits_bias:0"]
    assert list(arrays_in(tmp_path)) == ["final_logits_bias"]
