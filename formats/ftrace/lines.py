"""The lines of an ftrace text, as columns: each event's context, name and printed fields."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Int64s, is_valid, nullable, to_numpy
from tracekit.columns.strings import map_to_ids
from tracekit.formats.linux.recording import MAX_TIME

# The kernel logs at most a page of callers.
_LONGEST_CHAIN = 1024

# trace-cmd puts an instance's name first. The forms of `-l` and `latency-format` have no brackets
# around the CPU, and the latter counts microseconds from the first event.
_EVENT = (
    r"^(?:(?P<instance>\S+):  )?\s*(?P<task>.*?)-(?P<tid>\d{1,9})\s+"
    r"(?:\(\s*(?:(?P<pid>\d{1,9})|-+)\)\s+)?"
    r"\[?(?P<cpu>\d{1,4})(?:\]\s+)?(?:[^\s\d\]]\S(?P<context>\S)\S{1,3}\s+)?"
    r"(?:(?P<seconds>\d{1,10})\.(?P<fraction>\d{1,9})|(?P<us>\d{1,15})us.?|(?P<ticks>\d{1,19})):"
    r"\s+(?:(?P<event>\w+):(?:\s+|$))?(?P<text>.*)"
)
# tracefs's function_graph, with the options `funcgraph-abstime` and `funcgraph-proc`.
_GRAPH = r"^\s*(\d+\.\d+) \|\s+(\d+)\)\s+(.*?-\d+)\s*\|(?: +\S{4,6} \|)?([^|]*\|\s*)"
# Events that tracefs prints without their name, and how trace-cmd prints them.
_UNNAMED = (
    (r"^<stack trace>", "kernel_stack: "),
    (r"^<user stack trace>", "user_stack: "),
    (r"^(\S+(?: \[\w+\])? <-\S.*)", r"function: \1"),
    (r"^sys_(\w+)\((.*)\)$", r"sys_enter_\1: \2"),
    (r"^sys_(\w+) -> ", r"sys_exit_\1: "),
)
_FRAME = r"^\s*=> (?:(?P<symbol>[A-Za-z_][\w.$]*))?"
_LOSS = re.compile(
    r"\s*(?:\S+: +)?CPU:(\d{1,4}) \[(?:LOST )?(?:(\d{1,18}) )?EVENTS(?: DROPPED)?\]"
    r"|\s*#+ CPU (\d{1,4}) buffer started"
)
# Comments, and what trace-cmd prints ahead of the events.
_NO_EVENT = r"^\s*(?:$|#|cpus=\d+$|version = \d+$|CPU \d+ is empty$|-{10,}$|\d+\) .* => )"


def chunks(batches: Iterable[pa.Array]) -> Iterator[pa.Array]:
    """Cut batches of lines anew, so that a call chain stays with the event that it follows."""
    held = pa.array([], pa.string())
    for batch in batches:
        lines = pa.concat_arrays([held, batch])
        tail = lines[-_LONGEST_CHAIN:]
        starts = np.flatnonzero(~to_numpy(pc.match_substring_regex(tail, r"^\s*=> |stack trace")))
        cut = len(lines) - len(tail) + int(starts[-1]) if len(starts) else len(lines)
        yield lines[:cut]
        held = lines[cut:]
    yield held


def parse(
    lines: pa.Array, is_graph: bool
) -> tuple[pa.RecordBatch, list[tuple[int, int, int]], Int64s]:
    """Return the events, the losses as line, CPU and count, and the lines that are neither.

    Events have line, time, is_ticks, cpu, pid, tid, flags, task, instance, event, text and frames.
    """
    lines = pc.utf8_rtrim_whitespace(lines)
    if is_graph:
        for ending, event in ((r"(\}.*)", "funcgraph_exit"), (r"(\w.*)", "funcgraph_entry")):
            lines = pc.replace_substring_regex(
                lines, _GRAPH + ending, rf"\3 [\2] \1: {event}: \4\5"
            )
    parts = pc.extract_regex(lines, _EVENT)
    times = _times(parts)
    is_event = is_valid(parts) & (times >= 0)
    rows, others = np.flatnonzero(is_event), np.flatnonzero(~is_event)
    parts, rest = parts.take(nullable(rows)), lines.take(nullable(others))
    columns = {"line": rows, "time": times[rows], "is_ticks": _numbers(parts, "ticks") >= 0}
    columns |= {name: _numbers(parts, name).astype(np.int32) for name in ("cpu", "pid", "tid")}
    columns["flags"] = map_to_ids(_flags, pc.struct_field(parts, "context"))
    events = {name: nullable(column) for name, column in columns.items()}
    events |= {name: pc.struct_field(parts, name) for name in ("task", "instance")}
    events["event"], events["text"] = _named(
        *(pc.struct_field(parts, n) for n in ("event", "text"))
    )

    frames = pc.extract_regex(rest, _FRAME)
    symbols = pc.struct_field(frames.drop_null(), "symbol")
    bounds = np.searchsorted(others[is_valid(frames)], np.append(rows, len(lines))).astype(np.int32)
    events["frames"] = pa.ListArray.from_arrays(nullable(bounds), _or_null(symbols))

    is_loss = to_numpy(pc.match_substring_regex(rest, "^(?:" + _LOSS.pattern + ")"))
    found = map(_LOSS.match, rest.filter(nullable(is_loss)).to_pylist())
    losses = [
        (line, int(loss[1] or loss[3]), int(loss[2] or -1))
        for line, loss in zip(others[is_loss].tolist(), found, strict=True)
        if loss
    ]
    is_known = is_loss | is_valid(frames) | to_numpy(pc.match_substring_regex(rest, _NO_EVENT))
    return pa.record_batch(events), losses, others[~is_known]


def _flags(context: str) -> int:
    """Give the bits of `common_flags` for a hard or soft interrupt, or an NMI."""
    return {"": -1, "h": 0x08, "s": 0x10, "H": 0x18, "z": 0x40, "Z": 0x48}.get(context, 0)


def _or_null(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _numbers(parts: pa.Array, name: str) -> Int64s:
    """Read a group of digits. One that is absent or past 63 bits is negative."""
    digits = _or_null(pc.struct_field(parts, name))
    return to_numpy(digits.cast(pa.uint64()).cast(pa.int64(), safe=False))


def _times(parts: pa.Array) -> Int64s:
    """Return each line's time in ns or ticks, or -1 if it has no possible one."""
    seconds, us = _numbers(parts, "seconds"), _numbers(parts, "us")
    digits = to_numpy(pc.utf8_length(pc.struct_field(parts, "fraction")), 0).astype(np.int64)
    ns = seconds * 10**9 + _numbers(parts, "fraction") * 10 ** (9 - digits)
    times = np.select([seconds >= 0, us >= 0], [ns, us * 1000], _numbers(parts, "ticks"))
    return np.where(times < MAX_TIME, times, -1)


def _named(events: pa.Array, texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Give a name to the events that have none. Other text is taken for `trace_printk`'s."""
    unnamed = pc.equal(events, "")
    if not unnamed.true_count:
        return events, texts
    renamed = texts.filter(unnamed)
    for form, replacement in _UNNAMED:
        renamed = pc.replace_substring_regex(renamed, form, replacement)
    parts = pc.extract_regex(renamed, r"^(?:(?P<event>\w+): )?(?P<text>.*)")
    names = _or_null(pc.struct_field(parts, "event")).fill_null("bprint")
    return (
        pc.replace_with_mask(events, unnamed, names),
        pc.replace_with_mask(texts, unnamed, pc.struct_field(parts, "text")),
    )
