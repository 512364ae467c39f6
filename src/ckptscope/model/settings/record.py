"""A model's settings, under the names that transformers has for Llama's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_LARGEST_COUNT = 1 << 40
_TEXT_PARTS = ("text_config", "llm_config", "language_config", "thinker_config")


class Settings(NamedTuple):
    values: Mapping[str, Any]
    spelled: Mapping[str, str]  # the source's own key, for each setting that has another name there
    parts: "Mapping[str, Settings]"  # of a model that has several, such as `vision_config`

    @property
    def model_type(self) -> str:
        return str(self.values.get("model_type", ""))

    @property
    def text(self) -> "Settings":
        """The language model's, where that is only a part."""
        return next((self.parts[key].text for key in _TEXT_PARTS if key in self.parts), self)

    def number(self, *names: str) -> int | None:
        """The first of these settings that is a positive whole number."""
        found = map(self.values.get, names)
        return next(
            (value for value in found if type(value) is int and 0 < value < _LARGEST_COUNT), None
        )

    def ids(self, name: str) -> list[int]:
        """A setting that is a token's id, or a list of them."""
        value = self.values.get(name)
        return [
            item for item in (value if isinstance(value, list) else [value]) if type(item) is int
        ]

    @property
    def head_size(self) -> int | None:
        width, heads = self.number("hidden_size"), self.number("num_attention_heads")
        return self.number("head_dim") or (width and heads and width // heads) or None

    @property
    def kv_heads(self) -> int | None:
        if self.values.get("multi_query") is True and not self.values.get(
            "new_decoder_architecture"
        ):
            return 1
        by_layer = self.ids("num_key_value_heads")
        return max(by_layer, default=0) or self.number("num_attention_heads")
