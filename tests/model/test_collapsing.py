import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptscope.model.collapsing import collapse_names
from ckptscope.model.name_lists import collapsed_names


def labels(names):
    return [found.label_among(names) for found in collapse_names(names)]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([f"h.{n}.w" for n in (0, 1, 2, 4, 10)], ["h.{0..2,4,10}.w"]),
        ([f"r.{a}.c1.{b}" for a in range(3) for b in range(2)], ["r.{0..2}.c1.{0..1}"]),
        (["fc1.w", "fc2.w", "fc3.w"], ["fc1.w", "fc2.w", "fc3.w"]),
        (
            [f"b{b}.tdnnd{n}.bn{k}" for b in (1, 2) for n in range(1, 5) for k in (1, 2)],
            [f"b{b}.tdnnd{{1..4}}.bn{k}" for b in (1, 2) for k in (1, 2)],
        ),
        ([f"conv2d_{n}" for n in range(4)], ["conv2d_{0..3}"]),
        ([f"layer_{n:02}.w" for n in (10, 1, 2, 3, 5)], ["layer_{01..03,05,10}.w"]),
        ([f"h.{a}.e.{b:03}" for a in (9, 10) for b in (7, 8)], ["h.{9..10}.e.{007..008}"]),
        (["/a/0/w", "/a/1/w"], ["/a/{0..1}/w"]),
    ],
)
def test_folding(names, expected):
    assert labels(names) == expected


@given(st.lists(st.text("ab.12/{i}", max_size=6), unique=True, max_size=30))
def test_folding_loses_no_name(names):
    folds = collapse_names(names)
    assert sorted(at for found in folds for at in found.members) == list(range(len(names)))
    for pattern, members, indexes in folds:
        if len(members) == 1:
            name = names[members[0]]
            assert pattern.filled(indexes, pattern.widths_in(name)) == name


def spelled_by(label):
    """Return every name that a label such as `h.{0..2,4}.w` stands for."""
    choices = []
    for at, part in enumerate(re.split("[{}]", label)):
        if at % 2 == 0:
            choices.append([part])
            continue
        runs = [[int(end) for end in run.split("..")] for run in part.split(",")]
        choices.append([str(number) for run in runs for number in range(run[0], run[-1] + 1)])
    return ["".join(parts) for parts in product(*choices)]


@given(st.sets(st.tuples(*[st.integers(0, 4)] * 3)))
def test_a_list_of_names_spells_those_names_and_no_others(places):
    names = [f"stage{stage}.{layer}.experts.{expert}.w" for stage, layer, expert in places]
    spelled = [name for label in collapsed_names(names) for name in spelled_by(label)]
    assert sorted(spelled) == sorted(names)
