"""Rules on what several ranks of one save should hold alike."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ckptscope.checks.ranks import is_whole_save
from ckptscope.checks.subject import Subject
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.ranks import Replica
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.model.name_lists import names_text
from ckptscope.model.training.optimizers import optimizers_in
from ckptscope.scan.distance import Distance, distance
from ckptscope.scan.passes import Input, Measurement, scan

# Each rank keeps its own statistics of its batches, and its own random generator.
_OWN_TO_A_RANK = re.compile(r".*(running_(mean|var)|rng|random|_extra_state|dataloader).*", re.S)
_FEWEST_COUNTERS = 3  # in one file, for their step to be taken as the file's


def _replicas(subject: Subject) -> list[Replica]:
    """Return the copies that should be equal: those in the model's own entry."""
    if not is_whole_save(subject):
        return []
    return [
        replica
        for replica in subject.contents.replicas
        if replica.name.startswith(subject.model.prefix)
        and replica.original.elements
        and not _OWN_TO_A_RANK.fullmatch(replica.name)
    ]


@rule(
    "replicas-agree",
    code="replicas-differ",
    other_codes=("mixed-ranks", "unknown-layout"),
    when=_replicas,
)
def replicas_agree(subject: Subject) -> Iterator[Result]:
    """A tensor that several ranks store must be equal in all of them."""
    replicas, store = _replicas(subject), subject.checkpoint.store
    measurements = [
        Measurement(distance, (Input(own.original, store), Input(own.copy, store)), Distance())
        for own in replicas
    ]
    results = scan("comparing replicas", measurements, subject.session)
    differing, unread = [], []
    for replica, result in zip(replicas, results, strict=True):
        if not isinstance(result, Distance):
            unread.append(replica)
        elif result.differing:
            differing.append(replica)

    if unread:
        yield Skipped(f"whether the ranks agree on {_names(unread)}, which can't be read")
    if differing:
        yield _failure(differing, replicas)
    yield Passed(f"that {plural(len(replicas) - len(unread), 'replica is', 'replicas are')} equal")


def _failure(differing: Sequence[Replica], replicas: Sequence[Replica]) -> Failed:
    tensors = dict.fromkeys(replica.name for replica in differing)
    if unsure := [own for own in differing if not own.is_recorded and len(own.copy.shape) > 1]:
        message = (
            f"the ranks hold different values of {_names(unsure)}, and nothing says how to join "
            "them; expert or pipeline parallelism saves such ranks, as do different runs"
        )
        return Failed(message, tensors, code="unknown-layout")

    compared_in, differing_in = _by_file(replicas), _by_file(differing)
    for file, own in differing_in.items():
        if len(own) > 1 and 2 * len(own) > len(compared_in[file]):
            share = f"{len(own):,} of the {plural(len(compared_in[file]), 'tensor')}"
            message = (
                f"{file} is from another step or run: {share} that another file holds too differ "
                f"({_names(own)})"
            )
            return Failed(message, tensors, code="mixed-ranks")
    return Failed(f"the ranks disagree on {_names(differing)}, in {some_of(differing_in)}", tensors)


def _by_file(replicas: Sequence[Replica]) -> dict[str, list[Replica]]:
    by_file = defaultdict(list)
    for replica in replicas:
        by_file[replica.file].append(replica)
    return by_file


def _names(replicas: Sequence[Replica]) -> str:
    return names_text(dict.fromkeys(replica.name for replica in replicas))


@rule("counters-agree", code="mixed-ranks", when=is_whole_save)
def counters_agree(subject: Subject) -> Iterator[Result]:
    """The optimizer's step counters must show the same step in every rank's file."""
    contents = subject.contents
    for optimizer in optimizers_in(contents.tensors, contents.metadata):
        steps_in: dict[str, list[float]] = defaultdict(list)
        for slots in optimizer.slots.values():
            if (counter := slots.get("step")) and counter.storages:
                file = counter.storages[0].address.file
                steps_in[file] += subject.model.read_scalars(counter) or []
        # A parameter that was frozen for a while lags, but then not all in one file do.
        file_by_step = {
            steps[0]: file
            for file, steps in steps_in.items()
            if len(steps) >= _FEWEST_COUNTERS and len(set(steps)) == 1
        }
        if len(file_by_step) > 1:
            files = [f"{file} is at step {step:,.0f}" for step, file in file_by_step.items()]
            yield Failed(f"its ranks are from different steps: {some_of(files)}")
    yield Passed()
