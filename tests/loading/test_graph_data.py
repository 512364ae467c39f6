"""A graph's external data is no checkpoint of its own, whatever its name and its first bytes."""

import numpy as np
import pytest
from builders import external_onnx, write
from invariants import codes

import ckptscope


@pytest.fixture
def graph(tmp_path):
    embedding = np.ones((40, 64), np.float32)
    embedding[0] = 0  # a padding row
    return external_onnx(tmp_path / "model.onnx", {"embed.weight": embedding}, "model.bin")


@pytest.mark.parametrize("target", [".", "model.bin"])
def test_data_that_starts_with_zeros_is_checked_with_its_graph(graph, target):
    result = ckptscope.check(graph.parent / target, strict=True)
    assert [item.manifest.path for item in result.checkpoints] == [str(graph)]
    assert result.ok


def test_a_folders_main_checkpoint_is_the_graph(graph):
    assert ckptscope.read_manifest(graph.parent).path == str(graph)


def test_data_that_was_never_filled_in_is_still_caught(graph):
    write(graph.with_name("model.bin"), bytes(40 * 64 * 4))
    (checked,) = ckptscope.check(graph.parent).checkpoints
    assert codes(checked.manifest, "warning") == {"all-zero"}


def test_zeros_that_no_graph_uses_are_still_caught(graph):
    write(graph.with_name("pytorch_model.bin"), bytes(5000))
    assert not ckptscope.check(graph.parent).ok
