"""Builds the commands that give a release back what it has lost of its base."""

from ckptscope.checks import fixes
from ckptscope.checks.subject import Subject
from ckptscope.compare.settings.difference import SettingDifference, Topic
from ckptscope.compare.settings.model_config import ROPE_DEFAULTS
from ckptscope.model.tokenizer.encoder import NotRebuiltError
from ckptscope.model.tokenizer.from_gguf import GgufTokenizer
from ckptscope.model.tokenizer.sentencepiece import TokenType


def fix_for(difference: SettingDifference, subject: Subject) -> fixes.Fix:
    """Return the command that mends a difference, unless that may be meant."""
    base = subject.like and fixes.settings_of(subject.like)
    if not base or subject.checkpoint.composite:
        return None
    if difference.topic is Topic.TOKENS:
        flags = fixes.token_types(_lost_token_types(subject))
        return fixes.edit_settings(subject.checkpoint, *flags) if flags else None
    if _is_lost(difference, subject):
        flags = ["--from", fixes.as_argument(base), difference.name]
        return fixes.edit_settings(subject.checkpoint, *flags)
    return None


def _is_lost(difference: SettingDifference, subject: Subject) -> bool:
    """Return whether a release lacks a setting, or has only the default that then takes effect."""
    if difference.a is None:
        return False
    if difference.name == "chat_template":
        return difference.b is None and subject.model.tokenizer.has_vocabulary
    if difference.name == "rope_theta":
        return difference.b in (None, ROPE_DEFAULTS["rope_theta"])
    return difference.name == "generation_config.eos_token_id" and difference.b is None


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
