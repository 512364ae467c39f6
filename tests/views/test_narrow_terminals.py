"""How tables and lines of facts give way when the terminal is narrow."""

import io

from ckptscope.views.text.screen import Screen
from ckptscope.views.text.table import Column, number, print_table


def terminal(width):
    screen = Screen(io.StringIO())
    screen.width = width
    return screen


def table_of(names, width):
    screen = terminal(width)
    columns = [Column("Tensor"), number("Params")]
    print_table(screen, columns, [(name, "1.0M") for name in names], cut=True)
    return screen.stream.getvalue().splitlines()[1:]


def test_names_that_would_be_shortened_to_one_are_shown_whole():
    blocks = ("residual_blocks", "noise_residuals")
    names = [f"{block}.{conv}.weight_quantized" for block in blocks for conv in ("first", "last")]
    lines = table_of([*names, "post_convolution.weight_quantized"], 32)
    assert lines[:8:2] == names
    assert lines[8:] == ["…weight_quantized           1.0M"]


def test_a_numbered_module_is_no_heading_over_its_own_weight():
    layers = [f"model.encoder.layers.{{0..3}}.{role}.weight" for role in "abcdef"]
    lines = table_of([*layers, "encoder.conv2.weight"], 32)
    assert lines[0] == "model.encoder.layers.{0..3}."
    assert lines[-1].split() == ["encoder.conv2.weight", "1.0M"]


def test_a_line_of_facts_breaks_between_facts():
    screen = terminal(32)
    screen.facts([("Model", "30 layers · vocabulary 49,152 · a fact that is too long for a line")])
    assert screen.stream.getvalue().splitlines() == [
        "Model  30 layers ·",
        "       vocabulary 49,152 · a",
        "       fact that is too long for",
        "       a line",
    ]
