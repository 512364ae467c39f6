"""Which of a file's tensors a command sees, and under which names."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fnmatch import translate

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import did_you_mean
from ckptscope.core.tensors import Tensor

# In order of preference. Within one, the entries that end in "dict" are looked for again.
_NESTED_ENTRIES = ("state_dict", "model_state_dict", "model_state", "model")
_USUAL_ENTRIES = (
    *_NESTED_ENTRIES, "module", "model_weights", "net", "network", "weights", "params", "generator",
)  # fmt: skip


_BRACES = re.compile(r"\{([^{}]*)\}")
_PLACEHOLDER = "\ue000"  # of private use, so it is in no glob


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
    """`*` crosses dots, and braces work as tables print them: `{0..3}`, `{0,2}`, `{q,k}` or `{i}`.

    A name also matches itself, whatever brackets it has.
    """
    pattern = re.compile("|".join(f"{_translated(glob)}|{re.escape(glob)}\\Z" for glob in globs))
    return lambda name: bool(globs) and pattern.match(name) is not None


def _translated(glob: str) -> str:
    pieces = _BRACES.split(glob)
    pattern = translate(_PLACEHOLDER.join(pieces[::2]))
    for choices in pieces[1::2]:
        pattern = pattern.replace(_PLACEHOLDER, f"(?:{'|'.join(_choices(choices))})", 1)
    return pattern


def _choices(text: str) -> Iterator[str]:
    for choice in text.split(","):
        if choice == "…" or text == "i":
            yield r"\d+"
        elif run := re.fullmatch(r"(\d{1,5})\.\.(\d{1,5})", choice):
            yield from (f"0*{number}" for number in range(int(run[1]), int(run[2]) + 1))
        else:
            yield re.escape(choice)


def matching(
    tensors: Sequence[Tensor], include: Sequence[str], exclude: Sequence[str]
) -> tuple[Sequence[Tensor], list[Tensor]]:
    """The tensors that the globs select, and the others."""
    if not include and not exclude:
        return tensors, []
    included, excluded = glob_matcher(include or ["*"]), glob_matcher(exclude)
    chosen: list[Tensor] = []
    others: list[Tensor] = []
    for tensor in tensors:
        names = {tensor.name, tensor.label}
        (chosen if any(map(included, names)) and not any(map(excluded, names)) else others).append(
            tensor
        )
    return chosen, others


def unmatched(globs: Sequence[str], names: Iterable[str]) -> list[str]:
    listed = list(names) if globs else []
    return [glob for glob in globs if not any(map(glob_matcher([glob]), listed))]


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
