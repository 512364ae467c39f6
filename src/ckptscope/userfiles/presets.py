"""Reads presets: the TOML files of settings for `convert` and `verify-run`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from ckptscope.core.dtypes import DTYPES, Kind
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import did_you_mean
from ckptscope.sources.local import LocalPath
from ckptscope.sources.location import confined
from ckptscope.sources.session import Target
from ckptscope.sources.text import read_text
from ckptscope.userfiles.name_maps import EntryLines, parse_toml
from ckptscope.userfiles.option_values import FLOAT_TARGETS
from ckptscope.userfiles.renames import Renames

_BUILT_IN = Path(__file__).parent / "built_in"
VERSION = 1

Texts = str | list[str]  # one string may stand for a list of it


class Table(msgspec.Struct, forbid_unknown_fields=True, kw_only=True, frozen=True):
    """A TOML table. Its fields are the settings, with their types and defaults."""


_SomePreset = TypeVar("_SomePreset", bound=Table)


class ConvertPreset(Table, kw_only=True, frozen=True):
    """The settings of a conversion. docs/files.md describes them."""

    source: str = ""
    output_dir: str = ""
    output_name: str = "model.safetensors"
    graphs: Texts = []  # required files of a folder, in order
    initializers_only: bool = False
    recover_names: bool = True
    anonymous: Texts = []  # a name with one of these needs an entry in `names`
    layout: Literal["torch", "stored"] = "torch"
    scalars_as_vectors: bool = False
    include: Texts = []
    exclude: Texts = []
    strip_prefix: Texts = []
    dtype: str = ""
    keep_dtype: Texts = []
    dtypes: dict[str, str] = {}
    names: dict[str, Any] = {}
    metadata: dict[str, str] = {}

    def __post_init__(self) -> None:
        for old, new in self.dtypes.items():
            if not _can_cast(old, new):
                raise ValueError(
                    f"dtypes.{old} can't become {new}: a float type becomes a float type, "
                    "and an integer or bool a whole-byte integer"
                )


class ChunkRules(Table, kw_only=True, frozen=True):
    """Where a run writes the numbered chunks of its reply."""

    chunk: str  # a path, with `{round}` and `{n}`

    def __post_init__(self) -> None:
        if self.chunk.count("{n}") != 1 or confined(self.chunk) is None:
            raise ValueError(f"chunk is {self.chunk!r}, and must be a relative path with one {{n}}")


class AudioRules(ChunkRules, kw_only=True, frozen=True):
    """Where a run writes its audio chunks, their format, and the bounds on their length."""

    flag: str  # the file that says that the last chunk is written
    numbers_per_round: int = 0
    channels: Annotated[int, msgspec.Meta(gt=0, lt=256)] = 1
    sample_rate: Annotated[int, msgspec.Meta(gt=0, lt=1 << 22)]
    max_chunks: int
    max_chunk_seconds: float
    max_total_seconds: float


class LogRules(Table, kw_only=True, frozen=True):
    """The text that a run's log must have, and the text that is only reported."""

    markers: Texts = []
    placements: dict[str, Texts] = {}
    observations: dict[str, str] = {}


class RunPreset(Table, kw_only=True, frozen=True):
    """What one speech model's runtime must leave behind. docs/files.md describes its keys."""

    scope: str
    files: Texts
    log: LogRules = msgspec.field(default_factory=LogRules)
    audio: AudioRules
    text: ChunkRules

    def __post_init__(self) -> None:
        names = []
        for alternatives in listed(self.files):
            names += alternatives.split("|")
        if not names or not all(map(confined, names)):
            raise ValueError("files must name files inside the model's folder, by relative paths")

    @property
    def placements(self) -> dict[str, Texts]:
        """The log's text for each placement. A preset that names none allows only the CPU."""
        return self.log.placements or {"cpu": []}


def read_convert_preset(name: Target | None) -> tuple[ConvertPreset, Renames]:
    """Read a conversion preset's settings and its name map. With no name, return the defaults."""
    if name is None:
        return ConvertPreset(), Renames()
    location = _find_preset(name, _BUILT_IN / "convert")
    text = read_text(location).text
    preset = _parse_preset(text, ConvertPreset, location)
    return preset, Renames(preset.names, location, EntryLines(text).line_of)


def read_run_preset(name: Target) -> RunPreset:
    """Read a run preset from its file, or the built-in one of this name."""
    location = _find_preset(name, _BUILT_IN / "verify_run")
    return _parse_preset(read_text(location).text, RunPreset, location)


def listed(texts: Texts) -> list[str]:
    """Return a setting as a list, also where it was written as one string."""
    if isinstance(texts, str):
        return [texts]
    return list(texts)


def _find_preset(name: Target, built_in: Path) -> LocalPath:
    """Return the file of this name, or else the preset of this name in the `built_in` folder."""
    path = os.fspath(name)
    if os.path.isfile(path):
        return LocalPath(path)
    shipped = {file.stem: str(file) for file in built_in.glob("*.toml")}
    if path not in shipped:
        hint = f"name a TOML file, or {' or '.join(shipped)}"
        raise UsageError(f"there is no preset {path}", hint)
    return LocalPath(shipped[path])


def _parse_preset(text: str, kind: type[_SomePreset], where: object) -> _SomePreset:
    """Return the preset that a file's text holds.

    Raises:
        UsageError: The text is not TOML, is of another version, or has a wrong setting.
    """
    settings = parse_toml(text, where)
    version = settings.pop("version", VERSION)
    if type(version) is not int or version != VERSION:  # `true` and 1.0 equal 1 too
        hint = f"write `version = {VERSION}` without quotes, or upgrade ckptscope"
        raise UsageError(f"{where}: version is not {VERSION}", hint)

    for key in settings:
        if key not in kind.__struct_fields__:
            hint = did_you_mean(key, kind.__struct_fields__, "settings")
            raise UsageError(f"{where}: {key} is not a setting", hint)

    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        reason = str(error).replace("`$.", "`")  # msgspec starts a key's path with `$.`
        hint = "correct that setting; docs/files.md lists them"
        raise UsageError(f"{where}: {reason}", hint) from None


def _can_cast(old: str, new: str) -> bool:
    if old not in DTYPES or new not in DTYPES:
        return False
    if DTYPES[old].kind is Kind.FLOAT:
        return new in FLOAT_TARGETS
    if DTYPES[old].kind in (Kind.INT, Kind.UINT, Kind.BOOL):
        return DTYPES[new].kind in (Kind.INT, Kind.UINT) and DTYPES[new].bits >= 8
    return False
