"""What one of `check`'s examinations gives."""

from typing import NamedTuple

from ckptscope.model.findings import Finding


class Outcome(NamedTuple):
    checked: list[str]  # what was examined, in words
    findings: list[Finding]
