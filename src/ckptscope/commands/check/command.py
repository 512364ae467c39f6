"""`check`: gives a verdict on each checkpoint, with the evidence."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Unpack

from ckptscope.checks.registry import examine
from ckptscope.checks.subject import Subject
from ckptscope.commands.check.folders import compare_rival_weights, component_findings
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, checkpoint_json, document
from ckptscope.core.errors import CkptscopeError, UsageError
from ckptscope.core.findings import NOT_CHECKED, Finding, Severity, Verdict, verdict_of, worst_first
from ckptscope.core.manifest import Manifest
from ckptscope.core.rules import Report
from ckptscope.core.showing import viewable
from ckptscope.layouts.pipelines import Pipeline, pipelines_in
from ckptscope.loading.manifests import manifest_of_absent
from ckptscope.loading.opening import open_each, open_undamaged
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.loading.targets import Targets, folders_among
from ckptscope.sources.location import Location
from ckptscope.sources.session import Target


@dataclass(frozen=True)
class Checked:
    """One checkpoint's verdict.

    Attributes:
        manifest: What it holds, with all the findings.
        verdict: `pass`, `warn` or `fail`.
        checked: What was examined and found sound, in words.
    """

    manifest: Manifest
    verdict: Verdict
    checked: list[str]

    @property
    def not_checked(self) -> list[str]:
        """What was not examined, and why."""
        return [item.message for item in self.manifest.findings if item.code == NOT_CHECKED]

    @property
    def faults(self) -> list[Finding]:
        """Its errors and warnings."""
        return [item for item in self.manifest.findings if item.severity is not Severity.NOTE]

    def to_json(self) -> Json:
        """Return it as JSON."""
        evidence = {
            "verdict": self.verdict,
            "checked": self.checked,
            "not_checked": self.not_checked,
        }
        return checkpoint_json(self.manifest) | evidence


@viewable
@dataclass(frozen=True)
class Check:
    """The result of `check`.

    Attributes:
        checkpoints: The verdict on each.
        failures: Why each other target could not be opened, or read to its end.
    """

    checkpoints: list[Checked]
    failures: list[CkptscopeError]

    @property
    def ok(self) -> bool:
        """Whether every target was examined, and none failed."""
        return not self.failures and not self.tally[Verdict.FAIL]

    @property
    def worst_first(self) -> list[Checked]:
        """The checkpoints, from those that failed to those that passed."""
        order = list(reversed(Verdict))
        return sorted(self.checkpoints, key=lambda checked: order.index(checked.verdict))

    @property
    def tally(self) -> Counter[Verdict]:
        """How many checkpoints got each verdict."""
        return Counter(checked.verdict for checked in self.checkpoints)

    def findings_by_tensor(self, manifest: Manifest) -> dict[str, list[Finding]]:
        """Return the errors and warnings on each tensor of a manifest, by its label there."""
        components = {path: name for name, path in manifest.details.get("components", {}).items()}
        faults = []
        for checked in self.checkpoints:
            path = checked.manifest.path
            if path == manifest.path:
                faults += checked.faults
            elif path in components:
                faults += [fault.in_component(components[path]) for fault in checked.faults]

        labels = {tensor.name: tensor.label for tensor in manifest.tensors}
        by_label = defaultdict(list)
        for fault in faults:
            for path in fault.tensors:
                name = path.removeprefix(f"{manifest.state_key}.")
                if name in labels:
                    by_label[labels[name]].append(fault)
        return dict(by_label)

    def to_json(self) -> Json:
        """Return it as `--json` prints it."""
        return document(
            ok=self.ok,
            checkpoints=[checked.to_json() for checked in self.checkpoints],
            failures=[error.to_json() for error in self.failures],
        )


@checked_arguments
def check(
    targets: Targets = ".",
    *,
    quick: bool = False,
    strict: bool = False,
    base: Target | None = None,
    **options: Unpack[Options],
) -> Check:
    """Give a verdict on each checkpoint. The whole of each is examined, whatever is selected.

    Args:
        targets: Files, folders or URLs.
        quick: Read only headers, and the small files beside them.
        strict: Fail on warnings too.
        base: The model that each adapter must fit. Only its headers are read.
        **options: The selection, which narrows only the totals, and the session.

    Returns:
        The verdicts, and why any target could not be read.

    Raises:
        UsageError: `base` is given, and no target is an adapter.
    """
    options["all"] = not options.get("state_key")
    session = session_of(options)
    opening = loading(options, seek_companions=True)
    evidence = _Evidence()
    with ExitStack() as open_files:
        base_checkpoint = None
        if base is not None:
            base_checkpoint = open_undamaged(base, {"session": session, "seek_companions": True})
            open_files.enter_context(base_checkpoint)
        for checkpoint in open_each(targets, opening, evidence.failures):
            evidence.examine(Subject(checkpoint, session, quick, base_checkpoint))
    if base is not None and not (evidence.may_have_adapter or evidence.failures):
        message = "--base is for an adapter, and the targets hold none"
        raise UsageError(message, "`ckptscope diff` compares two models")

    for path, report in compare_rival_weights(evidence.sound_files, quick, session):
        evidence.reports[path].append(report)
    for folder in folders_among(targets, session):
        for pipeline in pipelines_in(folder):
            evidence.examine_pipeline(pipeline)
    return Check(evidence.verdicts(strict), evidence.failures)


@dataclass
class _Evidence:
    """What has been found so far, by each checkpoint's path."""

    manifests: dict[str, Manifest] = field(default_factory=dict)
    reports: dict[str, list[Report]] = field(default_factory=dict)
    failures: list[CkptscopeError] = field(default_factory=list)
    sound_files: list[Location] = field(default_factory=list)
    may_have_adapter: bool = False

    def examine(self, subject: Subject) -> None:
        try:
            report = examine(subject)
        except CkptscopeError as error:
            self.failures.append(error)
            return
        manifest = subject.checkpoint.manifest
        self.manifests[subject.path] = manifest
        self.reports[subject.path] = [report]
        if subject.model.adapter or not manifest.tensors:
            self.may_have_adapter = True
        file = subject.checkpoint.companions.checkpoint
        if file and manifest.tensors and manifest.ok:
            self.sound_files.append(file)

    def examine_pipeline(self, pipeline: Pipeline) -> None:
        for path, cause in component_findings(pipeline):
            self.manifests[path] = manifest_of_absent(path, cause)
            self.reports[path] = []

    def verdicts(self, strict: bool) -> list[Checked]:
        return [
            _with_verdict(manifest, self.reports[path], strict)
            for path, manifest in self.manifests.items()
        ]


def _with_verdict(manifest: Manifest, reports: Sequence[Report], strict: bool) -> Checked:
    findings = list(manifest.findings)
    checked = []
    for report in reports:
        findings += report.findings
        checked += report.checked
    manifest = manifest._replace(findings=worst_first(findings))
    return Checked(manifest, verdict_of(findings, strict), checked)
