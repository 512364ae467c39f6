"""A map that is written has few rules, and they give no name a wrong new one."""

import pytest

from ckptscope.userfiles.map_steps import parse_step
from ckptscope.userfiles.map_writing import can_write, map_text
from ckptscope.userfiles.renames import Link


def rules_for(renames, others=()):
    links = [Link((old,), (new,)) for old, new in renames.items()]
    return map_text(links, others, comments=[], suffix=".map").splitlines()


def test_layers_share_a_rule():
    assert rules_for({"a.0.w": "b.0.w", "a.1.w": "b.1.w"}) == ["a.{i}.w -> b.{i}.w"]


def test_a_single_rename_gets_no_wildcard():
    assert rules_for({"a.0.w": "b.0.w"}) == ["a.0.w -> b.0.w"]


def test_no_rule_touches_a_name_that_must_stay():
    rules = rules_for({"a.0.w": "b.0.w", "a.1.w": "b.1.w"}, others=["a.2.w"])
    assert rules == ["a.0.w -> b.0.w", "a.1.w -> b.1.w"]


def test_a_rule_that_a_later_one_covers_is_dropped():
    # The first pair is lined up at the wrong `b`, so it gets a rule of its own at first.
    assert rules_for({"a.b": "b.b", "a.x": "b.x", "a.y": "b.y"}) == ["a.* -> b.*"]


def test_a_name_with_equal_numbers_follows_one_with_distinct_numbers():
    rules = rules_for({"0.0.0.w": "0.x.0.0", "0.1.1.w": "1.x.0.1"})
    assert rules == ["0.{i}.{i}.w -> {i}.x.0.{i}"]


@pytest.mark.parametrize("name", ["", "a*", "a{b}", "a|b", "a->b", "#a", "a #b", "'a", "a\tb"])
def test_a_name_that_would_read_back_as_another_is_not_written(name):
    assert not can_write(Link((name,), ("b",)))


def test_a_comma_is_written_only_without_steps():
    assert can_write(Link(("a,b",), ("c",)))
    assert not can_write(Link(("a,b",), ("c",), (parse_step("transpose", "here"),)))
