"""Drives Chromium and Firefox with real key presses and taps, through WebDriver."""

import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.common.by import By

DESKTOP = (1280, 800)
PHONE = (360, 700)

# Runs before the page's own script. A request would break the page's policy.
_RECORD_TROUBLES = """() => {
  window.troubles = [];
  addEventListener("error", (event) => troubles.push(event.message));
  addEventListener("securitypolicyviolation", (event) => troubles.push(event.violatedDirective));
}"""
_IS_IN_VIEW = """
  const { top, bottom, left, right } = arguments[0].getBoundingClientRect();
  return top > -1 && bottom <= innerHeight && left > -1 && right <= innerWidth;
"""
_RUN_AXE = """
  const results = await axe.run();
  return results.violations.flatMap(({ id, nodes }) => nodes.map(({ html }) => `${id}: ${html}`));
"""


def _program(name):
    return shutil.which(name) or pytest.skip(f"there is no `{name}` on PATH")


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = _program("chromium")
    options.add_argument("--headless")
    options.add_argument("--disable-background-networking")
    options.add_argument("--disable-component-update")
    options.add_argument("--disable-smooth-scrolling")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # as which it won't start otherwise
        options.add_argument("--no-sandbox")
    options.enable_bidi = True
    return webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))


def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = _program("firefox")
    options.add_argument("--headless")
    options.set_preference("general.smoothScroll", False)
    # Dark, so that between the two browsers both sets of colours are checked.
    options.set_preference("layout.css.prefers-color-scheme.content-override", 0)
    options.enable_bidi = True
    return webdriver.Firefox(options, webdriver.FirefoxService(_program("geckodriver")))


class Page:
    """A browser's one tab. Elements are given by CSS selectors."""

    def __init__(self, driver):
        self.driver = driver
        driver.script.pin(_RECORD_TROUBLES)

    def open(self, path, size):
        width, height = size
        self.driver.browsing_context.set_viewport(
            context=self.driver.current_window_handle, viewport={"width": width, "height": height}
        )
        self.driver.get(path.as_uri())

    def value(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((one) => one.innerText)"
        return self.driver.execute_script(script, selector)

    def text(self, selector):
        return self.texts(selector)[0]

    @property
    def focused(self):
        return self.driver.switch_to.active_element

    def press(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def tab_to(self, selector):
        """Press Tab until an element has the focus, and fail if the keyboard can't reach it."""
        wanted = self.one(selector)
        passed = []
        while (focused := self.focused) != wanted:
            assert passed.count(focused) < 2, f"Tab never reaches {selector}"
            passed.append(focused)
            self.press(webdriver.Keys.TAB)

    def tap(self, selector):
        target = self.one(selector)
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", target)
        actions = ActionBuilder(self.driver, mouse=PointerInput("touch", "finger"), duration=0)
        actions.pointer_action.move_to(target).pointer_down().pointer_up()
        actions.perform()

    def shows(self, selector):
        """Return whether all of an element is on the screen."""
        return self.driver.execute_script(_IS_IN_VIEW, self.one(selector))

    def barriers(self):
        """Return each place where axe finds that the page shuts someone out."""
        if not os.environ.get("CKPTSCOPE_AXE"):
            pytest.skip("CKPTSCOPE_AXE is not set")
        self.driver.execute_script(Path(os.environ["CKPTSCOPE_AXE"]).read_text("utf-8"))
        return self.driver.execute_script(f"return (async () => {{{_RUN_AXE}}})()")
