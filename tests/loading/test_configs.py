import json
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
from builders import FIXTURES, write
from invariants import read, rows, torch_rows
from models import edit_json, edit_tensors, llama, resnet, saved, tiny

import ckptscope
from ckptscope.architectures.errors import NotKnownError
from ckptscope.layouts import config_models


def test_a_transformers_config(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=20, n_positions=6)
    model = transformers.GPT2LMHeadModel(config).bfloat16()
    model.save_pretrained(tmp_path)
    manifest = read(tmp_path / "config.json")
    assert manifest.format == "config"
    assert rows(manifest) == torch_rows(model.state_dict())
    assert manifest.totals.parameters == model.num_parameters() == read(tmp_path).totals.parameters
    comparison = ckptscope.diff(tmp_path / "config.json", tmp_path)
    assert comparison.verdict == "equivalent"
    assert comparison.values_compared is False


@pytest.mark.parametrize("has_libraries", [True, False])
def test_remote_code_is_never_run(tmp_path, run, monkeypatch, has_libraries):
    if not has_libraries:
        hide_libraries(monkeypatch)
    write(tmp_path / "custom.py", f"open({str(tmp_path / 'witness')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    outcome = run(
        "tree",
        write(tmp_path / "config.json", json.dumps({"model_type": "custom", "auto_map": auto_map})),
    )
    assert outcome.code == 2
    assert "remote code" in outcome.err
    assert not (tmp_path / "witness").exists()


@pytest.fixture
def without_tables(monkeypatch):
    def not_known(stated, label):
        raise NotKnownError("the tables have no such model")

    monkeypatch.setattr(config_models, "tensors_from_tables", not_known)


def hide_libraries(monkeypatch):
    for package in ("torch", "transformers", "diffusers"):
        monkeypatch.setitem(sys.modules, package, None)


def small_vae():
    import diffusers

    return diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4)


def small_marian():
    import transformers

    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 20}
    ids = {"pad_token_id": 0, "decoder_start_token_id": 0}
    return transformers.MarianMTModel(transformers.MarianConfig(**sizes, **ids))


MODELS = {
    "experts that are saved one by one": lambda: tiny("MixtralForCausalLM", num_local_experts=3),
    "a head that is renamed on saving": lambda: tiny("GPTNeoXForCausalLM"),
    "layers that are renamed on saving": lambda: tiny("ViTForImageClassification", image_size=32),
    "a tied head and bias": lambda: tiny("BertForMaskedLM").half(),
    "an infinite setting": lambda: tiny("Mamba2ForCausalLM", num_heads=8, head_dim=8),
    "batch norms": resnet,
    "diffusers": small_vae,
}


@pytest.mark.parametrize("case", MODELS)
@pytest.mark.parametrize("source", ["tables", "library"])
def test_a_config_lists_what_a_save_has(tmp_path, monkeypatch, request, case, source):
    saved(model := MODELS[case](), tmp_path)
    if source == "tables":
        hide_libraries(monkeypatch)
    else:
        request.getfixturevalue("without_tables")
    described = read(tmp_path / "config.json")
    listed = {(own.name, own.dtype, own.shape) for own in described.tensors}
    assert {(own.name, own.dtype, own.shape) for own in read(tmp_path).tensors} <= listed
    assert described.totals.parameters == model.num_parameters()
    assert ckptscope.diff(tmp_path / "config.json", tmp_path).ok


def test_tensors_that_a_class_never_saves_are_no_difference(tmp_path):
    comparison = ckptscope.diff(saved(small_marian(), tmp_path) / "config.json", tmp_path)
    assert comparison.verdict == "equivalent"
    assert "model.encoder.embed_positions.weight" in comparison.to_json()["ignored"]


def test_older_names_that_the_loader_takes_are_no_difference(tmp_path):
    def as_published(tensors):
        for name in list(tensors):
            tensors[name.replace("LayerNorm.weight", "LayerNorm.gamma")] = tensors.pop(name)

    edit_tensors(saved(model := tiny("BertModel"), tmp_path) / "model.safetensors", as_published)
    _, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert ckptscope.diff(tmp_path / "config.json", tmp_path).verdict == "equivalent"


def test_a_t5_whose_head_is_stored_apart(tmp_path):
    import torch

    model = tiny("T5ForConditionalGeneration", d_ff=24, d_kv=4)
    head = {"lm_head.weight": torch.randn_like(model.lm_head.weight)}
    edit_tensors(saved(model, tmp_path) / "model.safetensors", lambda tensors: tensors.update(head))
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    loaded = type(model).from_pretrained(tmp_path)
    assert read(tmp_path / "config.json").totals.parameters == loaded.num_parameters()
    assert ckptscope.diff(tmp_path / "config.json", tmp_path).ok


def test_a_save_that_lost_a_tensor_differs_from_its_config(tmp_path):
    weights = saved(llama(), tmp_path) / "model.safetensors"
    edit_tensors(weights, lambda tensors: tensors.pop("lm_head.weight"))
    comparison = ckptscope.diff(tmp_path / "config.json", tmp_path)
    assert comparison.to_json()["only_in_a"] == ["lm_head.weight"]


@pytest.mark.parametrize("model_type", ["bark", "clap", "deepseek_v4", "radio"])
def test_buffers_that_hold_no_floats(tmp_path, request, model_type):
    import transformers

    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    by_tables = {own.name: own.dtype for own in read(tmp_path / "config.json").tensors}
    request.getfixturevalue("without_tables")
    assert by_tables == {own.name: own.dtype for own in read(tmp_path / "config.json").tensors}


def test_more_experts_than_any_model_has(tmp_path, run, monkeypatch):
    hide_libraries(monkeypatch)
    stated = {"model_type": "mixtral", "num_local_experts": 10**12}
    outcome = run("tree", write(tmp_path / "config.json", json.dumps(stated)))
    assert outcome.code == 2
    assert "beyond any real model's" in outcome.err


def test_a_config_that_its_class_refuses(tmp_path, run):
    edit_json(saved(llama(), tmp_path) / "config.json", num_attention_heads=5)
    outcome = run("tree", tmp_path / "config.json")
    assert outcome.code == 2
    assert "num_attention_heads = 5" in outcome.err


def test_a_missing_package_names_its_extra(run, monkeypatch, without_tables):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert (
        "pip install torch transformers" in run("tree", FIXTURES / "pairs/llama/hf/config.json").err
    )


def test_a_class_that_the_tables_lack_is_not_taken_for_another(tmp_path, run, monkeypatch):
    edit_json(saved(llama(), tmp_path) / "config.json", architectures=["NewerForCausalLM"])
    hide_libraries(monkeypatch)
    outcome = run("tree", tmp_path / "config.json")
    assert outcome.code == 2
    assert "NewerForCausalLM" in outcome.err


def test_an_mmpretrain_config_needs_trust(tmp_path, run):
    path = write(tmp_path / "net.py", f"open({str(tmp_path / 'witness')!r}, 'w')\nmodel = dict()\n")
    outcome = run("tree", path)
    assert outcome.code == 2
    assert "--trust-config" in outcome.err
    assert not (tmp_path / "witness").exists()


@pytest.mark.filterwarnings("ignore")
def test_mmpretrain_configs(tmp_path, monkeypatch):
    # mmpretrain imports torchvision, which has no build that goes with the CPU torch of the tests.
    for suffix in (
        "",
        ".ops",
        ".ops.boxes",
        ".transforms",
        ".transforms.functional",
        ".transforms.transforms",
    ):
        module = types.ModuleType(f"torchvision{suffix}")
        module.__spec__, module.InterpolationMode = ModuleSpec(module.__name__, None), object
        monkeypatch.setitem(sys.modules, module.__name__, module)
    import mmengine
    import mmpretrain

    source = Path(mmpretrain.__file__).parent / ".mim/configs/resnet/resnet18_8xb16_cifar10.py"
    paths = [source, tmp_path / "net.json", tmp_path / "net.yml"]
    for path in paths[1:]:
        mmengine.Config.fromfile(source).dump(path)
    for path in paths:
        totals = read(path, trust_config=True).totals
        assert totals.tensors == 122
        assert totals.parameters == 11_173_962
