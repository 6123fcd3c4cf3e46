"""The times for which a CPU's records are missing: lost by Xen, damaged, or never recorded."""

import numpy as np

from tracekit.columns.arrow import Array, labels, null_if_negative
from tracekit.formats.xentrace import problems
from tracekit.formats.xentrace.first_pass import FirstPass
from tracekit.model.reading import Sink

# Five to ten seconds. A host that is being traced runs xentrace itself ten times a second.
STALE_CYCLES = 1 << 34

_CAUSES = ("lost records", "damaged file", "stale start")
_LOST, _DAMAGED, _STALE = range(len(_CAUSES))

# `domain` and `vcpu` run on the CPU at the end. What is unknown is -1.
_GAP = np.dtype(
    [(name, np.int64) for name in ("start", "end", "cpu", "cause", "count", "domain", "vcpu")]
)


def find_gaps(found: FirstPass, has_runstates: bool, sink: Sink) -> Array:
    """List the gaps in order of their start, and emit and report them."""
    sink.report(problems.LOST_RECORDS, int(found.lost["count"].sum()), gaps=len(found.lost))
    if not found.has_times:
        return np.empty(0, _GAP)
    stale = _stale_start(found) if has_runstates else np.empty(0, _GAP)
    if len(stale):
        sink.report(problems.STALE_START, cycles=int(stale["end"][0] - stale["start"][0]))
    gaps = np.concatenate([_lost(found), _damaged(found), stale])
    gaps = gaps[np.argsort(gaps["start"], kind="stable")]
    if len(gaps):
        columns = {"raw_ts": "start", "_raw_end": "end", "cpu": "cpu", "count": "count"}
        sink.emit(
            "losses",
            {column: null_if_negative(gaps[field]) for column, field in columns.items()}
            | {"_cause": labels(gaps["cause"], _CAUSES)},
        )
    return gaps


def _gaps(cause: int, cpus: Array, starts: Array | int, ends: Array | int) -> Array:
    gaps = np.full(len(cpus), -1, _GAP)
    gaps["cause"], gaps["cpu"], gaps["end"] = cause, cpus, ends
    gaps["start"] = np.minimum(starts, ends)
    return gaps


def _lost(found: FirstPass) -> Array:
    losses = found.losses
    ends = np.minimum(losses["time"], found.cpus["last"][losses["cpu"]])
    starts = np.maximum(found.lost["first_tsc"].astype(np.int64), losses["time_before"].clip(0))
    gaps = _gaps(_LOST, losses["cpu"], starts, ends)
    for name in ("count", "domain", "vcpu"):
        gaps[name] = found.lost[name]
    return gaps


def _damaged(found: FirstPass) -> Array:
    """Damage inside a window costs its own CPU records. Beyond it, any CPU may have lost some."""
    broken = found.broken
    if not broken[:-1].any():
        return np.empty(0, _GAP)
    overruns = broken & (found.next_headers > found.windows["declared_stop"])
    by_cpu = np.argsort(found.windows["cpu"], kind="stable")
    before, after = by_cpu[:-1], by_cpu[1:]
    overruns_before: Array = np.cumsum(overruns) - overruns
    affected = broken[before] | (overruns_before[after] > overruns_before[before])
    resumed = found.windows[after[affected]]
    resumed = resumed[(resumed["time_before"] >= 0) & (resumed["first_time"] >= 0)]
    return _gaps(_DAMAGED, resumed["cpu"], resumed["time_before"], resumed["first_time"])


def _stale_start(found: FirstPass) -> Array:
    """Find a silence of all CPUs, within their first windows, that is longer than all before it."""
    numbers = np.flatnonzero(found.cpus["first"] >= 0)
    cpus = found.cpus[numbers]
    paused = cpus["silence_to"] >= 0
    starts = np.concatenate([cpus["first"], cpus["silence_to"][paused]])
    ends = np.concatenate(
        [np.where(paused, cpus["silence_from"], cpus["last"]), cpus["last"][paused]]
    )
    order = np.argsort(starts)
    starts, active_until = starts[order], np.maximum.accumulate(ends[order])
    silences = starts[1:] - active_until[:-1]
    stale = silences > np.maximum(STALE_CYCLES, active_until[:-1] - starts[0])
    if not stale.any():
        return np.empty(0, _GAP)
    last = np.flatnonzero(stale)[-1]
    return _gaps(_STALE, numbers, int(active_until[last]), int(starts[last + 1]))
