"""Reads a checkpoint's metadata, for the command `meta`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Unpack

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import LONGEST_LIST, Json, document, plain
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import did_you_mean, plural
from ckptscope.core.manifest import Manifest
from ckptscope.core.showing import viewable
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.opening import open_model
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.loading.targets import locate
from ckptscope.sources.location import PathKind
from ckptscope.sources.session import Target

_ABSENT = object()  # None is a value that metadata may have
_HYPER_PARAMETERS = ("hyper_parameters", "hparams", "datamodule_hyper_parameters")


@viewable
class Metadata(NamedTuple):
    """The result of `meta`.

    Attributes:
        manifest: The checkpoint's tensors and its own metadata.
        key: The key that was asked for, if one was.
        value: The whole value of that key.
        config: The model's config, where the target is a folder and no key was asked for.
    """

    manifest: Manifest
    key: str | None = None
    value: Any = None
    config: Mapping[str, Any] = {}

    @property
    def entries(self) -> list[tuple[str, Any]]:
        """Each leaf under its dotted key: hyper-parameters first, and a trainer's loops as one."""
        metadata = _with_short_callback_keys(self.manifest.metadata)
        loops = metadata.get("loops")
        if loops and isinstance(loops, dict):
            count = len(list(flattened(loops)))
            metadata["loops"] = f"{plural(count, 'value')}; the key `loops` prints them"
        hyper_parameters = {key: metadata[key] for key in _HYPER_PARAMETERS if key in metadata}
        entries = list(flattened(hyper_parameters | metadata))
        if self.config:
            entries += flattened(self.config, "config")
        return entries

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return self.manifest.ok

    def to_json(self) -> Json:
        """Return what `--json` prints."""
        manifest = self.manifest
        fields = document(path=manifest.path, format=manifest.format)
        if self.key is None:
            fields["metadata"] = plain(manifest.metadata)
            fields["config"] = plain(dict(self.config)) or None
        else:
            fields["key"] = self.key
            fields["value"] = plain(self.value, whole=True)
        fields["findings"] = [item.to_json() for item in manifest.findings]
        return fields


@checked_arguments
def meta(target: Target = ".", key: str | None = None, **options: Unpack[Options]) -> Metadata:
    """Read a checkpoint's metadata, or the value of one key.

    Args:
        target: A file, a folder or a URL that holds one model. A folder's config counts as metadata
            too.
        key: A dotted path, such as `hyper_parameters.lr`. A long list is given in full only when it
            is asked for by its key.
        **options: `state_key`, `all`, `include`, `exclude`, `trust_config` and `session`, as for
            `open`.

    Returns:
        The metadata, or the key's value. Damage is listed in the manifest's findings.

    Raises:
        AccessError: The target doesn't exist, or can't be read.
        DamageError: The key was not found, and may be in a config that can't be read.
        UsageError: There is no such key, or the folder holds several models.
    """
    with open_model(target, loading(options)) as checkpoint:
        manifest = checkpoint.manifest
        _, kind = locate(target, session_of(options))
        is_folder = kind is PathKind.FOLDER
        config: Mapping[str, Any] = {}
        if is_folder:
            config = checkpoint.model.config_if_readable
        if key is None or manifest.unreadable:
            return Metadata(manifest, config=config)

        metadata = _metadata_for(key, checkpoint)
        value = _look_up(metadata, key)
        if value is _ABSENT:
            value = _look_up(_with_short_callback_keys(metadata), key)
        if value is _ABSENT and config:
            value = _look_up({**config, "config": config}, key)
        if value is not _ABSENT:
            return Metadata(manifest, key, value)
        if is_folder:
            checkpoint.model.refuse_unreadable_config()  # the key may well be there
        raise _unknown_key(key, checkpoint, config)


def flattened(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested metadata under its dotted key. A list of plain values is a leaf."""
    if _is_short_list_of_tables(value):
        value = dict(enumerate(value))
    is_leaf = not isinstance(value, Mapping) or (path and not value)
    if is_leaf:
        yield path, value
        return
    prefix = f"{path}." if path else ""
    for key, item in value.items():
        yield from flattened(item, f"{prefix}{key}")


def _with_short_callback_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return metadata with Lightning's callbacks under their classes, without their arguments.

    A second one of a class is `ModelCheckpoint#2`.
    """
    callbacks = metadata.get("callbacks")
    if not isinstance(callbacks, dict):
        return dict(metadata)
    seen = Counter[str]()
    renamed = {}
    for key, state in callbacks.items():
        name = str(key).partition("{")[0] or str(key)
        seen[name] += 1
        if seen[name] > 1:
            name += f"#{seen[name]}"
        renamed[name] = state
    return {**metadata, "callbacks": renamed}


def _is_short_list_of_tables(value: Any) -> bool:
    if type(value) is not list or len(value) > LONGEST_LIST:
        return False
    return any(isinstance(item, dict) for item in value)


def _metadata_for(key: str, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the metadata, with each long array read whole that a key leads to or into."""
    metadata = dict(checkpoint.manifest.metadata)
    for name, read_array in checkpoint.contents.long_arrays.items():
        if name == key or key.startswith(f"{name}.") or name.startswith(f"{key}."):
            metadata[name] = read_array()
    return metadata


def _look_up(table: Any, key: str) -> Any:
    """Return the value at a dotted key. Keys may have dots too, so each way to split is tried."""
    if type(table) is list:
        table = {str(position): item for position, item in enumerate(table)}
    if not isinstance(table, dict):
        return _ABSENT
    if key in table:
        return table[key]

    for name, item in table.items():
        if key.startswith(f"{name}."):
            found = _look_up(item, key.removeprefix(f"{name}."))
            if found is not _ABSENT:
                return found

    # A GGUF's keys are flat, so `general` stands for all that start with `general.`.
    prefix = f"{key}."
    below = {
        name.removeprefix(prefix): item for name, item in table.items() if name.startswith(prefix)
    }
    return below or _ABSENT


def _unknown_key(key: str, checkpoint: Checkpoint, config: Mapping[str, Any]) -> UsageError:
    manifest = checkpoint.manifest
    message = f"{manifest.path} has no metadata {key!r}"
    if any(tensor.name == key for tensor in checkpoint.contents.tensors):
        return UsageError(message, "that is a tensor: `ckptscope show` prints it")
    leaves = [*flattened(manifest.metadata), *flattened(config)]
    known = [*manifest.metadata, *(name for name, _ in leaves)]
    return UsageError(message, did_you_mean(key, known, "keys"))
