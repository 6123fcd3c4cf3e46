"""Attaching flow events to slices, and joining those with arrows."""

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.rows import NONE, changes, lookup
from tracekit.formats.track_events._stacks import enclosing
from tracekit.formats.track_events.events import FlowPoints, Kind, Role
from tracekit.model.reading import Columns


def arrows(points: FlowPoints, slices: Int64s, ts: Int64s, ends: Int64s) -> Columns:
    """Return the rows of `_flows`, given the slice of each point and the times of all events.

    An arrow comes to a point from the latest start or step of its flow, unless that was closed.
    """
    order = np.lexsort((points.role, points.event, ts[points.event], points.flow))
    points, slices = points[order], slices[order]
    decides = (points.role != Role.FINISH) | changes(points.flow)
    latest = np.maximum.accumulate(np.where(decides, np.arange(len(points)), 0))[:-1]
    is_arrow = (points.role[1:] != Role.START) & (points.role[latest] <= Role.STEP)
    is_arrow &= points.flow[1:] == points.flow[latest]
    origins, targets = slices[latest][is_arrow], slices[1:][is_arrow]
    # Of two slices that start together, the longer comes first, and then the earlier in the file.
    is_outer = np.where(
        ends[origins] == ends[targets], origins < targets, ends[origins] > ends[targets]
    )
    is_forward = np.where(ts[origins] == ts[targets], is_outer, ts[origins] < ts[targets])
    return {"origin": origins, "target": targets, "is_forward": is_forward}


def attached(events: Int64s, kinds: Array, stacks: Int64s, ts: Int64s, ends: Int64s) -> Int64s:
    """Return the slice that each flow event attaches to, or `NONE`."""
    slices = np.flatnonzero((kinds <= Kind.WHOLE) & np.isin(stacks, stacks[events]))
    rows = np.concatenate([slices, events])
    # At one time, those that look ahead come first, then slices from the outside in.
    turn = np.select([kinds[rows] == Kind.IN_NEXT, kinds[rows] == Kind.IN_ENCLOSING], [0, 2], 1)
    order = np.lexsort((-ends[rows], turn, ts[rows], stacks[rows]))
    rows, is_slice = rows[order], order < len(slices)
    around = enclosing(stacks[rows], ts[rows], ends[rows], is_slice.view(np.uint8))
    places = np.flatnonzero(is_slice)
    after = np.append(places, NONE)[np.searchsorted(places, np.arange(len(rows)))]
    after[stacks[rows[after]] != stacks[rows]] = NONE
    found = np.empty(len(rows), np.int64)
    found[order] = lookup(rows, np.where(kinds[rows] == Kind.IN_NEXT, after, around))
    return found[len(slices) :]
