"""Schemes that share names and shapes with known ones are decoded rightly, or named and refused."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from builders import FIXTURES, gguf_file, safetensors_file, write
from invariants import codes, faults, message
from quantized import KNOWN, assert_named_and_refused, checked, decoded, layer, parts_of, stated_in
from safetensors.torch import load_file
from torch import ones

import ckptscope

LOOK_ALIKES = FIXTURES / "look_alikes"
I8, I32, U8, FP8 = torch.int8, torch.int32, torch.uint8, torch.float8_e4m3fn
Q_PROJ = "model.layers.0.self_attn.q_proj"


def as_bytes(document):
    return torch.tensor(list(json.dumps(document).encode()), dtype=U8)


REFUSED = {
    "comfyui-int8-rotated": "convrot",
    "comfyui-mxfp8": "mxfp8",
    "comfyui-nvfp4-in-header": "ComfyUI nvfp4",
    "gptq-planar-4": "gptq_p",
    "modelopt-w4a8-nvfp4": "W4A8_NVFP4_FP8",
    "sdnq-svd": "sdnq",
    "sdnq-transposed": "sdnq",
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_look_alike_is_named_and_refused(case, out):
    assert_named_and_refused(LOOK_ALIKES / case, REFUSED[case], out)


@pytest.mark.parametrize("case", REFUSED)
def test_a_look_alike_is_not_cast_and_equals_itself(case, tmp_path):
    assert ckptscope.convert(LOOK_ALIKES / case, tmp_path, dtype="bf16").summary["cast"] == 0
    assert ckptscope.diff(LOOK_ALIKES / case, LOOK_ALIKES / case).verdict == "identical"


@pytest.mark.parametrize("case", ["sdnq-svd", "sdnq-transposed", "modelopt-w4a8-nvfp4"])
def test_a_look_alike_without_its_config_is_refused_too(case, tmp_path, out):
    path = shutil.copy(LOOK_ALIKES / case / "model.safetensors", tmp_path / "alone.safetensors")
    assert_named_and_refused(path, "the values of 1", out)


def test_equal_bytes_under_unknown_options_that_differ_are_not_called_equal(tmp_path):
    tensors = parts_of("fp8-channels")
    a = layer(tmp_path / "a", tensors, {"quant_method": "new", "rotated": True})
    b = layer(tmp_path / "b", tensors, {"quant_method": "new", "rotated": False})
    assert [pair.status for pair in ckptscope.diff(a, b).pairs] == ["not-checked"]


CASES = ["gptq-4", "awq", "bitsandbytes-nf4", "bitsandbytes-int8", "compressed-int4", "nvfp4"]
CASES += ["fp8-blocks", "int8-channels", "mxfp4-gpt-oss", "mlx-4"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("change", [{"quant_method": "hadamard"}, {"rotation": "hadamard"}])
def test_an_unknown_method_or_option_is_refused(case, change, tmp_path, out):
    folder = layer(tmp_path / "a", parts_of(case), stated_in(case) | change)
    assert_named_and_refused(folder, "hadamard", out)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["svd_up", "weight.smooth", "input_quantizer.smooth"])
def test_a_tensor_that_the_scheme_does_not_claim_is_refused(case, name, tmp_path, out):
    folder = layer(tmp_path / "a", parts_of(case) | {name: ones(32, 2)}, stated_in(case))
    assert_named_and_refused(folder, name, out)


@pytest.mark.parametrize("case", CASES)
def test_a_bias_and_the_scales_of_activations_change_nothing(case, tmp_path, out):
    others = {"bias": ones(32), "input_scale": ones(1), "k_scale": ones(1), "output_scale": ones(1)}
    folder = layer(tmp_path / "a", parts_of(case) | others, stated_in(case))
    np.testing.assert_array_equal(decoded(folder), decoded(KNOWN / case))
    written = ckptscope.convert(folder, out, dequantize=True).tensors
    assert {entry.name for entry in written} == {"fc.weight", "fc.bias"}


@pytest.mark.parametrize(
    ("case", "kind", "options"),
    [
        ("gptq-4", "GPTQConfig", {"bits": 4, "group_size": 32, "dataset": "c4"}),
        ("awq", "AwqConfig", {"group_size": 32}),
        ("fp8-blocks", "FineGrainedFP8Config", {"weight_block_size": (16, 32)}),
        ("fp8-channels", "FbgemmFp8Config", {}),
        ("mxfp4-gpt-oss", "Mxfp4Config", {"modules_to_not_convert": ["lm_head"]}),
    ],
)
def test_every_option_that_transformers_writes_is_known(case, kind, options, tmp_path):
    import transformers

    stated = getattr(transformers, kind)(**options).to_dict()
    folder = layer(tmp_path, parts_of(case), stated)
    np.testing.assert_array_equal(decoded(folder), decoded(KNOWN / case))


@pytest.mark.parametrize(
    "option",
    [{"fmt": "float8_e4m3fn"}, {"packed_modules_mapping": {"qkv_proj": ["q_proj", "k_proj"]}}],
    ids=["minimax", "sglang"],
)
def test_an_option_that_transformers_decodes_without(option, tmp_path):
    from transformers import FineGrainedFP8Config

    stated = stated_in("fp8-blocks")
    loaded = FineGrainedFP8Config.from_dict(stated | option)
    assert loaded.weight_block_size == stated["weight_block_size"]
    folder = layer(tmp_path, parts_of("fp8-blocks"), stated | option)
    np.testing.assert_allclose(decoded(folder), np.load(KNOWN / "fp8-blocks/expected.npy"))


def test_integers_that_autoround_calls_floats_are_refused(tmp_path, out):
    stated = {"quant_method": "auto-round", "bits": 8, "group_size": 32, "data_type": "fp"}
    folder = layer(tmp_path / "a", parts_of("gptq-8"), stated)
    assert_named_and_refused(folder, "stored like GPTQ", out)


def test_a_layer_of_autorounds_fp8_may_have_its_own_groups(tmp_path):
    stated = stated_in("autoround-fp8-blocks") | {"extra_config": {"fc": {"group_size": 32}}}
    folder = layer(tmp_path, parts_of("autoround-fp8-groups"), stated)
    np.testing.assert_array_equal(decoded(folder), decoded(KNOWN / "autoround-fp8-groups"))


SCALES = ones(32, 2)
OTHER_LAYOUTS = {
    "Nunchaku": (
        {"qweight": ones(32, 32, dtype=I8), "wscales": ones(1, 32), "smooth": ones(64)},
        None,
    ),
    "EETQ": (
        {"weight": ones(64, 32, dtype=I8), "weight_scales": ones(32)},
        {"quant_method": "eetq"},
    ),
    "Metal": (
        {"weight": ones(32, 8, dtype=torch.uint32), "scales": SCALES, "qbiases": SCALES + 1},
        {"quant_method": "metal", "bits": 4, "group_size": 32},
    ),
}


@pytest.mark.parametrize("scheme", OTHER_LAYOUTS)
def test_another_layout_is_named_and_counted(scheme, tmp_path, out):
    folder = layer(tmp_path / "a", *OTHER_LAYOUTS[scheme])
    assert_named_and_refused(folder, scheme, out)
    assert checked(folder).totals.parameters == 32 * 64


@pytest.mark.parametrize(
    "tensors",
    [
        {"indices": ones(32, 8, dtype=torch.int16), "centroids": ones(4, 8)},
        {"weight": ones(32, 64), "scales": ones(32, 2)},
        {"weight": ones(32, 64).to(FP8)},
    ],
)
def test_an_unknown_method_is_not_compared_as_plain(tensors, tmp_path, out):
    folder = layer(tmp_path / "a", tensors, {"quant_method": "vptq"})
    assert_named_and_refused(folder, "vptq", out)
    comparison = ckptscope.diff({"fc.weight": np.ones((32, 64), np.float32)}, folder)
    assert [pair.status for pair in comparison.pairs] == ["not-checked"]


def test_an_unknown_method_keeps_its_config_though_every_weight_is_a_float(tmp_path):
    folder = layer(tmp_path / "a", {"weight": ones(32, 64)}, {"quant_method": "fp_quant"})
    assert "fp_quant" in message(checked(folder), "not-checked")
    with pytest.raises(ckptscope.UndecodableError, match="fp_quant"):
        ckptscope.convert(folder, tmp_path / "floats", dequantize=True)


def test_awq_that_scales_an_activation_is_not_dequantized(tmp_path, out):
    folder = shutil.copytree(KNOWN / "awq", tmp_path / "a")
    path = folder / "model.safetensors"
    safetensors_file(path, load_file(path) | {"mlp.act.scales": ones(64)})
    with pytest.raises(ckptscope.UndecodableError, match="scaled activations"):
        ckptscope.convert(folder, out, dequantize=True)


def test_a_part_of_a_model_may_state_its_own_method(tmp_path, out):
    folder = layer(tmp_path / "a", parts_of("fp8-channels"))
    config = {"llm_config": {"quantization_config": {"quant_method": "quark"}}}
    write(folder / "config.json", json.dumps(config))
    assert_named_and_refused(folder, "quark", out)


def test_modelopt_may_state_its_algorithm_in_a_file_of_its_own(tmp_path, out):
    folder = layer(tmp_path / "a", parts_of("int8-channels"))
    stated = {"quantization": {"quant_algo": "W8A8_SQ_PER_CHANNEL"}}
    write(folder / "hf_quant_config.json", json.dumps(stated))
    assert_named_and_refused(folder, "W8A8_SQ_PER_CHANNEL", out)


@pytest.mark.parametrize("in_header", [False, True])
@pytest.mark.parametrize(
    ("case", "form"), [("fp8-tensor", "float8_e4m3fn"), ("int8-channels", "int8_tensorwise")]
)
def test_comfyuis_plain_formats_are_decoded(case, form, in_header, tmp_path):
    tensors, metadata = parts_of(case), None
    if in_header:
        metadata = {"_quantization_metadata": json.dumps({"layers": {"fc": {"format": form}}})}
    else:
        tensors["comfy_quant"] = as_bytes({"format": form})
    folder = layer(tmp_path, tensors, metadata=metadata)
    np.testing.assert_array_equal(decoded(folder), decoded(KNOWN / case))


def test_a_comfyui_header_that_cannot_be_read_is_not_taken_as_absent(tmp_path, out):
    folder = layer(tmp_path / "a", parts_of("mxfp8"), metadata={"_quantization_metadata": "{"})
    assert_named_and_refused(folder, "ComfyUI", out)


@pytest.mark.parametrize("case", ["autoround-asymmetric-4", "autoround-mixed-groups"])
def test_autoround_decodes_to_what_its_library_gives(case):
    expected = np.load(LOOK_ALIKES / f"{case}.npy")  # which it rounded to float16
    values = decoded(LOOK_ALIKES / case, f"{Q_PROJ}.weight")
    np.testing.assert_allclose(values, expected, rtol=2**-10, atol=1e-7)


@pytest.mark.parametrize("case", ["gptq-4", "gptq-v2"])
def test_asymmetric_zero_points_prove_no_version(case, tmp_path, out):
    assert_named_and_refused(layer(tmp_path / "a", parts_of(case)), "GPTQ version", out)


@pytest.mark.parametrize(("word", "version"), [(0x77777777, "gptq"), (-0x77777778, "gptq_v2")])
def test_symmetric_zero_points_prove_the_version(word, version, tmp_path):
    tensors = parts_of("gptq-4")
    tensors["qzeros"].fill_(word)
    stated = stated_in("gptq-4") | {"checkpoint_format": version}
    expected = decoded(layer(tmp_path / "a", tensors, stated))
    np.testing.assert_array_equal(decoded(layer(tmp_path / "b", tensors)), expected)


def test_a_symmetric_file_needs_no_config_to_match_its_library(tmp_path):
    path = shutil.copy(LOOK_ALIKES / "gptq-planar-4/model.safetensors", tmp_path / "a.safetensors")
    expected = np.load(LOOK_ALIKES / "gptq-planar-4.npy")
    np.testing.assert_allclose(decoded(path), expected, rtol=2**-10)


def test_one_symmetric_row_proves_nothing(tmp_path, out):
    tensors = parts_of("gptq-4")
    tensors["qzeros"][0] = 0x77777777
    assert_named_and_refused(layer(tmp_path / "a", tensors), "GPTQ version", out)


GGUF, FFN_UP = LOOK_ALIKES / "gguf-nvfp4/model.gguf", "blk.0.ffn_up.weight"


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, FFN_UP),
        ({"dequantize": True}, FFN_UP),
        ({"include": FFN_UP}, FFN_UP),
        ({"names": "transformers"}, "model.layers.0.mlp.up_proj.weight"),
    ],
)
def test_converting_a_gguf_applies_its_scale(options, name, out):
    ckptscope.convert(GGUF, out, **options)
    written = load_file(out)
    np.testing.assert_array_equal(written[name], np.load(LOOK_ALIKES / "gguf-nvfp4.npy"))
    assert not any(key.endswith("scale") for key in written)


def test_reading_a_gguf_applies_its_scale():
    with ckptscope.open(GGUF) as checkpoint:
        np.testing.assert_array_equal(checkpoint[FFN_UP], np.load(LOOK_ALIKES / "gguf-nvfp4.npy"))


def test_a_ggufs_scaled_weight_is_not_said_to_be_left_as_it_is(out):
    assert ckptscope.convert(GGUF, out, dtype="bf16").warnings == []


def test_diff_stats_and_show_apply_a_ggufs_scale():
    expected = np.load(LOOK_ALIKES / "gguf-nvfp4.npy")
    (pair,) = ckptscope.diff({"model.layers.0.mlp.up_proj.weight": expected}, GGUF).pairs
    assert pair.status == "same"
    assert ckptscope.stats(GGUF).tensors[FFN_UP].stats.max == expected.max()
    np.testing.assert_array_equal(ckptscope.show(GGUF, FFN_UP, slice="0").values, expected[0])


def test_stats_applies_a_ggufs_scale_under_a_state_key():
    expected = np.load(LOOK_ALIKES / "gguf-nvfp4.npy")
    figures = ckptscope.stats(GGUF, state_key="blk").tensors[FFN_UP.removeprefix("blk.")]
    assert figures.stats.max == expected.max()


@pytest.mark.parametrize(("architecture", "factors"), [("qwen3moe", [2, 3]), ("gemma4", [1, 1])])
def test_each_expert_has_its_scale_unless_that_is_a_parameter(architecture, factors, tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.ones((2, 4, 32), np.float32), kind)
    tensors = {
        "blk.0.ffn_down_exps.weight": (blocks, kind),
        "blk.0.ffn_down_exps.scale": np.float32([2, 3]),
    }
    path = gguf_file(tmp_path / "a.gguf", tensors, architecture)
    expected = gguf.dequantize(blocks, kind) * np.float32(factors)[:, None, None]
    np.testing.assert_array_equal(decoded(path, "blk.0.ffn_down_exps.weight"), expected)


def without(name):
    return lambda tensors: tensors.pop(name)


def shortened(name, length):
    return lambda tensors: tensors.update({name: tensors[name][:length].clone()})


DAMAGE = [
    ("gptq-reordered", without("g_idx"), "g_idx"),
    ("int8-channels", without("weight_zero_point"), "weight_zero_point"),
    ("fp8-channels", shortened("weight_scale", 16), "32 × 1"),
    ("fp8-channels", shortened("weight_scale", 1), "32 × 1"),
    ("compressed-int8-packed", shortened("weight_scale", 16), "32 × 1"),
    ("bitsandbytes-nf4", shortened("weight.quant_map", 8), "quant_map"),
    ("bitsandbytes-nested", shortened("weight.nested_quant_map", 128), "nested_quant_map"),
    ("gptq-4", without("qweight"), "weight itself"),
    ("awq", without("qweight"), "weight itself"),
    ("fp8-blocks", without("weight"), "weight itself"),
    ("nvfp4", without("weight_packed"), "weight itself"),
    ("bitsandbytes-nf4", without("weight"), "weight itself"),
    ("bitsandbytes-int8", without("weight"), "weight itself"),
    ("mxfp4-gpt-oss", without("weight_blocks"), "weight itself"),
    ("mlx-4", without("weight"), "weight itself"),
]


@pytest.mark.parametrize(("case", "damage", "words"), DAMAGE)
def test_damage_fails_the_check_and_stops_dequantizing(case, damage, words, tmp_path, out):
    tensors = parts_of(case)
    damage(tensors)
    folder = shutil.copytree(KNOWN / case, tmp_path / "a")
    layer(folder, tensors)
    assert words in message(checked(folder), "missing-scale")
    with pytest.raises(ckptscope.UndecodableError):
        ckptscope.convert(folder, out, dequantize=True)


@pytest.mark.parametrize(("case", "name"), [("gptq-4", "qweight"), ("bitsandbytes-nf4", "weight")])
def test_scales_without_their_weight_fail_without_a_config(case, name, tmp_path):
    tensors = parts_of(case)
    del tensors[name]
    assert "weight itself" in message(checked(layer(tmp_path, tensors)), "missing-scale")


def test_too_few_channel_scales_fail_without_a_config(tmp_path):
    tensors = parts_of("fp8-channels")
    shortened("weight_scale", 16)(tensors)
    assert codes(checked(layer(tmp_path, tensors)), "error") == {"missing-scale"}


BAD_INDEXES = {
    "zero": lambda indexes: indexes.zero_(),
    "partly-zero": lambda indexes: indexes[-48:].zero_(),
    "all-in-the-last": lambda indexes: indexes.fill_(indexes.max()),
    "too-large": lambda indexes: indexes[:1].fill_(indexes.max() + 1),
    "negative": lambda indexes: indexes[:1].fill_(-1),
}


def test_compressed_tensors_takes_unset_group_indexes_for_the_plain_order(tmp_path):
    tensors, stated = parts_of("compressed-int4"), stated_in("compressed-int4")
    in_order = decoded(layer(tmp_path / "without", tensors, stated))
    tensors["weight_g_idx"] = torch.full((64,), -1, dtype=I32)  # as the library initializes them
    folder = layer(tmp_path / "unset", tensors, stated)
    assert faults(folder) == set()
    torch.testing.assert_close(decoded(folder), in_order)


@pytest.mark.parametrize("damage", BAD_INDEXES)
class TestGroupIndexesThatNoQuantizerWrites:
    @pytest.fixture(params=["gptq", "gptq-without-config", "compressed-tensors"])
    def folder(self, request, damage, tmp_path):
        case, name = "gptq-reordered", "g_idx"
        if request.param == "compressed-tensors":
            case, name = "compressed-int4", "weight_g_idx"
        tensors, stated = parts_of(case), stated_in(case)
        if request.param == "gptq-without-config":
            tensors["scales"] = tensors["scales"].repeat(2, 1)
            tensors["qzeros"] = ones(4, 4, dtype=I32) * 0x77777777  # which prove the version
            stated = None
        tensors[name] = torch.arange(64, dtype=I32) % (4 if stated is None else 2)
        BAD_INDEXES[damage](tensors[name])
        return layer(tmp_path / "a", tensors, stated)

    def test_are_not_decoded(self, folder):
        with pytest.raises(ckptscope.UndecodableError, match="group indexes"):
            decoded(folder)

    def test_fail_the_check(self, folder):
        assert faults(folder) == {("group-indexes", "missing-scale")}

    def test_leave_no_output(self, folder, out):
        with pytest.raises(ckptscope.UndecodableError, match="group indexes"):
            ckptscope.convert(folder, out, dequantize=True)
        assert not out.exists()


def test_sound_group_indexes_are_said_to_be_checked():
    (result,) = ckptscope.check(KNOWN / "gptq-reordered").checkpoints
    assert "the group indexes of 1 quantized weight" in result.checked


def test_the_last_of_the_indexed_groups_may_be_smaller(tmp_path):
    scales, indexes = torch.tensor([[1.0, 2, 3]] * 2), torch.tensor([1, 2, 0, 1, 0], dtype=I32)
    tensors = {"weight": ones(2, 5, dtype=I8), "weight_scale": scales, "weight_g_idx": indexes}
    np.testing.assert_array_equal(decoded(layer(tmp_path, tensors)), [[2, 3, 1, 2, 1]] * 2)


def test_a_three_bit_zero_point_of_zero_wraps_around_in_the_first_format(tmp_path):
    tensors, stated = parts_of("gptq-3"), stated_in("gptq-3")
    tensors["qzeros"].fill_(-1)
    first = layer(tmp_path / "a", tensors, stated)
    tensors["qzeros"].fill_(0)
    second = layer(tmp_path / "b", tensors, stated | {"checkpoint_format": "gptq_v2"})
    np.testing.assert_array_equal(decoded(first), decoded(second))


def test_static_groups_need_no_indexes(tmp_path):
    tensors = parts_of("gptq-4")
    del tensors["g_idx"]
    stated = stated_in("gptq-4") | {"desc_act": True, "static_groups": True}
    np.testing.assert_array_equal(
        decoded(layer(tmp_path, tensors, stated)), decoded(KNOWN / "gptq-4")
    )


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        ("nvfp4", "weight_global_scale", 0),
        ("nvfp4", "weight_global_scale", 1e-38),
        ("mxfp4-gpt-oss", "weight_scales", 254),
        ("fp8-channels", "weight_scale", 3e38),
        ("gptq-reordered", "scales", 3e38),
    ],
)
def test_finite_scales_that_decode_to_nan_or_inf(case, name, value, tmp_path):
    tensors = parts_of(case)
    tensors[name].fill_(value)
    assert codes(checked(layer(tmp_path, tensors, stated_in(case))), "error") == {"non-finite"}


def test_a_nested_offset_that_is_nan(tmp_path):
    tensors, name = parts_of("bitsandbytes-nested"), "weight.quant_state.bitsandbytes__nf4"
    state = json.loads(bytes(tensors[name].tolist()))
    tensors[name] = as_bytes(state | {"nested_offset": float("nan")})
    assert codes(checked(layer(tmp_path, tensors)), "error") == {"non-finite"}


def test_a_large_scale_whose_codes_are_small_is_sound(tmp_path):
    tensors = {"weight": ones(8, 8).to(FP8), "weight_scale": torch.tensor(1e38)}
    assert checked(layer(tmp_path, tensors)).ok


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("case", ["gptq-2", "gptq-3", "gptq-4", "gptq-8"])
def test_a_short_g_idx_is_not_taken_for_wider_codes(case, has_config, tmp_path):
    parts = parts_of(case)
    parts["g_idx"] = parts["g_idx"][:32].clone()
    folder = layer(tmp_path, parts, stated_in(case) if has_config else None)
    assert faults(folder) == {("quantized-parts", "missing-scale")}


@pytest.mark.parametrize("words", [4, 6])
def test_short_zero_points_are_not_taken_for_narrower_codes(words, tmp_path):
    parts = parts_of("gptq-8")
    del parts["g_idx"]
    parts["scales"] = parts["scales"][:1].clone()
    parts["qzeros"] = parts["qzeros"][:1, :words].clone()
    folder = layer(tmp_path, parts, stated_in("gptq-8") | {"group_size": -1})
    assert faults(folder) == {("quantized-parts", "missing-scale")}
