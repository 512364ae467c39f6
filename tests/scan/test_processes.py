"""Long scans fork, which they can only do in a process without threads."""

import json
import os
import subprocess
import sys

import pytest
from builders import FIXTURES

FORKING = """
import sys
from ckptscope.__main__ import main
from ckptscope.scan import executor, passes
passes._WORTH_FORKING, fork = 0, executor.in_processes
executor.in_processes = lambda *given: print("forked", file=sys.stderr) or fork(*given)
main()
"""
PAIR = FIXTURES / "pairs/llama"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.parametrize(
    "arguments",
    [("stats", PAIR / "Q4_K_M.gguf"), ("diff", PAIR / "hf", PAIR / "Q8_0.gguf")],
    ids=["stats", "diff"],
)
def test_forked_workers_give_what_threads_do(run, arguments):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    forked = subprocess.run(
        [sys.executable, "-c", FORKING, *arguments, "--json", "-j2"],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert "forked" in forked.stderr
    assert json.loads(forked.stdout) == run(*arguments, "--json").json
