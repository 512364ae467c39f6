"""Every rule is run and documented, under an id of its own."""

import re
import runpy
from collections import Counter
from pathlib import Path

import pytest
from builders import FIXTURES

import ckptscope
from ckptscope.core.findings import CODES, READING_RULES

SOURCE = Path(ckptscope.__file__).parent
DECLARATION = re.compile(r'^@rule\(\s*"(.*?)"', re.M)


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(FIXTURES.parent / "scripts/make_findings.py"))


@pytest.fixture(scope="module")
def rules(generator):
    return sum(generator["SECTIONS"].values(), generator["HEADER_RULES"])


def test_the_page_is_current(generator):
    written = generator["PAGE"].read_text("utf-8")
    assert written == generator["page"](), "run `python scripts/make_findings.py`"


def test_every_declared_rule_is_registered(rules):
    source = "".join(path.read_text("utf-8") for path in SOURCE.rglob("*.py"))
    assert set(DECLARATION.findall(source)) == {rule.id for rule in rules}


def test_no_id_is_used_twice(rules):
    uses = Counter([*READING_RULES, *(rule.id for rule in rules)])
    assert [rule_id for rule_id, count in uses.items() if count > 1] == []


def test_every_rule_explains_itself_in_a_sentence(rules):
    assert [rule.id for rule in rules if not rule.explanation.endswith(".")] == []


def test_every_code_belongs_to_a_rule(rules):
    codes = {code for rule in rules for code in rule.codes}
    for rule in READING_RULES.values():
        codes.update(rule.codes)
    assert codes == CODES.keys()
