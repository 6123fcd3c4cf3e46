"""Tables that say why packets were slow."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tracekit.model.catalog.journeys import EXCHANGE, JOURNEY
from tracekit.model.schema import BOOL, DUR, INT32, INT64, ORIGIN, TEXT, TS, Column, Table

_IF_HELD = re.compile(r"\[([^|\]]*)\|?([^\]]*)\]")


@dataclass(frozen=True)
class WaitKind:
    """A kind of wait: which rule claims it, which cause it counts towards, and how it is worded.

    Its texts are templates for `fill`.
    """

    name: str
    meaning: str
    # Its file in `correlate/waits/rules/`.
    rule: str
    # The `cause` in `verdicts`.
    cause: str
    # A clause for sentences and slices, and a few words for a cell of a table.
    phrase: str
    brief: str
    # Its slices' `Colour` on a timeline, which no other kind has. Without one it is not drawn.
    colour: str | None = "amber"
    advice: str = ""
    # The phrase for some of its reasons.
    phrases: Mapping[str, str] = field(default_factory=dict)
    # Whom to blame for some of its reasons. Otherwise that is the holder.
    culprits: Mapping[str, str] = field(default_factory=dict)
    # The cause for some of its reasons.
    causes: Mapping[str, str] = field(default_factory=dict)
    # Its `cause` on a span's critical path, and that in words. By default both are its name.
    step: tuple[str, str] | None = None
    # On that path it counts as the span's own work, or as network.
    is_own_time: bool = False

    @property
    def is_of_vcpu(self) -> bool:
        return self.name.startswith("vcpu_")

    def cause_for(self, reason: str | None) -> str:
        return self.causes.get(reason or "", self.cause)

    def stops_vcpu(self, reason: str | None) -> bool:
        """Tell whether a vCPU waited, and not a thread."""
        return self.is_of_vcpu or reason in ("vcpu_quota", "cap")

    @property
    def path_step(self) -> tuple[str, str]:
        return self.step or (self.name, self.name.replace("_", " "))

    def fill(
        self, template: str, who: str, holder: str | None, cpu: int | None = None, past: bool = True
    ) -> str:
        """Word a wait. `[a|b]` is `a` where the holder is known, and otherwise `b`."""
        noun = "pCPU" if self.is_of_vcpu else "CPU"
        return _IF_HELD.sub(r"\1" if holder else r"\2", template).format(
            who=who,
            holder=holder,
            cpu=f"a {noun}" if cpu is None else f"{noun} {cpu}",
            was="was" if past else "is",
            were="were" if past else "are",
            waited="waited" if past else "waits",
        )


_ENDS = {"by_client": "client", "by_server": "server"}

# Rules run in this order, and the first to claim a moment has it.
_KINDS = (
    WaitKind(
        "retransmission",
        "something was lost, and had to be sent again",
        rule="tcp",
        cause="loss",
        phrase="packets {were} lost, and sent again",
        brief="loss",
        colour="red",
        advice="Find the link that drops packets: compare the counters along the path (`ip -s "
        "link`, `tc -s qdisc`, firewall rules), or capture at both ends.",
        phrases={
            "lost_near_client": "packets {were} lost on the client's side, and sent again",
            "lost_near_server": "packets {were} lost on the server's side, and sent again",
            "loss_inferred": "packets {were} lost, to judge by their IP ids, and sent again",
            "recovery": "TCP {was} sending slowly after a loss",
            "query_repeated": "the client {waited} for an answer, and asked again",
            "not_accepted": "the server dropped new connections' requests, as it does when its "
            "accept queue is full",
        },
        causes={"not_accepted": "connect"},
        culprits={
            "lost_near_client": "between the capture point and the client",
            "lost_near_server": "between the capture point and the server",
        },
    ),
    WaitKind(
        "zero_window",
        "the receiver had stopped reading, so TCP's window was zero",
        rule="tcp",
        cause="zero_window",
        phrase="the receiver {was} not reading, so its TCP window {was} zero",
        brief="zero window",
        colour="purple",
        advice="See what the [{holder}|receiver] does instead of reading its socket. A larger "
        "buffer only postpones the stall.",
        phrases={
            "by_client": "the client {was} not reading, so its TCP window {was} zero",
            "by_server": "the server {was} not reading, so its TCP window {was} zero",
        },
        culprits=_ENDS,
    ),
    WaitKind(
        "window_limited",
        "the sender had filled the receiver's window, which is too small for the path",
        rule="tcp",
        cause="window_limited",
        phrase="the receiver's TCP window {was} full, as it is too small for the round trip",
        brief="window full",
        colour="lilac",
        advice="Let the [{holder}|receiver]'s receive buffer grow: drop any SO_RCVBUF, which turns "
        "autotuning off, or raise net.ipv4.tcp_rmem.",
        phrases={
            "by_client": "the client's TCP window {was} full, as it is too small for the path",
            "by_server": "the server's TCP window {was} full, as it is too small for the path",
        },
        culprits=_ENDS,
    ),
    WaitKind(
        "nagle",
        "the sender held a small write back until the last was acknowledged",
        rule="tcp",
        cause="nagle",
        phrase="a small write {waited} for an ACK (Nagle's algorithm)",
        brief="Nagle",
        colour="pink",
        advice="Set TCP_NODELAY on the [{holder}|sender]'s socket, or write each message at once.",
        phrases={
            "by_client": "the client's small write {waited} for an ACK (Nagle's algorithm)",
            "by_server": "the server's small write {waited} for an ACK (Nagle's algorithm)",
        },
        culprits=_ENDS,
    ),
    WaitKind(
        "backend",
        "the server waited for another service, which spent that time on its own work",
        rule="backend",
        cause="backend",
        phrase="the server {waited} for [{holder}|a backend]",
        brief="in [{holder}|a backend]",
        colour="indigo",
        advice="Look at the slow requests to [{holder}|that backend], or call it less often.",
        # On a critical path, the call has a span of its own.
        is_own_time=True,
    ),
    WaitKind(
        "vcpu_runnable",
        "the vCPU that had the packet waited for a physical CPU",
        rule="vcpu",
        cause="cpu_contention",
        phrase="{who} {waited} for {cpu}[, held by {holder}]",
        brief="{who} [behind {holder}|waking]",
        advice="Keep [{holder}|other guests] off its physical CPUs, or raise its weight.",
        phrases={"idle_cpu": "{who} {waited} for {cpu} to leave idle"},
        step=("vcpu_wait", "waiting vCPU"),
    ),
    WaitKind(
        "vcpu_offline",
        "that vCPU was paused, or being moved",
        rule="vcpu",
        cause="unknown",
        phrase="{who} {was} offline",
        brief="{who} offline",
        colour="sand",
        is_own_time=True,
    ),
    WaitKind(
        "throttled",
        "the thread that had the packet could not run, as its cgroup had used up its CPU quota. "
        "Or that vCPU could not, for its guest's quota or cap",
        rule="throttled",
        cause="throttled",
        phrase="[{holder}|{who}] {was} throttled by its CPU quota",
        brief="{who} throttled",
        colour="orange",
        advice="Raise or remove the CPU limit[ of {holder}]: see resources.limits.cpu, `docker "
        "update --cpus` or cpu.max. Or let it burst, with cpu.max.burst.",
        phrases={
            "vcpu_quota": "{who} {was} throttled by its cgroup's CPU quota",
            "cap": "{who} {was} parked, having used up its cap",
        },
    ),
    WaitKind(
        "queueing",
        "the packet waited to be sent by a device, usually in its qdisc",
        rule="queueing",
        cause="queueing",
        phrase="packets {waited} in the queue of [{holder}|a device]",
        brief="queued[ on {holder}]",
        colour="navy",
        advice="See what shapes [{holder}|the device] with `tc -s qdisc`. Raise its rate, or put "
        "fq_codel under it so that bulk traffic cannot hold up the rest.",
    ),
    WaitKind(
        "disk",
        "the thread that had the packet waited for block I/O",
        rule="disk",
        cause="disk",
        phrase="{who} {waited} for [the disk {holder}|a disk]",
        brief="{who} on disk",
        colour="brown",
        advice="Check the latency and limits of [{holder}|the disk] (`iostat -x`, io.max), or take "
        "the I/O out of the request.",
    ),
    WaitKind(
        "lock",
        "the request waited for a lock or a worker that another had, or slept while it had one",
        rule="lock",
        cause="lock",
        phrase="{who} {waited} for a lock that another of its threads held",
        brief="{who} on lock",
        colour="magenta",
        advice="Move the slow work out from under the lock, or add workers if all were busy.",
        phrases={
            "pool": "the request {waited} for a free worker[ of {holder}]",
            "holding": "{who} {was} asleep, with a lock or a worker that others waited for",
        },
    ),
    WaitKind(
        "convoy",
        "the request stood still with others behind one of its process, as at a lock in Go",
        rule="convoy",
        cause="lock",
        phrase="requests piled up behind one[ in {holder}], as at a lock",
        brief="in a convoy",
        colour="plum",
        advice="Look for a lock that is held during slow work, with the runtime's own profiler.",
    ),
    WaitKind(
        "other_process",
        "the server slept until another program woke it, such as a backend on a Unix socket",
        rule="other_process",
        cause="backend",
        phrase="the server {waited} for [{holder}|another process]",
        brief="in [{holder}|another process]",
        colour="rose",
        advice="See what [{holder}|that process] did with `tracekit profile --slowest 10`.",
    ),
    WaitKind(
        "thread_runnable",
        "the thread that had the packet waited for a CPU",
        rule="thread",
        cause="cpu_contention",
        phrase="{who} {waited} for {cpu}[, held by {holder}]",
        brief="{who} [behind {holder}|waking]",
        colour="yellow",
        advice="Give {who} CPUs apart from [{holder}|other work] (`taskset`, cpuset.cpus), or a "
        "higher priority (`chrt`, `renice`, cpu.weight).",
        phrases={"idle_cpu": "{who} {waited} for {cpu}, although that was idle"},
        causes={"idle_cpu": "unknown"},
        step=("thread_wait", "waiting thread"),
    ),
    WaitKind(
        "thread_blocked",
        "that thread was asleep",
        rule="thread",
        cause="server",
        phrase="{who} {was} asleep",
        brief="{who} asleep",
        colour="cyan",
        advice="To see where it slept, run the script of `tracekit record-script` with -g.",
        phrases={
            "not_yet_woken": "{who} {was} not yet woken",
            "uninterruptible": "{who} {was} waiting in the kernel",
            "inferred": "{who} {was} probably asleep",
        },
        is_own_time=True,
    ),
    WaitKind(
        "running",
        "that thread ran",
        rule="thread",
        cause="server",
        phrase="{who} {was} running",
        brief="{who} running",
        colour=None,
        advice="See which functions ran in the slow requests with `tracekit profile --slowest 10`.",
        phrases={"inferred": "{who} {was} running, or waiting for a CPU"},
        is_own_time=True,
    ),
    WaitKind(
        "transfer",
        "a long message was on its way, as fast as the path and congestion control allow",
        rule="transfer",
        cause="network",
        phrase="data {was} on its way",
        brief="transfer",
        colour="teal",
        advice="Send less, or reuse connections so that TCP's window is already open. Otherwise "
        "the path needs a shorter round trip or more bandwidth.",
        phrases={
            "round_trip": "TCP {waited} for round trips, as its window opened",
            "bandwidth": "data {was} flowing as fast as the path takes it",
        },
        is_own_time=True,
    ),
    WaitKind(
        "network",
        "a packet was on the path: between two machines, or from the last point to the server",
        rule="wire",
        cause="network",
        phrase="packets {were} on the network",
        brief="network",
        colour="blue",
        advice="Save round trips by reusing connections, or bring client and server closer.",
        is_own_time=True,
    ),
    WaitKind(
        "server",
        "the server had the request, and nothing recorded says what it did",
        rule="wire",
        cause="server",
        phrase="the server had the request and sent nothing",
        brief="server",
        colour="olive",
        advice="Look inside the server: read its logs for these requests, or record its machine "
        "with `tracekit record-script`.",
        phrases={"undivided": "the server, or the path to it, had the request"},
        is_own_time=True,
    ),
    WaitKind(
        "client",
        "the client paused in the middle of its request",
        rule="wire",
        cause="unknown",
        phrase="the client {was} slow to send the rest of its request",
        brief="client",
        colour="forest",
        advice="Look inside the client, at what feeds its request.",
        is_own_time=True,
    ),
    WaitKind(
        "unexplained",
        "the captures do not say",
        rule="unexplained",
        cause="unknown",
        phrase="unexplained",
        brief="unexplained",
        colour=None,
        phrases={
            "vcpu_running": "unexplained (the vCPU had a CPU)",
            "in_transit": "unexplained (in transit)",
            "beyond_captures": "unexplained (beyond the captures)",
            "not_recorded": "unexplained (no scheduling was recorded)",
            "unaligned": "unexplained (the clocks are not aligned)",
            "lost": "unexplained (records were lost)",
            "late_ack": "unexplained (even TCP's acknowledgement was late)",
            "no_handshake": "unexplained (the capture lacks the handshake's options)",
            "timeout_or_pause": "unexplained (a pause, or a loss before the capture point)",
        },
        is_own_time=True,
    ),
)
KINDS = {kind.name: kind for kind in _KINDS}

REASONS = {
    "preempted": "runnable: it had been running, and its CPU was taken away",
    "woken": "runnable: it had been asleep",
    "resumed": "runnable: the vCPU had been offline",
    "rate_limit": "runnable: the vCPU was woken, but Xen's rate limit let the holder run on",
    "idle_cpu": "runnable: nobody held the CPU, which had yet to leave idle",
    "vcpu_quota": "throttled: the KVM guest's cgroup had used up its quota",
    "cap": "throttled: the Xen domain had used up its cap, so its vCPU was parked",
    "not_yet_woken": "blocked: the packet had not reached the thread",
    "sleeping": "blocked: the thread waited for something else, such as a lock or a backend",
    "uninterruptible": "blocked: the thread waited in the kernel, usually for a disk",
    "mutex": "lock: its thread slept until another of the same program woke it",
    "pool": "lock: it lay unread while the worker that would take it slept in another request",
    "holding": "lock: its own thread slept, and others waited for that thread meanwhile",
    "backlog": "it queued behind requests that this kind of wait had held up",
    "inferred": "from times alone: a call's caller, a wait for a connection, a disk or a wake-up",
    "lost_near_client": "retransmission: it was lost between the capture point and the client",
    "lost_near_server": "retransmission: it was lost between the capture point and the server",
    "loss_inferred": "retransmission: inferred, as the sender's IP ids skip some after a timeout",
    "recovery": "retransmission: the sender's congestion window was small after a loss",
    "query_repeated": "retransmission: a DNS query had no answer, and was sent again",
    "not_accepted": "retransmission: the server dropped the first requests of several connections",
    "by_client": "of a window or of Nagle's algorithm: it is the client's",
    "by_server": "of a window or of Nagle's algorithm: it is the server's",
    "round_trip": "transfer: the sender awaited an ACK to send more",
    "bandwidth": "transfer: segments followed each other without a pause",
    "undivided": "server: no handshake tells the way there and back from the server's own time",
    "late_ack": "unexplained: the path or a paused machine held an ACK up, or it was lost",
    "no_handshake": "unexplained: without the handshake, a full window looks like a slow path",
    "timeout_or_pause": "unexplained: without IP ids, a loss upstream looks like a sender's pause",
    "vcpu_running": "unexplained: the vCPU had a CPU, but no known thread had the packet",
    "in_transit": "unexplained: between two machines, and neither is known to have waited",
    "beyond_captures": "unexplained: nothing shows that the sender is in a recorded machine",
    "not_recorded": "unexplained: no capture holds the machine's scheduling",
    "unaligned": "unexplained: one does, but its clock is not tied to that of the packets",
    "lost": "unexplained: the scheduling records of that time were lost",
}

# What to try for a guest, by what held it up.
GUEST_ADVICE = {
    "guest": "Pin {guest} and {holder} to different CPUs (`virsh vcpupin`), or raise {guest}'s "
    "weight (`virsh schedinfo {guest} --set cpu_shares=N`, or cpu.weight in its cgroup).",
    "process": "Pin {guest}'s vCPUs (`virsh vcpupin`) and keep {holder} off those CPUs (`taskset`, "
    "cpuset.cpus), or lower its priority (`chrt`, `renice`).",
    "sibling": "Pin each of {guest}'s vCPUs to a host CPU of its own (`virsh vcpupin {guest} VCPU "
    "CPU`) and its other threads elsewhere (`virsh emulatorpin`), or give it fewer vCPUs.",
    "worker": "Pin {guest}'s I/O threads (`virsh emulatorpin {guest} CPUS`) away from {holder}. A "
    "process of the host can be moved (`taskset`, cpuset.cpus) or lowered (`chrt`, `renice`).",
    "quota": "Raise or remove {guest}'s quota (`virsh schedinfo {guest} --set vcpu_quota=-1`, "
    "likewise `emulator_quota` and `global_quota`; or cpu.max in its cgroup).",
    "cap": "Raise or remove {guest}'s cap (`xl sched-credit -d {guest} -c 0`, or "
    "`xl sched-credit2`).",
}

CODES = {
    "slice_wait": "a vCPU waited out another domain's time slice",
    "woken_without_boost": "the credit scheduler woke a vCPU without BOOST, so it queued",
    "boost_lost": "a vCPU was woken with BOOST, and lost it before it ran",
    "boosted_by_migration": "a vCPU waited for a CPU-bound one that a migration had boosted",
    "rate_limit": "a woken vCPU waited for Xen's rate limit",
    "idle_cpu": "a vCPU waited while another physical CPU idled",
    "cap": "a Xen domain had used up its cap",
    "vcpu_wait": "a KVM guest's vCPU waited for a CPU that another thread of the host held",
    "worker_wait": "a KVM guest's vhost worker, or QEMU's main loop, waited for a CPU",
    "quota": "a KVM guest's cgroup had used up its CPU quota",
    "thread_wait": "a thread waited for a CPU that another thread held",
    "drops": "packets were dropped",
    "retransmissions": "exchanges waited for TCP segments to be sent again",
    "handshake_repeated": "connections opened only after a SYN, or its answer, was sent again",
}

WAITS = Table(
    "waits",
    "a part of an exchange, or of a journey outside any. Parts are disjoint and sum to its `dur`",
    (
        TS,
        DUR,
        EXCHANGE,
        JOURNEY,
        Column("hop", INT32, "The `hop` that it is a part of"),
        Column(
            "kind",
            TEXT,
            "What the time was spent on; a vCPU is charged first",
            {kind.name: kind.meaning for kind in _KINDS},
        ),
        Column("reason", TEXT, "Why, where that is known", REASONS),
        Column("machine", TEXT, "The machine that had the packet; `d3` is a domain without a name"),
        Column("vcpu", INT32, "Its vCPU"),
        Column("tid", INT32, "Its thread"),
        Column("cpu", INT32, "The CPU waited for: physical for a vCPU, the kernel's for a thread"),
        Column("holder_machine", TEXT, "The machine that held that CPU; null if it was idle"),
        Column("holder_domain", INT32, "Of `vcpu_runnable`: the domain that held it"),
        Column("holder_tid", INT32, "The thread that held that CPU, or the lock"),
        Column("_comm", TEXT, "The name of the thread `tid`, or what it is to a KVM guest"),
        Column("_holder", TEXT, "What it waited for, by name: a holder, cgroup, device or backend"),
        Column("_holder_exchange", INT64, "The exchange that the holder of a lock was serving"),
        Column("_call", INT64, "The call to a backend in which the time was spent; the innermost"),
        Column("_host", TEXT, "The host of `machine`"),
        Column("_domain", INT32, "Its domain there"),
        Column("_error_ns", INT64, "The bound on the clock error between packet and state"),
    ),
)

FINDINGS = Table(
    "findings",
    "a named problem that delayed traffic. `ts` and `dur` are those of its worst case",
    (
        Column("code", TEXT, "A stable name for the problem", CODES),
        Column("machine", TEXT, "The machine that suffered it"),
        TS,
        DUR,
        Column("count", INT64, "How many exchanges, and packets outside any, it delayed or lost"),
        Column("exchange", INT64, "The worst case"),
        Column("message", TEXT, "The evidence"),
        Column("advice", TEXT, "What to try"),
        Column("_finding", INT32, "Its id, from 1"),
        Column("_cause", TEXT, "The mechanism in one sentence, without counts"),
    ),
)

FINDING_CASES = Table(
    "_finding_cases",
    "a time at which a finding held up a packet",
    (
        Column("finding", INT32, "Its `_finding` in `findings`"),
        Column("code", TEXT, "As in `findings`, whose row a time window may leave out"),
        Column("machine", TEXT, "Likewise"),
        Column("cause", TEXT, "Likewise"),
        TS,
        Column("dur", INT64, "The delay in ns; null for a drop"),
        EXCHANGE,
        JOURNEY,
    ),
)

CALLS = Table(
    "_calls",
    "an exchange that a server made while it handled another",
    (
        EXCHANGE,
        TS,
        Column("dur", INT64, "Its `dur`; if it was never answered, the rest of its caller's"),
        Column("caller", INT64, "That other exchange: its `parent`, or else the likeliest"),
        Column("root", INT64, "The exchange at the top of its chain of callers"),
        Column("callee", TEXT, "Its server's address and port, and its process if known"),
        Column("is_inferred", BOOL, "Other callers fit too"),
        Column("is_stall", BOOL, "It took far longer than is usual for its service"),
    ),
)

POOL_WAITS = Table(
    "_pool_waits",
    "a time in which a request's server had all of its connections to a backend in use",
    (
        Column("exchange", INT64, "The call whose end freed a connection"),
        TS,
        DUR,
        Column("caller", INT64, "The request, which may have waited for one"),
        Column("callee", TEXT, "As in `_calls`"),
        Column("is_inferred", BOOL, "Always, as no packet shows such a wait"),
    ),
)

THROTTLES = Table(
    "_throttles",
    "a time in which a runnable thread's cgroup had used up its CPU quota, or a Xen domain its cap",
    (
        TS,
        DUR,
        Column("tid", INT32, "The thread"),
        Column("domain", INT32, "Its guest, or the capped domain"),
        Column("vcpu", INT32, "The vCPU that could not run"),
        Column("name", TEXT, "Its guest, container or cgroup, or else its own name"),
        Column("period_ns", INT64, "The period that the ends of that cgroup's waits imply"),
        Column("quota_ns", INT64, "The CPU time that it had in a period, if that was steady"),
        *ORIGIN,
    ),
)

TABLES = (WAITS, CALLS, POOL_WAITS, THROTTLES, FINDINGS, FINDING_CASES)
