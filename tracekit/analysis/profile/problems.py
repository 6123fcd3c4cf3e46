"""What a profile has to say about its own figures."""

from tracekit.model.diagnostics import Problem

# Captures that share less of their time than this get `PARTLY_SAMPLED`. Recorders that are started
# by hand never overlap wholly, and that deserves no note.
NOTABLE_OVERLAP = 0.8

NO_STATES = Problem(
    "profile_no_vcpu_states",
    "info",
    "no xentrace covers {machine}, nor a KVM host's capture, so its CPU time is the sum of its "
    "samples' periods; in a virtual machine, that can include stolen time",
)
ONLY_CYCLES = Problem(
    "profile_only_cycles",
    "info",
    "{machine} has no cpu-clock samples, so its work is in cycles, not time",
)
NO_TIME_EVENT = Problem(
    "profile_no_time_event",
    "info",
    "{machine} has no samples of cpu-clock or cycles, so nothing says where its CPU time went",
)
UNALIGNED = Problem(
    "profile_unaligned",
    "warning",
    "it is not aligned closely enough with its host's trace: the CPU time of {machine} is "
    "measured, but the samples that divide it may be from other moments",
)
PARTLY_SAMPLED = Problem(
    "profile_partly_sampled",
    "info",
    "its {sampled:.3g} s share only {shared:.3g} s with its host's {traced:.3g} s; the rest "
    "of {machine}'s CPU time is unattributed, and its other samples get none",
)
UNITS_UNALIGNED = Problem(
    "profile_units_unaligned",
    "warning",
    "the packets are not aligned with the profile, so all of them are counted, whenever they were "
    "captured",
)
NOT_DRAWN = Problem(
    "profile_machine_not_drawn",
    "warning",
    "{machine} is left out, as it has no {measure}; write it alone, with --only",
)
NO_SWITCH_STACKS = Problem(
    "profile_no_switch_stacks",
    "info",
    "it has no call stacks of where threads left the CPU; to get them, record "
    "`-e sched:sched_switch/call-graph=fp/`",
)
LOST_STATES = Problem(
    "profile_lost_states",
    "info",
    "{lost} of its threads' time is in states that it does not show, and is left out; "
    "record with `-a` or `--switch-events` to see every switch",
)
NO_CGROUPS = Problem(
    "profile_no_cgroups",
    "warning",
    "no recording tells which container a thread is in; record with `perf record --all-cgroups`",
)
