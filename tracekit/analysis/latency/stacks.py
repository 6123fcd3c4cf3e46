"""The stacks at which threads ran or slept while they had some requests.

Where `waits` names a request's thread, that thread's stacks are the request's. Where it does not,
the stacks of the server's machine during its turn stand in, and are *inferred*.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile.attribution import recorded_spans
from tracekit.analysis.profile.events import time_events
from tracekit.columns.arrow import Int64s, filtered, is_in, narrowed, to_numpy
from tracekit.columns.groups import IdSet
from tracekit.columns.intervals import MILLISECOND, Stretches, key_of, length, union
from tracekit.columns.rows import NO_ROWS
from tracekit.columns.strings import Names
from tracekit.model.catalog.waits import KINDS
from tracekit.model.clocks import RelativeErrors
from tracekit.model.frames import SWITCH_STACKS, Frame
from tracekit.model.queries import rows_of
from tracekit.model.tables import Tables

# Without a thread to go by, clocks must agree to about the time between two samples.
_TOLERATED_ERROR_NS = 2 * MILLISECOND
# It stands for every thread of a machine.
_ANY = -1
# A sleep's stack is sampled as its thread leaves the CPU, which takes far less than this.
_SWITCH_NS = MILLISECOND
# About so many of the sleeps outside the turns stand for them all. It bounds the memory.
_MOST_OTHER_STATES = 1 << 18
# In these kinds of wait the thread runs or wants to, or nothing is known of it.
_AWAKE = (
    *(name for name, kind in KINDS.items() if kind.cause in ("cpu_contention", "throttled")),
    *("running", "unexplained"),
)

# DuckDB would hold all of a streamed table to join it, so rows are chosen before it sees them.
_COLUMNS = {
    "waits": ("hop", "ts", "dur", "machine", "tid", "kind", "reason"),
    "hops": ("hop", "kind", "_to_machine"),
}
_STRETCHES = f"""
select exchange, is_slow, waits.ts, waits.ts + waits.dur as until, waits.dur,
    coalesce(waits.machine, _to_machine) as machine, coalesce(tid, {_ANY}) as tid,
    waits.kind not in {_AWAKE} and reason is distinct from 'not_yet_woken' as may_sleep
from own_waits waits join chosen using (exchange) join own_hops hops using (exchange, hop)
where tid is not null or hops.kind = 'turn' and waits.kind in ('server', 'unexplained')
"""

# A thread can have several requests at once, so each stretch is made to reach as far as any before
# it. A sample in both a slow and a usual request is the slow one's.
_RAN = f"""
with reaching as (
    select is_slow, machine, tid, ts, max(until) over earlier as until,
        arg_max(exchange, until) over earlier as exchange
    from stretches window earlier as (partition by is_slow, machine, tid order by ts)
), timed as (
    select machine, ts, stack, period * ns_per_period as ns,
        unnest(case when is_aligned then [tid, {_ANY}] else [tid] end) as tid
    from ticks join timing using (source, event)
), placed as (
    select timed.*, coalesce(timed.ts < slow.until, false) as is_slow,
        case when timed.ts < slow.until then slow.exchange
            when timed.ts < usual.until then usual.exchange end as exchange
    from timed semi join stretches using (machine, tid)
        asof left join (from reaching where is_slow) slow using (machine, tid, ts)
        asof left join (from reaching where not is_slow) usual using (machine, tid, ts)
)
select exchange, is_slow, tid = {_ANY} as is_inferred, stack, count(*) as count,
    coalesce(sum(ns), 0) as ns
from placed where exchange is not null or tid = {_ANY} group by all
"""

# In a recording of chosen threads a sleep is `lost`, and only `waits` can tell that it was one.
# A sleep that is only inferred must begin in the turn, last half of it, and end in it.
_SLEPT = f"""
with sleeps as (
    select states.machine, states.tid, states.ts, states.dur, state, weight, stack, source
    from states asof join switches using (source, tid, ts)
), placed as (
    select exchange, is_slow, false as is_inferred, stack,
        least(until, sleeps.ts + sleeps.dur) - stretches.ts as ns
    from (from stretches where may_sleep) stretches asof join sleeps using (machine, tid, ts)
    union all
    select case when is_inside then exchange end, is_inside and is_slow, true, stack, own_dur from (
        select *, sleeps.dur * weight as own_dur,
            sleeps.ts + sleeps.dur <= until and 2 * sleeps.dur >= turns.dur as is_inside
        from (from sleeps where state != 'lost') sleeps
            semi join (from timing where is_aligned) using (source)
            asof join (from stretches where tid = {_ANY}) turns using (machine, ts)
    )
)
select exchange, is_slow, is_inferred, stack, count(*) as count, sum(ns)::double as ns
from placed where ns > 0 group by all
"""

# A thread that keeps running is sampled once a period, which tells how long a cycle takes. Longer
# gaps hold sleeps, so the lower quartile is taken, and the first samples are enough for that.
_NS_PER_PERIOD = """
select quantile_cont(ns, 0.25) from (
    select (ts - lag(ts) over (partition by tid order by ts)) / period as ns
    from (select ts, tid, period from samples semi join own using (source, event) limit 100000)
) where ns > 0 and isfinite(ns)
"""
_EVENTS = pa.schema(
    {"source": pa.string(), "event": pa.string(), "ns_per_period": "double", "is_aligned": "bool"}
)


@dataclass(frozen=True)
class Seen:
    """A stack in one exchange.

    With no `exchange`, it is an inferred stack at all other times. Its `ns` is then what would
    fall into the slow turns by chance, at that rate.
    """

    exchange: int | None
    is_slow: bool
    is_inferred: bool
    frames: tuple[Frame, ...]
    # The samples or sleeps, and the time that they stand for.
    count: int
    ns: float


def stacks_seen(tables: Tables, slow: Int64s, usual: Int64s) -> tuple[list[Seen], list[Seen]]:
    """Return where the threads of some exchanges ran, and where they slept."""
    if not len(slow) or not tables.has_rows("stacks"):
        return [], []
    is_slow = [True] * len(slow) + [False] * len(usual)
    chosen = pa.table({"exchange": [*slow.tolist(), *usual.tolist()], "is_slow": is_slow})
    ids = IdSet([slow, usual])
    own = {
        f"own_{table}": pa.Table.from_batches(
            rows_of(ids, tables, table, columns),
            narrowed(tables.schema(table), ["exchange", *columns]),
        )
        for table, columns in _COLUMNS.items()
    }
    given = {"stretches": tables.sql(_STRETCHES, chosen=chosen, **own), "timing": _events(tables)}
    ran, slept = (
        tables.sql(_RAN + " order by all", **given, ticks=_ticks(tables, given["timing"])),
        tables.sql(_SLEPT + " order by all", **given, **_sleeps_near(tables, given["stretches"])),
    )
    wanted = pa.concat_tables(each.select(["stack"]) for each in (ran, slept))
    query = "select stack, module, symbol from stacks semi join wanted using (stack) order by depth"
    listed: dict[int, list[Frame]] = defaultdict(list)
    for row in tables.sql(query, wanted=wanted).to_pylist():
        listed[row["stack"]].append(Frame(row["module"], row["symbol"]))
    frames = {stack: tuple(own) for stack, own in listed.items()}

    odds = _odds_of_slow_turns(tables, given["stretches"])

    def seen(row: dict[str, Any]) -> Seen:
        row["ns"] *= odds if row["exchange"] is None else 1
        return Seen(frames=frames.get(row.pop("stack"), ()), **row)

    return list(map(seen, ran.to_pylist())), list(map(seen, slept.to_pylist()))


def _ticks(tables: Tables, timing: pa.Table) -> pa.Table:
    """Read the samples that tell time, less those of the idle task."""
    events = timing["event"].drop_null().to_pylist()
    columns = ["source", "event", "machine", "ts", "tid", "stack", "period"]
    batches = (
        filtered(batch, is_in(batch["event"], *events) & (to_numpy(batch["tid"]) > 0))
        for batch in tables.batches("samples", columns)
    )
    return pa.Table.from_batches(batches, narrowed(tables.schema("samples"), columns))


def _sleeps_near(tables: Tables, stretches: pa.Table) -> dict[str, pa.Table]:
    """Read the `states` that are sleeps in some stretches, and the `switches` that began them.

    If a slow turn's thread is unknown, a sample of all other sleeps is added, each with a `weight`.
    """
    machines = Names()

    def keys(rows: pa.RecordBatch) -> Int64s:
        return key_of(machines.encode(rows["machine"]), to_numpy(rows["tid"]))

    def times(rows: pa.Table | pa.RecordBatch) -> tuple[Int64s, Int64s]:
        return to_numpy(rows["ts"]), to_numpy(rows["ts"]) + to_numpy(rows["dur"], 0)

    is_any = pc.field("tid") == _ANY
    own, turns = stretches.filter(~is_any & pc.field("may_sleep")), stretches.filter(is_any)
    in_own, in_turns = (Stretches(*times(rows)) for rows in (own, turns))
    sleepers = np.concatenate([NO_ROWS, *map(keys, own.to_batches())])
    stride = sum(map(len, tables.batches("thread_states", ["ts"]))) // _MOST_OTHER_STATES + 1
    columns, kept = ["source", "machine", "tid", "ts", "dur", "state"], []
    for batch in tables.batches("thread_states", columns):
        rows = filtered(batch, is_in(batch["state"], "sleeping", "uninterruptible", "lost"))
        starts, ends = times(rows)
        is_near = np.isin(keys(rows), sleepers) & in_own.touch(starts, ends)
        is_near |= in_turns.touch(starts, starts)
        is_sampled = (np.arange(len(rows)) % stride == 0) & to_numpy(turns["is_slow"]).any()
        rows = rows.append_column("weight", pa.array(np.where(is_near, 1, stride)))
        kept.append(filtered(rows, is_near | is_sampled))
    schema = narrowed(tables.schema("thread_states"), columns)
    states = pa.Table.from_batches(kept, schema.append(pa.field("weight", pa.int64())))
    began = Stretches(to_numpy(states["ts"]) - _SWITCH_NS, to_numpy(states["ts"]))
    every = tables.sql_batches(SWITCH_STACKS)
    switches = (filtered(rows, began.touch(*[to_numpy(rows["ts"])] * 2)) for rows in every)
    return {"states": states, "switches": pa.Table.from_batches(switches, every.schema)}


def _odds_of_slow_turns(tables: Tables, stretches: pa.Table) -> float:
    """Return the time in slow turns that have no known thread, over the rest of the recording."""
    turns = stretches.filter(pc.field("is_slow") & (pc.field("tid") == _ANY))
    inside = length(union(zip(turns["ts"].to_pylist(), turns["until"].to_pylist(), strict=True)))
    sampled = {row["source"] for row in tables.rows("_sampled_events")}
    spans = (own for source, own in recorded_spans(tables).items() if source in sampled)
    return inside / max(max(map(length, spans), default=0) - inside, 1)


def _events(tables: Tables) -> pa.Table:
    """List the events that tell time. A source that has none gets a row with no event."""
    kinds: dict[str, dict[str, str]] = defaultdict(dict)
    for row in tables.rows("_sampled_events"):
        kinds[row["source"]][row["event"]] = row["kind"]
    clocks = tables.rows("clocks")
    errors = RelativeErrors(clocks)
    captures = {row["clock"] for row in clocks if tables.has_rows("packets", row["source"])}
    rows = []
    for source, own in kinds.items():
        bounds = [errors.between(source, capture) for capture in captures]
        is_aligned = any(bound is not None and bound <= _TOLERATED_ERROR_NS for bound in bounds)
        rows.append({"source": source, "is_aligned": is_aligned})
        for event in time_events(own):
            worth = 1.0
            if own[event] != "clock":
                one = pa.table({"source": [source], "event": [event]})
                worth = tables.sql(_NS_PER_PERIOD, own=one)[0][0].as_py()
            rows.append(rows[-1] | {"event": event, "ns_per_period": worth})
    return pa.Table.from_pylist(rows, _EVENTS)
