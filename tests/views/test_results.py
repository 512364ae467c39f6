"""Results as Markdown, as text and in a notebook."""

import re

import numpy as np
import pytest
import torch
from builders import FIXTURES, safetensors_file, weights
from markdown_it import MarkdownIt

import ckptscope

MODEL, TUNED = FIXTURES / "model.safetensors", FIXTURES / "finetuned.ckpt"
CALLS = {
    "inspect": (MODEL,), "manifest": (MODEL,), "tree": (MODEL,), "meta": (TUNED,),
    "stats": (MODEL,),
    "check": (MODEL,), "diff": (MODEL, TUNED), "history": (TUNED,), "hash": (MODEL,),
    "show": (MODEL, "backbone.embed.weight"), "verify": (FIXTURES / "llm",),
}  # fmt: skip
HOSTILE = "a|b<img src=x>[c](http://d) `e` *f* _g_ @h\n# i"


@pytest.mark.parametrize("command", CALLS)
def test_a_result_prints_as_its_command_does(run, command):
    result = getattr(ckptscope, command)(*CALLS[command])
    assert f"{result}\n" == run(command, *CALLS[command]).out
    assert len(repr(result)) < 200


def test_a_notebook_gets_a_table_of_escaped_names():
    page = ckptscope.stats({HOSTILE: np.ones(3)})._repr_html_()
    assert "</table>" in page
    assert "&lt;img" in page


@pytest.mark.parametrize("command", ["inspect", "check", "diff", "history"])
def test_markdown_keeps_names_as_text(tmp_path, run, command):
    a, b = (
        safetensors_file(tmp_path / f"{n}.safetensors", {HOSTILE: torch.full((2, 2), value)})
        for n, value in enumerate((1.0, torch.nan))
    )
    text = run(command, *([b] if command in ("inspect", "check") else [a, b]), "--markdown").out
    page = MarkdownIt("gfm-like").render(text)
    assert "a|b&lt;img src=x&gt;[c](http://d) `e` *f* _g_ @\u200bh\\n# i" in page
    assert not re.search(r"<(img|a|em|h1)\b", page)
    assert ("<table>" in page) == (command != "check")


def test_a_checkpoint_reads_like_a_mapping():
    with ckptscope.open(MODEL) as checkpoint:
        assert "backbone.embed.weight" in checkpoint
        assert list(dict(checkpoint)) == checkpoint.keys()
        assert np.array_equal(
            checkpoint.read("backbone.embed.weight", index=np.s_[:2, ::-3]),
            checkpoint["backbone.embed.weight"][:2, ::-3],
        )
        with pytest.raises(KeyError):
            checkpoint["absent"]


def test_a_state_dict_in_memory(tmp_path):
    state = {
        name: value.bfloat16().T if value.ndim == 2 else value for name, value in weights().items()
    }
    path = safetensors_file(tmp_path / "m.safetensors", state)
    assert ckptscope.diff(path, state).verdict == "identical"
    assert ckptscope.stats(state).tensors == ckptscope.stats(path).tensors
    assert ckptscope.inspect(state).checkpoints[0].manifest.totals.parameters == 80


def test_tensors_in_lists_are_compared():
    assert (
        ckptscope.diff(
            {"w": np.ones(2), "l": [np.ones(2)]}, {"w": np.ones(2), "l": [np.zeros(2)]}
        ).verdict
        == "different"
    )


def test_a_module_is_no_target():
    with pytest.raises(ckptscope.UsageError, match="Linear is not a target"):
        ckptscope.inspect(torch.nn.Linear(2, 2))
