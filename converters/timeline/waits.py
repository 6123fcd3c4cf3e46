"""What held packets up, next to the states of the vCPU that had them."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tracekit.columns.arrow import filtered, is_in, is_valid, to_numpy
from tracekit.columns.strings import map_to_ids, map_to_text
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.cases import wait_colour
from tracekit.converters.timeline.journeys import below_vcpus
from tracekit.converters.timeline.shapes import Colour, Shape, Slices
from tracekit.model.catalog.waits import KINDS

# Every packet waits a little for something to wake. Drawing that would bury the real waits.
_SHORTEST_WAIT_NS = 100_000
_ARGUMENTS = ("exchange", "journey", "kind", "reason", "vcpu", "tid", "cpu", "holder_tid")
# The others lie between machines, or are drawn as a connection's stalls.
_OF_MACHINES = [
    name
    for name, kind in KINDS.items()
    if kind.colour and kind.rule not in ("tcp", "transfer", "wire")
]
_NAMED_BY = ("kind", "reason", "cpu", "_comm", "_holder")


def draw_waits(canvas: Canvas) -> Iterator[Shape]:
    if not any(map(canvas.tables.has_rows, ("vcpu_states", "thread_states"))):
        return
    columns = ["dur", "machine", "_comm", "_holder", "_call", *_ARGUMENTS]
    for batch in canvas.batches("waits", columns):
        is_long = to_numpy(batch["dur"]) >= _SHORTEST_WAIT_NS
        # During a call, an exchange's waits are copies of that call's own.
        is_own = ~is_valid(batch["_call"]) & is_valid(batch["machine"])
        if len(rows := filtered(batch, is_long & is_own & is_in(batch["kind"], *_OF_MACHINES))):
            yield Slices(
                "wait",
                map_to_ids(partial(below_vcpus, canvas, "Packets waiting", 1), rows["machine"]),
                to_numpy(rows["ts"]),
                to_numpy(rows["dur"]),
                map_to_text(_wait_name, *(rows[name] for name in _NAMED_BY)),
                {name: rows[name] for name in _ARGUMENTS},
                colour=map_to_ids(wait_colour, rows["kind"]),
            )


def draw_findings(canvas: Canvas) -> Iterator[Shape]:
    """Each case is a slice on the track of its code. A drop is an instant."""

    def track(machine: str, code: str) -> int:
        return below_vcpus(canvas, f"Finding: {code}", 2, machine)

    columns = ["dur", "code", "machine", "cause", "exchange", "journey"]
    # Connections show their own retransmissions.
    shown = ["retransmissions"] if canvas.tables.has_rows("connections") else []
    for batch in canvas.batches("_finding_cases", columns):
        if not len(rows := filtered(batch, ~is_in(batch["code"], *shown))):
            continue
        yield Slices(
            "finding",
            map_to_ids(track, rows["machine"], rows["code"]),
            to_numpy(rows["ts"]),
            to_numpy(rows["dur"]),
            rows["cause"],
            {name: rows[name] for name in ("code", "exchange", "journey")},
            colour=np.full(len(rows), Colour.RED),
        )


def _wait_name(
    kind: str, reason: str | None, cpu: int | None, thread: str | None, holder: str | None
) -> str:
    known = KINDS[kind]
    phrase = known.phrases[reason] if reason == "cap" else known.phrase
    who = "vCPU" if known.stops_vcpu(reason) else thread or "thread"
    return known.fill(phrase, who, holder, cpu, past=False)
