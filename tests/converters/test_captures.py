"""Real captures, converted and loaded in the real importer, must equal our tables."""

import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

import tracekit
from tests.support.environment import CAPTURE_SETS, SAMPLES, exhaustive, shared
from tests.support.perfetto import TraceProcessor, open_trace, open_ui, settle

XEN, THREADS = {"vcpu_state", "vcpu_run", "capture_edge"}, {"thread", "process"}
EVERY_LAYER = XEN | THREADS | {"irq", "softirq", "packet", "counter", "sample"}
# Each case is an input in the shared captures (None is a window of the sample), `all_events`, and
# everything that it holds, so that no comparison passes for want of rows.
CASES = {
    **{name: (f"{name}/captures", False, EVERY_LAYER) for name in CAPTURE_SETS},
    "hvm": ("extras/xentrace-hvm", False, XEN | {"vmexit", "hypercall"}),
    "xentrace-lost": ("extras/xentrace-lost", False, XEN | {"loss", "irq", "hypercall"}),
    "perf-lost": ("extras/perf-variants/lost.data", False, THREADS | {"loss", "sample"}),
    "syscalls": ("extras/perf-variants/syscalls.data", True, {"syscall", "process", "sample"}),
    "window": (None, True, EVERY_LAYER - {"capture_edge"} | {"event"}),
}
LIKE_THE_SAMPLE = ("quiet", "contended-credit", "contended-credit2")


@dataclass
class Converted:
    ours: tracekit.Trace
    theirs: TraceProcessor
    is_json: bool
    all_events: bool
    holds: set
    # Adding this to one of the importer's times gives ours.
    origin: int

    def expected(self, query, kind=None):
        """Count our rows, of which there must be some exactly if the case holds this kind."""
        table = self.ours.sql(query)
        assert kind is None or bool(table.num_rows) == (kind in self.holds), kind
        return Counter(zip(*(column.to_pylist() for column in table.columns), strict=True))

    def found(self, query):
        return Counter(self.theirs.tuples(query.replace("$ts", f"ts + {self.origin}")))

    def slices(self, category, *columns):
        """Count (ts, dur, *columns), where `@key` is an argument."""
        prefix = "args" if self.is_json else "debug"
        selected = [
            f"extract_arg(arg_set_id, '{prefix}.{c[1:]}')" if c[0] == "@" else c for c in columns
        ]
        named = ", ".join(f"{column} as c{i}" for i, column in enumerate(selected))
        return self.found(f"select $ts, dur, {named} from slice where category = '{category}'")


def busy_second():
    """Return a window in the middle of the sample's traffic, wherever its clocks are placed."""
    query = (
        "select quantile_disc(ts, 0.5) - (select min(_first_ts) from sources) from packets"
        " where interface = 'vif1.0'"
    )
    middle = tracekit.load(SAMPLES).sql(query)[0][0].as_py()
    return {"start": f"{middle - 500_000_000}ns", "end": f"{middle + 500_000_000}ns"}


@pytest.fixture(
    scope="module",
    params=[*(name for name in CASES if name not in LIKE_THE_SAMPLE), *exhaustive(LIKE_THE_SAMPLE)],
)
def case(request):
    path, *rest = CASES[request.param]
    if path is None:
        return tracekit.load(SAMPLES, **busy_second()), *rest
    return tracekit.load(shared(f"captures/{path}")), *rest


@pytest.fixture(scope="module", params=["pftrace", "json"])
def trace(request, case, tmp_path_factory):
    ours, all_events, holds = case
    path = tmp_path_factory.mktemp("converted") / f"trace.{request.param}"
    ours.write(path, all_events=all_events)
    with ExitStack() as cleanup:
        cleanup.callback(path.unlink)
        theirs = cleanup.enter_context(open_trace(path))
        if request.param == "json":
            origin = int(json.loads(path.read_bytes())["otherData"]["origin_ns"])
        else:
            ((origin,),) = theirs.tuples("select ifnull(to_realtime(0), 0)")
        yield Converted(ours, theirs, request.param == "json", all_events, holds, origin)


def test_the_importer_has_no_complaints(trace):
    assert trace.theirs.complaints() == {}
    assert trace.found("select 1 from slice where dur < 0 or name is null") == {}


def test_vcpu_states_and_physical_cpus(trace):
    states = trace.expected("select ts, dur, state, cpu from vcpu_states", "vcpu_state")
    assert trace.slices("vcpu_state", "name", "@cpu") == states
    runs = trace.expected(
        "select ts, dur, coalesce(m.machine, d.name, 'd' || v.domain) || ' v' || vcpu"
        " from vcpu_states v left join _domains d using (source, domain)"
        " left join machines m on m.host = v.machine and m.domain = v.domain"
        " where state = 'running'",
        "vcpu_run",
    )
    assert trace.slices("vcpu_run", "name") == runs
    edges = trace.expected(
        "select ts, dur, state || ' (edge of capture)' from _vcpu_edge_states", "capture_edge"
    )
    drawn = trace.slices("capture_edge", "name")
    assert edges <= drawn
    on_cpus = [row[:2] for row in (drawn - edges).elements()]
    assert sorted(on_cpus) == sorted(row[:2] for row in edges.elements() if "running" in row[2])


def test_slices_and_losses(trace):
    for category in ("irq", "softirq", "syscall", "vmexit", "hypercall"):
        query = f"select ts, coalesce(dur, 0), name from slices where category = '{category}'"
        assert trace.slices(category, "name") == trace.expected(query, category)
    losses = trace.expected("select ts, coalesce(dur, 0), count from losses", "loss")
    assert trace.slices("loss", "@count") == losses


def test_packets_and_their_headers(trace):
    headers = ["frame", "len", "src", "dst", "ip_id"]
    headers += ["src_port", "dst_port", "tcp_seq", "tcp_flags", "payload_len"]
    expected = trace.expected(f"select ts, 0, {', '.join(headers)} from packets", "packet")
    assert trace.slices("packet", *(f"@{name}" for name in headers)) == expected


def test_counters(trace):
    """Those of services and connections come from no row of `counters`; see test_services.py."""
    found = trace.found(
        "select $ts, replace(name, ' value', ''), value from counter"
        " join counter_track t on t.id = track_id where type not like 'perf%'"
        " and name not like 'Round trip%' and name not glob 'Throughput*'"
        " and name not glob 'Time to the * ACK (ms)*'"
    )
    assert found == trace.expected("select ts, track, value from counters", "counter")


def test_scheduling(trace):
    runs = trace.expected(
        "select ts, dur, tid from thread_states where state = 'running'", "thread"
    )
    if trace.is_json:
        assert trace.slices("thread_run", "@tid") == runs
        return
    assert trace.found("select $ts, dur, tid from sched join thread using (utid) where tid") == runs
    wakings = trace.found(
        "select $ts, thread.tid, waker.tid from thread_state join thread using (utid)"
        " join thread waker on waker.utid = waker_utid"
    )
    assert wakings == trace.expected(
        "select ts, tid, waker_tid from thread_states where waker_tid is not null"
    )


def test_threads_are_named_with_their_machine(trace):
    if not trace.is_json:
        found = trace.found("select pid, name from process where pid")
        query = "select pid, machine || ': ' || comm from _threads where pid = tid and pid > 0"
        assert trace.expected(query, "process") <= found
        return
    # JSON has one process for all the threads of a machine.
    found = trace.found(
        "select str_split(replace(p.name, 'Machine ', ''), ' ', 0), t.name from thread t"
        " join process p using (upid) where p.name like '% / Threads'"
    )
    query = """select distinct machine, t.comm || ' [' || tid || ']'
        from thread_states join _threads t using (machine, tid) where state = 'running'"""
    assert trace.expected(query, "thread") <= found


def test_samples_and_their_stacks(trace):
    query = """
        with drawn as (
            select source, event, kind from _sampled_events where event not like 'dummy%' and (
                kind != 'tracepoint' or not exists (
                    from _sampled_events where kind != 'tracepoint' and event not like 'dummy%'
                )
            )
        ), depths as (select stack, count(*) as frames from stacks group by stack)
        select {} from samples join drawn using (source, event) join depths using (stack)
    """
    if trace.is_json:
        folded = "extract_arg(arg_set_id, 'args.stack')"
        frames = f"1 + length({folded}) - length(replace({folded}, ';', ''))"
        expected = trace.expected(query.format("ts, 0, period, frames"), "sample")
        assert trace.slices("sample", "@period", frames) == expected
        return
    roots = "(select count(distinct if(kind = 'clock', '', event)) > 1 from drawn)::int"
    expected = trace.expected(query.format(f"ts, tid, frames + {roots}, symbol"), "sample")
    assert expected == trace.found(
        "select $ts, tid, depth, iif(f.name like '[%', null, f.name) from perf_sample"
        " join thread using (utid) join stack_profile_callsite c on c.id = callsite_id"
        " join stack_profile_frame f on f.id = frame_id"
    )


def test_raw_events_are_drawn_only_on_request(trace):
    query = "select ts, 0, name, domain, tid from events where _drawn is not true"
    expected = trace.expected(query, "event") if trace.all_events else {}
    assert trace.slices("event", "name", "@domain", "@tid") == expected


def test_the_ui_shows_the_tracks_in_order(tmp_path):
    tracekit.load(SAMPLES).write(tmp_path / "trace.pftrace")
    with open_ui(tmp_path / "trace.pftrace") as page:
        page.evaluate("() => app.commands.runCommand('dev.perfetto.SelectAllPerfSamples')")
        settle(page)
        names = page.evaluate("() => app.trace.workspace.flatTracksOrdered.map(t => t.name)")
    wanted = [
        *("CPU 0 Scheduling", "Xen host dom0", "Physical CPU 0", "Physical CPU 1"),
        *("dom0 (domain 0)", "vCPU 0", "vif1.0 packets", "vif1.0 throughput (bit/s)"),
        *("web (domain 1)", "eth0 packets", "hog (domain 2)"),
    ]
    assert sorted(wanted, key=names.index) == wanted
