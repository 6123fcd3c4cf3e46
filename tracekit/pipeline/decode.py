"""Running the readers, and collecting what they emit."""

from collections.abc import Sequence
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise, product
from typing import Any

import pyarrow as pa

from tracekit.columns.arrow import to_numpy
from tracekit.columns.intervals import MICROSECOND
from tracekit.columns.spool import Spool
from tracekit.errors import InputError
from tracekit.inputs.contents import UNREADABLE
from tracekit.inputs.files import display_name, unreadable, watching, why_unread
from tracekit.inputs.naming import NamedCapture
from tracekit.inputs.streams import Stream
from tracekit.model.clocks import StatedClock
from tracekit.model.diagnostics import DiagnosticLog, Problem
from tracekit.model.options import KeptEvents, Options
from tracekit.model.reading import Capture, Columns, Piece, Values
from tracekit.model.rotation import MISSING_PIECE, TABLES_BY_PIECE
from tracekit.model.schema import is_event_table
from tracekit.pipeline.progress import Progress
from tracekit.store.memory.buffer import TableBuffer
from tracekit.store.memory.columns import to_arrow
from tracekit.text import format_latency

PIECE_MISSING = Problem(
    "missing_piece",
    "warning",
    "this rotated capture has gaps ({count}), the first of {length} between {before} and {after}, "
    "so a piece seems to be missing. Add it if you have it; `losses` lists the gaps",
)
SAME_RECORDING = Problem(
    "same_recording",
    "warning",
    "{left} is the same recording, and was left out; to read that instead, --skip this one",
)


@dataclass
class Decoded:
    """Every reader's rows, and the rows of `sources` and `_stated_clocks`."""

    kept_events: KeptEvents
    spool: Spool = field(default_factory=Spool)
    buffers: dict[str, TableBuffer] = field(default_factory=dict)
    sources: list[dict[str, Any]] = field(default_factory=list)
    stated_clocks: list[dict[str, Any]] = field(default_factory=list)
    # The first and last raw time of each piece of a rotated capture.
    piece_times: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The raw time of each capture's first sample.
    first_samples: dict[str, int] = field(default_factory=dict)
    stack_count: int = 0


def decode(
    streams: Sequence[Stream],
    options: Options,
    kept_events: KeptEvents,
    log: DiagnosticLog,
    progress: Progress,
) -> Decoded:
    """Read every capture. One that cannot be read is an error only if no other can."""
    decoded, failures = Decoded(kept_events), []
    for stream in streams:
        try:
            _read(stream, _CaptureSink(stream.source, decoded, log, progress), options, progress)
        except InputError as error:
            failures.append(error)
            log.report(UNREADABLE, source=stream.source, reason=why_unread(error))
    if not decoded.sources:
        raise failures[0]
    _keep_one_of_each_recording(decoded, streams, log)
    _name_loose_machines(decoded.sources)
    return decoded


def _read(stream: Stream, sink: "_CaptureSink", options: Options, progress: Progress) -> None:
    named = stream.members[0]
    found = named.found
    if found.file.is_compressed:
        progress.begin(f"Unpacking {named.source}")
    path, *parts = files = [file.unpacked() for file in (found.file, *found.parts)]
    folders = {options.symfs: display_name(options.symfs)} if options.symfs else {}
    folders |= named.folder
    capture = Capture(
        named.source, path, parts, named.side_files, folders, options.tsc_hz, sink.kept_events
    )
    if is_rotated := len(stream.members) > 1:
        pieces = [sink.piece(member) for member in stream.members]
        capture = replace(capture, pieces=pieces, series=stream.series)
        files = [piece.path for piece in pieces]
    try:
        progress.begin(f"Reading {named.source}", sum(file.stat().st_size for file in files))
        with watching(named.source, files, sink.report):
            found.reader.read(capture, sink)
    except OSError as error:
        raise unreadable(named.source, error) from error
    _report_gaps(capture.pieces, sink)
    description = {"machine": named.machine, "format": found.reader.format, "_loose": named.loose}
    sink.finish(description | {"stream": stream.source if is_rotated else None})


def _report_gaps(pieces: Sequence[Piece], sink: "_CaptureSink") -> None:
    for before, after in pairwise(pieces):
        if after.gap:
            start, end = after.gap
            # The records on either side are in the capture, so they are outside the gap.
            times = {"raw_ts": start + 1, "_raw_end": max(start + 1, end - 1)}
            sink.emit("losses", times | {"_cause": MISSING_PIECE})
            length = format_latency(end - start)
            sink.report(PIECE_MISSING, before=before.source, after=after.source, length=length)


def _keep_one_of_each_recording(
    decoded: Decoded, streams: Sequence[Stream], log: DiagnosticLog
) -> None:
    """A recording and its printed text would count each event twice. They start in the same µs.

    The text says less, unless it has the stacks that only perf can unwind.
    """
    originals = {s.source: s.members[0].found.reader.printed_from for s in streams}
    starts = {row["source"]: row["raw_first"] for row in decoded.stated_clocks}
    starts |= decoded.first_samples
    timed = [row for row in decoded.sources if row["source"] in starts]
    not_unwound = {each.source for each in log if each.problem.code == "perf_not_unwound"}
    for printed, recorded in product([row for row in timed if originals.get(row["source"])], timed):
        text, binary = printed["source"], recorded["source"]
        is_alike = (recorded["machine"], recorded["format"]) == (
            printed["machine"],
            originals[text],
        )
        if is_alike and abs(starts[text] - starts[binary]) < MICROSECOND:
            kept, left = (text, binary) if binary in not_unwound else (binary, text)
            decoded.sources = [row for row in decoded.sources if row["source"] != left]
            decoded.stated_clocks = [row for row in decoded.stated_clocks if row["source"] != left]
            log.forget(left)
            log.report(SAME_RECORDING, source=kept, left=left)


def _name_loose_machines(sources: list[dict[str, Any]]) -> None:
    """Loose files take their own host name, or the only one that any of them states."""
    loose = [source for source in sources if source["_loose"]]
    stated = {source["_hostname"] for source in loose} - {None}
    common = stated.pop() if len(stated) == 1 else None
    for source in loose:
        source["machine"] = source["_hostname"] or common or source["machine"]


class _CaptureSink:
    """The `Sink` of one capture. Its rows stay out of every table unless `finish` is reached."""

    def __init__(
        self, source: str, decoded: Decoded, log: DiagnosticLog, progress: Progress
    ) -> None:
        self._source = self._stream = source
        self._decoded = decoded
        self.kept_events = decoded.kept_events
        self._log = log
        self._progress = progress
        self._descriptions: dict[str, dict[str, Any]] = {source: {"_hostname": None}}
        self._stated: dict[str, StatedClock] = {}
        self._raw_ranges: dict[str, tuple[int, int]] = {}

    def piece(self, member: NamedCapture) -> Piece:
        """Add a file of this stream. Its sink shares all with this one, but for its name."""
        sink, source = copy(self), member.source
        sink._source = source
        self._descriptions[source] = {"_hostname": None}
        if member.times:
            self._decoded.piece_times[source] = member.times
        return Piece(source, member.found.file.unpacked(), sink, member.gap)

    def emit(self, table: str, columns: Columns, clock: str | None = None) -> None:
        buffers, name = self._decoded.buffers, self._clock_name(clock)
        if not is_event_table(table) or self.kept_events.includes(columns.get("_drawn") is True):
            if table not in buffers:
                buffers[table] = TableBuffer(table, self._decoded.spool)
            source = self._source if table in TABLES_BY_PIECE else self._stream
            buffers[table].append({**columns, "source": source}, name)
        for column in ("raw_ts", "_raw_end"):
            if extremes := _extremes(columns.get(column)):
                if table == "samples":
                    self._decoded.first_samples.setdefault(self._stream, extremes[0])
                first, last = self._raw_ranges.get(name, extremes)
                self._raw_ranges[name] = min(first, extremes[0]), max(last, extremes[1])

    def state_clock(self, stated: StatedClock, clock: str | None = None) -> None:
        self._stated[self._clock_name(clock)] = stated

    def describe(self, records: int, hostname: str | None = None) -> None:
        self._descriptions[self._source] = {"records": int(records), "_hostname": hostname or None}

    def report(self, problem: Problem, count: int = 1, **details: object) -> None:
        self._log.report(problem, count, self._source, **details)

    def reserve_stacks(self, count: int) -> int:
        self._decoded.stack_count += count
        return self._decoded.stack_count - count

    def advance(self, byte_count: int) -> None:
        self._progress.advance(byte_count)

    def finish(self, description: dict[str, Any]) -> None:
        for buffer in self._decoded.buffers.values():
            buffer.flush()
        self._decoded.sources += [
            {"source": source} | own | description for source, own in self._descriptions.items()
        ]
        self._decoded.stated_clocks += [
            {"clock": name, "source": self._source, "raw_first": first, "raw_last": last}
            | asdict(self._stated.get(name, StatedClock("perf")))
            for name, (first, last) in self._raw_ranges.items()
        ]

    def _clock_name(self, clock: str | None) -> str:
        return self._stream if clock is None else f"{self._stream}#{clock}"


def _extremes(values: Values) -> tuple[int, int] | None:
    column = to_arrow(values)
    if not isinstance(column, pa.Array):
        return None if column is None else (int(column), int(column))
    times = to_numpy(column.drop_null() if column.null_count else column)
    times = times.astype("int64", copy=False)
    return (int(times.min()), int(times.max())) if len(times) else None
