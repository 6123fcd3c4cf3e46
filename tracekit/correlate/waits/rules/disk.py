"""A thread in uninterruptible sleep for block I/O.

The slow request is often not the thread's own, but the journal's. So a sleep counts if any was in
flight as it ended. Without `block:*` tracepoints it is inferred from what ended the sleep.

An event loop hands its I/O to a helper thread, and goes on with other requests. That helper's sleep
is inferred to be a request's if it fills most of a pause in the request, and ends it.
"""

import re
from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns._groups import running_max
from tracekit.columns.arrow import Int64s
from tracekit.columns.intervals import MILLISECOND, History, Timeline
from tracekit.columns.rows import NONE, lookup
from tracekit.correlate.scheduling import STALL_NS, Intervals, Scheduling, State
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Labels, Parts
from tracekit.correlate.waits.pauses import pauses_of

NEEDS = ("thread_states",)

# The kernel threads of file systems, which are named after their device, and those of work queues.
_FILE_SYSTEM = re.compile(r"(?:jbd2|xfsaild|xfs-\w+)/(.+?)(?:-\d+)?$")
_COMPLETES_IO = re.compile(r"jbd2/|xfs|btrfs|kworker/|dmcrypt|md\d+_")
# From a request's completion to the wake-up, perhaps by way of a journal's thread that must be
# scheduled first: a few ticks.
_LONGEST_COMPLETION_NS = 10 * MILLISECOND
# So many of a process's latest sleeps are tried for each pause, since one commit ends several.
_SLEEPS_TRIED = 8


@dataclass(frozen=True)
class _Requests(Intervals):
    device: Int64s


def claim(parts: Parts, context: Context) -> Claim:
    scheduling, threads, names = context.scheduling, context.scheduling.threads, context.index.names
    parts, helpers = _with_helpers(parts, context)
    is_asleep = threads.state[parts.thread] == State.UNINTERRUPTIBLE
    is_helped = (helpers != NONE) & ~is_asleep
    parts = replace(parts, thread=np.where(is_helped, helpers, parts.thread))[is_asleep | is_helped]
    is_helped = is_helped[is_asleep | is_helped]
    sleeps = threads[parts.thread]
    wakes = threads[scheduling.following[parts.thread]]
    wakers = threads[scheduling.by_thread.at(scheduling.wakers[parts.thread], sleeps.end)]
    seems_io = np.append(names.matching(_COMPLETES_IO), False)[wakers.comm]
    seems_io |= np.isin(wakes.waker_context, names.codes(["hardirq", "softirq"]))

    requests = scheduling.read(_Requests, "_block_requests")
    tables, sources = context.index.tables, context.index.topology.sources
    is_traced = np.array([tables.has_rows("_block_requests", s) for s in sources])[sleeps.source]
    devices = _busiest_devices(requests, sleeps)
    is_io = np.where(is_traced, devices != NONE, seems_io)
    labels: Labels = {
        "kind": KIND["disk"],
        "reason": np.where(is_traced & ~is_helped, NONE, REASON["inferred"])[is_io],
        "_holder": _device_names(devices[is_io], wakers.comm[is_io], scheduling),
    }
    return Claim(parts[is_io], labels | context.thread_labels(parts[is_io]))


def _with_helpers(parts: Parts, context: Context) -> tuple[Parts, Int64s]:
    """Cut parts where a helper slept for them. Also return those rows of threads."""
    threads, turns = context.scheduling.threads, context.turns
    is_long = (threads.state == State.UNINTERRUPTIBLE) & (threads.end - threads.start >= STALL_NS)
    if not len(sleeps := np.flatnonzero(is_long)):
        return parts, np.full(len(parts), NONE)
    sleeps = sleeps[np.lexsort((threads.end[sleeps], threads.process[sleeps]))]
    turn, starts, ends, pause = pauses_of(parts, context)
    process = np.where(turns.is_alone[turn], NONE, turns.process[turn])
    by_end = History(threads.process[sleeps], threads.end[sleeps], np.arange(len(sleeps)))
    latest, best = by_end.at(process, ends), np.full(len(turn), NONE)
    longest = (ends - starts) // 2
    for back in range(_SLEEPS_TRIED):
        rows = lookup(sleeps, np.maximum(latest - back, NONE))
        start, end = threads.start[rows], threads.end[rows]
        fits = (threads.process[rows] == process) & (start >= starts) & (ends - end < STALL_NS)
        fits &= end - start > longest
        best[fits], longest[fits] = rows[fits], (end - start)[fits]
    helped = Timeline(np.arange(len(best)), threads.start[best], threads.end[best])
    parts, rows = parts.cut(helped, pause)
    return parts, lookup(best, rows)


def _busiest_devices(requests: _Requests, sleeps: Intervals) -> Int64s:
    """Of the devices that finished a request as a sleep ended, take the one busy for most of it."""
    best, longest = np.full(len(sleeps), NONE), np.zeros(len(sleeps), np.int64)
    for device in np.unique(requests.device[:-1]).tolist():
        own = requests[requests.device == device]
        own = own[np.lexsort((own.start, own.machine))]
        busy = Timeline(own.machine, own.start, running_max(own.machine, own.end))
        lately = np.maximum(sleeps.start, sleeps.end - _LONGEST_COMPLETION_NS)
        time = busy.covered(sleeps.machine, sleeps.start, sleeps.end)
        is_better = (time > longest) & (busy.covered(sleeps.machine, lately, sleeps.end) > 0)
        best[is_better], longest[is_better] = device, time[is_better]
    return best


def _device_names(devices: Int64s, wakers: Int64s, scheduling: Scheduling) -> Int64s:
    """Tracepoints give only numbers, such as `254:16`. A journal's thread tells the name."""
    names, named = scheduling.names, devices.copy()
    for waker in np.unique(wakers[wakers != NONE]).tolist():
        if found := _FILE_SYSTEM.match(names[waker]):
            device = int(np.bincount(devices[wakers == waker] + 1).argmax()) - 1
            if device == NONE:
                named[wakers == waker] = names.code(found[1])
            else:
                named[devices == device] = names.code(f"{found[1]} ({names[device]})")
    return named
