"""Sources that buffer, decode or fetch ahead give the right bytes, and in few reads."""

import gzip
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptscope import DamageError
from ckptscope.core.tensors import Address
from ckptscope.sources.base import Memory
from ckptscope.sources.cursor import Cursor
from ckptscope.sources.decoded import gunzip
from ckptscope.sources.remote.ranged import RangedSource

KB = 1 << 10
MB = 1 << 20
DATA = random.Random(0).randbytes(MB)
RANGES = st.lists(st.tuples(st.integers(0, 100 * KB), st.integers(0, 40 * KB)), max_size=12)


class Local(Memory):
    def __init__(self, data=DATA):
        super().__init__(Address("local"), data)
        self.lengths = []

    def _read(self, offset, length):
        self.lengths.append(length)
        return super()._read(offset, length)


class Remote(RangedSource):
    def __init__(self, data=DATA):
        super().__init__("remote", len(data))
        self.data = data
        self.lengths = []

    def _fetch(self, offset, length):
        self.lengths.append(length)
        return self.data[offset : offset + length]


@pytest.mark.parametrize(("offset", "length"), [(-1, 1), (0, -1), (MB, 1)])
def test_a_read_out_of_bounds_is_damage(offset, length):
    with pytest.raises(DamageError):
        Local().read_at(offset, length)


@given(RANGES)
def test_a_cursor_gives_the_bytes_at_any_place(ranges):
    cursor = Cursor(Local())
    for offset, length in ranges:
        assert cursor.bytes_at(offset, length) == DATA[offset : offset + length]


def test_a_cursor_reads_further_ahead_while_it_is_sequential():
    cursor = Cursor(Local())
    while cursor.position < 100 * KB:
        cursor.take(100)
    assert cursor.source.lengths == [16 * KB, 16 * KB, 32 * KB, 64 * KB]


def test_a_cursor_reads_little_after_a_jump():
    cursor = Cursor(Local())
    cursor.take(200 * KB)
    cursor.skip(200 * KB)
    cursor.take(1)
    assert cursor.source.lengths[-1] == 16 * KB


def test_a_short_skip_is_no_jump():
    cursor = Cursor(Local())
    cursor.take(200 * KB)
    cursor.skip(100)
    cursor.take(1)
    assert cursor.source.lengths[-1] == 200 * KB


def test_a_line_may_be_longer_than_a_read():
    assert Cursor(Local(b"x" * 50 * KB + b"\nrest")).line() == b"x" * 50 * KB


@given(RANGES)
def test_several_gzip_members_can_be_read_in_any_order(ranges):
    source = gunzip(Local(gzip.compress(DATA[: 70 * KB]) + gzip.compress(DATA[70 * KB : 140 * KB])))
    for offset, length in ranges:
        assert source.read_at(offset, length) == DATA[offset : offset + length]


def test_going_back_in_compressed_data_starts_from_a_landmark():
    compressed = Local(gzip.compress(DATA * 12, compresslevel=0))
    source = gunzip(compressed)
    source.read_at(12 * MB - 1, 1)
    compressed.lengths.clear()
    assert source.read_at(9 * MB, 10) == DATA[:10]
    assert sum(compressed.lengths) < 2 * MB


def test_reading_on_in_compressed_data_decodes_it_once():
    compressed = Local(gzip.compress(DATA))
    source = gunzip(compressed)
    compressed.lengths.clear()
    for offset in range(0, MB, 128 * KB):
        source.read_at(offset, 128 * KB)
    assert sum(compressed.lengths) <= compressed.size


@given(RANGES, RANGES)
def test_a_remote_file_gives_the_right_bytes_whatever_was_expected(expected, ranges):
    source = Remote()
    for offset, length in expected:
        source.expect(offset, length)
    for offset, length in ranges + expected:
        assert source.read_at(offset, length) == DATA[offset : offset + length]


def test_small_remote_reads_fetch_further_ahead_while_sequential():
    source = Remote()
    for offset in range(0, 100 * KB, KB):
        source.read_at(offset, KB)
    assert source.lengths == [16 * KB, 32 * KB, 64 * KB]


def test_small_remote_reads_fetch_little_after_a_jump():
    source = Remote()
    for offset in (0, 100 * KB, 50 * KB):
        source.read_at(offset, KB)
    assert source.lengths == [16 * KB] * 3


def test_expected_ranges_share_a_request_only_with_their_neighbours():
    source = Remote()
    ranges = [(0, 1000), (10, 10), (1100, 900), (50 * KB, 500)]
    for offset, length in ranges:
        source.expect(offset, length)
    for offset, length in ranges:
        source.read_at(offset, length)
    assert source.lengths == [2000, 500]


def test_a_read_across_two_runs_fetches_each_once():
    source = Remote(DATA * 2)
    for offset in range(0, 2 * MB, KB):
        source.expect(offset, KB)
    assert source.read_at(MB - KB, 2 * KB) == DATA[-KB:] + DATA[:KB]
    source.read_at(MB + 100 * KB, KB)
    assert source.lengths == [MB, MB]
