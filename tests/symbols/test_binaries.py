"""ELF files, compared with what binutils says of them."""

import gzip
import lzma
import random
import re
import shutil

import pytest

from tests.support.environment import run_peer, shared
from tracekit.formats.symbols.resolver import Module
from tracekit.formats.symbols.table import demangled

BUILD_ID = "12" * 16
APP = Module("/opt/app", "user", BUILD_ID + "0" * 8)
SOURCE = """
int puts(const char *);
static int hidden(int n) { return puts("a") + n; }
int main(int n, char **words) { return hidden(n); }
"""


def build(path, *flags, source=SOURCE):
    path.with_suffix(".c").write_text(source)
    run_peer("gcc", f"-Wl,--build-id=0x{BUILD_ID}", *flags, path.with_suffix(".c"), "-o", path)
    return path


def labels_by_offset(path, pattern):
    found = re.findall(
        rf"^\w+ <({pattern})> \(File Offset: (\w+)\):", run_peer("objdump", "-dF", path), re.M
    )
    assert found
    return {int(offset, 16): name for name, offset in found}


def place(file, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(file, path)


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    path = build(tmp_path_factory.mktemp("build") / "app")
    debug, stripped = path.with_name("app.dbg"), path.with_name("stripped")
    run_peer("objcopy", "--only-keep-debug", path, debug)
    run_peer("objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", path, stripped)
    return path


@pytest.fixture(scope="module")
def hidden(app):
    return next(iter(labels_by_offset(app, "hidden")))


@pytest.mark.parametrize(
    "flags", ["-pie", "-no-pie", "-Wl,-z,ibtplt", "-m32 -fPIC -shared -nostdlib"]
)
def test_functions_and_stubs_equal_objdump(machine, tmp_path, flags):
    path = build(tmp_path / "app", *flags.split())
    expected = labels_by_offset(path, r"hidden|main|\w+@plt")
    assert "puts@plt" in expected.values()
    assert machine(path).names(APP, *expected) == list(expected.values())


def test_static_binary_agrees_with_nm(machine):
    path = shared("captures/symfs/usr/local/bin/burn")
    symbols = [line.split() for line in run_peer("nm", path).splitlines()]
    aliases = {(int(s[0], 16) - 0x400000, s[2]) for s in symbols if s[1] in "TtWi"}
    offsets = sorted({offset for offset, _ in aliases})
    resolver = machine(folders=[shared("captures/symfs")])
    names = resolver.names(Module("/usr/local/bin/burn", "user"), *offsets)
    assert {"hot_a", "hot_b", "malloc"} <= set(names)
    code = labels_by_offset(path, r"\w+")
    assert {pair for pair in zip(offsets, names, strict=True) if pair[0] in code} <= aliases
    assert "no build id" in resolver.messages()["symbols_unchecked"]


@pytest.mark.parametrize(
    "layout",
    [
        {"app": "opt/app"},
        {"app": f".debug/.build-id/12/{BUILD_ID[2:]}/elf"},
        {"app": f".debug/opt/app/{BUILD_ID}/elf"},
        {"stripped": "opt/app", "app.dbg": "opt/.debug/app.dbg"},
        {"stripped": "opt/app", "app.dbg": "usr/lib/debug/opt/app.dbg"},
        {"app.dbg": f"usr/lib/debug/.build-id/12/{BUILD_ID[2:]}.debug"},
    ],
)
def test_places_under_a_folder(machine, tmp_path, app, hidden, layout):
    for name, path in layout.items():
        place(app.with_name(name), tmp_path / path)
    resolver = machine(folders=[tmp_path])
    assert resolver.names(APP, hidden) == ["hidden"]
    assert resolver.messages() == {}


def test_side_file_is_found_by_build_id(machine, tmp_path, app, hidden):
    assert machine(place(app, tmp_path / "renamed")).names(APP, hidden) == ["hidden"]


def test_stripped_binary_asks_for_its_debug_file(machine, app, hidden):
    resolver = machine(app.with_name("stripped"))
    assert resolver.names(APP, hidden) == [None]
    assert f"debug file of /opt/app (build id {BUILD_ID})" in resolver.messages()["symbols_missing"]


def test_another_build_names_nothing(machine, app, hidden):
    resolver = machine(app)
    assert resolver.names(Module("/opt/app", "user", "34" * 20), hidden) == [None]
    assert BUILD_ID in resolver.messages()["symbols_refused"]


@pytest.mark.parametrize(("build_id", "name"), [(BUILD_ID, "hidden"), ("34", None), (None, None)])
def test_local_binary_needs_the_recorded_id(machine, app, hidden, build_id, name):
    assert machine().names(Module(str(app), "user", build_id), hidden) == [name]


def test_recorded_path_stays_in_the_folder(machine, tmp_path, app, hidden):
    place(app, tmp_path / "app")
    (tmp_path / "root").mkdir()
    (tmp_path / "root/link").symlink_to("../app")
    for path in ("../app", "/link", "/", "a\0b", "a" * 5000):
        assert machine(folders=[tmp_path / "root"]).names(Module(path, "user"), hidden) == [None]


def test_compressed_kernel_module(machine, tmp_path):
    path = build(tmp_path / "net", "-c")
    main = int(re.search(r"(\w+) T main", run_peer("nm", path))[1], 16)
    (tmp_path / "net.ko.gz").write_bytes(gzip.compress(path.read_bytes()))
    module = Module("/lib/net.ko.gz", "kernel_module", start=0x7000)
    assert machine(folders=[tmp_path]).names(module, 0x7000, 0x7000 + main) == ["hidden", "main"]


def test_vmlinux_is_relocated(machine, tmp_path):
    source = "void _text(void) {} void work(void) {}"
    path = build(tmp_path / "vmlinux", "-nostdlib", "-static", "-Wl,-e,_text", source=source)
    at = {s[2]: int(s[0], 16) + 2**63 for s in map(str.split, run_peer("nm", path).splitlines())}
    kernel = Module("[kernel.kallsyms]", "kernel", BUILD_ID, anchor=("_text", at["_text"]))
    assert machine(path).names(kernel, at["work"]) == ["work"]


def test_mutated_files_cost_a_diagnostic_at_most(machine, tmp_path, app, hidden):
    generator, refused = random.Random(1), 0
    for _ in range(200):
        data = bytearray(app.read_bytes())
        for _ in range(generator.choice((2, 20, 100))):
            data[generator.randrange(-4000, 1700)] = generator.choice((0, 1, 0x7F, 0xFF))
        (tmp_path / "app").write_bytes(data)
        resolver = machine(folders=[tmp_path])
        resolver.names(APP, *range(hidden - 400, hidden + 40, 8))
        refused += "symbols_refused" in resolver.messages()
    assert 0 < refused < 200


def test_demangling_equals_cxxfilt():
    names = [
        "_ZNSt6vectorISsSaISsEE9push_backERKSs",
        "_ZNSsC1Ev",
        "_ZNSo5flushEv",
        "_ZZ4mainENKUlvE_clEv",
        "_ZN12_GLOBAL__N_11fIiEEvT_.cold",
        "_ZThn8_N1a1bEi",
        "_ZN4core3fmt9Formatter3pad17h9b2b3a0e5b4d1b31E",
        "_RNvCs15kBYyAo9fc_7mycrate7example",
        "_Znot",
    ]
    assert list(map(demangled, names)) == run_peer("c++filt", "-p", "-i", *names).splitlines()


def test_mini_debug_info_adds_to_the_dynamic_symbols(machine, tmp_path):
    path = build(tmp_path / "full", "-rdynamic")
    expected = labels_by_offset(path, r"hidden|main|puts@plt")
    mini, app = tmp_path / "mini", tmp_path / "app"
    run_peer("objcopy", "--only-keep-debug", path, mini)
    run_peer("objcopy", "-S", "--keep-symbol=hidden", mini)
    mini.write_bytes(lzma.compress(mini.read_bytes()))
    run_peer("objcopy", "--strip-all", f"--add-section=.gnu_debugdata={mini}", path, app)
    assert machine(app).names(APP, *expected) == list(expected.values())

    app.write_bytes(app.read_bytes().replace(mini.read_bytes()[40:60], bytes(20)))
    damaged = machine(app)
    assert set(damaged.names(APP, *expected)) == {None, "main", "puts@plt"}
    assert ".gnu_debugdata of app" in damaged.messages()["symbols_refused"]
