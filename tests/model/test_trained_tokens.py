"""peft's `trainable_token_indices`, held against peft's own model."""

import peft
import pytest
import torch
import transformers
from builders import safetensors_file
from models import edit_json, edit_tensors, gpt2, llama, saved, tiny, trained, with_tokenizer
from safetensors.torch import load_file

import ckptscope

IDS = torch.arange(3, 15)[None]
TOKENS = [9, 4, 5, 95]


def tied():
    return llama(tie_word_embeddings=True)


def bert():
    return tiny("BertForMaskedLM")


def t5():
    return tiny("T5ForConditionalGeneration", d_kv=8, d_ff=48)


def logits(model, ids=IDS):
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=ids, **inputs).logits


def tuned(folder, model, tokens, rows=None, whole=False, **options):
    """Returns the base's folder, the adapter's, and the trained model."""
    base = saved(model, folder / "base")
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = trained(model, trainable_token_indices=tokens, **options)
    return base, saved(model, folder / "lora", save_embedding_layers=whole), model


def merged(base, lora, kind=transformers.LlamaForCausalLM):
    ckptscope.convert(base, base.parent / "merged", adapter=lora, strict=True)
    model, report = kind.from_pretrained(base.parent / "merged", output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


def checked(lora, base=None):
    (result,) = ckptscope.check(lora, base=base).checkpoints
    return result


# Each has the model, the option, further options, and whether the merged model is tied.
CASES = {
    "untied": (llama, TOKENS, {}, False),
    "tied": (tied, TOKENS, {}, True),
    "tied-on-request": (tied, TOKENS, {"ensure_weight_tying": True}, True),
    "table": (tied, {"embed_tokens": TOKENS}, {}, True),
    "untied-both": (llama, {"embed_tokens": TOKENS, "lm_head": [1, 2]}, {}, False),
    "tied-both-alike": (tied, {"embed_tokens": TOKENS, "lm_head": TOKENS}, {}, True),
    "tied-both-unlike": (tied, {"embed_tokens": TOKENS, "lm_head": [1, 2]}, {}, False),
    "tied-head-alone": (tied, {"lm_head": TOKENS}, {}, False),
    "update-to-the-tied-head": (tied, TOKENS, {"target_modules": ["lm_head"]}, False),
    "positions": (gpt2, {"wte": TOKENS, "wpe": [0]}, {"fan_in_fan_out": True}, True),
    "head-with-a-bias": (bert, TOKENS, {}, True),
    "head-by-a-short-name": (bert, {"word_embeddings": TOKENS, "decoder": TOKENS}, {}, False),
    "encoder-and-decoder": (t5, TOKENS, {}, True),
}


@pytest.mark.parametrize("whole", [False, True], ids=["rows", "embeddings-too"])
@pytest.mark.parametrize("case", CASES)
def test_it_is_fitted_merged_and_proved(tmp_path, case, whole):
    build, tokens, options, is_tied = CASES[case]
    kind = type(model := build())
    base, lora, model = tuned(tmp_path, model, tokens, whole=whole, **options)
    assert checked(lora, base).loads is True
    loaded = peft.PeftModel.from_pretrained(kind.from_pretrained(base), lora)
    torch.testing.assert_close(logits(loaded), logits(model))

    ours = merged(base, lora, kind)
    torch.testing.assert_close(logits(ours), logits(model))
    assert ours.config.tie_word_embeddings is is_tied
    assert ckptscope.diff(base, tmp_path / "merged", adapter=lora).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("build", [llama, tied])
def test_pefts_own_merge_is_proved(tmp_path, build, dtype):
    base, lora, model = tuned(tmp_path, build().to(dtype), TOKENS)
    theirs = saved(model.merge_and_unload(), tmp_path / "theirs")
    assert ckptscope.diff(base, theirs, adapter=lora).ok

    name = "model.embed_tokens.weight"
    original = load_file(base / "model.safetensors")[name]
    edit_tensors(theirs / "model.safetensors", lambda tensors: tensors.update({name: original}))
    assert not ckptscope.diff(base, theirs, adapter=lora).ok


@pytest.mark.parametrize(
    ("build", "whole"), [(llama, True), (tied, True), (bert, True), (tied, False)]
)
def test_a_grown_vocabulary(tmp_path, build, whole):
    kind = type(model := build())
    base, lora, model = tuned(tmp_path, model, [97, 96, 3], rows=98, whole=whole)
    ids = torch.tensor([[3, 96, 97]])
    torch.testing.assert_close(logits(merged(base, lora, kind), ids), logits(model, ids))
    theirs = saved(model.merge_and_unload(), tmp_path / "theirs")
    assert ckptscope.diff(base, theirs, adapter=lora).ok
    (fault,) = checked(lora, base).faults
    assert "must be resized" in fault.message


@pytest.mark.parametrize(
    ("build", "tokens", "cause"),
    [
        (tied, [97], "not all those between"),
        (llama, [96, 97], "no lm_head.weight of that size"),
        (bert, [96, 97], "no cls.predictions.bias of that size"),
    ],
)
def test_new_rows_that_were_never_saved_are_refused(tmp_path, build, tokens, cause):
    base, lora, _ = tuned(tmp_path, build(), tokens, rows=98)
    with pytest.raises(ckptscope.DamageError, match=cause):
        merged(base, lora)


def test_a_new_token_without_a_row_is_refused(tmp_path):
    base, lora, _ = tuned(tmp_path, tied(), [96], rows=98)
    with_tokenizer(lora, tokens=98)
    with pytest.raises(ckptscope.DamageError, match="rows to only 97"):
        merged(base, lora)


def test_one_use_of_a_shared_embedding_is_refused(tmp_path):
    base, lora, _ = tuned(tmp_path, t5(), {"encoder.embed_tokens": TOKENS})
    with pytest.raises(ckptscope.UsageError, match="several modules share"):
        merged(base, lora)


def test_a_head_that_may_be_tied_is_refused(tmp_path, out):
    base = safetensors_file(tmp_path / "base.safetensors", llama().state_dict())
    _, lora, _ = tuned(tmp_path, llama(), TOKENS)
    with pytest.raises(ckptscope.UsageError, match="no config says"):
        ckptscope.convert(base, out, adapter=lora)


@pytest.mark.parametrize(
    "option",
    [None, [1], [-1, 1, 2, 3], "4", {"lm_head": TOKENS}, {"embed_tokens": TOKENS, "lm_head": [1]}],
    ids=str,
)
def test_a_config_at_odds_with_the_rows(tmp_path, option):
    base, lora, _ = tuned(tmp_path, llama(), TOKENS)
    edit_json(lora / "adapter_config.json", trainable_token_indices=option)
    assert {fault.rule for fault in checked(lora).faults} == {"adapter-halves"}
    with pytest.raises(ckptscope.DamageError):
        merged(base, lora)


def test_an_untied_base_needs_the_rows_of_its_head(tmp_path):
    _, lora, _ = tuned(tmp_path, tied(), {"embed_tokens": TOKENS, "lm_head": TOKENS})
    base = saved(llama(), tmp_path / "untied")
    assert checked(lora, base).loads is False
    with pytest.raises(ckptscope.DamageError, match="lm_head"):
        merged(base, lora)


def test_it_is_described(tmp_path, run):
    _, lora, _ = tuned(tmp_path, tied(), TOKENS, whole=True)
    summary = ckptscope.inspect(lora).to_json()["checkpoints"][0]["adapter"]
    assert summary["trained_tokens"] == {"model.embed_tokens": TOKENS}
    assert summary["saved_whole"] == ["lm_head", "model.embed_tokens"]
    assert "4 trained in model.embed_tokens: 9, 4, 5" in run(lora).out
