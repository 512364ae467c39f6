"""Tasks, results and errors travel between processes."""

import pickle

import pytest
from builders import FIXTURES
from invariants import SPECIMENS

import ckptscope
from ckptscope.core.errors import truncated
from ckptscope.core.findings import CODES


@pytest.fixture
def pickling_executor(monkeypatch):
    """Runs each task as a copy that went through pickle, and sends its result back that way."""
    travelled = []

    def in_parallel(work, tasks, *settings):
        for task in tasks:
            travelled.append(type(task).__name__)
            yield task, pickle.loads(pickle.dumps(work(pickle.loads(pickle.dumps(task)))))

    monkeypatch.setattr("ckptscope.scan.executor.in_parallel", in_parallel)
    return travelled


@pytest.mark.parametrize("kind", SPECIMENS)
def test_a_scan_gives_the_same_through_pickle(specimens, request, kind):
    def results():
        path = specimens[kind]
        found = [
            ckptscope.stats(path, all=True),
            ckptscope.check(path),
            ckptscope.hash(path),
            ckptscope.diff(path, specimens["zip"]),
            ckptscope.diff(path, path),
        ]
        return [result.to_json() for result in found]

    expected = results()
    travelled = request.getfixturevalue("pickling_executor")
    assert results() == expected
    assert "DigestTask" in travelled
    assert {"PieceTask", "_StackTask"} & set(travelled)


def test_a_conversion_is_made_of_such_tasks(pickling_executor, out):
    ckptscope.convert(FIXTURES / "quantized/gptq-reordered", out, dequantize=True, dtype="bf16")
    assert ckptscope.diff(FIXTURES / "quantized/gptq-reordered", out).ok


def test_errors_keep_their_hint_and_finding():
    error = pickle.loads(pickle.dumps(truncated("a.pt", 9, 1)))
    assert error.finding.code == "truncated"
    assert error.hint == CODES["truncated"][1]
    assert pickle.loads(pickle.dumps(ckptscope.UsageError("what", "how"))).hint == "how"


@pytest.mark.parametrize("command", ["inspect", "manifest", "tree", "stats", "check", "diff"])
def test_a_result_holds_no_open_file(command):
    targets = [FIXTURES / "finetuned.ckpt", FIXTURES / "model.onnx"][: 1 + (command == "diff")]
    result = getattr(ckptscope, command)(*targets)
    assert pickle.loads(pickle.dumps(result)).to_json() == result.to_json()
