"""A config against its weights: no false alarm on sound models, and each planted fault caught."""

import json
import shutil

import pytest
import torch
import transformers
from builders import gguf_file
from invariants import faults, rules
from models import LLAMA, edit_json, edit_tensors, llama, saved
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


def mismatches(*rule_ids):
    return {(rule_id, "config-mismatch") for rule_id in rule_ids}


def checked(folder, **options):
    (result,) = ckptscope.check(folder, **options).checkpoints
    return result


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


@pytest.mark.parametrize(
    ("setting", "rule_id"),
    [("num_hidden_layers", "layer-count"), ("vocab_size", "vocabulary-size")],
)
def test_a_wrong_count_is_caught_in_nine_of_ten(architectures, tmp_path, setting, rule_id):
    caught = []
    for name, (folder, config, _) in architectures.items():
        key = config.attribute_map.get(setting, setting)
        if type(value := json.loads((folder / "config.json").read_text()).get(key)) is int:
            edit_json(shutil.copytree(folder, tmp_path / name) / "config.json", **{key: value + 3})
            caught.append(mismatches(rule_id) <= faults(tmp_path / name, quick=True))
    assert sum(caught) >= 0.9 * len(caught) >= 90


@pytest.fixture
def folder(tmp_path):
    return saved(llama(num_hidden_layers=3), tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "rule_id"),
    [
        ({"num_hidden_layers": 1}, "layer-count"),
        ({"num_hidden_layers": 4}, "layer-count"),
        ({"vocab_size": 95}, "vocabulary-size"),
        ({"hidden_size": 64}, "hidden-size"),
        ({"intermediate_size": 64}, "feed-forward-size"),
        ({"num_attention_heads": 8}, "query-heads"),
        ({"num_attention_heads": 2}, "query-heads"),  # the queries are twice as long, with no gate
        ({"num_key_value_heads": 4}, "key-value-heads"),
        ({"tie_word_embeddings": True}, "tied-head"),
    ],
    ids=str,
)
def test_a_config_that_contradicts_the_weights(folder, changes, rule_id):
    edit_json(folder / "config.json", **changes)
    assert faults(folder) == mismatches(rule_id)


def remove(folder, word):
    """Remove each tensor that has the word in its name."""

    def change(tensors):
        for name in list(tensors):
            if word in name:
                del tensors[name]

    edit_tensors(folder / "model.safetensors", change)


@pytest.mark.parametrize(
    ("word", "rule_id"),
    [
        ("lm_head", "head-present"),
        ("1.mlp.up_proj", "whole-layers"),
        ("1.mlp", "whole-layers"),
        ("embed_tokens", "embedding-present"),
        ("model.norm", "last-norm"),
    ],
)
def test_lost_tensors(folder, word, rule_id):
    remove(folder, word)
    assert faults(folder) == mismatches(rule_id)


@pytest.mark.parametrize(
    ("name", "change", "rule_id"),
    [
        ("model.embed_tokens.weight", torch.flatten, "whole-matrices"),
        ("model.layers.1.mlp.up_proj.weight", torch.t, "whole-layers"),
    ],
)
def test_misshapen_tensors(folder, name, change, rule_id):
    path = folder / "model.safetensors"
    edit_tensors(path, lambda tensors: tensors.update({name: change(tensors[name])}))
    assert faults(folder) == mismatches(rule_id)


def test_queries_that_hold_a_gate_are_twice_as_long(tmp_path):
    config = transformers.Qwen3NextConfig(
        **LLAMA,
        head_dim=8,
        layer_types=["full_attention"] * LLAMA["num_hidden_layers"],
        num_experts=2,
        num_experts_per_tok=1,
    )
    folder = saved(transformers.Qwen3NextForCausalLM(config), tmp_path)
    assert not faults(folder)
    assert ", heads" in " ".join(checked(folder).checked)


def test_queries_may_be_wider_than_the_model(tmp_path):
    assert not faults(saved(llama(head_dim=24), tmp_path))


def test_the_right_number_of_layers_with_a_gap(folder):
    def renumber(tensors):
        for name in [name for name in tensors if "layers.2." in name]:
            tensors[name.replace("layers.2.", "layers.3.")] = tensors.pop(name)

    edit_tensors(folder / "model.safetensors", renumber)
    assert faults(folder) == mismatches("layer-count")


def test_latent_attention_has_its_heads_skipped(folder):
    edit_json(folder / "config.json", num_attention_heads=8, kv_lora_rank=4)
    assert not faults(folder)
    assert ("query-heads", "not-checked") in rules(checked(folder).manifest)


def test_heads_are_not_claimed_for_the_key_value_heads(folder):
    remove(folder, "q_proj")
    assert ("query-heads", "not-checked") in rules(checked(folder).manifest)


@pytest.fixture
def bart(tmp_path):
    return saved(tiny("bart", transformers.AutoModelForSeq2SeqLM), tmp_path)


def test_a_lost_decoder(bart):
    remove(bart, "decoder")
    assert faults(bart) == mismatches("decoder-present")


def test_an_encoder_saved_alone_has_lost_no_decoder(bart):
    remove(bart, "decoder")
    edit_json(bart / "config.json", architectures=["BartEncoder"])
    assert not faults(bart)


def test_a_decoder_whose_layers_are_not_recognised_is_not_lost(bart):
    remove(bart, "decoder.layers")
    assert mismatches("decoder-present").isdisjoint(faults(bart))


def test_a_model_without_an_encoder_has_lost_no_decoder(folder):
    edit_json(folder / "config.json", decoder_layers=3)
    assert not faults(folder)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.float32, set()), (torch.float16, set()), (torch.float8_e5m2, mismatches("tied-head"))],
    ids=["a copy", "a cast", "a cast in which the values vanish"],
)
def test_a_tied_head_that_is_stored_again(folder, dtype, expected):
    def store_again(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        if dtype is torch.float8_e5m2:
            embedding *= 1e-3
        tensors["lm_head.weight"] = embedding.to(dtype, copy=True)

    edit_tensors(folder / "model.safetensors", store_again)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert faults(folder) == expected


def test_a_tied_head_that_is_cut_off_is_not_checked(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:10_000])
    assert "output head" not in " ".join(checked(folder).checked)


def test_a_tied_head_is_not_claimed_under_quick(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    result = checked(folder, quick=True)
    assert ("tied-head", "not-checked") in rules(result.manifest)
    assert "output head" not in " ".join(result.checked)


def test_a_config_that_no_rule_fits_is_not_checked(folder):
    assert ("config-understood", "not-checked") not in rules(checked(folder).manifest)
    (folder / "config.json").write_text('{"model_type": "novel"}')
    assert ("config-understood", "not-checked") in rules(checked(folder).manifest)


def test_a_wrong_count_of_experts(tmp_path):
    folder = saved(
        transformers.MixtralForCausalLM(transformers.MixtralConfig(**LLAMA, num_local_experts=4)),
        tmp_path,
    )
    edit_json(folder / "config.json", num_local_experts=8)
    assert faults(folder) == mismatches("expert-count")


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
    assert not faults(folder)
    edit_json(
        folder / "config.json",
        vision_config=config.vision_config.to_dict() | {"num_hidden_layers": 2},
    )
    assert faults(folder) == mismatches("layer-count")


def test_another_dtype_is_a_note(folder):
    edit_json(folder / "config.json", dtype="bfloat16")
    assert ("stated-dtype", "settings-differ") in rules(checked(folder).manifest, "note")


def test_a_gguf_against_its_own_metadata(tmp_path):
    tensors = {f"blk.{n}.attn_q.weight": torch.ones(8, 8) for n in range(2)}
    path = gguf_file(tmp_path / "model.gguf", tensors, fields={"llama.block_count": 3})
    assert faults(path) == mismatches("layer-count")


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
def test_published_models_pass(published, repo):
    assert not faults(published(repo).parent)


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
    ("model_type", "changes", "rule_id"),
    [
        ("bart", {"decoder_ffn_dim": 64}, "feed-forward-size"),
        ("gpt2", {"n_positions": 32}, "position-count"),
        ("phi3", {"intermediate_size": 96}, "feed-forward-size"),
    ],
)
def test_sizes_of_other_architectures(tmp_path, model_type, changes, rule_id):
    auto = (
        transformers.AutoModelForSeq2SeqLM
        if model_type == "bart"
        else transformers.AutoModelForCausalLM
    )
    edit_json(saved(tiny(model_type, auto), tmp_path) / "config.json", **changes)
    assert faults(tmp_path) == mismatches(rule_id)


@pytest.mark.parametrize("model_type", ["moshi", "siglip", "decision_transformer", "csm"])
def test_no_false_alarm_at_full_size(tmp_path, model_type):
    """These defy a general rule only with their default settings, so the files are sparse."""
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
