"""Traces transformers' configs: how a class turns what a file states into its settings."""

import ast
import dataclasses
import inspect
import types
import typing
from collections.abc import Sequence
from functools import cache

import transformers
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec, remap_legacy_layer_types
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from ckptscope.architectures.configs import TEXT_PARTS
from tables.tracing import terms
from tables.tracing.modules import nothing
from tables.tracing.terms import Term
from tables.tracing.values import (
    ABSENT,
    REST,
    Bound,
    Lost,
    Native,
    Symbolic,
    Table,
    UntraceableError,
    Variables,
    choose,
    is_plain_data,
    or_else,
)

ROOT = terms.name("config", terms.CONFIG)
STATED = terms.name("stated", terms.DICT)  # what a file states beyond the class's fields
_RESERVED = ("config", "stated", "absent")
# The tables' reader deals with these for every class.
COMMON = {field.name for field in dataclasses.fields(PreTrainedConfig)} | {"num_labels"}
# These choose how a model computes, and never which tensors it has.
_FIXED = {
    "_attn_implementation": "eager",
    "_attn_implementation_internal": "eager",
    "_experts_implementation": "eager",
    "output_attentions": False,
    "ignore_keys_at_rope_validation": None,
    "name_or_path": "",
    "_name_or_path": "",
    "dtype": None,
}
_TYPE_BY_CLASS = {name: model_type for model_type, name in reversed(CONFIG_MAPPING_NAMES.items())}


def entry_name(cls):
    """Return the name of a config class's entry: its model type, if that leads to it."""
    if CONFIG_MAPPING_NAMES.get(cls.model_type) == cls.__name__:
        return cls.model_type
    return _TYPE_BY_CLASS.get(cls.__name__, cls.__name__)


def config_class_of(entry):
    """Return the class that an entry was made of."""
    if entry["name"] in CONFIG_MAPPING:
        return CONFIG_MAPPING[entry["name"]]
    pending = [PreTrainedConfig]
    while entry_name(pending[-1]) != entry["name"]:
        pending += pending.pop().__subclasses__()
    return pending[-1]


@cache
def defaults_of(cls):
    """Return the default of each of a class's settings, also of those that are no fields."""
    defaults = {}
    for name in dir(cls):
        value = inspect.getattr_static(cls, name)
        is_own = not (name.startswith("_") or hasattr(PreTrainedConfig, name))
        if is_own and isinstance(value, bool | int | float | str | None):
            defaults[name] = value
    for field in dataclasses.fields(cls):
        if field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    defaults.pop("ignore_keys_at_rope_validation", None)  # it only silences a warning
    return {name: value for name, value in defaults.items() if is_plain_data(value)}


@cache
def annotations_of(cls):
    """Return the type that each field is validated against."""
    checks = {name: validators[0] for name, validators in cls.__validators__.items()}
    return {name: check.__closure__[0].cell_contents.type for name, check in checks.items()}


def type_text(annotation):
    """Return a type as the tables write it, such as `list[int] | None`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        options = list(dict.fromkeys(map(type_text, arguments)))
        return "any" if "any" in options else " | ".join(options)
    if origin is typing.Literal:
        return " | ".join(map(repr, arguments))
    if origin in (list, Sequence) and arguments:
        return f"list[{type_text(arguments[0])}]"
    if origin is dict and arguments:
        return f"dict[{type_text(arguments[0])}, {type_text(arguments[1])}]"
    plain = origin or annotation
    if plain in (None, type(None)):
        return "None"
    if plain is typing.Any or not isinstance(plain, type):
        return "any"
    if issubclass(plain, PreTrainedConfig):
        return "Config"
    return "dict" if issubclass(plain, dict) else plain.__name__


@cache
def _types_of(cls, name):
    """Return the names of the types that a field can have, or None."""
    if name == "num_labels":
        return terms.INT
    if name not in annotations_of(cls):
        return None
    names, pending = set(), [ast.parse(type_text(annotations_of(cls)[name])).body[0].value]
    while pending:
        match pending.pop():
            case ast.BinOp(left, _, right):
                pending += [left, right]
            case ast.Constant(value):
                names.add(type(value).__name__)
            case ast.Name(own) | ast.Subscript(ast.Name(own)):
                names.add(own)
            case _:
                return None
    # A sequence's default may be a tuple, and no default is validated as a file's value is.
    names.add(type(defaults_of(cls).get(name)).__name__)
    return None if "any" in names else frozenset(names)


def setting(owner, name, known_types=None):
    """Return the term for a setting of a config, which needs no prefix if that is the model's."""
    is_bare = owner is ROOT and len(name) > 1 and name[0] != "_" and name not in _RESERVED
    if is_bare:
        return terms.name(name, known_types)
    return terms.attribute(owner, name, known_types)


def _setting_if_any(owner, name):
    return choose(terms.call("has", owner, name), setting(owner, name), ABSENT)


class Config(Symbolic):
    """A finished config of a known class, which a constructor may copy and change."""

    def __init__(self, cls, base, birth):
        self.cls = cls
        self.base = base
        self.attributes = Variables(birth)
        self._parts = {}

    def get(self, tracer, name):
        name = self.cls.attribute_map.get(name, name)
        if name in _FIXED:
            return _FIXED[name]
        if name == "__class__":
            return self.cls
        if name == "__dict__":
            return terms.call("values_of", self.data(tracer), types=terms.DICT)

        def own_or_original(value):
            return self.original(tracer, name) if value is ABSENT else value

        return tracer.path.each(self.attributes.read(name), own_or_original)

    def original(self, tracer, name):
        """Return an attribute that was not set."""
        if name in self.cls.sub_configs_defaults:
            return self._part(name)
        if name == "per_layer_config":
            return _LayerConfigs(self)
        if self.is_setting(name):
            return setting(self.base, name, _types_of(self.cls, name))
        if hasattr(self.cls, name):
            return self.of_class(tracer, name)
        return _setting_if_any(self.base, name)

    def is_setting(self, name):
        """Return whether every config of its class has a value of this name."""
        return name == "num_labels" or name in defaults_of(self.cls)

    def of_class(self, tracer, name):
        """Return a method, a property's value or a constant of its class."""
        if name == "sub_configs":
            return self.cls.sub_configs
        return tracer.of_class(self, self.cls.__mro__, name)

    def _part(self, name):
        spec = self.cls.sub_configs_defaults[name]
        term = setting(
            self.base, name, terms.CONFIG | {"NoneType"} if spec.optional else terms.CONFIG
        )
        if not is_config_class(spec.config_class) or name == "backbone_config":
            return term
        if name not in self._parts:
            self._parts[name] = Config(spec.config_class, term, self.attributes.birth)
        return self._parts[name]

    def set(self, tracer, name, value):
        name = self.cls.attribute_map.get(name, name)
        declared = inspect.getattr_static(self.cls, name, None)
        if name in _FIXED:
            return
        if isinstance(declared, property) and name not in ("num_labels", "per_layer_config"):
            if name == "rope_scaling":
                self.set(tracer, "rope_parameters", value)
            else:
                tracer.call(declared.fset, [self, value])
            return
        if not terms.as_term(tracer.data_or_none(value)).counters:  # each layer sets it alike
            with tracer.path.outside_loops(self.attributes.birth):
                self.attributes.write(tracer.path, name, value)
        else:
            self.attributes.write(tracer.path, name, value)

    def is_instance(self, tracer, classes):
        return issubclass(self.cls, classes) and terms.binary(ast.IsNot, self.base, None)

    def copy(self, tracer):
        copy = Config(self.cls, self.base, tracer.path.context)
        copy.attributes.values = dict(self.attributes.values)
        copy._parts = {name: part.copy(tracer) for name, part in self._parts.items()}
        return copy

    def data(self, tracer):
        parts = {name: part for name, part in self._parts.items() if part.is_changed}
        changes = Table(tracer.path.context, parts | self.attributes.values)
        data = tracer.data(changes)
        return self.base if data == {} else terms.call("changed", self.base, data)

    @property
    def is_changed(self):
        """Whether it or a part of it differs from what the file gives."""
        return bool(self.attributes.values) or any(p.is_changed for p in self._parts.values())


class _LayerConfigs(Symbolic):
    """A config's `per_layer_config`."""

    def __init__(self, config):
        self.config = config

    def __getitem__(self, key):
        raise NotImplementedError  # only its stand-in is called

    def data(self, tracer):
        return terms.call("layer_configs", self.config.data(tracer), types=terms.LIST)


def _layer_config(tracer, configs, key):
    term = terms.call("of_layer", configs.config.data(tracer), tracer.data(key), types=terms.CONFIG)
    return Config(configs.config.cls, term, tracer.path.context)


class UnfinishedConfig(Config):
    """A config while its class works on it. Its fields are as a file states them, or defaults.

    Attributes:
        others: The stated keys that the base class has made attributes of, once it has.
        checks: What making it asks of the file.
    """

    def __init__(self, cls):
        super().__init__(cls, ROOT, ())
        self.others = Table(())
        self.checks = []
        self.birth = ()

    def original(self, tracer, name):
        if self.is_setting(name):
            known = _types_of(self.cls, name)
            return setting(ROOT, name, known and known - terms.CONFIG)
        declared = inspect.getattr_static(self.cls, name, ABSENT)
        if name == "per_layer_config" and self.others.rest is not None:
            return Lost("the config of a layer, while the whole is unfinished")
        if declared is not ABSENT and name != "per_layer_config":
            return self.of_class(tracer, name)
        return tracer.find(self.others, name)

    def data(self, tracer):
        raise UntraceableError("an unfinished config is passed on")


def _finish(tracer, config, **keywords):
    """Stand in for the base class's `__post_init__`."""
    cls = config.cls
    given = Table(tracer.path.context, keywords, keywords.pop(REST, None))
    for name in cls.sub_configs_defaults:
        stated = tracer.data(config.get(tracer, name))
        optional = {"NoneType"} if cls.sub_configs_defaults[name].optional else set()
        config.set(tracer, name, terms.call("part", name, stated, types=terms.CONFIG | optional))
    if config.is_setting("rope_parameters") or "rope_parameters" in config.attributes.values:
        convert = config.get(tracer, "convert_rope_params_to_dict")
        rest = {} if given.rest is None else {REST: given.rest}
        given = tracer.as_table(tracer.call(convert, [], given.entries | rest))
    if given.rest is not STATED or given.computed:
        raise UntraceableError("the stated keys are changed in a way that can't be followed")

    # The reader of the tables leaves out the keys that steer generation, for every class.
    given.entries = {k: v for k, v in given.entries.items() if k not in generation_keys()}
    properties = [name for name in own_properties(cls) if name not in _FIXED]
    rope = ["rope_scaling"] if config.is_setting("rope_parameters") else []
    earlier = [name for name in config.attributes.values if not config.is_setting(name)]
    for name in dict.fromkeys([*earlier, *cls.attribute_map, *properties, *rope]):
        stated = tracer.find(given, name)
        tracer.path.each(stated, lambda one, n=name: one is ABSENT or config.set(tracer, n, one))
        given.entries[name] = ABSENT
    config.others = given
    for name in ("layer_types", "mtp_layer_types"):
        if config.is_setting(name):
            _rename_layer_types(tracer, config, name)


def _rename_layer_types(tracer, config, name):
    stated = tracer.data(config.get(tracer, name))
    config.set(tracer, name, terms.call("layer_kinds", stated, types=terms.types_of(stated)))


def _remap_layer_types(tracer, layer_types=None, config=None):
    if config is not None:
        raise UntraceableError("the layer types of a whole config are renamed")
    return terms.call("layer_kinds", tracer.data(layer_types), types=terms.LIST)


@cache
def generation_keys():
    """Return the keys that a config drops, since they belong in a generation config."""
    return sorted(GenerationConfig._get_default_generation_params())


def own_properties(cls):
    names = (name for name in dir(cls) if not hasattr(PreTrainedConfig, name))
    return [name for name in names if isinstance(inspect.getattr_static(cls, name), property)]


def _optional(tracer, config, name, default=None):
    return tracer.data(or_else(config.get(tracer, name), default))


def _labels(tracer, config):
    own = _optional(tracer, config, "_rope_type_labels")
    return terms.choose(terms.as_condition(own), own, _optional(tracer, config, "layer_types"))


def _convert_rope(tracer, config, **keywords):
    """Stand in for the base class's `convert_rope_params_to_dict`."""
    given = Table(tracer.path.context, keywords, keywords.pop(REST, None))

    def taken(name, default=None):
        return tracer.data(tracer.call(tracer.attribute(given, "pop"), [name, default]))

    older, current = taken("rope_scaling"), _optional(tracer, config, "rope_parameters")
    theta = taken("rope_theta", _optional(tracer, config, "rope_theta", config.cls.default_theta))
    share = taken("partial_rotary_factor", _optional(tracer, config, "partial_rotary_factor"))
    table = terms.choose(terms.as_condition(older), older, current)
    filled = terms.call(
        "filled_rope", table, theta, share, _labels(tracer, config), types=terms.DICT
    )
    config.set(tracer, "rope_parameters", filled)
    tracer.call(config.get(tracer, "standardize_rope_params"))
    return given


def _standardize_rope(tracer, config):
    names = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    settings = {
        name: _optional(tracer, config, name) for name in (*names, "max_position_embeddings")
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    if config.cls.default_rope_type != "default":
        settings["rope_type"] = config.cls.default_rope_type
    table, labels = _optional(tracer, config, "rope_parameters"), _labels(tracer, config)
    standard = terms.call("standard_rope", table, labels, terms.table(settings), types=terms.DICT)
    config.set(tracer, "rope_parameters", standard)


def is_config_class(value):
    """Return whether a value is a class of configs."""
    return isinstance(value, type) and issubclass(value, PreTrainedConfig)


class _ConfigClass(Symbolic):
    """The class of config that a setting names by its model type."""

    def __init__(self, model_type):
        self.model_type = model_type

    def get(self, tracer, name):
        if name != "from_dict":
            return super().get(tracer, name)
        return Native(
            lambda tracer, stated: terms.call("config_of", self.model_type, tracer.data(stated))
        )

    def call(self, tracer, arguments, keywords):
        stated = Table(tracer.path.context, dict(keywords))
        stated.rest = stated.entries.pop(REST, None)
        return terms.call("config_of", self.model_type, tracer.data(stated))


def _new_config(tracer, cls, arguments, keywords):
    tracer.stand_ins["configs used"].add(cls)
    term = _ConfigClass(entry_name(cls)).call(tracer, arguments, keywords)
    return (
        term
        if isinstance(tracer.path.owner, UnfinishedConfig)
        else Config(cls, term, tracer.path.context)
    )


def _from_dict(tracer, cls, stated, **keywords):
    table = tracer.merged(stated, Table(tracer.path.context, keywords))
    return _new_config(tracer, cls, (), {REST: terms.as_term(tracer.data(table))})


def _for_model(tracer, cls, model_type, **keywords):
    return _ConfigClass(tracer.data(model_type)).call(tracer, (), keywords)


def _values_of(tracer, config):
    return terms.call("values_of", tracer.data(config), types=terms.DICT)


def _text_config(tracer, config, decoder=None, encoder=None):
    if decoder != encoder:
        raise UntraceableError("the config of an encoder or a decoder alone")
    if isinstance(config, Term):
        return terms.call("text_part", config, types=terms.CONFIG)
    names = [name for name in TEXT_PARTS if name in config.cls.sub_configs_defaults]
    return config.get(tracer, names[0]) if names else config


def _setting_of_term(tracer, term, name):
    """Return an attribute of a config whose class only the file tells."""
    methods = {"to_dict": _values_of, "get_text_config": _text_config}
    if name in methods:
        return Bound(Native(methods[name]), (term,))
    if name in _FIXED:
        return _FIXED[name]
    return _setting_if_any(term, name)


def _is_config(term, classes):
    """Return the condition for `isinstance`, if a class of configs is asked for; else None."""
    wanted = [cls for cls in classes if is_config_class(cls)]
    if not wanted:
        return None
    if term.types is not None and "Config" not in term.types:
        return None
    if PreTrainedConfig in wanted:
        return term.types == terms.CONFIG or terms.binary(
            ast.Eq, terms.call("kind", term), "Config"
        )
    return terms.call("is_config_of", term, [entry_name(cls) for cls in wanted], types=terms.BOOL)


def stand_ins():
    """Return the stand-ins for configs."""
    return {
        "setting": _setting_of_term,
        "is config": _is_config,
        "configs used": set(),
        (PreTrainedConfig, "subclass"): _new_config,
        PreTrainedConfig.__post_init__: _finish,
        PreTrainedConfig.convert_rope_params_to_dict: _convert_rope,
        PreTrainedConfig.standardize_rope_params: _standardize_rope,
        PreTrainedConfig.to_dict: _values_of,
        PreTrainedConfig.get_text_config: _text_config,
        PreTrainedConfig.from_dict.__func__: _from_dict,
        PreTrainedConfig.is_heterogeneous.fget: lambda tracer, config: False,
        # The reader of the tables applies the first three, and the others refuse nothing here.
        PreTrainedConfig.validate_layer_type: nothing,
        PreTrainedConfig.validate_rope: nothing,
        transformers.DeepseekV4Config.validate_rope: nothing,  # the same, for each kind of layer
        ("validate_token_ids", "named"): nothing,
        PreTrainedConfig.validate_output_attentions: nothing,
        SubConfigSpec.create_subconfig: lambda tracer, spec, key, subconfig=None, **rest: (
            terms.call("part", key, tracer.data(subconfig), types=terms.CONFIG),
            Table(tracer.path.context, rest, rest.pop(REST, None)),
        ),
        transformers.AutoConfig.for_model.__func__: _for_model,
        type(CONFIG_MAPPING).__getitem__: lambda tracer, _, key: _ConfigClass(tracer.data(key)),
        _LayerConfigs.__getitem__: _layer_config,
        remap_legacy_layer_types: _remap_layer_types,
    }
