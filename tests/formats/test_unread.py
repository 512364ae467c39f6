"""Array data that can't be read is never taken for absent, and never passes."""

import array
import datetime
import io
import pickle
from argparse import Namespace
from collections import UserString

import ml_dtypes
import numpy as np
import pytest
import torch
from builders import Calls, torch_file, weights, write
from invariants import codes, message, read

import ckptscope


def numbers(seed, count=200):
    return np.random.default_rng(seed).normal(size=count).astype(np.float32)


class HomeMadeArray:
    def __init__(self, values):
        self.raw = values.tobytes()


UNREADABLE = {
    "bytes": lambda seed: numbers(seed).tobytes(),
    "long bytes": lambda seed: numbers(seed, 50_000).tobytes(),
    "bytearray": lambda seed: bytearray(numbers(seed)),
    "stream": lambda seed: io.BytesIO(numbers(seed).tobytes()),
    "array.array": lambda seed: array.array("f", numbers(seed)),
    "records": lambda seed: numbers(seed, 4).view([("w", "f4"), ("b", "f4")]),
    "void": lambda seed: numbers(seed, 4).view("V2"),
    "void scalar": lambda seed: np.void(numbers(seed).tobytes()),
    "byte string array": lambda seed: np.array([numbers(seed).tobytes()]),
    "long double": lambda seed: numbers(seed, 4).astype(np.clongdouble),
    "rare float8": lambda seed: numbers(seed, 4).astype(ml_dtypes.float8_e4m3b11fnuz),
    "padded int4": lambda seed: (3 * numbers(seed, 8)).astype(ml_dtypes.int4),
    "objects": lambda seed: numbers(seed, 4).astype(object),
    "masked": lambda seed: np.ma.masked_less(numbers(seed, 4), 0),
    "unknown class": lambda seed: Calls(HomeMadeArray, numbers(seed, 2).tobytes()),
}
UNREADABLE_IN_NUMPY = [
    "records",
    "objects",
    "void",
    "byte string array",
    "rare float8",
    "padded int4",
]
CASES = [
    *((kind, writer) for kind in UNREADABLE for writer in ("pickle", "torch")),
    *((kind, "numpy") for kind in UNREADABLE_IN_NUMPY),
]
CASES.remove(("array.array", "torch"))  # protocol 2 makes it a list of floats


def save(path, writer, state):
    with path.open("wb") as file:
        if writer == "numpy":
            np.savez(file, **state)
        elif writer == "torch":
            torch.save(state, file)
        else:
            pickle.dump(state, file)
    return path


def verdict(path):
    (checked,) = ckptscope.check(path).checkpoints
    return checked.verdict


@pytest.mark.parametrize(("kind", "writer"), CASES)
class TestUnreadable:
    @pytest.fixture
    def mixed(self, tmp_path, kind, writer):
        """Return two files that differ only in what can't be read."""
        states = [{"w": numbers(9), "other": UNREADABLE[kind](seed)} for seed in (0, 1)]
        return [save(tmp_path / f"{n}.dat", writer, state) for n, state in enumerate(states)]

    def test_a_file_of_nothing_else_fails(self, tmp_path, kind, writer):
        assert verdict(save(tmp_path / "a.dat", writer, {"w": UNREADABLE[kind](0)})) == "fail"

    def test_beside_tensors_it_is_a_warning(self, mixed):
        assert verdict(mixed[0]) == "warn"

    def test_the_totals_are_partial(self, mixed):
        assert read(mixed[0]).totals.partial

    def test_diff_refuses(self, mixed):
        with pytest.raises(ckptscope.CkptscopeError, match=r"other.* can't be compared"):
            ckptscope.diff(*mixed)

    def test_convert_refuses(self, mixed, out):
        with pytest.raises(ckptscope.CkptscopeError, match=r"other.* can't be converted"):
            ckptscope.convert(mixed[0], out)

    def test_it_can_be_left_out(self, mixed, out):
        conversion = ckptscope.convert(mixed[0], out, exclude="other*")
        assert [entry.name for entry in conversion.tensors] == ["w"]


def test_it_is_found_in_a_folder_and_not_taken_for_the_main_checkpoint(tmp_path):
    torch_file(tmp_path / "last.pt", weights())
    save(tmp_path / "params.pkl", "pickle", {"w": numbers(0).tobytes()})
    assert [item.verdict for item in ckptscope.check(tmp_path).checkpoints] == ["pass", "fail"]
    assert ckptscope.read_manifest(tmp_path).path.endswith("last.pt")


def test_a_pickled_tokenizer_in_a_folder_is_no_checkpoint(tmp_path):
    torch_file(tmp_path / "last.pt", weights())
    save(tmp_path / "tokenizer.pkl", "pickle", {"model": numbers(0).tobytes()})
    assert ckptscope.check(tmp_path, strict=True).ok


def test_a_little_beside_the_models_entry_is_only_noted(tmp_path, out):
    state = {"state_dict": weights(), "tokenizer": numbers(0).tobytes()}
    path = torch_file(tmp_path / "a.ckpt", state)
    assert verdict(path) == "pass"
    assert "not-checked" in codes(read(path))
    assert len(ckptscope.convert(path, out).tensors) == len(weights())


def gan(**others):
    """Return a checkpoint with no single entry of weights."""
    return {"G": {"fc.weight": torch.ones(4, 4)}, "D": {"fc.weight": torch.eye(4)}, **others}


def unread_names(path):
    return [tensor.name for tensor in read(path, all=True).tensors if tensor.dtype == "unread"]


ATTACHMENTS = {
    "bytes": numbers(0).tobytes(),
    "long bytes": numbers(0, 60_000).tobytes(),
    "bytearray": bytearray(numbers(0)),
    "stream": io.BytesIO(numbers(0).tobytes()),
    "in a dict": {"proto": numbers(0).tobytes()},
    "in an object": Namespace(proto=numbers(0).tobytes()),
}


@pytest.mark.parametrize("kind", ATTACHMENTS)
class TestBytesOutsideTheEntriesWithTensors:
    @pytest.fixture
    def path(self, tmp_path, kind):
        return torch_file(tmp_path / "a.pt", gan(spm=ATTACHMENTS[kind]))

    def test_convert_writes_the_tensors(self, path, out):
        names = [entry.name for entry in ckptscope.convert(path, out).tensors]
        assert sorted(names) == ["D.fc.weight", "G.fc.weight"]

    def test_diff_compares_the_tensors(self, path, tmp_path):
        assert ckptscope.diff(path, torch_file(tmp_path / "b.pt", gan())).verdict == "identical"

    def test_check_passes(self, path):
        assert verdict(path) == "pass"

    def test_the_totals_are_whole(self, path):
        assert not read(path).totals.partial

    def test_a_note_names_them(self, path):
        assert "not examined: spm" in message(read(path), "not-checked")


def test_a_few_tensors_at_the_top_do_not_make_the_file_a_state_dict(tmp_path):
    state = gan(step=torch.tensor(5), noise=torch.ones(8), spm=ATTACHMENTS["bytes"])
    assert unread_names(torch_file(tmp_path / "a.pt", state)) == []


def test_an_attachment_of_a_distributed_checkpoint_is_no_lost_weight(tmp_path):
    from torch.distributed import checkpoint

    checkpoint.save({"spm": ATTACHMENTS["bytes"], **gan()}, checkpoint_id=tmp_path, no_dist=True)
    assert unread_names(tmp_path) == []


@pytest.mark.parametrize(
    ("others", "name"),
    [
        ({"G": {"fc.weight": torch.ones(4), "packed": ATTACHMENTS["bytes"]}}, "G.packed"),
        ({"E": {"fc.weight": ATTACHMENTS["bytes"]}}, "E.fc.weight"),
        ({"table": torch.ones(64), "packed": ATTACHMENTS["bytes"]}, "packed"),
        ({"table": UNREADABLE["unknown class"](0)}, "table.0"),
        ({"table": UNREADABLE["records"](0)}, "table"),
        ({"packed": numbers(0, 300_000).tobytes()}, "packed"),
    ],
    ids=["in an entry", "named as a tensor", "in a state dict", "an array's", "records", "large"],
)
def test_data_that_may_be_weights_is_no_attachment(tmp_path, others, name):
    assert unread_names(torch_file(tmp_path / "a.pt", gan(**others))) == [name]


def test_attachments_are_measured_together(tmp_path):
    pieces = [numbers(seed, 100_000).tobytes() for seed in range(3)]
    assert len(unread_names(torch_file(tmp_path / "a.pt", gan(pieces=pieces)))) == 3


def test_a_larger_model_may_have_a_larger_attachment(tmp_path):
    state = gan(E={"table": torch.zeros(6_000_000)}, spm=numbers(0, 300_000).tobytes())
    assert unread_names(torch_file(tmp_path / "a.pt", state)) == []


@pytest.mark.parametrize(("length", "count"), [(32, 0), (64, 0), (65, 20)])
def test_digests_are_not_unread_data_however_many(tmp_path, length, count):
    digests = {f"fc{seed}.weight": numbers(seed).tobytes()[:length] for seed in range(20)}
    assert len(unread_names(save(tmp_path / "hashes.pkl", "pickle", digests))) == count


def test_weights_in_a_second_pickle_are_not_called_identical(tmp_path):
    first = pickle.dumps({"w": numbers(9)})
    paths = [write(tmp_path / f"{n}.pkl", first + pickle.dumps(numbers(n))) for n in (0, 1)]
    with pytest.raises(ckptscope.CkptscopeError, match="further pickles"):
        ckptscope.diff(*paths)


def test_data_outside_the_pickle_fails(tmp_path):
    assert verdict(write(tmp_path / "a.pkl", b"\x80\x02}U\x01wU\x03keyQs.")) == "fail"


def test_tensors_among_an_objects_arguments_are_listed(tmp_path):
    class WithState:
        def __reduce__(self):
            return UserString, (numbers(0),), {"epoch": 1}

    path = save(tmp_path / "a.pkl", "pickle", {"layer": WithState()})
    assert [tensor.name for tensor in read(path).tensors] == ["layer.args.0"]


def module_with_a_loose_tensor():
    module = torch.nn.Module()
    module.kernel = torch.ones(3)
    return module


@pytest.mark.parametrize(
    "state",
    [
        {"epoch": 3, "state_dict": {}},
        {"w": numbers(0).reshape(20, 10).tolist()},
        {"w": torch.ones(3, device="meta")},
        module_with_a_loose_tensor(),
    ],
)
def test_weights_without_values_fail_under_any_name(tmp_path, state):
    (checked,) = ckptscope.check(torch_file(tmp_path / "saved", state)).checkpoints
    assert codes(checked.manifest, "error") == {"no-tensors"}


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("training_args.bin", Namespace(lr=0.1, started=datetime.datetime(2020, 1, 1))),
        ("scheduler.pt", {"base_lrs": [0.1] * 300, "last_epoch": 3}),
        ("scaler.pt", {}),
        ("config.pt", {"digest": bytes(range(32)), "notes": b"text " * 2000}),
        ("labels.pt", {"names": np.array(["cat", "dog"] * 200), "losses": [0.5] * 500}),
    ],
)
def test_a_file_that_is_not_for_weights_raises_no_alarm(tmp_path, name, state):
    assert verdict(torch_file(tmp_path / name, state)) == "pass"


def test_an_array_of_objects_is_scanned_for_dangers(tmp_path):
    np.save(tmp_path / "a.npy", {"w": numbers(0), "run": Calls(eval, "1")})
    assert "unsafe-pickle" in codes(read(tmp_path / "a.npy"))


def test_float8_e5m2_is_the_one_type_of_a_byte_that_npy_tells(tmp_path):
    values = numbers(0).astype(ml_dtypes.float8_e5m2)
    np.save(tmp_path / "w.npy", values)
    with ckptscope.open(tmp_path / "w.npy") as checkpoint:
        np.testing.assert_array_equal(checkpoint["w"], values, strict=True)
