"""The backlog after a stall belongs to the stall.

When a server can go on, all the requests that piled up want its threads and CPUs at once. What
they then wait for each other is charged to whatever had stalled them.
"""

import numpy as np

from tracekit.columns._groups import running_max
from tracekit.columns.arrow import to_numpy
from tracekit.columns.groups import find
from tracekit.columns.intervals import Timeline, key_of
from tracekit.columns.rows import NONE, Fields, lookup
from tracekit.correlate.scheduling import STALL_NS
from tracekit.correlate.waits.parts import KIND, REASON, Context

_STALLS = [
    KIND[name] for name in ("throttled", "thread_runnable", "backend", "disk", "lock", "convoy")
]
_BLAME = (
    "kind",
    "_holder",
    "holder_machine",
    "holder_domain",
    "holder_tid",
    "_holder_exchange",
    "_call",
)


def charge_backlog(waits: Fields, context: Context) -> None:
    """Relabel in place. `waits` are in order, and `hop` is a row of the context."""
    turns, scheduling, kinds = context.turns, context.scheduling, waits["kind"]
    durations, exchanges = (
        waits["end"] - waits["ts"],
        to_numpy(context.hops["exchange"])[waits["hop"]],
    )
    is_stall = np.isin(kinds, _STALLS) & (durations >= STALL_NS)
    if not is_stall.any() or "tid" not in waits:
        return
    turn = find(exchanges, turns.exchange[:-1])
    servers, stalls = turns.process[turn], np.flatnonzero(is_stall & (turn != NONE))
    stalls = stalls[np.lexsort((waits["end"][stalls], servers[stalls]))]
    # A backlog lasts until the stalled request is answered, and no longer than the stall did.
    starts, answered = waits["end"][stalls], turns.end[turn[stalls]]
    ends = running_max(servers[stalls], np.minimum(starts + durations[stalls], answered))
    cause = lookup(stalls, Timeline(servers[stalls], starts, ends).at(servers, waits["ts"]))

    holders = key_of(waits["holder_machine"], waits["holder_tid"])
    holder = scheduling.threads.process[scheduling.by_thread.at(holders, waits["ts"])]
    is_behind_server = np.isin(holder, turns.process[:-1]) & (holder != NONE)
    is_unread = np.isin(waits["hop"], context.segments.hop[context.segments.is_unread])
    queues = np.isin(kinds, (KIND["thread_runnable"], KIND["lock"])) & is_behind_server
    queues |= (kinds == KIND["running"]) & is_unread
    rows = np.flatnonzero(queues & ~is_stall & (cause != NONE))
    for name in waits.keys() & _BLAME:
        waits[name][rows] = waits[name][cause[rows]]
    waits["reason"][rows] = REASON["backlog"]
