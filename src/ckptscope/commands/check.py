"""`check`: a verdict on each checkpoint, with the evidence."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Unpack

from ckptscope.checks.outcome import Outcome
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Options, session_of
from ckptscope.loading.targets import Targets, open_each
from ckptscope.model.arguments import checked_arguments
from ckptscope.model.documents import Json, checkpoint_json, document
from ckptscope.model.errors import CkptscopeError
from ckptscope.model.findings import Verdict, finding, verdict_of, worst_first
from ckptscope.model.manifest import Manifest
from ckptscope.model.tensors import Address
from ckptscope.model.words import plural
from ckptscope.semantics.selection import with_aliases
from ckptscope.sources.session import Session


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
    for checkpoint in open_each(targets, options, failures):
        try:
            outcomes = list(_examinations(checkpoint, quick, session_of(options)))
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


def _examinations(checkpoint: Checkpoint, quick: bool, session: Session) -> Iterator[Outcome]:
    contents, label = checkpoint.contents, checkpoint.manifest.path
    if checkpoint.manifest.unreadable:
        return
    yield Outcome([f"the headers of {plural(len(contents.tensors), 'tensor')}"], [])
    if (imports := contents.details.get("imports")) is not None:
        message = (
            f"{label}: whether its pickle is safe to load; a list of known dangers can't prove that"
        )
        scanned = f"the pickle's {plural(len(imports), 'import')}, against known dangers"
        yield Outcome([scanned], [finding("not-checked", message)])
    if quick:
        yield Outcome(
            [],
            [
                finding(
                    "not-checked",
                    f"{label}: values, checksums and graphs, since --quick reads headers only",
                )
            ],
        )
        return

    from ckptscope.checks.checksums import check_checksums
    from ckptscope.checks.non_finite import check_numbers

    tensors = with_aliases(contents.tensors)
    yield check_numbers(label, tensors, checkpoint.annotations, checkpoint.store, session)
    yield check_checksums(
        label,
        [item for listed in contents.checksums for item in listed()],
        tensors,
        checkpoint.store,
        session,
    )
    if contents.format == "onnx":
        if contents.partial or contents.has("trailing-bytes"):
            yield Outcome(
                [], [finding("not-checked", f"{label}: its graph, since the file doesn't parse")]
            )
        else:
            from ckptscope.checks.graph import check_graph

            yield check_graph(checkpoint.store.open(Address(label)))
