"""Declares Orbax's format. A checkpoint is a folder, represented by its `_METADATA`."""

import re

from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import ConventionName, Format
from ckptscope.formats.probe import Probe

METADATA = "_METADATA"
UNFINISHED = ".orbax-checkpoint-tmp"  # in the name of a save's folder, until all is written


def _recognises(probe: Probe) -> bool:
    return re.match(rb'\s*\{\s*"tree_metadata"', probe.head) is not None


def _read(probe: Probe, contents: Contents) -> None:
    from ckptscope.formats.orbax.reader import read_checkpoint

    read_checkpoint(probe.source, contents)


FORMAT = Format(
    "orbax",
    recognises=_recognises,
    read=_read,
    may_compress=True,
    holds_trainer_state=True,
    convention=ConventionName.FLAX,
)
