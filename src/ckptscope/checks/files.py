"""Rules on a checkpoint's own files: what was read of them, and whether all shards are there."""

from collections.abc import Iterator

from ckptscope.checks import fixes
from ckptscope.checks.loading.choice import stale_index_beside, taken_in_its_place
from ckptscope.checks.loading.loaders import LIBRARIES, Loader
from ckptscope.checks.loading.model_classes import is_checked_against_class
from ckptscope.checks.subject import Subject
from ckptscope.core.findings import CODES
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.rules import Caveat, Failed, Passed, Result, rule
from ckptscope.layouts.names import NUMBERED, index_names_for, loader_name


@rule("headers")
def headers(subject: Subject) -> Iterator[Result]:
    """Every tensor's header must pass the reading rules."""
    read = f"the headers of {plural(len(subject.contents.tensors), 'tensor')}"
    if packing := subject.contents.details.get("packing"):
        read += f", in a {packing}"
    yield Passed(read)


@rule("pickle-safety", when=lambda subject: "imports" in subject.contents.details)
def pickle_safety(subject: Subject) -> Iterator[Result]:
    """A pickle's imports are compared with a list of dangerous ones, which can't prove it safe."""
    imports = subject.contents.details["imports"]
    yield Passed(f"the pickle's {plural(len(imports), 'import')}, against known dangers")
    yield Caveat("whether its pickle is safe to load; a list of known dangers can't prove that")


@rule(
    "index-present",
    code="missing-file",
    remedy="download the index, or `ckptscope convert` the shards",
    when=lambda subject: loader_name(subject.file_name),
    loading=True,
)
def index_present(subject: Subject) -> Iterator[Result]:
    """Shards that are named as transformers names them must have an index file."""
    lacks_index = NUMBERED.fullmatch(subject.file_name) and not subject.contents.has_index
    if lacks_index and not (stale_index_beside(subject.checkpoint) or _is_left_over(subject)):
        index, *_ = index_names_for(subject.file_name)
        message = f"its shards have no {index}, without which transformers won't find them"
        yield Failed(message, fix=fixes.convert_folder(subject.checkpoint))
    yield Passed()


def _is_left_over(subject: Subject) -> bool:
    """Return whether a loader takes other weights from its folder, and so never looks for these."""
    return any(taken_in_its_place(subject.checkpoint, loader) for loader in LIBRARIES)


@rule(
    "index-current",
    code="index-mismatch",
    when=lambda subject: stale_index_beside(subject.checkpoint),
    loading=True,
)
def index_current(subject: Subject) -> Iterator[Result]:
    """A folder must not have a stale index file from an earlier save of the same weights."""
    index = str(stale_index_beside(subject.checkpoint))
    stale = f"{index} is left from another save, and lists none of the files that are here"
    removal = fixes.edit_settings(subject.checkpoint, "--remove", index)
    if NUMBERED.fullmatch(subject.file_name):
        yield Failed(
            f"{stale}, so a loader won't find these shards",
            remedy="`ckptscope convert` this folder into a new one, which gets a correct index",
            fix=fixes.convert_folder(subject.checkpoint),
        )
    elif subject.loader is Loader.DIFFUSERS and ".safetensors.index." in index:
        message = f"{stale}, and diffusers prefers it to this file"
        yield Failed(message, remedy="remove the index", fix=removal)
    else:
        yield Failed(stale, remedy="remove the index", stops_loading=False, fix=removal)


@rule("indexed-tensors", code="missing-shard", remedy=CODES["index-mismatch"].remedy, loading=True)
def indexed_tensors(subject: Subject) -> Iterator[Result]:
    """Every tensor that an index lists must be in a shard."""
    if lost := subject.contents.promised:
        count = plural(len(lost), "tensor")
        message = f"its index lists {count} that no shard has: {some_of(lost)}"
        # Loaders go by what the shards hold, so where the class is known, that decides.
        yield Failed(message, lost, stops_loading=not is_checked_against_class(subject))
    yield Passed()
