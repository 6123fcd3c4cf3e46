"""The colours of the page and its plots."""

from collections import Counter

from tracekit.model.catalog.waits import KINDS

COLOURS = {
    "usual": "#3b74b8",
    "slow": "#d9542b",
    "running": "#7fa6d4",
    "runnable": "#d9542b",
    "lost": "#6b6f76",
    "idle": "#e9edf2",
    "step": "#8793a3",
}

# The hue, saturation and lightness of each of a timeline's colours.
_TIMELINE = {
    "blue": (213, 55, 50),
    "purple": (270, 42, 52),
    "teal": (178, 55, 38),
    "pink": (330, 62, 62),
    "brown": (22, 35, 38),
    "lilac": (250, 60, 76),
    "olive": (72, 45, 42),
    "orange": (24, 85, 56),
    "green": (135, 38, 48),
    "amber": (38, 88, 52),
    "mist": (210, 22, 70),
    "red": (2, 68, 50),
    None: (0, 0, 80),
}
# How far the kinds of wait that share one of those stand from it, in hue and in lightness.
_SHADES = ((0, 0), (8, -18), (-18, 14), (14, 18), (-22, -8), (0, -28), (0, 28))


def css_colour(name: str | None, shade: int = 0) -> str:
    (hue, saturation, lightness), (turn, lift) = _TIMELINE[name], _SHADES[shade % len(_SHADES)]
    return f"hsl({hue + turn} {saturation}% {lightness + lift}%)"


def _wait_colours() -> dict[str, str]:
    """Give each kind a shade of its colour on a timeline, and no two kinds the same."""
    taken: Counter[str | None] = Counter()
    colours = {}
    for name, kind in KINDS.items():
        family = "green" if name == "running" else kind.colour
        colours[name] = css_colour(family, taken[family])
        taken[family] += 1
    return colours


WAIT_COLOURS = _wait_colours()
