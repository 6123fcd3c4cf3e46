"""`tracekit profile`, as a user runs it on the sample."""

import csv
import json
import re

import pytest
from typer.testing import CliRunner

import tracekit
from tests.support import perf_files as perf
from tests.support.command import run_tracekit
from tests.support.environment import ROOT, SAMPLES
from tests.support.samples import lay_out
from tracekit.cli.app import app
from tracekit.errors import TracekitError, UsageError

DOCS = ROOT / "docs/profile.md"


def profile(*arguments):
    """Run it in this process, which is quicker."""
    return CliRunner().invoke(app, ["profile", *map(str, arguments)], catch_exceptions=False)


def rows(*arguments):
    return json.loads(profile(*arguments, "--format", "json").stdout)


def test_a_store_gives_the_screen_of_its_captures(store):
    result = run_tracekit("profile", SAMPLES, "--strict")
    assert (result.stdout, result.stderr) == (profile(store).stdout, "")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--per", "exchange"],
        ["--baseline", "STORE"],
        *(
            ["--show", part, "--per", "byte"]
            for part in ("machines", "vcpus", "exits", "hypercalls")
        ),
    ],
)
def test_every_column_is_documented(arguments, store):
    arguments = [store if argument == "STORE" else argument for argument in arguments]
    header, *_ = csv.reader(profile(store, *arguments, "--format", "csv").stdout.splitlines())
    documented = re.findall(r"`(\w+)`", DOCS.read_text())
    assert set(header) <= set(documented)
    assert profile(store, *arguments).stdout.strip()


def test_rows_hold_every_sample_and_all_the_time(store):
    found = rows(store, "--by", "mode", "--by", "process,machine")
    assert list(found[0])[:4] == ["mode", "process", "machine", "event"]
    assert sum(row["samples"] for row in found) == len(tracekit.load(store).table("samples"))
    machines = rows(store, "--show", "machines")
    assert sum(row["cpu_ns"] or 0 for row in found) == sum(row["cpu_ns"] for row in machines)


def test_events_totals_and_units(store):
    [row] = rows(
        store, "--event", "net:*_queue", "--by", "machine", "--per", "exchange", "--top", 1
    )
    assert (row["event"], row["cpu_ns"]) == ("net:net_dev_queue", None)
    assert row["period_per_unit"] == row["period"] / row["units"]
    screen = profile(
        store, "--event", "sched:sched_switch", "--event", "cpu-clock", "--by", "process"
    )
    assert re.search(r"sched:sched_switch +share +samples +cpu-clock +process", screen.stdout)
    totals = [row["total_cpu_ns"] for row in rows(store, "--total", "--top", 30)]
    assert totals == sorted(totals, reverse=True)


def test_times_select_from_the_input_and_not_from_the_baseline(store):
    found = rows(store, "--slowest", 20, "--baseline", store, "--by", "machine")
    assert [row["machine"] for row in found if row["significant"]][::2] == ["hog", "web"]
    assert found[0]["change"] > 0 > found[2]["change"]
    screen = profile(store, "--slowest", 20, "--baseline", store).stdout
    assert re.search(r"Grew.*\n.*\n +\+.* hog +burn", screen)


def lone_recording(path, name, count, host="built"):
    file = perf.PerfFile()
    file.comm(0, 1, name)
    for time in range(count):
        file.sample(1000 * time // (count - 1), 1)
    file.write(path).write_bytes(path.read_bytes().replace(b"built", host.encode()))
    return path


def test_lone_recordings_compare_whatever_their_host_names(tmp_path):
    new = lone_recording(tmp_path / "new.data", "app", 200)
    old = lone_recording(tmp_path / "old.data", "app", 100, "other")
    [row] = rows(new, "--baseline", old)
    assert (row["before"], row["after"], row["significant"]) == (
        pytest.approx(7e8),
        pytest.approx(14e8),
        True,
    )


def test_a_machine_outside_the_xentrace_gets_a_note(tmp_path):
    lay_out(tmp_path / "old", {"dom0/xentrace.bin": "dom0/xentrace.bin", "other/perf.data": b""})
    lone_recording(tmp_path / "old/other/perf.data", "app", 100)
    printed = profile(
        lone_recording(tmp_path / "new.data", "app", 200), "--baseline", tmp_path / "old"
    )
    assert "note: baseline other/perf.data: no xentrace covers other" in printed.stderr


def test_names_are_not_printed_as_they_are(tmp_path):
    path = lone_recording(tmp_path / "perf.data", "\x1b[2J\nx", 2)
    assert "\\x1b[2J\\nx" in profile(path, "--by", "process").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--by", "symbols"], "did you mean symbol"),
        (["--event", "cycles"], "no sampled event matches cycles; this trace has cpu-clock"),
        (["--show", "vcpus", "--by", "layer"], "fixed table"),
        (["--total", "--baseline", "x"], "leave out --total"),
    ],
)
def test_bad_usage(arguments, message, store):
    with pytest.raises(UsageError, match=message):
        profile(store, *arguments)


def test_missing_data_is_explained(store):
    pcap = SAMPLES / "web/eth0.pcap.zst"
    for arguments, message in [
        ([pcap], "nothing to profile"),
        ([SAMPLES / "hog/perf.data.zst", "--per", "packet"], "found no packet"),
        ([store, "--baseline", pcap], "the baseline has no CPU time"),
    ]:
        with pytest.raises(TracekitError, match=message):
            profile(*arguments)


def test_an_unnamed_domain_is_d2_on_the_screen_and_dom2_in_rows(tmp_path):
    folder = lay_out(tmp_path, {f"dom0/{n}": f"dom0/{n}" for n in ("xentrace.bin", "xl-info.txt")})
    screen = profile(folder).output
    assert re.search(r"^  d2 +2 ", screen, re.MULTILINE)
    assert "dom2" not in screen
    for part in ("machines", "vcpus"):
        rows = csv.DictReader(profile(folder, "--show", part, "--format=csv").stdout.splitlines())
        assert {row["machine"] for row in rows if row["domain"] == "2"} == {"dom2"}
