"""Pairs a tied weight that one side names twice with the one that the other side stores once."""

import re

from ckptscope.compare.matches import Match, PairedBy
from ckptscope.compare.pairing import Direction, Pairing
from ckptscope.model.names import is_token_embedding, may_be_output_head
from ckptscope.model.weights import Weight

_HEAD_BIAS = re.compile(r"(?:(?<=lm_head)|(?<=predictions))\.decoder\.bias$")


def pair_ties(pairing: Pairing) -> None:
    """Pair each unpaired weight that is tied to a paired one, by its storage or by the config."""
    _pair_head_biases(pairing)
    for direction in pairing.directions():
        if direction.own.unpaired:
            _pair_aliases(direction)
            _pair_head_with_embedding(direction)


def _pair_head_biases(pairing: Pairing) -> None:
    """Pair a masked-language head's bias, which has two names, of which each side may keep one."""
    in_b = {_HEAD_BIAS.sub(".bias", name): weight for name, weight in pairing.b.unpaired.items()}
    matches = []
    for name, weight in pairing.a.unpaired.items():
        if partner := in_b.get(_HEAD_BIAS.sub(".bias", name)):
            matches.append(Match(weight, partner, (PairedBy.TIE,)))
    pairing.take(matches)


def _pair_aliases(direction: Direction) -> None:
    partners = {match.a.original_name: match.b for match in direction.matches}
    matches = []
    for weight in direction.own.unpaired.values():
        partner = partners.get(weight.original_name)
        if partner is None or partner.shape != weight.shape:
            continue
        is_untied_there = direction.other.model.owner_of(partner.name).is_head_tied is False
        is_heads_tie = may_be_output_head(weight.name) != may_be_output_head(partner.name)
        if not (is_untied_there and is_heads_tie):
            matches.append(Match(weight, partner, (PairedBy.TIE,)))
    direction.take(matches)


def _pair_head_with_embedding(direction: Direction) -> None:
    """Pair a stored head with the embedding that the other side's loader uses in its place."""
    unpaired = direction.own.unpaired.values()
    heads = [weight for weight in unpaired if may_be_output_head(weight.name)]
    if not heads:
        return
    embeddings = [match for match in direction.matches if is_token_embedding(match.b.name)]
    for head in heads:
        for embedding in embeddings:
            if _stands_for(head, embedding, direction):
                direction.take([Match(head, embedding.b, (PairedBy.TIE,))])
                break


def _stands_for(head: Weight, embedding: Match, direction: Direction) -> bool:
    """Return whether the other side uses its half of a pair of embeddings as this head."""
    own_model = direction.own.model.owner_of(head.name)
    other_model = direction.other.model.owner_of(embedding.b.name)
    if own_model is not direction.own.model.owner_of(embedding.a.name):  # in another component
        return False
    if own_model.is_head_tied is False:  # so the other side has lost it
        return False
    return bool(other_model.is_head_tied) and embedding.b.shape == head.shape
