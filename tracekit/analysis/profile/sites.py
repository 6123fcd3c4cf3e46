"""Grouping samples into sites, each with its layer and its share of the CPU time."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import pyarrow as pa

from tracekit.analysis.profile import layers
from tracekit.analysis.profile.budgets import Budget, SampledEvent
from tracekit.analysis.profile.grouping import compact, group_samples
from tracekit.model.schema import BOOL, FLOAT, INT32, INT64, TEXT
from tracekit.model.tables import Tables

KEYS = ("machine", "mode", "layer", "process", "thread", "module", "symbol")

# A site is the samples of one event that agree in every key and in their stack. The variances are
# those of `period` and `cpu_ns`, if samples arrive at random.
SITES = pa.schema(
    [
        *((name, TEXT) for name in (*KEYS, "event", "label")),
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
        *((name, BOOL) for name in ("is_exhaustive", "has_budget")),
    ]
)
_BUDGETS = pa.schema([("machine", pa.string()), ("cpu", INT32), ("ran_ns", INT64)])


def same(left: str, right: str, columns: Sequence[str]) -> str:
    """Spell the SQL condition that two relations agree in some columns, nulls included."""
    return " and ".join(f"{left}.{name} is not distinct from {right}.{name}" for name in columns)


FUNCTION = ("module", "symbol")

_SITES = f"""
with callers as (
    select stack, arg_min(layer, depth) as layer, bool_or(interrupts_idle) as interrupts_idle,
        arg_min(case when owns_hypercalls then layer else '' end, depth)
            filter (layer != '{layers.HYPERCALLS}') as hypercall_owner
    from stacks join functions on {same("stacks", "functions", FUNCTION)}
    where layer != '{layers.APPLICATION}'
    group by stack
), processes as (
    select source, pid, max(comm) as name from _threads where tid = pid group by all
), layered as (
    select grouped.*, recorded.* exclude (source, event),
        case when is_main_thread then comm else coalesce(processes.name, comm) end as process,
        coalesce(leaf.layer, callers.layer) as innermost,
        case
            when modes.layer = '{layers.APPLICATION}' then modes.layer
            when grouped.pid = 0 and coalesce(grouped.mode, 'kernel') = 'kernel'
                and not coalesce(leaf.interrupts_idle or callers.interrupts_idle, false)
                then '{layers.IDLE}'
            when innermost = '{layers.HYPERCALLS}' and hypercall_owner != '' then hypercall_owner
            else coalesce(innermost, modes.layer)
        end as site_layer,
        coalesce(site_layer = '{layers.IDLE}' and kind != 'tracepoint', false) as is_idle,
        -- What a domain samples of other domains is no part of its own time.
        case when has_budget and grouped.mode like 'guest%' then 0 else timely_period
            end * ns_per_period as claimed_ns
    from grouped join recorded using (source, event)
        join functions leaf on {same("grouped", "leaf", FUNCTION)}
        left join callers using (stack)
        left join modes on modes.mode = grouped.mode
        left join processes on processes.source = recorded.source and processes.pid = grouped.pid
), claims as (
    select machine, cpu, sum(claimed_ns) filter (is_exhaustive or not is_idle) as claimed_ns
    from layered group by all
), scales as (
    select claims.machine, claims.cpu, coalesce(ran_ns, 0) / greatest(claimed_ns, 1) as scale
    from claims left join budgets on {same("claims", "budgets", ("machine", "cpu"))}
)
select layered.machine, mode, site_layer as layer, process, comm as thread, module, symbol, event,
    label, stack, is_idle, samples, period,
    try_cast(floor(claimed_ns * case
        when is_idle then 0 when not has_budget then 1 when is_exhaustive then scale
        else least(scale, 1) end) as bigint) as cpu_ns,
    period_variance,
    period_variance * pow(cpu_ns / greatest(timely_period, 1), 2) as cpu_ns_variance
from layered join scales on {same("layered", "scales", ("machine", "cpu"))}
"""


@dataclass(frozen=True)
class Sites:
    rows: pa.Table
    # Every module and symbol, with its `layer` where a rule gives one.
    functions: pa.Table


def no_sites() -> Sites:
    functions = pa.schema([(name, pa.string()) for name in (*FUNCTION, "layer")])
    return Sites(SITES.empty_table(), functions.empty_table())


def find_sites(
    tables: Tables, events: Sequence[SampledEvent], budgets: Sequence[Budget], divided: set[str]
) -> Sites:
    """The samples of a machine in `divided` get no more CPU time than its `budgets`."""
    described = pa.Table.from_pylist(
        [vars(each) | {"has_budget": each.machine in divided} for each in events], _EVENTS
    )
    grouped = group_samples(tables, events)
    query = "select module, symbol from grouped union select module, symbol from stacks"
    functions = layers.with_layers(tables.sql(query, grouped=grouped))
    rows = tables.sql_batches(
        _SITES,
        grouped=grouped,
        recorded=described,
        functions=functions,
        modes=pa.table({"mode": list(layers.BY_MODE), "layer": list(layers.BY_MODE.values())}),
        budgets=pa.Table.from_pylist([asdict(budget) for budget in budgets], _BUDGETS),
    )
    return Sites(compact(rows).cast(SITES), functions)
