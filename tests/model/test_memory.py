"""Cache sizes, against those that transformers and llama.cpp were measured to allocate."""

import json
from random import Random

import caches
import pytest
import torch
import transformers
from builders import FIXTURES, gguf_file, safetensors_file, torch_file, weights, write
from models import LLAMA, edit_json, gpt2, llama, saved, tiny

import ckptscope
from ckptscope.model.memory.records import traits_by_name

CACHES = json.loads((FIXTURES / "caches.json").read_text())


def memory(target, **options):
    return ckptscope.inspect(target, **options).to_json()["checkpoints"][0]["memory"]


@pytest.mark.parametrize("name", CACHES)
def test_transformers_caches(tmp_path, name):
    config = write(tmp_path / "config.json", json.dumps(CACHES[name]["config"]))
    for tokens, measured in CACHES[name]["transformers"].items():
        assert memory(config, context=int(tokens), cache_dtype="bf16")[
            "cache_bytes"
        ] == pytest.approx(measured, rel=0.02)


def cache_of(folder, stated):
    config = write(folder / "config.json", json.dumps(stated))
    return memory(config, context=caches.TOKENS, cache_dtype="bf16")["cache_bytes"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", traits_by_name("class"))
def test_each_type_has_the_cache_that_transformers_allocates(tmp_path, model_type):
    stated, allocated = caches.measured(model_type, Random(model_type))
    assert cache_of(tmp_path, stated) == allocated


@pytest.mark.parametrize("model_type", ["gemma4", "llama4", "qwen3_vl"])
def test_a_model_that_also_sees_has_the_cache_of_its_language_model(tmp_path, model_type):
    text, allocated = caches.measured(f"{model_type}_text", Random(0))
    assert cache_of(tmp_path, {"model_type": model_type, "text_config": text}) == allocated


def test_a_key_that_the_class_ignores_leaves_the_cache_as_it_is(tmp_path):
    edit_json(saved(gpt2(), tmp_path) / "config.json", num_key_value_heads=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    layers = model(torch.ones(1, 8, dtype=torch.long)).cache.layers
    allocated = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    assert memory(tmp_path, context=8)["cache_bytes"] == allocated


def test_the_weights_are_given_where_the_cache_is_not(tmp_path, run):
    model = tiny("BertModel")
    estimate = memory(saved(model, tmp_path), context=8)
    assert estimate["cache_bytes"] is None
    assert estimate["weights_bytes"] == 4 * model.num_parameters()
    assert "KiB for the weights alone" in run("inspect", tmp_path, "--context", 8).out


def test_an_optimizers_state_is_not_among_the_weights(tmp_path):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    save = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    estimate = memory(torch_file(tmp_path / "save.pt", save), context=8, all=True)
    assert estimate["weights_bytes"] == 4 * 20


def test_a_quantized_config_gives_no_size_for_its_weights(tmp_path):
    stated = LLAMA | {"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}
    estimate = memory(write(tmp_path / "config.json", json.dumps(stated)), context=8)
    assert estimate["weights_bytes"] is None
    assert estimate["cache_bytes"]


@pytest.mark.parametrize("name", [name for name in CACHES if "llama.cpp" in CACHES[name]])
def test_llama_cpps_caches(tmp_path, name):
    metadata, measured = CACHES[name]["metadata"], CACHES[name]["llama.cpp"]
    fields = {key: value for key, value in metadata.items() if not key.startswith("general.")}
    path = gguf_file(
        tmp_path / "model.gguf", {"w": torch.ones(2)}, metadata["general.architecture"], fields
    )
    assert memory(path, context=8192)["cache_bytes"] == pytest.approx(measured, rel=0.02)


def test_an_older_conversion_of_latent_attention_caches_whole_keys_and_values(tmp_path):
    metadata = CACHES["deepseek_v3"]["metadata"] | {"deepseek2.attention.head_count_kv": 4}
    del metadata["general.architecture"]
    del metadata["deepseek2.attention.key_length_mla"]
    del metadata["deepseek2.attention.value_length_mla"]
    path = gguf_file(tmp_path / "model.gguf", {"w": torch.ones(2)}, "deepseek2", metadata)
    allocated_by_llama_cpp = 18 << 20
    assert memory(path, context=8192)["cache_bytes"] == allocated_by_llama_cpp


def test_the_longest_context_that_fits(tmp_path):
    longest = memory(saved(llama(), tmp_path), memory="1MiB")["max_context"]
    assert [memory(tmp_path, context=n, memory="1MiB")["fits"] for n in (longest, longest + 1)] == [
        True,
        False,
    ]


def test_an_unknown_architecture_gets_no_figure(tmp_path):
    config = {
        "model_type": "new",
        "num_hidden_layers": 2,
        "hidden_size": 8,
        "num_attention_heads": 2,
    }
    write(tmp_path / "config.json", json.dumps(config))
    assert (
        memory(safetensors_file(tmp_path / "model.safetensors", weights()), context=8)[
            "cache_bytes"
        ]
        is None
    )


def test_active_parameters(tmp_path):
    transformers.MixtralConfig(architectures=["MixtralForCausalLM"]).save_pretrained(tmp_path)
    assert (
        ckptscope.inspect(tmp_path / "config.json").checkpoints[0].model.active_parameters
        == 12_879_925_248
    )


@pytest.mark.parametrize(("spare_bytes", "fits"), [(0, True), (-1, False)])
def test_a_model_fits_in_exactly_the_memory_that_it_needs(tmp_path, spare_bytes, fits):
    estimate = memory(saved(llama(), tmp_path), context=8)
    needed = estimate["weights_bytes"] + estimate["cache_bytes"]
    assert memory(tmp_path, context=8, memory=needed + spare_bytes)["fits"] is fits
