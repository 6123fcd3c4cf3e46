"""States, slices, marks and the clock, in files packed by hand."""

import pytest

from tests.support.xentrace import (
    BLOCKED,
    IDLE,
    RUNNABLE,
    RUNNING,
    change,
    diagnostics,
    load,
    record,
    rows,
    window,
)


def states(trace, table="vcpu_states"):
    query = f"select domain, state, raw_ts, _raw_end, cpu from {table} order by domain, raw_ts"
    return [tuple(row.values()) for row in trace.sql(query).to_pylist()]


def slices(trace):
    query = "select track, name, raw_ts, _raw_end, domain from slices order by raw_ts"
    return [tuple(row.values()) for row in trace.sql(query).to_pylist()]


def test_states_follow_a_vcpu_onto_a_cpu_that_appears_late(tmp_path):
    trace = load(
        tmp_path,
        window(0, record(0x22001, 5), change(10, 1, 0, RUNNING, BLOCKED)),
        window(0, change(20, 1, 0, BLOCKED, RUNNABLE), record(0x22001, 90)),
        window(7, change(30, 1, 0, RUNNABLE, RUNNING), change(40, 1, 0, RUNNING, RUNNABLE)),
        window(0, change(100, 1, 0, RUNNABLE, RUNNING), change(110, 1, 0, RUNNING, BLOCKED)),
        window(0, record(0x22001, 120)),
    )
    assert states(trace) == [
        (1, "running", 30, 40, 7),
        (1, "runnable", 40, 100, 0),
        (1, "running", 100, 110, 0),
    ]
    assert states(trace, "_vcpu_edge_states") == [
        (1, "running", 5, 10, 0),
        (1, "blocked", 10, 20, None),
        (1, "runnable", 20, 30, 7),
        (1, "blocked", 110, 120, None),
    ]
    assert rows(trace, "_physical_cpus", "cpu", "raw_ts", "_raw_end") == [(0, 5, 120), (7, 30, 40)]


def test_a_loss_ends_what_is_known_and_names_who_runs_after_it(tmp_path):
    lost = record(0x1F001, 50, 7, 2, 20, 0)
    trace = load(
        tmp_path,
        window(0, change(10, 1, 0, RUNNABLE, RUNNING), lost, change(60, 2, 0, RUNNING, BLOCKED)),
        window(1, change(70, 1, 0, RUNNABLE, RUNNING)),
    )
    assert states(trace) == [
        (1, "running", 10, 20, 0),
        (1, "lost", 20, 70, None),
        (2, "running", 50, 60, 0),
    ]
    assert rows(trace, "losses", "raw_ts", "cpu", "count") == [(20, 0, 7)]
    assert rows(trace, "events", "name", "raw_ts")[1] == ("lost_records", 50)


@pytest.mark.parametrize(
    ("wake", "between"),
    [
        (33, [(1, "blocked", 20, 30, None)]),
        (17, [(1, "runnable", 20, 30, 0)]),
    ],
)
def test_a_wake_misplaced_by_skew_costs_no_running_time(tmp_path, wake, between):
    runs = [change(t, 1, 0, RUNNABLE, RUNNING) for t in (10, 30)]
    blocks = [change(t, 1, 0, RUNNING, BLOCKED) for t in (20, 40)]
    trace = load(
        tmp_path,
        window(0, runs[0], blocks[0], runs[1], blocks[1]),
        window(1, change(wake, 1, 0, BLOCKED, RUNNABLE)),
    )
    assert states(trace) == [(1, "running", 10, 20, 0), *between, (1, "running", 30, 40, 0)]
    assert "up to 3 cycles" in diagnostics(trace)["state_conflict"]["message"]


def test_a_migration_misplaced_by_skew_runs_on_one_cpu_at_a_time(tmp_path):
    trace = load(
        tmp_path,
        window(0, change(10, 1, 0, RUNNABLE, RUNNING), change(22, 1, 0, RUNNING, RUNNABLE)),
        window(1, change(20, 1, 0, RUNNABLE, RUNNING), change(30, 1, 0, RUNNING, BLOCKED)),
    )
    assert states(trace) == [(1, "running", 10, 20, 0), (1, "running", 20, 30, 1)]


def test_a_stale_start_is_not_counted_as_running(tmp_path):
    later = 1 << 40
    fresh = [change(later, 1, 0, RUNNABLE, RUNNING), change(later + 5, 1, 0, RUNNING, BLOCKED)]
    trace = load(
        tmp_path,
        window(0, change(10, 1, 0, RUNNABLE, RUNNING), record(0x22001, 20), *fresh),
        window(1, record(0x22001, later + 1)),
    )
    assert states(trace) == [
        (1, "running", 10, 20, 0),
        (1, "lost", 20, later, None),
        (1, "running", later, later + 5, 0),
    ]
    assert "stale_start" in diagnostics(trace)


def test_an_idle_cpu_is_no_stale_start(tmp_path):
    busy = [change(step << 32, IDLE, 1, RUNNABLE, RUNNING) for step in range(1, 20)]
    quiet = window(0, record(0x22001, 1 << 32), record(0x22001, 19 << 32))
    assert "stale_start" not in diagnostics(load(tmp_path, quiet, window(1, *busy)))


def test_untimed_records_inherit_their_own_cpus_time(tmp_path):
    untimed, padding = record(0x82010), record(0x1F002, None, 0x2001F003, 0, 8)
    trace = load(
        tmp_path,
        window(0, untimed, record(0x81001, 10), padding),
        window(1, record(0x81001, 5), record(0x81001, 15)),
        window(0, untimed),
    )
    assert rows(trace, "events", "cpu", "raw_ts") == [(0, None), (1, 5), (0, 10), (0, 10), (1, 15)]
    assert diagnostics(trace)["no_time_yet"]["count"] == 1


def test_an_exit_lasts_until_its_own_vcpu_is_entered(tmp_path):
    first = [change(10, 1, 0, RUNNABLE, RUNNING), record(0x81002, 20, 12, 0)]
    other = [change(40, 2, 0, RUNNABLE, RUNNING), record(0x81001, 45), record(0x81002, 46, 10, 0)]
    trace = load(
        tmp_path,
        window(0, *first, change(30, 1, 0, RUNNING, RUNNABLE), *other),
        window(1, change(50, 1, 0, RUNNABLE, RUNNING), record(0x81001, 60)),
    )
    assert slices(trace) == [
        ("d1v0 VM exits", "HLT", 20, 60, 1),
        ("d2v0 VM exits", "CPUID", 46, None, 2),
    ]


def test_without_scheduler_records_slices_go_on_the_cpus_tracks(tmp_path):
    exit_and_entry = record(0x81002, 20, 18, 0), record(0x82012, None, 29), record(0x81001, 25)
    trace = load(tmp_path, window(3, *exit_and_entry))
    assert sorted(slices(trace)) == [
        ("pCPU 3 VM exits", "VMCALL", 20, 25, None),
        ("pCPU 3 hypercalls", "sched_op", 20, None, None),
    ]
    assert "no domain or vCPU" in diagnostics(trace)["no_runstates"]["message"]


def test_calls_irqs_and_frequencies(tmp_path):
    wrapped = (1 << 32) + 9
    calls = record(0x20100D, 20, 13), record(0x20200E, 21, 1)
    host = record(0x802008, wrapped, 19, -6, 4), record(0x801001, wrapped, 800, 2400)
    trace = load(tmp_path, window(1, change(10, 0, 2, RUNNABLE, RUNNING), *calls, *host))
    assert slices(trace) == [
        ("d0v2 hypercalls", "multicall", 20, None, 0),
        ("d0v2 hypercalls", "multicall: mmu_update", 21, None, 0),
        ("pCPU 1 IRQ", "IRQ 19", wrapped - 15, wrapped - 5, None),
    ]
    assert rows(trace, "counters", "track", "value") == [("pCPU 1 frequency (MHz)", 2400.0)]


def test_scheduler_marks(tmp_path):
    given = [record(0x2800F, 10, 1, 0, 5, 30), record(0x28011, 11, 1, 0, 5, -1)]
    moved = [record(0x22004, 13, 0, 1, 0), record(0x22008, 14, 1, 0)]
    trace = load(tmp_path, window(4, *given, record(0x2800F, 12, IDLE, 4, 5, -1), *moved))
    marks = rows(trace, "_scheduler_marks", "raw_ts", "kind", "value", "scheduler")
    assert sorted(marks) == [
        (10, "slice", 30, None),
        (11, "slice", None, None),
        (14, "unboost", None, "credit"),
    ]


def test_arm_files_whose_times_are_all_zero_keep_their_records(tmp_path):
    changes = change(0, 1, 0, RUNNABLE, RUNNING), change(0, 1, 0, RUNNING, BLOCKED)
    trace = load(tmp_path, window(0, *changes))
    assert rows(trace, "events", "ts", "domain") == [(None, 1), (None, 1)]
    assert states(trace) == []
    assert diagnostics(trace).keys() == {"no_times"}
    trace.write(tmp_path / "out.pftrace")


def switches(hz):
    """Runs of 10 ms, and one so long that its `ran_ns` wraps."""
    runs, ns, records = [10**7] * 50 + [5 * 10**9] + [10**7] * 50, 0, []
    for ran in runs:
        ns += ran
        records.append(record(0x2800E, ns * hz // 10**9, 1, 0, ran))
    return window(0, *records)


@pytest.mark.parametrize(
    ("capture", "info", "options", "hz", "codes"),
    [
        (switches(3 * 10**9), None, {}, 3e9, {"rate_estimated"}),
        (switches(3 * 10**9), "cpu_mhz : 3000.001", {}, 3000001e3, set()),
        (switches(3 * 10**9), "cpu_mhz : 2000.000", {}, 2e9, {"rate_contradicted"}),
        (switches(3 * 10**9), "cpu_mhz : 2000.000", {"tsc_hz": 3e9}, 3e9, set()),
        (window(0, record(0x22001, 5)), None, {}, 2.4e9, {"rate_assumed"}),
    ],
    ids=["estimated", "stated", "contradicted", "given", "assumed"],
)
def test_where_the_rate_comes_from(tmp_path, capture, info, options, hz, codes):
    trace = load(tmp_path, capture, info=info, **options)
    [(ns_per_tick, error_ppm)] = rows(trace, "_stated_clocks", "ns_per_tick", "rate_error_ppm")
    assert 1e9 / ns_per_tick == pytest.approx(hz, rel=1e-9)
    assert (error_ppm is None) == ("rate_assumed" in codes)
    assert diagnostics(trace).keys() - {"no_runstates"} == codes
