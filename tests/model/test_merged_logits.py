"""A merged model gives the logits of the model that was trained, which is the unmerged one."""

import json

import peft
import pytest
import torch
import transformers
from builders import gguf_file, safetensors_file, torch_file
from hypothesis import given
from hypothesis import strategies as st
from models import edit_json, edit_tensors, gpt2, llama, saved, tiny, trained
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file

import ckptscope
from ckptscope.model.adapters.peft_config import ModuleSettings

IDS = torch.arange(3, 15)[None]
BOTH = ["embed_tokens", "lm_head"]


def tied_llama():
    return llama(tie_word_embeddings=True)


def bert():
    model = tiny("BertForMaskedLM")
    torch.nn.init.normal_(model.cls.predictions.bias)
    return model


def bloom():
    return tiny("BloomForCausalLM")


def biogpt():
    return tiny("BioGptForCausalLM")


def t5(**changes):
    return tiny("T5ForConditionalGeneration", d_kv=8, d_ff=48, **changes)


TIED = {
    "head": (tied_llama, {"target_modules": ["lm_head", "q_proj"]}),
    "embedding": (tied_llama, {"target_modules": ["embed_tokens"]}),
    "both": (tied_llama, {"target_modules": BOTH}),
    "both-dora": (tied_llama, {"target_modules": BOTH, "use_dora": True}),
    "embedding-saved-whole": (
        tied_llama,
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    ),
    "head-and-embedding-saved-whole": (
        tied_llama,
        {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
    ),
    "gpt2-embedding": (gpt2, {"target_modules": ["wte"]}),
    "gpt2-head": (gpt2, {"target_modules": ["lm_head"]}),
    "gpt2-that-peft-does-not-tie": (gpt2, {"target_modules": ["wte"], "ensure_weight_tying": True}),
    "scaled-embedding": (lambda: tiny("Gemma2ForCausalLM"), {"target_modules": ["embed_tokens"]}),
    "head-with-a-bias": (bert, {"target_modules": ["word_embeddings"]}),
    "head-inside-a-module-saved-whole": (
        bert,
        {"target_modules": ["query"], "modules_to_save": ["transform"]},
    ),
    "head-of-another-name": (biogpt, {"target_modules": ["embed_tokens"]}),
}
# With `ensure_weight_tying`.
KEPT_TIED = {
    "embedding": (tied_llama, {"target_modules": ["embed_tokens"]}),
    "both": (tied_llama, {"target_modules": BOTH}),
    "saved-whole": (
        tied_llama,
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    ),
    "gpt2-head": (gpt2, {"target_modules": ["lm_head"]}),
    "bloom-head-saved-whole": (
        bloom,
        {"target_modules": ["query_key_value"], "modules_to_save": ["lm_head"]},
    ),
    "head-of-another-name": (biogpt, {"target_modules": ["embed_tokens"]}),
}
PARTED_ALL_THE_SAME = {
    "gpt2-saved-whole": (gpt2, {"target_modules": ["c_attn"], "modules_to_save": ["wte"]}),
    "bloom-saved-whole": (
        bloom,
        {"target_modules": ["query_key_value"], "modules_to_save": ["word_embeddings"]},
    ),
    "alpha-of-the-head": (tied_llama, {"target_modules": BOTH, "alpha_pattern": {"lm_head": 32}}),
    "alpha-of-the-embedding": (gpt2, {"target_modules": ["lm_head"], "alpha_pattern": {"wte": 2}}),
    "rank-of-the-head": (tied_llama, {"target_modules": BOTH, "rank_pattern": {"lm_head": 2}}),
    "rank-of-the-embedding": (
        tied_llama,
        {"target_modules": BOTH, "rank_pattern": {"embed_tokens": 2}, "use_rslora": True},
    ),
    "dora": (tied_llama, {"target_modules": BOTH, "use_dora": True}),
    "head-inside-lm-head": (lambda: tiny("RobertaForMaskedLM"), {"target_modules": ["lm_head"]}),
}


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def merged_by_us(folder, model, **options):
    """Trains an adapter and merges it. Returns the trained model's logits and the merged model."""
    kind, base = type(model), saved(model, folder / "base")
    lora = saved(model := trained(model, **options), folder / "lora")
    ckptscope.convert(base, folder / "merged", adapter=lora, strict=True)
    merged, report = kind.from_pretrained(folder / "merged", output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return logits(model), merged


@pytest.mark.parametrize("case", TIED)
def test_a_tied_model(tmp_path, case):
    build, options = TIED[case]
    expected, merged = merged_by_us(tmp_path, build(), **options)
    torch.testing.assert_close(logits(merged), expected)
    comparison = ckptscope.diff(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")
    assert comparison.verdict == "equivalent"
    assert comparison.settings == []
    assert ckptscope.check(tmp_path / "merged", strict=True).ok


def test_an_untied_merge_says_so_in_its_config(tmp_path):
    _, merged = merged_by_us(tmp_path, tied_llama(), target_modules=["lm_head"])
    assert merged.config.tie_word_embeddings is False


@pytest.mark.parametrize("case", KEPT_TIED)
def test_an_adapter_that_peft_tied_is_added_once(tmp_path, case):
    build, options = KEPT_TIED[case]
    expected, merged = merged_by_us(tmp_path, build(), ensure_weight_tying=True, **options)
    torch.testing.assert_close(logits(merged), expected)
    assert merged.config.tie_word_embeddings is True


@pytest.mark.parametrize("case", PARTED_ALL_THE_SAME)
def test_a_tie_that_peft_was_asked_for_and_did_not_keep(tmp_path, case):
    build, options = PARTED_ALL_THE_SAME[case]
    expected, merged = merged_by_us(tmp_path, build(), ensure_weight_tying=True, **options)
    torch.testing.assert_close(logits(merged), expected)
    comparison = ckptscope.diff(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")
    assert comparison.verdict == "equivalent"


def test_tied_halves_that_drifted_apart_on_a_narrow_base(tmp_path):
    """PEFT casts an adapter to float32, after which the head's halves are copies."""
    base = saved(model := tied_llama().bfloat16(), tmp_path / "base")
    model = trained(model, target_modules=BOTH, ensure_weight_tying=True)
    lora = saved(model, tmp_path / "lora")
    ckptscope.convert(base, tmp_path / "merged", adapter=lora, dtype="float32")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype="float32")
    torch.testing.assert_close(logits(merged), logits(model.float()))


def test_a_tie_that_peft_kept_fits_a_model_that_we_could_not_untie(tmp_path):
    base = saved(model := tied_llama(), tmp_path / "base")
    lora = saved(trained(model, target_modules=BOTH, ensure_weight_tying=True), tmp_path / "lora")
    edit_json(base / "config.json", model_type="unheard_of")
    (result,) = ckptscope.check(lora, base=base).checkpoints
    assert not [text for text in result.not_checked if "fits the base" in text]


@pytest.mark.parametrize(
    ("case", "name"),
    [("both", "lora_A.weight"), ("both", "lora_B.weight"), ("saved-whole", "weight")],
)
def test_one_value_that_differs_in_the_head_unties_it(tmp_path, case, name):
    def change_the_head(tensors):
        tensors[f"base_model.model.lm_head.{name}"][-1, -1] += 1

    build, options = KEPT_TIED[case]
    base = saved(model := build(), tmp_path / "base")
    lora = saved(trained(model, ensure_weight_tying=True, **options), tmp_path / "lora")
    edit_tensors(lora / "adapter_model.safetensors", change_the_head)
    ckptscope.convert(base, tmp_path / "merged", adapter=lora)
    assert "lm_head.weight" in load_file(tmp_path / "merged/model.safetensors")


def test_a_head_whose_bias_peft_dropped_is_refused(tmp_path):
    base = saved(model := tiny("PhiForCausalLM", tie_word_embeddings=True), tmp_path / "base")
    options = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}
    lora = saved(trained(model, ensure_weight_tying=True, **options), tmp_path / "lora")
    with pytest.raises(ckptscope.UsageError, match="bias"):
        ckptscope.convert(base, tmp_path / "merged", adapter=lora)


def test_a_classifier_gains_no_output_head(tmp_path):
    model = llama(transformers.LlamaForSequenceClassification, tie_word_embeddings=True)
    options = {"target_modules": ["embed_tokens"], "task_type": "SEQ_CLS"}
    expected, merged = merged_by_us(tmp_path, model, **options)
    torch.testing.assert_close(logits(merged), expected)


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], BOTH], ids=str)
def test_a_merge_that_kept_the_tie_is_different(tmp_path, targets):
    base = saved(model := tied_llama(), tmp_path / "base")
    lora = saved(model := trained(model, target_modules=targets), tmp_path / "lora")
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.merge()  # into the one matrix, as PEFT long did
    wrong = saved(model.unload(), tmp_path / "wrong")
    comparison = ckptscope.diff(base, wrong, adapter=lora)
    assert comparison.verdict == "different"
    assert "still tied" in comparison.adapter.answer


def test_a_head_that_a_torch_file_stores_as_the_same_tensor(tmp_path, out):
    base = torch_file(tmp_path / "base.bin", (model := tied_llama()).state_dict())
    lora = saved(model := trained(model, target_modules=["embed_tokens"]), tmp_path / "lora")
    conversion = ckptscope.convert(base, out, adapter=lora)
    (merged := llama()).load_state_dict(load_file(out))
    torch.testing.assert_close(logits(merged), logits(model))
    assert "set tie_word_embeddings to false" in conversion.warnings[0]


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["shared"]], ids=str)
def test_a_tie_that_no_config_can_undo_is_refused(tmp_path, targets):
    base = saved(model := t5(), tmp_path / "base")
    lora = saved(trained(model, target_modules=targets), tmp_path / "lora")
    with pytest.raises(ckptscope.UsageError, match="can't be applied"):
        ckptscope.convert(base, tmp_path / "merged", adapter=lora)


def loaded_by_peft(base, lora):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    return peft.PeftModel.from_pretrained(model, lora)


@pytest.mark.parametrize(
    ("build", "targets", "edit"),
    [
        (llama, ["q_proj"], lambda config: config.update(fan_in_fan_out=True)),
        (gpt2, ["attn.c_proj"], lambda config: config.update(fan_in_fan_out=False)),
        (llama, ["q_proj"], lambda config: config.pop("lora_alpha")),
    ],
    ids=["linear-said-to-be-conv1d", "conv1d-said-to-be-linear", "no-alpha"],
)
def test_a_config_that_peft_corrects(tmp_path, build, targets, edit):
    base = saved(model := build(), tmp_path / "base")
    lora = saved(trained(model, target_modules=targets, lora_alpha=2), tmp_path / "lora")
    edit(config := json.loads((lora / "adapter_config.json").read_text()))
    (lora / "adapter_config.json").write_text(json.dumps(config))
    ckptscope.convert(base, tmp_path / "merged", adapter=lora)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), logits(loaded_by_peft(base, lora)))


@pytest.mark.parametrize("start", ["gaussian", "orthogonal", "mica", "nora"])
def test_an_initialization_that_leaves_the_base(tmp_path, start):
    expected, merged = merged_by_us(
        tmp_path, llama(), target_modules=["q_proj"], init_lora_weights=start
    )
    torch.testing.assert_close(logits(merged), expected)


@pytest.mark.parametrize("start", ["pissa_niter_4", "astra", "a_new_one"])
def test_any_other_initialization_is_refused(tmp_path, start):
    base = saved(model := llama(), tmp_path / "base")
    lora = saved(trained(model, target_modules=["q_proj"]), tmp_path / "lora")
    edit_json(lora / "adapter_config.json", init_lora_weights=start)
    with pytest.raises(ckptscope.UsageError, match=start):
        ckptscope.convert(base, tmp_path / "merged", adapter=lora)


def test_a_square_layer_of_unknown_class_is_refused(tmp_path, out):
    base = safetensors_file(tmp_path / "base.safetensors", (model := llama()).state_dict())
    lora = saved(trained(model, target_modules=["q_proj"]), tmp_path / "lora")
    edit_json(lora / "adapter_config.json", fan_in_fan_out=True)
    with pytest.raises(ckptscope.UsageError, match="nothing shows whether"):
        ckptscope.convert(base, out, adapter=lora)


@pytest.mark.parametrize(("alpha", "scale"), [(8.0, 2), (0.0, 1), (None, 1)])
def test_the_scale_of_a_gguf_adapter(tmp_path, out, alpha, scale):
    """llama.cpp multiplies by `alpha ? alpha / rank : 1`, and reads an absent alpha as 0."""
    name, down, up = "blk.0.ffn_up.weight", torch.randn(4, 32), torch.randn(48, 4)
    base = gguf_file(tmp_path / "base.gguf", {name: torch.zeros(48, 32)})
    fields = {"general.type": "adapter", "adapter.type": "lora"}
    fields |= {} if alpha is None else {"adapter.lora.alpha": alpha}
    halves = {f"{name}.lora_a": down, f"{name}.lora_b": up}
    ckptscope.convert(base, out, adapter=gguf_file(tmp_path / "lora.gguf", halves, fields=fields))
    torch.testing.assert_close(load_file(out)[name], scale * up @ down)


class TestAnUpdateTooSmallForBfloat16:
    @pytest.fixture
    def folders(self, tmp_path):
        base = saved(model := llama().bfloat16(), tmp_path / "base")
        lora = saved(trained(model, target_modules=["q_proj"], lora_alpha=0.002), tmp_path / "lora")
        return base, lora, tmp_path / "merged"

    def test_is_refused_with_the_choices(self, run, folders):
        base, lora, merged = folders
        outcome = run("convert", base, "--adapter", lora, "-o", merged)
        assert outcome.code == 2
        assert "--dtype float32" in outcome.err
        assert not merged.exists()

    def test_is_kept_in_float32(self, folders):
        base, lora, merged = folders
        ckptscope.convert(base, merged, adapter=lora, dtype="float32", strict=True)
        assert ckptscope.diff(base, merged, adapter=lora).adapter.applied == pytest.approx(1, 1e-3)

    def test_may_be_lost_on_request(self, folders):
        base, lora, merged = folders
        (warning,) = ckptscope.convert(base, merged, adapter=lora, dtype="bfloat16").warnings
        kept = ckptscope.diff(base, merged, adapter=lora).adapter.applied
        assert f"keeps {kept:.0%} of it" in warning


names = st.lists(st.sampled_from(["a", "b", "1", "11", "a_1"]), min_size=1, max_size=3).map(
    ".".join
)


@given(
    st.lists(
        names | st.sampled_from(["^a.*", r"b\.1", "a|b", "a..", "^a", "^a.1$", r"a\.1"]), max_size=8
    ),
    names,
)
def test_rank_patterns_match_as_in_peft(patterns, module):
    ranks = {pattern: rank for rank, pattern in enumerate(patterns, 1)}
    expected = ranks.get(get_pattern_key(ranks, module), 99)
    assert ModuleSettings({"r": 99, "rank_pattern": ranks}).get(module, "r") == expected


def test_plain_rank_patterns_need_no_regular_expression(monkeypatch):
    monkeypatch.setattr(ckptscope.model.adapters.peft_config, "pattern_matches", None)
    ranks = {f"model.layers.{layer}.mlp.up_proj": layer for layer in range(600)}
    assert ModuleSettings({"rank_pattern": ranks}).get("model.layers.559.mlp.up_proj", "r") == 559


def test_an_anchored_rank_pattern_is_tried_only_on_its_own_module(monkeypatch):
    tried = []

    def pattern_matches(pattern, module):
        tried.append(pattern)
        return True

    monkeypatch.setattr(ckptscope.model.adapters.peft_config, "pattern_matches", pattern_matches)
    ranks = {rf"^model\.layers\.{layer}\.fc$": layer for layer in range(600)}
    assert ModuleSettings({"rank_pattern": ranks}).get("model.layers.559.fc", "r") == 559
    assert len(tried) == 1
