"""Reads a Keras file of any kind: an archive, a map of shards, or one HDF5 file."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath

from ckptscope.core.errors import DamageError, NotFoundError, damage, malformed
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import clip, natural_order, plural, some_of
from ckptscope.formats.contents import Contents, checksums_of
from ckptscope.formats.jsontext import bounded, json_object
from ckptscope.formats.keras import HDF5_MAGIC, WEIGHTS, legacy
from ckptscope.formats.keras.config import ModelConfig
from ckptscope.formats.keras.hdf5 import Group, Hdf5File
from ckptscope.formats.keras.numbered import VARIABLES, Layers
from ckptscope.formats.lookalikes import stand_in
from ckptscope.formats.probe import Probe
from ckptscope.sources.base import Source
from ckptscope.sources.zip import Entry, open_header, open_member

_CONFIG = "config.json"
_LEGACY_METADATA = ("keras_version", "backend")


def read_model(probe: Probe, contents: Contents) -> None:
    """List a model's variables, and report the code in its config."""
    if probe.is_zip:
        _read_archive(probe, contents)
    elif probe.head.startswith(HDF5_MAGIC):
        _read_weights(probe.source, _config_beside(probe.source, contents), contents)
    else:
        _read_shards(probe.source, _config_beside(probe.source, contents), contents)


def _read_archive(probe: Probe, contents: Contents) -> None:
    source = probe.source
    entries, is_whole = probe.zip
    by_name = {entry.name: entry for entry in entries}  # Keras takes the last of a repeated name
    contents.details["container"] = "zip"
    contents.checksums.append(partial(checksums_of, source, entries))
    with contents.surviving_damage():
        _read_members(source, by_name, contents)
    if not is_whole:  # which explains whatever else is wrong
        contents.findings = [item for item in contents.findings if not item.is_damage]
        contents.partial = True
        contents.report_cut(source, source.size + 1, exact=False)


def _read_members(archive: Source, entries: Mapping[str, Entry], contents: Contents) -> None:
    def entry_of(name: str) -> Entry:
        if name not in entries:
            message = f"{archive} is a Keras archive with no {name}"
            raise damage("missing-file", message, "save it again, with weights_format='h5'")
        return entries[name]

    metadata = open_header(archive, entry_of("metadata.json"))
    contents.metadata |= bounded(json_object(metadata.read_all(), metadata), metadata)
    config_file = open_header(archive, entry_of(_CONFIG))
    config = ModelConfig(config_file.read_all(), config_file)
    config.describe(contents)
    weights = open_member(archive, entry_of(WEIGHTS))
    contents.keep(weights)
    _read_weights(weights, config, contents)


def _config_beside(source: Source, contents: Contents) -> ModelConfig:
    """Return the config of a model that was saved as a folder, and report its code."""
    if PurePath(source.address.file).stem == PurePath(WEIGHTS).stem:
        with suppress(NotFoundError):
            file = contents.open_sibling(_CONFIG)
            config = ModelConfig(file.read_all(), file)
            config.describe(contents)
            return config
    return ModelConfig()


def _read_weights(source: Source, config: ModelConfig, contents: Contents) -> None:
    walk = _Walk(source, contents)
    if not walk.take(1):
        walk.report()
        return
    (root,) = walk.groups
    if legacy.is_legacy(root):
        _describe_legacy(root, source, contents)
        is_whole = walk.take()
        legacy.add_weights(walk.groups, contents, is_whole)
    elif VARIABLES in root.subgroups:
        walk.take()
        layers = Layers()
        layers.take(walk.groups)
        layers.add_to(contents, config)
    else:  # it may be a large data set, so no more of it is walked
        contents.format = None
        message = f"{source} is an HDF5 file, but not a complete Keras model"
        raise damage("unknown-format", message, "if it is a shard, put its .weights.json beside it")
    walk.report()


class _Walk:
    """The groups of an HDF5 file, as far as damage lets them be read."""

    def __init__(self, source: Source, contents: Contents) -> None:
        self.groups: list[Group] = []
        self._file = Hdf5File(source, contents)
        self._unread = self._file.groups()
        self._contents = contents
        self._fault: Finding | None = None

    def take(self, most: int | None = None) -> bool:
        """Read some more groups, or all. Return whether that met no damage."""
        try:
            self.groups.extend(islice(self._unread, most))
        except DamageError as error:
            self._fault = error.finding
            self._contents.partial = True
        return self._fault is None

    def report(self) -> None:
        """Report any damage. Call it once the tensors are listed, since a cut names those."""
        is_cut = self._file.stated_size > self._file.source.size
        if is_cut:
            self._contents.report_cut(self._file.source, self._file.stated_size)
        if self._fault and (self._fault.code == "unsafe-path" or not is_cut):
            self._contents.findings.append(self._fault)


def _describe_legacy(root: Group, source: Source, contents: Contents) -> None:
    contents.details["container"] = "legacy HDF5"
    attributes = root.attributes
    contents.metadata |= {key: attributes[key] for key in _LEGACY_METADATA if key in attributes}
    for key in ("training_config", "model_config"):  # a loss may be a lambda too
        if isinstance(text := attributes.get(key), str):
            ModelConfig(text.encode(), f"{source} ({key})").describe(contents)


def _read_shards(source: Source, config: ModelConfig, contents: Contents) -> None:
    """Read the shards that a `.weights.json` lists. A layer's variables may lie in several."""
    layers_by_shard = _layers_by_shard(source)
    contents.details["shards"] = len(layers_by_shard)
    layers = Layers()
    missing = []
    for name in sorted(layers_by_shard, key=natural_order):
        with contents.surviving_damage():
            try:
                shard = contents.open_sibling(name)
            except NotFoundError:
                missing.append(name)
                continue
            _read_shard(shard, layers_by_shard[name], layers, contents)
    layers.add_to(contents, config)
    if missing:
        contents.partial = True
        lost = f"{len(missing):,} of {plural(len(layers_by_shard), 'shard')}"
        contents.report("missing-shard", f"{source} lacks {lost}: {some_of(missing)}")


def _layers_by_shard(source: Source) -> dict[str, list[str]]:
    weight_map = json_object(source.read_all(), source).get("weight_map")
    if not isinstance(weight_map, dict):
        raise malformed(source, "it has no weight_map from layers to files")
    listed: dict[str, list[str]] = {}
    for layer, files in weight_map.items():
        for file in files if isinstance(files, list) else [files]:
            listed.setdefault(str(file), []).append(layer)
    return listed


def _read_shard(shard: Source, expected: list[str], layers: Layers, contents: Contents) -> None:
    if shard.read_some(0, len(HDF5_MAGIC)) != HDF5_MAGIC:
        if found := stand_in(shard):
            raise found.error(shard)
        raise malformed(shard, "it is not an HDF5 file")
    contents.keep(shard)
    walk = _Walk(shard, contents)
    is_whole = walk.take()
    layers.take(walk.groups)
    walk.report()
    held = {"/" + "/".join(group.path) for group in walk.groups if group.datasets}
    if is_whole and (absent := [layer for layer in expected if layer not in held]):
        message = f"{shard} lacks the variables of {clip(some_of(absent))}, which its map lists"
        raise damage("missing-shard", message, "take the map and the shards from one save")
