"""`meta`: all that a checkpoint holds beside its tensors."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Unpack

from ckptscope.loading.options import Options, loading
from ckptscope.loading.targets import open_main
from ckptscope.model.arguments import checked_arguments
from ckptscope.model.documents import LONGEST_LIST, Json, document, plain
from ckptscope.model.errors import UsageError
from ckptscope.model.manifest import Manifest
from ckptscope.model.words import did_you_mean
from ckptscope.sources.session import Target

_ABSENT = object()


class Metadata(NamedTuple):
    manifest: Manifest
    key: str | None
    value: Any  # of the key, whole

    @property
    def ok(self) -> bool:
        return self.manifest.ok

    def to_json(self) -> Json:
        manifest = self.manifest
        asked = {"key": self.key, "value": plain(self.value, whole=True)}
        return document(
            path=manifest.path,
            format=manifest.format,
            **({"metadata": plain(manifest.metadata)} if self.key is None else asked),
            findings=[item.to_json() for item in manifest.findings],
        )


@checked_arguments
def meta(target: Target = ".", key: str | None = None, **options: Unpack[Options]) -> Metadata:
    """A checkpoint's metadata, or the whole value at a dotted `key`."""
    with open_main(target, loading(options)) as checkpoint:
        manifest, arrays = checkpoint.manifest, checkpoint.contents.long_arrays
        if key is None or manifest.unreadable:
            return Metadata(manifest, None, None)
        whole = {
            name: read()
            for name, read in arrays.items()
            if f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.")
        }
    value = _lookup({**manifest.metadata, **whole}, key)
    if value is _ABSENT:
        keys = [name for name, _ in flattened(manifest.metadata)]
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
