"""`meta`: all that a checkpoint holds beside its tensors."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Unpack

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import LONGEST_LIST, Json, document, plain
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import did_you_mean, plural
from ckptscope.core.manifest import Manifest
from ckptscope.core.showing import viewable
from ckptscope.loading.opening import open_model
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.loading.targets import locate
from ckptscope.sources.location import Entity
from ckptscope.sources.session import Target

_ABSENT = object()
_HYPER_PARAMETERS = ("hyper_parameters", "hparams", "datamodule_hyper_parameters")


@viewable
class Metadata(NamedTuple):
    manifest: Manifest
    key: str | None
    value: Any  # of the key, whole
    config: Mapping[str, Any] = {}  # where a folder was named

    @property
    def entries(self) -> list[tuple[str, Any]]:
        """Each leaf under its dotted key: hyper-parameters first, and a trainer's loops as one."""
        metadata = dict(self.manifest.metadata)
        if isinstance(loops := metadata.get("loops"), dict) and loops:
            metadata["loops"] = (
                f"{plural(len(list(flattened(loops))), 'value')}; the key `loops` prints them"
            )
        first = {key: metadata[key] for key in _HYPER_PARAMETERS if key in metadata}
        return [
            *flattened(first | metadata),
            *(flattened(self.config, "config") if self.config else ()),
        ]

    @property
    def ok(self) -> bool:
        return self.manifest.ok

    def to_json(self) -> Json:
        manifest = self.manifest
        asked = {"key": self.key, "value": plain(self.value, whole=True)}
        return document(
            path=manifest.path,
            format=manifest.format,
            **(
                {"metadata": plain(manifest.metadata), "config": plain(dict(self.config)) or None}
                if self.key is None
                else asked
            ),
            findings=[item.to_json() for item in manifest.findings],
        )


@checked_arguments
def meta(target: Target = ".", key: str | None = None, **options: Unpack[Options]) -> Metadata:
    """A checkpoint's metadata, or the whole value at a dotted `key`."""
    with open_model(target, loading(options)) as checkpoint:
        manifest, arrays = checkpoint.manifest, checkpoint.contents.long_arrays
        is_folder = locate(target, session_of(options))[1] is Entity.FOLDER
        config = checkpoint.model.config_if_readable if is_folder else {}
        if key is None or manifest.unreadable:
            return Metadata(manifest, None, None, config)
        whole = {
            name: read()
            for name, read in arrays.items()
            if f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.")
        }
    value = _lookup({**manifest.metadata, **whole}, key)
    if value is _ABSENT and config:
        value = _lookup({**config, "config": config}, key)
    if value is _ABSENT:
        if is_folder:
            checkpoint.model.refuse_unreadable_config()  # the key may well be there
        keys = [name for table in (manifest.metadata, config) for name, _ in flattened(table)]
        hint = did_you_mean(key, [*manifest.metadata, *keys], "keys")
        if any(tensor.name == key for tensor in checkpoint.contents.tensors):
            hint = "that is a tensor: `ckptscope show` prints it"
        raise UsageError(f"{manifest.path} has no metadata {key!r}", hint)
    return Metadata(manifest, key, value)


def flattened(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf under its dotted key. A list of plain values is one leaf."""
    if (
        type(value) is list
        and len(value) <= LONGEST_LIST
        and any(isinstance(item, dict) for item in value)
    ):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and (value or not path):
        for key, item in value.items():
            yield from flattened(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _lookup(value: Any, key: str) -> Any:
    """Keys may have dots of their own, so each way to split the path is tried."""
    if type(value) is list:
        value = {str(position): item for position, item in enumerate(value)}
    if not isinstance(value, dict):
        return _ABSENT
    if key in value:
        return value[key]
    for name, item in value.items():
        if (
            key.startswith(f"{name}.")
            and (found := _lookup(item, key[len(name) + 1 :])) is not _ABSENT
        ):
            return found
    below = {
        name[len(key) + 1 :]: item for name, item in value.items() if name.startswith(f"{key}.")
    }
    return below or _ABSENT
