"""Rules on whether a file that should hold weights gave any, and whether it gave them all."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from ckptscope.checks.subject import Subject
from ckptscope.core.dtypes import UNREAD
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.manifest import RecountKind
from ckptscope.core.rules import Failed, Passed, Result, rule
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor, Wrapped, stored_bytes
from ckptscope.formats.registry import CONFIG
from ckptscope.formats.unread import is_unread
from ckptscope.layouts.discovery import claims_to_be_weights
from ckptscope.layouts.names import TRAINER_STATE, loader_name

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
_SMALLEST_MATRIX = 16  # numbers; a smaller table is more likely a setting, such as a colour space


@dataclass(frozen=True)
class _ListArray:
    """Nested lists of floats with two axes or more, as `tolist()` makes of a weight."""

    path: str
    elements: int


def _must_give_weights(subject: Subject) -> bool:
    checkpoint = subject.checkpoint
    if subject.model.convention.may_lack_weights or checkpoint.format is CONFIG:
        return False
    # A finding of damage already says why tensors are missing.
    return not any(item.is_damage for item in checkpoint.manifest.findings)


@rule("weights-present", code="no-tensors", when=_must_give_weights)
def weights_present(subject: Subject) -> Iterator[Result]:
    """A file must have a readable tensor if its name, keys or size suggest it holds weights."""
    tensors = subject.contents.tensors
    if not all(map(is_unread, tensors)):
        if _has_only_shapes(tensors) and not isinstance(tensors[0].assembly, Wrapped):
            message = "it holds only the shapes of tensors, as a model on the meta device does"
            yield Failed(message, remedy="load the weights before saving", stops_loading=True)
        elif entry := _entry_lost_beside_optimizer(subject):
            yield Failed(f"its `{entry}` is empty, and it holds only an optimizer's state")
    elif tensors and _are_weights(tensors, subject.file_name):
        names = [tensor.name for tensor in tensors]
        message = f"no tensor could be read from the data that it holds ({some_of(names)})"
        yield Failed(message, names, remedy=_SAVE_AGAIN)
    elif not TRAINER_STATE.fullmatch(subject.file_name):
        yield from _signs_of_weights(subject)
    yield Passed()


def _entry_lost_beside_optimizer(subject: Subject) -> str | None:
    """Return the entry for weights that is empty, in a file that has no weights elsewhere."""
    empty = _empty_entries(subject.contents.metadata)
    if not empty or TRAINER_STATE.fullmatch(subject.file_name):
        return None
    state = subject.model.trainer_state
    for tensor in subject.contents.tensors:
        may_be_weight = tensor.dtype.holds_reals and tensor.elements > 1
        if may_be_weight and state.get(tensor.name) is not RecountKind.OPTIMIZER:
            return None
    if RecountKind.OPTIMIZER not in state.values():
        return None
    return empty[0]


def _signs_of_weights(subject: Subject) -> Iterator[Result]:
    """Yield a failure if the metadata or the name shows that a file is meant to hold weights."""
    metadata, file_name = subject.contents.metadata, subject.file_name
    if path := _weight_kept_as_lists(metadata, file_name):
        message = f"it holds no tensors: {clip(path)} is a matrix kept as Python lists"
        yield Failed(message, remedy=_SAVE_AGAIN)
    elif not subject.contents.tensors and _should_hold_weights(metadata, file_name):
        if file_name.startswith("adapter"):
            yield Failed("it holds no tensors: the adapter is empty")
        else:
            yield Failed("it holds no tensors, though it should hold weights")


@rule(
    "all-weights-read",
    code="unknown-dtype",
    remedy=_SAVE_AGAIN,
    needs=weights_present,
    when=lambda subject: not all(map(is_unread, subject.contents.tensors)),
)
def all_weights_read(subject: Subject) -> Iterator[Result]:
    """A file should have no unreadable data that may be weights."""
    tensors = subject.contents.tensors
    first = tensors[0].assembly
    if isinstance(first, Wrapped) and _has_only_shapes(tensors):
        holder = clip(first.class_name)
        yield Failed(f"no tensor was read, since only {holder} knows where its values are")
    elif suspects := _unread_weights(subject):
        yield Failed(f"{some_of(suspects)} may hold weights, and could not be read", suspects)
    yield Passed()


def _has_only_shapes(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.elements and not tensor.storages for tensor in tensors)


def _unread_weights(subject: Subject) -> list[str]:
    """Return the paths of the data beside a file's tensors that may be weights too."""
    tensors, prefix = subject.contents.tensors, subject.model.prefix
    unread = [tensor for tensor in tensors if is_unread(tensor)]
    # The reader has warned of the others, whose dtype is unknown.
    paths = [tensor.name for tensor in unread if tensor.dtype == UNREAD]
    if not _is_most_of_file(unread, tensors):
        # Beside a model's own entry, a little unread data is a tokenizer, a scaler or the like.
        paths = [path for path in paths if path.startswith(prefix)]
    for array in _list_arrays(subject.contents.metadata):
        if array.path.startswith(prefix) and array.path.rpartition(".")[2] == "weight":
            paths.append(array.path)
    return paths


def _is_most_of_file(unread: Sequence[Tensor], tensors: Sequence[Tensor]) -> bool:
    unread_bytes = stored_bytes(unread)
    return unread_bytes > _LARGE_BYTES and 2 * unread_bytes > stored_bytes(tensors)


def _should_hold_weights(metadata: Mapping[str, Any], file_name: str) -> bool:
    """Return whether a file that holds no array data at all was meant to."""
    if loader_name(file_name):
        return True
    if metadata.keys() <= {"format"}:  # nothing in it shows another purpose
        return claims_to_be_weights(file_name) or _is_named_as_weights(file_name)
    if "__class__" in metadata:  # such as a run's arguments, whose `model` may well be None
        return False
    return bool(_empty_entries(metadata))


def _empty_entries(metadata: Mapping[str, Any]) -> list[str]:
    """Return the usual entries for weights that a file has, with nothing in them."""
    return [entry for entry in _WEIGHTS_ENTRIES if entry in metadata and _is_empty(metadata[entry])]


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
    longer_than_digests = [tensor for tensor in unread if stored_bytes([tensor]) > _LONGEST_DIGEST]
    return stored_bytes(longer_than_digests) > _LARGE_BYTES


def _weight_kept_as_lists(metadata: Mapping[str, Any], file_name: str) -> str | None:
    """Return the path of nested lists that a key, the file's name or the size shows a weight."""
    arrays = list(_list_arrays(metadata))
    for array in arrays:
        if _is_path_of_weight(array.path):
            return array.path
    matrices = [array for array in arrays if array.elements >= _SMALLEST_MATRIX]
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
