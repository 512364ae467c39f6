"""Position ids that a merge or a cast has spoiled. torch's own loading says which are wrong."""

import pytest
import torch
from builders import safetensors_file, weights
from invariants import faults, message

import ckptscope

NAME = "text_model.embeddings.position_ids"
FAULT = {("position-ids", "broken-position-ids")}
CLIP = torch.arange(77)[None]
MERGED = CLIP * 0.9 + CLIP * 0.1

# The ids as they should be, and as they are stored.
CASES = {
    "int64": (CLIP, CLIP),
    "float16": (CLIP, CLIP.half()),
    "bfloat16": (CLIP, CLIP.bfloat16()),
    "offset": (CLIP + 2, (CLIP + 2).float()),
    "just above": (CLIP, CLIP + 1e-4),
    "merged": (CLIP, MERGED),
    "merged, flat": (CLIP[0], MERGED[0]),
    "merged, offset": (CLIP + 2, (CLIP + 2) * 0.9 + (CLIP + 2) * 0.1),
    "merged, saved as int64": (CLIP, MERGED.long()),
    "summed": (CLIP, CLIP * 2.0),
    "subtracted": (CLIP, CLIP * 0.0),
    "float8": (CLIP, CLIP.to(torch.float8_e4m3fn)),
    "long bfloat16": (torch.arange(512)[None], torch.arange(512)[None].bfloat16()),
}


def file_with(folder, ids, name=NAME):
    return safetensors_file(folder / "a.safetensors", weights() | {name: ids})


@pytest.mark.parametrize("case", CASES)
def test_it_warns_where_a_loader_gets_other_ids(tmp_path, case):
    expected, stored = CASES[case]
    loaded = torch.empty_like(expected).copy_(stored)
    wanted = set() if torch.equal(loaded, expected) else FAULT
    path = file_with(tmp_path, stored)
    assert faults(path) == wanted
    if stored.is_floating_point():
        assert faults(path, quick=True) == wanted


def test_it_says_what_they_were_and_how_to_reset_them(tmp_path):
    (result,) = ckptscope.check(file_with(tmp_path, MERGED)).checkpoints
    said = message(result.manifest, "broken-position-ids")
    assert "is float32 and no longer 0 to 76" in said
    assert f"spoiled {(MERGED.long() != CLIP).sum()} of its 77 ids" in said
    assert "reset it to torch.arange(0, 77)" in said


@pytest.mark.parametrize("ids", [CLIP / 4, CLIP % 7, CLIP.expand(3, -1) // 2, torch.tensor(5)])
def test_ids_of_another_design_are_left_alone(tmp_path, ids):
    assert not faults(file_with(tmp_path, ids, "rotary.position_ids"))


def test_merged_ids_are_recognised_in_any_module(tmp_path):
    assert faults(file_with(tmp_path, MERGED, "encoder.position_ids")) == FAULT


def test_diff_names_the_side_that_has_them(diff):
    comparison = diff({NAME: CLIP}, {NAME: MERGED})
    assert comparison.cause_codes == ["broken-position-ids"]
    assert comparison.causes[0].startswith(f"in B, {NAME} is float32 and no longer 0 to 76")
    assert diff({NAME: MERGED}, {NAME: CLIP}).causes[0].startswith("in A")


def test_diff_takes_an_exact_cast_for_sound(diff):
    assert "broken-position-ids" not in diff({NAME: CLIP}, {NAME: CLIP.half()}).cause_codes
