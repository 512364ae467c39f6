"""What can be wrong with a folder though each checkpoint in it is sound."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter

from ckptscope.core.errors import AccessError, CkptscopeError
from ckptscope.core.findings import Finding, Outcome, finding
from ckptscope.core.formatting import plural
from ckptscope.layouts.names import loader_name
from ckptscope.layouts.pipelines import pipelines_in
from ckptscope.sources.location import Location
from ckptscope.sources.session import Session

_MOST_UNPAIRED = 0.05  # of the tensors: an older save may hold an unused one or two


def absent_components(folder: Location) -> Iterator[tuple[str, Finding]]:
    """The path and the finding for each part of a diffusers pipeline that lacks its files."""
    for pipeline in pipelines_in(folder):
        if pipeline.fault:
            yield str(pipeline.file), pipeline.fault
        for name in (name for name in pipeline.undescribed if name not in pipeline.absent):
            place = str(pipeline.file.parent.child(name))
            yield (
                place,
                finding(
                    "loader-refuses",
                    f"{place}: {pipeline.file.name} names this component, and it has no config",
                    "download it",
                ),
            )
        for name in pipeline.absent:
            place = str(pipeline.file.parent.child(name))
            yield (
                place,
                finding(
                    "missing-file",
                    f"{place}: {pipeline.file.name} names this component, and it has no weights",
                ),
            )


def conflicts(
    locations: Sequence[Location], quick: bool, session: Session
) -> Iterator[tuple[str, Outcome]]:
    """Where a folder has several sets of weights: the loaded one, and how they compare."""
    rivals: dict[object, list[tuple[object, Location]]] = defaultdict(list)
    for location in locations:
        if name := loader_name(location.name):
            rivals[location.parent, name.family].append((name.rank, location))
    for ranked in rivals.values():
        taken, *others = (location for _, location in sorted(ranked, key=itemgetter(0)))
        for other in others:
            yield str(taken), _compare(taken, other, quick, session)


def _compare(taken: Location, other: Location, quick: bool, session: Session) -> Outcome:
    from ckptscope.commands.diff.command import diff

    try:
        comparison = diff(taken, other, structure=quick, session=session)
    except AccessError:
        raise  # another try may well give an answer
    except CkptscopeError as error:
        return Outcome(
            [],
            [
                finding(
                    "not-checked",
                    f"{taken}: whether {other.name} holds the same weights: {error.message}",
                )
            ],
        )
    tally, unpaired = comparison.tally, len(comparison.only_in_a) + len(comparison.only_in_b)
    if (
        differing := tally.changed
        + tally.reshaped
        + (unpaired if unpaired > _MOST_UNPAIRED * len(comparison.pairs) else 0)
    ):
        message = (
            f"{taken}: {other.name} beside it differs in {plural(differing, 'tensor')}, and a "
            f"loader will take {taken.name}"
        )
        return Outcome([], [finding("conflicting-weights", message)])
    what = "names and shapes" if quick else "weights"
    return Outcome([f"that {other.name} holds the same {what}"], [])
