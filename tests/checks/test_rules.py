"""The runner says no more than the rules did, and no rule can stay silent."""

from ckptscope.core.findings import CODES, finding
from ckptscope.core.rules import Failed, Passed, Report, Skipped, rule, run_rules


def yielding(*results, id="a", **options):
    return rule(id, code="all-zero", **options)(lambda subject: results)


def run(*rules):
    return run_rules(rules, None, "m.pt")


def test_what_passed_is_listed():
    assert run(yielding(Passed("this")), yielding(Passed())) == Report(["this"], [])


def test_a_failure_gets_the_rules_identity_and_the_path():
    (found,) = run(yielding(Failed("bad", ["w"]))).findings
    assert found.to_json() == {
        "code": "all-zero",
        "rule": "a",
        "severity": "warning",
        "message": "m.pt: bad",
        "hint": CODES["all-zero"].remedy,
        "tensors": ["w"],
        "fix": None,
    }
    assert found.brief == "bad"


def test_the_most_particular_remedy_is_given():
    declared = yielding(Failed("one"), Failed("two", remedy="its own"), remedy="the rule's")
    assert [item.hint for item in run(declared).findings] == ["the rule's", "its own"]


def test_a_fault_in_another_file_always_names_that_file():
    (found,) = run(yielding(Failed("bad", file="shard.pt"))).findings
    assert found.brief == "shard.pt: bad"


def test_a_rule_that_failed_claims_nothing():
    assert run(yielding(Passed("this"), Failed("bad"))).checked == []


def test_a_skip_is_a_note_beside_what_passed():
    report = run(yielding(Passed("half"), Skipped("the rest, since")))
    assert report.checked == ["half"]
    assert [(item.rule, item.code) for item in report.findings] == [("a", "not-checked")]


def test_silence_counts_as_not_checked():
    assert [item.code for item in run(yielding()).findings] == ["not-checked"]


def test_a_rule_that_does_not_apply_adds_nothing():
    assert run(yielding(Failed("bad"), when=lambda subject: False)) == Report([], [])


def test_a_rule_runs_once_the_one_it_needs_has_passed():
    assert run(yielding(Passed("this"), needs=yielding(Passed()))).checked == ["this"]


def test_a_needed_rule_that_skips_speaks_once_for_all():
    needed = yielding(Passed(), Skipped("why"), id="needed")
    report = run(yielding(Failed("bad"), needs=needed), yielding(Failed("bad"), needs=needed))
    assert [item.rule for item in report.findings] == ["needed"]


def test_a_rule_does_not_apply_where_the_one_it_needs_does_not():
    needed = yielding(Passed(), when=lambda subject: False)
    assert run(yielding(Failed("bad"), needs=needed)) == Report([], [])


def test_damage_that_is_passed_on_keeps_the_readers_identity():
    report = run(yielding(finding("truncated", "x is cut"), Passed("this")))
    assert [item.rule for item in report.findings] == ["file-structure"]
    assert report.checked == []


def test_passes_share_a_line():
    listed = [yielding(Passed(what, heading="config")) for what in "aba"]
    placed = [yielding(Passed(what, within="9 tensors")) for what in "cd"]
    assert run(*listed, *placed).checked == ["config: a, b", "c and d in 9 tensors"]
