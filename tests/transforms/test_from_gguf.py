"""From a GGUF back to transformers."""

import re

import pytest
import torch
import transformers
from builders import FIXTURES, gguf_file
from models import LLAMA, saved
from safetensors.torch import load_file

import ckptscope
from ckptscope.model.conventions import gguf_converter, to_gguf

PAIRS = sorted(FIXTURES.glob("pairs/*"))


@pytest.mark.parametrize("pair", PAIRS, ids=lambda path: path.name)
def test_the_converters_changes_are_undone(pair, out):
    ckptscope.convert(pair / "BF16.gguf", out, names="transformers")
    ours, theirs = load_file(out), load_file(pair / "hf/model.safetensors")
    assert ours.keys() - {"lm_head.weight"} == theirs.keys() - {"lm_head.weight"}
    for name, value in theirs.items():
        torch.testing.assert_close(
            ours[name].to(value.dtype), value[: len(ours[name])], atol=1e-6, rtol=0
        )


# Each architecture that has no pair among the fixtures, and its model type.
OTHERS = {"command-r": "cohere", "qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe", "phi2": "phi"}
OTHERS |= {
    name: name
    for name in gguf_converter.RULES.keys() - OTHERS.keys() - {path.name for path in PAIRS}
}


@pytest.mark.parametrize("architecture", sorted(OTHERS))
def test_names_are_those_that_the_gguf_package_maps_from(tmp_path, out, architecture):
    small = {
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
        "head_dim": 8,
        "pad_token_id": 0,
        "attn_layer_offset": 1,
    }
    config = transformers.AutoConfig.for_model(OTHERS[architecture], **LLAMA | small)
    build = (
        transformers.AutoModelForSeq2SeqLM
        if architecture == "t5"
        else transformers.AutoModelForCausalLM
    )
    theirs = load_file(saved(build.from_config(config), tmp_path / "hf") / "model.safetensors")
    rename, tensors = to_gguf.name_map(architecture, ["blk.9."]), {}
    for name, value in theirs.items():
        is_expert = (general := re.sub(r"experts\.\d+", "experts", name)) != name
        tensors[rename(general)] = torch.stack([value] * 2) if is_expert else value.squeeze()
    fields = {
        f"{architecture}.attention.head_count": 4,
        f"{architecture}.attention.head_count_kv": 2,
    }
    ckptscope.convert(
        gguf_file(tmp_path / "model.gguf", tensors, architecture, fields), out, names="transformers"
    )
    assert {name: value.shape for name, value in load_file(out).items()} == {
        name: value.shape for name, value in theirs.items()
    }


def test_an_architecture_without_rules_is_refused(tmp_path, out):
    source = gguf_file(
        tmp_path / "model.gguf", {"token_embd.weight": torch.ones(2, 2)}, "granitemoe"
    )
    with pytest.raises(ckptscope.UsageError, match=r"no rules .* granitemoe"):
        ckptscope.convert(source, out, names="transformers")


def test_a_map_alone_warns_of_the_permutation(out):
    conversion = ckptscope.convert(
        FIXTURES / "pairs/llama/BF16.gguf", out, name_map={"blk.*": "layers.*"}
    )
    assert "--names transformers" in conversion.warnings[0]
