"""What stops a model although its tensors fit. `from_pretrained` says what is right."""

import json

import pytest
import torch
import transformers
from invariants import faults
from models import edit_json, edit_tensors, llama, saved

import ckptscope


@pytest.fixture
def folder(tmp_path):
    return saved(llama(), tmp_path)


def checked(folder):
    (result,) = ckptscope.check(folder).checkpoints
    return result


def loads_whole(folder, model_class=transformers.AutoModelForCausalLM, **options):
    try:
        _, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    except Exception:
        return False
    return not report["missing_keys"]


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"dtype": "float8_e4m3fn"}, "model-dtype"),
        ({"dtype": "int8"}, "model-dtype"),
        ({"dtype": 5}, "config-accepted"),
        ({"text_config": {"hidden_size": 32}}, "usual-keys"),
        ({"generator": "a tool"}, "usual-keys"),
        ({"auto_map": None}, "usual-keys"),
        ({"max_new_tokens": 0}, "generation-settings"),
    ],
)
def test_a_key_that_stops_the_loader(folder, changes, rule):
    edit_json(folder / "config.json", **changes)
    assert not loads_whole(folder)
    assert faults(folder) == {(rule, "invalid-config")}
    assert checked(folder).loads is False


@pytest.mark.parametrize(
    "changes",
    [
        {"configuration_files": ["config.4.0.0.json"]},
        {"use_return_dict": True},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "beta_fast": "32"}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": None}},
    ],
)
def test_a_key_that_is_not_followed_leaves_it_not_known(folder, changes):
    edit_json(folder / "config.json", **changes)
    assert not loads_whole(folder)
    assert checked(folder).loads is None


def cast(folder, dtype, word=""):
    def change(tensors):
        tensors.update({name: own.to(dtype) for name, own in tensors.items() if word in name})

    edit_tensors(folder / "model.safetensors", change)


def test_weights_in_8_bits_need_a_stated_dtype(folder):
    cast(folder, torch.float8_e5m2)
    assert loads_whole(folder)
    assert checked(folder).loads is not False
    edit_json(folder / "config.json", dtype=None)
    assert not loads_whole(folder)
    assert checked(folder).loads is False


def test_whole_numbers_without_scales(folder):
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors["lm_head.weight"].mul_(999))
    cast(folder, torch.int8, "lm_head")
    assert loads_whole(folder)
    assert faults(folder) == {("plain-tensors", "quantization-mismatch")}


def nested(state):
    state["lm_head"] = {"weight": state.pop("lm_head.weight")}


def on_meta(*words):
    def change(state):
        state.update({name: state[name].to("meta") for name in state if name.startswith(words)})

    return change


def sparse(state):
    state["lm_head.weight"] = state["lm_head.weight"].to_sparse()


@pytest.mark.parametrize(
    ("change", "protocol", "loads"),
    [
        (nested, 2, False),
        (on_meta("lm_head"), 2, False),
        (on_meta(""), 2, False),
        (sparse, 2, None),
        (dict, 1, False),
    ],
)
def test_a_pickle_that_holds_the_right_names_and_shapes(folder, change, protocol, loads):
    (folder / "model.safetensors").unlink()
    state = dict(llama().state_dict())
    change(state)
    torch.save(state, folder / "pytorch_model.bin", pickle_protocol=protocol)
    assert not loads_whole(folder)
    assert checked(folder).loads is loads


def test_a_variant_loads_only_if_it_is_asked_for(tmp_path, run):
    saved(llama(), tmp_path, variant="fp16")
    assert not loads_whole(tmp_path)
    assert loads_whole(tmp_path, variant="fp16")
    assert 'given variant="fp16"' in run("check", tmp_path).out


def test_an_index_may_list_a_tensor_that_the_model_does_without(tmp_path):
    index = saved(llama(), tmp_path, max_shard_size="8KB") / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    edit_json(index, weight_map=places | {"rotary.inv_freq": places["lm_head.weight"]})
    assert loads_whole(tmp_path)
    assert checked(tmp_path).loads is not False


def test_a_tokenizer_with_code_of_its_own_hides_no_fault(folder):
    (folder / "words.py").touch()
    edit_json(folder / "config.json", auto_map={"AutoTokenizer": ["words.Tokenizer", None]})
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop("model.norm.weight"))
    assert faults(folder) == {("tensors-fit", "missing-weights")}


def test_more_layers_are_left_over_than_predict_further_tokens(tmp_path):
    saved(llama(num_hidden_layers=4), tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    assert faults(tmp_path) == {("tensors-fit", "config-mismatch")}


SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_clip_with_the_older_keys_of_its_parts(tmp_path):
    sight = SIZES | {"image_size": 8, "patch_size": 4}
    text = SIZES | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.CLIPConfig(text_config=text, vision_config=sight)
    saved(transformers.CLIPModel(config), tmp_path)
    edit_json(tmp_path / "config.json", text_config_dict=text, vision_config_dict=sight)
    assert loads_whole(tmp_path, transformers.CLIPModel)
    assert checked(tmp_path).loads is True


def test_a_backbone_that_is_only_named_is_not_taken_for_the_default(tmp_path):
    backbone = transformers.ResNetConfig(
        hidden_sizes=[4, 8], depths=[1, 1], out_indices=[1, 2], embedding_size=4
    )
    config = transformers.UperNetConfig(
        backbone_config=backbone, hidden_size=4, use_auxiliary_head=False
    )
    saved(transformers.UperNetForSemanticSegmentation(config), tmp_path)
    assert checked(tmp_path).loads is True
    edit_json(tmp_path / "config.json", backbone_config=None, backbone="someone/resnet")
    assert checked(tmp_path).loads is None


def test_a_part_that_the_class_leaves_out_must_have_a_config_that_is_known(tmp_path):
    text = SIZES | {"vocab_size": 9, "head_dim": 4, "num_key_value_heads": 1}
    config = transformers.Qwen3_5Config(text_config=text | {"layer_types": ["full_attention"]})
    saved(transformers.Qwen3_5ForCausalLM(config.text_config), tmp_path)
    whole = json.loads(config.to_json_string()) | {"architectures": ["Qwen3_5ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    assert checked(tmp_path).loads is True

    whole["vision_config"]["rope_parameters"] = {"rope_type": "axial", "rope_theta": None}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    assert checked(tmp_path).loads is None
