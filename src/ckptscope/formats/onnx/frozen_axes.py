"""Finds the axes that a graph's inputs declare dynamic, and that a Reshape freezes."""

import os
from base64 import b64encode
from typing import NamedTuple

from ckptscope.formats.onnx.skeleton import skeleton
from ckptscope.sources.base import Source
from ckptscope.sources.worker import Worker

_TASKS = os.path.join(os.path.dirname(__file__), "worker_tasks.py")
_MOST_BYTES = 4 << 30
_MOST_SECONDS = 60


class FrozenAxis(NamedTuple):
    """A dynamic axis, and the first Reshape that keeps it from varying.

    Attributes:
        input: The name of the first input that has the axis.
        position: Its place among that input's axes.
        label: The name that it is declared with, if it has one.
        node: The Reshape's name, if it has one.
        output: The name of the value that the Reshape makes.
        target: The Reshape's target, with None for each size that is computed.
        only_size: The one size of the axis that the Reshape takes, where that is known.
    """

    input: str
    position: int
    label: str
    node: str
    output: str
    target: list[int | None]
    only_size: int | None


def frozen_axes(source: Source) -> list[FrozenAxis]:
    """Return the frozen axes of the model in a file. No weight is read.

    Raises:
        WorkerError: onnx could not infer its shapes, within the bounds on time and memory.
    """
    worker = Worker(_TASKS, "Tasks", _MOST_BYTES)
    model = b64encode(skeleton(source)).decode()
    found = worker.ask("frozen_axes", model, most_seconds=_MOST_SECONDS)
    return [FrozenAxis(**fields) for fields in found]
