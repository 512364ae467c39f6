"""The shapes that torch's and NumPy's functions give. Any other function gives an unknown shape."""

import ast
from functools import reduce

import torch

from tables.tracing import terms
from tables.tracing.terms import Term
from tables.tracing.values import (
    Bound,
    Choice,
    Indexed,
    Items,
    Lost,
    Native,
    Spread,
    Starred,
    Tensor,
    UntraceableError,
    is_concrete,
    map_choices,
)

_FROM_SIZES = {"zeros", "ones", "empty", "randn", "rand", "Tensor", "FloatTensor", "LongTensor"}
_FROM_VALUES = {"tensor", "as_tensor", "array", "asarray", "from_numpy"}
_KEEP_SHAPE = {
    *("abs", "bfloat16", "bool", "clamp", "clone", "contiguous", "cos", "cpu", "cumsum", "detach"),
    *("double", "empty_like", "exp", "expm1", "flip", "float", "full_like", "half", "int", "log"),
    *("log1p", "log2", "long", "ones_like", "pow", "rand_like", "randn_like", "round", "rsqrt"),
    *("sigmoid", "sin", "softplus", "sqrt", "tanh", "to", "tril", "triu", "type", "zeros_like"),
    *("astype", "cumprod", "sign", "softmax", "floor", "ceil", "reciprocal", "square"),
}
_NOT_OF_TENSORS = ("torch.backends", "torch.cuda", "torch.distributed", "torch.nn.modules")
_PLAIN_RESULTS = {"device", "finfo", "iinfo", "get_default_dtype", "Generator", "no_grad"}


def is_tensor_function(function):
    """Return whether a real function is one of torch's or NumPy's that give a tensor."""
    module = getattr(function, "__module__", None) or type(function).__module__
    if getattr(function, "__name__", "") in _PLAIN_RESULTS or module.startswith(_NOT_OF_TENSORS):
        return False
    return module.partition(".")[0] in ("torch", "numpy")


def call(tracer, function, arguments, keywords):
    """Return the result of a function of torch's or NumPy's."""
    return _apply(tracer, function.__name__, *arguments, **keywords)


def attribute(tracer, tensor, name):
    """Return an attribute or a method of a tensor."""
    if name in ("shape", "size"):
        shape = Lost("an unknown shape") if tensor.shape is None else tuple(tensor.shape)
        if name == "shape":
            return shape
        return Native(lambda tracer, axis=slice(None): tracer.item(shape, axis))
    if name in ("data", "T"):
        return _apply(tracer, "t" if name == "T" else "clone", tensor)
    plain = {"dtype": torch.float32, "device": torch.device("meta"), "requires_grad": True}
    return plain.get(name) or Bound(Native(_apply), (name, tensor))


def _apply(tracer, name, /, *arguments, **keywords):
    arguments = [tracer.adopt(tracer.path.resolve(argument)) for argument in arguments]
    first = arguments[0] if arguments else None
    if isinstance(first, Choice) and isinstance(first.then, Tensor):
        return tracer.path.each(
            first, lambda t: _apply(tracer, name, t, *arguments[1:], **keywords)
        )
    if name == "item":
        return terms.unknown()
    if name in ("tolist", "numpy"):
        return _as_list(first) if name == "tolist" else first
    if name.endswith("_") or name == "requires_grad":
        return first
    try:
        return Tensor(_shape(tracer, name, arguments, keywords))
    except UntraceableError:
        return Tensor()


def _as_list(tensor):
    if tensor.shape is None or len(tensor.shape) != 1:
        return terms.unknown()
    return Indexed(tensor.shape[0], lambda _: terms.unknown())


def _shape(tracer, name, arguments, keywords):
    first = arguments[0] if arguments else None
    if isinstance(first, Tensor) and (name in _KEEP_SHAPE or name in _FROM_VALUES):
        return first.shape
    if name in _FROM_VALUES or (name.endswith("Tensor") and isinstance(first, Items | list)):
        return _shape_of_values(tracer, first)
    if "size" in keywords:
        return _sizes(tracer, [keywords["size"]])
    if name in _FROM_SIZES:
        return _sizes(tracer, arguments)
    if name in _MAKERS:
        return _MAKERS[name](tracer, *arguments, **keywords)
    if name in _REARRANGERS and isinstance(first, Tensor):
        if first.shape is None and name not in ("view", "reshape", "expand"):
            return None
        sizes = _sizes(tracer, [*arguments[1:], *keywords.values()])
        return _REARRANGERS[name](first.shape, sizes)
    return None


def _sizes(tracer, arguments):
    """Return the sizes that are given one by one, or as one sequence."""
    if len(arguments) == 1 and isinstance(arguments[0], Starred):
        entries = arguments[0].entries
    elif len(arguments) == 1 and isinstance(arguments[0], Items | tuple | list):
        entries = tracer.entries(arguments[0])
    else:
        return [tracer.data(argument) for argument in arguments]
    if any(context for context, _ in entries):
        return [tracer.data(Items(tracer.path.context, entries))]
    return [size.items if isinstance(size, Spread) else tracer.data(size) for _, size in entries]


def _shape_of_values(tracer, values):
    if isinstance(values, Items | tuple | list):
        items = tracer.listed(values)
        if items:
            inner = _shape_of_values(tracer, tracer.adopt(items[0]))
            return None if inner is None else [len(items), *inner]
    if isinstance(values, Tensor | Lost):
        return getattr(values, "shape", None)
    data = tracer.data(values)
    if terms.is_surely(data, terms.NUMBER):
        return []
    shape = terms.call("shape_of", data)
    return [shape] if isinstance(shape, Term) else shape


def _arange(tracer, *limits, start=None, end=None, step=None, **_):
    limits = [tracer.data(limit) for limit in (*limits, start, end, step) if limit is not None]
    first, last = (0, *limits) if len(limits) == 1 else limits[:2]
    length = terms.binary(ast.Sub, last, first)
    if len(limits) == 3:
        length = terms.binary(ast.Div, length, limits[2])
    return [length if terms.is_surely(length, terms.INT) else terms.call("ceil", length)]


def _joined(tracer, tensors, dim=0, *, is_stacked, axis=None, **_):
    shapes = [getattr(part, "shape", None) for part in tracer.listed(tensors) or [None]]
    if any(shape is None for shape in shapes) or axis is not None or not isinstance(dim, int):
        return None
    if is_stacked:
        return _inserted(shapes[0], dim, len(shapes))
    if not -len(shapes[0]) <= dim < len(shapes[0]):
        return None
    joined = list(shapes[0])
    joined[dim] = reduce(lambda a, b: terms.binary(ast.Add, a, b), [shape[dim] for shape in shapes])
    return joined


def _outer(tracer, a, b):
    shapes = [getattr(part, "shape", None) for part in (a, b)]
    return None if None in shapes else shapes[0] + shapes[1]


_MAKERS = {
    "arange": _arange,
    "full": lambda tracer, size, *_, **__: _sizes(tracer, [size]),
    "eye": lambda tracer, rows, columns=None, **_: _sizes(
        tracer, [rows, rows if columns is None else columns]
    ),
    "linspace": lambda tracer, start, end, steps=None, num=None, **_: [
        tracer.data(num if steps is None else steps)
    ],
    "hann_window": lambda tracer, length, *_, **__: [tracer.data(length)],
    "cat": lambda *arguments, **keywords: _joined(*arguments, is_stacked=False, **keywords),
    "stack": lambda *arguments, **keywords: _joined(*arguments, is_stacked=True, **keywords),
    "outer": _outer,
}


def _inserted(shape, axis, size):
    if not isinstance(axis, int):
        return None
    position = axis if axis >= 0 else len(shape) + axis + 1
    return [*shape[:position], size, *shape[position:]]


def _product(sizes):
    return reduce(lambda a, b: terms.binary(ast.Mult, a, b), sizes, 1)


def _reshaped(shape, sizes):
    others = [size for size in sizes if not terms.are_same(size, -1)]
    if len(others) == len(sizes):
        return sizes
    if shape is None:
        return None
    rest = terms.binary(ast.FloorDiv, _product(shape), _product(others))
    return [rest if terms.are_same(size, -1) else size for size in sizes]


def _expanded(shape, sizes):
    if shape is None:
        return None if any(terms.are_same(size, -1) for size in sizes) else sizes
    padded = [1] * (len(sizes) - len(shape)) + shape
    return [
        old if terms.are_same(new, -1) else new for old, new in zip(padded, sizes, strict=False)
    ]


def _repeated(shape, times):
    padded = [1] * (len(times) - len(shape)) + shape
    return [terms.binary(ast.Mult, a, b) for a, b in zip(padded, times, strict=False)]


def _transposed(shape, axes):
    if len(axes) != 2 or not is_concrete(axes) or max(axes) >= len(shape):
        return None
    swapped = list(shape)
    swapped[axes[0]], swapped[axes[1]] = shape[axes[1]], shape[axes[0]]
    return swapped


_REARRANGERS = {
    "view": _reshaped,
    "reshape": _reshaped,
    "expand": _expanded,
    "repeat": _repeated,
    "transpose": _transposed,
    "t": lambda shape, _: shape[::-1],
    "unsqueeze": lambda shape, axes: _inserted(shape, axes[0], 1),
    "flatten": lambda shape, axes: None if axes else [_product(shape)],
}


def elementwise(a, b):
    """Return the result of an operator on two values, of which at least one is a tensor."""
    if isinstance(a, Choice):
        return map_choices(a, lambda option: elementwise(option, b))
    if isinstance(b, Choice):
        return map_choices(b, lambda option: elementwise(a, option))
    shapes = [value.shape if isinstance(value, Tensor) else [] for value in (a, b)]
    if any(isinstance(value, Lost | Items | list) for value in (a, b)) or None in shapes:
        return Tensor()
    rank = max(map(len, shapes))
    first, second = ([1] * (rank - len(shape)) + shape for shape in shapes)
    return Tensor([y if terms.are_same(x, 1) else x for x, y in zip(first, second, strict=True)])


def subscript(tensor, key):
    """Return `tensor[key]`, whose shape is known for whole axes, new ones and single items."""
    if tensor.shape is None:
        return Tensor()
    remaining, shape = list(tensor.shape), []
    for part in key if isinstance(key, tuple) else (key,):
        if part is None:
            shape.append(1)
        elif part == slice(None) and remaining:
            shape.append(remaining.pop(0))
        elif isinstance(part, int) and remaining:
            remaining.pop(0)
        else:
            return Tensor()
    return Tensor(shape + remaining)
