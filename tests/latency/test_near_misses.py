"""What only looks like a cause, and causes that no recording shows. All states are constructed."""

import pytest

from tests.latency.staging import Stage, time_by
from tracekit.analysis.latency.evidence import gather
from tracekit.analysis.latency.verdicts import judge
from tracekit.analysis.latency.waits import described

MS = 1000


def state(stage, tid, name, start, end, comm="app", pid=1, cpu=0, **columns):
    columns |= {"tid": tid, "pid": pid, "comm": comm, "state": name, "cpu": cpu}
    stage.add("thread_states", "far/perf", start, end, **columns)


def wakes(stage, tid, time, waker, context="thread", **columns):
    state(
        stage, tid, "runnable", time, time + 10, waker_tid=waker, _waker_context=context, **columns
    )


def sleepy_server(waker, context="thread", sleep="sleeping"):
    """Thread 7 reads a request at 0, sleeps from 1 ms to 50, and replies at 51."""
    stage = Stage()
    stage.exchange(("far/socket", 0, 0, 7), ("far/socket", 51 * MS, 0, 7))
    state(stage, 7, "running", -MS, MS)
    state(stage, 7, sleep, MS, 50 * MS)
    wakes(stage, 7, 50 * MS, waker, context)
    state(stage, 7, "running", 50 * MS + 10, 60 * MS)
    return stage


def longest(stage, *columns, exchange=1):
    totals = time_by(stage.derive(), "kind", *columns, exchange=exchange)
    return max(totals, key=totals.get)


@pytest.mark.parametrize(
    ("context", "comm", "pid", "expected"),
    [
        ("thread", "app", 1, ("lock", "app")),
        ("hardirq", "app", 1, ("thread_blocked", None)),
        ("thread", "kworker/0:1", 2, ("thread_blocked", None)),
        ("thread", "php-fpm", 2, ("other_process", "php-fpm")),
    ],
)
def test_who_ended_a_sleep_says_what_it_was_for(context, comm, pid, expected):
    stage = sleepy_server(8, context)
    state(stage, 8, "running", -MS, 60 * MS, comm, pid, cpu=1)
    assert longest(stage, "_holder") == expected


def test_waiting_for_ones_own_helper_is_no_lock():
    stage = sleepy_server(8)
    wakes(stage, 8, 900, 7, cpu=1)
    state(stage, 8, "running", 910, 60 * MS, cpu=1)
    assert longest(stage, "tid") == ("running", 8)


def test_a_holder_that_waits_for_a_cpu_passes_the_blame_on():
    stage = sleepy_server(8)
    state(stage, 8, "runnable", 0, 49 * MS, cpu=1)
    state(stage, 8, "running", 49 * MS, 60 * MS, cpu=1)
    state(stage, 9, "running", 0, 49 * MS, "make", 2, cpu=1)
    assert longest(stage, "_holder") == ("thread_runnable", "make")


@pytest.mark.parametrize(
    ("waker", "io", "expected"),
    [
        ("jbd2/sda1-8", None, ("disk", "inferred", "sda1")),
        ("other", None, ("thread_blocked", "uninterruptible", None)),
        ("kworker/0:1", (2, 49.9), ("disk", None, "8:0")),
        ("kworker/0:1", (2, 3), ("thread_blocked", "uninterruptible", None)),
    ],
)
def test_an_uninterruptible_sleep_is_the_disks_only_on_evidence(waker, io, expected):
    stage = sleepy_server(8, sleep="uninterruptible")
    state(stage, 8, "running", 49 * MS, 60 * MS, waker, 2, cpu=1)
    if io:
        stage.add("_block_requests", "far/perf", io[0] * MS, io[1] * MS, device="8:0")
    assert longest(stage, "reason", "_holder") == expected


@pytest.mark.parametrize(
    ("runs", "holder_then", "is_throttled"),
    [
        ([20] * 8, "runnable", True),
        ([20] * 8, "sleeping", False),
        ([20] * 8, None, True),
        ([5, 30, 10, 45, 3, 25, 50, 8], None, False),
    ],
    ids=[
        "freed CPU is used",
        "periodic neighbour",
        "idle CPU",
        "guest's idle vCPU is kept waiting",
    ],
)
def test_waits_that_end_on_a_grid_are_throttling_only_with_a_steady_quota(
    runs, holder_then, is_throttled
):
    stage = Stage()
    for period, ran in enumerate(runs):
        start = period * 100 * MS
        state(stage, 7, "running", start, start + ran * MS)
        state(stage, 7, "sleeping", start + ran * MS, start + 60 * MS)
        state(stage, 7, "runnable", start + 60 * MS, start + 100 * MS, waker_tid=0)
        if holder_then:
            state(stage, 9, "running", start + 59 * MS, start + 100 * MS, "job", 2)
            state(stage, 9, holder_then, start + 100 * MS, start + 101 * MS, "job", 2, cpu=1)
    rows = [row for row in stage.derive().rows("_throttles") if row["tid"] == 7]
    assert [row["period_ns"] for row in rows] == [100_000_000] * 8 * is_throttled


def call(stage, start, end, dst):
    stage.exchange(("far/eth0", start), ("far/eth0", end), dst=dst)
    stage.rows["exchanges"][-1]["src"] = "192.0.2.10"


def test_of_parallel_calls_the_last_to_end_is_waited_for():
    stage = Stage()
    stage.exchange(("far/eth0", 0), ("far/eth0", 50 * MS))
    call(stage, MS, 10 * MS, "192.0.2.20")
    call(stage, 2 * MS, 45 * MS, "192.0.2.21")
    call(stage, 3 * MS, 20 * MS, "192.0.2.22")
    assert time_by(stage.derive(), "_holder", exchange=1) == {
        (None,): 6 * MS,
        ("192.0.2.20:80",): MS,
        ("192.0.2.21:80",): 43 * MS,
    }


def test_a_background_jobs_calls_have_no_parent():
    """The server is busy for a third of the time, and so a third of the calls lie in a request."""
    stage = Stage()
    for start in range(0, 300 * MS, 30 * MS):
        stage.exchange(("far/eth0", start), ("far/eth0", start + 10 * MS))
        for offset in (2, 12, 22):
            call(stage, start + offset * MS, start + (offset + 5) * MS, "192.0.2.20")
    assert {row["parent"] for row in stage.derive().rows("exchanges")} == {None}


def test_on_a_server_that_is_never_idle_unrelated_calls_have_no_caller():
    stage = Stage()
    for start in range(0, 900 * MS, 10 * MS):
        stage.exchange(("far/eth0", start), ("far/eth0", start + 40 * MS))
        call(stage, start + 7 * MS, start + 8 * MS, "192.0.2.20")
    assert not stage.derive().has_rows("_calls")


def test_on_a_server_that_is_never_idle_calls_that_fill_their_requests_have_one():
    stage = Stage()
    for start in range(0, 900 * MS, 10 * MS):
        stage.exchange(("far/eth0", start), ("far/eth0", start + 40 * MS))
        call(stage, start + MS, start + 39 * MS, "192.0.2.20")
    calls = stage.derive().rows("exchanges")[1::2]
    assert [row["parent"] for row in calls] == [row["exchange"] - 1 for row in calls]


@pytest.mark.parametrize(("waker", "cause"), [(0, "unknown"), (5, "cpu_contention")])
def test_one_wait_beside_an_idle_cpu_is_no_contention(waker, cause):
    """Only the idle task's wake-up shows that all of the CPU's threads were recorded."""
    stage = Stage()
    stage.exchange(("far/socket", 0, 0, 7), ("far/socket", 51 * MS, 0, 7))
    state(stage, 7, "runnable", 0, 50 * MS, waker_tid=waker)
    assert described(stage.derive().rows("waits")[0]).cause == cause


@pytest.mark.parametrize(("connections", "waited"), [(2, 48 * MS), (3, 0)])
def test_a_request_waits_for_a_connection_only_if_all_are_in_use(connections, waited):
    """Two slow calls are in flight while the third request pauses. Earlier there were more."""
    stage = Stage()
    for start, end in (0, 51), (0.1, 52), (2, 54):
        stage.exchange(("far/eth0", start * MS), ("far/eth0", end * MS))
    for start, end in (0.05, 50), (0.2, 51.5), (52.5, 53.5):
        call(stage, start * MS, end * MS, "192.0.2.20")
    for number in range(connections):
        stage.exchange(("far/eth0", -900 * MS + number), ("far/eth0", -898 * MS + number))
        call(stage, -899.9 * MS + number, -898.1 * MS + number, "192.0.2.20")
    totals = time_by(stage.derive(), "kind", "reason", exchange=3)
    assert totals.get(("backend", "inferred"), 0) == waited


@pytest.mark.parametrize(
    ("start", "end", "pid", "kind"),
    [
        (2, 49, 1, "disk"),
        (-9, 49, 1, "thread_blocked"),
        (2, 35, 1, "thread_blocked"),
        (2, 49, 2, "thread_blocked"),
    ],
    ids=["its helper", "began before the request", "ended long before", "another process"],
)
def test_an_event_loops_request_waits_for_the_disk_in_a_helper(start, end, pid, kind):
    stage = sleepy_server(0, "hardirq")
    stage.exchange(("far/socket", 500, 0, 7), ("far/socket", 600, 0, 7))
    state(stage, 8, "uninterruptible", start * MS, end * MS, "helper", pid, cpu=1)
    stage.add("_block_requests", "far/perf", start * MS, end * MS, device="8:0")
    assert longest(stage) == (kind,)


def test_threads_that_queue_behind_each_other_on_the_only_machine():
    stage = Stage()
    stage.rows["machines"], stage.rows["_domains"] = [{"machine": "far"}], []
    for table in "sources", "packets", "points":
        stage.rows[table] = [row for row in stage.rows[table] if row["machine"] == "far"]
    stage.rows["clocks"] = [row for row in stage.rows["clocks"] if row["source"].startswith("far")]
    del stage.rows["_physical_cpus"]
    stage.exchange(("far/socket", 0, 0, 7), ("far/socket", 51 * MS, 0, 7))
    state(stage, 7, "runnable", 0, 50 * MS)
    state(stage, 8, "running", 0, 50 * MS)
    found = stage.findings()["thread_wait"]
    assert found["_cause"] == "app was ready to run, but queued behind its own threads."
    assert found["advice"] == "Give app more CPUs, or fewer threads."


@pytest.mark.parametrize(("holder", "is_found"), [("app", False), ("make", True)])
def test_a_tick_behind_the_service_itself_is_no_finding(holder, is_found):
    stage = Stage()
    stage.exchange(("far/socket", 0, 0, 7), ("far/socket", 5 * MS, 0, 7))
    stage.exchange(("far/socket", 10 * MS, 0, 7), ("far/socket", 200 * MS, 0, 7))
    state(stage, 7, "runnable", 0, 4 * MS)
    state(stage, 8, "running", 0, 4 * MS, holder)
    state(stage, 7, "running", 4 * MS, 300 * MS)
    assert ("thread_wait" in stage.findings()) == is_found


def test_a_backends_short_waits_for_a_cpu_are_no_verdict_if_its_clients_are_well():
    stage = Stage()
    for number in range(20):
        start, waited = number * 100 * MS, 3 * MS * (number == 9)
        stage.exchange(("far/eth0", start), ("far/eth0", start + 5 * MS + waited))
        stage.exchange(
            ("far/socket", start + MS, 0, 7),
            ("far/socket", start + 1100 + waited, 0, 7),
            dst="192.0.2.20",
        )
        stage.rows["exchanges"][-1]["src"] = "192.0.2.10"
        state(stage, 7, "running", start + MS + waited, start + 1100 + waited)
    state(stage, 7, "runnable", 901 * MS, 904 * MS)
    state(stage, 8, "running", 901 * MS, 904 * MS, "make", 2)
    tables = stage.derive()
    verdicts = judge(gather(tables, tables, None).evidence)
    assert [each.cause for each in verdicts] == ["healthy", "healthy"]
