"""A thread whose cgroup had used up its quota. Whoever used the freed CPU is not to blame."""

from dataclasses import dataclass

from tracekit.columns.arrow import Int64s
from tracekit.columns.intervals import key_of
from tracekit.columns.rows import NONE
from tracekit.correlate.scheduling import Intervals
from tracekit.correlate.waits.parts import KIND, Claim, Context, Labels, Parts

NEEDS = ("_throttles",)


@dataclass(frozen=True)
class _Throttles(Intervals):
    tid: Int64s
    name: Int64s


def claim(parts: Parts, context: Context) -> Claim:
    threads, throttles = context.scheduling.threads, context.scheduling.read(_Throttles, *NEEDS)
    by_thread = throttles.timeline(key_of(throttles.machine, throttles.tid))
    parts, rows = parts.cut(by_thread, key_of(threads.machine, threads.tid)[parts.thread])
    parts, rows = parts[rows != NONE], rows[rows != NONE]
    labels: Labels = {
        "kind": KIND["throttled"],
        "cpu": threads.cpu[parts.thread],
        "_holder": throttles.name[rows],
    }
    return Claim(parts, labels | context.thread_labels(parts))
