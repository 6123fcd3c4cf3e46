"""Time `tracekit latency` on two large pcaps, beside `tcpdump -ttnr` printing both.

    python -m tests.benchmarks.matching [--packets N] [--runs N] [--traffic udp|tcp]

The pcaps are generated, because a repeated capture repeats its ids: 64 clients take turns at
100,000 exchanges a second, and one UDP request in a thousand is dropped between the two points.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.measuring import TRACEKIT, hardware, measure

CLIENTS, SPACING_NS, DROP_EVERY = 64, 10_000, 1000
START_NS = 1_700_000_000 * 10**9
PAYLOAD_BYTES = 64
EXCHANGES_PER_CHUNK = 1 << 17
# When a request and its reply pass each point, after the request's start.
POINTS = {"client": (0, 95_000), "server": (31_000, 64_000)}

PCAP_HEADER = np.array([0xA1B23C4D, 4 << 16 | 2, 0, 0, 65535, 1], "<u4").tobytes()
RECORD = [("seconds", "<u4"), ("ns", "<u4"), ("captured", "<u4"), ("length", "<u4")]
ETHERNET = [("macs", "V12"), ("ether_type", ">u2")]
IP = [
    *(("version", ">u2"), ("ip_length", ">u2"), ("id", ">u2"), ("fragment", ">u2")),
    *(("ttl", "u1"), ("protocol", "u1"), ("ip_sum", ">u2"), ("src", ">u4"), ("dst", ">u4")),
]
PORTS = [("src_port", ">u2"), ("dst_port", ">u2")]
TRANSPORTS = {
    "udp": [("udp_length", ">u2"), ("sum", ">u2")],
    "tcp": [("seq", ">u4"), ("ack", ">u4"), ("flags", ">u2"), ("window", ">u2"), ("sum", ">u4")],
}
PAYLOAD = [("number", ">u4"), ("padding", f"V{PAYLOAD_BYTES - 4}")]


def frames(numbers, is_reply, times, traffic):
    rows = np.zeros(len(numbers), RECORD + ETHERNET + IP + PORTS + TRANSPORTS[traffic] + PAYLOAD)
    turn, client = np.divmod(numbers, CLIENTS)
    rows["seconds"], rows["ns"] = np.divmod(times, 10**9)
    rows["captured"] = rows["length"] = rows.itemsize - 16
    rows["ether_type"], rows["version"], rows["ttl"] = 0x0800, 0x4500, 64
    rows["ip_length"], rows["id"], rows["number"] = rows["length"] - 14, turn + 1, numbers
    for end, is_server in (("src", is_reply), ("dst", ~is_reply)):
        rows[end] = np.where(is_server, 0xC0000201, 0xC6336400 + client)
        rows[f"{end}_port"] = np.where(is_server, 9000, 40000 + client)
    if traffic == "udp":
        rows["protocol"], rows["udp_length"] = 17, 8 + PAYLOAD_BYTES
    else:
        rows["protocol"], rows["flags"] = 6, 0x5018
        rows["seq"], rows["ack"] = turn * PAYLOAD_BYTES, (turn + is_reply) * PAYLOAD_BYTES
    return rows[np.argsort(times, kind="stable")]


def write_pcaps(folder, packets, traffic):
    for point, (request_ns, reply_ns) in POINTS.items():
        with (folder / f"{point}.pcap").open("wb") as file:
            file.write(PCAP_HEADER)
            for first in range(0, packets // 2, EXCHANGES_PER_CHUNK):
                asked = np.arange(first, min(first + EXCHANGES_PER_CHUNK, packets // 2))
                arrived = asked[(asked % DROP_EVERY != DROP_EVERY // 2) | (traffic == "tcp")]
                numbers = np.append(asked if point == "client" else arrived, arrived)
                is_reply = np.arange(len(numbers)) >= len(numbers) - len(arrived)
                times = START_NS + numbers * SPACING_NS + np.where(is_reply, reply_ns, request_ns)
                frames(numbers, is_reply, times, traffic).tofile(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--packets", type=int, default=1_000_000, help="in each pcap")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--traffic", choices=TRANSPORTS, default="udp")
    arguments = parser.parse_args()
    commands = {
        "tcpdump, client": ["tcpdump", "-ttnr", "host/client.pcap"],
        "tcpdump, server": ["tcpdump", "-ttnr", "host/server.pcap"],
        "tracekit query": [TRACEKIT, "query", "select count(*) from hops", "host"],
        "tracekit latency": [TRACEKIT, "latency", "host"],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "host").mkdir()
        write_pcaps(Path(folder, "host"), arguments.packets, arguments.traffic)
        costs = measure(list(commands.values()), folder, arguments.runs)
    print(f"2 pcaps of {arguments.packets:,} {arguments.traffic} packets, on {hardware()}")
    peer_s = costs[0].wall_s + costs[1].wall_s
    for name, cost in zip(commands, costs, strict=True):
        print(
            f"{name:18}{cost.wall_s:7.2f} s{cost.cpu_s:7.2f} s of CPU{cost.peak_mb:7.0f} MB"
            f"{cost.wall_s / peer_s:6.2f}x tcpdump on both"
        )


if __name__ == "__main__":
    main()
