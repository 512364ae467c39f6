"""Rules on a folder, which can be faulty though each checkpoint in it is sound."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckptscope.core.errors import AccessError, CkptscopeError
from ckptscope.core.formatting import plural
from ckptscope.core.rules import Failed, Passed, Report, Result, Skipped, rule, run_rules
from ckptscope.layouts.names import loader_name
from ckptscope.sources.location import Location
from ckptscope.sources.session import Session

_MOST_UNPAIRED = 0.05  # of the tensors: an older save may hold an unused one or two


@dataclass(frozen=True)
class Rivals:
    """Two sets of weights in one folder, of which a loader takes the first."""

    taken: Location
    other: Location
    quick: bool
    session: Session


def compare_rival_weights(
    files: Sequence[Location], quick: bool, session: Session
) -> Iterator[tuple[str, Report]]:
    """Yield the path of the set that a loader takes, and a report, for each other set beside it."""
    ranks = {}
    families = defaultdict(list)
    for file in files:
        if name := loader_name(file.name):
            ranks[file] = name.rank
            families[file.parent, name.family].append(file)
    for family in families.values():
        taken, *others = sorted(family, key=ranks.__getitem__)
        for other in others:
            rivals = Rivals(taken, other, quick, session)
            yield str(taken), run_rules([one_set_of_weights], rivals, str(taken))


@rule("one-set-of-weights", code="conflicting-weights")
def one_set_of_weights(rivals: Rivals) -> Iterator[Result]:
    """Files of which a loader takes only one should hold the same weights."""
    from ckptscope.commands.diff.command import diff

    taken, other = rivals.taken, rivals.other
    try:
        comparison = diff(taken, other, structure=rivals.quick, session=rivals.session)
    except AccessError:
        raise  # another try may well give an answer
    except CkptscopeError as error:
        yield Skipped(f"whether {other.name} holds the same weights: {error.message}")
        return

    differing = comparison.tally.changed + comparison.tally.reshaped
    unpaired = len(comparison.only_in_a) + len(comparison.only_in_b)
    if unpaired > _MOST_UNPAIRED * len(comparison.pairs):
        differing += unpaired
    if differing:
        difference = f"{other.name} beside it differs in {plural(differing, 'tensor')}"
        yield Failed(f"{difference}, and a loader will take {taken.name}")
    elif rivals.quick:
        yield Passed(f"that {other.name} holds the same names and shapes")
    else:
        yield Passed(f"that {other.name} holds the same weights")
