"""The one pass over all samples: it merges them into sites, and gives each its CPU time."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile import layers
from tracekit.analysis.profile.attribution import RunTime, SampledEvent
from tracekit.analysis.profile.guests import GuestThreads
from tracekit.analysis.profile.stacks import FUNCTION, CallStacks, Functions, read_stacks
from tracekit.columns.arrow import (
    Int64s,
    as_text,
    contiguous,
    is_in,
    is_valid,
    labels,
    null_if_negative,
    nullable,
    plain_schema,
    to_numpy,
)
from tracekit.columns.rows import NONE
from tracekit.columns.spool import SpooledRows
from tracekit.columns.strings import map_to_text
from tracekit.model.catalog import TABLES
from tracekit.model.schema import BOOL, FLOAT, INT32, INT64, TEXT
from tracekit.model.tables import Tables
from tracekit.model.topology import Topology

KEYS = ("machine", "container", "mode", "layer", "process", "thread", "module", "symbol")

# A site is the samples of one event that agree in every key and in their stack. The variances are
# those of `period` and `cpu_ns`, if samples arrive at random. `tid` multiplies the sites, and so is
# null unless it was asked for.
SITES = pa.schema(
    [
        *((name, TEXT) for name in (*KEYS, "event", "label")),
        ("tid", INT32),
        ("function", INT32),
        ("stack", INT64),
        ("is_idle", BOOL),
        *((name, INT64) for name in ("samples", "period", "cpu_ns")),
        *((name, FLOAT) for name in ("period_variance", "cpu_ns_variance")),
    ]
)

_EVENTS = pa.schema(
    [
        *((name, pa.string()) for name in ("source", "machine", "event", "kind", "label")),
        ("ns_per_period", FLOAT),
        *((name, BOOL) for name in ("is_exhaustive", "has_run_time", "omits_guests")),
    ]
)
_RUN_TIMES = pa.schema([("machine", pa.string()), ("cpu", INT32), ("ran_ns", INT64)])


def same(left: str, right: str, columns: Sequence[str]) -> str:
    """Spell the SQL condition that two relations agree in some columns, nulls included."""
    return " and ".join(f"{left}.{name} is not distinct from {right}.{name}" for name in columns)


PROCESSES = "select source, pid, max(comm) as name from _threads where tid = pid group by all"
_SITES = f"""
with processes as ({PROCESSES}), layered as (
    select grouped.*, recorded.* exclude (source, event, machine),
        case when is_main_thread then comm else coalesce(processes.name, comm) end as process,
        coalesce(leaf.layer, callers.layer) as innermost,
        case
            when is_for_guest and grouped.mode = 'user' then '{layers.MONITOR}'
            when modes.layer = '{layers.APPLICATION}' then modes.layer
            when grouped.pid = 0 and coalesce(grouped.mode, 'kernel') = 'kernel'
                and not coalesce(leaf.interrupts_idle or callers.interrupts_idle, false)
                then '{layers.IDLE}'
            -- A thread that halts is spinning on a lock. Only guests and Xen are idle by name.
            when innermost = '{layers.IDLE}' and grouped.mode = 'kernel' and grouped.pid != 0
                then modes.layer
            when innermost = '{layers.HYPERCALLS}' then coalesce(hypercall_owner, innermost)
            else coalesce(innermost, modes.layer)
        end as site_layer,
        coalesce(site_layer = '{layers.IDLE}' and kind != 'tracepoint', false) as is_idle,
        case when omits_guests and grouped.mode like 'guest%' then 0 else timely_period
            end * ns_per_period as claimed_ns
    from grouped join recorded using (source, event, machine)
        join functions leaf using (function)
        left join callers using (stack)
        left join modes on modes.mode = grouped.mode
        left join processes on processes.source = recorded.source and processes.pid = grouped.pid
), claims as (
    select machine, cpu, sum(claimed_ns) filter (is_exhaustive or not is_idle) as claimed_ns
    from layered group by all
), scales as (
    select claims.machine, claims.cpu, coalesce(ran_ns, 0) / greatest(claimed_ns, 1) as scale
    from claims left join run_times on {same("claims", "run_times", ("machine", "cpu"))}
)
select layered.machine, cgroup, mode, site_layer as layer, process, comm as thread, tid, function,
    event, label, stack, is_idle, samples, period,
    try_cast(floor(claimed_ns * case
        when is_idle then 0 when not has_run_time then 1 when is_exhaustive then scale
        else least(scale, 1) end) as bigint) as cpu_ns,
    period_variance,
    period_variance * pow(cpu_ns / greatest(timely_period, 1), 2) as cpu_ns_variance
from layered join scales on {same("layered", "scales", ("machine", "cpu"))}
-- Groups leave DuckDB in any order, which must not reach a flame graph's file.
order by layered.machine, stack, function, process, thread, tid, cgroup, event, mode,
    samples, period
"""


@dataclass(frozen=True)
class Sites:
    rows: pa.Table
    # By number: each `module` and `symbol`, with its `layer` where a rule gives one.
    functions: pa.Table
    stacks: CallStacks


def find_sites(
    tables: Tables,
    events: Sequence[SampledEvent],
    run_times: Sequence[RunTime],
    divided: set[str],
    guests: GuestThreads,
    by_tid: bool,
) -> Sites:
    """Return the sites. Those of a machine in `divided` share no more than its `run_times`."""
    numbering = Functions()
    stacks = read_stacks(tables, numbering)
    if not events:
        return Sites(SITES.empty_table(), layers.with_layers(numbering.table()), stacks)
    grouped = _group_samples(tables, events, numbering, stacks.canonical(), guests, by_tid)
    functions = layers.with_layers(numbering.table())
    described = [vars(each) | {"has_run_time": each.machine in divided} for each in events]
    rows = tables.sql_batches(
        _SITES,
        grouped=grouped,
        recorded=pa.Table.from_pylist(described, _EVENTS),
        functions=functions.append_column("function", pa.arange(0, len(functions))),
        callers=layers_of_stacks(stacks, functions),
        modes=pa.table({"mode": list(layers.BY_MODE), "layer": list(layers.BY_MODE.values())}),
        run_times=pa.Table.from_pylist([asdict(run_time) for run_time in run_times], _RUN_TIMES),
    )
    return as_sites(tables, rows, functions, stacks)


def as_sites(
    tables: Tables, batches: pa.RecordBatchReader, functions: pa.Table, stacks: CallStacks
) -> Sites:
    """Name the `function` and `cgroup` of rows that have all other columns of `SITES`."""
    rows, topology = _compact(batches).combine_chunks(), Topology(tables)
    containers = map_to_text(
        lambda machine, cgroup: cgroup and topology.container_label(machine, cgroup),
        *(contiguous(rows[name]) for name in ("machine", "cgroup")),
    )
    rows = rows.append_column("container", containers.dictionary_decode())
    for name in FUNCTION:
        rows = rows.append_column(name, as_text(contiguous(functions[name])).take(rows["function"]))
    return Sites(rows.select(SITES.names).cast(SITES), functions, stacks)


def layers_of_stacks(stacks: CallStacks, functions: pa.Table) -> pa.Table:
    """Return each stack's innermost layer, and the layer that owns its hypercalls, if any."""
    layer = as_text(contiguous(functions["layer"]))
    in_kernel = is_valid(layer) & ~is_in(layer, layers.APPLICATION)
    callers = stacks.innermost(in_kernel & ~is_in(layer, layers.HYPERCALLS))
    owns = np.append(to_numpy(functions["owns_hypercalls"], False), False)[callers]
    return pa.table(
        {
            "stack": np.arange(len(callers)),
            "layer": layer.take(null_if_negative(stacks.innermost(in_kernel))),
            "hypercall_owner": layer.take(null_if_negative(np.where(owns, callers, -1))),
            "interrupts_idle": stacks.innermost(to_numpy(functions["interrupts_idle"], False)) >= 0,
        }
    )


_COPIED = ("source", "event", "pid", "comm", "cgroup", "mode", "cpu", "tid")
# The stack alone would not do: its leaf need not be the sampled function.
_DERIVED = {"function": INT32, "stack": INT64, "is_main_thread": BOOL}
# A sample that a KVM host took in a guest's thread has that guest as its `machine`.
_DERIVED |= {"machine": TEXT, "is_for_guest": BOOL}
_KEYS = (*_COPIED, *_DERIVED)
# `timely_period` is that of the samples within their event's `window`.
_SUMS = {"samples": INT64, "period": INT64, "period_variance": FLOAT, "timely_period": FLOAT}
_GROUPS = plain_schema(
    pa.schema([*map(TABLES["samples"].schema.field, _COPIED), *(_DERIVED | _SUMS).items()])
)


def _group_samples(
    tables: Tables,
    events: Sequence[SampledEvent],
    functions: Functions,
    canonical: Int64s,
    guests: GuestThreads,
    by_tid: bool,
) -> pa.Table:
    """Merge the samples that a profile cannot tell apart, with `canonical[stack]` for each stack.

    Arrow groups each batch first, by dictionary codes, which is far cheaper than DuckDB's text.
    """
    sums = ", ".join(
        f"try_cast(sum({name}) as {'bigint' if kind == INT64 else 'double'}) as {name}"
        for name, kind in _SUMS.items()
    )
    batches = _grouped_batches(tables, events, functions, canonical, guests, by_tid)
    query = f"select {', '.join(_KEYS)}, {sums} from parts group by all"
    return _compact(tables.sql_batches(query, parts=SpooledRows(_GROUPS, batches)))


def _compact(rows: pa.RecordBatchReader) -> pa.Table:
    """Keep each name once for each batch, not once for each row."""
    schema = pa.schema([(f.name, TEXT if f.type == pa.string() else f.type) for f in rows.schema])
    return pa.Table.from_batches((batch.cast(schema) for batch in rows), schema)


def _grouped_batches(
    tables: Tables,
    events: Sequence[SampledEvent],
    functions: Functions,
    canonical: Int64s,
    guests: GuestThreads,
    by_tid: bool,
) -> Iterator[pa.RecordBatch]:
    for source, machine in {each.source: each.machine for each in reversed(events)}.items():
        machines = [*guests.of_source[source].values(), machine]
        # The events of a source that tell time all have the same `window`.
        timed = next((e for e in events if e.source == source and e.window), None)
        columns = [*_COPIED, *FUNCTION, "stack", "period", *(["ts"] if timed else [])]
        for batch in tables.batches("samples", columns, source):
            # Without the table `stacks`, every id is out of range and so gets the empty stack.
            stacks = canonical[to_numpy(batch["stack"]).clip(max=len(canonical) - 1)]
            numbered = {"function": functions.number(batch), "stack": stacks}
            threads = guests.rows(source, to_numpy(batch["tid"]))
            numbered["machine"] = labels(threads % len(machines), machines)
            numbered["is_for_guest"] = threads != NONE
            if not by_tid:
                numbered["tid"] = pa.nulls(len(batch), INT32)
            rows = pa.table(_with_sums(batch, timed) | numbered)
            grouped = rows.group_by(_KEYS, use_threads=False)
            summed = grouped.aggregate([(name, "sum") for name in _SUMS])
            summed = summed.select([*_KEYS, *(f"{name}_sum" for name in _SUMS)])
            yield from summed.rename_columns(_GROUPS.names).cast(_GROUPS).to_batches()


def _with_sums(batch: pa.RecordBatch, timed: SampledEvent | None) -> dict[str, pa.Array]:
    columns = {name: batch[name] for name in (*_COPIED, "period")}
    periods = timely = to_numpy(batch["period"], 0).astype(np.float64)
    if timed and timed.window:
        times = to_numpy(batch["ts"])
        timely = periods * ((times >= timed.window[0]) & (times <= timed.window[1]))
    if not (timed and timed.has_cpus):
        columns["cpu"] = pa.nulls(batch.num_rows, batch["cpu"].type)
    return columns | {
        "is_main_thread": pc.equal(batch["tid"], batch["pid"]),
        "samples": nullable(np.ones(batch.num_rows, np.int64)),
        "period_variance": nullable(periods * periods),
        "timely_period": nullable(timely),
    }
