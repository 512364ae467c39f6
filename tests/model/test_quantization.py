"""Each scheme against what its own library wrote and decoded; see fixtures/make_quantized.py."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from builders import FIXTURES, safetensors_file, write
from invariants import assert_same_bits, codes, message
from safetensors.torch import load_file
from torch import ones

import ckptscope

FOLDER = FIXTURES / "quantized"
DECODABLE = sorted(path.parent.name for path in FOLDER.glob("*/expected.npy"))
# These libraries decode to bfloat16, and we to float32.
ROUNDED = ("nvfp4", "mlx-nvfp4", *(case for case in DECODABLE if case.startswith("autoround")))
I32, U8, FP8 = torch.int32, torch.uint8, torch.float8_e4m3fn


def stored(case):
    return load_file(FOLDER / case / "model.safetensors")


def copied(case, folder, edit=lambda tensors: None):
    shutil.copytree(FOLDER / case, folder)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    return safetensors_file(folder / "model.safetensors", tensors)


def findings(target, **options):
    (checked,) = ckptscope.check(target, **options).checkpoints
    return checked.manifest


def scale_name(case):
    names = stored(case)
    endings = ("scales", "weight_scale", "scale_inv", ".absmax", "SCB", "scale_weight")
    return next(name for name in names if name.endswith(endings))


@pytest.mark.parametrize("case", DECODABLE)
def test_a_weight_decodes_to_what_its_library_gives(case):
    expected = np.load(FOLDER / case / "expected.npy")
    with ckptscope.open(FOLDER / case) as checkpoint:
        decoded = checkpoint.read("fc.weight", dequantize=True)
        part = checkpoint.read("fc.weight", dequantize=True, index=np.s_[1:6:2, ::-3])
        assert checkpoint.manifest.totals.parameters == expected.size
    np.testing.assert_allclose(
        decoded, expected, rtol=2**-7 if case in ROUNDED else 1e-6, atol=1e-7
    )
    np.testing.assert_array_equal(part, decoded[1:6:2, ::-3])


@pytest.mark.parametrize("case", DECODABLE)
def test_any_range_decodes_as_the_whole_does(case):
    with ckptscope.open(FOLDER / case) as checkpoint:
        values = checkpoint.lazy("fc.weight", dequantize=True)
        pieces = [
            values.read(start, min(start + 37, values.size)) for start in range(0, values.size, 37)
        ]
        np.testing.assert_array_equal(np.concatenate(pieces), values.read(0, values.size))


@pytest.mark.parametrize("case", DECODABLE)
def test_diff_gives_the_true_error_and_no_stray_scales(case, tmp_path):
    expected = np.load(FOLDER / case / "expected.npy")
    comparison = ckptscope.diff({"fc.weight": expected * 1.25}, FOLDER / case)
    assert comparison.only_in_a == []
    assert comparison.only_in_b == []
    assert comparison.pairs[0].rel_l2 == pytest.approx(0.2, abs=2e-3)
    assert [cost.tensors for cost in comparison.by_quantization] == [1]


@pytest.mark.parametrize("case", DECODABLE)
def test_a_sound_file_passes_and_equals_its_copy_and_its_dequantized_form(case, tmp_path, out):
    assert ckptscope.check(FOLDER / case, strict=True).ok
    assert ckptscope.diff(FOLDER / case, copied(case, tmp_path / "copy")).verdict == "identical"
    conversion = ckptscope.convert(FOLDER / case, out, dequantize=True)
    assert [entry.name for entry in conversion.tensors] == ["fc.weight"]
    assert ckptscope.diff(FOLDER / case, out).verdict == "equivalent"


@pytest.mark.parametrize("case", [case for case in DECODABLE if case != "fp8-comfyui"])
def test_a_lost_scale_fails_the_check_and_stops_only_dequantizing(case, tmp_path, out):
    path = copied(case, tmp_path / "copy", lambda tensors: tensors.pop(scale_name(case)))
    assert codes(findings(path, quick=True), "error") == {"missing-scale"}
    with pytest.raises(ckptscope.UndecodableError, match="it has no"):
        ckptscope.convert(path, out, dequantize=True)
    assert ckptscope.convert(path, tmp_path / "converted").ok
    pairs = ckptscope.diff(FOLDER / case, path).pairs
    assert [pair.status for pair in pairs if pair.a != "fc.input_scale"] == ["not-checked"]


@pytest.mark.parametrize("case", DECODABLE)
def test_a_scale_of_the_wrong_shape(case, tmp_path):
    def spoil(tensors):
        tensors[scale_name(case)] = torch.ones(45, 3, 7).to(tensors[scale_name(case)].dtype)

    assert "missing-scale" in codes(
        findings(copied(case, tmp_path / "copy", spoil), quick=True), "error"
    )


@pytest.mark.parametrize(
    "case", ["gptq-4", "bitsandbytes-nf4", "fp8-tensor", "int8-channels", "mlx-4"]
)
@pytest.mark.parametrize(("value", "code"), [(0, "all-zero"), (float("nan"), "non-finite")])
def test_scales_that_are_zero_or_not_finite(case, value, code, tmp_path):
    path = copied(case, tmp_path / "copy", lambda tensors: tensors[scale_name(case)].fill_(value))
    assert codes(findings(path), "error", "warning") == {code}


def test_an_exponent_that_is_nan(tmp_path):
    path = copied(
        "mxfp4-gpt-oss",
        tmp_path / "copy",
        lambda tensors: tensors["fc.weight_scales"][0].fill_(255),
    )
    assert codes(findings(path), "error") == {"non-finite"}


@pytest.mark.parametrize("case", DECODABLE)
def test_a_cast_alone_touches_no_quantized_weight(case, out):
    conversion = ckptscope.convert(FOLDER / case, out, dtype="bf16")
    before, after = stored(case), load_file(out)
    for name, value in before.items():
        assert_same_bits(after[name], value)
    assert "--dequantize" in conversion.warnings[0]


def test_two_schemes_meet():
    comparison = ckptscope.diff(FOLDER / "gptq-4", FOLDER / "bitsandbytes-nf4")
    assert [cost.dtype for cost in comparison.by_quantization] == ["GPTQ 4-bit to bitsandbytes NF4"]
    assert 0.05 < comparison.pairs[0].rel_l2 < 0.2
    assert ckptscope.diff(FOLDER / "gptq-4", FOLDER / "gptq-v2").verdict == "equivalent"


def test_equal_bytes_under_another_zero_point_convention_differ(tmp_path):
    path = copied("gptq-4", tmp_path / "copy")
    shutil.copy(FOLDER / "gptq-v2/config.json", path.parent)
    assert ckptscope.diff(FOLDER / "gptq-4", path).verdict == "different"


def test_an_input_scale_that_differs_is_seen(tmp_path):
    sides = [
        copied(
            "fp8-tensor",
            tmp_path / str(n),
            lambda t, n=n: t.update(
                {"fc.input_scale": ones(1) * n, "fc.weight_scale": ones(1) * n}
            ),
        )
        for n in (1, 2)
    ]
    assert {pair.a for pair in ckptscope.diff(*sides).pairs} == {"fc.weight", "fc.input_scale"}


def test_a_selection_changes_no_meaning():
    manifest = ckptscope.read_manifest(FOLDER / "awq", include="*.qweight")
    assert manifest.totals.parameters == 32 * 64
    assert manifest.totals.adjustments[0].description.split()[0] == "AWQ"


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("fp8-blocks", "FP8 · 8 bits · blocks of 16 × 32"),
        ("awq", "AWQ · 4 bits · group size 32"),
        ("bitsandbytes-nested", "bitsandbytes NF4 · 4 bits · group size 64"),
        ("int8-channels", "int8 · 8 bits · per channel"),
        ("nvfp4", "NVFP4 · 4 bits · group size 16"),
    ],
)
def test_inspect_names_the_scheme(run, case, words):
    assert words in run(FOLDER / case).out


def test_stats_and_show_decode_on_request_and_otherwise_mention_it(run):
    expected = np.load(FOLDER / "awq/expected.npy")
    assert "--dequantize" in run("stats", FOLDER / "awq").err
    assert "--dequantize" in run("show", FOLDER / "awq", "fc.qweight").err
    assert "--dequantize" in run("show", FOLDER / "awq", "fc.weight").err
    (row,) = run("stats", FOLDER / "awq", "--dequantize", "--include", "*.weight", "--json").json[
        "checkpoints"
    ][0]["tensors"]
    assert row["name"] == "fc.weight"
    assert row["parameters"] == expected.size
    assert row["stats"]["std"] == pytest.approx(expected.std(), rel=1e-5)
    shown = run(
        "show", FOLDER / "awq", "fc.weight", "--dequantize", "--slice", "3,:4", "--json"
    ).json
    assert shown["values"] == pytest.approx(expected[3, :4].tolist())


# Each holds 32 outputs and 64 inputs; where that can't be told, the count is partial.
UNDECODABLE = {
    "Marlin": ({"B": ones(4, 64, dtype=I32), "s": ones(1, 32)}, None, True),
    "GEMV_FAST": (
        {"qweight": ones(8, 64, dtype=torch.int16), "scales": ones(8, 32), "qzeros": ones(8, 32)},
        None,
        True,
    ),
    "BitNet": (
        {"weight": ones(8, 64, dtype=U8), "weight_scale": ones(1)},
        {"quant_method": "bitnet"},
        True,
    ),
    "unknown": ({"weight": ones(8, 64, dtype=U8), "weight_scale": ones(1)}, None, False),
    "torchao": (
        {"_weight_qdata": ones(32, 32, dtype=U8), "_weight_scale": ones(2, 32)},
        None,
        False,
    ),
    "FP4": (
        {"weight": ones(32, 32, dtype=torch.int8), "scale": ones(32, 2).to(torch.float8_e8m0fnu)},
        None,
        True,
    ),
    "GEMV": ("awq-gemv", None, True),
    "MXFP6": ("mxfp6", None, True),
}


@pytest.mark.parametrize("scheme", UNDECODABLE)
def test_a_layout_that_is_not_decoded_is_named_and_never_taken_as_plain(scheme, tmp_path, out):
    tensors, settings, is_counted = UNDECODABLE[scheme]
    if isinstance(tensors, str):
        path = FOLDER / tensors
    else:
        path = safetensors_file(
            tmp_path / "a/model.safetensors", {f"fc.{k}": v for k, v in tensors.items()}
        )
        write(
            tmp_path / "a/config.json",
            json.dumps({"quantization_config": settings} if settings else {}),
        )
    manifest = findings(path)
    assert scheme in message(manifest, "not-checked")
    assert manifest.totals.partial != is_counted
    assert manifest.totals.parameters == 32 * 64 or not is_counted
    comparison = ckptscope.diff({"fc.weight": np.load(FOLDER / "original.npy")}, path)
    assert [pair.status for pair in comparison.pairs] == ["not-checked"]
    assert [cause.partition(":")[0] for cause in comparison.causes] == ["not checked"]
    assert ckptscope.convert(path, out, dtype="bf16").summary["cast"] == 0


def test_a_plain_cast_to_fp8_lacks_nothing(tmp_path):
    path = safetensors_file(tmp_path / "a.safetensors", {"fc.weight": ones(8, 8).to(FP8)})
    assert ckptscope.check(path, strict=True).ok


def test_one_weight_without_its_scale_is_named_even_without_a_config(tmp_path):
    tensors = {
        "a.weight": ones(8, 8).to(FP8),
        "a.weight_scale_inv": ones(1, 1),
        "b.weight": ones(8, 8).to(FP8),
    }
    manifest = findings(safetensors_file(tmp_path / "a.safetensors", tensors))
    assert [item.tensors for item in manifest.findings if item.code == "missing-scale"] == [
        ("b.weight",)
    ]


def test_partial_blocks_of_the_usual_size_need_no_config(tmp_path):
    scales = torch.tensor([[1.0, 2], [3, 4]])
    tensors = {"fc.weight": ones(192, 200).to(FP8), "fc.weight_scale_inv": scales}
    with ckptscope.open(safetensors_file(tmp_path / "a.safetensors", tensors)) as checkpoint:
        decoded = checkpoint.read_torch("fc.weight", dequantize=True)
    assert torch.equal(
        decoded, scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:192, :200]
    )


def test_nvfp4_as_modelopt_names_it(tmp_path):
    def rename(tensors):
        tensors["fc.weight"] = tensors.pop("fc.weight_packed")
        tensors["fc.weight_scale_2"] = 1 / tensors.pop("fc.weight_global_scale")[0]

    assert ckptscope.diff(
        FOLDER / "nvfp4", copied("nvfp4", tmp_path / "a", rename), tolerance=1e-6
    ).ok


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_8bit": True},
    ],
    ids=["nf4", "int8"],
)
def test_a_dequantized_folder_gives_the_librarys_logits(tmp_path, settings):
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    quantization = transformers.BitsAndBytesConfig(**settings)
    model = load(
        FIXTURES / "pairs/llama/hf",
        quantization_config=quantization,
        dtype=torch.float32,
        device_map="cpu",
    )
    model.save_pretrained(tmp_path / "quantized")
    write(tmp_path / "quantized/tokenizer_config.json", "{}")
    ckptscope.convert(tmp_path / "quantized", tmp_path / "floats", dequantize=True)
    config = json.loads((tmp_path / "floats/config.json").read_text())
    assert "quantization_config" not in config
    assert config["dtype"] == "float32"
    assert (tmp_path / "floats/tokenizer_config.json").exists()
    tokens = torch.arange(12)[None]
    torch.testing.assert_close(
        load(tmp_path / "floats")(tokens).logits,
        model.dequantize(torch.float32)(tokens).logits,
        atol=1e-5,
        rtol=1e-4,
    )


def test_a_scale_with_more_axes_than_its_weight():
    tensors = {
        "fc.weight": torch.ones(2).to(torch.float8_e4m3fn),
        "fc.weight_scale": torch.ones(32, 1),
    }
    assert ckptscope.stats(tensors, dequantize=True).tensors["fc.weight"].stats is None


def test_a_weight_that_is_named_like_an_input_owns_its_scale(tmp_path):
    tensors = {"mlp.input_proj": ones(4, 4).to(FP8), "mlp.input_proj_scale_inv": ones(1)}
    with ckptscope.open(safetensors_file(tmp_path / "a.safetensors", tensors)) as checkpoint:
        (weight,) = checkpoint.model.quantization.weights
    assert [part.name for part in weight.weight_companions] == ["mlp.input_proj_scale_inv"]


def test_a_keras_layer_with_act_in_its_path_owns_its_scales(tmp_path):
    shutil.unpack_archive(FIXTURES / "ports/keras/int4.keras", tmp_path, "zip")
    with h5py.File(tmp_path / "model.weights.h5", "r+") as file:
        file["vars"].attrs["name"] = "extractor"

    with ckptscope.open(tmp_path) as checkpoint:
        weights = checkpoint.model.quantization.weights
    assert {weight.name.partition("/")[0] for weight in weights} == {"extractor"}
    assert all(weight.weight_companions == list(weight.companions) for weight in weights)


@pytest.mark.parametrize("other", ["fp8-blocks", "compressed-int4", "bitsandbytes-nf4"])
@pytest.mark.parametrize("case", ["gptq-4", "awq", "mxfp4-gpt-oss"])
def test_a_weight_in_two_schemes_is_one_weight_that_is_not_decoded(case, other, tmp_path):
    path = copied(case, tmp_path / "copy", lambda tensors: tensors.update(stored(other)))
    measured = ckptscope.stats(path, dequantize=True).tensors
    assert measured["fc.weight"].stats is None


def test_stacked_experts_that_are_also_stored_as_floats_are_not_decoded():
    tensors = {
        "experts.down_proj_blocks": ones(2, 4, 1, 16, dtype=U8),
        "experts.down_proj_scales": ones(2, 4, 1, dtype=U8),
    }
    assert ckptscope.stats(tensors, dequantize=True).tensors["experts.down_proj"].stats
    tensors["experts.down_proj"] = ones(2, 32, 4)
    assert ckptscope.stats(tensors, dequantize=True).tensors["experts.down_proj"].stats is None
