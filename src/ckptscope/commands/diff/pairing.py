"""Finds each tensor's partner. Shape alone never makes a pair."""

import re
from collections import Counter
from collections.abc import Iterable
from math import prod

from ckptscope.commands.diff import prefixes
from ckptscope.commands.diff.operands import Match, Operand, operands_of
from ckptscope.commands.diff.quantized import dequantized
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.layout import transposition
from ckptscope.model.tensors import Affine
from ckptscope.userfiles.name_maps import Renames

TIED = "tied"
_HEAD = re.compile(r"(.*\.)?(lm_head|output|proj_out|head|decoder|vocab_projector)\.weight")
_HEAD_BIAS = re.compile(r"(?:(?<=lm_head)|(?<=predictions))\.decoder\.bias$")
_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|wte|token_embd|word_embeddings|shared|embed_in)\.weight"
)


class Pairing:
    """Each step pairs some of what the earlier ones left."""

    def __init__(self, a: Checkpoint, b: Checkpoint) -> None:
        self.a, self.b = a, b
        self.left_a, self.left_b = operands_of(a), operands_of(b)
        self.matches: list[Match] = []

    def by_name(self, renames: Renames) -> None:
        self._by_map(renames)
        self._by_key()
        if (self.a.manifest.format == "gguf") != (self.b.manifest.format == "gguf"):
            self._by_converter()
        self._dequantize()
        self._by_prefix()
        self._without_wrappers()
        self._by_ties()

    def take(self, matches: Iterable[Match]) -> None:
        for match in list(matches):
            self.left_a.pop(match.a.key, None)
            self.left_b.pop(match.b.key, None)
            self.matches.append(_aligned(match))

    def _by_key(self) -> None:
        a, b = self.left_a, self.left_b
        self.take(Match(a[key], b[key]) for key in a if key in b)

    def _by_map(self, renames: Renames) -> None:
        """A map may be written from A to B or from B to A; the way that pairs more is taken."""

        def mapped(mine: dict[str, Operand], theirs: dict[str, Operand]) -> list[Match]:
            found = (
                (item, renames.apply(item.key) or renames.apply(item.name))
                for item in mine.values()
            )
            return [Match(item, theirs[new], ("name map",)) for item, new in found if new in theirs]

        backwards = [match.flipped() for match in mapped(self.left_b, self.left_a)]
        forwards = mapped(self.left_a, self.left_b)
        self.take(forwards if len(forwards) >= len(backwards) else backwards)

    def _by_converter(self) -> None:
        from ckptscope.commands.diff.llama_cpp import converted_matches

        b_is_gguf = self.b.manifest.format == "gguf"
        originals, converted = (
            (self.left_a, self.left_b) if b_is_gguf else (self.left_b, self.left_a)
        )
        metadata = (self.b if b_is_gguf else self.a).manifest.metadata
        found = list(converted_matches(originals, converted, metadata))
        covered = Counter[str]()
        for match in found:
            covered[match.b.key] += prod(match.b.shape)
        # A stack of which only some experts have a partner also stays among the unpaired.
        partly = {
            key: converted[key]
            for key, count in covered.items()
            if count < prod(converted[key].shape)
        }
        self.take(match if b_is_gguf else match.flipped() for match in found)
        converted |= partly

    def _dequantize(self) -> None:
        """Quantized weights that found no quantized partner go on as floats, under one name."""
        for side, checkpoint in ((self.left_a, self.a), (self.left_b, self.b)):
            stored = {tensor.name: tensor for tensor in checkpoint.contents.tensors if tensor.graph}
            for weight, parts in list(dequantized(side, stored)):
                if weight.key not in side:
                    for key in parts:
                        side.pop(key, None)
                    side[weight.key] = weight
        self._by_key()

    def _by_prefix(self) -> None:
        while self.left_a and self.left_b:
            named_a, named_b = (
                [key for key, operand in side.items() if not operand.is_anonymous]
                for side in (self.left_a, self.left_b)
            )
            found = prefixes.best_prefixes(named_a, named_b, len(self.matches))
            if found is None:
                return
            from_a, from_b = found
            how = tuple(
                f"remove `{prefix}` from {side}"
                for prefix, side in zip(found, "AB", strict=True)
                if prefix
            )
            partners = (
                (key, from_b + key[len(from_a) :]) for key in named_a if key.startswith(from_a)
            )
            self.take(
                Match(self.left_a[a], self.left_b[b], how) for a, b in partners if b in self.left_b
            )

    def _without_wrappers(self) -> None:
        bare = {prefixes.without_wrappers(key): operand for key, operand in self.left_b.items()}
        for key, operand in list(self.left_a.items()):
            if partner := bare.pop(prefixes.without_wrappers(key), None):
                sides = (("A", key), ("B", partner.key))
                how = {
                    f"remove `{word}` from {side}": None
                    for side, name in sides
                    for word in prefixes.wrappers_in(name)
                }
                self.take([Match(operand, partner, tuple(how))])

    def _by_ties(self) -> None:
        """One side names a tied tensor twice, and the other stores it once."""
        self._by_head_bias()
        for left, own, other, matches in (
            (self.left_a, self.a, self.b, self.matches),
            (self.left_b, self.b, self.a, [match.flipped() for match in self.matches]),
        ):
            partners = {match.a.tensor.alias_of or match.a.name: match.b for match in matches}
            embedding = next((m.b for m in matches if _EMBEDDING.fullmatch(m.b.key)), None)
            is_tied = _ties_its_head(other) and own.config.get("tie_word_embeddings") is not False
            for operand in list(left.values()):
                partner = partners.get(operand.tensor.alias_of or operand.name)
                if partner is None and _HEAD.fullmatch(operand.key) and is_tied:
                    partner = embedding
                if partner and partner.shape == operand.shape:
                    match = Match(operand, partner, (TIED,))
                    self.take([match if left is self.left_a else match.flipped()])

    def _by_head_bias(self) -> None:
        """A masked-language head has one bias under two names, and each side may keep either."""
        twins = {_HEAD_BIAS.sub(".bias", key): operand for key, operand in self.left_b.items()}
        self.take(
            Match(operand, twin, (TIED,))
            for key, operand in self.left_a.items()
            if (twin := twins.get(_HEAD_BIAS.sub(".bias", key)))
        )


def _ties_its_head(checkpoint: Checkpoint) -> bool:
    """llama.cpp ties the head wherever the file has none."""
    if checkpoint.manifest.format == "gguf":
        return True
    config = checkpoint.config  # transformers leaves the key out when it is true
    return config.get("tie_word_embeddings", "transformers_version" in config) is True


def _aligned(match: Match) -> Match:
    """Settles what a graph on either side means for the pair's layout and its transforms."""
    a, b, how = match
    if not (a.tensor.graph or b.tensor.graph):
        return match
    if isinstance(a.tensor.assembly or b.tensor.assembly, Affine):
        how = (*how, "dequantize")
    if a.name != b.name and (a.key != a.name or b.key != b.name):
        how = ("recovered name", *how)
    if a.steps and a.steps == b.steps:  # two graphs that agree on the layout
        unlisted = tuple(step._replace(label="") for step in a.steps)
        steps = () if a.steps[0].label == "transpose" else unlisted
        return Match(a._replace(steps=steps), b._replace(steps=steps), how)
    is_turned = len(a.shape) == 2 and a.shape != b.shape and a.shape[::-1] == b.shape
    if is_turned and not (a.steps or b.steps):
        b = b.then(transposition(b.shape))
    return Match(a, b, how)
