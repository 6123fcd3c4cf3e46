"""A store is the same trace as its captures."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tracekit
from tests.support.environment import SAMPLES, exhaustive
from tests.support.internals import patch
from tracekit.model.catalog import TABLES
from tracekit.model.schema import is_public

PUBLIC_TABLES = list(filter(is_public, TABLES))


@pytest.fixture(scope="module")
def captures():
    return tracekit.load(SAMPLES)


@pytest.fixture
def own_store(store, tmp_path):
    return shutil.copytree(store, tmp_path / "copy.tracekit")


def manifest_of(store):
    return json.loads((store / "manifest.json").read_text())


def written(trace, path):
    trace.write(path, all_events=True)
    return path.read_bytes()


def test_every_table_is_the_same(captures, store):
    stored = tracekit.load(store)
    for name in {*PUBLIC_TABLES, *manifest_of(store)["tables"]}:
        assert stored.table(name) == captures.table(name), name


def test_a_query_gives_the_same_answer(captures, store):
    query = """
        select s.machine, f.symbol, count(*), min(e.ts) from samples s join stacks f using (stack)
        join perf.sched__sched_switch e on (e.source, e.ts) = (s.source, s.ts)
        group by all order by all
    """
    assert captures.sql(query).num_rows > 0
    assert tracekit.load(store).sql(query) == captures.sql(query)


@pytest.mark.parametrize("suffix", [".pftrace", *exhaustive([".json"])])
@pytest.mark.parametrize("options", [{}, {"start": "7s", "end": "7.3s"}])
def test_the_written_trace_is_the_same(store, tmp_path, suffix, options):
    direct = written(tracekit.load(SAMPLES, **options), tmp_path / f"direct{suffix}")
    assert written(tracekit.load(store, **options), tmp_path / f"stored{suffix}") == direct


def test_pyarrow_alone_reads_it(captures, store):
    for name, rows in manifest_of(store)["tables"].items():
        assert pq.read_table(store / f"{name}.parquet").num_rows == rows > 0
    expected = captures.table("packets")
    assert pq.read_table(store / "packets.parquet", columns=expected.column_names) == expected


def test_spilling_changes_nothing(captures, monkeypatch):
    patch(monkeypatch, spool_has_room=lambda size: False)
    spilled = tracekit.load(SAMPLES)
    for name in PUBLIC_TABLES:
        assert spilled.table(name) == captures.table(name), name


def test_columns_are_matched_by_name(captures, own_store, tmp_path):
    path = own_store / "packets.parquet"
    packets = pq.read_table(path).drop_columns("direction")
    pq.write_table(packets.add_column(0, "later", pa.repeat(1, len(packets))), path)
    stored = tracekit.load(own_store)
    assert stored.table("packets") == captures.table("packets")
    assert written(stored, tmp_path / "a.json") == written(captures, tmp_path / "b.json")


def test_only_a_newer_major_version_is_refused(own_store):
    def load_as(version):
        manifest = manifest_of(own_store) | {"format_version": version, "later": True}
        (own_store / "manifest.json").write_text(json.dumps(manifest))
        return tracekit.load(own_store)

    assert load_as("1.99").table("packets").num_rows > 0
    with pytest.raises(tracekit.TracekitError, match=r"format version 2\.0.*upgrade"):
        load_as("2.0")


def test_a_damaged_store_is_explained(own_store):
    (own_store / "packets.parquet").write_bytes(b"PAR1")
    with pytest.raises(tracekit.TracekitError, match=r"packets\.parquet.*damaged"):
        tracekit.load(own_store).sql("select count(*) from packets")


def test_a_store_is_read_alone_and_as_it_is(store):
    with pytest.raises(tracekit.TracekitError, match="alone"):
        tracekit.load(store, SAMPLES)
    with pytest.raises(tracekit.TracekitError, match="--tsc-hz cannot change a store"):
        tracekit.load(store, tsc_hz=2e9)


def test_enumerated_columns_hold_only_their_listed_values(captures):
    for table in TABLES.values():
        for column in filter(lambda column: column.values, table.columns):
            used = captures.sql(f'select distinct "{column.name}" from {table.name}').column(0)
            # A clock's `method` joins several values with `+`.
            values = {part for text in used.drop_null().to_pylist() for part in text.split("+")}
            assert values <= set(column.values), (table, column.name)


def test_damage_that_a_query_runs_into_gets_one_line(own_store):
    (own_store / "xen.sched_switch.parquet").unlink()
    with pytest.raises(
        tracekit.TracekitError, match=r"^\S+ this part .* convert the captures again$"
    ):
        tracekit.load(own_store).sql("select count(*) from events")


def test_an_open_store_outlasts_a_change_of_folder(captures, store, tmp_path, monkeypatch):
    monkeypatch.chdir(store.parent)
    trace = tracekit.load(store.name)
    monkeypatch.chdir(tmp_path)
    assert trace.table("packets") == captures.table("packets")


def test_an_open_store_never_answers_from_its_replacement(own_store):
    trace = tracekit.load(own_store)
    tracekit.load(SAMPLES / "web/eth0.pcap.zst").write(own_store)
    with pytest.raises(tracekit.TracekitError, match="was replaced"):
        trace.table("packets")


def test_a_store_that_holds_a_file_of_the_user_is_not_replaced(captures, own_store):
    (own_store / "mine.parquet").write_text("results")
    with pytest.raises(tracekit.TracekitError, match=r"would delete mine\.parquet"):
        captures.write(own_store)
    assert (own_store / "mine.parquet").exists()


@pytest.mark.parametrize("name", ["x.json", "x.tracekit"])
def test_a_private_output_stays_private(tmp_path, name):
    trace = tracekit.load(SAMPLES / "web/eth0.pcap.zst")
    trace.write(tmp_path / name)
    (tmp_path / name).chmod(0o700)
    trace.write(tmp_path / name)
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o700
