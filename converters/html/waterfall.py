"""The worst request as a waterfall: a row for each step, and under it what that waited for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tracekit.analysis.latency.summary import verdict_row
from tracekit.analysis.latency.verdicts import Verdict
from tracekit.converters.html.colours import COLOURS, TIMELINE_COLOURS
from tracekit.converters.timeline.cases import Case, Part, find_cases
from tracekit.model.tables import Tables

# The rows fit on one screen, and more bars in one could not be told apart.
_MOST_ROWS, _MOST_BARS = 24, 200
# A shorter part of a step would be less than a pixel or two wide.
_SMALLEST_SHARE = 0.002
# A step is named by one wait if the others have less of it than this.
_NEGLIGIBLE_SHARE = 0.05


@dataclass(frozen=True)
class Row:
    """All the parts of one name under one row. `wait` is what all of their time was spent on."""

    depth: int
    name: str
    wait: str | None
    dur: int
    # The longest parts, each with its start from that of the request, and its length.
    bars: list[tuple[int, int]]
    colour: str


@dataclass(frozen=True)
class Waterfall:
    case: Case
    rows: list[Row]
    left_out: int


def waterfall(tables: Tables, verdict: Verdict | None) -> Waterfall | None:
    cases = find_cases(tables, [verdict_row(verdict)] if verdict else [])
    if not cases or not (whole := cases[0].whole).dur:
        return None
    rows = list(_rows(whole.parts, whole, 0))
    # No row is longer than the one above it, so none is kept without that.
    kept = sorted(sorted(range(len(rows)), key=lambda at: -rows[at].dur)[:_MOST_ROWS])
    return Waterfall(cases[0], [rows[at] for at in kept], len(rows) - len(kept))


def _rows(parts: Sequence[Part], whole: Part, depth: int) -> Iterator[Row]:
    smallest = _SMALLEST_SHARE * whole.dur
    for name, own in _by_name(parts).items():
        dur, inner = _length(own), [each for part in own for each in part.parts]
        if depth and dur < smallest:
            continue
        main = max(_by_name(inner).values(), key=_length, default=[])
        is_all = dur - _length(main) < min(smallest, _NEGLIGIBLE_SHARE * dur)
        only = main[0] if main and not main[0].parts and is_all else None
        shown = only or own[0]
        colour = COLOURS["step"] if shown.parts else TIMELINE_COLOURS[shown.colour]
        longest = sorted(own, key=lambda part: -part.dur)[:_MOST_BARS]
        bars = sorted((part.ts - whole.ts, part.dur) for part in longest)
        yield Row(depth, name, only.name if only else None, dur, bars, colour)
        yield from _rows([] if only else inner, whole, depth + 1)


def _by_name(parts: Sequence[Part]) -> dict[str, list[Part]]:
    found = defaultdict(list)
    for part in parts:
        found[part.name].append(part)
    return found


def _length(parts: Sequence[Part]) -> int:
    return sum(part.dur for part in parts)
