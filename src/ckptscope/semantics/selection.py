"""Which of a file's tensors a command sees, and under which names."""

import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import translate

from ckptscope.model.errors import UsageError
from ckptscope.model.tensors import Tensor
from ckptscope.model.words import did_you_mean

# In order of preference. Within one, the entries that end in "dict" are looked for again.
_NESTED_ENTRIES = ("state_dict", "model_state_dict", "model_state", "model")
_USUAL_ENTRIES = (
    *_NESTED_ENTRIES, "module", "model_weights", "net", "network", "weights", "params", "generator",
)  # fmt: skip


def weights_entry(tensors: Sequence[Tensor], entries: Collection[str]) -> str | None:
    """The usual entry that holds the model's weights, if the file has one."""

    def holds_tensors(key: str) -> bool:
        if key == "generator" and "decoder" in entries:  # then it is an output layer, and no GAN
            return False
        return key in entries and any(tensor.name.startswith(key + ".") for tensor in tensors)

    # A distributed checkpoint often has all of this under one key, such as `app`.
    root = tensors[0].name.partition(".")[0] if tensors and entries else ""
    nested = (f"{root}.{key}" for key in _NESTED_ENTRIES)
    outer = next(filter(holds_tensors, _USUAL_ENTRIES), None)
    if outer is None and root in entries and all(t.name.startswith(root + ".") for t in tensors):
        outer = next(filter(holds_tensors, nested), None)
    inner = (f"{outer}.{key}" for key in _USUAL_ENTRIES if key.endswith("dict"))
    return outer and next(filter(holds_tensors, inner), outer)


def under(tensors: Sequence[Tensor], key: str, where: str) -> list[Tensor]:
    """The tensors in an entry, named relative to it."""
    prefix = key.removesuffix(".") + "."
    found = [
        tensor._replace(name=tensor.name.removeprefix(prefix))
        for tensor in tensors
        if tensor.name.startswith(prefix)
    ]
    if not found:
        depth = prefix.count(".")
        paths = (tensor.name.split(".", depth + 1)[:-1] for tensor in tensors)
        keys = [".".join(path[:level]) for path in paths for level in (1, depth) if path]
        raise UsageError(f"{where} has no tensors under {key!r}", did_you_mean(key, keys, "keys"))
    return found


def glob_matcher(globs: Sequence[str]) -> Callable[[str], bool]:
    """`*` crosses dots. A name also matches itself, whatever brackets it has."""
    pattern = re.compile("|".join(f"{translate(glob)}|{re.escape(glob)}\\Z" for glob in globs))
    return lambda name: bool(globs) and pattern.match(name) is not None


def matching(
    tensors: Sequence[Tensor], include: Sequence[str], exclude: Sequence[str]
) -> Sequence[Tensor]:
    if not include and not exclude:
        return tensors
    included, excluded = glob_matcher(include or ["*"]), glob_matcher(exclude)
    return [
        tensor
        for tensor in tensors
        if (included(tensor.name) or included(tensor.label))
        and not (excluded(tensor.name) or excluded(tensor.label))
    ]


def with_aliases(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Marks each tensor that is the very same view as an earlier one."""
    if len({tensor.storage for tensor in tensors}) == len(tensors):
        return tuple(tensors)
    first_names: dict[object, str] = {}
    marked = []
    for tensor in tensors:
        if tensor.storages and tensor.elements:
            view = tensor._replace(name="", role=None, graph=None)  # type: ignore[arg-type]
            first = first_names.setdefault(view, tensor.name)
            tensor = tensor if first == tensor.name else tensor._replace(alias_of=first)
        marked.append(tensor)
    return tuple(marked)
