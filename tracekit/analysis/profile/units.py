"""Counting the work that a profile's time was spent on: packets, bytes or exchanges."""

import pyarrow as pa

from tracekit.analysis.profile import problems
from tracekit.analysis.profile.accounting import Profile
from tracekit.analysis.profile.budgets import sampled_spans
from tracekit.columns.intervals import ALL_TIME, Window, union
from tracekit.errors import TracekitError
from tracekit.model.clocks import RelativeErrors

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
