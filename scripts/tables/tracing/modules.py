"""Stand-ins for how torch keeps a module's parameters, buffers and children."""

import ast
import inspect
from collections import defaultdict

import torch
from torch import nn

from tables.tracing import terms
from tables.tracing.terms import Term
from tables.tracing.values import (
    ABSENT,
    Instance,
    Items,
    Loop,
    Lost,
    Starred,
    Table,
    Tensor,
    UntraceableError,
    Variables,
    choose,
    map_choices,
)

# torch's modules of layers that hold no tensor, whatever their arguments.
_WITHOUT_TENSORS = (
    *("channelshuffle", "distance", "flatten", "fold", "padding", "pixelshuffle"),
    *("pooling", "upsampling"),
)


def new_module(tracer, cls, **attributes):
    """Return a module that has these attributes."""
    return Instance(cls, Variables(tracer.path.context, attributes))


def adopted(tracer, real):
    """Return a real module as the tracer's kind."""
    parts = {name: tracer.adopt(child) for name, child in real.named_children()}
    parameters = dict(real.named_parameters(recurse=False))
    for name, tensor in real.state_dict().items():
        if "." not in name:
            parts[name] = Tensor(
                list(tensor.shape), "parameter" if name in parameters else "buffer"
            )
    return new_module(tracer, type(real), **parts)


class Activation(nn.Module):
    """The activation that a setting names. A few have tensors, so its rows are shared."""

    is_shared = True


def activation(tracer, table, key):
    """Stand in for `ACT2FN[key]`, or for any table whose items are modules."""
    key = tracer.data(key)
    if not terms.is_term(key):
        return tracer.adopt(tracer.attempt(lambda: table[key]))
    tracer.path.when(terms.binary(ast.NotIn, key, list(table)), tracer.path.refuse)
    tensors = defaultdict(lambda: None)
    for own in table:
        for name, tensor in tracer.adopt(table[own]).attributes.values.items():
            tensors[name] = choose(terms.binary(ast.Eq, key, own), tensor, tensors[name])
    return new_module(tracer, Activation, **tensors)


def set_attribute(tracer, instance, name, value):
    """Set an attribute of a module, or of another object."""
    since_birth = tracer.path.since(instance.birth)
    if isinstance(name, Term) or (instance.named and _is_in_loop(since_birth)):
        instance.named = instance.named or Items(instance.birth)
        tracer.append(instance.named, (name, value))
        return
    declared = inspect.getattr_static(instance.cls, name, None)
    if isinstance(declared, property) and declared.fset:
        tracer.call(declared.fset, [instance, value])
        return
    old = tracer.path.resolve(instance.attributes.read(name))
    if isinstance(old, Tensor) and old.role == "buffer":  # it stays one
        value = _with_role(value, "buffer")
    instance.attributes.write(tracer.path, name, value)


def _is_in_loop(context):
    return any(isinstance(step, Loop) for step in context)


def named_child(instance, name):
    """Return the child that was last set under a name that depends on the config."""
    for _, (own_name, child) in reversed(instance.named.entries if instance.named else []):
        if own_name is name:
            return child
    raise UntraceableError("an attribute whose name depends on the config")


def _with_role(value, role):
    def cast(option):
        if option is None or option is ABSENT:
            return option
        return Tensor(option.shape if isinstance(option, Tensor) else None, role)

    return map_choices(value, cast)


def _parameter(tracer, data=None, requires_grad=True):
    return _with_role(Tensor([0]) if data is None else tracer.adopt(data), "parameter")


def _buffer(tracer, data=None, *, persistent=True):
    data = tracer.adopt(data)
    return tracer.path.branch(
        tracer.truth(persistent), lambda: _with_role(data, "buffer"), lambda: _with_role(data, None)
    )


def _register_buffer(tracer, module, name, tensor, persistent=True):
    _register(tracer, module, name, ABSENT)
    _register(tracer, module, name, _buffer(tracer, tensor, persistent=persistent))


def _register(tracer, owner, name, module=None, param=None):
    tracer.set_attribute(owner, tracer.data(name), param if module is None else module)


def _new_list(tracer, module, modules=None, values=None):
    module.numbered = Items(module.birth)
    given = values if modules is None else modules
    tracer.path.each(given, lambda items: items is None or tracer.extend(module.numbered, items))


def _new_sequential(tracer, module, *layers):
    if len(layers) == 1 and isinstance(layers[0], Table):
        _new_dict(tracer, module, layers[0])
    elif len(layers) == 1 and isinstance(layers[0], Starred):
        _new_list(tracer, module, Items(tracer.path.context, layers[0].entries))
    else:
        _new_list(tracer, module, layers)


def _new_dict(tracer, module, modules=None, parameters=None):
    table = tracer.as_table(parameters if modules is None else modules)
    if table.rest is not None:
        raise UntraceableError("a dict of modules from the config")
    for key, child in table.entries.items():
        tracer.set_attribute(module, key, child)
    if table.computed:
        module.named = module.named or Items(module.birth)
        tracer.extend(module.named, table.computed)


def _as_dict(module):
    return Table(module.birth, dict(module.attributes.values), computed=module.named)


def _append(tracer, container, module):
    tracer.append(container.numbered, module)
    return container


def _extend(tracer, container, modules):
    tracer.extend(container.numbered, modules)
    return container


def _insert(tracer, container, index, module):
    return tracer.call(tracer.attribute(container.numbered, "insert"), [index, module])


def _weight_norm(names):
    """Return a stand-in that replaces a weight by its norm and its direction, under these names."""

    def apply(tracer, module, name="weight", dim=0):
        def split(one):
            weight = tracer.attribute(one, name)
            if not isinstance(weight, Tensor) or weight.shape is None:
                raise UntraceableError("the weight norm of an unknown weight")
            norm = terms.call("norm_shape", terms.sequence(weight.shape), tracer.data(dim))
            one.attributes.write(tracer.path, name, Tensor(weight.shape))
            for pattern, shape in zip(names, ([norm], weight.shape), strict=True):
                one.attributes.write(tracer.path, pattern.format(name), Tensor(shape, "parameter"))
            return one

        return module if isinstance(module, Lost) else tracer.path.each(module, split)

    return apply


def _repeated(times):
    def repeat(tracer, value):
        if isinstance(value, Items | tuple | list):
            return tracer.call(tuple, [value])
        data = tracer.data(value)
        if terms.is_surely(data, terms.NUMBER):
            return (data,) * times
        return terms.call("repeated", data, times, types=terms.TUPLE)

    return repeat


def _new_dropout(tracer, module, p=0.5, inplace=False):
    share = terms.as_term(tracer.data(p))
    if not share.has_unknown:  # as a schedule of rates is, which a tensor held
        tracer.path.need(tracer.attempt(terms.call, "probability", share))


def _same_module(tracer, module, *arguments, **keywords):
    return module


def nothing(tracer, *arguments, **keywords):
    """Stand in for a function that has no bearing on a model's tensors."""


def _no_parameters(tracer, module, *arguments, **keywords):
    """Stand in for `parameters()`, which constructors use only to freeze or to fill them."""
    return ()


def _constructors_without_tensors():
    for name in _WITHOUT_TENSORS:
        for cls in vars(getattr(nn.modules, name)).values():
            if isinstance(cls, type) and cls.__module__.endswith(name):
                yield cls.__init__


_SIZE_HELPERS = nn.modules.utils
STAND_INS = {
    **dict.fromkeys(_constructors_without_tensors(), nothing),
    (nn.Module, "subclass"): lambda tracer, cls, *given: tracer.construct(cls, *given),
    nn.Dropout.__init__: _new_dropout,
    nn.Parameter: _parameter,
    nn.Buffer: _buffer,
    torch.Size: lambda tracer, sizes: tracer.call(tuple, [sizes]),
    nn.Module.__init__: nothing,
    nn.Module.__setattr__: _register,
    nn.Module.register_buffer: _register_buffer,
    nn.Module.register_parameter: _register,
    nn.Module.add_module: _register,
    nn.Module.register_module: _register,
    nn.Module._register_load_state_dict_pre_hook: nothing,
    nn.Module.register_forward_hook: nothing,
    nn.Module.register_forward_pre_hook: nothing,
    nn.Module.get_submodule: lambda tracer, module, path: Lost(
        "a module that is found by its path"
    ),
    nn.Module.modules: _no_parameters,
    nn.Module.parameters: _no_parameters,
    nn.Module.named_parameters: _no_parameters,
    **dict.fromkeys(
        (getattr(nn.Module, name) for name in ("to", "eval", "train", "float", "apply")),
        _same_module,
    ),
    nn.Module.requires_grad_: _same_module,
    nn.ModuleList.__init__: _new_list,
    nn.ParameterList.__init__: _new_list,
    nn.Sequential.__init__: _new_sequential,
    nn.ModuleDict.__init__: _new_dict,
    nn.ModuleDict.update: _new_dict,
    nn.ParameterDict.__init__: _new_dict,
    **{kind.append: _append for kind in (nn.ModuleList, nn.ParameterList, nn.Sequential)},
    **{kind.extend: _extend for kind in (nn.ModuleList, nn.ParameterList, nn.Sequential)},
    nn.ModuleList.insert: _insert,
    nn.ModuleDict.items: lambda tracer, module: tracer.call(
        tracer.attribute(_as_dict(module), "items")
    ),
    nn.utils.weight_norm: _weight_norm(["{}_g", "{}_v"]),
    nn.utils.parametrizations.weight_norm: _weight_norm(
        ["parametrizations.{}.original0", "parametrizations.{}.original1"]
    ),
    _SIZE_HELPERS._single: _repeated(1),
    _SIZE_HELPERS._pair: _repeated(2),
    _SIZE_HELPERS._triple: _repeated(3),
    _SIZE_HELPERS._reverse_repeat_tuple: nothing,
}
