"""Opens the sources of a conversion, each of which may be written as `SOURCE::GLOB`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ckptscope.core.errors import UsageError, both_given
from ckptscope.core.formatting import some_of
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.opening import open_components
from ckptscope.loading.options import Loading, session_of
from ckptscope.sources.session import Target

# The `::` in an IPv6 address, or between two chained URLs, starts no glob.
_WITH_GLOB = re.compile(r"(?P<target>(?:\w+://\[[^\]]*\])?+.*?)::(?!.*://)(?P<glob>.*)", re.S)


class Source(NamedTuple):
    """One open source.

    Attributes:
        label: Its path, for messages.
        checkpoints: Each component by its name; or a model that has none under the name "".
        absent: The components that its folder should have, and whose weights it lacks.
    """

    label: str
    checkpoints: dict[str, Checkpoint]
    absent: Sequence[str]

    def only(self, component: str) -> "Source":
        """Return it without its other components."""
        return Source(self.label, {component: self.checkpoints[component]}, ())


def listed_sources(source: Target | Sequence[Target] | None) -> list[str]:
    """Return the sources that `convert` was given, as a list."""
    if not source:
        return []
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    return [os.fspath(target) for target in source]


@contextmanager
def open_sources(
    texts: Sequence[str], options: Loading, graphs: Sequence[str]
) -> Iterator[list[Source]]:
    """Open each source, with the tensors selected that its glob or the options name.

    Raises:
        UsageError: One of several gives no tensor or is quantized in an unknown way, or they have
            different components.
    """
    with ExitStack() as stack:
        sources = []
        for text in texts:
            target, own_options = _target_and_options(text, options)
            components = stack.enter_context(open_components(target, own_options, graphs))
            label = str(session_of(options).locate(target))
            sources.append(Source(label, *components))
        if len(sources) > 1:
            for source in sources:
                _refuse_unlike(source, sources[0])
                _refuse_unknown_codes(source)
        yield sources


def _target_and_options(text: str, options: Loading) -> tuple[str, Loading]:
    found = _WITH_GLOB.fullmatch(text)
    if found is None or os.path.lexists(text):
        return text, options
    if not (found["target"] and found["glob"]):
        raise UsageError(f"{text} is not a source and a glob", "write it as `model::encoder.*`")
    if options.get("include"):
        raise both_given("SOURCE::GLOB", "--include")
    own = options.copy()
    own["include"] = [found["glob"]]
    return found["target"], own


def _refuse_unlike(source: Source, first: Source) -> None:
    if not any(checkpoint.manifest.tensors for checkpoint in source.checkpoints.values()):
        hint = "a glob must match a whole name; `ckptscope manifest` lists them"
        raise UsageError(f"no tensor of {source.label} is selected", hint)
    if others := source.checkpoints.keys() ^ first.checkpoints.keys():
        names = some_of(sorted(filter(None, others)))
        message = f"only one of {first.label} and {source.label} has the components {names}"
        raise UsageError(message, "name the folder of one component in each")


def _refuse_unknown_codes(source: Source) -> None:
    """Refuse a scheme whose codes and scales can't be distinguished from other tensors."""
    for checkpoint in source.checkpoints.values():
        if scheme := checkpoint.model.quantization.unknown:
            message = f"{source.label} is quantized ({scheme}), and can't be combined with another"
            raise UsageError(message, "dequantize it with its own library first")
