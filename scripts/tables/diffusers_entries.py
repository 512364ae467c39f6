"""Makes the entry for a model class of diffusers, whose config is its constructor's arguments."""

import ast
import inspect

import diffusers
from diffusers import ConfigMixin, ModelMixin
from diffusers.models import activations, attention, attention_processor, embeddings
from diffusers.models.model_loading_utils import _CLASS_REMAPPING_DICT

from tables.printing import printed
from tables.rows import Blocks
from tables.tracing import modules, terms
from tables.tracing.tracer import Tracer
from tables.tracing.values import (
    ABSENT,
    Instance,
    Native,
    RaisedError,
    Symbolic,
    Tensor,
    UntraceableError,
    Variables,
    choose,
    is_plain_data,
    or_else,
)

_ROOT = terms.name("config", terms.CONFIG)


def model_classes():
    """Return diffusers' public model classes, by name."""
    names = diffusers._import_structure["models"]
    classes = {name: getattr(diffusers, name) for name in sorted(names)}
    return {
        name: cls
        for name, cls in classes.items()
        if isinstance(cls, type) and issubclass(cls, ModelMixin) and issubclass(cls, ConfigMixin)
    }


def common_entry():
    """Return what all of diffusers' model classes share."""
    return {"version": diffusers.__version__, "defaults": {}, "by_norm_type": _CLASS_REMAPPING_DICT}


def _parameters_of(cls):
    """Return the default of each of a constructor's named parameters, or ABSENT."""
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return {p.name: ABSENT if p.default is p.empty else p.default for p in named}


def make_entry(cls):
    """Return a model class's entry, why it has gaps, and no other class, since it needs none."""
    tracer, blocks = Tracer(_STAND_INS, ("diffusers.models",)), Blocks()
    settings = {
        name: default
        for name, default in _parameters_of(cls).items()
        if name not in cls.ignore_for_config and (default is ABSENT or is_plain_data(default))
    }
    arguments = {
        name: terms.name(name) if len(name) > 1 and name[0] != "_" else terms.attribute(_ROOT, name)
        for name in settings
    }
    classes = {cls.__name__: None}
    try:
        model = _new_model(tracer, cls, [], arguments)
    except (RaisedError, UntraceableError) as error:
        blocks.gaps.append(f"{cls.__name__} can't be built: {error!r}")
    else:
        ignores = terms.as_term({"ignores": list(cls._keys_to_ignore_on_load_unexpected or ())})
        model.facts = {"config": _ROOT, "facts": ignores}
        classes[cls.__name__] = {"block": blocks.add(model)}

    defaults = {
        name: default if default is None or type(default) in (bool, int) else terms.as_term(default)
        for name, default in settings.items()
        if default is not ABSENT
    }
    required = [("needs", arguments[name]) for name in settings if name not in defaults]
    config = {"class": cls.__name__, "defaults": {"any": defaults}, "checks": required}
    entry = {
        "name": cls.__name__,
        "config": printed(config, {}),
        **printed({"classes": classes, "blocks": blocks.rows}, tracer.names),
    }
    return entry, blocks.gaps, set()


class _Registered(Symbolic):
    """A model's `config`: the arguments that it was made with."""

    def __init__(self, attributes):
        self.attributes = attributes

    def get(self, tracer, name):
        if name == "get":
            return Native(lambda _, key, default=None: or_else(self.attributes.read(key), default))
        return self.attributes.read(name)

    def set(self, tracer, name, value):
        self.attributes.write(tracer.path, name, value)


def _new_model(tracer, cls, arguments, keywords):
    parameters = _parameters_of(cls)
    given = dict(zip(parameters, arguments, strict=False)) | keywords
    values = {
        name: or_else(given.get(name, ABSENT), default) for name, default in parameters.items()
    }
    birth = tracer.path.context
    model = Instance(cls, Variables(birth, {"config": _Registered(Variables(birth, values))}))
    if tracer.path.owner is None:
        return tracer.construct_model(model, arguments, keywords)
    tracer.call(tracer.attribute(model, "__init__"), arguments, keywords)
    return model


def _register_to_config(tracer, model, **settings):
    config = tracer.attribute(model, "config")
    for name, value in settings.items():
        config.set(tracer, name, value)


class _OldAttention(Symbolic):
    """Marks a block of attention whose older names the loader takes too."""

    def rows(self, label):
        return (("old attention",),)


def _new_attention(tracer, cls, arguments, keywords):
    module = tracer.construct(cls, arguments, keywords)
    is_old = tracer.truth(or_else(tracer.attribute(module, "_from_deprecated_attn_block"), False))
    module.attributes.values["(older names)"] = choose(is_old, _OldAttention(), None)
    return module


def _activation(tracer, name):
    return modules.activation(
        tracer,
        {key: cls() for key, cls in activations.ACT2CLS.items()},
        terms.method(tracer.data(name), "lower") if terms.is_term(name) else name.lower(),
    )


def _set_processor(tracer, module, processor):
    tracer.set_attribute(module, "processor", processor)


def _grid_positions(tracer, width, grid, **options):
    """Stand in for `get_2d_sincos_pos_embed`, which gives a row for each place in a square grid."""
    traced = tracer.follow(embeddings.get_2d_sincos_pos_embed, [width, grid], options)
    if "cls_token" in options:
        return traced  # which has the function's checks, but no shape
    side = tracer.data(grid)
    is_square = terms.binary(ast.Eq, terms.call("kind", side), "int")
    places = terms.choose(is_square, terms.binary(ast.Mult, side, side), terms.unknown())
    return Tensor([places, tracer.data(width)])


_STAND_INS = {
    "setting": lambda tracer, term, name: terms.unknown(),
    (ModelMixin, "subclass"): _new_model,
    (attention_processor.Attention, "subclass"): _new_attention,
    ModelMixin.__init__: lambda tracer, model: None,
    ConfigMixin.register_to_config: _register_to_config,
    activations.get_activation: _activation,
    embeddings.get_2d_sincos_pos_embed: _grid_positions,
    attention_processor.Attention.set_processor: _set_processor,
    attention.AttentionModuleMixin.set_processor: _set_processor,
}
