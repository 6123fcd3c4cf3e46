"""Exchanges by the service that they were sent to. Percentiles across services mean little."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from tracekit.analysis.distribution import Distribution, Percentiles, slow_threshold
from tracekit.columns.arrow import Array, Int64s, filtered, is_in, nullable, to_numpy
from tracekit.columns.groups import distinct_by_hash, distinct_values, find, rows_by_key
from tracekit.columns.rows import NEVER, NO_ROWS, NONE
from tracekit.columns.spool import SpooledRows
from tracekit.columns.strings import Names
from tracekit.model.tables import Tables
from tracekit.text import counted, format_endpoint

EXCHANGE_COLUMNS = (
    *("ts", "dur", "protocol", "src", "dst", "dst_port", "connection", "reply_journey"),
    *("_given_up_ts", "_reply_bytes", "_endpoint", "_error", "_point", "_server_point"),
    "src_port",
)
# A port scan has a service for each packet. Only the busiest are described.
MOST_SERVICES = 1000

# Points in the machine that answers. Behind any other, the server can be anywhere.
SERVER_LAYERS = ("frontend", "socket")


@dataclass
class Service:
    """A server's address and port, by one protocol. `times` are those of its answered exchanges."""

    protocol: str
    dst: str
    dst_port: int | None
    count: int = 0
    times: Distribution = field(default_factory=Distribution)
    first_ts: int = NEVER
    last_ts: int = -NEVER
    # The numbers of its clients' addresses, in `Services.addresses`.
    client_codes: Int64s = field(default_factory=NO_ROWS.copy)
    clients: str = ""
    # The server as a reader knows it: by its machine, its name in TLS or DNS, or its address.
    host: str = ""
    # The guest or the threads that took its requests, if the server has no name.
    program: str | None = None
    application: str | None = None
    connections: int = 0
    # Where its exchanges were timed, if there is a choice.
    point: str | None = None
    # The points nearest the client and the server.
    routes: Counter[tuple[str, ...]] = field(default_factory=Counter)

    @property
    def name(self) -> str:
        endpoint = format_endpoint(self.host or self.dst, self.dst_port)
        return f"{endpoint} ({self.program})" if self.program else endpoint

    @property
    def spoken(self) -> str:
        return (self.application or self.protocol).removesuffix("/1")

    @property
    def title(self) -> str:
        """A service of span files has no protocol."""
        return f"{self.spoken} {self.name}" if self.protocol else self.name

    @property
    def where(self) -> str:
        """The SQL condition that picks its exchanges."""
        port = "" if self.dst_port is None else f" and dst_port = {self.dst_port}"
        return f"protocol = '{self.protocol}' and dst = '{self.dst}'{port}"

    @property
    def answered(self) -> int:
        return self.times.count

    @cached_property
    def round_trip(self) -> Percentiles | None:
        return self.times.percentiles() if self.answered else None

    @cached_property
    def slow_ns(self) -> int:
        """The time above which one of its exchanges stands out from the others."""
        return slow_threshold(self.times) if self.answered else NEVER

    @cached_property
    def slow(self) -> int:
        return self.times.count_above(self.slow_ns)


class Services:
    """The busiest services of some exchanges and TCP connections. `count` is the number of all."""

    def __init__(self, exchanges: SpooledRows, connections: SpooledRows, tables: Tables) -> None:
        self.addresses, self._protocols = Names(), Names()
        keys: Int64s = NO_ROWS
        counts: Array = np.zeros(0)
        for batch in chain(exchanges, connections):
            keys = np.append(keys, self._keys(batch))
            groups, firsts = distinct_by_hash(keys)
            counts = np.bincount(groups, np.append(counts, np.ones(len(batch))))
            keys = keys[firsts]
        self.count = len(keys)
        self._chosen = keys[np.argsort(-counts, kind="stable")[:MOST_SERVICES]]
        self.all = list(map(self._service, self._chosen.tolist()))
        for batch in exchanges:
            for service, rows in self._split(batch, "ts", "dur", "src", "_point", "_server_point"):
                self._add_exchanges(service, rows)
        self._name(connections, tables)

    def numbers(self, batch: pa.RecordBatch) -> Int64s:
        """Return each row's place in `all`, or `NONE`."""
        return find(self._keys(batch), self._chosen)

    def _split(
        self, batch: pa.RecordBatch, *columns: str
    ) -> Iterator[tuple[Service, pa.RecordBatch]]:
        wanted = batch.select(columns)
        for number, rows in rows_by_key(self.numbers(batch)):
            if number != NONE:
                yield self.all[number], wanted.take(nullable(rows))

    def _keys(self, batch: pa.RecordBatch) -> Int64s:
        address = self.addresses.encode(batch["dst"]).astype(np.int64)
        port = to_numpy(batch["dst_port"]) + 1
        keys: Int64s = (address << 20 | port) << 4 | self._protocols.encode(batch["protocol"])
        return keys

    def _service(self, key: int) -> Service:
        port = (key >> 4 & 0xFFFFF) - 1
        address = self.addresses[key >> 24]
        return Service(self._protocols[key & 15], address, None if port == NONE else port)

    def _add_exchanges(self, service: Service, rows: pa.RecordBatch) -> None:
        ts, dur = to_numpy(rows["ts"]), to_numpy(rows["dur"])
        service.count += len(rows)
        service.times.add(dur[dur != NONE])
        service.first_ts = min(service.first_ts, int(ts.min()))
        service.last_ts = max(service.last_ts, int((ts + dur.clip(min=0)).max()))
        clients = np.append(service.client_codes, self.addresses.encode(rows["src"]))
        service.client_codes = clients[distinct_by_hash(clients)[1]]
        taken, points = distinct_values(rows, ["_point", "_server_point"])
        service.routes.update(dict(zip(points, np.bincount(taken).tolist(), strict=True)))

    def _name(self, connections: Iterable[pa.RecordBatch], tables: Tables) -> None:
        said: dict[int, Counter[tuple[str | None, ...]]] = {id(s): Counter() for s in self.all}
        for batch in connections:
            for service, rows in self._split(batch, "server_name", "application"):
                service.connections += len(rows)
                groups, values = distinct_values(rows, ["server_name", "application"])
                said[id(service)].update(dict(zip(values, np.bincount(groups), strict=True)))
        points = tables.rows("points")
        machines = {row["point"]: row["machine"] for row in points if row["layer"] in SERVER_LAYERS}
        addresses: dict[str | None, set[str]] = defaultdict(set)
        for service in self.all:
            for (_, server_point), _ in service.routes.most_common(1):
                addresses[machines.get(server_point)].add(service.dst)
        for service in self.all:
            known = [values for values, _ in said[id(service)].most_common()]
            service.application = next((kind for _, kind in known if kind), None)
            # One address may serve many names, and then none of them is its own.
            names = {name for name, _ in known if name}
            service.host = names.pop() if len(names) == 1 else ""
            if service.routes:
                point, server_point = service.routes.most_common(1)[0][0]
                service.point = point if len(points) > 1 else None
                # Seen in one machine only, the requests may as well be leaving it.
                is_inside = (
                    server_point in machines and machines.get(point) != machines[server_point]
                )
                # A host of containers has many servers' addresses, and its name is none of theirs.
                if is_inside and len(addresses[machines[server_point]]) == 1:
                    service.host = machines[server_point]
                first, *others = service.client_codes.tolist()
                many = counted(len(service.client_codes), "client")
                service.clients = many if others else self.addresses[first]


def exchanges_of(service: Service, exchanges: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    port = NONE if service.dst_port is None else service.dst_port
    for batch in exchanges:
        own = is_in(batch["protocol"], service.protocol) & is_in(batch["dst"], service.dst)
        yield filtered(batch, own & (to_numpy(batch["dst_port"]) == port))
