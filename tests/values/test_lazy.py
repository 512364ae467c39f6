import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.shapes import inverse, permutation
from ckptscope.values import lazy
from ckptscope.values.lazy import InMemory


class Counted(InMemory):
    def __init__(self, array):
        super().__init__(DTYPES["int32"], array.shape, array.ravel())
        self.step, self.elements_read = 64, 0

    def read(self, start, stop):
        self.elements_read += stop - start
        return super().read(start, stop)


@given(
    st.lists(st.integers(1, 24), min_size=2, max_size=4).flatmap(
        lambda shape: st.tuples(st.just(tuple(shape)), st.permutations(range(len(shape))))
    ),
    st.sampled_from([1000, 1 << 24]),
)
def test_a_permuted_tensor_is_read_right_and_in_about_one_pass(case, most_in_memory):
    shape, axes = case
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "_REORDERED_BYTES", most_in_memory)
        patch.setattr(lazy, "_SCAN_ELEMENTS", 1)
        base = Counted(array)
        values = base.rearranged(permutation(shape, axes))
        found = np.concatenate(
            [
                values.read(at, min(at + values.step, values.size))
                for at in range(0, values.size, values.step)
            ]
        )
    np.testing.assert_array_equal(found, array.transpose(axes).ravel())
    assert base.elements_read <= 6 * array.size


@given(st.permutations(range(3)))
def test_a_permutation_can_be_undone(axes):
    array = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    step = permutation(array.shape, axes)
    back = Counted(array).rearranged(step).rearranged(inverse(step, array.shape))
    np.testing.assert_array_equal(back.read(0, 24).reshape(back.shape), array)
