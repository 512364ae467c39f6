"""Ties and parameter counts, against the model that transformers loads."""

import pytest
import torch
import transformers
from builders import safetensors_file
from invariants import read
from models import edit_tensors, gpt2, llama, remove_settings, saved, tiny

import ckptscope


def t5():
    config = transformers.T5Config(vocab_size=96, d_model=16, d_ff=24, num_layers=1, d_kv=4)
    return transformers.T5ForConditionalGeneration(config)


def bart():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 96}
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes))


MODELS = {
    "tied": lambda: llama(tie_word_embeddings=True),
    "untied": llama,
    "tied by default": gpt2,
    "a tied bias": lambda: tiny("BertForMaskedLM"),
    "three copies": t5,
    "a buffer named like a bias": bart,
    "buffers with plain names": lambda: tiny("ApertusForCausalLM"),
}


def saved_with_copies(model, folder):
    """Save each name of a state dict apart, as a training script's own export does."""
    saved(model, folder)
    copies = {name: value.clone() for name, value in model.state_dict().items()}
    safetensors_file(folder / "model.safetensors", copies, {"format": "pt"})
    return folder


@pytest.mark.parametrize("case", MODELS)
@pytest.mark.parametrize("save", [saved, saved_with_copies])
def test_parameters_are_those_of_the_loaded_model(tmp_path, case, save):
    model = MODELS[case]()
    loaded = type(model).from_pretrained(save(model, tmp_path))
    assert read(tmp_path).totals.parameters == loaded.num_parameters()


def test_stored_masks_and_names_without_the_prefix(tmp_path):
    def as_published(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 64, 64).tril()

    edit_tensors(saved(model := gpt2(), tmp_path) / "model.safetensors", as_published)
    assert read(tmp_path).totals.parameters == model.num_parameters()


def test_a_copy_counts_where_its_original_is_not_selected(tmp_path):
    saved_with_copies(model := gpt2(), tmp_path)
    totals = read(tmp_path, include="lm_head.*").totals
    assert totals.parameters == model.lm_head.weight.numel()


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GemmaForCausalLM", "BertForMaskedLM"])
def test_an_absent_flag_has_the_default_of_its_class(tmp_path, name):
    model = tiny(name)
    remove_settings(saved(model, tmp_path), "tie_word_embeddings")
    loaded = type(model).from_pretrained(tmp_path)
    is_tied = loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    with ckptscope.open(tmp_path) as checkpoint:
        assert checkpoint.model.is_head_tied is is_tied


def test_a_head_that_a_parts_config_ties(tmp_path):
    encoder = tiny("ViTModel", image_size=32)
    decoder = tiny("BertLMHeadModel", is_decoder=True, add_cross_attention=True)
    saved(transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder), tmp_path)
    assert ckptscope.diff(tmp_path / "config.json", tmp_path).ok
