"""Data in an ONNX model's data file that nothing refers to."""

import numpy as np
import onnx
import onnxruntime
import pytest
from builders import declared_external, external_onnx, onnx_file, weights, write
from invariants import faults, message, rules

import ckptscope

FAULT = {("data-file-used", "unused-data")}


def save_again(path):
    onnx.save(
        onnx.load(path), path, save_as_external_data=True, location="a.data", size_threshold=0
    )


def manifest_of(path):
    (result,) = ckptscope.check(path).checkpoints
    return result.manifest


@pytest.fixture
def graph(tmp_path):
    return external_onnx(tmp_path / "a.onnx", weights(width=32), "a.data")


def test_a_file_that_was_saved_once_is_sound(graph):
    assert not faults(graph)


@pytest.mark.parametrize(("saves", "share"), [(1, "50%"), (3, "75%")])
def test_a_file_that_was_appended_to(graph, saves, share):
    for _ in range(saves):
        save_again(graph)
    assert faults(graph, quick=True) == FAULT
    assert f"in a.data ({share})" in message(manifest_of(graph), "unused-data")


def test_the_remedy_mends_it(graph):
    save_again(graph)
    model = onnx.load(graph)
    (graph.parent / "a.data").unlink()
    onnx.save(model, graph, save_as_external_data=True, location="a.data")
    assert not faults(graph)


@pytest.mark.parametrize("alignment", [64, 4096, 65536])
def test_padding_is_no_fault(tmp_path, alignment):
    write(tmp_path / "a.data", np.ones(3 * alignment // 4, np.float32).tobytes())
    tensors = [declared_external(f"w{n}", [3], "a.data", offset=n * alignment) for n in range(3)]
    assert not faults(onnx_file(tmp_path / "a.onnx", tensors))


def test_graphs_may_share_a_file(graph):
    other = external_onnx(graph.with_name("b.onnx"), weights(width=16), "a.data")
    assert not faults(graph)
    assert not faults(other)
    other.unlink()
    assert faults(graph) == FAULT


def test_a_damaged_graph_beside_it_leaves_the_question_open(graph):
    other = external_onnx(graph.with_name("b.onnx"), weights(width=16), "a.data")
    write(other, other.read_bytes()[:100])
    assert not faults(graph)
    assert ("data-file-used", "not-checked") in rules(manifest_of(graph))


def test_weights_that_onnx_runtime_prepacked_are_in_use(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [1, 64]) for name in "xy")
    product = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    model = onnx.load(onnx_file(tmp_path / "a.onnx", {"w": matrix}, [product], [x], [y]))
    model.ir_version = 10
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(tmp_path / "b.onnx")
    entries = {
        "optimized_model_external_initializers_file_name": "b.data",
        "optimized_model_external_initializers_min_size_in_bytes": "0",
        "save_external_prepacked_constant_initializers": "1",
    }
    for key, value in entries.items():
        options.add_session_config_entry(f"session.{key}", value)
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert (tmp_path / "b.data").stat().st_size >= 2 * matrix.nbytes
    assert not faults(tmp_path / "b.onnx")
