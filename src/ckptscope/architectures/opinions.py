"""Says what a library makes of a config and some tensors: by the tables, or else by asking it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from ckptscope.architectures import tables
from ckptscope.architectures.architecture import Architecture, Shapes
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.fitting import Fit, fit
from ckptscope.architectures.lookup import ModelClass, Stated, full_config, is_listed, model_class
from ckptscope.architectures.tables import Library
from ckptscope.core.formatting import clip


class Judge(Protocol):
    """A model that was built of a config, on which tensors can be tried."""

    model_class: ModelClass

    def fit(self, stored: Shapes) -> Fit:
        """Return how the tensors of a file fit it. Raise NotKnownError or RefusedError."""


class TableJudge:
    """A model as the tables have it."""

    def __init__(self, stated: Stated, without_head: bool) -> None:
        config = full_config(stated)
        # The loader makes the config of every part, even of one that the class has no use for.
        for part in config.entry["config"].get("parts", ()):
            if part in config.unknown:
                raise config.unknown[part]
        self.model_class = model_class(config, without_head)
        self.architecture = Architecture(config, self.model_class.name)

    def fit(self, stored: Shapes) -> Fit:
        """Return how the tensors of a file fit it."""
        return fit(self.architecture, stored)


class Opinion(NamedTuple):
    """What one release of a library makes of a config and some tensors.

    Attributes:
        release: Such as `transformers 5.27`.
        judge: The model, unless it could not be built.
        fit: How the tensors fit that, if they could be tried.
        refusal: Why the library raises: on the tensors if there is a judge, or else on the config.
        doubt: Why it is not known what the library does.
        could_ask: Whether the library itself would know more, if it were installed.
    """

    release: str
    judge: Judge | None = None
    fit: Fit | None = None
    refusal: str = ""
    doubt: str = ""
    could_ask: bool = False


def opinion_on(library: Library, stated: Stated, stored: Shapes, without_head: bool) -> Opinion:
    """Return what a library makes of a config and some tensors.

    Args:
        library: The one that the config is written for.
        stated: The contents of its file.
        stored: The shape of each tensor, by its name in its file.
        without_head: Whether only the base model is loaded, as by sentence-transformers.
    """
    first = _opinion(tables.release(library), partial(TableJudge, stated, without_head), stored)
    if not first.doubt or None in stored.values():
        return first
    from ckptscope.architectures.second_opinion import SecondOpinion, installed_version

    version = installed_version(library)
    if version is None:
        return first._replace(could_ask=True)
    release = tables.release_name(library, version)
    if release == first.release and not is_listed(stated):  # so that release has no such model
        return first
    return _opinion(release, partial(SecondOpinion, library, stated, without_head), stored)


def _opinion(release: str, build: Callable[[], Judge], stored: Shapes) -> Opinion:
    judge = None
    try:
        judge = build()
        result = judge.fit(stored)
    except RefusedError as error:
        return Opinion(release, judge, refusal=str(error))
    except NotKnownError as error:
        return Opinion(release, judge, doubt=str(error))
    if result.unknown and not result.is_faulty:
        doubt = f"the shape of {clip(result.unknown[0])} could not be compared with the model's"
        return Opinion(release, judge, result, doubt=doubt)
    return Opinion(release, judge, result)
