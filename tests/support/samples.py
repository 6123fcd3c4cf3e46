"""The plain content of the files in `samples/`, and folders and archives to hold them."""

import io
import tarfile
import zipfile
from functools import cache

from tests.support.environment import SAMPLES, content_of


@cache
def sample_bytes(name):
    """`name` is without `.zst`, such as `web/eth0.pcap`."""
    return content_of(SAMPLES / name)


def lay_out(folder, files):
    """Write sample files under `folder`. `files` maps each new path to a sample's name or bytes."""
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(sample_bytes(content) if isinstance(content, str) else content)
    return folder


def tar_of(members, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def zip_of(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()
