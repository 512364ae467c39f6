"""Writes down the components that each of diffusers' pipelines takes, and their classes.

python scripts/make_pipeline_classes.py
"""

import json
import re

import diffusers
import transformers

from ckptscope.architectures.tables import release_name
from ckptscope.checks.loading.pipelines.classes import CLASSES


def subclasses(base, word):
    """Yield the library's public subclasses of a class, but those whose requirements are absent."""
    for name in sorted(dir(diffusers)):
        value = getattr(diffusers, name) if word in name else None
        if isinstance(value, type) and issubclass(value, base) and value is not base:
            yield name, value


def components_of(pipeline):
    """Return the components that a pipeline's constructor needs, and those that it may lack."""
    taken, _ = pipeline._get_signature_keys(pipeline)
    optional = [name for name in taken if name in pipeline._optional_components]
    return [[name for name in taken if name not in optional], optional]


def facts():
    """Return the contents of the file."""
    pipelines = subclasses(diffusers.DiffusionPipeline, "Pipeline")
    # A connected pipeline fetches some of its components from other repositories.
    whole = {name: own for name, own in pipelines if not own._load_connected_pipes}
    return {
        "release": release_name("diffusers", diffusers.__version__),
        "schedulers": [name for name, _ in subclasses(diffusers.SchedulerMixin, "Scheduler")],
        "tokenizers": sorted(name for name in dir(transformers) if name.endswith("Tokenizer")),
        "pipelines": {name: components_of(pipeline) for name, pipeline in whole.items()},
    }


if __name__ == "__main__":
    text = json.dumps(facts(), indent=1)
    CLASSES.write_text(re.sub(r"\n {3,}|\n {2}(?=\])", "", text) + "\n", "utf-8")
