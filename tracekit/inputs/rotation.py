"""Finding which files of one machine are the pieces of a rotated capture, and what is missing.

Pieces have the same settings, follow one another in time, and do not contradict each other where
they meet. That is enough for names of one series. Other files must prove it by their content.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from pathlib import PurePosixPath
from statistics import median_low
from typing import TypeVar

from tracekit.errors import InputError
from tracekit.inputs.series import SeriesName
from tracekit.inputs.walking import FoundCapture
from tracekit.model.rotation import Ends, Seam

# Each CPU or interface has a buffer of its own, so neighbours overlap a little: by up to this
# share of the shorter one, and for no longer than libpcap's timeout of a second.
_OVERLAP_SHARE, _LONGEST_OVERLAP_NS = 0.1, 10**9
# Files that lie this many times their own length apart are two recordings.
_FAR = 10
# A missing piece leaves a pause about as long as its neighbours; one under this share is none.
_SHORT_PAUSE = 0.25
# With random arrivals, a pause this many times the longest of n comes once in n ** 3.
_ODD_PAUSE = 3
# How far the step between the times in two names may pass the usual one. They are whole seconds,
# and a recorder rotates only when it wakes.
_USUAL_STEP = 1.25

_T = TypeVar("_T")


@dataclass(eq=False)
class PieceFile:
    """A file that may be a piece. Pieces are missing just before it, between the times of `gap`."""

    path: PurePosixPath
    name: SeriesName
    size: int
    ends: Ends
    gap: tuple[int, int] | None = None
    copies: list[PurePosixPath] = field(default_factory=list)

    @property
    def first(self) -> int:
        return (self.ends.times or (0, 0))[0]

    @property
    def last(self) -> int:
        return (self.ends.times or (0, 0))[1]

    @property
    def length(self) -> int:
        return self.last - self.first


Run = list[PieceFile]


def find_streams(captures: Iterable[tuple[PurePosixPath, FoundCapture]]) -> list[Run]:
    """Return the pieces of each rotated capture, in order. Those without a time come last."""
    streams = []
    for same_format in _grouped(captures, lambda entry: entry[1].reader.format):
        if len(same_format) > 1:
            files = filter(None, (_examined(*entry) for entry in same_format))
            for alike in _grouped(files, lambda file: file.ends.settings):
                # A file that cannot be surveyed gets its error when it is read alone.
                with suppress(InputError, OSError):
                    streams += _streams_among(alike) if len(alike) > 1 else []
    return streams


def _examined(path: PurePosixPath, found: FoundCapture) -> PieceFile | None:
    with suppress(InputError, OSError):
        if found.reader.ends and not found.parts:
            plain = found.file.unpacked()
            if ends := found.reader.ends(plain):
                return PieceFile(path, SeriesName.of(path), plain.stat().st_size, ends)
    return None


def _streams_among(files: Sequence[PieceFile]) -> list[Run]:
    runs = [[file] for file in _without_copies([file for file in files if file.ends.times])]
    in_series = _grouped(runs, lambda run: run[0].name.series)
    runs = [run for series in in_series for run in _chained(series, _follows_in_series)]
    runs = _chained(runs, _follows_by_content)
    untimed: dict[PieceFile, Run] = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.name.count, file.name.plain)):
        if not file.ends.times:
            own = (run for run in runs if run[0].name.series.name == file.name.series.name)
            if run := max(
                own, key=lambda r: (r[0].path.parent == file.path.parent, len(r)), default=None
            ):
                untimed[run[0]].append(file)
    for run in runs:
        _mark_gaps(run, untimed[run[0]])
    return [whole for run in runs if len(whole := run + untimed[run[0]]) > 1]


def _without_copies(files: Sequence[PieceFile]) -> Run:
    """Set copies aside. One may be shorter, as `tcpdump -z` leaves it while it compresses."""
    namesakes = Counter(file.name.series for file in files)
    originals: dict[int, Run] = defaultdict(list)
    # Of equals, the one in the longest series has the name that its recorder gave it.
    for file in sorted(files, key=lambda file: (-file.size, -namesakes[file.name.series])):
        for other in originals[file.first]:
            is_same = (other.size, other.last) == (file.size, file.last)
            if is_same or other.name.plain == file.name.plain:
                other.copies.append(file.path)
                break
        else:
            originals[file.first].append(file)
    return [file for same_start in originals.values() for file in same_start]


def _chained(runs: Sequence[Run], follows: Callable[[Run, Run], Seam | None]) -> list[Run]:
    """Append each run to the one that it follows best, unless a concurrent one fits as well."""
    chains: list[Run] = []
    for run in sorted(runs, key=lambda run: (run[0].first, run[0].name.count)):
        fits = [(seam, chain) for chain in chains if (seam := follows(chain, run))]
        fits.sort(key=lambda fit: (fit[0], fit[1][-1].last), reverse=True)
        if fits and not any(
            seam == fits[0][0] and rival[-1].last > fits[0][1][0].first for seam, rival in fits[1:]
        ):
            fits[0][1].extend(run)
        else:
            chains.append(list(run))
    return chains


def _follows_in_series(earlier: Run, later: Run) -> Seam | None:
    """Join names of one series, unless their content speaks against it."""
    one, other = earlier[-1], later[0]
    if one.name.counts_on_to(other.name) and other.first > one.last - _LONGEST_OVERLAP_NS:
        is_near = other.first - one.last < _SHORT_PAUSE * min(one.length, other.length)
        return Seam.CONTINUES if is_near else max(one.ends.seam(other.ends), Seam.UNKNOWN)
    if _overlap(one, other):
        return None
    seam = one.ends.seam(other.ends)
    if seam in (Seam.SKIPS, Seam.CONTINUES) or (seam and other.name.is_rotated):
        return seam
    return seam if seam >= Seam.ALIKE and not _are_far(earlier, later) else None


def _follows_by_content(earlier: Run, later: Run) -> Seam | None:
    """Join files of any name. Two lone ones must meet; next to pieces, a gap is a missing piece."""
    one, other = earlier[-1], later[0]
    if _overlap(one, other) or _are_far(earlier, later):
        return None
    seam = one.ends.seam(other.ends)
    if seam == Seam.SAME_RUN:
        return seam
    # Two series come from two recorders, and the ports of a bridge see the very same headers.
    if earlier[1:] and later[1:] and one.name.series.name != other.name.series.name:
        return None
    if seam >= Seam.SKIPS and len(earlier) + len(later) > 2:
        return seam
    is_usual = other.first - one.last <= _ODD_PAUSE * _longest_pause([one, other])
    return seam if is_usual and seam in (Seam.ALIKE, Seam.CONTINUES) else None


def _overlap(one: PieceFile, other: PieceFile) -> bool:
    allowed = min(_OVERLAP_SHARE * min(one.length, other.length), _LONGEST_OVERLAP_NS)
    return one.last - other.first > allowed


def _are_far(earlier: Run, later: Run) -> bool:
    length = max(run[-1].last - run[0].first for run in (earlier, later))
    return later[0].first - earlier[-1].last > _FAR * length


def _longest_pause(files: Iterable[PieceFile]) -> int:
    return max(file.ends.longest_pause for file in files)


def _mark_gaps(run: Run, untimed: Run) -> None:
    """Mark where a piece is missing: a connection skips, or the count does, or else the time."""
    present = {(file.name.stamp, file.name.count) for file in (*run, *untimed)}
    odd_pause = max(_ODD_PAUSE * _longest_pause(run), median_low(f.length for f in run) / 2)
    steps = [step for pair in pairwise(run) if (step := _step(*pair))]
    usual_step = median_low(steps) if steps[1:] else 0
    # `-C` closes a file at this size, so another with the same time would have followed it.
    full = min((a.size for a, b in pairwise(run) if a.name.counts_on_to(b.name)), default=inf)
    for one, other in pairwise(run):
        pause = other.first - one.last
        if pause <= 0 or one.name.counts_on_to(other.name):
            continue
        seam, step = one.ends.seam(other.ends), _step(one, other)
        # perf names a piece as it closes it, and closes the last one early.
        is_timed = one.size < full and not (other is run[-1] and other.name.is_from_perf)
        is_on_time = is_timed and step and step <= _USUAL_STEP * usual_step
        empty_between = (file for file in untimed if one.path < file.path < other.path)
        time_skips = pause > odd_pause and not (
            is_on_time or seam == Seam.CONTINUES or any(empty_between)
        )
        if seam == Seam.SKIPS or time_skips or _count_skips(one.name, other.name, present):
            other.gap = one.last, other.first


def _step(one: PieceFile, other: PieceFile) -> float | None:
    start, end = one.name.seconds, other.name.seconds
    return None if start is None or end is None else end - start


def _count_skips(one: SeriesName, other: SeriesName, present: set[tuple[str, int]]) -> bool:
    """Tell whether a number is left out. A ring restarts at 0, as `-C` does at each `-G` time."""
    if one.series != other.series or not other.is_rotated:
        return False
    start = one.count if one.stamp == other.stamp and one.count < other.count else 0
    return any((other.stamp, count) not in present for count in range(start, other.count))


def _grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
