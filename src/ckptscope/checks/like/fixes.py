"""Builds the commands that give a release back what it has lost of its base."""

from collections.abc import Sequence

from ckptscope.checks import fixes
from ckptscope.checks.subject import Subject
from ckptscope.compare.settings.difference import SettingDifference, Topic
from ckptscope.compare.settings.model_config import ROPE_DEFAULTS
from ckptscope.layouts.names import GENERATION_CONFIG
from ckptscope.model.settings.defaults import with_defaults
from ckptscope.model.tokenizer.encoder import NotRebuiltError
from ckptscope.model.tokenizer.from_gguf import STOP_KEYS, GgufTokenizer
from ckptscope.model.tokenizer.sentencepiece import TokenType

_STOP = "eos_token_id"
_STOP_IN_GENERATION = f"generation_config.{_STOP}"


def fix_for(alike: Sequence[SettingDifference], subject: Subject) -> fixes.Fix:
    """Return the command that undoes one change in all its files, unless it may be deliberate."""
    difference = alike[0]
    base = subject.like and fixes.settings_of(subject.like)
    if not base or subject.checkpoint.composite:
        return None
    if difference.topic is Topic.TOKENS:
        flags = fixes.token_types(_lost_token_types(subject))
        return fixes.edit_settings(subject.checkpoint, *flags) if flags else None
    if stops := next((own for own in alike if own.name == _STOP_IN_GENERATION), None):
        key = _STOP if len(alike) > 1 else stops.name
        return _with_stop_tokens(stops, key, subject)
    if _is_lost(difference, subject):
        flags = ["--from", fixes.as_argument(base), difference.name.partition(".")[0]]
        return fixes.edit_settings(subject.checkpoint, *flags)
    return None


def _is_lost(difference: SettingDifference, subject: Subject) -> bool:
    """Return whether a release lacks a setting, or has only the default that then takes effect."""
    if difference.a is None:
        return False
    if difference.name == "rope_theta":
        return difference.b in (None, ROPE_DEFAULTS["rope_theta"], _default_rope_base(subject))
    if difference.name.partition(".")[0] == "chat_template":
        return difference.b is None and _may_take_templates(subject)
    return False


def _default_rope_base(subject: Subject) -> object:
    """Return the RoPE base that a model's class takes where its config states none."""
    model_type = subject.model.settings.text.model_type
    return with_defaults({"model_type": model_type}).get("rope_theta")


def _may_take_templates(subject: Subject) -> bool:
    """Return whether a release can take all of its base's templates, and lose none of its own."""
    assert subject.like
    base, release = subject.like.model.tokenizer, subject.model.tokenizer
    return release.has_vocabulary and release.templates.items() <= base.templates.items()


def _with_stop_tokens(difference: SettingDifference, key: str, subject: Subject) -> fixes.Fix:
    """Return the command that sets the base's stop tokens, if a release has only some of them."""
    ids, tokenizer = _ids(difference.a), subject.model.tokenizer
    if not set(_ids(difference.b)) < set(ids):
        return None
    if isinstance(tokenizer, GgufTokenizer):
        # The list doesn't say which of them is the EOS that a template writes.
        if len(ids) > len(STOP_KEYS) or (len(ids) > 1 and _STOP not in tokenizer.special_ids):
            return None
        key = _STOP
    elif not subject.model.companions.has(GENERATION_CONFIG):
        key = _STOP
    return fixes.edit_settings(subject.checkpoint, *fixes.setting(key, difference.a))


def _ids(stated: object) -> list[int]:
    listed = stated if isinstance(stated, list) else [stated]
    return [number for number in listed if type(number) is int]


def _lost_token_types(subject: Subject) -> dict[int, TokenType]:
    """Return the type of each token that the base keeps whole, and that a GGUF has as ordinary."""
    assert subject.like
    base, release = subject.like.model.tokenizer, subject.model.tokenizer
    if not (isinstance(release, GgufTokenizer) and release.types):
        return {}
    lost = [
        number
        for text, number in base.whole_tokens.items()
        if release.tokens.get(number) == text
        and text not in release.whole_tokens
        and release.types[number : number + 1] == [TokenType.NORMAL]
    ]
    if isinstance(base, GgufTokenizer):
        special = {own for own, kind in enumerate(base.types) if kind != TokenType.USER_DEFINED}
    else:
        try:
            special = {token["id"] for token in base.document["added_tokens"] if token["special"]}
        except NotRebuiltError:
            return {}
    return {own: TokenType.CONTROL if own in special else TokenType.USER_DEFINED for own in lost}
