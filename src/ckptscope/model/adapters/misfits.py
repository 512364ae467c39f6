"""Explains why an adapter's updates don't fit a base: other names, or other shapes."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from ckptscope.core.formatting import plural, shape_text
from ckptscope.core.shapes import Shape
from ckptscope.model.adapters.adapter import Adapter, Fault, TokenRows, Update
from ckptscope.model.adapters.components import Components, flat_name
from ckptscope.model.name_lists import names_text

# The words in a denoiser's names, in the original code and in diffusers.
_ORIGINAL_BLOCKS = ("input_blocks", "double_blocks")
_DIFFUSERS_BLOCKS = ("down_blocks", "transformer_blocks")
_PREFIXES_TO_TRY = 8
_NEARLY_ALL = 0.9  # of the targets, since a head lies outside the prefix


def have_different_block_names(targets: Collection[str], base: Collection[str]) -> bool:
    """Return whether one has diffusers' names for a denoiser's blocks, and one the original's."""
    if not (_has_blocks(targets) and _has_blocks(base)):
        return False
    return _mentions(targets, _ORIGINAL_BLOCKS) != _mentions(base, _ORIGINAL_BLOCKS)


def _has_blocks(names: Collection[str]) -> bool:
    return _mentions(names, _ORIGINAL_BLOCKS + _DIFFUSERS_BLOCKS)


def _mentions(names: Collection[str], words: Sequence[str]) -> bool:
    return any(word in name for name in names for word in words)


def absent_components(
    adapter: Adapter, absent: Sequence[Update], in_base: Components | None
) -> list[str]:
    """Return the pipeline's components that the base lacks, if it has any of the targets."""
    if in_base is None or len(absent) == len(adapter.updates):
        return []
    components = {component_of(update.module) for update in absent} - in_base.present
    return sorted(filter(None, components))


def component_of(module: str) -> str | None:
    """Return the component of a diffusion pipeline that a module's name starts with."""
    component, _ = flat_name(module)
    return component


def absence_fault(adapter: Adapter, absent: Sequence[Update], base: Collection[str]) -> Fault:
    """Return the fault for updates whose modules the base lacks."""
    modules = [update.module for update in absent]
    tensors = [update.down.name for update in absent]
    if set(adapter.targets) - set(modules):
        share = f"{len(modules):,} of {plural(len(adapter.updates), 'target')}"
        return Fault(f"the base lacks {share}: {names_text(modules)}", tensors)
    cause = _prefix_change(modules, base)
    if cause is None:
        cause = f"it is for another architecture, with {names_text(modules, 2)}"
    return Fault(f"no target exists in the base; {cause}", tensors)


def shape_fault(adapter: Adapter, misfits: Sequence[tuple[Update, str]], absent: int) -> Fault:
    """Return the fault for updates of the wrong shape, each of which comes with its problem."""
    total = len(adapter.updates)
    if len(misfits) + absent == total:
        summary = "it is for a model of another width"
    else:
        summary = f"{len(misfits):,} of {plural(total, 'target')} have another shape in the base"
    first, problem = misfits[0]
    tensors = [update.down.name for update, _ in misfits]
    return Fault(f"{summary}: {first.module} {problem}", tensors)


def rows_problem(trained: TokenRows, shape: Shape) -> str | None:
    """Describe why trained tokens don't fit a matrix, if they don't, in words to follow its name.

    They may lengthen it, if every new row is among them.
    """
    if len(shape) != 2 or trained.rows.shape != (len(trained.ids), shape[1]):
        return f"is {shape_text(shape)}, and its trained rows are {shape_text(trained.rows.shape)}"
    new_ids = {number for number in trained.ids if number >= shape[0]}
    if new_ids and max(new_ids) >= shape[0] + len(new_ids):
        return (
            f"has {plural(shape[0], 'row')}, and it trains token {max(new_ids):,} but not all "
            "those between; save it with save_embedding_layers=True"
        )
    return None


def _prefix_change(modules: Sequence[str], base: Collection[str]) -> str | None:
    """Describe the change to the start of these names that would put them in the base, if any."""
    for removed, inserted in _possible_changes(f"{modules[0]}.weight", base):
        changed = [f"{inserted}{module.removeprefix(removed)}.weight" for module in modules]
        found = [name for name in changed if name in base]
        if len(found) <= _NEARLY_ALL * len(modules):
            continue
        steps = []
        if removed:
            steps.append(f"`{removed}` removed")
        if inserted:
            steps.append(f"`{inserted}` inserted")
        count = f"{len(found):,}"
        if len(found) == len(modules):
            count = "all"
        return f"{count} would with {' and '.join(steps)}"
    return None


def _possible_changes(name: str, base: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield prefixes to remove and to insert, which make a name one of the base's."""
    levels = name.split(".")
    for count in range(len(levels) - 1):
        ending = ".".join(levels[count:])
        alike = (other for other in base if f".{other}".endswith(f".{ending}"))
        for other in islice(alike, _PREFIXES_TO_TRY):
            yield name.removesuffix(ending), other.removesuffix(ending)
