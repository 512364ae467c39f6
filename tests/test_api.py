import pytest
from builders import FIXTURES

import ckptscope


@pytest.mark.parametrize(
    "command", ["inspect", "manifest", "tree", "meta", "stats", "check", "hash"]
)
def test_each_command_is_a_function_that_gives_its_json(run, command):
    path = FIXTURES / "finetuned.ckpt"
    document = run(command, path, "--json").json
    assert (document, document["schema"]) == (getattr(ckptscope, command)(path).to_json(), 1)
