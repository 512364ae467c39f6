"""The keywords that every function which reads tensors accepts."""

from collections.abc import Sequence
from typing import TypedDict

from ckptscope.sources.session import Session


class Options(TypedDict, total=False):
    state_key: str | None  # the entry that holds the weights; a dotted path is allowed
    all: bool  # every tensor, under its path from the file's root
    include: Sequence[str]  # globs
    exclude: Sequence[str]
    trust_config: bool  # lets an mmpretrain config run its code
    session: Session


def session_of(options: Options) -> Session:
    return options.setdefault("session", Session())


def globs_of(value: Sequence[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())
