import pytest
import torch
from builders import safetensors_file

HOSTILE = [
    "state[exp_avg].w",
    "[bold red]x[/]",
    "\x1b[2Jwipe\x07",
    "=cmd|' /c calc'!A1",
    "a\nb",
    "\u202egnp",
    "\x9b1m",
]


@pytest.mark.parametrize("command", ["inspect", "manifest", "tree", "stats", "meta", "check"])
def test_text_from_a_file_stays_text(tmp_path, run, command):
    state = {name: torch.tensor([float("nan")]) for name in HOSTILE}
    path = safetensors_file(
        tmp_path / "a.safetensors", state, dict(zip(HOSTILE, HOSTILE, strict=True))
    )
    outcome = run(command, path)
    assert all(line.isprintable() for line in (outcome.out + outcome.err).split("\n"))
    assert all(part in outcome.out for part in ("state[exp_avg]", "[bold red]x[/]", "\\x1b[2Jwipe"))
    assert run(command, path, "--json").out.strip().isprintable()
