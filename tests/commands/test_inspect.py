import torch
from builders import torch_file, weights


def test_inspect_shows_the_twenty_largest_groups(tmp_path, run):
    path = torch_file(
        tmp_path / "a.pt",
        {letter * 2: torch.ones(n + 1) for n, letter in enumerate("abcdefghijklmnopqrstuvwxyz")},
    )
    out = run(path).out
    assert "zz" in out
    assert "gg" in out
    assert "\nff" not in out
    assert "6 more" in out
    assert len(run(path, "--json").json["checkpoints"][0]["groups"]) == 26


def test_a_training_checkpoint(tmp_path, run):
    state = {
        "meta": {"epoch": 7, "iter": 700},
        "state_dict": weights(),
        "ema_state_dict": weights(seed=1),
        "message_hub": {},
        "optimizer": {"state": {0: {"momentum_buffer": torch.ones(50)}}},
    }
    path = torch_file(tmp_path / "a.pth", state)
    training = run(path, "--json").json["checkpoints"][0]["training"]
    assert training["weights_entry"] == "state_dict"
    assert training["epoch"] == 7
    assert training["step"] == 700
    assert training["bytes"] == {
        "weights": 320,
        "optimizer": 200,
        "ema": 320,
        "other": path.stat().st_size - 840,
    }
    assert "epoch 7" in run(path).out
