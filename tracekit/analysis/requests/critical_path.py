"""The critical path of one trace: at each moment, the span that everything else waited for."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.requests.tree import parent_rows
from tracekit.columns.arrow import in_plain_text
from tracekit.columns.intervals import Window
from tracekit.errors import TracekitError, UsageError
from tracekit.model import span_ids
from tracekit.model.catalog.waits import KINDS
from tracekit.model.tables import Tables

_CAUSE_OF_WAIT = {name: kind.path_step[0] for name, kind in KINDS.items() if not kind.is_own_time}
# Rounding and clock error let a span seem to end after the one that followed it began.
_OVERLAP_SHARE, _OVERLAP_NS = 0.01, 2000


class Step(NamedTuple):
    """A stretch of the path. `holder` had the CPU that a vCPU or thread waited for.

    Its `cause` is a kind of wait's `path_step`, `network` (between a client and its server),
    `work`, or `untraced` (in a server that has no span, or between the roots of a broken tree).
    """

    ts: int
    dur: int
    cause: str
    service: str | None
    name: str | None
    span_id: str | None
    holder: str | None


@dataclass(frozen=True)
class CriticalPath:
    """The steps are in time order and leave no gap."""

    trace_id: str
    span_count: int
    services: int
    steps: Sequence[Step]
    # Without it, waiting for a CPU passes for work or network.
    has_scheduling: bool

    @property
    def dur(self) -> int:
        return sum(step.dur for step in self.steps)

    def rows(self) -> pa.Table:
        types = {
            name: pa.int64() if name in ("ts", "dur") else pa.string() for name in Step._fields
        }
        return pa.Table.from_pylist([step._asdict() for step in self.steps], pa.schema(types))

    def by_cause(self) -> list[tuple[str, int]]:
        totals: Counter[str] = Counter()
        for step in self.steps:
            totals[step.cause] += step.dur
        return totals.most_common()

    def by_span(self) -> list[Step]:
        """Add up the steps of one cause, service, name and holder. The longest comes first."""
        totals: dict[tuple[str | None, ...], Step] = {}
        for step in self.steps:
            key = step.cause, step.service, step.name, step.holder
            known = totals.get(key)
            totals[key] = known._replace(dur=known.dur + step.dur) if known else step
        return sorted(totals.values(), key=lambda step: -step.dur)


@dataclass(eq=False)
class Node:
    """A span that has times."""

    start: int
    end: int
    span: dict[str, Any]
    above: "Node | None" = None
    children: list["Node"] = field(default_factory=list)


def critical_path(tables: Tables, trace_id: str, request: Window | None = None) -> CriticalPath:
    """`trace_id` is as the user wrote it.

    If the roots did not wait for the span whose times are `request`, the path is that span's.
    """
    spans = _spans_of(tables, trace_id)
    rows = spans.to_pylist()
    roots = forest(rows, parent_rows(spans).tolist())
    if not roots:
        raise TracekitError(f"no span of trace {trace_id} has both a start and an end")
    if request and not any(root.start <= request[0] and request[1] <= root.end for root in roots):
        roots = _with_caller(roots, request) or roots
    whole = Node(min(n.start for n in roots), max(n.end for n in roots), defaultdict(type(None)))
    whole.children = roots
    waits = _waits_of(tables, {row["exchange"] for row in rows} - {None})
    steps = [step for part in own_times(whole) for step in _explain(part, waits)]
    return CriticalPath(
        rows[0]["trace_id"],
        len(rows),
        len({row["service"] for row in rows}),
        sorted(steps, key=lambda step: step.ts),
        any(wait["kind"] != "unexplained" for own in waits.values() for wait in own),
    )


def _with_caller(roots: Sequence[Node], times: Window) -> list[Node]:
    """Find the span that has these times, or its client's if that encloses it."""
    unvisited = list(roots)
    while unvisited:
        if (node := unvisited.pop()).start == times[0] and node.end == times[1]:
            above = node.above
            is_call = above and above.span["kind"] == "client" and above.end >= node.end
            return [above if above and is_call else node]
        unvisited += node.children
    return []


def _spans_of(tables: Tables, trace_id: str) -> pa.RecordBatch:
    try:
        spelt = span_ids.trace_id(trace_id.strip())
    except ValueError as error:
        raise UsageError(f"--trace-id takes up to 32 hex digits, not {trace_id}") from error
    columns = [
        "trace_id",
        "span_id",
        "parent_id",
        "ts",
        "dur",
        "service",
        "name",
        "kind",
        "exchange",
    ]
    found = [
        in_plain_text(batch.filter(is_own))
        for batch in tables.batches("spans", columns)
        if (is_own := _holds(batch["trace_id"], spelt)).true_count
    ]
    if not found:
        raise TracekitError(
            f"there is no trace {trace_id}; `tracekit latency` names each endpoint's slowest"
        )
    return pa.concat_batches(found).sort_by(
        [(name, "ascending") for name in ("ts", "span_id", "kind", "dur")]
    )


def _holds(column: pa.DictionaryArray, text: str | None) -> pa.Array:
    """Unlike `is_in`, this makes no Python string for each of a batch's many ids."""
    return pc.equal(column.dictionary, pa.scalar(text, pa.string())).take(column.indices)


def forest(rows: list[dict[str, Any]], parents: list[int]) -> list[Node]:
    """Return the roots. The children of a span without times go to its nearest timed ancestor."""
    children = defaultdict(list)
    for row, parent in enumerate(parents):
        children[parent].append(row)
    roots: list[Node] = []
    visited = set()
    # What the true roots do not lead to hangs on a cycle.
    for root in (*children[-1], *range(len(rows))):
        unvisited: list[tuple[int, Node | None]] = [(root, None)]
        while unvisited:
            row, above = unvisited.pop()
            if row in visited:
                continue
            visited.add(row)
            span = rows[row]
            if span["dur"] is not None:
                # A server's own work is a part of the exchange that it answers.
                if above and span["exchange"] is None and span["service"] == above.span["service"]:
                    span["inherited_exchange"] = _exchange_of(above)
                node = Node(span["ts"], span["ts"] + span["dur"], span, above)
                (above.children if above else roots).append(node)
                above = node
            unvisited += [(child, above) for child in children[row]]
    return roots


def _exchange_of(node: Node) -> int | None:
    exchange: int | None = node.span["exchange"] or node.span.get("inherited_exchange")
    return exchange


class _Part(NamedTuple):
    node: Node
    start: int
    end: int


def own_times(root: Node) -> Iterator[_Part]:
    """Walk back from each span's end, always into the child that finished last before."""
    unvisited = [_Part(root, root.start, root.end)]
    while unvisited:
        node, start, cursor = unvisited.pop()
        for child in sorted(node.children, key=lambda c: (-c.end, c.start)):
            if child.start < cursor and child.end > start and _held_up(node, child, cursor):
                end = min(child.end, cursor)
                yield _Part(node, end, cursor)
                cursor = max(child.start, start)
                unvisited.append(_Part(child, cursor, end))
        yield _Part(node, start, cursor)


def _held_up(parent: Node, child: Node, until: int) -> bool:
    """Tell whether a child was waited for. A server may outlast its client, or time out."""
    overlap = child.end - until
    if overlap <= _OVERLAP_NS + _OVERLAP_SHARE * (child.end - child.start):
        return True
    return (parent.span["kind"], child.span["kind"]) == ("client", "server")


def _waits_of(tables: Tables, exchanges: set[int]) -> dict[int | None, list[dict[str, Any]]]:
    waits = defaultdict(list)
    if exchanges:
        for wait in tables.sql(
            "select exchange, ts, dur, kind, _holder from waits "
            f"where exchange in ({', '.join(map(str, exchanges))}) order by ts"
        ).to_pylist():
            waits[wait["exchange"]].append(wait)
    return dict(waits)


def _explain(part: _Part, waits: dict[int | None, list[dict[str, Any]]]) -> Iterator[Step]:
    """Divide a span's own time by the waits of its exchange."""
    node, cursor, end = part
    span, own_waits = node.span, waits.get(_exchange_of(node), [])
    usual = usual_cause(node)
    # Before its request reached the wire and after the reply did, a client was at work.
    outside = "work" if own_waits and span["exchange"] and usual == "network" else usual
    stretches: list[tuple[int, str, str | None]] = []
    for wait in own_waits:
        cause = _CAUSE_OF_WAIT.get(wait["kind"])
        stretches.append((wait["ts"], outside, None))
        stretches.append((wait["ts"] + wait["dur"], cause or usual, cause and wait["_holder"]))
    for until, cause, holder in (*stretches, (end, outside, None)):
        if (dur := min(until, end) - cursor) > 0:
            yield Step(cursor, dur, cause, span["service"], span["name"], span["span_id"], holder)
            cursor += dur


def usual_cause(node: Node) -> str:
    if node.span["span_id"] is None:
        return "untraced"
    if node.span["kind"] != "client":
        return "work"
    if any(child.span["kind"] == "server" for child in node.children):
        return "network"
    return "work" if node.children else "untraced"
