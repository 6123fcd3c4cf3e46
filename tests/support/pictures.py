"""Save the manual's pictures, as `tracekit open` and a report show them. Run `make pictures`."""

import tempfile
from pathlib import Path

import tracekit
from tests.support.environment import ROOT, SAMPLES
from tests.support.landing import followed
from tests.support.perfetto import open_browser
from tests.viewing.test_open import opened

IMAGES = ROOT / "docs/images"
PICTURES = {"slow-request.png": SAMPLES, "connections.png": ROOT / "docs/examples/nagle.pcap"}

if __name__ == "__main__":
    with open_browser() as browser, tempfile.TemporaryDirectory() as folder:
        for name, given in PICTURES.items():
            with followed(browser, opened, given, size=(1500, 900)) as (_, page):
                page.screenshot(path=IMAGES / name)
        tracekit.load(SAMPLES).write(report := Path(folder, "report.html"))
        page = browser.new_page(viewport={"width": 1160, "height": 1030})
        page.goto(report.as_uri())
        page.screenshot(path=IMAGES / "report.png")
