import pytest
import torch
from builders import FIXTURES, torch_file
from ports import PORTS

import ckptscope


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
    assert refusal.code == 2
    assert "z.layers" in refusal.err


@pytest.mark.parametrize("flags", [[], ["--collapse"]])
def test_children_sum_to_their_parent(run, flags):
    def total(node):
        assert not node["children"] or node["parameters"] == sum(map(total, node["children"]))
        return node["parameters"]

    document = run("tree", FIXTURES / "model.onnx", "--json", *flags).json
    assert total(document["tree"]) == document["totals"]["parameters"]


def test_slashes_part_the_levels_of_keras():
    tree = ckptscope.tree(PORTS / "keras/convnet.keras", node="net/fc").to_json()["tree"]
    assert [variable["name"] for variable in tree["children"]] == ["kernel", "bias"]
