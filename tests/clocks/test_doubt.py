"""Captures that resemble each other must not be aligned by chance."""

from itertools import pairwise, permutations

import numpy as np
import pytest

from tests.support.environment import CAPTURE_SETS, exhaustive
from tests.support.scenes import Solved, recordings
from tracekit.columns.arrow import to_numpy

XENTRACE, VIF, ETH0 = "dom0/xentrace.bin", "dom0/vif1.0.pcap", "web/eth0.pcap"
HOG, WEB = "hog/perf.data", "web/perf.data"


def pairs(names):
    """Each set with the next, in a circle, and all other pairs before a release."""
    circle = list(pairwise([*names, names[0]]))
    return [*circle, *exhaustive(pair for pair in permutations(names, 2) if pair not in circle)]


def of(name, *machines):
    return [r for source, r in recordings(name).items() if source.startswith(machines)]


@pytest.mark.parametrize(("host", "guests"), pairs(CAPTURE_SETS))
def test_guests_from_another_set_are_unaligned(host, guests):
    result = Solved([*of(host, "dom0"), *of(guests, "web", "hog")])
    for source in (ETH0, WEB, HOG):
        assert result.status(source) == "unaligned"
        assert result.pieces(source)[0].error_ns is None
        assert "Next time" in result.warnings()[source, "clock_unaligned"]
    assert result.status(XENTRACE) == "aligned"


@pytest.mark.parametrize(
    ("host", "other", "source"),
    [
        ("sample", "contended-credit", WEB),
        ("contended-credit", "sample", HOG),
        ("contended-credit2", "sample", HOG),
        ("contended-credit2", "contended-credit", "dom0/perf.data"),
        ("tcp-http", "quiet", HOG),
    ],
)
def test_a_nameless_stranger_is_no_domain(host, other, source):
    stranger = recordings(other)[source].on("stranger")
    result = Solved([recordings(host)[XENTRACE], stranger])
    assert not result.relative.tied(XENTRACE, stranger.source)
    assert {result.status(XENTRACE), result.status(stranger.source)} == {"reference", "unaligned"}
    assert result.machines["stranger"].domain is None


@pytest.mark.parametrize(("one", "other"), pairs(CAPTURE_SETS))
def test_pcaps_from_different_sets_are_unaligned(one, other):
    result = Solved([recordings(one)[VIF], recordings(other)[ETH0]])
    raw = recordings(other)[ETH0].times()
    assert result.status(ETH0) == "unaligned"
    assert (result.place(ETH0, raw) == raw).all()


@pytest.mark.parametrize(("one", "other"), [("sample", "contended-credit"), ("quiet", "sample")])
def test_tracepoints_of_another_run_are_no_twins(one, other):
    perf = recordings(other)[WEB].stating(wall_minus_raw_ns=None, kind="perf")
    assert Solved([recordings(one)[ETH0], perf]).status(WEB) == "unaligned"


@pytest.mark.parametrize("name", ["sample", "contended-credit"])
def test_a_periodic_schedule_is_ambiguous_until_packets_choose(name):
    trace, vif, eth0 = (recordings(name)[source] for source in (XENTRACE, VIF, ETH0))
    alone = Solved([trace, eth0])
    assert alone.status(XENTRACE) == "ambiguous"
    assert "--offset" in alone.warnings()[XENTRACE, "clock_ambiguous"]
    chosen = Solved([trace, vif, eth0])
    assert chosen.pieces(ETH0)[0].method == "causality+containment"
    assert not chosen.warnings()


@pytest.mark.parametrize("name", ["sample", "quiet"])
def test_a_guest_that_also_fits_dom0_is_ambiguous(name):
    trace, eth0 = recordings(name)[XENTRACE].unnamed(), recordings(name)[ETH0].on("guest")
    result = Solved([trace, eth0])
    assert result.status(XENTRACE) == "ambiguous"
    assert result.machines["guest"].domain is None
    assert "--domain guest=ID" in result.warnings()[XENTRACE, "clock_ambiguous"]


def test_the_domain_flag_settles_it():
    trace, eth0 = recordings("quiet")[XENTRACE].unnamed(), recordings("quiet")[ETH0].on("guest")
    result = Solved([trace, eth0], domain={"guest": 1})
    assert result.status(XENTRACE) == "aligned"
    assert result.machines["guest"].method == "flag"
    wrong = Solved([trace, eth0], domain={"guest": 2})
    assert wrong.status(XENTRACE) == "unaligned"


def test_each_guest_finds_its_own_host():
    hosts = {"a": "quiet", "b": "contended-credit2"}
    chosen = [
        recording.on(f"{host}/{recording.row['machine']}")
        for host, name in hosts.items()
        for recording in recordings(name).values()
    ]
    result = Solved(chosen)
    for host in hosts:
        for guest, domain in (("web", 1), ("hog", 2)):
            machine = result.machines[f"{host}/{guest}"]
            assert (machine.host, machine.domain) == (f"{host}/dom0", domain)
            assert result.relative.between(f"{host}/{XENTRACE}", f"{host}/{guest}/perf.data") < 1e5
    assert not result.relative.tied(f"a/{XENTRACE}", f"b/{XENTRACE}")


def test_an_unaligned_machine_keeps_its_own_captures_together():
    result = Solved([recordings("sample")[VIF], *of("quiet", "web")])
    whole, raw = Solved.whole("quiet"), recordings("quiet")[WEB].times()[:1]
    packet = recordings("quiet")[ETH0].times()[100:101]
    apart, truly = (r.place(WEB, raw) - r.place(ETH0, packet) for r in (result, whole))
    assert abs(apart - truly) < 10_000
    assert result.relative.between(WEB, ETH0) < 10_000


def test_an_unknown_tsc_rate_asks_for_the_flag():
    trace = recordings("sample")[XENTRACE].stating(rate_error_ppm=None, ns_per_tick=1 / 2.4)
    vif = recordings("sample")[VIF]
    result = Solved([recordings("quiet")[ETH0], vif, trace], reference=ETH0)
    assert "--tsc-hz" in result.warnings()[XENTRACE, "clock_unaligned"]
    assert result.pieces(XENTRACE)[0].ts_at_from == vif.clock["raw_first"]


@pytest.mark.parametrize(("one", "other"), pairs(CAPTURE_SETS[:4]))
def test_runs_that_send_identical_packets_are_unaligned(one, other):
    """Without IP ids and with fixed ports, only the timing tells two runs apart."""

    def anonymous(capture):
        ports = np.full(len(capture.times()), 9000, np.int32)
        return capture.with_packets(ip_id=None, src_port=ports, dst_port=ports)

    vif, eth0, stranger = (
        anonymous(recordings(name)[source])
        for name, source in ((one, VIF), (one, ETH0), (other, ETH0))
    )
    assert Solved([vif, eth0]).status(ETH0) == "aligned"
    assert Solved([vif, stranger]).status(ETH0) == "unaligned"


def during(name, source, start, end):
    """Cut a capture to the time between two shares of the xentrace's span."""
    whole, recording = Solved.whole(name), recordings(name)[source]
    first, last = whole.place(XENTRACE, recordings(name)[XENTRACE].times()[[0, -1]])

    def is_inside(table):
        shares = (whole.place(source, to_numpy(table["raw_ts"])) - first) / (last - first)
        return (shares >= start) & (shares <= end)

    return recording.where(is_inside)


def test_a_short_overlap_is_not_traded_for_a_longer_one_some_periods_away():
    name = "contended-credit"
    result = Solved([during(name, XENTRACE, 0.4, 1), during(name, WEB, 0, 0.6)])
    assert not result.relative.tied(XENTRACE, WEB)


@pytest.mark.parametrize(
    ("name", "source", "traced", "logged"),
    [
        ("sample", ETH0, (0.3, 0.5), (0, 1)),
        ("contended-credit2", ETH0, (0, 1), (0.4, 0.5)),
        ("sample", HOG, (0, 0.55), (0.45, 1)),
    ],
)
def test_a_short_capture_of_a_guest_is_not_taken_for_dom0(name, source, traced, logged):
    trace, guest = during(name, XENTRACE, *traced), during(name, source, *logged)
    assert Solved([trace.unnamed(), guest.on("guest")]).machines["guest"].domain is None


def test_a_loose_pcap_that_may_be_a_guest_s_is_given_no_domain():
    result = Solved(recordings("quiet")[s].on("host", s, loose=True) for s in (XENTRACE, ETH0))
    assert result.status(XENTRACE) == "ambiguous"
    assert result.machines[result.alignment.machine_of_source[ETH0]].domain is None


@pytest.mark.parametrize("sources", [(VIF, WEB), (ETH0, "dom0/perf.data")])
def test_a_loose_pcap_does_not_share_the_clock_of_a_machine_that_never_saw_it(sources):
    result = Solved(recordings("sample")[s].on("host", s, loose=True) for s in sources)
    assert len(result.machines) == 2
    assert not result.relative.tied(*sources)
