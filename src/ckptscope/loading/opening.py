"""Opens checkpoints. `open_candidate` does the work; the rest resolve a target and then call it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Unpack

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import CkptscopeError, DamageError, UsageError
from ckptscope.core.formatting import did_you_mean
from ckptscope.core.manifest import Manifest
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.files import OpenFiles, names_beside
from ckptscope.layouts.layout import Composite, Reading
from ckptscope.layouts.registry import read_checkpoint
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Loading, Options, for_component, globs_of, loading, session_of
from ckptscope.loading.targets import (
    Candidate,
    Scope,
    StateDict,
    Targets,
    as_list,
    locate,
    mention_unmatched,
    resolve,
)
from ckptscope.sources.session import Target


class Components(NamedTuple):
    """The components of one model, each open by itself.

    Attributes:
        checkpoints: Each by its name; or for a model that has none, that model under the name "".
        absent: Those that its folder should have, and whose weights it lacks.
    """

    checkpoints: dict[str, Checkpoint]
    absent: Sequence[str]


@checked_arguments
def open(target: Target = ".", **options: Unpack[Options]) -> Checkpoint:
    """Open a checkpoint, to read its tensors. Use the result in a `with` block.

    Args:
        target: A file, a shard index, a config or a URL; or a folder, for its main checkpoint. A
            diffusers pipeline or a folder of ONNX graphs opens as one checkpoint, whose names
            start with the component's.
        **options: `state_key`, `all`, `include`, `exclude`, `trust_config` and `session`.

    Returns:
        The open checkpoint. Any damage is listed in its manifest's findings.

    Raises:
        AccessError: The target doesn't exist, or can't be read.
        DamageError: Damage left nothing to read.
        UsageError: The folder holds several models, or the options select no tensor.
    """
    # The config says how to decode quantized weights, should they be asked for.
    return open_readable(target, loading(options, seek_companions=True))


@checked_arguments
def read_manifest(target: Target = ".", **options: Unpack[Options]) -> Manifest:
    """Read all that a checkpoint's headers say, and leave no file open.

    Args:
        target: As for `open`.
        **options: As for `open`.

    Returns:
        The manifest that `open` gives, as plain data. Test its `ok` for damage.

    Raises:
        CkptscopeError: As `open` does.
    """
    with open_readable(target, loading(options)) as checkpoint:
        return checkpoint.manifest


def open_candidate(candidate: Candidate, options: Loading) -> Checkpoint:
    """Open one checkpoint, whatever its layout. Damage ends up in its manifest's findings.

    Raises:
        AccessError: One of its files can't be opened.
    """
    if candidate.composite:
        return _open_composite(candidate.composite, candidate.components, options)
    if candidate.component:
        options = for_component(options, candidate.component)
    file = candidate.location
    files = OpenFiles()
    reading = Reading(
        file,
        files,
        was_discovered=candidate.was_discovered,
        trust_config=options.get("trust_config", False),
        settings_suffice=options.get("settings_suffice", False),
    )
    with _closing_on_error(files):
        contents = read_checkpoint(reading)
        return Checkpoint(file, contents, _companions_of(reading, options), files, options)


def _companions_of(reading: Reading, options: Loading) -> Companions:
    """Return the files that describe a checkpoint. For a save, they may be one folder up."""
    file, place = reading.file, reading.place
    if config := options.get("config_file"):
        return Companions(config)
    if not (file.listable or options.get("seek_companions")):
        return Companions(None)
    if place == file.parent and "config.json" in names_beside(file):
        return Companions(file)
    return Companions(place)


def open_state_dict(state_dict: StateDict, options: Loading) -> Checkpoint:
    """Open a mapping of names to arrays as a checkpoint."""
    from ckptscope.loading.in_memory import read_mapping

    return Checkpoint(None, read_mapping(state_dict), Companions(None), OpenFiles(), options)


def open_model(target: Target | StateDict, options: Loading) -> Checkpoint:
    """Open the one model that a target is. Damage ends up in its manifest's findings.

    Raises:
        UsageError: The folder holds several models, or the options select no tensor.
    """
    session = session_of(options)
    if isinstance(target, Mapping):
        checkpoint = open_state_dict(target, options)
    else:
        (candidate,) = resolve(target, options, Scope.MODEL)
        checkpoint = open_candidate(candidate, options)
    if checkpoint.unselected and not checkpoint.manifest.tensors:
        checkpoint.close()
        raise _nothing_selected(checkpoint, options)
    mention_unmatched([checkpoint.unmatched_globs], session)
    checkpoint.mention_set_apart(session)
    return checkpoint


def open_readable(target: Target, options: Loading) -> Checkpoint:
    """Open the one model that a target is, and raise DamageError if nothing of it can be read."""
    checkpoint = open_model(target, options)
    if checkpoint.manifest.unreadable:
        with checkpoint:
            checkpoint.refuse_damage()
    return checkpoint


def open_undamaged(target: Target | StateDict, options: Loading) -> Checkpoint:
    """Open the one model that a target is, and raise DamageError if any of it is damaged."""
    checkpoint = open_model(target, options)
    with _closing_on_error(checkpoint.files):
        checkpoint.refuse_damage()
    return checkpoint


@contextmanager
def open_components(
    target: Target, options: Loading, graphs: Sequence[str] = ()
) -> Iterator[Components]:
    """Open each component of the model that a target is as an undamaged checkpoint of its own.

    The tensors keep their own names, and a glob may match those with the component's or without.

    Args:
        target: The model.
        options: For each component. A `state_key` that names one gives that one alone.
        graphs: The ONNX graphs to take from the target's folder, in place of what it would mean.
    """
    if graphs:
        from ckptscope.layouts.graph_folders import named_graphs

        folder, _ = locate(target, session_of(options))
        whole = Candidate(folder, composite=named_graphs(folder, graphs))
        candidate = whole.narrowed(options.get("state_key"))
    else:
        (candidate,) = resolve(target, options, Scope.MODEL)

    composite = candidate.composite
    if composite and composite.faults:
        raise DamageError(composite.faults[0])

    with ExitStack() as stack:
        checkpoints = {}
        for name, component in (candidate.components or {"": candidate}).items():
            checkpoints[name] = stack.enter_context(open_candidate(component, options))
            checkpoints[name].refuse_damage()
            checkpoints[name].mention_set_apart(session_of(options))
        yield Components(checkpoints, composite.absent if composite else ())


def open_each(
    targets: Targets, options: Loading, failures: list[CkptscopeError]
) -> Iterator[Checkpoint]:
    """Yield every checkpoint under the targets, and close each before the next is opened.

    What can't be found or opened is added to `failures`, and doesn't stop the rest.
    """
    session = session_of(options)
    seen: set[str] = set()
    unmatched = []
    for candidate in _all_candidates(targets, options, failures):
        if str(candidate.location) in seen:  # a shard of a checkpoint that came earlier
            continue
        try:
            checkpoint = open_candidate(candidate, options)
        except CkptscopeError as error:
            failures.append(error)
            continue
        with checkpoint:
            seen.update(file.path for file in checkpoint.manifest.files)
            unmatched.append(checkpoint.unmatched_globs)
            yield checkpoint
    mention_unmatched(unmatched, session)


def _all_candidates(
    targets: Targets, options: Loading, failures: list[CkptscopeError]
) -> Iterator[Candidate]:
    for target in as_list(targets):
        try:
            candidates = resolve(target, options, Scope.ALL, failures.append)
        except CkptscopeError as error:
            failures.append(error)
            continue
        yield from candidates


def _open_composite(
    composite: Composite, candidates: Mapping[str, Candidate], options: Loading
) -> Checkpoint:
    from ckptscope.loading.composite import CompositeCheckpoint

    # The options select among the tensors of the whole, so each component lists all of its own.
    component_options: Loading = {
        "all": options.get("all", False),
        "seek_companions": options.get("seek_companions", False),
    }
    files = OpenFiles()
    components = {}
    with _closing_on_error(files):
        for name, candidate in candidates.items():
            components[name] = open_candidate(candidate, component_options)
            files.add(components[name].files)
        return CompositeCheckpoint(composite, components, files, options)


def _nothing_selected(checkpoint: Checkpoint, options: Loading) -> UsageError:
    hint = "loosen --exclude"
    include = globs_of(options.get("include"))
    if include:
        labels = (tensor.label for tensor in checkpoint.unselected)
        hint = did_you_mean(include[0].strip("*."), labels)
    message = f"no tensor of {checkpoint.manifest.path} is selected"
    return UsageError(message, f"a glob must match a whole name; {hint}")


@contextmanager
def _closing_on_error(files: OpenFiles) -> Iterator[None]:
    try:
        yield
    except BaseException:
        files.close()
        raise
