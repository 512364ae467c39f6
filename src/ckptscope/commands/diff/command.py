"""`diff`: two checkpoints of any formats, and the cause of what differs."""

from collections.abc import Sequence
from typing import NamedTuple, Unpack

from ckptscope.commands.diff.causes import Evidence, explain
from ckptscope.commands.diff.content import pair_by_content
from ckptscope.commands.diff.measuring import measure
from ckptscope.commands.diff.operands import Match, Operand
from ckptscope.commands.diff.pairing import Pairing
from ckptscope.commands.diff.pairs import Pair, judge
from ckptscope.commands.diff.summaries import quantization_costs
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Options, globs_of, session_of
from ckptscope.loading.targets import open_main
from ckptscope.model.documents import Json, document
from ckptscope.model.errors import UsageError
from ckptscope.model.manifest import Manifest
from ckptscope.model.tensors import Role
from ckptscope.model.words import did_you_mean, some_of
from ckptscope.semantics.roles import is_buffer
from ckptscope.semantics.selection import glob_matcher
from ckptscope.sources.session import Session, Target
from ckptscope.userfiles.name_maps import NameMap, read_renames


class Expectation(NamedTuple):
    glob: str
    tensors: int
    changed: list[str]


class Comparison(NamedTuple):
    a: Manifest
    b: Manifest
    verdict: str  # identical, equivalent or different
    ok: bool
    values_compared: bool
    tolerance: float
    causes: list[str]
    pairs: list[Pair]  # worst first
    only_in_a: list[str]
    only_in_b: list[str]
    ignored: list[str]
    expectations: list[Expectation]

    def to_json(self) -> Json:
        return document(
            a={"path": self.a.path, "format": self.a.format, "state_key": self.a.state_key},
            b={"path": self.b.path, "format": self.b.format, "state_key": self.b.state_key},
            verdict=self.verdict,
            values_compared=self.values_compared,
            causes=self.causes,
            pairs=[pair.to_json() for pair in self.pairs],
            only_in_a=self.only_in_a,
            only_in_b=self.only_in_b,
            ignored=self.ignored,
            by_quantization=[cost._asdict() for cost in quantization_costs(self.pairs)],
            expect_same=[expectation._asdict() for expectation in self.expectations],
        )


def diff(
    a: Target,
    b: Target,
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
        structure = structure or "config" in (first.manifest.format, second.manifest.format)
        if structure and expect_same:
            raise UsageError(
                "--expect-same needs the values", "drop --structure, and name files with weights"
            )
        for warning in (*first.passed_over(), *second.passed_over()):
            session.notify(warning)
        pairing = Pairing(first, second)
        pairing.by_name(renames)
        if renames.unused:
            session.notify(
                f"no tensor matches these names in the map: {some_of(renames.unused, 10)}"
            )
        if not structure:
            pair_by_content(pairing, session)
        matches, left_a, left_b = _selected(pairing, options)
        pairs = _judged(matches, structure, session)
        only_a, ignored_a = _sorted_out(left_a, left_b)
        only_b, ignored_b = _sorted_out(left_b, left_a)
        causes = explain(Evidence(first.manifest, second.manifest, pairs, only_a, only_b, session))

    ignored = ignored_a + ignored_b
    verdict = "different" if only_a or only_b else _verdict(pairs, tolerance, bool(ignored))
    expectations = [
        _expectation(glob, pairs, [*only_a, *only_b], ignored, tolerance, strict)
        for glob in globs_of(expect_same)
    ]
    ok = verdict == "identical" or (verdict == "equivalent" and not strict)
    return Comparison(
        first.manifest,
        second.manifest,
        verdict,
        not any(expectation.changed for expectation in expectations) if expectations else ok,
        not structure,
        tolerance,
        causes,
        sorted(pairs, key=lambda pair: -pair.badness),
        _names(only_a),
        _names(only_b),
        _names(ignored),
        expectations,
    )


def _open(target: Target, state_key: str | None, options: Options) -> Checkpoint:
    """Globs apply after pairing, since the two sides may spell a name differently."""
    own = options.copy()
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


def _spellings(*operands: Operand) -> list[str]:
    return [name for operand in operands for name in (operand.key, operand.name)]


def _selected(
    pairing: Pairing, options: Options
) -> tuple[list[Match], list[Operand], list[Operand]]:
    included = glob_matcher(globs_of(options.get("include")) or ["*"])
    excluded = glob_matcher(globs_of(options.get("exclude")))

    def wanted(*operands: Operand) -> bool:
        return any(map(included, _spellings(*operands))) and not any(
            map(excluded, _spellings(*operands))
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


def _judged(matches: list[Match], structure: bool, session: Session) -> list[Pair]:
    comparable = [] if structure else [at for at, m in enumerate(matches) if m.a.shape == m.b.shape]
    distances = dict(
        zip(comparable, measure([matches[at] for at in comparable], session), strict=True)
    )
    return [judge(match, distances.get(at)) for at, match in enumerate(matches)]


def _verdict(pairs: list[Pair], tolerance: float, some_ignored: bool) -> str:
    if not pairs or not all(pair.is_within(tolerance) for pair in pairs):
        return "different"
    is_exact = all(pair.status == "same" and not pair.transforms for pair in pairs)
    return "identical" if is_exact and not some_ignored else "equivalent"


def _sorted_out(
    unpaired: list[Operand], others: list[Operand]
) -> tuple[list[Operand], list[Operand]]:
    """Those that count, and those to ignore.

    A graph's own constants, such as masks, are ignored unless one could be an unpaired weight.
    """
    sizes = {other.tensor.elements for other in others if not is_buffer(other.tensor)}
    counted: list[Operand] = []
    ignored: list[Operand] = []
    for operand in unpaired:
        tensor = operand.tensor
        is_constant = tensor.role is Role.CONSTANT and tensor.graph and tensor.graph.used
        ignorable = (
            tensor.role is Role.PLUMBING
            or is_buffer(tensor)
            or (is_constant and tensor.elements not in sizes)
        )
        (ignored if ignorable else counted).append(operand)
    return counted, ignored


def _names(operands: Sequence[Operand]) -> list[str]:
    return list(dict.fromkeys(operand.name for operand in operands))


def _expectation(
    glob: str,
    pairs: list[Pair],
    unpaired: list[Operand],
    ignored: list[Operand],
    tolerance: float,
    strict: bool,
) -> Expectation:
    matches = glob_matcher([glob])
    covered = [pair for pair in pairs if any(map(matches, _spellings(pair.match.a, pair.match.b)))]
    lost = [operand for operand in unpaired if any(map(matches, _spellings(operand)))]
    if not covered and not lost:  # an ignored tensor counts where the glob can mean nothing else
        lost = [operand for operand in ignored if any(map(matches, _spellings(operand)))]
    if not covered and not lost:
        hint = did_you_mean(glob.strip("*."), (pair.match.a.key for pair in pairs))
        raise UsageError(
            f"--expect-same {glob} matches no tensor", f"a glob must match a whole name; {hint}"
        )
    changed = [
        pair.a for pair in covered if not pair.is_unchanged(tolerance) or (strict and pair.cast)
    ]
    return Expectation(glob, len(covered) + len(lost), changed + _names(lost))
