"""Declares Flax's format, and recognises its files. The rest is imported when it is needed."""

import re

from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import ConventionName, Format
from ckptscope.formats.probe import Probe

# A map that isn't empty, and then a string as its first key.
_START = rb"([\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9]"


def _recognises(probe: Probe) -> bool:
    """Return whether a map leads to one of Flax's arrays. MessagePack has no magic."""
    if not re.match(_START, probe.head, re.S):
        return False
    from ckptscope.formats.flax.reader import holds_arrays

    return holds_arrays(probe.source)


def _read(probe: Probe, contents: Contents) -> None:
    from ckptscope.formats.flax.reader import read_tree

    read_tree(probe.source, contents)


FORMAT = Format(
    "flax",
    (".msgpack",),
    _recognises,
    _read,
    own_names=r"flax_model.*\.msgpack|.*_flax_model\.msgpack",
    is_second_choice=True,
    has_shard_index=True,
    name_for_indexed=lambda name: name.replace("/", "."),
    holds_trainer_state=True,
    convention=ConventionName.FLAX,
)
