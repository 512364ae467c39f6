"""Asks for each cause in turn."""

from ckptscope.commands.diff.causes import converters, structure, values
from ckptscope.commands.diff.causes.differences import Differences


def explain(differences: Differences) -> list[str]:
    causes = (*structure.CAUSES, *values.CAUSES, *converters.CAUSES)
    return [text for cause in causes for text in cause(differences)]
