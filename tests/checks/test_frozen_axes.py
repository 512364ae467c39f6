"""Dynamic axes that a Reshape freezes. ONNX Runtime says which sizes run."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from builders import write
from invariants import message, rules

import ckptscope
from ckptscope.formats.onnx import frozen_axes


def runs(path, *shapes, optimized=True):
    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    ports = zip(session.get_inputs(), shapes, strict=True)
    try:
        session.run(None, {port.name: np.ones(shape, np.float32) for port, shape in ports})
    except Exception:  # its errors share no narrower base
        return False
    return True


def manifest_of(path):
    (result,) = ckptscope.check(path).checkpoints
    return result.manifest


def said_of(path):
    manifest = manifest_of(path)
    assert ("dynamic-axes", "not-checked") not in rules(manifest)
    return message(manifest, "frozen-axis")


class Head(torch.nn.Module):
    def __init__(self, flatten):
        super().__init__()
        torch.manual_seed(0)
        self.flatten, self.fc = flatten, torch.nn.Linear(64, 3)

    def forward(self, x):
        return self.fc(self.flatten(x.relu()))


def exported(folder, flatten, batch=1, dynamo=False, axes=("batch",)):
    path = folder / "a.onnx"
    dynamic = {"x": dict(enumerate(axes))}
    options = {"dynamic_axes": dynamic, "input_names": ["x"], "dynamo": dynamo, "verbose": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Head(flatten).eval(), (torch.zeros(batch, 4, 16),), path, **options)
    return path


def graph_file(folder, inputs, constants, nodes):
    header = '<ir_version: 9, opset_import: ["" : 21]>'
    text = f"{header} g ({inputs}) => (float[?, ?] y) <{constants}> {{ {nodes} }}"
    return write(folder / "a.onnx", onnx.parser.parse_model(text).SerializeToString())


FLATTENINGS = {
    "traced": lambda x: x.reshape(int(x.shape[0]), 64),
    "traced, with -1": lambda x: x.reshape(int(x.shape[0]), -1),
    "traced, beside a computed size": lambda x: x.reshape(int(x.shape[0]), x.shape[1] * 16),
    "computed": lambda x: x.reshape(x.shape[0], 64),
    "left to -1": lambda x: x.reshape(-1, 64),
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("kind", FLATTENINGS)
def test_it_warns_where_a_larger_batch_raises(tmp_path, kind, batch):
    path = exported(tmp_path, FLATTENINGS[kind], batch)
    assert runs(path, (batch, 4, 16))
    assert bool(said_of(path)) != runs(path, (2 * batch, 4, 16))


def test_it_names_the_axis_the_target_and_the_size(tmp_path):
    said = said_of(exported(tmp_path, FLATTENINGS["traced"], batch=3))
    assert "axis 0 (batch) of the input `x`" in said
    assert "constant target of 3 × 64, so only a size of 3 runs" in said


@pytest.mark.parametrize("kind", ["traced", "computed"])
def test_a_dynamo_export_whose_batch_is_declared_dynamic(tmp_path, kind):
    path = exported(tmp_path, FLATTENINGS[kind], batch=3, dynamo=True)
    model = onnx.load(path)  # dynamo may itself declare a size that it froze
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    path = write(tmp_path / "b.onnx", model.SerializeToString())
    assert bool(said_of(path)) != runs(path, (6, 4, 16))


def test_only_the_frozen_one_of_two_axes_is_named(tmp_path):
    nodes = "n = Shape<start=1, end=2>(x) t = Concat<axis=0>(one, n) y = Reshape(x, t)"
    path = graph_file(tmp_path, "float[batch, length, 1] x", "int64[1] one = {1}", nodes)
    assert runs(path, (1, 9, 1))
    assert not runs(path, (2, 9, 1), optimized=False)
    assert "(batch)" in said_of(path)
    assert "(length)" not in said_of(path)


def test_a_frozen_length(tmp_path):
    path = graph_file(
        tmp_path, "float[b, length, 2] x", "int64[2] t = {0, 14}", "y = Reshape(x, t)"
    )
    assert runs(path, (5, 7, 2))
    assert not runs(path, (5, 8, 2))
    assert "axis 1 (length)" in said_of(path)
    assert "only a size of 7 runs" in said_of(path)
    assert "axis 0" not in said_of(path)


@pytest.mark.parametrize("opset", [14, 20])
def test_the_length_that_tracing_freezes_in_torchs_attention(tmp_path, opset):
    layer = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True))
    path, axes = tmp_path / "a.onnx", {"x": {0: "batch", 1: "length"}}
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": opset}
        torch.onnx.export(layer.eval(), (torch.zeros(2, 7, 16),), path, dynamo=False, **options)
    assert runs(path, (4, 7, 16))
    assert not runs(path, (2, 14, 16))
    said = said_of(path)
    assert "(length)" in said
    assert "(batch)" not in said


def test_a_target_that_is_computed_in_an_old_opset(tmp_path):
    text = """<ir_version: 6, opset_import: ["" : 11]> g (float[b, 8] x) => (float[?, ?, ?] y)
    <int64 one = {1}, int64 two = {2}, int64[2] traced = {1, 2}> {
        shape = Shape(x) width = Gather(shape, one) half = Div(width, two)
        last = Unsqueeze<axes=[0]>(half) target = Concat<axis=0>(traced, last)
        y = Reshape(x, target)
    }"""
    path = write(tmp_path / "a.onnx", onnx.parser.parse_model(text).SerializeToString())
    assert not runs(path, (2, 8), optimized=False)
    assert "1 × 2 × 4" in said_of(path)


SOUND = {
    "copied by 0": ("float[b, 4] x", "int64[2] t = {0, 4}", "y = Reshape(x, t)"),
    "flattened": ("float[b, 4] x", "int64[2] t = {1, -1}", "y = Reshape(x, t)"),
    "cut first": (
        "float[b, 4] x",
        "int64[1] zero = {0}, int64[1] end = {512}, int64[2] t = {512, 4}",
        "cut = Slice(x, zero, end) y = Reshape(cut, t)",
    ),
    "two labels for one size": (
        "float[b, 4] x, float[c, 4] z",
        "",
        "t = Shape(z) y = Reshape(x, t)",
    ),
}


@pytest.mark.parametrize("kind", SOUND)
def test_sound_graphs(tmp_path, kind):
    path = graph_file(tmp_path, *SOUND[kind])
    inputs = len(onnx.load(path).graph.input)
    assert runs(path, *[(600, 4)] * inputs)
    assert runs(path, *[(1200, 4)] * inputs)
    assert not said_of(path)


def test_inference_that_does_not_end_is_not_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(frozen_axes, "_MOST_SECONDS", 0)
    doublings = " ".join(f"s{n + 1} = Concat<axis=0>(s{n}, s{n})" for n in range(18))
    nodes = f"s0 = Shape(x) {doublings} y = Reshape(x, s0)"
    manifest = manifest_of(graph_file(tmp_path, "float[b, 4] x", "", nodes))
    assert ("dynamic-axes", "not-checked") in rules(manifest)
