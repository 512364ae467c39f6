"""The rule that says what `--quick` leaves out. A rule that reads values needs this one."""

from collections.abc import Iterator

from ckptscope.checks.subject import Subject
from ckptscope.core.rules import Passed, Result, Skipped, rule


@rule("values-read")
def values_read(subject: Subject) -> Iterator[Result]:
    """Values, checksums and graphs are checked only without `--quick`."""
    if subject.quick:
        yield Skipped("values, checksums and graphs, since --quick reads headers only")
    else:
        yield Passed()
