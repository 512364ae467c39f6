"""`history` on the course of a run, and on the saves of distributed trainers."""

import json
import shutil

import bitsandbytes
import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from runs import Regressor, edit_save
from safetensors.torch import save_file
from sharded import SHARDED, copy_of, truth
from torch import nn
from torch.optim.swa_utils import AveragedModel

import ckptscope
from ckptscope.commands.history.losses import Point, find_climb


def train(folder, before_step=lambda step, model, optimizer: None, averaged=range(61), kind=None):
    """Save a model with a batch norm and an averaged copy at steps 10, 20, ... 60."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 600), nn.BatchNorm1d(600), nn.ReLU(), nn.Linear(600, 1))
    optimizer = (kind or torch.optim.Adam)(model.parameters(), 1e-3)
    average, x = AveragedModel(model), torch.randn(64, 8)
    for step in range(1, 61):
        before_step(step, model, optimizer)
        optimizer.zero_grad()
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
        if step in averaged:
            average.update_parameters(model)
        if step % 10 == 0:
            parts = {"model": model, "optimizer": optimizer, "shadow": average}
            state = {key: part.state_dict() for key, part in parts.items()}
            torch.save(state | {"step": step}, folder / f"{step}.pt")
    return folder


def rules_by_step(history):
    return {
        row.step: [item.rule for item in row.faults] for row in history.checkpoints if row.faults
    }


def with_losses(folder, losses):
    for number, loss in enumerate(losses, 1):
        edit_save(folder / f"{10 * number}.pt", lambda state, loss=loss: state.update(loss=loss))
    return folder


def test_a_sound_run_passes_strictly(tmp_path, run):
    with_losses(train(tmp_path), [3.3, 2.6, 3.0, 2.2, 2.7, 2.4])
    assert run("history", tmp_path, "--strict").code == 0


def test_a_climbing_loss(tmp_path, run):
    history = ckptscope.history(with_losses(train(tmp_path), [3.6, 3.4, 3.3, 3.5, 4.0, 4.5]))
    assert rules_by_step(history) == {50: ["falling-loss"], 60: ["falling-loss"]}
    assert history.last_good == str(tmp_path / "40.pt")
    assert run("history", tmp_path).code == 0
    assert run("history", tmp_path, "--strict", "--quick").code == 1


def climbs(losses):
    return find_climb([Point(*point) for point in enumerate(losses)]) is not None


@pytest.mark.parametrize(
    "losses",
    [
        (3.3, 3.6, 4, 4.5),
        (3.6, 3.3, 4.5),
        (3.3, 3.9, 4.5),
        (3.6, 3.4, 3.3, 3.9, 4.5),
        (3.5, 3.3, 6, 4.8, 4.5),
        (5, 4, 3.5, 3.3, 4.4, 4.5),
        (10, 5, 4, 3.5, 3.3, 4.5),
        (12, 0.5, 0.3, 0.2, 0.2, 0.2, 0.3, 0.45, 0.6, 0.75),
        (5, 4, 9, 3.5, 3.3, 4, 5, 6, 7, 8, 9, 10),
    ],
)
def test_short_climbs(losses):
    assert climbs(losses)


@pytest.mark.parametrize(
    "losses",
    [(5, 3, 2, 9, 2), (2.3, 0.4, 0.01, 0.002, 0.02), (0, 1e-4, 1e-3, 1e-2), (-3, -2, -1), (3, 4)],
    ids=["recovered", "next to nothing", "from zero", "negative", "too few"],
)
def test_rises_that_are_no_climb(losses):
    assert not climbs(losses)


@pytest.mark.parametrize("seed", range(20))
def test_a_long_noisy_log_climbs_only_if_its_trend_does(seed):
    time = np.linspace(0, 1, 500)
    noise = np.exp(np.random.default_rng(seed).normal(0, 0.1, 500))
    assert not climbs(np.interp(time, [0, 0.3, 1], [3.6, 3.3, 3.3]) * noise**3)
    assert climbs(np.interp(time, [0, 0.3, 0.8, 1], [3.6, 3.3, 4.5, 4.5]) * noise)


def test_the_sawtooth_of_batches_sorted_by_length_is_no_climb():
    assert not any(climbs(2 + np.arange(count) % 50 / 50) for count in range(150, 400, 7))


def trainers_saves(folder, log):
    for step in (100, 200, 300):
        (save := folder / f"checkpoint-{step}").mkdir()
        save_file({"w": torch.full((4, 4), 1 + step / 1e4)}, save / "model.safetensors")
        record = {"global_step": step, "log_history": log[:step]}
        (save / "trainer_state.json").write_text(json.dumps(record))
    return folder


@pytest.mark.parametrize(("extra", "flagged"), [({}, [300]), ({"reward": 1.0}, [])])
def test_trainers_whole_log_is_judged_unless_it_has_a_reward(extra, flagged, tmp_path):
    log = [{"step": step, "loss": 3.3 + 1.2 * (step > 220), **extra} for step in range(1, 301)]
    assert list(rules_by_step(ckptscope.history(trainers_saves(tmp_path, log)))) == flagged


def test_a_batch_norms_variance_that_jumps(tmp_path):
    edit_save(train(tmp_path) / "50.pt", lambda state: state["model"]["1.running_var"].fill_(3e6))
    history = ckptscope.history(tmp_path)
    assert rules_by_step(history) == {50: ["steady-statistics"]}
    assert history.first_bad.worst == "1.running_var"


def test_a_variance_that_explodes_slowly(tmp_path):
    for power, path in enumerate(sorted(train(tmp_path).iterdir())):
        edit_save(path, lambda state, to=0.5 * 11**power: state["model"]["1.running_var"].fill_(to))
    assert list(rules_by_step(ckptscope.history(tmp_path))) == [50, 60]


def test_nothing_moves(tmp_path):
    def stop(step, model, optimizer):
        optimizer.param_groups[0]["lr"] *= step <= 20

    history = ckptscope.history(train(tmp_path, stop))
    assert rules_by_step(history) == {step: ["moving-weights"] for step in (30, 40, 50, 60)}
    assert "for 40 steps" in history.checkpoints[-1].faults[0].message
    assert history.stopped_moving == []


@pytest.mark.parametrize(
    ("averaged", "flagged"),
    [((), [20, 30, 40, 50, 60]), (range(31), [40, 50, 60]), (range(35, 61), []), ((15, 45), [])],
    ids=["never", "no longer", "from later on", "seldom"],
)
def test_an_average_that_is_not_updated(averaged, flagged, tmp_path):
    history = ckptscope.history(train(tmp_path, averaged=averaged))
    assert rules_by_step(history) == {step: ["moving-averages"] for step in flagged}
    assert history.last_good == str(tmp_path / "60.pt")


def test_a_layer_that_stops_moving_is_named_with_its_step(tmp_path, run):
    train(tmp_path, lambda step, model, optimizer: model[0].requires_grad_(step <= 30))
    outcome = run("history", tmp_path, "--strict", "--json")
    assert outcome.code == 0
    assert outcome.json["stopped_moving"] == [
        {"path": str(tmp_path / "30.pt"), "step": 30, "tensors": ["0.weight", "0.bias"]}
    ]
    assert "after step 30" in run("history", tmp_path).out


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-900])


def zero_a_stretch(path):
    data = path.read_bytes()
    path.write_bytes(data[:8000] + b"\xff" * 4000 + data[12000:])


@pytest.mark.parametrize("spoil", [cut_short, zero_a_stretch])
def test_a_damaged_file_does_not_discard_the_saves_after_it(spoil, tmp_path):
    spoil(train(tmp_path) / "20.pt")
    history = ckptscope.history(tmp_path)
    assert list(rules_by_step(history)) == [20]
    assert history.last_good == history.last_resumable == str(tmp_path / "60.pt")


def test_the_8_bit_optimizer_of_bitsandbytes_resumes(tmp_path):
    history = ckptscope.history(train(tmp_path, kind=bitsandbytes.optim.AdamW8bit))
    assert {row.resumable for row in history.checkpoints} == {True}


def test_an_optimizer_that_goes_by_names_resumes(tmp_path):
    def by_name(state):
        names = [name for name in state["model"] if name.endswith(("weight", "bias"))]
        optimizer = state["optimizer"]
        optimizer["state"] = dict(zip(names, optimizer["state"].values(), strict=True))
        optimizer["param_groups"][0]["params"] = names

    edit_save(train(tmp_path) / "60.pt", by_name)
    assert ckptscope.history(tmp_path).checkpoints[-1].resumable is True


def test_what_is_unknown_is_not_called_not_resumable(tmp_path, run):
    edit_save(train(tmp_path) / "60.pt", lambda state: state.update(optimizer={"m": torch.ones(9)}))
    assert ckptscope.history(tmp_path).checkpoints[-1].resumable is None
    assert "not resumable" not in run("history", tmp_path).out


class Classifier(Regressor):
    def on_train_epoch_end(self):
        self.log("accuracy", 0.2 * (1 + self.current_epoch))


def test_an_accuracy_is_no_loss(tmp_path, run):
    saving = ModelCheckpoint(tmp_path, monitor="accuracy", mode="max", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=4, callbacks=[saving], accelerator="cpu", **quiet)
    trainer.fit(Classifier(), torch.utils.data.DataLoader(torch.randn(16, 16), batch_size=8))
    rows = ckptscope.history(tmp_path).checkpoints
    assert {(row.loss, row.score.name, row.verdict) for row in rows} == {(None, "accuracy", "pass")}
    assert "Loss" not in run("history", tmp_path).out


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3", "titan"])
def test_a_distributed_run(name):
    first, second = ckptscope.history(SHARDED / name).checkpoints
    assert (first.step, second.step) == (2, 4)
    assert (second.verdict, second.resumable, second.learning_rate) == ("pass", True, 0.01)
    assert 0 < second.drift < 0.1


def as_trainers(folder, step, source):
    save = folder / f"checkpoint-{step}"
    shutil.copytree(source, save, dirs_exist_ok=True)
    (save / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    torch.save({"last_epoch": step}, save / "scheduler.pt")
    return save


@pytest.mark.parametrize("has_gathered_weights", [False, True])
def test_trainers_folders_around_zero(has_gathered_weights, tmp_path):
    save = as_trainers(tmp_path, 4, SHARDED / "zero3")
    shutil.rmtree(save / "global_step2")
    if has_gathered_weights:
        save_file(truth("zero3"), save / "model.safetensors")
    (row,) = ckptscope.history(tmp_path).checkpoints
    assert (row.path, row.verdict, row.resumable) == (str(save), "pass", True)

    (save / "global_step4/zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    (row,) = ckptscope.history(tmp_path).checkpoints
    assert (row.verdict, row.resumable) == ("fail", False)


def test_trainers_folders_around_fsdp(tmp_path):
    save = as_trainers(tmp_path, 2, SHARDED / "accelerate_fsdp")
    (row,) = ckptscope.history(tmp_path).checkpoints
    assert (row.path, row.verdict, row.resumable) == (str(save), "pass", True)

    shutil.rmtree(save / "optimizer_0")
    assert ckptscope.history(tmp_path).checkpoints[0].resumable is False


def test_verls_folders(tmp_path):
    for step in (1, 2):
        shutil.copytree(SHARDED / "dtensor", tmp_path / f"global_step_{step}/actor")
        torch.save({"batches": step}, tmp_path / f"global_step_{step}/data.pt")
    rows = ckptscope.history(tmp_path).checkpoints
    assert [(row.step, row.verdict) for row in rows] == [(1, "pass"), (2, "pass")]

    for actor in tmp_path.glob("*/actor"):
        shutil.copytree(SHARDED / "dtensor_tp", actor.with_name("critic"))
    with pytest.raises(ckptscope.UsageError, match="several series"):
        ckptscope.history(tmp_path)


def test_megatrons_optimizer_is_not_judged(tmp_path):
    for rank in copy_of("megatron", tmp_path).glob("iter_*/mp_rank_*"):
        torch.save({"buckets": torch.ones(5)}, rank / "distrib_optim.pt")
    (row,) = ckptscope.history(tmp_path / "save").checkpoints
    assert (row.step, row.verdict, row.resumable) == (2, "pass", None)
