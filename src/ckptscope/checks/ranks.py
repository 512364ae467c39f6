"""Rules on a save by several ranks that need only its headers, and the config beside it."""

from collections.abc import Iterator

from ckptscope.checks.subject import Subject
from ckptscope.core.formatting import plural
from ckptscope.core.rules import Failed, Passed, Result, rule


def is_whole_save(subject: Subject) -> bool:
    """Return whether it is a save by several ranks, none of which is lost or out of place."""
    is_damaged = any(item.is_damage for item in subject.checkpoint.manifest.findings)
    return "ranks" in subject.contents.details and not is_damaged


@rule("ranks-fit-config", code="config-mismatch", when=is_whole_save)
def ranks_fit_config(subject: Subject) -> Iterator[Result]:
    """Tensors that are assembled from several ranks must have the shapes that the config gives."""
    ranks = plural(subject.contents.details["ranks"], "rank")
    if subject.model.contradicts_class:
        yield Failed(f"the tensors of its {ranks} have other shapes than its config gives")
    yield Passed(f"that the pieces of its {ranks} fit together")
