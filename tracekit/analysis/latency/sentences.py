"""The diagnosis in words: what was measured, what the slow exchanges waited for, and why."""

from collections.abc import Mapping, Sequence

from tracekit.analysis.latency.causes import Cause, with_holders_joined
from tracekit.analysis.latency.distribution import Percentiles
from tracekit.analysis.latency.findings import Finding
from tracekit.analysis.latency.services import Service
from tracekit.analysis.latency.steps import Step
from tracekit.model.tables import Tables
from tracekit.text import counted, format_latency, format_ms, format_percent

# A cause after the first is named only with this share of the time, as is the finding behind it.
_NOTABLE_SHARE = 0.2

_TO_EXPLAIN_MORE = {
    "not_recorded": "To see who held the CPU, record the server's scheduling beside the packets: "
    "`perf record -a -k CLOCK_MONOTONIC -e sched:sched_switch,sched:sched_waking`; "
    "on Xen, `xentrace -e 0x2f000`.",
    "beyond_captures": "Nothing shows that the server is in a recorded machine. Capture on the "
    "server too, or add net:* tracepoints to its perf.data.",
    "unaligned": "Scheduling was recorded, but its clock is not tied to that of the packets; "
    "`tracekit info` says why.",
    "lost": "Scheduling records were lost. Record with larger buffers (xentrace -S, perf -m).",
    "vcpu_running": "That time was not spent waiting for Xen's scheduler. To see what the vCPU "
    "did, record its kernel with `perf record -a -g` and use `tracekit profile` on that time.",
    "in_transit": "It passed between two machines. If either is a Xen guest, add a xentrace of "
    "its host; otherwise capture at points in between.",
}


def traffic_sentence(service: Service) -> str:
    missing = service.count - service.answered
    outcome = f"{missing:,} unanswered" if missing else "all answered"
    if service.count == 1 or not service.answered:
        outcome = "answered" if service.answered else "none answered"
    return (
        f"{counted(service.count, f'{service.protocol} exchange')} {service.clients} → "
        f"{service.name} in {format_latency(service.last_ts - service.first_ts)}, {outcome}"
    )


def round_trip_sentence(point: str, spread: Percentiles) -> str:
    figures = (
        f"{name} {format_ms(getattr(spread, name))}" for name in ("p50", "p90", "p99", "max")
    )
    return f"Round trip at {point}: {'  '.join(figures)} ms"


def tail_sentence(service: Service, causes: Sequence[Cause]) -> str:
    """`causes` are those of the slow exchanges, or of all if none is slow."""
    assert service.slow_ns is not None
    limit = f"{service.slow_ns / 1e6:,g} ms"
    if service.slow:
        share = format_percent(service.slow, service.answered)
        opening = f"{service.slow:,} ({share}) took over {limit}."
        return " ".join([opening, *shares(causes, "that time")])
    return " ".join([f"None took over {limit}.", *shares(causes, "their time")])


def shares(causes: Sequence[Cause], time: str) -> list[str]:
    """Say what the largest causes were. If nothing at all is explained, say nothing."""
    whole = sum(cause.total for cause in causes)
    sentences: list[str] = []
    if all(cause.kind == "unexplained" for cause in causes):
        return sentences
    for cause in with_holders_joined(causes):
        if sentences and cause.total < _NOTABLE_SHARE * whole:
            break
        share = format_percent(cause.total, whole) + ("" if sentences else f" of {time}")
        is_known = cause.kind != "unexplained"
        sentences.append(
            f"For {share} {cause.clause}." if is_known else f"{share} is {cause.clause}."
        )
    return sentences


def why_sentence(
    findings: Sequence[Finding], delays: Mapping[int, int], causes: Sequence[Cause]
) -> str | None:
    """Name the mechanism. An idle CPU elsewhere is a remedy rather than a cause, so it is not."""
    bar = _NOTABLE_SHARE * sum(cause.total for cause in causes)
    likely = [f for f in findings if f.code != "idle_cpu" and delays.get(f.id, 0) >= max(bar, 1)]
    if not likely:
        return None
    # Waiting out a slice is the symptom of any finding about priority that explains as much.
    best = max(likely, key=lambda f: delays[f.id] * (0.5 if f.code == "slice_wait" else 1))
    return f"Why: {best.cause}"


def where_sentence(steps: Sequence[Step]) -> str | None:
    """Name the step in which the slow exchanges differ most from the others."""
    if len(steps) < 2 or not any(step.slow_mean for step in steps):
        return None
    step = max(steps, key=lambda step: step.slow_mean - step.usual_mean)
    return (
        f"Where: {step.name}, which took them {format_latency(step.slow_mean)} on average, "
        f"and the others {format_latency(step.usual_mean)}."
    )


def gap_sentence(causes: Sequence[Cause], tables: Tables) -> str | None:
    """Say what to record next, if the largest cause is or may hide a gap in what was."""
    if causes and causes[0].reason == "lost" and not tables.has_rows("losses"):
        return "Some context switches were not recorded. Use `perf record -a` or --switch-events."
    if causes and causes[0].kind == "unexplained":
        return _TO_EXPLAIN_MORE.get(causes[0].reason or "")
    if causes and causes[0].kind == "running" and not tables.has_rows("vcpu_states"):
        return "In a virtual machine a thread also seems to run while its vCPU waits for the host."
    return None


def no_exchange_sentence(tables: Tables, whole: Tables, is_filtered: bool) -> str:
    if is_filtered and tables.has_rows("exchanges"):
        return "No exchange meets the condition. `--format csv` without it shows their columns."
    if whole.has_rows("exchanges"):
        return "No exchange is left in the selected part of the trace."
    if whole.has_rows("journeys"):
        return (
            "No request could be paired with a reply. Pairing needs ICMP echo, DNS, UDP or TCP, "
            "captured in both directions."
        )
    if whole.has_rows("packets"):
        return "No packet could be followed: none is IP with a time, or --no-correlate is set."
    return (
        "There are no packets here, so there is no latency to explain. Add a capture of the "
        "traffic: `tcpdump -i IFACE --time-stamp-precision=nano -w IFACE.pcap`."
    )
