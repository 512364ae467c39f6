"""Decides which weights go into a conversion's output, and under which names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UsageError
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Role, Tensor
from ckptscope.model.conventions.onnx import clean_name, name_in_graph, unique_names
from ckptscope.model.conventions.pytorch import Convention
from ckptscope.model.names import without_wrappers
from ckptscope.model.roles import is_recomputed
from ckptscope.model.weights import Weight
from ckptscope.userfiles.presets import ConvertPreset, listed
from ckptscope.userfiles.renames import Link, Renames


@dataclass(frozen=True)
class LeftOut:
    """A tensor that the output lacks. `is_weight` marks a loss that the user didn't ask for."""

    name: str
    reason: str
    is_weight: bool = False

    @classmethod
    def as_recomputed(cls, name: str) -> "LeftOut":
        """Return the record of a buffer that transformers doesn't load."""
        return cls(name, "transformers computes it from the config")


def qualified(name: str, component: str) -> str:
    """Return a name with its component's before it, if it has one."""
    return f"{component}.{name}" if component else name


class Namer:
    """Names weights by what a graph reveals, by the maps, and without the prefixes to strip.

    `recover` comes before the transforms that rely on a model's own names, and `finish` after them.

    Attributes:
        left_out: The tensors that can't or needn't be written.
        collisions: The weights that gained a number, since their name was taken.
        stripped_prefixes: The prefixes that some name had.
        lost_prefixes: What each weight's name lost, apart from wrappers; "" for one that lost none.
        uncertain: The written names that may be wrong, each with the reason.
    """

    def __init__(self, rules: ConvertPreset, maps: Sequence[Renames], keep_plumbing: bool) -> None:
        self._rules = rules
        self._maps = maps
        self._keep_plumbing = keep_plumbing
        self.left_out: list[LeftOut] = []
        self.collisions: list[Weight] = []
        self.stripped_prefixes: set[str] = set()
        self.lost_prefixes: set[str] = set()
        self.uncertain: dict[str, str] = {}

    def recover(
        self, weights: Sequence[Weight], convention: Convention, component: str
    ) -> Iterator[Weight]:
        """Yield one component's weights as its source model had them, before any exporter."""
        for stored in weights:
            weight = replace(stored, name=name_in_graph(stored.tensor), component=component)
            is_mapped = self._mapped(weight.name, component) is not None
            if reason := self._reason_to_leave_out(weight.stored, is_mapped):
                name = qualified(weight.stored.name, component)
                is_weight = weight.stored.role is not Role.PLUMBING
                self.left_out.append(LeftOut(name, reason, is_weight))
                continue
            parameters = [weight]
            if self._rules.recover_names:
                parameters = convention.parameters_in(weight, self._rules.layout == "torch")
            if is_mapped and len(parameters) == 1:  # the map knows it by its stored name
                yield replace(parameters[0], name=weight.name, name_doubt="")
            else:
                yield from parameters

    def finish(self, weights: Sequence[Weight]) -> list[Weight]:
        """Return the weights under their final names, which all differ.

        Raises:
            UsageError: A map's steps don't fit.
        """
        for renames in self._maps:
            if renames.has_steps:
                weights = self._take_steps(weights, renames)
        named = [self._final_name(weight) for weight in weights]
        wanted = [qualified(weight.name, weight.component) for weight in named]
        is_changed = [weight.has_step(StepKind.RENAME) for weight in named]
        unique = unique_names(wanted, is_changed, in_order=not self._rules.recover_names)

        results = []
        for weight, wanted_name, name in zip(named, wanted, unique, strict=True):
            if weight.name_doubt:
                self.uncertain[name] = weight.name_doubt
            if name == wanted_name:
                results.append(weight.renamed(name))
            else:
                results.append(weight.renamed(name, f"{wanted_name} was taken"))
                self.collisions.append(results[-1])
        return results

    def _reason_to_leave_out(self, tensor: Tensor, is_mapped: bool) -> str | None:
        rules = self._rules
        if rules.initializers_only and tensor.graph and tensor.graph.site != "initializer":
            return "it is not a top-level initializer"
        if tensor.dtype.kind is Kind.STRING:
            return "the output's format can't hold strings"
        if is_mapped:
            return None
        if rules.anonymous:
            if any(word.lower() in tensor.name.lower() for word in listed(rules.anonymous)):
                return "it is anonymous, and the preset has no name for it"
        elif tensor.role is Role.PLUMBING and not self._keep_plumbing:
            return "graph plumbing"
        return None

    def _take_steps(self, weights: Sequence[Weight], renames: Renames) -> list[Weight]:
        """Apply a map's lines with steps. What one makes takes the place of its first source."""
        by_name = {self._name_known_to(renames, weight): weight for weight in weights}
        replacements: dict[Weight, list[Weight]] = {}
        for made in renames.stepped({name: weight.values for name, weight in by_name.items()}):
            first, *others = [by_name[name] for name in made.link.old]
            if any(source.role is Role.QUANTIZATION for source in (first, *others)):
                name = made.link.old[0]
                message = f"{name} belongs to a quantized weight, which steps would ruin"
                raise UsageError(message, "add --dequantize")
            result = first.with_values(made.tensor, _as_one_step(made.link))
            replacements.setdefault(first, []).append(result.renamed_by_map(made.name))
            for other in others:
                replacements[other] = []

        results = []
        for weight in weights:
            results += replacements.get(weight, [weight])
        return results

    def _name_known_to(self, renames: Renames, weight: Weight) -> str:
        """Return the spelling of a weight's name that a map has a line for, or else its name."""
        stripped = self._without_prefixes(weight.name)
        for name in (weight.name, stripped, qualified(weight.name, weight.component)):
            if renames.find(name):
                return name
        return weight.name

    def _final_name(self, weight: Weight) -> Weight:
        """Return a weight under the name that it is to have, and with any doubt that remains."""
        doubt = ""
        if weight.name_doubt and not self._is_settled_by_map(weight):
            doubt = weight.name_doubt
        if not weight.is_named_by_map:  # by a line with steps
            weight = self._mapped_or_stripped(weight)
        if weight.is_in_graph and clean_name(weight.name) != weight.name:
            weight = weight.renamed(clean_name(weight.name), weight.name_evidence or "cleaned")
        if doubt:
            return weight.renamed(weight.name, f"{weight.name_evidence} (uncertain)", doubt)
        return replace(weight, name_doubt="")

    def _is_settled_by_map(self, weight: Weight) -> bool:
        """Return whether a map's line spells out the weight's module, as `model.*` doesn't."""
        modules = [level for level in weight.name.split(".")[:-1] if not level.isdigit()]
        for name in (weight.name, self._without_prefixes(weight.name)):
            for renames in self._maps:
                if found := renames.find(name, weight.component):
                    levels = found.rule.text.split(".")
                    return not found.captured or not modules or modules[-1] in levels
        return False

    def _mapped_or_stripped(self, weight: Weight) -> Weight:
        stripped = self._without_prefixes(weight.name)
        # A map may use a name from before or after its prefixes are stripped.
        for name in (weight.name, stripped):
            if mapped := self._mapped(name, weight.component):
                return weight.renamed_by_map(mapped)
        if not is_recomputed(weight.stored):
            self.lost_prefixes.add(without_wrappers(weight.name.removesuffix(stripped)))
        if stripped == weight.name:
            return weight
        return weight.renamed(stripped, weight.name_evidence or "prefix stripped")

    def _mapped(self, name: str, component: str) -> str | None:
        """Return the name that a line without steps gives, in the first map that has one."""
        for renames in self._maps:
            if mapped := renames.apply(name, component):
                return mapped
        return None

    def _without_prefixes(self, name: str) -> str:
        """Return a name without the prefixes to strip, in any order and each at most once."""
        unused = listed(self._rules.strip_prefix)
        while prefix := next((prefix for prefix in unused if _starts_with(name, prefix)), None):
            unused.remove(prefix)
            self.stripped_prefixes.add(prefix)
            name = name.removeprefix(_to_end_of_word(prefix))
        return name


def _as_one_step(link: Link) -> Step:
    detail = ", ".join(map(str, link.steps))
    if [step.kind for step in link.steps] == [StepKind.TRANSPOSE]:
        return Step(StepKind.TRANSPOSE, detail)
    return Step(StepKind.REARRANGE, detail)


def _starts_with(name: str, prefix: str) -> bool:
    whole = _to_end_of_word(prefix)
    return name.startswith(whole) and name != whole


def _to_end_of_word(prefix: str) -> str:
    """Return `model.` for `model`, so that `models.0` doesn't lose half of a word."""
    return f"{prefix}." if prefix[-1:].isalnum() else prefix
