"""`--help`, with commands and flags under headings."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from typer.core import TyperCommand, TyperGroup


class Heading(StrEnum):
    """For flags, in this order. A flag without one comes first."""

    MEMORY = "Memory"
    ADAPTERS = "Adapters"
    PORTING = "Porting"
    SELECTION = "Choosing tensors"
    OUTPUT = "Output"
    RUNNING = "Running"


COMMANDS_BY_TASK = {
    "What is in it": ("inspect", "browse", "report", "manifest", "tree", "meta", "show", "stats"),
    "Is it sound": ("check", "history", "hash", "verify", "verify-run"),
    "How does it differ": ("diff",),
    "Change it": ("convert",),
}


class FlagsByTask(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: dict[str, list[tuple[str, str]]] = {
            name: [] for name in ("Arguments", "Options", *Heading)
        }
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if row := parameter.get_help_record(ctx):
                rows[getattr(parameter, "rich_help_panel", None) or usual].append(row)
        _write(formatter, rows)


class CommandsByTask(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        rows = {
            task: [
                (name, self.commands[name].get_short_help_str(formatter.width - 16))
                for name in names
            ]
            for task, names in COMMANDS_BY_TASK.items()
        }
        _write(formatter, rows)


def _write(formatter: Any, sections: Mapping[str, Sequence[tuple[str, str]]]) -> None:
    """All sections share one column."""
    widest = max(len(name) for rows in sections.values() for name, _ in rows)
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(min(widest, 28)), text) for name, text in rows])
