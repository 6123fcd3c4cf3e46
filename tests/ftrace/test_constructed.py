"""What the recordings lack: other machines, clocks and options, losses, stacks and damage."""

import random
import re

import pytest

import tracekit
from tests.support import ftrace_files as dat
from tests.support.environment import run_peer, unpacked
from tests.support.ftrace_files import DatFile
from tests.support.perf_tables import columns, stacks_of, tuples

SECOND = 10**9
FORMS = [(6, "none"), (7, "none"), (7, "zlib"), (7, "zstd")]
MACHINES = [("<", 8, 4096), (">", 8, 65536), (">", 4, 4096), ("<", 4, 4096)]
TIMES = [SECOND, SECOND + 5, 3 * SECOND, 3 * SECOND + 700, 900 * SECOND, 900 * SECOND + 1]


def ticking(file, times=TIMES, **place):
    kind = file.tracepoint("test:tick", [("int n", 8, 4, 1)], '"n=%d", REC->n')
    for number, time in enumerate(times):
        file.event(time, kind, file.pack("i", number), **place)
    return file


def varied(*machine):
    """Has time extensions, a time stamp, a discarded event, a long one, and an instance."""
    file = DatFile(*machine)
    fields = [("int n", 8, 4, 1), ("__data_loc char[] words", 12, 4, 0)]
    kind = file.tracepoint("test:said", fields, '"n=%d words=%s", REC->n, __get_str(words)')
    file.names, expected = "7 Web Content\n", []
    for n, time in enumerate(TIMES):
        words, instance = "ab" * (1 + 40 * n), "other" * (n == 1)
        raw = file.pack("iI", -n, len(words) + 1 << 16 | 16) + words.encode() + b"\0"
        if n == 3:
            file.discarded(time - 100)
        file.event(time, kind, raw, 7, cpu=2 * (n == 5), instance=instance, stamped=n == 4)
        expected.append((time, 2 * (n == 5), instance, "Web Content", -n, words))
    return file, expected


def problems_of(trace):
    return dict(columns(trace, "diagnostics", "code", "count"))


def reported_times(path):
    return [
        int(s + ns)
        for s, ns in re.findall(r" (\d+)\.(\d{9}):", run_peer("trace-cmd", "report", "-t", path))
    ]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("machine", MACHINES)
def test_every_version_compression_and_machine(tmp_path, form, machine):
    file, expected = varied(*machine)
    trace = tracekit.load(file.write(tmp_path / "trace.dat", *form))
    assert (
        columns(trace, "ftrace.test__said", "ts", "cpu", "instance", "task", "n", "words")
        == expected
    )
    assert not problems_of(trace)


@pytest.mark.parametrize("form", [FORMS[0], FORMS[1], FORMS[3]])
@pytest.mark.parametrize("machine", MACHINES)
def test_trace_cmd_reads_those_files_alike(tmp_path, form, machine):
    file, expected = varied(*machine)
    report = run_peer("trace-cmd", "report", "-t", file.write(tmp_path / "trace.dat", *form))
    found = re.findall(r"\[(\d+)\] +(\d+)\.(\d+): said: +n=(\S+) words=(\w+)", report)
    assert [(int(s + ns), int(cpu), int(n), words) for cpu, s, ns, n, words in found] == [
        (time, cpu, n, words) for time, cpu, _, _, n, words in expected
    ]


def time_shift(file, interpolates):
    readings = file.pack("I9q", 3, SECOND, 2 * SECOND, 4 * SECOND, 1000, 3000, 2000, 1, 1, 1)
    return dat.TIME_SHIFT, file.pack("QII", 1, interpolates, 1) + readings + bytes(24)


CORRECTIONS = {
    "date": (lambda file: (dat.DATE, b"0x5af3107a4000\0"), 3 * SECOND + 10**17),
    "offset": (lambda file: (dat.OFFSET, b"-250\0"), 3 * SECOND - 250),
    "tsc2nsec": (lambda file: (dat.TSC_TO_NS, file.pack("IIQ", 3 << 29, 31, 0)), 2250 * 10**6),
    "steps": (lambda file: time_shift(file, False), 3 * SECOND + 3000),
    "slopes": (lambda file: time_shift(file, True), 3 * SECOND + 2500),
}


@pytest.mark.parametrize("name", CORRECTIONS)
def test_times_are_corrected_as_trace_cmd_does(tmp_path, name):
    file, (option, third) = ticking(DatFile(), TIMES[:4]), CORRECTIONS[name]
    file.options.append(option(file))
    path = file.write(tmp_path / "trace.dat", 7)
    times = [time for (time,) in columns(tracekit.load(path), "events", "ts")]
    assert times[2] == third
    # trace-cmd rounds a falling offset towards zero.
    assert times == pytest.approx(reported_times(path), abs=int(name == "slopes"), rel=0)


@pytest.mark.parametrize(
    ("clock", "options", "tick_ns"),
    [
        *((name, {}, 1) for name in ("local", "global", "perf", "mono", "mono_raw", "boot", "tai")),
        ("uptime", {}, 10**7),
        ("ppc-tb", {}, 1000 / 512),
        ("x86-tsc", {"tsc_hz": 2e9}, 0.5),
        ("x86-tsc", {}, None),
        ("counter", {"tsc_hz": 2e9}, None),
    ],
)
def test_every_trace_clock(tmp_path, clock, options, tick_ns):
    file = ticking(DatFile(), [1024, 2048])
    file.clocks[""] = clock
    trace = tracekit.load(file.write(tmp_path / "trace.dat"), **options)
    assert tuples(trace, "select max(ts) - min(ts) from events") == [(1024 * (tick_ns or 1),)]
    assert ("ftrace_rate_unknown" in problems_of(trace)) == (tick_ns is None)


def test_instances_on_different_clocks_are_not_taken_for_aligned(tmp_path):
    file = ticking(DatFile())
    file.event(5 * SECOND, 1, file.pack("i", 9), instance="late")
    file.clocks["late"] = "boot"
    trace = tracekit.load(file.write(tmp_path / "trace.dat", 7))
    assert dict(columns(trace, "clocks", "clock", "status")) == {
        "trace.dat": "reference",
        "trace.dat#boot": "unaligned",
    }
    assert len(trace.table("events")) == len(TIMES) + 1


def switching(*instances):
    file = DatFile()
    kind = file.tracepoint("sched:sched_switch", dat.SWITCH_FIELDS)
    for instance in instances:
        file.switch(100, kind, 0, 0, 5, instance=instance)
        file.switch(200, kind, 5, 1, 6, instance=instance)
    return file, kind


def states_of(trace, tid):
    return tuples(trace, f"select ts, dur, state from thread_states where tid = {tid} order by ts")


def test_a_tracepoint_in_two_instances_sets_states_once(tmp_path):
    trace = tracekit.load(switching("", "copy")[0].write(tmp_path / "trace.dat"))
    assert len(trace.table("events")) == 4
    assert states_of(trace, 5) == [(100, 100, "running"), (200, 0, "sleeping")]


@pytest.mark.parametrize(("lost", "count"), [(42, 42), (-1, None)])
def test_lost_events_leave_a_gap(tmp_path, lost, count):
    file, kind = switching("")
    file.switch(300, kind, 6, 1, 0)
    file.page(900, lost=lost)
    file.switch(900, kind, 0, 0, 5)
    file.page(250, cpu=1, lost=7)
    file.switch(250, kind, 0, 0, 8, cpu=1)
    trace = tracekit.load(file.write(tmp_path / "trace.dat"))
    assert columns(trace, "losses", "ts", "dur", "cpu", "count") == [
        (100, 150, 1, 7),
        (300, 600, 0, count),
    ]
    assert (300, 600, "lost") in states_of(trace, 6)
    assert problems_of(trace)["ftrace_lost_events"] == 2


@pytest.mark.parametrize("long", [4, 8])
def test_stacks_and_functions_are_named_from_the_files_own_symbols(tmp_path, long):
    file, base = DatFile(long=long), 2 ** (8 * long) - 2**24
    file.kallsyms = "".join(f"{base + 256 * n:x} T f{n}\n" for n in range(13))
    file.printk = f'{base:#x} : "hello\\n"\n'
    fields = [("int size", 8, 4, 1), ("unsigned long caller[8]", 8 + long, 8 * long, 0)]
    stack = file.tracepoint("ftrace:kernel_stack", fields)
    fields = [("unsigned long ip", 8, long, 0), ("const char * str", 8 + long, long, 0)]
    puts = file.tracepoint("ftrace:bputs", fields, '"%ps: %s", (void *)REC->ip, REC->str')
    for time in (10, 20):
        file.event(time, puts, file.pack("LL", base + 300, base))
        callers = file.pack("12L", *(base + 256 * n + 1 for n in range(12)))
        file.event(time + 1, stack, file.pack("i", 11) + bytes(long - 4) + callers)
    trace = tracekit.load(file.write(tmp_path / "trace.dat"))
    assert columns(trace, "ftrace.ftrace__bputs", "ip_name", "text") == [("f1", "hello")] * 2
    assert list(stacks_of(trace, "symbol").values()) == [[(f"f{n}",) for n in range(11)]]


@pytest.mark.parametrize("machine", MACHINES)
def test_trace_printk_is_formatted_as_trace_cmd_does(tmp_path, machine):
    file = DatFile(*machine)
    long, expected = file.long, "n=-5  eth0 100% 0x00ff 18446744073709551615 7"
    file.printk = '0x1000 : "n=%d %5s 100%% 0x%04x %llu %lu\\n"\n'
    fields = [("unsigned long ip", 8, long, 0), ("const char * fmt", 8 + long, long, 0)]
    kind = file.tracepoint(
        "ftrace:bprint",
        [*fields, ("u32 buf[]", 8 + 2 * long, 0, 0)],
        '"%ps: %s", (void *)REC->ip, REC->fmt',
    )
    file.event(10, kind, file.pack("LLi8sIQL", 1, 0x1000, -5, b"eth0", 255, 2**64 - 1, 7))
    file.event(20, kind, file.pack("LL", 1, 0x2000))
    path = file.write(tmp_path / "trace.dat")
    assert columns(tracekit.load(path), "ftrace.ftrace__bprint", "text") == [(expected,), (None,)]
    assert expected in run_peer("trace-cmd", "report", path)


def many_pages(path, *form):
    return ticking(DatFile(), range(1000, 11_000, 10)).write(path / "trace.dat", *form)


def test_a_cut_file_gives_every_whole_page(tmp_path):
    path = many_pages(tmp_path)
    path.write_bytes(path.read_bytes()[: 3 * 4096 + 100])
    trace = tracekit.load(path)
    assert columns(trace, "ftrace.test__tick", "n") == [(n,) for n in range(2 * 253)]
    assert problems_of(trace) == {"ftrace_cut_short": 1}


@pytest.mark.parametrize("form", [FORMS[0], FORMS[3]])
def test_damage_costs_one_page(tmp_path, form):
    path = many_pages(tmp_path, *form)
    data = bytearray(path.read_bytes())
    at = 4096 + 8 if form[0] == 6 else data.index(b"\x28\xb5\x2f\xfd", 4096)
    data[at : at + 4] = b"\xff" * 4
    path.write_bytes(data)
    trace = tracekit.load(path)
    assert columns(trace, "ftrace.test__tick", "n") == [(n,) for n in range(253, 1000)]
    assert problems_of(trace) == {"ftrace_damaged": 1}
    assert len(trace.table("losses")) == 1


@pytest.mark.parametrize(
    ("version", "change", "message"),
    [
        (6, lambda data: data[:300], "the header is cut short"),
        (6, lambda data: data[:4096], "cut short before its first event"),
        (7, lambda data: data[:-200], "only the last options say where the events lie"),
        (6, lambda data: data.replace(b"tracing6", b"tracing8"), "neither version 6 nor 7"),
        (6, lambda data: data.replace(b"flyrecord", b"latency  "), "trace-cmd report -t"),
        (7, lambda data: data.replace(b"none", b"lz4x"), "neither zstd nor zlib"),
        (6, lambda data: data[:14] + bytes(4) + data[18:], "pages of 0 bytes"),
    ],
)
def test_an_unreadable_file_is_refused_with_its_cause(tmp_path, version, change, message):
    path = many_pages(tmp_path, version)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(tracekit.TracekitError, match=message):
        tracekit.load(path)


@pytest.mark.parametrize("name", ["v6.dat", "v7-zstd-instance.dat", "trace.txt"])
def test_random_damage_gives_rows_or_our_own_error(tmp_path, name):
    original, chance, read = (unpacked("ftrace") / name).read_bytes(), random.Random(1), 0
    for _ in range(6):
        data = bytearray(original)
        for _ in range(20):
            data[chance.randrange(len(data))] = chance.randrange(256)
        (tmp_path / name).write_bytes(data)
        try:
            read += len(tracekit.load(tmp_path / name).table("events")) > 0
        except tracekit.TracekitError as error:
            assert name in str(error)  # noqa: PT017
    assert read
