"""The waits for a CPU that mattered. A scheduler's quirk that delayed nobody is no finding."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, Mask, is_in, is_valid, to_numpy
from tracekit.columns.groups import distinct_by_hash
from tracekit.columns.intervals import MICROSECOND, MILLISECOND
from tracekit.columns.rows import NONE
from tracekit.correlate.findings.cases import Cases
from tracekit.correlate.waits.roster import Roster, translated
from tracekit.model.queries import exchanges_by_id
from tracekit.model.tables import Tables

SHORTEST_DELAY_NS = MILLISECOND
# Of one holder's part in a delay. It is enough for the rate limit, which is 1 ms by default.
_SHORTEST_PART_NS = 250 * MICROSECOND
# Of its exchange's round trip.
_SMALLEST_SHARE = 0.2
# Beside exchanges, other packets are mostly acknowledgements, for which nobody waits.
_SHORTEST_ASIDE_NS = 5 * MILLISECOND

_COLUMNS = (
    *("ts", "dur", "exchange", "journey", "kind", "reason", "machine", "vcpu", "cpu"),
    *("holder_domain", "_comm", "_holder", "_host", "_domain", "_error_ns"),
)


@dataclass(frozen=True)
class Delays(Cases):
    """Machines are numbered by a `Roster`, and thread names by `read_delays`."""

    of_vcpu: Mask
    is_rate_limit: Mask
    machine: Int64s
    vcpu: Int64s
    cpu: Int64s
    holder: Int64s
    comm: Int64s
    holder_comm: Int64s
    # How much it takes to matter to its exchange, or to its packet outside any.
    bar: Array

    def matter(self, chosen: Mask) -> Mask:
        """Mark the `chosen` that add up to their bar. Behind many neighbours, each is small."""
        lone_journey = np.where(self.exchange == NONE, self.journey, NONE)
        victims, _ = distinct_by_hash(self.exchange, lone_journey, self.machine)
        matter: Mask = chosen & (np.bincount(victims, self.dur * chosen)[victims] >= self.bar)
        return matter


def read_delays(tables: Tables, roster: Roster) -> tuple[Delays, list[str]]:
    """Return the long waits that somebody else caused, and the names of their threads."""
    batches = [batch.filter(_is_long(batch)) for batch in tables.batches("waits", _COLUMNS)]
    schema = pa.schema(map(tables.schema("waits").field, _COLUMNS))
    rows = pa.Table.from_batches(batches, schema)
    hosts, of_vcpu = translated(rows["_host"], roster.number), is_in(rows["kind"], "vcpu_runnable")
    names: dict[str, int] = {}
    exchanges, is_rate_limit = to_numpy(rows["exchange"]), is_in(rows["reason"], "rate_limit")

    def number_of_name(name: str) -> int:
        return names.setdefault(name, len(names))

    delays = Delays(
        to_numpy(rows["ts"]),
        to_numpy(rows["dur"]),
        exchanges,
        to_numpy(rows["journey"]),
        of_vcpu,
        is_rate_limit,
        np.where(
            hosts == NONE,
            translated(rows["machine"], roster.number),
            roster.of_domains(hosts, to_numpy(rows["_domain"])),
        ),
        to_numpy(rows["vcpu"]).astype(np.int64),
        to_numpy(rows["cpu"]).astype(np.int64),
        roster.of_domains(hosts, to_numpy(rows["holder_domain"])),
        translated(rows["_comm"], number_of_name),
        translated(rows["_holder"], number_of_name),
        np.maximum(_bars(tables, exchanges), SHORTEST_DELAY_NS * ~is_rate_limit),
    )
    return delays[delays.matter(of_vcpu) | delays.matter(~of_vcpu)], list(names)


def _bars(tables: Tables, exchanges: Int64s) -> Array:
    """Return how long a wait must be to matter in each exchange, or outside any."""
    round_trips = to_numpy(exchanges_by_id(tables, exchanges, ["dur"])["dur"])
    any_answered = any(is_valid(batch[0]).any() for batch in tables.batches("exchanges", ["dur"]))
    aside = _SHORTEST_ASIDE_NS if any_answered else 0
    return np.where(exchanges == NONE, aside, _SMALLEST_SHARE * round_trips)


def _is_long(waits: pa.RecordBatch) -> Mask:
    dur = to_numpy(waits["dur"])
    is_long: Mask = (dur >= _SHORTEST_PART_NS) & (dur > to_numpy(waits["_error_ns"]))
    return is_long & is_valid(waits["_holder"])
