"""What a profile is ranked by (CPU time, or an event), and the work that `--per` divides it by."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile import problems
from tracekit.analysis.profile.accounting import MachineTime, Profile
from tracekit.analysis.profile.attribution import SampledEvent, sampled_spans
from tracekit.analysis.profile.events import CYCLES
from tracekit.columns.arrow import is_in
from tracekit.columns.intervals import ALL_TIME, Window, length, union
from tracekit.errors import TracekitError, UsageError
from tracekit.model.clocks import RelativeErrors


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
    """Return the events that a glob matches: by name, by label, or by label without the modes."""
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
    """Return the measures that `globs` name. The default is CPU time and the hardware counters.

    Tracepoints are the default only if there is nothing else.
    """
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


# A journey is one packet, however many points saw it and however offload cut it up.
_UNITS = {
    "packet": "select ts, 1 as amount from journeys",
    "byte": """
        select journeys.ts, max(payload) as amount from journeys join (
            select journey, sum(coalesce(inner_payload_len, payload_len)) as payload
            from sightings join packets using (source, frame) group by journey, point
        ) using (journey) group by journey, journeys.ts""",
    "exchange": "select ts, 1 as amount from exchanges where dur is not null",
}


def count_units(profile: Profile, unit: str) -> int:
    """Count those that began while the profile was recorded: a pcap often lasts longer."""
    starts, ends = zip(*_profiled_spans(profile), strict=True)
    count = profile.tables.sql(
        f"""select sum(amount)::bigint from ({_UNITS[unit]}) units
        asof join profiled on units.ts >= profiled.first_ts where units.ts <= profiled.last_ts""",
        profiled=pa.table({"first_ts": starts, "last_ts": ends}),
    )[0][0].as_py()
    if not count:
        raise TracekitError(
            f"--per {unit} found no {unit} in the profiled time; add a pcap that was recorded "
            "with it, and leave out --no-correlate"
        )
    return int(count)


def _profiled_spans(profile: Profile) -> list[Window]:
    hosted = {machine.machine for machine in profile.machines if machine.host}
    others = [each for each in profile.events if each.machine not in hosted]
    spans = union([*sampled_spans(others), *(s for host in profile.hosts for s in host.spans)])
    profiled = {each.source for each in others}.union(*(host.sources for host in profile.hosts))
    clocks = profile.tables.rows("clocks")
    errors = RelativeErrors(clocks)
    captured = [row["clock"] for row in clocks if profile.tables.has_rows("packets", row["source"])]
    if spans and any(errors.tied(one, other) for one in profiled for other in captured or profiled):
        return spans
    profile.log.report(problems.UNITS_UNALIGNED)
    return [ALL_TIME]
