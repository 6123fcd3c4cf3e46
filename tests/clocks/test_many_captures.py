"""Dozens of captures, on clocks that are offset and drift, against the truth that made them."""

import shutil

import numpy as np
import pytest

from tests.support import fleets
from tests.support.internals import original, patch
from tests.support.scenes import Solved, recordings
from tracekit.model.clocks import RelativeErrors
from tracekit.pipeline.load import load_trace

COUNT, REQUESTS = 30, 40


def aligned(folder, paths, **traits):
    fleet = fleets.write_fleet(folder, paths, REQUESTS, **traits)
    return fleet, load_trace([folder], {}).tables


def assert_honest(fleet, clocks):
    assert {row["status"] for row in clocks} == {"reference", "aligned"}
    true, bounds = fleet.errors(clocks).T
    assert (true <= bounds).all()
    return true, bounds


@pytest.fixture
def compared(monkeypatch):
    """The pairs of captures whose packets were compared."""
    pairs, link = [], original("link_captures")
    patch(monkeypatch, link_captures=lambda *pair: pairs.append(pair) or link(*pair))
    return pairs


@pytest.mark.parametrize("shape", [fleets.star, fleets.path, fleets.line, fleets.mesh])
def test_every_clock_is_within_its_error_and_every_request_is_followed(tmp_path, shape, compared):
    paths = shape(COUNT)
    fleet, tables = aligned(tmp_path, paths)
    true, _ = assert_honest(fleet, tables.rows("clocks"))
    assert true.max() < 100e3
    assert len(compared) <= 3 * COUNT
    answered = tables.sql("select count(dur) as n from exchanges").to_pylist()
    assert answered == [{"n": len(paths) * REQUESTS}]
    hops = tables.sql("select count(*) as n, min(dur) > 0 as is_forward from hops").to_pylist()
    crossed = 2 * REQUESTS * sum(len(path) - 1 for path in paths)
    assert hops[0]["is_forward"]
    assert hops[0]["n"] >= crossed


def test_neighbours_on_a_path_are_found_though_captures_miss_packets(tmp_path):
    (path,) = fleets.path(COUNT)
    fleet, tables = aligned(tmp_path, [path], loss=0.03)
    clocks = tables.rows("clocks")
    assert_honest(fleet, clocks)
    between = RelativeErrors(clocks).among([f"m{machine:04}/eth0.pcap" for machine in path])
    # No hop takes over 60 µs, plus its jitter.
    assert 0 < np.diagonal(between, 1).min() <= np.diagonal(between, 1).max() < 100e3


def test_patches_bound_errors_as_tightly_as_the_whole_group(tmp_path, monkeypatch):
    fleets.write_fleet(tmp_path, fleets.mesh(20), REQUESTS)

    def bounds(patch_clocks):
        patch(monkeypatch, clocks_per_patch=patch_clocks)
        pieces = Solved(recordings(tmp_path).values()).alignment.pieces
        return np.array([piece.error_ns for piece in pieces])

    whole, patched = bounds(20), bounds(4)
    assert (whole - 1 <= patched).all()
    assert (patched <= 1.1 * whole).all()


def test_a_ring_of_one_way_traffic_bounds_every_clock(tmp_path):
    fleet, tables = aligned(tmp_path, fleets.ring(COUNT), replies=False)
    assert_honest(fleet, tables.rows("clocks"))


def test_unrelated_captures_are_not_compared(tmp_path, compared):
    _, tables = aligned(tmp_path, fleets.pairs(COUNT))
    groups = [row["_group"] for row in tables.rows("clocks")]
    assert groups[::2] == groups[1::2]
    assert len(set(groups)) == len(compared) == COUNT // 2


def test_loose_files_of_one_path_become_a_machine_each(tmp_path):
    fleets.write_fleet(tmp_path, fleets.path(COUNT), REQUESTS)
    for home in list(tmp_path.iterdir()):
        shutil.move(home / "eth0.pcap", home.with_suffix(".pcap"))
        home.rmdir()
    assert len(load_trace([tmp_path], {}).tables.rows("machines")) == COUNT


def test_a_step_in_the_middle_of_a_path_leaves_the_others_true(tmp_path):
    (path,) = fleets.path(COUNT)
    fleet = fleets.write_fleet(tmp_path, [path], REQUESTS)
    found, stepped = dict(recordings(tmp_path)), f"m{path[COUNT // 2]:04}/eth0.pcap"
    middle = found[stepped].times()[REQUESTS] - 1
    found[stepped] = found[stepped].retimed(lambda raw: raw + (raw > middle) * 10**9)
    solved = Solved(found.values())
    assert (stepped, "clock_stepped") in solved.warnings()
    assert_honest(fleet, [vars(p) for p in solved.alignment.pieces if p.source != stepped])
