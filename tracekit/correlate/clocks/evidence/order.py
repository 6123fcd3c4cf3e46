"""The order in which evidence is gathered: the surest first, as each narrows the next search."""

from tracekit.correlate.clocks.evidence import (
    causality,
    containment,
    spans,
    stated,
    threads,
    tracepoints,
)

STATED = (stated.tie_to_wall_clocks, stated.tie_to_tsc)
ALL = (
    # Packets name themselves, so need no search. They also tell loose files' machines apart.
    causality.tie_packets,
    tracepoints.tie_tracepoints,
    # What a file states counts only where tracepoints measured nothing.
    stated.tie_to_wall_clocks,
    # Schedules are periodic, so their search gains most from the links so far.
    containment.tie_to_vcpus,
    stated.tie_to_tsc,
    # Applications follow the kernel's captures of their machine.
    threads.tie_applications,
    # Services are placed against the captures, and never move them.
    spans.tie_spans,
)
