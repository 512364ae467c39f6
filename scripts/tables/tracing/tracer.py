"""Follows calls and attributes, on any of the tracer's values."""

import ast
import inspect
import logging
import types
from functools import cache, lru_cache, partial
from pathlib import Path as FilePath

import numpy
import torch

from tables.tracing import functions, methods, modules, tensors, terms
from tables.tracing.containers import Containers
from tables.tracing.operators import Operators
from tables.tracing.path import Path
from tables.tracing.statements import Frame
from tables.tracing.terms import Term
from tables.tracing.values import (
    ABSENT,
    REST,
    Bound,
    Choice,
    Closure,
    Instance,
    Items,
    Lost,
    Native,
    RaisedError,
    Starred,
    Super,
    Symbolic,
    Table,
    Tensor,
    UntraceableError,
    Variables,
    is_concrete,
    or_else,
)

_DEEPEST = 60  # calls
# They tell the user something, or give weights their first values.
_SILENT = {"print", "warn", "deprecate", "requires_backends", "reset_parameters"}
_SILENT |= {
    "_init_flat_weights",
    "_reset_parameters",
    "_init_weights",
    "init_weights",
    "initialize_weights",
}


class Tracer(Containers, Operators):
    """Follows the code of one library.

    Attributes:
        stand_ins: What to call, with the tracer first, in place of a real function or class.
        traced_packages: The starts of the names of the modules whose functions are followed even
            with plain arguments, since they may make layers. Any other is then simply called.
        names: For each term, the first variable that held it.
        recurrences: Those of the loops that were followed.
    """

    def __init__(self, stand_ins, traced_packages):
        self.path = Path()
        self.stand_ins = functions.STAND_INS | modules.STAND_INS | stand_ins
        self.traced_packages = ("torch.nn.modules", *traced_packages)
        self.names = {}
        self.recurrences = {}
        self._depth = 0

    def suggest_name(self, value, name):
        """Remember a variable's name, for the formula that it holds."""
        if isinstance(value, Term):
            self.names.setdefault(value, name)

    def adopt(self, value):
        """Return a real tensor, array or module as the tracer's kind, and all else as it is."""
        if isinstance(value, torch.Tensor | numpy.ndarray):
            return Tensor(list(value.shape))
        if isinstance(value, numpy.generic):
            return value.item()
        if isinstance(value, torch.nn.Module):
            return modules.adopted(self, value)
        return value

    # Attributes

    def attribute(self, owner, name):
        """Return an attribute, which is ABSENT wherever there is none."""
        owner = self.adopt(self.path.resolve(owner))
        match owner:
            case Choice():
                return self.path.each(owner, lambda option: self.attribute(option, name))
            case Instance() if isinstance(name, Term):
                return modules.named_child(owner, name)
            case types.ModuleType() if isinstance(name, Term) and owner is torch:
                return terms.unknown()  # a dtype
            case _ if isinstance(name, Term):
                raise UntraceableError("an attribute whose name depends on the config")
            case Lost():
                return owner
            case Instance():
                return self._of_instance(owner, name)
            case Symbolic():
                return owner.get(self, name)
            case Super(after, instance):
                ancestors = instance.cls.__mro__
                return self.of_class(instance, ancestors[ancestors.index(after) + 1 :], name)
            case Tensor():
                return tensors.attribute(self, owner, name)
            case Term() | Items() | Table():
                return methods.attribute(self, owner, name)
        if not is_concrete(owner):
            raise UntraceableError(f"the {name} of a {type(owner).__name__}")
        if (
            isinstance(owner, str | dict | list | tuple | set | frozenset)
            and name in methods.OF_DATA
        ):
            return methods.attribute(self, owner, name)
        return getattr(owner, name, ABSENT)

    def _of_instance(self, instance, name):
        def own_or_inherited(value):
            if value is ABSENT:
                return self.of_class(instance, instance.cls.__mro__, name)
            return value

        if name == "__class__":
            return instance.cls
        return self.path.each(instance.attributes.read(name), own_or_inherited)

    def of_class(self, instance, classes, name):
        """Return what the first of some classes that has an attribute gives for an instance."""
        found = next((vars(cls)[name] for cls in classes if name in vars(cls)), ABSENT)
        if isinstance(found, property):
            return self.call(found.fget, [instance])
        if isinstance(found, staticmethod):
            return found.__func__
        if isinstance(found, classmethod):
            return Bound(found.__func__, (instance.cls,))
        if isinstance(found, types.FunctionType | types.WrapperDescriptorType):
            return Bound(found, (instance,))
        return found

    def set_attribute(self, owner, name, value):
        """Set an attribute. If the owner is data, return what is to replace it."""
        owner, value = self.path.resolve(owner), self.adopt(value)
        match owner:
            case Choice():
                self.path.each(owner, lambda option: self.set_attribute(option, name, value))
            case Instance():
                modules.set_attribute(self, owner, name, value)
            case Symbolic():
                owner.set(self, name, value)
            case Term():
                return terms.call("changed", owner, terms.table({name: self.data(value)}))
            case Tensor() | Lost():
                pass
            case _:
                raise UntraceableError(f"setting the {name} of a {type(owner).__name__}")
        return None

    def names_holding(self, owner, term):
        """Return the attributes of an object whose value here is a term."""
        attributes = owner.attributes
        return [
            name for name in attributes.values if self.path.resolve(attributes.read(name)) is term
        ]

    def changer(self, data, name):
        """Return a method that would change data, as one that returns the changed data too."""
        return Bound(Native(methods.change), (data, name))

    # Calls

    def is_silent(self, function):
        """Return whether a call can be passed over, with its arguments."""
        if isinstance(function, Bound):
            function = function.function
        if isinstance(getattr(function, "__self__", None), logging.Logger):
            return True
        return getattr(function, "__name__", None) in _SILENT

    def call(self, function, arguments=(), keywords=None):
        """Return the result of a call."""
        function, keywords = self.path.resolve(function), keywords or {}
        match function:
            case Choice():
                return self.path.each(function, lambda one: self.call(one, arguments, keywords))
            case Lost(reason):
                raise UntraceableError(reason)
            case Bound(inner, first, given) | partial(func=inner, args=first, keywords=given):
                return self.call(inner, [*first, *arguments], given | keywords)
            case types.MethodType():
                return self.call(function.__func__, [function.__self__, *arguments], keywords)
            case Native(native):
                return self._call_native(native, arguments, keywords)
            case Closure(node, frame, defaults):
                inner = Frame(self, frame, frame.module, frame.first_argument)
                return self._enter(inner, node, defaults, arguments, keywords)
            case Symbolic() if hasattr(function, "call"):
                return function.call(self, arguments, keywords)
        if not is_concrete(function):
            raise UntraceableError(f"calling a {type(function).__name__}")
        if not callable(function):
            self.path.refuse()
        return self._call_real(function, arguments, keywords)

    def _call_native(self, native, arguments, keywords):
        try:
            _signature(native).bind(self, *arguments, **keywords)
        except TypeError as error:
            raise UntraceableError(f"a stand-in got {error}") from None
        return native(self, *map(self.path.resolve, arguments), **keywords)

    def _call_real(self, function, arguments, keywords):
        if stand_in := self._stand_in_for(function):
            return self._call_native(stand_in, arguments, keywords)
        if tensors.is_tensor_function(function):
            return tensors.call(self, function, arguments, keywords)
        is_traced = (getattr(function, "__module__", "") or "").startswith(self.traced_packages)
        if not is_traced and is_concrete([*arguments, *keywords.values()]):
            return self.adopt(self.attempt(function, *arguments, **keywords))
        if isinstance(function, type):
            return self.construct(function, arguments, keywords)
        return self.follow(function, arguments, keywords)

    def _stand_in_for(self, function):
        """Return the stand-in for a function, or for a class or the nearest of its ancestors."""
        if isinstance(function, type) and function not in self.stand_ins:
            for ancestor in function.__mro__:
                if stand_in := self.stand_ins.get((ancestor, "subclass")):
                    return lambda tracer, *args, **kwargs: stand_in(tracer, function, args, kwargs)
        return self.stand_ins.get(function) or self.stand_ins.get(
            (getattr(function, "__name__", ""), "named")
        )

    def construct(self, cls, arguments, keywords):
        """Return a new instance of a class, whose constructor is followed."""
        instance = Instance(cls, Variables(self.path.context))
        self.call(self.attribute(instance, "__init__"), arguments, keywords)
        return instance

    def construct_model(self, instance, arguments, keywords):
        """Follow the constructor of a whole model, which keeps the checks that it makes."""
        outer, self.path.owner = self.path.owner, instance
        try:
            self.call(self.attribute(instance, "__init__"), arguments, keywords)
        except RaisedError:
            if outer is not None:  # the model is lost, and its checks with it
                self.path.owner = outer
                self.path.refuse()
            raise
        finally:
            self.path.owner = outer
        return instance

    def follow(self, function, arguments, keywords):
        """Follow the code of a real function."""
        function = inspect.unwrap(function)
        if not isinstance(function, types.FunctionType):
            raise UntraceableError(f"{getattr(function, '__name__', function)} has no source")
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        outer = {name: cell.cell_contents for name, cell in cells}
        frame = Frame(self, outer, function.__globals__, arguments[0] if arguments else None)
        frame.is_constructor = code.co_name.startswith(("__init__", "__post_init__", "validate_"))
        parameters = _signature(function).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        return self._enter(frame, _source_of(code), defaults, arguments, keywords)

    def _enter(self, frame, node, defaults, arguments, keywords):
        if self._depth > _DEEPEST:
            raise UntraceableError("recursion")
        frame.variables.values |= self._bind(node.args, defaults, list(arguments), keywords)
        self._depth += 1
        try:
            if isinstance(node, ast.Lambda):
                return frame.evaluate(node.body)
            return frame.result_of(node.body)
        finally:
            self._depth -= 1

    def _bind(self, signature, defaults, arguments, keywords):
        """Return the value of each of a function's parameters."""
        positional = [parameter.arg for parameter in signature.posonlyargs + signature.args]
        if any(isinstance(argument, Starred) for argument in arguments[: len(positional)]):
            raise UntraceableError("the number of arguments depends on the config")
        bound = dict(zip(positional, arguments, strict=False))
        if signature.vararg:
            bound[signature.vararg.arg] = tuple(arguments[len(positional) :])
        elif len(arguments) > len(positional):
            self.path.refuse()

        given = Table(self.path.context, dict(keywords))
        given.rest = given.entries.pop(REST, None)
        for name in positional[len(arguments) :] + [p.arg for p in signature.kwonlyargs]:
            bound[name] = self.required(or_else(self.find(given, name), defaults.get(name, ABSENT)))
            given.entries[name] = ABSENT
            if given.rest is None:
                del given.entries[name]
        if signature.kwarg:
            bound[signature.kwarg.arg] = given
        else:
            for value in given.entries.values():
                self.path.each(value, lambda one: one is ABSENT or self.path.refuse())
        return bound


_signature = lru_cache(maxsize=4096)(inspect.signature)


def _source_of(code):
    node = _functions_in(code.co_filename).get((code.co_firstlineno, code.co_name))
    if node is None:
        raise UntraceableError(f"{code.co_name} has no source")
    return node


@cache
def _functions_in(file_name):
    """Return each function in a source file, by its first line and its name."""
    file = FilePath(file_name)
    if not file.is_file():
        return {}
    found = {}
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.FunctionDef):
            first_line = min(part.lineno for part in (node, *node.decorator_list))
            found[first_line, node.name] = node
        elif isinstance(node, ast.Lambda):
            found[node.lineno, "<lambda>"] = node
    return found
