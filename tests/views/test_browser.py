import asyncio
import re
import shutil
import threading

import pytest
import torch
from builders import FIXTURES, safetensors_file, torch_file, weights
from models import edit_tensors

import ckptscope
from ckptscope.commands.browse import Explorer
from ckptscope.views.browser.app import _SETTLING_SECONDS, Browser
from ckptscope.views.browser.pictures import HeatMap
from ckptscope.views.browser.values import ValueGrid


def browse(target, script, against=None, size=(80, 24)):
    """Runs `script(app, press)`, where `press` also waits for what the keys started."""

    async def main():
        with ckptscope.open(target) as checkpoint:
            app = Browser(Explorer(checkpoint, checkpoint.location, against, {}))
            timers = watch_timers(app)
            async with app.run_test(size=size) as pilot:

                async def press(*keys, wait=True):
                    await pilot.press(*keys)
                    await pilot.pause()
                    async with asyncio.timeout(60):
                        while timers or (wait and app.background.shares_done):
                            await pilot.pause(0.05)
                    await pilot.pause()

                await script(app, press, pilot)

    asyncio.run(main())


def watch_timers(app):
    """A list of the callbacks that are set to run and have not yet."""
    pending, set_timer = [], app.set_timer

    def set_watched_timer(delay, callback, **options):
        if delay != _SETTLING_SECONDS:  # Textual's own, which it may stop before they run
            return set_timer(delay, callback, **options)
        pending.append(callback)
        return set_timer(delay, lambda: (callback(), pending.remove(callback)))

    app.set_timer = set_watched_timer
    return pending


def screen_text(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


def test_the_first_screen_is_folded_and_shows_the_keys():
    async def script(app, press, pilot):
        await press()
        text = screen_text(app)
        assert re.search(r"\{0\.\.\d\} ×\d .*█.*%", text)
        assert all(word in text for word in ("Search", "Sort", "Copy", "Quit", "PASS"))

    browse(FIXTURES / "tuning/base", script)


def test_search_and_copy():
    async def script(app, press, pilot):
        await press("slash", *"1.mlp.up")
        await press("enter", "y")
        assert app.clipboard == "model.layers.1.mlp.up_proj.weight"
        await press("escape")
        assert "embed_tokens" in screen_text(app)

    browse(FIXTURES / "llm", script)


def test_sorting_vim_keys_and_the_mouse(tmp_path):
    async def script(app, press, pilot):
        await press("j")
        assert app.chosen.name == "a"
        await press("s")
        assert app.chosen.name == "a"
        await pilot.click("NameTree", offset=(4, 1))
        await press()
        assert app.screen.query(ValueGrid)

    browse(
        safetensors_file(tmp_path / "m.safetensors", {"a": torch.ones(2), "b": torch.ones(9)}),
        script,
    )


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_values_statistics_and_heat_map(tmp_path, monkeypatch, no_colour):
    monkeypatch.setenv("NO_COLOR", no_colour) if no_colour else monkeypatch.delenv(
        "NO_COLOR", False
    )

    async def script(app, press, pilot):
        await press()
        assert "mean 3e+04" in screen_text(app)
        await press("enter")
        await press("j", "l", "l")
        assert "[1, 0, 2] = 202.0" in screen_text(app)
        await press("G")
        assert "[299, 19, 9] = 59999.0" in screen_text(app)
        assert ("█" if no_colour else "▀") in app.screen.query_one(HeatMap).render().plain

    browse(
        safetensors_file(
            tmp_path / "m.safetensors", {"w": torch.arange(60_000.0).reshape(300, 20, 10)}
        ),
        script,
    )


def test_the_values_scroll_to_keep_the_cursor_in_view(tmp_path):
    async def script(app, press, pilot):
        await press()
        await press("enter")
        await press("G")
        assert re.search(r"^ *99 .* 9999\b", screen_text(app), re.MULTILINE)

    values = torch.arange(10_000).reshape(100, 100)
    browse(safetensors_file(tmp_path / "m.safetensors", {"w": values}), script)


def test_a_ggufs_values_are_dequantized():
    async def script(app, press, pilot):
        await press("slash", *"blk.0.ffn_up")
        await press("enter", "enter")
        assert (
            app.screen.query_one(ValueGrid).numbers[0, 1]
            == app.explorer.checkpoint["blk.0.ffn_up.weight"][0, 1]
        )

    browse(FIXTURES / "pairs/llama/Q4_K_M.gguf", script)


def test_findings_and_differences_are_marked(tmp_path):
    base, changed = weights(), weights()
    changed["embed.weight"][0, 0], changed["layers.1.fc.weight"] = (
        torch.nan,
        1.5 * base["layers.1.fc.weight"],
    )

    async def script(app, press, pilot):
        await press()
        assert re.search(r"embed\.weight ! ✗ non-finite", screen_text(app))
        assert "░ 0.5" in screen_text(app)
        await press("c")
        assert "FAIL" in screen_text(app)

    browse(
        torch_file(tmp_path / "b.pt", {"state_dict": changed}),
        script,
        torch_file(tmp_path / "a.pt", base),
        (120, 40),
    )


def test_keys_answer_while_values_load(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(Explorer, "profile", lambda *_: release.wait(30))

    async def script(app, press, pilot):
        await press("slash", *"embed", wait=False)
        await press("enter", wait=False)
        assert "profiling" in screen_text(app)
        await press("escape", "escape", wait=False)
        assert "profiling" not in screen_text(app)
        release.set()

    browse(FIXTURES / "llm", script)


def test_names_stay_text(tmp_path):
    async def script(app, press, pilot):
        await press("y")
        assert "[red]x\\x1b[/]" in screen_text(app)

    browse(safetensors_file(tmp_path / "m.safetensors", {"[red]x\x1b[/]": torch.ones(2)}), script)


def test_no_terminal(run):
    outcome = run("browse", FIXTURES / "llm")
    assert outcome.code == 2
    assert "needs a terminal" in outcome.err


def test_rows_have_shapes():
    async def script(app, press, pilot):
        await press()
        assert re.search(r"up_proj\.weight +\d+ × \d+ ", screen_text(app))

    browse(FIXTURES / "tuning/base", script)


def test_a_branch_has_the_error_of_its_parameters_and_not_of_a_counter(tmp_path):
    def saved(name, weight, bias, count):
        state = {"weight": torch.full((4,), weight), "bias": torch.full((4,), bias)}
        state |= {
            "running_mean": torch.full((4,), count / 2),
            "num_batches_tracked": torch.tensor(count),
        }
        state = {f"bn.{key}": value for key, value in state.items()}
        return torch_file(tmp_path / name, state | {"head.weight": torch.ones(2)})

    async def script(app, press, pilot):
        await press()
        text = screen_text(app)
        assert re.search(r"bn . 0\.2 ", text)  # √(0.6² + 0.8²) over √(3² + 4²)
        assert re.search(r"num_batches_tracked differs", text)

    browse(saved("b.pt", 3.6, 4.8, 50), script, against=saved("a.pt", 3.0, 4.0, 1))


@pytest.mark.parametrize(
    ("before", "text"),
    [
        ({"w": torch.zeros(4)}, "was all zeros"),
        ({"w": torch.ones(2, 3)}, "was 2 × 3"),
        ({"w": torch.full((4,), torch.nan)}, "had NaN or Inf"),
        ({}, "has no partner"),
    ],
)
def test_a_change_that_has_no_figure_has_a_reason(tmp_path, before, text):
    same = {"b": torch.ones(1)}
    a = torch_file(tmp_path / "a.pt", same | before)

    async def script(app, press, pilot):
        await press()
        assert f"Against {text}" in screen_text(app)

    browse(torch_file(tmp_path / "b.pt", same | {"w": torch.ones(4)}), script, against=a)


def test_a_long_branch_starts_with_its_faults_and_then_counts_up(tmp_path):
    state = {f"experts.{number}.w": torch.ones(2) for number in range(600)}
    state["experts.599.w"][0] = torch.nan

    async def script(app, press, pilot):
        await press()
        await press("right")
        listed = re.findall(r"experts\.(\d+)\.w", screen_text(app))
        assert listed[:4] == ["599", "0", "1", "2"]

    browse(safetensors_file(tmp_path / "m.safetensors", state), script)


def test_a_long_branch_names_its_one_change_and_lists_it_first(tmp_path):
    state = {f"experts.{number}.w": torch.ones(2) for number in range(600)}
    a = safetensors_file(tmp_path / "a.safetensors", state)
    state["experts.599.w"] *= torch.nan

    async def script(app, press, pilot):
        await press()
        assert "Against experts.599.w: has NaN or Inf" in screen_text(app)

    browse(safetensors_file(tmp_path / "b.safetensors", state), script, against=a)
    state["experts.599.w"] = torch.full((2,), 2.0)

    async def script(app, press, pilot):
        await press()
        await press("right")
        assert re.findall(r"experts\.(\d+)\.w", screen_text(app))[:2] == ["599", "0"]

    browse(safetensors_file(tmp_path / "c.safetensors", state), script, against=a)


def test_a_row_that_is_cut_keeps_its_layer_and_its_expert(tmp_path):
    name = "model.language_model.layers.{}.block_sparse_moe.experts.7.up_proj.weight"
    state = {name.format(layer): torch.ones(2) for layer in (3, 11)}

    async def script(app, press, pilot):
        await press()
        await press("right")
        assert re.findall(r"…(\d+)\.…\S*7\.up_proj", screen_text(app)) == ["3", "11"]

    browse(safetensors_file(tmp_path / "m.safetensors", state), script, size=(60, 24))


def test_a_quantized_weights_finding_marks_the_row_of_its_codes(tmp_path):
    folder = shutil.copytree(FIXTURES / "quantized/gptq-4", tmp_path / "gptq")
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors["fc.scales"].fill_(3e38))

    async def script(app, press, pilot):
        await press()
        assert re.search(r"qweight ✗ non-finite", screen_text(app))

    browse(folder, script)
