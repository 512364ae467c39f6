"""What only a process of its own can show: imports, pipes, signals and terminals."""

import inspect
import os
import re
import signal
import subprocess
import sys
from importlib import import_module

import pytest
import torch
import typer
from builders import FIXTURES, safetensors_file, torch_file

import ckptscope
from ckptscope.cli.names import COMMANDS

COMMAND = [sys.executable, "-m", "ckptscope"]
LONG_NAME = "encoder.bert.albert_layer_groups.0.albert_layers.0.attention.output.dense_projection"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and a pty")


@pytest.mark.parametrize(
    "name", ["finetuned.ckpt", "voice.ckpt", "model.safetensors", "model.onnx", "llm.gguf"]
)
@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["plain", "with a flag"])
def test_listing_imports_nothing_heavy(name, flags):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], FIXTURES / name, *flags],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "ckptscope" in imported
    assert ("typer" in imported) == bool(flags)
    assert not imported & {"numpy", "torch", "onnx", "gguf", "httpx2", "huggingface_hub", "pickle"}


@posix_only
@pytest.mark.parametrize(("ending", "code"), [("closed pipe", 0), ("interrupt", 130)])
def test_a_closed_pipe_and_ctrl_c_end_quietly(tmp_path, ending, code):
    path = safetensors_file(
        tmp_path / "a.safetensors", {f"w.{n}": torch.ones(1) for n in range(10_000)}
    )
    with subprocess.Popen(
        [*COMMAND, "manifest", path], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read() == b""
        assert process.wait() == code


def in_terminal(arguments, columns, **settings):
    import pty

    ours, theirs = pty.openpty()
    settings = {"COLUMNS": str(columns), "TERM": "xterm", "NO_COLOR": ""} | settings
    output = b""
    with (
        subprocess.Popen([*COMMAND, *arguments], stdout=theirs, env=os.environ | settings),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        try:
            while data := screen.read(4096):
                output += data
        except OSError:  # how Linux says that the other end has closed
            pass
    return output.decode()


@posix_only
@pytest.mark.parametrize("columns", [60, 80, 120])
def test_a_terminal_is_never_overrun_and_a_pipe_is_never_cut(tmp_path, run, columns):
    path = torch_file(
        tmp_path / "a.pt", {f"{LONG_NAME}.{n}.weight": torch.ones(3, 5) for n in range(3)}
    )
    assert max(map(len, in_terminal([path], columns, NO_COLOR="1").splitlines())) <= columns
    assert LONG_NAME in run(path).out


@posix_only
def test_colour_and_no_color():
    arguments = [FIXTURES / "llm.gguf"]
    assert "\x1b[" in in_terminal(arguments, 80)
    assert "\x1b" not in in_terminal(arguments, 80, NO_COLOR="1")


def test_an_ascii_locale():
    done = subprocess.run(
        [*COMMAND, FIXTURES / "llm.gguf"],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        check=True,
    )
    assert b"96 x 32" in done.stdout


def test_shell_completion():
    for words, expected in (("ckptscope ma", "manifest"), ("ckptscope tree --fu", "--full-name")):
        settings = {
            "_CKPTSCOPE_COMPLETE": "complete_bash",
            "COMP_WORDS": words,
            "COMP_CWORD": str(words.count(" ")),
        }
        assert subprocess.run(
            COMMAND, env=os.environ | settings, capture_output=True, text=True
        ).stdout.split() == [expected]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(run, command):
    assert f"Examples:\n    ckptscope {command} " in run(command, "--help").out


@pytest.mark.parametrize("name", ["llm", "voice.ckpt", "finetuned.ckpt", "broken", "absent.pt"])
def test_inspect_without_flags_is_as_typer_would_run_it(run, name):
    assert run("inspect", FIXTURES / name) == run("inspect", "--", FIXTURES / name)


def test_version_and_typos(run):
    assert run("--version").out == f"ckptscope {ckptscope.__version__}\n"
    outcome = run("manifset", "x")
    assert outcome.code == 2
    assert "'manifest'" in outcome.err


def test_every_public_name_exists():
    assert all(getattr(ckptscope, name).__name__ == name for name in ckptscope.__all__)


@posix_only
@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_useless_stderr_changes_no_answer(redirection):
    folder = FIXTURES / "llm"  # naming a folder brings a remark
    done = subprocess.run(
        ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, "diff", folder, folder],
        stdout=subprocess.PIPE,
        text=True,
    )
    assert done.returncode == 0
    assert "identical" in done.stdout


@posix_only
def test_a_hangup_removes_what_was_staged(tmp_path):
    script = (
        "import os, signal, sys; from ckptscope.__main__ import main;"
        "os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGHUP);"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL); main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "convert", FIXTURES / "llm", "-o", tmp_path / "out"],
        capture_output=True,
    )
    assert done.returncode == 130
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", COMMANDS)
def test_a_flag_defaults_as_its_keyword_does(command):
    name = command.replace("-", "_")
    app = typer.Typer(add_completion=False)
    app.command()(import_module(f"ckptscope.cli.{name}").command)
    keywords = inspect.signature(getattr(ckptscope, name)).parameters
    flags = {
        flag.name: flag.default
        for flag in typer.main.get_command(app).params
        if flag.param_type_name == "option" and flag.default is not None and flag.name in keywords
    }
    assert flags == {name: keywords[name].default for name in flags}


def test_a_selection_reaches_the_command(run):
    listed = run(
        "manifest", FIXTURES / "llm", "--include", "*.0.mlp.*", "--exclude", "*gate*", "--json"
    )
    assert [tensor["name"] for tensor in listed.json["checkpoints"][0]["tensors"]] == [
        "model.layers.0.mlp.down_proj.weight",
        "model.layers.0.mlp.up_proj.weight",
    ]


def test_the_current_folder_is_the_default_target(run, monkeypatch):
    monkeypatch.chdir(FIXTURES / "llm")
    assert run("manifest").out == run("manifest", ".").out
