"""Presets: TOML files that ship with a feature, or that a user wrote."""

import os
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from ckptscope.model.errors import UsageError
from ckptscope.model.words import did_you_mean
from ckptscope.sources.local import LocalPath
from ckptscope.sources.session import Target
from ckptscope.userfiles.text import read_text

Value = TypeVar("Value")

VERSION = 1
_TYPE_NAMES = {str: "a string", int: "a whole number", float: "a number", bool: "true or false"}


class Table:
    """A TOML table whose keys are taken one by one. Any that are left over are mistakes."""

    def __init__(self, values: dict[str, Any], file: str, prefix: str = "") -> None:
        self.values = values
        self.file = file
        self._prefix = prefix
        self._known: list[str] = []

    def take(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """Without a default, the key is required."""
        self._known.append(key)
        value = self.values.get(key, default)
        if value is None:
            raise self.mistake(key, "is missing", "add it")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.mistake(key, f"is {value!r}", f"make it {_TYPE_NAMES.get(kind, 'a table')}")
        return value

    def texts(self, key: str) -> list[str]:
        self._known.append(key)
        value = self.values.get(key, [])
        listed = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in listed):
            raise self.mistake(key, f"is {value!r}", "make it a list of strings")
        return listed

    def table(self, key: str) -> "Table":
        return Table(self.take(key, dict, {}), self.file, f"{self._prefix}{key}.")

    def text_table(self, key: str) -> dict[str, str]:
        table = self.table(key)
        return {name: table.take(name, str) for name in table.values}

    def finish(self) -> None:
        for key in self.values:
            if key not in self._known:
                raise self.mistake(key, "is no setting", did_you_mean(key, self._known, "settings"))

    def mistake(self, key: str, problem: str, hint: str) -> UsageError:
        return UsageError(f"{self.file}: {self._prefix}{key} {problem}", hint)


def read_preset(name: Target, built_in: Path) -> Table:
    """`name` is a file, or else that of one in the `built_in` folder."""
    shipped = {path.stem: str(path) for path in built_in.glob("*.toml")}
    path = os.fspath(name)
    if not os.path.isfile(path) and path not in shipped:
        raise UsageError(
            f"there is no preset {path}", f"name a TOML file, or {' or '.join(shipped)}"
        )
    location = LocalPath(path if os.path.isfile(path) else shipped[path])
    table = Table(parse_toml(read_text(location), path), str(location))
    if table.take("version", int, VERSION) != VERSION:
        raise table.mistake("version", f"is not {VERSION}", "upgrade ckptscope")
    return table


def parse_toml(text: str, where: object) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{where} is not valid TOML: {error}", "correct that line") from None
