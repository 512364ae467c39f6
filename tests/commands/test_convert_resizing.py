"""The config follows a new depth or vocabulary."""

import json

import pytest
import torch
import transformers
from models import (
    assert_same_logits,
    edit_json,
    gpt2,
    llama,
    loaded,
    remove_settings,
    saved,
    tiny,
    with_tokenizer,
)

import ckptscope

TABLES = "{model.embed_tokens,lm_head}.weight"
DROP_FIRST = {
    "exclude": "model.layers.0.*",
    "name_map": {"model.layers.{i}.*": "model.layers.{i-1}.*"},
}


def on_tables(step):
    return {TABLES: f"{TABLES} | {step}"}


@pytest.mark.parametrize(
    ("name", "settings", "unstated"),
    [
        ("LlamaForCausalLM", {}, ()),
        ("Gemma2ForCausalLM", {"sliding_window": 2, "head_dim": 8}, ()),
        ("Gemma2ForCausalLM", {"sliding_window": 2, "head_dim": 8}, ("layer_types",)),
        ("SmolLM3ForCausalLM", {"pad_token_id": 0}, ("no_rope_layers",)),
        (
            "Qwen3MoeForCausalLM",
            {"mlp_only_layers": [2], "num_experts": 8, "moe_intermediate_size": 8},
            (),
        ),
    ],
)
def test_each_layer_keeps_its_settings(tmp_path, name, settings, unstated):
    model = tiny(name, num_hidden_layers=4, initializer_range=0.3, **settings)
    source = remove_settings(saved(model, tmp_path / "a"), *unstated)
    ckptscope.convert(source, tmp_path / "b", strict=True, **DROP_FIRST)
    model.model.layers[0].register_forward_hook(lambda layer, inputs, output: inputs[0])
    assert_same_logits(loaded(tmp_path / "b"), model)


def test_the_last_layers_are_dropped_without_a_map(tmp_path):
    model = gpt2()
    ckptscope.convert(saved(model, tmp_path / "a"), tmp_path / "b", exclude="*.h.1.*", strict=True)
    del model.transformer.h[1]
    assert_same_logits(loaded(tmp_path / "b"), model)


def test_layers_are_repeated(tmp_path):
    model = llama()
    name_map = {"model.layers.{i}.*": "model.layers.{i,i+2}.* | copy"}
    ckptscope.convert(saved(model, tmp_path / "a"), tmp_path / "b", name_map=name_map)
    model.model.layers.extend(list(model.model.layers))
    model.config.num_hidden_layers = 4
    assert_same_logits(loaded(tmp_path / "b"), model)


@pytest.mark.parametrize(("side", "depths"), [("encoder", (2, 3)), ("decoder", (3, 2))])
def test_only_the_stack_that_changed_gets_a_new_depth(tmp_path, side, depths):
    config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=3)
    source = saved(transformers.T5ForConditionalGeneration(config), tmp_path / "a")
    remove_settings(source, "num_decoder_layers")
    ckptscope.convert(source, tmp_path / "b", exclude=f"{side}.block.2.*")
    config = loaded(tmp_path / "b", transformers.AutoModelForSeq2SeqLM).config
    assert (config.num_layers, config.num_decoder_layers) == depths


def test_a_padded_vocabulary(tmp_path):
    model = llama()
    source = with_tokenizer(saved(model, tmp_path / "a"))
    ckptscope.convert(source, tmp_path / "b", name_map=on_tables("pad 0 128"), strict=True)
    model.resize_token_embeddings(128, mean_resizing=False)
    model.lm_head.weight.data[96:] = 0
    assert_same_logits(loaded(tmp_path / "b"), model)
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "b")) == 96


@pytest.mark.parametrize(("tokens", "codes"), [(80, []), (96, ["file-not-written"])])
def test_a_cut_vocabulary_keeps_no_id_beyond_it(tmp_path, tokens, codes):
    model = llama(pad_token_id=95, eos_token_id=[2, 90])
    source = with_tokenizer(saved(model, tmp_path / "a"), tokens)
    conversion = ckptscope.convert(source, tmp_path / "b", name_map=on_tables("slice 0 0:80"))
    model.model.embed_tokens.padding_idx = None
    model.resize_token_embeddings(80)
    ours = loaded(tmp_path / "b")
    assert_same_logits(ours, model)
    assert ours.generation_config.eos_token_id == [2]
    assert conversion.warning_codes == codes
    assert (tmp_path / "b/tokenizer.json").exists() == (not codes)


@pytest.mark.parametrize(
    ("name_map", "settings", "words"),
    [
        ({"lm_head.weight": "lm_head.weight | pad 0 128"}, {}, "would need 96 × 32"),
        (on_tables("slice 0 8:"), {}, "no longer have the ids"),
        ({"model.layers.1.*": "model.layers.2.*"}, {}, "there is no model.layers.1"),
        ({"model.layers.{i}.*": "model.layers.{1-i}.*"}, {"scales": [1, 2]}, "its scales"),
        (on_tables("pad 0 128"), {"model_type": "unheard-of"}, "is not known"),
    ],
)
def test_a_config_that_cannot_follow_is_not_written(tmp_path, name_map, settings, words):
    source = saved(llama(), tmp_path / "a")
    edit_json(source / "config.json", **settings)
    conversion = ckptscope.convert(source, tmp_path / "b", name_map=name_map)
    assert conversion.companions == []
    assert words in conversion.warnings[-1]


def test_a_part_of_the_config_follows(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 3
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes, projection_dim=8)
    source = saved(transformers.CLIPModel(config), tmp_path / "a")
    ckptscope.convert(source, tmp_path / "b", exclude="vision_model.encoder.layers.2.*")
    loaded(tmp_path / "b", transformers.AutoModel)
    written = json.loads((tmp_path / "b/config.json").read_text())
    assert written["vision_config"]["num_hidden_layers"] == 2
