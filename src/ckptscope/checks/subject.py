"""What `check`'s rules are given, and how several of them share one piece of work."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, TypeVar

from ckptscope.checks.loading.answer import Answer
from ckptscope.checks.loading.choice import Choice, named_loader
from ckptscope.checks.loading.loaders import Loader
from ckptscope.formats.contents import Contents
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.model import Model
from ckptscope.sources.session import Session

Fact = TypeVar("Fact")


@dataclass(frozen=True, eq=False)
class Subject:
    """One checkpoint under examination, with what was asked.

    Attributes:
        checkpoint: The open checkpoint.
        session: For scans.
        quick: Whether no tensor's values may be read, but those of a few tiny ones.
        base: The model that an adapter must fit.
        asked_loader: The loader that `--for` asks about.
        base_answer: Whether the base loads, if it is one model of transformers or diffusers.
        like: The model that it came from, and that `--like` compares it with.
        facts: What each `shared` function has returned for it.
    """

    checkpoint: Checkpoint
    session: Session
    quick: bool = False
    base: Checkpoint | None = None
    asked_loader: Loader | None = None
    base_answer: Answer | None = None
    like: Checkpoint | None = None
    facts: dict[object, Any] = field(default_factory=dict)

    @cached_property
    def choice(self) -> Choice:
        """The loader that its files name, or else why there is none."""
        return named_loader(self.checkpoint)

    @property
    def loader(self) -> Loader | None:
        """The loader that was asked for, or else that its files name."""
        return self.asked_loader or self.choice.loader

    @property
    def model(self) -> Model:
        """Its weights, settings and convention."""
        return self.checkpoint.model

    @property
    def contents(self) -> Contents:
        """All that its files hold, whatever is selected."""
        return self.checkpoint.contents

    @property
    def path(self) -> str:
        """Its path, as results show it."""
        return self.checkpoint.manifest.path

    @property
    def file_name(self) -> str:
        """The name of its own file, by which a loader would find it."""
        return self.checkpoint.companions.file_name


def is_for_transformers(subject: Subject) -> bool:
    """Return whether transformers is the loader that a checkpoint is checked for."""
    return subject.loader is Loader.TRANSFORMERS


def shared(work: Callable[[Subject], Fact]) -> Callable[[Subject], Fact]:
    """Make a function run once for each subject, however many rules call it."""

    @wraps(work)
    def once(subject: Subject) -> Fact:
        if work not in subject.facts:
            subject.facts[work] = work(subject)
        fact: Fact = subject.facts[work]
        return fact

    return once
