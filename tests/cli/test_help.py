"""Every command explains itself, and completes in a shell."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.environment import ROOT, peer
from tracekit.cli.app import app

COMMANDS = [command.name for command in app.registered_commands]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_and_a_place_in_the_manual(name):
    shown = " ".join(CliRunner().invoke(app, [name, "--help"]).output.split())
    assert f"Example: tracekit {name} " in shown
    assert re.search(rf"^\| `{name}[ `]", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    ("typed", "offered"), [("tracekit lat", "latency"), ("tracekit convert --all", "--all-events")]
)
def test_bash_completes_commands_and_flags(typed, offered):
    words = shlex.split(typed)
    script = f"""
        eval "$(_TRACEKIT_COMPLETE=source_bash tracekit)"
        COMP_WORDS=({typed}) COMP_CWORD={len(words) - 1}
        _tracekit_completion tracekit
        echo "${{COMPREPLY[@]}}"
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [peer("bash"), "-c", script],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == [offered], result.stderr
