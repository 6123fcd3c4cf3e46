"""Reading what `perf script --ns` prints."""

import re
from dataclasses import dataclass, field

from tests.support.environment import content_of

_SAMPLE = re.compile(
    r" *(?P<comm>.*?) +(?:(?P<pid>-?\d+)/)?(?P<tid>-?\d+) +(?:\[(?P<cpu>\d+)\] +)?"
    r"(?P<time>\d+\.\d{9}): +(?:(?P<period>\d+) +)?(?P<event>\S+):(?: +(?P<rest>.*))?"
)
_FRAME = re.compile(r"\s*([0-9a-f]+) (.*?)(?:\+0x[0-9a-f]+)?(?: \((.*)\))?")


@dataclass
class Printed:
    """`frames` holds (address, symbol, module). `text` is what a tracepoint printed."""

    comm: str | None
    pid: int | None
    tid: int | None
    cpu: int | None
    time: int
    period: int | None
    event: str
    text: str
    frames: list = field(default_factory=list)

    @property
    def fields(self):
        return dict(re.findall(r"(\w+)=([^\s\]]*)", self.text))


def parse_script(text):
    samples = []
    for line in text.splitlines():
        if not line or "PERF_RECORD_LOST" in line:
            continue
        if line.startswith("\t"):
            samples[-1].frames.append(_frame(line))
            continue
        parts = _SAMPLE.fullmatch(line)
        assert parts, line
        rest = parts["rest"] or ""
        samples.append(
            Printed(
                None if re.fullmatch(r":-?\d+", parts["comm"]) else parts["comm"],
                *(_number(parts[name]) for name in ("pid", "tid", "cpu")),
                int(parts["time"].replace(".", "")),
                _number(parts["period"]),
                parts["event"],
                rest,
                [_frame(rest)] if rest.endswith(")") and _FRAME.fullmatch(rest) else [],
            )
        )
    return samples


def read_script(path):
    return parse_script(content_of(path).decode())


def _number(text):
    return None if text in (None, "-1") else int(text)


def _frame(line):
    address, *names = _FRAME.fullmatch(line).groups()
    # perf gives a kernel module's path until it has loaded symbols for it.
    if module := re.search(r"([^/]+)\.ko$", names[1] or ""):
        names[1] = f"[{module[1].replace('-', '_')}]"
    return int(address, 16), *(None if name == "[unknown]" else name for name in names)
