"""The screens of `tracekit latency`: the cause first, then what supports it."""

import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from itertools import groupby

from tracekit.analysis.distribution import Bin, Percentiles
from tracekit.analysis.latency.culprits import Endpoint
from tracekit.analysis.latency.findings import Finding
from tracekit.analysis.latency.steps import Step
from tracekit.analysis.latency.story import Moment, Story
from tracekit.analysis.latency.summary import Latency, SlowExchange
from tracekit.analysis.latency.verdicts import Verdict
from tracekit.analysis.latency.wording import traffic_sentence
from tracekit.cli.terminal import print_table, styled
from tracekit.text import (
    Figure,
    counted,
    format_count,
    format_ms,
    format_percent,
    format_time,
    printable,
    shortened,
)

# With the lines around them, so many waits of one exchange fill a screen.
_MOST_MOMENTS = 30
_WIDEST = 100
_BAR_CELLS = 40
_MOST_ENDPOINTS, _LONGEST_NAME = 4, 44
_MOST_STEPS, _MOST_FINDINGS, _MOST_SERVICES, _MOST_PARTS = 10, 3, 4, 3
# Smaller parts of a slow exchange are not named.
_SMALLEST_PART = 0.02
# What a reader may copy stays on one line. No printable text holds the glue.
_COMMAND, _GLUE = re.compile(r'`[^`]*`|--where "[^"]*"'), "\0"


def print_latency(latency: Latency, origin: int) -> None:
    """`origin` is the start of the trace, from which `--start` counts."""
    told = [latency.no_verdict or ""]
    if latency.verdicts:
        told = [_print_verdict(latency.verdicts[0]), *latency.worst_case]
        for line in latency.worst_case:
            _print_wrapped(line)
        if (service := latency.services[0]).round_trip:
            print()
            _print_wrapped(traffic_sentence(service))
            _print_wrapped(_round_trip_sentence(service.point, service.round_trip))
    else:
        _print_wrapped(told[0])
    _print_steps(latency.steps)
    _print_histogram(latency.histogram)
    _print_slowest(latency.slowest, origin)
    _print_endpoints(latency.endpoints)
    _print_other_services(latency)
    _print_findings(latency.findings, told)
    if latency.caveats:
        print()
        _print_wrapped(" ".join(latency.caveats), style="dim")


def _print_verdict(verdict: Verdict) -> str:
    """Return all that was said."""
    _print_wrapped(verdict.headline, style="bold")
    if verdict.details:
        _print_wrapped(verdict.details)
    if verdict.advice:
        _print_wrapped(f"Try: {verdict.advice}")
    return f"{verdict.details} {verdict.advice}"


def _round_trip_sentence(point: str | None, spread: Percentiles) -> str:
    figures = (f"{n} {format_ms(getattr(spread, n))}" for n in ("p50", "p90", "p99", "max"))
    return f"Time to reply{f' at {point}' if point else ''}: {'  '.join(figures)} ms"


def print_story(story: Story, origin: int) -> None:
    headline, *rest = story.diagnosis
    when = f"{_since(story.ts, origin)} into the trace ({format_time(story.ts)})"
    _print_diagnosis([headline, f"Sent {when}", *rest], emphasis_from=2)
    rows: list[Sequence[object]] = []
    hop = None
    for moments in _runs(story.moments):
        moment, cause = moments[0], max((each.cause for each in moments), key=lambda c: c.total)
        is_told = cause.is_contention and cause.reason
        told = cause.clause + (f" ({cause.reason})".replace("_", " ") if is_told else "")
        step = None if moment.hop == hop else moment.step
        told = (
            told if len(moments) == 1 else f"{len(moments)} short waits; the longest: {cause.label}"
        )
        took = sum(each.cause.total for each in moments)
        rows.append((_ms(moment.ts - story.ts), _ms(took), step, told))
        hop = moment.hop
    _print_rows(("at (ms)", "took", "step", "what happened"), rows)
    print()
    for line in story.frames:
        _print_wrapped(line, style="dim")
    _print_findings(story.findings, story.diagnosis, of_trace=False)


def _runs(moments: Sequence[Moment]) -> list[list[Moment]]:
    """If the waits would not fit a screen, join the short ones that follow each other in a hop."""
    whole = sum(each.cause.total for each in moments)
    least = whole / _MOST_MOMENTS if len(moments) > _MOST_MOMENTS else 0
    runs = groupby(moments, lambda each: (each.hop, each.cause.total >= least and each.ts))
    return [list(run) for _, run in runs]


def _print_diagnosis(sentences: Sequence[str], emphasis_from: int) -> None:
    for number, sentence in enumerate(sentences):
        _print_wrapped(sentence, style="bold" if number >= emphasis_from else "none")


def _print_steps(steps: Sequence[Step]) -> None:
    """Of too many, keep those with most of the time. A lone turn is the round trip again."""
    if len(steps) == 1 and (steps[0].slow_mean or steps[0].usual_mean):
        return
    whole = sum(step.total for step in steps)
    shown = sorted(steps, key=lambda step: -step.total)[:_MOST_STEPS]
    rows: list[Sequence[object]] = [
        (
            step.name,
            *(_ms(ns) for ns in (step.spread.p50, step.spread.p99, step.spread.max)),
            Figure(f"{100 * step.total / whole:.1f}%" if whole else ""),
            "±?" if step.error_ns is None else f"±{format_ms(step.error_ns)}" * (step.error_ns > 0),
        )
        for step in steps
        if step in shown
    ]
    if rest := len(steps) - len(shown):
        share = format_percent(whole - sum(step.total for step in shown), whole)
        rows.append((counted(rest, "other step"), None, None, None, Figure(share), None))
    _print_rows(("step (ms)", "p50", "p99", "max", "share", ""), rows)


def _print_histogram(bins: Sequence[Bin]) -> None:
    if len(bins) > 1:
        most = max(each.count for each in bins)
        rows = [
            (
                Figure(f"{each.high / 1e6:,g}"),
                format_count(each.count),
                "█" * round(_BAR_CELLS * each.count / most) or "▏" * bool(each.count),
            )
            for each, before in zip(bins, (bins[0], *bins), strict=False)
            # One empty row shows a gap as well as many.
            if each.count or before.count
        ]
        _print_rows(("up to (ms)", "count", ""), rows)


def _print_slowest(slowest: Sequence[SlowExchange], origin: int) -> None:
    rows = [
        (each.exchange, _since(each.ts, origin), _ms(each.dur), _parts(each)) for each in slowest
    ]
    parts = "of which" if any(row[-1] for row in rows) else ""
    _print_rows(("--exchange", "at", "ms", parts), rows)


def _parts(exchange: SlowExchange) -> str:
    if all(part.kind == "unexplained" for part in exchange.parts):
        return ""
    large = [part for part in exchange.parts if part.total >= _SMALLEST_PART * exchange.dur]
    return ", ".join(f"{format_ms(part.total)} {part.label}" for part in large[:_MOST_PARTS])


def _print_endpoints(endpoints: Sequence[Endpoint]) -> None:
    rows = [
        (
            shortened(each.name, _LONGEST_NAME),
            *map(format_count, (each.count, each.slow, each.errors)),
            *(_ms(ns) for ns in (each.total / each.count, each.longest)),
        )
        for each in endpoints[:_MOST_ENDPOINTS]
    ]
    _print_rows(("endpoint (ms)", "requests", "slow", "errors", "mean", "max"), rows)
    if len(endpoints) > _MOST_ENDPOINTS:
        _print_wrapped(f"--endpoints lists all {len(endpoints):,}.", style="dim")


def _print_other_services(latency: Latency) -> None:
    others = latency.verdicts[1 : 1 + _MOST_SERVICES]
    rows = [
        (
            shortened(service.title, _LONGEST_NAME),
            verdict.cause,
            *map(format_count, (service.count, verdict.unanswered)),
            *((_ms(spread.p50), _ms(spread.max)) if spread else (None, None)),
        )
        for verdict in others
        for service in [verdict.evidence.service]
        for spread in [service.round_trip]
    ]
    _print_rows(("other services (ms)", "verdict", "requests", "unanswered", "p50", "max"), rows)
    if others:
        hidden = latency.service_count - 1 - len(others)
        more = f"And {hidden:,} more. " if hidden else ""
        choice = f'Choose one with --where "{latency.services[1].where}"'
        if not latency.services[1].protocol:
            choice = 'Read each with `tracekit query "select message from verdicts" INPUT`.'
        _print_wrapped(more + choice, style="dim")


def _print_findings(
    findings: Sequence[Finding], diagnosis: Sequence[str], of_trace: bool = True
) -> None:
    """What the verdict has said is not said again, nor are totals in one exchange's story."""
    findings = [
        each for each in findings if not any(each.advice in sentence for sentence in diagnosis)
    ]
    if findings:
        print()
    for finding in findings[:_MOST_FINDINGS]:
        text = finding.message if of_trace else finding.cause
        if any(finding.cause in sentence for sentence in diagnosis):
            text = text.removeprefix(finding.cause).strip() or "See above."
        _print_wrapped(f"{finding.code}: {text}")
        _print_wrapped(f"Try: {finding.advice}", indent="  ")
    if len(findings) > _MOST_FINDINGS:
        more = counted(len(findings) - _MOST_FINDINGS, "more finding")
        _print_wrapped(f'{more}: tracekit query "from findings" INPUT', style="dim")


def _print_rows(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print()
        print_table(header, rows)


def _print_wrapped(text: str, indent: str = "", style: str = "none") -> None:
    lines = textwrap.wrap(
        _COMMAND.sub(lambda command: command[0].replace(" ", _GLUE), printable(text)),
        min(shutil.get_terminal_size().columns, _WIDEST) if sys.stdout.isatty() else _WIDEST,
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    print(styled("\n".join(lines).replace(_GLUE, " "), style))


def _ms(ns: float) -> Figure:
    """Percentiles of many times have four digits, so no more are shown."""
    ms = ns / 1e6
    return Figure(f"{ms:,.{sum(abs(ms) < limit for limit in (999.95, 99.995, 9.9995))}f}")


def _since(ts: int, origin: int) -> Figure:
    return Figure(f"{(ts - origin) / 1e9:.3f} s")
