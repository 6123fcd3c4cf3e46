"""The kinds of evidence. Each is a function that adds links to a `Case`, and may use earlier ones.

To add a kind, write its file and list it here.
"""

from collections.abc import Callable

from tracekit.correlate.clocks.case import Case
from tracekit.correlate.clocks.evidence import causality, containment, spans, stated, twins

Evidence = Callable[[Case], None]

STATED: tuple[Evidence, ...] = (stated.tie_to_wall_clocks, stated.tie_to_tsc)
ALL: tuple[Evidence, ...] = (
    causality.tie_packets,
    twins.tie_tracepoints,
    stated.tie_to_wall_clocks,
    containment.tie_to_vcpus,
    stated.tie_to_tsc,
    spans.tie_spans,
)
