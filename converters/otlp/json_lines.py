"""OTLP's JSON, which departs from protobuf's own: ids are hex and enumerations are numbers."""

import base64
import json
from typing import Any

from google.protobuf.json_format import MessageToDict

_IDS = {"traceId", "spanId", "parentSpanId"}


def json_line(document: Any) -> bytes:
    tree = MessageToDict(document, use_integers_for_enums=True)
    for resource in tree["resourceSpans"]:
        for scope in resource["scopeSpans"]:
            for span in scope["spans"]:
                for holder in (span, *span.get("links", ())):
                    for key in _IDS & holder.keys():
                        holder[key] = base64.b64decode(holder[key]).hex()
    return json.dumps(tree, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"
