"""Selects the tensors that a command sees: those in one entry, and those that globs match."""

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
_PLACEHOLDER = "\ue000"  # a private-use character, so it is in no glob


def weights_entry(tensors: Sequence[Tensor], entries: Collection[str]) -> str | None:
    """Return the usual entry that holds the model's weights, if the file has one.

    Args:
        tensors: All of the file's, under their whole paths.
        entries: The paths that are containers, and not just prefixes of flat names.
    """
    candidates = list(_USUAL_ENTRIES)
    if "decoder" in entries:  # then a generator is an output layer, and not a GAN's
        candidates.remove("generator")
    outer = _first_with_tensors(candidates, tensors, entries)

    # A distributed checkpoint often has all of this under one key, such as `app`.
    if outer is None:
        outer = _entry_under_only_root(tensors, entries)
    if outer is None:
        return None

    inner = [f"{outer}.{key}" for key in _USUAL_ENTRIES if key.endswith("dict")]
    return _first_with_tensors(inner, tensors, entries) or outer


def _entry_under_only_root(tensors: Sequence[Tensor], entries: Collection[str]) -> str | None:
    if not tensors:
        return None
    root = tensors[0].name.partition(".")[0]
    if root not in entries or not all(tensor.name.startswith(f"{root}.") for tensor in tensors):
        return None
    return _first_with_tensors([f"{root}.{key}" for key in _NESTED_ENTRIES], tensors, entries)


def _first_with_tensors(
    keys: Iterable[str], tensors: Sequence[Tensor], entries: Collection[str]
) -> str | None:
    """Return the first of these keys that is an entry with a tensor in it."""
    for key in keys:
        prefix = f"{key}."
        if key in entries and any(tensor.name.startswith(prefix) for tensor in tensors):
            return key
    return None


def prefix_of(entry: str | None) -> str:
    """Return an entry and a dot, which turn a name within it into a whole path."""
    if not entry:
        return ""
    return entry.removesuffix(".") + "."


def under(tensors: Sequence[Tensor], key: str, where: str) -> list[Tensor]:
    """Return the tensors in an entry, named relative to it.

    Raises:
        UsageError: It has none. The message calls the checkpoint `where`.
    """
    prefix = prefix_of(key)
    found = [
        tensor._replace(name=tensor.name.removeprefix(prefix))
        for tensor in tensors
        if tensor.name.startswith(prefix)
    ]
    if not found:
        keys = _keys_at(prefix.count("."), tensors)
        raise UsageError(f"{where} has no tensors under {key!r}", did_you_mean(key, keys, "keys"))
    return found


def _keys_at(depth: int, tensors: Sequence[Tensor]) -> Iterator[str]:
    """Yield the keys that have tensors under them, at the top and at this depth."""
    for tensor in tensors:
        parents = tensor.name.split(".", depth + 1)[:-1]
        if parents:
            yield parents[0]
            yield ".".join(parents[:depth])


def glob_matcher(globs: Sequence[str]) -> Callable[[str], bool]:
    """Return a test of whether a name matches any of these globs.

    `*` crosses dots, and braces work as tables print them: `{0..3}`, `{0,2}`, `{q,k}` or `{i}`.
    A name also matches itself, whatever brackets it has.
    """
    if not globs:
        return lambda name: False
    pattern = re.compile("|".join(f"{_glob_pattern(glob)}|{re.escape(glob)}\\Z" for glob in globs))
    return lambda name: pattern.match(name) is not None


def _glob_pattern(glob: str) -> str:
    """Return the regular expression for a glob that may have braces."""
    pieces = _BRACES.split(glob)
    outside, in_braces = pieces[::2], pieces[1::2]
    pattern = translate(_PLACEHOLDER.join(outside))
    for text in in_braces:
        choices = "|".join(_choice_patterns(text))
        pattern = pattern.replace(_PLACEHOLDER, f"(?:{choices})", 1)
    return pattern


def _choice_patterns(text: str) -> Iterator[str]:
    """Yield a regular expression for each thing that a pair of braces stands for."""
    for choice in text.split(","):
        if choice == "…" or text == "i":
            yield r"\d+"
        elif run := re.fullmatch(r"(\d{1,5})\.\.(\d{1,5})", choice):
            for number in range(int(run[1]), int(run[2]) + 1):
                yield f"0*{number}"
        else:
            yield re.escape(choice)


def matching(
    tensors: Sequence[Tensor], include: Sequence[str], exclude: Sequence[str]
) -> tuple[Sequence[Tensor], list[Tensor]]:
    """Return the tensors that the globs select by name or by label, and the others."""
    if not include and not exclude:
        return tensors, []
    is_included = glob_matcher(include or ["*"])
    is_excluded = glob_matcher(exclude)
    chosen: list[Tensor] = []
    others: list[Tensor] = []
    for tensor in tensors:
        names = {tensor.name, tensor.label}
        if any(map(is_included, names)) and not any(map(is_excluded, names)):
            chosen.append(tensor)
        else:
            others.append(tensor)
    return chosen, others


def unmatched(globs: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return the globs that match none of the names."""
    if not globs:
        return []
    listed = list(names)
    return [glob for glob in globs if not any(map(glob_matcher([glob]), listed))]


def with_aliases(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return the tensors, with `alias_of` set on each that is the same view as an earlier one."""
    if len({tensor.storage for tensor in tensors}) == len(tensors):
        return tuple(tensors)
    first_names: dict[object, str] = {}
    marked = []
    for tensor in tensors:
        if tensor.storages and tensor.elements:
            view = tensor._replace(name="", role=None, graph=None)  # type: ignore[arg-type]
            first = first_names.setdefault(view, tensor.name)
            if first != tensor.name:
                tensor = tensor._replace(alias_of=first)
        marked.append(tensor)
    return tuple(marked)
