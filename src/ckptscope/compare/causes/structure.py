"""Finds the causes of a difference that names and shapes alone show."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ckptscope.compare.causes.cause import Cause, CauseCode
from ckptscope.compare.causes.differences import Differences
from ckptscope.compare.matches import Match, PairedBy, RemovedPrefix
from ckptscope.compare.pairing import Direction
from ckptscope.compare.pairs import Status
from ckptscope.core.formatting import plural, some_of
from ckptscope.layouts.layout import Composite
from ckptscope.model.name_lists import names_text
from ckptscope.model.names import has_row_for_each_token, layer_of
from ckptscope.model.weights import Weight

_MOST_SHAPE_CHANGES = 3

Resize = tuple[int, int]  # an axis's length in A and in B
LayerKey = tuple[str, int]  # a stack, and a number in it


def adapter_against_model(differences: Differences) -> Iterator[Cause]:
    """Say what to run instead, where one side is an adapter and the other a whole model."""
    for direction in differences.pairing.directions():
        own, other = direction.own, direction.other
        if own.model.adapter and not other.model.adapter:
            adapter, base = own.checkpoint.manifest.path, other.checkpoint.manifest.path
            message = (
                f"{own.letter} is an adapter: `ckptscope check {adapter} --base {base}` says "
                "whether it fits, and `ckptscope diff BASE MERGED --adapter LORA` whether a merge "
                "was right"
            )
            yield Cause(CauseCode.ADAPTER_AGAINST_MODEL, message)


def differing_components(differences: Differences) -> Iterator[Cause]:
    """Count the differences in each component of a pipeline."""
    a = differences.pairing.a.checkpoint.composite
    b = differences.pairing.b.checkpoint.composite
    components = [name for composite in (a, b) if composite for name in composite.components]
    if not components:
        return

    equal: Counter[str | None] = Counter()
    differing = Counter(_component_of(weight, a) for weight in differences.only_in_a)
    differing.update(_component_of(weight, b) for weight in differences.only_in_b)
    for pair in differences.pairs:
        tally = equal if pair.is_same else differing
        tally.update({_component_of(pair.a, a), _component_of(pair.b, b)})

    statements = []
    for component in dict.fromkeys(components):
        if differing[component]:
            outcome = f"{differing[component]:,} differ"
        elif not equal[component]:
            outcome = "not compared"
        elif differences.measurer is None:
            outcome = f"{equal[component]:,} of equal shape"
        else:
            outcome = f"{equal[component]:,} equal"
        statements.append(f"{component}: {outcome}")
    yield Cause(CauseCode.COMPONENTS, " · ".join(statements))


def _component_of(weight: Weight, composite: Composite | None) -> str | None:
    if composite is None:
        return None
    return composite.component_of(weight.stored.name)


def differing_packing(differences: Differences) -> Iterator[Cause]:
    """Report that one side is a gzipped tar and the other a plain one."""
    sides = (differences.pairing.a, differences.pairing.b)
    a, b = (side.checkpoint.manifest.details.get("packing") for side in sides)
    if a and b and a != b:
        yield Cause(CauseCode.PACKING, f"A is a {a}, and B a {b}")


def undecodable_weights(differences: Differences) -> Iterator[Cause]:
    """Name the quantized weights whose values could not be compared."""
    for direction in differences.pairing.directions():
        own = direction.own
        names_by_fault: dict[tuple[str | None, str], list[str]] = defaultdict(list)
        for weight in (*(match.a for match in direction.matches), *own.unpaired.values()):
            if weight.undecodable:
                names_by_fault[weight.scheme, weight.undecodable].append(weight.name)
        for (scheme, reason), names in names_by_fault.items():
            weights = plural(len(names), f"{scheme} weight")
            message = f"not checked: {weights} of {own.letter} ({some_of(names, 2)}): {reason}"
            yield Cause(CauseCode.NOT_CHECKED, message)


def removed_prefixes(differences: Differences) -> Iterator[Cause]:
    """Say which prefixes had to go for names to match."""
    counts: Counter[tuple[RemovedPrefix, ...]] = Counter()
    for pair in differences.pairs:
        removals = [reason for reason in pair.match.reasons if isinstance(reason, RemovedPrefix)]
        if removals:
            counts[tuple(removals)] += 1
    has_unpaired = differences.only_in_a or differences.only_in_b
    for reasons, count in counts.items():
        how_many = f"{count:,}"
        if count == len(differences.pairs) and not has_unpaired:
            how_many = f"all {how_many}"
        removed = (f"`{reason.prefix}` is removed from {reason.side}" for reason in reasons)
        yield Cause(CauseCode.PREFIX, f"{how_many} match once {' and '.join(removed)}")


def changed_shapes(differences: Differences) -> Iterator[Cause]:
    """Name the commonest changes of shape: reversed axes, or an axis of another length."""
    by_change: dict[Resize | None, list[Match]] = defaultdict(list)  # None for reversed axes
    for pair in differences.pairs:
        if pair.status is not Status.SHAPE:
            continue
        a, b = pair.a.shape, pair.b.shape
        if a == b[::-1]:
            by_change[None].append(pair.match)
        elif len(a) == len(b) and sorted(a) != sorted(b):
            resizes = {(old, new) for old, new in zip(a, b, strict=True) if old != new}
            for resize in resizes:
                by_change[resize].append(pair.match)

    commonest = sorted(by_change, key=lambda change: -len(by_change[change]))
    for change in commonest[:_MOST_SHAPE_CHANGES]:
        matches = by_change[change]
        names = some_of([match.a.name for match in matches], 2)
        if change is None:
            message = f"the axes are reversed in {plural(len(matches), 'tensor')} ({names})"
            yield Cause(CauseCode.TRANSPOSED, message)
        else:
            yield Cause(CauseCode.RESIZED, f"{_describe_resize(change, matches)} ({names})")


def _describe_resize(resize: Resize, matches: Sequence[Match]) -> str:
    def changes_vocabulary(match: Match) -> bool:
        is_table = len(match.a.shape) == 2 and has_row_for_each_token(match.a.name)
        return is_table and (match.a.shape[0], match.b.shape[0]) == resize

    old, new = resize
    what = "the vocabulary" if any(map(changes_vocabulary, matches)) else "a dimension"
    verb = "grew" if new > old else "shrank"
    return f"{what} {verb} from {old:,} to {new:,}"


def differing_ties(differences: Differences) -> Iterator[Cause]:
    """Name the weights that one side ties or repeats, and the other doesn't."""
    for direction in differences.pairing.directions():
        for how, names in _ties_of(direction).items():
            yield Cause(CauseCode.TIE, f"{how}: {some_of(names)}")


def _ties_of(direction: Direction) -> dict[str, list[str]]:
    """Return this side's weights that are tied differently from their partners, by description."""
    own, other = direction.own.letter, direction.other.letter
    matches = direction.matches
    direct = [match for match in matches if PairedBy.TIE not in match.reasons]
    partners = {match.a.stored.name: match.b for match in direct}
    used_directly = {match.b.stored.name for match in direct}
    aliased = {match.a.stored.alias_of for match in matches}

    found: dict[str, list[str]] = defaultdict(list)
    for match in matches:
        name, alias_of = match.a.stored.name, match.a.stored.alias_of
        is_second_use = name not in partners and match.b.stored.name in used_directly
        if PairedBy.TIE in match.reasons and is_second_use:
            how = "tied" if alias_of or name in aliased else "stored on its own"
            found[f"{how} in {own}, stored once in {other}"].append(match.a.name)
        elif alias_of in partners and partners[alias_of].original_name != match.b.original_name:
            found[f"tied in {own}, stored twice in {other}"].append(match.a.name)
    return found


def extra_layers(differences: Differences) -> Iterator[Cause]:
    """Name the layers of a stack that both have, with a number that the other side never uses."""
    for direction in differences.pairing.directions():
        if not direction.own.unpaired:
            continue
        if layers := _extra_layers_of(direction):
            count = plural(len(layers), "more layer")
            message = f"{direction.own.letter} has {count}: {names_text(layers)}"
            yield Cause(CauseCode.EXTRA_LAYERS, message)


def _extra_layers_of(direction: Direction) -> list[str]:
    paired: set[LayerKey] = set()
    their_stack: dict[str, str | None] = {}
    for match in direction.matches:
        layer, partner = _layer(match.a), _layer(match.b)
        if layer:
            paired.add(layer)
            their_stack[layer[0]] = partner[0] if partner else None
    their_unpaired = {_layer(weight) for weight in direction.other.unpaired.values()}

    extra = []
    for layer in dict.fromkeys(_layer(weight) for weight in direction.own.unpaired.values()):
        if layer is None or layer in paired:
            continue
        stack, number = layer
        if stack in their_stack and (their_stack[stack], number) not in their_unpaired:
            extra.append(f"{stack}{number}")
    return extra


def _layer(weight: Weight) -> LayerKey | None:
    layer = layer_of(weight.name)
    if layer is None:
        return None
    return layer.stack, layer.number


def likely_renames(differences: Differences) -> Iterator[Cause]:
    """Suggest pairing by content, where many tensors are unpaired."""
    a, b = differences.pairing.a.model, differences.pairing.b.model
    if differences.is_by_content or bool(a.adapter) != bool(b.adapter):
        return
    shapes_a = Counter(weight.shape for weight in differences.only_in_a)
    shapes_b = Counter(weight.shape for weight in differences.only_in_b)
    if shapes_a and shapes_a == shapes_b:
        message = (
            "the unpaired tensors' shapes match; if they were renamed, --by-content or --map "
            "pairs them"
        )
        yield Cause(CauseCode.RENAMED, message)
    elif min(shapes_a.total(), shapes_b.total()) > len(differences.pairs) / 4:
        message = "many tensors are unpaired; --by-content pairs tensors by their values"
        yield Cause(CauseCode.RENAMED, message)
