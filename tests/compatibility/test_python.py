"""Python programs that follow the last release's docs/api.md keep working."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import CASES, MERGE, OLD, STORED_RUN, WRITE_MAP
from differences import breaks
from fields import promised
from observing import prepare, run, written_files
from record import load
from safetensors.numpy import load_file

import ckptscope

pytestmark = pytest.mark.usefixtures("in_samples")

EXPORTED = """
    browse check convert diff hash history inspect manifest meta report show stats tree verify
    verify_run open read_manifest Checkpoint DType Finding Manifest Session Tensor
    AccessError CkptscopeError DamageError NotFoundError UndecodableError UsageError
""".split()  # noqa: SIM905

RUN = {
    "output_dir": "speech",
    "run_log": "speech/run.log",
    "runtime_bin": "llm/config.json",
    "model_dir": ".",
    "model_revision": "abc",
    "input_image": "llm.gguf",
    "input_audio": "voice.ckpt",
    "merged_wav": "out/reply.wav",
    "report": "out/report.json",
    "preset": f"{OLD}/run-preset.toml",
}
A_AND_B = ("model.safetensors", "finetuned.ckpt")


def call(*arguments, **keywords):
    """Return a call's arguments, to make it later."""
    return arguments, keywords


# "Each command is a function of its name. Flags are keywords": a case, and the same as a call.
CALLS = {
    "inspect finetuned.ckpt --all": call("finetuned.ckpt", all=True),
    "inspect finetuned.ckpt --state-key optimizer_states.0.state": call(
        "finetuned.ckpt", state_key="optimizer_states.0.state"
    ),
    "inspect model.safetensors --exclude '*.bias'": call("model.safetensors", exclude=["*.bias"]),
    "inspect tuning/base --context 4096 --memory 400KiB": call(
        "tuning/base", context=4096, memory="400KiB"
    ),
    "inspect tuning/base --context 64 --batch 2 --runtime llama.cpp --cache-dtype q8_0": call(
        "tuning/base", context=64, batch=2, runtime="llama.cpp", cache_dtype="q8_0"
    ),
    "manifest model.onnx --ops --include '*.0.mlp.0.weight'": call(
        "model.onnx", ops=True, include=["*.0.mlp.0.weight"]
    ),
    "manifest llm --collapse --include '*.{0..1}.self_attn.{q,k}_proj.weight'": call(
        "llm", collapse=True, include="*.{0..1}.self_attn.{q,k}_proj.weight"
    ),
    "manifest blocks.safetensors --sort size": call("blocks.safetensors", sort="size"),
    "manifest llm voice.ckpt": call(["llm", "voice.ckpt"]),
    "manifest llm --expect conds.pt": call("llm", expect=["conds.pt"]),
    "tree finetuned.ckpt --node backbone --collapse --depth 2": call(
        "finetuned.ckpt", node="backbone", collapse=True, depth=2
    ),
    "meta llm": call(Path("llm")),
    "meta finetuned.ckpt hyper_parameters.lr": call("finetuned.ckpt", "hyper_parameters.lr"),
    "show quantized/gptq-4 fc.weight --dequantize --slice 0,:4": call(
        "quantized/gptq-4", "fc.weight", dequantize=True, slice="0,:4"
    ),
    "stats quantized/awq --dequantize": call("quantized/awq", dequantize=True),
    "stats llm.gguf --collapse --histogram --include '*ffn_up*'": call(
        "llm.gguf", collapse=True, histogram=True, include=["*ffn_up*"]
    ),
    "check broken/nan.safetensors --quick": call("broken/nan.safetensors", quick=True),
    "check faulty/zeros.safetensors --strict": call("faulty/zeros.safetensors", strict=True),
    "check tuning/lora --base pairs/llama/hf": call("tuning/lora", base="pairs/llama/hf"),
    "history run --quick": call("run", quick=True),
    "report finetuned.ckpt --against model.safetensors -o out/change.html": call(
        "finetuned.ckpt", against="model.safetensors", output="out/change.html"
    ),
    "report broken/nan.safetensors -o out/page.html --quick": call(
        "broken/nan.safetensors", output="out/page.html", quick=True
    ),
    "report tuning/base -o out/page.html && report tuning/base -o out/page.html --force": call(
        "tuning/base", output="out/page.html", force=True
    ),
    "diff model.safetensors finetuned.ckpt --structure": call(*A_AND_B, structure=True),
    "diff model.safetensors finetuned.ckpt --expect-same '*.embed.*'": call(
        *A_AND_B, expect_same=["*.embed.*"]
    ),
    "diff model.safetensors model.onnx --strict": call(
        "model.safetensors", "model.onnx", strict=True
    ),
    "diff llm llm.gguf --tolerance 0.1": call("llm", "llm.gguf", tolerance=0.1),
    "diff tied.pt tied.pt --state-key-a state_dict --state-key-b ema_state_dict": call(
        "tied.pt", "tied.pt", state_key_a="state_dict", state_key_b="ema_state_dict"
    ),
    "diff tuning/base faulty/deeper --expect-same-settings": call(
        "tuning/base", "faulty/deeper", expect_same_settings=True
    ),
    "diff tuning/base tuning/twice --adapter tuning/lora --adapter-scale 2": call(
        "tuning/base", "tuning/twice", adapter="tuning/lora", adapter_scale=2
    ),
    "diff model.safetensors port.safetensors --by-content": call(
        "model.safetensors", "port.safetensors", by_content=True
    ),
    WRITE_MAP: call("model.safetensors", "port.safetensors", write_map="out/port.map", force=True),
    "diff model.safetensors port.safetensors --map stored/f9ee79e/written.map": call(
        "model.safetensors", "port.safetensors", name_map="stored/f9ee79e/written.map"
    ),
    "convert tied.pt -o out/a.safetensors --dtype bf16 --strip-prefix lm_": call(
        "tied.pt", output="out/a.safetensors", dtype="bf16", strip_prefix=["lm_"]
    ),
    "convert tied.pt -o out/a.safetensors --dry-run --state-key ema_state_dict": call(
        "tied.pt", output="out/a.safetensors", dry_run=True, state_key="ema_state_dict"
    ),
    "convert model.onnx -o out/a.safetensors --strict": call(
        "model.onnx", output="out/a.safetensors", strict=True
    ),
    "convert model.onnx -o out/a.safetensors --layout stored": call(
        "model.onnx", output="out/a.safetensors", layout="stored"
    ),
    "convert llm.gguf -o out/ --max-shard-size 50KB": call(
        "llm.gguf", output="out/", max_shard_size="50KB"
    ),
    "convert llm -o out/a.safetensors && convert tied.pt -o out/a.safetensors --force": call(
        "tied.pt", output="out/a.safetensors", force=True
    ),
    "convert --preset supertonic --onnx-dir graphs --output-dir out": call(
        "graphs", preset="supertonic", output_dir="out"
    ),
    f"convert model.safetensors -o out/a.safetensors --map {OLD}/names.csv": call(
        "model.safetensors", output="out/a.safetensors", name_map={"backbone.*": "encoder.*"}
    ),
    f"{MERGE} --adapter-scale 2": call(
        "tuning/base", output="out/", adapter="tuning/lora", adapter_scale=2
    ),
    "convert quantized/awq --dequantize -o out/a.npz": call(
        "quantized/awq", output="out/a.npz", dequantize=True
    ),
    "convert pairs/gpt2/BF16.gguf --names transformers -o out/": call(
        "pairs/gpt2/BF16.gguf", output="out/", names="transformers"
    ),
    "convert norms.safetensors --fold weight-norm,batch-norm --epsilon 0.25"
    " -o out/a.safetensors": call(
        "norms.safetensors", output="out/a.safetensors", fold="weight-norm,batch-norm", epsilon=0.25
    ),
    "hash llm --revision v1": call("llm", revision="v1"),
    "verify tuning/base --against llm/SHA256SUMS": call("tuning/base", against="llm/SHA256SUMS"),
    STORED_RUN: call(**RUN),
    f"{STORED_RUN} --round 1": call(**RUN, round_number=1),
    f"{STORED_RUN} --against llm/SHA256SUMS": call(**RUN, against="llm/SHA256SUMS"),
    f"{STORED_RUN} --platform-label Linux --expected-placement cpu"
    " --process-profile speech/profile.json": call(
        **RUN,
        platform_label="Linux",
        expected_placement="cpu",
        process_profile="speech/profile.json",
    ),
}
TOPICS = {case.line: topic for topic, cases in CASES.items() for case in cases}
ONLY = {case.line: case.only for cases in CASES.values() for case in cases}

SELECTION = {
    "state_key": "state_dict",
    "all": False,
    "include": ["head.*"],
    "exclude": ["*.bias"],
    "trust_config": False,
}
READERS = {
    "read_manifest": call("finetuned.ckpt"),
    "inspect": call("finetuned.ckpt"),
    "manifest": call("finetuned.ckpt"),
    "tree": call("finetuned.ckpt"),
    "meta": call("finetuned.ckpt"),
    "stats": call("finetuned.ckpt"),
    "check": call("finetuned.ckpt"),
    "show": call("finetuned.ckpt", "head.weight"),
    "diff": call("finetuned.ckpt", "finetuned.ckpt"),
    "convert": call("finetuned.ckpt", dry_run=True),
    "report": call("finetuned.ckpt", output="out/page.html"),
}


def result_of(line):
    """Return the command's name, and the result of the call that stands for the case."""
    command = prepare(line)[0]
    arguments, keywords = CALLS[line]
    function = getattr(ckptscope, command.replace("-", "_"))
    return command, function(*arguments, **keywords, session=ckptscope.Session())


@pytest.mark.parametrize("name", EXPORTED)
def test_a_name_is_exported(name):
    assert hasattr(ckptscope, name)


@pytest.mark.parametrize("line", CALLS)
def test_a_function_gives_what_its_command_did(line):
    recorded = load(TOPICS[line])[line]
    command, result = result_of(line)
    expected = {
        "ok": recorded["exit"] == 0,
        "json": recorded["json"],
        "written": recorded.get("written", []),
    }
    observed = {
        "ok": result.ok,
        "json": promised(command, json.loads(json.dumps(result.to_json())), ONLY[line]),
        "written": written_files(),
    }
    assert breaks(expected, observed) == []


# The last call of each command.
ONE_OF_EACH = {line.split()[0]: line for line in CALLS}


@pytest.mark.parametrize("command", ONE_OF_EACH)
def test_str_of_a_result_is_what_its_command_prints(command):
    _, result = result_of(ONE_OF_EACH[command])
    _, printed = run(prepare(ONE_OF_EACH[command]))
    assert str(result).strip() == printed.strip()


@pytest.mark.parametrize("command", ONE_OF_EACH)
@pytest.mark.parametrize("method", ["to_markdown", "_repr_html_"])
def test_a_result_shows_as_markdown_and_in_a_notebook(command, method):
    _, result = result_of(ONE_OF_EACH[command])
    assert getattr(result, method)().strip() != ""


@pytest.mark.parametrize("name", READERS)
def test_whatever_reads_tensors_takes_a_selection(name):
    prepare(name)
    arguments, keywords = READERS[name]
    assert getattr(ckptscope, name)(
        *arguments, **keywords, **SELECTION, session=ckptscope.Session()
    ).ok


def test_open_takes_a_selection():
    with ckptscope.open("finetuned.ckpt", **SELECTION) as checkpoint:
        assert list(checkpoint) == ["head.weight"]


def test_browse_takes_its_flags_and_needs_a_terminal():
    with pytest.raises(ckptscope.UsageError, match="terminal"):
        ckptscope.browse("finetuned.ckpt", against="model.safetensors", **SELECTION)


def test_a_manifest_lists_tensors():
    tensor = ckptscope.read_manifest("finetuned.ckpt").tensors[0]
    assert tensor.name == "backbone.embed.weight"
    assert tensor.dtype == "float32"
    assert tensor.shape == (96, 32)


def test_a_manifest_of_a_damaged_file_is_not_ok():
    assert not ckptscope.read_manifest("broken/cut.pt").ok


def test_objects_are_of_the_exported_types():
    manifest = ckptscope.read_manifest("llm")
    assert isinstance(manifest, ckptscope.Manifest)
    assert isinstance(manifest.tensors[0], ckptscope.Tensor)
    assert isinstance(manifest.tensors[0].dtype, ckptscope.DType)
    with ckptscope.open("llm") as checkpoint:
        assert isinstance(checkpoint, ckptscope.Checkpoint)


def test_a_checkpoint_reads_like_a_mapping():
    stored = load_file("blocks.safetensors")
    with ckptscope.open("blocks.safetensors") as checkpoint:
        np.testing.assert_equal(dict(checkpoint), stored)
        np.testing.assert_equal(dict(checkpoint.items()), stored)
        np.testing.assert_equal(dict(zip(checkpoint, checkpoint.values(), strict=True)), stored)
        assert len(checkpoint) == len(stored)
        assert "gain" in checkpoint
        assert checkpoint.get("absent") is None
        with pytest.raises(KeyError):
            checkpoint["absent"]


@pytest.mark.parametrize(
    ("target", "name", "dtype"),
    [
        ("llm.gguf", "token_embd.weight", np.float32),
        ("llm", "model.norm.weight", ml_dtypes.bfloat16),
    ],
)
def test_read_gives_numpy(target, name, dtype):
    with ckptscope.open(target) as checkpoint:
        assert checkpoint.read(name).dtype == dtype


@pytest.mark.parametrize("index", [(0, slice(4)), np.s_[:2, :4]])
def test_read_takes_an_index(index):
    with ckptscope.open("llm.gguf") as checkpoint:
        whole = checkpoint.read("token_embd.weight")
        assert np.array_equal(checkpoint.read("token_embd.weight", index=index), whole[index])


def test_read_dequantizes():
    with ckptscope.open("quantized/gptq-4") as checkpoint:
        weight = checkpoint.read("fc.weight", dequantize=True)
    np.testing.assert_allclose(weight, np.load("quantized/gptq-4/expected.npy"), rtol=1e-6)


def test_read_torch_gives_a_torch_tensor():
    with ckptscope.open("blocks.safetensors") as checkpoint:
        assert torch.equal(checkpoint.read_torch("gain"), torch.tensor([1, 2, 3, 4]) / 8)


def test_an_onnx_weight_has_the_layout_of_the_name_that_it_is_read_by():
    original = load_file("model.safetensors")["head.weight"]
    with ckptscope.open("model.onnx") as checkpoint:
        assert np.array_equal(checkpoint.read("head.weight"), original)
        assert np.array_equal(checkpoint.read("onnx::MatMul_76"), original.T)


@pytest.mark.parametrize("as_tensor", [np.asarray, torch.tensor])
def test_diff_takes_a_state_dict(as_tensor):
    state = {name: as_tensor(array) for name, array in load_file("blocks.safetensors").items()}
    assert ckptscope.diff("blocks.safetensors", state).to_json()["verdict"] == "identical"


@pytest.mark.parametrize("name", ["inspect", "stats"])
def test_a_state_dict_has_the_format_memory(name):
    result = getattr(ckptscope, name)({"weight": np.ones(3)})
    assert result.to_json()["checkpoints"][0]["format"] == "memory"


def test_a_result_holds_no_open_file(tmp_path):
    copy = shutil.copy("blocks.safetensors", tmp_path)
    expected = ckptscope.stats(copy).to_json()
    result = ckptscope.stats(copy)
    Path(copy).write_bytes(b"")
    assert result.to_json() == expected


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_session_is_told_of_progress_and_remarks(by_keyword):
    steps, remarks = [], []

    @contextmanager
    def progress(label, total):
        yield steps.append

    settings = {"jobs": 1, "progress": progress, "notify": remarks.append, "cluster": None}
    session = ckptscope.Session(**settings) if by_keyword else ckptscope.Session(*settings.values())
    ckptscope.stats("llm", exclude=["absent"], session=session)
    assert steps != []
    assert remarks != []


def read(target, name, **keywords):
    with ckptscope.open(target) as checkpoint:
        return checkpoint.read(name, **keywords)


ERRORS = {
    "UsageError": lambda: ckptscope.show("llm", "absent"),
    "AccessError": lambda: ckptscope.convert("llm", output="llm.gguf/a.safetensors"),
    "NotFoundError": lambda: ckptscope.read_manifest("absent.pt"),
    "DamageError": lambda: ckptscope.read_manifest("faulty/page.safetensors"),
    "UndecodableError": lambda: read("meta-device.pt", "weight"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_has_its_class_a_message_and_a_hint(name):
    with pytest.raises(getattr(ckptscope, name)) as raised:
        ERRORS[name]()
    assert isinstance(raised.value, ckptscope.CkptscopeError)
    assert isinstance(raised.value.message, str)
    assert isinstance(raised.value.hint, str)


def test_damage_has_its_finding():
    with pytest.raises(ckptscope.DamageError) as raised:
        ckptscope.open("faulty/page.safetensors")
    assert isinstance(raised.value.finding, ckptscope.Finding)


@pytest.mark.parametrize("mistake", [{"colapse": True}, {"sort": "sideways"}])
def test_a_mistyped_keyword_or_value_is_an_error(mistake):
    with pytest.raises((TypeError, ckptscope.UsageError)):
        ckptscope.manifest("llm", **mistake)
