"""The colours of the page and its plots."""

from tracekit.converters.timeline.cases import wait_colour
from tracekit.converters.timeline.shapes import Colour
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

# Each of a timeline's colours, about as Perfetto paints it.
TIMELINE_COLOURS = {
    Colour.BLUE: "#3f7ad6",
    Colour.PURPLE: "#9a3fd0",
    Colour.TEAL: "#3aa5a3",
    Colour.PINK: "#ec7fb6",
    Colour.BROWN: "#8a5e2b",
    Colour.LILAC: "#c397ec",
    Colour.OLIVE: "#959c40",
    Colour.ORANGE: "#f28a55",
    Colour.GREEN: "#45a557",
    Colour.AMBER: "#eda229",
    Colour.MIST: "#b4c3d3",
    Colour.RED: "#d3352f",
    Colour.INDIGO: "#4f4bd0",
    Colour.SAND: "#e3c594",
    Colour.NAVY: "#2a6280",
    Colour.MAGENTA: "#d13cc4",
    Colour.PLUM: "#9f2d6f",
    Colour.ROSE: "#f2a8b9",
    Colour.YELLOW: "#d3c53a",
    Colour.FOREST: "#296b3b",
    Colour.CYAN: "#57ccd3",
}
WAIT_COLOURS = {kind: TIMELINE_COLOURS[wait_colour(kind)] for kind in KINDS}
