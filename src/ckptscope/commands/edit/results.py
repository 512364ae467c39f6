"""The result of `edit`: what changed, and where it was written."""

from dataclasses import dataclass
from typing import Any

from ckptscope.core.documents import Json, document, plain
from ckptscope.core.findings import Finding
from ckptscope.core.showing import viewable


@dataclass(frozen=True)
class Change:
    """One key that has changed in one file.

    Attributes:
        file: The file, as it was named in the target.
        key: The key as that file spells it; empty where the file itself is renamed or removed.
        old: Its value before, or None if it had none. For a whole file, its name.
        new: Its value now, or None if it was removed.
    """

    file: str
    key: str
    old: Any
    new: Any

    def to_json(self) -> Json:
        """Return it as JSON."""
        values = plain({"old": self.old, "new": self.new}, whole=True)
        return {"file": self.file, "key": self.key, **values}


@viewable
@dataclass(frozen=True)
class Edit:
    """The result of `edit`.

    Attributes:
        target: What was edited.
        changes: What differs now. It is empty if every key already had its value.
        files: The files that were written.
        verified_bytes: How many bytes were copied unchanged, and read back to prove it. They
            include every tensor that was written.
        findings: The new errors and warnings of `check --quick`, and a note where it can no
            longer tell that the model loads or that its chat template works.
    """

    target: str
    changes: list[Change]
    files: list[str]
    verified_bytes: int
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        """True, since an edit that fails raises."""
        return True

    def to_json(self) -> Json:
        """Return it as `--json` prints it."""
        return document(
            ok=self.ok,
            target=self.target,
            changes=[change.to_json() for change in self.changes],
            files=self.files,
            verified_bytes=self.verified_bytes,
            findings=[item.to_json() for item in self.findings],
        )
