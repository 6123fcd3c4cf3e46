"""KVM guests, against the offsets and drifts that were measured from KVM's own TSC offsets."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.environment import exhaustive
from tests.support.kvm import folder, rows_of, truth
from tests.support.scenes import Solved, recordings
from tracekit.columns.arrow import is_in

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


def parts_of(name):
    """Return a set's recordings of the host, and those of its guests."""
    captures = recordings(folder(name) / "captures").values()
    host = [recording for recording in captures if recording.row["machine"] == "host"]
    return host, [recording for recording in captures if recording.row["machine"] != "host"]


def guests_of(name):
    return truth(name)["guests"]


def true_times(name, recording):
    """Put a guest's raw times on the host's wall clock."""
    clock, raw = guests_of(name)[recording.row["machine"]]["clock"], recording.times()
    kind = "realtime" if recording.clock["kind"] == "wall" else "monotonic"
    reading = rows_of(name, "truth/host/clocks.csv")[0]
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


def test_interrupts_alone_place_a_guest_that_only_spins():
    host, guests = parts_of("noisy-guest")
    (hog,) = (guest for guest in guests if guest.row["machine"] == "hog")

    def never_stopped(recording):
        states = recording.tables.get("vcpu_states")
        if states is None:
            return recording
        running = states.filter(is_in(states["state"], "running"))
        return replace(recording, tables=recording.tables | {"vcpu_states": running}).without(
            "slices"
        )

    result = Solved([*map(never_stopped, host), hog])
    errors = np.abs(result.place(hog.source, hog.times()) - true_times("noisy-guest", hog))
    assert errors.max() <= result.error_at(hog.source, hog.times()).min() <= 100_000
