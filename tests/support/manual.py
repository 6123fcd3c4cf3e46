"""The manual's examples that show their output. Run as a program, it brings that output up to date.

An example starts with `$ tracekit`, and runs in the repository's root. It shows any of the
paragraphs that its command prints. A paragraph that ends with `…` is cut there.
"""

import difflib
import re
import shlex
from contextlib import chdir
from textwrap import dedent, indent

from typer.testing import CliRunner

from tests.support.environment import ROOT
from tracekit.cli.app import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(
    r"^    \$ tracekit (?P<command>.+)\n(?P<shown>(?:\n?    (?!\$ ).+\n)+)", re.MULTILINE
)
CUT = "…"
# tests/archives cuts these stores, and checks what is said of them.
_ELSEWHERE = "windows/"


def _nearest(text, choices):
    return difflib.get_close_matches(text, choices, 1, 0)[0]


def _as_printed(shown, printed):
    """The printed paragraph that `shown` stands for, cut where `shown` is."""
    lines = shown.splitlines()
    if lines[-1].strip() != CUT:
        return _nearest(shown, printed)
    heads = [
        "\n".join(rows[:count])
        for rows in map(str.splitlines, printed)
        for count in range(1, len(rows) + 1)
    ]
    return _nearest("\n".join(lines[:-1]), heads) + "\n" + lines[-1]


def _rerun(example):
    if _ELSEWHERE in example["command"]:
        return example[0]
    with chdir(ROOT):
        result = CliRunner().invoke(app, shlex.split(example["command"]), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    printed = result.stdout.strip("\n").split("\n\n")
    shown = dedent(example["shown"]).strip("\n").split("\n\n")
    output = "\n\n".join(_as_printed(paragraph, printed) for paragraph in shown)
    return indent(f"$ tracekit {example['command']}\n{output}\n", "    ")


def with_current_output(page):
    return EXAMPLE.sub(_rerun, page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_output(page))
