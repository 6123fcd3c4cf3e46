"""The tree of tracks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.converters.timeline import _lanes

TOP = 0
_PLACES_PER_SECTION = 1 << 24


class Section(IntEnum):
    """The order of the tracks in a group, from the top."""

    FINDINGS = auto()
    LOSSES = auto()
    CPUS = auto()
    REQUESTS = auto()
    MACHINES = auto()
    VCPUS = auto()
    NETWORK = auto()
    KERNEL = auto()
    COUNTERS = auto()
    THREADS = auto()
    EVENTS = auto()


class Task(NamedTuple):
    """A process, or with a `tid` one of its threads, as its machine's kernel numbers it."""

    pid: int
    tid: int | None
    name: str | None


@dataclass(frozen=True)
class Track:
    """A row, or a group of rows. Siblings are shown in order of `rank`."""

    id: int
    parent: int
    name: str
    rank: int
    is_counter: bool
    # Slices that overlap go to further lanes: tracks that differ only in this and in `id`.
    lane: int = 0
    # What the group or row stands for, so that a viewer can join it with the kernel's own view.
    task: Task | None = None
    # The machine of that task, also on the tracks below it.
    machine: str | None = None


class Tracks:
    """Hands out ids in order of first use, so use it from one thread."""

    def __init__(self) -> None:
        self._tracks = [Track(TOP, TOP, "", 0, is_counter=False)]
        self._ids: dict[tuple[int, str, bool], int] = {}
        self._announced = len(self._tracks)
        self._lanes = _lanes.unused(0)
        # The lane, start, end and stack of the nested slices that later ones may still fall in.
        self._open = np.empty((4, 0), np.int64)

    def __getitem__(self, track: int) -> Track:
        return self._tracks[track]

    def __iter__(self) -> Iterator[Track]:
        return iter(self._tracks)

    def get(
        self, parent: int, name: str, section: Section, place: int = 0, is_counter: bool = False
    ) -> int:
        """Return the id of a track or group, adding it if new. `place` orders a section."""
        track = self._ids.setdefault((parent, name, is_counter), len(self._tracks))
        if track == len(self._tracks):
            rank = section * _PLACES_PER_SECTION + min(max(place, 0), _PLACES_PER_SECTION - 1)
            machine = self[parent].machine
            self._tracks.append(Track(track, parent, name, rank, is_counter, machine=machine))
        return track

    def identify(self, track: int, machine: str, task: Task) -> None:
        """Say which task a new track stands for."""
        self._tracks[track] = replace(self[track], machine=machine, task=task)

    def take_new(self) -> list[Track]:
        """Return the tracks added since the last call, parents first."""
        new, self._announced = self._tracks[self._announced :], len(self._tracks)
        return new

    def lanes(self, tracks: Array, ts: Int64s, dur: Int64s, parents: Int64s | None) -> Array:
        """Choose a lane of its track for each slice. Slices in time order need the fewest."""
        chosen = np.empty(len(tracks), np.int32)
        child_ends = None if parents is None else ts.copy()
        self._make_room()
        row = 0
        while full := _lanes.assign(self._lanes, tracks, ts, dur, parents, chosen, child_ends, row):
            row = self._add_lane(*full)
        return chosen

    def nested_lanes(self, tracks: Array, ts: Int64s, ends: Int64s, stacks: Int64s) -> Array:
        """Choose lanes in which each slice lies inside those of its stack that enclose it.

        Each track's slices must come by start, the longest first, also from call to call.
        """
        carried = self._open.shape[1]
        rows = np.hstack([self._open, np.stack([tracks, ts, ends, stacks])])
        below = np.empty(rows.shape[1], np.int64)
        self._make_room()
        _lanes.empty_stacks(self._lanes)
        row = 0
        while full := _lanes.nest(self._lanes, rows, below, row):
            row = self._add_lane(*full)
        self._open = rows[:, _lanes.still_open(self._lanes, below)]
        return rows[0, carried:].astype(np.int32)

    def _add_lane(self, row: int, last: int) -> int:
        added = len(self._tracks)
        self._tracks.append(replace(self[last], id=added, lane=self[last].lane + 1, task=None))
        self._make_room()
        _lanes.link(self._lanes, last, added)
        return row

    def _make_room(self) -> None:
        if len(self._lanes) < len(self._tracks):
            self._lanes = np.concatenate([self._lanes, _lanes.unused(len(self._tracks))])
