"""The saved output of `xl`."""

import re

import pytest

import tracekit
from tests.support.xentrace import record, rows, window
from tracekit.formats.sidefiles import xl

LIST = """\
root@host:~# xl list
Name                                        ID   Mem VCPUs\tState\tTime(s)
Domain-0                                     0  1536     2     r-----      12.6
Windows Server 2019 1 2                     12  4096     4     -b----    1012,5
(null)                                      13     0     1     --p--d       0.1
café                                        14   512     1     --p---       0.0
"""
VCPU_LIST = """\
Name                                ID  VCPU   CPU State   Time(s) Affinity (Hard / Soft)
my guest 7                           3     0    1   -b-       4.6  0-3 / all
my guest 7                           3     1    -   --p       0.0  all / all
"""
INFO = "host      : xen 1\ncpu_mhz   : 2593.906\nxen_major : 4\nxen_minor : 9\n"


def test_names_may_hold_spaces_and_digits():
    expected = {0: "Domain-0", 12: "Windows Server 2019 1 2", 14: "café"}
    assert xl.parse_names(LIST, "xl-list") == expected
    assert xl.parse_names(VCPU_LIST, "xl-vcpu-list") == {3: "my guest 7"}


@pytest.mark.parametrize(
    ("printed", "hz", "step"),
    [("2593.906", 2593906000, 1e3), ("2593,906", 2593906000, 1e3), ("2400", 2.4e9, 1e6)],
)
def test_the_rate_is_as_precise_as_its_digits(printed, hz, step):
    info = xl.parse_info(f"cpu_mhz : {printed}")
    assert (info.tsc_hz, info.tsc_step_hz) == (hz, step)


@pytest.mark.parametrize("printed", ["0", "0.000", "", "nan", "-5", "1e99"])
def test_a_senseless_rate_is_unknown(printed):
    assert xl.parse_info(f"cpu_mhz : {printed}").tsc_hz is None


@pytest.mark.parametrize(
    ("on", "off"),
    [
        ("\x1b[1;32m", "\x1b[0m"),
        ("\x1b[01;31m\x1b[K", "\x1b[m\x1b[K"),
        ("\x1b[38:5:208m", "\x1b(B\x1b[m"),
        ("\x1b]0;root@host: ~\a\x1b[?2004l", "\x1b[m\x0f"),
        ("\x1b]8;;file:///etc\x1b\\", "\x1b]8;;\x1b\\"),
    ],
    ids=["colour", "grep", "tput", "prompt", "link"],
)
def test_files_with_a_terminals_escapes(tmp_path, on, off):
    (tmp_path / "capture").write_bytes(window(0, record(0x28004, 10, 5, 0)))
    for name, text in {"a": LIST, "b": VCPU_LIST, "c": INFO}.items():
        (tmp_path / name).write_text(re.sub(r"\S+", lambda word: on + word[0] + off, text))
    trace = tracekit.load(tmp_path)
    names = dict(rows(trace, "_domains", "domain", "name"))
    assert (names[0], names[3], names[14]) == ("Domain-0", "my guest 7", "café")
    assert rows(trace, "sources", "machine") == [("xen 1",)]
    assert rows(trace, "_stated_clocks", "ns_per_tick") == [(1e9 / 2593906000,)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "capture").write_bytes(window(0, record(0x28004, 10, 5, 0)))
    for name, text in {"a": LIST, "b": VCPU_LIST, "c": INFO}.items():
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    trace = tracekit.load(tmp_path)
    names = dict(rows(trace, "_domains", "domain", "name"))
    assert (names[3], names[5], names[14]) == ("my guest 7", None, "café")
    assert rows(trace, "sources", "machine") == [("xen 1",)]
    assert rows(trace, "_stated_clocks", "ns_per_tick") == [(1e9 / 2593906000,)]
