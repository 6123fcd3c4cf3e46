"""What the readers of Chrome and Perfetto traces can report."""

from tracekit.model.diagnostics import Problem

DAMAGED = Problem(
    "trace_damaged",
    "warning",
    "it is damaged or cut short at {place} ({reason}), and the events there are missing (places "
    "in all: {count}). If the program was stopped while it wrote, all before that is sound",
)
GIVEN_UP = Problem(
    "trace_given_up",
    "warning",
    "it is damaged in {most} places, so nothing after {place} is read; record it again",
)
MALFORMED = Problem(
    "trace_events_malformed",
    "warning",
    "skipped {count} events that lack a phase, a usable time or a numeric value",
)
NOT_READ = Problem(
    "trace_data_not_read",
    "info",
    "only slices, counters and flows are read, and not {kinds}. To see those, open the file "
    "itself: `tracekit open FILE`",
)
SYSTEM_DATA_NOT_READ = Problem(
    "trace_system_data_not_read",
    "warning",
    "its system data is not read: {kinds}. For scheduling and samples, record with perf or "
    "trace-cmd beside it; `tracekit open FILE` shows the file as it is",
)
UNMATCHED_ENDS = Problem(
    "trace_unmatched_ends",
    "info",
    "{count} end events match no open slice, as when a slice began before the trace did",
)
UNFINISHED = Problem(
    "trace_unfinished_slices", "info", "{count} slices never end, so their `dur` is null"
)
UNBOUND_FLOWS = Problem(
    "trace_unbound_flows", "info", "{count} flow events have no slice to attach to"
)
EVENTS_DROPPED = Problem(
    "trace_events_dropped",
    "warning",
    "the recorder dropped events in {count} places, as its buffer was full; record with a larger "
    "buffer, or fewer categories",
)
STATE_LOST = Problem(
    "trace_state_lost",
    "warning",
    "skipped {count} events whose names or clock were in packets that the trace lacks; record "
    "with a larger buffer, or set `incremental_state_config.clear_period_ms`",
)
