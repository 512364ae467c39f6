"""Finding the map between two implementations, and converting by it."""

import random
import re
import shutil
from functools import reduce

import pytest
import torch
import transformers
from builders import FIXTURES, safetensors_file, weights, write
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import ckptscope


def ported(folder, a, b, **options):
    """Finds the map, converts by it, and holds the result against B. Gives the map's rules."""
    source, target = (
        safetensors_file(folder / f"{n}.safetensors", side) if isinstance(side, dict) else side
        for n, side in (("a", a), ("b", b))
    )
    comparison = ckptscope.diff(source, target, write_map=folder / "port.map", force=True)
    assert comparison.ok, (comparison.only_in_a, comparison.only_in_b)
    ckptscope.convert(
        source,
        folder / "out/model.safetensors",
        name_map=folder / "port.map",
        force=True,
        strict=True,
        **options,
    )
    ours, theirs = load_file(folder / "out/model.safetensors"), load_file(target)
    torch.testing.assert_close(
        {name: value.to(theirs[name].dtype) for name, value in ours.items()}, theirs, atol=0, rtol=0
    )
    return [line for line in (folder / "port.map").read_text().splitlines() if line[0] != "#"]


def randoms(**shapes):
    return {name.replace("__", "."): torch.randn(shape) for name, shape in shapes.items()}


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.booleans())
def test_random_ports(tmp_path_factory, seed, is_reversed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    a, b = {}, {}
    for role in range(rng.randint(1, 5)):
        shape = [rng.choice([1, 4, 4, 6, 12]) for _ in range(rng.randint(1, 4))]
        shape[axis := rng.randrange(len(shape))] = 12
        sizes = rng.choice([[12], [12], [4, 4, 4], [6, 3, 3], [6, 6]])
        orders = [rng.sample(range(len(shape)), len(shape)) for _ in sizes]
        dtype = (
            torch.float32
            if is_reversed
            else rng.choice([torch.float32, torch.float16, torch.bfloat16])
        )
        is_squeezed = rng.random() < 0.3
        for layer in range(3):
            a[f"blocks.{layer}.role{role}.weight"] = value = torch.randn(shape)
            for number, (part, order) in enumerate(
                zip(value.split(sizes, axis), orders, strict=True)
            ):
                part = part.permute(order).to(dtype)
                b[f"model.layers.{layer}.{'uvwxy'[role]}.{'qkv'[number]}_proj.kernel"] = (
                    part.squeeze() if is_squeezed else part
                )
    rules = ported(tmp_path_factory.mktemp("port"), *((b, a) if is_reversed else (a, b)))
    assert len(rules) <= len({name.split(".", 2)[2] for name in a})


def test_the_map_is_folded(tmp_path):
    a = {
        f"blocks.{n}.attn.qkv.{leaf}": torch.randn(shape)
        for n in range(4)
        for leaf, shape in (("weight", (12, 4)), ("bias", (12,)))
    }
    b = {
        name.replace("blocks", "layers").replace("attn.qkv", f"{letter}_proj"): part
        for name, value in a.items()
        for letter, part in zip("qkv", value.chunk(3), strict=True)
    }
    assert ported(tmp_path, a, b) == [
        "blocks.{i}.attn.qkv.* -> layers.{i}.{q,k,v}_proj.* | split 0"
    ]


def test_a_fused_bias_of_zeros_follows_its_weight(tmp_path):
    a = {"attn.in_proj_weight": torch.randn(12, 4), "attn.in_proj_bias": torch.zeros(12)}
    b = {
        f"{letter}.{leaf}": part
        for leaf in ("weight", "bias")
        for letter, part in zip("qkv", a[f"attn.in_proj_{leaf}"].chunk(3), strict=True)
    }
    assert "split 0" in ported(tmp_path, a, b)[0]


def test_shape_alone_makes_no_pair(diff):
    comparison = diff(randoms(x=(4, 4)), randoms(y=(4, 4)), by_content=True)
    assert comparison.pairs == []
    assert comparison.only_in_a == ["x"]


def test_a_fingerprint_is_confirmed_in_full(diff):
    other = (value := torch.randn(64, 64)).clone()
    other[5, 40] += 1
    assert not diff({"x": value}, {"y": other}, by_content=True).pairs


def test_equal_tensors_follow_their_neighbours(diff):
    a = {
        f"h.{n}.{name}": value
        for n in range(3)
        for name, value in (("fc.weight", torch.randn(4, 4)), ("ln.weight", torch.ones(4)))
    }
    names = {
        name: name.replace("h.0", "layers.2")
        .replace("h.1", "layers.0")
        .replace("h.2", "layers.1")
        .replace("ln", "norm")
        for name in a
    }
    comparison = diff(a, {names[name]: value for name, value in a.items()}, by_content=True)
    assert {pair.a: pair.b for pair in comparison.pairs} == names


def test_what_nothing_settles_is_ambiguous(tmp_path, run):
    a, b = (
        {"w": torch.eye(3), **{f"{name}.weight": torch.ones(4) for name in names}}
        for names in ("ab", "xy")
    )
    ported(tmp_path, a, b)
    document = run(
        "diff", tmp_path / "a.safetensors", tmp_path / "b.safetensors", "--by-content", "--json"
    ).json
    assert document["ambiguous"] == [{"a": ["a.weight", "b.weight"], "b": ["x.weight", "y.weight"]}]
    assert [pair["a"] for pair in document["pairs"]] == ["w"]


def test_a_head_that_only_b_stores(tmp_path):
    table = torch.randn(9, 4)
    assert ported(tmp_path, {"tok.weight": table}, {"embed.weight": table, "head.weight": table})[
        0
    ].endswith("| copy")


def test_a_transposed_square_is_a_cause_and_no_pass(diff):
    value = torch.randn(8, 8)
    comparison = diff({"w": value}, {"w": value.T.contiguous()})
    assert comparison.verdict == "different"
    assert "after `transpose`" in comparison.causes[0]
    assert diff({"w": value}, {"w": value.T.contiguous()}, by_content=True).verdict == "equivalent"


def test_a_plain_diff_suggests_it(diff):
    assert "--by-content" in diff(randoms(x=(6, 2)), randoms(y=(3, 2), z=(3, 2))).causes[-1]


def test_a_map_is_not_overwritten_unasked(tmp_path, diff):
    with pytest.raises(ckptscope.UsageError, match="exists already"):
        diff(weights(), weights(), write_map=write(tmp_path / "mine.map", "a -> b"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("x -> {a,b} | split 1 1,2", lambda x: {"a": x[:, :1], "b": x[:, 1:]}),
        ("x -> a | permute 2,0,1", lambda x: {"a": x.permute(2, 0, 1)}),
        ("x -> a | squeeze 2 | transpose", lambda x: {"a": x[..., 0].T}),
        ("x -> a | unsqueeze 0", lambda x: {"a": x[None]}),
        ("x -> a | reshape 2,-1", lambda x: {"a": x.reshape(2, 6)}),
        (
            "x -> {a,b} | squeeze | split 0 | transpose @1",
            lambda x: {"a": x[:2, :, 0], "b": x[2:, :, 0].T},
        ),
    ],
)
def test_steps_are_the_same_for_convert_and_diff(tmp_path, out, line, expected):
    source = safetensors_file(tmp_path / "a.safetensors", {"x": (value := torch.randn(4, 3, 1))})
    name_map = write(tmp_path / "steps.map", line)
    ckptscope.convert(source, out, name_map=name_map)
    torch.testing.assert_close(load_file(out), expected(value), atol=0, rtol=0)
    assert ckptscope.diff(source, expected(value), name_map=name_map).ok


def test_a_step_that_does_not_fit_names_its_line_and_shapes(tmp_path, run, out):
    source = safetensors_file(tmp_path / "a.safetensors", randoms(x=(4, 3)))
    outcome = run(
        "convert",
        source,
        "-o",
        out,
        "--map",
        write(tmp_path / "m.map", "# a comment\nx -> {a,b,c} | split 0"),
    )
    assert outcome.code == 2
    assert re.search(r"m\.map, line 2: `split 0` doesn't fit x, of shape 4 × 3", outcome.err)


@pytest.mark.hub
def test_timm_resnet_becomes_microsofts(tmp_path, published):
    theirs = published("microsoft/resnet-50")
    assert len(ported(tmp_path, published("timm/resnet50.a1_in1k"), theirs)) <= 53
    shutil.copy(theirs.with_name("config.json"), tmp_path / "out")
    image = torch.randn(1, 3, 64, 64)
    ours, expected = (
        transformers.ResNetForImageClassification.from_pretrained(folder)(image).logits
        for folder in (tmp_path / "out", theirs.parent)
    )
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


OPENAI_NAMES = {
    "model.": "", "layers": "blocks", "fc1": "mlp.0", "fc2": "mlp.2", "final_layer_norm": "mlp_ln",
    "self_attn_layer_norm": "attn_ln", "encoder_attn_layer_norm": "cross_attn_ln",
    "self_attn": "attn", "encoder_attn": "cross_attn", "q_proj": "query", "k_proj": "key",
    "v_proj": "value", "out_proj": "out", "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding", "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
}  # fmt: skip


@pytest.mark.hub
def test_whisper_under_openais_names(tmp_path, published):
    theirs = published("openai/whisper-tiny")
    original = {
        reduce(lambda name, pair: name.replace(*pair), OPENAI_NAMES.items(), name): value.half()
        for name, value in load_file(theirs).items()
    }
    assert len(ported(tmp_path, original, theirs)) <= 20


@pytest.mark.parametrize("name", ["port.map", "port.json", "port.toml"])
def test_a_map_from_a_graph_in_each_format(tmp_path, out, name):
    graph, port = FIXTURES / "model.onnx", FIXTURES / "port.safetensors"
    ckptscope.diff(graph, port, write_map=tmp_path / name)
    ckptscope.convert(graph, out, name_map=tmp_path / name, dtype="float16", strict=True)
    assert ckptscope.diff(out, port).verdict == "identical"


def test_a_map_with_nothing_to_rename_keeps_recovered_names(tmp_path, out):
    graph, model = FIXTURES / "model.onnx", FIXTURES / "model.safetensors"
    ckptscope.diff(graph, model, write_map=tmp_path / "m.map")
    ckptscope.convert(graph, out, name_map=tmp_path / "m.map")
    assert ckptscope.diff(out, model).verdict == "identical"


def test_a_map_is_not_written_to_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = {"weight": torch.ones(4)}
    with pytest.raises(ckptscope.UsageError, match="URL"):
        ckptscope.diff(tensors, tensors, write_map="memory://bucket/map.json")
    assert not list(tmp_path.iterdir())
