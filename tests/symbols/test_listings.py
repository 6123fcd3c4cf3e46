"""kallsyms, System.map, Xen's map and JIT maps."""

from dataclasses import replace

import pytest

from tests.support.environment import run_peer, shared
from tracekit.formats.symbols.resolver import Module

TEXT = 0xFFFFFFFF81000000
LOADED = 0xFFFFFFFFC0001000
XEN = 0xFFFF82D040200000
KERNEL = Module("[kernel.kallsyms]", "kernel", anchor=("_text", TEXT))
GUEST = Module("[guest.kernel.kallsyms]", "guest_kernel")
DRIVER = Module("/lib/modules/xen-net.ko.xz", "kernel_module", start=LOADED)


def listing(path, function="work", text=TEXT, size=0x5432, loaded=LOADED):
    path.write_text(
        f"{text:x} T _text\n{text + 0x100:x} T alias\n{text + 0x100:x} t {function}\n"
        f"{text + size:x} T _etext\n{loaded:x} t transmit\t[xen_net]\n"
    )
    return path


@pytest.mark.parametrize("name", ["dom0", "web"])
def test_kernel_frames_equal_perf_script(machine, name):
    folder = shared(f"captures/sample/captures/{name}")
    arguments = ("-f", "-i", folder / "perf.data", "--kallsyms", folder / "kallsyms")
    lines = map(str.split, run_peer("perf", "script", *arguments, "-F", "ip,sym").splitlines())
    frames = {int(f[0], 16): f[1] for f in lines if f and int(f[0], 16) >= TEXT}
    frames = {address: symbol for address, symbol in frames.items() if symbol != "[unknown]"}
    assert len(frames) > 20
    resolver = machine(folder / "kallsyms")
    assert resolver.names(replace(KERNEL, end=TEXT + 0xE01D32), *frames) == list(frames.values())
    assert resolver.messages() == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_listing_saved_on_windows(machine, tmp_path, encoding):
    path = listing(tmp_path / "kallsyms")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    resolver = machine(path)
    assert resolver.names(KERNEL, TEXT - 1, TEXT, TEXT + 0x100) == [None, "_text", "work"]
    assert resolver.names(DRIVER, LOADED + 4, TEXT) == ["transmit", None]


def test_listing_of_another_boot_is_moved(machine, tmp_path):
    resolver = machine(listing(tmp_path / "kallsyms", text=TEXT + 2**21, loaded=LOADED + 2**21))
    assert resolver.names(KERNEL, TEXT + 0x100, LOADED) == ["work", None]
    assert resolver.names(DRIVER, LOADED) == ["transmit"]
    assert "moved by" in resolver.messages()["symbols_unchecked"]


@pytest.mark.parametrize("difference", [{"size": 0x6543}, {"text": TEXT + 8}])
def test_listing_of_another_kernel_names_nothing(machine, tmp_path, difference):
    resolver = machine(listing(tmp_path / "kallsyms", **difference))
    assert resolver.names(replace(KERNEL, end=TEXT + 0x5432), TEXT + 0x200) == [None]
    assert resolver.names(DRIVER, LOADED) == [None]
    assert "another kernel" in resolver.messages()["symbols_refused"]


@pytest.mark.parametrize("address", ["0" * 16, "          (null)"])
def test_hidden_addresses_are_explained(machine, tmp_path, address):
    (tmp_path / "kallsyms").write_text(f"{address} T _text\n{address} t work\n")
    resolver = machine(tmp_path / "kallsyms")
    assert resolver.names(KERNEL, TEXT) == [None]
    assert "kptr_restrict" in resolver.messages()["symbols_refused"]


@pytest.mark.parametrize("step", [1, -1])
def test_host_guest_and_xen_get_their_own_files(machine, tmp_path, step):
    xen = tmp_path / "map"
    xen.write_text(f"{XEN:#x} T _stext\n{XEN + 16:#x} t core.c#schedule\n")
    files = [listing(tmp_path / "guest.txt", "inner"), xen, listing(tmp_path / "kallsyms")]
    resolver = machine(*files[::step])
    assert resolver.names(GUEST, TEXT + 0x100) == ["inner"]
    assert resolver.names(KERNEL, TEXT + 0x100) == ["work"]
    assert resolver.names(Module("[xen]", "hypervisor"), XEN + 20) == ["core.c#schedule"]


def test_the_hosts_listing_does_not_name_a_guest(machine, tmp_path):
    resolver = machine(listing(tmp_path / "kallsyms"))
    assert resolver.names(GUEST, TEXT + 0x100) == [None]
    assert "guest.kallsyms" in resolver.messages()["symbols_missing"]


def test_a_tie_is_reported(machine, tmp_path):
    resolver = machine(listing(tmp_path / "a"), listing(tmp_path / "b", size=0x7777))
    resolver.names(KERNEL, TEXT)
    assert "a was used" in resolver.messages()["symbols_ambiguous"]


def test_jit_map_of_the_same_process(machine, tmp_path):
    (tmp_path / "perf-7.map").write_text("1000 10 an older name\n0x1000 0x10 JS:f a.js [1]\n")
    resolver = machine(tmp_path / "perf-7.map")
    assert resolver.names(Module("", "jit", pid=7), 0x100F, 0x1010) == ["JS:f a.js [1]", None]
    assert resolver.names(Module("", "jit", pid=8), 0x1000) == [None]
    assert "perf-8.map" in resolver.messages()["symbols_missing"]


def test_empty_listing_is_explained(machine, tmp_path):
    (tmp_path / "kallsyms").touch()
    resolver = machine(folders=[tmp_path])
    assert resolver.names(KERNEL, TEXT) == [None]
    assert "no line" in resolver.messages()["symbols_refused"]
