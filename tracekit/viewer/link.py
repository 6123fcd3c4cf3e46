"""A trace as the Perfetto UI takes it: a file that fits a tab, and a link to the right moment."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, urlencode, urlsplit

import pyarrow as pa

from tracekit.converters import CHROME, PERFETTO
from tracekit.converters.perfetto.writer import clock_origin, write_shapes
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.drawing import draw
from tracekit.errors import writing_temporary_files
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.reading import HEAD_BYTES, Reader
from tracekit.model.tables import Tables
from tracekit.model.writing import Output, WriteOptions
from tracekit.pipeline.export import Destination, export
from tracekit.pipeline.fitting import fitted
from tracekit.pipeline.load import LoadedTrace
from tracekit.pipeline.progress import Progress
from tracekit.pipeline.registry import readers
from tracekit.viewer.landing import landing
from tracekit.viewer.server import LOOPBACK

# A tab holds about 2 GB, and a loaded trace takes up to four times its size.
TAB_BYTES = 500_000_000
# A trace that must be abridged anyway may as well load quickly.
_ABRIDGED_BYTES = 100_000_000
# The UI also opens a Chrome trace whose events begin later than a reader looks.
_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class View:
    """`file` is open, for the caller to close. `position` holds the UI's link parameters."""

    file: BinaryIO
    name: str
    position: dict[str, int | str] = field(default_factory=dict)

    def link(self, ui: str, port: int, path: str, **more: int) -> str:
        parameters = {"url": f"http://{LOOPBACK}:{port}{path}", **self.position, **more}
        page = urlsplit(ui)
        route = f"!/?{urlencode(parameters, safe=':/,', quote_via=quote)}"
        return page._replace(path=page.path or "/", fragment=route).geturl()


def is_converted(path: Path) -> bool:
    """Tell a Perfetto or Chrome trace, gzipped or not, from a capture."""
    return _timeline_reader(_head(path)) is not None


def is_ours(path: Path) -> bool:
    reader = _timeline_reader(head := _head(path))
    return reader is not None and reader.is_ours(head)


def _timeline_reader(head: bytes) -> Reader | None:
    claims = (r for start in (head[:HEAD_BYTES], head) for r in readers() if r.recognises(start))
    reader = next(claims, None)
    return reader if reader and reader.format in (PERFETTO.format, CHROME.format) else None


def _head(path: Path) -> bytes:
    """A pipe is left unread."""
    try:
        compression = "gzip" if path.name.lower().endswith(".gz") else None
        if path.is_file():
            with pa.input_stream(path, compression) as stream:
                return bytes(stream.read(_HEAD_BYTES))
    except OSError:
        pass
    return b""


def too_large(subject: str) -> str:
    return (
        f"{subject} is over {TAB_BYTES / 1e6:g} MB, more than a browser tab usually holds; open "
        "its captures instead, convert them with --max-size 100MB, or give it to Perfetto's native "
        "trace processor (trace_processor --httpd FILE.pftrace)"
    )


def convert_for_viewing(
    trace: LoadedTrace,
    inputs: Sequence[str],
    options: WriteOptions,
    review: Callable[[DiagnosticLog], None],
    progress: Progress,
) -> View:
    """The file has no name left on disk, so nothing stays behind however the process ends."""
    position: dict[str, int | str] = {}

    def write(tables: Tables, output: Output, options: WriteOptions) -> None:
        canvas = Canvas(tables, output, options)
        write_shapes(canvas, draw(canvas), output)
        position.clear()
        position.update(landing(canvas, clock_origin(canvas)))

    with writing_temporary_files(), tempfile.TemporaryDirectory(prefix="tracekit-") as folder:
        path = Path(folder, "trace.pftrace")
        converter = fitted(
            replace(PERFETTO, write=write), TAB_BYTES, min(TAB_BYTES, _ABRIDGED_BYTES)
        )
        export(trace, Destination(path, converter), options, review, progress)
        return View(path.open("rb"), f"{Path(inputs[0]).resolve().name}.pftrace", position)
