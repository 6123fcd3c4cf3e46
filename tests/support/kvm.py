"""Recordings of a KVM host, and their truth."""

import csv
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest

import tracekit
from tests.support.environment import shared, unpacked

CHECKED_IN = ("noisy-guest", "throttled-busy")
IN_LAB = ("quiet", "halt-polling", "host-process", "throttled", "trace-cmd", "smp-http", "unpinned")
every_set = pytest.mark.parametrize("name", [*CHECKED_IN, *IN_LAB])


def folder(name):
    return unpacked("kvm") / f"kvm-{name}" if name in CHECKED_IN else shared(f"labs/kvm/kvm-{name}")


def truth(name):
    return json.loads((folder(name) / "truth/truth.json").read_text())


def rows_of(name, path):
    with (folder(name) / path).open() as file:
        return list(csv.DictReader(file))


@cache
def loaded(name, part="host"):
    """`part` is `whole`, `host`, or `bare`: the host without side files."""
    captures = folder(name) / "captures"
    if part != "bare":
        return tracekit.load(captures / "host" if part == "host" else captures)
    with tempfile.TemporaryDirectory() as bare:
        for pattern in ("*.pcap", "perf.data*", "trace.dat"):
            for path in (captures / "host").glob(pattern):
                shutil.copyfile(path, Path(bare, path.name))
        return tracekit.load(bare)


def ask(trace, query):
    return [tuple(row.values()) for row in trace.sql(query).to_pylist()]
