"""A finding, and its cases. A scheduler's quirk that delayed nobody is no finding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import (
    Array,
    Int64s,
    Mask,
    contiguous,
    filtered,
    is_in,
    is_valid,
    narrowed,
    to_numpy,
)
from tracekit.columns.groups import distinct_by_hash, rows_by_key
from tracekit.columns.intervals import MICROSECOND, MILLISECOND
from tracekit.columns.rows import NONE, Rows, unique
from tracekit.columns.strings import Names, map_to_ids
from tracekit.model.queries import exchanges_by_id
from tracekit.model.tables import Tables
from tracekit.model.topology import Topology
from tracekit.text import counted, format_latency

# An ordinary wake-up and switch take well under this, even on a loaded machine.
SHORTEST_DELAY_NS = MILLISECOND
# The least that one holder must add to a delay: a quarter of Xen's default rate limit.
_SHORTEST_PART_NS = 250 * MICROSECOND
# The least share of a round trip that a delay must have. A choice: less is not worth acting on.
_SMALLEST_SHARE = 0.2
# Packets outside any exchange are mostly acknowledgements, for which nobody waits, so they must
# be held up for longer.
_SHORTEST_ASIDE_NS = 5 * MILLISECOND

_COLUMNS = (
    *("ts", "dur", "exchange", "journey", "kind", "reason", "machine", "vcpu", "cpu", "tid"),
    *("holder_domain", "holder_tid", "_comm", "_holder", "_host", "_domain", "_error_ns"),
    "_call",
)


@dataclass(frozen=True)
class Cases(Rows):
    """`dur` is the delay, or `NONE` for a packet that never arrived."""

    ts: Int64s
    dur: Int64s
    exchange: Int64s
    journey: Int64s

    def victims(self) -> tuple[int, int]:
        """Count the exchanges, and the packets outside any."""
        inside = self.exchange != NONE
        return len(unique(self.exchange[inside])), len(unique(self.journey[~inside]))

    def worst(self) -> int:
        """Return the row of the longest delay, of an exchange if there is any."""
        inside = self.exchange != NONE
        return int(np.argmax(np.where(inside == inside.any(), self.dur, NONE - 1)))

    def toll(self) -> str:
        counts = zip(self.victims(), ("exchange", "packet"), strict=True)
        victims = " and ".join(counted(count, noun) for count, noun in counts if count)
        if len(self) == 1:
            return f"It delayed {victims} by {format_latency(self.dur[0])}."
        total, longest = format_latency(self.dur.sum()), format_latency(self.dur.max())
        return f"It delayed {victims}, by {total} in all and by up to {longest} at a time."


@dataclass(frozen=True)
class Finding:
    """`cause` is a sentence that names the mechanism, and `evidence` what more there is to say."""

    code: str
    machine: str | None
    cases: Cases
    cause: str
    evidence: str
    advice: str


def split_by(*columns: Array) -> Iterator[Int64s]:
    """Yield the rows of each distinct value of some columns, in order of first appearance."""
    return (rows for _, rows in rows_by_key(distinct_by_hash(*columns)[0]))


def commonest(values: Array) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])


@dataclass(frozen=True)
class Delays(Cases):
    """Waits for a CPU. Machines are numbered by the `Topology`, and threads' names by `Names`."""

    of_vcpu: Mask
    is_rate_limit: Mask
    machine: Int64s
    vcpu: Int64s
    cpu: Int64s
    holder: Int64s
    comm: Int64s
    holder_comm: Int64s
    tid: Int64s
    holder_tid: Int64s
    # The KVM guest whose vCPU or worker waited.
    guest: Int64s
    # How much it takes to matter to its exchange, or to its packet outside any.
    bar: Array

    def matter(self, chosen: Mask) -> Mask:
        """Mark the `chosen` that add up to their bar. Behind many neighbours, each is small."""
        lone_journey = np.where(self.exchange == NONE, self.journey, NONE)
        victims, _ = distinct_by_hash(self.exchange, lone_journey, self.machine)
        matter: Mask = chosen & (np.bincount(victims, self.dur * chosen)[victims] >= self.bar)
        return matter


def read_delays(tables: Tables, topology: Topology, names: Names) -> Delays:
    """Return the long waits for a CPU that somebody else held. `names` numbers their threads."""
    batches = [filtered(batch, _is_long(batch)) for batch in tables.batches("waits", _COLUMNS)]
    rows = pa.Table.from_batches(batches, narrowed(tables.schema("waits"), _COLUMNS))
    hosts, machines = (
        map_to_ids(topology.number, contiguous(rows[n])) for n in ("_host", "machine")
    )
    guests = topology.guest_numbers(hosts, to_numpy(rows["_domain"]))
    exchanges, is_rate_limit = to_numpy(rows["exchange"]), is_in(rows["reason"], "rate_limit")
    of_vcpu, tids = is_in(rows["kind"], "vcpu_runnable"), to_numpy(rows["tid"]).astype(np.int64)
    served, _ = topology.guests_of_threads(machines, tids)
    delays = Delays(
        to_numpy(rows["ts"]),
        to_numpy(rows["dur"]),
        exchanges,
        to_numpy(rows["journey"]),
        of_vcpu,
        is_rate_limit,
        np.where(guests == NONE, machines, guests),
        to_numpy(rows["vcpu"]).astype(np.int64),
        to_numpy(rows["cpu"]).astype(np.int64),
        topology.guest_numbers(hosts, to_numpy(rows["holder_domain"])),
        names.encode(rows["_comm"]),
        names.encode(rows["_holder"]),
        tids,
        to_numpy(rows["holder_tid"]).astype(np.int64),
        np.where(of_vcpu & topology.is_on_kvm[guests], guests, served),
        np.maximum(_bars(tables, exchanges), SHORTEST_DELAY_NS * ~is_rate_limit),
    )
    return delays[delays.matter(delays.of_vcpu) | delays.matter(~delays.of_vcpu)]


def _bars(tables: Tables, exchanges: Int64s) -> Array:
    """Return how long a wait must be to matter in each exchange, or outside any."""
    round_trips = to_numpy(exchanges_by_id(tables, exchanges, ["dur"])["dur"])
    any_answered = any(is_valid(batch[0]).any() for batch in tables.batches("exchanges", ["dur"]))
    aside = _SHORTEST_ASIDE_NS if any_answered else 0
    return np.where(exchanges == NONE, aside, _SMALLEST_SHARE * round_trips)


def _is_long(waits: pa.RecordBatch) -> Mask:
    dur = to_numpy(waits["dur"])
    is_long: Mask = (dur >= _SHORTEST_PART_NS) & (dur > to_numpy(waits["_error_ns"]))
    is_for_cpu = is_in(waits["kind"], "vcpu_runnable", "thread_runnable")
    # A caller's copy of a wait, and the backlog after one, would count it again.
    is_for_cpu &= ~is_valid(waits["_call"]) & ~is_in(waits["reason"], "backlog")
    return is_long & is_for_cpu & is_valid(waits["_holder"])
