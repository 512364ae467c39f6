"""Defines `Whole`, the subject of the rules on a whole pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptscope.architectures.architecture import Shapes
from ckptscope.architectures.configs import Config
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.lookup import full_config
from ckptscope.checks.loading.loaders import Loader
from ckptscope.checks.loading.model_classes import stored_shapes
from ckptscope.checks.loading.pipelines import classes
from ckptscope.checks.subject import Subject
from ckptscope.commands.check.results import Checked
from ckptscope.core.errors import DamageError
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.names import CONFIG, loader_name
from ckptscope.layouts.pipelines import Pipeline
from ckptscope.loading.opening import open_undamaged
from ckptscope.loading.options import Loading
from ckptscope.sources.location import Location
from ckptscope.sources.session import Session


@dataclass(frozen=True)
class Whole:
    """A pipeline, with the weights that diffusers takes for each component.

    Attributes:
        pipeline: Its index, and its components' files.
        files: The file of each component's weights.
        components: The verdict on each of those.
        session: For opening one again.
    """

    pipeline: Pipeline
    files: Mapping[str, Location]
    components: Mapping[str, Checked]
    session: Session

    @property
    def class_name(self) -> str:
        """The pipeline's class. It is empty if the index names none, or names custom code."""
        return self.pipeline.class_name

    @cached_property
    def taken(self) -> list[str]:
        """The components in its index that its class takes."""
        return classes.components_taken(self.pipeline)

    @cached_property
    def variants(self) -> set[str]:
        """The variants with which every model has weights. The empty one stands for none."""
        names = (filter(None, map(loader_name, self.pipeline.files[own])) for own in self.files)
        offered = [{name.variant for name in own} for own in names]
        # diffusers takes a component's usual weights where it lacks the variant.
        demands = [own for own in offered if own and "" not in own]
        return set.intersection(*demands) if demands else {""}

    @cached_property
    def configs(self) -> dict[str, Config | None]:
        """Each model's config with its class's defaults, or None if that isn't known."""
        configs: dict[str, Config | None] = {}
        for name in self.pipeline.components:
            try:
                configs[name] = full_config(self.stated_config(name))
            except (DamageError, NotKnownError, RefusedError):
                configs[name] = None
        return configs

    def stated_config(self, name: str) -> Mapping[str, Any]:
        """Return a model's config. diffusers builds the index's class, whatever that names."""
        stated = Companions(self.pipeline.file.parent.child(f"{name}/{CONFIG}")).json(CONFIG)
        if self.library_of(name) == Loader.DIFFUSERS:
            return {**stated, "_class_name": self.pipeline.classes[name]}
        return stated

    def shapes_of(self, name: str) -> Shapes:
        """Return the shapes of a model's weights. Raise DamageError if its file is damaged."""
        options: Loading = {"session": self.session, "seek_companions": True}
        with open_undamaged(self.files[name], options) as checkpoint:
            return stored_shapes(Subject(checkpoint, self.session, quick=True))

    def library_of(self, name: str) -> object:
        """Return the library that the index names for a component."""
        return self._index[name][0]

    @cached_property
    def _index(self) -> Mapping[str, Any]:
        return Companions(self.pipeline.file).json(self.pipeline.file.name)
