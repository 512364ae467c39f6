"""Checks that a file which should hold weights gave some, and gave them all."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from ckptscope.core.findings import Finding, finding
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor, Wrapped, stored_bytes
from ckptscope.formats.declaration import ConventionName
from ckptscope.formats.registry import CONFIG
from ckptscope.formats.unread import UNREAD, is_unread
from ckptscope.layouts.discovery import TRAINER_STATE, claims_to_be_weights
from ckptscope.layouts.names import loader_name
from ckptscope.loading.checkpoint import Checkpoint

_SAVE_AGAIN = "load it with the library that wrote it, and save the weights as safetensors"

# An extension such as `.pt` says little, since people save metrics and logs under it too.
_WEIGHTS_FILE = re.compile(
    r"((best|last|latest|final)[-_]?)?(model|weights|checkpoint|ckpt|state_dict)"
    r"([-_]?(weights|best|last|latest|final|epoch|step|iter)|[-_\d])*(\..*)?"
    r"|params(\..*)?|.*\.(ckpt|safetensors|pdparams)",
    re.I,
)
_WEIGHTS_ENTRIES = ("state_dict", "model_state_dict", "model_state", "model_weights", "model")
_PARAMETER_KEY = re.compile(r"weights?|(weight|bias)_[ih]h\w*|bias|kernel|embeddings?|w", re.I)

_LARGE_BYTES = 1 << 20
_LONGEST_DIGEST = 64  # bytes
_FLOAT_BYTES = 8
_LEAST_MATRIX = 16  # numbers; a smaller table is more likely a setting, such as a colour space


@dataclass(frozen=True)
class _ListArray:
    """Nested lists of floats with two axes or more, as `tolist()` makes of a weight."""

    path: str
    elements: int


def absent_weights(checkpoint: Checkpoint, file_name: str) -> Iterator[Finding]:
    """Yield a finding where no tensor was read from a file of weights, or some data was not."""
    if checkpoint.format.convention is ConventionName.ONNX or checkpoint.format is CONFIG:
        return
    if any(item.is_damage for item in checkpoint.manifest.findings):
        return  # which says why tensors are missing
    label, tensors = checkpoint.manifest.path, checkpoint.contents.tensors
    if not all(map(is_unread, tensors)):
        yield from _partly_read(checkpoint)
    elif tensors and _are_weights(tensors, file_name):
        names = [tensor.name for tensor in tensors]
        message = f"{label}: no tensor could be read from the data that it holds ({some_of(names)})"
        yield finding("no-tensors", message, _SAVE_AGAIN, names)
    elif not TRAINER_STATE.fullmatch(file_name):
        yield from _no_tensors(checkpoint, file_name)


def _partly_read(checkpoint: Checkpoint) -> Iterator[Finding]:
    label, tensors = checkpoint.manifest.path, checkpoint.contents.tensors
    if all(tensor.elements and not tensor.storages for tensor in tensors):
        yield _only_shapes(label, tensors[0])
        return
    # Beside a model's own entry, a little unread data is a tokenizer, a scaler or the like.
    unread = [tensor for tensor in tensors if is_unread(tensor)]
    prefix = checkpoint.model.prefix
    is_most_of_file = _is_most_of_file(unread, tensors)
    suspects = [
        tensor.name
        for tensor in unread
        if tensor.dtype == UNREAD  # the reader has warned of unknown dtypes
        and (is_most_of_file or tensor.name.startswith(prefix))
    ]
    for array in _list_arrays(checkpoint.contents.metadata):
        if array.path.startswith(prefix) and array.path.rpartition(".")[2] == "weight":
            suspects.append(array.path)
    if suspects:
        message = f"{label}: {some_of(suspects)} may hold weights, and could not be read"
        yield finding("unknown-dtype", message, _SAVE_AGAIN, suspects)


def _is_most_of_file(unread: Sequence[Tensor], tensors: Sequence[Tensor]) -> bool:
    unread_bytes = stored_bytes(unread)
    return unread_bytes > _LARGE_BYTES and 2 * unread_bytes > stored_bytes(tensors)


def _only_shapes(label: str, first: Tensor) -> Finding:
    if isinstance(first.assembly, Wrapped):
        holder = clip(first.assembly.class_name)
        message = f"{label}: no tensor was read, since only {holder} knows where its values lie"
        return finding("unknown-dtype", message, _SAVE_AGAIN)
    message = f"{label} holds only the shapes of tensors, as a model on the meta device does"
    return finding("no-tensors", message, "load the weights before saving")


def _no_tensors(checkpoint: Checkpoint, file_name: str) -> Iterator[Finding]:
    label, metadata = checkpoint.manifest.path, checkpoint.contents.metadata
    if path := _weight_kept_as_lists(metadata, file_name):
        message = f"{label} holds no tensors: {clip(path)} is a matrix kept as Python lists"
        yield finding("no-tensors", message, _SAVE_AGAIN)
    elif not checkpoint.contents.tensors and _should_hold_weights(metadata, file_name):
        is_adapter = file_name.startswith("adapter")
        what = "the adapter is empty" if is_adapter else "it should hold weights"
        yield finding("no-tensors", f"{label} holds no tensors: {what}")


def _should_hold_weights(metadata: Mapping[str, Any], file_name: str) -> bool:
    """Return whether a file that holds no array data at all was meant to."""
    if loader_name(file_name):
        return True
    if metadata.keys() <= {"format"}:  # nothing in it shows another purpose
        return claims_to_be_weights(file_name) or _is_named_as_weights(file_name)
    if "__class__" in metadata:  # such as a run's arguments, whose `model` may well be None
        return False
    return any(_is_empty(metadata[entry]) for entry in _WEIGHTS_ENTRIES if entry in metadata)


def _is_empty(value: object) -> bool:
    if isinstance(value, dict) and len(value) == 1:
        (inner,) = value.values()
        return _is_empty(inner)
    return value in (None, {}, [])


def _are_weights(unread: Sequence[Tensor], file_name: str) -> bool:
    """Return whether the file's name, a key or the size shows that unread data is weights."""
    if _is_named_as_weights(file_name):
        return True
    if any(_is_path_of_weight(tensor.name) for tensor in unread):
        return True
    no_digests = [tensor for tensor in unread if stored_bytes([tensor]) > _LONGEST_DIGEST]
    return stored_bytes(no_digests) > _LARGE_BYTES


def _weight_kept_as_lists(metadata: Mapping[str, Any], file_name: str) -> str | None:
    """Return the path of nested lists that a key, the file's name or the size shows a weight."""
    arrays = list(_list_arrays(metadata))
    for array in arrays:
        if _is_path_of_weight(array.path):
            return array.path
    matrices = [array for array in arrays if array.elements >= _LEAST_MATRIX]
    is_large = _FLOAT_BYTES * sum(array.elements for array in matrices) > _LARGE_BYTES
    if matrices and (is_large or _is_named_as_weights(file_name)):
        return matrices[0].path
    return None


def _is_named_as_weights(file_name: str) -> bool:
    return bool(loader_name(file_name) or _WEIGHTS_FILE.fullmatch(file_name))


def _is_path_of_weight(path: str) -> bool:
    keys = path.split(".")
    return keys[0] in _WEIGHTS_ENTRIES or any(map(_PARAMETER_KEY.fullmatch, keys))


def _list_arrays(metadata: Mapping[str, Any]) -> Iterator[_ListArray]:
    pending = list(metadata.items())[::-1]
    seen: set[int] = set()  # a pickle can refer to one container any number of times
    while pending:
        path, value = pending.pop()
        if not isinstance(value, list | dict) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += [(f"{path}.{key}", item) for key, item in reversed(value.items())]
        elif shape := _shape_of_floats(value):
            if len(shape) > 1:
                yield _ListArray(path, prod(shape))
        else:
            pending += [(path, item) for item in reversed(value)]


def _shape_of_floats(value: object) -> Shape:
    """Return the shape of equally long lists of floats, or () for anything else."""
    shape = []
    while isinstance(value, list) and value:
        first = value[0]
        if isinstance(first, list) and not all(_has_length(row, len(first)) for row in value):
            return ()
        shape.append(len(value))
        value = first
    if type(value) is not float:
        return ()
    return tuple(shape)


def _has_length(row: object, length: int) -> bool:
    return isinstance(row, list) and len(row) == length
