"""What a profile can be ranked by: CPU time, or the periods of an event."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile.accounting import MachineTime, Profile
from tracekit.analysis.profile.budgets import SampledEvent, sampled_spans
from tracekit.analysis.profile.events import CYCLES
from tracekit.columns.arrow import is_in
from tracekit.columns.intervals import length
from tracekit.errors import UsageError


@dataclass(frozen=True)
class Measure:
    name: str
    # The column of a site that holds it.
    column: str
    is_time: bool

    def sites(self, profile: Profile) -> pa.Table:
        """Return the sites that have some of it, apart from idle ones."""
        sites = profile.sites
        if self != CPU_TIME:
            sites = sites.filter(is_in(sites["label"], self.name))
        return sites.filter(~pc.field("is_idle") & (pc.field(self.column) > 0))

    def covers(self, profile: Profile, machine: MachineTime) -> bool:
        if self == CPU_TIME:
            return machine.method is not None
        return any(
            (each.machine, each.label) == (machine.machine, self.name) for each in profile.events
        )

    def duration(self, profile: Profile) -> int:
        """Return for how long it was recorded, on the machine that did so longest."""
        if self == CPU_TIME:
            return max((each.dur for each in profile.machines if each.method), default=0)
        by_machine = defaultdict(list)
        for each in profile.events:
            if each.label == self.name:
                by_machine[each.machine].append(each)
        return max((length(sampled_spans(own)) for own in by_machine.values()), default=0)


CPU_TIME = Measure("CPU time", "cpu_ns", is_time=True)


def matching_events(profile: Profile, globs: Sequence[str]) -> list[SampledEvent]:
    """A glob matches an event's name, its label, or its label without the modes."""
    chosen = []
    for glob in globs:
        found = [
            each
            for each in profile.events
            if any(glob == name or fnmatchcase(name, glob) for name in _names_of(each))
        ]
        if not found:
            known = ", ".join(dict.fromkeys(each.label for each in profile.events)) or "none"
            raise UsageError(f"no sampled event matches {glob}; this trace has {known}")
        chosen += found
    return chosen


def _names_of(event: SampledEvent) -> list[str]:
    without_modes = [] if event.kind == "tracepoint" else [event.label.partition(":")[0]]
    return [event.event, event.label, *without_modes]


def choose_measures(profile: Profile, globs: Sequence[str] = ()) -> list[Measure]:
    """With no globs: CPU time and the counters, or tracepoints if there is nothing else."""
    measures = []
    if globs:
        events = matching_events(profile, globs)
    else:
        measures = [CPU_TIME] if any(machine.method for machine in profile.machines) else []
        events = [each for each in profile.events if each.kind == "counter"]
        events.sort(key=lambda each: not each.label.startswith(CYCLES))
        if not measures and not events:
            events = list(profile.events)
    measures += [Measure(each.label, "period", each.kind == "clock") for each in events]
    return list(dict.fromkeys(measures))
