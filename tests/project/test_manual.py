"""The manual's commands and code run, and its links lead somewhere."""

import json
import re
import shlex
import shutil

import pytest
from typer.testing import CliRunner

import tracekit
from tests.support.environment import ROOT, SAMPLES, shared, unpacked
from tests.support.manual import EXAMPLE, PAGES, with_current_output
from tests.support.samples import lay_out
from tracekit.cli.app import app

COMMAND = re.compile(r'^    (?:\.venv/bin/)?tracekit ((?:"[^"]*"|[^"\n])+)$', re.M)

# These are no commands, or need what only their own tests provide.
NOT_RUN_HERE = re.compile(
    r"\[--"  # a synopsis
    r"|^open "  # a browser: tests/viewing
    r"|--scheduler|load\.log"  # a cluster, a plug-in: tests/archives
    r"|^record-script >"  # a shell: tests/cli
)


def commands_in(page):
    found = [line for line in COMMAND.findall(page.read_text()) if not NOT_RUN_HERE.search(line)]
    return [shlex.split(line.partition(" && ")[0], comments=True) for line in found]


def blocks_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """What the manual's examples name."""
    for name in ("samples", "incident"):
        shutil.copytree(SAMPLES, tmp_path / name)
    shutil.copytree(ROOT / "docs/examples", tmp_path / "docs/examples")
    (tmp_path / "web").mkdir()
    shutil.copy(unpacked("applications") / "node.json", tmp_path / "web")
    shutil.copy(unpacked("ftrace") / "v6.dat", tmp_path / "trace.dat")
    shutil.copy(unpacked("perf-script") / "callgraph.txt", tmp_path / "perf.txt")
    files = {"perf.data": "web/perf.data", "captures/a.pcap": "web/eth0.pcap"}
    files |= {"captures/b.pcap": "dom0/vif1.0.pcap", "captures/c.bin": "dom0/xentrace.bin"}
    monkeypatch.chdir(lay_out(tmp_path, files))
    return tmp_path


@pytest.mark.parametrize("page", list(filter(commands_in, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(page, users_folder):
    if page.name == "spans.md":
        shutil.rmtree("incident")
        (users_folder / "incident").symlink_to(shared("captures/tcp-http/captures"))
    for arguments in commands_in(page):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, (arguments, result.output)


def test_the_python_examples_run(users_folder):
    names = {}
    for block in blocks_in(ROOT / "docs/python.md", "python"):
        exec(block, names)
    assert names["total_bytes"] == sum(names["packets"]["len"].to_pylist())
    assert names["waits"].num_rows > 0
    assert names["exchanges"].num_rows > 0


def test_the_sql_examples_run(store):
    inputs = {"connections.md": "nagle.pcap", "protocols.md": "nagle.pcap"}
    # The SQL in perfetto.md is for Perfetto.
    pages = [page for page in PAGES if page.name != "perfetto.md" and blocks_in(page, "sql")]
    assert pages
    for page in pages:
        path = ROOT / "docs/examples" / inputs[page.name] if page.name in inputs else store
        trace = tracekit.load(path)
        for query in blocks_in(page, "sql"):
            answer = trace.sql(query)
            assert answer.num_rows, query
            assert all(column.null_count < len(column) for column in answer.columns), query


def test_the_config_example_takes_effect(users_folder):
    (config,) = blocks_in(ROOT / "docs/commands.md", "toml")
    (users_folder / "incident/tracekit.toml").write_text(config)
    machines = tracekit.load("incident").sql("select machine, domain from machines order by 1")
    assert [tuple(row.values()) for row in machines.to_pylist()] == [("dom0", 0), ("frontend", 1)]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_the_output_shown_is_what_is_printed(page):
    assert page.read_text() == with_current_output(page), "run `make docs`"


def test_the_archive_walkthrough_gives_its_table(users_folder):
    page = ROOT / "docs/walkthroughs.md"
    batch, query = commands_in(page)[-2:]
    CliRunner().invoke(app, batch)
    rows = json.loads(CliRunner().invoke(app, [*query, "--format", "json"]).stdout)
    shown = re.findall(r"^\| `(.+)` \| `(.+)` \|$", page.read_text(), re.M)
    assert [(row["trace"], row["cause"]) for row in rows] == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
