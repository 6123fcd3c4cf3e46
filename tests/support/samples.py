"""The plain content of the files in `samples/`."""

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
