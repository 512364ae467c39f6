import json
import os

import gguf
import numpy as np
import pytest
import torch
from builders import (
    FIXTURES,
    LFS_POINTER,
    onnx_file,
    safetensors_file,
    sharded,
    torch_file,
    weights,
    write,
)
from hypothesis import given
from hypothesis import strategies as st
from invariants import SPECIMENS, assert_holds, assert_same_bits, read
from onnx import helper, numpy_helper
from safetensors import safe_open
from safetensors.torch import load_file

import ckptscope
from ckptscope.commands.convert.writers import Writer
from ckptscope.userfiles.name_maps import read_renames


@pytest.mark.parametrize("kind", SPECIMENS)
def test_every_kind_of_source_converts(specimens, out, kind):
    ckptscope.convert(specimens[kind], out, all=kind != "onnx")
    assert ckptscope.diff(specimens[kind], out, all=True).ok


def test_values_are_kept_bit_for_bit(tmp_path, out):
    noise = torch.randint(256, (6, 8), dtype=torch.uint8)
    state = {
        str(t): noise.clone().view(t)
        for t in (
            torch.bfloat16,
            torch.float32,
            torch.float8_e4m3fn,
            torch.uint16,
            torch.float4_e2m1fn_x2,
        )
    }
    state |= {
        "tied": state["torch.float32"],
        "view": state["torch.bfloat16"].T[1:],
        "scalar": torch.tensor(True),
        "none": torch.ones(2, 0),
    }
    ckptscope.convert(torch_file(tmp_path / "a.pt", {"model": state, "other": torch.ones(1)}), out)
    converted = load_file(out)
    assert converted.keys() == state.keys()
    for name, value in state.items():
        assert_same_bits(converted[name], value)


@pytest.mark.parametrize("source", ["float64", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "target", ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
)
def test_casts_round_as_torch_does(tmp_path, out, source, target):
    ties = torch.arange(4096, dtype=torch.float64) / 4096 + 1
    numbers = torch.cat(
        [ties, ties + 2**-40, torch.logspace(-45, 2, 5000, dtype=torch.float64), -ties]
    )
    state = {"w": numbers.to(getattr(torch, source)), "ids": torch.arange(3)}
    ckptscope.convert(torch_file(tmp_path / "a.pt", state), out, dtype=target)
    assert_holds(out, state | {"w": state["w"].to(getattr(torch, target))})


def test_an_overflow_is_an_error_and_an_infinity_is_not(tmp_path, out, run):
    outcome = run(
        "convert",
        torch_file(tmp_path / "a.pt", {"w": torch.tensor([1e6])}),
        "-o",
        out,
        "--dtype",
        "fp16",
    )
    assert outcome.code == 2
    assert "overflow float16" in outcome.err
    assert not out.parent.exists()
    ckptscope.convert(
        torch_file(tmp_path / "a.pt", {"w": torch.tensor([-np.inf, np.nan])}), out, dtype="bf16"
    )
    assert str(load_file(out)["w"].tolist()) == "[-inf, nan]"


def test_gguf_is_dequantized_and_says_so(out, run):
    assert "dequantized (from Q8_0, Q4_0)" in run("convert", FIXTURES / "llm.gguf", "-o", out).out
    assert "Q4_0" in safe_open(out, "np").metadata()["dequantized"]
    for tensor in gguf.GGUFReader(FIXTURES / "llm.gguf").tensors:
        np.testing.assert_array_equal(
            load_file(out)[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type)
        )


def test_types_that_safetensors_lacks(tmp_path, out):
    tensors = [
        helper.make_tensor("nibbles", 22, [3], [-8, 0, 7]),
        numpy_helper.from_array(np.array([1 + 2j]), "z"),
        helper.make_tensor("words", 8, [1], [b"a"]),
    ]
    conversion = ckptscope.convert(onnx_file(tmp_path / "a.onnx", tensors), out)
    assert {name: value.tolist() for name, value in load_file(out).items()} == {
        "nibbles": [-8, 0, 7],
        "z": [[1, 2]],
    }
    assert "words" in conversion.warnings[0]


def test_shards_in_and_out(tmp_path, out):
    sharded(tmp_path / "in", weights(), extension="bin")
    assert len(ckptscope.convert(tmp_path / "in", out, max_shard_size=100).files) == 4
    index = json.loads(out.with_name("model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 320
    assert all(
        name in load_file(out.with_name(shard)) for name, shard in index["weight_map"].items()
    )
    with pytest.raises(ckptscope.UsageError, match="exists"):
        ckptscope.convert(tmp_path / "in", out)
    ckptscope.convert(tmp_path / "in", out, max_shard_size="0.2KB", force=True)
    assert len(os.listdir(out.parent)) == 3
    assert_holds(out.parent, weights())


def test_numpy_outputs(tmp_path, run):
    path = torch_file(tmp_path / "a.pt", {"a": torch.eye(2).bfloat16(), "b": torch.arange(3)})
    assert run("convert", path, "-o", tmp_path / "a.npy").code == 2
    assert run("convert", path, "-o", tmp_path / "a.npy", "--include", "b").code == 0
    assert np.load(tmp_path / "a.npy").tolist() == [0, 1, 2]
    assert "bfloat16 to float32" in run("convert", path, "-o", tmp_path / "a.npz").out
    assert np.load(tmp_path / "a.npz")["a"].tolist() == [[1, 0], [0, 1]]


def test_renaming(tmp_path, out, run):
    path = torch_file(
        tmp_path / "a.pt", {f"module.{name}": value for name, value in weights().items()}
    )
    names = write(
        tmp_path / "map.txt", "layers.{i}.fc.* -> h.{i}.*\nembed.weight -> h.0.bias\nghost -> x\n"
    )
    outcome = run("convert", path, "-o", out, "--strip-prefix", "module.", "--map", names)
    assert set(load_file(out)) == {"h.0.bias", "h.0.bias.1", "h.0.weight", "h.1.bias", "h.1.weight"}
    assert "ghost" in outcome.err
    assert "was taken" in outcome.err


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", b'\xef\xbb\xbf{"a.w": "b.w"}'),
        ("a.toml", b'[names]\n"a.w" = "b.w"'),
        ("a.toml", b'a.w = "b.w"'),
        ("a.csv", b'old;new\r\n"a.w";"b.w"\r\n;\r\n'),
        ("a.csv", b"why,New name,,Old name\nport,b.w,,a.w"),
        ("a.tsv", "# renames\na.w\tb.w\n".encode("utf-16")),
        ("a.yaml", b"a.w: b.w  # why"),
        ("a.txt", b"a.w=b.w"),
        ("a.txt", b"  a.w   b.w  "),
    ],
)
def test_name_maps_as_people_save_them(tmp_path, name, data):
    renames = read_renames(write(tmp_path / name, data), ckptscope.Session())
    assert renames.apply("a.w") == "b.w"
    assert renames.unused == []


@pytest.mark.parametrize(
    "text",
    ["", "a b c", "a b\na c", '{"a": 1}', '{"a": "b", "a": "c"}', "a -> b*", "*" * 50 + "a -> b"],
)
def test_name_maps_that_are_mistakes(tmp_path, text):
    with pytest.raises(ckptscope.UsageError, match=r"map\.txt"):
        read_renames(write(tmp_path / "map.txt", text), ckptscope.Session())


def test_a_folder_of_graphs_merges_and_cleaned_names_are_told_apart(tmp_path, out):
    onnx_file(tmp_path / "in/decoder.onnx", {"a/b": np.float32([1]), "a.b": np.float32([2])})
    onnx_file(tmp_path / "in/encoder.onnx", {"a::b": np.float32([3])})
    ckptscope.convert(tmp_path / "in", out, name_map={"encoder": {"a::*": "c.*"}})
    assert {name: value.item() for name, value in load_file(out).items()} == {
        "decoder.a.b.1": 1,
        "decoder.a.b": 2,
        "encoder.c.b": 3,
    }


def test_a_dry_run_collapses_the_layers_that_it_leaves_out(run):
    outcome = run(
        "convert", FIXTURES / "model.safetensors", "--exclude", "*.norm.bias", "--dry-run"
    )
    assert "left out backbone.layers.{0..3}.norm.bias: not selected\n" in outcome.out


def test_a_tensor_that_a_map_only_reshapes_is_not_counted_as_renamed(tmp_path):
    name_map = write(tmp_path / "pad.map", "head.bias -> head.bias | pad 0 9")
    conversion = ckptscope.convert(FIXTURES / "model.safetensors", name_map=name_map, dry_run=True)
    assert conversion.summary["rearranged"] == 1
    assert conversion.summary["renamed"] == 0


def test_a_dry_run_lists_the_evidence_and_writes_nothing(out, run):
    outcome = run("convert", FIXTURES / "model.onnx", "-o", out, "--dry-run")
    assert "its bias is head.bias" in outcome.out
    assert not out.parent.exists()


def test_nothing_is_lost(tmp_path, run, monkeypatch):
    source = safetensors_file(tmp_path / "in.safetensors", weights())
    old = write(tmp_path / "old.safetensors", b"old")
    (tmp_path / "link.safetensors").symlink_to(source)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "--force" in run("convert", source, "-o", old).err
    for alias in (source, tmp_path / "link.safetensors"):
        assert "is an input" in run("convert", source, "-o", alias, "--force").err
    assert "truncated" in run("convert", FIXTURES / "broken/cut.pt", "-o", old, "--force").err

    for failure, code in ((OSError(28, "No space left on device"), 2), (KeyboardInterrupt(), 130)):

        def fail(self, file, tensors, failure=failure):
            raise failure

        monkeypatch.setattr(Writer, "_stream", fail)
        assert run("convert", source, "-o", old, "--force").code == code
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.fixture
def supertonic(tmp_path):
    folder = tmp_path / "models/supertonic-3/onnx"
    matrix = np.arange(20.0).reshape(4, 5)
    nodes = [
        helper.make_node("MatMul", ["x", "onnx::MatMul_3680"], ["y"], "/other/MatMul"),
        helper.make_node("Constant", [], ["in_a_node"], value=numpy_helper.from_array(matrix)),
    ]
    onnx_file(
        folder / "duration_predictor.onnx",
        {" /a::b c. ": np.float32(2), "a.b.c": np.uint8([255]), "///": np.bool_([1])},
    )
    onnx_file(
        folder / "text_encoder.onnx",
        {"onnx::MatMul_3680": matrix, "onnx::MatMul_1": matrix, "my_CONSTANT": np.int64([1])},
        nodes,
    )
    onnx_file(
        folder / "vector_estimator.onnx",
        {"vector_estimator.n": np.uint64([5]), "m": np.uint32([6]), "k": np.uint16([7])},
    )
    onnx_file(folder / "vocoder.onnx", {"onnx::Conv_1442": np.float16([1])})
    return folder


def test_the_supertonic_preset(tmp_path, supertonic, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = run("convert", "--preset", "supertonic")
    path = tmp_path / "models/supertonic-3/ggml/supertonic.safetensors"
    query = "text_encoder.tts.ttl.speech_prompted_text_encoder.attention1.W_query.linear.weight"
    assert_holds(
        path,
        {
            "duration_predictor.a.b.c": torch.tensor([2.0]),
            "duration_predictor.a.b.c.1": torch.tensor([255], dtype=torch.int16),
            "duration_predictor.tensor": torch.tensor([1], dtype=torch.uint8),
            query: torch.arange(20.0).reshape(4, 5),
            "vector_estimator.vector_estimator.n": torch.tensor([5]),
            "vector_estimator.m": torch.tensor([6]),
            "vector_estimator.k": torch.tensor([7], dtype=torch.int32),
            "vocoder.tts.ae.decoder.embed.net.bias": torch.ones(1).half(),
        },
    )
    assert read(path).metadata == {
        "format": "minitts-supertonic-ggml",
        "source": "models/supertonic-3/onnx",
        "tensor_count": "8",
    }
    assert "onnx::MatMul_1:" in outcome.err
    assert "in_a_node" in outcome.err


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (os.unlink, "lacks vocoder.onnx"),
        (lambda path: write(path, LFS_POINTER), "Git LFS"),
        (lambda path: onnx_file(path, {"n": np.uint64([2**63])}), "overflow int64"),
    ],
)
def test_the_supertonic_preset_refuses(tmp_path, supertonic, run, spoil, words):
    spoil(supertonic / "vocoder.onnx")
    outcome = run(
        "convert",
        "--preset",
        "supertonic",
        "--onnx-dir",
        supertonic,
        "--output-dir",
        tmp_path / "ggml",
    )
    assert outcome.code == 2
    assert words in outcome.err
    assert not (tmp_path / "ggml").exists()


def test_a_users_preset(tmp_path, out, run):
    preset = write(
        tmp_path / "mine.toml",
        '\ufeffdtype = "bf16"\r\ninclude = "embed*"\r\n[names]\r\n"embed.*" = "wte.*"',
    )
    source = torch_file(tmp_path / "a.pt", weights())
    ckptscope.convert(source, out, preset=preset)
    assert_holds(out, {"wte.weight": weights()["embed.weight"].bfloat16()})
    for text, words in {
        'layuot = "torch"': "layout",
        "graphs = 3": "`graphs`",
        "= 1": "line 1",
        "version = 2": "upgrade",
    }.items():
        assert words in run("convert", source, "-o", out, "--preset", write(preset, text)).err


def test_a_prefix_is_stripped_once_and_only_whole(tmp_path, out):
    path = torch_file(
        tmp_path / "a.pt",
        {name: torch.ones(1) for name in ("model.model.w", "model_head.w", "b.model.x")},
    )
    ckptscope.convert(path, out, strip_prefix=["model", "b."])
    assert set(load_file(out)) == {"model.w", "model_head.w", "x"}


def test_a_prefix_that_is_a_whole_name_stays(tmp_path, out):
    path = torch_file(tmp_path / "a.pt", {"ema_": torch.ones(1), "ema_w": torch.ones(1)})
    ckptscope.convert(path, out, strip_prefix=["ema_"])
    assert set(load_file(out)) == {"ema_", "w"}


def test_weights_outside_the_usual_entry_are_mentioned(tmp_path, out, run):
    path = torch_file(tmp_path / "a.pt", {"model": weights(), "head": {"w": torch.ones(2)}})
    assert "--all adds head.w" in run("convert", path, "-o", out).err
    assert "--all adds head.w" in run("diff", path, out).err
    assert not ckptscope.convert(FIXTURES / "finetuned.ckpt", dry_run=True).warnings


NAMES = st.text("ab/:.#_0", min_size=1, max_size=5)


@given(
    st.lists(NAMES, min_size=1, max_size=6),
    st.sampled_from(["f4", "f8", "c8", "c16", "i8", "u2", "?"]),
    st.sampled_from([".safetensors", ".npz"]),
)
def test_a_graph_is_equivalent_to_its_conversion(tmp_path_factory, names, dtype, suffix):
    folder = tmp_path_factory.mktemp("round-trip")
    arrays = [
        numpy_helper.from_array((np.arange(20) * n % 7).astype(dtype), name)
        for n, name in enumerate(names, 1)
    ]
    source = onnx_file(folder / "a.onnx", arrays)
    ckptscope.convert(source, folder / f"b{suffix}")
    assert ckptscope.diff(source, folder / f"b{suffix}").ok


def test_a_cast_that_flushes_a_tensor_warns(tmp_path, out):
    source = torch_file(tmp_path / "a.pt", {"tiny": torch.full((4,), 1e-9), "zero": torch.zeros(4)})
    with pytest.raises(ckptscope.UsageError, match="tiny are too small"):
        ckptscope.convert(source, out, dtype="fp16", strict=True)
    assert not out.parent.exists()
    assert len(ckptscope.convert(source, out, dtype="fp16").warnings) == 1


def test_a_cast_that_turns_many_values_to_zero_is_a_warning(tmp_path, out):
    source = torch_file(tmp_path / "a.pt", {"w": torch.tensor([1e-4, 2e-4, 0, 0.5])})
    (warning,) = ckptscope.convert(source, out, dtype="float8_e4m3fn").warnings
    assert warning.startswith("67% of the values of w are too small")


@pytest.mark.parametrize(
    "options",
    [{"name_map": {"nope": "x"}}, {"name_map": {"layers.*": "same"}}, {"exclude": "nope"}],
)
def test_strict_stops_at_any_warning(tmp_path, out, options):
    source = torch_file(tmp_path / "a.pt", weights())
    with pytest.raises(ckptscope.UsageError, match="--strict"):
        ckptscope.convert(source, out, strict=True, **options)
    assert not out.parent.exists()


def test_what_is_excluded_counts_as_left_out(tmp_path, out, run):
    assert (
        "2 left out"
        in run(
            "convert", torch_file(tmp_path / "a.pt", weights()), "-o", out, "--exclude", "*.bias"
        ).out
    )


def test_a_folder_gets_the_config_with_a_true_dtype(tmp_path):
    source = FIXTURES / "pairs/llama/hf"
    ckptscope.convert(source, tmp_path / "out", dtype="fp16")
    assert json.loads((tmp_path / "out/config.json").read_text()) == json.loads(
        (source / "config.json").read_text()
    ) | {"dtype": "float16"}


def test_concatenated_tensors_leave_only_their_result(tmp_path, out):
    gate, up = torch.randn(2, 3), torch.randn(4, 3)
    source = torch_file(tmp_path / "a.pt", {"gate": gate, "up": up})
    name_map = write(tmp_path / "a.map", "{gate,up} -> gate_up | concat 0\n")
    ckptscope.convert(source, out, name_map=name_map)
    torch.testing.assert_close(load_file(out), {"gate_up": torch.cat([gate, up])})


@pytest.mark.parametrize("name", ["fc.weight", "fc.weight_scale"])
def test_a_step_on_a_part_of_a_quantized_weight_is_refused(tmp_path, out, name):
    name_map = write(tmp_path / "a.map", f"{name} -> {name} | transpose\n")
    with pytest.raises(ckptscope.UsageError, match="belongs to a quantized weight"):
        ckptscope.convert(FIXTURES / "quantized/fp8-channels", out, name_map=name_map)
