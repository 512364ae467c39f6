"""Asks for each cause in turn."""

from ckptscope.compare.causes import converters, structure, values
from ckptscope.compare.causes.differences import Differences


def explain(differences: Differences) -> list[str]:
    causes = (*structure.CAUSES, *values.CAUSES, *converters.CAUSES)
    return [text for cause in causes for text in cause(differences)]
