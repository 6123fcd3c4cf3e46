"""What a trace.dat says ahead of its events, in either version."""

import io
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import construct as c
import pyarrow as pa

from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.interning import decode_name
from tracekit.formats.binary.layout import in_byte_order, size_of
from tracekit.formats.binary.records import MalformedError, parse
from tracekit.formats.ftrace import layouts, problems
from tracekit.formats.ftrace.layouts import Option
from tracekit.formats.linux import layouts as tracing
from tracekit.formats.linux.event_formats import Tracepoint, parse_fields, parse_formats
from tracekit.formats.linux.recording import MAX_CPUS
from tracekit.model.reading import Sink

# From the smallest page of any machine to the kernel's largest sub-buffer, 128 pages of 64 KiB.
_PAGE_SIZES = [1 << bits for bits in range(12, 24)]


class UnsupportedError(MalformedError):
    """A sound file that is not read. `advice` says how to get one that is."""

    advice = "print it with `trace-cmd report -t`, and give tracekit that text"


@dataclass(frozen=True)
class Stream:
    """Where the pages of one CPU of one instance lie. The top instance has the name ''."""

    instance: str
    clock: str
    cpu: int
    offset: int
    size: int
    page_size: int
    compressed: bool = False


class Header:
    """A file's metadata. Damage to any but its formats and streams is reported and skipped."""

    def __init__(self, file: ByteFile, sink: Sink) -> None:
        self._file, self._sink = file, sink
        head = file.read(0, min(_PAGE_SIZES))
        self.big_endian = bool(parse(tracing.OPENING, head, "the header").big_endian)
        opening = self._parse(tracing.OPENING, head, "the header")
        self._long_size, self._page_size = opening.long_size, opening.page_size
        self._options: dict[int, list[tuple[bytes, int]]] = defaultdict(list)
        # Version 6's kallsyms, printk formats and command names.
        self._texts: dict[Option, bytes] = {}
        self._compression = b"none"
        self.streams: list[Stream] = []
        self.tracepoints: dict[int, Tracepoint] = {}
        if opening.version == b"6":
            self._read_version_6()
        elif opening.version == b"7":
            self._read_version_7(self._parse(layouts.V7_HEADER, head, "the header"))
        else:
            raise UnsupportedError("it is of neither version 6 nor 7", len(tracing.MAGIC))

    def option(self, option: Option, layout: c.Construct) -> Any:
        """Parse the last option of a kind. Return None if there is no sound one."""
        with self._tolerating_damage():
            for content, offset in self._options[option][-1:]:
                return self._parse(layout, content, f"the {option.name} option", offset)
        return None

    def number(self, option: Option) -> int | None:
        """Add up the options of a kind that are numbers in text, as trace-cmd does."""
        total = None
        for content, offset in self._options[option]:
            with self._tolerating_damage():
                if not (digits := re.match(rb"-?(0x[0-9a-f]{1,16}|[1-9]\d{0,18}|0)\0", content)):
                    raise MalformedError(f"the {option.name} option is no number", offset)
                # A negative number is printed in hex as a large one.
                total = (total or 0) + (int(digits[0][:-1], 0) + 2**63) % 2**64 - 2**63
        return total

    def text(self, option: Option) -> bytes:
        """Return the file's kallsyms, printk formats or command names, if it has sound ones."""
        if option not in self._texts and self._options[option]:
            layout = layouts.TEXT_64 if option == Option.COMMAND_NAMES else layouts.TEXT_32
            with self._tolerating_damage():
                return bytes(self._section(option, layout))
        return self._texts.get(option, b"")

    def uname(self) -> tuple[str | None, str | None]:
        """Return the host name and the architecture."""
        words = decode_name(self.option(Option.UNAME, tracing.C_STRING) or b"").split()
        return (words[1], words[-1]) if len(words) >= 4 else (None, None)

    def unpack(self, packed: bytes, size: int, offset: int) -> bytes:
        """Decompress a chunk that should hold `size` bytes."""
        try:
            if not 0 < size <= problems.MAX_HEADER_BYTES:
                raise MalformedError(f"a compressed chunk claims {size} bytes", offset)
            if self._compression == b"zlib":
                plain = zlib.decompressobj().decompress(packed, size)
            else:
                plain = pa.decompress(packed, size, "zstd", asbytes=True)
        except (OSError, zlib.error):
            plain = b""
        if len(plain) != size:
            raise MalformedError("a compressed chunk is damaged", offset)
        return bytes(plain)

    def read(self, layout: c.Construct, offset: int, what: str) -> Any:
        """Parse a structure of fixed size."""
        content = self._file.read(min(offset, self._file.size), size_of(layout))
        return self._parse(layout, content, what, min(offset, self._file.size))

    def _read_version_6(self) -> None:
        head = io.BytesIO(self._file.read(0, problems.MAX_HEADER_BYTES))
        fixed = self._next(layouts.V6_HEADER, head, "the header")
        self._describe(fixed.header_page, fixed.ftrace.formats, fixed.systems)
        self._texts[Option.KALLSYMS], self._texts[Option.PRINTK] = fixed.kallsyms, fixed.printk
        self._texts[Option.COMMAND_NAMES] = fixed.command_names
        start = head.tell()
        if self._next(layouts.V6_MARKER, head, "the header") == layouts.V6_OPTIONS:
            self._read_options(head, 0)
            start = head.tell()
        self._read_version_6_buffer("", start, fixed.cpus)
        for content, offset in self._options[Option.BUFFER]:
            with self._tolerating_damage():
                buffer = self._parse(layouts.V6_BUFFER, content, "an instance", offset)
                self._read_version_6_buffer(decode_name(buffer.name), buffer.offset, fixed.cpus)

    def _read_version_6_buffer(self, name: str, offset: int, cpus: int) -> None:
        """A marker, each CPU's place, and then the content of tracefs's `trace_clock`."""
        marker = self.read(layouts.V6_MARKER, offset, "the list of CPUs")
        if marker == layouts.V6_TEXT:
            raise UnsupportedError("it holds the text of a latency tracer", offset)
        if marker != layouts.V6_PAGES or cpus > MAX_CPUS:
            raise MalformedError("the list of CPUs is malformed", offset)
        offset += len(marker)
        places = self.read(c.Array(cpus, layouts.V6_CPU), offset, "the list of CPUs")
        clocks = self._file.read(offset + cpus * size_of(layouts.V6_CPU), 128)
        chosen = re.search(rb"\[([\w-]+)\]", clocks) if self._options[Option.TRACE_CLOCK] else None
        clock = decode_name(chosen[1]) if chosen else "unstated"
        for cpu, place in enumerate(places):
            self._add(Stream(name, clock, cpu, place.offset, place.size, self._page_size), offset)

    def _read_version_7(self, header: Any) -> None:
        self._compression = header.compression
        if header.compression not in (b"none", b"zlib", b"zstd"):
            raise UnsupportedError("its compression is neither zstd nor zlib", 0)
        offset, seen = header.options, set()
        while offset and offset not in seen:
            seen.add(offset)
            try:
                options = io.BytesIO(self._section_at(offset, Option.DONE))
                self._read_options(options, offset)
                offset = self._next(c.Prefixed(layouts.U32, layouts.OFFSET), options, "an option")
            except MalformedError as error:
                if not self._options[Option.BUFFER]:
                    cause = f"{error.cause}, and only the last options say where the events lie"
                    raise MalformedError(cause, error.offset) from error
                self._sink.report(problems.BAD_METADATA, offset=error.offset, cause=error.cause)
        self._describe(
            self._section(Option.RING_HEADERS, tracing.RING_HEADERS).header_page,
            self._section(Option.FTRACE_FORMATS, tracing.FORMATS).formats,
            self._section(Option.SYSTEMS, tracing.SYSTEMS).systems,
        )
        for content, offset in self._options[Option.BUFFER]:
            with self._tolerating_damage():
                self._read_version_7_buffer(content, offset)
        if self._options[Option.TEXT_BUFFER] and not self.streams:
            raise UnsupportedError("it holds the text of a latency tracer", header.options)

    def _read_version_7_buffer(self, content: bytes, offset: int) -> None:
        buffer = self._parse(layouts.V7_BUFFER, content, "an instance", offset)
        flags = self.read(layouts.SECTION, buffer.offset, "an instance's section").flags
        names = decode_name(buffer.name), decode_name(buffer.clock)
        compressed = bool(flags & layouts.SECTION_COMPRESSED)
        for at in buffer.cpus:
            self._add(
                Stream(*names, at.cpu, at.offset, at.size, buffer.page_size, compressed), offset
            )

    def _add(self, stream: Stream, offset: int) -> None:
        if stream.page_size not in _PAGE_SIZES or stream.cpu >= MAX_CPUS:
            cause = f"CPU {stream.cpu} with pages of {stream.page_size} bytes is impossible"
            raise MalformedError(cause, offset)
        if len(self.streams) == problems.MAX_STREAMS:
            raise MalformedError(f"CPU buffers pass the limit of {problems.MAX_STREAMS}", offset)
        if stream.size:
            self.streams.append(stream)

    def _describe(self, header_page: bytes, ftrace: list[bytes], systems: list[Any]) -> None:
        """The header's `long` is trace-cmd's own. The kernel's is the size of a page's `commit`."""
        commit = parse_fields(decode_name(header_page), self._long_size).get("commit")
        self.long_size: int = commit.size if commit else self._long_size
        if self.long_size not in layouts.PAGE_HEADERS:
            raise MalformedError(f"a `long` of {self.long_size} bytes is impossible", 0)
        self.tracepoints = parse_formats(ftrace, systems, self.long_size)

    def _read_options(self, options: io.BytesIO, base: int) -> None:
        """Read up to the id of the option `DONE`."""
        for _ in range(problems.MAX_OPTIONS):
            offset = base + options.tell()
            if (option := self._next(layouts.OPTION_ID, options, "an option", base)) == Option.DONE:
                return
            content = self._next(layouts.TEXT_32, options, "an option", base)
            self._options[option].append((content, offset))
        raise MalformedError(f"its options pass the limit of {problems.MAX_OPTIONS}", base)

    def _section(self, option: Option, layout: c.Construct) -> Any:
        what = f"the {option.name} section"
        if (offset := self.option(option, layouts.OFFSET)) is None:
            raise MalformedError(f"{what} is missing", 0)
        return self._parse(layout, self._section_at(offset, option), what, offset)

    def _section_at(self, offset: int, option: Option) -> bytes:
        what = "a section of options" if option == Option.DONE else f"the {option.name} section"
        section = self.read(layouts.SECTION, offset, what)
        if section.id != option or section.size > problems.MAX_HEADER_BYTES:
            raise MalformedError(f"{what} is malformed", offset)
        content = self._file.read(offset + size_of(layouts.SECTION), section.size)
        if not section.flags & layouts.SECTION_COMPRESSED:
            return content
        chunk = self._parse(layouts.CHUNK, content, what, offset)
        return self.unpack(
            content[size_of(layouts.CHUNK) :][: chunk.packed_size], chunk.size, offset
        )

    def _parse(self, layout: c.Construct, content: bytes, what: str, offset: int = 0) -> Any:
        return parse(in_byte_order(layout, self.big_endian), content, what, offset)

    def _next(self, layout: c.Construct, stream: io.BytesIO, what: str, base: int = 0) -> Any:
        return parse(in_byte_order(layout, self.big_endian), stream, what, base + stream.tell())

    @contextmanager
    def _tolerating_damage(self) -> Iterator[None]:
        try:
            yield
        except MalformedError as error:
            self._sink.report(problems.BAD_METADATA, offset=error.offset, cause=error.cause)
