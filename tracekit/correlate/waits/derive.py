"""Derive `waits` from `hops`, a batch at a time: each rule in turn claims the time it explains."""

from collections.abc import Iterator, Sequence
from dataclasses import fields

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Int64s, filtered, is_valid, labels, null_if_negative, to_numpy
from tracekit.columns.groups import IdSet
from tracekit.columns.intervals import Stretches
from tracekit.columns.parallel import ordered_map
from tracekit.columns.rows import NO_ROWS, NONE, Fields, changes, take, unique
from tracekit.correlate.scheduling import PROMPT_NS, STATE_TABLES, Scheduling, StateIndex, spans_of
from tracekit.correlate.waits.backlog import charge_backlog
from tracekit.correlate.waits.callees import with_callees
from tracekit.correlate.waits.hops import read_hops
from tracekit.correlate.waits.locating import locate
from tracekit.correlate.waits.owners import find_owners
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Parts, join_waits
from tracekit.correlate.waits.rules import RULES
from tracekit.correlate.waits.segments import Segments, cut_into_segments, with_vcpus
from tracekit.correlate.waits.workers import through_workers
from tracekit.model.catalog.waits import WAITS
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Columns, Values
from tracekit.model.schema import TEXT
from tracekit.model.tables import DerivedSink, Tables
from tracekit.model.topology import VCPU_TABLES

UNALIGNED = Problem(
    "states_not_aligned",
    "warning",
    "its clock is not tied to that of the packets in {machine}, so its scheduling explains none "
    "of their waits; see `tracekit info`, and place it with --offset or --domain",
)
INFERRED_VCPUS = Problem(
    "vcpu_inferred",
    "info",
    "in {count} hops no tracepoint says which of several running vCPUs had the packet, so it is "
    "inferred from when each got its CPU; recording net:* tracepoints would tell",
)
INFERRED_THREADS = Problem(
    "server_thread_inferred",
    "info",
    "in {count} exchanges the server's thread is inferred from wake-ups and from what ran as the "
    "reply left; recording net:* tracepoints would tell",
)

# Only the states that so many hops touch are in memory at a time.
_BATCH_HOPS = 1 << 16
_COPIED = ("exchange", "journey", "hop")
_AT_ONE_POINT = ("ts", "dur", "kind", "error_ns", "_connection", "_path_ns", "_protocol", *_COPIED)
_NO_SEGMENTS = Segments(*(NO_ROWS for _ in fields(Segments)))  # type: ignore[arg-type]


def derive_waits(index: StateIndex, sink: DerivedSink) -> None:
    batches = _own_waits(index, sink)
    if index.tables.has_rows("_calls"):
        batches = map(_merged, with_callees(batches))
    for waits in batches:
        sink.emit("waits", _columns(waits, index))


def _own_waits(index: StateIndex, sink: DerivedSink) -> Iterator[Fields]:
    tables, why_no_state = index.tables, _reasons_for_no_state(index, sink)
    rules = [rule for rule in RULES if any(map(tables.has_rows, rule.NEEDS))]
    has_states = any(map(tables.has_rows, STATE_TABLES))
    has_details = has_states or len(tables.rows("points")) > 1

    def explained(hops: pa.RecordBatch) -> Fields:
        starts, ends = spans_of(hops)
        if has_states:
            scheduling = Scheduling(index, Stretches(starts - 2 * PROMPT_NS, ends + PROMPT_NS))
            segments = _segments(hops, index, scheduling, sink)
            context = Context(index, hops, segments, scheduling, why_no_state)
            parts = locate(context)
        else:
            context = Context(
                index,
                hops,
                _NO_SEGMENTS,
                Scheduling(index, Stretches(starts.min(keepdims=True), ends.max(keepdims=True))),
                why_no_state,
            )
            lasting = np.flatnonzero(starts != ends)
            parts = Parts.of(starts[lasting], ends[lasting], lasting)
        claims: list[Claim] = []
        for rule in rules:
            parts = parts.without(claims[-1].parts) if claims else parts
            if not len(parts):
                break
            claims.append(rule.claim(parts, context))
        if not claims:
            return {}
        waits = _merged(_in_order(claims))
        if has_states:
            charge_backlog(waits, context)
        return waits | {name: to_numpy(hops[name]).take(waits["hop"]) for name in _COPIED}

    batches = _whole_exchanges(tables, None if has_details else _AT_ONE_POINT)
    # The states of one batch may fill the budget, and reading them may derive further tables.
    return filter(None, (map if has_states else ordered_map)(explained, batches))


def _segments(
    rows: pa.RecordBatch, index: StateIndex, scheduling: Scheduling, sink: DerivedSink
) -> Segments:
    hops = read_hops(rows, index.tables, index.topology)
    owners = find_owners(hops, index.tables, scheduling)
    segments = cut_into_segments(hops, owners, index.topology, scheduling)
    segments = through_workers(segments, hops, index.topology, scheduling)
    segments, is_inferred = with_vcpus(segments, scheduling)
    sink.report(INFERRED_THREADS, int(owners.is_inferred.sum()))
    sink.report(INFERRED_VCPUS, len(unique(segments.hop[is_inferred])))
    return segments


def _hops(tables: Tables, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    """Leave out the hops of a request before its exchange starts, and of a reply after it ends.

    They are part of neither an exchange nor a journey outside any.
    """
    in_exchange = IdSet(
        to_numpy(batch["journey"])[is_valid(batch["exchange"])]
        for batch in tables.batches("hops", ["exchange", "journey"])
    )
    for batch in tables.batches("hops", columns):
        kept = is_valid(batch["exchange"]) | ~in_exchange.contains(to_numpy(batch["journey"]))
        yield filtered(batch, kept)


def _whole_exchanges(tables: Tables, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    """Join batches of hops, never parting those of one exchange."""
    pending: list[pa.RecordBatch] = []
    for batch in _hops(tables, columns):
        pending.append(batch)
        if sum(map(len, pending)) >= _BATCH_HOPS:
            rows = pa.concat_batches(pending)
            cut = int(np.flatnonzero(to_numpy(rows["hop"]) == 0).max(initial=0)) or len(rows)
            yield rows.slice(0, cut)
            pending = [rows.slice(cut)]
    if sum(map(len, pending)):
        yield pa.concat_batches(pending)


def _reasons_for_no_state(index: StateIndex, sink: DerivedSink) -> Int64s:
    """Say for each machine why it may lack states, and warn of those that cannot be used."""
    tables, topology = index.tables, index.topology
    reasons = np.full(len(topology.names) + 1, REASON["not_recorded"])
    observers = {topology.number(row["machine"]) for row in tables.rows("points")}
    unaligned = []
    for source, name in enumerate(topology.sources):
        owner = topology.machine_of_source[source]
        covered = []
        if any(tables.has_rows(table, name) for table in VCPU_TABLES):
            covered += np.flatnonzero(topology.host == owner).tolist()
        if tables.has_rows("thread_states", name):
            covered.append(owner)
        for machine in covered:
            if index.errors[machine if machine in observers else owner, source] != NONE:
                reasons[machine] = NONE
            elif machine in observers:
                sink.report(UNALIGNED, source=name, machine=topology.names[machine])
                unaligned.append(machine)
    reasons[unaligned] = REASON["unaligned"]
    return reasons


def _in_order(claims: Sequence[Claim]) -> Fields:
    """Join the claims. Here `hop` is a row of the batch."""
    waits = join_waits(
        [{"ts": p.start, "end": p.end, "hop": p.hop, **given} for p, given in claims if len(p)]
    )
    return take(waits, np.lexsort((waits["ts"], waits["hop"])))


def _merged(waits: Fields) -> Fields:
    """Join neighbours that differ in nothing but their times."""
    names = waits.keys() - {"ts", "end", "_error_ns"}
    is_first = np.logical_or.reduce([changes(waits[name]) for name in names])
    if is_first.all():
        return waits
    return take(waits, is_first) | {"end": waits["end"][np.roll(is_first, -1)]}


def _columns(waits: Fields, index: StateIndex) -> Columns:
    if "machine" in waits:
        topology, machines = index.topology, waits["machine"]
        waits |= {"_host": topology.host[machines], "_domain": topology.domain[machines]}
        if "_comm" in waits:
            waits["_comm"] = _with_guests_named(waits, index)
    starts = waits.pop("ts")
    columns: dict[str, Values] = {"ts": starts, "dur": waits.pop("end") - starts}
    texts = {"kind": list(KIND), "reason": list(REASON)}
    for name, values in waits.items():
        if (kind := WAITS.schema.field(name).type) == TEXT:
            columns[name] = labels(values, texts.get(name, index.names.all))
        else:
            columns[name] = null_if_negative(values.astype(f"int{kind.bit_width}", copy=False))
    return columns


def _with_guests_named(waits: Fields, index: StateIndex) -> Int64s:
    """Call a KVM guest's threads by what they do for it, as `vhost-128` tells a reader little."""
    topology = index.topology
    if not (threads := topology.guest_threads):
        return waits["_comm"]
    titles = index.names.codes(f"{topology.names[t.guest]}'s {t.title}" for t in threads.values())
    rows = topology.rows_of_threads(waits["machine"], waits["tid"])
    return np.where(rows == NONE, waits["_comm"], titles[rows])
