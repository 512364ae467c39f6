"""A slice of the sweep: faults planted in many architectures, with `from_pretrained` as oracle."""

import json
import random
import re
import shutil

import pytest
import transformers
from models import edit_json, edit_tensors, saved

import ckptscope

TEXT = {
    "vocab_size": 120, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3,
    "num_attention_heads": 6, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
GROUPED = TEXT | {"num_key_value_heads": 3, "head_dim": 6}
SIGHT = {
    "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2,
    "image_size": 8, "patch_size": 4,
}  # fmt: skip
LATENT = {"kv_lora_rank": 10, "q_lora_rank": 14, "n_routed_experts": 8, "moe_intermediate_size": 6}
MODELS = {
    "LlamaForCausalLM": GROUPED | {"mlp_bias": True},
    "Qwen3MoeForCausalLM": GROUPED | {"num_experts": 3, "moe_intermediate_size": 10},
    "GptOssForCausalLM": GROUPED | {"num_local_experts": 5},
    "DeepseekV3ForCausalLM": TEXT | LATENT | {"num_key_value_heads": 6, "first_k_dense_replace": 1},
    "JambaForCausalLM": GROUPED
    | {"attn_layer_period": 3, "attn_layer_offset": 2, "num_experts": 3},
    "Gemma3ForConditionalGeneration": {"text_config": GROUPED, "vision_config": SIGHT},
    "GPT2LMHeadModel": TEXT | {"n_inner": 40},
    "BertForMaskedLM": TEXT,
    "T5ForConditionalGeneration": TEXT | {"d_ff": 40, "d_kv": 5, "feed_forward_proj": "gated-gelu"},
    "ViTForImageClassification": SIGHT | {"qkv_bias": False},
    "ResNetForImageClassification": {"hidden_sizes": [8, 16], "depths": [2, 1]},
}
SIZES = re.compile(r"intermediate_size|d_ff|n_inner|head_dim|d_kv|key_value_heads|_experts$")


def _role(name):
    return re.sub(r"\.\d+\.", ".*.", name)


def lose_a_role(folder, chance):
    def change(tensors):
        role = _role(
            chance.choice([n for n in sorted(tensors) if _role(n) != n and tensors[n].ndim])
        )
        for name in [name for name in tensors if _role(name) == role]:
            del tensors[name]

    edit_tensors(folder / "model.safetensors", change)


def lose_one_tensor(folder, chance):
    def change(tensors):
        del tensors[chance.choice([name for name in sorted(tensors) if tensors[name].ndim])]

    edit_tensors(folder / "model.safetensors", change)


def add_a_prefix(folder, chance):
    prefix = chance.choice(["module.", "_orig_mod.", "base_model.model."])

    def change(tensors):
        tensors.update({prefix + name: tensors.pop(name) for name in list(tensors)})

    edit_tensors(folder / "model.safetensors", change)


def double_a_size(folder, chance):
    config = json.loads((folder / "config.json").read_text())
    table = config.get("text_config", config)
    keys = [key for key in table if SIZES.search(key) and type(table[key]) is int]
    table[chance.choice(keys or ["embedding_size"])] *= 2
    edit_json(folder / "config.json", **config)


def loads_whole(model_class, folder):
    try:
        _, report = model_class.from_pretrained(folder, output_loading_info=True)
    except RuntimeError:
        return False
    return not report["missing_keys"]


def answer(folder):
    (checked,) = ckptscope.check(folder, quick=True).checkpoints
    return checked.verdict, checked.loads


@pytest.mark.parametrize("class_name", MODELS)
def test_check_agrees_with_the_loader(tmp_path, class_name):
    model_class = getattr(transformers, class_name)
    sound = saved(model_class(model_class.config_class(**MODELS[class_name])), tmp_path / "sound")
    assert answer(sound) == ("pass", True)

    for plant in (lose_a_role, lose_one_tensor, add_a_prefix, double_a_size):
        folder = shutil.copytree(sound, tmp_path / plant.__name__)
        plant(folder, random.Random(class_name))
        expected = ("pass", True) if loads_whole(model_class, folder) else ("fail", False)
        assert answer(folder) == expected, plant.__name__
