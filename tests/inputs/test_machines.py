"""Naming sources, and giving each its machine, side files and options."""

import shutil

import pytest

import tracekit
from tests.support.environment import SAMPLES
from tests.support.samples import lay_out

PCAP, PERF, KALLSYMS = "web/eth0.pcap", "hog/perf.data", "hog/kallsyms"


def machines(*inputs, **options):
    rows = tracekit.load(*inputs, no_correlate=True, **options).table("sources").to_pylist()
    return {row["source"]: row["machine"] for row in rows}


def test_each_subfolder_is_a_machine(tmp_path):
    lay_out(tmp_path, {"a/x.pcap": PCAP, "a/deep/y.pcap": PCAP, "b/x.pcap": PCAP})
    assert machines(tmp_path) == {"a/x.pcap": "a", "a/deep/y.pcap": "a", "b/x.pcap": "b"}


def test_folders_that_only_wrap_machines_are_none(tmp_path):
    lay_out(tmp_path, {"day/a/x.pcap": PCAP, "day/b/x.pcap": PCAP})
    assert machines(tmp_path) == {"day/a/x.pcap": "a", "day/b/x.pcap": "b"}


def test_names_are_lengthened_only_to_tell_two_apart(tmp_path):
    lay_out(tmp_path, {"one/web/x.pcap": PCAP, "one/db/x.pcap": PCAP, "two/web/x.pcap": PCAP})
    assert machines(tmp_path / "one", tmp_path / "two") == {
        "db/x.pcap": "db",
        "one/web/x.pcap": "one/web",
        "two/web/x.pcap": "two/web",
    }


def test_loose_files_share_the_host_name_that_one_states(tmp_path):
    lay_out(tmp_path, {"x.pcap": PCAP, "perf.data": PERF})
    assert machines(tmp_path) == {"perf.data": "hog", "x.pcap": "hog"}


def test_loose_files_of_two_hosts_are_two_machines(tmp_path):
    lay_out(tmp_path, {"1.data": PERF, "2.data": "web/perf.data"})
    assert machines(tmp_path) == {"1.data": "hog", "2.data": "web"}


def test_a_file_named_twice_is_read_once(tmp_path):
    lay_out(tmp_path, {"x.pcap": PCAP})
    assert list(machines(tmp_path, tmp_path / "x.pcap")) == ["x.pcap"]


def test_a_machine_never_gets_the_symbols_of_another(tmp_path):
    lay_out(tmp_path, {"a/perf.data": PERF, "a/symbols": KALLSYMS, "b/perf.data": PERF})
    # A user frame can be named in both, by a local library with the same build id.
    query = (
        "select machine, count(symbol) > 0 as named from samples where mode = 'kernel' "
        "group by all order by 1"
    )
    assert tracekit.load(tmp_path).sql(query)["named"].to_pylist() == [True, False]


def test_a_side_file_may_be_an_input_of_its_own():
    trace = tracekit.load(SAMPLES / "hog/perf.data.zst", SAMPLES / "hog/kallsyms.zst")
    assert trace.sql("select count(symbol) as n from samples")["n"][0].as_py() > 0


def test_other_files_and_stores_are_listed_as_ignored(tmp_path):
    lay_out(tmp_path, {"x.pcap": PCAP, "notes": b"hello", "empty": b""})
    tracekit.load(tmp_path).write(tmp_path / "old.tracekit")
    ignored = tracekit.load(tmp_path).sql("from diagnostics where code = 'ignored_file'")
    assert ignored["source"].to_pylist() == ["empty", "notes", "old.tracekit"]


def test_an_unreadable_capture_costs_only_itself(tmp_path):
    trace = tracekit.load(lay_out(tmp_path, {"x.pcap": PCAP, "bad.data": b"PERFILE2\x68"}))
    assert trace.table("sources")["source"].to_pylist() == ["x.pcap"]
    errors = trace.sql("select source from diagnostics where severity = 'error'")
    assert errors["source"].to_pylist() == ["bad.data"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_config_is_read_as_windows_saves_it(tmp_path, encoding):
    config = 'tsc-hz = 2e9\r\n[machine]\r\nx.pcap = "né"\r\n"y*" = "b"\r\n'.encode(encoding)
    lay_out(tmp_path, {"x.pcap": PCAP, "y.pcap": PCAP, "tracekit.toml": config})
    assert machines(tmp_path) == {"x.pcap": "né", "y.pcap": "b"}
    assert machines(tmp_path, machine="*=flag") == {"x.pcap": "flag", "y.pcap": "flag"}


@pytest.mark.parametrize(
    ("config", "complaint"), [(b"machin = 1", "try machine"), (b"machine = [", "tracekit.toml")]
)
def test_a_bad_config_is_explained(tmp_path, config, complaint):
    lay_out(tmp_path, {"x.pcap": PCAP, "tracekit.toml": config})
    with pytest.raises(tracekit.TracekitError, match=complaint):
        tracekit.load(tmp_path)


def test_a_link_neither_doubles_nor_renames_a_capture(tmp_path):
    lay_out(tmp_path, {"in/web/x.pcap": PCAP, "elsewhere/y.pcap": PCAP})
    (tmp_path / "in/latest").symlink_to("web")
    (tmp_path / "in/web/current.pcap").symlink_to("x.pcap")
    (tmp_path / "in/db").symlink_to("../elsewhere")
    assert machines(tmp_path / "in") == {"db/y.pcap": "db", "web/x.pcap": "web"}


def test_a_capture_beside_its_compressed_copy_is_a_warning(tmp_path, caplog):
    packed = (SAMPLES / f"{PCAP}.zst").read_bytes()
    lay_out(tmp_path, {"x.pcap": PCAP, "x.pcap.zst": packed, "y.pcap": PCAP})
    (tmp_path / "y.pcap.zst").write_bytes((SAMPLES / "dom0/vif1.0.pcap.zst").read_bytes())
    machines(tmp_path)
    assert [m.split(":")[0] for m in caplog.messages if "count twice" in m] == ["x.pcap.zst"]


def test_a_folder_of_stores_or_archives_says_what_to_name(tmp_path):
    tracekit.load(SAMPLES / f"{PCAP}.zst").write(tmp_path / "a.tracekit")
    with pytest.raises(tracekit.TracekitError, match=r"; name the .* such as a\.tracekit"):
        tracekit.load(tmp_path)
    packed = shutil.make_archive(tmp_path / "packed", "gztar", tmp_path, "a.tracekit")
    with pytest.raises(tracekit.TracekitError, match=r"unpack it .* such as a\.tracekit"):
        tracekit.load(packed)
    with pytest.raises(tracekit.TracekitError, match="part of its store"):
        tracekit.load(tmp_path / "a.tracekit/packets.parquet")
