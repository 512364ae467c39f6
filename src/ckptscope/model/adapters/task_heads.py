"""Finds the class and the labels of a model into which an adapter's task head is merged."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptscope.architectures.architecture import Architecture, Shapes
from ckptscope.architectures.configs import Config, named_classes
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.fitting import fit
from ckptscope.architectures.operations import LONGEST
from ckptscope.architectures.overrides import HARMLESS_IF_MISSING
from ckptscope.model.adapters.adapter import Adapter
from ckptscope.model.adapters.merging import Merge
from ckptscope.model.adapters.peft_config import trained_class
from ckptscope.model.adapters.tasks import TASKS, Task
from ckptscope.model.classes import built, class_config
from ckptscope.model.model import Model
from ckptscope.model.names import has_row_for_each_token, layer_of
from ckptscope.model.settings.config import names_library_class, with_changes

# What a classifier's training sets, besides its labels. It finds each text's end by the padding.
_TRAINING_SETTINGS = ("problem_type", "pad_token_id")


class TaskHead(NamedTuple):
    """What an adapter's head makes of its base.

    Attributes:
        class_name: The merged model's class.
        config_changes: That class, and its labels, where they are not the base's.
        has_unnamed_labels: Whether no file gave the new labels' names.
        unused: The base's tensors that the class has no use for, such as its old head.
        missing: The tensors that it needs, and that neither the base nor the adapter has.
    """

    class_name: str
    config_changes: dict[str, Any]
    has_unnamed_labels: bool
    unused: list[str]
    missing: list[str]


def find_task_head(
    adapter: Adapter, merged: Merge, model: Model, own_config: Mapping[str, Any]
) -> TaskHead | None:
    """Return the head that an adapter saves. None if it has none, or its class isn't known.

    Args:
        adapter: The adapter.
        merged: What it makes of the base.
        model: The base.
        own_config: The `config.json` beside the adapter, which is empty if there is none.
    """
    task = TASKS.get(str(adapter.config.get("task_type")))
    if not (merged.new_heads or (task and task.heads)):
        return None
    stated = with_changes(model.config, merged.config_changes)
    config = class_config(stated)
    heads = _saved_outside_layers(merged)
    if not heads or config is None:
        return None
    if config.library != "transformers" or not names_library_class(stated):
        return None

    shapes = {
        **model.weight_shapes,
        **{name: own.values.shape for name, own in merged.tensors.items()},
    }
    for class_name in _trained_classes(adapter, task, config):
        for count in _label_counts(config, heads):
            labels = _label_changes(count, config, stated, own_config)
            with_labels = class_config(with_changes(stated, labels))
            architecture = with_labels and built(with_labels, class_name)
            if architecture and (gaps := _gaps(architecture, shapes, merged)):
                return _task_head(class_name, labels, gaps, stated, own_config)
    return None


def _saved_outside_layers(merged: Merge) -> Shapes:
    """Return the tensors that are saved whole, and may be a task head's."""
    return {
        name: own.values.shape
        for name, own in merged.tensors.items()
        if own.origin is None and layer_of(name) is None and not has_row_for_each_token(name)
    }


def _trained_classes(adapter: Adapter, task: Task | None, config: Config) -> list[str]:
    """Return the classes that an adapter's config says it may have been trained as."""
    if task:
        named = named_classes(config.values)
        return sorted(task.classes(config), key=lambda name: name not in named)
    recorded = trained_class(adapter.config)
    return [name for name in config.entry.get("classes", ()) if name == recorded]


def _label_counts(config: Config, heads: Shapes) -> Iterator[int]:
    """Yield the base's number of labels, and then each that a head's rows may stand for."""
    yield config.get("num_labels")
    rows = {shape[0] for shape in heads.values() if shape}
    yield from sorted(count for count in rows if 0 < count <= LONGEST)


def _label_changes(
    count: int, config: Config, stated: Mapping[str, Any], own_config: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings for this many labels: the adapter's names, the base's, or numbers."""
    numbers = [str(number) for number in range(count)]
    names = own_config.get("id2label")
    changes = {}
    if isinstance(names, dict) and names.keys() == set(numbers):
        changes = {key: own_config[key] for key in _TRAINING_SETTINGS if key in own_config}
    elif count == config.get("num_labels"):
        return {}
    else:
        names = {number: f"LABEL_{number}" for number in numbers}
    if "num_labels" in stated:
        changes["num_labels"] = count
    if stated.get("problem_type"):  # it was the old head's
        changes.setdefault("problem_type", None)
    by_name = {str(name): int(number) for number, name in names.items()}
    return changes | {"id2label": names, "label2id": by_name}


class _Gaps(NamedTuple):
    unused: list[str]
    missing: list[str]


def _gaps(architecture: Architecture, shapes: Shapes, merged: Merge) -> _Gaps | None:
    """Return a class's unused and missing tensors; None if any of the adapter's doesn't fit."""
    try:
        result = fit(architecture, shapes)
        _, unplaced = architecture.arrivals(shapes)
    except (NotKnownError, RefusedError):
        return None
    if result.misshapen or not unplaced.keys().isdisjoint(merged.tensors):
        return None
    missing = [name for name in result.missing if not name.endswith(HARMLESS_IF_MISSING)]
    return _Gaps(list(unplaced), missing)


def _task_head(
    class_name: str,
    labels: dict[str, Any],
    gaps: _Gaps,
    stated: Mapping[str, Any],
    own_config: Mapping[str, Any],
) -> TaskHead:
    changes = {key: value for key, value in labels.items() if value != stated.get(key)}
    has_unnamed_labels = "id2label" in changes and changes["id2label"] != own_config.get("id2label")
    if class_name in named_classes(stated):  # the base had the unused tensors too, so they stay
        return TaskHead(class_name, changes, has_unnamed_labels, [], gaps.missing)
    changes = {"architectures": [class_name], **changes}
    return TaskHead(class_name, changes, has_unnamed_labels, gaps.unused, gaps.missing)
