"""The requests that a trace is opened on: each verdict's worst, and then the slowest."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

import pyarrow as pa

from tracekit.analysis.latency.steps import STEP_KEY, StepNames
from tracekit.analysis.latency.waits import described
from tracekit.analysis.requests.critical_path import Step, critical_path
from tracekit.columns.arrow import Array, is_in, is_valid, to_numpy
from tracekit.converters.timeline.shapes import Colour
from tracekit.model.catalog.waits import KINDS
from tracekit.model.queries import leading_rows, rows_with
from tracekit.model.tables import Tables, unselected
from tracekit.text import format_endpoint

# With their steps, this many fit on a laptop's screen above the tracks that explain them.
_MOST_CASES, _MOST_VERDICTS = 5, 3
# Enough of the longest spans to hold those of several traces.
_SPANS_SEARCHED = 1000
# The verdicts about time that passed before any request was sent.
_SETUP_CAUSES = ("dns", "connect")

Row = dict[str, Any]


@dataclass(frozen=True)
class Part:
    """A stretch of a case. Its own parts lie inside it, in order."""

    name: str
    ts: int
    dur: int
    colour: Colour
    arguments: Mapping[str, object] = field(default_factory=dict)
    parts: Sequence["Part"] = ()


@dataclass(frozen=True)
class Case:
    """`cause` says in brief what took most of its time, and `wait` is the longest wait in that."""

    whole: Part
    cause: str
    wait: Row | None = None
    exchange: int | None = None
    connection: int | None = None
    trace_id: str | None = None


def wait_colour(kind: str) -> Colour:
    if colour := KINDS[kind].colour:
        return Colour[colour.upper()]
    return Colour.GREEN if kind == "running" else Colour.MIST


def find_cases(tables: Tables, verdicts: Sequence[Row]) -> list[Case]:
    """Only what the selection holds can be a case."""
    first = verdicts[0] if verdicts else {}
    if tables.has_rows("exchanges") or tables.has_rows("connections"):
        problems = [row for row in verdicts if row["cause"] != "healthy"][:_MOST_VERDICTS]
        if cases := _TrafficCases(tables, problems, first).all():
            return cases
    return list(_span_cases(tables, first)) if tables.has_rows("spans") else []


class _TrafficCases:
    def __init__(self, tables: Tables, problems: Sequence[Row], first: Row) -> None:
        self._tables, self._problems = tables, problems
        self._steps = StepNames(unselected(tables))
        worst = [row["exchange"] for row in problems]
        self._slowest = _slowest(tables, first)
        ids = [*worst, *self._slowest]
        self._exchanges = _by_id(tables, "exchanges", "exchange", ids)
        wanted = [row["_connection"] for row in problems]
        wanted += [row["connection"] for row in self._exchanges.values()]
        self._connections = _by_id(tables, "connections", "connection", wanted)
        whole, ids = unselected(tables), list(self._exchanges)
        self._hops = _rows(whole, "hops", "exchange", ids)
        self._waits = _rows(whole, "waits", "exchange", ids)
        calls = [wait["_call"] for wait in self._waits]
        self._calls = _by_id(whole, "_calls", "exchange", calls)

    def all(self) -> list[Case]:
        wanted = [(row["exchange"], row["_connection"], row["cause"]) for row in self._problems]
        wanted += [(exchange, None, None) for exchange in self._slowest]
        cases: dict[tuple[int | None, int | None], Case] = {}
        seen: list[int] = []
        for exchange, connection, cause in wanted:
            request = self._exchanges.get(exchange)
            carrier = self._connections.get(request["connection"] if request else connection)
            # A call is a part of its caller's case already.
            if request and request["parent"] in seen:
                seen.append(request["exchange"])
                continue
            seen += [exchange] if exchange else []
            if request or (carrier and exchange is None):
                case = self._case(request, carrier, cause in _SETUP_CAUSES)
                cases.setdefault((case.exchange, case.connection), case)
        return list(cases.values())[:_MOST_CASES]

    def _case(self, request: Row | None, carrier: Row | None, with_setup: bool) -> Case:
        if request and not (with_setup and carrier):
            return self._request(request, carrier)
        assert carrier is not None
        parts = list(_setup(carrier))
        if request:
            parts.append(self._request(request, carrier).whole)
        start = min([carrier["ts"], *(part.ts for part in parts)])
        end = parts[-1].ts + parts[-1].dur if request else carrier["ts"] + carrier["dur"]
        cause = max(parts, key=lambda part: part.dur).name if parts else "no handshake was seen"
        if not request and carrier["outcome"] in ("reset", "refused", "unanswered"):
            cause = f"the connection was {carrier['outcome']}"
        arguments = _ends(carrier) | {"connection": carrier["connection"], "cause": cause}
        name = f"Connection to {arguments['server']}"
        whole = Part(name, start, end - start, Colour.BLUE, arguments, parts)
        exchange = request["exchange"] if request else None
        return Case(whole, cause, None, exchange, carrier["connection"])

    def _request(self, request: Row, carrier: Row | None) -> Case:
        exchange, ts, dur = request["exchange"], request["ts"], request["dur"]
        waits = [wait for wait in self._waits if wait["exchange"] == exchange]
        main = _main_wait(waits)
        cause = described(main).clause if main else "no reply was seen"
        if dur is None:
            # It waited for as long as its connection lasted.
            is_tcp = carrier and carrier["protocol"] == "TCP"
            dur = max(carrier["ts"] + carrier["dur"] - ts, 0) if carrier and is_tcp else 0
            if carrier and carrier["outcome"] == "reset":
                cause = "the connection was reset before any reply"
        parts = [
            Part(
                self._steps.name(*(hop[name] for name in STEP_KEY)),
                hop["ts"],
                hop["dur"],
                Colour.MIST,
                {"error_ns": hop["error_ns"]},
                list(self._by_call([wait for wait in waits if wait["hop"] == hop["hop"]])),
            )
            for hop in self._hops
            if hop["exchange"] == exchange and hop["dur"]
        ]
        arguments = _ends(request) | {name: request[name] for name in ("exchange", "connection")}
        arguments |= {"cause": cause, "holder": main and main["_holder"]}
        name = f"{request['_endpoint'] or request['protocol']} {arguments['server']}"
        colour = Colour.RED if request["dur"] is None else Colour.BLUE
        whole = Part(name, ts, dur, colour, arguments, parts)
        return Case(
            whole, described(main).label if main else cause, main, exchange, request["connection"]
        )

    def _by_call(self, waits: Sequence[Row]) -> Iterator[Part]:
        """Waits that were a backend's go under the call to it."""
        for call, own in groupby(waits, itemgetter("_call")):
            parts = list(_merged(list(own), _wait_part))
            if call in self._calls:
                name = f"call to {self._calls[call]['callee']}"
                yield _around(parts, name, Colour.LILAC, {"exchange": call})
            else:
                yield from parts


def _slowest(tables: Tables, verdict: Row) -> list[int]:
    """List the slowest exchanges, those of a verdict's service before any other."""

    def keys(rows: pa.RecordBatch) -> list[Array]:
        is_own = is_in(rows["dst"], verdict.get("dst", ""))
        is_own &= to_numpy(rows["dst_port"]) == (verdict.get("dst_port") or -1)
        return [~is_valid(rows["dur"]), ~is_own, -to_numpy(rows["dur"]), to_numpy(rows["exchange"])]

    columns = ["exchange", "dur", "dst", "dst_port"]
    slowest = leading_rows(tables, "exchanges", columns, _MOST_CASES, keys)
    return [row["exchange"] for row in slowest if row["dur"] is not None]


def _rows(tables: Tables, table: str, key: str, ids: Sequence[int | None]) -> list[Row]:
    return sorted(rows_with(tables, table, key, ids), key=itemgetter("ts"))


def _by_id(tables: Tables, table: str, key: str, ids: Sequence[int | None]) -> dict[int, Row]:
    return {row[key]: row for row in _rows(tables, table, key, ids)}


def _ends(row: Row) -> dict[str, object]:
    return {
        "client": format_endpoint(row["src"], row["src_port"]),
        "server": format_endpoint(row["dst"], row["dst_port"]),
    }


def _setup(connection: Row) -> Iterator[Part]:
    """The lookup ends, and the TLS handshake starts, a moment away from where they are drawn."""
    ts, lookup, secured = connection["ts"], connection["dns_dur"], connection["tls_dur"]
    if lookup:
        yield Part("the DNS lookup", ts - lookup, lookup, Colour.PURPLE)
    if opened := connection["connect_dur"]:
        yield Part("the TCP handshake", ts, opened, Colour.ORANGE)
        if secured:
            yield Part("the TLS handshake", ts + opened, secured, Colour.BROWN)


def _main_wait(waits: Sequence[Row]) -> Row | None:
    totals: Counter[tuple[str, str | None]] = Counter()
    for wait in waits:
        totals[wait["kind"], wait["_holder"]] += wait["dur"]
    return max(waits, key=lambda w: (totals[w["kind"], w["_holder"]], w["dur"]), default=None)


def _wait_part(wait: Row) -> Part:
    arguments = {name: wait[name] for name in ("kind", "reason", "machine", "tid", "holder_tid")}
    arguments["holder"] = wait["_holder"]
    name = described(wait).clause
    return Part(name, wait["ts"], wait["dur"], wait_colour(wait["kind"]), arguments)


def _merged(items: Sequence[Any], as_part: Callable[[Any], Part]) -> Iterator[Part]:
    """Join the neighbours that have one name."""
    for _, alike in groupby(map(as_part, items), attrgetter("name")):
        parts = list(alike)
        yield replace(parts[0], dur=parts[-1].ts + parts[-1].dur - parts[0].ts)


def _around(parts: Sequence[Part], name: str, colour: Colour, arguments: Row) -> Part:
    start, end = parts[0].ts, parts[-1].ts + parts[-1].dur
    return Part(name, start, end - start, colour, arguments, parts)


def _span_cases(tables: Tables, verdict: Row) -> Iterator[Case]:
    """Explain traces by their critical paths: a verdict's worst, then its service's longest."""

    def keys(spans: pa.RecordBatch) -> list[Array]:
        dur = to_numpy(spans["dur"])
        is_own = is_in(spans["service"], verdict.get("dst") or "")
        is_worst = is_in(spans["trace_id"], verdict.get("_trace_id") or "")
        is_timed = (dur > 0) & is_valid(spans["ts"])
        is_server = is_in(spans["kind"], "server")
        return [~is_timed, ~is_worst, ~is_own, -dur, to_numpy(spans["ts"]), ~is_server]

    columns = ["ts", "dur", "trace_id", "service", "name", "kind"]
    roots: dict[str, Row] = {}
    for span in leading_rows(tables, "spans", columns, _SPANS_SEARCHED, keys):
        if span["ts"] is not None and (span["dur"] or 0) > 0:
            roots.setdefault(span["trace_id"], span)
    for trace_id, root in list(roots.items())[:_MOST_CASES]:
        path = critical_path(tables, trace_id, (root["ts"], root["ts"] + root["dur"]))
        parts = [
            _around(list(_merged(list(own), _step_part)), name or "no span", Colour.MIST, {})
            for name, own in groupby(path.steps, attrgetter("service"))
        ]
        main = path.by_span()[0]
        cause = f"{_step_part(main).name} in {main.service}" if main.service else "untraced"
        name = " ".join(filter(None, (root["service"], root["name"]))) or "trace"
        whole = _around(parts, name, Colour.BLUE, {"trace_id": trace_id, "cause": cause})
        yield Case(whole, cause, trace_id=trace_id)


def _step_part(step: Step) -> Part:
    name = step.name or "between spans"
    if step.cause != "work":
        name += f" ({step.cause.replace('_', ' ')})"
    colour = {"work": Colour.GREEN, "network": Colour.BLUE, "untraced": Colour.MIST}
    arguments = {"span_id": step.span_id, "cause": step.cause, "holder": step.holder}
    return Part(name, step.ts, step.dur, colour.get(step.cause, Colour.AMBER), arguments)
