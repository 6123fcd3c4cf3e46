"""What can be wrong with a xentrace file, and the limits on what is read."""

from tracekit.model.diagnostics import Problem

# Xen itself can be built for at most 16,383 CPUs.
MAX_CPUS = 16384
MAX_VCPUS = 65536
# Distinct record headers. Xen has a few hundred, and HVM guests can make up 32,768 more.
MAX_KINDS = 65536

CUT = Problem(
    "xentrace_cut",
    "warning",
    "the file is cut short at offset {offset}; every whole record before that was read",
)
DAMAGED = Problem(
    "xentrace_damaged",
    "warning",
    "damage in {count} place(s), the first at offset {offset}; {skipped} bytes were skipped, "
    "each time up to the next window header",
)
CPU_LIMIT = Problem(
    "xentrace_cpu_limit",
    "warning",
    f"{{count}} window(s) were skipped for naming a CPU past the limit of {MAX_CPUS} CPUs",
)
VCPU_LIMIT = Problem(
    "xentrace_vcpu_limit",
    "warning",
    f"{{count}} scheduler record(s) name a vCPU past the limit of {MAX_VCPUS} vCPUs, or an "
    "impossible one; they are in `events` but set no state",
)
LOST_RECORDS = Problem(
    "xentrace_lost_records",
    "warning",
    "Xen dropped {count} record(s) in {gaps} gap(s), where vCPU states are `lost`; record with "
    "larger buffers (xentrace -S) or fewer classes (-e)",
)
STALE_START = Problem(
    "xentrace_stale_start",
    "warning",
    "the file opens with records left from an earlier capture, followed by {cycles} cycles of "
    "silence in which vCPU states are `lost`; skip them with --start, and record with xentrace -D",
)
STRAY_TIME = Problem(
    "xentrace_stray_time",
    "warning",
    "{count} timestamp(s) far out of line, the first at offset {offset}, were replaced by their "
    "neighbour's",
)
TIME_STEPS_BACK = Problem(
    "xentrace_time_steps_back",
    "warning",
    "a CPU's time goes backwards {count} time(s), so states there are missing; if the file joins "
    "several captures, give them separately",
)
NO_TIME_YET = Problem(
    "xentrace_no_time_yet",
    "info",
    "{count} untimed record(s) precede their CPU's first timestamp, so their time is null",
)
NO_TIMES = Problem(
    "xentrace_no_times",
    "warning",
    "no record has a time other than 0, as on Arm up to Xen 4.11 or when only untimed classes "
    "are recorded; the {count} record(s) are in `events`, but there are no states or slices",
)
NO_RUNSTATES = Problem(
    "xentrace_no_runstates",
    "warning",
    "there are no runstate records, so there are no vCPU states{also}; add 0x2f000 to the mask "
    "of xentrace -e",
)
STATE_CONFLICT = Problem(
    "xentrace_state_conflict",
    "warning",
    "{count} runstate record(s) contradict their vCPU's state: {cause}",
)
UNKNOWN_RECORDS = Problem(
    "xentrace_unknown_records",
    "info",
    "{count} record(s) have an unknown id or length, such as {event:#x}; their words are in "
    "`xen.unknown`",
)
VERSION_GUESSED = Problem(
    "xentrace_version_guessed",
    "warning",
    "the fields of {events} depend on Xen's version, which the file does not show, and were read "
    "as 4.{minor} writes them; save the output of `xl info` beside the file",
)
VENDOR_GUESSED = Problem(
    "xentrace_vendor_guessed",
    "warning",
    "nothing shows whether the CPU is Intel's or AMD's, and VM exits were named as Intel's; save "
    "the output of `xl info` beside the file",
)
RATE_ESTIMATED = Problem(
    "xentrace_rate_estimated",
    "info",
    "the TSC rate was estimated from the scheduler's records as {hz:.0f} Hz, to within "
    "{ppm:.1f} ppm; save the output of `xl info` beside the file or give --tsc-hz to state it",
)
RATE_ROUGH = Problem(RATE_ESTIMATED.code, "warning", RATE_ESTIMATED.template)
RATE_CONTRADICTED = Problem(
    "xentrace_rate_contradicted",
    "warning",
    "the TSC rate of {hz:.0f} Hz from {origin} was used, but the scheduler's records give "
    "{estimate:.0f} Hz; if that is right, give it with --tsc-hz",
)
RATE_ASSUMED = Problem(
    "xentrace_rate_assumed",
    "warning",
    "the TSC rate is unknown and {hz:.0f} Hz was assumed, so EVERY TIME AND DURATION MAY BE WRONG "
    "by a constant factor; give --tsc-hz, or save the output of `xl info` beside the file",
)
