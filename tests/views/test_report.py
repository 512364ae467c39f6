"""The report, in a real browser."""

import re
import shutil

import pytest
import torch
from builders import FIXTURES, safetensors_file, weights, write
from playwright.sync_api import sync_playwright

import ckptscope

HOSTILE = '</script><img src=x onerror="document.title=1">{{ 7*7 }}'


@pytest.fixture(scope="module")
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("there is no `chromium` on PATH to open the report in")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(chromium, tmp_path):
    """Opens a target's report. Any error or request fails the test."""
    troubles, page = [], chromium.new_page()
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: troubles.append(message.text))
    page.on(
        "request", lambda request: request.url.endswith("page.html") or troubles.append(request.url)
    )

    def visit(target, **options):
        ckptscope.report(target, tmp_path / "page.html", **options)
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield visit
    page.close()
    assert troubles == []


def names(page):
    return page.locator("#tensors tbody td:first-child").all_inner_texts()


def test_the_summary_and_the_charts(visit):
    page = visit(FIXTURES / "tuning/base")
    assert page.inner_text(".verdict") == "PASS"
    assert page.locator("#histograms svg").count() > 5
    assert page.locator("#spreads polyline").count() > 5
    assert "LlamaForCausalLM" in page.inner_text("#settings")


def test_the_table_by_keyboard(visit):
    page = visit(FIXTURES / "tuning/base")
    page.keyboard.press("/")
    page.keyboard.type("up_proj")
    assert len(names(page)) == 1
    page.focus("#tensors tbody button")
    page.keyboard.press("Enter")
    assert "model.layers.1.mlp.up_proj.weight" in names(page)


def test_sorting(visit, tmp_path):
    page = visit(
        safetensors_file(tmp_path / "m.safetensors", {"a": torch.ones(2), "b": torch.ones(9)})
    )
    assert names(page) == ["b", "a"]
    page.click("#tensors th >> text=Tensor")
    assert names(page) == ["a", "b"]


def test_the_treemap_zooms(visit):
    page = visit(FIXTURES / "llm", quick=True)
    page.click("#treemap button >> nth=0")
    assert "mlp" in page.inner_text("#treemap button >> nth=0")
    page.keyboard.press("Escape")
    page.click("text=Bytes")
    assert re.search(r"layers.*KiB", page.get_attribute("#treemap button >> nth=0", "title"))


def test_a_comparison_on_a_phone(visit):
    page = visit(FIXTURES / "finetuned.ckpt", against=FIXTURES / "model.safetensors")
    page.set_viewport_size({"width": 360, "height": 700})
    assert "different" in page.inner_text("#comparison")
    assert page.locator(".heat td").count()
    page.wait_for_function("document.documentElement.scrollWidth <= 360")


def test_text_from_a_checkpoint_stays_text(visit, tmp_path):
    tensors = {HOSTILE: torch.full((2,), torch.nan), "__proto__": torch.ones(2)}
    page = visit(safetensors_file(tmp_path / "m.safetensors", tensors, {HOSTILE: HOSTILE}))
    assert page.locator("img").count() == 0
    assert all(HOSTILE in page.inner_text(part) for part in ("#check", "#tensors", "#metadata"))


def test_no_local_path_and_no_secret(tmp_path, server):
    metadata = {
        "data": "/cluster/alice/set.csv",
        "log": "see /home/alice/log.txt",
        "line": "--data /fsx/alice/set /home/alice",
        "from": "https://h/x?token=alice",
    }
    local = safetensors_file(tmp_path / "alice's files/new/model.safetensors", weights(), metadata)
    safetensors_file(server.root / "old.safetensors", weights(seed=1))
    ckptscope.report(
        local, tmp_path / "page.html", against=f"{server.url}/old.safetensors?signature=alice"
    )
    text = (tmp_path / "page.html").read_text("utf-8")
    assert "new/model.safetensors" in text
    assert not re.search(f"alice|{tmp_path}", text)


def test_quick_reads_no_values(tmp_path, bytes_read):
    ckptscope.report(
        safetensors_file(tmp_path / "m.safetensors", {"w": torch.ones(1000, 1000)}),
        tmp_path / "page.html",
        quick=True,
    )
    assert sum(bytes_read) < 1_000_000


def test_nothing_is_overwritten_unasked(tmp_path, run):
    page = write(tmp_path / "page.html", "mine")
    assert run("report", FIXTURES / "tuning/base", "-o", page).code == 2
    assert page.read_text() == "mine"
    assert run("report", FIXTURES / "tuning/base", "-o", page, "--force").code == 0
