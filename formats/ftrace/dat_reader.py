"""Reading a trace.dat: a first pass over its pages, then a second in time order for each clock."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import distinct, rows_by_key
from tracekit.columns.parallel import ordered_map
from tracekit.columns.rows import Fields, join, take
from tracekit.columns.strings import Names
from tracekit.errors import InputError, writing_temporary_files
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.interning import decode_name
from tracekit.formats.binary.records import MalformedError
from tracekit.formats.ftrace import problems
from tracekit.formats.ftrace.header import Header
from tracekit.formats.ftrace.layouts import Option
from tracekit.formats.ftrace.pages import Pages, unpack, windows
from tracekit.formats.ftrace.printk import FORMAT_FIELDS, Messages
from tracekit.formats.ftrace.session import (
    KERNEL_STACK,
    Instances,
    Session,
    emit_losses,
    with_fields,
)
from tracekit.formats.linux.event_formats import Tracepoint
from tracekit.formats.linux.hits import Hits, decode_hits
from tracekit.formats.linux.recording import Recording, Threads
from tracekit.formats.symbols.listings import read_kallsyms
from tracekit.formats.symbols.module import KERNEL
from tracekit.formats.symbols.problems import UnusableError
from tracekit.formats.symbols.resolver import Module, SymbolResolver
from tracekit.formats.symbols.table import SymbolTable
from tracekit.model.reading import Capture, Columns, Sink

# An event's type has 16 bits.
_TYPES = 1 << 16
# The fields that the kernel's tracepoints print with `%ps`, if they print any so.
_FUNCTION_FIELDS = ("ip", "parent_ip", "func", "function", "location", "call_site", "caller")


def read(capture: Capture, sink: Sink) -> None:
    with ExitStack() as files:
        file = files.enter_context(ByteFile(capture.path))
        folder = Path(files.enter_context(TemporaryDirectory(prefix="tracekit-")))
        try:
            header = Header(file, sink)
            # Streams that overlap would be read again and again.
            inside = (min(s.size, max(0, file.size - s.offset)) for s in header.streams)
            if sum(inside) > file.size:
                raise MalformedError("its CPU buffers overlap", 0)
            with writing_temporary_files(), (folder / "pages").open("wb") as out:
                streams = [
                    unpack(file, header, s, out) if s.compressed else s for s in header.streams
                ]
            unpacked = files.enter_context(ByteFile(folder / "pages"))
        except MalformedError as error:
            advice = getattr(error, "advice", "copy or record the file again")
            raise InputError(capture.source, error.cause, advice, error.offset) from error
        symbols = _KernelSymbols(header, folder, capture, sink)
        _Reading(capture, header, Pages(header, streams, file, unpacked), symbols, sink).run(
            file.size
        )
        symbols.resolver.finish()


class _KernelSymbols:
    """Names addresses from the file's own kallsyms, or else as a perf.data's would be named."""

    def __init__(self, header: Header, folder: Path, capture: Capture, sink: Sink) -> None:
        self._header, self._folder = header, folder
        self.resolver = SymbolResolver(capture, sink)

    def __call__(self, addresses: Array, times: Int64s) -> pa.DictionaryArray:
        if self._table is None:
            return self.resolver.resolve(Module(KERNEL, "kernel"), addresses)
        (ids, firsts), names = distinct(addresses), Names()
        return names.column(names.codes(self._table.names_at(addresses[firsts])), ids)

    @cached_property
    def _table(self) -> SymbolTable | None:
        with writing_temporary_files():
            (self._folder / "kallsyms").write_bytes(self._header.text(Option.KALLSYMS))
        with suppress(UnusableError):
            return read_kallsyms(self._folder / "kallsyms").table
        return None


class _Reading:
    """One file being read."""

    def __init__(
        self, capture: Capture, header: Header, pages: Pages, symbols: _KernelSymbols, sink: Sink
    ) -> None:
        self._capture, self._header, self._pages, self._sink = capture, header, pages, sink
        self._symbols = symbols
        instances = Names()
        self._instance_of = instances.codes(stream.instance for stream in pages.streams)
        self._cpu_of = np.array([stream.cpu for stream in pages.streams], np.int32)
        self._instances = Instances(instances.all, Counter())
        described = {code: each for code, each in header.tracepoints.items() if code < _TYPES}
        self._tracepoints = [_with_whole_chain(each) for each in described.values()]
        self._kind_of_type = np.full(_TYPES, -1, np.int32)
        self._kind_of_type[list(described)] = range(len(described))

    def run(self, file_size: int) -> None:
        capture, sink, streams = self._capture, self._sink, self._pages.streams
        cut = sum(map(self._pages.is_cut, range(len(streams))))
        scanned = self._scan()
        if not self._instances.counts:
            cause = "it is cut short before its first event" if cut else "it holds no event"
            advice = (
                "copy it again" if cut else "record with events, as in `trace-cmd record -e sched`"
            )
            raise InputError(capture.source, cause, advice)
        sink.report(problems.CUT_SHORT, cut, offset=file_size)
        pages, rank = join(scanned), 0
        clocks = Names()
        clock_of = clocks.codes(stream.clock for stream in streams)[pages["stream"]]
        for number, clock in enumerate(dict.fromkeys(clock_of[pages["earliest"] >= 0].tolist())):
            own_sink = cast(Sink, _OnClock(sink, clocks[clock] if number else None))
            stated = self._pages.corrections.stated_clock(clocks[clock], capture.tsc_hz, sink)
            sink.state_clock(stated, clocks[clock] if number else None)
            own = take(pages, clock_of == clock)
            share = file_size * len(own["size"]) // len(clock_of)
            rank = self._read_clock(own, own_sink, rank, share)
        sink.describe(rank, self._header.uname()[0])

    def _scan(self) -> list[Fields]:
        scanned = []
        for pages, counts in ordered_map(self._pages.scan, self._pages.runs()):
            scanned.append(pages)
            stream = pages["stream"][0]
            self._sink.report(problems.DAMAGED, pages["broken"].sum(), cpu=self._cpu_of[stream])
            for code in np.flatnonzero(counts).tolist():
                if tracepoint := self._header.tracepoints.get(code):
                    instance = int(self._instance_of[stream])
                    self._instances.counts[tracepoint.name, instance] += int(counts[code])
                else:
                    self._sink.report(problems.NO_FORMAT, counts[code], type=code)
        return scanned

    def _read_clock(self, pages: Fields, sink: Sink, first_rank: int, byte_count: int) -> int:
        """Read the pages of the instances that share a clock. Return the next rank."""
        instances = set(self._instance_of[np.unique(pages["stream"])].tolist())
        recorded = {name for name, at in self._instances.interpreted().items() if at in instances}
        listed = re.findall(rb"^(\d{1,9}) (.*)", self._header.text(Option.COMMAND_NAMES), re.M)
        threads = Threads((int(tid), -1, -1, decode_name(name)) for tid, name in listed if int(tid))
        gaps = emit_losses(self._losses(pages), sink)
        arch = self._header.uname()[1]
        recording = Recording(self._capture, sink, recorded, threads, gaps, arch, self._symbols)
        session = Session(recording, self._instances, self._capture.kept_events, first_rank)
        bounds = windows(pages)
        for window in ordered_map(partial(self._decode, session, pages), bounds):
            session.add([with_fields(hits, self._names(hits)) for hits in window])
            sink.advance(byte_count // len(bounds))
        session.finish()
        return session.tracepoints.hit_count

    def _decode(self, session: Session, pages: Fields, bounds: tuple[int, int]) -> list[Hits]:
        window = self._pages.load(pages, *bounds)
        rows = dict(window.rows)
        kinds = self._kind_of_type.take(rows.pop("type"))
        decoded = decode_hits(self._tracepoints, kinds, rows, window.data, self._header.big_endian)
        for hits in decoded:
            streams = hits.rows.pop("stream")
            hits.rows.update(
                cpu=self._cpu_of.take(streams), instance=self._instance_of.take(streams)
            )
            hits.rows.update(dict.fromkeys(("pid", "cgroup"), np.full(len(hits), -1, np.int32)))
        decoded = session.prepared(decoded)
        session.tracepoints.decode_fields(decoded)
        return decoded

    def _names(self, hits: Hits) -> dict[str, Callable[[], pa.Array]]:
        """Add `FIELD_name` for each field that points to a function, and a message's `text`."""
        tracepoint = hits.tracepoint
        names: dict[str, Callable[[], pa.Array]] = {}

        def function(field: str) -> pa.Array:
            return self._symbols(hits.integers(field).view(np.uint64), hits.rows["time"])

        if re.search(r"%p[sSfF]", tracepoint.print_format):
            for field in filter(tracepoint.fields.__contains__, _FUNCTION_FIELDS):
                if tracepoint.fields[field].shape == "number":
                    names[f"{field}_name"] = partial(function, field)
        if tracepoint.name in FORMAT_FIELDS:
            names["text"] = partial(self._messages.of, hits)
        return names

    @cached_property
    def _messages(self) -> Messages:
        header = self._header
        return Messages(header.text(Option.PRINTK), header.long_size, header.big_endian)

    def _losses(self, pages: Fields) -> Fields:
        """A gap reaches from its stream's last event before it to the first one after it.

        Without such an event, as when the oldest were overwritten, it reaches the trace's edge.
        """
        first, last = pages["earliest"][pages["earliest"] >= 0].min(), pages["latest"].max()
        parts = []
        for stream, rows in rows_by_key(pages["stream"]):
            own = take(pages, rows)
            # Boundary `n` lies before page `n`, and the last one after all pages.
            before = np.maximum.accumulate(np.append(first, own["latest"]))
            known = np.where(own["earliest"] >= 0, own["earliest"], last)
            after = np.minimum.accumulate(np.append(known, last)[::-1])[::-1]
            lost = np.append(own["lost"], 0)
            damaged = np.append(False, own["broken"])
            damaged[-1] |= self._pages.is_cut(stream)
            gaps = {"start": before, "end": np.maximum(before, after), "damaged": damaged}
            gaps["count"] = np.where(damaged, -1, lost)
            gaps["cpu"] = np.full(len(lost), self._cpu_of[stream])
            parts.append(take(gaps, damaged | (lost != 0)))
        return join(parts)


class _OnClock:
    """A sink whose rows are on one of a capture's clocks."""

    def __init__(self, sink: Sink, clock: str | None) -> None:
        self._sink, self._clock = sink, clock

    def emit(self, table: str, columns: Columns) -> None:
        self._sink.emit(table, columns, self._clock)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sink, name)


def _with_whole_chain(tracepoint: Tracepoint) -> Tracepoint:
    """`kernel_stack` declares eight callers, but holds as many as there are."""
    if tracepoint.name != KERNEL_STACK or "caller" not in tracepoint.fields:
        return tracepoint
    chain = replace(tracepoint.fields["caller"], place="tail")
    return replace(tracepoint, fields=tracepoint.fields | {"caller": chain})
