"""Flags, loose files and what captures state, on the sample that is in the repository."""

import json
import shutil

import numpy as np
import pytest

import tracekit
from tests.support.command import run_tracekit
from tests.support.environment import SAMPLES
from tests.support.scenes import Solved, recordings
from tracekit.errors import UsageError

CLIENT, VIF, ETH0 = (f"{name}.pcap.zst" for name in ("dom0/veth-client", "dom0/vif1.0", "web/eth0"))
DOM0, WEB, HOG = (f"{machine}/perf.data.zst" for machine in ("dom0", "web", "hog"))
XENTRACE = "dom0/xentrace.bin.zst"


def sample(*sources):
    return [recordings(SAMPLES)[source] for source in sources or recordings(SAMPLES)]


def starts(result):
    return {piece.source: piece.ts_at_from for piece in reversed(result.alignment.pieces)}


def loose(tmp_path, **files):
    for name, source in files.items():
        shutil.copy(SAMPLES / source, tmp_path / f"{name}.{source.split('.')[-2]}.zst")
    trace = tracekit.load(sorted(tmp_path.iterdir()))
    rows = trace.table("clocks").to_pylist()
    return {row["source"].partition(".")[0]: row for row in rows}, trace


@pytest.mark.parametrize("source", [ETH0, WEB, XENTRACE])
def test_a_lone_source_keeps_its_own_clock(source):
    (recording,) = sample(source)
    result, clock = Solved([recording]), recording.clock
    (piece,) = result.pieces(source)
    assert (piece.status, piece.error_ns, piece.ns_per_tick) == (
        "reference",
        0,
        clock["ns_per_tick"],
    )
    own = clock["raw_first"] + (clock["wall_minus_raw_ns"] or 0)
    assert piece.ts_at_from == (round(own * piece.ns_per_tick) if source == XENTRACE else own)
    assert not list(result.log)


def test_offset_moves_a_wall_clock_exactly_from_what_it_states():
    result, (eth0,) = Solved(sample(), offset={ETH0: -2_000_000_001}), sample(ETH0)
    assert (result.place(ETH0, eth0.times()) == eth0.times() - 2_000_000_001).all()
    assert [(piece.method, piece.status) for piece in result.pieces(ETH0)] == [("flag", "aligned")]
    assert starts(result) | {ETH0: 0} == starts(Solved(sample())) | {ETH0: 0}


def test_offset_moves_any_other_clock_from_where_it_would_be():
    plain, moved = starts(Solved(sample())), starts(Solved(sample(), offset={XENTRACE: 1234}))
    assert moved == plain | {XENTRACE: plain[XENTRACE] + 1234}


def test_offset_takes_along_what_only_that_source_places():
    chosen = sample(DOM0, ETH0, WEB)
    plain, result = Solved(chosen, reference=DOM0), Solved(chosen, offset={ETH0: -(10**9)})
    assert starts(result)[WEB] == starts(plain)[WEB] - 10**9
    assert result.pieces(WEB)[0].method == "flag+twins"
    assert (result.status(DOM0), result.status(WEB)) == ("reference", "aligned")
    assert not result.warnings()


def test_offset_ties_the_moved_group_to_the_reference_s():
    chosen = sample(DOM0, ETH0, WEB)
    plain, result = Solved(chosen, reference=DOM0), Solved(chosen, offset={ETH0: -(10**9)})
    assert not plain.relative.tied(DOM0, WEB)
    assert result.relative.between(DOM0, ETH0) == 0
    assert result.relative.between(DOM0, WEB) == plain.relative.between(ETH0, WEB) > 0


def test_an_offset_against_the_evidence_is_a_warning():
    (warning,) = Solved(sample(), offset={ETH0: 5_000_000}).warnings().items()
    assert warning[0] == (ETH0, "clock_offset_conflict")
    assert "+2,504.98" in warning[1]
    assert not Solved(sample(), offset={ETH0: -2_500_000_000}).warnings()


def test_offset_on_the_reference_moves_the_whole_timeline():
    plain, moved = starts(Solved(sample())), Solved(sample(), reference=CLIENT, offset={CLIENT: 5})
    assert starts(moved) == {source: start + 5 for source, start in plain.items()}


def test_the_reference_can_be_any_source():
    plain = starts(Solved(sample()))
    guest, counter = Solved(sample(), reference=ETH0), Solved(sample(), reference=XENTRACE)
    assert (guest.status(ETH0), counter.status(XENTRACE)) == ("reference", "reference")
    assert starts(guest)[ETH0] == sample(ETH0)[0].clock["raw_first"]
    for source, start in plain.items():
        assert starts(guest)[source] - start == pytest.approx(2.5e9, abs=2e5)
        assert starts(counter)[source] - start == pytest.approx(0, abs=2e5)


def test_no_correlate_uses_only_what_is_stated():
    result = Solved(sample(), no_correlate=True)
    for recording in sample(DOM0, VIF, ETH0, WEB, HOG):
        wall = recording.clock["raw_first"] + recording.clock["wall_minus_raw_ns"]
        assert starts(result)[recording.source] == pytest.approx(wall, abs=1, rel=0)
    assert {piece.method for piece in result.alignment.pieces} == {"stated"}
    assert (result.status(DOM0), result.status(ETH0)) == ("aligned", "unaligned")
    assert not result.warnings()


def test_clock_data_ties_perf_to_a_pcap_of_its_machine():
    perf, vif = sample(DOM0, VIF)
    (piece,) = Solved([perf.without("_net_events"), vif]).pieces(DOM0)
    assert (piece.method, piece.status) == ("stated", "aligned")
    assert piece.error_ns == pytest.approx(perf.clock["wall_error_ns"], abs=2)


def test_the_time_conversion_record_ties_perf_to_its_own_xentrace():
    perf, trace = sample(DOM0, XENTRACE)
    cycles, tick = trace.clock["raw_first"] + 10**9, trace.clock["ns_per_tick"]
    zero = perf.clock["raw_first"] - round(cycles * tick)
    perf = perf.stating(tsc_ns_per_cycle=tick, raw_at_tsc_zero=zero)
    result = Solved([perf, trace], no_correlate=True)
    assert result.status(XENTRACE) == "aligned"
    assert abs(result.place(XENTRACE, np.array([cycles]))[0] - starts(result)[DOM0]) < 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offset": {"eth0": 1}}, "--offset: there is no source eth0; choose from dom0/"),
        ({"reference": "eth0"}, "--reference: there is no source eth0"),
        ({"reference": "web/eth0.pcap", "skip": ["web/*"]}, "eth0.pcap among those selected"),
        ({"domain": {"db": 1}}, "--domain: there is no machine db; choose from dom0, web"),
        ({"domain": {"web": 7}}, "--domain web=7: the traced domains are 0, 1, 2"),
    ],
)
def test_unknown_names_are_usage_errors(options, message):
    with pytest.raises(UsageError, match=message):
        Solved(sample(XENTRACE, ETH0), **options)


def test_loose_pcaps_from_two_hosts_are_two_machines(tmp_path):
    clocks, trace = loose(tmp_path, client=CLIENT, server=ETH0)
    assert [(row["machine"], row["status"]) for row in clocks.values()] == [
        ("client", "reference"),
        ("server", "aligned"),
    ]
    machines = trace.sql("select distinct machine from packets order by 1")["machine"]
    assert machines.to_pylist() == ["client", "server"]


def test_loose_pcaps_from_one_host_stay_one_machine(tmp_path):
    clocks, _ = loose(tmp_path, client=CLIENT, vif=VIF)
    assert {(row["machine"], row["error_ns"]) for row in clocks.values()} == {("host", 0)}


def test_loose_files_find_their_machines(tmp_path):
    clocks, trace = loose(tmp_path, a=ETH0, b=VIF, c=CLIENT, d=WEB, e=DOM0, f=XENTRACE, g=HOG)
    machines = [row["machine"] for row in clocks.values()]
    assert machines == ["web", "dom0", "dom0", "web", "dom0", "dom0", "hog"]
    assert {row["status"] for row in clocks.values()} == {"reference", "aligned"}
    domains = {row["machine"]: row["domain"] for row in trace.table("machines").to_pylist()}
    assert domains == {"dom0": 0, "web": 1, "hog": 2}


def test_a_loose_xentrace_is_not_taken_for_the_guest_beside_it(tmp_path):
    clocks, trace = loose(tmp_path, perf=WEB, xen=XENTRACE)
    assert (clocks["xen"]["machine"], clocks["xen"]["status"]) == ("dom0", "aligned")
    assert trace.sql("select host, domain from machines where machine = 'web'").to_pylist() == [
        {"host": "dom0", "domain": 1}
    ]


def test_info_shows_each_clock_and_obeys_the_folder_s_settings(tmp_path):
    shutil.copytree(SAMPLES, tmp_path / "incident")
    (tmp_path / "incident/tracekit.toml").write_text(f'[offset]\n"{HOG}" = "3ms"\n')
    rows = {
        row["source"]: row
        for row in json.loads(
            run_tracekit("info", tmp_path / "incident", "--format", "json").stdout
        )
    }
    assert (rows[HOG]["method"], rows[HOG]["offset_ns"], rows[HOG]["drift_ppm"]) == ("flag", 3e6, 0)
    assert (rows[ETH0]["status"], rows[ETH0]["method"]) == ("aligned", "causality+twins")
    assert abs(rows[ETH0]["offset_ns"] + 2.5e9) < rows[ETH0]["error_ns"] < 250_000
