"""Defines `Settings`, the one form in which a config's or a GGUF's settings are read."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ckptscope.architectures.configs import Config

_LARGEST_COUNT = 1 << 40
TEXT_PARTS = ("text_config", "llm_config", "language_config", "thinker_config")


class Settings(NamedTuple):
    """A model's settings, under the names that transformers has for Llama's.

    Attributes:
        values: Each setting, with its class's default where the class is known. It may be of any
            type.
        parts: The settings of each part of a model that has several, such as `vision_config`.
        config: The same as the class has them, where the tables know it.
        implied: The sizes that the class gives as an alias of a setting, or works out on request.
    """

    values: Mapping[str, Any]
    parts: "Mapping[str, Settings]"
    config: "Config | None" = None
    implied: Mapping[str, Any] = {}

    @property
    def model_type(self) -> str:
        """Its `model_type`, which is empty if it states none."""
        return str(self.values.get("model_type", ""))

    @property
    def text(self) -> "Settings":
        """The language model's settings, which are these unless that is only a part."""
        for key in TEXT_PARTS:
            if key in self.parts:
                return self.parts[key].text
        return self

    def get(self, name: str) -> Any:
        """Return a setting, or None if there is none of that name."""
        return self.implied.get(name, self.values.get(name))

    def number(self, *names: str) -> int | None:
        """Return the first of these settings that is a positive whole number."""
        for name in names:
            value = self.get(name)
            if type(value) is int and 0 < value < _LARGEST_COUNT:
                return value
        return None

    def ids(self, name: str) -> list[int]:
        """Return the whole numbers of a setting that may be one or a list, as token ids are."""
        items = self.get(name)
        if not isinstance(items, list):
            items = [items]
        return [item for item in items if type(item) is int]

    @property
    def head_size(self) -> int | None:
        """The width of an attention head: as stated, or else its share of the hidden size."""
        if stated := self.number("head_dim"):
            return stated
        width = self.number("hidden_size")
        heads = self.number("num_attention_heads")
        if width is None or heads is None or width < heads:
            return None
        return width // heads

    @property
    def kv_heads(self) -> int | None:
        """The number of key and value heads; the greatest, where layers differ."""
        is_multi_query = self.values.get("multi_query") is True
        if is_multi_query and not self.values.get("new_decoder_architecture"):
            return 1
        by_layer = self.ids("num_key_value_heads")
        return max(by_layer, default=0) or self.number("num_attention_heads")
