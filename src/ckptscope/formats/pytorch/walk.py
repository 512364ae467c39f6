"""Walks an unpickled object: tensors go to the list, and everything else to the metadata."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ckptscope.core.errors import nested_too_deep, too_many_tensors
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.limits import MAX_DEPTH, MAX_TENSORS
from ckptscope.core.tensors import Role
from ckptscope.formats.pytorch import arrays, objects
from ckptscope.formats.pytorch.budget import Budget, Walked
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.rebuild import Rebuilder
from ckptscope.formats.pytorch.records import (
    DICT,
    STRUCTURE_ERRORS,
    Blob,
    Persistent,
    Record,
    Repeat,
    attributes_of,
    bytes_of,
    class_name,
    pairs_of,
    size_of,
)
from ckptscope.formats.pytorch.storages import Resolver
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.formats.unread import is_unread, unread_data

_NO_METADATA: Any = object()  # what is left of a value that held only tensors
_WORTH_REMEMBERING = 8  # a container that costs no more than this is simply walked again
_WEIGHT = Role.WEIGHT  # looking a member up for each tensor is slow

# Given a tuple and its path, returns what the file's writer meant by it.
TupleUnwrapper = Callable[[tuple[Any, ...], str], Any]


def walk(
    unpickling: Unpickling,
    pickle: Pickle,
    resolve: Resolver,
    prefix: str = "",
    unwrap_tuple: TupleUnwrapper | None = None,
) -> None:
    """Add a pickle's tensors and metadata to the file's contents, with names under `prefix`."""
    _Walk(unpickling, pickle, resolve, unwrap_tuple).run(prefix)


class _Walk:
    """One walk of one pickle.

    Each `_visit` method takes a value, its dotted path and the role of the tensors in it. It lists
    those tensors, and returns the rest of the value as metadata. With no role, the tensors are
    not part of the checkpoint, and are not listed.
    """

    def __init__(
        self,
        unpickling: Unpickling,
        pickle: Pickle,
        resolve: Resolver,
        unwrap_tuple: TupleUnwrapper | None,
    ) -> None:
        self._unpickling = unpickling
        self._contents = unpickling.contents
        self._opaque = unpickling.opaque
        self._pickle = pickle
        self._source = pickle.source
        self._unwrap_tuple = unwrap_tuple
        self._rebuilder = Rebuilder(unpickling, pickle.source, resolve)
        self._budget = Budget(pickle)
        self._ancestors: set[int] = set()  # containers are known by their ids
        self._tensor_free: dict[int, Walked] = {}
        self._instance_paths: dict[tuple[int, bool], str] = {}
        self._inside_module = False
        self._cycles: list[str] = []
        self._outside_state_dict: list[str] = []  # of a module's tensors

    def run(self, prefix: str) -> None:
        contents = self._contents
        metadata = self._visit(self._pickle.root, prefix, _WEIGHT)
        if not contents.tensors:  # then these are all the weights that it has
            for name in self._outside_state_dict:
                contents.add_unread(name, unread_data("a tensor outside the state dict"))
        if isinstance(metadata, dict) and not prefix:
            contents.metadata |= metadata
        elif metadata is not _NO_METADATA and metadata is not None:
            contents.metadata[prefix or "value"] = metadata
        if self._cycles:
            paths = some_of(self._cycles)
            message = f"{self._source} has reference cycles, not followed at {paths}"
            contents.report("not-checked", message)

    def _visit(self, value: Any, path: str, role: Role | None) -> Any:
        self._budget.spend(1 + len(path) // 32)
        if self._unwrap_tuple and type(value) is tuple:
            value = self._unwrap_tuple(value, path)
        kind = type(value)
        if kind is Repeat or kind is Record or kind is Persistent:
            if self._take_tensor(value, path, role):
                return _NO_METADATA
            if kind is Record:
                return self._visit_container(value, path, role)
            self._note_unresolved(value, path, role)
            return _NO_METADATA
        if kind is list or kind is tuple:
            return self._visit_container(value, path, role)
        if role and (kind is bytes or (kind is Blob and not value.is_text)):
            self._opaque.note(path, value, self._source)
        plain = objects.plain_value(value)
        if type(plain) is str:
            self._budget.spend(len(plain) // 32)
        return plain

    def _take_tensor(
        self, value: Record | Repeat | Persistent, path: str, role: Role | None
    ) -> bool:
        """List the tensor that a value stands for, and return whether it stands for one."""
        name = path or "tensor"
        try:
            tensor = self._rebuilder.rebuild(value, name)
        except STRUCTURE_ERRORS as error:
            self._note_broken_tensor(name, error)
            return True
        if tensor is None:
            return False
        if tensor.assembly:
            self._budget.spend(8 * len(tensor.storages))
            if is_unread(tensor):
                if role:
                    self._contents.add_unread(name, tensor)
                return True
        if not tensor.dtype.block_bytes:
            self._contents.flag("unknown-dtype", f"unknown dtype {tensor.dtype}", name)
        if role is _WEIGHT:
            self._contents.add(tensor)
        elif role:
            self._contents.add(tensor._replace(role=role))
        elif self._inside_module:
            self._outside_state_dict.append(name)
        return True

    def _note_broken_tensor(self, name: str, error: Exception) -> None:
        self._contents.partial = True
        if self._pickle.damage:  # which is reported, and explains it
            return
        problem = "arguments that make no sense"
        if type(error) is ValueError:
            problem = clip(str(error), 60)
        self._contents.flag("malformed", problem, name)

    def _note_unresolved(self, reference: Persistent, path: str, role: Role | None) -> None:
        """List a reference that is neither a storage nor a class as data that we can't find."""
        if role and not class_name(reference):
            stand_in = unread_data("a reference to data outside the pickle")
            self._contents.add_unread(path or "value", stand_in)

    def _visit_container(self, container: Any, path: str, role: Role | None) -> Any:
        """Visit a list, a tuple or a record, unless that would loop or repeat earlier work."""
        identity = id(container)
        if identity in self._ancestors:
            if role:
                self._cycles.append(path)
            return "<cycle>"
        if len(self._ancestors) >= MAX_DEPTH:
            raise nested_too_deep(self._source, "entries")
        if identity in self._tensor_free:
            return self._budget.repeat(self._tensor_free[identity])

        tensors_before = len(self._contents.tensors)
        reached_before = self._budget.reached
        self._ancestors.add(identity)
        if type(container) is Record:
            self._refuse_too_many(container.pairs or container.items or ())
            metadata = self._visit_record(container, path, role)
        else:
            self._refuse_too_many(container)
            metadata = self._visit_items(container, path, role)
        self._ancestors.remove(identity)

        cost = self._budget.reached - reached_before
        if role and cost > _WORTH_REMEMBERING and len(self._contents.tensors) == tensors_before:
            self._tensor_free[identity] = Walked(metadata, cost, path)
        return metadata

    def _refuse_too_many(self, items: Sequence[Any]) -> None:
        """Count a huge container's tensors, since listing them up to the limit takes long."""
        if len(items) > MAX_TENSORS and sum(map(_is_rebuild_call, items)) > MAX_TENSORS:
            raise too_many_tensors(self._source)

    def _visit_items(self, items: Iterable[Any], path: str, role: Role | None) -> Any:
        metadata = self._visit_entries(enumerate(items), path, role)
        if metadata is _NO_METADATA:
            return metadata
        return list(metadata.values())

    def _visit_entries(self, pairs: Iterable[tuple[Any, Any]], path: str, role: Role | None) -> Any:
        prefix = ""
        if path:
            prefix = f"{path}."
            if not self._inside_module:
                self._contents.entries.add(path)
        metadata: dict[str, Any] = {}
        had_tensors = False
        for key, value in pairs:
            name = key if type(key) is str else self._key_name(key)
            plain = self._visit(value, prefix + name, role)
            if plain is _NO_METADATA:
                had_tensors = True
            else:
                metadata[name] = plain
        if had_tensors and not metadata:
            return _NO_METADATA
        return metadata

    def _key_name(self, key: Any) -> str:
        plain = self._visit(key, "", None)
        if plain is _NO_METADATA:
            return "<tensor>"
        return clip(str(plain))

    def _visit_record(self, record: Record, path: str, role: Role | None) -> Any:
        """Visit a record as the container that it is, or else as the result of a call."""
        self._budget.spend(len(record.pairs or ()) // 8)
        pairs = pairs_of(record)
        if record.callee is DICT:
            return self._visit_entries(pairs, path, role)
        if pairs:
            pairs += objects.extra_attributes(record)
            return self._visit_entries(pairs, path, role)
        if record.items is not None:
            self._take_tensors_only(list(attributes_of(record).items()), record.items, path, role)
            return self._visit_items(record.items, path, role)
        return self._visit_call(record, path, role)

    def _visit_call(self, record: Record, path: str, role: Role | None) -> Any:
        name, args = objects.class_and_arguments(record)
        if name.startswith(objects.TRANSPARENT_CALLS):
            if args:
                return self._visit(args[0], path, role)
            if record.state is None:
                return self._visit_items((), path, role)
        if arrays.numpy_function(record) == "scalar":
            return self._visit_scalar(record, path, role)
        parts = arrays.array_parts(record)
        if parts:
            return self._visit_array_of_no_numbers(parts, path, role)
        data = bytes_of(record)
        if data is not None:
            if role:
                self._opaque.note(path, data, self._source)
            return objects.describe_bytes(size_of(data))
        if name.startswith("pathlib.") and all(type(part) is str for part in args):
            joined = "/".join(args).replace("//", "/")
            self._budget.spend(len(joined) // 32)
            return joined
        if name.startswith("collections.") and name.lower().endswith("dict"):
            return {}
        if objects.makes_code(record):  # a function's bytes are not weights
            role = None
        return self._visit_instance(record, clip(name) or "<unnamed>", args, path, role)

    def _visit_scalar(self, record: Record, path: str, role: Role | None) -> Any:
        number = arrays.scalar_value(record)
        if number is not None:
            return number
        if role and record.args and not arrays.is_text_scalar(record):
            data = bytes_of(record.args[-1])
            if data:
                self._opaque.note(path, data, self._source)
        return "<numpy scalar>"

    def _visit_array_of_no_numbers(
        self, parts: arrays.ArrayParts, path: str, role: Role | None
    ) -> Any:
        """Visit an array of objects as a list, or as its only object where it has no axes."""
        if type(parts.data) is not list:
            return "<an array of text or dates>"
        if parts.dimensions == () and len(parts.data) == 1:
            return self._visit(parts.data[0], path, role)
        return self._visit(parts.data, path, role)

    def _visit_instance(
        self, record: Record, name: str, args: tuple[Any, ...], path: str, role: Role | None
    ) -> Any:
        attributes = attributes_of(record)
        self._budget.spend(len(attributes) // 4)
        value_key = objects.value_attribute(name, attributes)
        if value_key:
            return self._visit(attributes[value_key], path, role)
        if role and (objects.is_eager_module(attributes) or name.startswith(objects.SCRIPT_PREFIX)):
            return self._visit_module(record, name, attributes, path)

        # Trainers and callbacks all refer to each other, so each is shown once.
        visit = (id(record), role is not None)
        if visit in self._instance_paths:
            return f"<{name}, as at {self._instance_paths[visit] or 'the root'}>"

        byte_strings_before = len(self._opaque)
        arguments = [(f"args.{number}", value) for number, value in enumerate(args)]
        if attributes:
            self._instance_paths[visit] = path
            held = self._visit_entries(attributes.items(), path, role)
            self._take_tensors_only(arguments, attributes.values(), path, role)
        elif record.state is not None:
            held = self._visit(record.state, path, role)
            self._take_tensors_only(arguments, [record.state], path, role)
        else:
            held = self._visit_items(args, path, role)
        self._opaque.note_owner(byte_strings_before, record)
        if held is _NO_METADATA:
            held = {}
        return objects.describe_object(name, held)

    def _take_tensors_only(
        self, entries: list[tuple[str, Any]], shown: Iterable[Any], path: str, role: Role | None
    ) -> None:
        """List the tensors in a part of an object that its metadata leaves out.

        That part often mirrors the values that are `shown`, which aren't listed twice.
        """
        if not role or not entries:
            return
        mirrored = set(map(id, shown))
        self._budget.spend(len(mirrored) // 8)
        others = [(key, value) for key, value in entries if id(value) not in mirrored]
        self._visit_entries(others, path, role)

    def _visit_module(
        self, record: Record, name: str, attributes: dict[str, Any], path: str
    ) -> Any:
        """Visit a pickled or scripted module, under the names that its state dict would have."""
        is_outermost = not self._inside_module
        if is_outermost and path:
            self._contents.entries.add(path)
        if objects.is_eager_module(attributes):
            members = objects.eager_members(attributes)
            if is_outermost and "." not in path:
                self._unpickling.imports.add_model_class(name)
        else:
            members = objects.script_members(attributes, self._unpickling.find_script_class(name))

        self._inside_module = True
        if attributes:
            metadata = objects.describe_object(name, self._visit_members(members, path))
        else:
            metadata = self._visit(record.state, path, _WEIGHT)
        self._inside_module = not is_outermost
        return metadata

    def _visit_members(self, members: Iterable[objects.Member], path: str) -> dict[str, Any]:
        prefix = f"{path}." if path else ""
        visited = {key: self._visit(value, prefix + key, role) for key, value, role in members}
        return {key: plain for key, plain in visited.items() if plain is not _NO_METADATA}


def _is_rebuild_call(value: object) -> bool:
    if type(value) is Repeat:
        return True
    return type(value) is Record and "_rebuild_" in value.name
