"""Works out whether a checkpoint loads, from what its readers and the rules found."""

from collections.abc import Iterable
from typing import NamedTuple

from ckptscope.checks.loading.loaders import Loader
from ckptscope.core.documents import Json
from ckptscope.core.findings import Finding, Severity
from ckptscope.core.manifest import Manifest
from ckptscope.core.rules import Report

# With these a loader raises, or leaves tensors random. All of them load pickles with
# `weights_only=True`. Other damage, such as a wrong CRC, may go unnoticed there.
_REFUSED = frozenset(
    {"lfs-pointer", "html-page", "unknown-format", "malformed", "truncated", "missing-shard",
     "missing-file", "loader-refuses", "duplicate-key", "unsafe-pickle", "foreign-class",
     "empty-tensors"}
)  # fmt: skip
_REFUSED_IN_FORMAT = {("safetensors", "trailing-bytes")}


class Answer(NamedTuple):
    """Whether something loads.

    Attributes:
        loader: The one that was asked for or that the files name, if any.
        loads: True if it loads there with nothing missing, False if not, None if that isn't known.
        release: The loader's name with the version that the answer is for, where one is known.
        model_class: What it loads as.
        why_not_known: The reason, where `loads` is None.
        proviso: What the loader must be given, where `loads` is True.
    """

    loader: Loader | None
    loads: bool | None
    release: str = ""
    model_class: str = ""
    why_not_known: str = ""
    proviso: str = ""

    def to_json(self) -> Json:
        """Return it as JSON."""
        return {
            "loader": self.loader,
            "loads": self.loads,
            "loader_release": self.release or None,
            "loads_as": self.model_class or None,
            "loads_given": self.proviso or None,
            "why_not_known": self.why_not_known or None,
        }


def with_refusals(manifest: Manifest) -> list[Finding]:
    """Return what the readers found, with each fault that stops a loader marked as one."""
    findings = []
    for item in manifest.findings:
        is_refused = item.code in _REFUSED or (manifest.format, item.code) in _REFUSED_IN_FORMAT
        findings.append(item._replace(stops_loading=True) if is_refused else item)
    return findings


def as_errors(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings, with each that stops the loader as an error, whatever its code."""
    return [
        item._replace(severity=Severity.ERROR) if item.stops_loading else item for item in findings
    ]


def answer_of(loader: Loader, report: Report) -> Answer:
    """Return whether a checkpoint loads. A yes needs a rule's proof, and nothing against it."""
    if any(item.stops_loading for item in report.findings):
        return Answer(loader, False, report.release)

    if any(item.is_damage for item in report.findings):
        reason = "one of its files is damaged"
    elif report.doubts:
        reason = report.doubts[0]
    elif report.proof is None:
        reason = f"ckptscope doesn't know what {loader} needs of this model"
    else:
        proof = report.proof
        return Answer(loader, True, proof.loader, proof.model_class, proviso=proof.proviso)
    return Answer(loader, None, report.release, why_not_known=reason)
