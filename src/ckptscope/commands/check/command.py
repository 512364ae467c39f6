"""`check`: a verdict on each checkpoint, with the evidence."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple, Unpack

from ckptscope.checks.examinations import examine
from ckptscope.commands.check.folders import absent_components, conflicts
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, checkpoint_json, document
from ckptscope.core.errors import CkptscopeError, UsageError
from ckptscope.core.findings import Finding, Outcome, Severity, Verdict, verdict_of, worst_first
from ckptscope.core.manifest import Manifest
from ckptscope.core.showing import viewable
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.loading.targets import Targets, absent, folders_among, open_each
from ckptscope.loading.whole import open_undamaged
from ckptscope.sources.location import Location
from ckptscope.sources.session import Target


class Checked(NamedTuple):
    manifest: Manifest
    verdict: Verdict
    checked: list[str]

    @property
    def not_checked(self) -> list[str]:
        return [item.message for item in self.manifest.findings if item.code == "not-checked"]

    def to_json(self) -> Json:
        evidence = {
            "verdict": self.verdict,
            "checked": self.checked,
            "not_checked": self.not_checked,
        }
        return checkpoint_json(self.manifest) | evidence


@viewable
class Check(NamedTuple):
    checkpoints: list[Checked]
    failures: list[CkptscopeError]  # targets that could not be opened or read to the end

    @property
    def ok(self) -> bool:
        return not self.failures and all(
            item.verdict is not Verdict.FAIL for item in self.checkpoints
        )

    @property
    def worst_first(self) -> list[Checked]:
        return sorted(self.checkpoints, key=lambda item: -list(Verdict).index(item.verdict))

    @property
    def tally(self) -> Counter[Verdict]:
        return Counter(item.verdict for item in self.checkpoints)

    def findings_by_tensor(self, manifest: Manifest) -> dict[str, list[Finding]]:
        """The errors and warnings on each tensor of a manifest, by its label there."""
        labels = {tensor.name: tensor.label for tensor in manifest.tensors}
        found: dict[str, list[Finding]] = defaultdict(list)
        for checked in (item for item in self.checkpoints if item.manifest.path == manifest.path):
            for item in (
                item for item in checked.manifest.findings if item.severity is not Severity.NOTE
            ):
                for name in item.tensors:
                    if label := labels.get(name.removeprefix(f"{manifest.state_key}.")):
                        found[label].append(item)
        return dict(found)

    def to_json(self) -> Json:
        return document(
            ok=self.ok,
            checkpoints=[item.to_json() for item in self.checkpoints],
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
    """Examines the whole of each file, whatever is selected. `strict` fails on warnings too.

    `base` is the model that each adapter must fit; only its headers are read.
    """
    options["all"] = not options.get("state_key")
    session, opening = session_of(options), loading(options, seek_companions=True)
    failures: list[CkptscopeError] = []
    examined: dict[str, tuple[Manifest, list[Outcome]]] = {}
    sound: list[Location] = []
    with (
        nullcontext()
        if base is None
        else open_undamaged(base, {"session": session, "seek_companions": True}) as model
    ):
        has_adapter = False
        for checkpoint in open_each(targets, opening, failures):
            manifest = checkpoint.manifest
            try:
                examined[manifest.path] = manifest, list(examine(checkpoint, quick, session, model))
            except CkptscopeError as error:
                failures.append(error)
                continue
            has_adapter |= bool(checkpoint.model.adapter) or not manifest.tensors
            if checkpoint.companions.checkpoint and manifest.tensors and manifest.ok:
                sound.append(checkpoint.companions.checkpoint)
    if model and not (has_adapter or failures):
        raise UsageError(
            "--base is for an adapter, and the targets hold none",
            "`ckptscope diff` compares two models",
        )
    for path, outcome in conflicts(sound, quick, session):
        examined[path][1].append(outcome)
    for folder in folders_among(targets, session):
        examined |= {path: (absent(path, cause), []) for path, cause in absent_components(folder)}
    return Check(
        [with_verdict(manifest, outcomes, strict) for manifest, outcomes in examined.values()],
        failures,
    )


def with_verdict(manifest: Manifest, outcomes: Sequence[Outcome], strict: bool = False) -> Checked:
    findings = worst_first(
        [*manifest.findings, *(item for part in outcomes for item in part.findings)]
    )
    checked = [text for outcome in outcomes for text in outcome.checked]
    return Checked(manifest._replace(findings=findings), verdict_of(findings, strict), checked)
