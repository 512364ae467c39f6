"""Declares rules, and runs them to find what passed, what failed and what was not checked.

Listing runs a few rules, so these classes are not dataclasses, which are slow to import.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from ckptscope.core.findings import CODES, NOT_CHECKED, Finding, Severity, finding

Subject = TypeVar("Subject")


class Passed:
    """What a rule examined. It is ignored if the rule finds a fault, so it may be yielded last.

    Attributes:
        what: Its words in the list of what was checked; none, if it is not worth a line.
        heading: Puts it on one line with others, as `heading: this, that`.
        within: Puts it on one line with others, as `this and that in within`.
    """

    def __init__(self, what: str = "", *, heading: str = "", within: str = "") -> None:
        self.what = what
        self.heading = heading
        self.within = within


class JudgedBy(Passed):
    """Names the loader release that a rule's results apply to, whether it passes or fails.

    Attributes:
        loader: Its name and version, such as `transformers 5.27`.
    """

    def __init__(self, loader: str, what: str = "") -> None:
        super().__init__(what)
        self.loader = loader


class Loads(JudgedBy):
    """A rule's proof that all the tensors are as the loader needs them.

    Any fault that stops the loader outweighs it, as does a skip, so it may be yielded last.

    Attributes:
        model_class: What the loader builds, such as `LlamaForCausalLM`.
        proviso: What the loader must be given, such as `variant="fp16"`.
    """

    def __init__(
        self, loader: str, model_class: str = "", what: str = "", proviso: str = ""
    ) -> None:
        super().__init__(loader, what)
        self.model_class = model_class
        self.proviso = proviso


class Failed:
    """A fault that a rule found.

    Attributes:
        message: The fault, without the path.
        tensors: The names of the tensors that have it.
        remedy: Replaces the rule's own remedy.
        file: The file that has it, where that may be only a part of the checkpoint.
        code: Replaces the rule's own code. It must be in the rule's `other_codes`.
        stops_loading: Whether the loader raises on it, or leaves tensors random. By default it
            does if the rule has `loading` set and the code is not a note.
        setting: The name of the setting that it is about, as `--allow` accepts it.
        fix: The arguments of a `ckptscope` command that fixes it, where that is certain.
        summary: One sentence that stands for all similar failures, where each tensor has its own.
    """

    def __init__(
        self,
        message: str,
        tensors: Iterable[str] = (),
        *,
        remedy: str = "",
        file: str = "",
        code: str = "",
        stops_loading: bool | None = None,
        setting: str = "",
        fix: tuple[str, ...] | None = None,
        summary: str = "",
    ) -> None:
        self.message = message
        self.summary = summary
        self.fix = fix
        self.tensors = tuple(tensors)
        self.remedy = remedy
        self.file = file
        self.code = code
        self.stops_loading = stops_loading
        self.setting = setting


class Skipped:
    """Something that a rule should have examined, and could not.

    Attributes:
        reason: What was not checked and why, as in `its graph, since the file doesn't parse`.
        tensors: The names of the tensors that were skipped.
        remedy: What would let it be checked.
        setting: The name of the setting that was skipped, as `--allow` accepts it.
    """

    def __init__(
        self, reason: str, tensors: Iterable[str] = (), *, remedy: str = "", setting: str = ""
    ) -> None:
        self.reason = reason
        self.tensors = tuple(tensors)
        self.remedy = remedy
        self.setting = setting


class Caveat(Skipped):
    """Something that is never examined in this kind of file. Only `--verbose` and JSON show it."""


class Undecided(Skipped):
    """Why a rule can't tell whether a model loads. It is shown in the verdict, not as a note.

    Its `reason` is a whole clause, such as `its config names code of its own`.
    """


# A `Finding` is damage that a reader met on the rule's behalf. It keeps the reader's identity.
Result = Passed | Failed | Skipped | Finding
Logic = Callable[[Subject], Iterable[Result]]


class Rule(Generic[Subject]):
    """One thing that must hold, with its id. The `rule` decorator makes one from a function."""

    def __init__(
        self,
        id: str,
        logic: Logic[Subject],
        code: str,
        remedy: str,
        when: Callable[[Subject], object] | None,
        needs: "tuple[Rule[Subject], ...]",
        other_codes: tuple[str, ...],
        loading: bool,
        asked: Callable[[Subject], object] | None,
    ) -> None:
        self.id = id
        self.logic = logic
        self.code = code
        self.remedy = remedy or CODES[code].remedy
        self.when = when
        self.needs = needs
        self.codes = (code, *other_codes)
        self.loading = loading
        self.asked = asked

    @property
    def explanation(self) -> str:
        """What must hold: the first line of its function's docstring."""
        return (self.logic.__doc__ or "").partition("\n")[0]

    def applies_to(self, subject: Subject) -> bool:
        """Return whether a subject meets its declared condition."""
        return self.when is None or bool(self.when(subject))

    def finding(self, result: Failed | Skipped | Finding, path: str) -> Finding:
        """Return one of its results as a finding on the checkpoint at `path`."""
        if isinstance(result, Finding):
            return result
        if isinstance(result, Skipped):
            found = finding(NOT_CHECKED, result.reason, result.remedy, result.tensors, path=path)
            is_caveat = isinstance(result, Caveat)
            return found._replace(rule=self.id, setting=result.setting, is_caveat=is_caveat)
        code = result.code or self.code
        remedy = result.remedy
        if code == self.code:
            remedy = remedy or self.remedy
        file = result.file or path
        found = finding(code, result.message, remedy, result.tensors, path=file)
        if file != path:  # the message must then keep the file's name
            found = found._replace(without_path="")
        stops_loading = result.stops_loading
        if stops_loading is None:
            stops_loading = self.loading and found.severity is not Severity.NOTE
        return found._replace(
            rule=self.id,
            stops_loading=stops_loading,
            setting=result.setting,
            fix=result.fix,
            summary=result.summary,
        )


def rule(
    id: str,
    *,
    code: str = NOT_CHECKED,
    remedy: str = "",
    when: Callable[[Any], object] | None = None,
    needs: Rule[Any] | tuple[Rule[Any], ...] = (),
    other_codes: tuple[str, ...] = (),
    loading: bool = False,
    asked: Callable[[Any], object] | None = None,
) -> Callable[[Logic[Subject]], Rule[Subject]]:
    """Declare a function to be a rule.

    The first line of its docstring says what must hold. It yields at least one result.

    Args:
        id: Its name in findings, which people script against.
        code: The code of its failures, from `CODES`. A rule that can only pass or skip needs none.
        remedy: For its failures, where the code's own doesn't suit.
        when: Says whether it applies to a subject. Where it doesn't, it adds nothing.
        needs: The rules that must have passed. If one has not, this rule is not run.
        other_codes: Further codes that its failures may name.
        loading: Whether it decides loading. A failure then means that the model will not load,
            and a skip that this is not known.
        asked: Says whether a flag asked for it, so that a skip leaves the verdict `unverified`.
    """

    needed = needs if isinstance(needs, tuple) else (needs,)

    def declare(logic: Logic[Subject]) -> Rule[Subject]:
        return Rule(id, logic, code, remedy, when, needed, other_codes, loading, asked)

    return declare


def rules_in(namespace: Mapping[str, Any]) -> list[Rule[Any]]:
    """Return the rules that a module declares, in their order, given its `globals()`."""
    rules = [value for value in namespace.values() if isinstance(value, Rule)]
    return [item for item in rules if item.logic.__module__ == namespace["__name__"]]


class Report(NamedTuple):
    """The combined results of some rules.

    Attributes:
        checked: What passed, in words.
        findings: One for each failure, and a `not-checked` note for each skip.
        release: The loader's name and version, if a rule gave them.
        proof: That the tensors are as the loader needs them, if a rule gave one.
        doubts: Why each `loading` rule that skipped could not decide.
        unanswered: What the rules that a flag asked for have skipped.
    """

    checked: list[str]
    findings: list[Finding]
    release: str = ""
    proof: Loads | None = None
    doubts: tuple[str, ...] = ()
    unanswered: tuple[Finding, ...] = ()


def run_rules(rules: Iterable[Rule[Subject]], subject: Subject, path: str) -> Report:
    """Run the rules that apply to a subject, and report on it under `path`."""
    rules = list(rules)
    results: dict[Rule[Subject], list[Result]] = {}
    for item in rules:
        _run(item, subject, results)

    passes, findings = [], []
    for item in dict.fromkeys([*rules, *results]):  # and the rules that these needed
        has_failed = any(isinstance(result, Failed | Finding) for result in results[item])
        for result in results[item]:
            if not isinstance(result, Passed | Undecided):
                findings.append(item.finding(result, path))
            elif isinstance(result, Passed) and result.what and not has_failed:
                passes.append(result)

    all_results = [result for own in results.values() for result in own]
    skips = [
        (item, skip) for item in results for skip in results[item] if isinstance(skip, Skipped)
    ]
    asked_skips = [(item, skip) for item, skip in skips if item.asked and item.asked(subject)]
    return Report(
        _lines(passes),
        findings,
        release=next((result.loader for result in all_results if isinstance(result, JudgedBy)), ""),
        proof=next((result for result in all_results if isinstance(result, Loads)), None),
        doubts=tuple(_doubt(skip) for item, skip in skips if item.loading),
        unanswered=tuple(item.finding(skip, path) for item, skip in asked_skips),
    )


def _doubt(skip: Skipped) -> str:
    """Return a skip as the reason why it isn't known whether a model loads."""
    if isinstance(skip, Undecided):
        return skip.reason
    return f"ckptscope did not check {skip.reason}"


def _run(
    item: Rule[Subject], subject: Subject, results: dict[Rule[Subject], list[Result]]
) -> list[Result]:
    """Return a rule's results, and keep them in `results`. There are none if it was not run."""
    if item in results:
        return results[item]
    results[item] = []
    if not all(_has_passed(_run(needed, subject, results)) for needed in item.needs):
        return []
    if not item.applies_to(subject):
        return []
    results[item] = list(item.logic(subject))
    if not results[item]:
        results[item] = [Skipped(f"what the rule {item.id} is for, since it gave no answer")]
    return results[item]


def _has_passed(results: list[Result]) -> bool:
    return bool(results) and all(isinstance(result, Passed) for result in results)


def _lines(passes: Iterable[Passed]) -> list[str]:
    """Return a line for each pass, or for all that share a heading or a place."""
    groups: dict[object, list[Passed]] = {}
    for passed in passes:
        key = passed.heading or passed.within or passed.what
        groups.setdefault(key, []).append(passed)

    lines = []
    for group in groups.values():
        first = group[0]
        items = dict.fromkeys(passed.what for passed in group)
        if first.heading:
            lines.append(f"{first.heading}: {', '.join(items)}")
        elif first.within:
            lines.append(f"{' and '.join(items)} in {first.within}")
        else:
            lines.append(first.what)
    return lines
