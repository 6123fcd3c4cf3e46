"""The first pass: where a file's whole records lie, their kinds, and the gaps between them."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask, labels, null_if_negative
from tracekit.columns.parallel import made_ahead
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.layout import fields_of, offset_of, size_of
from tracekit.formats.binary.records import Records
from tracekit.formats.xentrace import problems
from tracekit.formats.xentrace._framing import LOOKAHEAD, Numbering, Scanner
from tracekit.formats.xentrace.layouts import framing
from tracekit.formats.xentrace.layouts.host import LOST
from tracekit.model.reading import Sink

# The scan costs one call for each piece, so pieces can be small enough to stay in the cache.
CHUNK_BYTES = 2 << 20
# A few milliseconds. A lone timestamp that is out of order by less is left as it is.
STRAY_CYCLES = 1 << 24

_BITS = fields_of(framing.HEADER)
_TIMED_BIT = 1 << _BITS["timed"].shift
_LOST_WORDS = size_of(LOST.layout) // size_of(framing.WORD)

# The layouts, as the kernels take them.
FRAMING = {
    "window_mark": framing.WINDOW_MARK,
    "window_size": size_of(framing.WINDOW),
    "cpu_at": offset_of(framing.WINDOW, "cpu"),
    "length_at": offset_of(framing.WINDOW, "length"),
    "header_size": size_of(framing.HEADER),
    "time_size": size_of(framing.TIMESTAMP),
    "word_size": size_of(framing.WORD),
    "event_mask": (1 << _BITS["words"].shift) - 1,
    "words_shift": _BITS["words"].shift,
    "words_mask": (_TIMED_BIT - 1) >> _BITS["words"].shift,
    "timed_bit": _TIMED_BIT,
    "class_bits": framing.CLASS_BITS,
    "lost": _TIMED_BIT | _LOST_WORDS << _BITS["words"].shift | framing.LOST_RECORDS,
    "padding": framing.PADDING,
}

# Five to ten seconds. A host that is being traced runs xentrace itself ten times a second.
STALE_CYCLES = 1 << 34

_CAUSES = ("lost records", "damaged file", "stale start")
_LOST, _DAMAGED, _STALE = range(len(_CAUSES))

# `domain` and `vcpu` run on the CPU at the end. What is unknown is -1.
_GAP = np.dtype(
    [(name, np.int64) for name in ("start", "end", "cpu", "cause", "count", "domain", "vcpu")]
)


@dataclass(frozen=True)
class FirstPass:
    """The findings of a `Scanner`, whose contract describes the arrays."""

    size: int
    windows: Array
    losses: Array
    # The payload of each of `losses`.
    lost: Records
    strays: Array
    headers: Numbering
    kinds: Array
    cpus: Array

    @property
    def has_times(self) -> bool:
        return self.last_time > 0

    @property
    def last_time(self) -> int:
        return int(self.cpus["last"].max(initial=-1))

    @property
    def next_headers(self) -> Int64s:
        """For each window, where the next one's header was found, or else the end of the file."""
        return np.append(self.windows["start"][1:] - FRAMING["window_size"], self.size)

    @property
    def broken(self) -> Mask:
        """Which windows end early, or are not followed at once by another or the file's end."""
        stops = self.windows["stop"]
        broken: Mask = (stops != self.windows["declared_stop"]) | (stops != self.next_headers)
        return broken


def scan(file: ByteFile, sink: Sink) -> FirstPass:
    scanner = Scanner(FRAMING, problems.MAX_CPUS, problems.MAX_KINDS, STRAY_CYCLES)
    lost_size = size_of(LOST.layout)
    # The pieces overlap, so that the next can be read before this one's last record is known.
    starts = range(0, max(file.size - LOOKAHEAD, 0) + 1, CHUNK_BYTES)
    pieces = ((start, file.chunk(start, CHUNK_BYTES + LOOKAHEAD)) for start in starts)
    findings, offset = [], 0
    for start, piece in made_ahead(pieces):
        data = piece[offset - start :]
        final = len(piece) < CHUNK_BYTES + LOOKAHEAD
        used, windows, losses, strays = scanner.scan(data, offset, final)
        payloads = data[(losses["payload_at"] - offset)[:, None] + np.arange(lost_size)].ravel()
        findings.append((windows, losses, payloads, strays))
        offset += used
        if final:
            break
    windows, losses, payloads, strays = map(np.concatenate, zip(*findings, strict=True))
    found = FirstPass(
        file.size,
        windows,
        losses,
        Records(LOST.layout, payloads, np.arange(len(losses), dtype=np.int64) * lost_size),
        np.sort(strays, order="at"),
        scanner.headers,
        scanner.kinds,
        scanner.cpus[: windows["cpu"].max(initial=-1) + 1],
    )
    sink.report(problems.CPU_LIMIT, scanner.windows_past_limit)
    sink.report(problems.TIME_STEPS_BACK, scanner.steps_back)
    if len(strays):
        sink.report(problems.STRAY_TIME, len(strays), offset=int(strays["at"].min()))
    if len(windows):
        _report_damage(found, sink)
    return found


def _report_damage(found: FirstPass, sink: Sink) -> None:
    broken = found.broken
    stops = found.windows["stop"]
    skipped = found.next_headers - stops
    if broken[-1] and _is_cut(found):
        sink.report(problems.CUT, offset=int(stops[-1]))
        broken[-1] = False
    offsets, total = stops[broken].tolist(), int(skipped[broken].sum())
    if lead := int(found.windows["start"][0]) - FRAMING["window_size"]:
        offsets, total = [0, *offsets], total + lead
    if offsets:
        sink.report(problems.DAMAGED, len(offsets), offset=offsets[0], skipped=total)


def _is_cut(found: FirstPass) -> bool:
    """Tell whether what follows the last whole record is only part of a record or a header."""
    last = found.windows[-1]
    left = found.size - last["stop"]
    if last["stop"] == last["declared_stop"]:
        return bool(left < FRAMING["window_size"])
    return bool(last["declared_stop"] > found.size and left < LOOKAHEAD)


def find_gaps(found: FirstPass, has_runstates: bool, sink: Sink) -> Array:
    """List the gaps in order of their start, and emit and report them."""
    sink.report(problems.LOST_RECORDS, int(found.lost["count"].sum()), gaps=len(found.lost))
    if not found.has_times:
        return np.empty(0, _GAP)
    stale = _stale_start(found) if has_runstates else np.empty(0, _GAP)
    if len(stale):
        sink.report(problems.STALE_START, cycles=int(stale["end"][0] - stale["start"][0]))
    gaps = np.concatenate([_lost(found), _damaged(found), stale])
    gaps = gaps[np.argsort(gaps["start"], kind="stable")]
    if len(gaps):
        columns = {"raw_ts": "start", "_raw_end": "end", "cpu": "cpu", "count": "count"}
        sink.emit(
            "losses",
            {column: null_if_negative(gaps[field]) for column, field in columns.items()}
            | {"_cause": labels(gaps["cause"], _CAUSES)},
        )
    return gaps


def _gaps(cause: int, cpus: Array, starts: Array | int, ends: Array | int) -> Array:
    gaps = np.full(len(cpus), -1, _GAP)
    gaps["cause"], gaps["cpu"], gaps["end"] = cause, cpus, ends
    gaps["start"] = np.minimum(starts, ends)
    return gaps


def _lost(found: FirstPass) -> Array:
    losses = found.losses
    ends = np.minimum(losses["time"], found.cpus["last"][losses["cpu"]])
    starts = np.maximum(found.lost["first_tsc"].astype(np.int64), losses["time_before"].clip(0))
    gaps = _gaps(_LOST, losses["cpu"], starts, ends)
    for name in ("count", "domain", "vcpu"):
        gaps[name] = found.lost[name]
    return gaps


def _damaged(found: FirstPass) -> Array:
    """Damage inside a window costs its own CPU records. Beyond it, any CPU may have lost some."""
    broken = found.broken
    if not broken[:-1].any():
        return np.empty(0, _GAP)
    overruns = broken & (found.next_headers > found.windows["declared_stop"])
    by_cpu = np.argsort(found.windows["cpu"], kind="stable")
    before, after = by_cpu[:-1], by_cpu[1:]
    overruns_before: Array = np.cumsum(overruns) - overruns
    affected = broken[before] | (overruns_before[after] > overruns_before[before])
    resumed = found.windows[after[affected]]
    resumed = resumed[(resumed["time_before"] >= 0) & (resumed["first_time"] >= 0)]
    return _gaps(_DAMAGED, resumed["cpu"], resumed["time_before"], resumed["first_time"])


def _stale_start(found: FirstPass) -> Array:
    """Find a silence of all CPUs, within their first windows, that is longer than all before it."""
    numbers = np.flatnonzero(found.cpus["first"] >= 0)
    cpus = found.cpus[numbers]
    paused = cpus["silence_to"] >= 0
    starts = np.concatenate([cpus["first"], cpus["silence_to"][paused]])
    ends = np.concatenate(
        [np.where(paused, cpus["silence_from"], cpus["last"]), cpus["last"][paused]]
    )
    order = np.argsort(starts)
    starts, active_until = starts[order], np.maximum.accumulate(ends[order])
    silences = starts[1:] - active_until[:-1]
    stale = silences > np.maximum(STALE_CYCLES, active_until[:-1] - starts[0])
    if not stale.any():
        return np.empty(0, _GAP)
    last = np.flatnonzero(stale)[-1]
    return _gaps(_STALE, numbers, int(active_until[last]), int(starts[last + 1]))
