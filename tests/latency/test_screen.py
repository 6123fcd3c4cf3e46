"""`tracekit latency` as a user runs it."""

import csv
import io
import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.latency.staging import XENTRACE, Stage, loaded
from tests.support.command import run_tracekit
from tests.support.environment import SAMPLES, shared
from tests.support.pcaps import Flow, Wire, numbered
from tracekit.analysis.distribution import Distribution, Percentiles, histogram
from tracekit.analysis.latency.summary import summarise_latency
from tracekit.analysis.latency.waits import WaitTotal
from tracekit.analysis.latency.wording import to_settle
from tracekit.cli.app import app
from tracekit.errors import TracekitError, UsageError
from tracekit.model.catalog.waits import KINDS

MS = 10**6


def latency(*arguments):
    """Run the command in this process, which saves its start."""
    result = CliRunner().invoke(app, ["latency", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def prose(screen):
    return " ".join(screen.split())


def test_the_sample_gets_its_cause_first_on_one_screen(store):
    result = run_tracekit("latency", SAMPLES)
    lines = result.stdout.splitlines()
    assert lines[0] == (
        "33 of 201 UDP requests to web:9000 were slow: web's vCPU waited for pCPU 1, held by hog."
    )
    assert "web was preempted, not asleep" in prose(" ".join(lines[1:4]))
    assert "201 UDP requests, 192.0.2.2 → web:9000 (192.0.2.10), in 1.98 s" in lines
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert result.stderr == ""
    assert latency(store) == result.stdout


def test_the_diagnosis_of_the_contended_set():
    summary = summarise_latency(loaded("contended-credit").tables)
    (verdict,) = summary.verdicts
    assert verdict.headline == (
        "84 of 505 UDP requests to web:9000 were slow: web's vCPU waited for pCPU 1, held by hog."
    )
    assert verdict.details.startswith("They took over 5 ms and up to 31.4 ms, against the usual")
    assert verdict.details.endswith("brought no wake-up and waited out hog's 30 ms slice.")
    assert (verdict.cause, verdict.culprit) == ("cpu_contention", "hog")
    assert verdict.share > 0.99
    times = np.concatenate([batch["dur"].to_numpy() for batch in summary.round_trips])
    assert sum(step.total for step in summary.steps) == times.sum()
    assert sum(step.slow_mean for step in summary.steps) == pytest.approx(
        times[times > 5 * MS].mean()
    )
    assert sum(cause.total for cause in verdict.waits) == times[times > 5 * MS].sum()
    assert max(summary.steps, key=lambda step: step.total).name == "vif1.0 → web/eth0"
    assert [each.dur for each in summary.slowest] == sorted(times, reverse=True)[:3]
    assert all(sum(part.total for part in each.parts) == each.dur for each in summary.slowest)


def test_the_quiet_set_blames_nobody():
    summary = summarise_latency(loaded("quiet").tables)
    assert [(each.cause, each.advice) for each in summary.verdicts] == [("healthy", None)]
    assert summary.findings == []
    main = summary.slowest[0].parts[0]
    assert (main.kind, main.reason) == ("unexplained", "vcpu_running")
    assert main.total > 3 * MS


@pytest.mark.parametrize(
    "times", [[0], [5 * MS] * 3, [1, 999, 1000, 1001], range(0, 10**11, 10**8)]
)
def test_percentiles_and_histogram(times):
    times = np.array(times)
    expected = np.percentile(times, [10, 50, 90, 99, 100], method="inverted_cdf")
    assert Distribution(times).percentiles() == Percentiles(*expected)
    bins = histogram(Distribution(times))
    assert len(bins) <= 9
    assert [each.count for each in bins] == [
        np.count_nonzero((times > (each.low or -1)) & (times <= each.high)) for each in bins
    ]
    assert sum(each.count for each in bins) == len(times)


def test_many_times_are_counted_to_four_digits_in_little_memory():
    times = np.random.default_rng(0).lognormal(15, 1, 1_000_000).astype(np.int64)
    counted = Distribution()
    for part in np.array_split(times, 20):
        counted.add(part)
    expected = np.percentile(times, [10, 50, 90, 99, 100], method="inverted_cdf")
    assert list(vars(counted.percentiles()).values()) == pytest.approx(expected, rel=1e-3)
    assert (counted.count, counted.total, counted.max) == (len(times), times.sum(), times.max())
    assert counted.count_above(5 * MS) == np.count_nonzero(times > 5 * MS)
    assert len(counted.values) < 40_000


def test_rows_add_up_in_both_formats(store):
    rows = json.loads(latency(store, "--format", "json", "--where", "dur > 5e6"))
    assert len(rows) == 33
    assert all(sum(row[kind] for kind in KINDS) == row["dur"] for row in rows)
    assert {row["holder"] for row in rows} == {"hog"}
    table = list(csv.DictReader(io.StringIO(latency(store, "--format", "csv"))))
    assert len(table) == 201
    assert list(table[0]) == list(rows[0])


def test_where_narrows_the_diagnosis_and_its_findings(store):
    screen = latency(store, "--where", "dur < 5e6 -- the quick ones")
    assert screen.startswith("No delay is worth acting on in the 168 UDP requests")
    assert "hog" not in screen
    assert latency(store, "--where", "dst_port = 1").startswith("No exchange meets the condition")
    with pytest.raises(TracekitError, match="dst_port"):
        latency(store, "--where", "dst_prot = 1")


def test_the_story_of_one_exchange(store):
    slowest = max(json.loads(latency(store, "--format", "json")), key=lambda row: row["dur"])
    story = latency(store, "--exchange", slowest["exchange"])
    assert re.search(r"\d\d\.\d\d .*web's vCPU waited for pCPU 1, held by hog \(preempted\)", story)
    assert re.search(r"The request is frame \d+ in dom0/veth-client", story)
    waits = json.loads(latency(store, "--exchange", slowest["exchange"], "--format", "json"))
    assert sum(row["dur"] for row in waits) == slowest["dur"]
    assert max(waits, key=lambda row: row["dur"])["to_point"] == "web/eth0"
    for wrong in (0, 202, 10**30):
        with pytest.raises(UsageError, match="they run from 1 to 201"):
            latency(store, "--exchange", wrong)


def test_slowest_keeps_whole_exchanges_and_lists_that_many(store):
    everything = json.loads(latency(store, "--format", "json"))
    rows = json.loads(latency(store, "--slowest", 5, "--format", "json"))
    assert all(row in everything for row in rows)
    assert all(row in rows for row in sorted(everything, key=lambda row: -row["dur"])[:5])
    assert len(rows) < 20
    screen = latency(store, "--slowest", 5)
    assert screen.count("web behind hog") == 5
    assert "web was preempted" in prose(screen)


def test_one_capture_point_says_what_to_record_next():
    screen = prose(latency(SAMPLES / "dom0/veth-client.pcap.zst"))
    assert screen.startswith("33 of 201 UDP requests to 192.0.2.10:9000 were slow: the server, or")
    assert "record its machine with `tracekit record-script`" in screen
    assert "veth-client:" not in screen


def test_no_traffic():
    assert "no packets" in latency(SAMPLES / "dom0/xentrace.bin.zst")
    assert json.loads(latency(SAMPLES / "hog", "--format", "json")) == []


@pytest.mark.parametrize("flags", [[], ["--format", "csv"], ["--exchange", "1"]])
def test_without_correlation_there_is_nothing_to_explain(flags):
    with pytest.raises(UsageError, match="with --no-correlate no packet is followed"):
        latency(SAMPLES / "web/eth0.pcap.zst", "--no-correlate", *flags)


def test_other_services_are_listed_with_the_way_to_choose_one():
    pcap = shared("captures/tcp-http/captures/dom0/veth-client.pcap")
    screen = latency(pcap)
    assert re.match(r"\d+ of 183 HTTP requests", screen)
    condition = re.search(r'--where "(.*)"', screen)[1]
    assert "15 pings to" in latency(pcap, "--where", condition).splitlines()[0]


def constructed(folder, answers):
    """Twenty requests, of which the first and the last few always reach the server."""
    wire, flow = Wire(folder), Flow()
    back = flow.reverse()
    for number in range(20):
        sent, arrives = number * 100 * MS, number not in (5, 6)
        wire.see(flow.udp(numbered(number)), near=sent, far=sent + MS if arrives else None)
        if arrives and answers:
            wire.see(back.udp(numbered(number)), far=sent + 2 * MS, near=sent + 3 * MS)
    wire.write()
    return folder


def test_unanswered_requests_are_counted_and_explained(tmp_path):
    screen = latency(constructed(tmp_path, answers=True))
    assert prose(screen).startswith("2 of 20 UDP requests to")
    assert "never answered, as packets were dropped between near and far." in prose(screen)
    assert "not answered. The request was dropped after near" in latency(tmp_path, "--exchange", 6)


def test_traffic_in_one_direction_still_gets_its_steps(tmp_path):
    screen = latency(constructed(tmp_path, answers=False))
    assert re.search(r"near → far +1\.000 +1\.000 +1\.000 +100\.0%", screen)
    assert "2 packets never arrived" in prose(screen)


def test_larger_buffers_are_advised_only_after_a_loss():
    wait, stage = WaitTotal("unexplained", "web", None, None, "lost", (), MS), Stage()
    assert "perf record -a" in to_settle(wait, stage.derive())
    stage.add("losses", XENTRACE, 1000, 8000, cpu=1)
    assert "larger buffers" in to_settle(wait, stage.derive())
