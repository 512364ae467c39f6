"""A name map fills its wildcards, refuses to write other placeholders, and keeps plain text."""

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
        "{i-}", "{i**2}", "{j+1}", "{i:02d}", "{I}", "{j}", "{0}", "{}", "{layer}", "{{i}}", "{i",
        "i}", "{0..3}", "${n}", "$1", r"\1", r"\g<1>", "%d", "<i>",
    ],
)  # fmt: skip
def test_an_unknown_placeholder_in_a_new_name_is_an_error(tmp_path, model, out, placeholder):
    path = map_file(tmp_path, f"# names\n{OLD} -> b.{placeholder}.w\n")
    with pytest.raises(ckptscope.UsageError, match=r"line 2: .* is an unknown placeholder"):
        ckptscope.convert(model, out, name_map=path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("map.csv", f"old,new\na,b\n{OLD},b.{{i^1}}.*\n"),
        ("map.json", json.dumps({"a": "b", OLD: "b.{i^1}.*"}, indent=2)),
        ("map.toml", '[net]\na = "b"\n"layers.{i}.*" = "b.{i^1}.*"\n'),
    ],
)
def test_each_kind_of_file_names_the_line(tmp_path, model, name, text):
    with pytest.raises(ckptscope.UsageError, match=r"line 3: \{i\^1\}"):
        ckptscope.diff(model, model, name_map=map_file(tmp_path, text, name))


def test_a_preset_names_the_line(tmp_path, model, out):
    preset = map_file(tmp_path, f'version = 1\n[names]\n"{OLD}" = "b.{{n}}.*"\n', "preset.toml")
    with pytest.raises(ckptscope.UsageError, match=r"line 3: \{n\}"):
        ckptscope.convert(model, out, preset=preset)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (OLD, "b.{i-1}.{i+1}.*", "unknown placeholder"),
        (OLD, "b.{i-1,x}.* | copy", "unknown placeholder"),
        (OLD, "{a,b}.{i}.{c,d}.* | copy", "unknown placeholder"),
        (OLD, "b.{i}.{q,k}.*", "has no step"),
        ("net.layers.1.weight", "b.{q,k}", "has no step"),
        ("net.layers.1.weight", "b.{i-1}", "unknown placeholder"),
        ("net.layers.1.weight", "{a,b}.{c,d} | copy", "unknown placeholder"),
        (OLD, "{prefix}.{i}.*", "unknown placeholder"),
        ("net.layers.{n}.*", "b.{n}.*", "unknown placeholder"),
        ("net.layers.{layer}.weight", "b.{layer}", "unknown placeholder"),
        ("*.*.*.*.*.*", "b", "too many wildcards"),
        (OLD, "b.{i}.{i}.*", "more wildcards"),
        ("net.{layers.1.*,bias}", "b.* | concat 0", "more wildcards"),
        (OLD, "b.*", "would take the number"),
        (OLD, "*.{i}", "'weight', which is not a number"),
        ("*.layers.{i}.weight", "b.{i}", "'net', which is not a number"),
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
        ("net.*", "b.{i}", "b.layers.1.weight"),
        ("net.**", "b.**", "b.layers.1.weight"),
        (OLD, "b.*.*", "b.1.weight"),
        ("net.layers.{i}.weight", "b[*]", "b[1]"),
        (OLD, "{f,i}.{i}.* | split 0", "f.1.weight"),
    ],
)
def test_known_placeholders_are_filled(model, out, old, new, first):
    ckptscope.convert(model, out, name_map={old: new})
    assert min(load_file(out)) == first


LITERALS = ["ok?", "[0-9]", "$1", r"\1", "%d", "<i>", r"(\d+)"]
BRACES = ["{x}", "{0..3}", "{a,b}", "{i-1}", "{", "}"]


def renamed(folder, name, name_map):
    """Return the name that `convert` gives the one tensor of a model."""
    model = safetensors_file(folder / "one.safetensors", {name: torch.ones(2)})
    ckptscope.convert(model, folder / "renamed.safetensors", name_map=name_map)
    [new_name] = load_file(folder / "renamed.safetensors")
    return new_name


@pytest.mark.parametrize("text", LITERALS + BRACES)
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [("a.@.w", "b", "b"), ("a.@.*", "b.*", "b.w"), ("a.@.*", "b.@.*", "b.@.w")],
)
def test_an_old_name_may_hold_any_text(tmp_path, text, old, new, expected):
    name_map = {old.replace("@", text): new.replace("@", text)}
    assert renamed(tmp_path, f"a.{text}.w", name_map) == expected.replace("@", text)


@pytest.mark.parametrize("text", LITERALS)
@pytest.mark.parametrize(("old", "new"), [("a.w", "b.@.w"), ("a.*", "b.@.*")])
def test_a_new_name_may_hold_what_stands_for_no_wildcard(tmp_path, text, old, new):
    assert renamed(tmp_path, "a.w", {old: new.replace("@", text)}) == f"b.{text}.w"


def test_a_rule_without_wildcards_may_write_braces(tmp_path):
    assert renamed(tmp_path, "a.w", {"a.w": "b{x}"}) == "b{x}"


@pytest.mark.parametrize("old", ["c.{i}.*", "a.?", "a.[0-9]", "a.{n}"])
def test_a_rule_that_matches_nothing_does_not_spoil_the_map(tmp_path, old):
    assert renamed(tmp_path, "a.1", {old: "b.{i-1}", "a.*": "b.*"}) == "b.1"


@pytest.mark.parametrize("name", ["ok?.{}", "[0-9].{}", "b${}", "%d.{}"])
def test_a_written_map_with_such_names_reads_back(tmp_path, out, name):
    weights = torch.arange(48.0).reshape(3, 4, 4)
    a = {f"a.{n}": weight.clone() for n, weight in enumerate(weights)}
    b = {name.format(n): weight.clone() for n, weight in enumerate(weights)}
    model = safetensors_file(tmp_path / "a.safetensors", a)
    ckptscope.diff(model, b, write_map=tmp_path / "found.map")
    ckptscope.convert(model, out, name_map=tmp_path / "found.map")
    assert set(load_file(out)) == set(b)
