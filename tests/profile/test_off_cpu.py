"""Time off the CPU, callers and containers, held to what the recorded programs did."""

import csv
import gzip
import json

import pytest

import tracekit
from tests.support import perf_files as perf
from tests.support.command import run_tracekit
from tests.support.environment import SAMPLES, unpacked
from tests.support.perf_tables import tuples
from tracekit.converters.pprof.schema import ProfileMessage

# The server sleeps eight times for 25 ms. A timer is never early.
SLEEP_NS = pytest.approx(8 * 25_500_000, abs=8 * 500_000)


def server(name="switches"):
    return unpacked("one-server") / name


def rows(*arguments):
    return json.loads(run_tracekit("profile", *arguments, "--format", "json").stdout)


def test_sleep_is_charged_to_its_stack():
    found = {r["symbol"]: r for r in rows(server(), "--off-cpu", "--event", "sleeping")}
    assert found["do_nanosleep"]["period"] == found["wait_for_quota"]["total_period"] == SLEEP_NS
    assert found["do_nanosleep"]["samples"] == 8
    assert not {"schedule", "__schedule", "[runnable]"} & set(found)
    screen = run_tracekit("profile", server(), "--off-cpu").stdout
    assert "do_nanosleep < nanosleep() < wait_for_quota < handle" in screen


def test_every_wait_is_counted_once():
    states = tuples(
        tracekit.load(server()),
        "select state, sum(dur) from thread_states where state != 'running' group by all",
    )
    found = rows(server(), "--off-cpu", "--by", "process")
    assert {row["event"]: row["period"] for row in found} == dict(states)


def test_a_window_inside_a_sleep_keeps_its_stack():
    [(start,)] = tuples(
        tracekit.load(server()),
        """select min(ts) - (select min(_first_ts) from sources) from thread_states
        where state = 'sleeping' and dur between 25e6 and 26e6""",
    )
    window = ["--start", f"{start + 5_000_000}ns", "--end", f"{start + 15_000_000}ns"]
    [row] = (row for row in rows(server(), "--off-cpu", *window) if row["period"])
    assert (row["symbol"], row["period"]) == ("do_nanosleep", 10_000_000)


def test_fsync_is_the_applications_wait_in_the_kernel():
    folder = unpacked("root-causes") / "disk"
    with (folder / "truth/requests.csv").open() as file:
        injected = sum(int(row["injected_ns"]) for row in csv.DictReader(file))
    found = rows(folder / "captures", "--off-cpu", "--by", "process", "--event", "uninterruptible")
    assert found[0]["process"] == "gunicorn"
    assert found[0]["period"] == pytest.approx(injected, rel=0.05)


def test_files_hold_the_same_time(tmp_path):
    for name in ("a.folded", "a.pb.gz", "a.html"):
        run_tracekit("profile", server(), "--off-cpu", "-o", tmp_path / name)
    weights = dict(line.rsplit(" ", 1) for line in (tmp_path / "a.folded").read_text().splitlines())
    [slept] = (path for path in weights if path.endswith(";do_nanosleep"))
    assert slept.startswith("app;server;")
    assert ";handle;wait_for_quota;" in slept
    assert int(weights[slept]) == SLEEP_NS
    pprof = ProfileMessage.FromString(gzip.decompress((tmp_path / "a.pb.gz").read_bytes()))
    assert pprof.string_table[pprof.default_sample_type] == "off-cpu"
    assert sum(sample.value[0] for sample in pprof.sample) == sum(map(int, weights.values()))
    on_cpu, off_cpu = (tmp_path / "a.html").read_text().split('<section id="off-cpu">')
    assert ">resize_image<" in on_cpu
    assert ">wait_for_quota<" in off_cpu


def test_what_is_missing_is_named():
    assert (
        "--switch-events"
        in run_tracekit("profile", server("samples"), "--off-cpu", status=1).stderr
    )
    assert "call-graph=fp" in run_tracekit("profile", SAMPLES / "web", "--off-cpu").stderr
    assert "--all-cgroups" in run_tracekit("profile", server(), "--by", "container").stderr
    refused = run_tracekit("profile", server(), "--off-cpu", "--show", "vcpus", status=2)
    assert "leave out --off-cpu" in refused.stderr


def test_callers_divide_a_function_as_the_program_does():
    """Of 120 million rounds of `mix`, the server asks for 96 million in `resize_image`."""
    tree = rows(unpacked("perf-script") / "inlined.txt", "--callers", "mix")
    assert [row["symbol"] for row in tree[:4]] == ["mix", "scan", "parse", "main"]
    tree = rows(server(), "--callers", "mix")
    direct = {row["symbol"]: row["cpu_ns"] for row in tree if row["depth"] == 1}
    assert direct["resize_image"] / tree[0]["cpu_ns"] == pytest.approx(96 / (96 + 24), abs=0.15)
    assert sum(direct.values()) == tree[0]["cpu_ns"]
    assert (
        "did you mean mix?"
        in run_tracekit("profile", server(), "--callers", "mux", status=2).stderr
    )


def program(folder, work):
    """Write a recording in which each function takes so many samples, 1 ms apart."""
    folder.mkdir()
    file, time = perf.PerfFile(), 10**9
    file.mmap(1, 5, 0x1000, 0x1000, "//anon")
    for index, count in enumerate(work.values()):
        for _ in range(count):
            file.sample(time := time + 1_000_000, 5, 0x1000 + 16 * index)
    file.write(folder / "perf.data")
    lines = (f"{0x1000 + 16 * index:x} 10 {name}\n" for index, name in enumerate(work))
    (folder / "perf-5.map").write_text("".join(lines))
    return folder


def test_fixed_work_in_less_time_changes_only_what_got_faster(tmp_path):
    before = program(tmp_path / "a", {"parse": 3000, "render": 1000})
    after = program(tmp_path / "b", {"parse": 500, "render": 1000})
    changed = {r["symbol"]: r["total_significant"] for r in rows(after, "--baseline", before)}
    assert changed == {"parse": True, "render": False}
    screen = run_tracekit("profile", after, "--baseline", before).stdout
    changes, same = screen.split("The same in total")
    assert ("parse" in changes, "render" in changes, "render" in same) == (True, False, True)


def test_plain_linux_hears_nothing_of_xen_and_names_fit(tmp_path):
    argument = "std::map<std::string, std::vector<int> >, " * 12
    name = f"shop::Cache<{argument}int>::find<{argument}int>"
    result = run_tracekit("profile", program(tmp_path / "a", {name: 9}))
    assert "shop::Cache<…>::find<…>\n" in result.stdout
    assert "xentrace" not in result.stderr
    assert rows(tmp_path / "a")[0]["symbol"] == name


def test_threads_of_one_name_have_a_row_each():
    captures = unpacked("root-causes") / "lock/captures"
    found = rows(captures, "--by", "tid", "--event", "sched:sched_switch")
    expected = tuples(
        tracekit.load(captures),
        "select tid, comm, count(*) from samples where event like '%switch%' group by all",
    )
    assert sorted((row["tid"], row["thread"], row["samples"]) for row in found) == sorted(expected)
    assert sum(row["thread"] == "gunicorn" for row in found) > 3
