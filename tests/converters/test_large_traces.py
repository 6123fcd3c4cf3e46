"""What keeps a conversion fast must not change what is drawn."""

import json
import os

import numpy as np
import pyarrow as pa
import pytest

import tracekit
from tests.support.command import run_tracekit
from tests.support.environment import unpacked
from tests.support.internals import patch
from tracekit.columns.parts import in_parts


def drawn_slices(path, output, **options):
    tracekit.load(path, **options).write(output)
    events = json.loads(output.read_text())["traceEvents"]
    kept = ("cat", "name", "ts", "dur", "args")
    return sorted(json.dumps([e.get(key) for key in kept]) for e in events if e["ph"] == "X")


@pytest.mark.parametrize(("no_correlate", "category"), [(False, "exchange"), (True, "span")])
def test_small_parts_draw_the_same_slices(monkeypatch, tmp_path, no_correlate, category):
    path, output = unpacked("protocols") / "clients/h2-load.pcap", tmp_path / "out.json"
    whole = drawn_slices(path, output, no_correlate=no_correlate)
    patch(monkeypatch, exchanges_per_part=7, spans_per_part=7, buffer_batch_rows=16)
    assert drawn_slices(path, output, no_correlate=no_correlate) == whole
    assert sum(each.startswith(f'["{category}"') for each in whole) > 3 * 7


def test_rows_in_any_order_reach_their_parts():
    parts = np.random.default_rng(0).choice([-1, 1, 2, 4, 5], 200)
    parts[:60] = 1
    rows = pa.table({"row": np.arange(len(parts))})
    dealt = in_parts(rows.schema, rows.to_batches(20), np.split(parts, 10), 7)
    expected = [np.flatnonzero(parts == part).tolist() for part in range(7)]
    assert [part["row"].to_pylist() for part in dealt] == expected


def test_a_part_is_yielded_before_later_batches_are_read():
    rows = pa.table({"row": np.arange(30)})
    batches = iter(rows.to_batches(10))
    first = next(in_parts(rows.schema, batches, np.split(np.arange(30) // 15, 3), 2))
    assert (len(first), len(list(batches))) == (15, 1)


@pytest.mark.parametrize("flags", [(), ("--no-correlate",)])
def test_a_small_pcap_converts_without_duckdb(tmp_path, flags):
    path = unpacked("protocols") / "clients/pg-tls.pcap"
    profiled = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = run_tracekit("convert", path, "-o", tmp_path / "out.pftrace", *flags, env=profiled)
    assert "pyarrow" in imports.stderr
    assert "duckdb" not in imports.stderr.replace(str(tmp_path), "")
