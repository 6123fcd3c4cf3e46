"""Running the real command."""

import io
import logging
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest

from tests.support.internals import patch
from tracekit.cli.main import main
from tracekit.columns.budget import set_budget

TRACEKIT = (sys.executable, "-m", "tracekit")
# These fork workers, which is unsafe among the threads that earlier tests leave.
_FORKING = {"batch", "--each"}


def heed_ctrl_c():
    """A `preexec_fn`. Children of a background job would ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run_tracekit(*arguments, status=0, cwd=None, own_process=False, **options):
    """Run `tracekit`, check its exit status, and check that it showed no traceback.

    Starting Python takes longer than most commands, so they run in this process. One gets a
    process of its own on request, or when it is given `options` for `subprocess.run`.
    """
    arguments = list(map(str, arguments))
    if own_process or options or _FORKING.intersection(arguments):
        result = subprocess.run([*TRACEKIT, *arguments], capture_output=True, cwd=cwd, **options)
    else:
        result = _run_here(arguments, cwd)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stderr
    return result


def _run_here(arguments, cwd):
    """Like `CliRunner`, but through `main`, which turns errors into messages and statuses."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    warnings = logging.StreamHandler(err)
    warnings.setFormatter(logging.Formatter("warning: %(message)s"))
    with pytest.MonkeyPatch.context() as monkeypatch, redirect_stdout(out), redirect_stderr(err):
        patch(monkeypatch, prepare_process=lambda: None)
        monkeypatch.setattr(logging.getLogger("tracekit"), "handlers", [warnings])
        monkeypatch.setattr(sys, "argv", ["tracekit", *arguments])
        monkeypatch.chdir(cwd or ".")
        try:
            with pytest.raises(SystemExit) as ending:
                main()
        finally:
            set_budget(None)
    printed = (stream.buffer.getvalue() for stream in (out, err))
    return subprocess.CompletedProcess(arguments, ending.value.code or 0, *printed)
