"""Captures that change while they are read, and a temporary folder that cannot be used."""

import json
import os
from itertools import count

import pytest

import tracekit
from tests.support.command import run_tracekit
from tests.support.environment import SAMPLES
from tests.support.internals import patch
from tests.support.samples import sample_bytes

CHANGED = "it shrank or was overwritten while it was read"
SPAN = {"traceId": "1" * 32, "name": "work", "timestamp": 10**15, "duration": 5}
SPANS = json.dumps([SPAN | {"id": f"{n:016x}"} for n in range(1, 2001)]).encode()
CAPTURES = {
    "web/perf.data": "select raw_ts, tid from samples",
    "web/eth0.pcap": "select raw_ts, len from packets",
    "dom0/xentrace.bin": "select raw_ts, cpu, name from events",
    "spans": "select span_id from spans",
}


def shrink(path):
    os.truncate(path, path.stat().st_size // 2 + 1)


def empty(path):
    os.truncate(path, 24)


def write_on_after_truncation(path):
    size = path.stat().st_size
    empty(path)
    os.truncate(path, size + 100)


def replace(path):
    path.rename(path.with_suffix(".old"))
    path.write_bytes(b"a new recording")


def grow(path):
    with path.open("ab") as file:
        file.write(b" ")


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Read a capture in small steps, changing it at one. Give its rows, its codes and the steps."""
    patch(
        monkeypatch,
        pcap_chunk_bytes=16 << 10,
        perf_chunk_bytes=16 << 10,
        xentrace_chunk_bytes=16 << 10,
        perf_window_bytes=256 << 10,
        xentrace_buffer_bytes=16 << 10,
        json_read_bytes=16 << 10,
    )
    path, preadv = tmp_path / "capture", os.preadv

    def read(name, change=None, at=None):
        path.write_bytes(SPANS if name == "spans" else sample_bytes(name))
        steps, capture = count(), path.stat()

        def step(*_):
            if next(steps) == at:
                change(path)

        def stepping(descriptor, *arguments):
            # Tables that spilled are read back through the same call.
            if os.path.samestat(os.fstat(descriptor), capture):
                step()
            return preadv(descriptor, *arguments)

        monkeypatch.setattr(os, "preadv", stepping)
        if name == "spans":
            patch(monkeypatch, advance_progress=step)
        trace = tracekit.load(path)
        rows = {tuple(row.values()) for row in trace.sql(CAPTURES[name]).to_pylist()}
        return rows, trace.table("diagnostics")["code"].to_pylist(), next(steps)

    return read


@pytest.mark.parametrize("name", CAPTURES)
def test_a_capture_that_shrinks_gives_true_records_and_a_warning(read, name):
    whole, _, steps = read(name)
    for at in (steps // 3, steps * 2 // 3):
        rows, codes, _ = read(name, shrink, at)
        assert "input_changed" in codes
        assert rows < whole
        assert len(rows) > len(whole) / 4


@pytest.mark.parametrize("change", [empty, write_on_after_truncation])
@pytest.mark.parametrize("name", CAPTURES)
def test_a_capture_that_is_emptied_is_blamed_whenever_that_happens(read, name, change):
    whole, _, steps = read(name)
    for at in range(0, steps, -(-steps // 6)):
        try:
            rows, codes, _ = read(name, change, at)
        except tracekit.TracekitError as error:
            said = CHANGED in str(error)
        else:
            said = "input_changed" in codes
            assert rows <= whole
        assert said


@pytest.mark.parametrize("change", [grow, replace])
def test_growing_or_being_renamed_costs_nothing(read, change):
    assert read("web/eth0.pcap", change, 3)[:2] == read("web/eth0.pcap")[:2]


@pytest.mark.parametrize("folder", ["missing", "file"])
def test_an_unusable_tmpdir_is_named_once(tmp_path, folder):
    (tmp_path / "file").touch()
    environment = os.environ | {"TMPDIR": str(tmp_path / folder), "TEMP": str(tmp_path)}
    query = ("query", "select count(*) from packets", SAMPLES / "web/eth0.pcap.zst")
    result = run_tracekit(*query, env=environment)
    (notice,) = result.stderr.splitlines()
    assert notice.startswith(f"warning: cannot write to TMPDIR, {tmp_path / folder} (")
    assert notice.endswith(f"go to {tmp_path} instead")
    assert "411" in result.stdout
