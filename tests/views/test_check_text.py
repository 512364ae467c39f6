"""What `check` prints: each fault once, a save as one verdict, and only skips that are news."""

import shutil

import pytest
import torch
from builders import FIXTURES, safetensors_file, torch_file
from runs import trainer_run
from safetensors.torch import load_file, save_file

import ckptscope
from ckptscope.model.name_lists import condensed_names


def layers(count=12):
    roles = ("mlp.up", "mlp.down", "norm")
    return {f"h.{n}.{role}.weight": torch.ones(4, 4) for n in range(count) for role in roles}


def with_nan(state, part):
    return {name: value * torch.nan if part in name else value for name, value in state.items()}


def test_nan_in_many_layers_is_one_error(tmp_path, run):
    path = safetensors_file(tmp_path / "m.safetensors", with_nan(layers(), "mlp"))
    errors = [line for line in run("check", path).out.splitlines() if "error" in line]
    assert errors == [
        "  error: 384 NaN in 24 of 36 tensors: h.{0..11}.mlp.{down,up}.weight [non-finite]"
    ]
    assert "h.0.mlp.down.weight has 16 NaN" in run("check", path, "--verbose").out
    assert len(ckptscope.check(path).checkpoints[0].faults) == 24


def test_an_allowed_summary_says_so(tmp_path, run):
    path = safetensors_file(tmp_path / "m.safetensors", with_nan(layers(), "weight"))
    outcome = run("check", path, "--allow", "non-finite")
    assert "note: 576 NaN in all 36 tensors (allowed)" in outcome.out


def test_wrong_crcs_in_many_layers_are_one_error(tmp_path, run):
    state = {name: value * (3 if "norm" in name else 1) for name, value in layers().items()}
    path = torch_file(tmp_path / "m.pt", state)
    three, five = (torch.tensor(number).numpy().tobytes() for number in (3.0, 5.0))
    path.write_bytes(path.read_bytes().replace(three * 16, five * 16))
    assert "checksum mismatch in 12 members: h.{0..11}.norm.weight [" in run("check", path).out


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["a.0.q.w", "a.1.q.w", "a.0.k.w", "a.1.k.w"], "a.{0..1}.{q,k}.w"),
        (["q.w", "q.b", "k.w", "k.b"], "{q,k}.{w,b}"),
        (["q.w", "q.b", "k.w"], "q.{w,b}, k.w"),
        (["a.0.q", "a.1.q", "a.1.k"], "a.{0..1}.q, a.1.k"),
        (["h.0.e.1", "h.2.e.3"], "h.0.e.1, h.2.e.3"),
        (["h.0.e.0", "h.0.e.1", "h.1.e.0", "h.2.e.0", "h.2.e.1"], "h.{0,2}.e.{0..1}, h.1.e.0"),
        (["h.0.e\0.1", "h.2.e\0.3"], "h.0.e\0.1, h.2.e\0.3"),
        (["a", "b", "c", "h.0.q", "h.1.q", "h.0.k", "h.1.k"], "a, b, c and 4 more"),
        (["h.0.e.0", "h.1.e.1", "h.2.e.2", "norm"], "h.0.e.0, norm, h.1.e.1 and 1 more"),
        (["left", "right"], "left, right"),
    ],
)
def test_condensed_names_say_no_more_than_is_so(names, text):
    assert condensed_names(names) == text


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return trainer_run(tmp_path_factory.mktemp("run"), steps=4, every=2)


def verdicts(text):
    return [line.split()[:2] for line in text.splitlines() if line[:4].isupper()]


def test_a_save_is_one_verdict(trained, run):
    outcome = run("check", trained)
    folders = [trained / "checkpoint-2", trained / "checkpoint-4", trained]
    assert verdicts(outcome.out) == [["PASS", str(folder)] for folder in folders]
    assert outcome.out.endswith("3 passed\n")
    assert outcome.out.count("its tokenizer") == 1
    assert len(verdicts(run("check", trained, "-v").out)) == 12


def test_a_save_fails_for_its_optimizer(trained, tmp_path, run):
    save = shutil.copytree(trained / "checkpoint-2", tmp_path / "checkpoint-2")
    optimizer = torch.load(save / "optimizer.pt")
    optimizer["state"][1]["exp_avg"][0, 0] = torch.nan
    torch.save(optimizer, save / "optimizer.pt")
    outcome = run("check", save)
    assert (outcome.code, verdicts(outcome.out)) == (1, [["FAIL", str(save)]])
    assert "error: optimizer.pt: " in outcome.out


def test_another_model_in_a_save_keeps_its_own_verdict(trained, tmp_path, run):
    save = shutil.copytree(trained / "checkpoint-2", tmp_path / "checkpoint-2")
    save_file(with_nan(load_file(save / "model.safetensors"), "norm"), save / "ema.safetensors")
    expected = [["FAIL", str(save / "ema.safetensors")], ["PASS", str(save)]]
    assert verdicts(run("check", save).out) == expected


def test_a_save_by_ranks_is_one_verdict(run):
    save = FIXTURES / "sharded/accelerate_fsdp"
    assert verdicts(run("check", save).out) == [["PASS", str(save)]]


@pytest.mark.parametrize(
    "target", ["model.safetensors", "finetuned.ckpt", "model.onnx", "llm.gguf"]
)
def test_standing_caveats_are_for_verbose_and_json(target, run):
    assert "not checked" not in run("check", FIXTURES / target).out
    assert "not checked" in run("check", FIXTURES / target, "--verbose").out
    assert ckptscope.check(FIXTURES / target).checkpoints[0].not_checked


def test_what_quick_leaves_out_is_said_once(run):
    assert run("check", FIXTURES / "run", "--quick").out.count("--quick reads headers only") == 1


def test_a_list_of_classes_is_cut_short(trained, run):
    path = trained / "training_args.bin"
    (note,) = [own for own in ckptscope.open(path).manifest.findings if own.code == "foreign-class"]
    assert "DistributedType" in note.message
    assert "DistributedType" in run("check", path, "--verbose").out
    assert "DistributedType" not in run("check", path).out + run("inspect", path).out


@pytest.mark.parametrize("command", ["inspect", "stats", "tree"])
def test_a_file_that_the_output_names_is_not_announced(command, run, tmp_path):
    folder = shutil.copytree(FIXTURES / "tuning/base", tmp_path / "base")
    shutil.copy(FIXTURES / "model.onnx", folder)
    outcome = run(command, folder)
    assert "model.safetensors" in outcome.out.splitlines()[0]
    assert outcome.err == ""


def test_a_save_shows_an_import_that_no_trainer_needs(trained, tmp_path, run):
    save = shutil.copytree(sorted(trained.glob("checkpoint-*"))[0], tmp_path / "checkpoint-1")
    assert "foreign-class" not in run("check", save).out
    torch_file(save / "scheduler.pt", {"of": pytest.ExitCode.OK})
    assert "note: scheduler.pt: it needs 1 import" in run("check", save).out


def test_verbose_gives_every_tensor(tmp_path, run):
    path = safetensors_file(tmp_path / "m.safetensors", with_nan(layers(), "weight"))
    assert run("check", path, "--verbose").out.count("has 16 NaN") == 36


def test_tensors_that_were_not_read_are_not_said_to_have_nan(tmp_path, run):
    path = safetensors_file(tmp_path / "m.safetensors", with_nan(layers(), "weight"))
    path.write_bytes(path.read_bytes()[: -6 * 64])
    assert "NaN in 30 of 36 tensors" in run("check", path).out


def test_saves_with_the_same_fault_say_it_once(tmp_path, run):
    for step, part in ((1, "norm"), (2, "weight"), (3, "weight"), (4, "weight")):
        safetensors_file(tmp_path / f"step-{step}.safetensors", with_nan(layers(), part))
    lines = run("check", tmp_path).out.replace(f"{tmp_path}/", "").splitlines()
    assert [line.split(" NaN")[0] for line in lines if "hint" not in line] == [
        "FAIL  step-1.safetensors",
        "  error: 192",
        "FAIL  step-2.safetensors",
        "FAIL  step-3.safetensors",
        "FAIL  step-4.safetensors",
        "      in each:",
        "  error: 576",
        "",
        "4 failed",
    ]
