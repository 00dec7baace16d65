"""The Chromium on PATH, kept from the network."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from keylane.agents.browser.chromium import FLAGS


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "These tests need Chromium on PATH. On Debian: apt-get install chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()
