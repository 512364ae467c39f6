"""What holds for the files of Flax, Orbax, Keras, TensorFlow and TFLite alike."""

import shutil

import fsspec
import numpy as np
import pytest
from invariants import read
from ports import PORTS, arrays_in, assert_equal_arrays, copy_of, expected, fault_codes
from safetensors.numpy import save_file

import ckptscope

# Each target, with the name of what its framework's loader gave.
LOADED = {
    **{f"flax/{name}.msgpack": f"flax/{name}" for name in ("odd", "train_state", "transformer")},
    **{
        f"orbax/{store}-zarr{version}": f"orbax/{store}-zarr{version}"
        for store in ("ocdbt", "files")
        for version in (2, 3)
    },
    "orbax/run/2": "orbax/run",
    "tensorflow/run/ckpt-2": "tensorflow/run",
    "tensorflow/run/ckpt-2.data-00000-of-00001": "tensorflow/run",
    "tensorflow/sharded": "tensorflow/sharded",
    "tensorflow/v1": "tensorflow/v1",
    "tensorflow/saved_model": "tensorflow/saved_model",
    "tensorflow/saved_model/saved_model.pb": "tensorflow/saved_model",
}
KERAS = {
    "keras/zoo.keras": "keras/zoo",
    "keras/convnet.h5": "keras/convnet",
    "keras/convnet.weights.h5": "keras/convnet",
    "keras/sharded": "keras/convnet",
    "keras/sharded/model_00001.weights.h5": "keras/convnet",
}
CONVNETS = [
    "flax/train_state.msgpack",
    "orbax/run/2",
    "keras/convnet.keras",
    "keras/convnet.h5",
    "tensorflow/saved_model",
]
FOLDERS = ["orbax/ocdbt-zarr2", "orbax/files-zarr3", "tensorflow/sharded", "keras/sharded"]


@pytest.mark.parametrize("target", [*LOADED, *KERAS])
def test_it_converts_to_what_its_loader_gives(target, tmp_path):
    everything = target in LOADED  # Keras's `weights` leave the optimizer's out
    ckptscope.convert(PORTS / target, tmp_path / "out.safetensors", all=everything)
    assert_equal_arrays(arrays_in(tmp_path / "out.safetensors"), expected((LOADED | KERAS)[target]))
    assert fault_codes(PORTS / target) == set()


@pytest.mark.parametrize("target", CONVNETS)
def test_statistics_and_an_optimizer_are_no_parameters(target):
    trained = int((PORTS / "keras/convnet-parameters.txt").read_text())
    assert read(PORTS / target).totals.parameters == trained
    assert read(PORTS / target).totals.elements == trained + 8  # the batch norm's
    assert read(PORTS / target, all=True).totals.parameters == trained


@pytest.mark.parametrize(
    "target", ["flax/odd.msgpack", "orbax/files-zarr2", "keras/zoo.keras", "tensorflow/sharded"]
)
def test_bfloat16_is_known(target):
    assert "bfloat16" in {tensor.dtype for tensor in read(PORTS / target).tensors}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_in_a_bucket_is_the_same(name, tmp_path):
    url = f"memory://{tmp_path.name}/model"
    fsspec.filesystem("memory").put(str(PORTS / name), url, recursive=True)
    assert ckptscope.diff(PORTS / name, url).verdict == "identical"


@pytest.mark.parametrize("name", FOLDERS)
def test_losing_or_cutting_any_file_that_is_read_fails(name, tmp_path):
    folder = copy_of(name, tmp_path)
    files = [folder / file.path for file in read(folder).files]
    assert len(files) > 2
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        assert not ckptscope.check(folder).ok, file
        file.unlink()
        is_optional = file.name in ("_sharding", "process_0")  # Orbax restores without them
        assert ckptscope.check(folder, quick=True).ok == is_optional, file
        file.write_bytes(whole)


@pytest.mark.parametrize("target", [*CONVNETS, "tflite/int8.tflite"])
def test_every_command_takes_it(target, tmp_path, run):
    for command in ("inspect", "manifest", "tree", "meta", "stats", "hash", "history"):
        assert run(command, PORTS / target).code == 0, command
    assert run("report", PORTS / target, "-o", tmp_path / "report.html").code == 0
    assert ckptscope.diff(PORTS / target, PORTS / target).verdict == "identical"


def test_the_saves_of_a_manager_are_a_run():
    history = ckptscope.history(PORTS / "orbax/run")
    assert [(row.step, row.verdict) for row in history.checkpoints] == [(1, "pass"), (2, "pass")]


def test_a_port_beside_its_original_is_checked_and_is_not_the_model(tmp_path):
    shutil.copy(PORTS / "flax/convnet.msgpack", tmp_path / "flax_model.msgpack")
    shutil.copy(PORTS / "keras/convnet.h5", tmp_path / "best.h5")
    shutil.copy(PORTS / "tflite/int8.tflite", tmp_path)
    save_file({"w": np.ones(2)}, tmp_path / "weights.safetensors")
    assert list(arrays_in(tmp_path)) == ["w"]
    assert len(ckptscope.check(tmp_path).checkpoints) == 4


@pytest.mark.parametrize(
    ("files", "what", "remedy"),
    [
        (
            {"m.xml": b'<?xml version="1.0"?>\n<net name="m">', "m.bin": bytes(64)},
            "OpenVINO",
            "Core",
        ),
        ({"m.mlmodel": b"\x08\x04\x12\x00\xa2\x1f\x00"}, "Core ML", "coremltools"),
        ({"m.pte": b"\x20\0\0\0ET12eh00"}, "ExecuTorch", "torch.export.save"),
        ({"m.ort": b"\x14\0\0\0ORTM\0\0"}, "ONNX Runtime", ".onnx"),
    ],
)
def test_a_format_that_is_not_read_is_named_with_its_way_out(files, what, remedy, tmp_path, run):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for target in (tmp_path, *tmp_path.iterdir()):
        result = run("inspect", target)
        assert what in result.out + result.err
        assert remedy in result.out + result.err
