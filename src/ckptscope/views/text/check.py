"""Prints `check`'s verdicts, with the findings and the evidence for each."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from ckptscope.checks.loading.answer import Answer
from ckptscope.commands.check.results import Check, CheckedPipeline, CheckedSave
from ckptscope.core.findings import NOT_CHECKED, Finding, Verdict, collapsed
from ckptscope.core.formatting import some_of
from ckptscope.views.text.findings import print_findings, without_notes
from ckptscope.views.text.screen import Facts, Screen, Span, Styled, bold, dim, text_of, width_of

VERDICT_COLOURS = {
    Verdict.PASS: "bold green",
    Verdict.WARN: "bold yellow",
    Verdict.UNVERIFIED: "bold magenta",
    Verdict.FAIL: "bold red",
}
_INDENT = "  "
_RULES_THAT_SKIP_VALUES = ("values-read", "readable-values")
_MOST_FILES = 6

_Wording = tuple[object, ...]


def print_check(screen: Screen, check: Check, verbose: bool = False) -> None:
    """Print the verdicts: one with its evidence, or several with their faults and a tally.

    With `verbose`, each file has its own verdict, with every finding and caveat.
    """
    for pipeline in check.pipelines:
        _print_pipeline(screen, pipeline)
    saves = check.saves
    if verbose:
        saves = list(map(CheckedSave.of_one, check.checkpoints))
    is_one_target = len(saves) + len(check.failures) <= 1
    if is_one_target or verbose:
        for position, save in enumerate(saves):
            if position:
                screen.line()
            _print_in_full(screen, save, verbose)
    else:
        _print_briefly(screen, saves)
    if not is_one_target:
        _print_tally(screen, saves, len(check.failures))


def _print_in_full(screen: Screen, save: CheckedSave, verbose: bool) -> None:
    _print_heading(screen, save.verdict, save.path, _coverage(save))
    findings = save.findings
    if not verbose:
        findings = _main_findings(save)
    examined = [item for item in findings if item.code != NOT_CHECKED]
    print_findings(screen, examined, _INDENT, brief=True, each=verbose)
    checked = list(save.main.checked or ["nothing"])
    if save.others:
        checked.append(f"its other files: {some_of(save.others, _MOST_FILES)}")
    facts = _labelled("checked", checked)
    facts += _labelled("not checked", _skipped(findings))
    screen.facts(facts, _INDENT)


def _print_briefly(screen: Screen, saves: Sequence[CheckedSave]) -> None:
    """Print each verdict with its faults. What many have in common is said once."""
    findings = {save.path: _main_findings(save) for save in saves}
    skipped = {path: _skipped(own) for path, own in findings.items()}
    counts = Counter(reason for reasons in skipped.values() for reason in reasons)
    in_all = [reason for reason, count in counts.items() if count == len(saves) > 1]

    def what_to_say(save: CheckedSave) -> tuple[Verdict, str, list[_Wording], list[str]]:
        own = [reason for reason in skipped[save.path] if reason not in in_all]
        if save.verdict is Verdict.FAIL:  # its errors say more
            own = []
        faults = without_notes(findings[save.path])
        return save.verdict, _coverage(save), list(map(_wording, faults)), own

    worst_first = sorted(saves, key=lambda save: -save.verdict.gravity())
    for (verdict, coverage, _, reasons), alike in groupby(worst_first, what_to_say):
        paths = [save.path for save in alike]
        faults = without_notes(findings[paths[0]])
        if faults and len(paths) > 1:
            _print_headings(screen, verdict, paths, "")
            _print_below_headings(screen, verdict, f"each: {coverage}" if coverage else "in each:")
        else:
            _print_headings(screen, verdict, paths, coverage)
        print_findings(screen, faults, _INDENT, brief=True)
        screen.facts(_labelled("not checked", reasons), _INDENT)
    if in_all:
        screen.line()
        screen.line(dim("not checked in any of them:"))
    for reason in in_all:
        screen.paragraph(_INDENT, reason, 4)


def _wording(finding: Finding) -> _Wording:
    """Return what is printed of a finding under its checkpoint's heading."""
    return finding.severity, finding.brief, finding.code, finding.hint, finding.fix


def _main_findings(save: CheckedSave) -> list[Finding]:
    """Return a save's findings, collapsed, without the caveats that any such file has."""
    return [item for item in collapsed(save.findings) if not item.is_caveat]


def _skipped(findings: Iterable[Finding]) -> list[str]:
    return list(dict.fromkeys(item.brief for item in findings if item.code == NOT_CHECKED))


def _print_pipeline(screen: Screen, pipeline: CheckedPipeline) -> None:
    answer = answer_text(pipeline.answer, "the pipeline")
    if pipeline.loads is not None:
        answer = f"the pipeline {answer}"
    if pipeline.loads and pipeline.verdict is Verdict.FAIL:
        answer += ", but a part of it fails"
    _print_heading(screen, pipeline.verdict, pipeline.path, answer)
    if pipeline.loads:
        facts = _labelled("checked", pipeline.checked)
        facts += _labelled("not checked", pipeline.not_checked)
        screen.facts(facts, _INDENT)
    screen.line()


def _print_heading(screen: Screen, verdict: Verdict, path: str, answer: str) -> None:
    _print_headings(screen, verdict, [path], answer)


def _print_headings(screen: Screen, verdict: Verdict, paths: Sequence[str], answer: str) -> None:
    """Print a verdict for each path, with their answer: beside each if it fits, or else below."""
    label = Styled(verdict.upper(), VERDICT_COLOURS[verdict])
    ending: list[Span] = [dim(" · "), answer]
    longest = [label, "  ", max(paths, key=width_of), *ending]
    fits = screen.width is None or width_of("".join(map(text_of, longest))) <= screen.width
    if not (fits and answer):
        ending = []
    for path in paths:
        screen.line(label, "  ", bold(path), *ending)
    if answer and not fits:
        each = "each: " if len(paths) > 1 else ""
        _print_below_headings(screen, verdict, each + answer)


def _print_below_headings(screen: Screen, verdict: Verdict, text: str) -> None:
    screen.paragraph(" " * len(f"{verdict}  "), text)


def _coverage(save: CheckedSave) -> str:
    """Return what a verdict covers; nothing where its errors say all."""
    main = save.main
    answer = answer_text(main.answer)
    if save.verdict is Verdict.FAIL and main.loads:
        return f"{answer}, but:"
    if save.verdict is Verdict.FAIL and not main.loader:
        return ""
    if main.loader or save.verdict is not Verdict.PASS:
        return answer
    if any(item.rule in _RULES_THAT_SKIP_VALUES for item in save.findings):
        return f"its headers are sound; {answer}"
    return f"the file is intact; {answer}"


def answer_text(answer: Answer, subject: str = "it") -> str:
    """Return whether a model loads, in what and as what; or why that is not known."""
    loader = answer.release or answer.loader
    if loader is None:
        return f"{answer.why_not_known}, so whether {subject} loads is not known"
    if answer.loads is None:
        return f"whether {subject} loads in {loader} is not known: {answer.why_not_known}"
    if not answer.loads:
        return f"will not load as saved in {loader}"
    text = f"loads in {loader}"
    if answer.model_class:
        text += f" as {answer.model_class}"
    if answer.proviso:
        text += f", given {answer.proviso}"
    return text


def _labelled(label: str, lines: Sequence[str]) -> Facts:
    """Return the lines as facts, with the label beside the first."""
    facts: Facts = [(label, line) for line in lines[:1]]
    facts += [("", line) for line in lines[1:]]
    return facts


def _print_tally(screen: Screen, saves: Iterable[CheckedSave], unreadable: int) -> None:
    tally = Counter(save.verdict for save in saves)
    counts = {
        "passed": tally[Verdict.PASS],
        "with warnings": tally[Verdict.WARN],
        "unverified": tally[Verdict.UNVERIFIED],
        "failed": tally[Verdict.FAIL],
        "could not be read": unreadable,
    }
    screen.line()
    screen.text(bold(", ".join(f"{count:,} {words}" for words, count in counts.items() if count)))
