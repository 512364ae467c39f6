"""What a tensor's uses show of it, in graphs that are made by hand to differ in one point."""

import numpy as np
import onnx
import pytest
from builders import declared_external, onnx_file, write
from invariants import read, rules
from onnx import helper

from ckptscope.formats.onnx.scopes import FullPaths

MATRIX = np.ones((4, 6), np.float32)
ROW = np.ones(4, np.float32)
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


@pytest.fixture
def listed(tmp_path):
    """Return a function that lists a graph's tensors, by stored name."""

    def tensors_of(initializers, nodes, **graph):
        manifest = read(onnx_file(tmp_path / "a.onnx", initializers, nodes, **graph))
        return {tensor.name: tensor for tensor in manifest.tensors}

    return tensors_of


def matmul(weight, name="/fc/MatMul"):
    return helper.make_node("MatMul", ["x", weight], [f"{name}_{weight}_out"], name)


def folded(name, source):
    """Return the dynamo exporter's note that it computed a value from another."""
    declaration = onnx.ValueInfoProto(name=name)
    declaration.metadata_props.add(key=FOLDED_FROM, value=repr([source]))
    return declaration


@pytest.mark.parametrize(("is_shared", "expected"), [(False, ("conv",)), (True, ())])
def test_a_norm_is_tied_to_a_layer_only_if_nothing_else_takes_its_output(
    listed, is_shared, expected
):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["y"], "conv"),
        helper.make_node("BatchNormalization", ["y", "g", "b", "mean", "var"], ["z"]),
    ]
    if is_shared:
        nodes.append(helper.make_node("Add", ["y", "z"], ["skip"]))
    assert listed({"mean": ROW}, nodes)["mean"].graph.normalized == expected


@pytest.mark.parametrize(("values", "expected"), [(MATRIX.T, True), (MATRIX[:2], False)])
def test_a_folded_tensor_is_a_copy_only_in_the_transposed_shape(listed, values, expected):
    initializers = {"embed.weight": MATRIX, "val_1": values}
    tensors = listed(initializers, [matmul("val_1")], value_info=[folded("val_1", "embed.weight")])
    assert tensors["val_1"].graph.is_copy is expected


def test_a_float_weight_that_is_quantized_at_run_time_is_not_stored_quantized(listed):
    nodes = [
        helper.make_node("QuantizeLinear", ["w", "scale"], ["codes"]),
        helper.make_node("DequantizeLinear", ["codes", "scale"], ["rounded"]),
        matmul("rounded"),
    ]
    assert listed({"w": MATRIX, "scale": np.float32(1)}, nodes)["w"].graph.quantization is None


def test_a_name_comes_from_the_scope(listed):
    tensors = listed({"onnx::MatMul_1": MATRIX}, [matmul("onnx::MatMul_1")])
    assert tensors["onnx::MatMul_1"].recovered_name == "fc.weight"


def test_a_name_that_two_tensors_claim_goes_to_neither(listed):
    notes = [folded("val_1", "fc.weight"), folded("val_2", "fc.weight")]
    nodes = [matmul("val_1", "first"), matmul("val_2", "second")]
    tensors = listed({"val_1": MATRIX, "val_2": MATRIX}, nodes, value_info=notes)
    assert [tensor.recovered_name for tensor in tensors.values()] == [None, None]


def test_a_name_that_a_stored_tensor_has_is_not_given_again(listed):
    initializers = {"onnx::MatMul_1": MATRIX, "fc.weight": ROW}
    nodes = [
        matmul("onnx::MatMul_1"),
        helper.make_node("QuantizeLinear", ["x", "fc.weight"], ["q"]),
    ]
    assert listed(initializers, nodes)["onnx::MatMul_1"].recovered_name is None


def test_a_weight_that_is_rearranged_before_its_use_gets_no_name(listed):
    nodes = [helper.make_node("Transpose", ["onnx::MatMul_1"], ["turned"]), matmul("turned")]
    assert listed({"onnx::MatMul_1": MATRIX}, nodes)["onnx::MatMul_1"].recovered_name is None


@pytest.mark.parametrize(("operation", "expected"), [("linear", "fc.weight"), ("matmul", None)])
def test_a_folded_weight_is_named_only_if_its_layout_is_known(listed, operation, expected):
    node = matmul("val_1", "node_MatMul_1")
    node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", "fc", operation]))
    tensors = listed({"val_1": MATRIX}, [node], value_info=[folded("val_1", "fc.weight")])
    assert tensors["val_1"].recovered_name == expected


def test_a_hidden_parent_is_put_back():
    assert FullPaths([("block.fc", "heads.block.fc")]).of("block.out") == "heads.block.out"


def test_a_hidden_parent_is_not_chosen_among_two():
    paths = FullPaths([("block.fc", "left.block.fc"), ("block.fc", "right.block.fc")])
    assert paths.of("block.out") == "block.out"


def test_an_external_range_shorter_than_its_tensor_is_malformed(tmp_path):
    write(tmp_path / "a.data", bytes(96))
    path = onnx_file(tmp_path / "a.onnx", [declared_external("w", [4, 6], "a.data", length=95)])
    assert rules(read(path), "error") == {("file-structure", "malformed")}


def test_too_few_varints_for_a_shape_are_malformed(tmp_path):
    tensor = onnx.TensorProto(name="w", dims=[5], data_type=onnx.TensorProto.INT64, int64_data=[1])
    assert rules(read(onnx_file(tmp_path / "a.onnx", [tensor])), "error") == {
        ("file-structure", "malformed")
    }
