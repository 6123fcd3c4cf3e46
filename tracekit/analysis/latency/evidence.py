"""All that is known of each service's time, gathered in a few passes for the verdicts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.exchanges import read_exchanges, unused_connections
from tracekit.analysis.latency.services import EXCHANGE_COLUMNS, Service, Services
from tracekit.analysis.latency.setbacks import CONNECTION_COLUMNS, Setback, Setup, find_setbacks
from tracekit.analysis.latency.waits import WAIT_LABELS, WaitTotal, WaitTotals, without_lone_machine
from tracekit.columns.arrow import Array, Int64s, filtered, is_in, nullable, to_numpy
from tracekit.columns.groups import IdSet, distinct_values, rows_by_key
from tracekit.columns.rows import NEVER, NONE
from tracekit.columns.spool import SpooledRows
from tracekit.model.tables import Tables
from tracekit.model.topology import Topology

# Redis holds these until there is work, as a job queue's idle workers want.
_BLOCKING_COMMANDS = (
    *("BLPOP", "BRPOP", "BLMOVE", "BLMPOP", "BRPOPLPUSH", "BZPOPMIN", "BZPOPMAX", "BZMPOP"),
    *("XREAD", "XREADGROUP"),
)


@dataclass
class Group:
    """The slow exchanges of a service, or its usual ones. Times are sums over them, in ns."""

    count: int = 0
    total: int = 0
    # Their connections' round trips, whole and from the capture point to the client.
    rtt: int = 0
    rtt_to_client: int = 0
    # Without a handshake: the most of their time that the path to the server can have taken.
    path_bound: int = 0
    reply_bytes: int = 0
    # The id of the slowest, its time, and its connection.
    worst: tuple[int, int, int | None] = (NONE, NONE, None)
    waits: WaitTotals = field(default_factory=WaitTotals)
    # By how much each finding delayed them.
    findings: Counter[int] = field(default_factory=Counter)

    @property
    def totals(self) -> list[WaitTotal]:
        return self.waits.largest_first()


@dataclass
class Evidence:
    service: Service
    usual: Group = field(default_factory=Group)
    slow: Group = field(default_factory=Group)
    setbacks: Sequence[Setback] = ()
    setup: Setup = field(default_factory=Setup)
    # Requests that are neither slow nor failures, by their reason in `wording`.
    left_out: Counter[str] = field(default_factory=Counter)
    # Of a service without exchanges: how long its connections lasted, and stood still, by stall.
    streamed_ns: int = 0
    stalls: Counter[tuple[str, bool]] = field(default_factory=Counter)
    # Another service called it, or connections waited for its answers.
    is_backend: bool = False


@dataclass(frozen=True)
class Traffic:
    """`evidence` is about the busiest of `service_count` services."""

    exchanges: SpooledRows
    connections: SpooledRows
    evidence: list[Evidence]
    service_count: int


def gather(tables: Tables, whole: Tables, where: str | None) -> Traffic:
    """`tables` may be a selection of `whole`, in which its exchanges have all of their parts."""
    exchanges = read_exchanges(tables, EXCHANGE_COLUMNS, where)
    connections = _connections(tables, whole, exchanges, where is None)
    exchanges, blocking = _without_blocking(exchanges)
    services = Services(exchanges, connections, whole)
    setbacks = find_setbacks(services, exchanges, connections, whole)
    evidence = [
        Evidence(
            service,
            setbacks=setbacks.found[number],
            setup=setbacks.setups[number],
            left_out=setbacks.left_out[number],
        )
        for number, service in enumerate(services.all)
    ]
    for batch in blocking:
        for number, rows in rows_by_key(services.numbers(batch)):
            if number != NONE:
                evidence[number].left_out["blocking"] += len(rows)
    groups = [group for each in evidence for group in (each.usual, each.slow)]
    group_of = _sort_exchanges(services, exchanges, connections, groups)
    for batch, numbers in _by_group(whole, "waits", (*WAIT_LABELS, "dur"), group_of):
        rows = without_lone_machine(batch, whole).append_column("group", nullable(numbers))
        found, values = distinct_values(rows, ["group", *WAIT_LABELS])
        totals = np.bincount(found, to_numpy(rows["dur"])).tolist()
        for (number, *labels), total in zip(values, totals, strict=True):
            groups[number].waits.add(labels, int(total))
    for batch, numbers in _by_group(whole, "_finding_cases", ("finding", "dur"), group_of):
        durations = to_numpy(batch["dur"], 0)
        for key, rows in rows_by_key(numbers.astype(np.int64) << 32 | to_numpy(batch["finding"])):
            groups[key >> 32].findings[key & 0xFFFFFFFF] += int(durations[rows].sum())
    _name_programs(evidence, whole, group_of)
    _add_streams(evidence, services, connections, whole)
    _mark_backends(evidence, whole, group_of)
    return Traffic(exchanges, connections, evidence, services.count)


def _without_blocking(exchanges: SpooledRows) -> tuple[SpooledRows, SpooledRows]:
    """Set apart the requests that ask their server to wait, whose time is no delay."""
    marks = [is_in(batch["_endpoint"], *_BLOCKING_COMMANDS) for batch in exchanges]
    blocking = SpooledRows(exchanges.schema)
    if not any(mark.any() for mark in marks):
        return exchanges, blocking
    blocking.extend(map(filtered, exchanges, marks))
    return SpooledRows(exchanges.schema, map(filtered, exchanges, map(np.invert, marks))), blocking


def _connections(
    tables: Tables, whole: Tables, exchanges: SpooledRows, with_unused: bool
) -> SpooledRows:
    """Read the TCP connections that carried some exchanges, and perhaps those that carried none."""
    schema = pa.schema(map(whole.schema("connections").field, CONNECTION_COLUMNS))
    rows = SpooledRows(schema)

    def add(source: Tables, chosen: IdSet) -> None:
        for batch in source.batches("connections", CONNECTION_COLUMNS):
            is_chosen = chosen.contains(to_numpy(batch["connection"]))
            rows.extend([filtered(batch, is_chosen & is_in(batch["protocol"], "TCP"))])

    add(whole, IdSet(to_numpy(batch["connection"]) for batch in exchanges))
    if with_unused:
        add(tables, unused_connections(whole))
    return rows


def _sort_exchanges(
    services: Services, exchanges: SpooledRows, connections: SpooledRows, groups: Sequence[Group]
) -> Array:
    """Fill the groups, and return each answered exchange's by its id. Any other's is `NONE`."""
    rtts = np.zeros((2, _id_count(connections, "connection")), np.int64)
    bounds = np.full(rtts.shape[1], NEVER)
    for batch in connections:
        bounds[to_numpy(batch["connection"])] = to_numpy(batch["_server_ack_ns"], NEVER)
        halves = [to_numpy(batch[f"_{end}_rtt_ns"], 0) for end in ("server", "client")]
        rtts[:, to_numpy(batch["connection"])] = halves[0] + halves[1], halves[1]
    group_of = np.full(_id_count(exchanges, "exchange"), NONE, np.int16)
    limits = np.array([service.slow_ns for service in services.all] + [0])
    for batch in exchanges:
        ids, dur, connection = (to_numpy(batch[n]) for n in ("exchange", "dur", "connection"))
        service, sizes = services.numbers(batch), to_numpy(batch["_reply_bytes"], 0)
        numbers = np.where(
            np.minimum(service, dur) < 0, NONE, 2 * service + (dur > limits[service])
        )
        group_of[ids] = numbers
        for number, rows in rows_by_key(numbers):
            if number != NONE:
                group, worst = groups[number], rows[dur[rows].argmax()]
                rtt, to_client = _at(rtts, connection[rows]).sum(axis=1).tolist()
                group.count, group.total = (
                    group.count + len(rows),
                    group.total + int(dur[rows].sum()),
                )
                group.rtt, group.rtt_to_client = group.rtt + rtt, group.rtt_to_client + to_client
                group.path_bound += int(np.minimum(_at(bounds, connection[rows]), dur[rows]).sum())
                group.reply_bytes += int(sizes[rows].sum())
                if dur[worst] > group.worst[1]:
                    group.worst = (
                        int(ids[worst]),
                        int(dur[worst]),
                        batch["connection"][worst].as_py(),
                    )
    return group_of


def _id_count(rows: SpooledRows, column: str) -> int:
    """Leave room for a last entry, which stands for any id that is null or not among the rows."""
    return max((int(to_numpy(batch[column]).max()) for batch in rows), default=0) + 2


def _at(by_id: Array, ids: Int64s) -> Array:
    found: Array = by_id.take(np.minimum(ids, by_id.shape[-1] - 1), axis=-1)
    return found


def _by_group(
    tables: Tables, table: str, columns: Sequence[str], group_of: Array
) -> Iterator[tuple[pa.RecordBatch, Array]]:
    for batch in tables.batches(table, ["exchange", *columns]):
        numbers = _at(group_of, to_numpy(batch["exchange"]))
        yield filtered(batch, numbers != NONE), numbers[numbers != NONE]


def _name_programs(evidence: Sequence[Evidence], tables: Tables, group_of: Array) -> None:
    """A service without a name is known by the threads that read its requests, or its KVM guest."""
    topology, points = Topology(tables), tables.rows("points")
    sockets = [row["point"] for row in points if row["layer"] == "socket"]
    comms = {(row["machine"], row["tid"]): row["comm"] for row in tables.rows("_threads")}
    readers: list[Counter[str | None]] = [Counter() for _ in evidence]
    columns = ("to_point", "_to_machine", "_to_tid")
    for batch, numbers in _by_group(tables, "hops", columns, group_of) if sockets else ():
        rows = batch.append_column("service", nullable(numbers >> 1))
        rows = filtered(rows, is_in(rows["to_point"], *sockets))
        found, values = distinct_values(rows, ["service", *columns[1:]])
        for (number, machine, tid), count in zip(values, np.bincount(found).tolist(), strict=True):
            readers[number][comms.get((machine, tid))] += count
    behind = {
        row["point"]: topology.guest_behind(row["machine"], row["_device"] or row["interface"])
        for row in points
    }
    for each, names in zip(evidence, readers, strict=True):
        service = each.service
        if service.host:
            continue
        service.program = max(names, key=names.__getitem__, default=None)
        for (_, server_point), _ in service.routes.most_common(1):
            guest = behind.get(server_point, NONE)
            # Seen at the tap alone, it is the guest's only if its worker ran in the server's turn.
            if topology.is_on_kvm[guest] and any(c.kind == "running" for c in each.usual.totals):
                service.program = topology.names[guest]


def _add_streams(
    evidence: Sequence[Evidence], services: Services, connections: SpooledRows, tables: Tables
) -> None:
    """A one-way stream has no exchanges, so its stalls are counted as they are."""
    is_stream = np.array([not each.service.count for each in evidence] + [False])
    if not is_stream.any():
        return
    owner = np.full(_id_count(connections, "connection"), NONE, np.int16)
    for batch in connections:
        service = services.numbers(batch)
        owner[to_numpy(batch["connection"])] = np.where(is_stream[service], service, NONE)
        for number, rows in rows_by_key(np.where(is_stream[service], service, NONE)):
            if number != NONE:
                evidence[number].streamed_ns += int(to_numpy(batch["dur"])[rows].sum())
    for batch in tables.batches("_tcp_stalls", ["connection", "stall", "from_client", "dur"]):
        numbers = _at(owner, to_numpy(batch["connection"]))
        rows = filtered(batch.append_column("service", nullable(numbers)), numbers != NONE)
        found, values = distinct_values(rows, ["service", "stall", "from_client"])
        totals = np.bincount(found, to_numpy(rows["dur"])).tolist()
        for (number, stall, from_client), total in zip(values, totals, strict=True):
            evidence[number].stalls[stall, from_client] += int(total)


def _mark_backends(evidence: Sequence[Evidence], tables: Tables, group_of: Array) -> None:
    calls = np.zeros(len(evidence))
    for _, numbers in _by_group(tables, "_calls", (), group_of):
        calls += np.bincount(numbers >> 1, minlength=len(evidence))
    has_others = any(each.service.protocol != "DNS" and each.service.count for each in evidence)
    for each, count in zip(evidence, calls.tolist(), strict=True):
        is_resolver = has_others and each.service.protocol == "DNS"
        each.is_backend = is_resolver or 2 * count > each.service.answered
