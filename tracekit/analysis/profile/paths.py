"""A profile as distinct call paths, which is what flame graphs are drawn from."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile.accounting import Profile
from tracekit.analysis.profile.sites import FUNCTION, same
from tracekit.model.arrays import Int64s, contiguous, numbers

UNKNOWN = "[unknown]"

# Machines and processes are frames too. Unresolved code is named after its module.
_FRAMES = f"""
with builds as (select module, max(_build_id) as build_id from stacks group by all)
select (row_number() over (order by role, module, symbol, name) - 1)::int as frame, * from (
    select 'function' as role, functions.module, symbol, build_id, coalesce(
        symbol, '[' || trim(regexp_extract(functions.module, '[^/]*$'), '[]') || ']', '{UNKNOWN}'
    ) as name
    from functions left join builds on {same("functions", "builds", ["module"])}
    union by name select 'machine' as role, machine as name from sites
    union by name select 'process' as role, coalesce(process, '{UNKNOWN}') as name from sites
) order by frame
"""

# Stacks that differ only in their offsets are one path, which any of them can stand for.
_CALLS = f"""
calls as (
    select stack, depth, frame from stacks
    join frames on role = 'function' and {same("stacks", "frames", FUNCTION)}
)"""
_PATHS = f"""
with {_CALLS}, shapes as (
    select stack, min(stack) over (partition by sum(hash(frame::bigint << 32 | depth))) as model,
        arg_min(frame, depth) as leaf
    from calls group by stack
)
select (dense_rank() over (order by machines.frame, processes.frame, model, extra) - 1) as path,
    machines.frame as machine, processes.frame as process, model, nullif(own.frame, leaf) as extra,
    label, sum(samples)::bigint as samples, try_cast(sum(period) as bigint) as period,
    try_cast(sum(cpu_ns) as bigint) as cpu_ns
from sites left join shapes using (stack)
    join frames machines on machines.role = 'machine' and machines.name = machine
    join frames processes
        on processes.role = 'process' and processes.name = coalesce(process, '{UNKNOWN}')
    left join frames own on own.role = 'function' and {same("own", "sites", FUNCTION)}
group by machines.frame, processes.frame, model, extra, label
"""

# The sampled function ends a path whose recorded stack does not end in it.
_STEPS = f"""
with {_CALLS}, distinct_paths as (select distinct path, machine, process, model, extra from paths)
select path::int as path, frame from (
    select path, 0 as part, 0 as depth, machine as frame from distinct_paths
    union all select path, 1, 0, process from distinct_paths
    union all select path, 2, depth, frame from distinct_paths join calls on stack = model
    union all select path, 3, 0, extra from distinct_paths where extra is not null
) order by path, part, depth desc
"""


@dataclass(frozen=True)
class CallPaths:
    # `name`, `module` and `build_id`.
    frames: pa.Table
    # For each path, its rows in `frames`: the machine, the process, then callers before callees.
    paths: pa.LargeListArray
    # `path`, `label`, `samples`, `period` and `cpu_ns`, for each path and event.
    amounts: pa.Table

    def totals(self, column: str, label: str | None = None) -> Int64s:
        """Sum a column of `amounts` for each path: over one event, or else over all."""
        rows = self.amounts
        if label is not None:
            rows = rows.filter(pc.equal(rows["label"], label))
        totals = np.zeros(len(self.paths), np.int64)
        np.add.at(totals, numbers(rows["path"]), numbers(rows[column], 0))
        return totals


def call_paths(profile: Profile, sites: pa.Table) -> CallPaths:
    """Merge some of the profile's sites by machine, process and the functions on their stack."""
    tables = profile.tables
    frames = tables.sql(_FRAMES, sites=sites, functions=profile.functions)
    amounts = tables.sql(_PATHS, sites=sites, frames=frames)
    steps = tables.sql(_STEPS, paths=amounts, frames=frames)
    bounds = np.concatenate([[0], np.cumsum(np.bincount(numbers(steps["path"])))])
    return CallPaths(
        frames.select(["name", "module", "build_id"]),
        pa.LargeListArray.from_arrays(pa.array(bounds, pa.int64()), contiguous(steps["frame"])),
        amounts.select(["path", "label", "samples", "period", "cpu_ns"]),
    )
