"""The code that slow requests ran or slept in, held to the programs that were recorded."""

import re
import shutil

import pytest

import tracekit
from tests.support.command import run_tracekit
from tests.support.environment import run_peer, shared, unpacked
from tests.support.perf_tables import tuples
from tracekit.analysis.latency.code import Place

RAN = r"(\d+) requests ran for about ([\d.]+) ms each in (\w+)"
SLEPT = r"8 requests slept 25.\d ms each in do_nanosleep < nanosleep\(\) < wait_for_quota < handle"


def server(name):
    return unpacked("one-server") / name


def verdict(*inputs, **options):
    return tracekit.load(*inputs, **options).table("verdicts").to_pylist()[0]


@pytest.mark.parametrize("name", ["samples", "switches", "packets"])
def test_one_process_names_the_caller_that_only_slow_requests_have(name):
    """All requests spend their time in `mix`. Only eight call it from `resize_image`."""
    found = verdict(server(name))
    [(requests, _, function)] = re.findall(RAN, found["message"])
    assert (found["cause"], requests, function) == ("server", "8", "resize_image")
    assert ("inferred from their times" in found["message"]) == (name == "samples")
    assert bool(re.search(SLEPT, found["message"])) == (name != "samples")
    assert ("resize_image" if name == "samples" else "wait_for_quota") in found["advice"]


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("image", ["ran for about", "resize_image"]),
        ("quota", ["slept", "wait_for_quota"]),
        ("item", []),
    ],
)
def test_one_exchange(path, said):
    query = f"select min(exchange) from exchanges where _endpoint = 'GET /{path}' and exchange > 4"
    [(exchange,)] = tuples(tracekit.load(server("packets")), query)
    story = run_tracekit("latency", server("packets"), "--exchange", exchange).stdout
    assert re.findall(r"^It (ran for about|slept)", story, re.M) == said[:1]
    assert re.findall("resize_image|wait_for_quota", story) == said[1:]


def test_one_exchange_from_samples_alone():
    story = run_tracekit("latency", server("samples"), "--exchange", 8).stdout
    assert re.search(r"It ran for about .* in resize_image", story)


def test_a_thread_that_always_runs_is_not_named(tmp_path):
    """Its samples fall into the slow turns more than into the usual ones, as those are longer."""
    folder = shutil.copytree(server("samples"), tmp_path / "run")
    [(first, last)] = tuples(tracekit.load(folder), "select min(raw_ts), max(raw_ts) from samples")
    header = run_peer("perf", "script", "-f", "-i", folder / "app/perf.data", "--header-only")
    lines = (
        f"gc 9 {time / 1e9:.6f}: 1000000 cpu-clock: 401000 compact+0x1 (/app)\n"
        for time in range(first + 5000, last, 1_000_000)
    )
    (folder / "app/other.txt").write_text(header + "".join(lines))
    assert [found[2] for found in re.findall(RAN, verdict(folder)["message"])] == ["resize_image"]


def test_a_function_is_the_culprit_where_no_endpoint_is(tmp_path):
    """With one name for all requests, only the stacks tell the slow ones apart."""
    folder = shutil.copytree(server("switches"), tmp_path / "run")
    packets = (folder / "app/lo.pcap").read_bytes()
    (folder / "app/lo.pcap").write_bytes(re.sub(b"/image|/quota", b"/item?", packets))
    assert verdict(folder)["culprit"] == "wait_for_quota"


def test_another_runs_samples_name_nothing(tmp_path):
    folder = shutil.copytree(server("samples"), tmp_path / "run")
    shifted = verdict(folder, offset={"app/perf.data": "50ms"})
    assert shifted["cause"] == "server"
    assert not re.search(RAN, shifted["message"])


def test_render_page():
    """Every 25th of 183 requests spends 15 ms there, while the slowest are the large replies."""
    found = verdict(shared("captures/tcp-http/captures"), symfs=shared("captures/symfs"))
    [(requests, ms, function)] = re.findall(RAN, found["message"])
    assert (found["cause"], requests, function) == ("network", "7", "render_page")
    assert float(ms) == pytest.approx(15, abs=1)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("disk", "jbd2_log_wait_commit < fsync()"),
        ("lock", "futex_wait_queue < futex()"),
        ("neighbour", None),
    ],
)
def test_sleeps_behind_a_proxy(name, place):
    message = verdict(shared(f"labs/linux/{name}/captures"))["message"]
    places = re.findall(r"(?:slept|ran for about) [\d.]+ ms each in ([^;]+);", message)
    assert places[:1] == [place] * bool(place)


def test_cycles_are_turned_into_time(tmp_path):
    """The same samples as text, as if a CPU of 3 GHz had counted its cycles."""
    folder = shutil.copytree(server("samples"), tmp_path / "run") / "app"
    options = ["-f", "--header", "--ns", "--symfs", tmp_path / "root"]
    (tmp_path / "root/tmp/shop").mkdir(parents=True)
    shutil.copy(folder / "server", tmp_path / "root/tmp/shop")
    text = run_peer("perf", "script", "-i", folder / "perf.data", *options)
    (folder / "perf.data").unlink()
    (folder / "perf.txt").write_text(re.sub(r"1001001 +cpu-clock\S*", "3003003 cycles:", text))
    by_cycles, by_clock = (
        re.search(RAN, verdict(f)["message"]) for f in (folder, server("samples"))
    )
    assert by_cycles[3] == "resize_image"
    assert float(by_cycles[2]) == pytest.approx(float(by_clock[2]), rel=0.05)


def test_a_sleep_without_names_is_not_mentioned():
    files = shared("labs/linux/disk/captures/host").iterdir()
    found = verdict(*(path for path in files if not path.name.startswith("kallsyms")))
    assert found["cause"] == "disk"
    assert "slept" not in found["message"]


@pytest.mark.parametrize(
    ("stack", "advice"),
    [("[shop]", "--symfs"), ("[guest.kernel.kallsyms]", "record the guest"), ("[unknown]", "JIT")],
)
def test_symbols_are_asked_for_only_where_a_file_has_the_code(stack, advice):
    assert advice in Place(False, None, stack, 6, 4e7, 0, 120, True).advice
