"""Rules on a checkpoint's own files: what was read of them, and whether all shards are there."""

from collections.abc import Iterator

from ckptscope.checks.subject import Subject
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.layouts.names import NUMBERED, loader_name


@rule("headers")
def headers(subject: Subject) -> Iterator[Result]:
    """Every tensor's header is read, under the reading rules."""
    yield Passed(f"the headers of {plural(len(subject.contents.tensors), 'tensor')}")


@rule("pickle-safety", when=lambda subject: "imports" in subject.contents.details)
def pickle_safety(subject: Subject) -> Iterator[Result]:
    """A pickle's imports are held against known dangers, which can't prove it safe."""
    imports = subject.contents.details["imports"]
    yield Passed(f"the pickle's {plural(len(imports), 'import')}, against known dangers")
    yield Skipped("whether its pickle is safe to load; a list of known dangers can't prove that")


@rule(
    "index-present",
    code="missing-file",
    remedy="fetch it, or `ckptscope convert` the shards",
    when=lambda subject: loader_name(subject.file_name),
    loading=True,
)
def index_present(subject: Subject) -> Iterator[Result]:
    """Shards that are named for transformers must have an index."""
    numbered = NUMBERED.fullmatch(subject.file_name)
    if numbered and not subject.contents.has_index:
        index = f"{numbered['stem']}{numbered['extension']}.index.json"
        yield Failed(f"its shards have no {index}, without which transformers won't find them")
    yield Passed()


@rule(
    "indexed-tensors",
    code="missing-shard",
    remedy="take the index and the shards from one revision",
    loading=True,
)
def indexed_tensors(subject: Subject) -> Iterator[Result]:
    """Every tensor that an index lists must be in a shard."""
    if lost := subject.contents.promised:
        count = plural(len(lost), "tensor")
        yield Failed(f"its index lists {count} that no shard has: {some_of(lost)}", lost)
    yield Passed()
