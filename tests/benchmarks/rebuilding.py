"""Time the rebuilding of HTTP beside tshark: `python -m tests.benchmarks.rebuilding`."""

import argparse
import json
import random
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import TRACEKIT, hardware, measure
from tests.support.pcaps import Tap

QUERY = "select ts, dur, trace_id, name, attributes from spans where kind = 'client'"
REQUEST = (
    b"GET /item/%d?view=full HTTP/1.1\r\nHost: shop.example\r\nUser-Agent: benchmark/1.0\r\n"
    b"Accept: */*\r\nAccept-Encoding: gzip\r\ntraceparent: 00-%032x-%016x-01\r\n\r\n"
)
REPLY = b"HTTP/1.1 200 OK\r\nContent-Type: application/%b\r\nContent-Length: %d\r\n\r\n%b"
ITEMS = json.dumps([{"id": number, "name": "item", "price": 9.5} for number in range(25)]).encode()
# The type of the replies, and the bodies from which each is drawn.
WORKLOADS = {
    "300-byte replies": (b"octet-stream", [bytes(300)]),
    "1 kB JSON replies": (b"json", [ITEMS]),
    "every eighth reply 100 kB": (b"octet-stream", [bytes(300)] * 7 + [bytes(100_000)]),
    "10 MB downloads": (b"octet-stream", [bytes(10**7)]),
}
OPEN_CONNECTIONS, REQUESTS_PER_CONNECTION = 50, 100


def write_capture(path, megabytes, kind, bodies):
    """Write keep-alive connections that come and go, with every request and id distinct."""
    generator, tap, number = random.Random(0), Tap(), 0
    with path.open("wb") as file:
        file.write(tap.take(header=True))
        while file.tell() < megabytes * 10**6:
            connections = [tap.connect() for _ in range(OPEN_CONNECTIONS)]
            for connection in connections * REQUESTS_PER_CONNECTION:
                number, body = number + 1, generator.choice(bodies)
                ids = generator.getrandbits(128), generator.getrandbits(64)
                connection.ask(REQUEST % (number, *ids))
                connection.answer(REPLY % (kind, len(body), body), size=1448)
                connection.client.send(b"")
                file.write(tap.take())
                if file.tell() >= megabytes * 10**6:
                    break
            for connection in connections:
                connection.close()
    return number


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="runs of each command")
    parser.add_argument("--megabytes", type=int, default=200, help="the size of each capture")
    arguments = parser.parse_args()
    print(f"Wall (CPU) seconds, the median of {arguments.runs} runs, on {hardware()}.\n")
    print("| Capture | Requests | tshark | Rebuilding | Faster | With exchanges | Faster | Peak |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(prefix="tracekit-bench-") as folder:
        path = Path(folder, "http.pcap")
        for title, workload in WORKLOADS.items():
            requests = write_capture(path, arguments.megabytes, *workload)
            ours = [TRACEKIT, "query", QUERY, path, "--format", "csv"]
            commands = [["tshark", "-nr", path, "-Y", "http"], [*ours, "--no-correlate"], ours]
            peer, *own = costs = measure(commands, folder, arguments.runs)
            times = [f"{cost.wall_s:.1f} ({cost.cpu_s:.1f})" for cost in costs]
            gains = [f"{peer.wall_s / c.wall_s:.1f} ({peer.cpu_s / c.cpu_s:.1f})" for c in own]
            print(
                f"| {title} | {requests:,} | {times[0]} | {times[1]} | {gains[0]} | {times[2]} "
                f"| {gains[1]} | {max(cost.peak_mb for cost in own):.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
