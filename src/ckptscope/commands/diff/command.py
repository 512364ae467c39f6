"""`diff`: two checkpoints of any formats, and the cause of what differs."""

from collections.abc import Sequence
from typing import Unpack

from ckptscope.checks.checksums import refuse_corrupt
from ckptscope.commands.diff.anonymous import pair_anonymous
from ckptscope.commands.diff.causes import Differences, explain
from ckptscope.commands.diff.comparison import Comparison, Likeness
from ckptscope.commands.diff.measuring import Measurer
from ckptscope.commands.diff.operands import Match, Operand
from ckptscope.commands.diff.pairing import Pairing
from ckptscope.commands.diff.pairs import judged
from ckptscope.commands.diff.quantized import stored_alike
from ckptscope.commands.diff.verdicts import expectation, likeness, names_of, sorted_out, spellings
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Options, globs_of, loading, session_of
from ckptscope.loading.targets import StateDict, mention_unmatched, open_main
from ckptscope.model.arguments import checked_arguments
from ckptscope.model.errors import UsageError
from ckptscope.model.words import some_of
from ckptscope.scan.crc import CrcLog
from ckptscope.semantics.selection import glob_matcher, unmatched
from ckptscope.sources.session import Target
from ckptscope.userfiles.name_maps import NameMap, read_renames


@checked_arguments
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
    **options: Unpack[Options],
) -> Comparison:
    """With `structure`, or a config on either side, only the headers are read."""
    session = session_of(options)
    renames = read_renames(name_map, session)
    with _open(a, state_key_a, options) as first, _open(b, state_key_b, options) as second:
        structure = structure or not (first.format.has_values and second.format.has_values)
        if structure and expect_same:
            raise UsageError(
                "--expect-same needs the values", "drop --structure, and name files with weights"
            )
        for warning in (*first.passed_over(), *second.passed_over()):
            session.notify(warning)
        log = CrcLog([*first.contents.recorded_checksums(), *second.contents.recorded_checksums()])
        measurer = Measurer(log.watching(first.store | second.store), session)
        reader = None if structure else measurer
        pairing = Pairing(first, second, stored_alike(first, second, reader))
        pairing.by_name(renames)
        if renames.unused:
            session.notify(
                f"no tensor matches these names in the map: {some_of(renames.unused, 10)}"
            )
        if reader:
            pair_anonymous(pairing, reader)
        matches, left_a, left_b = _selected(pairing, options)
        pairs = judged(matches, reader)
        if reader:
            refuse_corrupt(first, [match.a.values for match in matches], log, session)
            refuse_corrupt(second, [match.b.values for match in matches], log, session)
        unpaired = sorted_out(left_a, left_b, first, second)
        causes = explain(
            Differences(first.manifest, second.manifest, pairs, unpaired.a, unpaired.b, measurer)
        )
    verdict = likeness(pairs, unpaired, tolerance)
    expectations = [
        expectation(glob, pairs, unpaired, tolerance, strict) for glob in globs_of(expect_same)
    ]
    ok = verdict is Likeness.IDENTICAL or (verdict is Likeness.EQUIVALENT and not strict)
    return Comparison(
        first.manifest,
        second.manifest,
        verdict,
        not any(item.changed for item in expectations) if expectations else ok,
        not structure,
        tolerance,
        causes,
        sorted(pairs, key=lambda pair: -pair.badness),
        names_of(unpaired.a),
        names_of(unpaired.b),
        names_of(unpaired.ignored),
        expectations,
        unpaired,
    )


def _open(target: Target | StateDict, state_key: str | None, options: Options) -> Checkpoint:
    """Globs apply after pairing, since the two sides may spell a name differently."""
    own = loading(options, seek_companions=True)
    own["include"] = own["exclude"] = ()
    if state_key:
        own["state_key"], own["all"] = state_key, False
    checkpoint = open_main(target, own)
    try:
        checkpoint.refuse_damage()
    except BaseException:
        checkpoint.close()
        raise
    return checkpoint


def _selected(
    pairing: Pairing, options: Options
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
    if not (matches or left_a or left_b):
        raise UsageError(
            "there are no tensors to compare", "check the files, --include and --exclude"
        )
    return matches, left_a, left_b
