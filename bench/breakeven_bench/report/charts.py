"""Charts as inline SVG, so that a report needs no script and no network."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement

from breakeven_bench.report.blocks import Axis, BarChart, LineChart, Series

COLOURS = 6  # the classes c0, c1, … of the style sheet
_WIDTH, _HEIGHT = 520, 260
_MOST_MARKERS = 24
_LABEL_WIDTH = 44  # the room that a tick's label needs
_BAR_ROW = 30
_CHAR_WIDTH = 6.6


class _Scale:
    """Maps an axis's values onto the pixels from `start` to `end`."""

    def __init__(self, axis: Axis, values: Sequence[float], start: float, end: float) -> None:
        self._warp = math.log if axis.log else float
        self._start, self._end = start, end
        self.ticks = sorted(axis.ticks or (set(values) if axis.log else _round_ticks(values)))
        warped = [self._warp(value) for value in [*values, *self.ticks]] or [0]
        self._low, self._high = min(warped), max(warped)

    def __call__(self, value: float) -> float:
        span = self._high - self._low
        share = (self._warp(value) - self._low) / span if span else 0.5
        return self._start + min(max(share, 0), 1) * (self._end - self._start)


def line_chart(chart: LineChart) -> Element:
    lines = [[point for point in series.points if _finite(point.y)] for series in chart.series]
    points = [point for line in lines for point in line]
    left, right, top, bottom = 64, _WIDTH - 24, 10, _HEIGHT - 44
    x = _Scale(chart.x, [point.x for point in points], left, right)
    y = _Scale(chart.y, [v for point in points for v in _finite(*point[1:])], bottom, top)

    svg = _canvas(chart.title, _HEIGHT)
    for start, end in chart.shaded:
        width = max(x(end) - x(start), 0.5)
        _add(svg, "rect", "shade", x=x(start), y=top, width=width, height=bottom - top)
    for tick in y.ticks:
        _add(svg, "line", "grid" if tick else "zero", x1=left, x2=right, y1=y(tick), y2=y(tick))
        _add(svg, "text", "end", chart.y.format(tick), x=left - 7, y=y(tick) + 4)
    _add(svg, "text", "middle", chart.y.label, transform=f"translate(12 {bottom / 2}) rotate(-90)")
    _x_axis(svg, chart.x, x, bottom)
    for number, (series, line) in enumerate(zip(chart.series, lines, strict=True)):
        group = _add(svg, "g", series_class(number, series))
        _add(group, "polyline", points=" ".join(f"{x(p.x):.1f},{y(p.y):.1f}" for p in line))
        if series.dashed or len(line) > _MOST_MARKERS:
            continue
        for point in line:
            if point.low is not None:
                high = math.inf if point.high is None else point.high
                _add(group, "path", "whisker", d=_whisker(x(point.x), y(point.low), y(high), "V"))
            marker = _add(group, "circle", cx=x(point.x), cy=y(point.y), r=3.5)
            tip = f"{series.name}, {chart.x.format(point.x)}: {chart.y.format(point.y)}"
            _add(marker, "title", text=tip)
    return svg


def bar_chart(chart: BarChart) -> Element:
    bars = [bar for bar in chart.bars if _finite(bar.value)]
    longest = max((len(bar.name) for bar in bars), default=0)
    left, right = min(longest * _CHAR_WIDTH + 16, _WIDTH / 2), _WIDTH - 64
    bottom = len(bars) * _BAR_ROW + 4
    x = _Scale(chart.axis, [v for bar in bars for v in _finite(*bar[1:4])], left, right)

    svg = _canvas(chart.title, bottom + 44)
    for tick in x.ticks:
        _add(svg, "line", "grid" if tick else "zero", x1=x(tick), x2=x(tick), y1=0, y2=bottom)
    _x_axis(svg, chart.axis, x, bottom)
    for row, bar in enumerate(bars):
        middle = (row + 0.5) * _BAR_ROW
        start, end = sorted((x(0), x(bar.value)))
        _add(svg, "text", "end", bar.name, x=left - 8, y=middle + 4)
        colour = f"bar c{bar.colour % COLOURS}"
        _add(svg, "rect", colour, x=start, y=middle - 9, width=end - start, height=18)
        if bar.low is not None:
            high = x(math.inf if bar.high is None else bar.high)
            _add(svg, "path", "whisker", d=_whisker(middle, x(bar.low), high, "H"))
            end = max(end, high)
        _add(svg, "text", "value", chart.axis.format(bar.value), x=end + 6, y=middle + 4)
    return svg


def series_class(number: int, series: Series) -> str:
    return f"c{number % COLOURS}" + " dashed" * series.dashed


def _x_axis(svg: Element, axis: Axis, x: _Scale, bottom: float) -> None:
    labelled = -math.inf
    for tick in x.ticks:
        if x(tick) - labelled >= _LABEL_WIDTH:
            labelled = x(tick)
            _add(svg, "text", "middle", axis.format(tick), x=labelled, y=bottom + 18)
    _add(svg, "text", "middle", axis.label, x=_WIDTH / 2, y=bottom + 38)


def _whisker(across: float, start: float, end: float, direction: str) -> str:
    if direction == "V":
        return f"M{across - 4:.1f} {start:.1f}h8m-4 0V{end:.1f}m-4 0h8"
    return f"M{start:.1f} {across - 4:.1f}v8m0 -4H{end:.1f}m0 -4v8"


def _round_ticks(values: Sequence[float]) -> list[float]:
    """About five steps of 1, 2 or 5 that cover the values and zero."""
    low, high = min([0, *values]), max([0, *values])
    if low == high:
        return [0, 1]
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * size for size in (1, 2, 5, 10) if (high - low) / (power * size) <= 6)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _finite(*values: float | None) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]


def _canvas(title: str, height: float) -> Element:
    return Element("svg", {"viewBox": f"0 0 {_WIDTH} {height}", "role": "img", "aria-label": title})


def _add(
    parent: Element, tag: str, kind: str = "", text: str = "", **attributes: float | str
) -> Element:
    spelled = {k: v if isinstance(v, str) else f"{v:.1f}" for k, v in attributes.items()}
    child = SubElement(parent, tag, {"class": kind, **spelled} if kind else spelled)
    child.text = text
    return child
