"""A folder that `convert` writes loads, in the real library, as the model that was converted."""

import json
import re
import shutil
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from builders import FIXTURES, LFS_POINTER, torch_file, write
from models import edit_json, edit_tensors, llama, saved, with_tokenizer

import ckptscope
from ckptscope.layouts.model_files import TOKENIZER_FILES

CONFIG_CODE = """
from transformers import LlamaConfig

class OwnConfig(LlamaConfig):
    model_type = "own"
"""
MODEL_CODE = """
from transformers import LlamaForCausalLM
from .configuration_own import OwnConfig
from .helpers import NAME

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
    name = NAME
"""


@pytest.fixture
def model(tmp_path):
    return with_tokenizer(saved(llama(), tmp_path / "model"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", '{"model_type": "llama",}'),
        ("generation_config.json", ""),
        ("tokenizer.json", LFS_POINTER),
        ("tokenizer.json", '{"model": {"vocab": {'),
        ("tokenizer.model", LFS_POINTER),
    ],
)
def test_a_file_that_cant_be_read_is_not_dropped(run, model, out, name, text):
    write(model / name, text)
    outcome = run("convert", model, "-o", out)
    assert outcome.code == 2
    assert name in outcome.err
    assert not out.exists()


def test_the_weights_alone_need_no_other_file(model, out):
    write(model / "config.json", "{,}")
    assert ckptscope.convert(model, out / "weights.safetensors").ok


def test_custom_code_comes_along(model, out, monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", tmp_path / "code")
    monkeypatch.syspath_prepend(tmp_path / "code")
    write(model / "configuration_own.py", CONFIG_CODE)
    write(model / "modeling_own.py", MODEL_CODE)
    write(model / "helpers.py", "NAME = 'own'")
    write(model / "train.py", "")
    auto_map = {
        "AutoConfig": "configuration_own.OwnConfig",
        "AutoModelForCausalLM": "modeling_own.OwnModel",
        "AutoModel": "another/repository--modeling_other.Other",
    }
    edit_json(model / "config.json", model_type="own", auto_map=auto_map)
    ckptscope.convert(model, out, strict=True)
    assert names_in(model) - names_in(out) == {"train.py"}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert loaded.name == "own"


def test_a_custom_tokenizer_keeps_its_vocabulary(model, out):
    write(model / "tokenization_own.py", 'VOCAB_FILES_NAMES = {"vocab_file": "own.tiktoken"}')
    write(model / "own.tiktoken", "IQ== 0")
    auto_map = {"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]}
    edit_json(model / "tokenizer_config.json", auto_map=auto_map)
    ckptscope.convert(model, out)
    assert names_in(out) == names_in(model)


def test_code_that_the_source_lacks_is_a_warning(model, out):
    edit_json(model / "config.json", auto_map={"AutoModel": "modeling_own.OwnModel"})
    assert "lacks modeling_own.py" in ckptscope.convert(model, out).warnings[0]


def test_a_config_cant_have_a_file_copied_from_elsewhere(tmp_path, model, out):
    (model / "private.py").symlink_to(write(tmp_path / "elsewhere/private.py", "KEY = 1"))
    edit_json(model / "config.json", auto_map={"AutoModel": "private.KEY"})
    with pytest.raises(ckptscope.DamageError, match="outside its folder"):
        ckptscope.convert(model, out)


def test_every_chat_template_comes_along(model, out):
    templates = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    with_tokenizer(model, chat_template=templates)
    ckptscope.convert(model, out)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == templates


def test_the_modules_of_sentence_transformers_come_along(model, out):
    write(model / "modules.json", json.dumps([{"path": ""}, {"path": "1_Pooling"}]))
    write(model / "1_Pooling/config.json", '{"pooling_mode_cls_token": true}')
    ckptscope.convert(model, out)
    assert names_in(out) == names_in(model)


def test_every_vocabulary_file_of_transformers_is_known():
    tables = [
        table
        for path in Path(transformers.__file__).parent.rglob("tokenization*.py")
        for table in re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", path.read_text("utf-8"), re.S)
    ]
    names = set(re.findall(r':\s*"([^"]+)"', "".join(tables)))
    assert "spiece.model" in names
    assert names - set(TOKENIZER_FILES) == set()


@pytest.mark.parametrize("max_shard_size", [None, "20KB"])
def test_a_diffusers_component_loads(tmp_path, out, max_shard_size):
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    ckptscope.convert(saved(vae, tmp_path / "vae"), out, max_shard_size=max_shard_size)
    loaded = diffusers.AutoencoderKL.from_pretrained(out)
    torch.testing.assert_close(loaded.state_dict(), vae.state_dict())


@pytest.mark.parametrize("options", [{"fold": ["weight-norm"]}, {"exclude": ["encoder.*"]}])
def test_a_component_keeps_its_file_name_without_its_config(tmp_path, out, options):
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    ckptscope.convert(saved(vae, tmp_path / "vae"), out, **options)
    assert names_in(out) == {"diffusion_pytorch_model.safetensors"}


def test_a_lora_of_diffusers_loads(tmp_path, out):
    layers = {"to_q.lora_A.weight": torch.ones(2, 8), "to_q.lora_B.weight": torch.ones(8, 2)}
    pipeline_class = diffusers.StableDiffusionPipeline
    pipeline_class.save_lora_weights(tmp_path / "lora", unet_lora_layers=layers)
    ckptscope.convert(tmp_path / "lora", out)
    assert names_in(out) == {"pytorch_lora_weights.safetensors"}
    assert pipeline_class.lora_state_dict(out)[0].keys() == {f"unet.{name}" for name in layers}


def test_an_adapter_loads(out):
    base = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "tuning/base")
    ckptscope.convert(FIXTURES / "tuning/lora", out)
    loaded = peft.get_peft_model_state_dict(peft.PeftModel.from_pretrained(base, out))
    assert ckptscope.diff(FIXTURES / "tuning/lora", loaded).ok


def test_a_config_that_names_the_source_file_is_corrected(model, out):
    (model / "model.safetensors").rename(model / "own.safetensors")
    edit_json(model / "config.json", transformers_weights="own.safetensors")
    ckptscope.convert(model, out)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(loaded.state_dict(), llama().state_dict())


@pytest.mark.parametrize(
    "selection",
    [{"exclude": "model.layers.0.*"}, {"include": "model.layers.*"}, {"exclude": "lm_head.*"}],
    ids=str,
)
def test_a_config_that_is_no_longer_true_stays_behind(model, out, selection):
    conversion = ckptscope.convert(model, out, **selection)
    assert names_in(out) == {"model.safetensors"}
    assert "the selection leaves out" in conversion.warnings[0]


def test_an_earlier_config_is_not_left_beside_fewer_layers(model, out):
    ckptscope.convert(model, out)
    with pytest.raises(ckptscope.UsageError, match=r"holds config\.json"):
        ckptscope.convert(model, out, exclude="model.layers.0.*", force=True)


def test_the_config_stays_true_without_a_tied_head_or_a_rotary_table(tmp_path, out):
    tied = llama(tie_word_embeddings=True)
    state = tied.state_dict() | {"model.rotary_emb.inv_freq": torch.ones(4)}
    source = torch_file(tmp_path / "tied/pytorch_model.bin", state)
    tied.config.save_pretrained(source.parent)
    ckptscope.convert(source, out, exclude=["lm_head.weight", "*.inv_freq"], strict=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(loaded.state_dict(), tied.state_dict())


def test_another_config_in_the_folder_needs_force(model, out):
    write(out / "config.json", "{}")
    with pytest.raises(ckptscope.UsageError, match=r"config\.json exists already"):
        ckptscope.convert(model, out)
    assert names_in(out) == {"config.json"}


def test_the_source_config_is_not_left_beside_weights_that_it_does_not_fit(tmp_path):
    folder = shutil.copytree(FIXTURES / "quantized/gptq-4", tmp_path / "gptq")
    (folder / "model.safetensors").rename(folder / "gptq.safetensors")
    with pytest.raises(ckptscope.UsageError, match=r"config\.json is an input"):
        ckptscope.convert(folder, folder, dequantize=True, force=True)


def test_another_models_template_is_not_left_in_the_folder(model, out):
    write(out / "chat_template.jinja", "{{ 'of another model' }}")
    with pytest.raises(ckptscope.UsageError, match=r"holds chat_template\.jinja"):
        ckptscope.convert(model, out, force=True)


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_merge_is_not_written_beside_its_adapter(tmp_path, name):
    lora = shutil.copytree(FIXTURES / "tuning/lora", tmp_path / "lora")
    before = names_in(lora)
    with pytest.raises(ckptscope.UsageError, match=r"holds adapter_config\.json"):
        ckptscope.convert(FIXTURES / "tuning/base", lora / name, adapter=lora, force=True)
    assert names_in(lora) == before


def tokenizer_of(*words):
    vocabulary = {word: number for number, word in enumerate(["[UNK]", *words])}
    return transformers.BertTokenizer(vocabulary)


@pytest.mark.parametrize("is_served", [False, True])
def test_a_processors_second_tokenizer_comes_along(model, out, server, is_served):
    first, second = tokenizer_of("a", "b"), tokenizer_of("b", "a")
    images = transformers.BlipImageProcessor()
    transformers.InstructBlipProcessor(images, first, second).save_pretrained(model)
    source = model
    if is_served:
        shutil.copytree(model, server.root)
        source = f"{server.url}/model.safetensors"
    ckptscope.convert(source, out)
    loaded = transformers.InstructBlipProcessor.from_pretrained(out)
    assert loaded.qformer_tokenizer.get_vocab() == second.get_vocab()


def test_a_tokenizers_file_for_one_version_comes_along(model, out):
    shutil.copy(model / "tokenizer.json", model / "tokenizer.4.0.0.json")
    edit_json(model / "tokenizer_config.json", fast_tokenizer_files=["tokenizer.4.0.0.json"])
    ckptscope.convert(model, out)
    assert names_in(out) == names_in(model)


def test_the_config_stays_behind_when_only_some_names_lose_a_prefix(model, out):
    conversion = ckptscope.convert(model, out, strip_prefix="model.layers.")
    assert names_in(out) == {"model.safetensors"}
    assert conversion.warning_codes == ["file-not-written"]


@pytest.mark.parametrize(("prefix", "start"), [("net.", ""), ("_orig_mod.", "model.")])
def test_a_folder_loads_once_its_wrapper_is_stripped(model, out, prefix, start):
    def wrap(tensors):
        for name in [name for name in tensors if name.startswith(start)]:
            tensors[prefix + name] = tensors.pop(name)

    edit_tensors(model / "model.safetensors", wrap)
    ckptscope.convert(model, out, strip_prefix=prefix, strict=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(loaded.state_dict(), llama().state_dict())
