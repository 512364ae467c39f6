import numpy as np
import torch
from builders import safetensors_file, torch_file
from hypothesis import given
from hypothesis import strategies as st

import ckptscope

NAN, INF = float("nan"), float("inf")


bounds = st.none() | st.integers(-7, 7)


axes = st.integers(-3, 2) | st.builds(slice, bounds, bounds, st.sampled_from([None, 2, -1, -3]))


@given(st.lists(axes, min_size=1, max_size=3))
def test_slices_are_numpys(tmp_path, index):
    tensor = torch.arange(90.0).reshape(5, 6, 3).permute(2, 0, 1)
    text = ",".join(str(i) if isinstance(i, int) else f"{i.start}:{i.stop}:{i.step}" for i in index)
    excerpt = ckptscope.show(
        torch_file(tmp_path / "a.pt", {"w": tensor}), "w", slice=text.replace("None", "")
    )
    np.testing.assert_array_equal(excerpt.values, tensor.numpy()[tuple(index)], strict=True)


def test_show_abridges_as_numpy_does(tmp_path, run):
    tensor = torch.randn(40, 5, 30)
    path = safetensors_file(tmp_path / "a.safetensors", {"w": tensor, "scalar": torch.tensor(NAN)})
    assert (
        run("show", path, "w").out.partition("\n")[2] == np.array2string(tensor.numpy(), 100) + "\n"
    )
    assert run("show", path, "scalar", "--json").json["values"] == "NaN"
    for mistake in (
        ["ww"],
        ["w", "--slice", "40"],
        ["w", "--slice", "a:b"],
        ["w", "--slice", "0,0,0,0"],
    ):
        assert run("show", path, *mistake).code == 2


def test_an_axis_is_abridged_from_seven_items_on(tmp_path):
    path = safetensors_file(tmp_path / "a.safetensors", {"w": torch.ones(7, 6, 100)})
    assert ckptscope.show(path, "w").values.shape == (6, 6, 6)


def test_a_slice_is_shown_whole_where_the_tensor_is_not(tmp_path):
    path = safetensors_file(tmp_path / "a.safetensors", {"w": torch.ones(2000)})
    assert ckptscope.show(path, "w", slice=":").values.shape == (2000,)
