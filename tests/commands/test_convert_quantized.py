"""A quantized weight is converted to what it stands for, or nothing is written."""

import json
import shutil

import gguf
import numpy as np
import onnx
import pytest
import torch
from builders import FIXTURES, gguf_file, onnx_file, safetensors_file, write
from invariants import codes
from quantized import KNOWN, assert_named_and_refused, checked, decoded, layer, parts_of, stated_in

import ckptscope

LOOK_ALIKES = FIXTURES / "look_alikes"
DECODABLE = sorted(path.parent.name for path in KNOWN.glob("*/expected.npy"))
FP8 = torch.float8_e4m3fn


def assert_refused(source, output, words, error=ckptscope.UsageError, **options):
    with pytest.raises(error, match=words):
        ckptscope.convert(source, output, **options)
    assert not output.exists()


def spoiled(folder, case, part, value):
    parts = parts_of(case)
    parts[part].view(-1)[-1] = value
    config = KNOWN / case / "config.json"
    shutil.copy(config, layer(folder, parts))
    return folder


@pytest.mark.parametrize("dtype", [None, "bf16"])
@pytest.mark.parametrize(
    ("case", "part", "value"),
    [
        ("gptq-4", "scales", torch.nan),
        ("awq", "scales", torch.inf),
        ("mlx-4", "biases", torch.nan),
        ("bitsandbytes-nested", "weight.nested_absmax", torch.nan),
        ("fp8-channels", "weight_scale", -torch.inf),
        ("fp8-channels", "weight", torch.nan),
        ("mxfp4-compressed", "weight_scale", 255),
    ],
)
def test_a_part_that_is_not_finite_is_named(tmp_path, out, case, part, value, dtype):
    source = spoiled(tmp_path / "a", case, part, value)
    words = f"fc.{part} holds NaN or Inf"
    assert_refused(source, out, words, ckptscope.DamageError, dequantize=True, dtype=dtype)


def test_a_divisor_of_zero_is_refused_by_the_rule_that_check_fails(tmp_path, out):
    source = spoiled(tmp_path / "a", "nvfp4", "weight_global_scale", 0)
    with pytest.raises(ckptscope.DamageError) as refusal:
        ckptscope.convert(source, out, dequantize=True)
    assert refusal.value.finding.rule == "finite-scales"
    assert refusal.value.finding.message in [item.message for item in checked(source).findings]


def test_a_block_of_a_gguf_whose_scale_is_nan(tmp_path, out):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.ones((2, 32), np.float32), kind)
    blocks[1, :2] = np.array([np.nan], np.float16).view(np.uint8)
    source = gguf_file(tmp_path / "a.gguf", {"fc.weight": (blocks, kind)})
    assert_refused(source, out, "decode to NaN or Inf", ckptscope.DamageError)


def test_a_weight_that_is_left_out_may_have_any_scales(tmp_path, out):
    parts = parts_of("int8-channels") | {"bias": torch.full((32,), torch.nan)}
    parts["weight_scale"][0] = torch.nan
    source = layer(tmp_path / "a", parts)
    assert ckptscope.convert(source, out, dequantize=True, exclude="fc.weight").ok


@pytest.mark.parametrize("output", ["a.safetensors", "a.npz", "folder"])
@pytest.mark.parametrize("case", DECODABLE)
def test_a_copy_decodes_as_its_source_does_or_not_at_all(tmp_path, case, output):
    try:
        ckptscope.convert(KNOWN / case, tmp_path / output)
    except ckptscope.UsageError:
        assert output == "a.npz"
        return
    assert codes(checked(tmp_path / output), "error") == set()
    try:
        copy = decoded(tmp_path / output)
    except ckptscope.UndecodableError:
        assert output != "folder"
        return
    np.testing.assert_array_equal(copy, decoded(KNOWN / case))


@pytest.mark.parametrize("case", ["fp8-channels", "nvfp4", "bitsandbytes-in-bfloat16"])
def test_numpy_lacks_the_dtype_of_some_codes_and_scales(tmp_path, case):
    assert_refused(KNOWN / case, tmp_path / "a.npz", "would not decode once cast")


def test_codes_alone_are_not_cast_either(tmp_path):
    output = tmp_path / "a.npy"
    assert_refused(KNOWN / "fp8-channels", output, "once cast", include="fc.weight")


@pytest.mark.parametrize(
    ("case", "name"), [("nvfp4", "fc.weight_scale"), ("gptq-4", "fc.qweight"), ("awq", "fc.scales")]
)
def test_one_part_can_be_taken_out(tmp_path, case, name):
    assert ckptscope.convert(KNOWN / case, tmp_path / "a.npy", include=name).ok


def test_numpy_has_no_header_for_a_statement(tmp_path):
    header = {"_quantization_metadata": json.dumps({"layers": {"fc": {"format": "rotated"}}})}
    source = layer(tmp_path / "a", parts_of("int8-channels"), metadata=header)
    assert_refused(source, tmp_path / "a.npz", "pass for sound int8")


def test_shards_keep_the_statement_in_the_header(tmp_path, out):
    source = LOOK_ALIKES / "comfyui-nvfp4-in-header"
    ckptscope.convert(source, tmp_path / "shards", max_shard_size=300)
    assert_named_and_refused(tmp_path / "shards", "ComfyUI nvfp4", out)


def test_a_look_alike_needs_its_config(out):
    assert_refused(LOOK_ALIKES / "gptq-planar-4", out, "pass for sound GPTQ")


def test_the_config_beside_a_url_counts(server, out):
    shutil.copytree(LOOK_ALIKES / "gptq-planar-4", server.root)
    assert_refused(f"{server.url}/model.safetensors", out, "pass for sound GPTQ")


def test_a_config_that_lies_beside_the_output_counts(tmp_path):
    folder = shutil.copytree(LOOK_ALIKES / "gptq-planar-4", tmp_path / "a")
    assert ckptscope.convert(folder, folder / "copy.safetensors").ok


def test_another_models_config_beside_the_output_counts_too(tmp_path):
    shutil.copy(KNOWN / "gptq-v2/config.json", tmp_path)
    assert_refused(KNOWN / "gptq-4", tmp_path / "a.safetensors", "decode to other values")


def test_blocks_that_only_the_config_gives(tmp_path, out):
    # Two blocks of 160 rows look like two of the usual 128.
    parts = {"weight": torch.ones(200, 200).to(FP8), "weight_scale_inv": torch.eye(2) + 1}
    stated = {"quant_method": "fp8", "weight_block_size": [160, 160]}
    assert_refused(layer(tmp_path / "a", parts, stated), out, "decode to other values")


def test_a_sound_weight_is_not_made_to_look_damaged(tmp_path, out):
    parts = {"weight": torch.ones(32, 64).to(FP8), "weight_scale_inv": torch.ones(4)}
    stated = stated_in("autoround-fp8-groups") | {"group_size": [16, 32]}
    assert_refused(layer(tmp_path / "a", parts, stated), out, "look damaged")


def test_scales_in_one_list_need_their_config(tmp_path, out):
    ckptscope.convert(KNOWN / "autoround-fp8-groups", tmp_path / "a.safetensors")
    assert_named_and_refused(tmp_path / "a.safetensors", "several for each row", out)


def test_codes_that_lost_their_scale_do_not_become_a_plain_cast(tmp_path, out):
    parts = {"weight": parts_of("fp8-channels")["weight"]}
    source = layer(tmp_path / "a", parts, stated_in("fp8-channels"))
    assert_refused(source, out, "not quantized")


def test_a_selection_that_changes_the_values(out):
    source = KNOWN / "compressed-int4-asymmetric"
    assert_refused(source, out, "decode to other values", exclude="*.weight_zero_point")


def graph_with_scales_along(axis, path):
    tensors = {
        "fc.weight": np.arange(16, dtype=np.int8).reshape(4, 4),
        "fc.weight_scale": np.arange(1, 5, dtype=np.float32),
    }
    node = onnx.helper.make_node("DequantizeLinear", list(tensors), ["floats"], axis=axis)
    return onnx_file(path, tensors, [node])


def test_a_graph_whose_scales_are_for_rows_needs_no_statement(tmp_path, out):
    assert ckptscope.convert(graph_with_scales_along(0, tmp_path / "a.onnx"), out).ok


def test_only_its_graph_says_that_scales_are_for_columns(tmp_path, out):
    assert_refused(graph_with_scales_along(1, tmp_path / "a.onnx"), out, "decode to other values")


def test_a_map_may_give_the_scales_another_programs_names(out):
    names = {"fc.weight_scale": "fc.multiplier"}
    assert ckptscope.convert(KNOWN / "fp8-channels", out, name_map=names).ok


def test_a_model_that_scales_its_activations_needs_its_config(tmp_path, out):
    tensors = {f"fc.{name}": value for name, value in parts_of("awq").items()}
    safetensors_file(tmp_path / "a/model.safetensors", tensors | {"act.scales": torch.ones(64)})
    write(tmp_path / "a/config.json", json.dumps({"quantization_config": stated_in("awq")}))
    assert_refused(tmp_path / "a", out, "its model can't be")
