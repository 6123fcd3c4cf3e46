"""A simulated Xen host of any length, for what the short recorded sets cannot show."""

from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa

from tests.support.scenes import Recording
from tracekit.columns.arrow import labels, to_numpy
from tracekit.model.catalog import TABLES
from tracekit.model.clocks import WALL_CLOCK, StatedClock

EPOCH = 1_800_000_000 * 10**9
REQUESTS_PER_SECOND = 1000
CYCLES_PER_NS = 2.5


@dataclass(frozen=True)
class Host:
    """`clocks` turns true ns since the start into each source's raw times."""

    recordings: list
    clocks: dict
    length_ns: float

    def errors(self, solved, recording):
        """How much later than the truth a source is placed, all along the recording."""
        truth = np.linspace(0.001, 0.999, 200) * self.length_ns
        placed = solved.place(recording.source, self.clocks[recording.source](truth))
        return placed - EPOCH - truth


def simulate(seconds, wander_ns=0):
    """The guest's clocks drift, and with `wander_ns` they also swing once every 200 s."""
    random, count = np.random.default_rng(0), int(seconds * REQUESTS_PER_SECOND)

    def delays(least, mean):
        return least + random.exponential(mean, count)

    sent = np.cumsum(delays(500e3, 1e9 / REQUESTS_PER_SECOND - 500e3))
    woken = sent + delays(20e3, 10e3)
    received = woken + delays(10e3, 5e3)
    replied = received + delays(40e3, 15e3)
    asleep, returned = replied + delays(10e3, 5e3), replied + delays(30e3, 10e3)
    inside, outside = (np.column_stack(p).ravel() for p in ((received, replied), (sent, returned)))

    def guest(origin):
        return lambda true: (
            origin
            + np.rint(true * (1 + 50e-6) + wander_ns * np.sin(true * 2 * np.pi / 200e9)).astype(
                np.int64
            )
        )

    clocks = {
        "dom0/vif.pcap": lambda true: EPOCH + true.astype(np.int64),
        "dom0/xentrace.bin": lambda true: 10**12 + (true * CYCLES_PER_NS).astype(np.int64),
        "web/eth0.pcap": guest(EPOCH + 7 * 10**9),
        "web/perf.data": guest(10**11),
    }
    wall, cycles, guest_wall, guest_perf = clocks.values()
    traced = guest_perf(inside + 1e3 + random.exponential(1e3, 2 * count))
    is_reply = np.arange(2 * count) % 2
    states = _table(
        "vcpu_states",
        raw_ts=cycles(asleep[:-1]),
        _raw_end=cycles(woken[1:]),
        domain=np.ones(count - 1),
        vcpu=np.zeros(count - 1),
        state=labels(np.zeros(count - 1), ["blocked"]),
    )
    tracepoints = {
        "samples": _table("samples", raw_ts=traced, cpu=0 * is_reply),
        "_net_events": _table(
            "_net_events",
            raw_ts=traced,
            kind=labels(is_reply, ["receive", "transmit"]),
            device=labels(0 * is_reply, ["eth0"]),
            len=92 + 14 * is_reply,
        ),
    }
    contents = (
        (WALL_CLOCK, {"packets": _packets(wall(outside))}),
        (StatedClock("tsc", 1 / CYCLES_PER_NS), {"vcpu_states": states}),
        (WALL_CLOCK, {"packets": _packets(guest_wall(inside))}),
        (StatedClock("perf"), tracepoints),
    )
    recordings = [
        _recording(name, *content) for name, content in zip(clocks, contents, strict=True)
    ]
    return Host(recordings, clocks, float(sent[-1]))


def spinning_guest():
    """A guest with only samples, which all keep 1 ms clear of the ends of its irregular turns.

    With this seed, the search ends at two offsets that are 2 ms apart, and equally good.
    """
    random = np.random.default_rng(6)
    edges = np.cumsum(random.uniform(6e6, 14e6, 60))
    starts, ends = edges[::2], edges[1::2]
    sampled = np.concatenate(
        [np.arange(a + 1e6, b - 1e6, 1e6) for a, b in zip(starts, ends, strict=True)]
    )
    clocks = {
        "dom0/xentrace.bin": lambda true: EPOCH + true.astype(np.int64),
        "web/perf.data": lambda true: 10**11 + true.astype(np.int64),
    }
    host, guest = clocks.values()
    none = np.zeros(len(starts))
    states = _table(
        "vcpu_states",
        raw_ts=host(np.r_[0, ends[:-1]]),
        _raw_end=host(starts),
        domain=none + 1,
        vcpu=none,
        state=labels(none, ["runnable"]),
    )
    samples = _table("samples", raw_ts=guest(sampled), cpu=0 * sampled)
    contents = (
        (StatedClock("tsc"), {"vcpu_states": states}),
        (StatedClock("perf"), {"samples": samples}),
    )
    recordings = [
        _recording(name, *content) for name, content in zip(clocks, contents, strict=True)
    ]
    return Host(recordings, clocks, float(ends[-1]))


def _packets(times):
    number, is_reply = np.divmod(np.arange(len(times)), 2)
    return _table(
        "packets",
        raw_ts=times,
        interface=labels(0 * number, ["eth0"]),
        len=0 * number + 106,
        src=labels(is_reply, ["192.0.2.2", "192.0.2.10"]),
        dst=labels(is_reply, ["192.0.2.10", "192.0.2.2"]),
        ip_id=(number + 1000 * is_reply) % 65536,
        payload_len=0 * number + 64,
        _fingerprint=number,
    )


def _table(name, **columns):
    schema, length = TABLES[name].schema, len(columns["raw_ts"])
    arrays = [
        pa.array(columns[field.name]).cast(field.type)
        if field.name in columns
        else pa.nulls(length, field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def _recording(source, stated, tables):
    raw = to_numpy(next(iter(tables.values()))["raw_ts"])
    origin = {"source": source, "machine": source.partition("/")[0]}
    clock = {"clock": source, "raw_first": int(raw.min()), "raw_last": int(raw.max())}
    domains = [origin | {"domain": 1, "name": "web"}] if stated.kind == "tsc" else []
    return Recording(origin | {"_loose": False}, origin | clock | asdict(stated), domains, tables)
