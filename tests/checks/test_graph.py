"""Each rule on an ONNX graph, by its id."""

import numpy as np
import onnx
import pytest
from builders import onnx_file, write
from invariants import faults, rules

import ckptscope

SOUND = "y = Relu(x)"


def graph_file(folder, node=SOUND, opsets='"" : 21', name="g"):
    text = f"<ir_version: 9, opset_import: [{opsets}]> g (float[2] x) => (float[2] y) {{ {node} }}"
    model = onnx.parser.parse_model(text)
    model.graph.name = name
    return write(folder / "a.onnx", model.SerializeToString())


def checked(path, **options):
    (result,) = ckptscope.check(path, **options).checkpoints
    return result


def claims_the_graph(path, **options):
    return any("the graph" in line for line in checked(path, **options).checked)


def test_a_sound_graph_is_listed_as_checked(tmp_path):
    assert claims_the_graph(graph_file(tmp_path))


def test_a_graph_needs_no_weights(tmp_path):
    assert not faults(graph_file(tmp_path))


def test_a_graph_that_is_refused(tmp_path):
    path = graph_file(tmp_path, "y = Relu(nowhere)")
    assert faults(path) == {("graph-loads", "invalid-graph")}
    assert not claims_the_graph(path)


def test_quick_examines_no_graph(tmp_path):
    path = graph_file(tmp_path, "y = Relu(nowhere)")
    assert not faults(path, quick=True)
    assert not claims_the_graph(path, quick=True)


def test_an_unknown_operator_is_not_checked(tmp_path):
    path = graph_file(tmp_path, "y = Novel(x)")
    assert ("graph-loads", "not-checked") in rules(checked(path).manifest)


def test_a_departure_from_the_standard_is_a_note(tmp_path):
    path = graph_file(tmp_path, name="")
    assert ("graph-standard", "nonstandard-graph") in rules(checked(path).manifest, "note")


@pytest.mark.parametrize("opsets", ["", '"" : 999'], ids=["none", "too new"])
def test_an_opset_that_onnx_does_not_define(tmp_path, opsets):
    path = graph_file(tmp_path, opsets=opsets)
    assert ("graph-opset", "not-checked") in rules(checked(path).manifest)
    assert not claims_the_graph(path)


def test_a_graph_that_is_cut_off_is_not_checked(tmp_path):
    path = graph_file(tmp_path)
    write(path, path.read_bytes()[:-12])
    assert ("graph-parses", "not-checked") in rules(checked(path).manifest)
    assert not claims_the_graph(path)


def test_bytes_after_a_graph_are_not_called_malformed(tmp_path):
    path = graph_file(tmp_path)
    write(path, path.read_bytes() + bytes(16))
    assert faults(path) == {("file-structure", "trailing-bytes")}
    assert ("graph-parses", "not-checked") in rules(checked(path).manifest)


def test_a_hole_in_a_graphs_integer_weights(tmp_path):
    codes = np.ones((1000, 1000), np.int8)
    codes.flat[300_500:500_500] = 0
    product = onnx.helper.make_node("MatMulInteger", ["x", "w"], ["y"])
    path = onnx_file(tmp_path / "a.onnx", {"w": codes}, [product])
    assert ("no-holes", "all-zero") in faults(path)
