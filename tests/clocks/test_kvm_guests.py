"""KVM guests, against the offsets and drifts that were measured from KVM's own TSC offsets."""

import csv
import json

import numpy as np
import pytest

from tests.support.environment import exhaustive, shared
from tests.support.scenes import Solved, recordings

SETS = ["noisy-guest", "smp-http"]
SETS += exhaustive(
    [
        "quiet",
        "host-process",
        "throttled",
        "throttled-busy",
        "trace-cmd",
        "unpinned",
        "halt-polling",
    ]
)


def folder_of(name):
    return shared(f"labs/kvm/kvm-{name}")


def parts_of(name):
    """Return a set's recordings of the host, and those of its guests."""
    captures = recordings(folder_of(name) / "captures").values()
    host = [recording for recording in captures if recording.row["machine"] == "host"]
    return host, [recording for recording in captures if recording.row["machine"] != "host"]


def guests_of(name):
    return json.loads((folder_of(name) / "truth/truth.json").read_text())["guests"]


def true_times(name, recording):
    """Put a guest's raw times on the host's wall clock."""
    clock, raw = guests_of(name)[recording.row["machine"]]["clock"], recording.times()
    kind = "realtime" if recording.clock["kind"] == "wall" else "monotonic"
    with (folder_of(name) / "truth/host/clocks.csv").open() as file:
        reading = next(csv.DictReader(file))
    times = raw - clock[f"{kind}_minus_host_ns"] - int(reading[f"{kind}_ns"])
    times += int(reading["realtime_ns"])
    gained = (times - clock["at_host_realtime_ns"]) * clock[f"{kind}_drift_ppm"] * 1e-6
    return times - gained.astype(np.int64)


@pytest.mark.parametrize("name", SETS)
def test_guests_are_placed_at_the_truth_in_one_piece(name):
    host, guests = parts_of(name)
    result = Solved(host + guests)
    assert not result.warnings()
    assert result.status("host/veth-client.pcap") == "reference"
    for guest in guests:
        (piece,) = result.pieces(guest.source)
        assert piece.error_ns < 60_000
        # perf's default clock has no truth.
        if guest.clock["kind"] != "perf":
            errors = np.abs(result.place(guest.source, guest.times()) - true_times(name, guest))
            assert errors.max() <= min(piece.error_ns, 10_000)


@pytest.mark.parametrize("name", SETS)
def test_each_capture_finds_its_guest_without_names(name):
    """In smp-http, db has a CPU to itself, so that only its interrupts can be searched by."""
    host, guests = parts_of(name)
    whole = Solved(host + guests)
    for guest in guests:
        alone, raw = guest.on("guest"), guest.part(0.1, 0.9).times()
        result = Solved([*(recording.unnamed() for recording in host), alone])
        assert result.machines["guest"].domain == guests_of(name)[guest.row["machine"]]["qemu_pid"]
        assert result.machines["host"].domain is None
        moved = np.abs(result.place(alone.source, raw) - whole.place(guest.source, raw))
        assert moved.max() < 50_000


@pytest.mark.parametrize(
    ("one", "other"), [("noisy-guest", "smp-http"), ("smp-http", "noisy-guest")]
)
def test_guests_of_another_run_are_unaligned(one, other):
    host, strangers = parts_of(one)[0], parts_of(other)[1]
    result = Solved([*(recording.unnamed() for recording in host), *strangers])
    assert {result.status(stranger.source) for stranger in strangers} == {"unaligned"}
