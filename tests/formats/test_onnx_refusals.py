"""`invalid-graph` is given where ONNX Runtime refuses a graph, and nowhere else."""

import numpy as np
import onnx
import pytest
from invariants import codes, message
from onnx import helper, numpy_helper
from onnx_oracle import graph_report, runtime_refusal

import ckptscope

RELU = "g (float[2] x) => (float[2] y) { y = Relu(x) }"
CHOICE = "g (float[2] x, bool c) => (float[2] y) {{ y = If(c) <then_branch={}, else_branch={}> }}"
BRANCH = "b () => (float[2] r) { r = Relu(x) }"
FUNCTION = '<domain: "local", opset_import: ["": 17]> F (a, b) => (c) { c = Add(a, b) }'


def model(text, opset=17, ir_version=8):
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1'
    return onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")


def body(nodes, inputs="float[2] x", outputs="float[2] y", stored="", **versions):
    stored = stored and f"<{stored}>"
    return model(f"g ({inputs}) => ({outputs}) {stored} {{ {nodes} }}", **versions)


def edited(change, text=RELU):
    result = model(text)
    change(result)
    return result


def sparse_addend(target):
    values, at = numpy_helper.from_array(np.float32([1]), "w"), np.int64([0])
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(at), [2])
    target.graph.sparse_initializer.append(sparse)


def default_input(stored):
    return edited(lambda m: m.graph.initializer.append(numpy_helper.from_array(stored, "x")))


def without_opsets(target):
    target.ir_version = 2
    target.ClearField("opset_import")


# Each fault, and words that its message must have.
REFUSED = {
    "no IR version": (edited(lambda m: m.ClearField("ir_version")), "no IR version"),
    "no opset in an old file": (edited(without_opsets), "no opset"),
    "an input of no type": (edited(lambda m: m.graph.input[0].ClearField("type")), "no type"),
    "a default of another type": (default_input(np.int64([1, 2])), "initializer int64"),
    "a default of another shape": (default_input(np.float32([1, 2, 3])), "differ in shape"),
    "two nodes of one name": (body("[n] h = Relu(x) [n] y = Relu(h)"), "2 nodes are named `n`"),
    "a value made twice": (body("y = Relu(x) y = Abs(x)"), "a second time"),
    "an input made again": (body("x = Relu(x) y = Abs(x)"), "a second time"),
    "a value from nowhere": (body("y = Add(x, nope)"), "`nope`, which nothing makes"),
    "an output from nowhere": (body("h = Relu(x)"), "the output `y`"),
    "a cycle": (body("y = Relu(h) h = Relu(y)"), "its own output"),
    "a constant without a value": (body("k = Constant() y = Add(x, k)"), "has no value"),
    "an operator of a later opset": (body("y = Gelu(x)"), "Gelu"),
    "a withdrawn operator": (body("y = Upsample(x, s)", stored="float[1] s = {1}"), "deprecated"),
    "too few inputs": (body("y = Add(x)"), "input size 1"),
    "an unknown attribute": (body("y = Relu<alpha = 1>(x)"), "alpha"),
    "a missing attribute": (body("y = Cast(x)"), "'to' is missing"),
    "an attribute of another type": (body("y = Elu<alpha = 1>(x)"), "alpha"),
    "a type that isn't taken": (body("y = Sqrt(x)", "int64[2] x", "int64[2] y"), "is int64"),
    "mixed types": (body("y = Add(x, z)", "float[2] x, double[2] z"), "float32 with float64"),
    "a stale type": (body("y = Relu(x)", outputs="int64[2] y"), "declared as int64"),
    "a stale sequence": (body("y = SequenceConstruct(x)"), "a sequence of float32"),
    "shapes that don't fit": (body("y = Add(x, z)", "float[2] x, float[3] z"), "doesn't fit"),
    "a fault beside an unknown operator": (
        body("h = com.microsoft.Gelu(x) y = Add(x, z)", "float[2] x, float[3] z"),
        "doesn't fit",
    ),
    "a fault in a branch": (
        model(CHOICE.format(BRANCH, "b () => (float[2] r) { r = Add(x, c) }")),
        "is bool",
    ),
    "a branch that takes an input": (
        model(CHOICE.format(BRANCH, "b (float[2] i) => (float[2] r) { r = Relu(i) }")),
        "passes 0 values",
    ),
    "a branch that returns an outer value": (
        model(CHOICE.format(BRANCH, "b () => (float[2] x) { r = Relu(x) }")),
        "the output `x`",
    ),
    "branches of two types": (
        model(CHOICE.format(BRANCH, "b () => (bool r) { r = Not(c) }")),
        "float32 and bool",
    ),
    "branches of two lengths": (
        model(CHOICE.format(BRANCH, "b () => (float[2] r, bool s) { r = Relu(x) s = Not(c) }")),
        "differ in their outputs",
    ),
    "a loop's body with too few inputs": (
        body(
            "y = Loop(n, c, x) <body = b (int64 i, bool go) => (bool on, float[2] r) "
            "{ on = Identity(go) r = Relu(x) }>",
            "float[2] x, int64 n, bool c",
        ),
        "passes 3 values",
    ),
    "a loop's body that declares another type": (
        body(
            "y = Loop(n, c, x) <body = b (int64 i, bool go, double[2] v) => (bool on, float[2] r) "
            "{ on = Identity(go) r = Relu(x) }>",
            "float[2] x, int64 n, bool c",
        ),
        "passes float32 to `v`",
    ),
    "a loop's condition of another shape": (
        body(
            "y = Loop(n, c, x) <body = b (int64 i, bool go, float[2] v) => (bool on, float[2] r) "
            "{ on = Identity(go) r = Relu(v) }>",
            "float[2] x, int64 n, bool[1] c",
        ),
        "another shape to `go`",
    ),
    "scanned rows of another shape": (
        body(
            "y = Scan(x) <num_scan_inputs = 1, body = b (float[3] row) => (float[3] r) "
            "{ r = Relu(row) }>",
            "float[4,2] x",
        ),
        "another shape to `row`",
    ),
    "an input of no element type": (
        edited(lambda m: m.graph.input[0].type.tensor_type.ClearField("elem_type")),
        "no type",
    ),
    "an old initializer of another type": (
        body("y = Relu(x)", stored="double[2] x = {1, 2}", opset=8, ir_version=3),
        "initializer float64",
    ),
    "a fault in a function": (
        model("g (float[2] x, float[3] z) => (float[2] y) { y = local.F(x, z) }" + FUNCTION),
        "doesn't fit",
    ),
}

LOADED = {
    "a graph without a name": edited(lambda m: m.graph.ClearField("name")),
    "an input of no shape": edited(lambda m: m.graph.input[0].type.tensor_type.ClearField("shape")),
    "an output of no type": edited(lambda m: m.graph.output[0].ClearField("type")),
    "an old initializer that is no input": body(
        "y = Add(x, w)", stored="float[2] w = {1, 2}", opset=8, ir_version=3
    ),
    "an old IR version with opsets": body("y = Relu(x)", opset=8, ir_version=2),
    "a constant made twice": body(
        "k = Constant<value_float = 1.0>() k = Constant<value_float = 2.0>() y = Add(x, k)"
    ),
    "an integer constant at opset 8": body(
        "s = Constant<value = int64[1] {2}>() y = Reshape(x, s)", opset=8
    ),
    "a sparse initializer": edited(sparse_addend, RELU.replace("Relu(x)", "Add(x, w)")),
    "the standard's domain spelled out": edited(
        lambda m: setattr(m.opset_import[0], "domain", "ai.onnx")
    ),
    "a size of -1": body("y = Add(x, z)", "float[-1] x, float[3] z", "float[3] y"),
    "a stale shape": body("y = Relu(x)", outputs="float[3] y"),
    "a misfit behind a stale shape": body(
        "h = Relu(x) y = Add(h, z)", "float[2] x, float[3] z", "float[3] y", "float[3] h"
    ),
    "a default that would not fit": body(
        "y = Squeeze(x, axes)", "float[2,1] x, int64[1] axes", stored="int64[1] axes = {0}"
    ),
    "a group norm at opset 18": body(
        "y = GroupNormalization<num_groups = 1>(x, w, w)",
        "float[1,2,2] x, float[1] w",
        "float[1,2,2] y",
        opset=18,
    ),
    "a signal without its last axis": body(
        'y = STFT(x, step, "", step)', "float[1,8] x", "float[1,2,3,2] y", "int64 step = {4}"
    ),
    "a sound function": model("g (float[2] x) => (float[2] y) { y = local.F(x, x) }" + FUNCTION),
    "sound branches": model(CHOICE.format(BRANCH, BRANCH)),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_what_onnx_runtime_refuses_is_a_warning(tmp_path, fault):
    graph, words = REFUSED[fault]
    onnx.save(graph, tmp_path / "a.onnx")
    assert runtime_refusal(graph) is not None
    manifest = ckptscope.check(tmp_path / "a.onnx").checkpoints[0].manifest
    assert words in message(manifest, "invalid-graph")


@pytest.mark.parametrize("quirk", LOADED)
def test_what_onnx_runtime_loads_passes(tmp_path, quirk):
    onnx.save(LOADED[quirk], tmp_path / "a.onnx")
    assert runtime_refusal(LOADED[quirk]) is None
    assert ckptscope.check(tmp_path / "a.onnx", strict=True).ok


def test_a_note_does_not_promise_that_the_graph_loads(tmp_path):
    onnx.save(LOADED["a graph without a name"], tmp_path / "a.onnx")
    findings = ckptscope.check(tmp_path / "a.onnx").checkpoints[0].manifest.findings
    (note,) = [item for item in findings if item.code == "nonstandard-graph"]
    assert "not known to refuse" in note.hint


def test_a_function_that_calls_itself_is_not_checked():
    endless = '<domain: "local", opset_import: ["local": 1]> F (a) => (b) '
    endless += "{ h = local.F(a) b = local.F(h) }"
    graph = model("g (float[2] x) => (float[2] y) { y = local.F(x) }" + endless)
    assert graph_report(graph).unknown_operators == ("local.F",)


def padded_by_external_data(tmp_path, inputs):
    graph = body("y = Pad(x, pads)", inputs, "float[2,3] y")
    graph.graph.initializer.append(numpy_helper.from_array(np.int64([0, 0, 1, 1]), "pads"))
    path = tmp_path / "model.onnx"
    onnx.save(graph, path, save_as_external_data=True, location="model.bin", size_threshold=0)
    return path


def test_external_data_that_inference_needs_is_refused(tmp_path):
    path = padded_by_external_data(tmp_path, "float[1,2] x")
    assert runtime_refusal(path) is not None
    assert "external" in message(ckptscope.check(path).checkpoints[0].manifest, "invalid-graph")


def test_an_external_default_that_starts_with_zeros_passes(tmp_path):
    path = padded_by_external_data(tmp_path, "float[1,2] x, int64[4] pads")
    assert runtime_refusal(path) is None
    assert ckptscope.check(path, strict=True).ok


def test_a_branch_may_return_zeros(tmp_path):
    zeros = "b () => (float[2,2] r) { r = Constant<value = float[2,2] {0, 0, 0, 0}>() }"
    onnx.save(model(CHOICE.format(zeros, zeros)), tmp_path / "a.onnx")
    assert ckptscope.check(tmp_path / "a.onnx", strict=True).ok


def test_no_real_graph_that_loads_is_called_invalid(corpus, faults):
    paths = [*corpus.glob("**/*.onnx"), *faults.glob("*.onnx")]
    loaded = [path for path in paths if runtime_refusal(path) is None]
    manifests = {path.name: ckptscope.check(path).checkpoints[0].manifest for path in loaded}
    assert len(manifests) > 20
    assert [name for name, found in manifests.items() if "invalid-graph" in codes(found)] == []
