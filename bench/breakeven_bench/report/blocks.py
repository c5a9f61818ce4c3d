"""What a report is made of. Every string is plain text, never markup."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias


@dataclass(frozen=True)
class Text:
    title: str
    paragraphs: Sequence[str]


@dataclass(frozen=True)
class Figures:
    """The few numbers that matter most, by name."""

    values: Mapping[str, str]


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_columns: Sequence[int] = (0,)
    """These are aligned left. The rest hold numbers."""


@dataclass(frozen=True)
class Axis:
    label: str
    format: Callable[[float], str] = "{:g}".format
    log: bool = False
    ticks: Sequence[float] = ()
    """By default, round numbers. On a log axis, the points' own positions."""


class Point(NamedTuple):
    x: float
    y: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    dashed: bool = False
    """For a line that others are judged against. It has no markers."""


@dataclass(frozen=True)
class LineChart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    note: str = ""
    shaded: Sequence[tuple[float, float]] = ()
    """Ranges of x."""
    shaded_name: str = ""


class Bar(NamedTuple):
    name: str
    value: float
    low: float | None = None
    high: float | None = None
    colour: int = 0
    """A place in the palette."""


@dataclass(frozen=True)
class BarChart:
    title: str
    axis: Axis
    bars: Sequence[Bar]
    note: str = ""


Block: TypeAlias = Text | Figures | Table | LineChart | BarChart


@dataclass(frozen=True)
class Report:
    title: str
    verdict: str
    blocks: Sequence[Block]
    """The terminal leaves out the charts."""
