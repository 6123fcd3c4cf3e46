"""The readers' limits, and the diagnostics that they can report."""

from tracekit.model.diagnostics import Problem

# Each limit is far above real files. The largest part of a header, kallsyms, has about 15 MB.
MAX_HEADER_BYTES = 64 << 20
MAX_EXPANSION = 2000
MAX_OPTIONS = 1 << 16
# A CPU of an instance is one stream.
MAX_STREAMS = 1 << 16
# A kernel has about 2,500 tracepoints.
MAX_EVENT_NAMES = 4096

CUT_SHORT = Problem(
    "ftrace_cut_short",
    "warning",
    "the file is cut short at offset {offset}, so {count} CPU buffer(s) lack their last events; "
    "every whole page before that was read",
)
DAMAGED = Problem(
    "ftrace_damaged",
    "warning",
    "skipped {count} damaged page(s) or compressed chunk(s), wholly or in part, the first on "
    "CPU {cpu}; `losses` lists the gaps",
)
BAD_METADATA = Problem(
    "ftrace_bad_metadata",
    "warning",
    "skipped {count} unreadable piece(s) of metadata, first at offset {offset}: {cause}",
)
NO_FORMAT = Problem(
    "ftrace_no_format",
    "warning",
    "skipped {count} events that the file does not describe, such as those of type {type}",
)
LOST_EVENTS = Problem(
    "ftrace_lost_events",
    "warning",
    "the kernel lost or overwrote events in {count} place(s), which `losses` lists; record with a "
    "larger buffer (`trace-cmd record -b`, `buffer_size_kb`) or fewer events",
)
RATE_UNKNOWN = Problem(
    "ftrace_rate_unknown",
    "warning",
    "times are ticks of {clock}, whose rate is unknown, and a tick was taken for 1 ns, so EVERY "
    "DURATION MAY BE WRONG; give a cycle counter's rate with --tsc-hz, or record with `-C mono`",
)
BAD_LINES = Problem(
    "ftrace_bad_lines", "warning", "skipped {count} line(s) that hold no event, first line {line}"
)
TIME_STEPS_BACK = Problem(
    "ftrace_time_steps_back",
    "warning",
    "time goes backwards {count} time(s), first at line {line}, so states there may be wrong; if "
    "the file joins several traces, give them separately",
)
TOO_MANY_NAMES = Problem(
    "ftrace_too_many_names",
    "warning",
    f"skipped {{count}} events whose names pass the limit of {MAX_EVENT_NAMES} distinct ones",
)
