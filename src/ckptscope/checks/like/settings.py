"""Rules that a release has its base's files, settings, token ids and prompts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ckptscope.checks.like.fixes import fix_for
from ckptscope.checks.like.wording import EXPECTED, HEADING, described
from ckptscope.checks.subject import Subject, shared
from ckptscope.compare.settings.comparing import SettingsComparison, compare_settings
from ckptscope.compare.settings.difference import CODE, SettingDifference, Topic
from ckptscope.compare.settings.model_config import TOKENIZER, ModelConfig, read_model_config
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.layouts.names import CONFIG
from ckptscope.model.tokenizer.tokenizer import Tokenizer


class _Sides(NamedTuple):
    """What a base and its release say of themselves, and how that differs."""

    base: ModelConfig
    release: ModelConfig
    comparison: SettingsComparison


def has_base(subject: Subject) -> bool:
    """Return whether `--like` names a base, so that a skip leaves the verdict `unverified`."""
    return subject.like is not None


@shared
def _sides(subject: Subject) -> _Sides:
    assert subject.like
    base, release = read_model_config(subject.like.model), read_model_config(subject.model)
    if release.is_adapter:  # it is loaded onto the base, and so has all that it doesn't replace
        tokenizers = _with_adapters_own(base.tokenizers, release.tokenizer)
        release = replace(base, tokenizers=tokenizers, unread=release.unread)
    return _Sides(base, release, compare_settings(base, release))


def _with_adapters_own(
    of_base: Mapping[str, Tokenizer], own: Tokenizer | None
) -> Mapping[str, Tokenizer]:
    """Return a base's tokenizers, with an adapter's tokenizer or only its templates in place."""
    if own is None:
        return of_base
    if own.has_vocabulary or "" not in of_base:
        return {"": own}
    return {"": of_base[""].with_templates(own.templates)}


def tokenizer_of(subject: Subject) -> Tokenizer | None:
    """Return the tokenizer that a release is used with, if it has one that can be read."""
    return _sides(subject).release.tokenizer


@rule("like-files", code=CODE, when=has_base, asked=has_base)
def like_files(subject: Subject) -> Iterator[Result]:
    """A release must have each file of its base that a loader reads, or an equivalent of it."""
    assert subject.like
    base, release, _ = _sides(subject)
    for error in (*base.unread.values(), *release.unread.values()):
        yield Skipped(f"all of it {HEADING}, since {error.message}")
    # Such a server answers alike for a file that it lacks.
    for own, other in ((subject.like, subject.checkpoint), (subject.checkpoint, subject.like)):
        for name in list(own.companions.forbidden):
            if name == CONFIG or other.companions.has(name):
                yield Skipped(f"{own.companions.path(name)}, to which the server refuses access")
    yield from _results(subject, Topic.FILES)
    yield Passed("files" if base.files and not release.is_gguf else "", heading=HEADING)


@rule("like-settings", code=CODE, when=has_base, asked=has_base)
def like_settings(subject: Subject) -> Iterator[Result]:
    """A release must have its base's model, generation and preprocessing settings."""
    yield from _results(subject, Topic.SETTINGS)
    base, release, comparison = _sides(subject)
    if CONFIG in release.files and CONFIG not in (*base.files, *base.unread):
        yield Skipped(f"its settings {HEADING}, which has no config")
    compared = comparison.compared
    yield Passed(plural(compared, "setting") if compared else "", heading=HEADING)


@rule("like-tokens", code=CODE, when=has_base, asked=has_base)
def like_tokens(subject: Subject) -> Iterator[Result]:
    """A release must have its base's tokens, and encode some sample texts to the same ids."""
    yield from _results(subject, Topic.TOKENS)
    base, release, _ = _sides(subject)
    have_tokens = _has_tokens(base) and _has_tokens(release)
    yield Passed("token ids" if have_tokens else "", heading=HEADING)


def _has_tokens(model: ModelConfig) -> bool:
    return any(tokenizer.has_vocabulary for tokenizer in model.tokenizers.values())


@rule("like-prompts", code=CODE, when=has_base, asked=has_base)
def like_prompts(subject: Subject) -> Iterator[Result]:
    """A release's chat template must give its base's prompts for plain conversations."""
    yield from _results(subject, Topic.PROMPTS)
    base, release, _ = _sides(subject)
    old, new = (side.tokenizer and side.tokenizer.chat_template for side in (base, release))
    if not (old and new):
        yield Passed()
    elif old == new:
        yield Passed("chat template", heading=HEADING)
    else:
        yield Passed("the prompts of a chat template that is written differently", heading=HEADING)


@rule("expected-settings", code=EXPECTED, when=has_base)
def expected_settings(subject: Subject) -> Iterator[Result]:
    """Changes that come from adding tokens, quantizing or saving again are listed, not failed."""
    by_reason: dict[str, SettingDifference] = {}  # several files may state one setting
    for difference in _sides(subject).comparison.differences:
        if difference.why_expected:
            by_reason.setdefault(difference.why_expected, difference)
    for reason, difference in by_reason.items():
        yield Failed(f"{described(difference)}; {reason}", setting=difference.name)
    yield Passed()


@rule("base-described", when=has_base)
def base_described(subject: Subject) -> Iterator[Result]:
    """A release's tokenizer and settings are compared only where the base has them too."""
    base, release, comparison = _sides(subject)
    had = (*base.files, *base.unread)
    for name in release.files:
        if name.endswith(TOKENIZER) and name not in had:
            yield Skipped(f"its {name} {HEADING}, which has none")
    if gained := comparison.maybe_defaults:
        yield Skipped(f"{some_of(gained)} {HEADING}, which leaves that to a default")
    yield Passed()


def _results(subject: Subject, topic: Topic) -> Iterator[Result]:
    on_topic = [own for own in _sides(subject).comparison.differences if own.topic is topic]
    for difference in on_topic:
        if why := difference.why_unproved:
            reason = f"its {difference.name} {HEADING}, from which it differs, since {why}"
            yield Skipped(reason, setting=difference.name)

    # Up to three files state a special id, and one change of it is reported once.
    by_change: dict[object, list[SettingDifference]] = {}
    for own in on_topic:
        if not (own.why_unproved or own.why_expected):
            key = own.name.rpartition(".")[2]
            change = (key, repr(own.a), repr(own.b)) if key.endswith("_token_id") else own.name
            by_change.setdefault(change, []).append(own)
    for first, *others in by_change.values():
        fix = fix_for([first, *others], subject)
        if others:
            name = first.name.rpartition(".")[2]
            message = f"{described(replace(first, name=name))}, in {1 + len(others)} files"
            yield Failed(message, setting=name, fix=fix)
        else:
            yield Failed(described(first), setting=first.name, fix=fix)
