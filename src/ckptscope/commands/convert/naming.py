"""Which tensors go into the output, and under which names."""

from collections.abc import Iterable, Iterator, Sequence

from ckptscope.commands.convert.outgoing import Change, LeftOut, Outgoing
from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UsageError
from ckptscope.core.steps import StepKind
from ckptscope.core.tensors import Parameter, Role, Tensor
from ckptscope.model import derive
from ckptscope.model.conventions.onnx import clean_name, unique_names
from ckptscope.userfiles.convert_presets import ConvertPreset
from ckptscope.userfiles.presets import listed
from ckptscope.userfiles.renames import Renames

_MAPPED = "the name map"


class Namer:
    """Names tensors by the maps, by what a graph reveals, and without the prefixes to strip."""

    def __init__(self, rules: ConvertPreset, maps: Sequence[Renames], keep_plumbing: bool) -> None:
        self._rules, self._maps, self._keep_plumbing = rules, maps, keep_plumbing
        self.left_out: list[LeftOut] = []
        self.collisions: list[Outgoing] = []
        self.stripped: set[str] = set()  # the prefixes that some name had
        self.uncertain: dict[str, str] = {}  # written names that may be wrong, each with the reason

    def recovered(self, items: Iterable[Outgoing]) -> Iterator[Outgoing]:
        """Leaves out what can't or needn't be written, and undoes what a graph's exporter did."""
        for item in items:
            given = self._mapped(item.name, item.graph)
            if reason := self._reason_to_leave_out(item.stored, given is not None):
                name = _qualified(item.stored.name, item.graph)
                self.left_out.append(LeftOut(name, reason, item.stored.role is not Role.PLUMBING))
                continue
            parameters = list(self._parameters(item))
            for parameter in parameters:
                # A map may name a tensor by its stored name, which is then the one to go on with.
                yield (
                    parameter.renamed(item.name, "")
                    if given and len(parameters) == 1
                    else parameter
                )

    def final(self, items: Sequence[Outgoing]) -> list[Outgoing]:
        for renames in self._maps:
            items = self._with_steps(items, renames)
        named = [self._cleaned(item if item.is_mapped else self._renamed(item)) for item in items]
        wanted = [_qualified(item.name, item.graph) for item in named]
        is_changed = [Change.RENAMED in item.changes for item in named]
        names = unique_names(wanted, is_changed, in_order=not self._rules.recover_names)
        result = []
        for given, item, name, unique in zip(items, named, wanted, names, strict=True):
            if doubt := self._doubt_about(given):
                self.uncertain[unique] = doubt
                item = item.changed(Change.RENAMED, f"{item.changes[Change.RENAMED]} (uncertain)")
            result.append(item.renamed(unique, f"{name} was taken" if unique != name else ""))
            self.collisions += result[-1:] if unique != name else ()
        return result

    def _doubt_about(self, item: Outgoing) -> str:
        """Return why a tensor's recovered name may be wrong, unless a map settles that."""
        if item.is_mapped or not item.stored.graph or Change.RENAMED not in item.changes:
            return ""
        for found in item.stored.graph.recovered:
            names = {found.name, *(parameter.name for parameter in found.parameters)}
            if found.doubt and item.name in names and not self._is_settled_by_map(item):
                return found.doubt
        return ""

    def _is_settled_by_map(self, item: Outgoing) -> bool:
        """Return whether a map's rule spells out the tensor's module, as `model.*` doesn't."""
        modules = [level for level in item.name.split(".")[:-1] if not level.isdigit()]
        for name in (item.name, self._stripped(item.name)):
            for renames in self._maps:
                if found := renames.find(name, item.graph):
                    levels = found.rule.text.split(".")
                    return not found.captured or not modules or modules[-1] in levels
        return False

    def _reason_to_leave_out(self, tensor: Tensor, is_mapped: bool) -> str | None:
        rules = self._rules
        if rules.initializers_only and tensor.graph and tensor.graph.site != "initializer":
            return "it is no top-level initializer"
        if tensor.dtype.kind is Kind.STRING:
            return "the output's format can't hold strings"
        if is_mapped:
            return None
        if rules.anonymous:
            is_anonymous = any(
                word.lower() in tensor.name.lower() for word in listed(rules.anonymous)
            )
            return "it is anonymous, and the preset has no name for it" if is_anonymous else None
        return (
            "graph plumbing" if tensor.role is Role.PLUMBING and not self._keep_plumbing else None
        )

    def _parameters(self, item: Outgoing) -> Iterator[Outgoing]:
        graph = item.stored.graph
        recovered = graph.recovered if graph and self._rules.recover_names else ()
        if not recovered:
            yield item
        for found in recovered:
            for name, step in (
                found.parameters if self._rules.layout == "torch" else [Parameter(found.name)]
            ):
                part = item.renamed(name, found.evidence if name != item.name else "")
                if step and step.kind is StepKind.TRANSPOSE:
                    part = part.changed(
                        Change.TRANSPOSED, "to torch's layout", derive.applied(item.values, step)
                    )
                elif step:
                    part = part.changed(
                        Change.REARRANGED, step.kind, derive.applied(item.values, step)
                    )
                yield part

    def _with_steps(self, items: Sequence[Outgoing], renames: Renames) -> list[Outgoing]:
        """What the rules with steps make takes the place of the first tensor that it is made of."""

        def spelling(item: Outgoing) -> str:
            choices = (item.name, self._stripped(item.name), _qualified(item.name, item.graph))
            return next((name for name in choices if renames.find(name)), item.name)

        if not renames.has_steps:
            return list(items)
        by_name = {spelling(item): item for item in items}
        made_of: dict[int, list[Outgoing]] = {}
        for made in renames.stepped({name: item.values for name, item in by_name.items()}):
            first, *others = sources = [by_name[name] for name in made.link.old]
            if any(source.is_quantization for source in sources):
                message = (
                    f"{made.link.old[0]} belongs to a quantized weight, which steps would ruin"
                )
                raise UsageError(message, "add --dequantize")
            is_turned = [step.kind for step in made.link.steps] == [StepKind.TRANSPOSE]
            change = Change.TRANSPOSED if is_turned else Change.REARRANGED
            item = first.changed(change, ", ".join(map(str, made.link.steps)), made.tensor)
            made_of.setdefault(id(first), []).append(
                item.renamed(made.name, _MAPPED)._replace(is_mapped=True)
            )
            made_of |= {id(other): [] for other in others}
        return [result for item in items for result in made_of.get(id(item), [item])]

    def _renamed(self, item: Outgoing) -> Outgoing:
        """A map may use a name from before or after its prefixes are stripped."""
        stripped = self._stripped(item.name)
        if given := self._mapped(item.name, item.graph) or self._mapped(stripped, item.graph):
            return item.renamed(given, _MAPPED)
        is_new = stripped != item.name and Change.RENAMED not in item.changes
        return item.renamed(stripped, "prefix stripped" if is_new else "")

    def _mapped(self, name: str, graph: str) -> str | None:
        return next(filter(None, (renames.apply(name, graph) for renames in self._maps)), None)

    def _stripped(self, name: str) -> str:
        """Each prefix goes at most once, and never from the middle of a word."""
        left = listed(self._rules.strip_prefix)
        while found := next(
            (p for p in left if name.startswith(_whole(p)) and name != _whole(p)), None
        ):
            left.remove(found)
            self.stripped.add(found)
            name = name.removeprefix(_whole(found))
        return name

    @staticmethod
    def _cleaned(item: Outgoing) -> Outgoing:
        if not item.stored.graph or clean_name(item.name) == item.name:
            return item
        return item.renamed(clean_name(item.name), item.changes.get(Change.RENAMED, "cleaned"))


def _whole(prefix: str) -> str:
    return prefix + "." if prefix[-1:].isalnum() else prefix


def _qualified(name: str, graph: str) -> str:
    return f"{graph}.{name}" if graph else name
