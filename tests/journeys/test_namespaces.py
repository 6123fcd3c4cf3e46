"""Real traffic through a real kernel's NAT, tunnels, offload and firewall, with no Xen in sight."""

import pytest

from tests.support.environment import privileged
from tests.support.journeys import column, counted, followed, rows, ways
from tests.support.namespaces import CLIENT, CLIENT6, ROUTER, ROUTER6, SERVER, SERVER6, lab_in

BOTH_ENDS = ("client", "c0"), ("server", "s0")
VERSIONS = {"IPv4": (CLIENT, ROUTER, SERVER), "IPv6": (CLIENT6, ROUTER6, SERVER6)}
each_version = pytest.mark.parametrize(
    ("client", "router", "server"), VERSIONS.values(), ids=VERSIONS
)
EVERY_FIFTH = "numgen inc mod 5 == 2 counter drop"


@pytest.fixture
def lab(tmp_path):
    with lab_in(tmp_path / "lab") as made:
        yield made


def answered(trace, protocol):
    query = f"select dur is not null from exchanges where protocol = '{protocol}' order by exchange"
    return column(trace, query)


@each_version
def test_nat_that_rewrites_ports_keeps_one_journey(lab, client, router, server):
    lab.nft("postrouting", "oifname r1 meta l4proto { udp, tcp } masquerade to :20000-20999")
    lab.nft("postrouting", "oifname r1 masquerade random")
    lab.nft("forward", f"udp dport 9000 {EVERY_FIFTH}")
    with lab.capturing(*BOTH_ENDS):
        truth = {"UDP": lab.client("udp", server, 20), "ICMP": lab.client("ping", server, 5)}
        truth["TCP"] = lab.client("tcp", server, 5)
    trace = followed(lab.folder)
    senders = "select distinct src from packets where interface = 's0' and dst_port = 9000"
    assert column(trace, senders) == [router]
    assert {protocol: answered(trace, protocol) for protocol in truth} == truth
    assert rows(trace, "select distinct src, dst from exchanges") == [(client, server)]
    assert lab.dropped() == 4
    assert ways(trace, "protocol = 'UDP'") == {
        ("c0 s0", "delivered"): 16,
        ("s0 c0", "delivered"): 16,
        ("c0", "dropped"): 4,
    }
    assert column(trace, "select count(*) from journeys where outcome = 'dropped'") == [4]
    assert column(trace, "select count(*) from hops where exchange is not null") == [3 * 26]


def test_nat_of_both_addresses(lab):
    lab.nft("prerouting", f"ip daddr 203.0.113.9 udp dport 7 dnat ip to {SERVER}:9000")
    lab.nft("postrouting", "oifname r1 masquerade random")
    with lab.capturing(*BOTH_ENDS):
        lab.client("udp", "203.0.113.9", 10, 7)
    trace = followed(lab.folder)
    assert ways(trace, "protocol = 'UDP'") == {
        ("c0 s0", "delivered"): 10,
        ("s0 c0", "delivered"): 10,
    }
    assert rows(trace, "select dst, dst_port, count(dur) from exchanges group by all") == [
        ("203.0.113.9", 7, 10)
    ]


@each_version
def test_identical_payloads_with_lost_replies(lab, client, router, server):
    lab.nft("forward", f"udp sport 9000 {EVERY_FIFTH}")
    with lab.capturing(*BOTH_ENDS):
        truth = lab.client("same", server, 15)
    trace = followed(lab.folder)
    assert answered(trace, "UDP") == truth
    assert ways(trace, "src_port = 9000") == {("s0 c0", "delivered"): 12, ("s0", "dropped"): 3}


def test_vxlan_is_followed_into_the_tunnel_and_out(lab):
    for host, device, address, remote in (
        ("client", "vx0", 1, SERVER),
        ("server", "vx1", 2, CLIENT),
    ):
        lab.run(host, f"ip link add name {device} type vxlan id 7 dstport 4789 remote {remote}")
        lab.run(host, f"ip address add 203.0.113.{address}/24 dev {device}")
        lab.run(host, f"ip link set dev {device} addrgenmode none up")
    lab.run("router", "ethtool -K r0 tx off")
    # Only the UDP requests are this long, with the tunnel's headers.
    lab.nft("forward", f"iifname r0 udp length 122 {EVERY_FIFTH}")
    with lab.capturing(("client", "vx0"), ("router", "r0"), ("router", "r1"), ("server", "vx1")):
        truth = lab.client("udp", "203.0.113.2", 15)
        lab.client("tcp", "203.0.113.2", 4, 30_000)
    trace = followed(lab.folder)
    assert (answered(trace, "UDP"), answered(trace, "TCP")) == (truth, [True] * 4)
    assert ways(trace, "protocol = 'UDP'") == {
        ("vx0 r0 r1 vx1", "delivered"): 12,
        ("vx1 r1 r0 vx0", "delivered"): 12,
        ("vx0 r0", "dropped"): 3,
    }
    assert set(ways(trace, "protocol = 'TCP'")) == {
        ("vx0 r0 r1 vx1", "delivered"),
        ("vx1 r1 r0 vx0", "delivered"),
    }


@each_version
def test_segments_that_are_split_and_merged_again(lab, client, router, server):
    lab.run("router", "ethtool -K r0 tso off gso off")
    lab.run("client", "ethtool -K c0 gro on")
    with lab.capturing(*BOTH_ENDS, ("router", "r0")):
        lab.client("tcp", server, 6, 200_000)
    trace = followed(lab.folder)
    longest = dict(rows(trace, "select interface, max(payload_len) from packets group by 1"))
    assert longest["r0"] < 1500 < min(longest["s0"], longest["c0"])
    assert set(ways(trace, "protocol = 'TCP'")) == {
        ("c0 r0 s0", "delivered"),
        ("s0 r0 c0", "delivered"),
    }
    assert answered(trace, "TCP") == [True] * 6


@each_version
def test_dropped_segments_and_their_retransmissions(lab, client, router, server):
    lab.run("server", "ethtool -K s0 tso off gso off")
    lab.nft("forward", "tcp sport 9000 meta length > 500 numgen inc mod 20 == 7 counter drop")
    with lab.capturing(*BOTH_ENDS):
        lab.client("tcp", server, 6, 20_000)
    trace = followed(lab.folder)
    assert lab.dropped() >= 4
    assert ways(trace, "outcome = 'dropped'") == {("s0", "dropped"): lab.dropped()}
    counters = lab.run("server", "nstat --ignore --noupdate --zeros TcpRetransSegs").split()
    resent = "select count(*) from journeys where retransmission and src_port = 9000"
    assert column(trace, resent) == [int(counters[2])]
    assert answered(trace, "TCP") == [True] * 6


@each_version
def test_fragments_are_one_journey(lab, client, router, server):
    with lab.capturing(*BOTH_ENDS):
        lab.client("udp", server, 5, 9000, 4000)
    trace = followed(lab.folder)
    assert ways(trace, "protocol not like 'ICMP%'") == {
        ("c0 s0", "delivered"): 5,
        ("s0 c0", "delivered"): 5,
    }
    assert answered(trace, "UDP") == [True] * 5


@pytest.mark.parametrize(("link_type", "points"), [("LINUX_SLL", 2), ("LINUX_SLL2", 3)])
def test_a_capture_on_any_sees_each_packet_several_times(lab, link_type, points):
    for command in (
        "link add name br0 type bridge",
        "address flush dev r1",
        "link set dev r1 master br0",
        f"address add {ROUTER}/24 dev br0",
        "link set dev br0 up",
    ):
        lab.run("router", f"ip {command}")
    lab.nft("postrouting", "oifname br0 masquerade")
    with lab.capturing(("router", "any", "-y", link_type)):
        lab.client("udp", SERVER, 10)
        lab.client("tcp", SERVER, 3)
    trace = followed(lab.folder)
    query = """select count(*), any_value(_points) from journeys join sightings using (journey)
        where protocol = 'UDP' group by journey"""
    assert rows(trace, query) == [(3, points)] * 20
    assert (answered(trace, "UDP"), answered(trace, "TCP")) == ([True] * 10, [True] * 3)
    assert column(trace, "from journeys where retransmission or outcome = 'dropped'") == []


def test_a_capture_filter_is_no_drop_and_a_blocked_port_is(lab):
    lab.nft("forward", "udp dport 9001 counter drop")
    with lab.capturing(*BOTH_ENDS, ("router", "r1", "tcp")):
        lab.client("tcp", SERVER, 2)
        lab.client("udp", SERVER, 2, 9001)
        lab.client("udp", SERVER, 5)
        lab.client("tcp", SERVER, 2)
    dropped = "select dst_port, _missed_point from journeys where outcome = 'dropped'"
    assert rows(followed(lab.folder), dropped) == [(9001, "s0")] * 2
    assert rows(followed(lab.folder, skip=["s0.pcap"]), dropped) == []


@pytest.mark.parametrize("taps", [BOTH_ENDS, BOTH_ENDS[:1]], ids=["two pcaps", "one pcap"])
def test_tracepoints_add_points_and_the_reason_for_a_drop(lab, taps):
    events = "net:net_dev_start_xmit,net:netif_rx,net:netif_receive_skb,skb:kfree_skb"
    record = ["perf", "record", "-q", "-N", "--no-bpf-event", "-k", "CLOCK_MONOTONIC", "-e", events]
    record += ["-o", lab.folder / "perf.data", "--"]
    privileged(*record, "true")
    (lab.folder / "perf.data").unlink()
    lab.nft("forward", f"udp dport 9000 {EVERY_FIFTH}")
    with lab.capturing(*taps):
        lab.client("ping", SERVER, 1)
        # A veth delivers within the sender's call, so the client's own events cover the way in.
        lab.client("udp", SERVER, 15, under=record)
    trace = followed(lab.folder)
    assert ways(trace, "dst_port = 9000") == {
        ("c0 r0 r1 s0", "delivered"): 12,
        ("c0 r0", "dropped"): 3,
    }
    assert column(trace, "select drop_reason from journeys where outcome = 'dropped'") == (
        ["NETFILTER_DROP"] * 3
    )
    assert counted(trace, "ambiguous_packets") == 0
