"""Gives one answer for a diffusers pipeline, from those on its parts and the rules on the whole."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckptscope.checks.loading.answer import Answer, answer_of
from ckptscope.checks.loading.loaders import Loader, variant_of
from ckptscope.commands.check.results import Checked, CheckedPipeline
from ckptscope.core.findings import Verdict
from ckptscope.core.formatting import some_of
from ckptscope.core.rules import Passed, Report, Result, Undecided, rule, rules_in, run_rules
from ckptscope.layouts.pipelines import Pipeline
from ckptscope.sources.location import Location


@dataclass(frozen=True)
class Whole:
    """A pipeline, with the verdict on the weights that diffusers takes for each component."""

    pipeline: Pipeline
    components: Mapping[str, Checked]


def examine_whole(pipeline: Pipeline, found: Mapping[Location, Checked]) -> tuple[Whole, Report]:
    """Run the rules on a whole pipeline, given the verdict on each checkpoint by its file."""
    whole = Whole(pipeline, dict(_components(pipeline, found)))
    return whole, run_rules(rules_in(globals()), whole, str(pipeline.file))


def judge_pipeline(
    whole: Whole, report: Report, faulty: Sequence[Checked], is_asked: bool
) -> CheckedPipeline:
    """Return the verdict on a whole pipeline.

    Args:
        whole: The pipeline.
        report: What the rules on the whole came to.
        faulty: The verdict on each of its parts that has findings, and is no checkpoint.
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
    worst = max(verdicts, key=list(Verdict).index)
    return CheckedPipeline(path, worst, answer, [part.manifest.path for part in parts])


def _components(
    pipeline: Pipeline, found: Mapping[Location, Checked]
) -> Iterator[tuple[str, Checked]]:
    """Yield each component's name, with the verdict on the file that a loader takes for it."""

    def preference(file: Location) -> tuple[bool, str]:
        return found[file].loader is None, variant_of(file.name)

    for name in pipeline.components:
        folder = pipeline.file.parent.child(name)
        if files := [file for file in found if file.parent == folder]:
            yield name, found[min(files, key=preference)]


@rule("components-load", loading=True)
def components_load(whole: Whole) -> Iterator[Result]:
    """A pipeline is known to load only if each of its models is."""
    proved = {name for name, checked in whole.components.items() if checked.loads}
    if others := [name for name in whole.pipeline.components if name not in proved]:
        yield Undecided(f"it isn't known for its {some_of(others)}")
    yield Passed()
