"""The tables of `tracekit profile` that say where CPU time and events went."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile.accounting import UNATTRIBUTED, Profile
from tracekit.analysis.profile.breakdown import Entry, Ranking
from tracekit.analysis.profile.hosts import Host
from tracekit.analysis.profile.measures import Measure
from tracekit.analysis.profile.off_cpu import OFF_CPU
from tracekit.cli.terminal import print_table, styled
from tracekit.model.frames import fitted
from tracekit.text import (
    Figure,
    format_count,
    format_duration,
    format_quantity,
    format_share,
    printable,
)

# The table of layers has a column for at most this many machines, to fit 100 characters.
_LAYER_MACHINES = 6
_BAR_CELLS = 12
_TOTALS = ("total_before", "total_after")


@dataclass(frozen=True)
class Work:
    """How many packets, bytes or exchanges the costs are divided by."""

    unit: str
    count: int


@dataclass(frozen=True)
class Section:
    """A table with its title and footnotes."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    footnotes: Sequence[str] = ()

    def cut(self, top: int | None, flag: str) -> "Section":
        """Keep the first rows, and say which flag shows the others."""
        if top is None or len(self.rows) <= top:
            return self
        rest = f"{len(self.rows) - top:,} more: {flag}"
        return replace(self, rows=self.rows[:top], footnotes=[rest, *self.footnotes])


def print_sections(sections: Sequence[Section]) -> None:
    """Print each section, without the columns that are blank in every row."""
    for number, section in enumerate(sections):
        print("\n" * (number > 0) + styled(printable(section.title), "bold"))
        filled = [
            index
            for index in range(len(section.header))
            if any(row[index] is not None for row in section.rows)
        ]
        if filled:
            rows = [[row[index] for index in filled] for row in section.rows]
            print_table([section.header[index] for index in filled], rows, indent="  ")
        for footnote in section.footnotes if filled else ["none"]:
            print(f"  {styled(printable(footnote), 'dim')}")


def duration(ns: float | None) -> Figure | None:
    return None if ns is None else format_duration(ns)


def amount(value: float, is_time: bool) -> Figure:
    if not is_time:
        return format_quantity(value)
    return Figure(f"{value:.2g} ns") if 0 < abs(value) < 10 else format_duration(value)


def per_unit(value: float | None, work: Work | None, is_time: bool = True) -> Figure | None:
    return None if work is None or value is None else amount(value / work.count, is_time)


def per_unit_heading(work: Work | None) -> str:
    return f"per {work.unit}" if work else ""


def bar(part: float | None, whole: float) -> str | None:
    return "\N{FULL BLOCK}" * round(_BAR_CELLS * part / whole) if part and whole else None


def machines(profile: Profile, work: Work | None) -> Section:
    longest = max((each.dur for each in profile.machines), default=0)
    title = f"CPU time over {format_duration(longest)}"
    title += f", for {work.count:,} {work.unit}s" if work else ""
    header = ["machine", "domain", "vCPUs", "CPU time", "share", "", per_unit_heading(work)]
    rows = [
        [
            each.machine,
            each.domain,
            each.vcpus,
            duration(each.cpu_ns),
            format_share(each.cpu_ns, profile.cpu_ns),
            bar(each.cpu_ns, profile.cpu_ns),
            per_unit(each.cpu_ns, work),
            duration(profile.helpers_ns.get(each.machine) or None),
            duration(each.unattributed_ns if profile.events else None),
            *map(duration, (each.steal_ns, each.idle_ns, each.lost_ns or None)),
        ]
        for each in profile.machines
        if each.method
    ]
    footnotes = [_host_line(profile, host) for host in profile.hosts]
    sampled = {each.machine for each in profile.events}
    if unsampled := [each.machine for each in profile.machines if each.machine not in sampled]:
        footnotes.append(f"No perf.data divides the time of {', '.join(unsampled)}")
    header += ["QEMU, vhost", "unattributed", "steal", "idle", "lost"]
    return Section(title, header, rows, footnotes)


def _host_line(profile: Profile, host: Host) -> str:
    own = [each for each in profile.machines if host.name in (each.host, each.machine)]
    busy, capacity = sum(each.cpu_ns or 0 for each in own), host.cpus * host.dur
    rest = "idle or lost" if any(each.lost_ns for each in own) else "idle"
    share = format_share(busy, capacity) or "never"
    return (
        f"The {host.cpus} physical CPU(s) of {host.name} were {share} "
        f"busy, and {rest} for {format_duration(max(capacity - busy, 0))}"
    )


def layers(ranking: Ranking, work: Work | None) -> Section:
    """Lay out a ranking by layer and machine, with the machines side by side."""
    [measure] = ranking.measures
    by_layer: dict[str | None, Counter[str]] = defaultdict(Counter)
    by_machine: Counter[str] = Counter()
    for (layer, machine), entry in ranking.entries.items():
        by_layer[layer][machine] += entry.own[measure.name]
        by_machine[machine] += entry.own[measure.name]
    shown = [name for name, _ in by_machine.most_common(_LAYER_MACHINES) if len(by_machine) > 1]
    whole = by_machine.total()
    rows = [
        [
            layer or "[unknown]",
            amount(own.total(), measure.is_time),
            format_share(own.total(), whole),
            bar(own.total(), whole),
            per_unit(own.total(), work, measure.is_time),
            *(amount(own[name], measure.is_time) if own[name] else None for name in shown),
        ]
        for layer, own in sorted(by_layer.items(), key=lambda item: -item[1].total())
        if own.total()
    ]
    header = ["layer", measure.name, "share", "", per_unit_heading(work), *shown]
    return Section("By layer", header, rows)


def ranked(ranking: Ranking, work: Work | None, top: int) -> Section:
    first, *others = ranking.measures
    has_total = any(entry.total != entry.own[first.name] for entry in ranking.entries.values())
    shown = list(islice(ranking.entries.items(), top))
    rows = [
        [
            *_figures(ranking, entry, work, has_total),
            *_names(dict(zip(ranking.keys, key, strict=True))),
        ]
        for key, entry in shown
    ]
    header = [first.name, "self" if has_total else "share", "total", per_unit_heading(work)]
    header += [
        "waits" if first.name == OFF_CPU else "samples",
        *(measure.name for measure in others),
    ]
    header += [*(ratio.name for ratio in ranking.ratios), *ranking.keys]
    footnotes = []
    if len(ranking.entries) > top:
        footnotes.append(f"{len(ranking.entries) - top:,} more: --top N")
    if len(ranking.entries) > 1 and (others or first.column == "period"):
        footnotes.append(_whole_line(ranking))
    if +ranking.idle:
        footnotes.append(f"Not counted, of the idle task: {_amounts(ranking, +ranking.idle)}")
    if "symbol" in ranking.keys:
        module, symbol = map(ranking.keys.index, ("module", "symbol"))
        footnotes += dict.fromkeys(
            f"Unresolved: {key[module]}, build id {entry.build_id or 'not recorded'}"
            for key, entry in shown
            if key[symbol] is None and key[module]
        )
    return Section(f"By {_listed(ranking.keys)}", header, rows, footnotes)


def _figures(ranking: Ranking, entry: Entry, work: Work | None, has_total: bool) -> list[object]:
    first, *others = ranking.measures
    own, whole = entry.own, ranking.whole.own
    ratios = [entry.ratio(ratio) for ratio in ranking.ratios]
    return [
        amount(own[first.name], first.is_time),
        format_share(own[first.name], whole[first.name]),
        format_share(entry.total, whole[first.name]) if has_total else None,
        per_unit(own[first.name], work, first.is_time),
        format_count(entry.samples) if entry.samples else None,
        *(
            per_unit(own[each.name], work, each.is_time)
            or format_share(own[each.name], whole[each.name])
            for each in others
        ),
        *(None if ratio is None else Figure(f"{ratio:.2f}") for ratio in ratios),
    ]


def _whole_line(ranking: Ranking) -> str:
    whole = ranking.whole
    parts = [_amounts(ranking, whole.own)]
    ratios = {ratio.name: whole.ratio(ratio) for ratio in ranking.ratios}
    parts += [f"{name} {value:.2f}" for name, value in ratios.items() if value is not None]
    return f"In all: {', '.join(parts)}"


def _amounts(ranking: Ranking, by_measure: Mapping[str, int]) -> str:
    listed = (each for each in ranking.measures if each.name in by_measure)
    return ", ".join(f"{amount(by_measure[m.name], m.is_time)} {m.name}" for m in listed)


def _names(keys: Mapping[str, Any]) -> list[object]:
    """Beside a symbol, a module needs no folder, and `UNATTRIBUTED` is said once."""
    names = {key: "[unknown]" if name in (None, "") else name for key, name in keys.items()}
    if "symbol" in keys:
        names["symbol"] = fitted(keys["symbol"] or "[unresolved]")
        names["module"] = PurePosixPath(names["module"]).name
    last = [key for key in keys if key != "machine"][-1:]
    return [None if n == UNATTRIBUTED and [key] != last else n for key, n in names.items()]


def _listed(keys: Sequence[str]) -> str:
    implied = {"module": "symbol", "thread": "tid"}
    *others, last = [key for key in keys if implied.get(key) not in keys]
    return f"{', '.join(others)} and {last}" if others else last


def changes(
    rows: pa.Table,
    keys: Sequence[str],
    measure: Measure,
    unit: str | None,
    top: int,
    has_totals: bool,
) -> list[Section]:
    """Lay out a comparison: what grew, what shrank, and the largest changes that may be chance."""
    before, after, total_before, total_after = (
        pc.sum(rows[name]).as_py() or 0 for name in ("before", "after", *_TOTALS)
    )
    shown = ["change", "noise", "before", "after", *(_TOTALS if has_totals else ())]

    def section(title: str, kept: pc.Expression, limit: int) -> Section:
        own = rows.filter(kept)
        own = own.take(pc.array_sort_indices(pc.abs(own["change"]), "descending"))
        cells = [_change(row, shown, keys, measure) for row in own.slice(0, limit).to_pylist()]
        rest = [f"{len(own) - limit:,} more: --top N"] if len(own) > limit else []
        return Section(title, [*(name.replace("_", " ") for name in shown), *keys], cells, rest)

    def pair(*values: float) -> str:
        return "{} before, {} after".format(*(amount(each, measure.is_time) for each in values))

    summary = f"{measure.name} per {unit or 'second'}: {pair(before, after)}"
    summary += f"; in total: {pair(total_before, total_after)}" if has_totals else ""
    is_real, change = pc.field("significant"), pc.field("change")
    same_total = is_real & ~pc.field("total_significant") & pc.scalar(has_totals)
    diluted = section("The same in total, in a run of another length", same_total, top)
    return [
        section(f"Grew ({summary})", is_real & ~same_total & (change > 0), top),
        section("Shrank", is_real & ~same_total & (change < 0), top),
        *([diluted] if diluted.rows else []),
        section("Within sampling noise", ~is_real, max(top // 3, 1)),
    ]


def _change(
    row: Mapping[str, Any], shown: Sequence[str], keys: Sequence[str], measure: Measure
) -> list[object]:
    change, noise, *amounts = (amount(abs(row[name]), measure.is_time) for name in shown)
    sign = "-" if row["change"] < 0 else "+"
    names = _names({key: row[key] for key in keys})
    return [Figure(sign + change), Figure(f"±{noise}"), *amounts, *names]
