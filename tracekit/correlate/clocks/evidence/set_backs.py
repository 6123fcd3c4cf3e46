"""A wall clock that is set back shows times twice. The order of a capture tells them apart."""

from collections.abc import Iterable

import numpy as np

from tracekit.columns.arrow import Array, to_numpy
from tracekit.correlate.clocks.state import BackwardStep, Clock, SyncState

# In the tcp-http recording, a packet reaches its capture up to 9.9 ms after it was stamped.
_DISORDER_NS = 10**7
# Chosen: far more than the pause between two packets, so that it cannot pass for wander.
_CLEAR_STEP_NS = 10**9


def undo_set_backs(state: SyncState, suspects: Iterable[Clock]) -> bool:
    """Count on past a suspect's set-back, in all captures of its timebase. Tell if there was one.

    That turns it into a step forward, whose size the solver measures like any other's.
    """
    timebases, captures = state.timebases(), state.clocks_with("packets")
    for leader in {timebases[clock.name][0] for clock in suspects}:
        times = {c: _frames_and_times(state, c) for c in captures if timebases[c.name][0] == leader}
        drops = {clock: row for clock, (_, raw) in times.items() if (row := _drop(raw))}
        if not drops:
            continue
        last = max(int(times[clock][1, :row].max()) for clock, row in drops.items())
        ns = (
            _CLEAR_STEP_NS
            + last
            - min(int(times[clock][1, row:].min()) for clock, row in drops.items())
        )
        for clock, (frames, raw) in times.items():
            # A quiet capture shows no drop, but its times beyond the last are surely after it.
            if clock in drops or (raw.max() > last and clock.source not in state.machines.loose):
                row = drops.get(clock) or int((raw > last).argmax())
                raw[row:] += ns
                extent, set_back = (
                    (int(raw.min()), int(raw.max())),
                    BackwardStep(int(frames[row]), last, ns),
                )
                state.clocks[clock.name] = Clock(
                    clock.name, clock.source, *extent, clock.stated, set_back
                )
    return any(clock.set_back for clock in state.clocks.values())


def _frames_and_times(state: SyncState, clock: Clock) -> Array:
    batches = state.packets(clock, [])
    return np.hstack(
        [[to_numpy(batch["frame"]), to_numpy(batch["raw_ts"])] for batch, _ in batches]
    )


def _drop(raw: Array) -> int | None:
    """Find the one row from which times stay lower. A file with several such rows is unsorted."""
    rows = np.flatnonzero(np.diff(raw[1:-1]) < -_DISORDER_NS) + 2
    # A lone wrong time has right ones on both sides.
    rows = rows[np.minimum(raw[rows - 2], raw[rows - 1]) > raw[rows + 1] + _DISORDER_NS]
    return int(rows[0]) if len(rows) == 1 else None
