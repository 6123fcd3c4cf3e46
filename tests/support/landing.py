"""Following `tracekit open`'s link in a real browser."""

import json
from contextlib import contextmanager

from tests.support.perfetto import DONE_JS, serve_ui, settle

# Slices are painted on a canvas, so their labels are noted as they are painted.
_NOTE_LABELS_JS = """
const paint = CanvasRenderingContext2D.prototype.fillText;
window.labels = new Set();
CanvasRenderingContext2D.prototype.fillText = function (text, x, y, ...rest) {
  const box = this.canvas.getBoundingClientRect();
  const top = box.top + this.getTransform().transformPoint({x, y}).y / devicePixelRatio;
  const panel = document.querySelector('.pf-split-panel__handle')?.getBoundingClientRect().top;
  if (top > 0 && top < (panel ?? innerHeight)) labels.add(text);
  return paint.call(this, text, x, y, ...rest);
};
localStorage.cookieAck = 'true';
"""


@contextmanager
def followed(browser, opened, *arguments, size=(1600, 1000)):
    """Run `opened(*arguments)`, and yield it with the page that its link leads to."""
    with serve_ui() as ui, opened(*arguments, ui=f"{ui}?testing=1") as run:
        viewport = dict(zip(("width", "height"), size, strict=True))
        context = browser.new_context(service_workers="block", viewport=viewport)
        context.set_default_timeout(120_000)
        # With this flag on, the UI also probes our port for a trace processor, and not 9001.
        flags = json.dumps({"cspAllowAnyWebsocketPort": "OVERRIDE_TRUE"})
        context.add_init_script(f"localStorage.perfettoFeatureFlags = {json.dumps(flags)}")
        context.add_init_script(_NOTE_LABELS_JS)
        ours = (ui, f"http://{run.url.netloc}/")
        context.route(lambda url: not url.startswith(ours), lambda route: route.abort())
        page = context.new_page()
        page.goto(run.link)
        page.wait_for_function("() => window.waitForPerfettoIdle")
        page.wait_for_function(DONE_JS, polling=200)
        settle(page)
        yield run, page
        context.close()


def labels_on_screen(page):
    page.evaluate("() => labels.clear()")
    settle(page)
    return page.evaluate("() => [...labels]")
