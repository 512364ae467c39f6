"""Find and parse presets: TOML files of settings, built in or written by a user."""

import os
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import did_you_mean
from ckptscope.sources.local import LocalPath
from ckptscope.sources.session import Target

VERSION = 1

Texts = str | list[str]  # one string may stand for a list of it


class Table(msgspec.Struct, forbid_unknown_fields=True, kw_only=True, frozen=True):
    """A TOML table. Its fields are the settings, with their types and defaults."""


SomePreset = TypeVar("SomePreset", bound=Table)


def find_preset(name: Target, built_in: Path) -> LocalPath:
    """Return the file of this name, or else the preset of this name in the `built_in` folder."""
    path = os.fspath(name)
    if os.path.isfile(path):
        return LocalPath(path)
    shipped = {file.stem: str(file) for file in built_in.glob("*.toml")}
    if path not in shipped:
        hint = f"name a TOML file, or {' or '.join(shipped)}"
        raise UsageError(f"there is no preset {path}", hint)
    return LocalPath(shipped[path])


def parse_preset(text: str, kind: type[SomePreset], where: object) -> SomePreset:
    """Return the preset that a file's text holds.

    Raises:
        UsageError: The text is no TOML, is of another version, or has a wrong setting.
    """
    settings = parse_toml(text, where)
    version = settings.pop("version", VERSION)
    if type(version) is not int or version != VERSION:  # `true` and 1.0 equal 1 too
        hint = f"write `version = {VERSION}` without quotes, or upgrade ckptscope"
        raise UsageError(f"{where}: version is not {VERSION}", hint)

    for key in settings:
        if key not in kind.__struct_fields__:
            hint = did_you_mean(key, kind.__struct_fields__, "settings")
            raise UsageError(f"{where}: {key} is no setting", hint)

    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        reason = str(error).replace("`$.", "`")  # msgspec starts a key's path with `$.`
        hint = "correct that setting; docs/files.md lists them"
        raise UsageError(f"{where}: {reason}", hint) from None


def parse_toml(text: str, where: object) -> dict[str, Any]:
    """Return the table that some TOML text holds, or raise UsageError."""
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{where} is not valid TOML: {error}", "correct that line") from None


def listed(texts: Texts) -> list[str]:
    """Return a setting as a list, also where it was written as one string."""
    if isinstance(texts, str):
        return [texts]
    return list(texts)
