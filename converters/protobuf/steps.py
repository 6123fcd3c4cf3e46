"""The program that the kernel runs for each row, and how to keep it short."""

from dataclasses import dataclass

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.converters.protobuf._wire import MAX_PREFIX, Action

_NUMBERS = (Action.VARINT32, Action.VARINT64, Action.FIXED32, Action.FIXED64)


@dataclass(slots=True)
class Step:
    """Writes `prefix` and then does `action`, in the rows where `present` is true."""

    action: Action
    prefix: bytes
    values: Array | None = None
    bounds: Int64s | None = None
    present: Mask | None = None
    # If not 0: the byte of the prefix that receives the length of all that follows it.
    length_at: int = 0


def constant(data: bytes, present: Mask | None = None) -> list[Step]:
    return [
        Step(Action.NOTHING, data[start : start + MAX_PREFIX], present=present)
        for start in range(0, len(data), MAX_PREFIX)
    ]


def message(tag: bytes, body: list[Step], present: Mask | None) -> list[Step]:
    """Wrap `body` as a field. Constants followed by one number take a single step."""
    body = folded(body)
    if len(body) == 1 and body[0].action in _NUMBERS:
        (only,) = body
        prefix = tag + b"\0" + only.prefix
        if only.present is None and not only.length_at and len(prefix) <= MAX_PREFIX:
            return [Step(only.action, prefix, only.values, None, present, len(tag))]
    return [Step(Action.OPEN, tag, present=present), *body, Step(Action.CLOSE, b"")]


def folded(steps: list[Step]) -> list[Step]:
    """Move each constant into the prefix of the step after it, where both always run."""
    result: list[Step] = []
    for step in steps:
        if result and _can_fold(result[-1], step):
            before = result.pop().prefix
            step.prefix = before + step.prefix
            if step.length_at:
                step.length_at += len(before)
        result.append(step)
    return result


def _can_fold(first: Step, second: Step) -> bool:
    return (
        first.action == Action.NOTHING
        and first.present is None
        and second.present is None
        and len(first.prefix) + len(second.prefix) <= MAX_PREFIX
    )
