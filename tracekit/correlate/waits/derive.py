"""Derive `waits` from `hops`, a batch or so at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Int64s, is_valid, labels, null_if_negative, to_numpy
from tracekit.columns.groups import IdSet
from tracekit.columns.intervals import Stretches
from tracekit.columns.rows import NONE
from tracekit.correlate.waits.charging import KIND, REASON, Charger, Charges
from tracekit.correlate.waits.hops import HopReader
from tracekit.correlate.waits.legs import cut_into_legs, with_vcpus
from tracekit.correlate.waits.roster import Roster, lookup
from tracekit.correlate.waits.senders import PROMPT_NS, find_senders
from tracekit.correlate.waits.states import VCPU_TABLES, Scheduling, has_scheduling
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Columns
from tracekit.model.tables import DerivedSink, Tables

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
    "in {count} exchanges the server's thread is inferred: the request woke it, and it ran as the "
    "reply left; recording net:* tracepoints would tell",
)

# States are read again for each round of hops, and only those that the round touches are kept.
_ROUND_ROWS = 1 << 16
_COPIED = ("exchange", "journey", "hop")


def derive_waits(tables: Tables, sink: DerivedSink) -> None:
    if not has_scheduling(tables):
        _emit_unexplained(tables, sink)
        return
    roster = Roster(tables)
    reader, unknown = HopReader(tables, roster), _reasons_for_no_state(tables, roster, sink)
    for rows in _rounds(tables):
        hops = reader.read(rows)
        stretches = Stretches(hops.first.ts - 2 * PROMPT_NS, hops.last.ts + PROMPT_NS)
        scheduling = Scheduling(tables, roster, stretches)
        senders = find_senders(hops, tables, scheduling)
        legs, is_inferred = with_vcpus(cut_into_legs(hops, senders, roster, scheduling), scheduling)
        sink.report(INFERRED_THREADS, int(senders.is_inferred.sum()))
        sink.report(INFERRED_VCPUS, len(np.unique(legs.hop[is_inferred])))
        charges = Charger(legs, roster, scheduling, unknown).charges()
        sink.emit("waits", _columns(rows, charges, roster, list(scheduling.comms)))


def _emit_unexplained(tables: Tables, sink: DerivedSink) -> None:
    for batch in _hops(tables, ["ts", "dur", *_COPIED]):
        lasting = to_numpy(batch["dur"], 0) != 0
        rows = batch if lasting.all() else batch.filter(lasting)
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        sink.emit("waits", {**columns, "kind": "unexplained", "reason": "not_recorded"})


def _hops(tables: Tables, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Leave out the hops of a request before its exchange starts, and of a reply after it ends.

    They are part of neither an exchange nor a journey outside any.
    """
    in_exchange = IdSet(
        to_numpy(batch["journey"])[is_valid(batch["exchange"])]
        for batch in tables.batches("hops", ["exchange", "journey"])
    )
    for batch in tables.batches("hops", columns):
        kept = is_valid(batch["exchange"]) | ~in_exchange.contains(to_numpy(batch["journey"]))
        yield batch if kept.all() else batch.filter(kept)


def _rounds(tables: Tables) -> Iterator[pa.RecordBatch]:
    """Join batches of hops, never parting those of one exchange."""
    pending: list[pa.RecordBatch] = []
    for batch in _hops(tables):
        pending.append(batch)
        if sum(map(len, pending)) >= _ROUND_ROWS:
            rows = pa.concat_batches(pending)
            cut = int(np.flatnonzero(to_numpy(rows["hop"]) == 0).max(initial=0)) or len(rows)
            yield rows.slice(0, cut)
            pending = [rows.slice(cut)]
    if sum(map(len, pending)):
        yield pa.concat_batches(pending)


def _reasons_for_no_state(tables: Tables, roster: Roster, sink: DerivedSink) -> Int64s:
    """Say for each machine why it may lack states, and warn of those that cannot be used."""
    reasons = lookup([REASON["not_recorded"]] * len(roster.names))
    observers = {roster.number(row["machine"]) for row in tables.rows("points")}
    unaligned = []
    for source, name in enumerate(roster.sources):
        owner = roster.machine_of_source[source]
        covered = []
        if any(tables.has_rows(table, name) for table in VCPU_TABLES):
            covered += np.flatnonzero(roster.host == owner).tolist()
        if tables.has_rows("thread_states", name):
            covered.append(owner)
        for machine in covered:
            if roster.errors[machine if machine in observers else owner, source] != NONE:
                reasons[machine] = NONE
            elif machine in observers:
                sink.report(UNALIGNED, source=name, machine=roster.names[machine])
                unaligned.append(machine)
    reasons[unaligned] = REASON["unaligned"]
    return reasons


def _columns(hops: pa.RecordBatch, charges: Charges, roster: Roster, comms: list[str]) -> Columns:
    holding_domain = np.where(charges.kind == KIND["vcpu_runnable"], charges.holder_machine, NONE)
    holder = np.where(charges.holder_comm != NONE, charges.holder_comm + len(roster.names), NONE)
    return {
        "ts": charges.start,
        "dur": charges.end - charges.start,
        **{name: hops[name].take(charges.hop) for name in _COPIED},
        "kind": labels(charges.kind, list(KIND)),
        "reason": labels(charges.reason, list(REASON)),
        "machine": roster.column(charges.machine),
        "vcpu": _small(charges.vcpu),
        "tid": _small(charges.tid),
        "cpu": _small(charges.cpu),
        "holder_machine": roster.column(charges.holder_machine),
        "holder_domain": _small(roster.domain[holding_domain]),
        "holder_tid": _small(charges.holder_tid),
        "_comm": labels(charges.comm, comms),
        "_holder": labels(np.maximum(holding_domain, holder), roster.names + comms),
        "_host": roster.column(roster.host[charges.machine]),
        "_domain": _small(roster.domain[charges.machine]),
        "_error_ns": null_if_negative(charges.error),
    }


def _small(values: Int64s) -> pa.Array:
    return null_if_negative(values.astype(np.int32))
