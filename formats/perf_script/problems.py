"""The reader's limit, and the diagnostics that it can report."""

from tracekit.model.diagnostics import Problem

# As for perf.data. The kernel's own limit is 127 unless it is raised.
MAX_STACK_DEPTH = 4096

SKIPPED_LINES = Problem(
    "perf_script_skipped_lines",
    "warning",
    "skipped {count} lines that are no part of a sample, first line {line}: {text}",
)
CUT_SHORT = Problem(
    "perf_script_cut_short",
    "warning",
    "line {line} has no end, so its sample may be cut short and was left out",
)
DEEP_STACKS = Problem(
    "perf_script_deep_stacks",
    "warning",
    f"{{count}} call chains pass the stack depth limit of {MAX_STACK_DEPTH} "
    "and lost their outermost frames",
)
MISSING_FIELD = Problem(
    "perf_script_missing_field",
    "warning",
    "{count} samples were printed without {lacking}; print with `perf script -F +{field}`",
)
LOST_RECORDS = Problem(
    "perf_script_lost_records",
    "warning",
    "the kernel lost {count} records; record with a larger buffer (`-m`) or fewer events",
)
