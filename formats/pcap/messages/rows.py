"""The rows that leave this package, and the batches in which they do."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import labels, null_if_negative, nullable
from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages._conversation import (
    CONVERSATION_FIELDS,
    Request,
    coded,
    integers,
    tabulate,
)
from tracekit.model.catalog.spans import CONVERSATIONS, DNS_ANSWERS, REQUESTS
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Sink, Values
from tracekit.model.schema import TEXT, Table

RouteFields = tuple[str, str, int, int, int]

_ROUTE_COLUMNS = ("src", "dst", "src_port", "dst_port", "_segment")
_ANSWER_COLUMNS = ("raw_ts", "_raw_end", "src", "dst", "_segment", "name", "address")
_PROTOCOLS = {"HTTP/1": "HTTP", "gRPC": "HTTP/2"}


class Route(NamedTuple):
    src: str
    dst: str
    src_port: int
    dst_port: int
    segment: int


class Rows:
    """Collects finished rows, and counts problems, until they are flushed to a sink."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.conversations: list[tuple[object, ...]] = []
        self.answers: list[tuple[object, ...]] = []
        # For a network, a client and an address: each name that led there, and since when.
        self.names: dict[tuple[int, str, str], list[tuple[int, str]]] = {}
        self.problems: Counter[Problem] = Counter()

    def flush(self, sink: Sink) -> None:
        for problem, count in self.problems.items():
            sink.report(problem, count)
        self.problems.clear()
        if self.requests:
            sink.emit(REQUESTS.name, _request_columns(self.requests))
            self.requests.clear()
        for table, names, rows in (
            (CONVERSATIONS, _ROUTE_COLUMNS + CONVERSATION_FIELDS, self.conversations),
            (DNS_ANSWERS, _ANSWER_COLUMNS, self.answers),
        ):
            if rows:
                sink.emit(table.name, _columns(table, names, rows))
                rows.clear()


def make_room(remembered: dict[Any, Any]) -> list[Any]:
    """Remove and return the older half of what is remembered of DNS, if it is at the limit."""
    if len(remembered) <= limits.MAX_OPEN_QUERIES:
        return []
    return list(map(remembered.pop, list(islice(remembered, len(remembered) // 2))))


def _columns(
    table: Table, names: Sequence[str], rows: Sequence[tuple[Any, ...]]
) -> dict[str, pa.Array]:
    def column(place: int, kind: pa.DataType) -> pa.Array:
        if kind == TEXT:
            return labels(*coded(rows, place))
        values, known = integers(rows, place)
        return nullable(values.astype(f"int{kind.bit_width}", copy=False), known)

    return {name: column(at, table.schema.field(name).type) for at, name in enumerate(names)}


def _request_columns(requests: list[Request]) -> dict[str, Values]:
    numbers, texts, routes = tabulate(requests)
    chosen = nullable(numbers.pop("route"))
    columns: dict[str, Any] = dict(numbers)
    columns |= {n: v.take(chosen) for n, v in _columns(REQUESTS, _ROUTE_COLUMNS, routes).items()}
    columns |= {n: labels(*text) for n, text in texts.items() if any(text[1])}
    application = columns["application"]
    protocols = [_PROTOCOLS.get(name, name) for name in application.dictionary.to_pylist()]
    names, codes = np.unique(protocols, return_inverse=True)
    columns["protocol"] = labels(codes[application.indices.to_numpy()], names.tolist())
    for frame, time in ("reply_frame", "raw_reply"), ("end_frame", "_raw_end"):
        columns |= {name: nullable(numbers[name], numbers[frame] > 0) for name in (frame, time)}
    columns["code"] = null_if_negative(numbers["code"].astype(np.int32))
    for name in "error", "multiplexed", "expects_reply":
        columns[name] = nullable(numbers[name] > 0, numbers[name] >= 0)
    return columns
