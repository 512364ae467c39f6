"""A config and its weights against their class: no false alarm, and each cause named once."""

import json
import shutil

import diffusers
import models
import pytest
import torch
import transformers
from invariants import faults, rules
from models import LLAMA, edit_json, edit_tensors, llama, saved, trained
from transformers.models.auto import modeling_auto

import ckptscope
from ckptscope.model.training.optimizers import Optimizer, parameters_among, state_names

SMALL = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "encoder_layers": 2,
    "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "d_ff": 48,
    "encoder_attention_heads": 4, "decoder_attention_heads": 4, "num_decoder_layers": 2,
    "moe_intermediate_size": 16, "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4,
    "num_experts_per_tok": 2, "embedding_size": 32, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "decoder_start_token_id": 0, "max_position_embeddings": 64,
}  # fmt: skip
FAMILIES = {
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForMaskedLM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}


def tiny(model_type, auto):
    """None for an architecture that these sizes don't suit, or leave large."""
    try:
        usual = transformers.AutoConfig.for_model(model_type)
        sizes = {
            key: value
            for key, value in SMALL.items()
            if type(getattr(usual, key, None)) is int
            or (key == "eos_token_id" and getattr(usual, key, None))
        }
        config = transformers.AutoConfig.for_model(model_type, **sizes)
        with torch.device("meta"):
            is_tiny = (
                not config.sub_configs and auto.from_config(config).num_parameters() < 3_000_000
            )
        return auto.from_config(config) if is_tiny else None
    except Exception:
        return None


MISSING = {("tensors-fit", "missing-weights")}
MISSHAPEN = {("tensors-fit", "config-mismatch")}
REFUSED = {("config-accepted", "invalid-config")}


def checked(folder, **options):
    (result,) = ckptscope.check(folder, **options).checkpoints
    return result


def sole_fault(folder):
    result = checked(folder, quick=True)
    (fault,) = result.faults
    assert result.loads is False
    return fault


def loader_objects(folder, auto=transformers.AutoModelForCausalLM):
    try:
        _, report = auto.from_pretrained(folder, output_loading_info=True)
    except Exception:
        return True
    return bool(report["missing_keys"])


@pytest.fixture(scope="module")
def architectures(tmp_path_factory):
    """Each model's folder, its config, and its parameters in their order."""
    root, found = tmp_path_factory.mktemp("architectures"), {}
    for auto, model_types in FAMILIES.items():
        for model_type in model_types:
            if model_type not in found and (model := tiny(model_type, auto)):
                found[model_type] = (
                    saved(model, root / model_type),
                    model.config,
                    [(name, tuple(item.shape)) for name, item in model.named_parameters()],
                )
    return found


def test_no_false_alarm(architectures):
    assert len(architectures) >= 100
    assert {
        name: found
        for name, (folder, *_) in architectures.items()
        if (found := faults(folder, quick=True))
    } == {}


def test_nine_of_ten_are_known_to_load(architectures):
    answers = [checked(folder, quick=True).loads for folder, *_ in architectures.values()]
    assert answers.count(True) >= 0.9 * len(answers)


@pytest.mark.parametrize("setting", ["num_hidden_layers", "vocab_size"])
def test_a_wrong_count_is_caught_in_nine_of_ten(architectures, tmp_path, setting):
    caught = []
    for name, (folder, config, _) in architectures.items():
        key = config.attribute_map.get(setting, setting)
        if type(value := json.loads((folder / "config.json").read_text()).get(key)) is int:
            edit_json(shutil.copytree(folder, tmp_path / name) / "config.json", **{key: value + 3})
            caught.append(checked(tmp_path / name, quick=True).loads is False)
    assert sum(caught) >= 0.9 * len(caught) >= 90


@pytest.fixture
def folder(tmp_path):
    return saved(llama(num_hidden_layers=3), tmp_path / "model")


def test_the_first_line_names_the_release_and_the_class(folder, run):
    first_line = run("check", folder).out.partition("\n")[0]
    assert first_line.endswith("loads in transformers 5.27 as LlamaForCausalLM")


@pytest.mark.parametrize(
    ("key", "value", "fitting", "expected"),
    [
        ("num_hidden_layers", 4, "3", MISSING),
        ("attention_bias", True, "false", MISSING),
        ("vocab_size", 95, "96", MISSHAPEN),
        ("hidden_size", 64, "32", MISSHAPEN),
        ("intermediate_size", 64, "48", MISSHAPEN),
        ("num_attention_heads", 8, "4", MISSHAPEN),
        ("num_attention_heads", 2, "4", MISSHAPEN),
        ("num_key_value_heads", 4, "2", MISSHAPEN),
        ("head_dim", 16, "8", MISSHAPEN),
    ],
    ids=str,
)
def test_the_one_setting_that_is_wrong_is_named(folder, key, value, fitting, expected):
    edit_json(folder / "config.json", **{key: value})
    assert loader_objects(folder)
    assert faults(folder) == expected
    stated = json.dumps(value)
    assert f"fit {key} = {fitting}, and config.json has {stated}:" in sole_fault(folder).message


def without_key(folder, key):
    config = json.loads((folder / "config.json").read_text())
    del config[key]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("num_key_value_heads", "= 2, and config.json leaves it out, which makes it 4"),
        ("tie_word_embeddings", "= true, and config.json leaves it out, which makes it false"),
    ],
)
def test_a_lost_setting_takes_the_default_of_its_class(tmp_path, key, words):
    without_key(saved(llama(tie_word_embeddings=True), tmp_path), key)
    assert loader_objects(tmp_path)
    assert f"{key} {words}" in sole_fault(tmp_path).message


def test_a_default_is_no_formula(tmp_path):
    """Google's Gemma 3 12B leaves out a head size that isn't the width over the heads."""
    without_key(saved(models.tiny("Gemma3ForCausalLM"), tmp_path), "head_dim")
    assert not loader_objects(tmp_path)
    assert checked(tmp_path).loads is True


def test_a_config_that_leaves_out_layers_fails_though_it_loads(folder):
    edit_json(folder / "config.json", num_hidden_layers=1)
    assert not loader_objects(folder)
    result = checked(folder)
    assert (result.verdict, result.loads) == ("fail", True)
    assert "model.layers.{1..2}.* is not used" in result.faults[0].message


def test_layers_that_predict_further_tokens_are_a_note(folder):
    edit_json(folder / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    assert not faults(folder)
    assert ("tensors-fit", "unused-weights") in rules(checked(folder).manifest, "note")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_hidden_layers": 3.0}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"vocab_size": None}, "vocab_size"),
        ({"hidden_act": "no such function"}, "hidden_act"),
        ({"pad_token_id": -97}, "pad_token_id"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
    ],
    ids=str,
)
def test_a_config_that_the_class_refuses(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    assert loader_objects(folder)
    assert faults(folder) == REFUSED
    assert named in sole_fault(folder).message


def remove(folder, word):
    """Remove each tensor that has the word in its name."""

    def change(tensors):
        for name in list(tensors):
            if word in name:
                del tensors[name]

    edit_tensors(folder / "model.safetensors", change)


def rename(folder, new_name):
    def change(tensors):
        tensors.update({new_name(name): tensors.pop(name) for name in list(tensors)})

    edit_tensors(folder / "model.safetensors", change)


@pytest.mark.parametrize(
    ("word", "label"),
    [
        ("lm_head", "lm_head.weight"),
        ("up_proj", "model.layers.{0..2}.mlp.up_proj.weight"),
        ("1.mlp.up_proj", "model.layers.1.mlp.up_proj.weight"),
        ("1.mlp", "model.layers.1.mlp.*"),
        ("embed_tokens", "model.embed_tokens.weight"),
        ("model.norm", "model.norm.weight"),
    ],
)
def test_lost_tensors(folder, word, label):
    remove(folder, word)
    assert loader_objects(folder)
    assert faults(folder) == MISSING
    assert f"{label} is missing" in sole_fault(folder).message


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("model.embed_tokens.weight", torch.flatten, "FSDP"),
        ("model.layers.1.mlp.up_proj.weight", torch.t, "transposed"),
    ],
)
def test_misshapen_tensors(folder, name, change, cause):
    path = folder / "model.safetensors"
    edit_tensors(path, lambda tensors: tensors.update({name: change(tensors[name])}))
    assert loader_objects(folder)
    assert faults(folder) == MISSHAPEN
    assert cause in sole_fault(folder).message


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "base_model.model.", "net.lm."])
def test_a_prefix_is_the_one_cause(folder, prefix):
    rename(folder, lambda name: prefix + name)
    assert loader_objects(folder)
    assert f"every name starts with `{prefix}`" in sole_fault(folder).message
    assert not {"wrapper-prefix", "unused-weights"} & {
        code for _, code in rules(checked(folder).manifest)
    }


def test_a_prefix_hides_no_other_fault(folder):
    remove(folder, "up_proj")
    rename(folder, lambda name: f"module.{name}")
    prefix, missing = (fault.message for fault in checked(folder).faults)
    assert "`module.`" in prefix
    assert "up_proj.weight is missing" in missing


def test_a_wrapper_inside_the_names(folder):
    rename(folder, lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."))
    assert "activation checkpointing" in sole_fault(folder).message


def test_a_lora_that_was_saved_unmerged(tmp_path):
    saved(trained(llama()).base_model.model, tmp_path)
    assert loader_objects(tmp_path)
    assert "LoRA unmerged" in sole_fault(tmp_path).message


def test_names_may_lack_the_prefix_of_the_base_model(tmp_path):
    rename(saved(models.gpt2(), tmp_path), lambda name: name.removeprefix("transformer."))
    assert not loader_objects(tmp_path)
    assert checked(tmp_path).loads is True


def test_a_base_model_s_lost_tensor_has_the_prefix_that_the_others_have(folder):
    edit_json(folder / "config.json", architectures=["LlamaModel"])
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop("model.norm.weight"))
    (error,) = [item for item in checked(folder).manifest.findings if item.severity == "error"]
    assert error.tensors == ("model.norm.weight",)


def test_a_buffer_of_zeros_is_no_zeroed_weight(tmp_path):
    model = tiny("ibert", transformers.AutoModelForMaskedLM)
    assert not faults(saved(model, tmp_path))


def test_queries_may_be_wider_than_the_model(tmp_path):
    assert checked(saved(llama(head_dim=24), tmp_path)).loads is True


def test_the_right_number_of_layers_with_a_gap(folder):
    rename(folder, lambda name: name.replace("layers.2.", "layers.3."))
    assert "model.layers.2.* is missing" in sole_fault(folder).message


def test_a_key_that_the_class_ignores_changes_nothing(folder):
    edit_json(folder / "config.json", decoder_layers=7, kv_lora_rank=4)
    assert checked(folder).loads is True


def test_a_lost_decoder(tmp_path):
    remove(saved(tiny("bart", transformers.AutoModelForSeq2SeqLM), tmp_path), "decoder")
    assert "model.decoder.* is missing" in sole_fault(tmp_path).message


@pytest.fixture
def headless(tmp_path):
    saved(models.tiny("BertModel"), tmp_path)
    edit_json(tmp_path / "config.json", architectures=["BertForSequenceClassification"])
    return tmp_path


def test_a_config_that_names_a_head_which_the_weights_lack(headless):
    assert "the weights fit BertModel" in sole_fault(headless).message


def test_sentence_transformers_needs_no_head(headless):
    (headless / "1_Pooling").mkdir()
    (headless / "1_Pooling/config.json").write_text('{"embedding_dimension": 32}')
    modules = [
        {"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    (headless / "modules.json").write_text(json.dumps(modules))
    assert checked(headless).to_json()["loads_as"] == "BertModel"


def test_a_base_model_without_a_pooler_is_no_fault_and_is_not_said_to_load(tmp_path):
    remove(saved(models.tiny("BertModel"), tmp_path), "pooler")
    result = checked(tmp_path)
    assert (result.verdict, result.loads) == ("pass", None)


def test_a_classifier_needs_its_pooler(tmp_path):
    remove(saved(models.tiny("BertForSequenceClassification"), tmp_path), "pooler")
    assert faults(tmp_path) == MISSING


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["OwnModel"]},
        {"auto_map": {"AutoModel": "someone/model--modeling.OwnModel"}},
        {"model_type": "novel"},
    ],
    ids=str,
)
def test_weights_for_other_code_are_not_held_against_the_class(folder, changes):
    remove(folder, "up_proj")
    edit_json(folder / "config.json", **changes)
    result = checked(folder)
    assert (result.verdict, result.loads) == ("pass", None)
    assert checked(folder, loader="transformers").verdict == "unverified"


@pytest.fixture
def experts(tmp_path):
    return saved(models.tiny("MixtralForCausalLM", num_local_experts=4), tmp_path)


@pytest.mark.parametrize("count", [3, 8])
def test_a_wrong_count_of_experts(experts, count):
    edit_json(experts / "config.json", num_local_experts=count)
    assert loader_objects(experts)
    assert "the weights fit num_local_experts = 4" in sole_fault(experts).message


def test_a_lost_expert_has_the_name_that_it_had_on_disk(experts):
    remove(experts, "1.block_sparse_moe.experts.2.w3")
    assert loader_objects(experts)
    assert sole_fault(experts).tensors == ("model.layers.1.block_sparse_moe.experts.2.w3.weight",)


def test_a_part_of_a_multimodal_model(tmp_path):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 4,
    }
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision),
        text_config=transformers.LlamaConfig(**LLAMA),
        image_token_index=5,
    )
    folder = saved(transformers.LlavaForConditionalGeneration(config), tmp_path)
    assert checked(folder).loads is True
    edit_json(
        folder / "config.json",
        vision_config=config.vision_config.to_dict() | {"intermediate_size": 8},
    )
    assert "the weights fit vision_config.intermediate_size = 24" in sole_fault(folder).message


def test_a_model_of_diffusers(tmp_path):
    diffusers.AutoencoderKL(block_out_channels=[32]).save_pretrained(tmp_path)
    assert checked(tmp_path).to_json()["loads_as"] == "AutoencoderKL"
    edit_json(tmp_path / "config.json", latent_channels=16)
    with pytest.raises(ValueError, match="expected shape"):
        diffusers.AutoencoderKL.from_pretrained(tmp_path)
    assert "the weights fit latent_channels = 4" in sole_fault(tmp_path).message


@pytest.mark.hub
@pytest.mark.parametrize(
    "repo",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai/whisper-tiny",
        "google-t5/t5-small",
        "microsoft/resnet-50",
    ],
)
def test_published_models_load(published, repo):
    assert not faults(published(repo).parent)
    assert checked(published(repo), quick=True).loads is True


def test_optimizer_state_is_never_named_after_the_wrong_parameter(architectures):
    wrong, named = [], 0
    for model_type, (folder, _, parameters) in architectures.items():
        slots = {
            n: {"exp_avg": ckptscope.Tensor(name, "float32", shape)}
            for n, (name, shape) in enumerate(parameters)
        }
        stored = parameters_among(ckptscope.read_manifest(folder).tensors)
        names = state_names([Optimizer(slots, [{"params": list(slots)}])], stored, in_order=False)
        known = {tensor.name for tensor in stored}
        named += len(names)
        wrong += [
            (model_type, name)
            for name in known & names.keys()
            if names[name] != f"exp_avg of {name}"
        ]
    assert wrong == []
    assert named > 1000


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("bart", {"decoder_ffn_dim": 64}),
        ("gpt2", {"n_positions": 32}),
        ("phi3", {"intermediate_size": 96}),
    ],
)
def test_sizes_of_other_architectures(tmp_path, model_type, changes):
    auto = (
        transformers.AutoModelForSeq2SeqLM
        if model_type == "bart"
        else transformers.AutoModelForCausalLM
    )
    edit_json(saved(tiny(model_type, auto), tmp_path) / "config.json", **changes)
    assert faults(tmp_path) == MISSHAPEN
    assert f"the weights fit {next(iter(changes))} = " in sole_fault(tmp_path).message


@pytest.mark.parametrize("model_type", ["moshi", "siglip", "decision_transformer", "csm"])
def test_no_false_alarm_at_full_size(tmp_path, model_type):
    """These are unusual only with their default settings, so the files are sparse."""
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        tensors = transformers.AutoModel.from_config(config).state_dict()
    header, end = {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + 2 * tensor.numel()]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    config.save_pretrained(tmp_path)
    assert faults(tmp_path, quick=True) == set()
