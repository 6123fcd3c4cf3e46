"""The report's plots, as SVG. No text from a capture enters them: the page sets names beside.

Each is drawn twice: wide, and narrow for a phone. The narrow one's marks are a small bitmap.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tracekit.analysis.latency.services import Service
from tracekit.columns.arrow import Array, Int64s
from tracekit.converters.html.colours import COLOURS
from tracekit.converters.html.occupancy import Occupancy

_MUTED, _RULE = "#5c6672", "#e3e7ec"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tracekit",
    "font.size": 9,
    "axes.edgecolor": _RULE,
    "axes.labelcolor": _MUTED,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": _RULE,
    "xtick.color": _RULE,
    "xtick.labelcolor": _MUTED,
    "ytick.labelcolor": _MUTED,
    "ytick.left": False,
}
_TIME_LABEL = "seconds into the trace"
_HISTOGRAM_BINS = 48
# A logarithmic axis has no place for a round trip of 0.
_SHORTEST_NS = 100
# The style sheet lines up the lanes' names by taking the axis for one more lane.
_LANE_INCHES = _AXIS_INCHES = 0.5
_LANE_FILL = 0.85


def round_trip_plot(seconds: Array, drawn: Int64s, service: Service, is_narrow: bool) -> Markup:
    """Plot the round trips `drawn` at `seconds`, beside the distribution of all."""
    assert service.round_trip is not None
    assert service.slow_ns is not None
    every = service.times
    low, high = max(every.min, _SHORTEST_NS) / 1.25, max(every.max, _SHORTEST_NS) * 1.25
    with _figure(*((3.8, 2.9) if is_narrow else (10, 3.6))) as figure:
        over_time, spread = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
        left, right = (0.18, 0.91) if is_narrow else (0.075, 0.96)
        figure.subplots_adjust(left=left, right=right, top=0.96, bottom=0.16, wspace=0.06)
        edges = np.geomspace(low, high, _HISTOGRAM_BINS + 1)
        for kind, is_slow in (("usual", False), ("slow", True)):
            own = (drawn > service.slow_ns) == is_slow
            dots = drawn[own].clip(min=_SHORTEST_NS)
            size = 7 if len(drawn) < 50 else 4 if len(drawn) < 1000 else 3
            marks = {"ms": size, "mew": 0, "alpha": 0.75, "rasterized": is_narrow}
            over_time.plot(seconds[own], dots, "o", c=COLOURS[kind], **marks)
        times, is_late = every.values.clip(min=_SHORTEST_NS), every.values > service.slow_ns
        counts = np.histogram(times, edges, weights=every.counts)[0]
        slow = np.histogram(times, edges, weights=every.counts * is_late)[0]
        for kind, values, base in (("usual", counts - slow, 0), ("slow", counts, counts - slow)):
            style = {"fill": True, "color": COLOURS[kind], "lw": 0}
            spread.stairs(values, edges, baseline=base, orientation="horizontal", **style)
        _time_axis(over_time, low, high)
        _mark_percentiles(over_time, spread, service.round_trip.p50, service.round_trip.p99)
        over_time.set_xlabel(_TIME_LABEL)
        over_time.xaxis.set_major_locator(MaxNLocator(3 if is_narrow else 9, prune="upper"))
        # With no ticks, the label would rise to the other plot's.
        spread.set_xlabel("requests", labelpad=20 if is_narrow else 4)
        spread.xaxis.set_major_locator(NullLocator() if is_narrow else MaxNLocator(2, integer=True))
        spread.xaxis.set_major_formatter("{x:,.0f}")
        spread.grid(axis="y")
        return _svg(figure)


def _time_axis(axes: Axes, low: float, high: float) -> None:
    axes.set_yscale("log")
    axes.set_ylim(low, high)
    ticks = (1, 2, 5) if high / low < 2000 else (1,)
    axes.yaxis.set_major_locator(LogLocator(subs=ticks) if high / low > 5 else MaxNLocator(5))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda ns, _: f"{ns / 1e6:,g} ms"))
    axes.grid(axis="y")


def _mark_percentiles(over_time: Axes, spread: Axes, p50: int, p99: int) -> None:
    for name, ns, side in (("p50", p50, "top"), ("p99", p99, "bottom")):
        level = max(ns, _SHORTEST_NS)
        for axes in (over_time, spread):
            axes.axhline(level, color=_MUTED, lw=0.7, ls=(0, (4, 3)))
        spread.text(1.02, level, name, transform=spread.get_yaxis_transform(), c=_MUTED, va=side)


def occupancy_plot(occupancy: Occupancy, origin: int, is_narrow: bool) -> Markup:
    """Stack each vCPU's shares in a lane of its own, the first on top."""
    seconds, count = (occupancy.edges - origin) / 1e9, len(occupancy.lanes)
    height = count * _LANE_INCHES + _AXIS_INCHES
    with _figure(2.4 if is_narrow else 8, height) as figure:
        axes = figure.add_axes((0.03, _AXIS_INCHES / height, 0.94, 1 - _AXIS_INCHES / height))
        axes.set_rasterization_zorder(1.2 if is_narrow else None)
        axes.set_axisbelow(False)
        for place, lane in enumerate(reversed(occupancy.lanes)):
            ceiling = place + _LANE_FILL * lane.traced
            axes.stairs(ceiling, seconds, baseline=place, fill=True, color=COLOURS["idle"], lw=0)
            floor = np.full(len(seconds) - 1, float(place))
            for state, shares in lane.shares.items():
                if shares.any():
                    top = floor + _LANE_FILL * shares
                    axes.stairs(top, seconds, baseline=floor, fill=True, color=COLOURS[state], lw=0)
                    floor = top
        axes.set(xlim=seconds[[0, -1]], ylim=(0, count), yticks=[], xlabel=_TIME_LABEL)
        return _svg(figure)


@contextmanager
def _figure(width: float, height: float) -> Iterator[Figure]:
    """Neither the user's settings nor a notebook's figures mix with ours."""
    with matplotlib.style.context(["default", _STYLE]):
        yield Figure((width, height))


def _svg(figure: Figure) -> Markup:
    text = io.StringIO()
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", transparent=True, dpi=200, metadata=nothing)
    document = text.getvalue()
    return Markup(document[document.index("<svg") :])
