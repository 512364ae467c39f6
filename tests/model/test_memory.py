"""Cache sizes, against those that transformers and llama.cpp were measured to allocate."""

import json

import pytest
import torch
import transformers
from builders import FIXTURES, gguf_file, safetensors_file, weights, write
from models import llama, saved

import ckptscope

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
