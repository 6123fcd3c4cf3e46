"""What only looks like a cause, and causes that no recording shows. All states are constructed."""

import pytest

from tests.latency.staging import Stage, time_by
from tracekit.analysis.latency.causes import cause_of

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
    assert cause_of(stage.derive().rows("waits")[0]).cause == cause
