"""The first pass over a file: where its whole records lie, and what kinds it holds."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.parallel import made_ahead
from tracekit.formats.binary.chunks import CHUNK_BYTES, ByteFile
from tracekit.formats.binary.layout import fields_of, offset_of, size_of
from tracekit.formats.binary.records import Records
from tracekit.formats.xentrace import problems
from tracekit.formats.xentrace._framing import LOOKAHEAD, Numbering, Scanner
from tracekit.formats.xentrace.layouts import framing
from tracekit.formats.xentrace.layouts.host import LOST
from tracekit.model.reading import Sink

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
