"""The forms in which kernels and trace-cmd print events."""

import pytest

import tracekit
from tests.support.environment import run_peer, unpacked
from tests.support.perf_tables import columns, stacks_of, tuples

SWITCH = (
    "sched_switch: prev_comm=Web Content prev_pid=7 prev_prio=120 prev_state={} ==> "
    "next_comm=a-1 [2] b next_pid=8 next_prio=98"
)


def load(folder, *lines, encoding="utf-8", newline="\n"):
    (folder / "trace").write_text("\n".join(lines) + "\n", encoding, newline=newline)
    return tracekit.load(folder / "trace")


def line(time, text, cpu=1):
    return f"     Web Content-7       [{cpu:03}] d..2.  {time:11.6f}: {text}"


@pytest.mark.parametrize(
    ("start", "pid"),
    [
        ("     Web Content-7       [001] d..2.   854.124063:", None),
        ("     Web Content-7     [001] d..2   854.124063:", None),
        ("     Web Content-7     [001]   854.124063000:", None),
        ("Web Content-7 [001] 854.124063:", None),
        ("     Web Content-7       (      5) [001] d..2.   854.124063:", 5),
        ("     Web Content-7       (-------) [001]   854.124063:", None),
        ("other:      Web Content-7     [001]   854.124063:", None),
        ("Web Content-7       1d..2.   854.124063:", None),
    ],
)
def test_optional_columns(tmp_path, start, pid):
    trace = load(tmp_path, f"{start} {SWITCH.format('S')}")
    names = ("ts", "cpu", "pid", "tid", "task", "prev_comm", "next_comm", "next_prio")
    assert columns(trace, "ftrace.sched__sched_switch", *names) == [
        (854_124_063_000, 1, pid, 7, "Web Content", "Web Content", "a-1 [2] b", 98)
    ]
    assert tuples(trace, "select pid, state from thread_states where tid = 7") == [
        (pid, "sleeping")
    ]


@pytest.mark.parametrize("options", [["-l"], []])
def test_the_other_forms_of_trace_cmds_report(tmp_path, options):
    path = unpacked("ftrace") / "v6.dat"
    text = load(tmp_path, run_peer("trace-cmd", "report", *options, path))
    ours, theirs = (
        columns(t, "thread_states", "tid", "state") for t in (text, tracekit.load(path))
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("letters", "state"),
    {
        "R": "runnable",
        "R+": "runnable",
        "D|K": "uninterruptible",
        "D|N": "idle",
        "I": "idle",
        "t": "stopped",
        "x": None,
        "Z": None,
    }.items(),
)
def test_the_letters_of_old_and_new_kernels(tmp_path, letters, state):
    trace = load(tmp_path, line(1, SWITCH.format(letters)))
    assert tuples(trace, "select any_value(state) from thread_states where tid = 7") == [(state,)]


@pytest.mark.parametrize(
    ("text", "table", "fields"),
    [
        (
            "block_rq_complete: 254,16 FF () 18446744073709551615 + 0 none,0,0 [-5]",
            "block__block_rq_complete",
            {"dev": 254 << 20 | 16, "rwbs": "FF", "sector": 2**64 - 1, "error": -5},
        ),
        (
            "block_rq_issue: 8,0 WS 4096 () 2048 + 8 [jbd2/sda 1]",
            "block__block_rq_issue",
            {"bytes": 4096, "sector": 2048, "nr_sector": 8, "comm": "jbd2/sda 1"},
        ),
        (
            "sys_enter: NR 202 (7f10, 80, 0, 0, 0, ffffffffffffffff)",
            "raw_syscalls__sys_enter",
            {"id": 202, "args": [0x7F10, 0x80, 0, 0, 0, 2**64 - 1]},
        ),
        (
            "kfree_skb: skbaddr=0000000012345678 protocol=2048 location=nft_do+0x1a3/0x4f0 [nf] "
            "reason: NETFILTER_DROP",
            "skb__kfree_skb",
            {"skbaddr": 0x12345678, "location_name": "nft_do", "reason_name": "NETFILTER_DROP"},
        ),
        (
            "kvm_exit: vcpu 1 reason PF excp rip 0xffffffff81000000 info1 0x0000000000000000",
            "kvm__kvm_exit",
            {"vcpu_id": 1, "exit_reason_name": "PF excp", "guest_rip": 0xFFFFFFFF81000000},
        ),
        (
            "tcp_v4_rcv <-ip_local",
            "ftrace__function",
            {"ip_name": "tcp_v4_rcv", "parent_ip_name": "ip_local"},
        ),
        ("tracing_mark_write: a: b", "ftrace__print", {"buf": "a: b"}),
        (
            "sys_futex(uaddr: 7f10, op: 80)",
            "syscalls__sys_enter_futex",
            {"text": "uaddr: 7f10, op: 80"},
        ),
        ("my_event: x=10", "my_event", {"text": "x=10"}),
    ],
)
def test_typed_fields(tmp_path, text, table, fields):
    [row] = load(tmp_path, line(1, text)).table(f"ftrace.{table}").to_pylist()
    assert {name: row[name] for name in fields} == fields


def test_stacks(tmp_path):
    stack = [line(2, "<stack trace>"), " => __schedule", " => futex_wait+0x10/0x20", " => 0xffff"]
    trace = load(tmp_path, *[line(2, SWITCH.format("S")), *stack] * 2)
    assert list(stacks_of(trace, "symbol").values()) == [
        [("__schedule",), ("futex_wait",), (None,)]
    ]


def test_function_graph_as_tracefs_prints_it(tmp_path):
    body = ["|  outer() {", "1.500 us    |    leaf();", "+ 11.000 us   |  }"]
    lines = [f"  360.0000{n}0 |   1)    sh-4802     | {text:>16}" for n, text in enumerate(body)]
    trace = load(tmp_path, "# tracer: function_graph", *lines)
    assert columns(trace, "slices", "name", "dur", "tid") == [
        ("outer", 20_000, 4802),
        ("leaf", 1500, 4802),
    ]
    with pytest.raises(tracekit.TracekitError, match="funcgraph-abstime"):
        load(tmp_path, "# tracer: function_graph", " 1)   1.500 us    |  leaf();")


@pytest.mark.parametrize(
    ("notice", "count"),
    [
        ("CPU:1 [LOST 12 EVENTS]", 12),
        ("CPU:1 [12 EVENTS DROPPED]", 12),
        ("CPU:1 [EVENTS DROPPED]", None),
    ],
)
def test_losses(tmp_path, notice, count):
    lines = [line(1, "a: "), line(2, "a: ", 0), notice, line(3, "a: ", 0), line(4, "a: ")]
    trace = load(tmp_path, *lines, "##### CPU 2 buffer started ####", line(5, "a: ", 2))
    assert columns(trace, "losses", "ts", "dur", "cpu", "count") == [
        (10**9, 3 * 10**9, 1, count),
        (10**9, 4 * 10**9, 2, None),
    ]


def test_what_is_not_read_is_counted(tmp_path):
    lines = ["$ cat trace", line(2, "sched_waking: comm=cut"), line(1, "a: b")]
    assert dict(columns(load(tmp_path, *lines), "diagnostics", "code", "count")) == {
        "ftrace_bad_lines": 1,
        "ftrace_time_steps_back": 1,
        "tracepoint_text_unparsed": 1,
    }


def test_text_as_windows_saves_it(tmp_path):
    trace = load(tmp_path, line(1, SWITCH.format("S")), encoding="utf-16", newline="\r\n")
    assert columns(trace, "ftrace.sched__sched_switch", "next_prio") == [(98,)]


def test_two_texts_are_not_taken_to_share_a_clock(tmp_path):
    for name, time in (("one.txt", 1), ("two.txt", 2)):
        (tmp_path / name).write_text(line(time, "a: b\n"))
    statuses = columns(tracekit.load(tmp_path), "clocks", "status")
    assert sorted(statuses) == [("reference",), ("unaligned",)]


def test_a_recording_beside_its_report_is_read_once():
    both = tracekit.load([unpacked("ftrace") / name for name in ("v6.dat", "v6.dat.report.txt")])
    assert columns(both, "sources", "format") == [("ftrace",)]
    assert ("same_recording",) in columns(both, "diagnostics", "code")
