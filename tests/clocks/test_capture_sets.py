"""The recorded sets, judged by their `truth/`."""

import shutil
from itertools import pairwise

import numpy as np
import pytest

import tracekit
from tests.support.environment import CAPTURE_SETS, RECORDINGS, shared
from tests.support.scenes import Solved, recordings, transit_times
from tests.support.truth import TRUTH_NS, Truth
from tracekit.columns.arrow import is_in, to_numpy

XENTRACE, VIF, ETH0 = "dom0/xentrace.bin", "dom0/vif1.0.pcap", "web/eth0.pcap"
PCAPS = ("dom0/veth-client.pcap", VIF, ETH0)
UDP_SETS = [name for name in CAPTURE_SETS if name != "tcp-http"]
NOISY_SETS = ("extras/noisy-contended-credit", "extras/noisy-wandering-clock")


def check_against_truth(name, result, source, placed_as):
    """Check the first and last events within the xentrace's span."""
    truth, raw = Truth(name), recordings(name)[source].times()
    assert result.status(placed_as) in ("reference", "aligned")
    if (cycles := truth.to_tsc(source, raw)) is None:
        return
    first, last = truth.xentrace_span
    raw = raw[(cycles >= first) & (cycles <= last)][[0, -1]]
    errors = np.abs(truth.error_ns(source, raw, result.place(placed_as, raw)))
    limit = 100_000 if source.startswith("hog") else 50_000
    assert errors.max() <= limit + truth.allowance(source) - TRUTH_NS
    assert (errors <= result.error_at(placed_as, raw) + truth.allowance(source)).all()


def distances_from_running(name, result, source, placed_as, trace):
    """For each event within the states of its vCPU: how long before or after that vCPU ran."""
    states = recordings(name)[XENTRACE].tables["vcpu_states"]
    samples = recordings(name)[source].tables["samples"]
    domain = Truth(name).domain(source.partition("/")[0])
    states = states.filter(
        (to_numpy(states["domain"]) == domain) & is_in(states["state"], "running")
    )
    for vcpu in np.unique(to_numpy(samples["cpu"])):
        own = states.filter(to_numpy(states["vcpu"]) == vcpu)
        starts, ends = (
            np.sort(result.place(trace, to_numpy(own[c]))) for c in ("raw_ts", "_raw_end")
        )
        times = result.place(
            placed_as, to_numpy(samples["raw_ts"])[to_numpy(samples["cpu"]) == vcpu]
        )
        times = times[(times > starts[0]) & (times < ends[-1])]
        after = starts.searchsorted(times, "right").clip(max=len(starts) - 1)
        distances = np.minimum(times - ends[after - 1], starts[after] - times)
        yield distances.clip(min=0)


def cycles_at(result, source, raw):
    """Where a source's times lie on the xentrace's own clock."""
    (trace,) = result.pieces(XENTRACE)
    return (result.place(source, raw) - trace.ts_at_from) / trace.ns_per_tick


def check_containment(name, result, source, placed_as, trace=XENTRACE):
    distances = np.concatenate(list(distances_from_running(name, result, source, placed_as, trace)))
    assert len(distances) > 500
    assert distances.max() <= Truth(name).allowance(source) - TRUTH_NS


@pytest.mark.parametrize("name", CAPTURE_SETS)
def test_every_source_is_placed_at_the_truth(name):
    result = Solved.whole(name)
    assert not result.warnings()
    assert result.status(PCAPS[0]) == "reference"
    for source in recordings(name):
        check_against_truth(name, result, source, source)
        if source.endswith("perf.data"):
            check_containment(name, result, source, source)


@pytest.mark.parametrize("name", UDP_SETS)
def test_errors_are_small(name):
    assert max(piece.error_ns for piece in Solved.whole(name).alignment.pieces) <= 250_000


@pytest.mark.parametrize("name", UDP_SETS)
def test_drift_is_recovered(name):
    (piece,) = Solved.whole(name).pieces(ETH0)
    assert (1 / piece.ns_per_tick - 1) * 1e6 == pytest.approx(
        Truth(name).facts["web_drift_ppm"], abs=5
    )


def test_a_guest_whose_every_request_waits_is_placed_by_its_schedule():
    """Its packets bound its clock to no better than 4 ms."""
    captures = recordings(RECORDINGS / "credit2-pool.tar.xz")
    result, raw = Solved(captures.values()), captures[ETH0].times()
    errors = np.abs(result.place(ETH0, raw) - (raw - 2_400))
    assert errors.max() <= 50_000
    assert (errors <= result.error_at(ETH0, raw)).all()
    assert result.error_at(ETH0, raw).max() <= 250_000


@pytest.mark.parametrize("name", CAPTURE_SETS)
def test_domains_are_found_without_names(name, tmp_path):
    truth, folders = Truth(name), {"dom0": "m2", "web": "m3", "hog": "m1"}
    for machine, folder in folders.items():
        others = shutil.ignore_patterns("xl-*", "kallsyms*", "*.txt")
        shutil.copytree(truth.captures / machine, tmp_path / folder, ignore=others)
        perf = tmp_path / folder / "perf.data"
        data, hostname = perf.read_bytes(), b"\x40\0\0\0" + machine.encode() + b"\0" * 40
        assert data.count(hostname) == 1
        perf.chmod(0o644)
        perf.write_bytes(data.replace(hostname, hostname[:4].ljust(len(hostname), b"\0")))
    result = Solved(recordings(tmp_path).values())
    trace = "m2/xentrace.bin"
    for machine, folder in folders.items():
        assert result.machines[folder].domain == truth.domain(machine)
        assert result.machines[folder].method == (
            "xentrace" if machine == "dom0" else "containment"
        )
    for source in recordings(name):
        machine, _, file = source.partition("/")
        check_against_truth(name, result, source, f"{folders[machine]}/{file}")
        if file == "perf.data":
            check_containment(name, result, source, f"{folders[machine]}/{file}", trace)


@pytest.mark.parametrize("name", CAPTURE_SETS)
def test_pcaps_alone(name):
    truth, captures = Truth(name), recordings(name)
    result = Solved(captures[source] for source in PCAPS)
    assert not result.warnings()
    transits = transit_times(result, captures[VIF], captures[ETH0])
    assert len(transits) > 400
    assert transits.min() > 0
    raw = captures[ETH0].times()
    errors = np.abs(truth.error_ns(ETH0, raw, result.place(ETH0, raw)))
    assert (errors <= result.error_at(ETH0, raw)).all()
    shortest = min(int(row["rtt_ns"]) for row in truth.rows("requests.csv") if row["rtt_ns"])
    assert max(piece.error_ns for piece in result.pieces(ETH0)) < shortest


@pytest.mark.parametrize("name", CAPTURE_SETS)
@pytest.mark.parametrize("machine", ["dom0", "web", "hog"])
def test_xentrace_with_one_perf_data(name, machine):
    source = f"{machine}/perf.data"
    result = Solved(recordings(name)[chosen] for chosen in (XENTRACE, source))
    assert not result.warnings()
    check_containment(name, result, source, source)
    raw = recordings(name)[source].times()[[100, -100]]
    alone, together = (cycles_at(r, source, raw) for r in (result, Solved.whole(name)))
    assert np.abs(alone - together).max() / Truth(name).tsc_hz < 100e-6


def test_the_error_of_a_straying_guest_covers_its_events_outside_their_vcpu_s_time():
    result = Solved.whole("tcp-http")
    for source in ("web/perf.data", "hog/perf.data"):
        distances = distances_from_running("tcp-http", result, source, source, XENTRACE)
        assert max(some.max() for some in distances) <= result.relative.between(source, XENTRACE)


def test_the_error_of_a_straying_guest_s_lone_pcap_holds_the_truth():
    truth, captures = Truth("tcp-http"), recordings("tcp-http")
    result, raw = (
        Solved([captures[XENTRACE], captures[ETH0]], reference=XENTRACE),
        captures[ETH0].times(),
    )
    cycles = cycles_at(result, ETH0, raw) + captures[XENTRACE].clock["raw_first"]
    errors = np.abs(cycles - truth.to_tsc(ETH0, raw)) / truth.tsc_hz * 1e9
    assert (errors <= result.error_at(ETH0, raw)).all()


@pytest.mark.parametrize("name", ["sample", "contended-credit"])
@pytest.mark.parametrize("pcap", PCAPS)
def test_twins_find_the_stated_relation_without_it(name, pcap):
    perf = recordings(name)[pcap.partition("/")[0] + "/perf.data"]
    renamed = recordings(name)[pcap].as_interface("capture")
    result = Solved([renamed, perf.stating(wall_minus_raw_ns=None, kind="perf")])
    (piece,) = result.pieces(perf.source)
    raw = perf.times()[[0, -1]]
    reading = Truth(name).rows(pcap.partition("/")[0] + "/clocks.csv")[-1]
    wall_minus_raw = int(reading["realtime_ns"]) - int(reading["monotonic_ns"])
    errors = np.abs(result.place(perf.source, raw) - raw - wall_minus_raw)
    assert piece.method == "twins"
    assert errors.max() - TRUTH_NS <= piece.error_ns <= 10_000


@pytest.mark.parametrize("pcaps_only", [False, True])
def test_noise_widens_the_error_and_keeps_packets_in_order(pcaps_only):
    errors = []
    for name in ("contended-credit", *NOISY_SETS):
        captures = recordings(name)
        result = Solved(captures[source] for source in PCAPS) if pcaps_only else Solved.whole(name)
        assert result.status(ETH0) == "aligned"
        transits = transit_times(result, captures[VIF], captures[ETH0])
        assert len(transits) > 200
        assert transits.min() >= 0
        raw = captures[ETH0].times()
        assert (np.diff(result.place(ETH0, raw)) >= 0).all()
        errors.append(np.median(result.error_at(ETH0, raw)))
    assert errors[2] > 5 * errors[1] > 15 * errors[0]


@pytest.mark.parametrize("name", NOISY_SETS)
def test_the_error_holds_the_times_that_the_server_recorded(name):
    """A request reaches eth0 before the server reads it, and its reply leaves after it is sent."""
    truth, result, capture = Truth(name), Solved.whole(name), recordings(name)[ETH0]
    packets, requests = capture.tables["packets"], truth.rows("requests.csv")
    wall = truth.ruler("dom0", "realtime")
    for port, column, sign in (
        ("dst_port", "server_recv_tsc", 1),
        ("src_port", "server_send_tsc", -1),
    ):
        raw = to_numpy(packets["raw_ts"])[to_numpy(packets[port]) == 9000]
        recorded = np.array([int(row[column]) for row in requests])
        excess = sign * (wall.to_tsc(result.place(ETH0, raw)) - recorded) / wall.cycles_per_ns
        assert (excess <= result.error_at(ETH0, raw)).all()


def test_a_wandering_clock_is_followed_piece_by_piece():
    pieces = Solved.whole("extras/noisy-wandering-clock").pieces(ETH0)
    assert len(pieces) > 3
    assert all(early.raw_to + 1 == late.raw_from for early, late in pairwise(pieces))


def test_the_result_is_the_same_every_time():
    again = tracekit.load(Truth("tcp-http").captures).table("clocks").to_pylist()
    pieces = Solved.whole("tcp-http").alignment.pieces
    assert [(row["ts_at_from"], row["ns_per_tick"], row["error_ns"]) for row in again] == [
        (piece.ts_at_from, piece.ns_per_tick, piece.error_ns) for piece in pieces
    ]


@pytest.mark.parametrize("name", ["quiet", "grpc"])
def test_a_bridge_s_packets_agree_with_the_clock_that_perf_states(name):
    """There the capture stamps a packet after its tracepoint."""
    captures = recordings(shared(f"labs/linux/{name}/captures"))
    perf, result = captures["host/perf.data.zst"], Solved(captures.values())
    (piece,) = result.pieces(perf.source)
    assert (piece.method, piece.error_ns < 10_000) == ("twins", True)
    assert abs(piece.ts_at_from - piece.raw_from - perf.clock["wall_minus_raw_ns"]) < 10_000
