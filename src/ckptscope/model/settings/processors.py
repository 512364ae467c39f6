"""Reads the settings with which a model's images, video or sound are prepared."""

import re
from collections.abc import Mapping
from typing import Any

from ckptscope.layouts.companions import Companions

# transformers 5 keeps these in `processor_config.json`, and earlier releases in files of their own.
_FILE_BY_PART = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
# Names of classes, which releases rename; and a table that is worked out from the other settings.
_NO_SETTING = re.compile(r"(\w+_processor|feature_extractor)_type|processor_class|mel_filters")
_SIZES = ("size", "crop_size")


def settings_in(files: Companions) -> dict[str, Any]:
    """Return the settings under names such as `processor.size`. Raise if a file is unreadable."""
    whole = files.json("processor_config.json")
    settings = _named("processor", {key: whole[key] for key in whole if key not in _FILE_BY_PART})
    for part, file in _FILE_BY_PART.items():
        stated = whole.get(part)
        prefix = "video_processor" if part == "video_processor" else "processor"
        if isinstance(stated, dict):
            settings |= _named(prefix, stated)
        else:
            settings = _named(prefix, files.json(file)) | settings
    return settings


def _named(prefix: str, stated: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"{prefix}.{key}": _one_number(value) if key in _SIZES else value
        for key, value in stated.items()
        if not _NO_SETTING.fullmatch(key)
    }


def _one_number(size: object) -> object:
    """Return a square's side, or the shortest edge, as the one number that older files have."""
    if isinstance(size, dict):
        sides = [side for side in size.values() if side is not None]
        if sides and all(side == sides[0] for side in sides):
            return sides[0]
    return size
