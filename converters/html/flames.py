"""Call paths merged into the boxes of a flame graph."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile.accounting import Profile
from tracekit.analysis.profile.measures import Measure, choose_measures
from tracekit.analysis.profile.paths import CallPaths
from tracekit.columns.arrow import Array, Int64s, to_numpy
from tracekit.model.frames import Frame

# Each box is an element of the page, so these keep the report small and quick to open.
_MOST_BOXES = 2500
_NARROWEST_SHARE = 0.0002


@dataclass(frozen=True)
class Box:
    """A frame under its callers. `start` and `weight` are in the unit of the graph's measure."""

    name: str
    module: str | None
    depth: int
    start: int
    weight: int
    # Counts from 0 what colours tell apart: the machines, or a lone machine's processes.
    group: int

    @property
    def in_kernel(self) -> bool:
        return Frame(module=self.module, symbol=self.name).in_kernel


@dataclass(frozen=True)
class FlameGraph:
    measure: Measure
    total: int
    boxes: list[Box]
    # Some boxes were too narrow to keep. Their weight still counts in their callers'.
    is_pruned: bool
    machines_without_measure: list[str]


def flame_graph(profile: Profile) -> FlameGraph | None:
    """Weigh paths by what `tracekit profile` ranks by. With no sample of it, there is no graph."""
    if not profile.events:
        return None
    measure = choose_measures(profile)[0]
    sites = measure.sites(profile)
    if not to_numpy(sites["samples"], 0).any():
        return None
    found = CallPaths(profile, sites)
    weights = found.totals(measure.column)
    total = int(weights.sum())
    # Siblings stand in order of their names, however the frames were numbered.
    order = to_numpy(
        pc.sort_indices(found.frames, [("name", "ascending"), ("module", "ascending")])
    )
    paths = pa.concat_arrays([part for _, part in found.parts()])
    ranks = np.argsort(order).astype(np.int32)[to_numpy(paths.values)]
    nodes, is_pruned = _merged(to_numpy(paths.offsets), ranks, weights, total * _NARROWEST_SHARE)
    # Callers come first and weigh no less, so a stable sort never keeps a box without its caller.
    nodes = nodes[np.argsort(-nodes[:, -1], kind="stable")]
    frames = found.frames.take(order[nodes[:_MOST_BOXES, 0]]).to_pylist()
    group_depth = int((nodes[:, 1] == 0).sum() == 1)
    group_starts = np.sort(nodes[nodes[:, 1] == group_depth, 2])
    groups = np.searchsorted(group_starts, nodes[:_MOST_BOXES, 2], side="right")
    groups = np.where(nodes[:_MOST_BOXES, 1] < group_depth, 0, groups - 1 + group_depth)
    boxes = [
        Box(frame["name"], frame["module"], depth, start, weight, int(group))
        for frame, (_, depth, start, weight), group in zip(
            frames, nodes[:_MOST_BOXES].tolist(), groups, strict=True
        )
    ]
    left_out = [each.machine for each in profile.machines if not measure.covers(profile, each)]
    is_pruned |= len(nodes) > _MOST_BOXES
    return FlameGraph(measure, total, boxes, is_pruned, left_out) if boxes else None


def _merged(bounds: Array, frames: Array, weights: Int64s, narrowest: float) -> tuple[Int64s, bool]:
    """Merge the paths that `bounds` cut `frames` into.

    Return rows of frame, depth, start and weight, level by level; and whether any is missing.
    """
    # Of each path that goes on: its next step, its end, and the box that it has reached.
    steps, ends, callers = bounds[:-1], bounds[1:], np.zeros(len(weights), np.int64)
    starts = np.zeros(1, np.int64)
    levels: list[Int64s] = []
    is_pruned = False
    while len(steps):
        keys, boxes = np.unique(callers << 32 | frames[steps], return_inverse=True)
        totals = np.zeros(len(keys), np.int64)
        np.add.at(totals, boxes, weights)
        before, own_callers = np.cumsum(totals) - totals, keys >> 32
        starts = starts[own_callers] + before - before[np.searchsorted(own_callers, own_callers)]
        is_wide = totals >= narrowest
        is_pruned |= not is_wide.all()
        level = (keys & 0xFFFFFFFF, np.full(len(keys), len(levels)), starts, totals)
        levels.append(np.column_stack(level)[is_wide])
        going = is_wide[boxes] & (steps + 1 < ends)
        steps, ends, callers, weights = steps[going] + 1, ends[going], boxes[going], weights[going]
    return np.concatenate(levels), is_pruned
