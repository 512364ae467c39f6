"""Declares the TFLite format, and recognises its files. The rest is imported when it is needed."""

from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import ConventionName, Format
from ckptscope.formats.probe import Probe

_MAGIC = b"TFL3"
_MAGIC_START = 4


def _recognises(probe: Probe) -> bool:
    return probe.head.startswith(_MAGIC, _MAGIC_START)


def _read(probe: Probe, contents: Contents) -> None:
    from ckptscope.formats.tflite.reader import read_model

    read_model(probe.source, contents)


FORMAT = Format(
    "tflite",
    (".tflite",),
    _recognises,
    _read,
    is_second_choice=True,
    convention=ConventionName.TFLITE,
)
