"""Headless Chromium, in a network namespace that has only loopback."""

import os
import shutil

import pytest

from tests.shared_data import unavailable


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    from tests.rigs.netns import loopback_only

    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        unavailable("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "window-size=1280,1000", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with loopback_only(), webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def find(browser, selector):
    return browser.find_element("css selector", selector)


def count(browser, selector):
    return browser.execute_script("return document.querySelectorAll(arguments[0]).length", selector)


def shows(browser, selector, text):
    from selenium.common.exceptions import StaleElementReferenceException
    from selenium.webdriver.support.wait import WebDriverWait

    # The page may replace the element between finding it and reading it.
    wait = WebDriverWait(browser, 60, 0.05, ignored_exceptions=[StaleElementReferenceException])
    return wait.until(lambda _: text in find(browser, selector).text)


def points(browser, env, measure):
    return browser.find_elements("css selector", f"[data-env={env}] [data-measure={measure}] .point")


def values(browser, env, measure):
    return [point.get_attribute("aria-label").rpartition(": ")[2] for point in points(browser, env, measure)]
