"""Masks passwords, tokens and keys.

A secret is known by its key, such as `hub_token`, or by its look, such as `hf_` and 34 letters.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

from ckptscope.core.formatting import without_secrets
from ckptscope.views.privacy.keys import Extent, keyed_values, replace_extents

MASK = "(hidden)"

_LOOKS = (
    r"(?:hf|api_org|gh[pousr]|gsk|r8|npm|sk_live|sk_test)_[A-Za-z0-9]{20,}",
    r"(?:github_pat|wandb_v1|lsv2)_\w{20,}",
    r"(?:sk|glpat|nvapi|pypi|xai|xox[a-z])-(?=[\w-]*[0-9A-Z])[\w-]{20,}",
    r"(?:AKIA|ASIA)[0-9A-Z]{16}",  # AWS
    r"AIza[\w-]{30,}|ya29\.[\w.-]{20,}",  # Google
    r"dapi[0-9a-f]{32}",  # Databricks
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",  # a JSON web token
    r"(?<=[Bb]earer )[\w.~+/=-]{12,}",
    r"(?:(?<= -u )|(?<= --user ))[\w.@-]{2,}:[^\s/\\]\S*",  # curl's name and password
    r"bot\d{5,}:[\w-]{20,}|\d{8,10}:AA[\w-]{30,}",  # Telegram, in a URL or alone
    # The webhooks of Slack, Discord, Teams and Feishu.
    r"(?:(?<=hooks\.slack\.com/)|(?<=/api/webhooks/)|(?<=/webhookb2/)|(?<=/bot/v2/hook/))\S+",
)
_START_OF_A_WORD = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"
_SECRET_BY_LOOK = re.compile(
    rf"{_START_OF_A_WORD}(?:{'|'.join(_LOOKS)})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
    re.DOTALL | re.ASCII,
)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_RUN_TOGETHER = re.compile(
    r"(.{2,}?)(keys?|tokens?|pat|secret|password|passwd|pass|pwd|credentials?|api|access|auth|id)"
)

_SECRET_WORDS = frozenset(
    {"secret", "secrets", "password", "passwords", "passwd", "passphrase", "pwd", "credential",
     "credentials", "creds", "authorization", "cookie", "webhook"}
)  # fmt: skip
# After one of these, both `key` and `token` name a secret.
_SERVICES = frozenset(
    {"api", "access", "auth", "login", "private", "wandb", "comet", "neptune", "mlflow", "clearml",
     "kaggle", "hf", "huggingface", "github", "gitlab", "slack", "openai", "anthropic", "gemini",
     "aws", "azure", "gcp"}
)  # fmt: skip
_KINDS_OF_KEY = _SERVICES | {"account", "license", "subscription", "encryption", "signing", "ssh"}
_KINDS_OF_TOKEN = _SERVICES | {"hub", "git", "gh", "telegram", "session", "bearer", "refresh"}
# In a model's settings a token is mostly a piece of its vocabulary, and a pass is over data.
_VOCABULARY_ROLES = frozenset(
    {"bos", "eos", "pad", "padding", "unk", "unknown", "sep", "cls", "mask", "start", "end", "stop",
     "image", "video", "audio", "special", "trigger", "placeholder", "initializer", "class"}
)  # fmt: skip
_KINDS_OF_PASS = frozenset(
    {"forward", "backward", "first", "second", "last", "one", "two", "single", "multi", "per",
     "num", "max", "low", "high", "band", "all", "by", "com", "sur", "optimization", "render"}
)  # fmt: skip

_VOCABULARY_PIECE = re.compile(r"[<\[].*[>\]]|.{0,5}|[0-9]{6,9}", re.DOTALL)  # or a count of them
_SMALL_NUMBER = re.compile(r"[0-9]{1,3}")
_RANDOM = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])[A-Za-z0-9+/=-]{20,}")
_COUNT = re.compile(r"[0-9][0-9_.,]{0,14}[kKMB]?")
_ONE_LONG_WORD = re.compile(r"[\w-]{12,}")
_NO_VALUE = ("", "none", "null", "true", "false", "{}", "[]")


def mask_by_look(text: str) -> str:
    """Return the text without whatever looks like a secret, and without the secrets of URLs."""
    return _SECRET_BY_LOOK.sub(MASK, without_secrets(text))


def mask_secrets(key: str, value: Any) -> Any:
    """Return a string or a number from metadata, with every secret in it masked."""
    if isinstance(value, str):
        if _is_secret(key, value):
            return MASK
        return mask_by_look(replace_extents(value, _secrets_within(key, value), MASK))
    if type(value) is int and _is_pin(key, value):
        return MASK
    return value


def _secrets_within(key: str, text: str) -> Iterator[Extent]:
    """Yield where the text has a value that its own key shows to be a secret."""
    searched_to = 0  # so that a list within a list is searched once
    for found in keyed_values(key, text):
        words = _words(found.key)
        if not found.is_nested or _names_a_secret(words) or _names_service_tokens(words):
            extents = [(found.start, found.end)]
        elif words[-1:] == ("tokens",):  # the items of a list have no keys of their own
            items = _ONE_LONG_WORD.finditer(text, max(found.start, searched_to), found.end)
            extents = [item.span() for item in items]
            searched_to = max(searched_to, found.end)
        else:
            continue  # each value in it is judged in its turn
        for start, end in extents:
            if _is_secret(found.key, text[start:end]):
                yield start, end


def _is_secret(key: str, value: str) -> bool:
    if value.lower() in _NO_VALUE or value.startswith("--"):
        return False
    words = _words(key)
    if _names_a_secret(words):
        return True
    if _names_a_service_token(words):
        return not value.startswith("<")  # transformers writes <HUB_TOKEN> in its place
    if _names_service_tokens(words):
        return _COUNT.fullmatch(value) is None  # of those that a language model's API was sent
    if words[-1:] in (("pat",), ("pats",)):
        return _is_personal_access_token(value)
    if words[-1:] == ("tokens",):
        return _VOCABULARY_ROLES.isdisjoint(words) and _RANDOM.fullmatch(value) is not None
    if _names_a_short_password(words):
        return _SMALL_NUMBER.fullmatch(value) is None
    if words[-1:] in (("token",), ("auth",)):
        is_of_vocabulary = not _VOCABULARY_ROLES.isdisjoint(words[-2:-1])
        return not is_of_vocabulary and _VOCABULARY_PIECE.fullmatch(value) is None
    may_be_secret = not {"key", "keys", "token", "pat", "auth"}.isdisjoint(words[-3:])
    return may_be_secret and _RANDOM.fullmatch(value) is not None


def _is_personal_access_token(value: str) -> bool:
    """Return whether a `pat` is one. The word is also short for a pattern, and for patience."""
    return _ONE_LONG_WORD.fullmatch(value) is not None and any(map(str.isdigit, value))


def _is_pin(key: str, number: int) -> bool:
    """Return whether a number is a password. Only the key's last word counts: not `secret_size`."""
    words = _words(key)
    if _names_a_short_password(words):
        return number >= 1000
    return _names_a_secret(words[-1:])


def _names_a_secret(words: tuple[str, ...]) -> bool:
    """Return whether a key of these words holds a secret, whatever its value is."""
    if not _SECRET_WORDS.isdisjoint(words) or words[-1:] == ("login",):
        return True
    return any(kind in _KINDS_OF_KEY and word in ("key", "keys") for kind, word in pairwise(words))


def _names_a_service_token(words: tuple[str, ...]) -> bool:
    if len(words) < 2:
        return False
    return words[-2] in _KINDS_OF_TOKEN and words[-1] in ("token", "pat", "auth")


def _names_service_tokens(words: tuple[str, ...]) -> bool:
    """Return whether a key is like `hub_tokens` or lies under one, and is not like `max_tokens`."""
    pairs = pairwise(words)
    return any(kind in _KINDS_OF_TOKEN and word in ("tokens", "pats") for kind, word in pairs)


def _names_a_short_password(words: tuple[str, ...]) -> bool:
    """Return whether a key is like `db_pass`, and not like `forward_pass`."""
    return words[-1:] in (("pass",), ("pw",)) and _KINDS_OF_PASS.isdisjoint(words[-2:-1])


@lru_cache(maxsize=64)  # each item of a list has the same key
def _words(key: str) -> tuple[str, ...]:
    """Split a key, whether it is snake_case, camelCase, dotted, a flag or run together."""
    return tuple(part for word in _WORD.findall(key) for part in _split_word(word.lower()))


def _split_word(word: str) -> list[str]:
    """Split the endings that matter here off a word, as `wandbapikey` into its three."""
    endings: list[str] = []
    while len(endings) < 3 and (parts := _RUN_TOGETHER.fullmatch(word)):
        word = parts[1]
        endings.insert(0, parts[2])
    return [word, *endings]
