"""Answers the questions of `worker.py`: one line of JSON for each that it is given.

It is run as a script, and imports nothing of ckptscope's but a file of tasks, to start quickly.
"""

import json
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import ModuleType

_MOST_CPU_SECONDS = 300  # in case the parent is killed, and so can't stop this process
_LONGEST_ERROR = 200


def _limit_resources(most_bytes: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    limits = {
        resource.RLIMIT_AS: most_bytes,
        resource.RLIMIT_CPU: _MOST_CPU_SECONDS,
        resource.RLIMIT_CORE: 0,
    }
    for kind, most in limits.items():
        with suppress(ValueError, OSError):  # the limit is lower already, or the system has none
            resource.setrlimit(kind, (most, most))


def _in_words(error: BaseException) -> str:
    first_line, _, _ = str(error).partition("\n")
    return first_line[:_LONGEST_ERROR] or type(error).__name__


def main() -> None:
    """Answer until the input ends."""
    _, tasks_file, class_name, most_bytes = sys.argv
    _limit_resources(int(most_bytes))
    module = ModuleType("tasks")
    SourceFileLoader(module.__name__, tasks_file).exec_module(module)
    tasks = getattr(module, class_name)()
    print(json.dumps({"result": "ready"}), flush=True)
    for line in sys.stdin.buffer:
        task, *arguments = json.loads(line)
        try:
            answer = {"result": getattr(tasks, task)(*arguments)}
        except BaseException as error:  # a panic in Rust is not an Exception
            answer = {"error": _in_words(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
