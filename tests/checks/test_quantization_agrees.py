"""A config's quantization against its weights. The loader is the oracle where it is installed."""

import json
import shutil

import diffusers
import pytest
import torch
import transformers
from builders import FIXTURES, safetensors_file
from invariants import faults
from models import edit_json, edit_tensors, gpt2, llama, saved, tiny
from safetensors.torch import load_file

import ckptscope
from ckptscope.architectures import tables
from ckptscope.checks.loading.quantization.quantizer import float_layers

MISMATCH = ("quantization-agrees", "quantization-mismatch")
WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32], "activation_scheme": "dynamic"}


def checked(folder):
    (result,) = ckptscope.check(folder, quick=True).checkpoints
    return result


def sole_message(folder):
    (fault,) = checked(folder).faults
    assert (fault.rule, fault.code) == MISMATCH
    return fault.message


def runs(folder):
    """Whether transformers loads a model with no tensor missing or left over, and can run it."""
    try:
        auto = transformers.AutoModelForCausalLM
        model, report = auto.from_pretrained(folder, output_loading_info=True)
        model(torch.tensor([[3, 4]]))
    except Exception:
        return False
    return not any(report.values())


def stated(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def restated(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", quantization_config=stated(source) | changes)
    return folder


def with_bitsandbytes(model, folder, **options):
    floats = saved(model, folder / "floats")
    config = transformers.BitsAndBytesConfig(**options)
    return saved(type(model).from_pretrained(floats, quantization_config=config), folder / "model")


def repacked(model, folder, options, parts_of):
    """Save a model, with the tensors that `parts_of` gives in place of each layer's matrices."""
    tensors = {}
    for name, tensor in load_file(saved(model, folder) / "model.safetensors").items():
        is_router = name.endswith(("gate.weight", "router.weight"))
        if ".layers." in name and tensor.ndim > 1 and not is_router:
            tensors |= parts_of(name, tensor) or {name: tensor}
        else:
            tensors[name] = tensor
    safetensors_file(folder / "model.safetensors", tensors, {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=options)
    return folder


def words(*shape):
    return torch.ones(shape, dtype=torch.int32)


def awq_parts(name, weight):
    (outputs, inputs), module = weight.shape, name.removesuffix("weight")
    return {
        f"{module}qweight": words(inputs, outputs // 8),
        f"{module}qzeros": words(inputs // 32, outputs // 8),
        f"{module}scales": torch.ones(inputs // 32, outputs).half(),
    }


def gptq_parts(name, weight):
    (outputs, inputs), module = weight.shape, name.removesuffix("weight")
    return awq_parts(name, weight) | {
        f"{module}qweight": words(inputs // 8, outputs),
        f"{module}g_idx": torch.arange(inputs, dtype=torch.int32) // 32,
    }


def fp8_parts(name, weight):
    grid = (*weight.shape[:-2], weight.shape[-2] // 32, weight.shape[-1] // 32)
    return {name: weight.to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(grid)}


def mxfp4_parts(name, weight):
    if weight.ndim != 3:
        return None
    groups = (weight.shape[0], weight.shape[2], weight.shape[1] // 32)
    return {
        f"{name}_blocks": torch.ones(*groups, 16, dtype=torch.uint8),
        f"{name}_scales": torch.full(groups, 120, dtype=torch.uint8),
    }


def mixtral():
    return tiny("MixtralForCausalLM", **WIDE, num_local_experts=2)


@pytest.fixture(scope="module", params=["load_in_4bit", "load_in_8bit"])
def bitsandbytes(request, tmp_path_factory):
    return with_bitsandbytes(llama(**WIDE), tmp_path_factory.mktemp("bnb"), **{request.param: True})


def test_the_float_layers_are_those_of_the_tables_releases():
    releases = [tables.release("transformers"), tables.release("diffusers")]
    assert float_layers()["releases"] == releases, "run `python scripts/make_float_layers.py`"


def test_a_sound_bitsandbytes_model_loads(bitsandbytes):
    assert runs(bitsandbytes)
    assert checked(bitsandbytes).loads is True


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"llm_int8_skip_modules": ["lm_head", "q_proj"]}, "leaves out 1 weight (model.layers.0"),
        ({"llm_int8_skip_modules": []}, "covers 1 weight (lm_head.weight) that is not quantized"),
        ({"load_in_4bit": False, "load_in_8bit": False, "quant_method": "fp8"}, "is for fp8"),
        ({"load_in_4bit": False, "load_in_8bit": False, "quant_method": None}, "no quant_method"),
    ],
)
def test_a_misdescribed_bitsandbytes_model(bitsandbytes, tmp_path, changes, cause):
    folder = restated(bitsandbytes, tmp_path, **changes)
    assert not runs(folder)
    assert checked(folder).loads is False
    assert cause in sole_message(folder)


def test_the_other_width_of_bitsandbytes(bitsandbytes, tmp_path):
    has_four = stated(bitsandbytes)["load_in_4bit"]
    folder = restated(bitsandbytes, tmp_path, load_in_4bit=not has_four, load_in_8bit=has_four)
    assert not runs(folder)
    assert f"the weights fit load_in_{4 if has_four else 8}bit = true" in sole_message(folder)


def test_unannounced_quantization(bitsandbytes, tmp_path):
    edit_json(restated(bitsandbytes, tmp_path) / "config.json", quantization_config=None)
    assert not runs(tmp_path)
    assert "7 weights are quantized" in sole_message(tmp_path)


def test_a_stale_config_over_floats(bitsandbytes, tmp_path):
    edit_json(saved(llama(), tmp_path) / "config.json", quantization_config=stated(bitsandbytes))
    assert not runs(tmp_path)
    assert "no weight is quantized" in sole_message(tmp_path)


def test_a_tied_head_that_the_list_forgets(tmp_path):
    sound = with_bitsandbytes(llama(**WIDE, tie_word_embeddings=True), tmp_path, load_in_4bit=True)
    assert checked(sound).loads is True
    folder = restated(sound, tmp_path / "other", llm_int8_skip_modules=[])
    assert not runs(folder)
    assert "lm_head.weight" in sole_message(folder)


def test_a_lost_tensor_is_still_found(bitsandbytes, tmp_path):
    weights = restated(bitsandbytes, tmp_path) / "model.safetensors"
    edit_tensors(weights, lambda tensors: tensors.pop("model.norm.weight"))
    assert faults(tmp_path, quick=True) == {("tensors-fit", "missing-weights")}


def t5():
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=96, **sizes))


@pytest.mark.parametrize("build", [gpt2, t5, mixtral, lambda: tiny("BertForMaskedLM")])
def test_what_bitsandbytes_saves_of_other_classes_loads(tmp_path, build):
    result = checked(with_bitsandbytes(build(), tmp_path, load_in_4bit=True))
    assert (result.loads, result.faults) == (True, [])


def test_a_class_with_linear_layers_of_its_own_is_no_false_alarm(tmp_path):
    folder = with_bitsandbytes(tiny("FalconForCausalLM"), tmp_path, load_in_4bit=True)
    assert not checked(folder).faults


def test_bitsandbytes_in_diffusers(tmp_path, monkeypatch):
    # diffusers insists on a GPU, though bitsandbytes itself needs none.
    quantizer = diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(quantizer, "update_device_map", lambda *_: {"": "cpu"})
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    flux = diffusers.FluxTransformer2DModel
    floats = saved(flux(num_layers=1, num_single_layers=1, **sizes), tmp_path / "floats")
    config = diffusers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["proj_out"])
    folder = saved(flux.from_pretrained(floats, quantization_config=config), tmp_path / "model")
    assert not any(flux.from_pretrained(folder, output_loading_info=True)[1].values())
    assert checked(folder).loads is True

    other = restated(folder, tmp_path / "other", llm_int8_skip_modules=["proj_out", "to_q"])
    with pytest.raises(ValueError, match="to_q"):
        flux.from_pretrained(other)
    assert "to_q.weight" in sole_message(other)


@pytest.mark.parametrize("name", ["int4", "int8", "fp8-with-cache", "nvfp4"])
def test_a_sound_compressed_model_loads(name):
    result = checked(FIXTURES / "compressed_models" / name)
    assert (result.loads, result.faults) == (True, [])


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("int4", {"num_bits": 8}, "fit num_bits = 4, and its quantization_config has 8"),
        ("int4", {"group_size": 32}, "fit group_size = 16"),
        ("int4", {"symmetric": True}, "fit symmetric = false"),
        ("int8", {"strategy": "tensor"}, 'fit strategy = "channel"'),
        ("int8", {"type": "float"}, 'fit type = "int"'),
    ],
)
def test_a_wrong_setting_of_a_group(tmp_path, name, changes, cause):
    source = FIXTURES / "compressed_models" / name
    groups = stated(source)["config_groups"]
    groups["group_0"]["weights"] |= changes
    assert cause in sole_message(restated(source, tmp_path, config_groups=groups))


@pytest.mark.parametrize(
    ("ignore", "cause"), [([], "covers 1 weight"), (["lm_head", "re:.*mlp.*"], "leaves out 3")]
)
def test_a_wrong_ignore(tmp_path, ignore, cause):
    folder = restated(FIXTURES / "compressed_models/int8", tmp_path, ignore=ignore)
    assert cause in sole_message(folder)


def test_packed_layers_in_a_class_that_reads_their_weight_are_not_said_to_load():
    result = checked(FIXTURES / "compressed_models/int4-t5")
    assert (result.loads, result.faults) == (None, [])


def test_lost_cache_scales_are_not_said_to_load(tmp_path):
    weights = restated(FIXTURES / "compressed_models/fp8-with-cache", tmp_path)
    lost = "model.layers.0.self_attn.k_scale"
    edit_tensors(weights / "model.safetensors", lambda tensors: tensors.pop(lost))
    assert checked(tmp_path).loads is None


@pytest.mark.parametrize("build", [lambda: llama(**WIDE), mixtral])
def test_fp8_blocks_load(tmp_path, build):
    folder = repacked(build(), tmp_path, FP8, fp8_parts)
    assert runs(folder)
    assert checked(folder).loads is True


def test_a_conv1d_that_keeps_its_axes_is_no_false_alarm(tmp_path):
    def quantize(tensors):
        name = "transformer.h.0.attn.c_attn.weight"
        tensors |= fp8_parts(name, tensors[name])

    edit_tensors(saved(gpt2(), tmp_path) / "model.safetensors", quantize)
    edit_json(tmp_path / "config.json", quantization_config=FP8)
    assert runs(tmp_path)
    assert not checked(tmp_path).faults


def test_what_only_a_gpu_refuses_fails_without_an_answer(tmp_path):
    options = FP8 | {"weight_block_size": [128, 128]}
    folder = repacked(llama(**WIDE), tmp_path, options, fp8_parts)
    assert runs(folder)
    assert "fit weight_block_size = [32, 32]" in sole_message(folder)
    assert checked(folder).loads is None


def test_a_lost_expert_is_still_found(tmp_path):
    def lose(tensors):
        for name in [name for name in tensors if ".experts.1.w2." in name]:
            del tensors[name]

    edit_tensors(repacked(mixtral(), tmp_path, FP8, fp8_parts) / "model.safetensors", lose)
    assert faults(tmp_path, quick=True) == {("tensors-fit", "missing-weights")}


def gpt_oss():
    return tiny("GptOssForCausalLM", **WIDE, num_local_experts=2, num_experts_per_tok=2)


def test_gpt_oss_in_mxfp4_loads(tmp_path):
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    options = {"quant_method": "mxfp4", "modules_to_not_convert": spared}
    folder = repacked(gpt_oss(), tmp_path, options, mxfp4_parts)
    assert runs(folder)
    assert checked(folder).loads is True


@pytest.mark.parametrize("build", [lambda: llama(**WIDE), mixtral])
@pytest.mark.parametrize(("options", "parts"), [(GPTQ, gptq_parts), (AWQ, awq_parts)])
def test_gptq_and_awq_pass_without_an_answer(tmp_path, build, options, parts):
    result = checked(repacked(build(), tmp_path, options, parts))
    assert (result.loads, result.faults) == (None, [])


@pytest.mark.parametrize(
    ("options", "parts", "cause"),
    [
        (GPTQ | {"bits": 8}, gptq_parts, "fit bits = 4"),
        (GPTQ | {"group_size": 128}, gptq_parts, "fit group_size = 32"),
        (GPTQ | {"modules_in_block_to_quantize": [["q_proj"]]}, gptq_parts, "leaves out 6"),
        (GPTQ, awq_parts, 'fit quant_method = "awq"'),
        (AWQ | {"bits": 8}, awq_parts, "fit bits = 4"),
        (AWQ | {"modules_to_not_convert": ["down_proj"]}, awq_parts, "leaves out 1"),
        (AWQ, gptq_parts, 'fit quant_method = "gptq"'),
    ],
)
def test_misdescribed_gptq_and_awq(tmp_path, options, parts, cause):
    assert cause in sole_message(repacked(llama(**WIDE), tmp_path, options, parts))


def test_experts_that_a_quantizer_stores_one_by_one_are_no_false_alarm(tmp_path):
    def parts(name, weight):
        if weight.ndim == 2:
            return awq_parts(name, weight)
        module, _, own = name.rpartition(".")
        names = [f"{module}.{number}.{own}.weight" for number in range(len(weight))]
        each = [awq_parts(*pair) for pair in zip(names, weight.mT, strict=True)]
        return {key: value for tensors in each for key, value in tensors.items()}

    sizes = {"num_local_experts": 2, "intermediate_size_mlp": 64, "head_dim": 16}
    result = checked(repacked(tiny("Llama4ForCausalLM", **WIDE, **sizes), tmp_path, AWQ, parts))
    assert (result.loads, result.faults) == (None, [])


def test_settings_for_another_loader_are_no_false_alarm(tmp_path):
    repacked(llama(**WIDE), tmp_path, None, gptq_parts)
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ))
    result = checked(tmp_path)
    assert (result.loads, result.faults) == (None, [])


def test_a_plain_cast_to_fp8_loads(tmp_path):
    repacked(llama(), tmp_path, None, lambda name, own: {name: own.to(torch.float8_e4m3fn)})
    assert runs(tmp_path)
    assert checked(tmp_path).loads is True


@pytest.mark.parametrize("value", [None, "x", "(", 0, -1, 2.5, True, [], [[1]], ["("], {"a": 1}])
def test_any_json_in_the_settings_gets_an_answer(tmp_path, value):
    source = FIXTURES / "compressed_models/int4"
    keys = ["bits", "group_size", "weight_block_size", "modules_to_not_convert", "quant_method"]
    configs = [value, *(own | {key: value} for own in (GPTQ, AWQ, FP8) for key in keys)]
    configs += [stated(source) | {key: value} for key in stated(source)]
    for key in stated(source)["config_groups"]["group_0"]["weights"]:
        configs.append(stated(source))
        configs[-1]["config_groups"]["group_0"]["weights"][key] = value
    restated(source, tmp_path)
    for config in configs:
        edit_json(tmp_path / "config.json", quantization_config=config)
        assert not ckptscope.check(tmp_path, quick=True).failures


@pytest.fixture
def mlx(tmp_path):
    def parts(name, weight):
        (outputs, inputs), module = weight.shape, name.removesuffix("weight")
        groups = {module + own: torch.ones(outputs, inputs // 32) for own in ("scales", "biases")}
        return {name: words(outputs, inputs // 8).view(torch.uint32), **groups}

    weights = repacked(llama(**WIDE), tmp_path, None, parts) / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(weights).items()}
    safetensors_file(weights, tensors, {"format": "mlx"})
    return tmp_path


@pytest.mark.parametrize(
    ("entry", "is_sound"),
    [({"bits": 4, "group_size": 32}, True), ({"bits": 4, "group_size": 64}, False), (None, False)],
)
def test_an_mlx_config_against_its_packing(mlx, entry, is_sound):
    edit_json(mlx / "config.json", quantization=entry)
    expected = set() if is_sound else {("mlx-packing", "quantization-mismatch")}
    assert faults(mlx, quick=True) == expected
