"""The temporary folder that inputs are unpacked in, and decompressing files into it."""

import bz2
import gzip
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO, cast

import pyarrow as pa

from tracekit.errors import InputError, check_temporary_folder, writing_temporary_files
from tracekit.model.diagnostics import DiagnosticLog, Problem

# Real captures shrink 3 to 50 times. Only a small file may expand further than this.
MAX_EXPANSION = 1000
FREE_EXPANSION_BYTES = 256 << 20

# What the decompressors raise on a cut or corrupt stream.
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException)

DAMAGED_COMPRESSION = Problem(
    "damaged_compression",
    "warning",
    "the compressed data is cut or corrupt after offset {offset} of its content ({cause}); "
    "what came before was read. Copy the file again",
)

_BLOCK_BYTES = 64 << 10

Opener = Callable[[Path], IO[bytes]]


class Workspace:
    """A temporary folder, created on first use. `log` takes the damage that unpacking finds."""

    def __init__(self, log: DiagnosticLog) -> None:
        check_temporary_folder()
        self.log = log
        self._folder: Path | None = None
        self._numbers = count()

    def new_path(self, name: str) -> Path:
        """Return an unused path that ends in `name`, in a folder that exists."""
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="tracekit-"))
        parent = self._folder / str(next(self._numbers))
        parent.mkdir()
        return parent / name

    def close(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


class ExpansionGuard:
    """Stops a decompression bomb before it fills the disk."""

    def __init__(self, name: str, packed_size: int) -> None:
        self._name = name
        self._bytes_left = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed_size)

    def admit(self, byte_count: int) -> None:
        self._bytes_left -= byte_count
        if self._bytes_left < 0:
            raise InputError(
                self._name,
                f"it unpacks to over {MAX_EXPANSION} times its size, which is the expansion limit",
                "if it is genuine, unpack it yourself",
            )


def _arrow_opener(codec: str) -> Opener:
    return lambda path: cast(IO[bytes], pa.CompressedInputStream(path.open("rb"), codec))


_OPENERS: tuple[tuple[re.Pattern[bytes], Opener], ...] = (
    (re.compile(rb"\x1f\x8b\x08"), cast(Opener, gzip.open)),
    # A zstd file may start with a skippable frame, as those of pzstd do.
    (re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), _arrow_opener("zstd")),
    (re.compile(rb"\x04\x22\x4d\x18"), _arrow_opener("lz4")),
    (re.compile(rb"\xfd7zXZ\x00"), cast(Opener, lzma.open)),
    (re.compile(rb"BZh[1-9]1AY&SY"), cast(Opener, bz2.open)),
)


def decompressor_for(head: bytes) -> Opener | None:
    return next((opener for magic, opener in _OPENERS if magic.match(head)), None)


def decompressed_head(path: Path, opener: Opener, size: int) -> bytes:
    """Return the first `size` bytes of the content, or as many as can be recovered."""
    head = bytearray()
    with suppress(*DAMAGE):
        for block in _blocks(path, opener, size):
            head += block
            if len(head) >= size:
                break
    return bytes(head)


def decompress(path: Path, opener: Opener, name: str, workspace: Workspace) -> Path:
    """Unpack a file into the workspace, as far as it is intact."""
    guard = ExpansionGuard(name, path.stat().st_size)
    with writing_temporary_files():
        target = workspace.new_path(path.name)
        with target.open("wb") as plain:
            for block in _until_damage(_blocks(path, opener, _BLOCK_BYTES), name, workspace):
                guard.admit(len(block))
                plain.write(block)
    return target


def _until_damage(blocks: Iterator[bytes], name: str, workspace: Workspace) -> Iterator[bytes]:
    offset = 0
    try:
        for block in blocks:
            offset += len(block)
            yield block
    except DAMAGE as error:
        workspace.log.report(DAMAGED_COMPRESSION, source=name, offset=offset, cause=error)


def _blocks(path: Path, opener: Opener, size: int) -> Iterator[bytes]:
    """Yield all that can be decompressed, then raise if the stream is damaged."""
    intact_blocks = 0
    try:
        with opener(path) as stream:
            while block := stream.read(size):
                intact_blocks += 1
                yield block
    except DAMAGE:
        # A read that fails drops what it had gathered, so fetch that again a byte at a time.
        with opener(path) as stream:
            for _ in range(intact_blocks):
                stream.read(size)
            yield from iter(lambda: stream.read(1), b"")
        raise
