"""Public captures of real traffic, beside what tshark makes of them."""

from decimal import Decimal

import pytest

from tests.support.environment import run_peer, shared, shared_files
from tests.support.journeys import column, followed

CAPTURES = [name for name in shared_files("corpus/pcap/*") if not name.endswith((".tsv", ".md"))]


def tshark(name, condition, field):
    options = "-2", "-n", "-Y", condition, "-T", "fields", "-e", field
    return run_peer("tshark", "-r", shared(f"corpus/pcap/{name}"), *options).split()


def durations(name, protocol):
    query = (
        f"select dur from exchanges where protocol = '{protocol}' and dur is not null order by 1"
    )
    return column(followed(shared(f"corpus/pcap/{name}")), query)


@pytest.mark.parametrize("name", CAPTURES)
def test_the_promises_hold_and_one_interface_proves_no_drop(name):
    assert column(followed(shared(name)), "from journeys where outcome = 'dropped'") == []


@pytest.mark.parametrize("name", ["web-browsing.pcap", "sll.pcap", "pppoe-http-dns.pcap"])
def test_dns_round_trips_equal_tsharks(name):
    seconds = tshark(name, "dns.time && udp.port == 53 && !icmp", "dns.time")
    assert durations(name, "DNS") == sorted(int(Decimal(time) * 10**9) for time in seconds)


@pytest.mark.parametrize("name", ["geneve.pcap", "gre.pcap"])
def test_echoes_in_tunnels_equal_tsharks(name):
    milliseconds = tshark(name, "icmp.resptime", "icmp.resptime")
    expected = sorted(float(time) * 10**6 for time in milliseconds)
    assert durations(name, "ICMP") == pytest.approx(expected, abs=500)


@pytest.mark.parametrize("name", ["vxlan-http.pcap", "pppoe-http-dns.pcap", "raw12-ipv6-http.pcap"])
def test_each_http_request_is_an_exchange(name):
    frames = tshark(name, "http.request && tcp", "frame.number")
    query = """select frame from exchanges join sightings on journey = request_journey
        where protocol = 'TCP' order by 1"""
    assert column(followed(shared(f"corpus/pcap/{name}")), query) == list(map(int, frames))
