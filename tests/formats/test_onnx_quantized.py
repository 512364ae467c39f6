"""Exports after ONNX Runtime has quantized or optimised them."""

import types

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from builders import export, onnx_file, torch_file, write
from invariants import message
from onnx import helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from safetensors.torch import load_file
from torch import nn

import ckptscope


class Classifier(nn.Module):
    """Its first two layers become MatMuls, and its head a Gemm."""

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(32, 64), nn.Linear(64, 48, bias=False)
        self.head = nn.Linear(48, 40)

    def forward(self, x):
        return self.head(self.fc2(self.fc1(x).relu()).mean(1))


def exported(folder, dynamo=False):
    torch.manual_seed(0)
    model = Classifier()
    return model.state_dict(), export(model, torch.ones(1, 5, 32), folder / "a.onnx", dynamo)


def converted(path):
    ckptscope.convert(path, path.with_suffix(".safetensors"))
    return load_file(path.with_suffix(".safetensors"))


@pytest.mark.parametrize("dynamo", [False, True])
def test_eight_bit_weights_get_their_names_and_meet_their_originals(tmp_path, dynamo):
    state, path = exported(tmp_path, dynamo)
    quantize_dynamic(path, tmp_path / "q.onnx", per_channel=True)
    out = converted(tmp_path / "q.onnx")
    for name in ("fc1.weight", "fc2.weight", "head.weight"):
        restored = out[f"{name}_quantized"] * out[f"{name}_scale"][:, None]
        torch.testing.assert_close(restored, state[name], atol=0.01, rtol=0)

    wrapped = torch_file(tmp_path / "a.pt", {f"model.{k}": v for k, v in state.items()})
    assert ckptscope.diff(wrapped, tmp_path / "q.onnx", tolerance=0.02).verdict == "equivalent"


def test_the_scales_of_blocks_turn_with_their_weight(tmp_path):
    state, path = exported(tmp_path)
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16, quant_format=QuantFormat.QDQ)
    quantizer.process()
    quantizer.model.save_model_to_file(tmp_path / "q.onnx")
    out = converted(tmp_path / "q.onnx")
    scales, zeros = (
        out[f"fc1.weight_{part}"].repeat_interleave(16, 1) for part in ("scales", "zero_points")
    )
    restored = (out["fc1.weight_Q4"].float() - zeros) * scales
    torch.testing.assert_close(restored, state["fc1.weight"], atol=0.03, rtol=0)


def test_a_fused_node_keeps_its_module(tmp_path):
    state, path = exported(tmp_path)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(path, options)
    assert torch.equal(converted(tmp_path / "fused.onnx")["fc1.weight"], state["fc1.weight"])


def test_a_zero_filled_tail_over_integer_weights(tmp_path):
    _, path = exported(tmp_path)
    quantize_dynamic(path, tmp_path / "q.onnx", use_external_data_format=True)
    assert ckptscope.check(tmp_path / "q.onnx", strict=True).ok
    data = tmp_path / "q.onnx.data"
    write(data, data.read_bytes()[:-1500] + bytes(1500))
    (result,) = ckptscope.check(tmp_path / "q.onnx").checkpoints
    assert "of zeros" in message(result.manifest, "all-zero")


class Nested(nn.Module):
    """The exporter's scopes leave out `blocks`, whose `forward` is never called."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleDict({"conv": nn.Conv1d(5, 6, 3), "fc": nn.Linear(30, 20)})

    def forward(self, x):
        return self.blocks["fc"](self.blocks["conv"](x))


def test_a_bias_beyond_the_scaling_gives_the_whole_name(tmp_path):
    graph = onnx.load(export(Nested(), torch.ones(1, 5, 32), tmp_path / "a.onnx", False))
    (weight,) = (item for item in graph.graph.initializer if item.name == "blocks.conv.weight")
    weight.name = graph.graph.node[0].input[1] = "onnx::Conv_1"  # as a folded weight norm leaves it
    quantize_dynamic(graph, tmp_path / "q.onnx")
    names = converted(tmp_path / "q.onnx").keys()
    assert {"blocks.conv.weight_quantized", "blocks.fc.weight_quantized"} <= names


def test_a_zero_point_that_two_weights_share(tmp_path):
    state, path = exported(tmp_path)
    quantize_dynamic(path, tmp_path / "q.onnx", weight_type=QuantType.QUInt8)
    graph = onnx.load(tmp_path / "q.onnx")
    node = next(node for node in graph.graph.node if node.op_type == "MatMulInteger")
    (zero,) = (item for item in graph.graph.initializer if item.name == node.input[3])
    zero.name = node.input[3] = "another_zero_point"
    onnx.save(graph, tmp_path / "q.onnx")
    pairs = ckptscope.diff(torch_file(tmp_path / "a.pt", state), tmp_path / "q.onnx").pairs
    assert {pair.a for pair in pairs if pair.rel_l2 < 0.01} == state.keys()


def test_a_qgemm_has_a_scale_for_each_output(tmp_path):
    state, path = exported(tmp_path)
    samples = iter([{onnx.load(path).graph.input[0].name: np.ones((1, 5, 32), np.float32)}])
    reader = types.SimpleNamespace(get_next=lambda: next(samples, None))
    quantize_static(path, tmp_path / "q.onnx", reader, QuantFormat.QOperator, per_channel=True)
    assert "QGemm" in [node.op_type for node in onnx.load(tmp_path / "q.onnx").graph.node]
    with ckptscope.open(tmp_path / "q.onnx") as checkpoint:
        head = checkpoint.read("head.weight", dequantize=True)
    np.testing.assert_allclose(head, state["head.weight"], atol=0.01)


def product_graph(path, inputs=40, outputs=24):
    matrix = np.random.default_rng(0).normal(size=(inputs, outputs)).astype(np.float32)
    ports = [
        [helper.make_tensor_value_info(name, 1, ["n", size])]
        for name, size in (("x", inputs), ("y", outputs))
    ]
    model = onnx.load(
        onnx_file(
            path, {"w": matrix}, [helper.make_node("MatMul", ["x", "w"], ["y"], "product")], *ports
        )
    )
    model.ir_version = 10
    return model, matrix


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("form", "bits"), [("QOperator", 4), ("QOperator", 8), ("QOperator", 2), ("QDQ", 4)]
)
def test_blocks_decode_to_what_onnx_runtime_multiplies_by(tmp_path, form, bits, symmetric):
    model, matrix = product_graph(tmp_path / "a.onnx")
    quantizer = MatMulNBitsQuantizer(
        model, bits=bits, block_size=16, is_symmetric=symmetric, quant_format=QuantFormat[form]
    )
    quantizer.process()
    quantizer.model.save_model_to_file(tmp_path / "q.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(tmp_path / "q.onnx", options).run(
        None, {"x": np.eye(40, dtype=np.float32)}
    )
    with ckptscope.open(tmp_path / "q.onnx") as checkpoint:
        np.testing.assert_allclose(checkpoint.read("w", dequantize=True), expected, atol=1e-6)
        assert checkpoint.manifest.totals.parameters == matrix.size
    comparison = ckptscope.diff(tmp_path / "a.onnx", tmp_path / "q.onnx")
    assert comparison.pairs[0].rel_l2 == pytest.approx(
        np.linalg.norm(expected - matrix) / np.linalg.norm(matrix), rel=1e-4
    )
    assert comparison.only_in_b == []


def test_matmul_nbits_meets_the_torch_weights(tmp_path):
    state, path = exported(tmp_path)
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16)
    quantizer.process()
    quantizer.model.save_model_to_file(tmp_path / "q.onnx")
    assert ckptscope.diff(state, tmp_path / "q.onnx", tolerance=0.12).verdict == "equivalent"
    ckptscope.convert(tmp_path / "q.onnx", tmp_path / "out.safetensors", dequantize=True)
    assert (
        ckptscope.diff(state, tmp_path / "out.safetensors", tolerance=0.12).verdict == "equivalent"
    )


@pytest.mark.parametrize("per_channel", [False, True])
def test_static_quantization_with_its_biases(tmp_path, per_channel):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 32))
    path = export(model, torch.ones(1, 3, 4, 4), tmp_path / "a.onnx", dynamo=False)
    samples = iter([{onnx.load(path).graph.input[0].name: torch.randn(1, 3, 4, 4).numpy()}, None])
    reader = types.SimpleNamespace(get_next=lambda: next(samples))
    quantize_static(path, tmp_path / "q.onnx", reader, QuantFormat.QDQ, per_channel=per_channel)
    comparison = ckptscope.diff(model.state_dict(), tmp_path / "q.onnx", tolerance=0.01)
    assert comparison.verdict == "equivalent"
    assert len(comparison.pairs) == 4
