"""Which loader a checkpoint is held against, and how `loads` is earned."""

import argparse
import io
import shutil
from pickle import UnpicklingError

import pytest
import torch
from builders import FIXTURES, safetensors_file, torch_file, write, zip_bytes
from invariants import faults
from models import edit_json, edit_tensors, llama, saved, trained
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM

import ckptscope
from ckptscope.checks import registry
from ckptscope.checks.loading.configs import ready_to_load
from ckptscope.core.errors import UsageError
from ckptscope.core.rules import Failed, JudgedBy, Loads, Skipped, rule
from ckptscope.views.text.check import print_check
from ckptscope.views.text.screen import Screen

PROOF = Loads("transformers 9.9", "LlamaForCausalLM")


@pytest.fixture
def yields(monkeypatch):
    """Makes a rule that yields the given results the only one on a model's tensors."""
    frame = ("files", "loading.files", "loading.configs", "adapter", "quick", "non_finite")
    monkeypatch.setattr(registry, "MODULES", frame)
    usual = registry.check_rules

    def install(*results):
        declare = rule("own", code="missing-weights", needs=ready_to_load, loading=True)
        own = declare(lambda subject: results)
        monkeypatch.setattr(registry, "check_rules", lambda quick: [*usual(quick), own])

    install(PROOF)
    return install


@pytest.fixture
def folder(tmp_path):
    return saved(llama(), tmp_path / "model")


def answers(target, **options):
    """Return the verdict, the loader and `loads` of each checkpoint, by its file's name."""
    checkpoints = ckptscope.check(target, **options).to_json()["checkpoints"]
    return {
        item["path"].rpartition("/")[2]: (item["verdict"], item["loader"], item["loads"])
        for item in checkpoints
    }


def answer(target, **options):
    (only,) = answers(target, **options).values()
    return only


@pytest.mark.parametrize(
    ("results", "verdict", "loads"),
    [
        ([PROOF], "pass", True),
        ([JudgedBy("transformers 9.9")], "pass", None),
        ([Skipped("its head, since it is odd"), PROOF], "pass", None),
        ([Failed("a is missing"), PROOF], "fail", False),
        ([Failed("a is spare", code="unused-weights"), PROOF], "pass", True),
        ([Failed("a is spare", code="unused-weights", stops_loading=True), PROOF], "fail", False),
        ([Failed("it is refused", code="loader-refuses")], "fail", False),
    ],
)
def test_loads_is_earned(folder, yields, results, verdict, loads):
    yields(*results)
    assert answer(folder) == (verdict, "transformers", loads)


def test_an_open_question_is_unverified(folder, yields, run):
    yields(Skipped("its head, since it is odd"))
    outcome = run("check", folder, "--for", "transformers")
    assert outcome.code == 1
    assert outcome.out.startswith("UNVERIFIED")
    assert "its head, since it is odd" in outcome.out.splitlines()[0]
    assert run("check", folder).code == 0


def test_the_first_line_says_what_the_verdict_covers(folder, yields, run):
    def first_line(target):
        return run("check", target).out.splitlines()[0].partition(" · ")[2]

    assert first_line(folder) == "loads in transformers 9.9 as LlamaForCausalLM"
    yields(JudgedBy("transformers 9.9"), Failed("a is missing"))
    assert first_line(folder) == "will not load as saved in transformers 9.9"
    assert first_line(FIXTURES / "finetuned.ckpt") == (
        "the file is intact; it names no loader, so whether it loads is not known"
    )


def test_the_answer_wraps_in_a_narrow_terminal(folder, yields, monkeypatch):
    monkeypatch.chdir(folder.parent)
    screen = Screen(io.StringIO())
    screen.width = 60
    print_check(screen, ckptscope.check("model"))
    assert screen.stream.getvalue().splitlines()[:2] == [
        "PASS  model/model.safetensors",
        "      loads in transformers 9.9 as LlamaForCausalLM",
    ]


def test_nans_fail_a_model_that_loads(folder, yields):
    path = folder / "model.safetensors"
    edit_tensors(path, lambda tensors: tensors["lm_head.weight"].fill_(torch.nan))
    assert answer(folder) == ("fail", "transformers", True)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def lengthened(path):
    path.write_bytes(path.read_bytes() + b"12345678")


def pointer(path):
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")


def with_foreign_class(path):
    path.unlink()
    state = llama().state_dict() | {"args": argparse.Namespace()}
    torch_file(path.with_name("pytorch_model.bin"), state)


def zipped(path):
    with_foreign_class(path)
    path = torch_file(path.with_name("pytorch_model.bin"), llama().state_dict())
    write(path, zip_bytes({"model.pth": path.read_bytes()}))


def of_another_format(path):
    torch_file(path.with_name("a.pt"), llama().state_dict()).replace(path)


def renamed(path):
    path.rename(path.with_name("merged.safetensors"))


def without_its_named_weights(path):
    edit_json(path.with_name("config.json"), transformers_weights="other.safetensors")


@pytest.mark.parametrize(
    "spoil",
    [cut, lengthened, pointer, with_foreign_class, zipped, of_another_format, renamed,
     without_its_named_weights],
)  # fmt: skip
def test_a_file_that_the_loader_refuses_fails(folder, yields, spoil):
    spoil(folder / "model.safetensors")
    with pytest.raises((OSError, SafetensorError, UnpicklingError, RuntimeError)):
        AutoModelForCausalLM.from_pretrained(folder)
    assert answer(folder) == ("fail", "transformers", False)


def test_weights_inside_an_entry_are_not_found(folder, yields):
    (folder / "model.safetensors").unlink()
    torch_file(folder / "pytorch_model.bin", {"state_dict": llama().state_dict()})
    assert faults(folder) == {("bare-weights", "missing-weights")}


def test_the_config_may_name_the_weights(folder, yields):
    renamed(folder / "model.safetensors")
    edit_json(folder / "config.json", transformers_weights="merged.safetensors")
    AutoModelForCausalLM.from_pretrained(folder)
    assert answer(folder, loader="transformers") == ("pass", "transformers", True)


def test_weights_that_the_config_names_are_held_against_it(folder):
    renamed(folder / "model.safetensors")
    edit_json(folder / "config.json", transformers_weights="merged.safetensors")
    (checked,) = ckptscope.check(folder).checkpoints
    assert not any("no loader would take" in what for what in checked.not_checked)


@pytest.mark.parametrize("loader", [None, "transformers"])
def test_files_beside_the_model_are_not_asked_about(folder, yields, loader):
    shutil.copy(folder / "model.safetensors", folder / "model.fp16.safetensors")
    torch_file(folder / "optimizer.pt", {"a": torch.ones(2), "args": argparse.Namespace()})
    torch_file(folder / "pytorch_model.bin", llama().state_dict())
    write(folder / "onnx/model.onnx", (FIXTURES / "model.onnx").read_bytes())
    assert answers(folder, loader=loader) == {
        "model.safetensors": ("pass", "transformers", True),
        "model.fp16.safetensors": ("pass", "transformers", True),
        "optimizer.pt": ("pass", None, None),
        "pytorch_model.bin": ("pass", None, None),
        "model.onnx": ("pass", None, None),
    }


def test_a_named_file_is_always_asked_about(folder, yields):
    optimizer = torch_file(folder / "optimizer.pt", {"a": torch.ones(2)})
    rival = torch_file(folder / "pytorch_model.bin", llama().state_dict())
    assert answer(optimizer, loader="transformers") == ("fail", "transformers", False)
    assert answer(rival, loader="transformers") == ("unverified", "transformers", None)


def test_a_named_shard_stands_for_its_index(tmp_path, yields):
    shard = min(saved(llama(), tmp_path, max_shard_size="30KB").glob("*.safetensors"))
    assert answer(shard) == ("pass", "transformers", True)


def test_an_mlx_folder_is_not_held_against_transformers(folder, yields):
    safetensors_file(folder / "model.safetensors", llama().state_dict(), {"format": "mlx"})
    assert answer(folder) == ("pass", None, None)
    assert answer(folder, loader="transformers") == ("unverified", "transformers", None)


def test_another_librarys_config_names_no_loader(folder, yields):
    (folder / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    assert answer(folder) == ("pass", None, None)


def test_remote_code_is_not_known_to_load(folder, yields):
    edit_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (folder / "own.py").write_text("")
    assert answer(folder) == ("pass", "transformers", None)


@pytest.mark.parametrize(
    ("target", "loader"),
    [
        ("tuning/base", "llama.cpp"),
        ("tuning/base", "diffusers"),
        ("tuning/base", "peft"),
        ("llm.gguf", "peft"),
        ("model.onnx", "transformers"),
        ("model.safetensors", "transformers"),
    ],
)
def test_a_file_that_the_loader_cannot_take(target, loader, yields):
    assert answer(FIXTURES / target, loader=loader) == ("fail", loader, False)


def test_an_adapter_that_cannot_be_held_against_its_base_is_unverified(folder, tmp_path):
    adapter = saved(trained(llama()), tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", peft_type="NEWER")
    assert ckptscope.check(adapter).ok
    result = ckptscope.check(adapter, base=folder)
    assert result.checkpoints[0].verdict == "unverified"
    assert not result.ok


def test_an_unknown_loader_is_refused(folder):
    with pytest.raises(UsageError, match="vllm"):
        ckptscope.check(folder, loader="vllm")
