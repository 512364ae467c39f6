"""Defines `Request`: all that `convert` was asked to do."""

from dataclasses import dataclass

from ckptscope.commands.convert.sources import Source
from ckptscope.transforms.norms import Folding
from ckptscope.userfiles.presets import ConvertPreset
from ckptscope.userfiles.renames import Renames


@dataclass(frozen=True)
class Request:
    """What `convert` was asked for, with its preset and its map read.

    `shares` has each source's weight in their average, and is None unless they are averaged.
    `chosen_pipeline` is the source that `--config` names, where the sources are pipelines.
    """

    source: str
    shares: tuple[float, ...] | None
    rules: ConvertPreset
    renames: Renames
    preset_names: Renames
    dequantize: bool
    restore_names: bool
    has_given_config: bool
    chosen_pipeline: Source | None
    folding: Folding
    keep_plumbing: bool
    max_shard_size: int | None
    dry_run: bool
    force: bool
    strict: bool

    @property
    def is_mapped(self) -> bool:
        """Whether there is a name map, the user's or a preset's."""
        return bool(self.renames or self.preset_names)
