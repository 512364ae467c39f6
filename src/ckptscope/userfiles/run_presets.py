"""What is particular to one speech model and its runtime."""

from pathlib import Path
from typing import Annotated

import msgspec

from ckptscope.sources.location import confined
from ckptscope.sources.session import Target
from ckptscope.userfiles.presets import Table, Texts, listed, read_preset


class ChunkRules(Table, kw_only=True, frozen=True):
    chunk: str  # a path, with `{round}` and `{n}`

    def __post_init__(self) -> None:
        if self.chunk.count("{n}") != 1 or confined(self.chunk) is None:
            raise ValueError(f"chunk is {self.chunk!r}, and must be a relative path with one {{n}}")


class AudioRules(ChunkRules, kw_only=True, frozen=True):
    flag: str
    numbers_per_round: int = 0
    channels: Annotated[int, msgspec.Meta(gt=0, lt=256)] = 1
    sample_rate: Annotated[int, msgspec.Meta(gt=0, lt=1 << 22)]
    max_chunks: int
    max_chunk_seconds: float
    max_total_seconds: float


class LogRules(Table, kw_only=True, frozen=True):
    markers: Texts = []
    placements: dict[str, Texts] = {}
    observations: dict[str, str] = {}


class RunPreset(Table, kw_only=True, frozen=True):
    scope: str
    files: Texts
    log: LogRules = msgspec.field(default_factory=LogRules)
    audio: AudioRules
    text: ChunkRules

    def __post_init__(self) -> None:
        names = [name for alternatives in listed(self.files) for name in alternatives.split("|")]
        if not names or not all(map(confined, names)):
            raise ValueError("files must name files inside the model's folder, by relative paths")

    @property
    def placements(self) -> dict[str, Texts]:
        return self.log.placements or {"cpu": []}


def read_run_preset(name: Target) -> RunPreset:
    return read_preset(name, RunPreset, Path(__file__).parent / "built_in/verify_run")[0]
