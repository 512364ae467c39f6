import gguf
import numpy as np
import onnx
import pytest
import torch
from builders import (
    FIXTURES,
    gguf_file,
    onnx_file,
    safetensors_file,
    torch_bytes,
    torch_file,
    weights,
    write,
)
from safetensors.torch import load_file

import ckptscope

PAIRS = FIXTURES / "pairs"


def changed(comparison):
    return [pair.a for pair in comparison.pairs if pair.status != "same"]


def test_the_same_weights_in_two_formats_are_identical(tmp_path, run):
    a, b = (
        torch_file(tmp_path / "a.pt", weights()),
        safetensors_file(tmp_path / "b.safetensors", weights()),
    )
    outcome = run("diff", a, b, "--strict", "--json")
    assert outcome.code == 0
    assert outcome.json["verdict"] == "identical"
    assert len(outcome.json["pairs"]) == 5


def test_figures_agree_with_numpy(diff):
    a = torch.randn(1500, 1500)
    b = a + 0.01 * torch.randn(1500, 1500)
    (pair,) = diff({"w": a}, {"w": b.T.contiguous().T}).pairs
    x, y = a.double().numpy().ravel(), b.double().numpy().ravel()
    norm = np.linalg.norm
    assert pair.rel_l2 == pytest.approx(norm(y - x) / norm(x), rel=1e-10)
    assert pair.cosine == pytest.approx(x @ y / norm(x) / norm(y), rel=1e-10)
    assert pair.max_abs == pytest.approx(abs(y - x).max(), rel=1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_one_changed_element_is_found(diff, dtype):
    a = torch.full([3_000_000], 2**60).to(dtype)
    b = a.clone()
    b[2_999_990] = b[0] + 1 if dtype is torch.int64 else torch.nextafter(b[0], b[0] * 2)
    comparison = diff(weights() | {"w": a}, weights() | {"w": b})
    assert comparison.verdict == "different"
    assert changed(comparison) == ["w"]
    assert comparison.causes == ["only 1 element differs, in w"]


def test_a_cast_is_called_a_cast_and_a_cast_with_a_change_is_not(diff):
    cast = {name: value.bfloat16() for name, value in weights().items()}
    comparison = diff(weights(), cast)
    assert comparison.verdict == "equivalent"
    assert comparison.ok
    assert not diff(weights(), cast, strict=True).ok
    assert "B equals A rounded to bfloat16" in comparison.causes[0]
    assert diff(cast, weights()).verdict == "equivalent"
    cast["embed.weight"].view(torch.int16)[0, 0] += 1
    assert changed(diff(weights(), cast)) == ["embed.weight"]
    assert diff(weights(), cast, tolerance=0.05).verdict == "equivalent"


def test_undefined_figures_are_null(diff):
    nan = torch.tensor([1.0, np.nan])
    comparison = diff(
        {"nan": torch.ones(2), "zero": torch.zeros(2), "both": nan},
        {"nan": nan, "zero": torch.ones(2), "both": nan.half()},
        tolerance=9,
    )
    assert {pair.a: pair.rel_l2 for pair in comparison.pairs} == {
        "nan": None,
        "zero": None,
        "both": 0,
    }
    assert comparison.verdict == "different"
    assert "B has 1 NaN and 0 Inf, in nan" in comparison.causes
    assert "A and B both have 1 NaN and 0 Inf, in both" in comparison.causes


@pytest.mark.parametrize(
    ("change", "verdict", "cause"),
    [
        (
            lambda w: {f"module._orig_mod.{k}": v for k, v in w.items()},
            "equivalent",
            "all 9 match once `module._orig_mod.` is removed from B",
        ),
        (
            lambda w: {k.replace(".fc", "._checkpoint_wrapped_module.fc"): v for k, v in w.items()},
            "equivalent",
            "8 match once `_checkpoint_wrapped_module.` is removed",
        ),
        (
            lambda w: w | {"embed.weight": torch.ones(12, 4)},
            "different",
            "the vocabulary grew from 10 to 12",
        ),
        (lambda w: w | {"embed.weight": w["embed.weight"].T}, "different", "axes are reversed"),
        (lambda w: weights(6), "different", "B has 2 more layers: layers.{4..5}"),
        (lambda w: {k.replace("embed", "wte"): v for k, v in w.items()}, "different", "--map"),
        (
            lambda w: {k.translate(str.maketrans("13", "31")): v for k, v in w.items()},
            "different",
            "layers.1 and layers.3 are swapped in B",
        ),
    ],
)
def test_the_cause_is_named(diff, change, verdict, cause):
    comparison = diff(weights(4), change(weights(4)))
    assert comparison.verdict == verdict, comparison.causes
    assert cause in comparison.causes[0], comparison.causes


def test_ties(diff):
    w = torch.randn(3, 2)
    tied = {"embed": w, "head": w}
    assert diff(tied, {"embed": w, "head": w.clone()}).causes == [
        "tied in A, stored twice in B: head"
    ]
    dropped = diff(tied, {"embed": w})
    assert dropped.verdict == "equivalent"
    assert dropped.causes == ["tied in A, stored once in B: head"]


def test_unpaired_buffers_are_ignored_and_weights_are_not(diff):
    comparison = diff(weights() | {"rotary.inv_freq": torch.ones(2)}, weights())
    assert comparison.verdict == "equivalent"
    assert comparison.ignored == ["rotary.inv_freq"]
    comparison = diff({"a": torch.ones(2)}, {"b": torch.ones(2)})
    assert comparison.only_in_a == ["a"]
    assert comparison.only_in_b == ["b"]
    assert comparison.pairs == []
    assert (
        diff({"a": torch.ones(2)}, {"b": torch.ones(2)}, name_map={"a": "b"}).verdict
        == "equivalent"
    )


def test_structure_reads_no_values(tmp_path, bytes_read):
    sides = [
        safetensors_file(tmp_path / name, weights(width=512, seed=seed))
        for seed, name in enumerate("ab")
    ]
    comparison = ckptscope.diff(*sides, structure=True)
    assert comparison.ok
    assert not comparison.values_compared
    assert sum(bytes_read) < 20_000
    assert not ckptscope.diff(*sides).ok
    assert sum(bytes_read) > 4_000_000


def test_a_files_ema_against_its_own_weights(tmp_path):
    path = torch_file(
        tmp_path / "a.pt",
        {"model": weights(), "ema": weights() | {"embed.weight": torch.ones(10, 4)}},
    )
    assert changed(ckptscope.diff(path, path, state_key_b="ema")) == ["embed.weight"]


def test_frozen_layers_and_the_heat_grid(run):
    files = (FIXTURES / "model.safetensors", FIXTURES / "finetuned.ckpt")
    exits = [
        run("diff", *files, "--expect-same", glob).code
        for glob in ("backbone.layers.[01].*", "head.*", "nope*")
    ]
    assert exits == [0, 1, 2]
    row = next(
        line for line in run("diff", *files).out.splitlines() if line.startswith("mlp.0.weight")
    )
    assert [cell == "··" for cell in row.split()[1:]] == [True, True, False, False]


def test_damaged_input_is_refused(run):
    outcome = run("diff", FIXTURES / "finetuned.ckpt", FIXTURES / "broken/cut.pt")
    assert outcome.code == 2
    assert outcome.out == ""
    assert "truncated" in outcome.err


def test_anonymous_weights_pair_by_content_and_never_by_shape(tmp_path):
    a, b = torch.randn(6, 6), torch.randn(6, 6)
    graph = onnx_file(tmp_path / "b.onnx", {"onnx::MatMul_1": a.T, "onnx::MatMul_2": b + 1})
    comparison = ckptscope.diff(torch_file(tmp_path / "a.pt", {"b": b, "a": a}), graph)
    assert [(p.a, p.b, p.transforms) for p in comparison.pairs] == [
        ("a", "onnx::MatMul_1", ["identical content", "transpose"])
    ]
    assert comparison.only_in_a == ["b"]
    assert comparison.only_in_b == ["onnx::MatMul_2"]


@pytest.mark.parametrize("model", sorted(path.name for path in PAIRS.iterdir()))
def test_llama_cpps_own_conversions_are_equivalent(model):
    source, converted = PAIRS / model / "hf", PAIRS / model / "BF16.gguf"
    assert ckptscope.diff(source, converted).verdict == "equivalent"
    assert ckptscope.diff(converted, source).verdict == "equivalent"


@pytest.mark.parametrize(
    ("name", "error"), [("Q8_0", 0.0054), ("Q4_K_M", 0.0718), ("IQ4_XS", 0.0771), ("Q2_K", 0.2985)]
)
@pytest.mark.parametrize("reference", ["hf", "BF16.gguf"])
def test_the_cost_of_quantization(run, reference, name, error):
    document = run("diff", PAIRS / "llama" / reference, PAIRS / f"llama/{name}.gguf", "--json").json
    assert document["pairs"][0]["rel_l2"] == pytest.approx(error, abs=5e-5)
    assert document["by_quantization"][0]["worst"] == document["pairs"][0]["rel_l2"]


def test_a_layer_whose_tensors_were_renamed_is_no_extra_layer(tmp_path):
    state = weights(4)
    renamed = {name.replace("layers.3.", "layers.3.inner."): w for name, w in state.items()}
    renamed = {name + "_int8" * ("inner" in name): w for name, w in renamed.items()}
    sides = torch_file(tmp_path / "a.pt", state), torch_file(tmp_path / "b.pt", renamed)
    comparison = ckptscope.diff(*sides)
    assert comparison.only_in_b
    assert not any("more layer" in text for text in comparison.causes)


def test_a_missing_permutation_is_found(tmp_path):
    data = bytearray((PAIRS / "llama/BF16.gguf").read_bytes())
    name = "model.layers.1.self_attn.k_proj.weight"
    (tensor,) = (
        t
        for t in gguf.GGUFReader(PAIRS / "llama/BF16.gguf").tensors
        if t.name == "blk.1.attn_k.weight"
    )
    original = load_file(PAIRS / "llama/hf/model.safetensors")[name]
    data[tensor.data_offset : tensor.data_offset + tensor.n_bytes] = (
        original.view(torch.uint8).numpy().tobytes()
    )
    comparison = ckptscope.diff(PAIRS / "llama/hf", write(tmp_path / "a.gguf", bytes(data)))
    assert changed(comparison) == [name]
    assert any("permutation is missing" in cause for cause in comparison.causes)


def test_other_converter_rules(tmp_path):
    w, experts = torch.randn(4, 4), torch.randn(2, 6, 4)

    def compare(original, converted, architecture):
        return ckptscope.diff(
            torch_file(tmp_path / "a.pt", original),
            gguf_file(tmp_path / "b.gguf", converted, architecture),
        )

    shared = {
        "model.layers.0.mlp.shared_experts.down_proj.weight": w,
        "model.layers.0.mlp.gate.e_score_correction_bias": w[0],
    }
    converted = {"blk.0.ffn_down_shexp.weight": w, "blk.0.exp_probs_b.bias": w[0]}
    assert compare(shared, converted, "deepseek2").ok
    sinks = {"model.layers.0.self_attn.sinks": w[0]}
    assert compare(sinks, {"blk.0.attn_sinks.weight": w[0]}, "gpt-oss").ok
    split = {
        "blk.0.ffn_gate_exps.weight": experts[:, :3],
        "blk.0.ffn_up_exps.weight": experts[:, 3:],
    }
    assert compare({"model.layers.0.mlp.experts.gate_up_proj": experts}, split, "qwen3moe").ok
    one_expert = compare(
        {"model.layers.0.mlp.experts.0.up_proj.weight": experts[0]},
        {"blk.0.ffn_up_exps.weight": experts},
        "qwen3moe",
    )
    assert one_expert.only_in_b == ["blk.0.ffn_up_exps.weight"]
    unknown = compare(
        {"model.layers.0.self_attn.q_proj.weight": w}, {"blk.0.attn_q.weight": w.T}, "minicpm"
    )
    assert "may be a layout change" in unknown.causes[-1]


def test_graphs_whose_constants_differ_are_different(tmp_path):
    a, b = (
        onnx_file(tmp_path / f"{n}.onnx", {"w": np.ones(20), "onnx::Mul_5": np.ones(n)})
        for n in (1, 4)
    )
    assert ckptscope.diff(a, b).verdict == "different"


def test_a_wider_model_has_no_larger_vocabulary(diff):
    a, b = ({"embed.weight": torch.ones(9, n), "emb_norm.weight": torch.ones(n)} for n in (4, 8))
    assert diff(a, b).causes[0].startswith("a dimension grew from 4 to 8")


def test_a_mixture_of_experts_matches_its_config():
    assert (
        ckptscope.diff(PAIRS / "mixtral/hf/config.json", PAIRS / "mixtral/hf").verdict
        == "identical"
    )


def test_a_map_works_either_way_even_where_names_overlap(diff):
    a, b = ({f"l.{n + shift}": torch.full([2], n) for n in range(3)} for shift in (0, 1))
    shifted = {f"l.{n}": f"l.{n + 1}" for n in range(3)}
    assert diff(a, b, name_map=shifted).ok
    assert diff(b, a, name_map=shifted).ok


def test_nothing_paired_is_no_match(diff):
    a = weights() | {"bn.running_mean": torch.ones(2)}
    assert not diff(a, weights(), include=["bn.*"]).ok
    assert not diff(a, weights(), expect_same=["bn.*"]).ok


def test_training_below_the_old_precision_is_a_change_to_a_frozen_layer(diff):
    base = {"norm.weight": torch.ones(8, dtype=torch.bfloat16)}
    widened, trained = ({"norm.weight": torch.full([8], value)} for value in (1.0, 1.0005))
    assert diff(base, widened, expect_same=["norm.*"]).ok
    assert not diff(base, trained, expect_same=["norm.*"]).ok
    assert diff(trained, base, expect_same=["norm.*"]).ok


def test_a_peft_state_dict_pairs_with_its_base(diff):
    wrapped = {
        f"base_model.model.{name}".replace(".fc.", ".fc.base_layer."): value
        for name, value in weights().items()
    }
    adapter = "base_model.model.layers.0.fc.lora_A.default.weight"
    comparison = diff(weights(), wrapped | {adapter: torch.ones(2, 4)})
    assert changed(comparison) == []
    assert comparison.only_in_a == []
    assert comparison.only_in_b == [adapter]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("roles", "what"), [("q", ".q.weight"), ("qk", "")])
def test_a_swap_is_of_layers_only_if_all_of_them_moved(diff, dtype, roles, what):
    torch.manual_seed(0)
    a = {f"layers.{n}.{role}.weight": torch.randn(16, 16) for n in range(3) for role in "qk"}
    b = a | {
        f"layers.{n}.{r}.weight": a[f"layers.{1 - n}.{r}.weight"] for n in (0, 1) for r in roles
    }
    causes = diff(a, {name: value.to(dtype) for name, value in b.items()}).causes
    assert causes[0] == f"layers.0{what} and layers.1{what} are swapped in B"


def test_a_gguf_that_lost_an_untied_head(tmp_path):
    w = torch.randn(6, 4)
    state = {"model.embed_tokens.weight": w, "lm_head.weight": -w}
    original = safetensors_file(tmp_path / "hf/model.safetensors", state)
    write(tmp_path / "hf/config.json", '{"tie_word_embeddings": false}')
    converted = gguf_file(tmp_path / "a.gguf", {"token_embd.weight": w})
    assert ckptscope.diff(original, converted, structure=True).only_in_a == ["lm_head.weight"]


@pytest.mark.parametrize("lost", ["running_mean", "running_var"])
def test_learned_buffers_are_never_ignored(diff, lost):
    state = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.BatchNorm2d(2)).state_dict()
    copy = {name: value for name, value in state.items() if not name.endswith(lost)}
    assert diff(state, copy).only_in_a == [f"1.{lost}"]
    assert not diff(state, copy, expect_same="*").ok


def test_what_is_ignored_is_listed(tmp_path, run):
    a = torch_file(tmp_path / "a.pt", weights() | {"embed.position_ids": torch.arange(3)})
    assert "embed.position_ids" in run("diff", a, torch_file(tmp_path / "b.pt", weights())).out


def test_large_integers_are_compared_exactly(diff):
    near = torch.tensor([2**60 + 1, -(2**62) - 3])
    assert diff({"a": near}, {"a": near + 100}).pairs[0].max_abs == 100
    assert diff({"a": near}, {"a": near.float()}).pairs[0].max_abs == 3
    assert diff({"a": near - near % 4}, {"a": (near - near % 4).double()}).verdict == "different"
    assert (
        diff({"a": torch.tensor([2**60])}, {"a": torch.tensor([2.0**60])}).verdict == "equivalent"
    )


@pytest.mark.parametrize(
    ("dtype", "size", "factor"),
    [
        (torch.float32, 1, 1e17),
        (torch.float32, 1e-30, 1.5),
        (torch.float32, 1e37, -3),
        (torch.float64, 1e-160, 1.5),
        (torch.float64, 1e-300, 1.5),
        (torch.float64, 1e200, 1e17),
    ],
)
def test_figures_at_the_extremes(diff, dtype, size, factor):
    a = torch.linspace(1, 2, 3000, dtype=dtype) * size
    comparison = diff({"a": a}, {"a": a * factor}, tolerance=0.1)
    assert comparison.verdict == "different"
    assert comparison.pairs[0].rel_l2 == pytest.approx(abs(factor - 1), rel=1e-5)
    assert comparison.pairs[0].cosine == pytest.approx(np.sign(factor), rel=1e-5)


@pytest.mark.parametrize(
    ("value", "words"), [(1e-9, "too small for float16"), (3e5, "too large for float16")]
)
def test_a_cast_that_loses_a_tensor(diff, value, words):
    a = {"w": torch.full((4,), value)}
    for sides in ((a, {"w": a["w"].half()}), ({"w": a["w"].half()}, a)):
        comparison = diff(*sides, expect_same="w")
        assert comparison.verdict == "different"
        assert not comparison.ok
        assert words in comparison.causes[0]


@pytest.mark.parametrize(
    ("errors", "shades"),
    [((0.0169, 0.018, 0.0192), 0), ((0.001, 0.0010001, 0.001), 0), ((0.01, 0.011, 0.5), 2)],
)
def test_noise_gets_no_shades_of_its_own_in_the_heat_grid(tmp_path, run, errors, shades):
    a = {f"layers.{n}.w": torch.ones(4, dtype=torch.float64) for n in range(3)}
    b = {name: value * (1 + error) for (name, value), error in zip(a.items(), errors, strict=True)}
    text = run("diff", torch_file(tmp_path / "a.pt", a), torch_file(tmp_path / "b.pt", b)).out
    row = "".join(line for line in text.splitlines() if line.startswith("w "))
    assert len(set(row) & set("░▒▓█")) == shades


def test_metas_weights_are_interleaved_already(tmp_path):
    query = torch.randn(8, 4)
    converted = gguf_file(
        tmp_path / "a.gguf",
        {"blk.0.attn_q.weight": query},
        fields={"llama.attention.head_count": 2},
    )
    assert (
        ckptscope.diff({"layers.0.attention.wq.weight": query}, converted).verdict == "equivalent"
    )


@pytest.mark.parametrize("command", ["diff", "convert"])
def test_a_wrong_crc_stops_diff_and_convert(tmp_path, run, out, command):
    state = {"a": torch.ones(300_000), "b": torch.full((64,), 2.0)}
    data = bytearray(torch_bytes(state))
    data[600_000] ^= 1
    path = write(tmp_path / "a.pt", data)
    arguments = [command, path, *([path] if command == "diff" else ["-o", out])]
    outcome = run(*arguments)
    assert outcome.code == 2
    assert "checksum mismatch in tensor a" in outcome.err
    assert not out.exists()
    assert run(*arguments, "--include", "b").code == 0


def small_weights(outliers=0):
    """Two thirds of them are under half of float8_e4m3fn's smallest number."""
    values = 0.001 * torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    values[0, :outliers] = 8
    return values


@pytest.mark.parametrize("outliers", [0, 4])
def test_a_cast_that_turns_most_of_a_tensor_to_zero_is_a_change(diff, outliers):
    before = small_weights(outliers)
    after = before.to(torch.float8_e4m3fn)
    share = float((after.float() == 0).float().mean())
    for a, b in ((before, after), (after, before)):
        comparison = diff({"w": a}, {"w": b})
        assert comparison.verdict == "different"
        assert f"w ({share:.0%} became zero)" in comparison.causes[0]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_cast_to_float8_that_only_rounds_is_equivalent(diff, dtype):
    values = 100 * small_weights()
    assert diff({"w": values}, {"w": values.to(dtype)}).verdict == "equivalent"


def test_dead_channels_that_float16_flushes_are_no_change(diff):
    values = 100 * small_weights()
    values[:40] *= 1e-12
    assert diff({"w": values}, {"w": values.half()}).verdict == "equivalent"


@pytest.mark.parametrize("other", [torch.bfloat16, torch.float32], ids=["equal bytes", "cast"])
def test_a_nan_that_both_sides_have_is_named(diff, other):
    values = torch.ones(3000, 2000, dtype=torch.bfloat16)
    values[0, 0] = values[-1, -1] = torch.nan
    comparison = diff({"w": values}, {"w": values.to(other)})
    assert "A and B both have 2 NaN and 0 Inf, in w" in comparison.causes
    assert comparison.to_json()["pairs"][0]["non_finite"]["nan_b"] == 2


def test_a_nan_in_the_scale_of_a_block_that_both_sides_have(tmp_path):
    source = FIXTURES / "pairs/llama/Q8_0.gguf"
    tensor = next(t for t in ckptscope.read_manifest(source).tensors if t.dtype == "Q8_0")
    data = bytearray(source.read_bytes())
    data[tensor.storage.offset : tensor.storage.offset + 2] = np.float16("nan").tobytes()
    (broken := tmp_path / "broken.gguf").write_bytes(data)
    assert ckptscope.diff(broken, broken).causes == [
        f"A and B both have 32 NaN and 0 Inf, in {tensor.name}"
    ]


def test_the_inf_of_a_mask_that_both_sides_have_goes_unmentioned(diff):
    state = {"attn.causal_mask": torch.full((4, 4), -torch.inf).triu(1)}
    assert diff(state, state).causes == []


def test_a_cast_counts_against_an_expectation_only_when_strict(diff):
    cast = {name: tensor.half() for name, tensor in weights().items()}
    assert diff(weights(), cast, expect_same=["layers.*"]).ok
    assert not diff(weights(), cast, expect_same=["layers.*"], strict=True).ok


def test_nothing_but_ignored_tensors_is_no_match(diff):
    comparison = diff({"rotary.inv_freq": torch.ones(4)}, {"position_ids": torch.arange(4)})
    assert comparison.verdict == "different"


def test_a_scale_that_one_model_of_a_scheme_lacks_is_a_difference(diff):
    layer = {
        "fc.weight": torch.ones(8, 8).to(torch.float8_e4m3fn),
        "fc.weight_scale": torch.ones(()),
    }
    with_scale = layer | {"fc.input_scale": torch.ones(())}
    assert diff(with_scale, layer).only_in_a == ["fc.input_scale"]
    assert diff(with_scale, {"fc.weight": torch.ones(8, 8)}).ignored == ["fc.input_scale"]


def test_a_graphs_constant_counts_only_if_it_could_be_an_unpaired_weight(tmp_path):
    shared = {"fc.weight": np.ones((2, 2), np.float32)}
    constant = {"onnx::Mul_1": np.full(40, 2, np.float32)}
    product = onnx.helper.make_node("Mul", ["x", "onnx::Mul_1"], ["y"])
    graph = onnx_file(tmp_path / "a.onnx", shared | constant, [product])
    assert ckptscope.diff(graph, shared).ignored == ["onnx::Mul_1"]
    with_gain = shared | {"gain": np.ones(40, np.float32)}
    assert ckptscope.diff(graph, with_gain).only_in_a == ["onnx::Mul_1"]


def test_floats_and_integers_differ_in_structure(diff):
    floats = torch.ones(3)
    assert diff({"w": floats}, {"w": floats.int()}, structure=True).verdict == "different"
