"""A verdict in words: a plain sentence first, then its evidence, and what to try."""

from collections import Counter
from collections.abc import Iterator, Mapping

from tracekit.analysis.latency.culprits import Culprits
from tracekit.analysis.latency.findings import Finding, drops_at, explaining_finding
from tracekit.analysis.latency.services import Service
from tracekit.analysis.latency.setbacks import FAILED_REQUESTS, FAILURES, Setback
from tracekit.analysis.latency.verdicts import Scope, Verdict
from tracekit.analysis.latency.waits import WaitTotal, with_holders_joined
from tracekit.model.catalog.connections import SYN_ADVICE
from tracekit.model.catalog.waits import KINDS
from tracekit.model.tables import Tables
from tracekit.model.topology import Topology
from tracekit.text import counted, format_bytes, format_latency, format_percent

# Another cause is mentioned from this share of the lost time on.
NOTABLE_SHARE = 0.15
# Slow replies that are this many times as large as the usual ones are slow for their size.
_LARGER = 5
# Packets were lost in one place if it has this much of the wait for repeats.
_NEARLY_ALL = 0.8

_OF_TCP = {"loss": "loss", "zero_window": "a zero window", "nagle": "Nagle's algorithm"}
# Waits with these reasons leave a cause open, so it is not ruled out.
_MAY_BE_TCP = {"late_ack", "no_handshake", "timeout_or_pause"}
_MAY_BE_CPU = {"idle_cpu", "inferred", "lost", "not_recorded", "unaligned", "vcpu_running"}

_IF_STUCK = (
    "If only full segments are lost, the path's MTU is too small and its ICMP errors are filtered: "
    "test with `ping -M do -s 1472`. Otherwise look for an outage, or for a firewall."
)
_IF_REJECTED = "Check that the service is up and routed, and that no firewall rejects this port."

# What the requests or connections did, the evidence, and what to try.
_SETBACKS = {
    "lookup": (
        "waited for DNS",
        "A lookup at {culprit} took up to {longest}.",
        "See why {culprit} leaves queries unanswered or answers late, or cache its answers nearer.",
    ),
    "syn_repeated": (
        "{were} slow to open, as the handshake had to be repeated",
        "That cost up to {longest} each.",
        SYN_ADVICE,
    ),
    "syn_late": (
        "{were} slow to open, as the handshake was answered late",
        "That cost up to {longest} each.",
        "A kernel answers a handshake at once, so look at the path (ARP, queues), at a proxy in "
        "between, and at whether the server's machine was paused.",
    ),
    "syn_unanswered": (
        "never opened, as nothing answered the SYN",
        "Clients tried for up to {longest}.",
        "Check that the server is up and routed, and that no firewall drops this port.",
    ),
    "tls_slow": (
        "waited for the server during the TLS handshake",
        "That cost up to {longest} more than its round trips.",
        "See whether the server accepts connections late, or spends that long on its key.",
    ),
    "tls_lossy": (
        "lost packets, and {were} slow to finish the TLS handshake",
        "That cost up to {longest} each.",
        KINDS["retransmission"].advice,
    ),
    "tls_refused": (
        "{were} turned down in the TLS handshake",
        "The server answered the ClientHello with an alert, or ended the connection.",
        "Compare the versions, ciphers and names that both ends accept (`openssl s_client`), and "
        "look for a firewall that filters by name.",
    ),
    "tls_unanswered": (
        "got no answer to the TLS ClientHello",
        "Clients waited up to {longest}.",
        "See whether the server accepts its connections (`ss -ltn`), and speaks TLS on this port.",
    ),
    "tls_stuck": (
        "never finished the TLS handshake, as the same packets were lost again and again",
        "Clients waited up to {longest}.",
        _IF_STUCK,
    ),
    "syn_rejected": (
        "{were} rejected",
        "The SYN was answered with ICMP's `destination unreachable`.",
        _IF_REJECTED,
    ),
    "undelivered": (
        "waited for replies that were queued on a slow link, beyond the capture point",
        "The times to reply leave that out. By the client's ACKs, it cost up to {longest} each.",
        "Send less, or give the path to the client more bandwidth.",
    ),
    "cut_short": (
        "{were} reset in the middle of a reply",
        "With the pause until the next try, that cost up to {longest} each.",
        "Look for crashes and limits in the server's log, and for a proxy or firewall that cuts "
        "connections.",
    ),
    "refused": (
        "{were} refused",
        "The server answered the SYN with a reset.",
        "Check that the service listens on this port (`ss -ltn`), and that no firewall rejects it.",
    ),
    "reset": (
        "{were} reset by the server instead of answered",
        "With the pause until the next try, that cost up to {longest} each.",
        "Look for crashes and limits in the server's log, and for a proxy or firewall that drops "
        "idle connections.",
    ),
    "closed": (
        "got no reply, as the server closed the connection",
        "With the pause until the next try, that cost up to {longest} each.",
        "Look for errors in the server's log, and for an idle timeout shorter than its clients'.",
    ),
    "unanswered": (
        "{were} never answered",
        "Clients waited up to {longest} before they gave up or tried again.",
        "Look for these requests in the server's log, or capture on the server to see whether they "
        "arrive.",
    ),
    "unheard": (
        "{were} never answered, nor even acknowledged",
        "Clients repeated them for up to {longest}.",
        "A kernel acknowledges however busy its program is, so look for a machine that is down, a "
        "firewall that forgot the connection, or an MTU that is too small for the request.",
    ),
    "rejected": (
        "{were} rejected",
        "The answer was ICMP's `destination unreachable`.",
        _IF_REJECTED,
    ),
    "stuck": (
        "never finished, as the same packets were lost again and again",
        "Clients waited up to {longest} before they gave up or tried again.",
        _IF_STUCK,
    ),
    "dropped": (
        "{were} never answered, as packets were dropped {culprit}",
        "",
        "Compare the counters at both points (`ip -s link`, `tc -s qdisc`, firewall rules).",
    ),
}

_LEFT_OUT = {
    "cut_off": "cut off by the capture's end",
    "cancelled": "cancelled",
    "goodbye": "left out as a likely goodbye, after which the server closed the connection",
    "blocking": "left out, as commands such as BLPOP wait by design",
}

# The one recording that would settle what is unexplained, by its reason.
_TO_EXPLAIN_MORE = {
    "not_recorded": "Record the scheduling of the server's machine, and of its hypervisor if it "
    "has one. `tracekit record-script` prints a script for that.",
    "beyond_captures": "Nothing shows that the server is in a recorded machine. Record the "
    "server's too, with `tracekit record-script`.",
    "unaligned": "Scheduling was recorded, but its clock is not tied to that of the packets; "
    "`tracekit info` says why.",
    "lost": "Scheduling records were lost. Record with larger buffers (xentrace -S, perf -m).",
    "idle_cpu": "A CPU quota or a hypervisor may have held it. See whether nr_throttled rises in "
    "its cgroup's cpu.stat, or steal in `vmstat`; a longer recording would show a quota's period.",
    "in_transit": "Capture at points between the two machines, or record their hypervisor.",
    "not_accepted": "Raise the server's listen backlog and net.core.somaxconn, or have it accept "
    "sooner. `nstat -az TcpExtListenOverflows` counts these drops.",
    "late_ack": "Capture at both ends at once, to tell a slow path from a paused machine.",
    "timeout_or_pause": "Capture at the sender, where every retransmission shows.",
    "no_handshake": "Capture again from before the connection opens, with a snap length of at "
    "least 128, as its handshake holds the window's scale and the round trip.",
}


def word(verdict: Verdict, findings: Mapping[int, Finding], culprits: Culprits) -> None:
    """Fill in a verdict's culprit and its texts."""
    service = verdict.evidence.service
    if setback := verdict.setback:
        did, evidence, advice = (_filled(text, setback) for text in _SETBACKS[setback.kind])
        verdict.headline = f"{victims_of(setback, service)} {did}."
        verdict.culprit, verdict.advice, sentences = setback.culprit, advice, [evidence]
    elif not verdict.lost:
        verdict.headline, *sentences = healthy(verdict)
    elif not verdict.waits:
        verdict.headline = f"Clients of {service.name} were held up in several ways."
        sentences = []
    else:
        sentences = list(_of_waits(verdict, findings, culprits))
    verdict.details = " ".join(filter(None, [*sentences, *_besides(verdict)]))


def requests(count: int, service: Service) -> str:
    """Spell so many of a service's requests, such as "3 DNS queries"."""
    if service.protocol == "DNS":
        return f"{count:,} DNS {'query' if count == 1 else 'queries'}"
    if service.protocol == "ICMP":
        return counted(count, "ping")
    return counted(count, f"{service.spoken} request")


def traffic_sentence(service: Service) -> str:
    lasted = format_latency(service.last_ts - service.first_ts)
    address = f" ({service.dst})" if service.host else ""
    way = f"{service.clients} → {service.name}{address}" if service.clients else service.name
    return f"{requests(service.count, service)}, {way}, in {lasted}"


def _some(part: int, whole: int, all_of_them: str) -> str:
    if part < whole:
        return f"{part:,} of {all_of_them}"
    noun = all_of_them.partition(" ")[2]
    return {1: f"The {noun}", 2: f"Both {noun}"}.get(whole, f"All {all_of_them}")


def slow_requests(verdict: Verdict) -> str:
    service = verdict.evidence.service
    some = _some(verdict.slow, service.answered, requests(service.answered, service))
    return f"{some} to {service.name} {'was' if verdict.slow == 1 else 'were'} slow"


def victims_of(setback: Setback, service: Service) -> str:
    if setback.kind in FAILED_REQUESTS:
        some = _some(setback.count, service.count, requests(service.count, service))
    else:
        some = _some(setback.count, service.connections, counted(service.connections, "connection"))
    return f"{some} to {service.name}"


def _filled(template: str, setback: Setback) -> str:
    text = template.format(
        were="was" if setback.count == 1 else "were",
        culprit=setback.culprit or "the resolver",
        longest=format_latency(setback.longest),
    )
    if "{longest}" in template and not setback.longest:
        return ""
    return text.replace("up to ", "").replace(" each.", ".") if setback.count == 1 else text


def healthy(verdict: Verdict) -> list[str]:
    service, usual = verdict.evidence.service, verdict.evidence.usual
    subject = f"{requests(service.count, service)} to {service.name}"
    if not (spread := service.round_trip):
        return [f"Nothing can be said of the {subject.removeprefix('1 ')}, as no reply was seen."]
    if not verdict.is_timed:
        why = "as the capture's timestamps are too coarse"
        return [f"Nothing can be said of the {subject.removeprefix('1 ')}, {why}."]
    took = f"Half took {format_latency(spread.p50)} or less, and the slowest "
    took = ("It took " if service.answered == 1 else took) + format_latency(spread.max)
    if usual.rtt:
        took += f"; a round trip takes {format_latency(usual.rtt / usual.count)}"
    return [f"No delay is worth acting on in the {subject.removeprefix('1 ')}.", f"{took}."]


def _of_waits(
    verdict: Verdict, findings: Mapping[int, Finding], culprits: Culprits
) -> Iterator[str]:
    """Set the headline, the culprit and the advice, and yield the evidence."""
    service, waits = verdict.evidence.service, with_holders_joined(verdict.waits)
    if verdict.scope == Scope.STREAMS:
        subject = f"The {counted(service.connections, 'one-way stream').removeprefix('1 ')}"
        subject += f" of {service.name} stood still"
    else:
        subject = slow_requests(verdict)
    own = [each for each in waits if each.cause == verdict.cause]
    main = (own or waits)[0]
    if verdict.cause == "unknown":
        is_split = 2 * verdict.lost["unknown"] <= verdict.delay_ns
        why = "for no one reason" if is_split else "and the captures do not say why"
        verdict.headline = f"{subject}, {why}."
        if main.kind != "unexplained" and not is_split:
            verdict.headline = f"{subject}: {main.clause}."
        yield measure(verdict) + "."
        if not is_split and (waits[0].reason, verdict.scope) == ("undivided", Scope.ALL):
            verdict.headline = f"{subject}, in the server or on the way there and back."
            yield "Without a handshake, nothing tells a slow server from a distant one."
            verdict.advice = "Compare with a ping to the server, or capture on it."
            return
        yield _ruled_out(verdict, waits)
        verdict.advice = to_settle(waits[0] if is_split else main, culprits.tables)
        if is_split and verdict.advice:
            verdict.advice = f"Start with the largest part. {verdict.advice}"
        verdict.advice = verdict.advice or "See each part of the worst with `latency --exchange`."
        return
    verdict.headline = f"{subject}: {main.clause}."
    share = format_percent(verdict.lost[verdict.cause], verdict.delay_ns)
    yield f"{measure(verdict)}. That cause accounts for {share} of {what_was_lost(verdict)}."
    yield _sizes(verdict)
    verdict.culprit, because = culprits.of(verdict, main)
    yield because
    if verdict.cause == "loss" and not verdict.culprit and (place := _place_of_loss(verdict)):
        verdict.culprit = place
        yield f"Packets were lost {place}."
    verdict.advice = to_settle(main, culprits.tables)
    delays: Counter[int] = sum((group.findings for group in verdict.groups), Counter())
    is_for_cpu = main.is_contention or main.cause == "throttled"
    if is_for_cpu and (finding := explaining_finding(findings.values(), delays, waits)):
        verdict.advice = finding.advice
        yield finding.cause
    elif verdict.cause == "loss" and (drops := drops_at(findings.values(), verdict.culprit)):
        verdict.advice = drops.advice
        yield drops.cause


def _place_of_loss(verdict: Verdict) -> str | None:
    """Most of a loss's cost may be the slow sending after it, which has no place."""
    spent = sum((group.waits.by_reason() for group in verdict.groups), Counter[str | None]())
    for each in verdict.waits if verdict.scope == Scope.STREAMS else ():
        spent[each.reason] += each.total
    places = KINDS["retransmission"].culprits
    reason = max(places, key=lambda each: spent[each])
    is_clear = spent[reason] > _NEARLY_ALL * sum(spent[each] for each in places)
    return places[reason] if is_clear else None


def measure(verdict: Verdict) -> str:
    evidence, service = verdict.evidence, verdict.evidence.service
    if verdict.scope == Scope.STREAMS or not service.round_trip:
        return f"Its connections lasted {format_latency(evidence.streamed_ns)}"
    they, slowest = "It" if verdict.slow == 1 else "They", format_latency(service.round_trip.max)
    if verdict.scope == Scope.TAIL:
        usual = format_latency(evidence.usual.total / evidence.usual.count)
        over = "" if verdict.slow == 1 else f"over {service.slow_ns / 1e6:,g} ms and up to "
        return f"{they} took {over}{slowest}, against the usual {usual}"
    if verdict.slow == 1:
        return f"It took {slowest}"
    return f"Half took {format_latency(service.round_trip.p50)} or more"


def what_was_lost(verdict: Verdict) -> str:
    lost = format_latency(verdict.delay_ns)
    return f"the {lost} of extra time" if verdict.scope == Scope.TAIL else f"the {lost} in all"


def _sizes(verdict: Verdict) -> str:
    slow, usual = verdict.evidence.slow, verdict.evidence.usual
    if verdict.scope != Scope.TAIL or not usual.reply_bytes:
        return ""
    large, small = slow.reply_bytes / slow.count, usual.reply_bytes / usual.count
    if large < _LARGER * small:
        return ""
    sizes = f"{format_bytes(round(large))} on average, against {format_bytes(round(small))}"
    return f"The slow replies were larger: {sizes}."


def _ruled_out(verdict: Verdict, waits: list[WaitTotal]) -> str:
    whole = sum(each.total for each in waits)
    parts = [
        f"{format_percent(each.total, whole)} {each.label}"
        for each in waits
        if each.total >= NOTABLE_SHARE * whole
    ]
    absent = []
    reasons = {each.reason for each in waits}
    if verdict.evidence.service.connections and not reasons & _MAY_BE_TCP:
        absent += [words for cause, words in _OF_TCP.items() if not verdict.lost[cause]]
    saw_threads = any(each.kind == "running" for each in waits)
    if saw_threads and not verdict.lost["cpu_contention"] and not reasons & _MAY_BE_CPU:
        absent.append("waiting for a CPU")
    ruled_out = f" Ruled out: {', '.join(absent)}." if absent else ""
    return f"Their time was {', '.join(parts)}.{ruled_out}" if parts else ruled_out.strip()


def to_settle(wait: WaitTotal, tables: Tables) -> str | None:
    """Name the recording that would explain a wait, unless the input has it."""
    if wait.kind != "unexplained" and wait.cause == KINDS[wait.kind].cause:
        kind = KINDS[wait.kind]
        return kind.fill(kind.advice, wait.who, wait.culprit) or None
    if wait.reason == "lost" and not tables.has_rows("losses"):
        return "Some context switches were not recorded. Use `perf record -a` or --switch-events."
    if wait.reason == "vcpu_running":
        topology = Topology(tables)
        if any(not topology.is_host(row["machine"]) for row in tables.rows("_sampled_events")):
            return "See what the guest ran then, with `tracekit profile --slowest 10`."
        return "Record the guest too, with `tracekit record-script`, to see what it ran then."
    return _TO_EXPLAIN_MORE.get(wait.reason or "")


def _besides(verdict: Verdict) -> Iterator[str]:
    """Mention what else cost much, every failure, and what was not counted."""
    evidence, service = verdict.evidence, verdict.evidence.service
    for setback in evidence.setbacks:
        is_notable = (
            setback in verdict.setbacks and setback.total >= NOTABLE_SHARE * verdict.delay_ns
        )
        if setback != verdict.setback and (is_notable or setback.kind in FAILURES):
            victims = victims_of(setback, service).removesuffix(f" to {service.name}")
            did = _filled(_SETBACKS[setback.kind][0], setback)
            yield f"Besides, {victims[0].lower()}{victims[1:]} {did}."
    if verdict.cause != "unknown":
        told = {verdict.cause, "unknown", *(each.cause for each in verdict.setbacks)}
        for each in with_holders_joined(verdict.waits):
            lost = verdict.lost[each.cause]
            if each.cause not in told and lost >= NOTABLE_SHARE * verdict.delay_ns:
                told.add(each.cause)
                yield f"For another {format_percent(lost, verdict.delay_ns)}, {each.clause}."
    for reason, words in _LEFT_OUT.items():
        if count := evidence.left_out[reason]:
            yield f"{counted(count, 'request')} {'was' if count == 1 else 'were'} {words}."
