"""For an abridged trace: where it has its detail, and counters that sum up all of its time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, filtered, is_in, is_valid, labels, to_numpy
from tracekit.columns.groups import rows_by_group
from tracekit.columns.intervals import MILLISECOND, SECOND
from tracekit.columns.rows import changes
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import Colour, Counters, Shape, Slices
from tracekit.converters.timeline.tracks import TOP, Section
from tracekit.model.tables import Abridgement, Tables
from tracekit.text import format_endpoint

GROUP = "Overview"
# A bin is then about two pixels wide when all of the trace is in view.
_MOST_BINS, _FEWEST_BINS = 1000, 20
_BYTES_PER_VALUE = 30
# Of each kind of counter, those with the highest sums are drawn.
_MOST_TRACKS, _MOST_SERVICES = 24, 4
_STATES = {"running": "running", "runnable": "waiting for a CPU"}

# Each counter's value in each bin, by its name.
Series = dict[str, Array]


def draw(canvas: Canvas) -> Iterator[Shape]:
    abridged, (start, end) = canvas.tables, canvas.span
    if not isinstance(abridged, Abridgement) or end <= start:
        return
    group, tables = canvas.tracks.get(TOP, GROUP, Section.FINDINGS, 1), abridged.whole
    yield _notes(group, [(start, end)], f"The trace is abridged. {abridged.left_out}", Colour.MIST)
    if abridged.windows:
        track = canvas.tracks.get(group, "Full detail", Section.FINDINGS)
        yield _notes(track, abridged.windows, "everything is drawn here", Colour.GREEN)
    bins = _Bins(tables, start, end)
    kinds = [_latency(bins), _findings(bins), _occupancy(canvas, bins), _rates(bins)]
    kinds += [_peaks(bins)] if "counters" not in abridged.kept_whole else []
    counters = {name: values for kind in kinds for name, values in _largest(kind).items()}
    affordable = abridged.overview_bytes // (_BYTES_PER_VALUE * max(len(counters), 1))
    stride = -(-_MOST_BINS // max(affordable, _FEWEST_BINS))
    firsts = np.arange(0, len(bins.widths), stride)
    for place, (name, values) in enumerate(counters.items()):
        if name.endswith(("slowest (ms)", "(peak)")):
            joined = np.maximum.reduceat(values, firsts)
        else:
            joined = np.add.reduceat(values * bins.widths, firsts)
            joined /= np.add.reduceat(bins.widths, firsts)
        times, steps = np.append(bins.edges[firsts], end), changes(joined := np.append(joined, 0))
        track = canvas.tracks.get(group, name, Section.COUNTERS, place, is_counter=True)
        yield Counters(np.full(steps.sum(), track, np.int32), times[steps], joined[steps])


def _notes(track: int, windows: Sequence[tuple[int, int]], text: str, colour: Colour) -> Slices:
    starts, ends = np.array(windows, np.int64).T.copy()
    tracks, names = np.full(len(starts), track, np.int32), np.zeros(len(starts), np.int32)
    colours = np.full(len(starts), colour)
    return Slices("overview", tracks, starts, ends - starts, labels(names, [text]), colour=colours)


def _largest(series: Series) -> Series:
    names = sorted(series, key=lambda name: (-np.abs(series[name]).sum(), name))[:_MOST_TRACKS]
    return {name: series[name] for name in sorted(names) if series[name].any()}


class _Bins:
    """Equal stretches of a trace's time. A row outside them counts in the nearest."""

    def __init__(self, tables: Tables, start: int, end: int) -> None:
        self.tables, count = tables, min(_MOST_BINS, end - start)
        self._width = (end - start) // count
        self.edges = np.append(start + np.arange(count) * self._width, end)
        self.widths = np.diff(self.edges)

    def series(self) -> Series:
        return defaultdict(lambda: np.zeros(len(self.widths)))

    def read(self, table: str, *columns: str) -> Iterator[pa.RecordBatch]:
        for batch in self.tables.batches(table, ["ts", *columns]):
            if len(timed := filtered(batch, is_valid(batch["ts"]))):
                yield timed

    def of(self, ts: Int64s) -> Int64s:
        bins: Int64s = (ts - self.edges[0]) // self._width
        return bins.clip(0, len(self.widths) - 1)

    def rate(self, ts: Int64s) -> Array:
        """Count rows per second."""
        rates: Array = np.bincount(self.of(ts), minlength=len(self.widths)) * SECOND / self.widths
        return rates

    def occupied(self, ts: Int64s, dur: Int64s) -> Array:
        """Return the mean number of intervals that are open."""
        covered = np.zeros(len(self.widths))
        for times, sign in ((ts, 1), (ts + dur, -1)):
            bins = self.of(inside := times.clip(self.edges[0], self.edges[-1]))
            counts = np.bincount(bins, minlength=len(covered))
            rests = np.bincount(bins, self.edges[bins + 1] - inside, len(covered))
            covered += sign * ((np.cumsum(counts) - counts) * self.widths + rests)
        return covered / self.widths


def _latency(bins: _Bins) -> Series:
    """Follow the first verdicts' services, whose requests are exchanges or else spans."""
    verdicts, series = bins.tables.rows("verdicts")[:_MOST_SERVICES], bins.series()
    are_spans = any(row["protocol"] is None for row in verdicts)
    keys = ("service", "kind", "parent_id") if are_spans else ("protocol", "dst", "dst_port")
    for batch in bins.read("spans" if are_spans else "exchanges", "dur", *keys) if verdicts else ():
        for row in verdicts:
            if are_spans:
                is_entry = is_in(batch["kind"], "server", "consumer") | ~is_valid(
                    batch["parent_id"]
                )
                own = is_entry & is_in(batch["service"], row["dst"])
            else:
                own = is_in(batch["protocol"], row["protocol"]) & is_in(batch["dst"], row["dst"])
                own &= to_numpy(batch["dst_port"], 0) == (row["dst_port"] or 0)
            ts, dur = to_numpy(batch["ts"])[own], to_numpy(batch["dur"])[own]
            name = f"{row['rank']}. {format_endpoint(row['dst'], row['dst_port'])}"
            np.maximum.at(series[f"{name} slowest (ms)"], bins.of(ts), dur / MILLISECOND)
            series[f"{name} requests/s"] += bins.rate(ts)
            series[f"{name} unanswered/s"] += bins.rate(ts[dur < 0])
    return series


def _findings(bins: _Bins) -> Series:
    series = bins.series()
    for table, column, name in (
        ("_finding_cases", "code", "Finding: {} (cases/s)"),
        ("losses", "source", "Gaps in {} (per s)"),
    ):
        for batch in bins.read(table, column):
            for (key,), rows in rows_by_group(batch, [column]):
                series[name.format(key)] += bins.rate(to_numpy(batch["ts"])[rows])
    return series


def _occupancy(canvas: Canvas, bins: _Bins) -> Series:
    series = bins.series()
    for table, who in (("vcpu_states", "domain"), ("thread_states", "tid")):
        for batch in bins.read(table, "dur", "machine", "state", who):
            # A CPU's idle task is thread 0.
            is_busy = (to_numpy(batch[who]) != 0) | (who == "domain")
            busy = filtered(batch, is_busy & is_in(batch["state"], *_STATES))
            ts, dur = to_numpy(busy["ts"]), to_numpy(busy["dur"], 0)
            keys = ["machine", "state"] + [who] * (who == "domain")
            for (machine, state, *domain), rows in rows_by_group(busy, keys) if len(busy) else ():
                owner = canvas.topology.guest(machine, *domain).name if domain else machine
                name = f"{owner}: {'vCPUs' if domain else 'threads'} {_STATES[state]}"
                series[name] += bins.occupied(ts[rows], dur[rows])
    return series


def _rates(bins: _Bins) -> Series:
    series = bins.series()
    for table in ("packets", "samples", "slices"):
        for batch in bins.read(table, "machine"):
            series[f"{batch['machine'][0].as_py()}: {table}/s"] += bins.rate(to_numpy(batch["ts"]))
    return series


def _peaks(bins: _Bins) -> Series:
    """A bin without a value of its own repeats the one before."""
    series: Series = defaultdict(lambda: np.full(len(bins.widths), -np.inf))
    for batch in bins.read("counters", "machine", "track", "value"):
        places, values = bins.of(to_numpy(batch["ts"])), to_numpy(batch["value"], np.nan)
        for (machine, track), rows in rows_by_group(batch, ["machine", "track"]):
            finite = rows[np.isfinite(values[rows])]
            np.maximum.at(series[f"{machine}: {track} (peak)"], places[finite], values[finite])
    for name, peaks in series.items():
        latest = np.maximum.accumulate(np.where(np.isfinite(peaks), np.arange(len(peaks)), 0))
        series[name] = np.nan_to_num(peaks[latest], neginf=0)
    return series
