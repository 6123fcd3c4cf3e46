"""A packet that waited to be sent by a device of a recorded machine, usually in its qdisc."""

import numpy as np

from tracekit.columns.arrow import is_in, is_valid, to_numpy
from tracekit.columns.intervals import Timeline
from tracekit.columns.rows import NONE
from tracekit.columns.strings import map_to_ids
from tracekit.correlate.scheduling import PROMPT_NS, State, spans_of
from tracekit.correlate.waits.parts import KIND, Claim, Context, Labels, Parts

NEEDS = ("hops",)


def claim(parts: Parts, context: Context) -> Claim:
    """The wait starts as the packet joins the queue.

    A shaper cuts large packets into new buffers, which never joined it. Their wait is the whole
    step from the device that received them, if both are in one kernel: tracepoints saw them, or a
    capture on `any`.
    """
    hops, topology = context.hops, context.index.topology
    if "_queued_ts" not in hops.schema.names:
        return Claim(parts[:0], {})
    points = {row["point"]: row for row in context.index.tables.rows("points")}
    starts, ends = spans_of(hops)
    origins, machines = (map_to_ids(topology.number, hops[f"_{e}_machine"]) for e in ("from", "to"))
    captured = [
        name
        for name, row in points.items()
        if row["_device"] or str(row["interface"]).startswith("any@")
    ]
    is_forwarded = (origins == machines) & is_valid(hops["journey"])
    is_forwarded &= is_in(hops["from_point"], *captured) & is_in(hops["to_point"], *captured)
    is_forwarded &= ~is_valid(hops["_queued_ts"])
    since = np.where(is_forwarded, starts, to_numpy(hops["_queued_ts"]))
    is_long = (since != NONE) & (ends - since > PROMPT_NS)
    queued = Timeline(np.where(is_long, np.arange(len(hops)), NONE), since, ends)
    parts, rows = parts.cut(queued, parts.hop)
    # A kernel thread that carries the packet may be what it waits for.
    waits_for_cpu = context.scheduling.threads.state[parts.thread] == State.RUNNABLE
    parts = parts[(rows != NONE) & ~(waits_for_cpu & is_forwarded[parts.hop])]

    def device(point: str) -> int:
        return context.scheduling.names.code(points[point]["_device"] or points[point]["interface"])

    devices = map_to_ids(device, hops["to_point"])
    labels: Labels = {"machine": machines[parts.hop], "_holder": devices[parts.hop]}
    return Claim(parts, labels | {"kind": KIND["queueing"]})
