"""Tables, heat maps and findings, as a terminal, a pipe and Markdown lay them out."""

import io
from functools import partial
from math import inf

import pytest
import torch
from builders import safetensors_file, torch_file

import ckptscope
from ckptscope.core.findings import finding
from ckptscope.model.heat import EQUAL, HeatScale
from ckptscope.views.results import as_text
from ckptscope.views.text.cells import percent
from ckptscope.views.text.findings import print_findings
from ckptscope.views.text.heat import print_grid
from ckptscope.views.text.screen import Screen
from ckptscope.views.text.table import Column, number, print_table


def printed(view, *arguments, width=None):
    screen = Screen(io.StringIO())
    screen.width = width
    view(screen, *arguments)
    return screen.stream.getvalue().splitlines()


def test_a_table_leaves_out_an_empty_column():
    columns = [Column("Name"), Column("Empty"), number("Count")]
    assert printed(print_table, columns, [("a", "", "7")]) == ["Name  Count", "a         7"]


def test_a_narrow_table_drops_its_most_optional_column_first():
    columns = [Column("Name"), Column("Kept", optional=1), Column("Dropped", optional=2)]
    header, _ = printed(print_table, columns, [("n" * 20, "1", "2")], width=30)
    assert header.split() == ["Name", "Kept"]


def test_a_narrow_table_makes_headings_of_layers():
    rows = [(f"model.decoder.layers.0.{role}.weight", "1") for role in ("up", "down")]
    lines = printed(print_table, [Column("Name"), number("N")], rows, width=28)
    assert lines[1:] == ["model.decoder.layers.0.", "  up.weight    1", "  down.weight  1"]


def test_a_heat_map_tells_equal_from_unmeasurable():
    rows = {"up": {0: EQUAL, 1: inf, 2: 0.5}}
    lines = printed(print_grid, "x", [0, 1, 2], rows, HeatScale.over([0.5]))
    assert lines[1] == "up  ·· !! ░░"


def test_a_heat_map_wider_than_the_terminal_loses_no_column():
    rows = {"up": dict.fromkeys(range(100), 0.5)}
    lines = printed(print_grid, "x", range(100), rows, HeatScale.over([0.5]), width=40)
    assert sum(line.count("░") for line in lines if line.startswith("up")) == 100


def test_a_run_of_findings_gives_each_remedy_once():
    findings = [finding("truncated", "cut", hint) for hint in ("first", "first", "second")]
    hints = [line for line in printed(print_findings, findings) if "hint" in line]
    assert hints == ["  hint: first", "  hint: second"]


def test_a_flood_of_findings_is_counted():
    lines = printed(print_findings, [finding("truncated", f"cut {n}") for n in range(13)])
    assert "error: 3 more like these; --json lists them all" in lines


@pytest.mark.parametrize(("share", "text"), [(0, "0%"), (0.0001, "<1%"), (0.5, "50%")])
def test_only_nothing_is_zero_percent(share, text):
    assert percent(share) == text


def test_a_stream_that_is_not_utf8_gets_ascii():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", newline="", write_through=True)
    Screen(stream).line("└── 3 × 4")
    assert stream.buffer.getvalue() == b"`-- 3 x 4\n"


def test_a_long_history_counts_the_saves_that_it_leaves_out(tmp_path):
    for step in range(45):
        state = {"model": {"w": torch.full((2, 2), 1 + step / 100)}, "step": step}
        torch_file(tmp_path / f"step-{step}.pt", state)
    history = ckptscope.history(tmp_path, quick=True)
    gaps = [line.split()[1] for line in str(history).splitlines() if line.startswith("…")]
    assert sum(map(int, gaps)) == 45 - len(history.abridged) > 0


def test_a_group_has_the_remark_that_all_its_members_have(tmp_path):
    shared = torch.ones(2, 2)
    state = {"first": shared, "layers.0.w": shared, "layers.1.w": shared}
    listing = ckptscope.manifest(torch_file(tmp_path / "a.pt", state), collapse=True)
    assert "same tensor as first" in str(listing)


def test_a_group_whose_members_have_different_remarks_has_none(tmp_path):
    a, b = torch.ones(2, 2), torch.ones(2, 2)
    state = {"a": a, "b": b, "layers.0.w": a, "layers.1.w": b}
    listing = ckptscope.manifest(torch_file(tmp_path / "a.pt", state), collapse=True)
    assert "same tensor" not in str(listing)


def test_markdown_counts_the_rows_that_it_leaves_out(tmp_path):
    tensors = {f"w{index}": torch.ones(1) for index in range(203)}
    listing = ckptscope.manifest(safetensors_file(tmp_path / "a.safetensors", tensors))
    assert "| 3 more rows |" in listing.to_markdown()


def test_a_name_cannot_end_its_code_block(tmp_path):
    path = safetensors_file(tmp_path / "a.safetensors", {"```": torch.ones(1)})
    tree = ckptscope.tree(path, node="```")
    assert tree.to_markdown().startswith("````text\n")


def test_csv_disarms_a_formula_after_spaces(tmp_path, run):
    path = safetensors_file(tmp_path / "a.safetensors", {" =1+1": torch.ones(1)})
    assert ",' =1+1," in run("manifest", path, "--csv").out


def test_a_column_that_is_empty_until_late_in_a_long_table_is_kept():
    rows = [(f"w{index}", "") for index in range(3000)] + [("last", "7")]
    lines = printed(print_table, [Column("Name"), number("NaN")], rows)
    assert (lines[0].split(), lines[-1].split()) == (["Name", "NaN"], ["last", "7"])


def test_history_shortens_a_name_to_its_layer_and_whole_words(tmp_path):
    name = "model.language_model.layers.12.cross_attention.output_projection.weight"
    for step in range(3):
        state = {"model": {name: torch.full((2, 2), 1 + step / 100)}, "step": step}
        torch_file(tmp_path / f"step-{step}.pt", state)
    assert " …12.…attention.output_projection.weight " in as_text(ckptscope.history(tmp_path), 66)


def cut_rows(names, width):
    columns = [Column("Tensor"), number("Params")]
    rows = [(name, "1.0M") for name in names]
    return printed(partial(print_table, cut=True), columns, rows, width=width)[1:]


def test_names_that_would_be_shortened_to_one_are_shown_whole():
    blocks = ("residual_blocks", "noise_residuals")
    names = [f"{block}.{conv}.weight_quantized" for block in blocks for conv in ("first", "last")]
    lines = cut_rows([*names, "post_convolution.weight_quantized"], 32)
    assert lines[:8:2] == names
    assert lines[8:] == ["…weight_quantized           1.0M"]


def test_a_numbered_module_is_no_heading_over_its_own_weight():
    layers = [f"model.encoder.layers.{{0..3}}.{role}.weight" for role in "abcdef"]
    lines = cut_rows([*layers, "encoder.conv2.weight"], 32)
    assert lines[0] == "model.encoder.layers.{0..3}."
    assert lines[-1].split() == ["encoder.conv2.weight", "1.0M"]


def test_a_line_of_facts_breaks_between_facts():
    facts = [("Model", "30 layers · vocabulary 49,152 · a fact that is too long for a line")]
    assert printed(Screen.facts, facts, width=32) == [
        "Model  30 layers ·",
        "       vocabulary 49,152 · a",
        "       fact that is too long for",
        "       a line",
    ]


def test_a_shortened_name_stays_indented_under_its_heading():
    names = [f"layers.0.gated_self_attention.{role}.weight" for role in ("up", "down", "gate")]
    assert cut_rows(names, 32)[:2] == ["layers.0.", "  …up.weight                1.0M"]


def test_a_legend_that_is_too_wide_breaks_between_its_entries():
    rows = {"fc": {0: 0.01, 1: 0.3, 2: inf}}
    lines = printed(print_grid, "layer", [0, 1, 2], rows, HeatScale(0.01, 0.3), width=70)
    assert (lines[-3], lines[-1]) == ("· equal", "! not measurable")
