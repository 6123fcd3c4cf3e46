"""What wrong clocks do to the answer: whole traces, from their files to their waits."""

import csv
import shutil
import struct

import pytest

import tracekit
from tests.support.environment import shared, unpacked
from tests.support.truth import Truth

_RUNNABLE = """
select sum(w.dur) filter (kind = 'vcpu_runnable' and w.machine = ?) from exchanges e
left join waits w using (exchange) where protocol = 'UDP' group by exchange order by min(e.ts)
"""


def runnable_ns(trace, machine):
    """How long a machine's vCPUs kept each exchange waiting."""
    return [int(ns or 0) for ns in trace.sql(_RUNNABLE.replace("?", f"'{machine}'"))[0].to_pylist()]


def clock_warnings(trace):
    rows = trace.sql("from diagnostics where code like 'clock%' and severity != 'info'")
    return {row["code"]: row["message"] for row in rows.to_pylist()}


def records_of(pcap):
    """Split a pcap with nanosecond times into its header, and each record's time and the rest."""
    data, at, records = pcap.read_bytes(), 24, []
    assert data[:4] == b"\x4d\x3c\xb2\xa1"
    while at < len(data):
        seconds, ns, length = struct.unpack_from("<III", data, at)
        records.append((seconds * 10**9 + ns, data[at + 8 : (at := at + 16 + length)]))
    return data[:24], records


def write(pcap, header, records):
    stamped = (struct.pack("<II", *divmod(time, 10**9)) + rest for time, rest in records)
    pcap.write_bytes(header + b"".join(stamped))


@pytest.fixture
def captures(tmp_path):
    others = shutil.ignore_patterns("kallsyms*")
    return shutil.copytree(shared("captures/sample/captures"), tmp_path / "c", ignore=others)


def step(pcap, ns):
    header, records = records_of(pcap)
    when = records[len(records) // 2][0] + 5 * 10**6
    write(pcap, header, [(time + ns * (time > when), rest) for time, rest in records])


def check_waits_of_the_sample(trace):
    """The first request waited in the client, before any capture saw it."""
    truth = [int(row["web_v0_runnable_ns"]) for row in Truth("sample").rows("requests.csv")]
    assert runnable_ns(trace, "web")[1:] == pytest.approx(truth[1:], rel=0.1, abs=500_000)


@pytest.mark.parametrize("ms", [5, -5, -30, -1000, -2500, 10_000, -10_000])
def test_a_step_of_a_guest_s_clock_leaves_the_waits_true(captures, ms):
    step(captures / "web/eth0.pcap", ms * 10**6)
    trace = tracekit.load(captures)
    check_waits_of_the_sample(trace)
    verdict = trace.sql("select cause, culprit, slow from verdicts where rank = 1").to_pylist()
    assert verdict == [{"cause": "cpu_contention", "culprit": "hog", "slow": 33}]
    (warning,) = clock_warnings(trace).values()
    assert "stepped 1 time" in warning
    assert float(warning.partition("up to ")[2].split()[0]) == pytest.approx(ms / 1e3, abs=2e-4)


def test_a_set_back_is_undone_in_the_later_piece_of_a_rotated_capture(captures):
    step(pcap := captures / "web/eth0.pcap", -(10**9))
    header, records = records_of(pcap)
    pcap.unlink()
    write(captures / "web/eth0.pcap0", header, records[:100])
    write(captures / "web/eth0.pcap1", header, records[100:])
    check_waits_of_the_sample(tracekit.load(captures))


def test_files_joined_in_the_wrong_order_are_no_set_back(captures):
    header, records = records_of(pcap := captures / "web/eth0.pcap")
    write(pcap, header, records[200:] + records[:200])
    trace = tracekit.load(captures, reference="web/eth0.pcap")
    assert not clock_warnings(trace)
    assert not trace.sql("from packets where machine = 'web' and ts != raw_ts")


@pytest.mark.parametrize("offset", [{}, {"dom0/xentrace.bin": "2.012364s"}])
def test_clocks_that_stray_for_a_while_are_placed_by_the_rest(offset):
    """The offset is the one that places the xentrace when nothing else does."""
    folder = unpacked("contended-dom0")
    trace = tracekit.load(folder / "captures", offset=offset)
    with (folder / "truth/requests.csv").open() as file:
        truth = [int(row["dom0_v1_runnable_ns"]) for row in csv.DictReader(file)]
    assert runnable_ns(trace, "dom0") == pytest.approx(truth, rel=0.1)
    assert not clock_warnings(trace)


def test_offset_ties_a_xentrace_that_nothing_else_does(captures):
    def first_state(trace):
        return trace.sql("select min(ts) from vcpu_states")[0][0].as_py()

    whole = tracekit.load(captures)
    ((ts, dur),) = map(
        dict.values,
        whole.sql("select ts, dur from exchanges order by dur desc limit 1").to_pylist(),
    )
    # One exchange is too little to search with.
    for path in [*captures.glob("*/perf.data"), captures / "web/eth0.pcap"]:
        path.unlink()
    for pcap in captures.glob("*/*.pcap"):
        header, records = records_of(pcap)
        write(pcap, header, [record for record in records if ts <= record[0] <= ts + dur])
    alone = tracekit.load(captures)
    assert runnable_ns(alone, "web") == [0]
    offset = {"dom0/xentrace.bin": f"{first_state(whole) - first_state(alone)}ns"}
    assert runnable_ns(tracekit.load(captures, offset=offset), "web") == [
        pytest.approx(dur, rel=0.05)
    ]
