"""Looks up the classes that a pipeline's index names, among those of diffusers."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ckptscope.layouts.pipelines import Pipeline

CLASSES = Path(__file__).with_name("classes.json")  # by scripts/make_pipeline_classes.py


class Signature(NamedTuple):
    """The names of the components that a pipeline's class takes."""

    required: list[str]
    optional: list[str]


def release() -> str:
    """Return the release that these classes are from, such as `diffusers 0.43`."""
    return str(_facts()["release"])


def signature_of(class_name: str) -> Signature | None:
    """Return the components that a pipeline takes, or None if that release has no such class."""
    lists = _facts()["pipelines"].get(class_name)
    return Signature(*lists) if lists else None


def components_taken(pipeline: Pipeline) -> list[str]:
    """Return the components in a pipeline's index that its class takes. It ignores any others."""
    signature = signature_of(pipeline.class_name)
    names = [*signature.required, *signature.optional] if signature else pipeline.classes
    return [name for name in pipeline.classes if name in names]


def is_tokenizer(class_name: str) -> bool:
    """Return whether transformers has such a tokenizer. It takes an older `Fast` name too."""
    return class_name.removesuffix("Fast") in _facts()["tokenizers"]


def is_scheduler(class_name: str) -> bool:
    """Return whether that release has such a scheduler."""
    return class_name in _facts()["schedulers"]


@cache
def _facts() -> Mapping[str, Any]:
    facts: Mapping[str, Any] = json.loads(CLASSES.read_text("utf-8"))
    return facts
