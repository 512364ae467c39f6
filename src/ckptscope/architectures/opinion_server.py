"""Answers the questions of `second_opinion.py`: one line of JSON for each that it is given."""

import json
import os
import sys
from typing import Any

from ckptscope.architectures import meta_device
from ckptscope.architectures.errors import NotKnownError
from ckptscope.core.formatting import clip

# These mean that a package, a file or a model type is missing here, not that the config is wrong.
_ENVIRONMENT_ERRORS = (ImportError, KeyError, MemoryError, OSError, RuntimeError)


def answer(question: dict[str, Any]) -> dict[str, Any]:
    """Return the model's class, and how the shapes fit it if any are given."""
    library, config = question["library"], question["config"]
    try:
        model_class = meta_device.model_class(library, config, question["without_head"])
        model = meta_device.build(library, config, model_class.name)
    except NotKnownError as error:
        return {"not known": str(error)}
    except _ENVIRONMENT_ERRORS as error:
        return {"not known": f"{library} can't build it here ({_in_words(error)})"}
    except Exception as error:
        return {"refused": f"building the model fails ({_in_words(error)})"}
    if "shapes" not in question:
        return {"class": model_class}

    try:
        return {"report": meta_device.load(library, model, question["shapes"])}
    except Exception as error:
        if "automatic conversion of the weights" in str(error):  # it has no class of its own
            return {"refused": "some tensors that it fuses are missing or don't fit each other"}
        return {"not known": f"{library} can't try its tensors here ({_in_words(error)})"}


def _in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {clip(' '.join(str(error).split()), 160)}"


def main() -> None:
    """Answer until the input ends."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing that a library prints is taken for an answer
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
