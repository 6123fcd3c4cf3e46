"""Each cause with other software, sizes and capture points. A file's name starts with its cause."""

import json
import struct

import pytest

import tracekit
from tests.support.environment import exhaustive, unpacked
from tests.support.pcaps import SYN, load

NEAR_CLIENT, NEAR_SERVER = (f"between the capture point and the {e}" for e in ("client", "server"))
# The culprit, and words that tell the rule that was to apply from others with the same cause.
EXPECTED = {
    "connect-accept-queue.server": (None, "accept queue is full"),
    "dns-dead-resolver.client": ("192.0.2.53", "All 3 connections"),
    "healthy-slow-tls-client.server": (None, "2 TLS requests"),
    "loss-first-requests.server": (NEAR_SERVER, "lost on the server's side"),
    "loss-mtu.client": (None, "2 of 4 HTTP requests"),
    "loss-mtu.server": (None, "lost again and again"),
    "loss-mtu-tls.client": (None, "never finished the TLS handshake"),
    "loss-no-sack.middle": (NEAR_CLIENT, "sending slowly after a loss"),
    "loss-replies.client": (NEAR_SERVER, "by their IP ids"),
    "loss-replies-ipv6.client": (NEAR_SERVER, "5 of 30"),
    "loss-tls-handshake.middle": (None, "slow to finish the TLS handshake"),
    "nagle-server.client": ("server", "All 20"),
    "nagle-tls.server": ("client", "All 20"),
    "network-shared-link.client": (None, "as fast as the path takes it"),
    "network-slow-link.server": (None, "beyond the capture point"),
    "network-slow-start.client": (None, "round trips"),
    "network-slow-upload.client": (None, "as fast as the path takes it"),
    "no_reply-firewall.client": (None, "nor even acknowledged"),
    "no_reply-half.client": (None, "2 of 4"),
    "no_reply-hello.client": (None, "ClientHello"),
    "no_reply-http2.middle": (None, "2 of 5"),
    "no_reply-stream.client": (None, "1 of 5"),
    "reset-dns.client": (None, "ICMP"),
    "reset-hello.server": (None, "2 of 4 connections"),
    "reset-icmpv6.middle": (None, "ICMP"),
    "reset-mid-reply.client": (None, "in the middle of a reply"),
    "server-accept.client": (None, "during the TLS handshake"),
    "server-mid-reply.middle": (None, "All 4"),
    "server-short-snap.client": ("GET /sleep", "8 of 40"),
    "window_limited-bbr.client": ("client", "Both"),
    "window_limited-http2.client": ("client", "The TLS request"),
    "window_limited-offload.server": ("client", "Both"),
    "zero_window-slow-reader.middle": ("client", "not reading"),
    "zero_window-stream.server": ("server", "one-way stream"),
}


def first_verdict(trace):
    return trace.table("verdicts").to_pylist()[0]


def altered(name, folder, change):
    """`change` takes a packet's number and frame, and returns the frame or None."""
    content = (unpacked("variants") / f"{name}.pcap").read_bytes()
    at, records = 24, []
    while at < len(content):
        (size,) = struct.unpack_from("<I", content, at + 8)
        records.append((content[at : at + 16], content[at + 16 : at + 16 + size]))
        at += 16 + size
    changed = ((head, change(number, frame)) for number, (head, frame) in enumerate(records, 1))
    return load(folder, content[:24] + b"".join(head + frame for head, frame in changed if frame))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_variant_gets_its_cause_by_the_rule_for_it(name):
    verdict = first_verdict(tracekit.load(unpacked("variants") / f"{name}.pcap"))
    culprit, words = EXPECTED[name]
    assert (verdict["cause"], verdict["culprit"]) == (name.split("-")[0], culprit)
    assert words in verdict["message"]


@pytest.mark.exhaustive
def test_every_variant_gets_its_cause():
    cases = json.loads((unpacked("variants") / "cases.json").read_text())
    found = {
        c["file"]: first_verdict(tracekit.load(unpacked("variants") / c["file"])) for c in cases
    }
    assert {file: v["cause"] for file, v in found.items()} == {c["file"]: c["cause"] for c in cases}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nagle-server.client", "nagle"),
        # The window's scale is in the handshake.
        ("window_limited-upload.middle", "unknown"),
        *exhaustive([("server-mid-reply.middle", "server"), ("loss-upload.client", "loss")]),
        *exhaustive([("zero_window-upload.client", "zero_window")]),
    ],
)
def test_without_the_handshake(name, cause, tmp_path):
    trace = altered(name, tmp_path, lambda _, frame: None if frame[47] & SYN else frame)
    assert first_verdict(trace)["cause"] == cause


def test_without_steady_ip_ids_a_loss_before_the_capture_point_is_not_the_servers_time(tmp_path):
    def shuffle(number, frame):
        return frame[:18] + struct.pack("!H", number**3 * 7919 % 65521) + frame[20:]

    verdict = first_verdict(altered("loss-replies.client", tmp_path, shuffle))
    assert verdict["cause"] in ("loss", "unknown")
    assert verdict["slow"] == 5


@pytest.mark.parametrize(
    ("name", "missed", "cause"),
    [("healthy-pauses.client", 17, "healthy"), ("nagle-tls.server", 15, "nagle")],
)
def test_a_request_or_an_ack_that_the_capture_missed_changes_no_verdict(
    name, missed, cause, tmp_path
):
    trace = altered(name, tmp_path, lambda number, frame: None if number == missed else frame)
    assert first_verdict(trace)["cause"] == cause
