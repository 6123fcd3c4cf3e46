"""What perf's events measure, whatever a recording calls them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

# Terms that say how an event is sampled, and not what it counts.
_TERM = r"(?:freq|period|call-graph|stack-size|max-stack|time|(?:no-)?inherit)(?:=\w+)?"
# `cpu-clock/freq=499/`, `cycles:ppp`, `cpu_core/cycles:u/` and `cpu/instructions,period=9/k`.
_NAME = re.compile(
    rf"(?:(?:cpu(?:_[a-z]+)?|armv\w+)/(?!{_TERM}))?(?P<base>[\w.-]+)(?:[,/]{_TERM})*"
    r"[/:]*(?P<modifiers>(?<=[/:])[ukhpPGHSDIWeb]+)?/?"
)
_SYNONYMS = {"cpu-cycles": "cycles", "branch-instructions": "branches"}

CYCLES = "cycles"


def label_of(event: str, kind: str) -> str:
    """Drop what tells two recordings of one event apart: its rate, precision and kind of core."""
    parts = None if kind == "tracepoint" else _NAME.fullmatch(event)
    if parts is None:
        return event
    levels = "".join(level for level in "ukh" if level in (parts["modifiers"] or ""))
    base = _SYNONYMS.get(parts["base"], parts["base"])
    return base if levels in ("", "uk", "ukh") else f"{base}:{levels}"


def time_events(kinds: Mapping[str, str]) -> list[str]:
    """Choose the events of one capture that tell where time went: a clock, or else cycles.

    Cycles are several events on a CPU with several kinds of core.
    """
    if clocks := [event for event, kind in kinds.items() if kind == "clock"]:
        return clocks[:1]
    labels = {event: label_of(event, kind) for event, kind in kinds.items()}
    cycles = [event for event, label in labels.items() if label.partition(":")[0] == CYCLES]
    return [event for event in cycles if labels[event] == CYCLES] or cycles


@dataclass(frozen=True)
class Ratio:
    """A column such as IPC: `factor` times the ratio of two events' periods."""

    name: str
    numerator: str
    denominator: str
    factor: int


# Each numerator gets the first of its ratios whose denominator was recorded.
_RATIOS = (
    (r"instructions", CYCLES, "IPC", 1),
    (r"stalled-cycles-(\w+)", CYCLES, r"\1 stall %", 100),
    (r"cache-misses", "cache-references", "cache miss %", 100),
    (r"branch-misses", "branches", "branch miss %", 100),
    (r"(.+-(?:load|store))-misses", r"\1s", r"\1 miss %", 100),
    (r"(.+)-misses", "instructions", r"\1 MPKI", 1000),
)


def ratios_among(labels: Collection[str]) -> list[Ratio]:
    ratios = []
    for label in labels:
        base, colon, levels = label.partition(":")
        candidates = (
            Ratio(found.expand(name), label, found.expand(denominator) + colon + levels, factor)
            for pattern, denominator, name, factor in _RATIOS
            if (found := re.fullmatch(pattern, base))
        )
        ratios += [ratio for ratio in candidates if ratio.denominator in labels][:1]
    return ratios
