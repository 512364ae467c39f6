"""The report, as people use it: in Chromium and Firefox, by keyboard and by touch."""

import shutil

import browsers
import numpy as np
import pytest
import torch
from browsers import DESKTOP, PHONE, Page
from builders import FIXTURES, export, safetensors_file, torch_file, weights
from models import Speaker, edit_json, edit_tensors
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

import ckptscope

HOSTILE = '</script><img src=x onerror="document.title=1">{{ 7*7 }}'
CHAT = FIXTURES / "chat/base"
NAMES = "#tensors tbody td:first-child"
ROW = "#tensors tbody tr"
TILE = "#treemap > button"


@pytest.fixture(scope="module", params=[browsers.chromium, browsers.firefox])
def page(request):
    with request.param() as driver:
        yield Page(driver)


@pytest.fixture
def visit(page, tmp_path):
    """Opens the report of a target, or of some tensors. Any error or request fails the test."""

    def visit(target, size=DESKTOP, **options):
        if isinstance(target, dict):
            target = safetensors_file(tmp_path / "m.safetensors", target)
        ckptscope.report(target, tmp_path / "page.html", **options)
        page.open(tmp_path / "page.html", size)
        return page

    yield visit
    assert page.value("troubles") == []


def layers(count, roles=("up", "down")):
    generator = torch.Generator().manual_seed(0)
    return {
        f"layers.{layer}.{role}.weight": torch.randn(4, 4, generator=generator)
        for layer in range(count)
        for role in roles
    }


def lettered(count):
    """Return tensors whose names have no digits, so that no two share a row."""
    letters = str.maketrans("0123456789", "abcdefghij")
    return {f"{number}.weight".translate(letters): torch.arange(4.0) for number in range(count)}


def figures(page, title):
    return page.texts(f"#tensors td[data-title='{title}']")


def eventually(page, condition):
    """Wait for what a browser does a moment after the key or the finger is lifted."""
    return WebDriverWait(page.driver, 10, 0.02).until(lambda _: condition())


class TestTheFirstScreen:
    def test_it_has_the_answers(self, visit):
        page = visit(CHAT)
        assert page.text(".verdict") == "PASS"
        assert page.text("#answer").startswith("Loads in transformers")
        assert page.texts("dt")[:3] == ["Architecture", "Model", "Memory"]
        assert page.text("dd") == "LlamaForCausalLM · llama"
        assert page.shows("section[aria-label=Summary]")

    def test_memory_is_for_the_trained_length(self, visit):
        trained = ckptscope.inspect(CHAT).to_json()["checkpoints"][0]["model"]["context_length"]
        assert f"transformers · {trained:,} tokens" in visit(CHAT).texts("dd")

    def test_memory_for_another_context(self, visit):
        assert "transformers · 77 tokens" in visit(CHAT, context=77).texts("dd")

    def test_a_fault_is_named_there(self, visit):
        page = visit(FIXTURES / "broken/nan.safetensors", PHONE)
        assert "has 1 NaN" in page.text("#fault")
        assert page.shows("#fault")
        assert page.text("header p") == page.text("#fault")

    def test_another_files_fault_names_that_file(self, visit, tmp_path):
        model = shutil.copytree(CHAT, tmp_path / "model")
        torch_file(model / "optimizer.pt", {"exp_avg": torch.full((4,), torch.nan)})
        assert "optimizer.pt: exp_avg has 4 NaN" in visit(model).text("#fault")

    def test_a_part_of_a_model_gets_no_figure_for_memory(self, visit):
        assert "Memory" not in visit(CHAT, include=["*layers.1*"]).texts("dt")

    def test_the_prompt_is_shown_as_the_model_reads_it(self, visit, tmp_path):
        model = shutil.copytree(CHAT, tmp_path / "model")
        template = "<s>[INST]  {{ messages[0].content }} [/INST]</s> <a/b>"
        edit_json(model / "tokenizer_config.json", chat_template=template)
        assert visit(model).text("#prompt pre").strip() == "<s>[INST]  Hello! [/INST]</s> <a/b>"

    def test_a_model_with_no_template_has_no_prompt(self, visit):
        assert visit(FIXTURES / "model.safetensors").all("#prompt") == []


class TestTheTable:
    def test_a_number_finds_its_own_layers(self, visit):
        page = visit(layers(30))
        page.press("/", "29")
        assert page.text("#tally") == "2 tensors"
        assert sorted(page.texts(NAMES)) == ["layers.29.down.weight", "layers.29.up.weight"]

    def test_a_filtered_row_is_named_after_what_is_left(self, visit):
        page = visit(layers(30))
        page.press("/", "s.2 up")
        assert page.texts(NAMES) == ["layers.{2,20..29}.up.weight"]
        assert figures(page, "Count") == ["×11"]

    def test_a_filtered_row_keeps_the_zeros_of_its_numbers(self, visit):
        page = visit({f"heads.{number:03}.w": torch.ones(2) for number in range(30)})
        page.press("/", "01")
        assert page.texts(NAMES) == ["heads.{001,010..019}.w"]

    def test_a_row_that_no_ranges_can_name_says_so(self, visit):
        page = visit({f"l.{a}.e.{b}.w": torch.ones(2) for a in range(3) for b in range(3)})
        page.press("/", "2")
        assert page.texts(NAMES) == ["some of l.{0..2}.e.{0..2}.w"]

    def test_a_stored_onnx_name_is_found(self, visit):
        tensors = ckptscope.read_manifest(FIXTURES / "model.onnx").tensors
        renamed = next(tensor for tensor in tensors if tensor.recovered_name)
        page = visit(FIXTURES / "model.onnx")
        page.press("/", renamed.name)
        assert page.texts(NAMES) == [f"{renamed.recovered_name}\nstored as {renamed.name}"]

    def test_a_name_that_the_graph_does_not_prove_says_so(self, visit, tmp_path):
        page = visit(export(Speaker(), torch.ones(1, 3, 8), tmp_path / "speaker.onnx", False))
        uncertain = [text.split()[0] for text in page.texts(NAMES) if "uncertain name" in text]
        assert sorted(uncertain) == ["shared.bias_l0", "shared.weight_hh_l0", "shared.weight_ih_l0"]

    def test_a_search_brings_its_matches_into_view(self, visit):
        page = visit(CHAT, PHONE)
        page.press("/", "1.mlp.up")
        assert page.shows(ROW)

    def test_members_are_in_the_order_of_their_layers(self, visit):
        page = visit(layers(12, ["up"]))
        page.tab_to(f"{ROW} button")
        page.press(Keys.ENTER)
        assert page.texts(NAMES)[1:] == [f"layers.{layer}.up.weight" for layer in range(12)]
        page.press(Keys.SPACE)
        assert len(page.texts(NAMES)) == 1

    def test_sorting(self, visit):
        page = visit({"a": torch.ones(2), "b": torch.ones(9)})
        assert page.texts(NAMES) == ["b", "a"]
        page.tab_to("#tensors th button")
        page.press(Keys.ENTER)
        assert page.texts(NAMES) == ["a", "b"]

    @pytest.mark.parametrize(
        ("value", "shown"), [(1024, "1024"), (65504, "65504"), (0.123449, "0.1234")]
    )
    def test_a_figure_is_rounded_once(self, visit, value, shown):
        assert figures(visit({"w": torch.tensor([0.0, value])}), "Max") == [shown]

    @pytest.mark.parametrize("scheme", ["gptq-4", "bitsandbytes-nf4"])
    def test_a_packed_weight_has_the_figures_of_its_floats(self, visit, scheme):
        folder = FIXTURES / "quantized" / scheme
        decoded = np.load(folder / "expected.npy")
        assert figures(visit(folder), "Max")[0] == f"{decoded.max():.4g}"

    def test_packed_weights_can_be_chosen_by_their_stored_names(self, visit):
        page = visit(FIXTURES / "quantized/gptq-4", include=["*.qweight"])
        assert [bool(text) for text in figures(page, "Max")] == [True]

    def test_rows_count_their_nans(self, visit):
        tensors = layers(3, ["up"])
        tensors["layers.0.up.weight"][0] = torch.nan
        tensors["layers.2.up.weight"][0, 0] = torch.nan
        page = visit(tensors)
        page.tap(f"{ROW} button")
        assert eventually(page, lambda: figures(page, "NaN") == ["5", "4", "0", "1"])

    def test_showing_more_leaves_the_rows_that_are_there(self, visit):
        page = visit(lettered(150), quick=True)
        before = page.all(ROW)
        assert page.text("#more") == "Show more (100 of 150 are shown)"
        page.one("#more").send_keys(Keys.ENTER)
        after = page.all(ROW)
        assert after[:100] == before
        assert len(after) == 150
        assert page.focused == after[100]


class TestLinks:
    def test_every_section_can_be_reached_from_the_top(self, visit):
        page = visit(CHAT)
        sections = [f"#{section.get_attribute('id')}" for section in page.all("section[id]")]
        assert [link.get_dom_attribute("href") for link in page.all("nav a")] == sections

    def test_a_finding_leads_to_its_rows_and_back(self, visit):
        page = visit(FIXTURES / "broken/nan.safetensors")
        page.tab_to("#check [data-finding] button")
        page.press(Keys.ENTER)
        assert page.texts(NAMES) == ["backbone.layers.3.mlp.2.weight✗ non-finite"]
        assert page.shows(ROW)
        page.tab_to(f"{ROW} .mark")
        page.press(Keys.ENTER)
        assert eventually(page, lambda: page.shows("#check [data-finding]"))

    def test_a_finding_that_earlier_saves_share_leads_to_its_rows(self, visit, tmp_path):
        for folder in ("run", "run/checkpoint-1"):
            save = shutil.copytree(CHAT, tmp_path / folder)
            edit_tensors(
                save / "model.safetensors", lambda own: own["model.norm.weight"].fill_(torch.nan)
            )
        page = visit(tmp_path / "run")
        assert len(page.all("#check .item .red")) == 1
        assert page.texts("#check [data-finding] button") == ["Show 1 tensor"]

    def test_a_row_leads_to_its_histogram_and_back(self, visit):
        page = visit(lettered(40))
        name = page.texts(NAMES)[-1]
        page.one(f"{ROW}:last-child .link").send_keys(Keys.ENTER)
        assert page.text("figure:focus figcaption") == name
        assert page.shows("figure:focus")
        page.press(Keys.TAB, Keys.ENTER)
        assert page.texts(NAMES) == [name]


class TestTheTreemap:
    def test_the_keyboard_zooms_in_and_out(self, visit):
        page = visit(FIXTURES / "llm", quick=True)
        outermost = page.texts(f"{TILE} b")
        page.tab_to(TILE)
        page.press(Keys.ENTER)
        assert page.text(f"{TILE} b") == "mlp"
        page.press(Keys.SPACE)
        assert "up_proj.weight" in page.texts(f"{TILE} b")
        page.press(Keys.ESCAPE, Keys.ESCAPE)
        assert page.texts(f"{TILE} b") == outermost

    def test_the_keyboard_can_leave_it(self, visit):
        page = visit(FIXTURES / "llm")
        page.tab_to(TILE)
        start = page.value("scrollY")
        page.press(Keys.PAGE_DOWN)
        assert eventually(page, lambda: page.value("scrollY") > start)
        page.tab_to("#search")

    def test_a_single_tensors_tile_lists_it_once_and_scrolls_there(self, visit):
        page = visit({"embedding": torch.ones(90), **layers(2)}, PHONE)
        page.tap(f"{TILE}[title^=embedding]")
        assert eventually(page, lambda: page.texts(NAMES) == ["embedding"])
        assert page.shows(ROW)

    def test_a_name_that_is_a_prefix_of_others_has_a_tile(self, visit):
        page = visit({"fc": torch.ones(30), "fc.scale": torch.ones(20), "fc.shift": torch.ones(10)})
        assert page.texts(f"{TILE} b") == ["fc", "scale", "shift"]

    def test_what_all_names_start_with_is_said_once(self, visit):
        page = visit(layers(3))
        assert page.text("#trail") == "layers.{0..2}"
        assert sorted(page.texts(f"{TILE} b")) == ["down.weight", "up.weight"]

    def test_parameters_inside_the_optimizer_zoom_out(self, visit, tmp_path):
        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        save = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        page = visit(torch_file(tmp_path / "save.pt", save), all=True)
        page.one("[data-measure=bytes]").click()
        page.one(f"{TILE}[title^=optimizer]").click()
        page.one("[data-measure=parameters]").click()
        assert page.texts(f"{TILE} b") == ["model.weight", "model.bias"]


class TestTheCharts:
    def test_no_two_share_a_caption(self, visit):
        role = "layers.{}.a_role_with_a_very_long_name.and_another_level.weight"
        tensors = {
            f"{stack}.{role.format(layer)}": torch.arange(4.0)
            for stack in ("encoder", "decoder")
            for layer in range(3)
        }
        page = visit(tensors, PHONE)
        assert len(set(page.texts("#histograms figcaption"))) == 2
        assert len(set(page.texts("#spreads figcaption"))) == 2

    def test_they_say_how_many_more_there_are(self, visit):
        page = visit(lettered(30), PHONE)
        assert page.text("#more-histograms") == "Show more (24 of 30 are shown)"
        page.tap("#more-histograms")
        assert eventually(page, lambda: len(page.all("#histograms svg")) == 30)

    def test_an_axis_has_the_whole_of_its_figures(self, visit):
        page = visit({"w": torch.tensor([-1.234e-30, 5.678e30])}, PHONE)
        assert page.texts(".axis span") == ["-1.234e-30", "5.678e+30"]
        page.value("document.querySelector('figure').scrollIntoView()")
        assert page.shows(".axis span:last-child")


class TestOnAPhone:
    def test_a_row_shows_its_whole_name_and_shape(self, visit):
        name = "model.diffusion_model.input_blocks.transformer_blocks.attention.to_out.weight"
        page = visit({name: torch.ones(1280, 12, 3, 3)}, PHONE)
        page.value("document.querySelector('#tensors').scrollIntoView()")
        assert page.shows(NAMES)
        assert page.shows("#tensors td[data-title=Shape]")
        assert figures(page, "Shape") == ["1280 × 12 × 3 × 3"]

    def test_a_comparison_fits(self, visit):
        page = visit(FIXTURES / "finetuned.ckpt", PHONE, against=FIXTURES / "model.safetensors")
        assert "different" in page.text("#comparison")
        assert page.all(".heat td")
        assert page.value("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
@pytest.mark.parametrize(
    ("target", "against"),
    [("chat/base", None), ("broken/nan.safetensors", "finetuned.ckpt"), ("llm.gguf", "llm")],
)
def test_axe_finds_no_barrier(visit, target, against, size):
    page = visit(FIXTURES / target, size, against=against and FIXTURES / against)
    page.one(f"{ROW} [aria-expanded]").send_keys(Keys.ENTER)
    assert page.barriers() == []


def test_text_from_a_checkpoint_stays_text(visit, tmp_path):
    tensors = {HOSTILE: torch.full((2,), torch.nan), "__proto__": torch.ones(2), **weights()}
    page = visit(safetensors_file(tmp_path / "m.safetensors", tensors, {HOSTILE: HOSTILE}))
    assert page.all("img") == []
    assert all(HOSTILE in page.text(part) for part in ("#check", "#tensors", "#metadata"))
