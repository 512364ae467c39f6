"""peft's `target_parameters` on stacked experts, held against peft's own model and merge."""

import peft
import pytest
import torch
import transformers
from models import edit_json, edit_tensors, llama, saved, tiny, trained

import ckptscope

IDS = torch.arange(3, 15)[None]
BOTH = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
DOWN = BOTH[:1]
CONFIG = "adapter_config.json"
EXPERTS = 11  # so that their numbers don't sort as text


def mixtral(**changes):
    return tiny("MixtralForCausalLM", **{"num_local_experts": EXPERTS} | changes)


def square_mixtral():
    return mixtral(intermediate_size=32)


def qwen():
    sizes = {"moe_intermediate_size": 12, "shared_expert_intermediate_size": 8}
    return tiny("Qwen2MoeForCausalLM", num_experts=4, **sizes)


def gpt_oss():
    """Its experts are transposed and stored stacked, and the second stack is square."""
    return tiny("GptOssForCausalLM", num_local_experts=4, intermediate_size=32, head_dim=8)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def tuned(folder, model, saving=None, **options):
    """Returns the base's folder, the adapter's, and the trained model."""
    base = saved(model, folder / "base", **saving or {})
    model = trained(model, **{"target_modules": []} | options)
    return base, saved(model, folder / "lora"), model


def merged(base, lora):
    ckptscope.convert(base, base.parent / "merged", adapter=lora, strict=True)
    return transformers.AutoModelForCausalLM.from_pretrained(base.parent / "merged")


def checked(lora, base=None):
    (result,) = ckptscope.check(lora, base=base).checkpoints
    return result


CASES = {
    "apart": (mixtral, {"target_parameters": BOTH, "target_modules": ["q_proj"]}),
    "first-alone": (mixtral, {"target_parameters": BOTH[1:]}),
    "one-layer": (mixtral, {"target_parameters": ["1.mlp.experts.down_proj", *BOTH[1:]]}),
    "router": (mixtral, {"target_parameters": ["gate.weight", "down_proj"]}),
    "square": (square_mixtral, {"target_parameters": DOWN}),
    "patterns": (
        qwen,
        {
            "target_parameters": BOTH,
            "rank_pattern": {"experts.gate_up_proj": 2},
            "alpha_pattern": {"experts.down_proj": 3},
            "use_rslora": True,
        },
    ),
    "moved-by-peft": (qwen, {"target_modules": "all-linear"}),
    "transposed": (gpt_oss, {"target_parameters": BOTH}),
    "transposed-square": (gpt_oss, {"target_parameters": DOWN}),
    "stored-stacked": (
        qwen,
        {"target_parameters": BOTH, "saving": {"save_original_format": False}},
    ),
    "tied-head": (
        lambda: llama(tie_word_embeddings=True),
        {"target_parameters": ["q_proj.weight", "lm_head.weight"]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_fitted_merged_and_proved(tmp_path, case):
    build, options = CASES[case]
    base, lora, model = tuned(tmp_path, build(), **options)
    assert checked(lora, base).loads is True
    loaded = peft.PeftModel.from_pretrained(
        type(model.get_base_model()).from_pretrained(base), lora
    )
    torch.testing.assert_close(logits(loaded), logits(model))

    torch.testing.assert_close(logits(merged(base, lora)), logits(model))
    assert ckptscope.diff(base, tmp_path / "merged", adapter=lora).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("build", [mixtral, gpt_oss])
def test_pefts_own_merge_is_proved(tmp_path, build, dtype):
    base, lora, model = tuned(tmp_path, build().to(dtype), target_parameters=BOTH)
    theirs = saved(model.merge_and_unload(), tmp_path / "theirs")
    assert ckptscope.diff(base, theirs, adapter=lora).ok
    assert "never merged" in ckptscope.diff(base, base, adapter=lora).adapter.answer


def test_stacks_that_are_stored_transposed(tmp_path):
    text = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    text |= {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 96}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "out_hidden_size": 32}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text | {"num_key_value_heads": 2}, vision_config=vision
    )
    kind = transformers.Qwen3VLMoeForConditionalGeneration
    base, lora, model = tuned(tmp_path, kind(config), target_parameters=BOTH)

    def transpose(tensors):
        for name in tensors:
            if name.endswith("experts.gate_up_proj") and tensors[name].shape[-1] == 32:
                tensors[name] = tensors[name].transpose(1, 2).contiguous()

    edit_tensors(base / "model.safetensors", transpose)
    ckptscope.convert(base, tmp_path / "merged", adapter=lora)
    ours = kind.from_pretrained(tmp_path / "merged").state_dict()
    torch.testing.assert_close(ours, model.merge_and_unload().state_dict())


def as_an_older_release_saved(lora, release):
    """Swaps the sides of each update, which before peft 0.19.1 had the stack's rows as inputs."""

    def swap(tensors):
        for name in [name for name in tensors if "lora_A" in name]:
            down, up = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            tensors[name] = up.unflatten(1, (-1, EXPERTS)).permute(2, 1, 0).flatten(0, 1).clone()
            tensors[other] = down.unflatten(0, (EXPERTS, -1)).permute(2, 1, 0).flatten(1).clone()

    edit_tensors(lora / "adapter_model.safetensors", swap)
    edit_json(lora / CONFIG, peft_version=release)


@pytest.mark.parametrize("release", ["0.18.1", "0.19.0"])
@pytest.mark.parametrize(("build", "targets"), [(mixtral, BOTH), (square_mixtral, DOWN)])
def test_an_older_release_is_merged_as_it_was_trained(tmp_path, build, targets, release):
    base, lora, model = tuned(tmp_path, build(), target_parameters=targets)
    as_an_older_release_saved(lora, release)
    torch.testing.assert_close(logits(merged(base, lora)), logits(model))
    (fault,) = checked(lora, base).faults
    assert "the other way round" in fault.message


def test_a_square_stack_needs_a_release_or_another_stack(tmp_path):
    base, lora, model = tuned(tmp_path / "both", square_mixtral(), target_parameters=BOTH)
    as_an_older_release_saved(lora, None)
    torch.testing.assert_close(logits(merged(base, lora)), logits(model))

    base, lora, _ = tuned(tmp_path / "one", square_mixtral(), target_parameters=DOWN)
    as_an_older_release_saved(lora, None)
    with pytest.raises(ckptscope.UsageError, match="which way round"):
        merged(base, lora)
    assert checked(lora, base).verdict == "unverified"


@pytest.mark.parametrize(
    "changes",
    [{"num_local_experts": 4}, {"intermediate_size": 8}, {"num_hidden_layers": 1}],
    ids=str,
)
def test_another_base(tmp_path, changes):
    _, lora, _ = tuned(tmp_path, mixtral(), target_parameters=BOTH)
    other = saved(mixtral(**changes), tmp_path / "other")
    assert checked(lora, other).loads is False
    with pytest.raises(ckptscope.DamageError, match="doesn't fit"):
        merged(other, lora)


def test_a_base_of_unknown_class_is_refused(tmp_path):
    base, lora, _ = tuned(tmp_path, mixtral(), target_parameters=BOTH)
    (base / "config.json").unlink()
    with pytest.raises(ckptscope.UsageError, match="is not known"):
        merged(base, lora)


@pytest.mark.parametrize("listed", [None, DOWN, ["experts.w1", "experts.w2"]], ids=str)
def test_updates_that_the_config_does_not_account_for(tmp_path, listed):
    base, lora, _ = tuned(tmp_path, mixtral(), target_parameters=BOTH)
    edit_json(lora / CONFIG, target_parameters=listed)
    assert checked(lora, base).verdict == "unverified"
    with pytest.raises(ckptscope.UsageError, match="which parameter"):
        merged(base, lora)


def test_it_is_described(tmp_path, run):
    _, lora, _ = tuned(tmp_path, mixtral(), target_parameters=BOTH)
    summary = ckptscope.inspect(lora).checkpoints[0].adapter
    assert (summary.ranks, summary.scales, summary.experts) == ([4], [2], [EXPERTS])
    assert "mlp.experts.{down_proj,gate_up_proj}" in run(lora).out
