"""Writing a trace to a file or a store."""

import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tracekit.converters import PCAPNG, html_report
from tracekit.errors import TracekitError, UsageError
from tracekit.model.diagnostics import DiagnosticLog, Problem
from tracekit.model.writing import Converter, WriteOptions
from tracekit.pipeline.load import LoadedTrace
from tracekit.pipeline.progress import Progress
from tracekit.pipeline.registry import converters
from tracekit.store.disk.atomic import whole_file, whole_folder
from tracekit.store.disk.manifest import STORE_FORMAT, STORE_SUFFIX, foreign_entries, is_store
from tracekit.version import VERSION

STDOUT = Path("-")

# Level 1 keeps up with the converters and gives most of the gain.
_GZIP_LEVEL = 1
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS


@dataclass(frozen=True)
class Destination:
    """Where to write, and with which converter. None writes a store."""

    path: Path
    converter: Converter | None

    @property
    def is_gzipped(self) -> bool:
        return self.path.suffix.lower() == ".gz"


def choose_destination(path: str | os.PathLike[str], to: str | None = None) -> Destination:
    """Take the format from `to`, else from the suffix. Call it before any long work."""
    path = Path(path)
    formats: dict[str, Converter | None] = {each.format: each for each in converters()}
    suffixes = {suffix: each.format for each in converters() for suffix in each.suffixes}
    formats[STORE_FORMAT], suffixes[STORE_SUFFIX] = None, STORE_FORMAT
    if to is None:
        name = path.name.lower()
        fitting = [suffix for suffix in suffixes if name.endswith((suffix, f"{suffix}.gz"))]
        if not fitting:
            raise UsageError(
                f"cannot tell the format of {path}; end it in {', '.join(suffixes)}, or pass --to"
            )
        to = suffixes[max(fitting, key=len)]
    if to not in formats:
        raise UsageError(f"there is no output format {to}; choose from {', '.join(formats)}")
    destination = Destination(path, formats[to])
    _check_place(destination)
    return destination


def report_destination(path: Path, where: str | None) -> Destination:
    destination = Destination(path, html_report(where))
    _check_place(destination)
    return destination


def _check_place(destination: Destination) -> None:
    path = destination.path
    if destination.converter is None:
        if destination.is_gzipped or path == STDOUT:
            raise UsageError("a store is a folder, so it cannot be gzipped or piped")
        if path.exists() and not is_store(path) and not (path.is_dir() and not any(path.iterdir())):
            raise TracekitError(f"{path} exists and is not a store; choose another output")
        if is_store(path) and (foreign := foreign_entries(path)):
            raise TracekitError(f"replacing {path} would delete {foreign[0]}; move that out first")
    elif path.is_dir():
        raise TracekitError(f"{path} is a folder; choose another output")
    if not path.parent.is_dir():
        raise TracekitError(f"cannot write {path}: its folder does not exist; create it first")


def refuse_to_replace(path: Path, inputs: Iterable[Path]) -> None:
    """Raise if writing `path` would replace an input, a folder above one, or part of a store."""
    if not path.exists() or path == STDOUT:
        return
    target = path.resolve()
    for given in filter(Path.exists, inputs):
        inside_store = is_store(given) and target.parent == given.resolve()
        if path.samefile(given) or given.resolve().is_relative_to(target) or inside_store:
            raise TracekitError(f"writing {path} would replace an input; choose another output")


def export(
    trace: LoadedTrace,
    destination: Destination,
    options: WriteOptions,
    review: Callable[[DiagnosticLog], None],
    progress: Progress | None = None,
) -> None:
    """Write the trace. `review` gets what the format could not hold, and may raise to cancel."""
    progress, log = progress or Progress(), DiagnosticLog()
    refuse_to_replace(destination.path, trace.input_paths)
    progress.begin(f"Writing {destination.path}")
    if destination.converter is None:
        from tracekit.store.disk.saving import save_store

        with whole_folder(destination.path) as folder:
            save_store(trace.tables, folder, VERSION, trace.options, progress.advance)
            review(log)
        return
    with _opened(destination.path) as file:
        output = _FileOutput(file, destination.is_gzipped, log, progress)
        if destination.converter is PCAPNG and trace.originals:
            from tracekit.pipeline.export_packets import write_packets

            write_packets(trace.tables, trace.originals, output)
        else:
            destination.converter.write(trace.tables, output, options)
        output.finish()
        review(log)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    if path == STDOUT:
        yield sys.stdout.buffer
    else:
        with whole_file(path) as file:
            yield file


class _FileOutput:
    """The `Output` that a converter is given."""

    def __init__(
        self, file: BinaryIO, is_gzipped: bool, log: DiagnosticLog, progress: Progress
    ) -> None:
        self._file = file
        self._gzip = zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_WINDOW_BITS) if is_gzipped else None
        self._log = log
        self._progress = progress

    def write(self, data: bytes | memoryview, /) -> None:
        written = self._file.write(self._gzip.compress(data) if self._gzip else data)
        self._progress.advance(written)

    def report(self, problem: Problem, count: int = 1, **details: object) -> None:
        self._log.report(problem, count, None, **details)

    def finish(self) -> None:
        if self._gzip:
            self._file.write(self._gzip.flush())
        self._file.flush()
