"""Grouping samples into sites, each with its layer and its share of the CPU time."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa

from tracekit.analysis.profile import layers
from tracekit.analysis.profile.budgets import Budget, SampledEvent
from tracekit.analysis.profile.grouping import compact, group_samples
from tracekit.analysis.profile.stacks import FUNCTION, CallStacks, Functions, read_stacks
from tracekit.columns.arrow import as_text, contiguous, is_in, is_valid, null_if_negative, to_numpy
from tracekit.model.schema import BOOL, FLOAT, INT32, INT64, TEXT
from tracekit.model.tables import Tables

KEYS = ("machine", "mode", "layer", "process", "thread", "module", "symbol")

# A site is the samples of one event that agree in every key and in their stack. The variances are
# those of `period` and `cpu_ns`, if samples arrive at random.
SITES = pa.schema(
    [
        *((name, TEXT) for name in (*KEYS, "event", "label")),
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
        *((name, BOOL) for name in ("is_exhaustive", "has_budget")),
    ]
)
_BUDGETS = pa.schema([("machine", pa.string()), ("cpu", INT32), ("ran_ns", INT64)])


def same(left: str, right: str, columns: Sequence[str]) -> str:
    """Spell the SQL condition that two relations agree in some columns, nulls included."""
    return " and ".join(f"{left}.{name} is not distinct from {right}.{name}" for name in columns)


_SITES = f"""
with processes as (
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
            -- A thread that halts is spinning on a lock. Only guests and Xen are idle by name.
            when innermost = '{layers.IDLE}' and grouped.mode = 'kernel' and grouped.pid != 0
                then modes.layer
            when innermost = '{layers.HYPERCALLS}' then coalesce(hypercall_owner, innermost)
            else coalesce(innermost, modes.layer)
        end as site_layer,
        coalesce(site_layer = '{layers.IDLE}' and kind != 'tracepoint', false) as is_idle,
        -- What a domain samples of other domains is no part of its own time.
        case when has_budget and grouped.mode like 'guest%' then 0 else timely_period
            end * ns_per_period as claimed_ns
    from grouped join recorded using (source, event)
        join functions leaf using (function)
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
select layered.machine, mode, site_layer as layer, process, comm as thread, function, event,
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
    # By number: each `module` and `symbol`, with its `layer` where a rule gives one.
    functions: pa.Table
    stacks: CallStacks


def find_sites(
    tables: Tables, events: Sequence[SampledEvent], budgets: Sequence[Budget], divided: set[str]
) -> Sites:
    """The samples of a machine in `divided` get no more CPU time than its `budgets`."""
    numbering = Functions()
    stacks = read_stacks(tables, numbering)
    if not events:
        return Sites(SITES.empty_table(), layers.with_layers(numbering.table()), stacks)
    grouped = group_samples(tables, events, numbering, stacks.models())
    functions = layers.with_layers(numbering.table())
    described = [vars(each) | {"has_budget": each.machine in divided} for each in events]
    rows = compact(
        tables.sql_batches(
            _SITES,
            grouped=grouped,
            recorded=pa.Table.from_pylist(described, _EVENTS),
            functions=functions.append_column("function", pa.arange(0, len(functions))),
            callers=_layers_of_stacks(stacks, functions),
            modes=pa.table({"mode": list(layers.BY_MODE), "layer": list(layers.BY_MODE.values())}),
            budgets=pa.Table.from_pylist([asdict(budget) for budget in budgets], _BUDGETS),
        )
    ).combine_chunks()
    for name in FUNCTION:
        rows = rows.append_column(name, as_text(contiguous(functions[name])).take(rows["function"]))
    return Sites(rows.select(SITES.names).cast(SITES), functions, stacks)


def _layers_of_stacks(stacks: CallStacks, functions: pa.Table) -> pa.Table:
    """`hypercall_owner` is the innermost other layer, if hypercalls count as its own."""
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
