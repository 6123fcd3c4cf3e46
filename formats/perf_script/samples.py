"""The first pass: from lines of text to a row for each sample or other record, as printed."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Array, Mask, codes_and_names, is_valid, nullable, to_numpy
from tracekit.columns.parallel import ordered_map
from tracekit.columns.rows import lookup
from tracekit.columns.strings import Names
from tracekit.formats.linux.recording import MAX_CPUS
from tracekit.formats.perf_script import problems
from tracekit.formats.perf_script.frames import Kind, Stacks
from tracekit.model.reading import Sink
from tracekit.text import shortened

RECORD_PREFIX = "PERF_RECORD_"
# `comm` and `event` are codes in the parser's `names`, and an unknown number is -1.
# `text` is what a tracepoint or another record printed.
ROWS = pa.schema(
    [
        *((name, pa.int64()) for name in ("time", "period")),
        *((name, pa.int32()) for name in ("pid", "tid", "cpu", "comm", "event", "stack")),
        ("is_chain", pa.bool_()),
        ("text", pa.string()),
    ]
)


def _right_aligned(width: int, digit: str) -> str:
    return "|".join(f" {{{width - count}}}{digit}{{{count}}}" for count in range(1, width + 1))


# A sample's line is `comm pid/tid [cpu] time: period event: text address symbol (module)`,
# and `-F` can leave out any of these. Only their widths tell a period or an address from other
# numbers. The patterns are RE2's.
_PERIOD = rf"(?:{_right_aligned(10, '[0-9]')})\d{{0,8}}"
_TIME = r"(?P<seconds>[1-3]?\d{1,9})\.(?P<fraction>\d{9}|\d{6}):"
_EVENT = rf"(?P<event>{RECORD_PREFIX}\w+|(?:raw )?\S+:\B)"
_TIMED = (
    rf"^(?P<task>(?:.*?\s)??)(?:[\d-]{{10}} [\d:.]+ +)?{_TIME}"
    rf"(?:(?P<period> {_PERIOD}\b|\s+\d{{1,18}}\b)??\s+{_EVENT}|(?P<lone> {_PERIOD})(?: |$))?"
    r"(?P<rest>.*)"
)
_UNTIMED = rf"^(?P<task> *\S.*? -?\d+ +?(?:\[\d+\] )?)(?P<period>{_PERIOD} )? *{_EVENT}(?P<rest>.*)"
_IS_TIMED = rf"(?:^|\s){_TIME}(?:\s|$)"
_IS_UNTIMED = r"^ *[^\s#].*? -?\d+ +(?:\[\d+\] +)?[a-z]\S*:(?: |$)"
_ADDRESS = _right_aligned(16, "[0-9a-f]")
_WITH_FRAME = rf"^(?P<before>.*) (?P<after>(?:{_ADDRESS}) (?:[^=]*\)|[^=\s]+)(?: ABI:.*)?)$"
# Python's, for what precedes the time. Its last word may be the flags of `-F +misc`.
_TASK = re.compile(
    r"\s*(?P<comm>.*?)\s*(?:(?<!\S)(?:(?P<pid>-?\d{1,9})/)?(?P<tid>-?\d{1,9}))?"
    r"\s*(?:\[(?P<cpu>-?\d{2,9})\])?(?:(?<=[\d\]])\s+[KUHGgMESp]{1,4})?\s*"
)
_LONGEST_TASK = 128
# What may follow the colon in the name of an event that is no tracepoint, as in `cycles:ppp`.
_TRACEPOINT = re.compile(r"[a-z\d_-]+:(?![ukhIGHpPSDWebR]+\b|0x)\w+")


def tracepoint_of(event: str) -> str | None:
    """Return `system:event` without any options, if the event is a tracepoint."""
    found = _TRACEPOINT.match(event)
    return found[0] if found else None


class Parser:
    """Turns lines into `ROWS`. `remarks` collects the header that `--header` prints."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.stacks, self.names = Stacks(sink), Names()
        self.remarks: list[str] = []
        self._is_timed: bool | None = None

    def rows(self, batches: Iterable[pa.Array]) -> Iterator[pa.RecordBatch]:
        """The last line of all is what follows the last newline."""
        for lines, is_head, numbers, heads in ordered_map(self._split, self._whole(batches)):
            if not self.remarks:
                self.remarks = lines.filter(pc.starts_with(lines, "#")).to_pylist()
            if len(lines):
                yield self._parse(lines, is_head, numbers, heads)

    def _whole(self, batches: Iterable[pa.Array]) -> Iterator[tuple[pa.Array, Mask, Array]]:
        """Yield whole samples: their lines, which of those start one, and the lines' numbers."""
        held, numbers, count = pa.array([], pa.string()), np.zeros(0, np.int64), 0
        for batch in batches:
            lines = pa.concat_arrays([held, batch])
            numbers = np.append(numbers, np.arange(count, count := count + len(batch)) + 1)
            is_head = self._starts_sample(lines)
            last = int(np.flatnonzero(is_head)[-1]) if is_head.any() else len(lines) - 1
            yield lines[:last], is_head[:last], numbers[:last]
            # Each frame may have a source line. What is left out here is past the limit anyway.
            kept = np.arange(last, len(lines))
            kept = np.delete(kept, slice(2 * problems.MAX_STACK_DEPTH + 4, -1))
            held, numbers = lines.take(kept), numbers[kept]
        # A frame that ends with its module is whole, even without a newline.
        if len(held) and (end := held[-1].as_py().strip()) and not end.endswith(")"):
            self._sink.report(problems.CUT_SHORT, line=count)
        else:
            yield held, self._starts_sample(held), numbers

    def _starts_sample(self, lines: pa.Array) -> Mask:
        def matching(pattern: str) -> Mask:
            found = pc.match_substring_regex(lines, pattern)
            return to_numpy(pc.and_not(found, pc.starts_with(lines, "# ")))

        if self._is_timed is not False and (
            (is_head := matching(_IS_TIMED)).any() or self._is_timed
        ):
            self._is_timed = True
        elif (is_head := matching(_IS_UNTIMED)).any():
            self._is_timed = False
        return is_head

    def _split(
        self, whole: tuple[pa.Array, Mask, Array]
    ) -> tuple[pa.Array, Mask, Array, pa.StructArray]:
        """Cut each sample's line into its fields. Any thread may do this."""
        lines, is_head, numbers = whole
        pattern = _TIMED if self._is_timed else _UNTIMED
        heads = pc.extract_regex(lines.filter(nullable(is_head)), pattern)
        is_head[is_head] = is_valid(heads)
        return lines, is_head, numbers, heads.drop_null()

    def _parse(
        self, lines: pa.Array, is_head: Mask, numbers: Array, heads: pa.StructArray
    ) -> pa.RecordBatch:
        fields = dict(zip(heads.type.names, heads.flatten(), strict=True))
        tasks, printed = codes_and_names(fields["task"])
        listed = [(*ids, self.names.code(comm)) for *ids, comm in map(_parse_task, printed)]
        pids, tids, cpus, comms = np.array(listed, np.int32).reshape(-1, 4)[tasks].T
        events, printed = codes_and_names(fields["event"])
        names = [name.removesuffix(":") for name in printed]
        is_record = np.array([name.startswith(RECORD_PREFIX) for name in names], bool)[events]
        is_hit = np.array([bool(tracepoint_of(name)) for name in names], bool)[events]

        text, frames = _split_off_frames(fields["rest"])
        has_text = nullable(is_hit | is_record)
        # All that follows a counter's name is its frame, if its spaces were not kept.
        frames = pc.coalesce(frames, pc.if_else(has_text, "", text))
        stacks, is_chain = self._stacks(lines, is_head, numbers, frames, ~is_record)

        periods = np.maximum(
            *(_numbers(fields.get(name), len(heads)) for name in ("period", "lone"))
        )
        columns = {
            "time": _times(fields) if self._is_timed else np.full(len(heads), -1),
            # By default, perf does not print a tracepoint's period.
            "period": np.where(is_hit & (periods < 0), 1, periods),
            "pid": pids,
            "tid": tids,
            "cpu": np.where(cpus < MAX_CPUS, cpus, -1),
            "comm": comms,
            "event": lookup(self.names.codes(names), events),
            "stack": stacks,
            "is_chain": is_chain,
        }
        texts = pc.if_else(has_text, pc.utf8_trim_whitespace(text), None)
        return pa.record_batch([*map(nullable, columns.values()), texts], schema=ROWS)

    def _stacks(
        self, lines: pa.Array, is_head: Mask, numbers: Array, frames: pa.Array, is_sample: Mask
    ) -> tuple[Array, Mask]:
        """Return each row's stack, and whether that is a call chain."""
        codes = np.empty(len(lines), np.int32)
        codes[~is_head] = self.stacks.code(lines.filter(nullable(~is_head)))
        own = self.stacks.code(frames)
        codes[is_head] = np.where(self.stacks.kinds(own) == Kind.FRAME, own, self.stacks.no_frame)
        kinds, heads = self.stacks.kinds(codes), np.flatnonzero(is_head)
        owners = np.cumsum(is_head) - 1
        # A blank line ends a chain. Frames after it are those of a sample whose line is damaged.
        blanks = np.cumsum(kinds == Kind.BLANK)
        is_owned = blanks == np.append(np.where(is_sample, blanks[heads], -1), -1)[owners]
        is_used = is_owned & (kinds <= Kind.SOURCE)
        skipped = np.flatnonzero(~is_used & ~is_head & ~np.isin(kinds, (Kind.BLANK, Kind.REMARK)))
        if len(skipped):
            first = {
                "line": numbers[skipped[0]],
                "text": shortened(lines[skipped[0]].as_py().strip(), 60),
            }
            self._sink.report(problems.SKIPPED_LINES, len(skipped), **first)

        is_caller = is_used & ~is_head & (kinds == Kind.FRAME)
        lengths = np.bincount(owners[is_caller], minlength=len(heads))
        self._sink.report(problems.DEEP_STACKS, int((lengths > problems.MAX_STACK_DEPTH).sum()))
        depths = np.cumsum(is_caller) - np.append(np.cumsum(lengths) - lengths, 0)[owners]
        is_chain = lengths > 0
        is_used &= (depths <= problems.MAX_STACK_DEPTH) & (
            (depths > 0) == np.append(is_chain, False)[owners]
        )
        counts = np.bincount(owners[is_used], minlength=len(heads))
        stacks = np.full(len(heads), -1, np.int32)
        stacks[is_sample] = self.stacks.add(codes[is_used], counts[is_sample])
        return stacks, is_chain


@lru_cache(maxsize=1 << 16)
def _parse_task(printed: str) -> tuple[int, int, int, str | None]:
    """Return the pid, tid, CPU and name. perf calls a thread that has no name `:1234`."""
    task = _TASK.fullmatch(printed[-_LONGEST_TASK:])
    assert task
    pid, tid, cpu = (max(-1, int(task[name] or -1)) for name in ("pid", "tid", "cpu"))
    comm = None if re.fullmatch(r"(:-?\d+)?", task["comm"]) else task["comm"]
    return pid if tid else max(pid, 0), tid, cpu, comm


def _split_off_frames(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return what precedes the frame at the end of each text, and that frame or null."""
    coded = texts.dictionary_encode()
    before, after = pc.extract_regex(coded.dictionary, _WITH_FRAME).flatten()
    return pc.coalesce(before, coded.dictionary).take(coded.indices), after.take(coded.indices)


def _numbers(printed: pa.Array | None, count: int) -> Array:
    if printed is None:
        return np.full(count, -1)
    digits = pc.utf8_trim_whitespace(printed)
    return to_numpy(pc.if_else(pc.equal(digits, ""), "-1", digits).cast(pa.int64()))


def _times(fields: dict[str, pa.Array]) -> Array:
    nanoseconds = pc.ascii_rpad(fields["fraction"], 9, "0").cast(pa.int64())
    times: Array = to_numpy(fields["seconds"].cast(pa.int64())) * 10**9 + to_numpy(nanoseconds)
    return times
