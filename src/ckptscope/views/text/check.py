"""Prints `check`'s verdicts, with the findings and the evidence for each."""

from collections.abc import Iterable, Sequence

from ckptscope.checks.loading.answer import Answer
from ckptscope.commands.check.results import Check, Checked, CheckedPipeline
from ckptscope.core.findings import NOT_CHECKED, Verdict
from ckptscope.views.text.findings import print_findings
from ckptscope.views.text.screen import Facts, Screen, Span, Styled, bold, dim, text_of, width_of

VERDICT_COLOURS = {
    Verdict.PASS: "bold green",
    Verdict.WARN: "bold yellow",
    Verdict.UNVERIFIED: "bold magenta",
    Verdict.FAIL: "bold red",
}
_INDENT = "  "
_RULES_THAT_SKIP_VALUES = ("values-read", "readable-values")


def print_check(screen: Screen, check: Check, verbose: bool = False) -> None:
    """Print the verdicts. Of several checkpoints each gets only its faults, unless `verbose`."""
    for pipeline in check.pipelines:
        _print_pipeline(screen, pipeline)
    is_one_target = len(check.checkpoints) + len(check.failures) <= 1
    if is_one_target:
        _print_in_full(screen, check.checkpoints)
    elif verbose:
        _print_in_full(screen, check.checkpoints)
        _print_tally(screen, check)
    else:
        for checked in check.worst_first:
            _print_briefly(screen, checked)
        _print_tally(screen, check)
        if partly := sum(bool(checked.not_checked) for checked in check.checkpoints):
            remark = f"In {partly:,} of them something was not checked; --verbose says what."
            screen.text(dim(remark))


def _print_in_full(screen: Screen, checkpoints: Iterable[Checked]) -> None:
    for position, checked in enumerate(checkpoints):
        if position:
            screen.line()
        findings = checked.manifest.findings
        _print_heading(screen, checked.verdict, checked.manifest.path, _coverage(checked))
        examined = [item for item in findings if item.code != NOT_CHECKED]
        print_findings(screen, examined, _INDENT, brief=True)
        not_checked = [item.brief for item in findings if item.code == NOT_CHECKED]
        facts = _labelled("checked", checked.checked or ["nothing"])
        facts += _labelled("not checked", not_checked)
        screen.facts(facts, _INDENT)


def _print_briefly(screen: Screen, checked: Checked) -> None:
    """Print one of several checkpoints, with its faults and any question that was left open."""
    answer = _answer_text(checked.answer)
    if checked.loader is None:
        answer = f"not held against a loader: {checked.answer.why_not_known}"
    _print_heading(screen, checked.verdict, checked.manifest.path, answer)
    print_findings(screen, checked.faults, _INDENT, brief=True)
    if checked.verdict is Verdict.UNVERIFIED:
        skipped = [item.brief for item in checked.manifest.findings if item.code == NOT_CHECKED]
        screen.facts(_labelled("not checked", skipped), _INDENT)


def _print_pipeline(screen: Screen, pipeline: CheckedPipeline) -> None:
    answer = _answer_text(pipeline.answer, "the pipeline")
    if pipeline.loads is not None:
        answer = f"the pipeline {answer}"
    _print_heading(screen, pipeline.verdict, pipeline.path, answer)
    if pipeline.loads:
        facts = _labelled("checked", pipeline.checked)
        facts += _labelled("not checked", pipeline.not_checked)
        screen.facts(facts, _INDENT)
    screen.line()


def _print_heading(screen: Screen, verdict: Verdict, path: str, answer: str) -> None:
    """Print a verdict, a path and the answer, which moves to a line of its own if it must."""
    heading = (Styled(verdict.upper(), VERDICT_COLOURS[verdict]), "  ", bold(path))
    whole: list[Span] = [*heading, dim(" · "), answer]
    if screen.width is None or width_of("".join(map(text_of, whole))) <= screen.width:
        screen.line(*whole)
    else:
        screen.line(*heading)
        screen.paragraph(" " * len(f"{verdict}  "), answer)


def _coverage(checked: Checked) -> str:
    """Return what a checkpoint's verdict covers."""
    answer = _answer_text(checked.answer)
    if checked.loader or checked.verdict is not Verdict.PASS:
        return answer
    if any(item.rule in _RULES_THAT_SKIP_VALUES for item in checked.manifest.findings):
        return f"its headers are sound; {answer}"
    return f"the file is intact; {answer}"


def _answer_text(answer: Answer, subject: str = "it") -> str:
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


def _print_tally(screen: Screen, check: Check) -> None:
    counts = {
        "passed": check.tally[Verdict.PASS],
        "with warnings": check.tally[Verdict.WARN],
        "unverified": check.tally[Verdict.UNVERIFIED],
        "failed": check.tally[Verdict.FAIL],
        "could not be read": len(check.failures),
    }
    screen.line()
    screen.text(bold(", ".join(f"{count:,} {words}" for words, count in counts.items() if count)))
