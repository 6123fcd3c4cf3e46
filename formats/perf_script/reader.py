"""Reading a capture: the text is parsed once, and its rows are then emitted in time order."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Int64s, labels, null_if_negative, nullable, to_numpy
from tracekit.columns.groups import distinct
from tracekit.columns.intervals import History
from tracekit.columns.rows import NEVER, NO_ROWS, Fields, join, take
from tracekit.columns.spool import SpooledRows
from tracekit.errors import InputError
from tracekit.formats.binary.text import line_batches
from tracekit.formats.linux.event_formats import Tracepoint
from tracekit.formats.linux.hits import Hits
from tracekit.formats.linux.interpreters.thread_states import SWITCH, SWITCH_RECORDS, State
from tracekit.formats.linux.printed import FORMS, printed_hits
from tracekit.formats.linux.recording import Gaps, Recording, Threads
from tracekit.formats.linux.tracepoints import Tracepoints
from tracekit.formats.perf_script import problems
from tracekit.formats.perf_script.samples import RECORD_PREFIX, ROWS, Parser, tracepoint_of
from tracekit.model.clocks import WALL_CLOCK, ClockKind, StatedClock
from tracekit.model.reading import Capture, Sink

_LOST, _EXIT = f"{RECORD_PREFIX}LOST", f"{RECORD_PREFIX}EXIT"
_SWITCH, _SWITCH_CPU_WIDE = f"{RECORD_PREFIX}SWITCH", f"{RECORD_PREFIX}SWITCH_CPU_WIDE"
_UNNAMED_EVENT = "samples"
_CLOCK_EVENT = re.compile(r"(cpu|task)-clock\b")
_CLOCKS: dict[str, ClockKind] = {
    "monotonic": "monotonic",
    "monotonic_raw": "monotonic_raw",
    "boottime": "boottime",
    "tai": "tai",
}
# perf reads the wall clock in whole microseconds, and the other clock in a separate call.
_REFERENCE_ERROR_NS = 10_000


def read(capture: Capture, sink: Sink) -> None:
    parser, survey, spooled = Parser(sink), _Survey(), SpooledRows(ROWS)
    for batch in parser.rows(line_batches(capture.path, capture.source, sink.advance)):
        survey.add(batch, parser)
        spooled.extend([batch])
    if all(name.startswith(RECORD_PREFIX) for name in survey.counts):
        advice = "print the recording with `perf script`, and leave `time` among any `-F` fields"
        raise InputError(capture.source, "it holds no whole sample with a time or an event", advice)
    header = dict(re.findall(r"^# (\w[\w ]*?) *: (.*?)\s*$", "\n".join(parser.remarks), re.M))
    sink.describe(survey.counts.total(), header.get("hostname"))
    sink.state_clock(_stated_clock(header))

    threads, gaps = Threads(survey.threads), survey.emit_losses(sink)
    recording = Recording(capture, sink, survey.recorded(), threads, gaps, header.get("arch"))
    tracepoints = Tracepoints("perf", recording, capture.kept_events)
    for window in _in_time_order(spooled, survey.first_times):
        _emit(window, parser, recording, tracepoints)
    tracepoints.finish(survey.last_time)
    survey.emit_events(sink)


class _Survey:
    """What must be known of the whole text before any of it is interpreted."""

    def __init__(self) -> None:
        # The rows of each event or type of record, and the tracepoints whose fields were printed.
        self.counts: Counter[str] = Counter()
        self._printed: set[str] = set()
        self.threads: list[tuple[int, int, int, str | None]] = []
        self.first_times: list[int] = []
        self.last_time = -1
        # The latest row of each CPU, and the gaps.
        self._latest = {"cpu": NO_ROWS, "time": NO_ROWS}
        self._losses = [dict.fromkeys(("raw_ts", "_raw_end", "cpu", "count"), NO_ROWS)]

    def add(self, batch: pa.RecordBatch, parser: Parser) -> None:
        if not len(batch):
            return
        rows, names = _fields(batch), parser.names
        self.first_times.append(int(rows["time"].min()))
        self.last_time = max(self.last_time, int(rows["time"].max()))
        events, counts = np.unique(rows["event"], return_counts=True)
        self.counts.update(
            dict(zip((names[code] for code in events), counts.tolist(), strict=True))
        )
        has_text = to_numpy(pc.binary_length(batch["text"])) > 0
        self._printed.update(names[code] for code in np.unique(rows["event"][has_text]))
        firsts = take(rows, distinct(rows["tid"], rows["pid"], rows["comm"])[1])
        self.threads += [
            (tid, time, pid, names[comm])
            for tid, time, pid, comm in zip(
                *(firsts[name].tolist() for name in ("tid", "time", "pid", "comm")), strict=True
            )
            if tid > 0 and comm >= 0
        ]
        self._add_losses(rows, batch["text"], np.flatnonzero(rows["event"] == names.code(_LOST)))

    def _add_losses(self, rows: Fields, texts: pa.Array, lost: Int64s) -> None:
        """A LOST record ends its gap. The start is the record before it on the same CPU."""
        seen = join([self._latest, {"cpu": rows["cpu"], "time": rows["time"]}])
        if len(lost):
            cpus, ends = rows["cpu"][lost], rows["time"][lost]
            starts = History(seen["cpu"], seen["time"], seen["time"]).at(cpus, ends - 1)
            counts = pc.extract_regex(texts.take(lost), r"lost (?P<count>\d{1,12})").flatten()[0]
            self._losses.append(
                {
                    "raw_ts": np.where(starts > 0, starts, ends),
                    "_raw_end": ends,
                    "cpu": cpus,
                    "count": to_numpy(counts.cast(pa.int64()), 0),
                }
            )
        self._latest = take(seen, len(seen["cpu"]) - 1 - distinct(seen["cpu"][::-1])[1])

    def recorded(self) -> set[str]:
        if self.last_time < 0:
            return set()
        recorded = {name for name in FORMS if name in map(tracepoint_of, self._printed)}
        # A recording of chosen threads has `sched_switch` only for when they leave a CPU.
        if self.counts[_SWITCH] or (self.counts[_SWITCH_CPU_WIDE] and SWITCH not in recorded):
            recorded.add(SWITCH_RECORDS)
        return recorded

    def emit_losses(self, sink: Sink) -> Gaps:
        lost = join(self._losses)
        if len(lost["count"]):
            sink.report(problems.LOST_RECORDS, lost["count"].sum())
            columns = {name: null_if_negative(values) for name, values in lost.items()}
            sink.emit("losses", columns | {"_cause": "lost records"})
        return Gaps(lost["raw_ts"], lost["_raw_end"], lost["cpu"])

    def emit_events(self, sink: Sink) -> None:
        row = np.zeros(1, np.int32)
        for name, count in self.counts.items():
            if name.startswith(RECORD_PREFIX):
                continue
            kind = "clock" if _CLOCK_EVENT.match(name) else "counter"
            kind = "tracepoint" if tracepoint_of(name) else kind
            columns = {"event": labels(row, [name or _UNNAMED_EVENT]), "kind": labels(row, [kind])}
            sink.emit("_sampled_events", columns)
            if self.last_time < 0:
                sink.report(problems.MISSING_FIELD, count, lacking="a time", field="time")
            elif not name:
                sink.report(problems.MISSING_FIELD, count, lacking="their event", field="event")
            elif tracepoint_of(name) in FORMS and name not in self._printed:
                sink.report(problems.MISSING_FIELD, count, lacking="their fields", field="trace")


def _fields(batch: pa.RecordBatch) -> Fields:
    return {name: to_numpy(batch[name]) for name in ROWS.names if name != "text"}


def _in_time_order(spooled: SpooledRows, first_times: list[int]) -> Iterator[pa.RecordBatch]:
    """perf does not always sort what it prints. A row waits for any earlier one that follows."""
    bounds = np.minimum.accumulate([NEVER, *first_times[:0:-1]])[::-1]
    held = pa.RecordBatch.from_pylist([], ROWS)
    for batch, bound in zip(spooled, bounds, strict=True):
        rows = pa.concat_batches([held, batch])
        rows = rows.take(np.argsort(to_numpy(rows["time"]), kind="stable"))
        due = int(np.searchsorted(to_numpy(rows["time"]), bound, "right"))
        yield rows[:due]
        held = rows[due:]


def _emit(
    window: pa.RecordBatch, parser: Parser, recording: Recording, tracepoints: Tracepoints
) -> None:
    rows, names, threads = _fields(window), parser.names, recording.threads
    rows |= {"rank": np.arange(len(window)), "cgroup": np.full(len(window), -1)}
    samples = take(rows, rows["stack"] >= 0)
    if len(samples["time"]):
        # perf forgets a thread's name at its exit, just before its last samples.
        comms = threads.names.encode(names.column(samples["comm"]))
        comms = np.where(comms < 0, threads.names_at(samples["tid"], samples["time"]), comms)
        threads.mention(samples["time"], samples["pid"], samples["tid"], comms)
        events = np.where(
            samples["event"] == names.code(""), names.code(_UNNAMED_EVENT), samples["event"]
        )
        columns = {
            name: null_if_negative(samples[name]) for name in ("period", "cpu", "pid", "tid")
        }
        columns |= parser.stacks.describe(samples["stack"], samples["is_chain"])
        columns |= {
            "raw_ts": null_if_negative(samples["time"]),
            "comm": threads.names.column(comms),
        }
        columns |= {"event": names.column(events)}
        recording.sink.emit("samples", columns)
        rows["stack"] = np.full(len(window), -1)
        rows["stack"][samples["rank"]] = np.where(samples["is_chain"], columns["stack"], -1)

    # Several events can record the same tracepoint.
    codes: dict[str | None, list[int]] = {}
    for code in np.unique(rows["event"]).tolist():
        codes.setdefault(tracepoint_of(names[code]), []).append(code)
    codes.pop(None, None)
    chosen = {name: np.isin(rows["event"], own) for name, own in codes.items() if name}
    ranks = np.cumsum(np.any([np.zeros(len(window), bool), *chosen.values()], axis=0)) - 1
    hits = []
    for name, own in chosen.items():
        context, texts = take(rows | {"rank": ranks}, own), window["text"].filter(nullable(own))
        if to_numpy(pc.binary_length(texts)).any():
            hits.append(printed_hits(name, context, texts, recording.sink))
        else:
            hits.append(Hits(Tracepoint(name), context, {}))
    tracepoints.tabulate(hits)
    if SWITCH_RECORDS in recording.recorded:
        hits.append(_switches(rows, window["text"], parser))
    tracepoints.interpret(hits)


def _switches(rows: Fields, texts: pa.Array, parser: Parser) -> Hits:
    """Switch records tell only whether a thread was preempted. An exit is its last switch."""
    kinds = parser.names.codes((_EXIT, _SWITCH, _SWITCH_CPU_WIDE))
    chosen = np.flatnonzero(np.isin(rows["event"], kinds))
    rows, texts = take(rows, chosen), texts.take(chosen)
    starts = [to_numpy(pc.starts_with(texts, words)) for words in ("IN", "OUT preempt")]
    states = np.select(
        [rows["event"] == kinds[0], *starts],
        [State.DEAD, State.RUNNING, State.RUNNABLE],
        State.SLEEPING,
    )
    return Hits(Tracepoint(SWITCH_RECORDS), rows, {"state": nullable(states)})


def _stated_clock(header: dict[str, str]) -> StatedClock:
    """`--header` names the clock that `-k` chose, and gives a reading of it and the wall clock."""
    name = header.get("clockid", "").partition(" ")[0]
    if name == "realtime":
        return WALL_CLOCK
    time = r"(\d{1,10})\.(\d{6,9})"
    pair = re.search(rf"= {time} \(TOD\) = {time} ", header.get("reference time", ""))
    if name not in _CLOCKS or not pair:
        return StatedClock(_CLOCKS.get(name, "perf" if "perf version" in header else "unknown"))
    wall, raw = (int(pair[at]) * 10**9 + int(pair[at + 1].ljust(9, "0")) for at in (1, 3))
    return StatedClock(
        _CLOCKS[name], wall_minus_raw_ns=wall - raw, wall_error_ns=_REFERENCE_ERROR_NS
    )
