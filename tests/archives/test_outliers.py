"""Which machines are unlike the rest: on real windows, and on mixes with a known answer."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tracekit
from tests.archives.support import rows_of
from tests.support.command import run_tracekit
from tests.support.environment import shared
from tracekit.analysis.outliers.clustering import find_outliers
from tracekit.batch.querying import Archive
from tracekit.store.disk.manifest import FORMAT_VERSION, Manifest
from tracekit.text import format_time

WINDOW_NS = 500_000_000


def write_windows(name, folder, numbers):
    """Cut a set's three seconds of requests into half seconds."""
    whole = folder.parent / f"{name}.tracekit"
    tracekit.load(shared(f"captures/{name}/captures")).write(whole)
    first = "select min(ts) from packets where protocol = 'UDP'"
    start = tracekit.load(whole).sql(first)[0][0].as_py()
    folder.mkdir()
    for number in numbers:
        begin, end = (format_time(start + n * WINDOW_NS) for n in (number, number + 1))
        tracekit.load(whole, start=begin, end=end).write(folder / f"{name}-{number}.tracekit")
    return folder


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    return write_windows("quiet", tmp_path_factory.mktemp("sets") / "windows", range(6))


def test_no_quiet_window_is_flagged(quiet):
    printed = run_tracekit("outliers", quiet).stdout
    assert printed.startswith("None of 18 machines in 6 traces is unlike the rest.")


@pytest.mark.parametrize("name", ["contended-credit", "contended-credit2"])
def test_a_contended_window_is_singled_out(quiet, tmp_path, name):
    folder = write_windows(name, tmp_path / "windows", [3])
    shutil.copytree(quiet, folder, dirs_exist_ok=True)
    rows = rows_of("outliers", folder)
    outliers = {row["machine"]: row for row in rows if row["outlier"]}
    assert {row["trace"] for row in rows if row["outlier"]} == {f"{name}-3"}
    assert outliers["web"]["reasons"].startswith("wait for a physical CPU")
    assert "CPU samples" in outliers["hog"]["reasons"]
    assert {row["cluster_size"] for row in rows if row["trace"].startswith("quiet")} == {6}


def judge(folder, shares_of_each, calls=2000, slow=None):
    """Make a store for each machine, with system calls drawn from its shares."""
    random = np.random.default_rng(1)
    for number, shares in enumerate(shares_of_each):
        machine, store = f"m{number}", folder / f"{number}.tracekit"
        names = [f"call{call}" for call in random.choice(len(shares), calls, p=shares)]
        durations = random.exponential(5e6 if number == slow else 5e4, calls).astype(np.int64)
        constant = {"category": ["syscall"] * calls, "machine": [machine] * calls}
        tables = {
            "slices": pa.table({"name": names, "dur": durations} | constant),
            "sources": pa.table({"machine": [machine]}),
        }
        store.mkdir()
        for name, table in tables.items():
            pq.write_table(table, store / f"{name}.parquet")
        counts = {name: table.num_rows for name, table in tables.items()}
        (store / "manifest.json").write_bytes(Manifest(FORMAT_VERSION, "0", {}, counts).to_json())
    return {v.subject.machine: v for v in find_outliers(Archive(folder, {}).tables())}


def flagged(verdicts):
    return {machine for machine, verdict in verdicts.items() if verdict.differences}


def test_two_roles_are_two_clusters_and_the_odd_ones_are_told_from_their_own(tmp_path):
    web, database, odd = [0.9, 0.1, 0, 0], [0, 0.1, 0.9, 0], [0.3, 0.05, 0, 0.65]
    verdicts = judge(tmp_path, [odd, *[web] * 7, *[database] * 5], slow=12)
    assert flagged(verdicts) == {"m0", "m12"}
    (difference,) = verdicts["m0"].differences
    assert (difference.aspect, difference.name, difference.usual) == ("syscalls", "call3", 0)
    assert difference.value == pytest.approx(0.65, abs=0.03)
    slowest = verdicts["m12"].differences[0]
    assert slowest.value / slowest.usual == pytest.approx(100, rel=0.3)
    assert [verdicts[f"m{number}"].cluster for number in range(1, 12)] == [1] * 7 + [2] * 4


def test_chance_in_small_samples_flags_nobody(tmp_path):
    verdicts = judge(tmp_path, [np.full(40, 1 / 40)] * 30, calls=50)
    assert {verdict.cluster for verdict in verdicts.values()} == {1}


def test_too_few_machines_are_not_compared(tmp_path):
    judge(tmp_path, [[1, 0], [1, 0], [0, 1]])
    assert run_tracekit("outliers", tmp_path).stdout.startswith("Not compared: 3,")
