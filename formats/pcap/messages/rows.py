"""A request, which is all that leaves this package, and the batches in which it does."""

from collections import Counter
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import NamedTuple

import pyarrow as pa

from tracekit.model.catalog.spans import REQUESTS
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Sink
from tracekit.model.schema import TEXT


class Route(NamedTuple):
    src: str
    dst: str
    src_port: int
    dst_port: int

    def reversed(self) -> "Route":
        return Route(self.dst, self.src, self.dst_port, self.src_port)


@dataclass(slots=True)
class Request:
    """A row of `_requests`. `route` leads from the client to the server."""

    route: Route
    protocol: str
    raw_ts: int
    frame: int
    identity: int
    method: str | None = None
    target: str | None = None
    host: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    parent_id: str | None = None
    code: int | None = None
    end: int | None = None


_FIELDS = [field.name for field in fields(Request)][1:]
_COLUMNS = [*Route._fields, *_FIELDS[:-1], "_raw_end"]
_fields_of = attrgetter(*_FIELDS)


class RequestRows:
    """Collects finished requests, and counts problems, until they are flushed to a sink."""

    def __init__(self) -> None:
        self._requests: list[tuple[object, ...]] = []
        # Takes a request as one tuple: its route's fields, then its others.
        self.add_fields = self._requests.append
        self.problems: Counter[Problem] = Counter()

    def add(self, request: Request) -> None:
        self.add_fields(request.route + _fields_of(request))

    def flush(self, sink: Sink) -> None:
        for problem, count in self.problems.items():
            sink.report(problem, count)
        self.problems.clear()
        if self._requests:
            columns = zip(_COLUMNS, zip(*self._requests, strict=True), strict=True)
            sink.emit("_requests", {name: _column(name, values) for name, values in columns})
            self._requests.clear()


def _column(name: str, values: tuple[object, ...]) -> pa.Array:
    kind = REQUESTS.schema.field(name).type
    return pa.array(values, pa.string() if kind == TEXT else kind)
