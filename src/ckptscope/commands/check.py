"""`check`: a verdict on each checkpoint, with the evidence."""

from collections import Counter
from typing import NamedTuple, Unpack

from ckptscope.checks.examinations import examine
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.loading.targets import Targets, open_each
from ckptscope.model.arguments import checked_arguments
from ckptscope.model.documents import Json, checkpoint_json, document
from ckptscope.model.errors import CkptscopeError
from ckptscope.model.findings import Verdict, verdict_of, worst_first
from ckptscope.model.manifest import Manifest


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


class Check(NamedTuple):
    checkpoints: list[Checked]
    failures: list[CkptscopeError]  # targets that could not be opened or read to the end

    @property
    def ok(self) -> bool:
        return not self.failures and all(
            item.verdict is not Verdict.FAIL for item in self.checkpoints
        )

    @property
    def tally(self) -> Counter[Verdict]:
        return Counter(item.verdict for item in self.checkpoints)

    def to_json(self) -> Json:
        return document(
            ok=self.ok,
            checkpoints=[item.to_json() for item in self.checkpoints],
            failures=[error.to_json() for error in self.failures],
        )


@checked_arguments
def check(
    targets: Targets = ".", *, quick: bool = False, strict: bool = False, **options: Unpack[Options]
) -> Check:
    """Examines the whole of each file, whatever is selected. `strict` fails on warnings too."""
    options["all"] = not options.get("state_key")
    results: list[Checked] = []
    failures: list[CkptscopeError] = []
    for checkpoint in open_each(targets, loading(options, seek_companions=True), failures):
        try:
            outcomes = list(examine(checkpoint, quick, session_of(options)))
        except CkptscopeError as error:
            failures.append(error)
            continue
        manifest = checkpoint.manifest
        findings = worst_first(
            [*manifest.findings, *(item for part in outcomes for item in part.findings)]
        )
        verdict = verdict_of(findings, strict)
        checked = [text for outcome in outcomes for text in outcome.checked]
        results.append(Checked(manifest._replace(findings=findings), verdict, checked))
    return Check(results, failures)
