"""Defines `Tensor`, a view of a storage. Ties, slices and transposes all follow from that."""

import re
from collections.abc import Collection, Iterable
from enum import StrEnum
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from ckptscope.core.dtypes import DType
from ckptscope.core.limits import MAX_DEPTH
from ckptscope.core.shapes import Shape, is_row_major, row_major, span
from ckptscope.core.steps import Step

if TYPE_CHECKING:
    from ckptscope.core.recipes import Recipe

_SCOPED = re.compile(r"[\w-]+(/[\w.-]+)*/\w+")  # as `bert/layer_._0/kernel`


class Address(NamedTuple):
    """A run of bytes that can be opened: a file, an archive member, or data embedded in one."""

    file: str
    member: str | None = None
    embedded: int | None = None  # tells apart data with no raw range, such as bytes kept as text

    def __str__(self) -> str:
        if self.member:
            return f"{self.file} ({self.member})"
        return self.file


class Encoding(StrEnum):
    """How a storage's bytes hold its elements."""

    RAW = "raw"
    VARINTS = "varints"  # protobuf integers
    STRINGS = "strings"  # a JSON list
    TORCH_ARCHIVE = "torch archive"  # a whole `torch.save` file of one tensor
    ABSENT = "absent"  # a config describes the data, and nothing holds it


class Storage(NamedTuple):
    """The bytes at an address that one or more tensors are views of."""

    address: Address
    offset: int
    size: int  # once decoded
    missing: int = 0  # bytes lost from its end
    big_endian: bool = False
    encoding: Encoding = Encoding.RAW
    encoded_size: int = 0


class Role(StrEnum):
    """What the file itself says that a tensor is for."""

    WEIGHT = "weight"
    BUFFER = "buffer"
    QUANTIZATION = "quantization"  # scales and zero points
    OPTIMIZER = "optimizer"  # its state, and the count of its steps
    CONSTANT = "constant"  # an anonymous graph value that feeds no weight input
    PLUMBING = "plumbing"  # the same, of at most 16 elements


class Affine(NamedTuple):
    """Quantized integers: value = (stored − zero point) × scale, overall or along `axis`."""

    scale: "float | Tensor"
    zero_point: "float | Tensor"
    axis: int = 0

    @property
    def parts(self) -> "tuple[Tensor, ...]":
        """Whichever of the scale and the zero point are tensors."""
        return tuple(part for part in (self.scale, self.zero_point) if isinstance(part, Tensor))


class Sparse(NamedTuple):
    """A tensor of which only some elements are stored, with their indexes."""

    layout: str  # coo, csr, csc, bsr, bsc, or rows: a row of coordinates for each value
    parts: "tuple[Tensor, ...]"  # the indexes, then the values


class Tiled(NamedTuple):
    """Boxes of one tensor, saved apart."""

    parts: "tuple[Tensor, ...]"
    origins: tuple[Shape, ...]


class Wrapped(NamedTuple):
    """A tensor subclass, whose own code alone knows how the parts make the values."""

    class_name: str
    parts: "tuple[Tensor, ...]"


class Derived(NamedTuple):
    """Values that are computed from other tensors, as a dequantized weight's are."""

    recipe: "Recipe"
    parts: "tuple[Tensor, ...]"


class Parameter(NamedTuple):
    """A parameter of the model that a graph was exported from."""

    name: str
    step: Step | None = None  # that gives it from the graph's tensor


class Recovered(NamedTuple):
    """A name inferred from a graph, and the source model's parameters that the tensor holds."""

    name: str
    evidence: str
    parameters: tuple[Parameter, ...]
    doubt: str = ""  # why the name may be wrong; empty where the graph proves it


Attribute = int | float | str | tuple[int, ...]
Attributes = tuple[tuple[str, Attribute], ...]


class NodeUse(NamedTuple):
    """A graph's node that takes a tensor as one of its inputs."""

    node: str
    op: str
    input: int
    attributes: Attributes


class QuantizedInput(NamedTuple):
    """How a node turns stored integers into numbers. The strings name other tensors."""

    op: str
    scale: str | None
    zero_point: str | None
    group_index: str | None
    attributes: Attributes


class GraphFacts(NamedTuple):
    """What the graph around a tensor tells of it."""

    site: str  # initializer, constant, attribute, subgraph, function or sparse
    anonymous: bool = False
    recovered: tuple[Recovered, ...] = ()
    used: bool = False
    is_copy: bool = False  # of another tensor, transposed
    is_bias: bool = False  # of a recurrent layer, though it has two dimensions
    is_statistic: bool = False  # of a batch norm
    folded_from: tuple[str, ...] = ()  # the values that the exporter computed it from
    quantization: QuantizedInput | None = None
    uses: tuple[NodeUse, ...] = ()
    normalized: tuple[str, ...] = ()  # of a statistic: the nodes that feed only its batch norm


class Tensor(NamedTuple):
    """A tensor as a header describes it. It says where the values are, and holds none.

    Attributes:
        name: Its stored name.
        dtype: The type of its elements.
        shape: Its size along each axis, outermost first.
        storage: The bytes that it is a view of; None if it is only made of parts.
        offset: Where it starts in its storage, in elements.
        strides: Its steps along each axis, in elements; None is row-major.
        role: What the file says that it is for.
        alias_of: The name of an earlier tensor that is the very same view.
        assembly: How other tensors make its values, or help to.
        conj: Whether its values are the conjugates of the stored ones.
        neg: Whether its values are the negatives of the stored ones.
        graph: What the graph around it tells of it.
    """

    name: str
    dtype: DType
    shape: Shape
    storage: Storage | None = None
    offset: int = 0
    strides: Shape | None = None
    role: Role = Role.WEIGHT
    alias_of: str | None = None
    assembly: Affine | Sparse | Tiled | Wrapped | Derived | None = None
    conj: bool = False
    neg: bool = False
    graph: GraphFacts | None = None

    @property
    def elements(self) -> int:
        """The number of its elements."""
        return prod(self.shape)

    @property
    def value_shape(self) -> Shape:
        """The shape once decoded. It differs only for float4, which torch counts in pairs."""
        if self.dtype != "float4_e2m1fn_x2":
            return self.shape
        *rows, pairs = self.shape or (1,)
        return (*rows, 2 * pairs)

    @property
    def bytes(self) -> int:
        """The bytes that its own elements take. A slice's storage may be larger."""
        if self.storage is None and self.assembly:
            return sum(part.bytes for part in self.assembly.parts)
        if self.storage and not self.dtype.block_bytes:
            return self.storage.size
        return self.dtype.bytes_for(prod(self.shape))

    @property
    def label(self) -> str:
        """The name to show: the one recovered from a graph, else the stored one."""
        if self.graph and self.graph.recovered:
            return self.graph.recovered[0].name
        return self.name

    @property
    def recovered_name(self) -> str | None:
        """The name inferred from a graph, where that is not the stored one."""
        if self.graph and self.label != self.name:
            return self.label
        return None

    @property
    def name_doubt(self) -> str | None:
        """Why the recovered name may be wrong, where the graph doesn't prove it."""
        if self.graph and self.graph.recovered:
            return self.graph.recovered[0].doubt or None
        return None

    @property
    def is_in_graph(self) -> bool:
        """Whether it comes from a graph, rather than a file of weights alone."""
        return self.graph is not None

    @property
    def is_statistic(self) -> bool:
        """Whether a graph takes it as a batch norm's running mean or variance."""
        return self.graph is not None and self.graph.is_statistic

    @property
    def is_anonymous(self) -> bool:
        """Whether a graph's exporter made its stored name up."""
        return self.graph is not None and self.graph.anonymous

    @property
    def uses(self) -> tuple[NodeUse, ...]:
        """The nodes of a graph that take it as an input."""
        if self.graph is None:
            return ()
        return self.graph.uses

    @property
    def path(self) -> list[str]:
        """The label's levels. A graph's are split at `/` and `.`, and Keras's only at `/`."""
        if self.graph is None:
            has_scopes = "/" in self.name and _SCOPED.fullmatch(self.name)
            return self.name.split("/" if has_scopes else ".", MAX_DEPTH)
        return self.label.replace("/", ".").lstrip(".").split(".", MAX_DEPTH)

    @property
    def storages(self) -> list[Storage]:
        """Its own storage, and those of its parts."""
        storages = []
        if self.storage:
            storages.append(self.storage)
        if self.assembly:
            for part in self.assembly.parts:
                storages += part.storages
        return storages

    @property
    def byte_range(self) -> tuple[int, int]:
        """Where its first element starts and its last one ends, within its storage."""
        if not self.dtype.block_bytes:
            return 0, self.bytes
        reach = self.elements if self.strides is None else span(self.shape, self.strides)
        return self.dtype.bytes_for(self.offset), self.dtype.bytes_for(self.offset + reach)

    @property
    def complete(self) -> bool:
        """Whether all of its bytes are present."""
        if self.assembly and not all(part.complete for part in self.assembly.parts):
            return False
        storage = self.storage
        if storage is None or not storage.missing:
            return True
        _, end = self.byte_range
        return end <= storage.size - storage.missing

    def narrowed(self, axis: int, start: int, length: int) -> "Tensor":
        """Return a stored tensor's `length` items from `start` along one axis, as a view."""
        strides = self.strides or row_major(self.shape)
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        offset = self.offset + start * strides[axis]
        if is_row_major(shape, strides):
            return self._replace(shape=shape, offset=offset, strides=None)
        return self._replace(shape=shape, offset=offset, strides=strides)

    def unwrapped(self) -> "list[Tensor]":
        """Return the parts of a tensor subclass, which can't be decoded whole; or else itself."""
        if not isinstance(self.assembly, Wrapped) or not self.assembly.parts:
            return [self]
        tensors = []
        for part in self.assembly.parts:
            tensors += part._replace(name=f"{self.name}.{part.name}").unwrapped()
        return tensors


# These may be given a million tensors, and `map` and `attrgetter` make no Python call for each.


def labels_of(tensors: Collection[Tensor]) -> list[str]:
    """Return each tensor's `label`."""
    if any(map(attrgetter("graph"), tensors)):
        return [tensor.label for tensor in tensors]
    return [tensor.name for tensor in tensors]


def elements_in(tensors: Iterable[Tensor]) -> int:
    """Return the number of elements in these tensors."""
    return sum(map(prod, map(attrgetter("shape"), tensors)))


def storages_of(tensors: Collection[Tensor]) -> Collection[Storage]:
    """Return the storages behind these tensors. One that several share is there once."""
    storages = dict.fromkeys(filter(None, map(attrgetter("storage"), tensors)))
    for assembled in filter(attrgetter("assembly"), tensors):
        storages |= dict.fromkeys(assembled.storages)
    return storages.keys()  # in insertion order, which is faster to iterate than a set


def stored_bytes(tensors: Collection[Tensor]) -> int:
    """Return the size of the storages behind these tensors, each counted once."""
    return sum(map(attrgetter("size"), storages_of(tensors)))
