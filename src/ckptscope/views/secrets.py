"""Masks passwords, tokens and keys in what is made to be sent on: HTML, Markdown and notebooks.

A secret is known by its key, such as `hub_token`, or by its look, such as `hf_` and 34 letters.
"""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, TypeGuard

from ckptscope.core.formatting import without_secrets
from ckptscope.core.manifest import LongArray

MASK = "(hidden)"
_LONGEST_SECRET = 8192  # bounds the search for a closing quote

_LOOKS = (
    r"(?:hf|api_org|gh[pousr]|gsk|r8|npm|sk_live|sk_test)_[A-Za-z0-9]{20,}",
    r"(?:github_pat|wandb_v1|lsv2)_\w{20,}",
    r"(?:sk|glpat|nvapi|pypi|xai|xox[a-z])-(?=[\w-]*[0-9A-Z])[\w-]{20,}",
    r"(?:AKIA|ASIA)[0-9A-Z]{16}",  # AWS
    r"AIza[\w-]{30,}|ya29\.[\w.-]{20,}",  # Google
    r"dapi[0-9a-f]{32}",  # Databricks
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",  # a JSON web token
    r"(?<=[Bb]earer )[\w.~+/=-]{12,}",
    r"(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+",
)
_SECRET_BY_LOOK = re.compile(
    rf"(?<![A-Za-z0-9])(?:{'|'.join(_LOOKS)})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
    re.S | re.ASCII,
)
# In a command line, a repr, an environment, YAML, or JSON that may itself be inside a string.
_KEY_IN_TEXT = re.compile(
    r"""(?<![\w.-])(?:(?P<key>[\w.-]{1,80})\\*["']?[ \t]*[:=][ \t]*|(?P<flag>--[\w.-]{1,80}) +)"""
)
_VALUE_IN_TEXT = re.compile(
    r"""\\*(?P<quote>["'])(?P<quoted>.*?)\\*(?P=quote)|(?P<bare>(?:Basic )?[^\s"',;{}()\[\]\\]+)"""
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_SECRET_WORDS = frozenset(
    {"secret", "secrets", "password", "passwd", "passphrase", "pwd", "credential", "credentials",
     "apikey", "authorization", "cookie", "webhook"}
)  # fmt: skip
_KINDS_OF_KEY = frozenset(
    {"api", "access", "account", "private", "license", "subscription", "encryption", "signing",
     "ssh", "wandb", "comet", "openai", "anthropic", "hf", "aws"}
)  # fmt: skip
_SERVICE_TOKENS = frozenset({"api", "auth", "access", "hf", "hub", "session", "bearer", "refresh"})
# In a model's settings a token is mostly a piece of its vocabulary.
_VOCABULARY_ROLES = frozenset(
    {"bos", "eos", "pad", "padding", "unk", "unknown", "sep", "cls", "mask", "start", "end", "stop",
     "image", "video", "audio", "special", "trigger", "placeholder", "initializer", "class"}
)  # fmt: skip
_VOCABULARY_PIECE = re.compile(r"[<\[].*[>\]]|.{0,5}", re.S)
_RANDOM = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])[A-Za-z0-9+/=-]{20,}")
_NO_VALUE = ("", "none", "null", "true", "false")


def mask_by_look(text: str) -> str:
    """Return the text without whatever looks like a secret, and without the secrets of URLs."""
    return _SECRET_BY_LOOK.sub(MASK, without_secrets(text))


def masked(key: str, value: Any) -> Any:
    """Return a setting's or a metadata entry's value, with every secret in it masked."""
    if isinstance(value, Mapping):
        return {name: masked(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, LongArray):
        return value._replace(first=masked(key, value.first))
    if isinstance(value, list):
        return [
            masked(before if _is_flag(before) else key, item)
            for before, item in pairwise([None, *value])
        ]
    if isinstance(value, str):
        return MASK if _is_secret(key, value) else mask_by_look(_mask_by_key(value))
    is_pin = type(value) is int and _is_named_secret(_words(key)[-1:])
    return MASK if is_pin else value


def _is_flag(item: object) -> TypeGuard[str]:
    """Return whether an item of a list, such as `sys.argv`, is the key of the next."""
    return isinstance(item, str) and item.startswith("--") and "=" not in item


def _mask_by_key(text: str) -> str:
    pieces, position = [], 0
    for found in _KEY_IN_TEXT.finditer(text):
        value = _VALUE_IN_TEXT.match(text, found.end(), found.end() + _LONGEST_SECRET)
        if value is None or found.start() < position:
            continue
        group = "bare" if value["bare"] else "quoted"
        if _is_secret(found["key"] or found["flag"], value[group]):
            pieces += [text[position : value.start(group)], MASK]
            position = value.end(group)
    return "".join(pieces) + text[position:]


def _is_secret(key: str, value: str) -> bool:
    if value.lower() in _NO_VALUE or value.startswith("--"):
        return False
    words = _words(key)
    if _is_named_secret(words):
        return True
    if words[-1:] in (["token"], ["auth"]):
        if _SERVICE_TOKENS.intersection(words[-2:-1]):
            return not value.startswith("<")  # transformers writes <HUB_TOKEN> in its place
        is_of_vocabulary = _VOCABULARY_ROLES.intersection(words[-2:-1])
        return not is_of_vocabulary and _VOCABULARY_PIECE.fullmatch(value) is None
    may_be_secret = not {"key", "keys", "token", "auth"}.isdisjoint(words[-3:])
    return may_be_secret and _RANDOM.fullmatch(value) is not None


def _is_named_secret(words: list[str]) -> bool:
    if not _SECRET_WORDS.isdisjoint(words):
        return True
    return any(kind in _KINDS_OF_KEY and word in ("key", "keys") for kind, word in pairwise(words))


def _words(key: str) -> list[str]:
    """Split a key, whether it is snake_case, camelCase, dotted or a flag."""
    return [word.lower() for word in _WORD.findall(key)]
