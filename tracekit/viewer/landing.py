"""The view that a link opens on: the first case, with the tracks that explain it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tracekit.converters.timeline import diagnosis
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.cases import Case
from tracekit.converters.timeline.services import GROUP as SERVICES
from tracekit.converters.timeline.services import connection_prefix
from tracekit.converters.timeline.threads import stolen_track_name
from tracekit.converters.timeline.tracks import TOP, Track
from tracekit.model.catalog.waits import KINDS


def landing(canvas: Canvas, origin: int) -> dict[str, int | str]:
    """Return the link's parameters for a canvas that has been drawn.

    The UI ignores a view that reaches beyond the trace, so this one stays inside. It also zooms
    out to five times a selection, unless the view is over twice as long and off its centre.
    """
    if not canvas.cases:
        return {}
    case, (first, last) = canvas.cases[0], canvas.span
    ts, dur = case.whole.ts, case.whole.dur
    pinned = list(_pinned(canvas, case.wait)) if case.wait else []
    expanded = [diagnosis.GROUP, *_expanded(canvas, case)]
    commands = [
        # A large machine's CPUs would fill the screen, and a guest's do not show its vCPUs' waits.
        ("Collapse", ["CPU Scheduling$"]),
        ("Expand", [f"{re.escape(name)}$" for name in expanded]),
        ("Pin", pinned),
    ]
    return {
        "ts": ts - origin,
        "dur": dur,
        "visStart": max(ts - dur // 2, min(first, ts)) - origin,
        "visEnd": min(ts + dur + dur * 3 // 5, max(last, ts + dur)) - origin,
        "startupCommands": json.dumps(
            [
                {"id": f"dev.perfetto.{verb}TracksByRegex", "args": [f"^({'|'.join(patterns)})"]}
                for verb, patterns in commands
                if patterns
            ],
            separators=(",", ":"),
        ),
    }


def _pinned(canvas: Canvas, wait: dict[str, Any]) -> Iterator[str]:
    """Yield patterns for the tracks of waiter and holder. The commands know only names."""
    threads = [(wait["holder_machine"] or wait["machine"], wait["holder_tid"])]
    if _is_of_vcpu(wait):
        yield f"Physical CPU {wait['cpu']}$"
        yield f"{re.escape(stolen_track_name(wait['machine'], wait['vcpu']))}$"
    else:
        threads.append((wait["machine"], wait["tid"]))
    for row in canvas.tables.rows("_threads"):
        if row["tid"] and row["comm"] and (row["machine"], row["tid"]) in threads:
            # Perfetto may add the machine, or that it is the main thread.
            yield f"{re.escape(row['comm'])} {row['tid']}( \\(|$)"


def _is_of_vcpu(wait: dict[str, Any]) -> bool:
    return KINDS[wait["kind"]].stops_vcpu(wait["reason"])


def _expanded(canvas: Canvas, case: Case) -> Iterator[str]:
    """Name the groups above the waiting vCPU, or else above the case's connection or spans."""
    tracks, wait = canvas.tracks, case.wait
    found: list[Track] = []
    if wait and _is_of_vcpu(wait):
        found = [tracks[canvas.group_of(wait["machine"])]]
    elif case.connection:
        prefix = connection_prefix(case.connection)
        found = [track for track in tracks if track.name.startswith(prefix)][:1]
    else:
        yield SERVICES
    while found and found[0].id != TOP:
        yield found[0].name
        found = [tracks[found[0].parent]]
