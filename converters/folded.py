"""Folded stacks, for flamegraph.pl, inferno and speedscope: a call path and its weight a line."""

import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile import problems
from tracekit.analysis.profile.accounting import build_profile, require_content
from tracekit.analysis.profile.measures import choose_measures
from tracekit.analysis.profile.off_cpu import build_off_cpu_profile
from tracekit.analysis.profile.paths import CallPaths
from tracekit.columns.arrow import contiguous
from tracekit.model.tables import Tables
from tracekit.model.writing import Output, WriteOptions

# The format has no escapes. These would end a frame or a line, or make a line a comment or blank.
_UNSAFE = r"[;\p{Cc}\p{Zl}\p{Zp}]|^[#\s]|^$"


def write(tables: Tables, output: Output, options: WriteOptions) -> None:
    """The weight is what `tracekit profile` ranks by: CPU time in ns, or else a period."""
    profile = build_off_cpu_profile(tables) if options.off_cpu else build_profile(tables)
    require_content(profile)
    measure = choose_measures(profile)[0]
    for entry in profile.log:
        output.report(entry.problem, entry.count, **entry.details)
    for each in profile.machines:
        if not measure.covers(profile, each):
            output.report(problems.NOT_DRAWN, machine=each.machine, measure=measure.name)
    found = CallPaths(profile, measure.sites(profile))
    names = pc.replace_substring_regex(contiguous(found.frames["name"]), _UNSAFE, "_")
    weights = pa.array(found.totals(measure.column)).cast(pa.string())
    for part, paths in found.parts():
        stacks = pc.binary_join(
            pa.ListArray.from_arrays(paths.offsets, names.take(paths.values)), ";"
        )
        lines = pc.binary_join_element_wise(stacks, " ", weights[part], "\n", "")
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")
        output.write(memoryview(text[0].as_buffer()))
