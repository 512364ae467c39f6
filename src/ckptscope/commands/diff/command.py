"""`diff`: two checkpoints of any formats, and the cause of what differs."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Unpack

from ckptscope.checks.checksums import refuse_corrupt
from ckptscope.commands.diff.comparison import Comparison, Likeness
from ckptscope.commands.diff.found_map import found_map
from ckptscope.compare.adapter_review import apply_adapter, review
from ckptscope.compare.causes.differences import Differences
from ckptscope.compare.causes.explain import explain
from ckptscope.compare.content.matcher import pair_by_content
from ckptscope.compare.matchers.adapters import pair_adapters
from ckptscope.compare.matchers.anonymous import pair_anonymous
from ckptscope.compare.matchers.batch_norms import pair_fused_norms
from ckptscope.compare.matchers.quantized import stored_alike
from ckptscope.compare.matchers.weight_norms import weight_norms_folded
from ckptscope.compare.matches import Match, Operand
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.model_config import read_stated
from ckptscope.compare.pairing import Pairing
from ckptscope.compare.pairs import judged
from ckptscope.compare.settings import compare_settings
from ckptscope.compare.verdicts import expectation, likeness, names_of, sorted_out, spellings
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import some_of
from ckptscope.loading.adapters import Applied, open_applied
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Options, globs_of, loading, session_of
from ckptscope.loading.targets import StateDict, mention_unmatched
from ckptscope.loading.whole import open_undamaged
from ckptscope.model.selection import glob_matcher, unmatched
from ckptscope.scan.crc import CrcLog
from ckptscope.sources.inputs import recording_inputs
from ckptscope.sources.output import claim, write_whole
from ckptscope.sources.session import Session, Target
from ckptscope.userfiles.name_maps import NameMap, read_renames
from ckptscope.userfiles.renames import Renames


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
    **options: Unpack[Options],
) -> Comparison:
    """With `structure`, or a config on either side, only the headers are read.

    With an `adapter`, B is compared with A plus that adapter. `write_map` implies `by_content`,
    and replaces an existing file only with `force`.
    """
    session, by_content = session_of(options), by_content or write_map is not None
    renames = read_renames(name_map, session)
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(_open(target, key, options))
            for target, key in ((a, state_key_a), (b, state_key_b))
        )
        structure = structure or not (first.format.has_values and second.format.has_values)
        if structure and (expect_same or by_content):
            flag = "--expect-same" if expect_same else "--by-content"
            raise UsageError(
                f"{flag} needs the values", "drop --structure, and name files with weights"
            )
        for warning in (*first.passed_over(), *second.passed_over()):
            session.notify(warning)
        applied = (
            stack.enter_context(open_applied(adapter, first, adapter_scale, session))
            if adapter
            else None
        )
        stated = [
            read_stated(first, applied.config_changes if applied else {}),
            read_stated(second),
        ]
        unread = [error for side in stated for error in side.unread]
        if unread and expect_same_settings:
            raise unread[0]
        if write_map is not None:
            claim([Path(write_map)], force)
        opened = [first, second, *([applied.checkpoint] if applied else [])]
        log = CrcLog(item for side in opened for item in side.contents.recorded_checksums())
        measurer = Measurer(log.watching(reduce(or_, (side.store for side in opened))), session)
        reader = None if structure else measurer
        pairing, causes = _paired(first, second, renames, applied, reader, session)
        ambiguous = pair_by_content(pairing, measurer) if by_content else []
        matches, left_a, left_b = _selected(pairing, options, has_others=bool(ambiguous))
        pairs = judged(matches, reader)
        for side in opened if reader else ():
            refuse_corrupt(
                side, [operand.values for match in matches for operand in match[:2]], log, session
            )
        pairs, merge = (
            review(pairs, {item.key for item in left_a}, applied) if applied else (pairs, None)
        )
        unpaired = sorted_out(left_a, left_b, first, second)
        causes += explain(
            Differences(first, second, pairs, unpaired.a, unpaired.b, reader, by_content)
        )
    settings = compare_settings(*stated)
    causes += [f"some settings were not compared: {error.message}" for error in unread]
    verdict = likeness(pairs, unpaired, tolerance, bool(ambiguous))
    expectations = [
        expectation(glob, pairs, unpaired, tolerance, strict) for glob in globs_of(expect_same)
    ]
    ok = verdict is Likeness.IDENTICAL or (verdict is Likeness.EQUIVALENT and not strict)
    ok = not any(item.changed for item in expectations) if expectations else ok
    if expect_same_settings and not settings.compared:
        raise UsageError(
            "--expect-same-settings found no setting that both sides state",
            "name folders with a config.json, or GGUF files",
        )
    comparison = Comparison(
        first.manifest,
        second.manifest,
        verdict,
        ok and not (expect_same_settings and settings.differences),
        not structure,
        tolerance,
        [*(merge.causes if merge else ()), *causes],
        sorted(pairs, key=lambda pair: -pair.badness),
        names_of(unpaired.a),
        names_of(unpaired.b),
        names_of(unpaired.ignored),
        expectations,
        unpaired,
        settings,
        merge,
        ambiguous,
    )
    if write_map is not None:
        write_whole(
            Path(write_map), found_map(comparison, Path(write_map).suffix.lower()).encode(), force
        )
        session.notify(f"wrote {write_map}")
    return comparison


def _open(target: Target | StateDict, state_key: str | None, options: Options) -> Checkpoint:
    """Globs apply after pairing, since the two sides may spell a name differently."""
    own = loading(options, seek_companions=True)
    own["include"] = own["exclude"] = ()
    if state_key:
        own["state_key"], own["all"] = state_key, False
    checkpoint = open_undamaged(target, own)
    if checkpoint.quantized and checkpoint.model.config_fault:
        checkpoint.close()
        raise checkpoint.model.config_fault
    return checkpoint


def _paired(
    a: Checkpoint,
    b: Checkpoint,
    renames: Renames,
    applied: Applied | None,
    reader: Measurer | None,
    session: Session,
) -> tuple[Pairing, list[str]]:
    """By names and conventions; and what had to be assumed."""
    pairing = Pairing(a, b, () if applied else stored_alike(a, b, reader))
    if applied:
        apply_adapter(pairing.left_a, applied)
    pair_adapters(pairing, reader)
    with weight_norms_folded(pairing):
        pairing.by_name(renames)
    if renames.unused:
        session.notify(f"no tensor matches these names in the map: {some_of(renames.unused, 10)}")
    if reader is None:
        return pairing, []
    causes = pair_fused_norms(pairing, reader)
    pair_anonymous(pairing, reader)  # last, or a fresh norm's zeros would pair with any others
    return pairing, causes


def _selected(
    pairing: Pairing, options: Options, has_others: bool
) -> tuple[list[Match], list[Operand], list[Operand]]:
    include, exclude = globs_of(options.get("include")), globs_of(options.get("exclude"))
    included, excluded = glob_matcher(include or ["*"]), glob_matcher(exclude)

    def wanted(*operands: Operand) -> bool:
        names = spellings(*operands)
        return any(map(included, names)) and not any(map(excluded, names))

    everything = [
        *(side for match in pairing.matches for side in (match.a, match.b)),
        *pairing.left_a.values(),
        *pairing.left_b.values(),
    ]
    mention_unmatched(
        [unmatched([*include, *exclude], spellings(*everything))], session_of(options)
    )
    matches = [match for match in pairing.matches if wanted(match.a, match.b)]
    left_a, left_b = (
        list(filter(wanted, side.values())) for side in (pairing.left_a, pairing.left_b)
    )
    if not (has_others or matches or left_a or left_b):
        raise UsageError(
            "there are no tensors to compare", "check the files, --include and --exclude"
        )
    return matches, left_a, left_b
