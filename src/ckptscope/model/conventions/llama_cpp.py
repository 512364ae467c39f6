"""llama.cpp's convention: its own names and row orders, and settings in the file's metadata."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents
from ckptscope.layouts.companions import Companions
from ckptscope.model.conventions.pytorch import Convention, Counterparts
from ckptscope.model.quantization.records import Quantization, ReadScalars
from ckptscope.model.settings.gguf import from_gguf
from ckptscope.model.settings.record import Settings

if TYPE_CHECKING:
    from ckptscope.model.tokenizer.tokenizer import Tokenizer

HEAD = "output.weight"


class LlamaCpp(Convention):
    """A GGUF, which holds all that its loader needs."""

    settings_source = "its metadata"
    is_converted = True
    is_self_describing = True

    def describing_files(self, companions: Companions) -> Companions:
        """Return no files, since llama.cpp reads none beside a GGUF."""
        return Companions(None)

    def settings(
        self, contents: Contents, config: Mapping[str, Any], with_tokens: bool = False
    ) -> Settings:
        """Read the settings in the file's own metadata."""

        def read_array(key: str) -> list[Any]:
            return contents.long_arrays[key]()

        metadata = contents.metadata
        if with_tokens:
            metadata = metadata | {key: read_array(key) for key in contents.long_arrays}
        return from_gguf(metadata, read_array)

    def tokenizer(
        self, contents: Contents, companions: Companions, config: Mapping[str, Any]
    ) -> "Tokenizer":
        """Return the tokenizer in the file's own metadata."""
        from ckptscope.model.tokenizer.from_gguf import GgufTokenizer

        return GgufTokenizer(contents)

    def is_head_tied(self, settings: Settings, tensors: Sequence[Tensor]) -> bool | None:
        """Return whether the file lacks a head, in whose place llama.cpp takes the embedding."""
        return all(tensor.name != HEAD for tensor in tensors)

    def quantization(
        self, contents: Contents, config: Mapping[str, Any], read: ReadScalars
    ) -> Quantization:
        """Find the weights that have a `.scale`. A block type holds its own scales."""
        if not any(tensor.name.endswith(".scale") for tensor in contents.tensors):
            return super().quantization(contents, config, read)
        from ckptscope.model.quantization.gguf import find_scaled_weights

        return find_scaled_weights(contents.tensors, contents.metadata)

    def counterparts(
        self,
        originals: Mapping[str, Shape],
        converted: Mapping[str, Shape],
        metadata: Mapping[str, Any],
    ) -> Iterator[Counterparts]:
        """Yield the tensors that llama.cpp's converter makes of the originals."""
        from ckptscope.model.conventions.to_gguf import conversions

        return conversions(originals, converted, metadata)


CONVENTION = LlamaCpp()
