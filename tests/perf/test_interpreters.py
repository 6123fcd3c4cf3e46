"""What an interpreter of tracepoints is given."""

import re
from pathlib import Path

import tracekit
from tests.support.perf_files import PerfFile
from tests.support.perf_tables import columns, stacks_of
from tracekit.formats.linux import tracepoints
from tracekit.formats.linux.recording import Interpreter

EXTENDING = Path(__file__).parents[2] / "docs/extending.md"


def frequency_file(path):
    file = PerfFile()
    event = file.tracepoint(
        "power:cpu_frequency", [("u32 state", 8, 4, 0), ("u32 cpu_id", 12, 4, 0)]
    )
    file.sample(10, event=event, raw=file.pack("II", 800_000, 1), chain=(0x10, 0x20))
    file.sample(20, event=event, raw=file.pack("II", 2_400_000, 0))
    return file.write(path / "perf.data")


def test_the_manuals_interpreter_works(tmp_path, monkeypatch):
    section = EXTENDING.read_text().partition("## A tracepoint interpreter")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], example := {})
    monkeypatch.setattr(tracepoints, "INTERPRETERS", (example["Frequency"],))
    assert columns(tracekit.load(frequency_file(tmp_path)), "counters", "track", "value") == [
        ("CPU 1 frequency (MHz)", 800),
        ("CPU 0 frequency (MHz)", 2400),
    ]


def test_a_hit_has_its_stack_if_one_was_recorded(tmp_path, monkeypatch):
    stacks = []

    class Watcher(Interpreter):
        tracepoints = ("power:cpu_frequency",)

        def add(self, window):
            stacks.extend(window["power:cpu_frequency"].rows["stack"].tolist())

    monkeypatch.setattr(tracepoints, "INTERPRETERS", (Watcher,))
    frames = stacks_of(tracekit.load(frequency_file(tmp_path)), "offset")
    assert frames[stacks[0]] == [(0x10,), (0x20,)]
    assert stacks[1] == -1
