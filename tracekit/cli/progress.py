"""A progress bar on stderr, for work that turns out to be long."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tracekit.pipeline.progress import Progress
from tracekit.text import printable

# Work that ends sooner than this shows no bar, which would only flicker.
_QUIET_SECONDS = 0.5
_REFRESH_SECONDS = 0.1


class ProgressBar(Progress):
    """Draws from a thread of its own, so that the work only ever sets three numbers."""

    def __init__(self) -> None:
        self._stage: tuple[str, int | None] = ("", None)
        self._done = 0
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._draw, daemon=True)

    def start(self) -> None:
        if sys.stderr.isatty():
            self._thread.start()

    def begin(self, stage: str, total_bytes: int | None = None) -> None:
        self._stage, self._done = (printable(stage), total_bytes), 0

    def advance(self, byte_count: int) -> None:
        self._done += byte_count

    def end(self) -> None:
        """Clear the bar."""
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def _draw(self) -> None:
        if self._ended.wait(_QUIET_SECONDS):
            return
        from rich import progress
        from rich.console import Console
        from rich.filesize import decimal

        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[amount]}"),
            console=Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar:
            while not self._ended.is_set():
                (stage, total), done = self._stage, self._done
                amount = decimal(done) if done else ""
                task = bar.add_task(stage, total=total, completed=done, amount=amount)
                self._ended.wait(_REFRESH_SECONDS)
                bar.remove_task(task)


@contextmanager
def progress_bar() -> Iterator[ProgressBar]:
    bar = ProgressBar()
    bar.start()
    try:
        yield bar
    finally:
        bar.end()
