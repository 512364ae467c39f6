"""Says which of a model's tensors its class ties, and whether those are its head and embedding."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ckptscope.architectures.architecture import Architecture
from ckptscope.model.classes import built

# The Auto classes that give a model with a head that scores each token.
_WITH_HEAD = (
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
)


class TiedHead(NamedTuple):
    """An output head and the embedding that it is tied to, under the names of the modules."""

    head: str
    embedding: str


def tied_heads(architecture: Architecture) -> Iterator[TiedHead]:
    """Yield each of a model's ties between a linear layer and a table, whichever way it goes."""
    tensors = architecture.tensors
    for copy, original in architecture.ties.items():
        is_linear = [tensors[name].layer == "Linear" for name in (copy, original)]
        is_matrix = len(tensors[copy].shape or ()) == 2
        if is_matrix and is_linear == [True, False]:
            yield TiedHead(copy, original)
        elif is_matrix and is_linear == [False, True]:
            yield TiedHead(original, copy)


def with_head(architecture: Architecture) -> Architecture | None:
    """Return a model with its output head, though it may have been saved without one.

    That is the model itself if it ties a head, or else the one of its type that has a head.
    """
    if any(tied_heads(architecture)):
        return architecture
    config = architecture.config
    class_name = next(filter(None, map(config.auto_class, _WITH_HEAD)), None)
    if class_name == architecture.class_name:
        return architecture
    return built(config, class_name) if class_name else None


def tied_groups(architecture: Architecture, leave_head: bool) -> list[list[str]]:
    """Return each set of a model's tensors that are one, with the original first.

    Args:
        architecture: The model.
        leave_head: Whether the output head is a tensor of its own, whatever the class says.
    """
    copies: dict[str, list[str]] = defaultdict(list)
    for copy, original in architecture.ties.items():
        copies[original].append(copy)
    apart = {tie.head for tie in tied_heads(architecture)} if leave_head else set()
    groups = ([original, *own] for original, own in copies.items())
    return [[name for name in group if name not in apart] for group in groups]
