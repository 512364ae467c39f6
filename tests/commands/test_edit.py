"""`edit` changes what it is asked to, as the real readers then see it, and nothing else."""

import hashlib
import json
import os
import resource
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers
from builders import gguf_file, raw_gguf, safetensors_file, torch_file, weights, write
from chat_models import TEMPLATE, chat_folder, chat_model, converted, copy_of, remove_key
from models import edit_json
from safetensors import safe_open
from safetensors.torch import load_file

import ckptscope
from ckptscope.commands.edit import writing
from ckptscope.formats.gguf.header import Header

TYPES = gguf.GGUFValueType
OTHER_TEMPLATE = TEMPLATE.replace("assistant", "ässistant")


@pytest.fixture
def folder(tmp_path):
    return chat_folder(tmp_path / "model")


@pytest.fixture
def model(folder):
    return converted(folder)


def keys_of(path):
    fields = gguf.GGUFReader(path).fields.items()
    return {key: (own.contents(), own.types) for key, own in fields if "GGUF." not in key}


def tensors_of(path):
    return {
        own.name: (own.tensor_type, own.data.tobytes()) for own in gguf.GGUFReader(path).tensors
    }


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def document(path):
    return json.loads(path.read_text("utf-8"))


@pytest.mark.parametrize(
    ("assignment", "key", "value", "types"),
    [
        ("eos_token_id=1", "tokenizer.ggml.eos_token_id", 1, [TYPES.UINT32]),
        ("rope_theta=500000", "llama.rope.freq_base", 5e5, [TYPES.FLOAT32]),
        ("llama.context_length=1e3", "llama.context_length", 1000, [TYPES.UINT32]),
        ("rope_factor=4", "llama.rope.scaling.factor", 4.0, [TYPES.FLOAT32]),
        ("add_bos_token=false", "tokenizer.ggml.add_bos_token", False, [TYPES.BOOL]),
        ("general.sampling.mirostat=1", "general.sampling.mirostat", 1, [TYPES.INT32]),
        ("general.name=007", "general.name", "007", [TYPES.STRING]),
        ("general.name=@@home", "general.name", "@home", [TYPES.STRING]),
        ('general.tags=["a","b"]', "general.tags", ["a", "b"], [TYPES.ARRAY, TYPES.STRING]),
        ("my.sizes=[1,2.5]", "my.sizes", [1.0, 2.5], [TYPES.ARRAY, TYPES.FLOAT32]),
        ("my.note=a=b", "my.note", "a=b", [TYPES.STRING]),
        (
            f"chat_template={OTHER_TEMPLATE}",
            "tokenizer.chat_template",
            OTHER_TEMPLATE,
            [TYPES.STRING],
        ),
    ],
)
def test_a_ggufs_key_gets_its_value_and_its_type(model, tmp_path, assignment, key, value, types):
    ckptscope.edit(model, tmp_path / "out.gguf", set=[assignment])
    assert keys_of(tmp_path / "out.gguf") == keys_of(model) | {key: (value, types)}
    assert tensors_of(tmp_path / "out.gguf") == tensors_of(model)


@pytest.mark.parametrize(
    "assignment",
    [
        "eos_token_id=-1",
        "eos_token_id=600",
        "eos_token_id=two",
        "eos_token_id=[0,1,2,3]",
        "eos_token_id=[2,600]",
        "rope_theta=NaN",
        "rms_norm_eps=-1",
        "rope_theta=1e99",
        "llama.block_count=3",
        "llama.block_count=2.5",
        "llama.attention.head_count=0",
        "num_attention_heads=0",
        "chat_template={{ raise_exception('no') }}",
        "tokenizer.ggml.pre=unheard-of",
        "chat_template={% if %}",
        "general.alignment=64",
        "split.count=2",
        "rope_teta=1",
        "qwen2.context_length=5",
        "generation_config.top_k=5",
        "tokenizer.ggml.token_type[600]=3",
        "my.table={}",
    ],
)
def test_a_value_that_llama_cpp_would_refuse_changes_nothing(model, assignment):
    before = contents_of(model.parent)
    with pytest.raises(ckptscope.UsageError):
        ckptscope.edit(model, set=[assignment], in_place=True)
    assert contents_of(model.parent) == before


@pytest.mark.parametrize("text", ["{{ m }}<\uff5cend▁of▁sentence\uff5c>", "© 2024"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_files_text_arrives_as_it_is(model, tmp_path, text, encoding):
    file = write(tmp_path / "value.txt", text.encode(encoding))
    ckptscope.edit(model, set=[f"my.note=@{file}"], in_place=True)
    assert keys_of(model)["my.note"][0] == text


def test_items_of_a_ggufs_arrays(model):
    changes = ["tokenizer.ggml.token_type[597..598]=4", "tokenizer.ggml.tokens[599]=<|new|>"]
    expected = keys_of(model)
    expected["tokenizer.ggml.token_type"][0][597:599] = [4, 4]
    expected["tokenizer.ggml.tokens"][0][599] = "<|new|>"
    ckptscope.edit(model, set=changes, in_place=True)
    assert keys_of(model) == expected


def test_a_list_of_stop_tokens_takes_llama_cpps_further_keys(model):
    ckptscope.edit(model, set={"eos_token_id": [0, 2]}, in_place=True)
    stops = {role: keys_of(model)[f"tokenizer.ggml.{role}_token_id"][0] for role in ("eos", "eot")}
    assert stops == {"eos": 2, "eot": 0}


def test_setting_a_key_and_unsetting_it_gives_the_same_file(model):
    before = model.read_bytes()
    ckptscope.edit(model, set={"my.note": "x" * 77}, in_place=True)
    ckptscope.edit(model, unset=["my.note"], in_place=True)
    assert model.read_bytes() == before


def test_a_big_endian_gguf_stays_one(tmp_path):
    path = gguf_file(tmp_path / "a.gguf", {"w": np.ones((2, 32), "f4")}, "mlp", big_endian=True)
    ckptscope.edit(path, set={"mlp.sizes": [1, 2]}, in_place=True)
    assert keys_of(path)["mlp.sizes"][0] == [1, 2]


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_gguf_stays_one(tmp_path, version):
    path = write(tmp_path / "a.gguf", raw_gguf([], b"", version))
    ckptscope.edit(path, set={"my.note": "x"}, in_place=True)
    manifest = ckptscope.read_manifest(path)
    assert (manifest.details["version"], manifest.metadata["my.note"]) == (version, "x")


def test_a_token_that_is_no_utf_8_is_copied_as_it_is(tmp_path):
    source = gguf_file(tmp_path / "a.gguf", {}, "mlp")
    ckptscope.edit(source, set={"my.tokens": ["QQ"]}, in_place=True)
    source.write_bytes(source.read_bytes().replace(b"QQ", b"\xff\xfe"))
    target = gguf_file(tmp_path / "b.gguf", {}, "mlp")
    ckptscope.edit(target, from_=[(source, "my.tokens")], in_place=True)
    assert target.read_bytes() == source.read_bytes()


def test_llama_cpp_loads_a_split_model_that_was_edited(model, tmp_path, llama_cpp):
    from llama_tokenizer import ask_llama_cpp

    split = [llama_cpp / "bin/llama-gguf-split", "--split-max-tensors", "8", model, tmp_path / "a"]
    subprocess.run(split, check=True, capture_output=True)
    last = tmp_path / "a-00003-of-00003.gguf"
    result = ckptscope.edit(last, tmp_path / "b.gguf", set={"eos_token_id": [2, 1]})
    assert [os.path.basename(file) for file in result.files] == [
        f"b-0000{number}-of-00003.gguf" for number in (1, 2, 3)
    ]
    (answer,) = ask_llama_cpp(result.files[:1], [])
    assert {1, 2} <= set(answer["stops"])
    assert len(ckptscope.edit(last, set={"eos_token_id": 1}, in_place=True).files) == 1


def test_a_safetensors_header(tmp_path):
    path = safetensors_file(tmp_path / "a.safetensors", weights(), {"old": "1", "kept": "é"})
    ckptscope.edit(path, set=["format=pt", "steps=5"], unset=["old"], in_place=True)
    with safe_open(path, "pt") as opened:
        assert opened.metadata() == {"kept": "é", "format": "pt", "steps": "5"}
    torch.testing.assert_close(load_file(path), weights(), rtol=0, atol=0)


def test_every_shards_header(tmp_path):
    chat_model().save_pretrained(tmp_path / "a", max_shard_size="50KB")
    index = tmp_path / "a/model.safetensors.index.json"
    *shards, _ = ckptscope.edit(index, tmp_path / "b", set={"note": "x"}).files
    assert len(shards) > 1
    assert document(tmp_path / "b" / index.name) == document(index)
    assert {safe_open(shard, "pt").metadata()["note"] for shard in shards} == {"x"}


def test_a_shared_name_changes_every_place_in_a_folder(folder, tmp_path):
    edit_json(folder / "config.json", rope_theta=1e4)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    template = write(tmp_path / "t.jinja", OTHER_TEMPLATE.replace("\n", "\r\n").encode("utf-16"))
    changes = ["eos_token_id=1", "rope_theta=500000", f"chat_template=@{template}"]
    ckptscope.edit(folder, tmp_path / "out", set=changes)

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert loaded.config.eos_token_id == loaded.generation_config.eos_token_id == 1
    assert (tokenizer.eos_token_id, tokenizer.chat_template) == (1, OTHER_TEMPLATE)
    assert loaded.config.rope_parameters["rope_theta"] == 5e5
    assert document(tmp_path / "out/config.json")["rope_theta"] == 5e5
    assert document(tmp_path / "out/tokenizer_config.json")["chat_template"] == OTHER_TEMPLATE


def test_a_setting_that_no_file_states_goes_where_the_loader_looks(folder):
    remove_key(folder / "config.json", "rope_parameters")
    remove_key(folder / "generation_config.json", "eos_token_id")
    changes = {"rope_theta": 5e5, "eos_token_id": 2, "top_k": 7, "do_sample": True}
    ckptscope.edit(folder, set=changes | {"padding_side": "left"}, in_place=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert loaded.config.rope_parameters["rope_theta"] == 5e5
    assert (loaded.generation_config.eos_token_id, loaded.generation_config.top_k) == (2, 7)
    assert transformers.AutoTokenizer.from_pretrained(folder).padding_side == "left"


def test_only_the_language_model_has_a_shared_setting(tmp_path):
    parts = {"text_config": {"rope_theta": 1.0}, "vision_config": {"rope_theta": 1.0}}
    write(tmp_path / "config.json", json.dumps(parts))
    ckptscope.edit(tmp_path, set=["rope_theta=2"], in_place=True)
    assert document(tmp_path / "config.json") == parts | {"text_config": {"rope_theta": 2.0}}


@pytest.mark.parametrize(
    ("target", "key"),
    [
        ("", "generation_config.note.a"),
        ("", "generation_config.json:note.a"),
        ("generation_config.json", "note.a"),
    ],
)
def test_a_key_of_one_file(folder, target, key):
    result = ckptscope.edit(folder / target, set=[f"{key}=[1]"], in_place=True)
    assert result.files == [str(folder / "generation_config.json")]
    assert document(folder / "generation_config.json")["note"] == {"a": [1]}


@pytest.mark.parametrize(
    "assignment",
    [
        "hidden_size=big",
        "hidden_size=64",
        "tie_word_embeddings=1",
        "rope_type=llama3",
        "hidden_act=unheard-of",
        "eos_token_id=600",
        "chat_template={{",
        "chat_template={{ bos_token }}{% set x = 1 %}{{- raise_exception('no') -}}",
        "model_type=unheard-of",
        "rope_teta=1",
        "../other.json:a=1",
    ],
)
def test_a_value_that_transformers_would_refuse_changes_nothing(folder, assignment):
    before = contents_of(folder.parent)
    with pytest.raises(ckptscope.UsageError):
        ckptscope.edit(folder, set=[assignment], in_place=True)
    assert contents_of(folder.parent) == before


@pytest.mark.parametrize(
    "assignment",
    [
        "do_sample=no",
        "add_bos_token=no",
        "temperature=0,7",
        "architectures=LlamaForCausalLM",
        "eos_token_id=[]",
        "rope_theta=NaN",
        "rms_norm_eps=-1",
    ],
)
def test_a_value_that_would_load_and_be_misread_is_refused(folder, assignment):
    with pytest.raises(ckptscope.UsageError, match=assignment.partition("=")[0]):
        ckptscope.edit(folder, set=[assignment], in_place=True)


@pytest.mark.parametrize(
    ("target", "assignment"),
    [
        ("", "generaton_config.top_k=3"),
        ("", "tokenizer.ggml.eos_token_id=1"),
        ("", "config.architectures[0]=X"),
        ("", "rope_factor=2"),
        ("model.safetensors", "eos_token_id=1"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(folder, target, assignment):
    with pytest.raises(ckptscope.UsageError):
        ckptscope.edit(folder / target, set=[assignment], in_place=True)


def test_a_model_without_attention_may_have_no_heads(tmp_path):
    path = tmp_path / "mamba.gguf"
    writer = gguf.GGUFWriter(path, "mamba")
    writer.add_head_count(4)
    writer.add_tensor("blk.0.ssm_in.weight", np.ones((4, 2), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert ckptscope.edit(path, set=["mamba.attention.head_count=0"], in_place=True).changes


def test_a_template_that_may_take_other_conversations_gets_a_note(folder):
    template = (
        "{% if not messages[0].language %}{{ raise_exception('name a language') }}{% endif %}"
        "{{ messages[0].content }}"
    )
    (note,) = ckptscope.edit(folder, set={"chat_template": template}, in_place=True).findings
    assert "name a language" in note.message
    assert not ckptscope.edit(folder, set=["rope_theta=5e5"], in_place=True).findings


def test_a_model_type_that_other_code_may_know_is_accepted(folder, tmp_path):
    write(folder / "own.py", "")
    own_code = {"config.auto_map": {"AutoConfig": "own.Config"}, "model_type": "own"}
    assert ckptscope.edit(folder, tmp_path / "copy", set=own_code).changes
    write(folder.parent / "model_index.json", "{}")  # whose classes diffusers builds
    assert ckptscope.edit(folder, set=["model_type=own"], in_place=True).changes


def test_a_shared_name_in_the_config_alone(folder):
    ckptscope.edit(folder / "config.json", set=["rope_theta=7"], in_place=True)
    assert transformers.AutoConfig.from_pretrained(folder).rope_parameters["rope_theta"] == 7


@pytest.mark.parametrize("is_older", [False, True])
def test_rope_scaling_comes_and_goes_by_its_shared_names(folder, model, is_older):
    if is_older:
        remove_key(folder / "config.json", "rope_parameters")
        edit_json(folder / "config.json", rope_theta=1e4, rope_scaling=None)
    yarn = ["rope_type=yarn", "rope_factor=4", "original_max_position_embeddings=16"]
    ckptscope.edit(folder, set=yarn, in_place=True)
    rope = transformers.AutoModelForCausalLM.from_pretrained(folder).config.rope_parameters
    assert (rope["rope_type"], rope["factor"]) == ("yarn", 4)
    assert rope["original_max_position_embeddings"] == 16

    ckptscope.edit(model, set=["rope_type=default"], in_place=True)
    ckptscope.edit(folder, from_=[(model, "rope_type")], in_place=True)
    assert transformers.AutoConfig.from_pretrained(folder).rope_parameters["rope_type"] == "default"


def test_a_whole_number_becomes_the_float_that_generate_needs(folder):
    ckptscope.edit(folder, set=["repetition_penalty=2"], in_place=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert model.generate(torch.tensor([[5]]), max_new_tokens=1).shape == (1, 2)


def test_templates_go_from_a_folder_to_a_gguf_and_back(folder, model):
    write(folder / "additional_chat_templates/tool_use.jinja", OTHER_TEMPLATE.encode())
    bare = copy_of(folder)
    ckptscope.edit(bare, unset=["chat_template"], in_place=True)
    assert transformers.AutoTokenizer.from_pretrained(bare).chat_template is None

    ckptscope.edit(model, from_=[(folder, "chat_template")], in_place=True)
    ckptscope.edit(bare, from_=[(model, "chat_template")], in_place=True)
    expected = {"default": TEMPLATE, "tool_use": OTHER_TEMPLATE}
    assert transformers.AutoTokenizer.from_pretrained(bare).chat_template == expected


def test_each_change_of_the_templates_builds_on_the_last(folder):
    other = copy_of(folder)
    write(other / "additional_chat_templates/tool_use.jinja", TEMPLATE)
    change = {"set": {"chat_template": OTHER_TEMPLATE}, "in_place": True}
    ckptscope.edit(folder, from_=[(other, "chat_template")], **change)
    templates = transformers.AutoTokenizer.from_pretrained(folder).chat_template
    assert templates == {"default": OTHER_TEMPLATE, "tool_use": TEMPLATE}
    ckptscope.edit(other, unset=["chat_template"], **change)
    assert transformers.AutoTokenizer.from_pretrained(other).chat_template == OTHER_TEMPLATE


@pytest.mark.parametrize("value", ["", "chat.jinja", "@{}/tokenizer_config.json"])
def test_a_path_or_a_config_is_no_template(folder, model, value):
    for target in (folder, model):
        with pytest.raises(ckptscope.UsageError, match="template"):
            ckptscope.edit(target, set=[f"chat_template={value.format(folder)}"], in_place=True)


def test_a_templates_name_leads_nowhere_else(folder, model):
    ckptscope.edit(model, set={"tokenizer.chat_template.../../x": TEMPLATE}, in_place=True)
    with pytest.raises(ckptscope.UsageError, match="not a path inside"):
        ckptscope.edit(folder, from_=[(model, "chat_template")], in_place=True)


def test_a_link_is_replaced_and_its_blob_is_left(model, tmp_path):
    data = model.read_bytes()
    blob = write(tmp_path / "blobs" / hashlib.sha256(data).hexdigest(), data)
    link = tmp_path / "snapshots/main/model.gguf"
    link.parent.mkdir(parents=True)
    link.symlink_to(blob)
    ckptscope.edit(link, set={"eos_token_id": 1}, in_place=True)
    assert blob.read_bytes() == data
    assert not link.is_symlink()

    with pytest.raises(ckptscope.UsageError, match="blob"):
        ckptscope.edit(blob, set={"eos_token_id": 1}, in_place=True)


def test_in_place_keeps_a_files_permissions(model):
    model.chmod(0o640)
    ckptscope.edit(model, set={"eos_token_id": 1}, in_place=True)
    assert model.stat().st_mode & 0o777 == 0o640


def test_an_output_is_never_an_input(model, folder):
    for target in (model, folder):
        with pytest.raises(ckptscope.UsageError, match="input"):
            ckptscope.edit(target, target, set={"eos_token_id": 1}, force=True)


def test_a_copy_is_not_mixed_with_an_earlier_one(folder, tmp_path):
    out = tmp_path / "out"
    for number in (1, 0):
        ckptscope.edit(folder, out, set={"eos_token_id": number}, force=True)
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(ckptscope.UsageError, match=r"holds chat_template\.jinja"):
        ckptscope.edit(folder, out, set={"chat_template": OTHER_TEMPLATE}, force=True)


def test_a_copy_gets_no_misleading_name(model, tmp_path):
    data = model.read_bytes()
    blob = write(tmp_path / f"blobs/sha256-{hashlib.sha256(data).hexdigest()}", data)
    refused = [
        (blob, tmp_path / "fixed", "after a hash"),
        (model, blob, "must be a folder"),
        (model, tmp_path / "a.safetensors", "another format"),
    ]
    for target, output, cause in refused:
        with pytest.raises(ckptscope.UsageError, match=cause):
            ckptscope.edit(target, output, set={"eos_token_id": 1}, force=True)
    assert ckptscope.edit(blob, tmp_path / "fixed.gguf", set={"eos_token_id": 1}).files


def test_a_copys_findings_have_no_fix_that_changes_the_input(folder, tmp_path):
    (copied,) = ckptscope.edit(folder, tmp_path / "out", set={"eos_token_id": 0}).findings
    (in_place,) = ckptscope.edit(folder, in_place=True, set={"eos_token_id": 0}).findings
    assert copied.fix is None
    assert in_place.fix


def test_nothing_is_written_where_nothing_changes(model):
    result = ckptscope.edit(model, set={"eos_token_id": 2}, in_place=True)
    assert (result.changes, result.files) == ([], [])


def test_weights_are_never_removed_or_replaced(folder):
    for change in (
        {"remove": ["model.safetensors"]},
        {"rename": [("config.json", "model.safetensors")]},
    ):
        with pytest.raises(ckptscope.UsageError):
            ckptscope.edit(folder, in_place=True, **change)


@pytest.mark.parametrize("name", ["tf_model.h5", "model.onnx_data", "optimizer.pt", "weights"])
def test_only_text_is_removed(folder, name):
    write(folder / name, np.linspace(1, 2, 99, dtype=np.float32).tobytes())
    write(folder / "notes.md", ("x" + "ü" * 5000).encode())
    with pytest.raises(ckptscope.UsageError, match="may hold weights"):
        ckptscope.edit(folder, remove=[name], in_place=True)
    ckptscope.edit(folder, remove=["notes.md"], in_place=True)
    assert not (folder / "notes.md").exists()


def test_a_change_is_not_lost_with_its_file(folder):
    with pytest.raises(ckptscope.UsageError, match="changed as well"):
        ckptscope.edit(folder, set=["top_k=3"], remove=["generation_config.json"], in_place=True)


def test_a_pickle_is_refused(tmp_path):
    with pytest.raises(ckptscope.UsageError, match="can't be edited"):
        ckptscope.edit(torch_file(tmp_path / "a.pt", weights()), set={"a": "b"}, in_place=True)


def test_a_remote_file_is_edited_into_a_local_one(model, server, tmp_path):
    write(tmp_path / "served/model.gguf", model.read_bytes())
    url = f"{server.url}/model.gguf"
    ckptscope.edit(url, tmp_path / "out.gguf", set={"eos_token_id": 1})
    assert tensors_of(tmp_path / "out.gguf") == tensors_of(model)
    with pytest.raises(ckptscope.UsageError, match="another machine"):
        ckptscope.edit(url, set={"eos_token_id": 1}, in_place=True)


def test_a_header_that_would_move_the_tensors_is_not_written(model, monkeypatch):
    to_bytes = Header.to_bytes
    monkeypatch.setattr(Header, "to_bytes", lambda header: to_bytes(header) + bytes(32))
    with pytest.raises(ckptscope.DamageError, match="would move"):
        ckptscope.edit(model, set={"eos_token_id": 1}, in_place=True)


def test_a_copy_that_reads_back_otherwise_is_not_kept(model, monkeypatch):
    holds = writing._has_same_bytes

    def flip_a_bit(path, source):
        with path.open("r+b") as file:
            file.seek(-100, os.SEEK_END)
            file.write(b"spoilt")
        return holds(path, source)

    before = contents_of(model.parent)
    monkeypatch.setattr(writing, "_has_same_bytes", flip_a_bit)
    with pytest.raises(ckptscope.AccessError, match="reads back"):
        ckptscope.edit(model, set={"eos_token_id": 1}, in_place=True)
    assert contents_of(model.parent) == before


def test_a_full_disk_leaves_things_as_they_were(model):
    before = contents_of(model.parent)
    process = subprocess.run(
        [sys.executable, "-m", "ckptscope", "edit", model, "--set", "eos_token_id=1", "--in-place"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 2
    assert "Traceback" not in process.stderr
    assert contents_of(model.parent) == before


def test_a_signal_leaves_things_as_they_were(folder, monkeypatch):
    holds, calls = writing._has_same_bytes, []

    def interrupt_the_second(path, source):
        calls.append(path)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return holds(path, source)

    before = contents_of(folder)
    monkeypatch.setattr(writing, "_has_same_bytes", interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        ckptscope.edit(folder, set={"eos_token_id": 1}, in_place=True)
    assert contents_of(folder) == before


def test_it_shows_what_changed(model, folder, run):
    outcome = run(
        "edit", model, "--from", folder, "rope_theta", "--set", "eos_token_id=1", "--in-place"
    )
    assert "tokenizer.ggml.eos_token_id: 2 → 1" in outcome.out
    (change,) = run("edit", model, "--unset", "chat_template", "--in-place", "--json").json[
        "changes"
    ]
    assert (change["old"], change["new"]) == (TEMPLATE, None)


def test_it_shows_where_two_long_texts_part(model, run):
    outcome = run("edit", model, "--set", f"chat_template={OTHER_TEMPLATE}", "--in-place")
    assert "assistant" in outcome.out
    assert "ässistant" in outcome.out


def test_it_shows_the_output_and_each_files_folder(folder, tmp_path, run):
    write(folder / "unet/config.json", "{}")
    outcome = run("edit", folder, "--set", "unet/config.json:a=1", "-o", tmp_path / "out")
    assert f"files in {tmp_path / 'out'}" in " ".join(outcome.out.split())
    assert "  unet/config.json" in outcome.out.splitlines()
