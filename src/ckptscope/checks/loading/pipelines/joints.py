"""Compares the sizes that one part of a pipeline takes with those that its other parts give."""

import tomllib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from ckptscope.architectures.configs import Config
from ckptscope.architectures.errors import NotKnownError

# Each model's config, by its component's name. It is None where the tables don't cover it.
Configs = Mapping[str, Config | None]


class Joint(NamedTuple):
    """Where one part takes what others give. `joints.toml` describes the fields."""

    what: str
    takes: str
    given: str

    @property
    def taker(self) -> str:
        """The component that takes it."""
        return _component_of(self.takes)

    @property
    def givers(self) -> list[str]:
        """The components that may give it."""
        names = [_component_of(word) for word in self.given.split() if "." in word]
        return [name for name in dict.fromkeys(names) if name != self.taker]

    def is_in(self, configs: Configs) -> bool:
        """Return whether a pipeline has parts on both of its sides."""
        return self.taker in configs and any(name in configs for name in self.givers)

    def misfit(self, configs: Configs) -> str | None:
        """Return how its two sides differ, in words, or None if they fit.

        Raises:
            NotKnownError: A setting is absent, or is not a whole number.
        """
        *preferred, last = self.takes.split(" or ")
        setting = next((own for own in preferred if _value(own, configs) is not None), last)
        needed = _size(setting, configs)
        sums = [_terms(own, configs) for own in self.given.split(" or ")]
        totals = [sum(_product(term, configs) for term in terms) for terms in sums]
        if needed in totals:
            return None
        return f"{setting} is {needed:,}, and {' + '.join(sums[0])} is {totals[0]:,}"


def joints_of(pipeline_class: str) -> list[Joint]:
    """Return a pipeline's joints. There are none if they aren't known."""
    for name, family in families().items():
        if any(fnmatchcase(pipeline_class, glob) for glob in [name, *family.get("also", ())]):
            return [Joint(**joint) for joint in family["joints"]]
    return []


@cache
def families() -> Mapping[str, Any]:
    """Return the contents of `joints.toml`."""
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def _component_of(setting: str) -> str:
    return setting.partition(".")[0]


def _terms(formula: str, configs: Configs) -> list[str]:
    """Return the terms of a sum, without those of components that the pipeline lacks."""

    def is_present(factor: str) -> bool:
        return factor.isdecimal() or _component_of(factor) in configs

    return [term for term in formula.split(" + ") if all(map(is_present, term.split(" * ")))]


def _product(term: str, configs: Configs) -> int:
    factors = term.split(" * ")
    return prod(int(own) if own.isdecimal() else _size(own, configs) for own in factors)


def _size(setting: str, configs: Configs) -> int:
    value = _value(setting, configs)
    if type(value) is not int:
        raise NotKnownError(f"{setting} is not a whole number")
    return value


def _value(setting: str, configs: Configs) -> object:
    """Return a setting. In a multimodal model, it is the language model's."""
    component, _, key = setting.partition(".")
    config = configs[component]
    if config is None:
        raise NotKnownError(f"the tables don't cover its {component}")
    return config.text.get(key)
