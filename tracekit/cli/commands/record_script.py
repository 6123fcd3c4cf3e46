"""`tracekit record-script`."""

from pathlib import Path

NAME = "record-script"
EXAMPLE = "tracekit record-script > record.sh"


def command() -> None:
    """Print a shell script that records one machine with the stock tools.

    Copy it to each machine and run it there as root. It needs no Python, and `sh record.sh -h`
    lists its options.
    """
    print(Path(__file__).with_name("record.sh").read_text(), end="")
