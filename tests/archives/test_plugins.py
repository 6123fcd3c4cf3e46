"""Readers and converters from other packages."""

import tomllib

from tests.archives.support import HERE, TROUBLE, pcap_of, rows_of, with_plugins
from tests.support.command import run_tracekit
from tests.support.environment import ROOT
from tests.support.samples import lay_out

EXAMPLE = HERE / "example_plugin"
GAUGES = b"# gauges\n1700000000000000000 load 0.5\noops\n1700000001000000000 load 2.25\n"


def test_the_manual_shows_the_example_as_it_is():
    manual = (ROOT / "docs/extending.md").read_text()
    for name in ("pyproject.toml", "tracekit_gauges.py"):
        assert (EXAMPLE / name).read_text() in manual


def test_the_example_reads_and_writes(tmp_path):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    environment = with_plugins(tmp_path, project["entry-points"]["tracekit.plugins"], EXAMPLE)
    archive, out = lay_out(tmp_path / "in", {"load.log": GAUGES}), tmp_path / "out"
    result = run_tracekit("batch", archive, "-o", out, "--to", "store,peaks", env=environment)
    assert "1 lines were skipped, such as line 3" in result.stderr
    assert (out / "load.log.peaks").read_text() == "load: 2.25\n"
    assert rows_of("query", "select ts, value from counters", "--archive", out) == [
        {"ts": 1_700_000_000 * 10**9, "value": 0.5},
        {"ts": 1_700_000_001 * 10**9, "value": 2.25},
    ]


def test_a_broken_plugin_costs_one_warning(tmp_path):
    broken = {
        "absent": ("no_such_module:PLUGIN", "ModuleNotFoundError"),
        "blind": ("troublesome_plugin:BLIND", "failed to examine a file"),
        "future": ("troublesome_plugin:FUTURE", "version 2 of the protocol"),
        "mistaken": ("troublesome_plugin:read", "is no tracekit.plugin.Plugin"),
        "usurper": ("troublesome_plugin:USURPER", ".pftrace is taken"),
    }
    environment = with_plugins(tmp_path, {name: target for name, (target, _) in broken.items()})
    folder = lay_out(tmp_path / "in", {"a.pcap": pcap_of(3), "b": b"text", "c": b"text"})
    result = run_tracekit("convert", folder, "-o", tmp_path / "a.pftrace", env=environment)
    assert (tmp_path / "a.pftrace").exists()
    for name, (_, reason) in broken.items():
        start = f"warning: the plug-in {name} (some-package 1.0)"
        (line,) = [line for line in result.stderr.splitlines() if line.startswith(start)]
        assert reason in line


def test_a_reader_that_fails_loses_only_its_own_file(tmp_path):
    files = {"a.pcap": pcap_of(3), "raises": b"trouble raise", "mistypes": b"trouble mistype"}
    folder, environment = lay_out(tmp_path / "in", files), with_plugins(tmp_path, TROUBLE)
    query = ("query", "select distinct source from counters", folder, "--format", "csv")
    result = run_tracekit(*query, env=environment)
    assert result.stdout == 'source\n"a.pcap"\n'
    assert result.stderr.count("the plug-in trouble (some-package 1.0) failed") == 2


def test_a_converter_that_fails_leaves_no_output(tmp_path):
    folder, output = lay_out(tmp_path / "in", {"a.pcap": pcap_of(3)}), tmp_path / "a.trouble"
    environment = with_plugins(tmp_path, TROUBLE)
    result = run_tracekit("convert", folder, "-o", output, env=environment, status=1)
    assert "ZeroDivisionError: no good" in result.stderr
    assert not output.exists()
