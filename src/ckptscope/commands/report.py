"""Gathers all that the other commands say of one model, for the page that `report` writes."""

from collections import defaultdict
from dataclasses import dataclass

from ckptscope.checks.loading.answer import Answer
from ckptscope.commands.check.command import check
from ckptscope.commands.check.results import Check
from ckptscope.commands.diff.command import diff
from ckptscope.commands.diff.comparison import Comparison
from ckptscope.commands.inspect import Overview, overview_of
from ckptscope.commands.memory import estimator
from ckptscope.commands.meta import Metadata
from ckptscope.commands.stats import Statistics, stats
from ckptscope.commands.tokens import chat_prompt
from ckptscope.core.documents import Json, document
from ckptscope.core.errors import CkptscopeError
from ckptscope.core.findings import Verdict
from ckptscope.core.showing import viewable
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.opening import open_model
from ckptscope.loading.options import Options, globs_of, loading, session_of
from ckptscope.loading.stores import real_names
from ckptscope.model.names import layer_of
from ckptscope.sources.session import Target

_USERS_TURN = "Hello!"


@dataclass(frozen=True)
class Spread:
    """The standard deviation of the tensors that have one role in a stack.

    Attributes:
        stack: What comes before a layer's number in their names.
        role: What comes after it.
        by_layer: By each layer's number, the widest deviation and the tensor that has it.
    """

    stack: str
    role: str
    by_layer: dict[int, tuple[float, str]]


@viewable
@dataclass(frozen=True)
class Report:
    """The result of `report`.

    Attributes:
        overview: What `inspect` says.
        check: What `check` says.
        metadata: What `meta` says.
        statistics: What `stats` says; None where no values were read.
        comparison: What `diff` says, if another model was named.
        float_names: The name that each quantized weight is measured under, by that of its codes.
        chat_prompt: What the chat template makes of a user's turn, if there is one that works.
        output: The page's path, once it is written.
    """

    overview: Overview
    check: Check
    metadata: Metadata
    statistics: Statistics | None
    comparison: Comparison | None
    float_names: dict[str, str]
    chat_prompt: str | None
    output: str | None = None

    @property
    def ok(self) -> bool:
        """Whether the model passes `check`."""
        return self.check.ok

    @property
    def verdict(self) -> Verdict:
        """The worst verdict on any of the model's checkpoints."""
        return self.check.worst_first[0].verdict

    @property
    def answer(self) -> Answer | None:
        """Whether the model loads; None for one that `check` takes only in parts."""
        path = self.overview.manifest.path
        answers = {checked.manifest.path: checked.answer for checked in self.check.checkpoints}
        answers |= {pipeline.path: pipeline.answer for pipeline in self.check.pipelines}
        return answers.get(path)

    @property
    def spreads(self) -> list[Spread]:
        """The spread of each role that several layers have, with the matrices' first."""
        if self.statistics is None:
            return []
        return _spreads_in(self.statistics)

    def to_json(self) -> Json:
        """Return what `--json` prints."""
        fields = document(ok=self.ok, output=self.output, verdict=self.verdict, comparison=None)
        if self.comparison:
            fields["comparison"] = self.comparison.verdict
        return fields


def gather(
    target: Target, against: Target | None, quick: bool, context: int | None, options: Options
) -> Report:
    """Run the commands whose results make a model's page.

    Args:
        target: The model. Its quantized weights are measured as floats.
        against: The model to compare it with, which is the comparison's A.
        quick: Read no values.
        context: The tokens to estimate memory for, in place of the trained length.
        options: As for `open`.

    Raises:
        CkptscopeError: As those commands do; or some of the model could not be checked.
    """
    session = session_of(options)
    estimate = estimator(context, batch=1, runtime=None, cache_dtype=None, memory=None)
    with open_model(target, loading(options, seek_companions=True)) as checkpoint:
        manifest = checkpoint.manifest
        name = real_names(checkpoint.files.locations).get(manifest.path)
        overview = overview_of(checkpoint)._replace(name=name)
        is_whole = not (options.get("include") or options.get("exclude") or manifest.unreadable)
        if is_whole and not checkpoint.model.config_fault:
            overview = overview._replace(memory=estimate(checkpoint))
        float_names = checkpoint.float_names
        prompt = _prompt_of(checkpoint)
        metadata = Metadata(manifest, config=checkpoint.model.config_if_readable)
        has_values = checkpoint.format.has_values and not manifest.unreadable
        resolved = target
        if checkpoint.location and not checkpoint.component:  # whose state key needs the folder
            resolved = checkpoint.location  # so that a folder isn't searched again

    # This takes the whole target, since a folder's other files have a say in its verdict.
    trust_config = options.get("trust_config", False)
    checked = check(target, quick=quick, trust_config=trust_config, session=session)
    if checked.failures:  # a page without the whole verdict would mislead
        raise checked.failures[0]

    statistics = None
    if has_values and not quick:
        statistics = _statistics(resolved, float_names, options)
    comparison = None
    if against:
        comparison = diff(against, resolved, structure=quick, **options)
    return Report(overview, checked, metadata, statistics, comparison, float_names, prompt)


def _statistics(target: Target, float_names: dict[str, str], options: Options) -> Statistics:
    """Measure the selected tensors, and quantized weights as floats."""
    own = options.copy()
    if float_names and (globs := globs_of(options.get("include"))):
        # The globs chose the codes by their stored names, and may match nothing once those decode.
        own["include"] = [*globs, *float_names.values()]
        own["session"] = session_of(options).without_remarks()
    return stats(target, collapse=True, histogram=True, dequantize=bool(float_names), **own)


def _prompt_of(checkpoint: Checkpoint) -> str | None:
    try:
        return chat_prompt(checkpoint.manifest.path, checkpoint.model.tokenizer, _USERS_TURN)
    except CkptscopeError:  # it has no template, or `check` says what is wrong with it
        return None


def _spreads_in(statistics: Statistics) -> list[Spread]:
    by_role: dict[tuple[bool, str, str], dict[int, tuple[float, str]]] = defaultdict(dict)
    for tensor in statistics.manifest.tensors:
        measured = statistics.tensors[tensor.name].stats
        layer = layer_of(tensor.label)
        if not (layer and measured and measured.std):
            continue
        is_vector = len(tensor.shape) < 2
        by_layer = by_role[is_vector, layer.stack, layer.role]
        # Of a layer's experts, the widest spread stands for all.
        own = measured.std, tensor.name
        by_layer[layer.number] = max(own, by_layer.get(layer.number, own))

    spreads = []
    for (_, stack, role), by_layer in sorted(by_role.items()):
        if len(by_layer) > 1:
            spreads.append(Spread(stack, role, dict(sorted(by_layer.items()))))
    return spreads
