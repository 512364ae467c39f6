"""Whether `diff` finds a quantization's error as expected, held against the real quantizers."""

import ctypes
import json

import gguf
import numpy as np
import onnx
import pytest
import torch
from bitsandbytes.functional import quantize_4bit
from builders import FIXTURES, export, gguf_file, safetensors_file
from onnxruntime.quantization import quantize_dynamic

import ckptscope
from ckptscope.model.quantization.coarseness import GGML_ERRORS

Type = gguf.GGMLQuantizationType


def normal(seed=0, shape=(32, 512)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / 50


def with_outliers(seed=0):
    values = normal(seed)
    values[:, ::32] *= 30
    return values


def as_gguf(path, arrays, kind=None):
    if kind:
        arrays = {name: (gguf.quantize(array, kind), kind) for name, array in arrays.items()}
    return gguf_file(path, arrays)


def judged(a, b):
    return {pair.b: pair.is_as_expected for pair in ckptscope.diff(a, b).pairs}


@pytest.mark.parametrize("name", GGML_ERRORS)
def test_the_table_has_the_errors_of_ggmls_own_quantizers(name, llama_cpp):
    ggml = ctypes.CDLL(next((llama_cpp / "lib").glob("libggml-base.*")))
    values, kind = normal(), Type[name]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    codes = np.zeros((32, 512 // block * size), np.uint8)
    importance = None
    if ggml.ggml_quantize_requires_imatrix(int(kind)) & 1:
        importance = np.ones(512, np.float32).ctypes
    extent = map(ctypes.c_int64, (0, *values.shape))
    ggml.ggml_quantize_chunk(int(kind), values.ctypes, codes.ctypes, *extent, importance)
    error = np.linalg.norm(gguf.dequantize(codes, kind) - values) / np.linalg.norm(values)
    assert error == pytest.approx(GGML_ERRORS[name], rel=0.04)


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q5_1, Type.Q4_0, Type.MXFP4])
def test_only_the_tensors_that_rounding_does_not_explain_are_named(kind, tmp_path):
    sound = {"plain": normal(), "outliers": with_outliers()}
    noise = 3 * GGML_ERRORS[kind.name] * normal(9)
    damaged = {"noisy": normal(1) + noise, "other": normal(8), "zeroed": 0 * normal(3)}
    originals = dict(zip(damaged, map(normal, (1, 2, 3)), strict=True))
    a = as_gguf(tmp_path / "a.gguf", sound | originals)
    b = as_gguf(tmp_path / "b.gguf", sound | damaged, kind)
    assert judged(a, b) == dict.fromkeys(sound, True) | dict.fromkeys(damaged, False)
    assert judged(b, a) == judged(a, b)
    found = ckptscope.diff(a, b, allow=["quantization"])
    assert (found.ok, found.cause_codes) == (False, ["quantization-error"])
    assert sorted(found.to_json()["by_quantization"][0]["unexpected"]) == sorted(damaged)


def test_a_scale_of_nan_is_not_as_expected(tmp_path):
    codes = gguf.quantize(normal(), Type.Q8_0)
    codes[0, :2] = np.array([np.nan], np.float16).view(np.uint8)
    b = gguf_file(tmp_path / "b.gguf", {"w": (codes, Type.Q8_0)})
    assert judged(as_gguf(tmp_path / "a.gguf", {"w": normal()}), b) == {"w": False}


def test_two_schemes_add_their_errors_and_one_scheme_explains_nothing(tmp_path):
    a = as_gguf(tmp_path / "a.gguf", {"w": normal()}, Type.Q4_0)
    assert judged(a, as_gguf(tmp_path / "b.gguf", {"w": normal()}, Type.Q4_1)) == {"w": True}
    tuned = as_gguf(tmp_path / "c.gguf", {"w": normal() + normal(1) / 100}, Type.Q4_0)
    assert judged(a, tuned) == {"w": None}
    assert not ckptscope.diff(a, tuned, allow=["quantization"]).ok


def test_a_scheme_with_no_known_error_is_not_judged(tmp_path, run):
    a = as_gguf(tmp_path / "a.gguf", {"w": normal()})
    b = as_gguf(tmp_path / "b.gguf", {"w": normal()}, Type.TQ2_0)
    outcome = run("diff", a, b, "--allow", "quantization")
    assert outcome.code == 1
    assert "not known" in outcome.out


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_bitsandbytes(kind, tmp_path):
    weight = torch.from_numpy(with_outliers())
    codes, state = quantize_4bit(weight, quant_type=kind, compress_statistics=True)
    parts = {f"fc.weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    b = safetensors_file(tmp_path / "b.safetensors", {"fc.weight": codes, **parts})
    for factor, is_as_expected in ((1, True), (3, False)):
        a = safetensors_file(tmp_path / "a.safetensors", {"fc.weight": weight * factor})
        assert judged(a, b) == {"fc.weight": is_as_expected}


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("reduce_range", [False, True])
def test_onnx_runtimes_integers_with_an_outlier(per_channel, reduce_range, tmp_path):
    layer = torch.nn.Linear(512, 32, bias=False)
    layer.weight.data = torch.from_numpy(normal())
    layer.weight.data[:, 7] = 1.5
    export(layer, torch.ones(1, 2, 512), tmp_path / "a.onnx", dynamo=False)
    a, b = tmp_path / "a.onnx", tmp_path / "b.onnx"
    quantize_dynamic(onnx.load(a), b, per_channel=per_channel, reduce_range=reduce_range)
    found = ckptscope.diff(a, b)
    (pair,) = found.pairs
    assert pair.rel_l2 > 0.04  # several times that of normal values
    assert pair.is_as_expected
    assert set(found.errors_in_b) <= {tensor.label for tensor in ckptscope.read_manifest(b).tensors}


def test_the_expected_error_is_said_and_can_be_allowed(run):
    sides = FIXTURES / "llm", FIXTURES / "llm.gguf"
    outcome = run("diff", *sides)
    assert outcome.code == 1
    assert "the error is as expected of the scheme in all" in outcome.out
    allowed = run("diff", *sides, "--allow", "quantization")
    assert allowed.code == 0
    assert "equivalent: " in allowed.out
    assert "quantized as expected" in allowed.out


def four_bit_codes(values):
    """Round to symmetric int4 in groups of 64, and return the unsigned codes and the scales."""
    groups = torch.from_numpy(values).unflatten(1, (-1, 64))
    scales = groups.abs().amax(-1, keepdim=True) / 7.5
    codes = (groups / scales).round().clamp(-8, 7).flatten(1) + 8
    return codes.long(), scales.squeeze(-1)


def words_of(codes):
    shifted = codes.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)
    return shifted.sum(-1).int()


def as_compressed_tensors(codes, scales):
    shape = torch.tensor(codes.shape)
    return {"weight_packed": words_of(codes), "weight_scale": scales, "weight_shape": shape}


def as_gptq(codes, scales):
    zeros = words_of(torch.full(scales.T.shape, 7))
    return {"qweight": words_of(codes).T, "qzeros": zeros, "scales": scales.T}


def with_lost_rows(values):
    codes, scales = four_bit_codes(values)
    codes[::20] = 8
    return codes, scales


DAMAGES = {
    "none": four_bit_codes,
    "lost rows": with_lost_rows,
    "wrong scales": lambda values: four_bit_codes(values * 1.25),
    "spread errors": lambda values: four_bit_codes(values + normal(1, values.shape) / 5),
}


@pytest.mark.parametrize(
    ("layout", "damage", "is_as_expected"),
    [
        (as_gptq, "none", True),
        (as_gptq, "lost rows", False),
        (as_gptq, "wrong scales", False),
        (as_gptq, "spread errors", True),
        (as_compressed_tensors, "none", True),
        (as_compressed_tensors, "lost rows", False),
        (as_compressed_tensors, "wrong scales", False),
        (as_compressed_tensors, "spread errors", None),
    ],
)
def test_only_gptq_may_have_more_error_than_rounding(layout, damage, is_as_expected, tmp_path):
    original = normal(shape=(128, 512))
    a = safetensors_file(tmp_path / "a.safetensors", {"fc.weight": torch.from_numpy(original)})
    parts = layout(*DAMAGES[damage](original))
    b = safetensors_file(
        tmp_path / "b.safetensors",
        {f"fc.{name}": part.contiguous() for name, part in parts.items()},
    )
    found = ckptscope.diff(a, b, allow=["quantization"])
    assert [pair.is_as_expected for pair in found.pairs] == [is_as_expected]
    assert found.ok is bool(is_as_expected)
    assert ("quantization-error" in found.cause_codes) is not found.ok
    assert set(found.errors_in_b) <= {tensor.label for tensor in ckptscope.read_manifest(b).tensors}


class TestAQuantizedMerge:
    """The update is far smaller than the rounding, so each tensor's error alone proves nothing."""

    @pytest.fixture
    def diff_of_merge(self, tmp_path):
        def diff(strengths, size=0.05):
            random = np.random.default_rng(1)
            base = {f"{name}.weight": normal(seed, (256, 512)) for seed, name in enumerate("qvo")}
            halves, merged = {}, dict(base)
            for name, strength in zip("qv", strengths, strict=True):
                down = random.standard_normal((4, 512), np.float32) / 100 * size
                up = random.standard_normal((256, 4), np.float32)
                halves[f"base_model.model.{name}.lora_A.weight"] = torch.from_numpy(down)
                halves[f"base_model.model.{name}.lora_B.weight"] = torch.from_numpy(up)
                merged[f"{name}.weight"] = base[f"{name}.weight"] + strength * (up @ down)
            lora = safetensors_file(tmp_path / "lora/adapter_model.safetensors", halves).parent
            config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q", "v"]}
            (lora / "adapter_config.json").write_text(json.dumps(config))
            tensors = {name: torch.from_numpy(array) for name, array in base.items()}
            a = safetensors_file(tmp_path / "a.safetensors", tensors)
            b = as_gguf(tmp_path / "b.gguf", merged, Type.Q4_0)
            return ckptscope.diff(a, b, adapter=lora, allow=["quantization"])

        return diff

    def test_a_sound_one_is_equivalent(self, diff_of_merge):
        comparison = diff_of_merge([1, 1])
        assert comparison.verdict == "equivalent"
        assert comparison.adapter.answer == "B is A + the adapter, quantized to Q4_0"
        assert "merge" not in comparison.cause_codes

    @pytest.mark.parametrize("strengths", [(0, 0), (1, 0), (0.5, 0.5), (2, 2)])
    def test_another_strength_is_different(self, diff_of_merge, strengths):
        assert diff_of_merge(strengths).verdict == "different"

    @pytest.mark.parametrize("strength", [0, 1])
    def test_an_update_that_rounding_hides_is_not_said_to_be_there(self, diff_of_merge, strength):
        comparison = diff_of_merge([strength, strength], size=1e-4)
        assert comparison.verdict == "different"
        assert "too small" in comparison.adapter.answer
