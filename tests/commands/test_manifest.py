import csv
import io

import torch
from builders import torch_file

import ckptscope


def test_a_group_shows_every_shape_and_dtype_that_it_holds(tmp_path, run):
    state = {"b.0.w": torch.ones(2, 3), "b.1.w": torch.ones(2, 3), "b.3.w": torch.ones(5).half()}
    path = torch_file(tmp_path / "a.pt", state)
    (group,) = run("manifest", path, "--collapse", "--json").json["checkpoints"][0]["groups"]
    assert group["pattern"] == "b.{i}.w"
    assert group["count"] == 3
    assert group["elements"] == 17
    assert group["indexes"] == [[[0, 1], [3, 3]]]
    assert group["variants"] == [
        {"dtype": "float32", "shape": [2, 3], "count": 2, "indexes": [[[0, 1]]]},
        {"dtype": "float16", "shape": [5], "count": 1, "indexes": [[[3, 3]]]},
    ]
    out = run("manifest", path, "--collapse").out
    assert all(part in out for part in ("b.{0..1,3}.w", "2 × 3", "float16"))


def test_sorting(tmp_path, run):
    path = torch_file(
        tmp_path / "a.pt", {"w10": torch.ones(2), "w2": torch.ones(1), "w3": torch.ones(3)}
    )
    for order, expected in {"file": "w10 w2 w3", "name": "w2 w3 w10", "size": "w3 w10 w2"}.items():
        listed = run("manifest", path, "--sort", order, "--json").json["checkpoints"][0]["tensors"]
        assert [tensor["name"] for tensor in listed] == expected.split()


def test_csv_has_no_formulas(tmp_path, run):
    path = torch_file(tmp_path / "a.pt", {name: torch.ones(2, 3) for name in ("=1+1", "@x", "a,b")})
    table = list(csv.DictReader(io.StringIO(run("manifest", path, "--csv").out)))
    assert [(row["name"], row["shape"]) for row in table] == [
        ("'=1+1", "[2, 3]"),
        ("'@x", "[2, 3]"),
        ("a,b", "[2, 3]"),
    ]
    assert "'=1+1" in run("manifest", path, "--csv", "--collapse").out


def test_the_largest_group_comes_first(tmp_path):
    state = {"small": torch.ones(3), "l.0.w": torch.ones(2), "l.1.w": torch.ones(2)}
    path = torch_file(tmp_path / "a.pt", state)
    (listed,) = ckptscope.manifest(path, collapse=True, sort="size").checkpoints
    assert [group.pattern for group in listed.groups] == ["l.{i}.w", "small"]


def test_an_expected_name_may_lie_in_a_subfolder(tmp_path):
    torch_file(tmp_path / "sub/a.pt", {"w": torch.ones(2)})
    assert ckptscope.manifest(tmp_path, expect=["a.pt"]).ok
