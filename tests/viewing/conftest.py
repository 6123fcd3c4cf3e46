import os

import pytest

from tests.support.environment import package, peer
from tests.support.perfetto import CHROMIUM_FLAGS


@pytest.fixture(scope="module")
def browser():
    """A Chromium that can resolve no name, and so reaches only 127.0.0.1."""
    package("playwright")
    from playwright.sync_api import sync_playwright

    chromium = peer("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=CHROMIUM_FLAGS, chromium_sandbox=os.geteuid() != 0
        )
