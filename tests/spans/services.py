"""Three services on loopback, instrumented with the OpenTelemetry SDK: front → cart → stock.

Run as a program, it prints their ports, makes its requests when a line comes in, and then writes
the SDK's own spans to the file that it was given.
"""

import http.client
import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.propagate import extract, inject
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

CALLS = {"front": ["cart", "stock"], "cart": ["stock"], "stock": []}
SLOW_SERVICE, DELAY_S = "cart", 0.4
REQUESTS = 3

exporter, ports = InMemorySpanExporter(), {}


def tracer_of(service):
    provider = TracerProvider(resource=Resource({"service.name": service}))
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider.get_tracer("services")


def call(tracer, service):
    with tracer.start_as_current_span(f"GET /{service}", kind=SpanKind.CLIENT):
        inject(headers := {"Host": service})
        connection = http.client.HTTPConnection("127.0.0.1", ports[service], timeout=30)
        connection.request("GET", f"/{service}", headers=headers)
        connection.getresponse().read()
        connection.close()


def serve(service):
    tracer = tracer_of(service)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            context = extract(self.headers)
            with tracer.start_as_current_span(f"GET {self.path}", context, SpanKind.SERVER):
                time.sleep(DELAY_S if service == SLOW_SERVICE else 0)
                for callee in CALLS[service]:
                    call(tracer, callee)
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(b"done")

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    ports[service] = server.server_port
    threading.Thread(target=server.serve_forever, daemon=True).start()


def main():
    for service in CALLS:
        serve(service)
    print(json.dumps(list(ports.values())), flush=True)
    sys.stdin.readline()
    user = tracer_of("user")
    for _ in range(REQUESTS):
        call(user, "front")
    Path(sys.argv[1]).write_bytes(encode_spans(exporter.get_finished_spans()).SerializeToString())


if __name__ == "__main__":
    main()
