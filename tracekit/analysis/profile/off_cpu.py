"""The profile of the time that threads slept or queued, by the stack at which they left the CPU."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile import layers, problems
from tracekit.analysis.profile.accounting import MachineTime, Profile
from tracekit.analysis.profile.attribution import SampledEvent, recorded_spans, sampled_spans
from tracekit.analysis.profile.sites import PROCESSES, as_sites, layers_of_stacks
from tracekit.analysis.profile.stacks import FUNCTION, Functions, read_stacks
from tracekit.analysis.profile.tally import tally
from tracekit.columns.arrow import narrowed, to_numpy
from tracekit.columns.intervals import length
from tracekit.columns.spool import SpooledRows
from tracekit.errors import TracekitError
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.frames import SCHEDULER, SWITCH_STACKS, Frame, outline
from tracekit.model.tables import Tables, unselected
from tracekit.text import format_duration

OFF_CPU = "off-cpu"
# Each is an event of the profile. A kernel thread that is `idle` waits for nothing.
STATES = ("sleeping", "uninterruptible", "runnable")
# Every recording loses a few states, as threads start and end. This share deserves a note.
_NOTABLE_LOSS = 0.01

# A thread's stack stays that of its last switch until it runs again, even once it is woken. A wait
# for a CPU has a function of its own on top of that stack, as has a sleep that has no stack.
_SITES = f"""
with processes as ({PROCESSES}), switches as ({SWITCH_STACKS}), waits as (
    select states.*, coalesce(canonical, -1) as stack, leaf, layer,
        case when states.tid = states.pid then comm else coalesce(name, comm) end as process
    from states
        asof left join switches on switches.source = states.source and switches.tid = states.tid
            and switches.ts <= states.ts
        left join stack_facts using (stack)
        left join processes on processes.source = states.source and processes.pid = states.pid
)
select machine, cgroup, 'kernel' as mode, layer, process, comm as thread,
    case when {{by_tid}} then tid end as tid,
    case when state = 'runnable' or coalesce(leaf, -1) < 0 then function else leaf end as function,
    state as event, '{OFF_CPU}' as label, stack, false as is_idle,
    count(*) as samples, sum(dur)::bigint as period, null::bigint as cpu_ns,
    sum(pow(dur, 2)) as period_variance, null::double as cpu_ns_variance
from waits join state_functions using (state) where dur > 0 group by all order by all
"""


def has_switch_stacks(tables: Tables) -> bool:
    """Tell whether any thread waited, and any switch has a call chain."""
    query = f"""
    select exists(from ({SWITCH_STACKS}) semi join (from stacks where depth = 1) using (stack))
        and exists(from thread_states where state in {STATES})"""
    return tables.has_rows("thread_states") and bool(tables.sql(query)[0][0].as_py())


def build_off_cpu_profile(tables: Tables, by_tid: bool = False) -> Profile:
    """A site's `samples` counts its waits, and its `period` is their time."""
    log, whole, numbering = DiagnosticLog(), unselected(tables), Functions()
    events = _events(tables, log)
    stacks = read_stacks(whole, numbering)
    named = [pa.nulls(len(STATES), pa.string()), pa.array([f"[{state}]" for state in STATES])]
    of_states = numbering.number(pa.record_batch(named, FUNCTION))
    functions = layers.with_layers(numbering.table())
    in_scheduler = pc.match_substring_regex(functions["symbol"].fill_null(""), SCHEDULER)
    # Without a call chain, a switch has one frame, which may have no name.
    is_bare = stacks.lengths == 1
    stacks = stacks.without_leading(to_numpy(in_scheduler))
    stacks.lengths[is_bare] = 0
    facts = layers_of_stacks(stacks, functions).select(["stack", "layer"])
    facts = facts.append_column("canonical", pa.array(stacks.canonical()))
    facts = facts.append_column("leaf", pa.array(stacks.innermost(np.ones(len(functions), bool))))
    columns = ["source", "machine", "ts", "dur", "pid", "tid", "comm", "cgroup", "state"]
    # The switch that began a wait may lie before the selected time.
    rows = whole.sql_batches(
        _SITES.format(by_tid=by_tid),
        states=SpooledRows(
            narrowed(tables.schema("thread_states"), columns),
            tables.batches("thread_states", columns),
        ),
        stack_facts=facts,
        state_functions=pa.table({"state": STATES, "function": of_states}),
    )
    sites = as_sites(tables, rows, functions, stacks).rows
    if not stacks.lengths[to_numpy(sites["stack"])].any():
        for source in dict.fromkeys(each.source for each in events):
            log.report(problems.NO_SWITCH_STACKS, source=source)
    machines = [
        MachineTime(name, length(sampled_spans([e for e in events if e.machine == name])))
        for name in dict.fromkeys(each.machine for each in events)
    ]
    return Profile(tables, [], machines, events, sites, functions, stacks, log)


def _events(tables: Tables, log: DiagnosticLog) -> list[SampledEvent]:
    keys, spans = ["source", "machine", "state"], recorded_spans(tables)
    totals = tally(tables.batches("thread_states", [*keys, "dur"]), keys)
    events, recorded_ns = [], sum(total["dur"] for total in totals.values())
    for (source, machine, state), total in sorted(totals.items()):
        if state in STATES:
            events.append(SampledEvent(source, machine, state, "clock", OFF_CPU, spans[source]))
        elif state == "lost" and total["dur"] > _NOTABLE_LOSS * recorded_ns:
            log.report(problems.LOST_STATES, source=source, lost=format_duration(total["dur"]))
    if not events:
        raise TracekitError(
            "no thread is seen to sleep or queue; record `-e sched:sched_switch/call-graph=fp/ "
            "-e sched:sched_waking`, with `-a` or else `--switch-events`"
        )
    return events


class Place(NamedTuple):
    """Where the threads of a process waited. `stack` is the outline of their stack."""

    state: str
    machine: str
    process: str | None
    stack: str


def waits_by_place(profile: Profile) -> dict[Place, Counter[str]]:
    """Sum `samples` and `period` of an off-CPU profile, the longest first."""
    functions = [Frame(row["module"], row["symbol"]) for row in profile.functions.to_pylist()]
    stacks, keys = profile.stacks, ["event", "machine", "process", "stack"]
    totals = tally(profile.sites.select([*keys, "samples", "period"]).to_batches(), keys)
    places: dict[Place, Counter[str]] = defaultdict(Counter)
    for (state, machine, process, stack), total in totals.items():
        frames = stacks.functions[stacks.starts[stack] :][: stacks.lengths[stack]].tolist()
        places[Place(state, machine, process, outline([functions[at] for at in frames]))] += total
    return dict(sorted(places.items(), key=lambda item: -item[1]["period"]))
