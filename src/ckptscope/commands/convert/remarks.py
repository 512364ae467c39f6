"""What a conversion has to say: warnings, which stop a strict one, and notes."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ckptscope.commands.convert.naming import Namer
from ckptscope.commands.convert.outgoing import Change, Outgoing
from ckptscope.commands.convert.plan import Entry
from ckptscope.core.errors import UsageError
from ckptscope.core.findings import Severity
from ckptscope.core.formatting import plural, some_of
from ckptscope.formats.onnx.neighbours import SCOPE_ALONE
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.collapsing import collapsed_names
from ckptscope.model.conventions.gguf_converter import is_changed
from ckptscope.model.quantization.floats import how_to_decode
from ckptscope.model.quantization.records import Quantized
from ckptscope.scan.underflow import Underflow
from ckptscope.userfiles.convert_presets import ConvertPreset
from ckptscope.userfiles.presets import listed
from ckptscope.userfiles.renames import Renames

_MOST_UNCERTAIN_FAMILIES = 20


class Remarks:
    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self.warnings: list[str] = []
        self.notes: list[str] = []

    def on_inputs(
        self, inputs: Collection[Checkpoint], rules: ConvertPreset, dequantize: bool
    ) -> None:
        for checkpoint in inputs:
            manifest = checkpoint.manifest
            self.warnings += [
                item.message for item in manifest.findings if item.severity is not Severity.NOTE
            ]
            self.warnings += checkpoint.passed_over()
            self.warnings += [
                f"{tensor.name} is a tensor subclass, and was written as its parts"
                for tensor in manifest.tensors
                if tensor.unwrapped() != [tensor]
            ]
            copied = [weight for weight in checkpoint.quantized if not weight.is_always_decoded]
            if not dequantize and copied:
                self._on_quantized(copied, bool(rules.dtype))
        everywhere = set.intersection(*(set(checkpoint.unmatched_globs) for checkpoint in inputs))
        # A preset's globs are for a family of models, and needn't all match each one.
        unmatched = sorted(everywhere - {*listed(rules.include), *listed(rules.exclude)})
        self.warnings += [
            f"{glob} matches no tensor; a glob must match a whole name" for glob in unmatched
        ]

    def on_names(self, namer: Namer, rules: ConvertPreset, renames: Renames) -> None:
        self.warnings += [
            f"left out {item.name}: {item.reason}" for item in namer.left_out if item.is_weight
        ]
        self.warnings += [
            f"{item.stored.name} became {item.name}: {item.changes[Change.RENAMED]}"
            for item in namer.collisions
        ]
        self._on_uncertain_names(namer.uncertain)
        if renames.unused:
            self.warnings.append(
                f"no tensor matches these names in the map: {some_of(renames.unused, 10)}"
            )
        self.warnings += [
            f"no name starts with {prefix}"
            for prefix in listed(rules.strip_prefix)
            if prefix not in namer.stripped
        ]

    def on_layout(self, checkpoint: Checkpoint, items: Sequence[Outgoing]) -> None:
        """For a GGUF that is converted without --names."""
        changed = [
            item for item in items if is_changed(item.stored.name, checkpoint.manifest.metadata)
        ]
        if changed:
            names = some_of(collapsed_names([item.stored.name for item in changed]), 2)
            text = (
                f"{plural(len(changed), 'tensor')} keep llama.cpp's changes, such as permuted Q "
                f"and K rows ({names}); --names transformers undoes them"
            )
            is_renamed = any(Change.RENAMED in item.changes for item in changed)
            (self.warnings if is_renamed else self.notes).append(text)

    def on_flushed(self, flushed: Sequence[tuple[Entry, Underflow]]) -> None:
        """This is known only once the values have been cast, but before any file has its name."""
        self.warnings += [
            f"{lost.share:.0%} of the values of {entry.name} are too small for {entry.dtype}, and "
            "became zero"
            for entry, lost in flushed
        ]
        self.stop_if_strict()

    def stop_if_strict(self) -> None:
        if self._strict and self.warnings:
            message = (
                f"--strict stops at {plural(len(self.warnings), 'warning')}, so nothing was "
                f"written: {'; '.join(self.warnings[:5])}"
            )
            raise UsageError(message, "mend that, or drop --strict")

    def _on_uncertain_names(self, doubts: Mapping[str, str]) -> None:
        """Add one remark for each kind of doubt, with the names of each module together."""
        names_by_doubt: dict[str, list[str]] = defaultdict(list)
        for name, doubt in doubts.items():
            names_by_doubt[doubt].append(name)
        for doubt, names in names_by_doubt.items():
            count = plural(len(names), "name is", "names are")
            listed_names = some_of(collapsed_names(_by_module(names)), _MOST_UNCERTAIN_FAMILIES)
            # With nothing to speak against them, most such names are right.
            remarks = self.notes if doubt == SCOPE_ALONE else self.warnings
            remarks.append(
                f"{count} uncertain ({listed_names}): {doubt}; "
                "`ckptscope diff --write-map` against the original finds a map of true names"
            )

    def _on_quantized(self, weights: Sequence[Quantized], is_cast: bool) -> None:
        schemes = some_of(dict.fromkeys(weight.label for weight in weights))
        which = f"{plural(len(weights), 'quantized weight')} ({schemes}) and their scales"
        remedy = how_to_decode(weights)
        if is_cast:
            self.warnings.append(f"--dtype leaves {which} as they are; {remedy}")
        else:
            self.notes.append(f"{which} are copied as stored; {remedy}")


def _by_module(names: Sequence[str]) -> list[str]:
    """Return the names, with `module.*` in place of several that one module holds."""
    by_module: dict[str, list[str]] = defaultdict(list)
    for name in names:
        by_module[name.rpartition(".")[0] or name].append(name)
    return [held[0] if len(held) == 1 else f"{module}.*" for module, held in by_module.items()]
