"""Captures of many machines that exchange UDP requests, each stamped by its own wrong clock."""

import struct
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

START_NS = 1_750_000_000 * 10**9
PERIOD_NS = 50_000_000
_FILE_HEADER = struct.pack("<IHH8xII", 0xA1B23C4D, 2, 4, 65535, 1)


def star(count):
    """Each shape lists paths: the machines that see a request, from its client to its server."""
    return [[client, count - 1] for client in range(count - 1)]


def path(count):
    return [np.random.default_rng(count).permutation(count).tolist()]


def line(count):
    return [list(pair) for pair in pairwise(range(count))]


def mesh(count):
    """Each machine calls the next, and two others."""
    random = np.random.default_rng(count)
    hops = [(1, *random.integers(2, count, 2).tolist()) for _ in range(count)]
    return [[client, (client + hop) % count] for client in range(count) for hop in hops[client]]


def pairs(count):
    return [[client, client + 1] for client in range(0, count, 2)]


def ring(count):
    return [[client, (client + 1) % count] for client in range(count)]


SHAPES = {shape.__name__: shape for shape in (star, path, line, mesh, pairs)}


@dataclass(frozen=True)
class Fleet:
    """Machine `m` shows the time `t` after `START_NS` as `t + offsets[m] + t * drifts[m]`."""

    offsets: np.ndarray
    drifts: np.ndarray

    def shown(self, machine, times):
        return START_NS + np.rint(
            times * (1 + self.drifts[machine]) + self.offsets[machine]
        ).astype(np.int64)

    def true(self, machine, raw):
        return (raw - START_NS - self.offsets[machine]) / (1 + self.drifts[machine])

    def errors(self, clocks):
        """Given the rows of `clocks`, list the true error and `error_ns` of each aligned piece."""
        (reference,) = {machine_of(row) for row in clocks if row["status"] == "reference"}
        found = []
        for row in (row for row in clocks if row["status"] == "aligned"):
            raw = np.array([row["raw_from"], row["raw_to"]])
            right = self.shown(reference, self.true(machine_of(row), raw)) - row["ts_at_from"]
            placed = (raw - raw[0]) * row["ns_per_tick"]
            found.append((np.abs(placed - right).max(), row["error_ns"]))
        return np.array(found)


def machine_of(row):
    return int(row["source"][1:5])


def write_fleet(folder, paths, requests=100, replies=True, loss=0.0):
    """A hop takes 20 to 60 µs, another each way, plus jitter. A capture misses a share `loss`."""
    random, count = np.random.default_rng(1), max(map(max, paths)) + 1
    fleet = Fleet(random.uniform(-2e9, 2e9, count), random.uniform(-100e-6, 100e-6, count))
    seen = [[] for _ in range(count)]
    for number, machines in enumerate(paths):
        times = (np.arange(requests) + random.uniform(0, 0.2, requests)) * PERIOD_NS
        for is_reply, way in enumerate([machines, machines[::-1]][: 1 + replies]):
            frames = [_frame(way, number, is_reply, request) for request in range(requests)]
            for hop, machine in enumerate(way):
                times = times + random.uniform(20e3, 60e3) + random.exponential(5e3, requests)
                routed = [
                    frame[:22] + bytes([255 - min(hop, 254)]) + frame[23:] for frame in frames
                ]
                stamped = zip(fleet.shown(machine, times).tolist(), routed, strict=True)
                seen[machine] += [packet for packet in stamped if random.random() >= loss]
    for machine, packets in enumerate(seen):
        records = (
            struct.pack("<IIII", *divmod(time, 10**9), len(frame), len(frame)) + frame
            for time, frame in sorted(packets)
        )
        (home := folder / f"m{machine:04}").mkdir(parents=True)
        (home / "eth0.pcap").write_bytes(_FILE_HEADER + b"".join(records))
    return fleet


def _frame(way, number, is_reply, request):
    ports = (7000, 30000 + number) if is_reply else (30000 + number, 7000)
    addresses = (0x0A010001 + 256 * machine for machine in (way[0], way[-1]))
    ip = struct.pack("!BxHH2xBB2xII", 0x45, 40, request + 1, 64, 17, *addresses)
    return (
        bytes(12)
        + b"\x08\x00"
        + ip
        + struct.pack("!HHH2xIII", *ports, 20, number, is_reply, request)
    )
