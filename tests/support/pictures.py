"""Save the manual's pictures of Perfetto, as `tracekit open` shows them. Run `make pictures`."""

from tests.support.environment import ROOT, SAMPLES
from tests.support.landing import followed
from tests.support.perfetto import open_browser
from tests.viewing.test_open import opened

PICTURES = {"slow-request.png": SAMPLES, "connections.png": ROOT / "docs/examples/nagle.pcap"}

if __name__ == "__main__":
    with open_browser() as browser:
        for name, given in PICTURES.items():
            with followed(browser, opened, given, size=(1500, 900)) as (_, page):
                page.screenshot(path=ROOT / "docs/images" / name)
