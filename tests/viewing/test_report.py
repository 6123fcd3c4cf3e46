"""`tracekit report`, as a browser shows it, and the summary that a notebook shows."""

import re
from collections import Counter
from contextlib import contextmanager
from html import unescape
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import tracekit
from tests.spans.documents import load, traffic, zipkin
from tests.support.command import run_tracekit
from tests.support.environment import SAMPLES, shared, unpacked
from tests.support.internals import patch
from tests.support.samples import lay_out, sample_bytes
from tracekit.analysis.distribution import Distribution
from tracekit.analysis.profile.accounting import build_profile
from tracekit.columns.spool import SpooledRows
from tracekit.converters.html import flames, thinning
from tracekit.converters.html.colours import WAIT_COLOURS
from tracekit.converters.html.occupancy import vcpu_occupancy
from tracekit.converters.timeline.cases import wait_colour
from tracekit.model.catalog.waits import KINDS
from tracekit.pipeline.load import load_trace

PCAP = SAMPLES / "dom0/veth-client.pcap.zst"
HOST_SECTIONS = [
    "diagnosis",
    "waterfall",
    "latency",
    "hops",
    "occupancy",
    "flames",
    "clocks",
    "losses",
]
OVERFLOWING_JS = """[...document.querySelectorAll('html, .scroll')]
    .filter(each => each.scrollWidth > each.clientWidth).map(each => each.innerText)"""
MARKUP = "<img src=x onerror=alert(1)>\"'$x^$&amp;{{7*7}}"


@contextmanager
def shown(browser, path):
    """Yield the page, then check that it logged nothing and asked for nothing but itself."""
    page, noticed, requests = browser.new_page(), [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda message: noticed.append(message))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    yield page
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(OVERFLOWING_JS) == []
    page.close()
    assert (noticed, requests) == ([], [path.as_uri()])


def report(tmp_path, *inputs, **options):
    tracekit.load(*inputs, **options).write(tmp_path / "report.html")
    return tmp_path / "report.html"


def sections(page):
    return page.eval_on_selector_all("section", "all => all.map(section => section.id)")


@pytest.fixture(scope="module")
def sample():
    return load_trace([SAMPLES], {})


def test_a_contended_host(browser, tmp_path):
    captures = shared("captures/contended-credit2/captures")
    path = report(tmp_path, captures)
    assert path.stat().st_size < 500_000
    with shown(browser, path) as page:
        assert sections(page) == HOST_SECTIONS
        assert re.search("web's vCPU waited .* held by hog", page.inner_text(".verdict.alarming"))
        requests = shared("captures/contended-credit2/truth/requests.csv").read_text()
        assert page.locator("#latency g[clip-path] > use").count() == len(requests.splitlines()) - 1

        graph, hog = page.locator(".flames"), page.locator(".flames i[title^='hog:']")
        whole = graph.bounding_box()["width"]
        assert 0.3 < hog.bounding_box()["width"] / whole < 0.6
        hog.click()
        assert hog.bounding_box()["width"] == pytest.approx(whole, abs=1)
        page.click(".flames b")
        assert hog.bounding_box()["width"] < 0.6 * whole


def test_a_quiet_host(browser, tmp_path):
    with shown(browser, report(tmp_path, shared("captures/quiet/captures"))) as page:
        assert sections(page) == HOST_SECTIONS
        assert "held by hog" not in page.inner_text("#diagnosis")
        assert page.locator(".verdict.alarming").count() == 0


def test_a_lone_pcap(browser, tmp_path):
    run_tracekit("report", PCAP, "-o", tmp_path / "report.html")
    with shown(browser, tmp_path / "report.html") as page:
        assert sections(page) == ["diagnosis", "waterfall", "latency", "clocks"]
        policy = page.get_attribute("meta[http-equiv=Content-Security-Policy]", "content")
        assert policy.startswith("default-src 'none';")


def waterfall_rows(page):
    return [" ".join(row.split()) for row in page.locator(".waterfall li").all_inner_texts()]


def test_a_pcap_with_loss_shows_the_worst_request_and_its_connection(browser, tmp_path):
    trace = tracekit.load(unpacked("causes") / "causes/loss.pcap")
    trace.write(tmp_path / "report.html")
    (verdict,) = trace.table("verdicts").to_pylist()
    lost = trace.sql(
        "select sum(dur) from waits where exchange = ? and reason = 'lost_near_client'",
        [verdict["exchange"]],
    )[0][0].as_py()
    with shown(browser, tmp_path / "report.html") as page:
        assert " ".join(page.inner_text(".verdict").split()).startswith(verdict["message"])
        assert f"client's side, and sent again {lost / 1e6:.0f} ms" in "|".join(
            waterfall_rows(page)
        )
        assert f"--exchange {verdict['exchange']}" in page.inner_text("#waterfall")
        assert "worst" in page.inner_text("#connections tbody tr")


def test_a_span_file_leads_with_its_verdict_and_critical_path(browser, tmp_path):
    load(tmp_path, traffic(query=200)).write(tmp_path / "report.html")
    with shown(browser, tmp_path / "report.html") as page:
        assert sections(page)[:4] == ["diagnosis", "waterfall", "services", "latency"]
        assert "it waited for cart, which waited for db" in page.inner_text(".verdict.alarming")
        assert "SELECT (untraced) 201 ms" in waterfall_rows(page)
        assert re.match(r"cart\s+backend 5 of 50", page.inner_text("#services tbody tr"))


def test_a_request_that_its_trace_did_not_wait_for_has_its_own_path(tmp_path):
    spans = [zipkin(1, None, 0, 1000), zipkin(2, 1, 5000, 300_000, "mailer", kind="CONSUMER")]
    load(tmp_path, spans).write(tmp_path / "report.html")
    assert re.search(r"mailer s2\s+took 300 ms", (tmp_path / "report.html").read_text())


def test_a_lone_profile_leads_with_its_summary_and_can_be_searched(browser, tmp_path):
    perf = SAMPLES / "web/perf.data.zst"
    rows = tracekit.load(perf).profile(by="process").to_pylist()
    times = {row["process"]: row["cpu_ns"] for row in rows if row["cpu_ns"]}
    with shown(browser, report(tmp_path, perf)) as page:
        assert sections(page)[:3] == ["diagnosis", "profile", "flames"]
        assert "went to the process burn" in page.inner_text(".verdict")
        assert "no packets" not in page.inner_text("main")
        cut = page.locator(".flames").bounding_box()["height"]
        page.fill("#flames [type=search]", "UDP_SERVER")
        share = float(page.inner_text("#flames output").partition("%")[0]) / 100
        assert share == pytest.approx(times["udp_server"] / times["burn"], rel=0.1)
        assert page.locator(".flames").bounding_box()["height"] > cut
        page.fill("#flames [type=search]", "no such function")
        assert page.inner_text("#flames output") == "No box matches"


def test_no_two_kinds_of_wait_share_a_colour():
    assert len(set(WAIT_COLOURS.values())) == len(set(map(wait_colour, KINDS))) == len(KINDS)


def test_names_from_captures_stay_text(browser, tmp_path):
    process = b"</i><svg>\x1b$"[:10]
    files = {
        f"{MARKUP}/perf.data": sample_bytes("web/perf.data").replace(b"udp_server", process),
        f"{MARKUP}/{MARKUP}.pcap": "web/eth0.pcap",
        "dom0/xentrace.bin": "dom0/xentrace.bin",
    }
    folder = lay_out(tmp_path / "captures", files)
    with shown(browser, report(tmp_path, folder, domain={MARKUP: 1})) as page:
        assert page.locator("img, .flames svg").count() == 0
        assert MARKUP in page.title()
        for place in ("h1", "#occupancy", "#flames", "#clocks"):
            assert MARKUP in page.text_content(place)
        assert "</i><svg>\\x1b" in page.text_content("#flames")


def test_a_backtick_in_a_name_is_kept(tmp_path):
    load(tmp_path, [zipkin(1, None, 0, 900_000, "a`b")]).write(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "request to a`b was slow" in page
    assert "<dt>p50" not in page


def test_a_selection_keeps_its_exchanges_whole(tmp_path):
    def slowest_row(*flags):
        page = run_tracekit("report", SAMPLES, "-o", "-", *flags).stdout
        return re.search(r"The slowest exchanges.*?<tbody>(.*?)</tr>", page, re.DOTALL)[1]

    row = slowest_row()
    at = float(re.search(r">([\d.]+) s<", row)[1])
    assert slowest_row("--start", f"{at - 0.001:.3f}s", "--end", f"{at + 0.002:.3f}s") == row


def test_every_way_to_the_page_treats_a_selection_alike(tmp_path):
    flags = ("--start", "0.5s", "--end", "1s")
    page = run_tracekit("report", PCAP, "-o", "-", *flags).stdout
    assert "Only 1 time window of the trace" in page
    assert run_tracekit("convert", PCAP, "-o", "-", "--to", "html", *flags).stdout == page
    assert report(tmp_path, PCAP, start="0.5s", end="1s").read_text() == page
    archive = lay_out(tmp_path / "archive", {PCAP.name: PCAP.read_bytes()})
    run_tracekit("batch", archive, "-o", tmp_path / "out", "--to", "html", *flags)
    assert (tmp_path / f"out/{PCAP.name}.html").read_text() == page


def test_a_store_gives_the_same_page(sample, tmp_path):
    for name in ("captures.html", "sample.tracekit"):
        tracekit.Trace(sample).write(tmp_path / name)
    from_store = report(tmp_path, tmp_path / "sample.tracekit").read_text()
    assert from_store.splitlines() == (tmp_path / "captures.html").read_text().splitlines()


def test_lost_records_are_totalled(tmp_path):
    extras = shared("captures/extras")
    trace = tracekit.load(extras / "xentrace-lost", extras / "perf-variants/lost.data")
    trace.write(tmp_path / "report.html")
    table = (tmp_path / "report.html").read_text().partition("records known lost")[2]
    totals = trace.sql("select sum(count) from losses group by source")[0].to_pylist()
    assert len(totals) == 2
    assert all(f">{total:,}<" in table for total in totals)


@pytest.mark.parametrize("options", [{}, {"slowest": 3}])
def test_occupancy_adds_up_to_the_states(options):
    trace = load_trace([SAMPLES], options)
    profile = build_profile(trace.tables)
    occupancy = vcpu_occupancy(profile)
    lengths = np.diff(occupancy.edges)
    for machine in profile.machines:
        (lane,) = (lane for lane in occupancy.lanes if lane.machine == machine.machine)
        assert lane.shares["running"] @ lengths == pytest.approx(machine.cpu_ns)
        assert lane.shares["runnable"] @ lengths == pytest.approx(machine.steal_ns)
        assert lane.traced @ lengths == pytest.approx(machine.dur)


@pytest.mark.parametrize("most", [100_000, 50])
def test_flames_are_the_folded_stacks_merged(sample, tmp_path, monkeypatch, most):
    tracekit.Trace(sample).write(tmp_path / "stacks.folded")
    expected = Counter()
    for line in (tmp_path / "stacks.folded").read_text().splitlines():
        stack, weight = line.rsplit(" ", 1)
        frames = tuple(stack.split(";"))
        expected.update({frames[: depth + 1]: int(weight) for depth in range(len(frames))})

    patch(monkeypatch, flame_boxes=most, narrowest_flame_share=0)
    graph = flames.flame_graph(build_profile(sample.tables))
    drawn, callers = Counter(), []
    for box in sorted(graph.boxes, key=lambda box: (box.start, box.depth)):
        callers[box.depth :] = [box]
        assert len(callers) == box.depth + 1
        assert all(box.start + box.weight <= each.start + each.weight for each in callers)
        drawn[tuple(each.name for each in callers)] += box.weight
    assert graph.is_pruned == (most < len(expected))
    assert drawn <= expected if graph.is_pruned else drawn == expected
    assert len(graph.boxes) <= most


def test_thinning_keeps_the_slowest_and_strays():
    ts = np.arange(2_000_000) * 1000
    dur = np.random.default_rng(0).lognormal(13, 0.3, len(ts)).astype(np.int64)
    dur[12_345] = 2000
    table = pa.table({"exchange": np.arange(len(ts)), "ts": ts, "dur": dur})
    service = SimpleNamespace(answered=len(ts), times=Distribution(dur), first_ts=0, last_ts=ts[-1])
    drawn, _ = thinning.points_to_draw(
        SpooledRows(table.schema, table.to_batches(100_000)), service
    )
    assert len(drawn) <= thinning.MOST_POINTS
    assert {12_345, *np.argsort(dur)[-thinning.SLOWEST_KEPT :]} <= set(drawn // 1000)


def test_the_page_says_when_it_thins(tmp_path, monkeypatch):
    assert "Thinned" not in report(tmp_path, PCAP).read_text()
    patch(monkeypatch, chart_points=10, slowest_points_kept=5)
    assert "Thinned to" in report(tmp_path, PCAP).read_text()


def test_a_notebook_shows_the_sources_as_text(tmp_path):
    cut = sample_bytes("web/eth0.pcap")[:-7]
    trace = tracekit.load(lay_out(tmp_path, {f"{MARKUP}/eth0.pcap": cut}))
    html = trace._repr_html_()
    assert set(re.findall(r"<(\w+)", html)) == {"div", "p", "b", "table", "tr", "th", "td"}
    records = trace.table("packets").num_rows
    assert f"<td>{MARKUP}</td><td>pcap</td><td>{records:,}</td>" in unescape(html)
    assert f"Warning: {MARKUP}/eth0.pcap: " in unescape(html)
