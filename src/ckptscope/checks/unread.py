"""The rule that names the tensors whose values a scan could not read."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ckptscope.checks.non_finite import scan_finiteness, scan_values
from ckptscope.checks.subject import Subject
from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.rules import Passed, Result, Skipped, rule
from ckptscope.core.tensors import Tensor


@rule("readable-values")
def readable_values(subject: Subject) -> Iterator[Result]:
    """A tensor's values are checked only if they are complete and can be decoded."""
    results = scan_values(subject).results
    yield from _unread(results)
    if subject.checkpoint.format.may_compress:
        others = [tensor for tensor in subject.contents.tensors if tensor.name not in results]
        yield from _unread(_read_through(others, subject))
    yield Passed()


def _read_through(tensors: Sequence[Tensor], subject: Subject) -> dict[str, object]:
    """Return, by name, each tensor's counts, or the error that reading it raised."""
    results = scan_finiteness(
        "reading integers", tensors, subject.checkpoint.store, subject.session
    )
    return {tensor.name: result for tensor, result in zip(tensors, results, strict=True)}


def unread_findings(path: str, results: Mapping[str, object]) -> list[Finding]:
    """Return that rule's findings for another command's scan, given its results by tensor."""
    return [readable_values.finding(result, path) for result in _unread(results)]


def _unread(results: Mapping[str, object]) -> Iterator[Skipped | Finding]:
    """Yield any damage that a scan met, and a skip for each reason that it gave."""
    names_by_reason = defaultdict(list)
    for name, result in results.items():
        if isinstance(result, UndecodableError):
            names_by_reason[result.message].append(name)
        elif isinstance(result, DamageError):
            names_by_reason["data is missing or damaged"].append(name)
            if not result.finding.tensors:  # else the headers showed it already
                yield result.finding._replace(tensors=(name,))
    for reason, names in names_by_reason.items():
        tensors = f"{plural(len(names), 'tensor')} ({some_of(names)})"
        yield Skipped(f"the values of {tensors} were not read: {reason}", names)
