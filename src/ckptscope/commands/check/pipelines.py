"""Gives one answer for a diffusers pipeline, from those on its parts and the rules on the whole."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckptscope.checks.loading.answer import Answer, answer_of
from ckptscope.checks.loading.loaders import Loader, variant_of
from ckptscope.commands.check.results import Checked, CheckedPipeline
from ckptscope.core.findings import Verdict
from ckptscope.core.formatting import some_of
from ckptscope.core.rules import Passed, Result, Undecided, rule, rules_in, run_rules
from ckptscope.layouts.pipelines import Pipeline
from ckptscope.sources.location import Location


@dataclass(frozen=True)
class Whole:
    """A pipeline, with the verdict on the weights that diffusers takes for each component."""

    pipeline: Pipeline
    components: Mapping[str, Checked]


def judge_pipeline(
    pipeline: Pipeline, found: Mapping[Location, Checked], lost: Sequence[Checked], is_asked: bool
) -> CheckedPipeline:
    """Return the verdict on a whole pipeline.

    Args:
        pipeline: What its index lists.
        found: The verdict on each checkpoint that was examined, by its file.
        lost: The verdict on each of its parts that lacks a file.
        is_asked: Whether `--for` asked if it loads.
    """
    whole = Whole(pipeline, dict(_components(pipeline, found)))
    path = str(pipeline.file.parent)
    parts = [*lost, *whole.components.values()]
    if any(part.loads is False for part in parts):
        answer = Answer(Loader.DIFFUSERS, False)
    else:
        answer = answer_of(Loader.DIFFUSERS, run_rules(rules_in(globals()), whole, path))

    verdicts = {Verdict.PASS, *(part.verdict for part in parts)}
    if answer.loads is False:
        verdicts.add(Verdict.FAIL)
    elif answer.loads is None and is_asked:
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
