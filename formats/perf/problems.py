"""The diagnostics that the reader can report."""

from tracekit.formats.perf.limits import MAX_STACK_DEPTH
from tracekit.model.diagnostics import Problem

CUT_SHORT = Problem(
    "perf_cut_short",
    "warning",
    "{file} is cut short at offset {offset}; every whole record before that was read",
)
DAMAGED = Problem(
    "perf_damaged",
    "warning",
    "skipped {count} bytes that are not records, first at offset {offset} of {file}",
)
UNFINISHED = Problem(
    "perf_unfinished",
    "warning",
    "the recording was never finished, so it lacks event names, tracepoint formats and build ids; "
    "stop perf with Ctrl-C or SIGTERM, not SIGKILL",
)
BAD_METADATA = Problem(
    "perf_bad_metadata",
    "warning",
    "skipped {count} unreadable pieces of metadata, first at offset {offset}: {cause}",
)
BAD_COMPRESSION = Problem(
    "perf_bad_compression",
    "warning",
    "the zstd stream of {file} is damaged at offset {offset}; later compressed records are lost",
)
STREAM_INTERRUPTED = Problem(
    "perf_stream_interrupted",
    "warning",
    "its zstd stream does not carry on from the piece before, so a piece seems to be missing, "
    "and all later compressed records are lost. Add it if you have it, or record without `-z`",
)
BAD_RECORDS = Problem(
    "perf_bad_records",
    "warning",
    "skipped {count} records that contradict their own size or name no recorded event, "
    "first at offset {offset} of {file}",
)
UNKNOWN_RECORDS = Problem(
    "perf_unknown_records", "info", "skipped {count} records of unknown types, such as {type}"
)
AUX_SKIPPED = Problem(
    "perf_aux_skipped",
    "warning",
    "skipped {count} bytes of hardware trace (Intel PT, Arm SPE or CoreSight); "
    "`perf inject --itrace` turns it into samples",
)
BRANCHES_SKIPPED = Problem(
    "perf_branches_skipped", "info", "the branch stacks of {count} samples were not decoded"
)
NOT_UNWOUND = Problem(
    "perf_not_unwound",
    "warning",
    "the user stacks of {count} samples need DWARF unwinding and were left out; "
    "on the machine that has the binaries, run "
    "`perf script --header --ns -F +pid,+ip,+sym,+dso > perf.txt` "
    "and give that file, or record with `--call-graph fp`",
)
DEEP_STACKS = Problem(
    "perf_deep_stacks",
    "warning",
    f"{{count}} call chains pass the stack depth limit of {MAX_STACK_DEPTH} "
    "and lost their outermost frames",
)
NO_FORMAT = Problem(
    "perf_no_format",
    "warning",
    "{count} tracepoint hits, such as those of {event}, have no fields, "
    "because the file does not describe them",
)
NO_TIME = Problem(
    "perf_no_time",
    "warning",
    "{count} samples have no time and cannot be drawn; record with `--timestamp`",
)
LOST_RECORDS = Problem(
    "perf_lost_records",
    "warning",
    "the kernel lost {count} records; record with a larger buffer (`-m`) or fewer events",
)
LOST_SAMPLES = Problem(
    "perf_lost_samples", "warning", "{count} samples were dropped before they reached the file"
)
THROTTLED = Problem(
    "perf_throttled",
    "warning",
    "the kernel paused sampling {count} times; record at a lower frequency (`-F`)",
)
DEFERRED_MISSING = Problem(
    "perf_deferred_chains_missing",
    "info",
    "{count} samples lack their user stack, which the kernel deferred until a return to user "
    "space that is not in the file",
)
PID_NAMESPACE = Problem(
    "perf_pid_namespace",
    "info",
    "perf ran inside a PID namespace, so threads have that namespace's ids, except in the raw "
    "fields of tracepoints; threads outside it have the host's",
)
