"""Declares Keras's format, and recognises its files. The rest is imported when it is needed."""

import re

from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import ConventionName, Format
from ckptscope.formats.keras import HDF5_MAGIC, WEIGHTS, without_output_index
from ckptscope.formats.probe import Probe

_ARCHIVE_MEMBERS = {"metadata.json", "config.json", WEIGHTS}
_VERSION_KEY = b'{"keras_version"'  # starts the metadata, which Keras stores first
_SHARD_MAP = rb'\s*\{.*"weight_map":\s*\{\s*"(/[^"]*)?/vars"'


def _recognises(probe: Probe) -> bool:
    if probe.is_zip:
        if probe.first_zip_member not in _ARCHIVE_MEMBERS:  # which saves reading other indexes
            return False
        return _VERSION_KEY in probe.head or _ARCHIVE_MEMBERS.issubset(probe.zip_names)
    return probe.head.startswith(HDF5_MAGIC) or bool(re.match(_SHARD_MAP, probe.head, re.S))


def _read(probe: Probe, contents: Contents) -> None:
    from ckptscope.formats.keras.reader import read_model

    read_model(probe, contents)


def _name_in_shard(indexed: str) -> str:
    """Return a name from transformers' index without the model's own, as its shards have it."""
    return without_output_index(indexed.partition("/")[2])


FORMAT = Format(
    "keras",
    (".keras", ".h5", ".hdf5", ".weights.json"),
    _recognises,
    _read,
    own_names=r".*\.(keras|weights\.h5)|tf_model.*\.h5",
    is_second_choice=True,
    has_shard_index=True,
    name_for_indexed=_name_in_shard,
    may_compress=True,
    holds_trainer_state=True,
    convention=ConventionName.KERAS,
)
