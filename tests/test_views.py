"""What inspect, manifest, tree and meta print."""

import csv
import io

import pytest
import torch
from builders import FIXTURES, gguf_file, safetensors_file, torch_file, weights
from hypothesis import given
from hypothesis import strategies as st

import ckptscope
from ckptscope.semantics.folding import fold


def labels(names):
    return [found.label for found in fold(names)]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([f"h.{n}.w" for n in (0, 1, 2, 4, 10)], ["h.{0..2,4,10}.w"]),
        ([f"r.{a}.c1.{b}" for a in range(3) for b in range(2)], ["r.{0..2}.c1.{0..1}"]),
        (["fc1.w", "fc2.w", "fc3.w"], ["fc1.w", "fc2.w", "fc3.w"]),
        (
            [f"b{b}.tdnnd{n}.bn{k}" for b in (1, 2) for n in range(1, 5) for k in (1, 2)],
            [f"b{b}.tdnnd{{1..4}}.bn{k}" for b in (1, 2) for k in (1, 2)],
        ),
        ([f"conv2d_{n}" for n in range(4)], ["conv2d_{0..3}"]),
        (["/a/0/w", "/a/1/w"], ["/a/{0..1}/w"]),
    ],
)
def test_folding(names, expected):
    assert labels(names) == expected


@given(st.lists(st.text("ab.12/{i}", max_size=6), unique=True, max_size=30))
def test_folding_loses_no_name(names):
    folds = fold(names)
    assert sorted(at for found in folds for at in found.members) == list(range(len(names)))
    assert all(found.label == names[found.members[0]] for found in folds if len(found.members) == 1)


def test_a_group_shows_every_shape_and_dtype_that_it_holds(tmp_path, run):
    state = {"b.0.w": torch.ones(2, 3), "b.1.w": torch.ones(2, 3), "b.3.w": torch.ones(5).half()}
    path = torch_file(tmp_path / "a.pt", state)
    (group,) = run("manifest", path, "--collapse", "--json").json["checkpoints"][0]["groups"]
    assert (group["pattern"], group["count"], group["elements"], group["indexes"]) == (
        "b.{i}.w",
        3,
        17,
        [[[0, 1], [3, 3]]],
    )
    assert group["variants"] == [
        {"dtype": "float32", "shape": [2, 3], "count": 2},
        {"dtype": "float16", "shape": [5], "count": 1},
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


def test_inspect_shows_the_twenty_largest_groups(tmp_path, run):
    path = torch_file(
        tmp_path / "a.pt",
        {letter * 2: torch.ones(n + 1) for n, letter in enumerate("abcdefghijklmnopqrstuvwxyz")},
    )
    out = run(path).out
    assert ("zz" in out, "gg" in out, "\nff" in out, "6 more" in out) == (True, True, False, True)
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
    assert (training["weights_entry"], training["epoch"], training["step"]) == (
        "state_dict",
        7,
        700,
    )
    assert training["bytes"] == {
        "weights": 320,
        "optimizer": 200,
        "ema": 320,
        "other": path.stat().st_size - 840,
    }
    assert "epoch 7" in run(path).out


@pytest.fixture
def net(tmp_path):
    state = {
        "z.layers.0.w": torch.ones(2, 3),
        "z.layers.1.w": torch.ones(2, 3),
        "z.layers.2.w": torch.ones(4),
    }
    return torch_file(tmp_path / "a.pt", state | {"c": torch.ones(1), "c.d": torch.ones(2)})


def test_tree(run, net):
    assert run("tree", net, "--depth", 2, "--number").out.splitlines()[1:] == [
        "├── z  16 params",
        "│   └── 0 layers  16 params",
        "└── 1 c  3 params",
        "    └── 2 d",
    ]
    assert run("tree", net, "--node", "z.layers", "--depth", 0).out == "z.layers  16 params\n"
    assert run("tree", net, "--node", "z.layers.2", "--full-name", "--shape").out.splitlines() == [
        "z.layers.2  4 params",
        "└── z.layers.2.w  4",
    ]
    assert run("tree", net, "--node", "z.layers", "--collapse", "--depth", 1).out.splitlines()[
        1:
    ] == ["├── {0..1} ×2  12 params", "└── 2  4 params"]
    refusal = run("tree", net, "--node", "z.layer")
    assert (refusal.code, "z.layers" in refusal.err) == (2, True)


@pytest.mark.parametrize("flags", [[], ["--collapse"]])
def test_children_sum_to_their_parent(run, flags):
    def total(node):
        assert not node["children"] or node["parameters"] == sum(map(total, node["children"]))
        return node["parameters"]

    document = run("tree", FIXTURES / "model.onnx", "--json", *flags).json
    assert total(document["tree"]) == document["totals"]["parameters"]


def test_meta(tmp_path, run):
    path = FIXTURES / "finetuned.ckpt"
    assert "hyper_parameters.lr" in run("meta", path).out
    assert run("meta", path, "hyper_parameters.lr").out == "0.001\n"
    assert run("meta", path, "optimizer_states.0.param_groups.0.betas", "--json").json["value"] == [
        0.9,
        0.999,
    ]
    assert "hyper_parameters.lr" in run("meta", path, "lr").err
    template = "{% if x %}\n\t" + "long " * 500 + "\n"
    path = gguf_file(
        tmp_path / "a.gguf", {}, fields={"tokenizer.chat_template": template, "nan": float("nan")}
    )
    assert run("meta", path, "tokenizer.chat_template").out == template
    assert run("meta", path, "--json").json["metadata"]["nan"] == "NaN"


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


def test_csv_has_no_formulas(tmp_path, run):
    path = torch_file(tmp_path / "a.pt", {name: torch.ones(2, 3) for name in ("=1+1", "@x", "a,b")})
    table = list(csv.DictReader(io.StringIO(run("manifest", path, "--csv").out)))
    assert [(row["name"], row["shape"]) for row in table] == [
        ("'=1+1", "[2, 3]"),
        ("'@x", "[2, 3]"),
        ("a,b", "[2, 3]"),
    ]
    assert "'=1+1" in run("manifest", path, "--csv", "--collapse").out


@pytest.mark.parametrize(
    "command", ["inspect", "manifest", "tree", "meta", "stats", "check", "hash"]
)
def test_each_command_is_a_function_that_gives_its_json(run, command):
    path = FIXTURES / "finetuned.ckpt"
    document = run(command, path, "--json").json
    assert (document, document["schema"]) == (getattr(ckptscope, command)(path).to_json(), 1)
