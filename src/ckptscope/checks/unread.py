"""Tensors whose values a scan could not read."""

from collections import defaultdict
from collections.abc import Mapping

from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.findings import Finding, finding
from ckptscope.core.formatting import plural, some_of


def unread_findings(label: str, results: Mapping[str, object]) -> list[Finding]:
    """From a scan's results by tensor: a note for each reason, and any damage that it met."""
    findings = []
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for name, result in results.items():
        if isinstance(result, UndecodableError):
            names_by_reason[result.message].append(name)
        elif isinstance(result, DamageError):
            names_by_reason["data is missing or damaged"].append(name)
            if not result.finding.tensors:  # else the headers showed it already
                findings.append(result.finding._replace(tensors=(name,)))
    for reason, names in names_by_reason.items():
        what = f"{plural(len(names), 'tensor')} ({some_of(names)})"
        message = f"{label}: the values of {what} were not read: {reason}"
        findings.append(finding("not-checked", message, tensors=names))
    return findings
