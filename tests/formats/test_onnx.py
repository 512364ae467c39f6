import os

import numpy as np
import onnx
import pytest
import torch
import transformers
from builders import LFS_POINTER, declared_external, export, external_onnx, onnx_file, write
from invariants import assert_holds, assert_same_bits, codes, message, read, rows
from onnx import helper, numpy_helper
from safetensors.torch import load_file
from torch import nn

import ckptscope

W = np.arange(24, dtype=np.float32).reshape(4, 6)


def constant(name, values):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))


def test_weights_are_found_wherever_a_graph_keeps_them(tmp_path, run):
    branch = helper.make_graph([constant("inner", W)], "branch", [], [])
    function = helper.make_function(
        "local", "F", [], ["in_function"], [constant("in_function", W)], []
    )
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(np.float32([5, 6]), "sparse"),
        numpy_helper.from_array(np.int64([[0, 1], [1, 0]])),
        [2, 2],
    )
    nodes = [
        constant("top", W),
        helper.make_node("If", ["c"], [], then_branch=branch, else_branch=branch),
        helper.make_node("Constant", [], ["floats"], value_floats=[1.5, 2.5]),
        helper.make_node("Constant", [], ["int"], value_int=-7),
        helper.make_node("Constant", [], ["texts"], value_strings=["a", "é"]),
    ]
    path = onnx_file(
        tmp_path / "a.onnx", [], nodes, functions=[function], sparse_initializer=[sparse]
    )
    expected = dict.fromkeys(["top", "inner", "inner#2", "in_function"], W.tolist())
    expected |= {"floats": [1.5, 2.5], "int": -7, "texts": ["a", "é"], "sparse": [[0, 5], [6, 0]]}
    with ckptscope.open(path) as checkpoint:
        assert {name: checkpoint.read(name).tolist() for name, _, _ in rows(read(path))} == expected
    assert "Constant nodes" in run("inspect", path).out


def test_a_long_typed_field_is_decoded_in_pieces(tmp_path):
    numbers = np.random.default_rng(0).integers(-(2**62), 2**62, 60_000) >> np.arange(60_000) % 62
    path = onnx_file(tmp_path / "a.onnx", [helper.make_tensor("w", 7, [60_000], numbers)])
    with ckptscope.open(path) as checkpoint:
        np.testing.assert_array_equal(checkpoint.read("w"), numbers)


def test_plumbing_is_counted_but_kept_out_of_tables(tmp_path, run):
    tensors = {
        "fc.weight": W,
        "onnx::Reshape_9": np.int64([1, -1]),
        "onnx::PRelu_3": np.float32([0.2]),
    }
    nodes = [helper.make_node("PRelu", ["x", "onnx::PRelu_3"], ["y"])]
    path = onnx_file(tmp_path / "a.onnx", tensors, nodes)
    assert [tensor.role for tensor in read(path).tensors] == ["weight", "plumbing", "weight"]
    assert read(path).totals.parameters == 25
    for command in ("inspect", "manifest", "tree", "stats"):
        assert "Reshape_9" not in run(command, path).out
    assert "Reshape_9" in run("manifest", path, "--all").out


def test_external_data_of_3_gb_is_not_read(tmp_path):
    path = onnx_file(tmp_path / "a.onnx", [declared_external("w", [30_000, 25_000], "a.data")])
    os.truncate(write(tmp_path / "a.data", b""), 3_000_000_000)
    manifest = read(path)
    assert manifest.ok
    assert manifest.totals.bytes == 3_000_000_000
    assert len(manifest.files) == 2


def test_external_data_that_is_renamed_cut_or_a_pointer(tmp_path):
    path = external_onnx(
        tmp_path / "model.onnx", {"w": np.ones((40, 6), np.float32)}, "model.onnx.data"
    )
    sidecar = tmp_path / "model.onnx.data"
    sidecar.rename(tmp_path / "model.onnx_data")
    manifest = read(path)
    assert rows(manifest) == [("w", "float32", (40, 6))]
    text = message(manifest, "missing-external-data")
    assert all(
        part in text for part in ("model.onnx.data", "960 bytes", "model.onnx_data is in that")
    )
    write(sidecar, b"\1" * 50)
    assert codes(read(path)) == {"truncated"}
    write(sidecar, LFS_POINTER)
    assert codes(read(path)) == {"lfs-pointer"}


@pytest.mark.parametrize(
    "location", ["../secret", "/etc/hostname", "a/../../secret", "C:\\x", "..\\secret", "link"]
)
def test_external_data_outside_the_folder_is_not_opened(tmp_path, location):
    secret = write(tmp_path / "secret", bytes(4))
    path = onnx_file(tmp_path / "model/a.onnx", [declared_external("w", [1], location)])
    (tmp_path / "model/link").symlink_to(secret)
    manifest = read(path)
    assert codes(manifest) == {"unsafe-path"}
    assert len(manifest.files) == 1


def test_matmul_nbits_weights_are_unpacked(tmp_path):
    tensors = {"w_Q4": np.ones((8, 2, 16), np.uint8), "w_scales": np.ones(16, np.float32)}
    node = helper.make_node(
        "MatMulNBits", ["x", *tensors], ["y"], domain="com.microsoft", K=60, N=8, bits=4
    )
    assert read(onnx_file(tmp_path / "a.onnx", tensors, [node])).totals.parameters == 480


def checked(path):
    return ckptscope.check(path).checkpoints[0]


def test_the_checker_finds_invalid_graphs_and_passes_over_unknown_operators(tmp_path):
    x, y = (helper.make_tensor_value_info(name, 1, [4, 6]) for name in "xy")
    big = {"w": np.ones((40, 60), np.float32)}
    dangling = onnx_file(
        tmp_path / "a.onnx", big, [helper.make_node("Add", ["x", "nope"], ["y"])], [x], [y]
    )
    result = checked(dangling)
    assert result.verdict == "warn"
    assert codes(result.manifest, "warning") == {"invalid-graph"}
    novel = onnx_file(
        tmp_path / "b.onnx", big, [helper.make_node("Novel", ["x", "w"], ["y"])], [x], [y]
    )
    assert checked(novel).verdict == "pass"
    assert any("Novel" in text for text in checked(novel).not_checked)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
        self.mlp = nn.Sequential(nn.Linear(8, 12), nn.PReLU(), nn.Linear(12, 8))
        self.norm = nn.LayerNorm(8)  # equal in every block, so the exporters merge them
        self.mix = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return self.norm(self.mlp(self.q(x) + self.k(x) + self.k(x * 2))) @ self.mix


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.layers = nn.ModuleList([Block(), Block()])
        self.groups = nn.GroupNorm(2, 8)
        for parameter in self.groups.parameters():
            nn.init.normal_(parameter)
        self.conv, self.act = nn.Conv1d(8, 8, 3, padding=1), nn.PReLU(8)
        self.lstm = nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True)
        self.gru, self.rnn = nn.GRU(12, 8, batch_first=True), nn.RNN(8, 8, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        nn.init.normal_(self.attention.out_proj.bias)  # the exporter drops a bias of zeros
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.embed.weight
        self.pool, self.out = nn.Linear(20, 3), nn.Linear(3, 3, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        x = self.act(self.groups(self.conv(x.transpose(1, 2)))).transpose(1, 2)
        x = self.rnn(self.gru(self.lstm(x)[0])[0])[0]
        return self.out(self.pool(self.head(self.attention(x, x, x)[0]).mean(1)))


@pytest.mark.parametrize("dynamo", [False, True])
def test_exports_round_trip_to_their_state_dict(tmp_path, dynamo):
    torch.manual_seed(0)
    model = Everything()
    path = export(model, torch.zeros(1, 5, dtype=torch.long), tmp_path / "a.onnx", dynamo)
    ckptscope.convert(path, tmp_path / "a.safetensors")
    converted = load_file(tmp_path / "a.safetensors")
    assert sorted(converted) == sorted(model.state_dict())
    for name, value in model.state_dict().items():
        assert_same_bits(converted[name], value)

    torch.save(model.state_dict(), tmp_path / "a.pt")
    assert ckptscope.diff(tmp_path / "a.pt", path).verdict == "equivalent"
    assert ckptscope.diff(path, path).verdict == "identical"
    assert checked(path).verdict == "pass"


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_folded_batch_norm_is_named_as_the_cause(tmp_path, dynamo):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    model(torch.randn(8, 2, 5, 5))
    torch.save(model.state_dict(), tmp_path / "a.pt")
    comparison = ckptscope.diff(
        tmp_path / "a.pt", export(model, torch.ones(1, 2, 5, 5), tmp_path / "a.onnx", dynamo)
    )
    assert any("batch norm" in cause for cause in comparison.causes)


def test_quantized_weights_keep_their_scales(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    model = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 4))
    quantize_dynamic(
        export(model, torch.ones(1, 2, 8), tmp_path / "a.onnx", False), tmp_path / "q.onnx"
    )
    assert read(tmp_path / "q.onnx").totals.parameters == sum(p.numel() for p in model.parameters())
    ckptscope.convert(tmp_path / "q.onnx", tmp_path / "q.safetensors")
    out = load_file(tmp_path / "q.safetensors")
    restored = (out["0.weight_quantized"].float() - out["0.weight_zero_point"]) * out[
        "0.weight_scale"
    ]
    torch.testing.assert_close(restored, model[0].weight, atol=0.01, rtol=0)

    torch.save(model.state_dict(), tmp_path / "a.pt")
    comparison = ckptscope.diff(tmp_path / "a.pt", tmp_path / "q.onnx", tolerance=0.02)
    (pair,) = (pair for pair in comparison.pairs if pair.a == "0.weight")
    error = torch.dist(restored, model[0].weight) / model[0].weight.norm()
    assert comparison.verdict == "equivalent"
    assert pair.rel_l2 == pytest.approx(error.item(), rel=1e-3)


def test_names_are_inferred_from_a_bias_and_never_contested(tmp_path, run):
    tensors = {f"onnx::MatMul_{n}": W + n for n in range(3)} | {"fc.bias": np.ones(6, np.float32)}
    nodes = [
        helper.make_node("MatMul", ["x", "onnx::MatMul_0"], ["a"], "MatMul_0"),
        helper.make_node("Add", ["fc.bias", "a"], ["b"]),
        helper.make_node("MatMul", ["x", "onnx::MatMul_1"], ["c"], "/twice/MatMul"),
        helper.make_node("MatMul", ["x", "onnx::MatMul_2"], ["d"], "/twice/MatMul"),
    ]
    path = onnx_file(tmp_path / "a.onnx", tensors, nodes)
    listed = run("manifest", path, "--json").json["checkpoints"][0]["tensors"]
    assert [(t["name"], t["recovered_name"]) for t in listed[:3]] == [
        ("onnx::MatMul_0", "fc.weight"),
        ("onnx::MatMul_1", None),
        ("onnx::MatMul_2", None),
    ]
    assert "weight *" in run("tree", path).out
    for layout, expected in (("torch", W.T), ("stored", W)):
        ckptscope.convert(path, tmp_path / "a.npz", layout=layout, force=True)
        assert set(np.load(tmp_path / "a.npz")) == {
            "fc.weight",
            "fc.bias",
            "onnx.MatMul_1",
            "onnx.MatMul_2",
        }
        np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["fc.weight"], expected)


def test_details_agree_with_onnx(specimens):
    details, model = read(specimens["onnx"]).details, onnx.load(specimens["onnx"])
    assert details["opsets"] == {"ai.onnx": model.opset_import[0].version}
    assert details["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 2]}]
    assert details["operators"] == {node.op_type: 1 for node in model.graph.node}


class NoLinears(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.turned = (
            nn.Parameter(torch.randn(8, 8).half()),
            nn.Parameter(torch.randn(8, 8)),
        )
        self.cross = nn.MultiheadAttention(8, 2, batch_first=True)
        self.lstm = nn.LSTM(8, 40)

    def forward(self, x):
        y = x @ self.proj.to(x.dtype) @ self.turned.T
        return self.lstm(self.cross(x, y, y + 1)[0])[0]


@pytest.mark.parametrize("dynamo", [False, True])
def test_no_name_is_invented_and_no_weight_is_turned_by_mistake(tmp_path, dynamo):
    model = NoLinears()
    path = export(model, torch.ones(1, 3, 8), tmp_path / "a.onnx", dynamo)
    conversion = ckptscope.convert(path, tmp_path / "a.safetensors")
    converted, state = load_file(tmp_path / "a.safetensors"), model.state_dict()
    inferred = [
        entry.name
        for entry in conversion.tensors
        if entry.changes.get("renamed", "cleaned") != "cleaned"
    ]
    assert "lstm.weight_hh_l0" in inferred
    assert all(torch.equal(converted[name], state[name].float()) for name in inferred)


def test_a_group_norm_with_one_channel_in_each_group(tmp_path):
    model = nn.Sequential(nn.Conv1d(1, 8, 3), nn.GroupNorm(8, 8))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    path = export(model, torch.ones(1, 1, 9), tmp_path / "a.onnx", dynamo=True)
    ckptscope.convert(path, tmp_path / "a.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "a.safetensors"), dict(model.state_dict()))


def test_a_traced_state_of_zeros_is_no_lost_weight(tmp_path):
    path = export(nn.GRUCell(8, 8), torch.ones(4, 8), tmp_path / "a.onnx", dynamo=False)
    assert checked(path).verdict == "pass"


def language_model(kind, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes, **settings
    )
    auto = (
        transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def test_folded_masks_rotary_tables_and_a_tied_head_are_no_parameters(tmp_path):
    model = language_model("llama", tie_word_embeddings=True)
    path = export(model, torch.ones(1, 16, dtype=torch.long), tmp_path / "a.onnx", dynamo=True)
    assert read(path).totals.parameters == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_tied_head_and_its_bias_pair_with_an_export(tmp_path, dynamo):
    model = language_model("bert")
    model.save_pretrained(tmp_path / "hf")
    torch.save(model.state_dict(), tmp_path / "a.pt")
    path = export(model, torch.ones(2, 7, dtype=torch.long), tmp_path / "a.onnx", dynamo)
    saved, pickled = (ckptscope.diff(tmp_path / name, path) for name in ("hf", "a.pt"))
    folded = ["bert.embeddings.token_type_embeddings.weight"] if dynamo else []
    for comparison in (saved, pickled):
        assert comparison.only_in_a == folded
        assert comparison.only_in_b == []
        assert {pair.status for pair in comparison.pairs} == {"same"}
        assert ("exporter folded 1 weight" in comparison.causes[-1]) == dynamo
    assert not any("on its own" in cause for cause in pickled.causes)


def verdict_on(tmp_path, nodes, initializers, element_type=1, opset=17, output_shape=(2,)):
    ports = [
        [helper.make_tensor_value_info(name, element_type, shape)]
        for name, shape in (("x", [2]), ("y", output_shape))
    ]
    model = onnx.load(onnx_file(tmp_path / "a.onnx", initializers, nodes, *ports))
    model.opset_import[0].version = opset
    onnx.save(model, tmp_path / "a.onnx")
    return ckptscope.check(tmp_path / "a.onnx").checkpoints[0]


def test_a_node_that_mixes_types(tmp_path):
    add = helper.make_node("Add", ["x", "bias"], ["y"], "shift")
    found = verdict_on(tmp_path, [add], {"bias": np.ones(2, np.float32)}, onnx.TensorProto.FLOAT16)
    assert "shift" in message(found.manifest, "invalid-graph")


def test_what_onnx_runtime_loads_is_no_alarm(tmp_path):
    unsorted = [helper.make_node("Relu", ["h"], ["y"]), helper.make_node("Relu", ["x"], ["h"])]
    found = verdict_on(tmp_path, unsorted, {})
    assert found.verdict == "pass"
    assert "nonstandard-graph" in codes(found.manifest)
    early = helper.make_node("LayerNormalization", ["x", "w"], ["y"])
    assert verdict_on(tmp_path, [early], {"w": np.ones(2, np.float32)}, opset=11).verdict == "pass"
    assert verdict_on(tmp_path, unsorted[::-1], {}, output_shape=[3]).verdict == "pass"


def test_a_cycle_is_still_refused(tmp_path):
    cycle = [helper.make_node("Relu", ["h"], ["y"]), helper.make_node("Relu", ["y"], ["h"])]
    assert verdict_on(tmp_path, cycle, {}).verdict == "warn"


def test_weights_in_the_attributes_of_classical_models(tmp_path):
    node = helper.make_node(
        "LinearRegressor",
        ["x"],
        ["y"],
        "fit",
        domain="ai.onnx.ml",
        coefficients=[1.0, 2.0],
        intercepts=[3.0],
    )
    assert_holds(
        onnx_file(tmp_path / "a.onnx", nodes=[node]),
        {"fit.coefficients": torch.tensor([1.0, 2]), "fit.intercepts": torch.tensor([3.0])},
    )


def test_a_rotary_table_is_known_by_its_name_though_it_is_anonymous(tmp_path):
    nodes = [helper.make_node("Mul", ["x", "/rotary.cos_cached"], ["y"])]
    assert (
        read(
            onnx_file(tmp_path / "a.onnx", {"/rotary.cos_cached": np.ones((8, 4))}, nodes)
        ).totals.parameters
        == 0
    )


@pytest.mark.hub
def test_kokoro_passes_though_its_stft_breaks_the_standard(published):
    assert ckptscope.check(
        published("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), strict=True
    ).ok
