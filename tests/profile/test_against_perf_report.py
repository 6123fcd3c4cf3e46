"""Counts, periods and totals beside `perf report`."""

import re
from collections import Counter
from pathlib import PurePosixPath

import pyarrow as pa
import pytest

from tests.support.environment import run_peer, shared
from tests.support.profiles import column_by, notes_of, profile_of, rows_by
from tracekit.analysis.profile.breakdown import rank
from tracekit.analysis.profile.measures import choose_measures
from tracekit.pipeline.load import load_trace

MACHINES = ["contended-credit/web", "quiet/dom0", "sample/hog", "tcp-http/web", "tcp-http/dom0"]
SEVERAL_EVENTS = ["armv7-3.4", "i686-3.4", "group-4.14", "hybrid", "lost-samples-4.4"]


def perf_report(path, *options):
    """Yield each row's cells, after the name of its event."""
    text = run_peer(
        "perf", "report", "-f", "-i", path, "--stdio", "-g", "none", "-t", "|", *options
    )
    for line in text.splitlines():
        if heading := re.match(r"# Samples: .* of events? '(.*)'", line):
            event = heading[1]
        elif line.strip() and not line.startswith("#"):
            yield event, *(cell.strip() for cell in line.split("|"))


def symbol_of(cell):
    return None if re.fullmatch(r"\[.\] (0x)?[0-9a-f]{8,}", cell) else cell[4:]


def module_of(module):
    return PurePosixPath(module).name if module else "[unknown]"


def recording(name, tmp_path):
    """Return our profile of one machine, and the arguments that give perf the same symbols."""
    capture_set, machine = name.split("/")
    folder, symfs = shared(f"captures/{capture_set}/captures/{machine}"), shared("captures/symfs")
    kallsyms = tmp_path / "kallsyms"
    kallsyms.write_bytes(pa.input_stream(next(folder.glob("kallsyms*"))).read())
    trace = load_trace([folder / "perf.data", kallsyms], {"symfs": symfs})
    return profile_of(trace), (folder / "perf.data", "--kallsyms", kallsyms, "--symfs", symfs)


def has_symbols_for_both(module):
    """perf looks for the rest under --symfs only, and for kernel modules in their files."""
    return (
        module == "[kernel.kallsyms]"
        or shared("captures/symfs/usr/local/bin").joinpath(module).exists()
    )


@pytest.mark.parametrize("name", MACHINES)
def test_counts_and_periods_by_symbol(name, tmp_path):
    profile, arguments = recording(name, tmp_path)
    expected, ours = Counter(), Counter()
    fields = ("--no-children", "-F", "sample,period,dso,sym")
    for event, samples, period, module, symbol in perf_report(*arguments, *fields):
        key = event, module, symbol_of(symbol) if has_symbols_for_both(module) else None
        expected.update({(*key, "samples"): int(samples), (*key, "period"): int(period)})
    for row in rows_by(profile, "module", "symbol"):
        module = module_of(row["module"])
        key = row["event"], module, row["symbol"] if has_symbols_for_both(module) else None
        ours.update({(*key, column): row[column] for column in ("samples", "period")})
    assert +ours == expected
    assert any(symbol in ("hot_a", "xen_hypercall_pv") for _, _, symbol, _ in expected)


@pytest.mark.parametrize("name", ["tcp-http/web", "sample/hog"])
def test_totals_equal_perfs_children(name, tmp_path):
    profile, arguments = recording(name, tmp_path)
    rows = rows_by(profile, "module", "symbol")
    whole = Counter()
    for row in rows:
        whole[row["event"]] += row["period"]
    ours = {
        (row["event"], row["symbol"]): 100 * row["total_period"] / whole[row["event"]]
        for row in rows
        if row["symbol"] and has_symbols_for_both(module_of(row["module"]))
    }
    expected = {
        (event, symbol_of(symbol)): float(total.rstrip("%"))
        for event, total, _, module, symbol in perf_report(
            *arguments, "--children", "-s", "dso,sym"
        )
        if symbol_of(symbol) and has_symbols_for_both(module)
    }
    assert ours == pytest.approx(expected, abs=0.006)
    assert any(row["total_samples"] > row["samples"] > 0 for row in rows)


@pytest.mark.parametrize("name", SEVERAL_EVENTS)
def test_several_events_by_thread(name):
    path = shared(f"corpus/perf/{name}.data")
    fields = ("--no-group", "--no-children", "-F", "sample,period,comm", "-w", "20,20,40")
    expected = {
        (event, None if re.fullmatch(r":-?\d+", comm) else comm): (int(samples), int(period))
        for event, samples, period, comm in perf_report(path, *fields)
    }
    rows = rows_by(profile_of(load_trace([path], {})), "thread")
    assert {(r["event"], r["thread"]): (r["samples"], r["period"]) for r in rows} == expected


def test_ratios_are_those_of_perfs_periods():
    path = shared("corpus/perf/armv7-3.4.data")
    periods = {
        event: int(period)
        for event, period, comm in perf_report(path, "--no-children", "-F", "period,comm")
        if comm == "perf"
    }
    profile = profile_of(load_trace([path], {}))
    ranking = rank(profile, ["thread"], choose_measures(profile))
    shown = {ratio.name: ranking.entries["perf",].ratio(ratio) for ratio in ranking.ratios}
    assert shown == pytest.approx(
        {
            "IPC": periods["instructions"] / periods["cycles"],
            "cache miss %": 100 * periods["cache-misses"] / periods["cache-references"],
            "branch miss %": 100 * periods["branch-misses"] / periods["branches"],
        }
    )
    rows = {row["event"]: row for row in rows_by(profile, "thread") if row["thread"] == "perf"}
    assert rows["instructions"]["ratio"] == pytest.approx(shown["IPC"])
    assert (rows["instructions"]["ratio_to"], rows["cycles"]["ratio"]) == ("cycles", None)
    assert notes_of(profile) == {"only_cycles"}


def test_the_guest_samples_of_a_kvm_host_are_kept():
    profile = profile_of(load_trace([shared("corpus/perf/kvm-guest-4.13.data")], {}))
    samples = column_by(profile, "samples", "mode")
    assert (samples["guest_user"], sum(samples.values())) == (2, 3392)
    assert column_by(profile, "samples", "layer")["KVM"] == 1932 + 22
