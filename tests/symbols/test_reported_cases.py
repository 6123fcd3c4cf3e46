"""Inputs with the traits of public bug reports, each with a query and its right answer."""

import json

import pytest

import tracekit
from tests.support.environment import shared


@pytest.mark.parametrize(
    "name", ["minidebuginfo-program.tar.gz", "jit-in-memfd.tar.gz", "simpleperf-jit.data"]
)
def test_samples_are_named(name):
    cases = json.loads(shared("faults/cases/cases.json").read_text())
    [case] = (case for case in cases if case["file"] == name)
    trace = tracekit.load(shared(f"faults/cases/{name}"))
    assert trace.sql(case["sql"]).to_pylist() == case["expected"]
