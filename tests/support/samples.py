"""The plain content of the files in `samples/`."""

from functools import cache

import pyarrow as pa

from tests.support.environment import SAMPLES


@cache
def sample_bytes(name):
    """`name` is without `.zst`, such as `web/eth0.pcap`."""
    if (SAMPLES / name).exists():
        return (SAMPLES / name).read_bytes()
    with pa.input_stream(SAMPLES / f"{name}.zst") as stream:
        return stream.read()


def lay_out(folder, files):
    """Write sample files under `folder`. `files` maps each new path to a sample's name or bytes."""
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(sample_bytes(content) if isinstance(content, str) else content)
    return folder
