import pytest
from builders import FIXTURES

import ckptscope


@pytest.mark.parametrize(
    "command", ["inspect", "manifest", "tree", "meta", "stats", "check", "hash"]
)
def test_each_command_is_a_function_that_gives_its_json(run, command):
    path = FIXTURES / "finetuned.ckpt"
    document = run(command, path, "--json").json
    assert document == getattr(ckptscope, command)(path).to_json()
    assert document["schema"] == 1


@pytest.mark.parametrize(
    "mistake", [{"dryrun": True}, {"layout": "Torch"}, {"force": "no"}, {"dtype": 16}]
)
def test_a_mistyped_keyword_or_value_writes_nothing(out, mistake):
    with pytest.raises(ckptscope.UsageError):
        ckptscope.convert(FIXTURES / "model.onnx", out, **mistake)
    assert not out.exists()


@pytest.mark.parametrize(
    "name",
    [
        "open",
        "read_manifest",
        "inspect",
        "manifest",
        "tree",
        "meta",
        "stats",
        "check",
        "hash",
        "verify",
        "verify_run",
        "diff",
        "show",
    ],
)
def test_every_function_names_the_keyword_that_it_lacks(name):
    with pytest.raises(TypeError, match=r"no keyword 'sesion'.*session"):
        getattr(ckptscope, name)(sesion=None)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://me:pw@host/a.pt?sig=1#x, then", "see https://host/a.pt, then"),
        ("'s3://key:secret@bucket/a'", "'s3://bucket/a'"),
        ("runs/what?lr=0.1/me:you@home.pt", "runs/what?lr=0.1/me:you@home.pt"),
    ],
)
def test_secrets_leave_urls_and_local_names_stay(text, shown):
    assert ckptscope.UsageError(text).message == shown
