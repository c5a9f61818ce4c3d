"""A command's findings, declared once and shown in the terminal or as one HTML file."""

from breakeven_bench.report.blocks import (
    Axis,
    Bar,
    BarChart,
    Block,
    Figures,
    LineChart,
    Point,
    Report,
    Series,
    Table,
    Text,
)
from breakeven_bench.report.page import check_writable, write_html
from breakeven_bench.report.terminal import print_report

__all__ = [
    "Axis",
    "Bar",
    "BarChart",
    "Block",
    "Figures",
    "LineChart",
    "Point",
    "Report",
    "Series",
    "Table",
    "Text",
    "check_writable",
    "print_report",
    "write_html",
]
