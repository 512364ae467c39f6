"""Stand-ins for what transformers' models share: ties, activations and models within models."""

import ast

from transformers import GenerationConfig, PreTrainedModel, activations, modeling_rope_utils
from transformers.backbone_utils import BackboneMixin, load_backbone
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from tables.tracing import modules, terms
from tables.tracing.values import (
    ABSENT,
    Instance,
    Lost,
    Native,
    Symbolic,
    Tensor,
    UntraceableError,
    Variables,
    or_else,
)

_HOW_TO_COMPUTE = ("attn_implementation", "experts_implementation", "dtype", "torch_dtype")


class Included(Symbolic):
    """The model that an Auto class makes of a config. Its rows are in that config's entry."""

    def __init__(self, auto_class, config, birth):
        self.auto_class = auto_class
        self.config = config
        self.options = Variables(birth, {"is_frozen": False})

    def get(self, tracer, name):
        if name == "config":
            return self.config
        if name == "channels":
            return terms.call("channels", self.config, types=terms.LIST)
        if name in ("eval", "to", "requires_grad_"):
            return Native(lambda tracer, *arguments, **keywords: self)
        if name in ("parameters", "named_parameters"):
            return Native(lambda tracer: ())
        if name == "get_output_embeddings" and self.auto_class == "AutoModel":
            return Native(lambda tracer: None)
        if name.startswith(("_can_", "_supports_")):
            return terms.unknown()
        if name == "_backbone":  # only timm's models have one, and the tables have none of those
            return ABSENT
        return Lost(f"the {name} of a model that the config chooses")

    def set(self, tracer, name, value):
        if name not in ("config", "generation_config"):  # it is built, so they change no tensor
            super().set(tracer, name, value)

    def data(self, tracer):
        raise UntraceableError("a model is no data")

    def rows(self, label):
        """Return its row in its parent's block."""
        is_frozen = terms.as_term(self.options.read("is_frozen"))
        return (("include", label, self.auto_class, self.config, is_frozen),)


def _from_auto_class(tracer, auto_class, config, **keywords):
    if not issubclass(auto_class, _BaseAutoModelClass):
        raise UntraceableError(f"{auto_class.__name__}.from_config")
    if keywords.keys() - {*_HOW_TO_COMPUTE}:
        raise UntraceableError("a model that the config chooses is given arguments")
    return Included(auto_class.__name__, terms.as_term(tracer.data(config)), tracer.path.context)


def _load_backbone(tracer, config):
    own = or_else(tracer.attribute(config, "backbone_config"), None)
    chosen = terms.choose(tracer.compare(ast.Is, own, None), tracer.data(config), tracer.data(own))
    return Included("AutoBackbone", terms.as_term(chosen), tracer.path.context)


def freeze_batch_norms(tracer, model):
    """Stand in for the `replace_batch_norm` that detectors have."""
    if not isinstance(model, Included):
        raise UntraceableError("the batch norms of a module are replaced")
    model.options.write(tracer.path, "is_frozen", True)


def new_model(tracer, cls, arguments, keywords):
    """Return a traced model."""
    instance = Instance(cls, Variables(tracer.path.context), facts={})
    return tracer.construct_model(instance, arguments, keywords)


def _from_config(tracer, cls, config, **keywords):
    keywords = {name: value for name, value in keywords.items() if name not in _HOW_TO_COMPUTE}
    return new_model(tracer, cls, [config], keywords)


def _keep_config(tracer, model, config, *arguments, **keywords):
    tracer.set_attribute(model, "config", config)


def _note_facts(tracer, model):
    """Stand in for `post_init`, which settles the ties and the names that the loader ignores."""

    def data(owner, name, default):
        value = tracer.data(or_else(tracer.attribute(owner, name), default))
        return default if value is None else value

    config = tracer.attribute(model, "config")
    ties = data(model, "_tied_weights_keys", {})
    if ties != {}:
        ties = terms.choose(
            terms.as_condition(data(config, "tie_word_embeddings", False)), ties, {}
        )
    stated = {
        "ties": ties,
        "may_lack": data(model, "_keys_to_ignore_on_load_missing", []),
        "ignores": data(model, "_keys_to_ignore_on_load_unexpected", []),
    }
    facts = {name: value for name, value in stated.items() if value not in ([], {}, ())}
    model.facts = {
        "config": terms.as_term(tracer.data(config)),
        "facts": terms.as_term(terms.table(facts)),
    }


def _rope_function(tracer, functions, rope_type):
    """Stand in for `ROPE_INIT_FUNCTIONS[rope_type]`, whose frequencies are never stored."""
    rope_type = tracer.data(rope_type)
    tracer.path.when(terms.binary(ast.NotIn, rope_type, list(functions)), tracer.path.refuse)

    def frequencies(tracer, config, *arguments, **keywords):
        tracer.path.need(terms.call("rope_width", tracer.data(config), rope_type))
        return Tensor(), terms.unknown()

    return Native(frequencies)


def stand_ins():
    """Return the stand-ins for models."""
    return {
        (PreTrainedModel, "subclass"): new_model,
        PreTrainedModel.__init__: _keep_config,
        PreTrainedModel.post_init: _note_facts,
        BackboneMixin.post_init: _note_facts,
        PreTrainedModel._from_config.__func__: _from_config,
        PreTrainedModel.tie_weights: modules.nothing,
        GenerationConfig.from_model_config.__func__: modules.nothing,
        PreTrainedModel.eval: lambda tracer, model: model,
        ("from_config", "named"): _from_auto_class,  # each Auto class has its own copy
        load_backbone: _load_backbone,
        ("replace_batch_norm", "named"): freeze_batch_norms,
        activations.ClassInstantier.__getitem__: modules.activation,
        activations.get_activation: lambda tracer, name: modules.activation(
            tracer, activations.ACT2FN, name
        ),
        (id(modeling_rope_utils.ROPE_INIT_FUNCTIONS), "item"): _rope_function,
    }
