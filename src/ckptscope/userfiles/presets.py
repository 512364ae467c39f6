"""Presets: TOML files that ship with a feature, or that a user wrote."""

import os
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import did_you_mean
from ckptscope.sources.local import LocalPath
from ckptscope.sources.session import Target
from ckptscope.sources.text import read_text

VERSION = 1

Texts = str | list[str]  # one string may stand for a list of it


class Table(msgspec.Struct, forbid_unknown_fields=True, kw_only=True, frozen=True):
    """A TOML table. Its fields are the settings, with their types and defaults."""


SomePreset = TypeVar("SomePreset", bound=Table)


def read_preset(name: Target, kind: type[SomePreset], built_in: Path) -> tuple[SomePreset, str]:
    """The preset, and its file. `name` is a file, or else that of one in the `built_in` folder."""
    shipped = {path.stem: str(path) for path in built_in.glob("*.toml")}
    path = os.fspath(name)
    if not os.path.isfile(path) and path not in shipped:
        raise UsageError(
            f"there is no preset {path}", f"name a TOML file, or {' or '.join(shipped)}"
        )
    location = LocalPath(path if os.path.isfile(path) else shipped[path])
    settings = parse_toml(read_text(location).text, path)
    version = settings.pop("version", VERSION)
    if type(version) is not int or version != VERSION:
        raise UsageError(
            f"{location}: version is not {VERSION}",
            f"write `version = {VERSION}` without quotes, or upgrade ckptscope",
        )
    for key in settings.keys() - set(kind.__struct_fields__):
        raise UsageError(
            f"{location}: {key} is no setting",
            did_you_mean(key, kind.__struct_fields__, "settings"),
        )
    try:
        return msgspec.convert(settings, kind), str(location)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"{location}: {error}".replace("`$.", "`"),
            "correct that setting; docs/files.md lists them",
        ) from None


def listed(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def parse_toml(text: str, where: object) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{where} is not valid TOML: {error}", "correct that line") from None
