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
_CLASS_KEY = re.compile(r"(\w+_processor|feature_extractor)_type")
# Releases have renamed the classes, and kept the model's name before this.
_KIND_OF_CLASS = re.compile(r"(FeatureExtractor|ImageProcessor)\w*")
_NOT_SETTINGS = ("processor_class", "mel_filters")  # the second follows from the other settings
_DEFAULTS_FOR_IMAGES = {"do_rescale": True, "rescale_factor": 1 / 255}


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
    settings: dict[str, Any] = dict(_DEFAULTS_FOR_IMAGES) if "image_mean" in stated else {}
    for key, value in stated.items():
        if _CLASS_KEY.fullmatch(key):
            settings["class"] = _KIND_OF_CLASS.sub("", str(value))
        elif key not in _NOT_SETTINGS:
            settings[key] = value
    return {f"{prefix}.{key}": value for key, value in settings.items()}
