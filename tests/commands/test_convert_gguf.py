"""A GGUF becomes a folder that transformers loads."""

import json
import re

import pytest
import torch
import transformers
from builders import FIXTURES, gguf_file
from models import LLAMA, assert_same_logits, loaded, saved
from safetensors.torch import load_file

import ckptscope
from ckptscope.model.conventions import gguf_converter, to_gguf

# What these tiny models have, and their GGUFs don't record. llama.cpp computes with these.
UNRECORDED = {
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3": {"query_pre_attn_scalar": 8},
    "mixtral": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
}
KEYS = {
    "block_count": 4, "context_length": 64, "embedding_length": 32, "feed_forward_length": 48,
    "attention.head_count": 4, "attention.head_count_kv": 2, "rope.freq_base": 500.0,
    "attention.layer_norm_rms_epsilon": 0.01, "attention.layer_norm_epsilon": 0.01,
}  # fmt: skip
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
EXPERT_KEYS = {"expert_count": 3, "expert_used_count": 2}
WIDE_HEADS = {"attention.key_length": 16, "attention.value_length": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "long_factor": [2.0] * 4, "short_factor": [1.5] * 4}

# The architecture, the model type, its settings, and the keys that the converter writes for those.
CASES = [
    ("arcee", "arcee", {}, {}),
    ("command-r", "cohere", {"logit_scale": 0.5}, {"logit_scale": 0.5}),
    ("command-r", "cohere", {"logit_scale": 1.0}, {"logit_scale": 0.0}),
    ("gemma", "gemma", {"head_dim": 16}, WIDE_HEADS),
    (
        "granite", "granite",
        {"attention_multiplier": 0.5, "embedding_multiplier": 3.0,
         "residual_multiplier": 0.25, "logits_scaling": 2.0},
        {"attention.scale": 0.5, "embedding_scale": 3.0,
         "residual_scale": 0.25, "logit_scale": 2.0},
    ),
    (
        "granite", "granite", {"attention_multiplier": 8**-0.5},
        {"attention.scale": 0.0, "embedding_scale": 0.0, "residual_scale": 0.0, "logit_scale": 1.0},
    ),
    ("llama", "llama", {"rope_scaling": LLAMA3}, {}),
    (
        "llama", "llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0},
    ),
    ("nemotron", "nemotron", {"head_dim": 8}, {"rope.dimension_count": 4}),
    (
        "olmo", "olmo", {"clip_qkv": 0.5},
        {"attention.clamp_kqv": 0.5, "attention.layer_norm_epsilon": 1e-5},
    ),
    ("olmo2", "olmo2", {}, {}),
    ("olmoe", "olmoe", EXPERTS, EXPERT_KEYS),
    ("phi2", "phi", {}, {"rope.dimension_count": 4}),
    (
        "phi3", "phi3",
        {"sliding_window": 3, "original_max_position_embeddings": 8,
         "rope_scaling": LONG | {"attention_factor": 1.25}},
        {"attention.sliding_window": 3, "rope.scaling.original_context_length": 8,
         "rope.scaling.attn_factor": 1.25},
    ),
    (
        "qwen2", "qwen2", {"rope_scaling": YARN},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0,
         "rope.scaling.original_context_length": 16},
    ),
    ("qwen2moe", "qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 12}, EXPERT_KEYS),
    ("qwen3", "qwen3", {"head_dim": 16}, WIDE_HEADS),
    ("qwen3moe", "qwen3_moe", EXPERTS | {"norm_topk_prob": True}, EXPERT_KEYS),
    ("smollm3", "smollm3", {}, {}),
    ("starcoder2", "starcoder2", {}, {}),
]  # fmt: skip


def restored(gguf, folder):
    return ckptscope.convert(gguf, folder, names="transformers")


def random_model(model_type, settings):
    torch.manual_seed(0)
    epsilons = dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "norm_eps", "norm_epsilon"), 0.01)
    common = {"num_hidden_layers": 4, "rope_theta": 500.0, "initializer_range": 0.2}
    settings = json.loads(json.dumps(LLAMA | epsilons | common | settings))
    config = transformers.AutoConfig.for_model(model_type, pad_token_id=0, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def as_gguf(model, folder, architecture, keys, tokenizer=None):
    """Write a model as llama.cpp's converter would."""
    metadata = {f"{architecture}.{key}": value for key, value in (KEYS | keys).items()}
    rename, tensors = to_gguf.name_map(architecture, ["blk.9."]), {}
    for name, value in sorted(load_file(saved(model, folder / "hf") / "model.safetensors").items()):
        general = re.sub(r"experts\.\d+", "experts", name)
        target = rename(general)
        if general != name:
            tensors[target] = torch.cat([tensors.get(target, torch.empty(0)), value[None]])
            continue
        described = metadata | {"general.architecture": architecture}
        for step in gguf_converter.steps_for(target, value.shape, value.shape, described):
            if step.rearrangement is None:
                value = value + 1
            else:
                (window,) = step.rearrangement.windows
                value = value.clone().as_strided(window.shape, window.strides).reshape(value.shape)
        tensors[target] = value.squeeze()

    rope = model.config.rope_parameters
    if rope["rope_type"] == "llama3":
        plain = 500.0 ** -(torch.arange(4) / 4)
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
    if rope["rope_type"] == "longrope":
        for length in ("long", "short"):
            tensors[f"rope_factors_{length}.weight"] = torch.tensor(rope[f"{length}_factor"])
    return gguf_file(folder / "model.gguf", tensors, architecture, metadata | (tokenizer or {}))


@pytest.mark.parametrize("pair", sorted(FIXTURES.glob("pairs/*")), ids=lambda path: path.name)
def test_the_converters_own_files_give_the_originals_logits(tmp_path, pair):
    restored(pair / "BF16.gguf", tmp_path / "out")
    original = transformers.AutoModelForCausalLM.from_pretrained(
        pair / "hf", dtype=torch.float32, **UNRECORDED.get(pair.name, {})
    )
    tokens = torch.arange(3, 11).unsqueeze(0)
    logits = [
        model(tokens, use_cache=False).logits for model in (loaded(tmp_path / "out"), original)
    ]
    ours, theirs = logits
    theirs = theirs[..., : ours.shape[-1]]  # the converter cuts Gemma 3's rows of padding
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("architecture", "model_type", "settings", "keys"), CASES)
def test_each_setting_comes_back(tmp_path, architecture, model_type, settings, keys):
    model = random_model(model_type, settings)
    restored(as_gguf(model, tmp_path, architecture, keys), tmp_path / "out")
    assert_same_logits(loaded(tmp_path / "out"), model, tolerance=1e-4)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"attention.sliding_window": 4}, "what llama.attention.sliding_window would be"),
        ({"rope.dimension_count": 4}, "can't compute"),
        ({"rope.scaling.type": "novel", "rope.scaling.factor": 2.0}, "novel"),
        ({"feed_forward_length": 40}, "would need"),
        ({"embedding_length": "wide"}, "embedding_length"),
    ],
)
def test_no_config_is_guessed(tmp_path, keys, words):
    source = as_gguf(random_model("llama", {}), tmp_path, "llama", keys)
    conversion = restored(source, tmp_path / "out")
    assert conversion.companions == []
    assert words in conversion.warnings[0]


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("olmo", {"attention.layer_norm_epsilon": 0.01}),
        ("granite", {"logit_scale": 1.0, "rope.scaling.finetuned": False}),
        ("granite", {"logit_scale": 1.0, "attention.causal": False}),
    ],
)
def test_no_config_is_made_for_what_the_class_cannot_do(tmp_path, architecture, keys):
    source = as_gguf(random_model(architecture, {}), tmp_path, architecture, keys)
    conversion = restored(source, tmp_path / "out")
    assert conversion.companions == []
    assert "can't compute" in conversion.warnings[0]


@pytest.mark.parametrize(("pre", "is_made"), [("deepseek-r1-qwen", True), ("llama-bpe", False)])
def test_a_qwen2_gets_no_tokenizer_that_transformers_would_overrule(tmp_path, pre, is_made):
    vocabulary = {"model": "gpt2", "pre": pre, "tokens": ["1", "2", "12"], "merges": ["1 2"]}
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    restored(as_gguf(random_model("qwen2", {}), tmp_path, "qwen2", {}, keys), tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").exists() == is_made


def test_the_tokenizer_and_its_template_are_the_originals(tmp_path):
    conversion = restored(FIXTURES / "chat/model.gguf", tmp_path / "out")
    assert conversion.warnings == []
    ours, theirs = map(
        transformers.AutoTokenizer.from_pretrained, (tmp_path / "out", FIXTURES / "chat/base")
    )
    chat = [{"role": "user", "content": "Héllo  there!\n"}]
    ids = ours.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(
        ids, skip_special_tokens=True
    )
    assert theirs.eos_token_id in loaded(tmp_path / "out").generation_config.eos_token_id


def test_a_sentencepiece_vocabulary_adds_its_bos_and_decodes_bytes(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "▁a"]
    vocabulary = {"model": "llama", "tokens": pieces, "token_type": [2, 3, 3, 6, 6, 1, 1, 1]}
    vocabulary["scores"] = [-float(number) for number in range(len(pieces))]
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    restored(as_gguf(random_model("llama", {}), tmp_path, "llama", {}, keys), tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.encode("a aé") == [1, 7, 7, 3, 4]
    assert tokenizer.decode([1, 7, 7, 3, 4], skip_special_tokens=True) == "a aé"


def test_a_given_config_comes_before_the_ggufs_own(tmp_path):
    pair = FIXTURES / "pairs/mixtral"
    options = {"names": "transformers", "config": pair / "hf", "strict": True}
    ckptscope.convert(pair / "BF16.gguf", tmp_path / "out", **options)
    assert_same_logits(loaded(tmp_path / "out"), loaded(pair / "hf"))
    options["config"] = FIXTURES / "pairs/llama/hf"
    with pytest.raises(ckptscope.UsageError, match="would not load"):
        ckptscope.convert(pair / "BF16.gguf", tmp_path / "other", **options)
