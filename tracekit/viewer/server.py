"""Handing one file to one web origin, on the loopback interface."""

import errno
import os
import re
import secrets
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from tracekit.errors import TracekitError, UsageError

LOOPBACK = "127.0.0.1"

# Any other name was pointed here by someone's DNS. The port may differ, as SSH can forward it.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_USUAL_PORTS = {"http": 80, "https": 443}
_POLL_SECONDS = 0.05


def origin_of(url: str) -> str:
    """Spell a page's origin as a browser does in its `Origin` header."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in _USUAL_PORTS and parts.hostname:
            host = parts.hostname.encode("idna").decode()
            port = "" if parts.port in (None, _USUAL_PORTS[parts.scheme]) else f":{parts.port}"
            return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}{port}"
    raise UsageError(f"--ui {url}: give the address of a page, starting with http:// or https://")


class OneFileServer(socketserver.ThreadingTCPServer):
    """Takes its port at once, and answers nobody until `offering` has a file."""

    allow_reuse_address = True
    daemon_threads = True

    file: BinaryIO
    path: str

    def __init__(self, port: int, origin: str) -> None:
        self.origin = origin
        # The last other page that knew the link.
        self.refused_origin: str | None = None
        self.downloaded = threading.Event()
        try:
            super().__init__((LOOPBACK, port), _Handler)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise TracekitError(f"cannot listen on port {port}: {error.strerror}") from error
            raise TracekitError(
                f"port {port} is in use, perhaps by another `tracekit open` or by Perfetto's "
                "trace processor; stop that, or choose another with --port"
            ) from error
        self.port: int = self.socket.getsockname()[1]

    @contextmanager
    def offering(self, file: BinaryIO, name: str) -> Iterator[str]:
        """Serve `file`, and yield its path, which ends in `name` and cannot be guessed."""
        self.file = file
        self.path = f"/{secrets.token_hex(16)}/{re.sub(r'[^A-Za-z0-9.-]+', '_', name)}"
        threading.Thread(target=self.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        try:
            yield self.path
        finally:
            self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: OneFileServer

    def handle(self) -> None:
        # A tab that is closed during the download leaves the link good for another try.
        with suppress(ConnectionError):
            super().handle()

    def do_OPTIONS(self) -> None:
        """Browsers ask first when a public page turns to a private address."""
        if self._admit():
            self.send_header("Access-Control-Allow-Methods", "GET")
            self.send_header("Access-Control-Allow-Private-Network", "true")
            self.send_header("Content-Length", "0")
            self.end_headers()

    def do_GET(self) -> None:
        if self._admit():
            self.send_header("Content-Type", "application/octet-stream")
            self.send_header("Content-Length", str(os.fstat(self.server.file.fileno()).st_size))
            self.end_headers()
            self.connection.sendfile(self.server.file, offset=0)
            self.server.downloaded.set()

    def _admit(self) -> bool:
        """Refuse the request, or else start the reply."""
        is_ours = _OWN_HOST.fullmatch(self.headers.get("Host", ""))
        is_known = secrets.compare_digest(self.path.encode(), self.server.path.encode())
        if not is_ours or self.headers.get("Origin") != self.server.origin:
            if is_ours and is_known:
                self.server.refused_origin = self.headers.get("Origin")
            self.send_error(HTTPStatus.FORBIDDEN, explain=f"Only {self.server.origin} is served")
            return False
        if not is_known:
            self.send_error(HTTPStatus.NOT_FOUND)
            return False
        self.send_response(HTTPStatus.OK)
        self.send_header("Access-Control-Allow-Origin", self.server.origin)
        self.send_header("Cache-Control", "no-store")
        return True

    def log_message(self, *arguments: Any) -> None:
        """Stay quiet: the UI probes the port for a trace processor, which is no error."""
