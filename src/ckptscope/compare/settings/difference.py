"""Defines how two models differ in anything but their weights."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from ckptscope.core.documents import Json, plain

CODE = "differs-from-base"
_ROPE_TABLES = ("rope_scaling", "rope_parameters")  # in which a config has the `rope_` settings


class Topic(StrEnum):
    """What a difference is about. Each is the id of the rule with which `check --like` finds it."""

    FILES = "like-files"
    SETTINGS = "like-settings"
    TOKENS = "like-tokens"
    PROMPTS = "like-prompts"


class Example(NamedTuple):
    """One input, and what each side makes of it, all in words."""

    given: str
    a: str
    b: str

    @property
    def line(self) -> str:
        """It as one line, from the first side to the second."""
        return f"{self.given}: {self.a} → {self.b}"


@dataclass(frozen=True)
class SettingDifference:
    """A setting with its value on each side. That is None on a side that lacks it.

    Attributes:
        name: The setting's, or the lost file's.
        a: Its value in the first model.
        b: In the second.
        lines: For a text or a list, the places where the two differ.
        topic: What it is about.
        example: The shortest input that shows it.
        why_expected: Why a release may differ from its base in this way, as a clause.
        why_unproved: Why it isn't known to change what the model is fed, as a clause.
        is_allowed: Whether `--allow` accepts it.
    """

    name: str
    a: Any
    b: Any
    lines: list[str] = field(default_factory=list)
    topic: Topic = Topic.SETTINGS
    example: Example | None = None
    why_expected: str = ""
    why_unproved: str = ""
    is_allowed: bool = False

    def is_among(self, names: Collection[str]) -> bool:
        """Return whether a user named it: by its setting, or as `check --like` would report it."""
        return is_named(self.name, names) or self.topic in names or CODE in names

    def to_json(self) -> Json:
        """Return it as JSON."""
        return {
            **plain({"name": self.name, "a": self.a, "b": self.b, "lines": self.lines}, whole=True),
            "example": self.example and self.example._asdict(),
            "why_expected": self.why_expected or None,
            "allowed": self.is_allowed,
        }


def is_named(setting: str, names: Collection[str]) -> bool:
    """Return whether a setting is among those that a user named.

    `eos_token_id` also names `generation_config.eos_token_id`, and so does `generation_config`.
    """
    parts = setting.split(".")
    spellings = {setting, parts[0], parts[-1]}
    if parts[-1].startswith("rope_") or parts[-1] == "original_max_position_embeddings":
        spellings.update(_ROPE_TABLES)
    return bool(setting) and not spellings.isdisjoint(names)
