"""Works out a config as its class would: with defaults, aliases and derived settings."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any

from ckptscope.architectures import rope, tables
from ckptscope.architectures.errors import FormulaError, NotKnownError, RefusedError
from ckptscope.architectures.formulas import UNDECLARED, Record, Scope, settings_text
from ckptscope.architectures.operations import bounded_range
from ckptscope.architectures.overrides import FULL_ATTENTION_CHANGES, LIMITS
from ckptscope.architectures.rows import walk
from ckptscope.architectures.setting_types import has_type, type_in_words
from ckptscope.architectures.tables import Entry, Library
from ckptscope.core.formatting import clip

_ABSENT = object()  # what a derived setting is where the class doesn't set it
TEXT_PARTS = ("text_encoder", "decoder", "generator", "text_config")
_PER_LAYER = "per_layer_config"
_BACKBONE = "backbone_config"


class Config(Record):
    """A config with every setting that its class gives it. `config_of` makes one.

    Attributes:
        library: The one whose class it is.
        entry: That class's entry in the tables.
        values: Each setting under the class's own name for it. A part's is a `Config`.
        unknown: Why each further setting can't be worked out.
        reads: The settings that a formula has asked for.
    """

    def __init__(self, library: Library, entry: Entry, values: Mapping[str, Any]) -> None:
        self.library = library
        self.entry = entry
        self.values = dict(values)
        self.unknown: dict[str, NotKnownError] = {}
        self.reads: set[str] = set()

    @property
    def aliases(self) -> Mapping[str, str]:
        """The class's own name for each setting that has a second one."""
        aliases: Mapping[str, str] = self.entry["config"].get("aliases", {})
        return aliases

    @cached_property
    def scope(self) -> Scope:
        """The scope of the entry's formulas for models."""
        return Scope(self._look_up, self.entry.get("definitions"), _FUNCTIONS)

    @property
    def text(self) -> "Config":
        """The language model's config, which is this one unless that is only a part."""
        parts = (self.values.get(name) for name in TEXT_PARTS)
        return next((part for part in parts if isinstance(part, Config)), self)

    def has(self, name: str) -> bool:
        """Return whether it has a setting."""
        name = self.aliases.get(name, name)
        self.reads.add(name)
        return name in self.values or name in self.unknown or name in self._properties

    def get(self, name: str, default: Any = None) -> Any:
        """Return a setting, or the default if it has none or it can't be worked out."""
        name = self.aliases.get(name, name)
        if name not in self._properties:
            return self.values.get(name, default)
        try:
            return self.scope.evaluate(self._properties[name])
        except (NotKnownError, RefusedError):
            return default

    def attribute(self, name: str) -> Any:
        """Return a setting as a model's constructor gets it, or raise as that would."""
        name = self.aliases.get(name, name)
        self.reads.add(name)
        if name in self.unknown:
            raise self.unknown[name]
        if name in self._properties:
            return self.scope.evaluate(self._properties[name])
        if name in self._set_by_layer:
            raise NotKnownError(f"the model needs one {name}, and {_PER_LAYER} gives it several")
        if name not in self.values:
            raise RefusedError(f"the model needs {name}, which the config lacks")
        return self.values[name]

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        """Return a copy with some settings changed."""
        own = {self.aliases.get(name, name): value for name, value in changes.items()}
        copy = Config(self.library, self.entry, self.values | own)
        copy.unknown = {name: why for name, why in self.unknown.items() if name not in own}
        copy.reads = self.reads
        return copy

    def of_layer(self, layer: int | str) -> "Config":
        """Return the config of a layer, given its number or its kind."""
        if _PER_LAYER in self.unknown:
            raise self.unknown[_PER_LAYER]
        if isinstance(layer, str):
            layer = self._first_layer_of(layer)
        count = self.values["num_hidden_layers"]
        own = self._layer_changes.get(range(count)[layer], {})
        return self.changed({**own, _PER_LAYER: None})

    def _first_layer_of(self, kind: str) -> int:
        """Return the layer that stands for its kind, or raise if those of that kind differ."""
        kinds: list[str] = self.attribute("layer_types")
        first = kinds.index(kind)
        settings = [self.values | self._layer_changes.get(layer, {}) for layer in range(len(kinds))]
        pairs = zip(kinds, settings, strict=True)
        if any(own != settings[first] for own_kind, own in pairs if own_kind == kind):
            raise RefusedError(f"its {_PER_LAYER} gives the layers of {kind} different settings")
        return first

    def auto_class(self, auto_class: str) -> str | None:
        """Return the class that an Auto class, such as `AutoModel`, takes for it."""
        names: str | list[str] | None = self.entry.get("auto", {}).get(auto_class)
        if not isinstance(names, list):
            return names
        return next((name for name in named_classes(self.values) if name in names), names[0])

    def as_stated(self) -> dict[str, Any]:
        """Return its settings as a file would state them."""
        stated = {name: _as_stated(value) for name, value in self.values.items()}
        if stated.get("id2label", {}) is None:
            numbers = bounded_range(stated["num_labels"])
            stated["id2label"] = {number: f"LABEL_{number}" for number in numbers}
        return stated

    @property
    def _properties(self) -> Mapping[str, str]:
        properties: Mapping[str, str] = self.entry.get("properties", {})
        return properties

    @cached_property
    def _layer_changes(self) -> dict[int, dict[str, Any]]:
        changes = self.values.get(_PER_LAYER) if self.library == "transformers" else None
        return {int(layer): own for layer, own in (changes or {}).items()}

    @cached_property
    def _set_by_layer(self) -> set[str]:
        pairs = (pair for own in self._layer_changes.values() for pair in own.items())
        return {name for name, value in pairs if value != self.values.get(name)}

    def _look_up(self, name: str) -> Any:
        return self if name == "config" else self.attribute(name)


def named_classes(stated: Mapping[str, Any]) -> list[str]:
    """Return the classes that a config lists under `architectures`, which nothing validates."""
    names = stated.get("architectures")
    return list(map(str, names)) if isinstance(names, list) else []


def _as_stated(value: Any) -> Any:
    return value.as_stated() if isinstance(value, Config) else value


def config_of(name: str, stated: Mapping[str, Any], library: Library = "transformers") -> Config:
    """Return the config that a class makes of what a file states.

    Args:
        name: The model type; or for diffusers, the model's class.
        stated: The file's contents, or one part of them.
        library: The one that loads it.

    Raises:
        NotKnownError: The tables don't cover it.
        RefusedError: The class would refuse it.
    """
    try:
        return _config_of(entry_for(library, name), stated, library)
    except FormulaError as error:
        if not error.rests_on_undeclared:
            raise
        # The proof varies only a class's fields, so here the fault may be the formula's own.
        raise NotKnownError("the tables don't cover how its class reads its older keys") from None


def _config_of(entry: Entry, stated: Mapping[str, Any], library: Library) -> Config:
    stated = {key: _as_stated(with_floats(value)) for key, value in stated.items()}
    section = entry["config"]
    shared = tables.common(library)
    fields, others = _fields_and_others(stated, section, shared)
    given = _Given(library, {"config": {}}, fields, others)
    functions = _FUNCTIONS | _parts_of(section, stated)
    scope = Scope(given.look_up, section.get("definitions"), functions)
    for _ in walk(section.get("checks", []), scope):  # it raises where a check fails
        pass

    dropped = {*section.get("dropped", ()), *section.get("aliases", ())}
    kept = {key: value for key, value in others.items() if key not in dropped}
    config = Config(library, entry, kept | fields)
    config.reads = given.reads
    for setting, formula in section.get("derived", {}).items():
        _derive(config, setting, partial(scope.evaluate, formula))
    if entry["name"] in FULL_ATTENTION_CHANGES:
        _derive(config, _PER_LAYER, partial(_changes_by_layer, config, stated, scope))
    if library == "transformers":
        config.values["model_type"] = section.get("model_type", "")
        _validate(config, section.get("validates", ()))
    if not config.scope.evaluate(LIMITS.get(entry["name"], "True")):
        raise NotKnownError("its sizes are beyond those that the tables were proved on")
    return config


def entry_for(library: Library, name: object) -> Entry:
    """Return the entry for a model type or a class, or raise NotKnownError."""
    name = tables.common(library).get("synonyms", {}).get(str(name), str(name))
    entry = tables.entry(library, name)
    if entry is None or "config" not in entry:
        raise NotKnownError(f"the tables of {tables.release(library)} have no {clip(name, 60)}")
    return entry


class _Given(Config):
    """A config before its class has worked on it."""

    def __init__(
        self, library: Library, entry: Entry, fields: Mapping[str, Any], others: Mapping[str, Any]
    ) -> None:
        super().__init__(library, entry, {**others, **fields})
        self._special = {"config": self, UNDECLARED: others, "absent": _ABSENT}

    def look_up(self, name: str) -> Any:
        """Return what a name in the class's own formulas stands for."""
        return self._special[name] if name in self._special else self.attribute(name)


def _derive(config: Config, setting: str, work_out: Callable[[], Any]) -> None:
    config.values.pop(setting, None)
    config.unknown.pop(setting, None)
    try:
        value = work_out()
    except NotKnownError as error:
        config.unknown[setting] = error
        return
    if value is not _ABSENT:
        config.values[setting] = value


def _changes_by_layer(config: Config, stated: Mapping[str, Any], scope: Scope) -> Any:
    """Return the `per_layer_config` of a class that makes one where a file states none."""
    if _PER_LAYER in stated:
        return stated[_PER_LAYER]
    changes = scope.evaluate(FULL_ATTENTION_CHANGES[config.entry["name"]])
    kinds = enumerate(config.values["layer_types"] or ())
    return {layer: changes for layer, kind in kinds if kind == "full_attention"}


def _fields_and_others(
    stated: Mapping[str, Any], section: Entry, shared: Entry
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the value of each of a class's fields, and the stated keys that are not fields."""
    fields, types = {}, {}
    literals = Scope(lambda name: None)  # a default names no setting
    for table in (shared["defaults"], section.get("defaults", {})):
        for type_text, defaults in table.items():
            for name, default in defaults.items():
                types[name] = type_text
                fields[name] = literals.evaluate(default) if isinstance(default, str) else default

    others = {}
    for key, value in stated.items():
        type_text = types.get(key, "any")
        if not has_type(value, type_text):
            setting = settings_text({key: value})
            raise RefusedError(f"it has {setting}, which must be {type_in_words(type_text)}")
        if key in fields:
            fields[key] = value
        if type_text == "any" and key not in shared.get("dropped", ()):
            others[key] = value
    if "id2label" in fields:
        fields.setdefault("num_labels", _label_count(fields["id2label"], others))
    return fields, others


def _label_count(labels: object, others: Mapping[str, Any]) -> Any:
    if not isinstance(labels, dict | None):
        raise RefusedError("its id2label is not an object")
    if not all(str(number).strip().lstrip("-").isdecimal() for number in labels or ()):
        raise RefusedError("the keys of its id2label are not all numbers")
    count = others.get("num_labels", 2 if labels is None else len(labels))
    if type(count) is not int:
        raise RefusedError(f"it has {settings_text({'num_labels': count})}, which is not a number")
    return count


def with_floats(value: Any) -> Any:
    """Return a value with a number for each `{"__float__": "Infinity"}`, as JSON has none."""
    if isinstance(value, list):
        return [with_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"} and value["__float__"] in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return {key: with_floats(item) for key, item in value.items()}


def _validate(config: Config, validators: list[str]) -> None:
    """Make the checks that all of transformers' config classes share."""
    values = config.values
    dtype = values["dtype"] = values.get("dtype") or values.pop("torch_dtype", None)
    if isinstance(dtype, dict):
        raise NotKnownError("it states a dtype for each of its parts")
    if dtype is not None and dtype not in tables.common("transformers")["dtypes"]:
        raise RefusedError(f"it has {settings_text({'dtype': dtype})}, which is not a torch dtype")
    if values.get("problem_type") == "single_label_classification" and values["num_labels"] == 1:
        raise RefusedError("it has one label, and single_label_classification needs two or more")
    if values.get("attn_implementation") not in (None, "eager"):
        raise NotKnownError("its attn_implementation depends on what is installed")
    _refuse_bad_layer_changes(config)
    if "rope" in validators:
        labels = config.entry["config"].get("rope_labels") or config.get("layer_types")
        if not isinstance(labels, Collection | None):
            raise RefusedError("its layer_types is not a list")
        may_differ = values.get(_PER_LAYER) is not None or _PER_LAYER in config.unknown
        head_size = None if may_differ else config.get("head_dim")
        rope.refuse_bad_rope(config.get("rope_parameters"), labels, head_size)
        if values.get("rope_parameters"):
            values["rope_parameters"] = rope.with_types(values["rope_parameters"], labels)
    if "layers" in validators:
        _refuse_bad_layer_kinds(config)


def _refuse_bad_layer_changes(config: Config) -> None:
    changes = config.values.get(_PER_LAYER)
    if changes is None:
        return
    count = config.get("num_hidden_layers")
    if not (isinstance(changes, dict) and has_type(list(changes.values()), "list[dict]")):
        raise RefusedError(f"its {_PER_LAYER} is not an object with one for each layer")
    for layer in changes:
        if not (str(layer).isdecimal() and type(count) is int and int(layer) < count):
            raise RefusedError(
                f"its {_PER_LAYER} is for a layer {clip(str(layer), 20)} that it lacks"
            )


def _refuse_bad_layer_kinds(config: Config) -> None:
    for name, allowed in tables.common("transformers")["layer_kinds"].items():
        kinds, count = config.get(name), config.get("num_hidden_layers")
        if kinds is None or not config.has("num_hidden_layers"):
            return  # as transformers does, without looking at the next list
        if not isinstance(kinds, list | tuple):
            raise RefusedError(f"its {name} is not a list")
        for kind in kinds:
            if kind not in allowed:
                raise RefusedError(
                    f"its {name} has {clip(str(kind), 40)}, which is not a layer type"
                )
        if count is not None and count != len(kinds):
            stated = settings_text({"num_hidden_layers": count})
            raise RefusedError(f"it has {stated}, and its {name} lists {len(kinds):,}")


def _parts_of(section: Entry, whole: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    """Return the function by which a class's formulas make the config of one of its parts."""

    def part(name: str, stated: Any) -> Config | None:
        spec = section["parts"][name]
        if name == _BACKBONE:
            _expect_own_backbone(whole)
        if isinstance(stated, Config) or (stated is None and spec.get("is_optional")):
            return stated
        if stated is None:
            stated = spec.get("default", {})
        elif not isinstance(stated, dict):
            raise RefusedError(f"its {name} is not an object")
        model_type = spec.get("type")
        if not spec.get("is_fixed"):
            model_type = stated.get("model_type", model_type)
        if not model_type:
            raise RefusedError(f"its {name} has no model_type")
        try:
            return config_of(model_type, stated)
        except RefusedError as error:
            raise RefusedError(f"in its {name}, {error}") from None

    return {"part": part}


def _expect_own_backbone(stated: Mapping[str, Any]) -> None:
    """Raise unless a vision model's backbone is the default, or has a config with its type."""
    backbone = stated.get(_BACKBONE)
    if any(map(stated.get, ("backbone", "backbone_kwargs", "use_timm_backbone"))):
        raise NotKnownError("it names its backbone, whose config is then timm's or the hub's")
    if isinstance(backbone, dict) and "model_type" not in backbone:
        raise RefusedError(f"its {_BACKBONE} has no model_type")


def _layer_kinds(kinds: Any) -> Any:
    """Return a list of kinds of layer, under today's names."""
    renamed = tables.common("transformers")["renamed_layer_kinds"]
    return kinds and [renamed.get(kind, kind) for kind in kinds]


def _channels(backbone: Config) -> Any:
    """Return the width of each stage that a backbone gives."""
    return backbone.scope.evaluate(backbone.entry.get("channels", "unknown()"))


def _rope_width(config: Config, rope_type: str) -> None:
    """Raise as transformers does where a scaled RoPE can't take the size of a head."""
    size = config.get("head_dim", _ABSENT)
    if size is None and rope_type in ("dynamic", "yarn", "longrope"):
        raise RefusedError(f"its RoPE of the type {rope_type} needs a head_dim, and it has none")
    if size in (None, _ABSENT):
        size = config.scope.evaluate("hidden_size // num_attention_heads")
    if rope_type == "dynamic":
        config.attribute("max_position_embeddings")
    table = config.get("rope_parameters") or {}
    if table.get("rope_type") == rope_type:  # or else each kind of layer has its own
        rope.refuse_bad_width(table, size)


def _has(config: object, name: str) -> bool:
    return isinstance(config, Config) and config.has(name)


def _is_config_of(config: object, names: list[str]) -> bool:
    return isinstance(config, Config) and config.entry["name"] in names


def _layer_configs(config: Config) -> list[Config]:
    return [config.of_layer(layer) for layer in config.scope.evaluate("range(num_hidden_layers)")]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "as_list": lambda size: size if isinstance(size, list | tuple) else [size],
    "changed": lambda config, changes: config.changed(changes),
    "channels": _channels,
    "config_of": config_of,
    "filled_rope": rope.filled_rope,
    "has": _has,
    "is_config_of": _is_config_of,
    "layer_configs": _layer_configs,
    "layer_kinds": _layer_kinds,
    "of_layer": lambda config, layer: config.of_layer(layer),
    "rope_width": _rope_width,
    "standard_rope": rope.standard_rope,
    "text_part": lambda config: config.text,
    "values_of": lambda config: config.as_stated(),
}
