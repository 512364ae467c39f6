"""Which tensors go into the output, and under which names."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.dtypes import Kind
from ckptscope.model.layout import Rearrangement
from ckptscope.model.tensors import Parameter, Role, Tensor
from ckptscope.userfiles.convert_presets import Rules
from ckptscope.userfiles.name_maps import Renames

_RESERVED = "__metadata__"


class Input(NamedTuple):
    checkpoint: Checkpoint
    graph: str = ""  # the prefix, where several graphs merge


class Named(NamedTuple):
    name: str
    input: Input
    tensor: Tensor
    rearrangement: Rearrangement | None
    evidence: str  # for the name, where it is not the stored one


class LeftOut(NamedTuple):
    name: str
    reason: str
    is_weight: bool


def clean(name: str) -> str:
    return re.sub(r"[^0-9A-Za-z_-]+", ".", name).strip(".") or "tensor"


def name_tensors(
    inputs: Sequence[Input], rules: Rules, renames: Renames, keep_plumbing: bool
) -> tuple[list[Named], list[LeftOut]]:
    named, left_out = [], []
    for source in inputs:
        prefix = f"{source.graph}." if source.graph else ""
        for tensor in (
            part for whole in source.checkpoint.manifest.tensors for part in whole.unwrapped()
        ):
            stored = re.sub(r"#\d+$", "", tensor.name) if tensor.graph else tensor.name
            given = renames.apply(stored, source.graph) or rules.names.apply(stored, source.graph)
            if reason := _reason_to_leave_out(tensor, rules, given is not None, keep_plumbing):
                left_out.append(
                    LeftOut(prefix + tensor.name, reason, tensor.role is not Role.PLUMBING)
                )
                continue
            parameters = list(_parameters(tensor, stored, rules))
            for (name, rearrangement), evidence in parameters:
                if given and len(parameters) == 1:
                    name, evidence = given, "the name map"
                else:
                    name, evidence = _renamed(name, evidence, source.graph, rules, renames)
                if tensor.graph and clean(name) != name:
                    name, evidence = clean(name), evidence or "cleaned"
                named.append(Named(prefix + name, source, tensor, rearrangement, evidence))
    return _told_apart(named, in_order=not rules.recover_names), left_out


def _reason_to_leave_out(
    tensor: Tensor, rules: Rules, is_mapped: bool, keep_plumbing: bool
) -> str | None:
    if rules.initializers_only and tensor.graph and tensor.graph.site != "initializer":
        return "it is no top-level initializer"
    if tensor.dtype.kind is Kind.STRING:
        return "the output's format can't hold strings"
    if is_mapped:
        return None
    if rules.anonymous:
        is_anonymous = any(word in tensor.name.lower() for word in rules.anonymous)
        return "it is anonymous, and the preset has no name for it" if is_anonymous else None
    return "graph plumbing" if tensor.role is Role.PLUMBING and not keep_plumbing else None


def _parameters(tensor: Tensor, stored: str, rules: Rules) -> Iterator[tuple[Parameter, str]]:
    recovered = tensor.graph.recovered if tensor.graph and rules.recover_names else ()
    if not recovered:
        yield Parameter(stored), ""
    for item in recovered:
        for parameter in item.parameters if rules.layout == "torch" else [Parameter(item.name)]:
            yield parameter, item.evidence if parameter.name != stored else ""


def _renamed(
    name: str, evidence: str, graph: str, rules: Rules, renames: Renames
) -> tuple[str, str]:
    """A map may use a name from before or after its prefixes are stripped."""
    stripped = _stripped(name, list(rules.strip_prefix))
    for spelling in (name, stripped):
        if given := renames.apply(spelling, graph) or rules.names.apply(spelling, graph):
            return given, "the name map"
    return stripped, evidence or ("prefix stripped" if stripped != name else "")


def _stripped(name: str, prefixes: list[str]) -> str:
    """Each prefix goes at most once, and never from the middle of a word."""
    for prefix in prefixes:
        whole = prefix + "." if prefix[-1:].isalnum() else prefix
        if name.startswith(whole) and name != whole:
            prefixes.remove(prefix)
            return _stripped(name[len(whole) :], prefixes)
    return name


def _told_apart(named: list[Named], in_order: bool) -> list[Named]:
    """The second use of a name gets `.1`. Unless `in_order`, unchanged names go first."""
    taken = {_RESERVED}
    wanted = set() if in_order else {item.name for item in named}
    uses: dict[str, int] = {}
    for at in sorted(range(len(named)), key=lambda at: not in_order and bool(named[at].evidence)):
        item = named[at]
        name = item.name
        while name in taken or (name != item.name and name in wanted):
            uses[item.name] = uses.get(item.name, 0) + 1
            name = f"{item.name}.{uses[item.name]}"
        taken.add(name)
        if name != item.name:
            named[at] = item._replace(name=name, evidence=f"{item.name} was taken")
    return named
