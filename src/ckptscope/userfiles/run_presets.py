"""The presets of `verify-run`, which say what one speech model's runtime must leave behind."""

from pathlib import Path
from typing import Annotated

import msgspec

from ckptscope.sources.location import confined
from ckptscope.sources.session import Target
from ckptscope.sources.text import read_text
from ckptscope.userfiles.presets import Table, Texts, find_preset, listed, parse_preset

_BUILT_IN = Path(__file__).parent / "built_in/verify_run"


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
    """A whole preset. docs/files.md describes its keys."""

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


def read_run_preset(name: Target) -> RunPreset:
    """Read a preset from its file, or the built-in one of this name."""
    location = find_preset(name, _BUILT_IN)
    return parse_preset(read_text(location).text, RunPreset, location)
