"""A name map fills the placeholders that it knows, and refuses all others."""

import json

import pytest
import torch
from builders import safetensors_file
from safetensors.torch import load_file

import ckptscope

OLD = "net.layers.{i}.*"


@pytest.fixture
def model(tmp_path):
    tensors = {f"net.layers.{n}.weight": torch.full((2, 2), float(n)) for n in (1, 2)}
    return safetensors_file(tmp_path / "model.safetensors", tensors)


def map_file(folder, text, name="map.txt"):
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize(
    "placeholder",
    [
        "{i-1}", "{i + 1}", "{2*i}", "{i:02d}", "{I}", "{j}", "{0}", "{}", "{layer}", "{{i}}", "{i",
        "i}", "{0..3}", "${i}", "$1", r"\1", r"\g<1>", r"(\d+)", "(.*)", "%d", "<i>", "?", "[0-9]",
        "**",
    ],
)  # fmt: skip
@pytest.mark.parametrize("rule", ["net.layers.{i}.* -> b.@.w", "net.layers.@.weight -> b"])
def test_an_unknown_placeholder_is_an_error_on_either_side(tmp_path, model, out, rule, placeholder):
    path = map_file(tmp_path, f"# names\n{rule.replace('@', placeholder)}\n")
    with pytest.raises(ckptscope.UsageError, match=r"line 2: .* is an unknown placeholder"):
        ckptscope.convert(model, out, name_map=path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("map.csv", f"old,new\na,b\n{OLD},b.{{i-1}}.*\n"),
        ("map.json", json.dumps({"a": "b", OLD: "b.{i-1}.*"}, indent=2)),
        ("map.toml", '[net]\na = "b"\n"layers.{i}.*" = "b.{i-1}.*"\n'),
    ],
)
def test_each_kind_of_file_names_the_line(tmp_path, model, name, text):
    with pytest.raises(ckptscope.UsageError, match=r"line 3: \{i-1\}"):
        ckptscope.diff(model, model, name_map=map_file(tmp_path, text, name))


def test_a_preset_names_the_line(tmp_path, model, out):
    preset = map_file(tmp_path, f'version = 1\n[names]\n"{OLD}" = "b.{{n}}.*"\n', "preset.toml")
    with pytest.raises(ckptscope.UsageError, match=r"line 3: \{n\}"):
        ckptscope.convert(model, out, preset=preset)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (OLD, "b.{i-1}.*", "unknown placeholder"),
        (OLD, "b.{i-1,i}.* | copy", "unknown placeholder"),
        (OLD, "{a,b}.{i}.{c,d}.* | copy", "unknown placeholder"),
        (OLD, "b.{i}.{q,k}.*", "has no step"),
        ("net.layers.{1,2}.weight", "b", "has no step"),
        (OLD, "b.{i}.{i}.*", "more wildcards"),
        ("net.{layers.1.*,bias}", "b | concat 0", "different wildcards"),
        (OLD, "b.*", "would take the number"),
        (OLD, "*.{i}", "'weight', which is no number"),
        ("*.layers.{i}.weight", "b.{i}", "'net', which is no number"),
    ],
)
def test_a_rule_that_cannot_be_filled_names_its_entry(model, out, old, new, words):
    with pytest.raises(ckptscope.UsageError, match=f"the name map, at .*{words}"):
        ckptscope.convert(model, out, name_map={old: new})


@pytest.mark.parametrize(
    ("old", "new", "first"),
    [
        (OLD, "b.{i}.*", "b.1.weight"),
        (OLD, "b.{i}", "b.1"),
        ("net.layers.*.weight", "b.{i}", "b.1"),
        ("net.layers.{i}.weight", "b[*]", "b[1]"),
        (OLD, "{f,i}.{i}.* | split 0", "f.1.weight"),
    ],
)
def test_known_placeholders_are_filled(model, out, old, new, first):
    ckptscope.convert(model, out, name_map={old: new})
    assert min(load_file(out)) == first
