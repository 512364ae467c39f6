"""Walks an unpickled object: tensors go to the list, and everything else to the metadata."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ckptscope.core.errors import over_limit, too_many_tensors
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.limits import FREE_VISITS, MAX_DEPTH, MAX_REACHED, MAX_TENSORS
from ckptscope.core.tensors import Role
from ckptscope.formats.pytorch.arrays import (
    ArrayParts,
    array_parts,
    is_text_scalar,
    numpy_function,
    payload,
    scalar_value,
)
from ckptscope.formats.pytorch.modules import eager_members, script_members
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.rebuild import Rebuilder
from ckptscope.formats.pytorch.records import (
    DICT,
    NONSENSE,
    Blob,
    Global,
    Persistent,
    Record,
    Repeat,
    attributes_of,
    class_name,
    fields_of,
    pairs_of,
)
from ckptscope.formats.pytorch.storages import Resolver
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.formats.unread import is_unread, unread_data

_NOTHING: Any = object()  # stands for a value that held only tensors
_WORTH_REMEMBERING = 8
_LONGEST_TEXT = 64 << 20
_LONGEST_BYTES = 4096  # shorter ones may be Python 2's text

# Calls whose result is, for our purpose, their first argument.
_TRANSPARENT = (
    "torch.jit._pickle.", "torch.Size", "builtins.set", "builtins.frozenset", "builtins.list",
    "builtins.tuple", "flax.core.frozen_dict.FrozenDict", "haiku._src.data_structures.FlatMap",
)  # fmt: skip
# These packages' classes keep their value under one of these attributes, amid bookkeeping.
_PAYLOADS = {
    "omegaconf": ("_content", "_val"),
    "flax": ("_dict", "_mapping", "_raw_value", "raw_value"),
}
# A pickled function's bytes are no weights.
_CODE_MAKERS = ("._create_code", "._builtin_type", ".CodeType")

# Given a tuple and its path, returns what the file's writer meant by it.
TupleMeaning = Callable[[tuple[Any, ...], str], Any]


def walk(
    unpickling: Unpickling,
    pickle: Pickle,
    resolve: Resolver,
    prefix: str = "",
    unwrap_tuple: TupleMeaning | None = None,
) -> None:
    """Adds a pickle's tensors and metadata to the file's contents, with names under `prefix`."""
    _Walk(unpickling, pickle, resolve, unwrap_tuple).run(prefix)


class _Walk:
    def __init__(
        self,
        unpickling: Unpickling,
        pickle: Pickle,
        resolve: Resolver,
        unwrap_tuple: TupleMeaning | None,
    ) -> None:
        self._unpickling = unpickling
        self._unwrap_tuple = unwrap_tuple
        self._opaque = unpickling.opaque
        self._contents = unpickling.contents
        self._source = pickle.source
        self._root = pickle.root
        self._is_cut = pickle.damage is not None
        self._rebuilder = Rebuilder(unpickling, pickle.source, resolve)
        self._budget = FREE_VISITS + 2 * pickle.opcode_bytes + (pickle.end >> 5)
        self._reached = 0  # entries, were every reference followed
        self._repeats_left = FREE_VISITS
        self._tensor_free: dict[int, tuple[Any, int, str]] = {}
        self._ancestors: set[int] = set()
        self._instances: dict[tuple[int, bool], str] = {}
        self._inside_module = False
        self._cycles: list[str] = []
        self._loose: list[str] = []  # a module's tensors that are no part of its state dict

    def run(self, prefix: str) -> None:
        rest = self._visit(self._root, prefix)
        if not self._contents.tensors:  # then they are all the weights that it has
            for name in self._loose:
                self._contents.add_unread(name, unread_data("a tensor outside the state dict"))
        if rest is not _NOTHING and rest is not None:
            plain = isinstance(rest, dict) and not prefix
            self._contents.metadata |= rest if plain else {prefix or "value": rest}
        if self._cycles:
            message = (
                f"{self._source} has reference cycles, not followed at {some_of(self._cycles)}"
            )
            self._contents.report("not-checked", message)

    def _visit(self, value: Any, path: str, role: Role | None = Role.WEIGHT) -> Any:
        """The value as plain data. With no role, its tensors are no part of the checkpoint."""
        self._spend(1 + (len(path) >> 5))
        if self._unwrap_tuple and type(value) is tuple:
            value = self._unwrap_tuple(value, path)
        kind = type(value)
        if kind is Repeat or kind is Record or kind is Persistent:
            if self._take_tensor(value, path, role):
                return _NOTHING
            if kind is not Record:
                self._pass_over_reference(value, path, role)
                return _NOTHING
        elif kind is not list and kind is not tuple:
            if role and (kind is bytes or (kind is Blob and not value.is_text)):
                self._opaque.note(path, value, self._source)
            return self._leaf(value)
        if id(value) in self._ancestors:
            if role:
                self._cycles.append(path)
            return "<cycle>"
        if len(self._ancestors) >= MAX_DEPTH:
            raise over_limit(self._source, f"entries nested more than {MAX_DEPTH} deep")
        if id(value) in self._tensor_free:
            return self._repeated(*self._tensor_free[id(value)])
        self._refuse_too_many(value if kind is not Record else value.pairs or value.items or ())
        tensors_before, reached_before = len(self._contents.tensors), self._reached
        self._ancestors.add(id(value))
        try:
            rest = (
                self._record(value, path, role) if kind is Record else self._list(value, path, role)
            )
        finally:
            self._ancestors.remove(id(value))
        size = self._reached - reached_before
        if role and size > _WORTH_REMEMBERING and len(self._contents.tensors) == tensors_before:
            self._tensor_free[id(value)] = rest, size, path
        return rest

    def _refuse_too_many(self, items: Sequence[Any]) -> None:
        """Counts a huge container's tensors, since listing them up to the limit takes long."""
        if len(items) > MAX_TENSORS:
            calls = (item.model if type(item) is Repeat else item for item in items)
            count = sum(type(call) is Record and "_rebuild_" in call.name for call in calls)
            if count > MAX_TENSORS:
                raise too_many_tensors(self._source)

    def _repeated(self, rest: Any, size: int, first_path: str) -> Any:
        """Plain data that was met before is repeated for a while, and then only referred to."""
        self._reached += size
        if self._reached > MAX_REACHED:
            raise over_limit(self._source, "repeated references multiply its entries")
        self._repeats_left -= size
        return rest if self._repeats_left >= 0 else f"<the same as {clip(first_path)}>"

    def _spend(self, cost: int) -> None:
        self._budget -= cost
        self._reached += cost
        if self._budget < 0:
            raise over_limit(self._source, "repeated references multiply its entries")

    def _take_tensor(
        self, value: Record | Repeat | Persistent, path: str, role: Role | None
    ) -> bool:
        name = path or "tensor"
        try:
            tensor = self._rebuilder.tensor(value, name)
        except NONSENSE as error:
            if not self._is_cut:
                problem = (
                    str(error) if type(error) is ValueError else "arguments that make no sense"
                )
                self._contents.flag("malformed", clip(problem, 60), name)
            self._contents.partial = True
            return True
        if tensor is None:
            return False
        if tensor.assembly:
            self._spend(8 * len(tensor.storages))
            if is_unread(tensor):
                if role:
                    self._contents.add_unread(name, tensor)
                return True
        if not tensor.dtype.block_bytes:
            self._contents.flag("unknown-dtype", f"unknown dtype {tensor.dtype}", name)
        if role:
            self._contents.add(tensor if role is Role.WEIGHT else tensor._replace(role=role))
        elif self._inside_module:
            self._loose.append(name)
        return True

    def _pass_over_reference(self, reference: Persistent, path: str, role: Role | None) -> None:
        """A reference that is neither a storage nor a class stands for data that we can't find."""
        if role and not class_name(reference):
            stand_in = unread_data("a reference to data outside the pickle")
            self._contents.add_unread(path or "value", stand_in)

    def _leaf(self, value: Any) -> Any:
        if type(value) is Blob:
            if value.size > (_LONGEST_TEXT if value.is_text else _LONGEST_BYTES):
                return f"<{value.size:,} bytes>"
            value = value.open().read_all()
        if type(value) is bytes:
            try:
                value = value.decode()
            except UnicodeError:
                return f"<{len(value):,} bytes>"
        if type(value) is Global:
            value = value.qualified
        if type(value) is str:
            self._spend(len(value) >> 5)
        elif type(value) is int and value.bit_length() > 256:
            return f"<integer of {value.bit_length():,} bits>"
        return value

    def _list(self, values: Iterable[Any], path: str, role: Role | None) -> Any:
        rest = self._entries(enumerate(values), path, role)
        return rest if rest is _NOTHING else list(rest.values())

    def _entries(self, pairs: Iterable[tuple[Any, Any]], path: str, role: Role | None) -> Any:
        if path and not self._inside_module:
            self._contents.entries.add(path)
        rest: dict[str, Any] = {}
        prefix = f"{path}." if path else ""
        empty = True
        for key, value in pairs:
            empty = False
            name = key if type(key) is str else self._key(key)
            plain = self._visit(value, prefix + name, role)
            if plain is not _NOTHING:
                rest[name] = plain
        return rest if rest or empty else _NOTHING

    def _key(self, key: Any) -> str:
        plain = self._visit(key, "", None)
        return "<tensor>" if plain is _NOTHING else clip(str(plain))

    def _record(self, record: Record, path: str, role: Role | None) -> Any:
        self._spend(len(record.pairs or ()) >> 3)
        if record.callee is DICT:
            return self._entries(pairs_of(record), path, role)
        name, args = record.name, record.args
        if name == "copyreg._reconstructor" and len(args) == 3:  # protocols 0 and 1
            name = class_name(args[0])
            args = () if args[2] is None else args[2:]
        if pairs := pairs_of(record):
            # A dictionary's subclass may have attributes too, often as a mirror of its items.
            attributes = attributes_of(record)
            keys = fields_of(record) if attributes else {}
            pairs += [
                item for item in attributes.items() if item[0] not in keys and item[0][:1] != "_"
            ]
            return self._entries(pairs, path, role)
        if record.items is not None:
            self._take_tensors_only(attributes_of(record).items(), record.items, path, role)
            return self._list(record.items, path, role)
        if name.startswith(_TRANSPARENT) and args:
            return self._visit(args[0], path, role)
        if name.startswith(_TRANSPARENT) and record.state is None:
            return self._list((), path, role)
        if numpy_function(record) == "scalar":
            return self._scalar(record, path, role)
        if parts := array_parts(record):
            return self._array_of_no_numbers(parts, path, role)
        if (data := payload(record)) is not None:
            if role:
                self._opaque.note(path, data, self._source)
            return f"<{len(data) if isinstance(data, bytes) else data.size:,} bytes>"
        if name.startswith("pathlib.") and all(type(part) is str for part in args):
            return self._leaf("/".join(args).replace("//", "/"))
        if name.startswith("collections.") and name.lower().endswith("dict"):
            return {}
        if _is_code(record):
            role = None
        return self._instance(record, clip(name) or "<unnamed>", args, path, role)

    def _scalar(self, record: Record, path: str, role: Role | None) -> Any:
        number = scalar_value(record)
        if number is not None:
            return number
        data = payload(record.args[-1]) if record.args else None
        if role and data and not is_text_scalar(record):
            self._opaque.note(path, data, self._source)
        return "<numpy scalar>"

    def _array_of_no_numbers(self, parts: ArrayParts, path: str, role: Role | None) -> Any:
        """Return an array of objects as a list, or as its only object where it has no axes."""
        if type(parts.data) is not list:
            return "<an array of text or dates>"
        if parts.dimensions == () and len(parts.data) == 1:
            return self._visit(parts.data[0], path, role)
        return self._visit(parts.data, path, role)

    def _take_tensors_only(
        self, entries: Iterable[tuple[Any, Any]], shown: Iterable[Any], path: str, role: Role | None
    ) -> None:
        """List the tensors in a part of an object that its metadata leaves out.

        That part often mirrors the values that are `shown`, which aren't listed twice.
        """
        entries = list(entries)
        if role and entries:
            mirrored = set(map(id, shown))
            self._spend(len(mirrored) >> 3)
            self._entries([item for item in entries if id(item[1]) not in mirrored], path, role)

    def _instance(
        self, record: Record, name: str, args: tuple[Any, ...], path: str, role: Role | None
    ) -> Any:
        attributes = attributes_of(record)
        self._spend(len(attributes) >> 2)
        for key in _PAYLOADS.get(name.partition(".")[0], ()):
            if key in attributes:
                return self._visit(attributes[key], path, role)
        is_module = "_modules" in attributes and "_parameters" in attributes
        if role and (is_module or name.startswith("__torch__.")):
            return self._module(record, name, attributes, path, is_module)
        # Trainers and callbacks all refer to each other, so each is shown once.
        visit = (id(record), role is not None)
        if visit in self._instances:
            return f"<{name}, as at {self._instances[visit] or 'the root'}>"
        byte_strings_before = len(self._opaque)
        arguments = [(f"args.{number}", value) for number, value in enumerate(args)]
        if attributes:
            self._instances[visit] = path
            rest = self._entries(attributes.items(), path, role)
            self._take_tensors_only(arguments, attributes.values(), path, role)
        elif record.state is not None:
            rest = self._visit(record.state, path, role)
            self._take_tensors_only(arguments, [record.state], path, role)
        else:
            rest = self._list(args, path, role)
        self._opaque.note_owner(byte_strings_before, record)
        return self._described(name, rest)

    def _described(self, name: str, rest: Any) -> Any:
        if rest is _NOTHING or isinstance(rest, dict):
            return {"__class__": name, **({} if rest is _NOTHING else rest)}
        values = rest if isinstance(rest, list) else [rest]
        if len(values) <= 4 and not any(isinstance(value, list | dict) for value in values):
            return f"{name}({', '.join(map(repr, values))})"
        return {"__class__": name, "values": values}

    def _module(
        self, record: Record, name: str, attributes: dict[str, Any], path: str, is_eager: bool
    ) -> Any:
        """A pickled or scripted module, under the names that its state dict would have."""
        outermost = not self._inside_module
        if outermost and path:
            self._contents.entries.add(path)
        if outermost and is_eager and "." not in path:
            self._unpickling.imports.add_model_class(name)
        if is_eager:
            members = eager_members(attributes)
        else:
            members = script_members(attributes, self._unpickling.script_parameters(name))
        self._inside_module = True
        try:
            if not attributes:
                return self._visit(record.state, path)
            rest = {
                key: self._visit(value, f"{path}.{key}" if path else key, role)
                for key, value, role in members
            }
        finally:
            self._inside_module = not outermost
        return {"__class__": name} | {
            key: item for key, item in rest.items() if item is not _NOTHING
        }


def _is_code(record: Record) -> bool:
    """Return whether a call makes a function's code. cloudpickle first looks its class up."""
    maker = record.callee if type(record.callee) is Record else record
    return maker.name.endswith(_CODE_MAKERS)
