"""How much of an update counts as kept, once it has been rounded."""

import pytest

from ckptscope.scan.distance import DeltaFit
from ckptscope.transforms.adapters import share_kept


def fit(size, kept):
    return DeltaFit(change_squared=size, change_times_move=size * kept)


@pytest.mark.parametrize(
    ("fits", "expected"),
    [
        pytest.param([], 1, id="no target"),
        pytest.param([fit(0, 0)], 1, id="no update"),
        pytest.param([fit(1, 1), fit(1, 1), fit(98, 0)], 0.02, id="the largest is lost"),
        pytest.param([fit(1, 0.1), fit(1, 0.1), fit(98, 1)], 0.1, id="most are lost"),
        pytest.param([fit(1, 0), fit(99, 1)], 0.99, id="half are lost"),
        pytest.param([fit(1, -0.1)], 0, id="noise"),
    ],
)
def test_the_share_that_is_kept(fits, expected):
    assert share_kept(fits) == pytest.approx(expected)
