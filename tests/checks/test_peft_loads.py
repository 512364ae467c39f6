"""Whether a LoRA loads on its base, with `PeftModel.from_pretrained` as the oracle."""

import json
import shutil

import diffusers
import peft
import pytest
import torch
import transformers
from builders import FIXTURES, safetensors_file
from models import LLAMA, edit_json, edit_tensors, gpt2, llama, resnet, saved, tiny, trained

import ckptscope
from ckptscope.architectures.tables import release_name
from ckptscope.checks.loading.peft.lora_config import RELEASE

ATTENTION = ["q_proj", "v_proj"]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
CLASSIFIER = transformers.AutoModelForSequenceClassification


def checked(lora, base):
    (result,) = ckptscope.check(lora, base=base, quick=True).checkpoints
    return result


def peft_loads(lora, base, model_class=transformers.AutoModelForCausalLM, **options):
    """Whether peft loads it with no tensor missing or left over."""
    model = model_class.from_pretrained(base, **options)
    try:
        peft.PeftModel.from_pretrained(model, lora, strict_adapter_check="error")
    except Exception:
        return False
    return True


def sole_fault(lora, base):
    result = checked(lora, base)
    assert result.loads is False
    (fault,) = result.faults
    return fault


def tuned(folder, model, **options):
    base = saved(model, folder / "base")
    return saved(trained(model, **{"target_modules": ATTENTION} | options), folder / "lora"), base


def rename(lora, old, new):
    def change(tensors):
        tensors.update({name.replace(old, new): tensors.pop(name) for name in list(tensors)})

    edit_tensors(lora / WEIGHTS, change)


def drop(lora, word):
    def change(tensors):
        for name in [name for name in tensors if word in name]:
            del tensors[name]

    edit_tensors(lora / WEIGHTS, change)


def tied_llama():
    return llama(tie_word_embeddings=True)


def vit():
    return tiny("ViTForImageClassification", image_size=8, patch_size=4)


def llava():
    sight = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sight |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(vision_config=sight, text_config=dict(LLAMA))
    return transformers.LlavaForConditionalGeneration(config)


def flux():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)


@pytest.fixture
def pair(tmp_path):
    return tuned(tmp_path, llama(), task_type="CAUSAL_LM")


def test_the_answer_is_for_the_release_that_the_tests_ask():
    assert release_name("peft", peft.__version__) == RELEASE


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (llama, {"task_type": "CAUSAL_LM"}),
        (llama, {"target_modules": "all-linear", "use_dora": True}),
        (llama, {"target_modules": r".*\.1\..*_proj", "exclude_modules": ["k_proj"]}),
        (llama, {"rank_pattern": {"layers.1.self_attn.q_proj": 2}, "layers_to_transform": 1}),
        (llama, {"layers_to_transform": [0], "layers_pattern": "layers"}),
        (llama, {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["mlp"]}),
        (lambda: llama(attention_bias=True), {"lora_bias": True, "bias": "all"}),
        (tied_llama, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (tied_llama, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (gpt2, {"target_modules": ["c_attn", "wte"], "use_dora": True}),
        (resnet, {"target_modules": ["convolution"], "use_dora": True}),
        (vit, {"modules_to_save": ["classifier"]}),
        (llava, {"task_type": "CAUSAL_LM"}),
        (lambda: tiny("MixtralForCausalLM"), {}),
        (flux, {"target_modules": ["to_q", "to_out.0"]}),
    ],
)
def test_what_peft_saves_loads(tmp_path, build, options):
    model = build()
    lora, base = tuned(tmp_path, model, **options)
    assert peft_loads(lora, base, type(model))
    result = checked(lora, base)
    assert (result.loads, result.faults) == (True, [])
    assert result.answer.model_class == type(model).__name__


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"target_modules": ".*query"}, "(.*query) pick nothing in LlamaForCausalLM"),
        ({"target_modules": [*ATTENTION, "mlp"]}, "refuses to adapt: model.layers.{0..1}.mlp"),
        ({"target_modules": [*ATTENTION, "up_proj"]}, "lacks 2 modules of the base"),
        ({"target_modules": "all-linear"}, "lacks 10 modules of the base"),
        ({"exclude_modules": ".*v_proj"}, "leaves out 2 updates"),
        ({"layers_to_transform": [1]}, "leaves out 2 updates: model.layers.0."),
        ({"layers_to_transform": [1], "layers_pattern": "h"}, "pick nothing"),
        ({"modules_to_save": ["lm_head"]}, "lacks lm_head.weight"),
        ({"rank_pattern": {"v_proj": 2}}, "says rank 2"),
        ({"lora_bias": True}, "lora_B.bias"),
    ],
)
def test_a_config_that_asks_for_other_tensors(pair, changes, cause):
    edit_json(pair[0] / CONFIG, **changes)
    assert not peft_loads(*pair)
    assert cause in sole_fault(*pair).message


@pytest.mark.parametrize(
    "changes",
    [
        {"r": "4"},
        {"r": 4.0},
        {"lora_alpha": None},
        {"lora_dropout": 2},
        {"rank_pattern": None},
        {"task_type": "TEXT"},
        {"bias": "some"},
        {"target_modules": "("},
        {"layers_pattern": "layers"},
        {"target_modules": ".*[qv]_proj", "layers_to_transform": [0, 1]},
        {"lora_bias": True, "init_lora_weights": "gaussian"},
    ],
)
def test_a_config_that_peft_refuses(pair, changes):
    edit_json(pair[0] / CONFIG, **changes)
    assert not peft_loads(*pair)
    fault = sole_fault(*pair)
    assert (fault.rule, fault.code) == ("lora-config", "invalid-config")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("model.layers", "layers", "`model.` inserted"),
        ("model.layers", "_orig_mod.model.layers", "`_orig_mod.` removed"),
        (".weight", ".french.weight", "doesn't find 4 updates"),
        ("base_model.model.model.", "base_model.layers.", "no target exists"),
        ("base_model.", "module.base_model.", "start with `module.`"),
    ],
)
def test_names_that_peft_does_not_find(pair, old, new, cause):
    rename(pair[0], old, new)
    assert not peft_loads(*pair)
    assert cause in sole_fault(*pair).message


def test_names_that_keep_the_default_adapters(pair):
    rename(pair[0], ".weight", ".default.weight")
    assert peft_loads(*pair)
    assert checked(*pair).loads is True


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (flux, "pick nothing in FluxTransformer2DModel"),
        (gpt2, "pick nothing in GPT2LMHeadModel"),
        (lambda: llama(hidden_size=64), "another width"),
        (lambda: llama(num_key_value_heads=4), "2 of 4 targets have another shape"),
        (lambda: llama(num_hidden_layers=1), "the base lacks 2 of 4 targets"),
    ],
)
def test_another_base(tmp_path, build, cause):
    lora, _ = tuned(tmp_path, tiny("Qwen2ForCausalLM"), task_type="CAUSAL_LM")
    base = saved(model := build(), tmp_path / "other")
    assert not peft_loads(lora, base, type(model))
    assert cause in sole_fault(lora, base).message


def test_a_diffusion_lora_on_a_base_with_other_names_is_unverified(tmp_path):
    module = "transformer.transformer_blocks.0.attn.to_q"
    halves = {f"{module}.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}
    lora = safetensors_file(tmp_path / "qwen.safetensors", halves)
    blocks = {"double_blocks.0.img_attn.qkv.weight": torch.ones(12, 4)}
    base = safetensors_file(tmp_path / "flux.safetensors", blocks)
    assert checked(lora, base).verdict == "unverified"


@pytest.fixture
def classifier(tmp_path):
    base = saved(llama(), tmp_path / "base")
    model = CLASSIFIER.from_pretrained(base, num_labels=3)
    return saved(trained(model, task_type="SEQ_CLS"), tmp_path / "lora"), base


def test_a_classifier_loads_with_the_labels_of_its_head(classifier):
    assert peft_loads(*classifier, CLASSIFIER, num_labels=3)
    result = checked(*classifier)
    assert (result.loads, result.answer.model_class) == (True, "LlamaForSequenceClassification")
    assert "num_labels=3" in " ".join(result.checked)


def test_a_classifier_without_its_head(classifier):
    drop(classifier[0], "score")
    edit_json(classifier[0] / CONFIG, modules_to_save=None)
    assert not peft_loads(*classifier, CLASSIFIER, num_labels=3)
    assert "score.weight is in neither the adapter nor the base" in sole_fault(*classifier).message


def test_a_head_with_an_absurd_number_of_labels(classifier):
    head = {"base_model.model.score.weight": torch.ones(10**12, 0)}
    edit_tensors(classifier[0] / WEIGHTS, lambda tensors: tensors.update(head))
    assert checked(*classifier).loads is False


def test_a_pooler_that_nothing_fills(tmp_path):
    base = saved(tiny("BertForMaskedLM"), tmp_path / "base")
    model, report = CLASSIFIER.from_pretrained(base, output_loading_info=True)
    assert "bert.pooler.dense.weight" in report["missing_keys"]
    lora = saved(trained(model, task_type="SEQ_CLS"), tmp_path / "lora")
    assert "bert.pooler.* is in neither" in sole_fault(lora, base).message

    bare = transformers.AutoModel.from_pretrained(base)
    result = checked(saved(trained(bare, task_type="FEATURE_EXTRACTION"), lora), base)
    assert (result.verdict, result.loads) == ("pass", None)


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["embed_tokens"]}],
)
def test_a_base_that_must_first_be_resized(tmp_path, options):
    base = saved(model := llama(), tmp_path / "base")
    model.resize_token_embeddings(100, mean_resizing=False)
    resized = saved(model, tmp_path / "resized")
    lora = saved(trained(model, **options), tmp_path / "lora")
    assert not peft_loads(lora, base)
    assert "resize_token_embeddings(100)" in sole_fault(lora, base).hint
    assert checked(lora, resized).loads is True


@pytest.mark.parametrize(
    ("targets", "old", "new", "loads"),
    [
        (".*language_model.*q_proj", "model.language_model", "language_model.model", True),
        (".*vision_tower.*q_proj", "model.model.vision_tower", "model.vision_tower", False),
    ],
)
def test_names_from_before_transformers_moved_the_modules(tmp_path, targets, old, new, loads):
    lora, base = tuned(tmp_path, llava(), target_modules=targets)
    rename(lora, old, new)
    assert peft_loads(lora, base, transformers.LlavaForConditionalGeneration) is loads
    assert checked(lora, base).loads is loads


def test_targets_that_transformers_renamed(tmp_path):
    lora, base = tuned(tmp_path, vit(), target_modules=["q_proj"])
    rename(lora, "attention.q_proj", "attention.attention.query")
    rename(lora, "vit.layers", "vit.encoder.layer")
    edit_json(lora / CONFIG, target_modules=["query"])
    assert not peft_loads(lora, base, transformers.ViTForImageClassification)
    assert "renames those layers" in sole_fault(lora, base).message


def test_a_layer_that_peft_refuses_in_a_mamba(tmp_path):
    lora, base = tuned(tmp_path, tiny("MambaForCausalLM"), target_modules=["x_proj"])
    edit_json(lora / CONFIG, target_modules=["x_proj", "out_proj"])
    assert not peft_loads(lora, base)
    assert "refuses to adapt" in sole_fault(lora, base).message


def test_the_spare_biases_that_peft_writes_are_no_false_alarm(tmp_path):
    lora, base = tuned(tmp_path, vit(), modules_to_save=["classifier"], bias="all")
    model = transformers.ViTForImageClassification.from_pretrained(base)
    with pytest.warns(UserWarning, match="Found unexpected adapter keys.*modules_to_save.bias"):
        peft.PeftModel.from_pretrained(model, lora)
    assert checked(lora, base).loads is True


def test_a_value_head_is_a_note(pair):
    head = {"base_model.model.v_head.weight": torch.ones(1, 32)}
    edit_tensors(pair[0] / WEIGHTS, lambda tensors: tensors.update(head))
    result = checked(*pair)
    assert (result.verdict, result.loads) == ("pass", True)
    assert "unused-weights" in {item.code for item in result.manifest.findings}


def test_a_base_in_bitsandbytes(pair, tmp_path):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(pair[1], quantization_config=config)
    base = saved(model, tmp_path / "narrow")
    assert peft_loads(pair[0], base)
    assert checked(pair[0], base).loads is True


def test_a_base_in_another_quantization_passes_without_an_answer(tmp_path):
    base = FIXTURES / "compressed_models/int8"
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(base))
    result = checked(saved(trained(model), tmp_path), base)
    assert (result.verdict, result.loads) == ("pass", None)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda base: (base / "config.json").unlink(),
        lambda base: edit_json(base / "config.json", model_type="unheard_of"),
        lambda base: edit_json(base / "config.json", num_hidden_layers=3),
    ],
)
def test_a_base_whose_class_is_in_doubt_is_unverified(pair, spoil):
    spoil(pair[1])
    result = checked(*pair)
    assert (result.verdict, result.loads) == ("unverified", None)


@pytest.mark.parametrize("value", [None, "(", 0, -1, 2.5, True, [], [[1]], ["("], {"(": 1}])
def test_any_json_in_the_config_gets_an_answer(pair, tmp_path, value):
    lora, base = pair
    other = shutil.copytree(lora, tmp_path / "other")
    stated = json.loads((lora / CONFIG).read_text())
    for key in stated:
        (other / CONFIG).write_text(json.dumps(stated | {key: value}))
        results = ckptscope.check(other, base=base, quick=True).checkpoints
        if any(result.loads for result in results):
            assert peft_loads(other, base), key
