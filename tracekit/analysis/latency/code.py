"""Which code: the functions that ran in slow requests and not in usual ones, and their sleeps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.services import Service, exchanges_of
from tracekit.analysis.latency.stacks import Seen, stacks_seen
from tracekit.columns.arrow import Int64s, to_numpy
from tracekit.columns.intervals import MILLISECOND
from tracekit.columns.rows import NO_ROWS
from tracekit.model.frames import Frame, fitted, outline
from tracekit.model.tables import Tables
from tracekit.text import counted, format_latency

# Code is looked for from this many times the median on, and this much above it. That is below a
# service's own limit where a larger cause, such as long replies, hides a smaller one.
_TIMES_MEDIAN, _ABOVE_MEDIAN_NS = 5, 5 * MILLISECOND
# So many slow exchanges, and as many usual ones, are examined. More would change no answer.
_MOST_EXCHANGES = 2000
_MOST_PLACES = 3
# Fewer samples may be chance; fewer than ten cannot show what the usual requests lack.
_FEWEST_SAMPLES, _FEWEST_USUAL_SAMPLES = 3, 10
# A place must take this much of the requests that it is in, and of all the slow ones' time.
_OWN_SHARE, _WHOLE_SHARE = 0.2, 0.05
# It must also cost a slow request this many times what it costs a usual one.
_CONTRAST = 2
# With this contrast, a program's function may take less: a busy machine stretches what runs long.
_STARK = 20
# An inferred place must run this many times as much in the slow turns as it does at other times.
_ABOVE_CHANCE = 4
# Callers have about the share of their callee. Shares this close are a tie.
_TIE = 0.1
# How a stack begins if no mapped file has its code, as in a host's samples of a guest.
_IN_NO_FILE = ("[guest.", "[unknown]")


@dataclass(frozen=True)
class Place:
    """A function that ran, or a stack that slept. Times of samples are estimates."""

    is_sleep: bool
    # The innermost function of the program that has a name, and the stack's outline.
    function: str | None
    stack: str
    # The slow requests that it is in, its mean time in those, and its mean in all usual ones.
    requests: int
    ns: float
    usual_ns: float | None
    samples: int | None
    is_inferred: bool

    @property
    def total_ns(self) -> float:
        return self.ns * self.requests

    @property
    def lacks_symbols(self) -> bool:
        return self.stack.startswith("[") and not self.function

    @property
    def advice(self) -> str:
        if self.lacks_symbols and self.stack.startswith(_IN_NO_FILE):
            return (
                "No file of this machine holds that code. If it is a guest's, record the guest "
                "too, with `tracekit record-script`. A JIT compiler must write a perf map."
            )
        if self.lacks_symbols:
            return (
                f"Give the symbols of {self.stack} with --symfs, to see which function ran; "
                "`tracekit info` lists the files that are missing."
            )
        if self.is_sleep:
            return (
                f"Shorten or avoid the wait in {self.function or self.stack}; "
                "`tracekit profile --off-cpu --slowest 10` shows the other waits."
            )
        return (
            f"Make {self.function or self.stack} do less, or move it out of the request; "
            "`tracekit profile --slowest 10` shows what it calls."
        )

    def sentence(self, subject: str | None = None) -> str:
        subject = subject or counted(self.requests, "request")
        did = "slept" if self.is_sleep else "ran for about"
        each = " each" if self.requests > 1 else ""
        text = f"{subject} {did} {format_latency(self.ns)}{each} in {self.stack}"
        if self.usual_ns is not None:
            usual = format_latency(self.usual_ns)
            text += f"; the usual ones {f'spent {usual} there' if self.usual_ns else 'did not'}"
        notes = [counted(self.samples, "sample")] if self.samples else []
        notes += ["inferred from their times alone"] * self.is_inferred
        notes += ["its symbols are missing"] * self.lacks_symbols
        return f"{text} ({', '.join(notes)})." if notes else f"{text}."


def code_of_service(
    tables: Tables, exchanges: Iterable[pa.RecordBatch], slow_ns: int | None
) -> list[Place]:
    """Compare a service's slow exchanges with its others. With no `slow_ns`, all are slow."""
    if not tables.has_rows("stacks"):
        return []
    ids, durations = _answered(exchanges)
    is_slow = durations > (-1 if slow_ns is None else min(slow_ns, _limit(durations)))
    return _compare(tables, ids[is_slow], durations[is_slow], ids[~is_slow])


def code_of_exchange(tables: Tables, facts: Mapping[str, Any]) -> list[Place]:
    """Compare a row of `exchanges` with the usual ones of its service, unless it is one of them."""
    if facts["dur"] is None or not tables.has_rows("stacks"):
        return []
    service = Service(facts["protocol"], facts["dst"], facts["dst_port"])
    columns = ["exchange", "dur", "protocol", "dst", "dst_port"]
    ids, durations = _answered(exchanges_of(service, tables.batches("exchanges", columns)))
    limit = _limit(durations)
    usual = ids[(durations <= limit) & (facts["dur"] > limit)]
    return _compare(tables, np.array([facts["exchange"]]), np.array([facts["dur"]]), usual)


def _answered(exchanges: Iterable[pa.RecordBatch]) -> tuple[Int64s, Int64s]:
    batches = [batch.select(["exchange", "dur"]).drop_null() for batch in exchanges]
    ids, durations = (
        np.concatenate([NO_ROWS, *(to_numpy(b[at]) for b in batches)]) for at in (0, 1)
    )
    return ids, durations


def _limit(durations: Int64s) -> float:
    median = float(np.median(durations)) if len(durations) else 0
    return max(_TIMES_MEDIAN * median, median + _ABOVE_MEDIAN_NS)


def _compare(tables: Tables, slow: Int64s, durations: Int64s, usual: Int64s) -> list[Place]:
    """The costliest place comes first."""
    examined = dict(zip(_thinned(slow).tolist(), _thinned(durations).tolist(), strict=True))
    ran, slept = stacks_seen(tables, _thinned(slow), _thinned(usual))
    sample = _Sample(examined, len(_thinned(usual)), len(slow))
    places = [*_functions(ran, sample), *_sleeps(slept, sample)]
    return sorted(places, key=lambda place: -place.total_ns)[:_MOST_PLACES]


def _thinned(values: Int64s) -> Int64s:
    return values[:: len(values) // _MOST_EXCHANGES + 1]


@dataclass(frozen=True)
class _Sample:
    """The exchanges that were examined: the slow ones' durations, and how many were usual."""

    durations: dict[int, int]
    usual_count: int
    all_slow_count: int

    def place(self, seen: Sequence[Seen], frames: Sequence[Frame], is_sleep: bool) -> Place | None:
        """Describe some stacks, if they tell the slow requests from the usual ones."""
        slow = [each for each in seen if each.is_slow]
        exchanges = {each.exchange or 0 for each in slow}
        ns, count = _ns(slow), sum(each.count for each in slow)
        usual_ns = _ns(e for e in seen if e.exchange and not e.is_slow) / max(self.usual_count, 1)
        is_inferred = 2 * _ns(each for each in slow if each.is_inferred) > ns
        # What a machine does all the time also falls into long requests.
        by_chance = _ns(each for each in seen if each.exchange is None) * is_inferred
        is_minor = ns < _OWN_SHARE * sum(self.durations[exchange] for exchange in exchanges)
        is_stark = count >= _FEWEST_USUAL_SAMPLES and ns > _STARK * usual_ns * len(exchanges)
        is_function = any(frame.in_program and frame.symbol for frame in frames[:1])
        if (
            (count < _FEWEST_SAMPLES and not is_sleep)
            or (is_minor and not (is_stark and is_function))
            or ns < max(_WHOLE_SHARE * sum(self.durations.values()), MILLISECOND)
            or ns < _ABOVE_CHANCE * by_chance
            or ns < _CONTRAST * usual_ns * len(exchanges)
        ):
            return None
        named = next((frame.symbol for frame in frames if frame.in_program and frame.symbol), None)
        return Place(
            is_sleep,
            named and fitted(named),
            outline(frames),
            round(len(exchanges) * self.all_slow_count / len(self.durations)),
            ns / len(exchanges),
            usual_ns if self.usual_count else None,
            None if is_sleep else count,
            is_inferred,
        )


def _ns(seen: Iterable[Seen]) -> float:
    return sum(each.ns for each in seen)


def _sleeps(slept: Sequence[Seen], sample: _Sample) -> Iterator[Place]:
    by_outline = defaultdict(list)
    for each in slept:
        # Every sleep is in the kernel, by way of a library, so only names say anything.
        named = tuple(frame for frame in each.frames if frame.symbol)
        # A switch that was recorded without its call chain has one frame.
        if len(each.frames) > 1 and (where := outline(named)):
            by_outline[where].append(replace(each, frames=named))
    for seen in by_outline.values():
        if place := sample.place(seen, seen[0].frames, is_sleep=True):
            yield place


def _functions(ran: Sequence[Seen], sample: _Sample) -> Iterator[Place]:
    """Take the function that best tells slow from usual, and go on with the samples outside it."""
    for _ in range(2 * _MOST_PLACES):
        if not (slow := [each for each in ran if each.is_slow and each.frames and each.ns]):
            return
        function = _most_telling(slow, [each for each in ran if not each.is_slow])
        under = [each for each in ran if function in each.frames]
        ran = [each for each in ran if function not in each.frames]
        stack = max((each for each in under if each.is_slow), key=lambda each: each.ns).frames
        if place := sample.place(under, stack[stack.index(function) :], is_sleep=False):
            yield place


def _most_telling(slow: Sequence[Seen], usual: Sequence[Seen]) -> Frame:
    """Choose by share of the slow samples, less that of the usual ones where the two differ.

    A tie goes to the program's own code, and then to the innermost function.
    """
    scores = _shares(slow)
    scores = {frame: share for frame, share in scores.items() if not frame.is_start} or scores
    if sum(each.count for each in usual) >= _FEWEST_USUAL_SAMPLES:
        usual_shares = _shares(usual)
        gains = {frame: share - usual_shares.get(frame, 0) for frame, share in scores.items()}
        scores = gains if max(gains.values()) > 2 * _TIE else scores
    depths: Counter[Frame] = Counter()
    for each in slow:
        for depth, frame in reversed(list(enumerate(each.frames))):
            depths[frame] = max(depths[frame], len(each.frames) - depth)
    least = max(scores.values()) - _TIE
    tied = [frame for frame, score in scores.items() if score >= least]
    return max(tied, key=lambda f: (f.in_program, not f.in_kernel, bool(f.symbol), depths[f]))


def _shares(seen: Sequence[Seen]) -> dict[Frame, float]:
    shares: dict[Frame, float] = defaultdict(float)
    whole = _ns(seen) or 1
    for each in seen:
        for frame in dict.fromkeys(each.frames):
            shares[frame] += each.ns / whole
    return shares
