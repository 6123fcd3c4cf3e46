"""Reading a xentrace file: a first pass, then merging, decoding and following its records."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, labels, null_if_negative
from tracekit.columns.parallel import made_ahead, ordered_map
from tracekit.errors import InputError
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.sidefiles import xl
from tracekit.formats.xentrace import names, problems
from tracekit.formats.xentrace.decoding import Decoder, Event
from tracekit.formats.xentrace.dialect import Dialect, find_dialect
from tracekit.formats.xentrace.fields import public_fields
from tracekit.formats.xentrace.first_pass import FirstPass, find_gaps, scan
from tracekit.formats.xentrace.layouts import framing
from tracekit.formats.xentrace.merging import Chunk, merged_chunks
from tracekit.formats.xentrace.neutral import neutral_rows
from tracekit.formats.xentrace.rate import RateEstimator, choose_clock
from tracekit.formats.xentrace.tracking import Steps, Tracking, steps_of
from tracekit.model.options import KeptEvents
from tracekit.model.reading import Capture, Columns, Sink, Values

# Records of these classes name no vCPU: they belong to the one that runs on their CPU.
_GUEST_CLASSES = (framing.HVM_CLASS, framing.PV_CLASS, framing.SHADOW_CLASS, framing.GUEST_CLASS)

_HYPERCALLS = {
    "pv_hypercall": names.HYPERCALLS,
    "hvm_hypercall": names.HYPERCALLS,
    "pv_subcall": names.SUBCALLS,
}
_RUNSTATES = ("runstate_change", "runstate_continue")
_DECISIONS = {f"{name}_schedule": number for number, name in enumerate(names.SCHEDULERS)}
_DRAWN = {
    *_HYPERCALLS,
    *_RUNSTATES,
    "vmexit",
    "vmentry",
    "irq_handled",
    "cpu_frequency",
    "lost_records",
}


def read(capture: Capture, sink: Sink) -> None:
    info = xl.host_info(capture)
    with ByteFile(capture.path) as file:
        found = scan(file, sink)
        if not len(found.headers.keys()):
            cause = "this xentrace file holds no whole record"
            raise InputError(capture.source, cause, "copy or record it again", offset=0)
        reading = _Reading(found, find_dialect(found, info, sink), capture.kept_events, sink)
        for decoded in ordered_map(reading.decode, made_ahead(merged_chunks(file, found))):
            reading.emit(decoded)
    reading.finish(xl.domain_names(capture), xl.domain_pools(capture))
    if found.has_times:
        sink.state_clock(choose_clock(capture.tsc_hz, info, reading.rate.estimate(), sink))
    sink.describe(reading.records, info.hostname)


@dataclass(frozen=True)
class _Decoded:
    """All that can be made of a chunk without knowing what came before it."""

    chunk: Chunk
    events: list[tuple[Event, dict[str, Values] | None]]
    neutral: list[tuple[str, Columns]]
    steps: Steps


class _Reading:
    """One file being read. `decode` runs on any thread, and `emit` takes its results in order."""

    def __init__(self, found: FirstPass, dialect: Dialect, kept: KeptEvents, sink: Sink) -> None:
        self._found, self._dialect, self._kept, self._sink = found, dialect, kept, sink
        gaps = find_gaps(found, bool(dialect.kinds_of(*_RUNSTATES)), sink)
        self._decoder = Decoder(dialect)
        self._tracking = Tracking(found, dialect, gaps, sink)
        self._from_guests = {
            form.name
            for kind, form in zip(dialect.kinds, dialect.forms, strict=True)
            if kind.event & framing.CLASS_BITS in _GUEST_CLASSES
        }
        # By domain id. The last entry is idle's, and so can also take the id -1.
        self._mentioned = np.zeros(names.IDLE_DOMAIN + 1, np.bool_)
        self._scheduler_of_cpu = np.full(len(found.cpus), -1, np.int8)
        self._rank_type = np.int32 if found.size < 1 << 32 else np.int64
        self._bytes_reported = 0
        self.rate = RateEstimator(np.ascontiguousarray(gaps["start"]))
        self.records = 0

    def decode(self, chunk: Chunk) -> _Decoded:
        events = self._decoder.decode(chunk)
        for event in events:
            if (subject := _subject(event) + "domain") in event.fields:
                self._mentioned.put(event.ids(subject), True)
        return _Decoded(
            chunk,
            [(event, self._columns(event) if self._is_kept(event) else None) for event in events],
            list(neutral_rows(events)),
            steps_of(chunk, events),
        )

    def emit(self, decoded: _Decoded) -> None:
        chunk = decoded.chunk
        owners = self._tracking.follow(chunk, decoded.steps)
        for event, columns in decoded.events:
            if event.name in _HYPERCALLS and self._found.has_times:
                self._emit_hypercalls(event, owners.take(event.rows))
            if event.name == "sched_switch_out":
                self.rate.add(event)
            elif event.name in _DECISIONS:
                self._scheduler_of_cpu.put(event.cpus, _DECISIONS[event.name])
            elif event.name == "unknown":
                self._sink.report(problems.UNKNOWN_RECORDS, len(event), event=int(event.codes[0]))
            if columns is not None:
                if event.name in self._from_guests:
                    columns |= self._owner_columns(event, owners.take(event.rows))
                self._sink.emit(f"xen.{event.name}", columns)
        if not self._kept.includes(drawn=True):
            # The sink keeps no such rows, but learns from them what times the capture covers.
            self._sink.emit("xen.unkept", {"raw_ts": _times(chunk.times), "_drawn": True})
        for table, rows in decoded.neutral:
            self._sink.emit(table, rows)
        timeless = problems.NO_TIME_YET if self._found.has_times else problems.NO_TIMES
        self._sink.report(timeless, int(np.count_nonzero(chunk.times < 0)))
        self.records += len(chunk)
        self._advance(chunk.byte_count)

    def finish(self, domain_names: dict[int, str], pools: dict[int, str]) -> None:
        self._tracking.finish()
        if not self._dialect.kinds_of(*_RUNSTATES):
            unowned = self._from_guests and not self._dialect.kinds_of("sched_switch")
            also = " and guests' records have no domain or vCPU" if unowned else ""
            self._sink.report(problems.NO_RUNSTATES, also=also)
        mentioned = np.flatnonzero(self._mentioned[: names.FIRST_RESERVED_DOMAIN]).tolist()
        domains = sorted({*mentioned, *domain_names})
        listed = pa.array([domain_names.get(domain) for domain in domains], pa.string())
        in_pools = pa.array(map(pools.get, domains), pa.string())
        ids = np.array(domains, np.int32)
        self._sink.emit("_domains", {"domain": ids, "name": listed, "pool": in_pools})
        numbers = np.flatnonzero(self._found.cpus["last"] > 0)
        cpus = self._found.cpus[numbers]
        spans = {"raw_ts": np.minimum(cpus["first"], cpus["last"]), "_raw_end": cpus["last"].copy()}
        schedulers = labels(self._scheduler_of_cpu[numbers], names.SCHEDULERS)
        self._sink.emit("_physical_cpus", {"cpu": numbers, "scheduler": schedulers, **spans})
        self._advance(self._found.size)

    def _is_kept(self, event: Event) -> bool:
        return self._kept.includes(event.name in _DRAWN)

    def _columns(self, event: Event) -> dict[str, Values]:
        prefix = _subject(event)
        return {
            "raw_ts": _times(event.times),
            "_drawn": event.name in _DRAWN,
            **{
                name: null_if_negative(event.ids(prefix + name))
                for name in ("domain", "vcpu")
                if prefix + name in event.fields
            },
            "name": event.name,
            "code": event.only_code or event.codes,
            "cpu": event.cpus,
            # Only the view `events` reads this, and it needs all records.
            "_order": self._ranks(event) if self._kept is KeptEvents.ALL else None,
            **public_fields(event, self._dialect),
        }

    def _ranks(self, event: Event) -> Array:
        ranks: Array = np.add(event.rows, event.chunk.first, dtype=self._rank_type)
        return ranks

    def _owner_columns(self, event: Event, owners: Array) -> dict[str, Values]:
        """Give guests' records the vCPU that was running."""
        if event.name == "unknown":
            owners[~np.isin(event.codes & framing.CLASS_BITS, _GUEST_CLASSES)] = -1
        return self._tracking.vcpus.columns(owners)

    def _emit_hypercalls(self, event: Event, owners: Array) -> None:
        timed = slice(None) if event.times[0] >= 0 else event.times >= 0
        vcpus, owners, cpus = self._tracking.vcpus, owners[timed], event.cpus[timed]
        self._sink.emit(
            "slices",
            {
                "raw_ts": event.times[timed],
                "track": vcpus.tracks(owners, cpus, "hypercalls"),
                "category": "hypercall",
                "name": _HYPERCALLS[event.name].of(event.fields["op"][timed]),
                "cpu": cpus,
                **vcpus.columns(owners),
            },
        )

    def _advance(self, byte_count: int) -> None:
        byte_count = min(byte_count, self._found.size - self._bytes_reported)
        self._bytes_reported += byte_count
        self._sink.advance(byte_count)


def _subject(event: Event) -> str:
    """Return the prefix of the fields that name the domain and the vCPU that an event is about."""
    return "next_" if event.name == "sched_switch" else ""


def _times(times: Array) -> Values:
    """Records without a time are merged ahead of all others."""
    return null_if_negative(times) if times[0] < 0 else times
