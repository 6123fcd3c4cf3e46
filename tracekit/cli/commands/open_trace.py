"""`tracekit open`."""

import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tracekit.cli.flags import AllEventsFlag, Inputs, TraceFlags, with_trace_flags
from tracekit.cli.progress import progress_bar
from tracekit.cli.terminal import print_note
from tracekit.errors import UsageError
from tracekit.model.options import KeptEvents

if TYPE_CHECKING:
    from tracekit.viewer.link import View

NAME = "open"
EXAMPLE = "tracekit open incident/ --slowest 20"

_PUBLIC_UI = "https://ui.perfetto.dev"
# The only local port that the UI's content policy lets it fetch from, unless a flag is set there.
_UI_PORT = 9001
# A browser starts and loads the UI in less.
_PATIENCE_SECONDS = 10


@with_trace_flags
def command(
    flags: TraceFlags,
    inputs: Inputs,
    ui: Annotated[str, Option(metavar="URL", help="Where the Perfetto UI is.")] = _PUBLIC_UI,
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="Serve the trace here; 0 is any free port.")
    ] = _UI_PORT,
    all_events: AllEventsFlag = False,
) -> None:
    """Show captures, or a converted trace, in the Perfetto UI, at the worst request.

    The trace goes from 127.0.0.1 to your browser, and is not uploaded.
    """
    from tracekit.viewer.server import OneFileServer, origin_of

    with OneFileServer(port, origin_of(ui)) as server:
        view = _converted_view(flags, inputs, all_events) or _new_view(flags, inputs, all_events)
        with view.file, server.offering(view.file, view.name) as path:
            _invite(view, ui, server.port, path)
            if not server.downloaded.wait(_PATIENCE_SECONDS):
                _advise(server.refused_origin, server.origin)
                server.downloaded.wait()
    print_note("The browser has the trace. The link is now spent, but that tab can be reloaded.")


def _advise(refused_origin: str | None, origin: str) -> None:
    print_note("Nothing has fetched the trace yet. If the link is open in a browser:")
    if refused_origin:
        print_note(
            f"  - A page at {refused_origin} asked for it, but only {origin} is served; see --ui."
        )
    print_note(
        '  - Chrome and Edge need the permission "Local network access" for the UI, and remember '
        "a refusal. Allow it in the site's settings, and follow the link again."
    )
    print_note("  - Safari never lets the UI fetch from this machine. Use another browser.")
    print_note("  - Or run `tracekit convert ... -o FILE.pftrace`, and open that file in the UI.")


def _converted_view(flags: TraceFlags, inputs: list[str], all_events: bool) -> "View | None":
    from tracekit.viewer.link import TAB_BYTES, View, is_converted, is_ours, too_large

    path = Path(inputs[0])
    if len(inputs) > 1 or all_events or any(flags.options.values()):
        # Another program's trace is then read as any capture is. Ours would lose its scheduling.
        if ours := next(filter(is_ours, map(Path, inputs)), None):
            raise UsageError(
                f"{ours} is already converted, so it is shown alone and whole; "
                "to select or combine, pass its captures instead"
            )
        return None
    if not is_converted(path):
        return None
    if path.stat().st_size > TAB_BYTES:
        print_note(f"warning: {too_large(str(path))}")
    return View(path.open("rb"), path.name)


def _new_view(flags: TraceFlags, inputs: list[str], all_events: bool) -> "View":
    from tracekit.model.writing import WriteOptions
    from tracekit.viewer.link import convert_for_viewing

    with progress_bar() as progress:
        trace = flags.load(inputs, progress, KeptEvents.UNDRAWN if all_events else KeptEvents.NONE)
        options = WriteOptions(all_events=all_events)
        return convert_for_viewing(
            trace, inputs, options, flags.reviewer(trace, progress), progress
        )


def _invite(view: "View", ui: str, port: int, path: str) -> None:
    """Print the link, and follow it if there is a browser on this machine."""
    is_remote = "SSH_CONNECTION" in os.environ
    # A forwarded port can have any number at the browser's end.
    seen_port = _UI_PORT if is_remote else port
    if seen_port == _UI_PORT:
        link = view.link(ui, seen_port, path)
    else:
        link = view.link(ui, seen_port, path, rpc_port=seen_port)
        print_note(
            f"note: for a port other than {_UI_PORT}, first turn on the UI's flag "
            '"Relax Content Security Policy for 127.0.0.1:*"'
        )
    print(link, flush=True)
    print_note("Waiting for the browser. If it asks, allow local network access; Ctrl-C stops.")
    if is_remote or not _has_browser():
        _explain_forwarding(seen_port, port)
    else:
        # Some browsers do not return until they are closed.
        threading.Thread(target=_browse, args=[link, port], daemon=True).start()


def _has_browser() -> bool:
    """Without a display, `webbrowser` would start a text browser, which cannot run the UI."""
    signs = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")
    return sys.platform == "darwin" or any(map(os.environ.get, signs))


def _browse(link: str, port: int) -> None:
    import webbrowser

    if not webbrowser.open(link):
        _explain_forwarding(port, port)


def _explain_forwarding(seen_port: int, port: int) -> None:
    import socket

    print_note("Open the link in a browser. If that runs on another machine, first run there:")
    print_note(f"  ssh -N -L {seen_port}:127.0.0.1:{port} {socket.gethostname()}")
