"""Finding which files of one machine are the pieces of a rotated capture, and what is missing.

Pieces have the same settings, follow one another in time, and do not contradict each other where
they meet. Beyond that, the less alike their names are, the more their content must prove.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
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
# With random arrivals, a pause this many times the longest of n comes once in n ** 3.
_ODD_PAUSE = 3
# The times in names are whole seconds, and a recorder rotates only when it wakes.
_USUAL_STEP = 1.25

_T = TypeVar("_T")


@dataclass(eq=False)
class PieceFile:
    """`gap` holds the raw times between which pieces are missing, just before this one."""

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
    rounds: list[tuple[Callable[[Run], Hashable], Callable[[Run, Run], Seam | None]]] = [
        (lambda run: run[0].name.series, _follows_in_series),
        (lambda run: run[0].name.without_last_number, _follows_by_number),
        (lambda run: None, _follows_by_content),
    ]
    for key, follows in rounds:
        runs = [chain for group in _grouped(runs, key) for chain in _chained(group, follows)]
    untimed: dict[PieceFile, Run] = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.name.count, file.name.plain)):
        if not file.ends.times:
            own = (run for run in runs if run[0].name.series == file.name.series)
            if run := max(own, key=len, default=None):
                untimed[run[0]].append(file)
    for run in runs:
        _mark_gaps(run, untimed[run[0]])
    return [whole for run in runs if len(whole := run + untimed[run[0]]) > 1]


def _without_copies(files: Sequence[PieceFile]) -> Run:
    """A copy may be shorter, as `tcpdump -z` leaves one while it compresses."""
    originals = []
    for same_start in _grouped(files, lambda file: file.first):
        kept: Run = []
        # Of equals, the one in the longest series has the name that its recorder gave it.
        for file in sorted(same_start, key=lambda f: (-f.size, -_namesakes(f, files, same_start))):
            for other in kept:
                is_same = (other.size, other.last) == (file.size, file.last)
                if is_same or other.name.plain == file.name.plain:
                    other.copies.append(file.path)
                    break
            else:
                kept.append(file)
        originals += kept
    return originals


def _namesakes(file: PieceFile, files: Sequence[PieceFile], rivals: Run) -> int:
    return sum(other.name.series == file.name.series for other in files) if rivals[1:] else 0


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
    """Names of one series need only that the content does not speak against them."""
    one, other = earlier[-1], later[0]
    if _counts_on(one, other) and other.first > one.last - _LONGEST_OVERLAP_NS:
        is_near = other.first - one.last < min(one.length, other.length) / 4
        return Seam.CONTINUES if is_near else max(one.ends.seam(other.ends), Seam.UNKNOWN)
    if _overlap(one, other):
        return None
    seam = one.ends.seam(other.ends)
    if seam in (Seam.SKIPS, Seam.CONTINUES) or (seam and other.name.is_rotated):
        return seam
    return seam if seam >= Seam.ALIKE and not _are_far(earlier, later) else None


def _follows_by_number(earlier: Run, later: Run) -> Seam | None:
    """Names that differ in one number also take a connection that goes on after a gap."""
    one, other = earlier[-1], later[0]
    if _overlap(one, other) or _are_far(earlier, later):
        return None
    seam = one.ends.seam(other.ends)
    return seam if seam >= Seam.SKIPS else _follows_by_content(earlier, later)


def _follows_by_content(earlier: Run, later: Run) -> Seam | None:
    """Two lone files must meet without a pause. Next to pieces, a gap is a missing piece."""
    one, other = earlier[-1], later[0]
    if _overlap(one, other) or _are_far(earlier, later):
        return None
    seam = one.ends.seam(other.ends)
    if seam == Seam.SAME_RUN or (seam >= Seam.SKIPS and len(earlier) + len(later) > 2):
        return seam
    is_usual = other.first - one.last <= _ODD_PAUSE * _longest_pause([one, other])
    return seam if is_usual and seam in (Seam.ALIKE, Seam.CONTINUES) else None


def _counts_on(one: PieceFile, other: PieceFile) -> bool:
    is_next = (one.name.series, one.name.count + 1) == (other.name.series, other.name.count)
    return is_next and other.name.is_rotated


def _overlap(one: PieceFile, other: PieceFile) -> bool:
    allowed = min(_OVERLAP_SHARE * min(one.length, other.length), _LONGEST_OVERLAP_NS)
    return one.last - other.first > allowed


def _are_far(earlier: Run, later: Run) -> bool:
    length = max(run[-1].last - run[0].first for run in (earlier, later))
    return later[0].first - earlier[-1].last > _FAR * length


def _longest_pause(files: Iterable[PieceFile]) -> int:
    return max(file.ends.longest_pause for file in files)


def _mark_gaps(run: Run, untimed: Run) -> None:
    """A piece is missing if a connection skips, if the count does, or else if the time does."""
    counts = {file.name.count for file in (*run, *untimed)}
    usual_length, longest_pause = median_low(file.length for file in run), _longest_pause(run)
    steps = [_step(*pair) for pair in pairwise(run)]
    known_steps = [step for step in steps if step]
    usual_step = median_low(known_steps) if len(known_steps) > 1 else 0
    for (one, other), step in zip(pairwise(run), steps, strict=True):
        pause = other.first - one.last
        if pause <= 0 or (_counts_on(one, other) and pause < min(one.length, other.length) / 4):
            continue
        seam = one.ends.seam(other.ends)
        if one.name.series == other.name.series and (one.name.is_rotated or other.name.is_rotated):
            is_missing = _count_skips(one.name, other.name, counts)
        else:
            is_missing = (
                seam != Seam.CONTINUES
                and pause > max(_ODD_PAUSE * longest_pause, usual_length / 2)
                and not (step and step <= _USUAL_STEP * usual_step)
                and not any(one.path < file.path < other.path for file in untimed)
            )
        if is_missing or seam == Seam.SKIPS:
            other.gap = one.last, other.first


def _step(one: PieceFile, other: PieceFile) -> float | None:
    start, end = one.name.seconds, other.name.seconds
    return None if start is None or end is None else end - start


def _count_skips(one: SeriesName, other: SeriesName, present: set[int]) -> bool:
    """A ring starts again from 0, and so does the count of `-C` with each time of `-G`."""
    if other.count > one.count and one.seconds == other.seconds:
        return not present.issuperset(range(one.count, other.count))
    return not present.issuperset(range(other.count))


def _grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
