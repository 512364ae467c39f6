"""Defines `Value`: what is known of one of a graph's values before the graph runs."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckptscope.formats.onnx.tensors import dtype_of

if TYPE_CHECKING:
    from onnx import TensorProto, TypeProto, ValueInfoProto


@dataclass(frozen=True)
class Value:
    """A value's type and shape, as far as they are known."""

    type: "TypeProto"
    data: "TensorProto | None" = None  # of a small constant

    def __str__(self) -> str:
        return _type_text(self.type) or "an unknown type"

    @property
    def element_type(self) -> int:
        """Return a tensor's type number, or 0 for a sequence, a map or an optional."""
        return self.type.tensor_type.elem_type

    @property
    def shape(self) -> list[int | None] | None:
        """Return a tensor's sizes, where its rank is known. An unknown size is None."""
        if not self.type.tensor_type.HasField("shape"):
            return None
        dims = self.type.tensor_type.shape.dim
        return [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]

    def differs_in_type(self, other: "Value") -> bool:
        """Return whether both types are known, and differ in more than their shapes."""
        mine = _type_text(self.type)
        theirs = _type_text(other.type)
        return None not in (mine, theirs) and mine != theirs

    def differs_in_shape(self, other: "Value") -> bool:
        """Return whether no tensor could have both shapes."""
        return shapes_differ(self.shape, other.shape)

    def without_shape(self) -> "Value | None":
        """Return a tensor's type alone, and None for any other value."""
        if not self.element_type:
            return None
        bare = deepcopy(self.type)
        bare.tensor_type.ClearField("shape")
        return Value(bare)

    def shared_with(self, other: "Value") -> "Value | None":
        """Return what holds for a value that is either this one or the other."""
        if self.type == other.type:
            return Value(self.type)
        return self.without_shape()


def shapes_differ(one: list[int | None] | None, other: list[int | None] | None) -> bool:
    """Return whether no tensor could have both shapes. None is an unknown shape or size."""
    if one is None or other is None:
        return False
    if len(one) != len(other):
        return True
    return any(None not in pair and pair[0] != pair[1] for pair in zip(one, other, strict=True))


def _type_text(stated: "TypeProto") -> str | None:
    """Return a type in words. A map, a sparse tensor and an incomplete type have none."""
    kind = stated.WhichOneof("value")
    if kind == "tensor_type" and stated.tensor_type.elem_type:
        return str(dtype_of(stated.tensor_type.elem_type))
    if kind == "sequence_type" and (inner := _type_text(stated.sequence_type.elem_type)):
        return f"a sequence of {inner}"
    if kind == "optional_type" and (inner := _type_text(stated.optional_type.elem_type)):
        return f"an optional {inner}"
    return None


def declared_value(declaration: "ValueInfoProto") -> Value | None:
    """Return a value as it is declared, or None where the declaration states no type."""
    stated = deepcopy(declaration.type)
    kind = stated.WhichOneof("value")
    if kind is None or (kind == "tensor_type" and not stated.tensor_type.elem_type):
        return None
    for dim in stated.tensor_type.shape.dim:
        if dim.dim_value < 0:  # some exporters write -1 for an unknown size
            dim.ClearField("dim_value")
    return Value(stated)


def declared_values(declarations: Iterable["ValueInfoProto"]) -> dict[str, Value]:
    """Return the declared values by name. Of two declarations, the later wins."""
    return {item.name: value for item in declarations if (value := declared_value(item))}
