"""Writes down which classes of transformers and diffusers keep layers from their quantizers.

python scripts/make_float_layers.py
"""

import json
import re
from importlib import import_module
from pathlib import Path

import diffusers
import transformers
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

from ckptscope.architectures.tables import release_name
from ckptscope.checks.loading.quantization.quantizer import FLOAT_LAYERS

KEEPS_LAYERS = re.compile(r"^\s+_keep_in_fp32_modules = [\[({]", re.M)
EXTENDS_LINEAR = re.compile(r"^class \w+\(nn\.Linear\)", re.M)
INITIALIZATION = re.compile(r"def _init_weights.*\n(?: {8}.*\n|\n)*")
READS_LINEAR_WEIGHT = re.compile(r"\bLinear\b|(\.\w+|\])\.weight")
LIBRARIES = (
    (transformers, "models/*/modeling_*.py", transformers.PreTrainedModel),
    (diffusers, "models/**/*.py", diffusers.ModelMixin),
)


def classes_where(pattern):
    """Yield the model classes of each file whose source has a pattern."""
    for library, files, base in LIBRARIES:
        root = Path(library.__file__).parent
        for file in sorted(root.glob(files)):
            if not pattern.search(file.read_text("utf-8")):
                continue
            module = import_module(".".join(file.relative_to(root.parent).with_suffix("").parts))
            for value in vars(module).values():
                is_model = isinstance(value, type) and issubclass(value, base)
                if is_model and value.__module__ == module.__name__:
                    yield value


def types_initializing_linear():
    """Return the model types whose own initialization may read a `Linear` layer's `weight`."""
    models = Path(transformers.__file__).with_name("models")
    folders = set()
    for file in models.glob("*/modeling_*.py"):
        methods = INITIALIZATION.findall(file.read_text("utf-8"))
        if any(map(READS_LINEAR_WEIGHT.search, methods)):
            folders.add(file.parent.name)
    return sorted(own for own in CONFIG_MAPPING_NAMES if model_type_to_module_name(own) in folders)


def facts():
    """Return the contents of the file."""
    kept = {own.__name__: own._keep_in_fp32_modules for own in classes_where(KEEPS_LAYERS)}
    return {
        "releases": [release_name(own.__name__, own.__version__) for own, *_ in LIBRARIES],
        "kept_in_float32": {name: sorted(kept[name]) for name in sorted(kept) if kept[name]},
        "extending_linear": sorted(own.__name__ for own in classes_where(EXTENDS_LINEAR)),
        "initializing_linear": types_initializing_linear(),
    }


if __name__ == "__main__":
    text = json.dumps(facts(), indent=1)
    FLOAT_LAYERS.write_text(re.sub(r"\n {3}|\n {2}(?=\])", "", text) + "\n", "utf-8")
