"""Makes the entry for one of transformers' config classes, with every model class that takes it."""

import inspect
from collections import defaultdict
from contextlib import suppress
from functools import cache
from unittest import mock

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel, configuration_utils
from transformers.backbone_utils import BackboneMixin
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto import modeling_auto
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from ckptscope.architectures.overrides import LOAD_AS_USUAL
from tables import transformers_configs, transformers_models
from tables.conversions import conversions_for
from tables.printing import printed, terms_in
from tables.rows import Blocks
from tables.tracing import terms
from tables.tracing.tracer import Tracer
from tables.tracing.values import ABSENT, REST, RaisedError, UntraceableError, map_choices
from tables.transformers_configs import (
    COMMON,
    ROOT,
    STATED,
    Config,
    UnfinishedConfig,
    annotations_of,
    defaults_of,
    entry_name,
    is_config_class,
    type_text,
)

_ABSTRACT = ("PreTrainedModel", "PretrainedModel")
_TRACED = ("transformers.models", "transformers.activations", "transformers.pytorch_utils")


def new_tracer():
    """Return a tracer for transformers' code."""
    return Tracer(transformers_configs.stand_ins() | transformers_models.stand_ins(), _TRACED)


@cache
def _auto_classes_by_type():
    """Return, for each model type, the names of the classes that each Auto class has for it."""
    found = defaultdict(dict)
    for name, auto_class in vars(modeling_auto).items():
        is_auto = isinstance(auto_class, type) and issubclass(auto_class, _BaseAutoModelClass)
        if is_auto and not name.startswith("_"):
            for model_type, names in auto_class._model_mapping._model_mapping.items():
                found[model_type][name] = names if isinstance(names, str) else list(names)
    return found


def model_classes(config_class):
    """Return the public model classes that take a config, by name."""
    package = config_class.__module__.rpartition(".")[0]
    modules = transformers._class_to_module
    own = f"{package.removeprefix('transformers.')}."
    names = [name for name, module in modules.items() if f"{module}.".startswith(own)]
    chosen = _auto_classes_by_type()[entry_name(config_class)].values()
    by_auto = [name for one in chosen for name in ([one] if isinstance(one, str) else one)]
    classes = {}
    for name in sorted({*names, *by_auto}):
        if name in by_auto or "modeling" in modules[name]:
            cls = getattr(transformers, name, None)
            is_model = isinstance(cls, type) and issubclass(cls, PreTrainedModel)
            if is_model and (name in by_auto or not name.endswith(_ABSTRACT)):
                classes[name] = cls
    return {n: c for n, c in classes.items() if n in by_auto or c.config_class is config_class}


def config_classes():
    """Return the config class of each model type, by the name of its entry."""
    return {entry_name(cls): cls for cls in CONFIG_MAPPING.values()}


def make_entry(config_class):
    """Return a config class's entry, why it has gaps, and the other config classes that it uses."""
    tracer = new_tracer()
    blocks = Blocks()
    config = _config_section(tracer, blocks, config_class)
    classes, channels = {}, None
    for name, cls in model_classes(config_class).items():
        if _takes_text_part(cls, config_class):
            classes[name] = {"part": "text_config"}
            continue
        model = _traced(tracer, blocks, cls, config_class)
        if model is None:
            classes[name] = None
            continue
        classes[name] = {"block": blocks.add(model), "prefix": cls.base_model_prefix}
        if issubclass(cls, BackboneMixin):
            channels = _channels(tracer, model)

    models = {"classes": classes, "blocks": blocks.rows}
    models |= {"properties": _properties(tracer, config_class)}
    models |= {} if channels is None else {"channels": channels}
    entry = {
        "name": entry_name(config_class),
        "config": printed(config, tracer.names),
        "auto": _auto_classes_by_type()[entry_name(config_class)],
        **printed(models, tracer.names),
        "conversions": conversions_for(_conversion_keys(config_class, blocks)),
    }
    parts = [spec.config_class for spec in config_class.sub_configs_defaults.values()]
    used = {*filter(is_config_class, parts), *tracer.stand_ins["configs used"]}
    return {key: value for key, value in entry.items() if value}, blocks.gaps, used


def _takes_text_part(cls, config_class):
    text_class = config_class.sub_configs.get("text_config")
    return text_class is not None and cls.config_class is text_class


def common_entry():
    """Return what all of transformers' config classes share."""
    defaults = defaultdict(dict)
    for name, default in defaults_of(PreTrainedConfig).items():
        if name in COMMON:
            defaults[type_text(annotations_of(PreTrainedConfig)[name])][name] = default
    own_names = {model_type: entry_name(cls) for model_type, cls in CONFIG_MAPPING.items()}
    return {
        "version": transformers.__version__,
        "defaults": defaults,
        "dropped": transformers_configs.generation_keys(),
        "synonyms": {model_type: own for model_type, own in own_names.items() if own != model_type},
        "dtypes": [name for name in dir(torch) if isinstance(vars(torch).get(name), torch.dtype)],
        "layer_kinds": {
            "layer_types": list(configuration_utils.ALLOWED_ATTN_LAYER_TYPES),
            "mlp_layer_types": list(configuration_utils.ALLOWED_MLP_LAYER_TYPES),
        },
        "renamed_layer_kinds": configuration_utils._LEGACY_LAYER_TYPE_REMAP,
        "rope_keys": {name: _needed_rope_keys(name) for name in sorted(ROPE_INIT_FUNCTIONS)},
        "legacy_conversions": conversions_for(["legacy"])["legacy"],
    }


def _needed_rope_keys(rope_type):
    """Return the keys that a type of RoPE can't do without, as its validator lists them."""
    validate = getattr(PreTrainedConfig, f"_validate_{rope_type}_rope_parameters")
    config = mock.Mock()
    config._check_received_keys.side_effect = LookupError  # the rest would want their values
    with suppress(LookupError):
        validate(config, {"rope_type": rope_type})
    _, _, required, *_ = config._check_received_keys.call_args.args
    return sorted(required - {"rope_type"})


def _conversion_keys(config_class, blocks):
    models = [rows[0][1] for rows in blocks.rows.values() if rows[0][0] == "model"]
    return [config_class.model_type, *models]


def _traced(tracer, blocks, cls, config_class):
    """Return a traced model; or None if its class can't be built of a config alone."""
    has_own_loader = cls.from_pretrained.__func__ is not PreTrainedModel.from_pretrained.__func__
    if has_own_loader and cls.__name__ not in LOAD_AS_USUAL:
        return None
    try:
        config = Config(config_class, ROOT, ())
        model = transformers_models.new_model(tracer, cls, [config], {})
    except (RaisedError, UntraceableError) as error:
        blocks.gaps.append(f"{cls.__name__} can't be built: {error!r}")
        return None
    return model if model.facts else None


def _channels(tracer, model):
    tracer.path.owner = model
    try:
        return tracer.data_or_none(tracer.attribute(model, "channels"))
    except (RaisedError, UntraceableError):
        return None
    finally:
        tracer.path.owner = None


def _properties(tracer, cls):
    """Return the term for each property of a config class that can be traced."""
    found = {}
    tracer.path.owner = UnfinishedConfig(cls)  # a getter's checks are made where it is used
    for name in transformers_configs.own_properties(cls):
        try:
            found[name] = terms.as_term(tracer.data(Config(cls, ROOT, ()).get(tracer, name)))
        except (RaisedError, UntraceableError):
            found[name] = terms.unknown()
    tracer.path.owner = None
    return found


def _config_section(tracer, blocks, cls):
    config = tracer.path.owner = UnfinishedConfig(cls)
    try:
        _follow_constructor(tracer, config)
    except (RaisedError, UntraceableError) as error:
        config.checks.clear()
        tracer.path.give_up(repr(error))
    derived = _derived(tracer, config)
    tracer.path.owner = None

    by_type = defaultdict(dict)
    for name, default in defaults_of(cls).items():
        if name not in COMMON or default != defaults_of(PreTrainedConfig).get(name):
            is_scalar = default is None or type(default) in (bool, int, float)
            is_json = is_scalar and abs(default or 0) != float("inf")
            annotation = annotations_of(cls).get(name, "any")
            by_type[type_text(annotation)][name] = default if is_json else terms.as_term(default)
    dropped = [key for key, value in config.others.entries.items() if value is ABSENT]
    section = {
        "class": cls.__name__,
        "model_type": cls.model_type,
        "defaults": by_type,
        "aliases": dict(cls.attribute_map),
        "parts": {name: _part(spec) for name, spec in cls.sub_configs_defaults.items()},
        "dropped": sorted({*dropped} - {*cls.attribute_map, *derived}),
        "derived": derived,
        "checks": blocks.check_rows(config.checks, terms_in(derived), cls.__name__),
        "validates": _common_validators(cls),
        "rope_labels": list(getattr(cls, "_rope_type_labels", ())),
    }
    return {key: value for key, value in section.items() if value}


def _follow_constructor(tracer, config):
    cls = config.cls
    if inspect.unwrap(cls.__init__).__code__.co_filename != "<string>" or cls.extra_files:
        raise UntraceableError("the class has its own constructor, or reads other files")
    for name, validators in cls.__validators__.items():
        for validator in validators[1:]:
            tracer.follow(validator, [config.get(tracer, name)], {})
    for name in defaults_of(cls).keys() & cls.attribute_map.keys():  # a field that is an alias too
        if list(defaults_of(cls)).index(name) > _position(cls, cls.attribute_map[name]):
            config.set(tracer, name, config.original(tracer, name))
    tracer.call(config.get(tracer, "__post_init__"), [], {REST: STATED})
    for validator in vars(cls).get("__class_validators__", ()):
        tracer.call(validator, [config])


def _position(cls, name):
    names = list(cls.__dataclass_fields__)
    return names.index(name) if name in names else -1


def _common_validators(cls):
    """Return which of the base class's validators run, of those that the tables' reader has."""
    own = vars(cls).get("__class_validators__", ())
    # A class's own `validate_rope` calls the base class's, or does the same.
    runs = {
        "rope": any(validator.__name__ == "validate_rope" for validator in own),
        "layers": PreTrainedConfig.validate_layer_type in own,
    }
    return [name for name, is_run in runs.items() if is_run]


def _derived(tracer, config):
    """Return the term for each setting that the class doesn't simply take from the file."""
    others = (key for key, value in config.others.entries.items() if value is not ABSENT)
    stated = [key for key in others if not (config.is_setting(key) or key == "rope_scaling")]
    derived = {}
    for name in dict.fromkeys([*config.attributes.values, *stated]):
        value = map_choices(config.get(tracer, name), _with_absence)
        term = tracer.data_or_none(value)
        derived[name] = terms.unknown() if term is None else term
    return derived


def _with_absence(value):
    return terms.name("absent") if value is ABSENT else value


def _part(spec):
    is_fixed = is_config_class(spec.config_class)
    part = {
        "type": entry_name(spec.config_class) if is_fixed else spec.model_type,
        "is_fixed": is_fixed,
        "is_optional": spec.optional,
        "default": spec.init_kwargs,
    }
    return {key: value for key, value in part.items() if value}
