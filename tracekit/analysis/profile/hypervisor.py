"""A hypervisor's view of each vCPU: its states, wake-ups, VM exits and hypercalls."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.analysis.distribution import Distribution
from tracekit.analysis.profile.hosts import SAVED_PREFIX, VCPU, batches_in_state
from tracekit.analysis.profile.tally import Key, tally
from tracekit.columns.arrow import Int64s, filtered, is_in, is_valid, nullable, to_numpy
from tracekit.columns.budget import working_bytes
from tracekit.columns.groups import rows_by_group
from tracekit.columns.intervals import Coverage
from tracekit.columns.parallel import ordered_map
from tracekit.columns.rows import NEVER
from tracekit.model.tables import BATCH_ROWS, Tables
from tracekit.model.topology import Topology

_STATES = ("running", "runnable", "blocked", "offline", "lost")
_ASLEEP = ("blocked", "offline")
_WAKE_COLUMNS = ("wake_p50_ns", "wake_p90_ns", "wake_p99_ns", "wake_max_ns")
_BATCHED = "multicall: "
# An exit's row, its share of the states, and the indexes over both.
_BYTES_PER_EXIT = 200

# When a vCPU ran, and the sorted times at which it became runnable.
_Schedule = tuple[Coverage, Int64s]


def vcpu_summary(tables: Tables, prefix: str = SAVED_PREFIX) -> pa.Table:
    """One row for each vCPU. As in xenalyze, the states at the trace's edges are left out."""
    keys = [*VCPU, "state", "prev_state"]
    states = tally(tables.batches("vcpu_states", [*keys, "dur"]), keys)
    vcpus: dict[Key, Counter[str]] = defaultdict(Counter)
    for (*vcpu, state, before), total in states.items():
        own = vcpus[tuple(vcpu)]
        own[f"{state}_ns"] += total["dur"]
        if state == "runnable":
            own["wakes"] += total["count"] * (before in _ASLEEP)
            own["preemptions"] += total["count"] * (before in ("running", "polling"))
    latencies = _wake_latencies(tables)
    counted = [*(f"{state}_ns" for state in _STATES), "preemptions", "wakes"]
    polling = ["polling_ns"] * any(own["polling_ns"] for own in vcpus.values())
    rows = {
        vcpu: {name: own[name] for name in counted + polling} | latencies.get(vcpu, {})
        for vcpu, own in vcpus.items()
    }
    return _as_table(tables, prefix, rows, [], [*counted, *_WAKE_COLUMNS, *polling])


def _wake_latencies(tables: Tables) -> dict[Key, dict[str, int]]:
    def by_vcpu(batch: pa.RecordBatch) -> list[tuple[Key, Int64s]]:
        is_wake = is_in(batch["state"], "runnable") & is_in(batch["prev_state"], *_ASLEEP)
        wakes = filtered(batch.select([*VCPU, "dur"]), is_wake)
        durations = to_numpy(wakes["dur"], 0)
        return [(vcpu, durations[rows]) for vcpu, rows in rows_by_group(wakes, VCPU)]

    latencies: dict[Key, Distribution] = defaultdict(Distribution)
    batches = tables.batches("vcpu_states", [*VCPU, "state", "prev_state", "dur"])
    for vcpu, durations in chain.from_iterable(ordered_map(by_vcpu, batches)):
        latencies[vcpu].add(durations)
    return {
        vcpu: dict(zip(_WAKE_COLUMNS, (own.p50, own.p90, own.p99, own.max), strict=True))
        for vcpu, times in latencies.items()
        for own in [times.percentiles()]
    }


def hypercall_summary(tables: Tables, prefix: str = SAVED_PREFIX) -> pa.Table:
    """One row for each vCPU and hypercall. Xen records no return, so there is no cost."""
    keys = [*VCPU, "name"]
    calls: dict[Key, Counter[str]] = defaultdict(Counter)
    for (*vcpu, name), total in tally(_slices(tables, "hypercall", keys), keys).items():
        batched = total["count"] * name.startswith(_BATCHED)
        calls[*vcpu, name.removeprefix(_BATCHED)].update(total, in_multicall=batched)
    return _as_table(tables, prefix, calls, ["hypercall"], ["count", "in_multicall"])


def exit_summary(tables: Tables, prefix: str = SAVED_PREFIX) -> pa.Table:
    """One row for each vCPU and reason. On Xen, an exit counts only if the trace holds its end.

    `elapsed_ns` lasts until the guest is entered or only lacks a CPU, as in xenalyze. `cpu_ns` is
    the cost: the time up to the entry in which the vCPU held a CPU.
    """
    exits = tally(_timed_exits(tables), [*VCPU, "name"])
    rows = {
        key: dict(total, cpu_ns=total["cpu_ns"] if total["has_states"] else None)
        for key, total in exits.items()
    }
    return _as_table(tables, prefix, rows, ["reason"], ["count", "cpu_ns", "elapsed_ns"])


def _timed_exits(tables: Tables) -> Iterator[pa.RecordBatch]:
    """Each round of exits reads the states again, and keeps only those that touch it."""
    exits = _slices(tables, "vmexit", [*VCPU, "name", "ts", "dur"])
    kvm = [host for host, kind in Topology(tables).hypervisor_of_host.items() if kind == "kvm"]
    counted = (rows.filter(is_valid(rows["dur"]) | is_in(rows["machine"], *kvm)) for rows in exits)
    while batches := list(islice(counted, working_bytes() // _BYTES_PER_EXIT // BATCH_ROWS + 1)):
        schedules = _schedules(tables, batches)
        for batch in batches:
            yield _timed(batch, schedules)


def _timed(exits: pa.RecordBatch, schedules: Mapping[Key, _Schedule]) -> pa.RecordBatch:
    starts, elapsed = to_numpy(exits["ts"]), to_numpy(exits["dur"], 0).copy()
    costs, has_states = np.zeros_like(elapsed), np.zeros_like(elapsed)
    for vcpu, rows in rows_by_group(exits, VCPU):
        if vcpu in schedules:
            running, ready_at = schedules[vcpu]
            start, end = starts[rows], starts[rows] + elapsed[rows]
            costs[rows], has_states[rows] = running.within(start, end), 1
            elapsed[rows] = np.minimum(end, ready_at[np.searchsorted(ready_at, start)]) - start
    exits = exits.drop_columns(["ts", "dur"])
    for name, values in ("cpu_ns", costs), ("elapsed_ns", elapsed), ("has_states", has_states):
        exits = exits.append_column(name, nullable(values))
    return exits


def _schedules(tables: Tables, exits: Sequence[pa.RecordBatch]) -> dict[Key, _Schedule]:
    """Return the schedule, during these exits, of each vCPU that ever ran."""
    during = {vcpu: Coverage(*own) for vcpu, own in _joined(_intervals(exits)).items()}

    def touching(state: str) -> dict[Key, Int64s]:
        return _joined(
            (vcpu, bounds[:, during[vcpu].within(bounds[0], bounds[1] + 1) > 0])
            for vcpu, bounds in _intervals(batches_in_state(tables, state))
            if vcpu in during
        )

    waits = {vcpu: starts for vcpu, (starts, _) in touching("runnable").items()}
    return {
        vcpu: (Coverage(*runs), np.sort(np.append(waits.get(vcpu, NEVER), NEVER)))
        for vcpu, runs in touching("running").items()
    }


def _intervals(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[Key, Int64s]]:
    """Yield the starts and ends of each vCPU's rows in each batch."""
    for batch in batches:
        starts = to_numpy(batch["ts"])
        bounds = np.stack([starts, starts + to_numpy(batch["dur"], 0)])
        for vcpu, rows in rows_by_group(batch, VCPU):
            yield vcpu, bounds[:, rows]


def _joined(intervals: Iterable[tuple[Key, Int64s]]) -> dict[Key, Int64s]:
    parts = defaultdict(list)
    for vcpu, bounds in intervals:
        parts[vcpu].append(bounds)
    return {vcpu: np.hstack(own) for vcpu, own in parts.items()}


def _slices(tables: Tables, category: str, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for source in dict.fromkeys(row["source"] for row in tables.rows("_physical_cpus")):
        # Most traces have none of a category, which is cheap to see.
        categories = tables.batches("slices", ["category"], source)
        if any(is_in(batch["category"], category).any() for batch in categories):
            for batch in tables.batches("slices", [*columns, "category"], source):
                wanted, kept = is_in(batch["category"], category), batch.select(columns)
                if wanted.any():
                    yield filtered(kept, wanted)


def _as_table(
    tables: Tables,
    prefix: str,
    rows: Mapping[Key, Mapping[str, Any]],
    texts: list[str],
    figures: list[str],
) -> pa.Table:
    """Make a table of `rows`. A key holds the host, domain and vCPU, and then `texts`."""
    topology, key_names = Topology(tables), ["host", "domain", "vcpu", *texts]
    schema = pa.schema(
        [(name, pa.string()) for name in ("machine", "host")]
        + [(name, pa.int32()) for name in ("domain", "vcpu")]
        + [(name, pa.string()) for name in texts]
        + [(name, pa.int64()) for name in figures]
    )
    listed = [
        {"machine": None if key[1] is None else topology.unique_name(key[0], key[1], prefix), **row}
        | dict(zip(key_names, key, strict=True))
        for key, row in rows.items()
    ]
    return pa.Table.from_pylist(listed, schema).sort_by([(name, "ascending") for name in key_names])
