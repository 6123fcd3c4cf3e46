"""The view that a link opens on: the first case, with the tracks that explain it."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tracekit.columns.intervals import Window
from tracekit.converters.timeline import diagnosis, overview
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.cases import Case
from tracekit.converters.timeline.services import GROUP as SERVICES
from tracekit.converters.timeline.services import connection_prefix
from tracekit.converters.timeline.threads import stolen_track_name
from tracekit.converters.timeline.tracks import TOP, Track
from tracekit.model.catalog.waits import KINDS

_MOST_SURVEYED = 6


def landing(canvas: Canvas, origin: int) -> dict[str, int | str]:
    """Return the link's parameters for a canvas that has been drawn."""
    if not canvas.cases:
        return _commands(expanded=_groups_to_survey(canvas))
    case = canvas.cases[0]
    start, end = _view(case.whole.ts, case.whole.dur, *canvas.span)
    return {
        "ts": case.whole.ts - origin,
        "dur": case.whole.dur,
        "visStart": start - origin,
        "visEnd": end - origin,
    } | _commands(
        # A large machine's CPUs would fill the screen, and a guest's do not show its vCPUs' waits.
        collapsed=["CPU Scheduling"],
        expanded=[diagnosis.GROUP, *_expanded(canvas, case)],
        pinned=_pinned(canvas, case.wait) if case.wait else (),
    )


def _view(ts: int, dur: int, first: int, last: int) -> Window:
    """The UI ignores a view that reaches beyond the trace, so this one stays inside.

    The UI then centres it on the selection, as far as the trace allows. If that moves nothing, or
    the view is under twice as long, it zooms out to five times the selection.
    """
    first, last = min(first, ts), max(last, ts + dur)
    width, slack = dur * 21 // 10, dur // 100 + 1
    if width + 2 * slack > last - first:
        return first, last
    start = min(max(ts - dur // 2, first + slack), last - slack - width)
    return start, start + width


def _commands(
    collapsed: Iterable[str] = (), expanded: Iterable[str] = (), pinned: Iterable[str] = ()
) -> dict[str, int | str]:
    """Groups are given by name, and pinned tracks by pattern."""
    patterns = {
        "Collapse": [f"{re.escape(name)}$" for name in collapsed],
        "Expand": [f"{re.escape(name)}$" for name in expanded],
        "Pin": list(pinned),
    }
    commands = [
        {"id": f"dev.perfetto.{verb}TracksByRegex", "args": [f"^({'|'.join(own)})"]}
        for verb, own in patterns.items()
        if own
    ]
    return {"startupCommands": json.dumps(commands, separators=(",", ":"))} if commands else {}


def _groups_to_survey(canvas: Canvas) -> list[str]:
    """With no request to show, name the overview, or else the first machines and their guests."""
    tracks = canvas.tracks
    groups = [tracks[parent] for parent in sorted({track.parent for track in tracks} - {TOP})]
    names = [each.name for each in groups if tracks[each.parent].parent == TOP and not each.machine]
    return [overview.GROUP] if overview.GROUP in names else names[:_MOST_SURVEYED]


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
