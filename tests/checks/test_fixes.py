"""Each fix that `check` gives is run as it is printed, and the real loader then takes the model."""

import hashlib
import json
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import peft
import pytest
import torch
import transformers
from builders import torch_file, weights, write
from chat_models import (
    TEMPLATE,
    TURN,
    TURN_END,
    chat_folder,
    chat_model,
    converted,
    copy_of,
    edit_tokenizer,
    join_merges,
    remove_key,
)
from llama_tokenizer import ask_llama_cpp
from models import edit_json, saved, tiny, trained
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckptscope

ROPE = {"rope_type": "default", "rope_theta": 5e5}
ODD_NAME = "-it's $(a) model"


@pytest.fixture
def base(tmp_path):
    return chat_folder(tmp_path / "base", chat_model(rope_parameters=ROPE))


@pytest.fixture
def release(tmp_path):
    return chat_folder(tmp_path / ODD_NAME, chat_model(rope_parameters=ROPE))


@pytest.fixture
def mend(run, tmp_path):
    """Runs the fix of one rule's finding, and returns what it mended."""

    def mend(rule, target, *flags):
        with chdir(tmp_path):
            arguments = ["check", *flags, "--verbose", "--", target.relative_to(tmp_path)]
            checkpoints = run(arguments[0], "--json", *arguments[1:]).json["checkpoints"]
            findings = [item for own in checkpoints for item in own["findings"]]
            fix = next(item["fix"] for item in findings if item["rule"] == rule)
            lines = run(*arguments).out.splitlines()
            printed = [shlex.split(line.partition("fix: ")[2]) for line in lines if "fix: " in line]
            assert ["ckptscope", *fix] in printed
            assert run(*fix).code == 0
        mended = tmp_path / fix[-1] if "-o" in fix else target
        checked = ckptscope.check(mended, like=flags[1] if flags else None).checkpoints
        assert rule not in {item.rule for own in checked for item in own.manifest.findings}
        assert {own.verdict for own in checked} == {"pass"}
        return mended

    return mend


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(model.state_dict(), chat_model().state_dict(), rtol=0, atol=0)
    return model


def rename_tensors(folder, rename, metadata=None):
    path = folder / "model.safetensors"
    tensors = {rename(name): value for name, value in load_file(path).items()}
    save_file(tensors, path, metadata)


def fixes_for(target, **options):
    checkpoints = ckptscope.check(target, **options).checkpoints
    return [item.fix for own in checkpoints for item in own.faults if item.fix]


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod.", "base_model.model.", "a`b."])
def test_a_wrappers_prefix(release, mend, prefix):
    rename_tensors(release, lambda name: prefix + name)
    load(mend("own-names", release))


def test_an_adapters_prefix(tmp_path, mend):
    tuned = trained(chat_model())
    file = saved(tuned, tmp_path / "lora") / "adapter_model.safetensors"
    save_file({f"_orig_mod.{name}": own for name, own in load_file(file).items()}, file)
    mended = peft.PeftModel.from_pretrained(chat_model(), mend("peft-prefix", file.parent))
    torch.testing.assert_close(mended.state_dict(), tuned.state_dict())


def test_a_prefix_in_a_file_with_no_config(tmp_path, mend):
    path = torch_file(tmp_path / "a.pt", {f"module.{key}": own for key, own in weights().items()})
    torch.testing.assert_close(load_file(mend("plain-names", path)), weights())


def test_a_fix_writes_nothing_into_the_hubs_cache(release, tmp_path, mend):
    rename_tensors(release, lambda name: f"module.{name}")
    data = (release / "model.safetensors").read_bytes()
    blob = write(tmp_path / "hub/blobs" / hashlib.sha256(data).hexdigest(), data)
    snapshot = shutil.copytree(release, tmp_path / "hub/snapshots/main")
    (snapshot / "model.safetensors").unlink()
    (snapshot / "model.safetensors").symlink_to(blob)
    before = set((tmp_path / "hub").rglob("*"))
    load(mend("own-names", snapshot))
    mend("plain-names", blob)
    assert set((tmp_path / "hub").rglob("*")) == before


def test_a_prefix_is_no_whole_remedy_where_a_tensor_is_lost_too(release):
    tensors = load_file(release / "model.safetensors")
    kept = {f"module.{name}": own for name, own in tensors.items() if "up_proj" not in name}
    save_file(kept, release / "model.safetensors")
    assert fixes_for(release) == []


def stale_index(folder):
    index = {"metadata": {}, "weight_map": {"lm_head.weight": "model-00001-of-00009.safetensors"}}
    write(folder / "model.safetensors.index.json", json.dumps(index))


def test_a_stale_index(release, mend):
    stale_index(release)
    load(mend("index-current", release))


@pytest.mark.parametrize("rule", ["index-current", "index-present"])
def test_shards_without_their_own_index(release, mend, rule):
    (release / "model.safetensors").unlink()
    chat_model(rope_parameters=ROPE).save_pretrained(release, max_shard_size="50KB")
    (release / "model.safetensors.index.json").unlink()
    if rule == "index-current":
        stale_index(release)
    load(mend(rule, release))


def test_a_stale_quantization_config(release, mend):
    stated = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    edit_json(release / "config.json", quantization_config=stated)
    load(mend("quantization-agrees", release))


def test_a_misnamed_file(release, mend):
    (release / "model.safetensors").rename(release / "merged; v=2.safetensors")
    load(mend("weights-name", release))


def test_a_file_that_is_named_for_another_format(release, mend):
    (release / "model.safetensors").rename(release / "pytorch_model.bin")
    load(mend("weights-name", release))


def test_of_two_misnamed_files_neither_is_known_to_be_meant(release):
    (release / "model.safetensors").rename(release / "a.safetensors")
    write(release / "b.safetensors", (release / "a.safetensors").read_bytes())
    assert fixes_for(release) == []


def test_missing_format_metadata(release, mend):
    rename_tensors(release, lambda name: name)
    load(mend("older-safetensors-metadata", release))
    assert safe_open(release / "model.safetensors", "pt").metadata() == {"format": "pt"}


def test_an_end_of_turn_that_is_no_stop_token(release, mend):
    edit_json(release / "generation_config.json", eos_token_id=0)
    assert load(mend("turn-end-stops", release)).generation_config.eos_token_id == [0, 2]


def test_no_stop_token(release, mend):
    remove_key(release / "generation_config.json", "eos_token_id")
    assert load(mend("has-stop-token", release)).generation_config.eos_token_id == 2


def test_a_lost_template(release, base, mend):
    (release / "chat_template.jinja").unlink()
    mend("like-prompts", release, "--like", base)
    assert transformers.AutoTokenizer.from_pretrained(release).chat_template == TEMPLATE


def test_a_lost_rope_base(release, base, mend):
    remove_key(release / "config.json", "rope_parameters")
    assert load(mend("like-settings", release, "--like", base)).config.rope_parameters == ROPE


def test_a_lost_rope_base_of_a_class_with_its_own_default(tmp_path, mend):
    model = tiny("MixtralForCausalLM", vocab_size=600, bos_token_id=None, rope_parameters=ROPE)
    release = copy_of(base := chat_folder(tmp_path / "base", model))
    remove_key(release / "config.json", "rope_parameters")
    mend("like-settings", release, "--like", base)
    assert transformers.AutoConfig.from_pretrained(release).rope_parameters == ROPE


def test_a_lost_further_template(release, base, mend):
    write(base / "additional_chat_templates/tool_use.jinja", TEMPLATE)
    own = write(release / "additional_chat_templates/rag.jinja", TEMPLATE)
    assert fixes_for(release, like=base) == []  # it would cost the release its own
    own.unlink()
    mend("like-prompts", release, "--like", base)
    assert "tool_use" in transformers.AutoTokenizer.from_pretrained(release).chat_template


@pytest.mark.parametrize("files", [["generation_config"], ["generation_config", "config"]])
def test_one_lost_stop_token(release, base, mend, files):
    for file in files:
        edit_json(base / f"{file}.json", eos_token_id=[2, 0])
    model = load(mend("like-settings", release, "--like", base))
    assert model.generation_config.eos_token_id == [2, 0]


def test_a_stop_token_that_a_converter_dropped(base, mend, llama_cpp):
    edit_json(base / "generation_config.json", eos_token_id=[0, 2])
    path = mend("like-settings", converted(base), "--like", base)
    assert {0, 2} <= set(ask_llama_cpp([path], [])[0]["stops"])


def test_another_rope_base_may_be_meant(release, base):
    edit_json(release / "config.json", rope_parameters=ROPE | {"rope_theta": 1e6})
    assert fixes_for(release, like=base) == []


def test_a_ggufs_stop_token(base, mend, llama_cpp):
    path = mend("turn-end-stops", converted(base, {"eos_token_id": 0}))
    assert {0, 2} <= set(ask_llama_cpp([path], [])[0]["stops"])


@pytest.mark.parametrize("rule", ["whole-markers", "like-tokens"])
def test_a_ggufs_token_types(base, mend, llama_cpp, rule):
    flags = ["--like", base] if rule == "like-tokens" else []
    path = mend(rule, converted(base, {"token_type": [1] * 600}), *flags)
    assert ask_llama_cpp([path], [TURN + TURN_END])[0]["ids"] == [[1, 2]]


@pytest.mark.parametrize(
    ("key", "rule"),
    [("tokenizer.chat_template", "like-prompts"), ("llama.rope.freq_base", "like-settings")],
)
def test_what_a_converter_dropped(base, mend, llama_cpp, key, rule):
    expected = ckptscope.read_manifest(converted(base)).metadata[key]
    path = mend(rule, converted(base, {key: None}), "--like", base)
    assert ckptscope.read_manifest(path).metadata[key] == expected
    assert ask_llama_cpp([path], [TURN])[0]["ids"] == [[1]]


def test_a_remote_model_gets_no_fix_in_place(base, server, tmp_path):
    write(tmp_path / "served/a.gguf", converted(base, {"eos_token_id": 0}).read_bytes())
    assert fixes_for(f"{server.url}/a.gguf") == []


def test_a_command_with_a_control_character_is_not_printed(release, run):
    (release / "model.safetensors").rename(release / "a\x1b[2J.safetensors")
    assert "fix: ckptscope" not in run("check", release).out
    assert Path(fixes_for(release)[0][3]).name == "a\x1b[2J.safetensors"


def test_the_rope_base_is_repeated_for_older_loaders(mend, release):
    mended = mend("older-rope-keys", release)
    assert json.loads((mended / "config.json").read_text())["rope_theta"] == 5e5
    assert load(mended).config.rope_parameters == ROPE


def test_the_template_is_repeated_for_older_loaders(mend, release):
    edit_tokenizer(release, join_merges)
    edit_json(release / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    mended = mend("older-tokenizer-files", release)
    (mended / "chat_template.jinja").unlink()
    assert transformers.AutoTokenizer.from_pretrained(mended).chat_template == TEMPLATE
