"""Makes random configs for an entry. The entry itself says quickly which of them are usable."""

import copy
import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path

from ckptscope.architectures import tables
from ckptscope.architectures.configs import Config, config_of
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.skeleton import Skeleton

_MOST_TENSORS = 1500  # so that the real class is quick to build
_CHANGES_PER_CONFIG = 14
_MOST_REPAIRS = 150
_ABSENT = object()
_STARTS = tomllib.loads(Path(__file__).with_name("starts.toml").read_text("utf-8"))
_ROPE_TABLES = (
    {"rope_type": "linear", "factor": 2.0},
    {"type": "dynamic", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0},
    {"rope_type": "llama3", "factor": 8.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "no such type"},
)
_COUNTS = re.compile("layer|depth|expert|block|codebooks|quantizers")
# They have no bearing on a model's tensors, and many values of theirs are refused.
_LEFT_ALONE = re.compile(
    r"model_type|architectures|transformers_version|dtype|label2id|is_encoder_decoder|_.*"
    r"|ignore_keys_at_rope_validation"
)


class RandomConfigs:
    """Random configs for one class, each a few changes away from a small one that it takes."""

    def __init__(self, library, name, class_name, random):
        self._library, self._name, self._class_name = library, name, class_name
        self._random = random
        self._start = self._shrunk(self._mended(_STARTS.get(name, {})))
        self._changeable = self._settings(self._start)

    def usable(self):
        """Return a config that the entry says the class takes, or None if there is none."""
        stated = self._start
        for _ in range(_CHANGES_PER_CONFIG):
            changed = self._changed(stated)
            if (self._size(changed) or _MOST_TENSORS + 1) <= _MOST_TENSORS:
                stated = changed
        return stated if self._size(stated) else None

    def refused(self):
        """Return a config that the entry says the class refuses, or None if none turned up."""
        for _ in range(_CHANGES_PER_CONFIG):
            changed = self._changed(self._start)
            if self._size(changed) == 0:
                return changed
        return None

    def obstacle(self):
        """Return why the entry gives no model for the config that all the others come from."""
        try:
            Skeleton(self._config(self._start), self._class_name)
        except (NotKnownError, RefusedError) as error:
            return str(error)
        return "the class takes none of the configs that were tried"

    def _size(self, stated):
        """Return the number of a config's tensors; 0 if it is refused, None if it isn't covered."""
        try:
            config = self._config(stated)
            return len(Skeleton(config, self._class_name).tensors) if self._class_name else 1
        except RefusedError:
            return 0
        except NotKnownError:
            return None

    def _config(self, stated):
        return config_of(self._name, stated, self._library)

    def _settings(self, stated):
        """Return the path, the value and the config of each setting, with the used ones twice."""
        try:
            config = self._config(stated)
        except (NotKnownError, RefusedError):
            return [((name,), None, None) for name in _declared(self._library, self._name)]
        with suppress(NotKnownError, RefusedError):
            Skeleton(config, self._class_name)  # so that the config notes what is read
        return list(_settings_of(config, ()))

    def _refusal(self, stated):
        """Return why the entry refuses a config; nothing if it takes it, or doesn't cover it."""
        try:
            config = self._config(stated)
            if self._class_name:
                Skeleton(config, self._class_name)
        except RefusedError as error:
            return str(error)
        except NotKnownError:
            pass
        return ""

    def _mended(self, stated):
        """Return a config that is not refused, if one turns up. Some classes' defaults are."""
        entry = tables.entry(self._library, self._name)
        refusal = self._refusal(stated)
        for _ in range(_MOST_REPAIRS if refusal else 0):
            values = {path[0]: value for path, value, _ in self._settings(stated) if len(path) == 1}
            words = re.findall(r"\w+", refusal)
            blamed = [word for word in words if word in values or f"needs {word}," in refusal]
            if not blamed:
                break
            name = self._random.choice(blamed)
            others = [self._other_value(name, values.get(name), entry)]
            if values.get(name) is None or "'int' object" in refusal:
                others.append([32, 64])
            for other in others:
                changed = self._with(stated, (name,), other)
                after = self._refusal(changed)
                if not re.search(rf"\b{name}\b", after):
                    stated, refusal = changed, after
                    break
        return stated

    def _shrunk(self, stated):
        """Return a config with few layers."""
        size = self._size(stated)
        settings = {path: value for path, value, _ in self._settings(stated)}
        for path, value in settings.items():
            if not size or not _COUNTS.search(path[-1]):
                continue
            for smaller in _smaller(value):
                changed = self._with(stated, path, smaller)
                if 0 < (changed_size := self._size(changed) or 0) <= size:
                    stated, size = changed, changed_size
                    break
        return stated

    def _changed(self, stated):
        settings = self._changeable
        if not settings:
            return stated
        path, value, config = self._random.choice(settings)
        if isinstance(value, list | tuple) and len(value) > 1 and self._random.random() < 0.2:
            for other_path, other, _ in settings:  # one stage fewer, in each list of stages
                if isinstance(other, list | tuple) and len(other) == len(value):
                    stated = self._with(stated, other_path, list(other[:-1]))
            return stated
        entry = config.entry if config else tables.entry(self._library, self._name)
        return self._with(stated, path, self._other_value(path[-1], value, entry))

    def _with(self, stated, path, value):
        """Return a copy of a config with one setting changed, perhaps in one of its parts."""
        stated = table = copy.deepcopy(stated)
        for depth, part in enumerate(path[:-1]):
            if table.get(part) is None:
                table[part] = _default_part(self._config(stated), path[: depth + 1])
            table = table[part]
        table[path[-1]] = value
        if value is _ABSENT:
            del table[path[-1]]
        return json.loads(json.dumps(stated))

    def _other_value(self, name, value, entry):
        choose = self._random.choice
        if name == "rope_parameters":
            return choose(_ROPE_TABLES)
        if name == "id2label":
            return {str(number): f"label {number}" for number in range(choose([3, 5, 11]))}
        declared = _declared_type(name, entry)
        if self._random.random() < 0.1:
            return choose([_ABSENT, None] if "None" in declared else [_ABSENT])
        if isinstance(value, bool) or (value is None and "bool" in declared):
            return not value
        if isinstance(value, int):
            return choose(
                [value * 2, value * 3, -(-value // 2), value + 1, value + 8, choose(range(1, 7))]
            )
        if isinstance(value, float):
            return value * choose([0.5, 2.0]) or 0.25
        if isinstance(value, list | tuple) and value:
            position = self._random.randrange(len(value))
            other = choose([choose(value), self._other_value(name, value[position], entry)])
            other = value[position] if other in (_ABSENT, None) else other
            return [*value[:position], other, *value[position + 1 :]]
        texts = _texts_for(name, entry)
        if texts and (value is None or isinstance(value, str)):
            return choose(texts)
        is_size = value is None and re.search(r"^int|any|\| int|^$", declared)
        return choose([2, 4, 8, 24, 64]) if is_size else value


def _smaller(value):
    if type(value) is int and value > 4:
        return [4]
    if isinstance(value, list | tuple) and all(type(item) is int for item in value):
        return [[min(item, 2) for item in value]]
    return []


def _settings_of(config, path):
    for name, value in config.values.items():
        if isinstance(value, Config):
            if name in config.entry["config"].get("parts", ()):
                yield from _settings_of(value, (*path, name))
        elif not _LEFT_ALONE.fullmatch(name):
            yield from [((*path, name), value, config)] * (3 if name in config.reads else 1)


def _default_part(config, path):
    """Return what a file would state for a part that is as by default."""
    for name in path[:-1]:
        config = config.values[name]
    default = config.entry["config"]["parts"][path[-1]].get("default", {})
    return {"model_type": config.values[path[-1]].get("model_type"), **copy.deepcopy(default)}


def _declared(library, name):
    defaults = tables.entry(library, name)["config"].get("defaults", {})
    return [setting for own in defaults.values() for setting in own]


def _declared_type(name, entry):
    by_type = entry["config"].get("defaults", {})
    return next((type_text for type_text, own in by_type.items() if name in own), "")


def _texts_for(name, entry):
    """Return the texts that an entry's formulas compare a setting with."""
    comparisons = re.findall(
        rf"\b{name}\S* (?:==|!=|in|not in) ([\[(][^])]*|'[^']*')", json.dumps(entry)
    )
    return sorted({text for found in comparisons for text in re.findall(r"'([^']*)'", found)})
