"""Writing a timeline within a size: all of it if that fits, and otherwise abridged."""

import tempfile
from dataclasses import replace
from functools import partial
from typing import IO, Any

from tracekit.columns.budget import MB, parse_size
from tracekit.converters import CHROME, PERFETTO
from tracekit.errors import TracekitError, UsageError, writing_temporary_files
from tracekit.model.diagnostics import Problem
from tracekit.model.tables import Tables
from tracekit.model.writing import Converter, Output, WriteOptions
from tracekit.pipeline.export import Destination
from tracekit.store.memory.layer import Layer
from tracekit.text import format_bytes

ABRIDGED = Problem(
    "trace_abridged", "warning", "the trace is abridged, as it would be over {size}. {kept}"
)

# JSON takes about this many times the bytes of protobuf.
_BULK = {PERFETTO.format: 1, CHROME.format: 3}
# An attempt that is too large goes on up to this many times the size, to show by how much.
_OVERRUN = 2
_MOST_ATTEMPTS, _HEADROOM = 6, 0.85
# Sizes are estimated, so a first attempt that uses less of the room than this is made again.
_MEAGRE_SHARE = 0.5
_SMALLEST_LIMIT = 1000


def within_max_size(destination: Destination, size: str) -> Destination:
    """`size` is as the user wrote it."""
    if destination.converter not in (PERFETTO, CHROME) or destination.converter is None:
        raise UsageError("--max-size is for Perfetto and Chrome traces; leave it out")
    try:
        if (limit := parse_size(size)) < _SMALLEST_LIMIT:
            raise ValueError("no trace fits in that; give a size with its unit, such as 100MB")
    except ValueError as error:
        raise UsageError(f"--max-size {size}: {error}") from error
    return replace(destination, converter=fitted(destination.converter, limit))


def fitted(converter: Converter, limit: int, abridged_size: int | None = None) -> Converter:
    """`limit` is in bytes before any gzip. An abridged trace aims at `abridged_size`, if given."""
    return replace(converter, write=partial(_write, converter, limit, abridged_size or limit))


def _write(
    converter: Converter,
    limit: int,
    aim: int,
    tables: Tables,
    output: Output,
    options: WriteOptions,
) -> None:
    from tracekit.pipeline.abridging import Abridger

    assert isinstance(tables, Layer)
    with writing_temporary_files():
        file = tempfile.TemporaryFile(prefix="tracekit-")  # noqa: SIM115
    with file:
        draft = _Draft(file)
        if not draft.fill(converter, tables, options, limit):
            abridger, size = Abridger(tables, options.all_events), aim / _BULK[converter.format]
            for attempt in range(_MOST_ATTEMPTS):
                abridged = abridger.within(size)
                is_whole = draft.fill(converter, abridged, options, _OVERRUN * limit)
                is_meagre = attempt == 0 and draft.size < _MEAGRE_SHARE * aim
                if is_whole and draft.size <= limit and not is_meagre:
                    break
                size *= _HEADROOM * aim / (draft.size if is_whole else 2 * _OVERRUN * limit)
            else:
                raise TracekitError(
                    f"even an overview of this trace is over {format_bytes(limit)}; convert it "
                    "with a larger --max-size, or choose a part with --only, --slowest or --start"
                )
            output.report(ABRIDGED, size=format_bytes(limit), kept=abridged.left_out)
        draft.copy_to(output)


class _TooLargeError(Exception):
    pass


class _Draft:
    """An `Output` that can be started over, in a file that has no name."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = self._limit = 0
        self._reports: list[tuple[Problem, int, dict[str, Any]]] = []

    def fill(self, converter: Converter, tables: Tables, options: WriteOptions, limit: int) -> bool:
        """Write a trace, and tell whether it ended before the limit."""
        self._file.seek(0)
        self._file.truncate()
        self.size, self._limit, self._reports = 0, limit, []
        try:
            converter.write(tables, self, options)
        except _TooLargeError:
            return False
        return True

    def write(self, data: bytes | memoryview, /) -> None:
        self.size += memoryview(data).nbytes
        if self.size > self._limit:
            raise _TooLargeError
        with writing_temporary_files():
            self._file.write(data)

    def report(self, problem: Problem, count: int = 1, **details: object) -> None:
        self._reports.append((problem, count, details))

    def copy_to(self, output: Output) -> None:
        self._file.seek(0)
        while part := self._file.read(8 * MB):
            output.write(part)
        for problem, count, details in self._reports:
            output.report(problem, count, **details)
