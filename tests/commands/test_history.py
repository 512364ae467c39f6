import re
import shutil

import pytest
import torch
from builders import FIXTURES, torch_file, weights, write
from models import edit_tensors
from runs import edit_save, lightning_run, trainer_run
from torch import nn

import ckptscope
from ckptscope.core.formatting import natural_order

MATRIX = {
    "trainer": "model.layers.1.mlp.down_proj.weight",
    "peft": "base_model.model.model.layers.1.self_attn.v_proj.lora_A.weight",
    "lightning": "blocks.1.0.weight",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    (
        trainer_run(root / "trainer"),
        trainer_run(root / "peft", with_adapter=True),
        lightning_run(root / "lightning"),
    )
    return root


class Run:
    def __init__(self, kind, folder):
        self.kind, self.folder, self.matrix = kind, folder, MATRIX[kind]
        self.saves = sorted(
            folder.glob("epoch*" if kind == "lightning" else "checkpoint-*"),
            key=lambda path: natural_order(path.name),
        )

    def weights_file(self, at):
        return (
            self.saves[at]
            if self.kind == "lightning"
            else next(self.saves[at].glob("*.safetensors"))
        )

    def edit_matrix(self, at, change):
        if self.kind == "lightning":
            edit_save(
                self.saves[at], lambda state: change(state["current_model_state"][self.matrix])
            )
        else:
            edit_tensors(self.weights_file(at), lambda tensors: change(tensors[self.matrix]))

    def edit_optimizer(self, at, change):
        if self.kind == "lightning":
            edit_save(self.saves[at], lambda state: change(state["optimizer_states"][0]["state"]))
        else:
            edit_save(self.saves[at] / "optimizer.pt", lambda state: change(state["state"]))

    def read(self, **options):
        return ckptscope.history(self.folder, **options)


@pytest.fixture(params=MATRIX)
def a_run(request, made, tmp_path):
    return Run(request.param, shutil.copytree(made / request.param, tmp_path / "run"))


def verdicts(history):
    return " ".join(row.verdict for row in history.checkpoints)


def test_a_sound_run(a_run):
    history = a_run.read()
    rows, every = history.checkpoints, 8 if a_run.kind == "lightning" else 4
    assert [(row.path, row.step) for row in rows] == [
        (str(path), every * n) for n, path in enumerate(a_run.saves, 1)
    ]
    assert {(row.verdict, row.resumable) for row in rows} == {("pass", True)}
    assert None not in [
        value
        for row in rows[1:]
        for value in (row.loss, row.learning_rate, row.drift, row.worst, row.epoch)
    ]
    assert history.last_good == str(a_run.saves[-1])
    assert len(rows[-1].copies) == 1
    assert history.never_moved == (
        ["unused.weight", "unused.bias"] if a_run.kind == "lightning" else []
    )


def test_drift_is_diffs_relative_error(made):
    from safetensors.torch import load_file

    a, b = (
        torch.cat(
            [
                value.flatten()
                for value in load_file(made / f"trainer/checkpoint-{n}/model.safetensors").values()
            ]
        )
        for n in (4, 8)
    )
    assert ckptscope.history(made / "trainer").checkpoints[1].drift == pytest.approx(
        float((b - a).norm() / a.norm()), rel=1e-4
    )


@pytest.mark.parametrize(("at", "factor"), [(1, 30_000), (3, 30_000), (4, 20)])
def test_a_blow_up(a_run, at, factor):
    a_run.edit_matrix(at, lambda matrix: matrix.mul_(factor))
    history = a_run.read()
    assert verdicts(history) == " ".join("warn" if n == at else "pass" for n in range(6))
    assert history.checkpoints[at].worst == a_run.matrix
    assert history.last_good == str(a_run.saves[at - 1])


def test_nan(a_run, run):
    a_run.edit_matrix(3, lambda matrix: matrix[0].fill_(torch.nan))
    outcome = run("history", a_run.folder, "--json")
    row = outcome.json["checkpoints"][3]
    assert outcome.code == 1
    assert row["verdict"] == "fail"
    assert row["resumable"] is False
    assert row["drift"] is None
    assert row["worst"].endswith(a_run.matrix)


def test_a_file_that_was_lost_after_the_divergence_is_named(run):
    outcome = run("history", FIXTURES / "sharded/diverged")
    assert outcome.out.count("[non-finite]") == 1
    assert "__1_0.distcp" in outcome.out


def test_quick_does_not_call_a_save_good(run):
    outcome = run("history", FIXTURES / "sharded/diverged", "--quick")
    assert outcome.out.splitlines()[-1].startswith("last intact: ")


def test_a_cut_file_keeps_its_place(a_run):
    write(path := a_run.weights_file(2), path.read_bytes()[:-900])
    assert verdicts(a_run.read()) == "pass pass fail pass pass pass"
    assert verdicts(a_run.read(quick=True)).startswith("pass pass fail pass pass pass")


@pytest.mark.parametrize(("value", "verdict"), [(torch.inf, "fail"), (1e12, "warn")])
def test_the_optimizer_goes_first(a_run, value, verdict):
    number, name = {
        "trainer": (14, MATRIX["trainer"]),
        "peft": (6, MATRIX["peft"]),
        "lightning": (4, MATRIX["lightning"]),
    }[a_run.kind]
    a_run.edit_optimizer(3, lambda state: state[number]["exp_avg_sq"].fill_(value))
    row = a_run.read().first_bad
    assert row.verdict == verdict
    assert row.worst == f"exp_avg_sq of {name}"
    assert f"exp_avg_sq of {name}" in row.findings[0].message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state[4].update(exp_avg=torch.ones(7, 7)), "doesn't fit the weights"),
        (lambda state: [slots["step"].fill_(99) for slots in state.values()], "from step 99"),
        (lambda state: [state.pop(number) for number in list(state)[2:]], "has no state for"),
    ],
    ids=["another model", "a later step", "a smaller model"],
)
def test_a_wrong_optimizer(a_run, change, words):
    a_run.edit_optimizer(3, change)
    rows = a_run.read().checkpoints
    assert [row.resumable for row in rows] == [True, True, True, False, True, True]
    assert words in rows[3].not_resumable[0]


def test_an_optimizer_that_was_reset_resumes(a_run):
    a_run.edit_optimizer(3, lambda state: [slots["step"].fill_(2) for slots in state.values()])
    assert {row.resumable for row in a_run.read().checkpoints} == {True}


def test_an_earlier_saves_optimizer_does_not(made, tmp_path):
    folder = shutil.copytree(made / "trainer", tmp_path / "run")
    shutil.copy(folder / "checkpoint-4/optimizer.pt", folder / "checkpoint-16")
    row = ckptscope.history(folder).checkpoints[3]
    assert (row.resumable, row.not_resumable) == (False, ["its optimizer is from step 4"])


def test_what_is_missing_is_named(made, tmp_path):
    folder = shutil.copytree(made / "trainer", tmp_path / "run")
    (folder / "checkpoint-8/scheduler.pt").unlink()
    (folder / "checkpoint-12/model.safetensors").unlink()
    history = ckptscope.history(folder)
    assert history.checkpoints[1].not_resumable == ["it lacks scheduler.pt"]
    assert history.last_resumable == str(folder / "checkpoint-24")
    assert history.first_bad.step == 12


def plain_run(folder, steps, with_steps=True):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)
    )
    optimizer, x = torch.optim.SGD(model.parameters(), 0.05, 0.9), torch.randn(64, 8)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 200))
    for step in range(1, max(steps) + 1):
        optimizer.zero_grad()
        (loss := (model(x) - x[:, :1]).square().mean()).backward()
        optimizer.step(), warm_up.step()
        if step in steps:
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "loss": loss.detach(),
                "step": step,
            }
            torch_file(
                folder / f"save_{steps.index(step)}.pt", state if with_steps else model.state_dict()
            )
    return folder


@pytest.mark.parametrize("with_steps", [True, False])
def test_uneven_spacing_and_warm_up_raise_no_alarm(tmp_path, with_steps):
    history = ckptscope.history(plain_run(tmp_path, [1, 2, 3, 60, 61, 400], with_steps))
    assert {(row.verdict, row.resumable) for row in history.checkpoints} == {("pass", with_steps)}


def test_a_best_copy_with_no_step_is_found_by_its_values(tmp_path):
    torch_file(
        tmp_path / "best.pt", torch.load(plain_run(tmp_path, [5, 10, 15]) / "save_1.pt")["model"]
    )
    assert [len(row.copies) for row in ckptscope.history(tmp_path).checkpoints] == [0, 1, 0]


def test_a_copy_with_a_fault_gets_a_row_of_its_own(tmp_path):
    last = shutil.copy(plain_run(tmp_path, [5, 10]) / "save_1.pt", tmp_path / "last.pt")
    edit_save(last, lambda state: state["optimizer"]["state"][2]["momentum_buffer"].div_(0))
    assert faults_by_row(ckptscope.history(tmp_path)) == {2: [("finite-values", "non-finite")]}


def test_a_long_run_is_abridged_around_the_trouble(tmp_path, run):
    edit_save(
        plain_run(tmp_path, list(range(1, 61))) / "save_36.pt",
        lambda state: state["model"]["2.weight"].mul_(1e4),
    )
    steps = re.findall(r"^ *(\d+) .*(?:pass|warn)", run("history", tmp_path).out, re.M)
    assert {"1", "36", "37", "38", "60"} <= set(steps)
    assert len(steps) <= 20


def test_quick_reads_no_weights(tmp_path, bytes_read):
    for step in (1, 2):
        torch_file(tmp_path / f"{step}.pt", {"model": {"w": torch.ones(1000, 1000)}, "step": step})
    assert [row.drift for row in ckptscope.history(tmp_path, quick=True).checkpoints] == [
        None,
        None,
    ]
    assert sum(bytes_read) < 2_000_000


def test_mmengine(tmp_path):
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x, mode):
            return {"loss": self.fc(x).square().mean()}

    loader = torch.utils.data.DataLoader([{"x": x} for x in torch.randn(8, 4)], batch_size=2)
    Runner(
        Model(),
        str(tmp_path),
        loader,
        train_cfg={"by_epoch": True, "max_epochs": 3},
        optim_wrapper={"optimizer": {"type": "Adam", "lr": 0.01}},
        custom_hooks=[{"type": "EMAHook"}],
        log_level="ERROR",
    ).train()
    rows = ckptscope.history(tmp_path).checkpoints
    assert [
        (row.step, row.epoch, row.learning_rate, row.verdict, row.resumable) for row in rows
    ] == [(4 * n, n, 0.01, "pass", True) for n in (1, 2, 3)]
    assert rows[-1].loss > 0


def test_meta_puts_hyper_parameters_first_and_folds_loops(made, run):
    lines = run("meta", made / "lightning/last.ckpt").out.splitlines()
    assert lines[0].startswith("hyper_parameters.width")
    assert sum(line.startswith("loops") for line in lines) == 1


def five_saves(tmp_path, at, change):
    edit_save(plain_run(tmp_path, [10, 20, 30, 40, 50]) / f"save_{at}.pt", change)
    return ckptscope.history(tmp_path)


def blow_up(state):
    state["model"]["2.weight"].mul_(1e4)


def blow_up_under_a_prefix(state):
    blow_up(state)
    state["model"] = {f"module.{name}": value for name, value in state["model"].items()}


def explode_momentum(state):
    state["optimizer"]["state"][2]["momentum_buffer"].mul_(1e12)


def faults_by_row(history):
    rows = enumerate(history.checkpoints)
    return {at: [(item.rule, item.code) for item in row.faults] for at, row in rows if row.faults}


@pytest.mark.parametrize(
    ("at", "change", "rule"),
    [
        (4, lambda state: state["model"].pop("2.weight"), "same-tensors"),
        (4, lambda state: state["model"].update({"2.bias": torch.ones(3)}), "same-tensors"),
        (2, lambda state: state.update(loss=float("nan")), "finite-loss"),
        (2, explode_momentum, "steady-gradients"),
        (2, blow_up, "steady-weights"),
        (0, blow_up, "steady-weights"),
        (4, blow_up_under_a_prefix, "steady-weights"),
    ],
    ids=["lost", "reshaped", "NaN loss", "momentum", "a spike", "the first save", "a new prefix"],
)
def test_other_sudden_changes(tmp_path, at, change, rule):
    assert faults_by_row(five_saves(tmp_path, at, change)) == {at: [(rule, "sudden-change")]}


def test_blaming_the_first_save_leaves_the_seconds_other_faults(tmp_path):
    five_saves(tmp_path, 0, blow_up)
    edit_save(tmp_path / "save_1.pt", lambda state: state.update(loss=float("nan")))
    assert faults_by_row(ckptscope.history(tmp_path)) == {
        0: [("steady-weights", "sudden-change")],
        1: [("finite-loss", "sudden-change")],
    }


def test_a_first_save_of_nan_is_no_baseline(tmp_path):
    rows = five_saves(
        tmp_path, 0, lambda state: state["model"]["2.weight"].fill_(torch.nan)
    ).checkpoints
    assert [row.drift is None for row in rows] == [True, True, False, False, False]


def test_an_empty_optimizer(tmp_path):
    assert (
        not five_saves(tmp_path, 0, lambda state: state["optimizer"]["state"].clear())
        .checkpoints[0]
        .resumable
    )


def test_two_series_in_one_folder(tmp_path):
    for name in ("G_1", "G_2", "D_1", "D_2"):
        torch_file(tmp_path / f"{name}.pth", weights())
    with pytest.raises(ckptscope.UsageError, match="several series"):
        ckptscope.history(tmp_path)


def test_a_trainers_odd_folders(made, tmp_path):
    folder = shutil.copytree(made / "trainer", tmp_path / "run")
    shutil.copy(folder / "checkpoint-4/scheduler.pt", folder / "checkpoint-8")
    write(
        folder / "a-model/model.safetensors",
        (folder / "checkpoint-12/model.safetensors").read_bytes(),
    )
    write(folder / "checkpoint-28/config.json", "{}")
    rows = ckptscope.history(folder).checkpoints
    assert rows[1].not_resumable == ["its scheduler is from step 4"]
    assert rows[2].copies == [str(folder / "a-model")]
    assert rows[-1].step == 28
    assert rows[-1].verdict == "fail"
    assert ckptscope.history(folder / "checkpoint-4/model.safetensors").checkpoints[0].resumable


def test_a_distributed_save_is_not_said_to_lack_its_optimizer(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict

    layer = torch.nn.Linear(3, 3)
    model, optimizer = get_state_dict(layer, torch.optim.Adam(layer.parameters()))
    checkpoint.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path, no_dist=True)
    (row,) = ckptscope.history(tmp_path).checkpoints
    assert row.resumable is None
