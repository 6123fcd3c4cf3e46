"""Runstates, the generic scheduler's records, and those of each scheduler."""

from construct import BitsInteger, BitStruct, ByteSwapped, Padding, Struct

from tracekit.formats.xentrace.layouts.framing import (
    DOMAIN_VCPU,
    EMPTY,
    ID,
    REVERSED_ID,
    S32,
    U8,
    U16,
    U32,
    U64,
    Form,
)

# A runstate change carries both states in its id.
OLD_STATE_SHIFT, NEW_STATE_SHIFT, STATE_MASK = 8, 4, 3
RUNSTATE_CHANGES = tuple(
    0x21001 | old << OLD_STATE_SHIFT | new << NEW_STATE_SHIFT
    for old in range(STATE_MASK + 1)
    for new in range(STATE_MASK + 1)
)

NO_SLICE_LIMIT = 0xFFFFFFFF

# These gained a timestamp in 4.7, the release that also swapped the halves of vCPU ids.
UNTIMED_UNTIL = 6
ONCE_UNTIMED = (0x22006, 0x22202, 0x22206, 0x22208, 0x22801)

_DOMAIN = Struct("domain" / U32)
_VCPU = Struct(*DOMAIN_VCPU)
_SHUTDOWN = Struct(*DOMAIN_VCPU, "reason" / U32)
_SHORT_CPU = Struct("cpu" / U16, Padding(2))
_RATE_LIMIT = Struct(*ID, "ran_ns" / U32)

GENERIC = (
    Form("runstate_change", RUNSTATE_CHANGES, Struct(*ID)),
    Form("runstate_continue", 0x21002, Struct(*ID)),
    Form("sched_domain_add", 0x28001, _DOMAIN, since=7),
    Form("sched_domain_add", 0x28001, _VCPU, until=6),
    Form("sched_domain_remove", 0x28002, _DOMAIN, since=7),
    Form("sched_sleep", 0x28003, _VCPU),
    Form("sched_wake", 0x28004, _VCPU),
    Form("sched_yield", 0x28005, _VCPU),
    Form("sched_block", 0x28006, _VCPU),
    Form("sched_shutdown", 0x28007, _SHUTDOWN),
    Form("sched_adjust_domain", 0x28009, _DOMAIN),
    Form(
        "sched_switch",
        0x2800A,
        Struct("prev_domain" / U32, "prev_vcpu" / U32, "next_domain" / U32, "next_vcpu" / U32),
    ),
    Form("sched_switch_out", 0x2800E, Struct(*DOMAIN_VCPU, "ran_ns" / U32), since=8),
    Form("sched_switch_out", 0x2800E, Struct("domain" / U32, "ran_ns" / U32), until=7),
    Form(
        "sched_switch_in",
        0x2800F,
        Struct(*DOMAIN_VCPU, "waited_ns" / U32, "slice_ns" / U32),
        since=8,
    ),
    Form(
        "sched_switch_in",
        0x2800F,
        Struct("domain" / U32, "waited_ns" / U32, "slice_ns" / U32),
        until=7,
    ),
    Form("sched_shutdown_code", 0x28010, _SHUTDOWN),
    Form(
        "sched_switch_continue",
        0x28011,
        Struct(*DOMAIN_VCPU, "ran_ns" / U32, "slice_ns" / U32),
        since=9,
    ),
)

_ACCOUNTING = Struct(*DOMAIN_VCPU, "active_vcpus" / U32)

CREDIT = (
    Form("credit_tasklet", 0x22001, EMPTY),
    Form("credit_account_start", 0x22002, _ACCOUNTING),
    Form("credit_account_stop", 0x22003, _ACCOUNTING),
    Form("credit_stolen", 0x22004, Struct("victim_cpu" / U32, *DOMAIN_VCPU)),
    Form("credit_pick_cpu", 0x22005, Struct(*DOMAIN_VCPU, "cpu" / U32)),
    Form("credit_tickle", 0x22006, Struct("cpu" / U32)),
    Form("credit_boost_start", 0x22007, _VCPU, since=7),
    Form("credit_boost_end", 0x22008, _VCPU, since=7),
    Form("credit_schedule", 0x22009, Struct("cpu" / U16, "tasklet" / U8, "idle" / U8), since=8),
    Form("credit_rate_limit", 0x2200A, _RATE_LIMIT, since=8),
    Form("credit_steal_check", 0x2200B, Struct("peer_cpu" / U32, "checked" / U32), since=9),
)

_BURN = ("credit" / S32, "delta_ns" / S32)
_RESET = ("credit_before" / S32, "credit_after" / S32)
_ASSIGN = ("queue" / U16, Padding(2))
_QUEUES = ("local_queue" / U16, "other_queue" / U16)
_CANDIDATE = (*ID, "tickled_cpu" / S32)

CREDIT2 = (
    Form("credit2_queue_position", 0x22202, Struct(*ID, "position" / U32), since=7),
    Form("credit2_queue_position", 0x22202, Struct(*REVERSED_ID, "position" / U32), until=6),
    Form(
        "credit2_burn",
        0x22203,
        Struct(*ID, "credit" / S32, "budget" / S32, "delta_ns" / S32),
        since=10,
    ),
    Form("credit2_burn", 0x22203, Struct(*ID, *_BURN), since=7, until=9),
    Form("credit2_burn", 0x22203, Struct(*REVERSED_ID, *_BURN), until=6),
    Form("credit2_tickle_check", 0x22205, Struct(*ID, "credit" / S32, "score" / S32), since=10),
    Form("credit2_tickle_check", 0x22205, Struct(*ID, "credit" / S32), since=7, until=9),
    Form("credit2_tickle_check", 0x22205, Struct(*REVERSED_ID, "credit" / S32), until=6),
    Form("credit2_tickle", 0x22206, _SHORT_CPU, since=7),
    Form("credit2_tickle", 0x22206, Struct("cpu" / U8, Padding(3)), until=6),
    Form("credit2_reset", 0x22207, Struct(*ID, *_RESET), since=14),
    Form("credit2_reset", 0x22207, Struct(*ID, *_RESET, "multiplier" / U32), since=7, until=13),
    Form("credit2_reset", 0x22207, Struct(*REVERSED_ID, *_RESET, "multiplier" / U32), until=6),
    Form("credit2_tasklet", 0x22208, EMPTY),
    Form("credit2_load_update", 0x22209, EMPTY, since=8),
    Form("credit2_queue_assign", 0x2220A, Struct(*ID, *_ASSIGN), since=7),
    Form("credit2_queue_assign", 0x2220A, Struct(*REVERSED_ID, *_ASSIGN), until=6),
    Form("credit2_vcpu_load", 0x2220B, Struct("avg_load" / U64, *ID, "shift" / U32), since=8),
    Form("credit2_vcpu_load", 0x2220B, Struct(*ID, "avg_load" / U32), since=7, until=7),
    Form("credit2_vcpu_load", 0x2220B, Struct(*REVERSED_ID, "avg_load" / U32), until=6),
    Form(
        "credit2_queue_load",
        0x2220C,
        Struct(
            "avg_load" / U64,
            "balance_avg_load" / U64,
            "load" / U16,
            "queue" / U8,
            "shift" / U8,
            Padding(4),
        ),
        since=8,
    ),
    Form(
        "credit2_queue_load",
        0x2220C,
        Struct(
            "first" / ByteSwapped(BitStruct("avg_load" / BitsInteger(28), "load" / BitsInteger(4))),
            "second"
            / ByteSwapped(
                BitStruct("balance_avg_load" / BitsInteger(28), "queue" / BitsInteger(4))
            ),
        ),
        until=7,
    ),
    Form("credit2_tickle_new", 0x2220D, Struct(*ID, "cpu" / U32, "credit" / S32), since=8),
    Form("credit2_max_weight", 0x2220E, Struct("queue" / U16, "weight" / U16), since=8),
    Form("credit2_migrate", 0x2220F, Struct(*ID, "from_queue" / U16, "to_queue" / U16), since=8),
    Form("credit2_load_check", 0x22210, Struct(*_QUEUES, "load_delta" / U32), since=8),
    Form(
        "credit2_load_balance",
        0x22211,
        Struct("local_avg_load" / U64, "other_avg_load" / U64, *_QUEUES, Padding(4)),
        since=8,
    ),
    Form(
        "credit2_pick_cpu",
        0x22213,
        Struct("avg_load" / U64, *ID, "queue" / U16, "cpu" / U16),
        since=8,
    ),
    Form("credit2_candidate", 0x22214, Struct(*_CANDIDATE, "credit" / S32), since=14),
    Form(
        "credit2_candidate",
        0x22214,
        Struct(*_CANDIDATE, "skipped" / U32, "credit" / S32),
        since=9,
        until=13,
    ),
    Form("credit2_candidate", 0x22214, Struct(*_CANDIDATE, "skipped" / U32), since=8, until=8),
    Form(
        "credit2_schedule",
        0x22215,
        Struct(
            "cpu" / U16, "queue" / U16, "tasklet" / U8, "idle" / U8, "smt_idle" / U8, "tickled" / U8
        ),
        since=8,
    ),
    Form("credit2_rate_limit", 0x22216, _RATE_LIMIT, since=8),
    Form("credit2_candidate_check", 0x22217, Struct(*ID), since=9),
)

_PERIOD = ("deadline_ns" / U64, "budget_ns" / U64)
_BUDGET_BURN = ("budget_ns" / U64, "delta_ns" / S32)

RTDS = (
    Form("rtds_tickle", 0x22801, _SHORT_CPU, since=5),
    Form("rtds_queue_pick", 0x22802, Struct(*ID, *_PERIOD), since=7),
    Form("rtds_queue_pick", 0x22802, Struct(*REVERSED_ID, *_PERIOD), since=5, until=6),
    Form("rtds_queue_pick", 0x22802, EMPTY, since=5, until=6),
    Form(
        "rtds_burn",
        0x22803,
        Struct(*ID, *_BUDGET_BURN, "priority" / U32, "extratime" / U8, Padding(3)),
        since=10,
    ),
    Form("rtds_burn", 0x22803, Struct(*ID, *_BUDGET_BURN), since=7, until=9),
    Form("rtds_burn", 0x22803, Struct(*REVERSED_ID, *_BUDGET_BURN), since=5, until=6),
    Form("rtds_replenish", 0x22804, Struct(*ID, "priority" / U32, *_PERIOD), since=10),
    Form("rtds_replenish", 0x22804, Struct(*ID, *_PERIOD), since=7, until=9),
    Form("rtds_replenish", 0x22804, Struct(*REVERSED_ID, *_PERIOD), since=5, until=6),
    Form("rtds_tasklet", 0x22805, EMPTY, since=7),
    Form("rtds_tasklet", 0x22805, Struct(*REVERSED_ID, *_PERIOD), since=5, until=6),
    Form(
        "rtds_schedule",
        0x22806,
        Struct(
            "cpu" / U16,
            "tasklet" / U8,
            "flags" / BitStruct("idle" / BitsInteger(4), "tickled" / BitsInteger(4)),
        ),
        since=8,
    ),
)

_PLACEMENT = Struct(*ID, "cpu" / U32)

NULL = (
    Form("null_pick_cpu", 0x22A01, _PLACEMENT, since=10),
    Form("null_assign", 0x22A02, _PLACEMENT, since=10),
    Form("null_deassign", 0x22A03, _PLACEMENT, since=10),
    Form("null_migrate", 0x22A04, Struct(*ID, "old_cpu" / U16, "new_cpu" / U16), since=10),
    Form("null_schedule", 0x22A05, Struct("tasklet" / U16, "cpu" / U16, *ID), since=10),
    Form("null_tasklet", 0x22A06, EMPTY, since=10),
)

FORMS = (*GENERIC, *CREDIT, *CREDIT2, *RTDS, *NULL)
