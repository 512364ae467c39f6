"""Name maps that slice, pad, count and run backwards."""

import pytest
import torch
from builders import safetensors_file
from safetensors.torch import load_file

import ckptscope

CUBE = torch.arange(60.0).reshape(3, 4, 5)


@pytest.fixture
def mapped(tmp_path):
    def mapped(tensors, name_map, **options):
        source = safetensors_file(tmp_path / "a.safetensors", tensors)
        output = tmp_path / "b.safetensors"
        ckptscope.convert(source, output, name_map=name_map, force=True, **options)
        return {name: value.clone() for name, value in load_file(output).items()}

    return mapped


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("slice 0 1:3", CUBE[1:3]),
        ("slice 1 :2", CUBE[:, :2]),
        ("slice -1 -2:", CUBE[..., -2:]),
        ("slice 2 1:-1", CUBE[..., 1:-1]),
        ("pad 0 5", torch.nn.functional.pad(CUBE, (0, 0, 0, 0, 0, 2))),
        ("pad -1 7 | slice 0 2:", torch.nn.functional.pad(CUBE, (0, 2))[2:]),
        ("pad 1 4", CUBE),
    ],
)
def test_slice_and_pad(mapped, steps, expected, dtype):
    result = mapped({"w": CUBE.to(dtype)}, {"w": f"w | {steps}"})
    torch.testing.assert_close(result["w"], expected.to(dtype), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("slice 0 0:4", "`slice 0 0:4` doesn't fit .* only 3 long"),
        ("slice 0 2:2", "keeps nothing"),
        ("slice 0 1 2", "not a whole step"),
        ("slice 0 0:2:2", "not a whole step"),
        ("pad 0 2", "3 long already"),
        ("pad 3 9", "no axis 3"),
        ("concat 0 2", "other lengths"),
    ],
)
def test_a_step_that_does_not_fit(mapped, step, words):
    with pytest.raises(ckptscope.UsageError, match=words):
        mapped({"w": CUBE}, {"w": f"w | {step}"})


@pytest.mark.parametrize(
    ("formula", "number"),
    [("i-2", 4), ("i + 1", 7), ("2*i+1", 13), ("i/2", 3), ("i//4", 1), ("i%4", 2), ("(9-i)*2", 6)],
)
def test_arithmetic(tmp_path, mapped, formula, number):
    (tmp_path / "map").write_text(f"*.{{i}}.* -> *.{{{formula}}}.*\n")
    assert list(mapped({"a.6.w": CUBE}, tmp_path / "map")) == [f"a.{number}.w"]


@pytest.mark.parametrize("formula", ["i-7", "i/4", "i/0"])
def test_a_layer_without_a_number_is_never_dropped(mapped, formula):
    with pytest.raises(ckptscope.UsageError, match=r"no whole number .* for a\.6\.w"):
        mapped({"a.6.w": CUBE}, {"a.{i}.*": f"a.{{{formula}}}.*"})


def test_diff_takes_the_same_map():
    a = {f"a.{n}.w": CUBE + n for n in range(3)}
    b = {f"a.{n - 1}.w": CUBE + n for n in (1, 2)}
    comparison = ckptscope.diff(a, b, name_map={"a.{i}.*": "a.{i-1}.*"}).to_json()
    assert [pair["status"] for pair in comparison["pairs"]] == ["same", "same"]


@pytest.mark.parametrize(
    "name_map",
    [
        {"a.{i}.*": "b.{2*i+1}.*"},
        {"a.{i}.*": "b.{i/2}.*"},
        {"a.*": "*", "head": "out"},
        {"a.{i}.q": "b.{i}.query", "a.*": "b.*"},
        {"a.2.*": "b.0.*", "a.{i}.*": "b.{i+4}.*"},
        {"a.{i}.q": "b.{i+1}.{x,y} | split 2 2,3 | permute 2,0,-2 @1"},
        {"a.{i}.{q,k}": "b.{i}.qk | concat 0 3,1 | unsqueeze -1"},
        {"a.{i}.k": "b.{i}.k | squeeze 0 | transpose"},
    ],
)
def test_a_reversed_map_gives_the_source_back(mapped, name_map):
    source = {f"a.{n}.q": CUBE + n for n in (0, 2)} | {f"a.{n}.k": CUBE[:1] - n for n in (0, 2)}
    source["head"] = -CUBE
    ported = mapped(source, name_map, strict=True)
    assert ported.keys() != source.keys()
    torch.testing.assert_close(mapped(ported, name_map, reverse_map=True), source, atol=0, rtol=0)


@pytest.mark.parametrize(
    "name_map",
    [
        {"a": "b.0 | slice 0 0:1"},
        {"a": "b.0 | pad 0 3"},
        {"a": "b.0 | reshape 3,4,5"},
        {"a": "b.0 | squeeze"},
        {"a": "b.{0,1} | copy"},
        {"{q,k,v}": "b.0 | concat 0"},
        {"{q,k}": "b.{0,1,2,3} | split 0"},
        {"a.{i}": "b.{i//2}"},
        {"a.{i}": "b.{0*i}"},
        {"a.*": "b.0"},
        {"a.*": "b.*", "c.*": "b.*"},
        {"a": "b.0", "c": "b.0"},
    ],
)
def test_what_has_no_inverse_is_refused(mapped, name_map):
    with pytest.raises(ckptscope.UsageError, match="can't be reversed"):
        mapped({"b.0": CUBE}, name_map, reverse_map=True)


def test_a_step_that_a_csv_cuts_at_its_comma_is_refused(tmp_path):
    source, name_map, output = (tmp_path / name for name in ("a.pt", "map.csv", "b.pt"))
    torch.save({"w": torch.ones(8)}, source)
    name_map.write_text("old,new\nw,v | reshape -1,4\n")
    with pytest.raises(ckptscope.UsageError, match="line 2"):
        ckptscope.convert(source, output, name_map=name_map)
    name_map.write_text('old,new\nw,"v | reshape -1,4"\n')
    ckptscope.convert(source, output, name_map=name_map)
    assert torch.load(output)["v"].shape == (2, 4)


def test_copies_of_more_tensors_than_there_are_new_names(mapped):
    with pytest.raises(ckptscope.UsageError, match=r"`copy` doesn't fit .* fewer new names"):
        mapped({"a": CUBE, "b": CUBE + 1}, {"{a,b}": "c | copy | squeeze"})
