"""Writes docs/findings.md from the rules and the codes. A test fails if the page is out of date.

python scripts/make_findings.py
"""

from importlib import import_module
from pathlib import Path

from ckptscope.checks.registry import check_rules, like_rules
from ckptscope.core.findings import CODES, NOT_CHECKED, READING_RULES
from ckptscope.core.rules import rules_in

PAGE = Path(__file__).parents[1] / "docs/findings.md"

INTRODUCTION = """\
# Findings

<!-- Written by scripts/make_findings.py. Edit the rules, and run that. -->

Each finding has a code, which is the kind of problem. In JSON it also has a `rule`, which is the
check that found it. [`--allow`](releasing.md#accept-a-change) takes either.

| Severity | Effect |
|---|---|
| error | The exit code is 1. `convert` and `diff` still accept the file, so that you can fix it |
| error (damage) | The exit code is 1, and `convert` and `diff` refuse the file |
| warning | The exit code is 1 only with `--strict` |
| note | None |

In `check`, a finding that stops the model from loading is always an error, whatever its code.

A rule that could not run gives a `not-checked` note, with the reason. The rules that have no code
in the tables below can't fail, and only give such notes.
"""


def rules_of(*names):
    modules = [import_module(f"ckptscope.{name}") for name in names]
    return [item for module in modules for item in rules_in(vars(module))]


HEADER_RULES = rules_of("loading.header_findings")
SECTIONS = {
    "Rules of `check`": check_rules(),
    "Rules of `check --like`": like_rules(),
    "Rules of `check` on a folder": rules_of("commands.check.folders")
    + rules_of("commands.check.lost_weights"),
    "Rules of `check` on a pipeline": rules_of("commands.check.components")
    + rules_of("commands.check.pipelines"),
    "Further rules of `history`": rules_of("commands.history.rules", "commands.history.trends"),
}


def table(title, columns, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (columns, *rows)]
    lines.insert(1, "|---" * len(columns) + "|")
    return "\n".join([f"## {title}", "", *lines, ""])


def sentence(text):
    if text.startswith("ckptscope"):
        return text
    return text[:1].upper() + text[1:]


def code_row(name, code):
    severity = str(code.severity)
    if code.is_damage:
        severity += " (damage)"
    return f"`{name}`", severity, code.meaning, sentence(code.remedy)


def rule_row(rule_id, codes, explanation):
    failures = [f"`{code}`" for code in codes if code != NOT_CHECKED]
    return f"`{rule_id}`", ", ".join(failures), explanation


def rows_of(rules):
    return [rule_row(rule.id, rule.codes, rule.explanation) for rule in rules]


def page():
    codes = [code_row(name, code) for name, code in CODES.items()]
    reading = [rule_row(name, rule.codes, rule.explanation) for name, rule in READING_RULES.items()]
    columns = ("Rule", "Code", "What must hold")
    parts = [
        INTRODUCTION,
        table("Codes", ("Code", "Severity", "Meaning", "Remedy"), codes),
        table("Reading rules, for every command", columns, reading + rows_of(HEADER_RULES)),
    ]
    parts += [table(title, columns, rows_of(rules)) for title, rules in SECTIONS.items()]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
