"""Whether a file that should hold weights gave any, and whether it gave them all."""

from collections.abc import Iterator, Sequence
from typing import Any

from ckptscope.core.findings import Finding, finding
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.tensors import Tensor, Wrapped, stored_bytes
from ckptscope.formats.declaration import ConventionName
from ckptscope.formats.registry import CONFIG
from ckptscope.formats.unread import UNREAD, is_unread
from ckptscope.layouts.discovery import TRAINER_STATE, claims_to_be_weights
from ckptscope.layouts.names import loader_name
from ckptscope.loading.checkpoint import Checkpoint

_SAVE_AGAIN = "load it with the library that wrote it, and save the weights as safetensors"
_WEIGHTS_ENTRIES = ("state_dict", "model_state_dict")
_LITTLE_BYTES = 1 << 20
_LEAST_MATRIX = 16  # numbers; a smaller table is more likely a setting, such as a colour space


def absent_weights(checkpoint: Checkpoint, file_name: str) -> Iterator[Finding]:
    """Yield a finding where no tensor was read from a file of weights, or some data was not."""
    if checkpoint.format.convention is ConventionName.ONNX or checkpoint.format is CONFIG:
        return
    if any(item.is_damage for item in checkpoint.manifest.findings):
        return  # which says why tensors are missing
    if checkpoint.contents.tensors:
        yield from _unread_tensors(checkpoint)
    elif not TRAINER_STATE.fullmatch(file_name):
        yield from _no_tensors(checkpoint, file_name)


def _unread_tensors(checkpoint: Checkpoint) -> Iterator[Finding]:
    label, tensors = checkpoint.manifest.path, checkpoint.contents.tensors
    unread = [tensor for tensor in tensors if is_unread(tensor)]
    if len(unread) == len(tensors):
        names = [tensor.name for tensor in unread]
        message = f"{label}: no tensor could be read from the data that it holds ({some_of(names)})"
        yield finding("no-tensors", message, _SAVE_AGAIN, names)
        return
    if all(tensor.elements and not tensor.storages for tensor in tensors):
        yield _only_shapes(label, tensors[0])
        return
    # Beside a model's own entry, a little unread data is a tokenizer, a scaler or the like.
    entry = checkpoint.model.weights_entry
    is_most_of_file = _is_most_of_file(unread, tensors)
    suspects = [
        tensor.name
        for tensor in unread
        if tensor.dtype == UNREAD  # the reader has warned of unknown dtypes
        and (is_most_of_file or not entry or tensor.name.startswith(f"{entry}."))
    ]
    if suspects:
        message = f"{label}: {some_of(suspects)} may hold weights, and could not be read"
        yield finding("unknown-dtype", message, _SAVE_AGAIN, suspects)


def _is_most_of_file(unread: Sequence[Tensor], tensors: Sequence[Tensor]) -> bool:
    unread_bytes = stored_bytes(unread)
    return unread_bytes > _LITTLE_BYTES and 2 * unread_bytes > stored_bytes(tensors)


def _only_shapes(label: str, first: Tensor) -> Finding:
    if isinstance(first.assembly, Wrapped):
        holder = clip(first.assembly.class_name)
        message = f"{label}: no tensor was read, since only {holder} knows where its values lie"
        return finding("unknown-dtype", message, _SAVE_AGAIN)
    message = f"{label} holds only the shapes of tensors, as a model on the meta device does"
    return finding("no-tensors", message, "load the weights before saving")


def _no_tensors(checkpoint: Checkpoint, file_name: str) -> Iterator[Finding]:
    label, metadata = checkpoint.manifest.path, checkpoint.contents.metadata
    is_blank = (
        metadata.keys() <= {"format"}
        and checkpoint.format.convention is not ConventionName.LLAMA_CPP
    )
    if claims_to_be_weights(file_name):
        is_blank = metadata.keys() <= {"format"} or loader_name(file_name) is not None
    has_empty_entry = any(metadata.get(entry) == {} for entry in _WEIGHTS_ENTRIES)
    if is_blank or has_empty_entry:
        is_adapter = file_name.startswith("adapter")
        what = "the adapter is empty" if is_adapter else "it should hold weights"
        yield finding("no-tensors", f"{label} holds no tensors: {what}")
    elif (path := _first_matrix(metadata)) is not None:
        message = f"{label} holds no tensors: {clip(path)} is a matrix kept as Python lists"
        yield finding("no-tensors", message, _SAVE_AGAIN)


def _first_matrix(metadata: dict[str, Any]) -> str | None:
    """Return the path of equally long lists of floats, as `tolist()` makes of a weight."""
    pending: list[tuple[str, Any]] = list(metadata.items())
    seen: set[int] = set()  # a pickle can refer to one container any number of times
    while pending:
        path, value = pending.pop()
        if not isinstance(value, list | dict) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += [(f"{path}.{key}", item) for key, item in value.items()]
        elif _is_matrix(value):
            return path
        else:
            pending += [(path, item) for item in value]
    return None


def _is_matrix(rows: list[Any]) -> bool:
    if not rows or not all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows):
        return False
    is_large = len(rows) * len(rows[0]) >= _LEAST_MATRIX
    return is_large and all(type(number) is float for number in rows[0])
