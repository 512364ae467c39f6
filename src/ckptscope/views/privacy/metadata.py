"""Walks through metadata and settings, taking the secrets and folders out of each value."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptscope.core.manifest import LongArray
from ckptscope.views.privacy.folders import hide_folders
from ckptscope.views.privacy.keys import joined_key
from ckptscope.views.privacy.secrets import mask_secrets

Entry = tuple[str, Any]

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_NAME = re.compile(r"[\w.-]{1,80}")


def censor_value(key: str, value: Any) -> Any:
    """Return the value of a setting or of a metadata entry, as it may be sent on."""
    key = joined_key("", key)
    if isinstance(value, Mapping):
        return dict(censor_entries(list(value.items()), key))
    if isinstance(value, LongArray):
        return LongArray(value.type, value.length, censor_value(key, value.first))
    if isinstance(value, list):
        return list(map(censor_value, _keys_of_items(key, value), value))
    value = mask_secrets(key, value)
    if isinstance(value, str):
        return hide_folders(key, value)
    return value


def censor_entries(entries: Sequence[Entry], parent: str = "") -> list[Entry]:
    """Return keys and their values as they may be sent on. A key may be a path too."""
    values = dict(entries)
    censored = []
    for name, value in entries:
        key = joined_key(parent, _stated_name(str(name), values))
        censored.append((censor_value("", name), censor_value(key, value)))
    return censored


def _stated_name(name: str, values: Mapping[str, Any]) -> str:
    """Return an entry's name; or in `{"name": "HF_TOKEN", "value": ...}`, the one beside it."""
    prefix = name.removesuffix("value")
    if prefix == name:
        return name
    for sibling in ("name", "key"):
        stated = values.get(prefix + sibling)
        if isinstance(stated, str):
            return prefix + stated
    return name


def _keys_of_items(key: str, items: list[Any]) -> Iterator[str]:
    """Yield the key of each item of a list, which may be a key and its value, or a command."""
    if _is_key_and_value(key, items):
        yield key
        yield joined_key(key, items[0])
        return
    if any(_matches(_FLAG, item) for item in items):
        key += ".command"
    previous = None
    awaits_login_key = False
    for item in items:
        if awaits_login_key and isinstance(item, str) and not item.startswith(("-", "http")):
            awaits_login_key = False
            yield "login"
        elif _matches(_FLAG, previous):
            yield f"{key}.{previous}"
        else:
            yield key
        if item == "login" and str(previous).endswith("wandb"):
            awaits_login_key = True
        previous = item


def _is_key_and_value(key: str, items: list[Any]) -> bool:
    """Return whether a list is such a pair. Two secrets are not."""
    if len(items) != 2 or not _matches(_NAME, items[0]):
        return False
    return bool(mask_secrets(key, items[0]) == items[0])


def _matches(pattern: re.Pattern[str], item: object) -> bool:
    return isinstance(item, str) and pattern.fullmatch(item) is not None
