"""What is particular to one speech model and its runtime."""

from pathlib import Path
from typing import NamedTuple

from ckptscope.sources.location import confined
from ckptscope.sources.session import Target
from ckptscope.userfiles.presets import Table, read_preset


class AudioRules(NamedTuple):
    chunk: str
    flag: str
    numbers_per_round: int
    channels: int
    sample_rate: int
    max_chunks: int
    max_chunk_seconds: float
    max_total_seconds: float


class RunPreset(NamedTuple):
    scope: str
    files: list[str]
    markers: list[str]
    placements: dict[str, list[str]]
    observations: dict[str, str]
    audio: AudioRules
    text_chunk: str


def read_run_preset(name: Target) -> RunPreset:
    table = read_preset(name, Path(__file__).parent / "built_in/verify_run")
    log, audio, text = table.table("log"), table.table("audio"), table.table("text")
    placements = log.table("placements")
    preset = RunPreset(
        scope=table.take("scope", str),
        files=table.texts("files"),
        markers=log.texts("markers"),
        placements={key: placements.texts(key) for key in placements.values} or {"cpu": []},
        observations=log.text_table("observations"),
        audio=AudioRules(
            chunk=_template(audio),
            flag=audio.take("flag", str),
            numbers_per_round=audio.take("numbers_per_round", int, 0),
            channels=audio.take("channels", int, 1),
            sample_rate=audio.take("sample_rate", int),
            max_chunks=audio.take("max_chunks", int),
            max_chunk_seconds=audio.take("max_chunk_seconds", float),
            max_total_seconds=audio.take("max_total_seconds", float),
        ),
        text_chunk=_template(text),
    )
    for part in (table, log, audio, text):
        part.finish()
    if not (0 < preset.audio.channels < 256 and 0 < preset.audio.sample_rate < 1 << 22):
        raise audio.mistake("sample_rate", "or channels is impossible", "make both positive")
    if not preset.files or not all(
        confined(name) for names in preset.files for name in names.split("|")
    ):
        raise table.mistake(
            "files", "must name files inside the model's folder", "list relative paths"
        )
    return preset


def _template(table: Table) -> str:
    template = table.take("chunk", str)
    if template.count("{n}") != 1 or confined(template) is None:
        raise table.mistake("chunk", f"is {template!r}", "make it a relative path with one {n}")
    return template.replace("\\", "/")
