"""Which request each thread was serving, from when it read one until it replied."""

import numpy as np

from tracekit.columns.arrow import Int64s
from tracekit.columns.intervals import History, Timeline, key_of
from tracekit.columns.rows import NONE
from tracekit.correlate.calls.requests import keeps_one_thread
from tracekit.correlate.scheduling import Scheduling
from tracekit.correlate.waits.segments import Segments


class Turns:
    """The servers' turns whose thread is known. Each array ends in a value for `NONE`."""

    def __init__(self, segments: Segments, exchanges: Int64s, scheduling: Scheduling) -> None:
        turns = segments[segments.is_turn & (segments.tid > 0)]
        threads = key_of(turns.machine, turns.tid)
        # The process that replied.
        process = scheduling.threads.process[scheduling.by_thread.latest(threads, turns.end)]
        stays = (turns.reader == turns.tid) & keeps_one_thread(process, turns.reader, turns.tid)
        self.by_thread = Timeline(np.where(stays, threads, NONE), turns.start, turns.end)
        # Its thread read no other request meanwhile, as an event loop would.
        reads = History(key_of(turns.machine, turns.reader), turns.start, turns.start)
        self.is_alone = np.append(stays & (reads.at(threads, turns.end - 1) == turns.start), False)
        self.start, self.end, self.hop, self.exchange, self.process = (
            np.append(column, NONE)
            for column in (turns.start, turns.end, turns.hop, exchanges[turns.hop], process)
        )
