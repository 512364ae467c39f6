"""`diff`: compares two checkpoints of any formats, and names the causes of what differs."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Unpack

from ckptscope.checks.checksums import refuse_corrupt
from ckptscope.commands.diff.comparison import Comparison
from ckptscope.commands.diff.found_map import FoundMap
from ckptscope.commands.diff.pairs import Pair, unpaired_tensors
from ckptscope.commands.outputs import local_output
from ckptscope.compare.causes.cause import Cause, CauseCode
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.settings.comparing import SettingsComparison, compare_settings
from ckptscope.compare.settings.difference import SettingDifference
from ckptscope.compare.settings.model_config import read_model_config
from ckptscope.compare.verdicts import DiffVerdict, Expectation, check_expectation, diff_verdict
from ckptscope.compare.weights import Request, WeightsComparison, compare_weights
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import some_of
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.opening import open_undamaged
from ckptscope.loading.options import Options, globs_of, loading, session_of
from ckptscope.loading.targets import StateDict, mention_unmatched
from ckptscope.model.quantization.config_files import QUANTIZATION_KEYS
from ckptscope.scan.crc import CrcLog
from ckptscope.sources.inputs import recording_inputs
from ckptscope.sources.output import claim, write_whole
from ckptscope.sources.session import Session, Target
from ckptscope.transforms.adapters import FittedAdapter, open_adapter
from ckptscope.userfiles.name_maps import NameMap, read_renames

ALLOW_QUANTIZATION = "quantization"


@checked_arguments
@recording_inputs()
def diff(
    a: Target | StateDict,
    b: Target | StateDict,
    *,
    structure: bool = False,
    tolerance: float = 0,
    strict: bool = False,
    expect_same: Sequence[str] = (),
    name_map: NameMap | None = None,
    state_key_a: str | None = None,
    state_key_b: str | None = None,
    adapter: Target | None = None,
    adapter_scale: float | None = None,
    by_content: bool = False,
    write_map: Target | None = None,
    force: bool = False,
    expect_same_settings: bool = False,
    allow: Sequence[str] = (),
    **options: Unpack[Options],
) -> Comparison:
    """Compare two checkpoints, tensor by tensor.

    Args:
        a: The reference checkpoint, as a file, a folder, a URL or a state dict.
        b: The checkpoint to compare with it, in any of those forms.
        structure: Compare only names, shapes and dtypes, from the headers. This is implied if
            either side is a config, which has no values.
        tolerance: The relative L2 error up to which a changed tensor counts as equal.
        strict: Make the result `ok` only if the checkpoints are identical, and not if they are
            merely equivalent.
        expect_same: Globs for the tensors that must be unchanged. If any are given, other tensors
            don't affect `ok`.
        name_map: A file or a dict that maps either side's names to the other's.
        state_key_a: The entry of `a` that holds its weights. It overrides `state_key`.
        state_key_b: The entry of `b` that holds its weights. It overrides `state_key`.
        adapter: An adapter, such as a LoRA, to apply to `a` before comparing.
        adapter_scale: The strength at which to apply the adapter.
        by_content: Pair tensors by their values, where their names don't match.
        write_map: A file to write the pairs to, as a name map from `a` to `b`. It implies
            `by_content`.
        force: Let `write_map` replace an existing file.
        expect_same_settings: Make the result not `ok` if a setting differs, or if `b` has lost one.
        allow: The names of settings that may differ. The name `quantization` counts a tensor as
            equal if its error is what its quantization scheme explains.
        **options: `state_key`, `all`, `include`, `exclude`, `trust_config` and `session`, as for
            `open`.

    Returns:
        The verdict, the causes of any difference, and the error of each pair of tensors.

    Raises:
        AccessError: Either side doesn't exist or can't be read, or the map can't be written.
        DamageError: Either side is damaged.
        UsageError: An argument needs something that these checkpoints lack, such as values or
            settings.
    """
    session = session_of(options)
    map_path = None if write_map is None else local_output(write_map)
    by_content = by_content or map_path is not None
    renames = read_renames(name_map, session)
    with ExitStack() as stack:
        first = stack.enter_context(_open(a, state_key_a, options))
        second = stack.enter_context(_open(b, state_key_b, options))
        reads_values = not structure and first.format.has_values and second.format.has_values
        if not reads_values:
            _refuse_flags_that_need_values(expect_same, by_content)
        for warning in (*first.passed_over(), *second.passed_over()):
            session.notify(warning)
        fitted = None
        if adapter:
            fitted = stack.enter_context(open_adapter(adapter, first, adapter_scale, session))

        settings, unread = _compare_settings(first, second, fitted, expect_same_settings)
        settings = replace(settings, differences=_to_report(settings, globs_of(allow)))
        if map_path is not None:
            claim([map_path], force)
        include, exclude = globs_of(options.get("include")), globs_of(options.get("exclude"))
        request = Request(renames, fitted, by_content, include, exclude)
        found = _compare_weights(first, second, request, reads_values, session)

    if ALLOW_QUANTIZATION in globs_of(allow):
        pairs = [replace(pair, is_allowed=bool(pair.is_as_expected)) for pair in found.pairs]
        found = replace(found, pairs=pairs)
    goal = _Goal(tolerance, strict, globs_of(expect_same), expect_same_settings)
    comparison = _comparison(first, second, found, settings, unread, goal, reads_values)
    if map_path is not None:
        found_map = FoundMap(first, second, found.pairs, found.unpaired, found.ambiguous)
        write_whole(map_path, found_map.text(map_path.suffix.lower()).encode(), force)
        session.notify(f"wrote {write_map}")
    return comparison


@dataclass(frozen=True)
class _Goal:
    """What the user counts as a success."""

    tolerance: float
    strict: bool
    expect_same: Sequence[str]
    expect_same_settings: bool

    def is_met(
        self, verdict: DiffVerdict, expectations: list[Expectation], settings: SettingsComparison
    ) -> bool:
        if self.expect_same_settings and not all(own.is_allowed for own in settings.differences):
            return False
        if expectations:
            return not any(expectation.changed for expectation in expectations)
        if self.strict:
            return verdict is DiffVerdict.IDENTICAL
        return verdict is not DiffVerdict.DIFFERENT


def _open(target: Target | StateDict, state_key: str | None, options: Options) -> Checkpoint:
    own = loading(options, seek_companions=True)
    # Globs apply after pairing, since the two sides may spell a name differently.
    own["include"] = own["exclude"] = ()
    if state_key:
        own["state_key"] = state_key
        own["all"] = False
    checkpoint = open_undamaged(target, own)
    if checkpoint.quantized and checkpoint.model.config_fault:
        checkpoint.close()
        raise checkpoint.model.config_fault
    return checkpoint


def _refuse_flags_that_need_values(expect_same: Sequence[str], by_content: bool) -> None:
    hint = "drop --structure, and name files with weights"
    if expect_same:
        raise UsageError("--expect-same needs the values", hint)
    if by_content:
        raise UsageError("--by-content needs the values", hint)


def _compare_settings(
    a: Checkpoint, b: Checkpoint, adapter: FittedAdapter | None, must_compare: bool
) -> tuple[SettingsComparison, list[Cause]]:
    """Return how the settings differ, and a cause for each file that could not be read."""
    config_a = read_model_config(a.model, adapter.config_changes if adapter else None)
    config_b = read_model_config(b.model)
    unread = [*config_a.unread.values(), *config_b.unread.values()]
    settings = compare_settings(config_a, config_b)
    if must_compare and unread:
        raise unread[0]
    if must_compare:
        _refuse_forbidden_settings(a, b)
        _refuse_forbidden_settings(b, a)
    if must_compare and not settings.compared:
        raise UsageError(
            "--expect-same-settings found no setting that both sides state",
            "name folders with a config.json, or GGUF files",
        )
    messages = [f"some settings were not compared: {error.message}" for error in unread]
    return settings, [Cause(CauseCode.NOT_CHECKED, message) for message in messages]


def _to_report(settings: SettingsComparison, allow: Sequence[str]) -> list[SettingDifference]:
    """Return the differences, with those marked that are allowed."""
    if not settings.compared:  # one side is a bare file, which never had settings
        return []
    differences = (own for own in settings.differences if not _is_of_quantizing(own))
    return [replace(own, is_allowed=own.is_among(allow)) for own in differences]


def _is_of_quantizing(difference: SettingDifference) -> bool:
    """Return whether it says that only one side is quantized, as the tensors show anyway."""
    is_one_sided = None in (difference.a, difference.b)
    return is_one_sided and difference.name.rpartition(".")[2] in QUANTIZATION_KEYS


def _refuse_forbidden_settings(own: Checkpoint, other: Checkpoint) -> None:
    """Refuse where a server withholds a side's config, or a file that the other side has.

    Such a server also forbids files that it lacks, so any other file counts as absent.
    """
    for name in own.companions.forbidden:
        if name == "config.json" or own.composite or other.companions.data(name):
            own.companions.refuse_forbidden(name)


def _compare_weights(
    a: Checkpoint, b: Checkpoint, request: Request, reads_values: bool, session: Session
) -> WeightsComparison:
    """Compare the weights, and refuse values that fail the checksums which their files record."""
    opened = [a, b]
    if request.adapter:
        opened.append(request.adapter.checkpoint)
    log = CrcLog(checksum for one in opened for checksum in one.contents.recorded_checksums())
    measurer = None
    if reads_values:
        store = reduce(or_, (checkpoint.store for checkpoint in opened))
        measurer = Measurer(log.watching(store), session)

    found = compare_weights(a, b, request, measurer)
    if unused := request.renames.unused:
        session.notify(f"no tensor matches these names in the map: {some_of(unused, 10)}")
    mention_unmatched([found.unmatched_globs], session)
    if reads_values:
        read = [weight.values for pair in found.pairs for weight in (pair.a, pair.b)]
        for checkpoint in opened:
            refuse_corrupt(checkpoint, read, log, session)
    return found


def _comparison(
    a: Checkpoint,
    b: Checkpoint,
    found: WeightsComparison,
    settings: SettingsComparison,
    unread: list[Cause],
    goal: _Goal,
    reads_values: bool,
) -> Comparison:
    pairs, unpaired, tolerance = found.pairs, found.unpaired, goal.tolerance
    verdict = diff_verdict(pairs, unpaired, tolerance, bool(found.ambiguous))
    expectations = [
        check_expectation(glob, pairs, unpaired, tolerance, goal.strict)
        for glob in goal.expect_same
    ]
    causes = found.causes + unread
    listed = [Pair.of(pair, tolerance, b.prefix) for pair in pairs]
    return Comparison(
        a=a.manifest,
        b=b.manifest,
        verdict=verdict,
        ok=goal.is_met(verdict, expectations, settings),
        values_compared=reads_values,
        tolerance=tolerance,
        causes=[cause.message for cause in causes],
        cause_codes=[cause.code.value for cause in causes],
        pairs=sorted(listed, key=lambda pair: -pair.sort_error),
        expectations=expectations,
        settings=settings.differences,
        settings_compared=settings.compared,
        settings_not_compared=settings.one_sided,
        adapter=found.merge,
        ambiguous=found.ambiguous,
        _only_in_a=unpaired_tensors(unpaired.a),
        _only_in_b=unpaired_tensors(unpaired.b),
        _ignored=unpaired_tensors(unpaired.ignored),
    )
