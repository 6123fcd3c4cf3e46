"""Reading a perf.data: a first pass, then windows of sorted records into every table."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from tracekit.columns.arrow import Array, labels, null_if_negative, nullable
from tracekit.columns.parallel import ordered_map
from tracekit.columns.strings import Names
from tracekit.errors import InputError
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.linux.hits import Hits
from tracekit.formats.linux.recording import Cgroups, Recording
from tracekit.formats.linux.tracepoints import Tracepoints
from tracekit.formats.perf import constants, limits, problems
from tracekit.formats.perf.address_spaces import AddressSpaces
from tracekit.formats.perf.constants import Mode
from tracekit.formats.perf.events import EventSet
from tracekit.formats.perf.first_pass import FirstPass
from tracekit.formats.perf.framing import Segment
from tracekit.formats.perf.metadata import Metadata, read_header, stated_clock
from tracekit.formats.perf.namespaces import find_namespace
from tracekit.formats.perf.ordering import Bound
from tracekit.formats.perf.samples import CounterLayouts, CounterTotals, Samples, decode_samples
from tracekit.formats.perf.stacks import Resolve, Sites, Stacks, find_sites
from tracekit.formats.perf.tracepoints import HitDecoder
from tracekit.formats.symbols.resolver import SymbolResolver
from tracekit.model.reading import Capture, Piece, Sink

_MODE_NAMES = [mode.name.lower() for mode in Mode]
_MODE_CODES = np.full(constants.MISC_MODE + 1, -1, np.int32)
_MODE_CODES[list(Mode)] = range(len(Mode))


def read(capture: Capture, sink: Sink) -> None:
    with ExitStack() as files:
        pieces = capture.pieces or [Piece(capture.source, capture.path, sink)]
        opened = [files.enter_context(ByteFile(piece.path)) for piece in pieces]
        headers = [read_header(f, p.source, p.sink) for f, p in zip(opened, pieces, strict=True)]
        metadata = _merged([metadata for metadata, _ in headers])
        parts = [files.enter_context(ByteFile(path)) for path in capture.parts]
        first_pass = FirstPass(metadata, sink, files)
        for piece, (_, segment) in zip(pieces, headers, strict=True):
            before = first_pass.record_count
            first_pass.add_piece(segment, piece)
            for number, part in enumerate(parts):
                first_pass.add(Segment(part, f"part {number} of {capture.source}", 0, part.size))
            piece.sink.describe(first_pass.record_count - before, metadata.hostname)
        if first_pass.events is None:
            raise InputError(capture.source, "it declares no events", "record the file again")
        metadata.describe_events()
        sink.state_clock(stated_clock(metadata))

        resolver = SymbolResolver(capture, sink)
        resolve = partial(metadata.embedded_symbols.resolve, otherwise=resolver)
        decoder = _Decoder(metadata, first_pass, first_pass.events, resolve, capture, sink)
        windows = first_pass.index.windows()
        share, rest = divmod(sum(file.size for file in (*opened, *parts)), len(windows) + 1)
        sink.advance(share + rest)
        for decoded in ordered_map(decoder.decode, windows):
            decoder.emit(decoded)
            sink.advance(share)
        decoder.finish()
        resolver.finish()


def _merged(pieces: list[Metadata]) -> Metadata:
    """Each piece lists the build ids that it needs. One that is cut short lacks all features."""
    whole = next((metadata for metadata in pieces if metadata.hostname), pieces[0])
    for metadata in pieces:
        whole.build_ids |= metadata.build_ids
    return whole


@dataclass(frozen=True)
class _Decoded:
    """All that can be made of a window without knowing the ones before it."""

    samples: Samples
    thread_names: Array
    sites: Sites
    hits: list[Hits]
    switches: list[Hits]
    last_time: int


class _Decoder:
    """`decode` may run on any thread. `emit` takes its results in order, on one thread."""

    def __init__(
        self,
        metadata: Metadata,
        first_pass: FirstPass,
        events: EventSet,
        resolve: Resolve,
        capture: Capture,
        sink: Sink,
    ) -> None:
        self._index, self._events, self._sink = first_pass.index, events, sink
        self._counter_layouts = CounterLayouts(events, metadata.big_endian)
        self._totals = CounterTotals(events, self._counter_layouts)
        self._threads = first_pass.tasks.threads()
        self._spaces = AddressSpaces(first_pass.tasks, metadata.build_ids, metadata.arch)
        self._stacks = Stacks(self._spaces, resolve, sink)
        self._hits = HitDecoder(events, first_pass)
        self._event_names = Names()
        self._event_codes = self._event_names.codes(event.name for event in events.events)
        self._sample_counts = np.zeros(len(events.events), np.int64)
        self._last_time = 0

        gaps = first_pass.losses.emit(first_pass.index, events, sink)
        known = first_pass.tasks.tids()
        self._namespace = find_namespace(self._index, events, self._counter_layouts, known)
        sink.report(problems.PID_NAMESPACE, self._namespace is not None)
        self._deferred = first_pass.deferred_chains
        paths, self._cgroup_codes = first_pass.tasks.cgroups()
        self._cgroups = cgroups = Cgroups(paths)
        recorded, symbols = self._hits.recorded, self._stacks.kernel_symbols
        recording = Recording(
            capture, sink, recorded, self._threads, gaps, metadata.arch, symbols, cgroups
        )
        self._tracepoints = Tracepoints("perf", recording, capture.kept_events)

    def decode(self, bounds: tuple[Bound, Bound]) -> _Decoded:
        window = self._index.load(self._events, *bounds)
        samples = decode_samples(window, self._events, self._counter_layouts)
        samples.rows["mode"] = self._spaces.true_modes(samples.rows["ip"], samples.rows["mode"])
        samples.rows["cgroup"] = self._cgroup_codes(samples.rows["cgroup"])
        hits = self._hits.hits(samples)
        self._tracepoints.decode_fields(hits)
        return _Decoded(
            samples,
            self._threads.names_at(samples.rows["tid"], samples.rows["sort_time"]),
            find_sites(samples, self._spaces, self._deferred),
            hits,
            self._hits.switches(window),
            int(window.times.max(initial=0)),
        )

    def emit(self, decoded: _Decoded) -> None:
        self._last_time = max(self._last_time, decoded.last_time)
        self._count_flaws(decoded.samples, decoded.sites)
        if len(decoded.samples):
            self._emit_samples(decoded)
        self._tracepoints.tabulate(decoded.hits)
        hits = map(self._namespace.translated, decoded.hits) if self._namespace else decoded.hits
        self._tracepoints.interpret([*hits, *decoded.switches])

    def finish(self) -> None:
        self._tracepoints.finish(self._last_time)
        for name, kind in {event.name: event.kind for event in self._events.events}.items():
            self._sink.emit("_sampled_events", {"event": name, "kind": kind})
        self._report_undecoded()

    def _emit_samples(self, decoded: _Decoded) -> None:
        """Emit the samples, and give each hit its stack."""
        rows = dict(decoded.samples.rows, site=decoded.sites.of_sample, name=decoded.thread_names)
        self._threads.mention(rows["sort_time"], rows["pid"], rows["tid"], rows["name"])
        self._cgroups.see(rows["tid"], rows["sort_time"], rows["cgroup"])
        if "counters" in rows:
            rows = self._totals.split(decoded.samples.chunk.data, rows)
        sites, site = self._stacks.add(decoded.sites), rows["site"].astype(np.intp)
        for hits in decoded.hits:
            own = hits.rows.pop("sample")
            stacks = sites["stack"].take(decoded.sites.of_sample.take(own))
            hits.rows["stack"] = np.where(decoded.samples.rows["chain_length"][own], stacks, -1)
        has_ip = self._events.heads.has("ip")
        columns = {
            "raw_ts": null_if_negative(rows["time"]),
            "event": self._event_names.column(self._event_codes, rows["event"]),
            "comm": self._threads.names.column(rows["name"]),
            "ip": nullable(rows["ip"], None if has_ip.all() else has_ip[rows["event"]]),
            "mode": labels(_MODE_CODES.take(rows["mode"]), _MODE_NAMES),
            "module": self._stacks.column(sites["module"], site),
            "symbol": self._stacks.column(sites["symbol"], site),
            "stack": sites["stack"].take(site),
            "cgroup": self._cgroups.column(rows["cgroup"]),
        }
        columns |= {name: null_if_negative(rows[name]) for name in ("period", "cpu", "pid", "tid")}
        self._sink.emit("samples", columns)

    def _count_flaws(self, samples: Samples, sites: Sites) -> None:
        if len(samples.malformed):
            file, offset = self._index.locate(int(samples.malformed[0]))
            self._sink.report(
                problems.BAD_RECORDS, len(samples.malformed), file=file, offset=offset
            )
        too_deep = np.count_nonzero(samples.rows["chain_length"] > limits.MAX_STACK_DEPTH)
        self._sink.report(problems.DEEP_STACKS, int(too_deep))
        self._sink.report(problems.DEFERRED_MISSING, sites.missing_user_chains)
        if (dumps_stack := self._events.sampling(constants.SAMPLE_USER_STACK)).any():
            # simpleperf unwinds as it records.
            left = dumps_stack[samples.rows["event"]] & ~sites.has_user_callers[sites.of_sample]
            self._sink.report(problems.NOT_UNWOUND, int(left.sum()))
        self._sample_counts += np.bincount(
            samples.rows["event"], minlength=len(self._sample_counts)
        )

    def _report_undecoded(self) -> None:
        counts, events = self._sample_counts, self._events
        for problem, affected in (
            (problems.BRANCHES_SKIPPED, events.sampling(constants.SAMPLE_BRANCH_STACK)),
            (problems.NO_TIME, ~events.heads.has("time")),
        ):
            self._sink.report(problem, int(counts[affected].sum()))
        for event, count in zip(events.events, counts.tolist(), strict=True):
            if event.kind == "tracepoint" and event.tracepoint is None:
                self._sink.report(problems.NO_FORMAT, count, event=event.name)
