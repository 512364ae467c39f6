"""Turns the findings that `--allow` names into notes."""

from collections.abc import Sequence

from ckptscope.compare.settings.difference import is_named
from ckptscope.core.findings import CODES, Finding, Severity
from ckptscope.sources.session import Session


class Allowance:
    """The codes, rules' ids and settings' names that a user accepts."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._used: set[str] = set()

    def covers(self, finding: Finding) -> bool:
        """Return whether a finding is one that the user named."""
        own = {name for name in self._names if _matches(name, finding)}
        self._used |= own
        return bool(own)

    def applied_to(self, finding: Finding) -> Finding:
        """Return a finding; as a note that says so, if it is allowed."""
        if not self.covers(finding) or finding.severity is Severity.NOTE:
            return finding
        return finding._replace(
            severity=Severity.NOTE,
            message=_marked(finding.message),
            without_path=_marked(finding.without_path),
            summary=_marked(finding.summary),
            hint="",
            fix=None,
        )

    def mention_unused(self, session: Session) -> None:
        """Tell the user of each name that allowed nothing, and so may be mistyped."""
        for name in self._names:
            if name not in self._used and name not in CODES:
                session.notify(f"--allow {name} matches no finding")


def _matches(name: str, finding: Finding) -> bool:
    return name in (finding.code, finding.rule) or is_named(finding.setting, [name])


def _marked(sentence: str) -> str:
    return sentence and f"{sentence} (allowed)"
