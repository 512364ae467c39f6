"""A mapping of arrays reads as a checkpoint, with the values that it has."""

from collections.abc import Mapping

import numpy as np
import pytest
import torch

import ckptscope
from ckptscope.loading.in_memory import read_mapping


class Dataset:
    """Stands for an array, as h5py's class of this name does."""

    # With so rare a size, a new one gets the memory, and so the id, of the one just freed.
    __slots__ = ("number", *(f"padding_{n}" for n in range(50)))
    shape = (3,)
    dtype = np.dtype("f4")

    def __init__(self, number):
        self.number = number

    def __array__(self, dtype=None, copy=None):
        return np.full(self.shape, self.number, self.dtype)


class MadeOnRequest(Mapping):
    """Gives a new object at each look-up, as an HDF5 file does."""

    def __iter__(self):
        return (str(number) for number in range(20))

    def __len__(self):
        return 20

    def __getitem__(self, name):
        return Dataset(int(name))


def aliases_in(state):
    (overview,) = ckptscope.inspect(state).checkpoints
    return [tensor.alias_of for tensor in overview.manifest.tensors]


def test_arrays_that_are_made_on_request_are_not_taken_for_one():
    figures = ckptscope.stats(MadeOnRequest()).tensors
    assert [item.stats.max for item in figures.values()] == list(range(20))


@pytest.mark.parametrize("tied", [np.ones((2, 2)), torch.ones(2, 2)], ids=type)
def test_one_array_under_two_names_is_tied(tied):
    assert aliases_in({"a": tied, "b": tied}) == [None, "a"]


def test_a_transposed_view_is_not_tied():
    square = torch.arange(4.0).reshape(2, 2)
    assert aliases_in({"a": square, "b": square.T}) == [None, None]


@pytest.mark.parametrize("array", [np.arange(5, dtype="i4"), torch.arange(5).int()], ids=type)
def test_a_read_may_start_and_end_within_an_element(array):
    (open_source,) = read_mapping({"a": array}).openers.values()
    assert open_source().read_some(3, 6) == np.arange(5, dtype="i4").tobytes()[3:9]
