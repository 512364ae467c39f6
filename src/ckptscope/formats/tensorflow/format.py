"""Declares TensorFlow's format. A checkpoint's `.index` stands for it, and names its data files."""

from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import ConventionName, Format
from ckptscope.formats.probe import Probe
from ckptscope.formats.tensorflow import INDEX

TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_HEADER_START = b"\0\0"  # the first entry has the empty key


def _recognises(probe: Probe) -> bool:
    """Return whether a file starts as an index does, and ends as a LevelDB table."""
    if not probe.head.startswith(_HEADER_START):
        return False
    end = max(0, probe.source.size - len(TABLE_MAGIC))
    return probe.source.read_some(end, len(TABLE_MAGIC)) == TABLE_MAGIC


def _read(probe: Probe, contents: Contents) -> None:
    from ckptscope.formats.tensorflow.reader import read_checkpoint

    read_checkpoint(probe.source, contents)


FORMAT = Format(
    "tensorflow",
    (INDEX,),
    _recognises,
    _read,
    own_names=r"(.*ckpt(-\d+)?|variables)\.index",
    is_second_choice=True,
    holds_trainer_state=True,
    convention=ConventionName.KERAS,
)
