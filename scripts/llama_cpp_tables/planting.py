"""Makes one random change to a sound header. Most such changes are faults, and some are not."""

from collections.abc import Iterator
from random import Random

from ckptscope.architectures.llama_cpp.header import Header, Stored
from ckptscope.architectures.llama_cpp.tables import LAYER, Entry
from llama_cpp_tables.sampling import template_of

_WRONG_TYPES = {"uint32": ("int32", "uint64", "float32"), "float32": ("float64",)}


def plant_fault(header: Header, entry: Entry, random: Random) -> tuple[str, Header]:
    """Return the words for a change, and the changed header."""
    plant = random.choice((_drop_tensor, _add_tensor, _reshape, _drop_key, _retype, _renumber))
    return plant(header, entry, random)


def without_each_kind(header: Header) -> Iterator[tuple[str, Header]]:
    """Yield the header without each kind of tensor in turn, in all layers."""
    templates = {name: template_of(name) for name in header.tensors}
    for template in dict.fromkeys(templates.values()):
        tensors = {name: it for name, it in header.tensors.items() if templates[name] != template}
        yield f"without {template}", header._replace(tensors=tensors)


def without_each_key(header: Header, entry: Entry) -> Iterator[tuple[str, Header]]:
    """Yield the header without each key that the architecture reads, in turn."""
    for name in _stated(header, entry):
        yield f"without {name}", header.without_key(name)


def _drop_tensor(header: Header, _: Entry, random: Random) -> tuple[str, Header]:
    tensors = dict(header.tensors)
    name = random.choice(list(tensors))
    del tensors[name]
    return f"without {name}", header._replace(tensors=tensors)


def _add_tensor(header: Header, entry: Entry, random: Random) -> tuple[str, Header]:
    template = random.choice([*entry.tensors, "blk.{i}.rotary_emb.inv_freq", "lm_head.weight"])
    name = template.replace(LAYER, str(random.randint(0, 7)))
    tensor = random.choice(list(header.tensors.values()))
    return f"with {name}", header._replace(tensors={name: tensor, **header.tensors})


def _reshape(header: Header, _: Entry, random: Random) -> tuple[str, Header]:
    name = random.choice(list(header.tensors))
    first, *rest = old = header.tensors[name].shape
    shape = random.choice([(first + 1, *rest), old[::-1], (1, *old), (*old, 1), (*rest, 2 * first)])
    return f"{name} as {shape}", header._replace(tensors={**header.tensors, name: Stored(shape)})


def _stated(header: Header, entry: Entry, *types: str) -> list[str]:
    stated = [name for name in entry.keys if header.full_key(name) in header.values]
    return [name for name in stated if not types or header.types[header.full_key(name)] in types]


def _drop_key(header: Header, entry: Entry, random: Random) -> tuple[str, Header]:
    name = random.choice(_stated(header, entry))
    return f"without {name}", header.without_key(name)


def _retype(header: Header, entry: Entry, random: Random) -> tuple[str, Header]:
    name = random.choice(_stated(header, entry, *_WRONG_TYPES))
    key = header.full_key(name)
    type_name = random.choice(_WRONG_TYPES[header.types[key]])
    return f"{name} as {type_name}", header.with_key(name, header.values[key], type_name)


def _renumber(header: Header, entry: Entry, random: Random) -> tuple[str, Header]:
    name = random.choice(_stated(header, entry, "uint32"))
    old = header.values[header.full_key(name)]
    value = random.choice([old + 1, max(old - 1, 0), old * 2, old // 2])
    return f"{name} = {value}, not {old}", header.with_key(name, value, "uint32")
