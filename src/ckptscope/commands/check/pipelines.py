"""Gives one answer for a diffusers pipeline, from those on its parts and the rules on the whole."""

from collections.abc import Iterator, Mapping, Sequence

from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.fitting import fit
from ckptscope.architectures.lookup import full_config
from ckptscope.checks.loading import misfits
from ckptscope.checks.loading.answer import Answer, answer_of
from ckptscope.checks.loading.loaders import LIBRARIES, Loader, proviso_for, variant_of
from ckptscope.checks.loading.pipelines import classes
from ckptscope.checks.loading.pipelines.joints import Joint, joints_of
from ckptscope.commands.check.components import Component
from ckptscope.commands.check.results import Checked, CheckedPipeline
from ckptscope.commands.check.whole import Whole
from ckptscope.core.errors import DamageError
from ckptscope.core.findings import NOT_CHECKED, Verdict
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.rules import (
    Failed,
    Loads,
    Passed,
    Report,
    Result,
    Skipped,
    Undecided,
    rule,
    rules_in,
    run_rules,
)
from ckptscope.layouts.names import CONFIG
from ckptscope.layouts.pipelines import Pipeline
from ckptscope.sources.location import Location
from ckptscope.sources.session import Session


def examine_whole(
    pipeline: Pipeline, found: Mapping[Location, Checked], session: Session
) -> tuple[Whole, Report]:
    """Run the rules on a whole pipeline, given the verdict on each checkpoint by its file."""
    files = dict(_files_taken(pipeline, found))
    whole = Whole(pipeline, files, {name: found[file] for name, file in files.items()}, session)
    return whole, run_rules(rules_in(globals()), whole, str(pipeline.file))


def judge_pipeline(
    whole: Whole, report: Report, faulty: Sequence[Checked], is_asked: bool
) -> CheckedPipeline:
    """Return the verdict on a whole pipeline.

    Args:
        whole: The pipeline.
        report: The results of the rules on the whole pipeline.
        faulty: The verdict on each of its parts that has findings, and is not a checkpoint.
        is_asked: Whether `--for` asked if it loads.
    """
    path = str(whole.pipeline.file.parent)
    parts = [*faulty, *whole.components.values()]
    if any(part.loads is False for part in parts):
        answer = Answer(Loader.DIFFUSERS, False)
    else:
        answer = answer_of(Loader.DIFFUSERS, report)

    verdicts = {Verdict.PASS, *(part.verdict for part in parts)}
    if answer.loads is None and is_asked:
        verdicts.add(Verdict.UNVERIFIED)
    worst = max(verdicts, key=Verdict.gravity)
    paths = [part.manifest.path for part in parts]
    not_checked = [item.brief for item in report.findings if item.code == NOT_CHECKED]
    return CheckedPipeline(path, worst, answer, paths, report.checked, not_checked)


def _files_taken(
    pipeline: Pipeline, found: Mapping[Location, Checked]
) -> Iterator[tuple[str, Location]]:
    """Yield each component's name, with the file that a loader takes for it."""

    def preference(file: Location) -> tuple[bool, str]:
        return found[file].loader is None, variant_of(file.name)

    for name in pipeline.components:
        folder = pipeline.file.parent.child(name)
        if files := [file for file in found if file.parent == folder]:
            yield name, min(files, key=preference)


@rule(
    "pipeline-class",
    code="invalid-config",
    remedy="add what it lacks to the index, or pass that to from_pretrained",
    loading=True,
)
def pipeline_class(whole: Whole) -> Iterator[Result]:
    """A pipeline's index must name each component that its class can't do without."""
    signature = classes.signature_of(whole.class_name)
    if signature is None:
        named = clip(whole.class_name, 60) or "its class"
        yield Undecided(f"{named} is not among the pipelines of {classes.release()}")
        return
    if lacking := [name for name in signature.required if name not in whole.pipeline.classes]:
        yield Failed(f"it names no {some_of(lacking)}, which {whole.class_name} needs")
    variant = min(whole.variants, default="")
    yield Loads(classes.release(), whole.class_name, proviso=proviso_for(variant))


@rule(
    "one-variant",
    code="missing-file",
    remedy="download the same variant of each component, or the files that have none",
    loading=True,
)
def one_variant(whole: Whole) -> Iterator[Result]:
    """A pipeline's components must all load with one `variant`, or with none."""
    if not whole.variants:
        yield Failed("its components' weights are there only as different variants")
    yield Passed()


@rule("components-load", loading=True)
def components_load(whole: Whole) -> Iterator[Result]:
    """A pipeline is known to load only if each of its parts is."""
    if others := [name for name in whole.taken if not _is_known_to_load(whole, name)]:
        yield Undecided(f"it isn't known for its {some_of(others)}")
    yield Passed()


def _is_known_to_load(whole: Whole, name: str) -> bool:
    if whole.library_of(name) not in LIBRARIES:
        return False
    if name in whole.pipeline.components:
        checked = whole.components.get(name)
        return bool(checked and checked.loads and checked.loader == whole.library_of(name))
    return Component(whole.pipeline, name).is_known_to_build


@rule(
    "component-classes",
    code="config-mismatch",
    remedy="name the component's own class in the index, or take the one that was saved with it",
    loading=True,
)
def component_classes(whole: Whole) -> Iterator[Result]:
    """Each model's weights must fit the class that the index names, if its config has another."""
    for name, checked in whole.components.items():
        named = whole.pipeline.classes[name]
        if not checked.loads or checked.answer.model_class == named or name not in whole.taken:
            continue
        try:
            problem = _misfit_with_named_class(whole, name)
        except RefusedError as error:
            problem = str(error)
        except (NotKnownError, DamageError):
            yield Undecided(f"whether its {name} loads as {clip(named, 60)} is not known")
            continue
        if problem:
            names = (
                f"{clip(named, 60)} for its {name}, whose own class is {checked.answer.model_class}"
            )
            yield Failed(f"it names {names}: {problem}")
    yield Passed()


def _misfit_with_named_class(whole: Whole, name: str) -> str | None:
    """Return why a model's tensors don't fit the class that the index names, if they don't."""
    config = full_config(whole.stated_config(name))
    class_name = whole.pipeline.classes[name]
    if config.library == "diffusers":
        class_name = config.entry["name"]
    stored = whole.shapes_of(name)
    result = fit(Architecture(config, class_name), stored)
    if result.missing:
        return f"{misfits.listed(misfits.labels_of(result.missing, stored))} missing"
    if result.misshapen:
        return misfits.misshapen_text(result.misshapen, CONFIG)
    if result.unknown:
        raise NotKnownError(f"the shape of {result.unknown[0]} is not known")
    return None


def _has_unknown_joints(whole: Whole) -> bool:
    return len(whole.pipeline.components) > 1 and not joints_of(whole.class_name)


@rule("joints-known", when=_has_unknown_joints, needs=pipeline_class)
def joints_known(whole: Whole) -> Iterator[Result]:
    """A pipeline's models are checked against each other only if its class is a known one."""
    yield Skipped("whether its models fit each other, which shows only when it is called")


@rule(
    "parts-fit",
    code="config-mismatch",
    remedy="take all of a pipeline's parts from one family of models",
    needs=pipeline_class,
    loading=True,
)
def parts_fit(whole: Whole) -> Iterator[Result]:
    """A pipeline's denoiser must take the sizes that its VAE and its text encoders give."""
    blamed: set[str] = set()
    for joint in joints_of(whole.class_name):
        givers = [name for name in joint.givers if name in whole.configs]
        if not _can_be_judged(whole, joint) or blamed.intersection(givers):
            continue
        try:
            misfit = joint.misfit(whole.configs)
        except NotKnownError as error:
            yield Undecided(f"the size of its {joint.what} isn't known, since {error}")
            continue
        if misfit:
            blamed.update(givers)
            yield Failed(
                f"its {joint.taker} doesn't take the {joint.what} of its {' and '.join(givers)}, "
                f"so the first call raises: {misfit}"
            )
        yield Passed(joint.what, heading="that its models agree on the size of")
    yield Passed()


def _can_be_judged(whole: Whole, joint: Joint) -> bool:
    """Return whether a pipeline has a joint, between parts that have no fault of their own."""
    for name in (joint.taker, *joint.givers):
        checked = whole.components.get(name)
        if name in whole.configs and (checked is None or checked.loads is False):
            return False
    return joint.is_in(whole.configs)
