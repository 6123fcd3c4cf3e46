"""The messages of `trace_printk`, which logs a format's address and its arguments in binary."""

import re
from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import to_numpy
from tracekit.columns.groups import distinct
from tracekit.columns.strings import Names, name_values
from tracekit.formats.binary.interning import Interner, decode_name, distinct_keys
from tracekit.formats.linux.hits import Hits

# The field of each such event that points to its format.
FORMAT_FIELDS = {"ftrace:bprint": "fmt", "ftrace:bputs": "str"}

_LISTED = re.compile(rb'^0x([0-9a-f]+) : "(.*)"$', re.MULTILINE)
_ESCAPED = {"n": "\n", "t": "\t"}
_CONVERSION = re.compile(r"%([-+ #0]*\d{0,3}(?:\.\d{0,3})?)(hh?|ll?|[Lzt])?(p[^\W_]*|.)")
# The kernel logs these pointers as numbers. It prints any other, such as `%pI4`, as it logs.
_POINTERS = re.compile("p([SsFfxKe].*)?")


class Messages:
    def __init__(self, printk_formats: bytes, long_size: int, big_endian: bool) -> None:
        self._formats = {
            int(address, 16): re.sub(
                r"\\(.)", lambda m: _ESCAPED.get(m[1], m[1]), decode_name(text)
            )
            for address, text in _LISTED.findall(printk_formats)
        }
        self._sizes = {"hh": 1, "h": 2, None: 4, "ll": 8, "L": 8} | dict.fromkeys("lzt", long_size)
        self._big_endian = big_endian

    def of(self, hits: Hits) -> pa.DictionaryArray:
        """Format each distinct message once. It is null if the file lacks its format."""
        addresses = hits.integers(FORMAT_FIELDS[hits.tracepoint.name])
        words = hits.fields.get("buf")
        if words is None or not pa.types.is_list(words.type):
            return name_values(addresses, lambda address: self._message(address, None))
        bounds = 4 * to_numpy(words.offsets).astype(np.int64)
        data = to_numpy(words.values).astype(">u4" if self._big_endian else "<u4").view(np.uint8)
        arguments = Interner()
        groups, firsts = distinct(
            addresses, ids := arguments.intern(data, bounds[:-1], np.diff(bounds))
        )
        keys, texts = distinct_keys(arguments), Names()
        pairs = zip(addresses[firsts].tolist(), ids[firsts].tolist(), strict=True)
        return texts.column(texts.codes(self._message(at, keys[key]) for at, key in pairs), groups)

    def _message(self, address: int, arguments: bytes | None) -> str | None:
        """Give the bare format if it has a conversion that we do not know, such as `%*d`."""
        text = self._formats.get(address % 2**64)
        if text is not None and arguments is not None:
            with suppress(ValueError):
                text = self._formatted(text, arguments)
        return text and text.removesuffix("\n")

    def _formatted(self, text: str, arguments: bytes) -> str:
        at = 0

        def convert(conversion: re.Match[str]) -> str:
            nonlocal at
            flags, length, kind = conversion.groups()
            if kind == "%":
                return kind
            is_pointer = _POINTERS.fullmatch(kind)
            if kind[0] in "sp" and not is_pointer:
                start, at = at, arguments.index(0, at) + 1
                return f"%{flags}s" % decode_name(arguments[start : at - 1])
            size = self._sizes["l" if is_pointer else "hh" if kind == "c" else length]
            # A number is aligned to its size, but to four bytes at most.
            at += -at % min(size, 4) + size
            if at > len(arguments) or not (is_pointer or kind in "cdiouxX"):
                raise ValueError(kind)
            order: Literal["big", "little"] = "big" if self._big_endian else "little"
            value = int.from_bytes(arguments[at - size : at], order, signed=kind in "di")
            return hex(value) if is_pointer else f"%{flags}{kind}" % value

        return _CONVERSION.sub(convert, text)
