"""Lays `--help` out, with commands and flags under headings."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from typer.core import TyperCommand, TyperGroup

from ckptscope.cli.names import COMMANDS_BY_TASK


class Heading(StrEnum):
    """The headings of flags, in their order. A flag without one comes first."""

    MEMORY = "Memory"
    ADAPTERS = "Adapters"
    PORTING = "Porting"
    SELECTION = "Choosing tensors"
    OUTPUT = "Output"
    RUNNING = "Running"


class FlagsByTask(TyperCommand):
    """A command whose help groups its flags."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write each argument and flag under its heading."""
        rows: dict[str, list[tuple[str, str]]] = {
            name: [] for name in ("Arguments", "Options", *Heading)
        }
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                rows[_heading_of(parameter)].append(row)
        _write_sections(formatter, rows)


class CommandsByTask(TyperGroup):
    """A group of commands whose help lists them by the question that they answer."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Write each command and its summary under its task."""
        room = formatter.width - 16
        rows = {}
        for task, names in COMMANDS_BY_TASK.items():
            rows[task] = [(name, self.commands[name].get_short_help_str(room)) for name in names]
        _write_sections(formatter, rows)


def _heading_of(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return "Arguments"
    return parameter.rich_help_panel or "Options"


def _write_sections(formatter: Any, sections: Mapping[str, Sequence[tuple[str, str]]]) -> None:
    """Write sections of names and descriptions, which all share one column."""
    widest = max(len(name) for rows in sections.values() for name, _ in rows)
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(min(widest, 28)), text) for name, text in rows])
