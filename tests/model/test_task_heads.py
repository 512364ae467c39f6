"""An adapter with a new task head merges into a model that its own config describes."""

import json
import shutil

import pytest
import torch
import transformers
from builders import torch_file
from models import edit_json, edit_tensors, gpt2, llama, saved, tiny, trained
from safetensors.torch import load_file

import ckptscope

IDS = torch.arange(3, 15)[None]
SEQUENCES = transformers.AutoModelForSequenceClassification
TOKENS = transformers.AutoModelForTokenClassification
ANSWERS = transformers.AutoModelForQuestionAnswering
SENTIMENT = {"id2label": {0: "bad", 1: "good"}, "problem_type": "single_label_classification"}


def classifier():
    return tiny("BertForSequenceClassification", **SENTIMENT)


def outputs(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS)[0]


def tuned(folder, model, auto_class, settings, **options):
    """Returns the base's folder, the adapter's, and the trained model."""
    base = saved(model, folder / "base")
    model = auto_class.from_pretrained(base, ignore_mismatched_sizes=True, **settings)
    model = trained(model, **options)
    return base, saved(model, folder / "lora"), model


def merged(base, lora):
    """Returns the merged model, as the class that its config names loads it."""
    folder = base.parent / "merged"
    ckptscope.convert(base, folder, adapter=lora, strict=True)
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


CASES = {
    "untied": (llama, SEQUENCES, {"num_labels": 3}, {"task_type": "SEQ_CLS"}),
    "two-labels": (gpt2, SEQUENCES, {}, {"task_type": "SEQ_CLS", "fan_in_fan_out": True}),
    "bare-base": (
        lambda: tiny("BertModel"),
        SEQUENCES,
        {"num_labels": 5},
        {"task_type": "SEQ_CLS"},
    ),
    "level-unlike-the-type": (
        lambda: tiny("DebertaV2Model", pooler_hidden_size=32),
        SEQUENCES,
        {"num_labels": 3},
        {"task_type": "SEQ_CLS", "modules_to_save": ["pooler"]},
    ),
    "two-layers": (
        lambda: tiny("RobertaForMaskedLM"),
        SEQUENCES,
        {"num_labels": 40},
        {"task_type": "SEQ_CLS"},
    ),
    "regression-on-a-classifier": (
        classifier,
        SEQUENCES,
        {"num_labels": 1, "problem_type": "regression"},
        {"task_type": "SEQ_CLS"},
    ),
    "head-of-the-same-shape": (classifier, TOKENS, {}, {"task_type": "TOKEN_CLS"}),
    "answers": (lambda: tiny("BertForMaskedLM"), ANSWERS, {}, {"task_type": "QUESTION_ANS"}),
    "no-task": (llama, TOKENS, {"num_labels": 7}, {"modules_to_save": ["score"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_fitted_merged_and_proved(tmp_path, case):
    build, auto_class, settings, options = CASES[case]
    base, lora, model = tuned(tmp_path, build(), auto_class, settings, **options)
    assert ckptscope.check(lora, base=base).checkpoints[0].loads is True

    ours = merged(base, lora)
    assert type(ours) is type(model.get_base_model())
    torch.testing.assert_close(outputs(ours), outputs(model))
    assert ckptscope.check(tmp_path / "merged").checkpoints[0].loads is True
    comparison = ckptscope.diff(base, tmp_path / "merged", adapter=lora)
    assert comparison.ok
    assert comparison.settings == []
    assert ckptscope.diff(
        base, saved(model.merge_and_unload(), tmp_path / "theirs"), adapter=lora
    ).ok


@pytest.fixture
def on_llama(tmp_path):
    labels = {"id2label": {0: "no", 1: "maybe", 2: "yes"}, "pad_token_id": 7}
    return tuned(tmp_path, llama(), SEQUENCES, labels, task_type="SEQ_CLS")


def test_what_changed_is_said(on_llama, tmp_path):
    base, lora, _ = on_llama
    conversion = ckptscope.convert(base, tmp_path / "merged", adapter=lora)
    assert [own.name for own in conversion.left_out] == ["lm_head.weight"]
    assert conversion.notes == [
        "the merged model's class is LlamaForSequenceClassification",
        "no file names its 3 labels, so id2label in its config only numbers them",
    ]


def test_the_labels_of_a_config_beside_the_adapter(on_llama):
    base, lora, model = on_llama
    model.config.save_pretrained(lora)
    config = merged(base, lora).config
    assert config.label2id == {"no": 0, "maybe": 1, "yes": 2}
    assert config.pad_token_id == 7


def test_a_classifier_that_is_tuned_further_keeps_its_labels(tmp_path):
    base, lora, _ = tuned(tmp_path, classifier(), SEQUENCES, {}, task_type="SEQ_CLS")
    assert merged(base, lora).config.id2label == SENTIMENT["id2label"]


def test_a_merge_that_kept_the_old_head_is_proved(on_llama, tmp_path):
    base, lora, _ = on_llama
    merged(base, lora)
    kept = shutil.copytree(tmp_path / "merged", tmp_path / "kept")
    head = {"lm_head.weight": load_file(base / "model.safetensors")["lm_head.weight"]}
    edit_tensors(kept / "model.safetensors", lambda tensors: tensors.update(head))
    assert ckptscope.diff(base, kept, adapter=lora).ok


def test_a_base_that_stores_its_tied_head(tmp_path):
    model = llama(tie_word_embeddings=True)
    base, lora, tuned_model = tuned(tmp_path, model, SEQUENCES, {}, task_type="SEQ_CLS")
    (base / "model.safetensors").unlink()
    torch_file(base / "pytorch_model.bin", dict(reversed(model.state_dict().items())))
    torch.testing.assert_close(outputs(merged(base, lora)), outputs(tuned_model))


def test_a_layer_that_was_random_in_training_is_refused(tmp_path):
    base, lora, _ = tuned(tmp_path, tiny("BertForMaskedLM"), SEQUENCES, {}, task_type="SEQ_CLS")
    with pytest.raises(ckptscope.DamageError, match=r"needs bert\.pooler"):
        merged(base, lora)


def test_a_head_of_an_unknown_class_is_left_to_the_user(on_llama, tmp_path):
    base, lora, _ = on_llama
    edit_json(base / "config.json", model_type="unheard_of")
    (warning,) = ckptscope.convert(base, tmp_path / "merged", adapter=lora).warnings
    assert "set its class and labels" in warning


def test_a_processor_with_its_own_code_leaves_the_class_known(on_llama):
    base, lora, model = on_llama
    edit_json(base / "config.json", auto_map={"AutoProcessor": "someone/model--processing.Own"})
    assert type(merged(base, lora)) is type(model.get_base_model())
