"""Command lines written against the last release, and files stored with any, keep working."""

import json
import shlex
from pathlib import Path

import pytest
from cases import CASES, OLD, STORED_RUN
from differences import breaks
from fields import DOCUMENTED, promised
from observing import flags, observe, prepare, run
from record import load

import ckptscope

pytestmark = pytest.mark.usefixtures("in_samples")

EVERY_CASE = [
    pytest.param(topic, case, id=case.line) for topic, cases in CASES.items() for case in cases
]
# No case can use these: they change the shell, need a cluster, or ignore --json.
UNUSED_FLAGS = {
    "--install-completion", "--show-completion", "--cluster", "--version", "-h", "--help",
}  # fmt: skip


@pytest.mark.parametrize(("topic", "case"), EVERY_CASE)
def test_a_case_gives_what_was_recorded(topic, case):
    recorded = load(topic)[case.line]
    recorded.pop("corrects", None)
    recorded.pop("because", None)
    assert breaks(recorded, observe(case)) == []


@pytest.mark.parametrize("command", load("flags"))
def test_help_lists_every_flag_that_it_did(command):
    assert set(load("flags")[command].split()) - set(flags(command)) == set()


@pytest.mark.parametrize("command", DOCUMENTED)
def test_help_lists_every_command(command):
    _, text = run(["--help"])
    assert f"\n  {command} " in text


def test_version_prints_the_name_and_the_number():
    code, text = run(["--version"])
    assert code == 0
    assert text == f"ckptscope {ckptscope.__version__}\n"


@pytest.mark.parametrize(
    ("name", "line"), [("run-report.json", STORED_RUN), ("manifest.json", "manifest tied.pt")]
)
def test_json_still_has_what_the_first_release_stored_as_schema_1(name, line):
    arguments = prepare(line)
    stored = json.loads(Path(OLD, name).read_text())
    _, text = run([*arguments, "--json"])
    assert breaks(promised(arguments[0], stored), promised(arguments[0], json.loads(text))) == []


@pytest.mark.parametrize("topic", CASES)
def test_a_recording_has_exactly_its_topics_cases(topic):
    assert list(load(topic)) == [case.line for case in CASES[topic]]


def test_every_flag_is_used_by_a_case():
    listed = set(" ".join(load("flags").values()).split())
    lines = [case.line for cases in CASES.values() for case in cases]
    used = {"--json", *shlex.split(" ".join(lines))}
    assert listed - used == UNUSED_FLAGS
